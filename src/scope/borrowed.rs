//! The lifecycle's steps for a container that the caller manages. It has the same queue, holds and
//! channel as a scope, and no step stops, saves or removes it.

use std::future::ready;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use holdover_actors::machine::{Claimed, Maintained, Saved, Services, Started, Timers};
use holdover_actors::{Driver, Ending, Notice, Notices, Receipt, Scope};
use holdover_guest::protocol::{self, Setup};
use tokio::time::Instant;

use super::driver::{Job, Step};
use super::{Core, Ready, Request, Sandboxes};
use crate::engine::Borrowed;
use crate::guest::{Client, Link, LinkEvent};
use crate::model::{Error, Start};
use crate::settings::DEFAULT_TEMPLATE;
use crate::support::runtime::{lock, random_id};

/// Such containers queue under a tenant that no caller can name.
pub const TENANT: &str = "";

pub fn queue_of(container: &str) -> Scope {
    Scope::new(format!("container:{container}")).in_tenant(TENANT)
}

pub struct BorrowedDriver {
    pub core: Arc<Core>,
    pub notices: Notices,
    pub link: Mutex<Option<Arc<Link>>>,
}

/// It connects only once, since the lease's processes end with its guest.
fn link_to(core: &Core, Borrowed { id, user, env, .. }: Borrowed) -> Arc<Link> {
    let setup =
        Setup { token: random_id(), user, env, shell: "/bin/sh".into(), ..Setup::default() };
    let (engine, io, has_dialled) = (core.engine.clone(), core.io.clone(), AtomicBool::new(false));
    Link::new(id.clone(), io.clone(), core.settings.get().engine_timeout, move || {
        let (engine, id, setup, is_again) =
            (engine.clone(), id.clone(), setup.clone(), has_dialled.swap(true, SeqCst));
        // To its end, so that the guest's file is not left in the container.
        let dial = io.detach(async move {
            if is_again {
                return Err(Error::ContainerUnusable("the container has stopped, or Holdover's guest cannot run in it; acquire it again once it runs".into()));
            }
            Ok((engine.connect_borrowed(&id).await?, setup))
        });
        async { dial.await? }
    })
}

fn no_snapshots<T: Send + 'static>() -> Step<T> {
    let refusal =
        "a container of your own has no snapshots and no services; acquire a scope for those";
    ready(Err(Error::InvalidRequest(refusal.into()))).boxed()
}

impl Driver<Sandboxes> for BorrowedDriver {
    fn claim(&self, _: Instant) -> Step<Claimed> {
        ready(Ok(Claimed {
            leftover: false,
            timers: Timers::default(),
            moves_between_machines: false,
        }))
        .boxed()
    }

    fn start(&self, request: &Request, _: bool) -> Step<(Started, Option<Ready>)> {
        let Some(container) = request.borrowed.clone() else {
            return ready(Err(Error::Internal("a lease names no container".into()))).boxed();
        };
        let (link, notices) = (link_to(&self.core, container), self.notices.clone());
        link.listen(move |event| {
            if let LinkEvent::Died(_) = event {
                notices(Notice::Died);
            }
        });
        lock(&self.link).replace(link.clone()).inspect(|earlier| earlier.close());
        let mut template = self.core.settings.get().sandbox.clone();
        request.adjust(&mut template);
        let timers = Timers { idle_timeout: Duration::ZERO, ..template.timers() };
        let started = async move {
            link.connect().await?;
            let (client, tenure) = (Client::new(link).ephemeral(), Default::default());
            let ready = Ready {
                client,
                template_name: DEFAULT_TEMPLATE.into(),
                template,
                tenure,
                start: Start::Warm,
                snapshot: None,
                took_over: false,
                scope_id: None,
            };
            Ok((Started::Ready(timers), Some(ready)))
        };
        started.boxed()
    }

    fn seal(&self) {
        lock(&self.link).as_ref().inspect(|link| link.seal());
    }

    fn revoke(&self) {
        lock(&self.link).as_ref().inspect(|link| link.revoke());
    }

    fn stop(&self, _: Services) -> Step<()> {
        let link = lock(&self.link).clone().filter(|link| link.is_connected());
        let stop = async move {
            let Some(link) = link else { return Ok(()) };
            link.open(protocol::Request::Stop { service_grace_ms: None }).await?.done().await
        };
        let unless_gone = |stopped| match stopped {
            // A guest that has lost its host ends its own processes.
            Err(Error::ConnectionLost(_) | Error::ContainerUnusable(_)) => Ok(()),
            stopped => stopped,
        };
        self.core.io.run(stop).map(unless_gone).boxed()
    }

    fn save(&self) -> Step<Saved> {
        ready(Ok(Saved { receipt: Receipt::default(), serving: false, has_services: false }))
            .boxed()
    }

    fn discard(&self, _: bool) -> Step<()> {
        no_snapshots()
    }

    /// The guest exits when its input ends.
    fn remove(&self, _: Ending) -> Step<()> {
        lock(&self.link).take().inspect(|link| link.close());
        ready(Ok(())).boxed()
    }

    fn halt(&self) -> Step<()> {
        self.remove(Ending::Stopped)
    }

    fn maintain(&self, _: Job) -> Step<Maintained> {
        no_snapshots()
    }

    fn disown(&self) -> Step<()> {
        self.remove(Ending::Stopped)
    }
}

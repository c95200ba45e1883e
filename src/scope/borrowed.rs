//! The lifecycle's steps for a container that the caller manages. None of them stops, saves or
//! removes it.

use std::sync::{Arc, Mutex, Weak};

use futures_util::FutureExt;
use holdover_actors::machine::{Claimed, Saved, Services, Started, Timers};
use holdover_actors::{Driver, Notice, Notices, Pending, Receipt, Scope};
use holdover_guest::protocol::{self, Setup};
use tokio::time::Instant;

use super::{Job, Ready, Request, ScopeDriver};
use crate::guest::{Client, Entrance, Link, LinkEvent};
use crate::model::{Error, Start};
use crate::scope::Core;
use crate::settings::DEFAULT_TEMPLATE;
use crate::support::runtime::{lock, random_id};
use crate::support::tenure::Tenure;

/// Such a container queues under a tenant that no caller can name.
pub fn queue_of(container: &str) -> Scope {
    Scope::new(format!("container:{container}")).in_tenant("")
}

pub struct BorrowedDriver {
    core: Arc<Core>,
    notices: Notices,
    link: Mutex<Option<Arc<Link>>>,
}

fn done<T: Send + 'static>(value: T) -> Pending<T, BorrowedDriver> {
    std::future::ready(Ok(value)).boxed()
}

impl BorrowedDriver {
    fn timers(&self) -> Timers {
        Timers { idle_timeout: std::time::Duration::ZERO, ..self.core.settings.sandbox.timers() }
    }

    /// The guest leaves when its input ends.
    fn detach(&self) -> Pending<(), Self> {
        lock(&self.link).take().inspect(|link| link.detach());
        done(())
    }
}

impl Driver for BorrowedDriver {
    type Request = Request;
    type Ready = Ready;
    type Job = Job;
    type Error = Error;

    fn claim(&self, _: Instant) -> Pending<Claimed, Self> {
        done(Claimed { leftover: false, timers: self.timers(), moves_between_machines: false })
    }

    fn start(&self, request: &Request, _: bool) -> Pending<(Started, Option<Ready>), Self> {
        let Some(container) = request.borrowed.clone() else {
            return std::future::ready(Err(Error::Internal("a lease names no container".into())))
                .boxed();
        };
        let (core, notices) = (&self.core, self.notices.clone());
        let setup = Setup {
            token: random_id(),
            user: container.user,
            env: container.env,
            shell: "/bin/sh".into(),
            ..Setup::default()
        };
        let link =
            Link::new(container.id, core.engine.clone(), core.io.clone(), setup, Entrance::Visit);
        link.listen(move |event| {
            if let LinkEvent::Died(_) = event {
                notices(Notice::Died);
            }
        });
        lock(&self.link).replace(link.clone()).inspect(|earlier| earlier.detach());
        let timers =
            Timers { lease_ttl: request.ttl.unwrap_or(self.timers().lease_ttl), ..self.timers() };
        let ready = async move {
            link.revive().await?;
            let ready = Ready {
                client: Client::new(link).ephemeral(),
                owner: Weak::new(),
                tenure: Tenure::default(),
                template: DEFAULT_TEMPLATE.into(),
                start: Start::Warm,
                snapshot: None,
                took_over: false,
            };
            Ok((Started::Ready(timers), Some(ready)))
        };
        ready.boxed()
    }

    fn seal(&self) {
        lock(&self.link).as_ref().inspect(|link| link.seal());
    }

    fn revoke(&self) {
        lock(&self.link).as_ref().inspect(|link| link.revoke());
    }

    fn stop(&self, _: Services) -> Pending<(), Self> {
        let Some(link) = lock(&self.link).clone().filter(|link| link.is_attached()) else {
            return done(());
        };
        let stop = async move {
            match async {
                link.open(protocol::Request::Stop { service_grace_ms: None }).await?.done().await
            }
            .await
            {
                // A guest that has lost its host ends its own processes.
                Err(Error::ConnectionLost(_) | Error::ContainerUnusable(_)) => Ok(()),
                stopped => stopped,
            }
        };
        self.core.io.run(stop).boxed()
    }

    fn save(&self) -> Pending<Saved, Self> {
        done(Saved { receipt: Receipt::default(), serving: false, has_services: false })
    }

    fn remove(&self) -> Pending<(), Self> {
        self.detach()
    }

    fn halt(&self) -> Pending<(), Self> {
        self.detach()
    }

    fn maintain(&self, _: Job) -> Pending<(), Self> {
        std::future::ready(Err(Error::Internal("a caller's container has no maintenance".into())))
            .boxed()
    }

    fn disown(&self) -> Pending<(), Self> {
        self.detach()
    }
}

/// The driver of whatever a queue is for.
pub enum AnyDriver {
    Scope(ScopeDriver),
    Borrowed(BorrowedDriver),
}

impl AnyDriver {
    pub fn new(core: Arc<Core>, scope: &Scope, notices: Notices) -> Self {
        match scope.tenant() {
            "" => Self::Borrowed(BorrowedDriver { core, notices, link: Mutex::default() }),
            _ => Self::Scope(ScopeDriver::new(core, scope.clone(), notices)),
        }
    }
}

macro_rules! delegate {
    ($($step:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        fn $step(&self, $($argument: $type),*) -> $result {
            match self {
                Self::Scope(driver) => driver.$step($($argument),*),
                Self::Borrowed(driver) => driver.$step($($argument),*),
            }
        }
    )*};
}

impl Driver for AnyDriver {
    type Request = Request;
    type Ready = Ready;
    type Job = Job;
    type Error = Error;

    delegate! {
        claim(deadline: Instant) -> Pending<Claimed, Self>;
        start(request: &Request, unsaved: bool) -> Pending<(Started, Option<Ready>), Self>;
        seal() -> ();
        revoke() -> ();
        stop(services: Services) -> Pending<(), Self>;
        save() -> Pending<Saved, Self>;
        confirm() -> Pending<(), Self>;
        remove() -> Pending<(), Self>;
        hurry() -> ();
        halt() -> Pending<(), Self>;
        maintain(job: Job) -> Pending<(), Self>;
        disown() -> Pending<(), Self>;
    }
}

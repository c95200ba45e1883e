//! Connects the actors to the owners. Each step runs on the I/O threads, with the owner to itself.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use holdover_actors::machine::{Claimed, Maintained, Saved, Services, Started};
use holdover_actors::{Backend, Driver, Ending, Happening, Load, Notices, Pending, Scope};
use tokio::sync::{OwnedMutexGuard, oneshot, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::borrowed::BorrowedDriver;
use super::{Core, Owner, TurnLog};
use crate::engine::Borrowed;
use crate::guest::{Client, Link};
use crate::model::{Allowed, Error, Result, Start};
use crate::settings::{Injection, Template};
use crate::support::runtime::lock;
use crate::support::tenure::Tenure;

/// What a caller asks of a lease.
#[derive(Clone, Default)]
pub struct Request {
    pub id: String,
    pub label: Option<String>,
    pub template: Option<String>,
    pub ttl: Option<Duration>,
    pub max_defer: Option<Duration>,
    pub allow: Option<Arc<[Allowed]>>,
    pub credentials: Arc<[Injection]>,
    pub borrowed: Option<Borrowed>,
    pub log: Option<Arc<TurnLog>>,
}

impl Request {
    /// Puts the lease's own times into its copy of the template.
    pub(super) fn adjust(&self, template: &mut Template) {
        template.lease_ttl = self.ttl.unwrap_or(template.lease_ttl);
        template.max_defer = template.max_defer.min(self.max_defer.unwrap_or(Duration::MAX));
    }
}

/// What a lease works with.
pub struct Ready {
    pub client: Client,
    pub template_name: String,
    /// As it was when the lease began.
    pub template: Template,
    pub start: Start,
    pub snapshot: Option<u64>,
    pub tenure: Tenure,
    pub took_over: bool,
    /// A container of the caller's own has none.
    pub scope_id: Option<String>,
}

/// What a lease has of its sandbox. Dropping it takes the lease's credentials back.
struct Lent {
    link: Arc<Link>,
    credentials: Arc<[Injection]>,
    to_proxy: watch::Sender<Arc<[Injection]>>,
}

impl Drop for Lent {
    fn drop(&mut self) {
        self.to_proxy.send_if_modified(|now| !std::mem::take(now).is_empty());
    }
}

pub type Job = Box<dyn FnOnce(OwnedMutexGuard<Owner>) -> BoxFuture<'static, Result<()>> + Send>;

/// Work for a scope's actor to run, and its value once that has succeeded.
pub fn job<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
    work: impl FnOnce(OwnedMutexGuard<Owner>) -> F + Send + 'static,
) -> (Job, impl Future<Output = Result<T>>) {
    let (give, given) = oneshot::channel();
    let job =
        move |owner| work(owner).map(|result| result.map(|value| drop(give.send(value)))).boxed();
    (Box::new(job), given.map(|value| value.map_err(|_| Error::Closed)))
}

pub struct Sandboxes(pub Arc<Core>);

impl Backend for Sandboxes {
    type Request = Request;
    type Ready = Ready;
    type Job = Job;
    type Error = Error;

    fn driver(&self, scope: &Scope, notices: Notices) -> Box<dyn Driver<Self>> {
        let core = self.0.clone();
        if scope.tenant() == super::borrowed::TENANT {
            return Box::new(BorrowedDriver { core, notices, link: Mutex::default() });
        }
        let owner = Arc::new(Owner::new(core.clone(), scope.clone(), notices).into());
        Box::new(ScopeDriver { core, owner, leased: Arc::default(), hurry: Mutex::default() })
    }

    fn tenant_cap(&self, tenant: &str) -> Option<usize> {
        self.0.settings.get().tenants.get(tenant)?.max_sandboxes
    }

    /// With only the start of its id, since over HTTP that is a part of the key to the lease.
    fn describe(Request { id, label, .. }: &Request) -> String {
        match label {
            Some(label) => format!("the lease {label:?} ({id:.8})"),
            None => format!("the lease {id:.8}"),
        }
    }

    fn observe(&self, scope: &Scope, happening: Happening<Error>) {
        self.0.observe(scope, happening);
    }

    fn measure(&self, Load { sandboxes, unsaved, waiting }: Load) {
        let metrics = &self.0.metrics;
        metrics.sandboxes.set(sandboxes as i64);
        metrics.unsaved.set(unsaved as i64);
        metrics.waiting.set(waiting as i64);
    }
}

pub type Step<T> = Pending<T, Sandboxes>;

struct ScopeDriver {
    core: Arc<Core>,
    /// A step that was cut short lets go of this before the next one starts.
    owner: Arc<tokio::sync::Mutex<Owner>>,
    /// What must be taken from the lease without waiting for `owner`.
    leased: Arc<Mutex<Option<Lent>>>,
    /// Cancelled once the latest removal is in a lease's way.
    hurry: Mutex<CancellationToken>,
}

impl ScopeDriver {
    fn step<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        step: impl FnOnce(OwnedMutexGuard<Owner>) -> F + Send + 'static,
    ) -> Step<T> {
        let shared = self.owner.clone();
        let run = async move {
            let mut owner = shared.clone().lock_owned().await;
            owner.claim.settings = owner.core.settings.get();
            let outcome = step(owner).await;
            if let Err(Error::Corrupt(_)) = outcome {
                // To an owner that has been replaced, what the next one collects looks lost.
                let claim = &shared.lock().await.claim;
                if claim.can_lapse() && claim.record.is_some() {
                    claim.require_latest().await?;
                }
            }
            outcome
        };
        self.core.io.run(run).boxed()
    }
}

impl Driver<Sandboxes> for ScopeDriver {
    fn claim(&self, deadline: Instant) -> Step<Claimed> {
        self.step(async move |mut owner| owner.take(deadline).await)
    }

    fn start(&self, request: &Request, unsaved: bool) -> Step<(Started, Option<Ready>)> {
        let (request, leased) = (request.clone(), self.leased.clone());
        self.step(async move |mut owner| {
            request.log.iter().for_each(|log| owner.core.turns.admit(log));
            let Some(mut ready) = owner.start(&request, unsaved).await? else {
                return Ok((Started::Outdated, None));
            };
            *lock(&leased) = Some(Lent {
                link: ready.client.link().clone(),
                credentials: request.credentials.clone(),
                to_proxy: owner.slot.get()?.lent.clone(),
            });
            request.log.iter().for_each(|log| log.note_leased(ready.start));
            request.adjust(&mut ready.template);
            Ok((Started::Ready(ready.template.timers()), Some(ready)))
        })
    }

    fn grant(&self) {
        // Only now, since no seal follows a start that has ended too late.
        if let Some(lent) = lock(&self.leased).as_ref().filter(|it| !it.credentials.is_empty()) {
            lent.to_proxy.send_replace(lent.credentials.clone());
        }
    }

    fn seal(&self) {
        lock(&self.leased).take().inspect(|lent| lent.link.seal());
    }

    fn revoke(&self) {
        lock(&self.leased).as_ref().inspect(|lent| lent.link.revoke());
    }

    fn stop(&self, services: Services) -> Step<()> {
        self.step(async move |mut owner| owner.stop(services).await)
    }

    fn save(&self) -> Step<Saved> {
        self.step(async |mut owner| owner.save().await)
    }

    fn discard(&self, unsaved: bool) -> Step<()> {
        self.step(async move |mut owner| owner.discard_lease(unsaved).await)
    }

    fn confirm(&self) -> Step<()> {
        self.step(async |mut owner| owner.confirm().await)
    }

    fn remove(&self, reason: Ending) -> Step<()> {
        let hurry = CancellationToken::new();
        *lock(&self.hurry) = hurry.clone();
        self.step(async move |mut owner| {
            if matches!(reason, Ending::Expired | Ending::Evicted | Ending::Closed) {
                owner.park().await;
            }
            let Owner { slot, claim, .. } = &mut *owner;
            slot.begin_removal(claim).await?;
            hurry.run_until_cancelled(slot.finish_removal()).await.unwrap_or(Ok(()))
        })
    }

    fn hurry(&self) {
        lock(&self.hurry).cancel();
    }

    fn halt(&self) -> Step<()> {
        self.step(async |mut owner| owner.slot.halt().await)
    }

    fn maintain(&self, job: Job) -> Step<Maintained> {
        let (done, owner) = (self.step(job), self.owner.clone());
        let kept = async move {
            done.await?;
            // Only a lease's jobs run side by side, and a lease has a container.
            let has_container = owner.try_lock().map_or(true, |it| it.slot.container.is_some());
            Ok(Maintained { has_container })
        };
        kept.boxed()
    }

    fn disown(&self) -> Step<()> {
        self.step(async |mut owner| owner.disown().await)
    }
}

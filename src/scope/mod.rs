//! Carries out the lifecycle's steps for one scope, with Docker, the guest, the store and the
//! catalog.

mod audit;
mod borrowed;
mod capture;
pub mod collect;
mod container;
mod core;
pub mod image_cache;
mod owner;
pub mod peers;
pub mod pinned;
mod pool;
pub mod reconcile;
mod rescue;
mod restart;
mod restore;
mod retention;
mod save;
mod seed;
mod services;
mod setup;
mod start;
mod stored;
mod upgrade;

use std::sync::{Arc, Mutex, Weak};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use holdover_actors::machine::{Claimed, Saved, Services, Started};
use holdover_actors::{Driver, Notices, Pending, Scope};
use tokio::sync::OwnedMutexGuard;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::guest::{Client, Link};
use crate::model::{Error, Result, Start};
use crate::support::runtime::{Io, lock};
pub use borrowed::{AnyDriver, queue_of};
pub use container::{GUEST_LOCK, discard_unused, unknown_container};
pub use core::Core;
pub use owner::{Owner, ownership_key};
pub use pool::{Pool, pool_key};
pub use rescue::rescue;

/// What a caller asks of a lease.
#[derive(Clone, Default)]
pub struct Request {
    pub template: Option<String>,
    pub ttl: Option<std::time::Duration>,
    pub borrowed: Option<crate::engine::docker::Borrowed>,
}

/// What a lease works with.
pub struct Ready {
    pub client: Client,
    /// Weak, so that a handle that outlives its lease keeps no lock on the scope.
    pub owner: Weak<tokio::sync::Mutex<Owner>>,
    pub template: String,
    pub start: Start,
    pub snapshot: Option<u64>,
    pub tenure: crate::support::tenure::Tenure,
    pub took_over: bool,
}

pub type Job = Box<dyn FnOnce(OwnedMutexGuard<Owner>) -> BoxFuture<'static, Result<()>> + Send>;

pub struct ScopeDriver {
    io: Io,
    /// A step that was cut short lets go of this before the next one starts.
    owner: Arc<tokio::sync::Mutex<Owner>>,
    /// The leased container, which must be fenced without waiting for `owner`.
    leased: Arc<Mutex<Option<Arc<Link>>>>,
    /// Cancelled once the latest removal is in a lease's way.
    hurry: Mutex<CancellationToken>,
}

impl ScopeDriver {
    pub fn new(core: Arc<Core>, scope: Scope, notices: Notices) -> Self {
        Self {
            io: core.io.clone(),
            owner: Arc::new(Owner::new(core, scope, notices).into()),
            leased: Arc::default(),
            hurry: Mutex::default(),
        }
    }

    fn step<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        step: impl FnOnce(OwnedMutexGuard<Owner>) -> F + Send + 'static,
    ) -> Pending<T, Self> {
        let owner = self.owner.clone();
        self.io.run(async { step(owner.lock_owned().await).await }).boxed()
    }
}

impl Driver for ScopeDriver {
    type Request = Request;
    type Ready = Ready;
    type Job = Job;
    type Error = Error;

    fn claim(&self, deadline: Instant) -> Pending<Claimed, Self> {
        self.step(async move |mut owner| owner.claim(deadline).await)
    }

    fn start(&self, request: &Request, unsaved: bool) -> Pending<(Started, Option<Ready>), Self> {
        let (request, leased, handle) =
            (request.clone(), self.leased.clone(), Arc::downgrade(&self.owner));
        self.step(async move |mut owner| {
            let Some((timers, ready)) = owner.start(&request, unsaved, handle).await? else {
                return Ok((Started::Outdated, None));
            };
            *lock(&leased) = Some(ready.client.link().clone());
            Ok((Started::Ready(timers), Some(ready)))
        })
    }

    fn seal(&self) {
        lock(&self.leased).take().inspect(|link| link.seal());
    }

    fn revoke(&self) {
        lock(&self.leased).as_ref().inspect(|link| link.revoke());
    }

    fn stop(&self, services: Services) -> Pending<(), Self> {
        self.step(async move |mut owner| owner.stop(services).await)
    }

    fn save(&self) -> Pending<Saved, Self> {
        self.step(async |mut owner| owner.save().await)
    }

    fn confirm(&self) -> Pending<(), Self> {
        self.step(async |mut owner| owner.confirm().await)
    }

    fn remove(&self) -> Pending<(), Self> {
        let hurry = CancellationToken::new();
        *lock(&self.hurry) = hurry.clone();
        self.step(async move |mut owner| {
            owner.begin_removal().await?;
            hurry.run_until_cancelled(owner.finish_removal()).await.unwrap_or(Ok(()))
        })
    }

    fn hurry(&self) {
        lock(&self.hurry).cancel();
    }

    fn halt(&self) -> Pending<(), Self> {
        self.step(async |mut owner| owner.halt().await)
    }

    fn maintain(&self, job: Job) -> Pending<(), Self> {
        self.step(job)
    }

    fn disown(&self) -> Pending<(), Self> {
        self.step(async |mut owner| owner.disown().await)
    }
}

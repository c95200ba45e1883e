//! Leases, holds and releases.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use holdover_actors::{LeaseGuard, LeaseRef, LeaseStatus, PermitGuard, Receipt};

use crate::api::Sandbox;
use crate::model::{Result, Start};
use crate::scope::Sandboxes;

/// One call's exclusive use of a scope's [`Sandbox`]. Dropping it releases it.
pub struct Lease {
    pub(crate) sandbox: Sandbox,
    pub(crate) guard: LeaseGuard<Sandboxes>,
    pub(crate) start: Start,
    pub(crate) snapshot: Option<u64>,
    pub(crate) took_over: bool,
}

impl Lease {
    /// Its random id, which its log spans carry.
    pub fn id(&self) -> &str {
        &self.sandbox.lease.id
    }

    /// How its sandbox came to be.
    pub fn start(&self) -> Start {
        self.start
    }

    /// The scope's latest snapshot when the lease began, if it had one.
    pub fn snapshot(&self) -> Option<u64> {
        self.snapshot
    }

    /// Whether the sandbox has changes that an earlier release could not save. They are all there.
    pub fn unsaved(&self) -> bool {
        self.guard.unsaved
    }

    /// Whether the scope's container was on a replica that is out of touch, so that this lease
    /// starts from the last snapshot. What that replica had not saved becomes a side snapshot when
    /// it returns.
    pub fn took_over(&self) -> bool {
        self.took_over
    }

    /// Whether it has been released, by its holder or by expiry.
    pub fn is_released(&self) -> bool {
        !matches!(self.guard.link.status(), LeaseStatus::Active)
    }

    /// Releases the lease and returns at once. Its holds and calls in flight get `max_defer` to
    /// finish, and then its processes are killed and its files saved.
    ///
    /// Await the result for the receipt. Releasing again gives the same one.
    pub fn release(&self) -> Release {
        self.guard.link.release();
        self.outcome()
    }

    /// The receipt to come, without releasing.
    pub fn outcome(&self) -> Release {
        Release(self.guard.link.clone())
    }
}

impl Deref for Lease {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Lease")
            .field("scope", self.scope())
            .field("start", &self.start)
            .finish_non_exhaustive()
    }
}

/// A release that is under way. Await it for the [`Receipt`], or drop it: the save goes on.
#[derive(Clone)]
pub struct Release(LeaseRef<Sandboxes>);

impl IntoFuture for Release {
    type Output = Result<Receipt>;
    type IntoFuture = BoxFuture<'static, Result<Receipt>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move { self.0.receipt().await })
    }
}

/// A labelled permit that keeps a [`Sandbox`] writable after its lease is released.
///
/// Call [`Self::done`] once its writes are made. Dropping it ends it too, but the receipt then names
/// it in [`Receipt::unfinished_holds`]. Clones share the hold, which lasts until one of them is done or
/// all are dropped.
#[derive(Clone)]
#[must_use = "dropping a hold ends it"]
pub struct Hold {
    sandbox: Sandbox,
    pub(crate) permit: Arc<PermitGuard<Sandboxes>>,
    label: String,
}

impl Drop for Hold {
    fn drop(&mut self) {
        crate::instance::tasks::keep_until_outcome(&self.permit);
    }
}

impl Hold {
    pub(crate) fn new(sandbox: Sandbox, permit: PermitGuard<Sandboxes>, label: String) -> Self {
        Self { sandbox, permit: Arc::new(permit), label }
    }

    /// The label that it was taken with.
    pub fn label(&self) -> &str {
        &self.label
    }

    /// Says that its writes are made, and ends it. Fails if it had already been abandoned or ended.
    pub async fn done(&self) -> Result<()> {
        self.permit.finish().await.map_err(|refusal| self.sandbox.explain(refusal.into()))
    }
}

impl Deref for Hold {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}

impl fmt::Debug for Hold {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Hold")
            .field("scope", self.scope())
            .field("label", &self.label)
            .finish_non_exhaustive()
    }
}

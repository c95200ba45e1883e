//! Leases, and the two ways to end one.

use std::fmt;
use std::ops::Deref;

use futures_util::future::BoxFuture;
use holdover_actors::machine::Changes;
use holdover_actors::{Ending, LeaseGuard, LeaseRef, LeaseStatus, Receipt};

use crate::api::Sandbox;
use crate::model::{Error, Result, Start};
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
        let link = &self.guard.link;
        link.released_at().is_some() || !matches!(link.status(), LeaseStatus::Active)
    }

    /// Releases the lease and returns at once. Its holds and calls in flight get `max_defer` to
    /// finish, and then its processes are killed and its files saved.
    ///
    /// Await the result for the receipt. Releasing again gives the same one.
    pub fn release(&self) -> Release {
        self.guard.link.release();
        self.outcome()
    }

    /// Ends the lease and saves nothing, so that the next one sees the last snapshot, which may be a
    /// checkpoint. Its holds are abandoned, and its container is removed.
    ///
    /// It begins at once. Await the result to know that the changes are gone for good. That fails
    /// with [`Error::LeaseEnded`] if the lease was already being saved, and after any other error
    /// the changes may be saved too.
    ///
    /// Work from before the lease is not its to give up. If that is [`unsaved`](Self::unsaved), or
    /// the store cannot vouch for it, the container's files are kept as a side snapshot. What
    /// services have written since the last snapshot is dropped.
    pub fn discard(&self) -> Discard {
        let link = Some(self.guard.link.clone()).filter(|_| !self.sandbox.lease.is_borrowed);
        Discard(link.inspect(|link| link.cut_off(Changes::Discard)))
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

/// A discard that is under way. Await it for its outcome, or drop it: it goes on.
pub struct Discard(Option<LeaseRef<Sandboxes>>);

impl IntoFuture for Discard {
    type Output = Result<()>;
    type IntoFuture = BoxFuture<'static, Result<()>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let refusal =
                "a container of your own has no snapshot to go back to; release the lease";
            let link = self.0.ok_or_else(|| Error::InvalidRequest(refusal.into()))?;
            match link.ended().await.into() {
                Error::LeaseEnded(Ending::Discarded) => match link.receipt().await {
                    Ok(_) | Err(Error::LeaseEnded(Ending::Discarded)) => Ok(()),
                    Err(error) => Err(error),
                },
                too_late => Err(too_late),
            }
        })
    }
}

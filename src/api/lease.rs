//! Leases, and the two ways to end one.

use std::fmt;
use std::ops::Deref;

use futures_util::future::BoxFuture;
use holdover_actors::machine::Changes;
use holdover_actors::{Ending, LeaseGuard, LeaseRef, LeaseStatus, Receipt};
use holdover_guest::protocol::Request;

use crate::api::Sandbox;
use crate::model::{Error, Result, Start, allowlist};
use crate::scope::Sandboxes;
use crate::settings::Network;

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

    /// Freezes the sandbox's processes, and saves its files.
    ///
    /// The lease then counts as idle. It ends, and its processes with it, after the template's
    /// `idle_timeout`, or as soon as its scope or its room is needed.
    pub async fn pause(&self) -> Result<Receipt> {
        if self.sandbox.lease.is_borrowed {
            return Err(Error::InvalidRequest("a container of your own cannot be paused".into()));
        }
        let sandbox = self.sandbox.clone();
        let pause = async move {
            let _alone = sandbox.lease.pausing.lock().await;
            let save = async {
                sandbox.tell(Request::Pause).await?;
                sandbox.checkpoint().await
            };
            match save.await {
                Ok(receipt) => {
                    sandbox.lease.link.set_paused(true);
                    Ok(receipt)
                }
                Err(error) => thaw(&sandbox).await.and(Err(error)),
            }
        };
        self.sandbox.lease.holdover.io().run_to_end(pause).await
    }

    /// Lets a paused lease's processes run on. It fails with [`Error::LeaseEnded`] if they are gone.
    pub async fn resume(&self) -> Result<()> {
        let sandbox = self.sandbox.clone();
        let resume = async move {
            let _alone = sandbox.lease.pausing.lock().await;
            thaw(&sandbox).await
        };
        self.sandbox.lease.holdover.io().run_to_end(resume).await
    }

    /// Replaces the list that [`Acquire::allow`](crate::Acquire::allow) gave, and cuts the connections that
    /// the new one does not allow. With `None`, the template's own list is all that counts.
    pub async fn set_allow(&self, entries: Option<&[String]>) -> Result<()> {
        let allow = entries.map(allowlist::parse_narrowing).transpose()?;
        let lease = &self.sandbox.lease;
        if lease.is_borrowed || (allow.is_some() && lease.terms.network == Network::Open) {
            return Err(Error::CannotNarrow("a sandbox whose network is `open`"));
        }
        self.as_owner(async move |owner| owner.narrow(allow)).await
    }

    /// The receipt to come, without releasing.
    pub fn outcome(&self) -> Release {
        Release(self.guard.link.clone())
    }
}

/// The guest is told even if no call is allowed just now, so that nothing stays frozen in a lease that goes on.
async fn thaw(sandbox: &Sandbox) -> Result<()> {
    sandbox.lease.link.set_paused(false);
    let thaw = async { sandbox.client.open(Request::Resume).await?.done().await };
    sandbox.renew().await.and(thaw.await)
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

//! What the actors need from the world.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::time::Instant;

use crate::machine::{Claimed, Maintained, Saved, Services, Started};
use crate::{Ending, Failure, Happening, Load, Scope};

/// A step in progress. It is polled on the actors' thread, so it must not block. It is dropped if
/// its deadline passes.
pub type Pending<T, B> = BoxFuture<'static, Result<T, <B as Backend>::Error>>;

/// Acts on one scope. The actor runs one step at a time.
pub trait Driver<B: Backend> {
    /// Becomes the scope's owner, waiting for another process until `deadline`.
    fn claim(&self, deadline: Instant) -> Pending<Claimed, B>;

    /// Readies a container for a lease: the one that there is, or a new one with the last snapshot
    /// in it. One with `unsaved` changes is used as it is, even if its template has changed.
    fn start(&self, request: &B::Request, unsaved: bool)
    -> Pending<(Started, Option<B::Ready>), B>;

    /// The lease that [`Self::start`] has readied begins. A [`Self::seal`] follows.
    fn grant(&self) {}

    /// Refuses the lease's further calls. Nothing may be acknowledged after this that the next
    /// [`Self::stop`] does not wait for.
    fn seal(&self);

    /// Ends the calls of the lease itself, and leaves those of its holds.
    fn revoke(&self) {}

    /// Ends the sandbox's processes, and verifies it.
    fn stop(&self, services: Services) -> Pending<(), B>;

    /// Makes the files durable.
    fn save(&self) -> Pending<Saved, B>;

    /// Gives up a lease's container without saving it. With `unsaved`, it also has changes from
    /// before the lease.
    fn discard(&self, unsaved: bool) -> Pending<(), B>;

    /// Makes sure, before a container is removed, that what was saved from it is still there.
    fn confirm(&self) -> Pending<(), B> {
        Box::pin(std::future::ready(Ok(())))
    }

    /// Removes the container, which has nothing unsaved. Depending on the `reason`, the driver may
    /// keep it stopped, as a cache of its own.
    fn remove(&self, reason: Ending) -> Pending<(), B>;

    /// Lets the [`Self::remove`] that is running end before the container has gone, since a lease
    /// is waiting. The driver must finish the removal by the end of [`Self::disown`].
    fn hurry(&self) {}

    /// Stops the container without removing it.
    fn halt(&self) -> Pending<(), B>;

    /// Runs a job: a maintenance turn's, or one that a lease asks for.
    fn maintain(&self, job: B::Job) -> Pending<Maintained, B>;

    /// Gives up the scope, and whatever container it still has.
    fn disown(&self) -> Pending<(), B>;
}

/// Makes drivers, and hears what becomes of them.
pub trait Backend: Send + Sync + Sized + 'static {
    /// What a caller asks of a lease.
    type Request: Send + Unpin + 'static;
    /// What a lease is given to work with.
    type Ready: Send + Unpin + 'static;
    /// The work of a maintenance turn.
    type Job: Send + Unpin + 'static;
    /// Why a step failed.
    type Error: Failure;

    /// A driver that owns nothing yet.
    fn driver(&self, scope: &Scope, notices: Notices) -> Box<dyn Driver<Self>>;

    /// The most sandboxes that one tenant may have, if it has a cap of its own.
    fn tenant_cap(&self, tenant: &str) -> Option<usize>;

    /// Names a lease to the callers that it keeps waiting.
    fn describe(request: &Self::Request) -> String;

    /// Called on the actors' thread, so it must not block.
    fn observe(&self, scope: &Scope, happening: Happening<Self::Error>);

    /// Called on the actors' thread whenever the load may have changed.
    fn measure(&self, _: Load) {}
}

/// What a driver reports between steps.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Notice {
    /// Another process is waiting for the scope.
    Wanted,
    /// Another process has been given the scope, because this one was out of touch.
    Deposed,
    /// Traffic has reached one of the sandbox's ports.
    Traffic,
    /// The container has changes that its last save did not find.
    Changed,
    /// The container has stopped, or is gone.
    Died,
    /// The engine is about to remove the container, so it must be saved now.
    Terminating,
}

/// Takes a driver's notices to its actor.
pub type Notices = Arc<dyn Fn(Notice) + Send + Sync>;

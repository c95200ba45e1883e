//! Holds, and children, which are holds for subagents.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Instant;

use futures_util::future::BoxFuture;
use holdover_actors::machine::Permit;

use super::sandbox::checked_name;
use crate::api::{Sandbox, Task};
use crate::instance::held::{Held, Processes};
use crate::model::{Result, check_variables};

impl Sandbox {
    /// Keeps the sandbox writable after the lease is released, until the hold is done or
    /// dropped, or `max_defer` has passed. The label names it in the receipt unless it was done.
    ///
    /// A task of your own ends with its runtime. [`Self::spawn`] runs one that does not. A hold
    /// that is taken through a child is a child too, with the same variables.
    pub async fn hold(&self, label: impl Into<String>) -> Result<Hold> {
        self.take_hold(label.into(), self.child.map(|_| self.env.clone())).await
    }

    /// A hold for a subagent. It works on the same files, gets none of the lease's variables, and
    /// its processes are killed when it ends. Await the result, or give it variables first.
    ///
    /// ```no_run
    /// # async fn example(lease: holdover::Lease) -> holdover::Result<()> {
    /// let child = lease.child("reviewer").env("TOKEN", "read-only").await?;
    /// child.exec("./review.sh").await?;
    /// child.done().await
    /// # }
    /// ```
    pub fn child(&self, label: impl Into<String>) -> Child {
        Child { parent: self.clone(), label: label.into(), env: Vec::new() }
    }

    /// With `own_env`, the hold is a child.
    async fn take_hold(
        &self,
        label: String,
        own_env: Option<Arc<[(String, String)]>>,
    ) -> Result<Hold> {
        let label = checked_name("a hold's label", label)?;
        let permit = self.lease.link.permit(self.via, Permit::Hold(label.clone())).await;
        let permit = permit.map_err(|refusal| self.explain(refusal.into()))?;
        let sandbox = Self {
            lease: self.lease.clone(),
            client: self.client.for_hold(),
            via: Some(permit.id()),
            child: own_env.is_some().then(|| permit.id().number()),
            env: own_env.unwrap_or_else(|| self.env.clone()),
        };
        let processes = sandbox.child.map(|child| Processes {
            child,
            client: sandbox.client.clone(),
            io: self.lease.holdover.io().clone(),
            span: self.lease.span.clone(),
        });
        let trace = self.lease.log.span("hold");
        trace.set("holdover.label", &label);
        Ok(Hold { sandbox, held: Held::new(permit, processes, trace), label })
    }
}

/// A request for a child. Await it for its [`Hold`].
#[must_use = "it does nothing until it is awaited"]
pub struct Child {
    parent: Sandbox,
    label: String,
    env: Vec<(String, String)>,
}

impl Child {
    /// Sets a variable for the child's commands. Holdover never stores or logs it.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// Runs `work` under the child in the background, as [`Sandbox::spawn`] does under a hold.
    pub async fn spawn<T, E, F>(self, work: impl FnOnce(Hold) -> F) -> Result<Task<Result<T, E>>>
    where
        T: Send + 'static,
        E: fmt::Display + Send + 'static,
        F: Future<Output = Result<T, E>> + Send + 'static,
    {
        self.parent.clone().spawn_under(self.into_future(), work).await
    }
}

impl IntoFuture for Child {
    type Output = Result<Hold>;
    type IntoFuture = BoxFuture<'static, Result<Hold>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            check_variables(&self.env)?;
            self.parent.take_hold(self.label, Some(self.env.into())).await
        })
    }
}

/// A labelled permit that keeps a [`Sandbox`] writable after its lease is released.
///
/// Call [`Self::done`] once its writes are made. Dropping it ends it too, but the receipt then names
/// it in [`Receipt::unfinished_holds`](crate::Receipt::unfinished_holds). Clones share the hold,
/// which lasts until one of them is done or all are dropped.
#[derive(Clone)]
#[must_use = "dropping a hold ends it"]
pub struct Hold {
    sandbox: Sandbox,
    pub(crate) held: Arc<Held>,
    label: String,
}

impl Drop for Hold {
    fn drop(&mut self) {
        crate::instance::tasks::keep_until_outcome(&self.held);
    }
}

impl Hold {
    /// The label that it was taken with.
    pub fn label(&self) -> &str {
        &self.label
    }

    /// Says that its writes are made, and ends it. Fails if it had already been abandoned or ended.
    /// A child's processes are gone when this returns.
    pub async fn done(&self) -> Result<()> {
        self.held.finish().await.map_err(|error| self.sandbox.explain(error))
    }

    /// Waits until the hold is in somebody's way: a caller or another process waits for the scope,
    /// or Holdover is closing. Work that was put off should then be finished at once.
    ///
    /// It also returns once the hold has [`ended`](Self::ended), so that it never waits for ever.
    pub async fn wanted(&self) {
        self.held.finished.run_until_cancelled(self.lease.link.wanted()).await;
    }

    /// Whether a caller, another process or a shutdown waits for the scope.
    pub fn is_wanted(&self) -> bool {
        self.lease.link.outlook().is_wanted
    }

    /// Waits until the hold is over: it was abandoned, its sandbox was lost, its lease was
    /// discarded, or a clone was done. Its calls fail from then on.
    pub async fn ended(&self) {
        self.held.finished.run_until_cancelled(self.lease.link.ended()).await;
    }

    /// Fails if it has ended. Unlike a call, this does not put the lease's expiry off.
    #[cfg(feature = "server")]
    pub(crate) fn check(&self) -> Result<()> {
        let done = self.held.finished.is_cancelled().then_some(holdover_actors::Ending::Released);
        let ending = self.lease.link.status().ending().or(done);
        ending.map_or(Ok(()), |reason| Err(self.explain(crate::model::Error::LeaseEnded(reason))))
    }

    /// Wakes those who watch it, so that their clones go and it ends as unfinished.
    #[cfg(feature = "server")]
    pub(crate) fn give_up(&self) -> Result<()> {
        self.check().map(|()| self.held.finished.cancel())
    }

    /// When the hold is abandoned unless it is done. There is no such time until the lease is
    /// released or Holdover begins to close, and closing can bring it forward.
    pub fn deadline(&self) -> Option<Instant> {
        let link = &self.lease.link;
        let own = link.released_at().map(|at| at + self.lease.terms.max_defer);
        own.into_iter().chain(link.outlook().deadline).min().map(Into::into)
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

//! The callers' way to the registry. It works from any thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use actix::{Actor, Addr};
use tokio::sync::oneshot;
use tokio::time::Instant;
use tracing::Span;

use crate::machine::Needs;
use crate::registry::{
    Bounds, CloseAll, Enqueue, Flush, Inspect, LeaseOf, ReleaseScope, ScopeRegistry, ScopeView,
    SetBounds, Withdraw,
};
use crate::sandbox::{ErrorOf, ReplyTo, Work};
use crate::{Backend, LeaseGuard, LeaseRef, Left, Refusal, Scope};

/// The way in to a [`ScopeRegistry`].
pub struct Registry<B: Backend> {
    actor: Addr<ScopeRegistry<B>>,
    calls: AtomicU64,
    closed: AtomicBool,
}

impl<B: Backend> Registry<B> {
    /// Starts a registry on the current actix arbiter.
    pub fn start(backend: Arc<B>, bounds: Bounds) -> Self {
        Self {
            actor: ScopeRegistry::new(backend, bounds).start(),
            calls: AtomicU64::new(0),
            closed: AtomicBool::new(false),
        }
    }

    /// Waits at most `wait` for the scope's turn, and then for its sandbox to be ready.
    pub async fn acquire(
        &self,
        scope: Scope,
        request: B::Request,
        wait: Duration,
    ) -> Result<(LeaseGuard<B>, B::Ready), ErrorOf<B>> {
        self.take_turn(scope, wait, |reply| Work::Lease(request, reply)).await
    }

    /// Waits at most `wait` for the scope's turn, and then for `job` to be done.
    pub async fn maintain(
        &self,
        scope: Scope,
        needs: Needs,
        job: B::Job,
        wait: Duration,
    ) -> Result<(), ErrorOf<B>> {
        self.take_turn(scope, wait, |reply| Work::Job(needs, Some(job), reply)).await
    }

    async fn take_turn<T>(
        &self,
        scope: Scope,
        wait: Duration,
        work: impl FnOnce(ReplyTo<T, B>) -> Work<B>,
    ) -> Result<T, ErrorOf<B>> {
        let (reply, answer) = oneshot::channel();
        let call = self.calls.fetch_add(1, Relaxed);
        self.actor.do_send(Enqueue {
            scope: scope.clone(),
            call,
            work: work(reply),
            wait,
            span: Span::current(),
        });
        let mut waiting =
            Waiting { answer, registry: &self.actor, withdraw: Some(Withdraw { scope, call }) };
        let answer = (&mut waiting.answer).await;
        waiting.withdraw = None;
        answer.unwrap_or_else(|_| Err(self.silence().into()))
    }

    fn silence(&self) -> Refusal {
        if self.closed.load(Relaxed) { Refusal::Closed } else { Refusal::Crashed }
    }

    /// What is known here of one scope, or of all.
    pub async fn inspect(
        &self,
        scope: Option<Scope>,
    ) -> Result<Vec<ScopeView<ErrorOf<B>>>, Refusal> {
        let (reply, answer) = oneshot::channel();
        self.actor.do_send(Inspect { scope, reply });
        answer.await.map_err(|_| self.silence())
    }

    /// Replaces the bounds, and looks at the tenants' caps again. No turn is cut short for them.
    pub fn set_bounds(&self, bounds: Bounds) {
        self.actor.do_send(SetBounds(bounds));
    }

    /// Waits until the backend has been told the load that earlier calls have left.
    pub async fn flush(&self) -> Result<(), Refusal> {
        let (reply, answer) = oneshot::channel();
        self.actor.do_send(Flush(reply));
        answer.await.map_err(|_| self.silence())
    }

    /// The scope's lease, from when it is granted until it is settled. Its status reflects any
    /// release that came before this call.
    pub async fn lease_of(&self, scope: Scope) -> Option<LeaseRef<B>> {
        let (reply, answer) = oneshot::channel();
        self.actor.do_send(LeaseOf { scope, reply });
        answer.await.ok()
    }

    /// Releases the scope's lease for its holder, and says whether there was one.
    pub async fn release(&self, scope: Scope) -> Result<bool, Refusal> {
        let (reply, answer) = oneshot::channel();
        self.actor.do_send(ReleaseScope { scope, reply });
        answer.await.map_err(|_| self.silence())
    }

    /// Fails the waiters, ends leases and holds by `grace`, and waits until `deadline` for every
    /// sandbox to be saved. Gives the containers that were left.
    pub async fn close(
        &self,
        grace: Instant,
        deadline: Instant,
    ) -> Result<Vec<(Scope, Left<ErrorOf<B>>)>, Refusal> {
        self.closed.store(true, Relaxed);
        let (reply, answer) = oneshot::channel();
        self.actor.do_send(CloseAll { grace, deadline, reply });
        answer.await.map_err(|_| Refusal::Closed)
    }
}

/// Takes a caller out of its queue if its future is dropped.
struct Waiting<'a, T, B: Backend> {
    answer: oneshot::Receiver<T>,
    registry: &'a Addr<ScopeRegistry<B>>,
    withdraw: Option<Withdraw>,
}

impl<T, B: Backend> Drop for Waiting<'_, T, B> {
    fn drop(&mut self) {
        self.answer.close();
        self.withdraw.take().into_iter().for_each(|withdraw| self.registry.do_send(withdraw));
    }
}

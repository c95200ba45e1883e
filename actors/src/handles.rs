//! The callers' side of the actors. These work from any thread, and dropping them never blocks.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use actix::{Actor, Addr};
use tokio::sync::{oneshot, watch};
use tokio::time::Instant;
use tracing::Span;

use crate::machine::{LeaseId, Needs, Permit, PermitId};
use crate::registry::{
    Bounds, CloseAll, Enqueue, Inspect, ReleaseScope, ScopeRegistry, ScopeView, Withdraw,
};
use crate::sandbox::{ErrorOf, Hold, Release, ReplyTo, RunJob, SandboxActor, Work, WriteDone};
use crate::{Backend, Ending, Left, Receipt, Refusal, Scope};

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

/// How far a lease has got.
#[derive(Debug, Clone)]
pub enum LeaseStatus<E> {
    /// It has not been released.
    Active,
    /// It has been released, and waits for its holds.
    Draining,
    /// It and its holds are over.
    Saving(Ending),
    /// Its save has ended too.
    Settled(Ending, Result<Receipt, E>),
}

impl<E> LeaseStatus<E> {
    /// Why the lease and its holds ended, once they have.
    pub fn ending(&self) -> Option<Ending> {
        match self {
            Self::Active | Self::Draining => None,
            Self::Saving(reason) | Self::Settled(reason, _) => Some(*reason),
        }
    }
}

/// Refers to a lease without keeping it.
pub struct LeaseRef<B: Backend> {
    pub(crate) actor: Addr<SandboxActor<B>>,
    pub(crate) id: LeaseId,
    pub(crate) status: watch::Receiver<LeaseStatus<ErrorOf<B>>>,
}

impl<B: Backend> Clone for LeaseRef<B> {
    fn clone(&self) -> Self {
        Self { actor: self.actor.clone(), id: self.id, status: self.status.clone() }
    }
}

impl<B: Backend> LeaseRef<B> {
    /// Asks for a hold, or for a permit to make a call, through the hold `via` or the lease itself.
    ///
    /// The request is sent before this returns, so it is ahead of any later release.
    pub fn permit(
        &self,
        via: Option<PermitId>,
        permit: Permit,
    ) -> impl Future<Output = Result<PermitGuard<B>, Refusal>> + use<B> {
        let (reply, answer) = oneshot::channel();
        self.actor.do_send(Hold { lease: self.clone(), via, permit, reply });
        let lease = self.clone();
        async move { answer.await.unwrap_or_else(|_| Err(lease.silence())) }
    }

    /// Releases the lease. Only the first release does anything.
    pub fn release(&self) {
        self.actor.do_send(Release(Some(self.id)));
    }

    /// How far the lease has got.
    pub fn status(&self) -> LeaseStatus<ErrorOf<B>> {
        self.status.borrow().clone()
    }

    /// Waits until the lease has been released or has ended.
    pub async fn released(&self) {
        // An error means that the actor has gone, and the lease with it.
        drop(self.status.clone().wait_for(|status| !matches!(status, LeaseStatus::Active)).await);
    }

    /// Waits until the lease and its holds are over, and says why.
    pub async fn ended(&self) -> Refusal {
        let mut status = self.status.clone();
        // An error means that the actor has gone, which `silence` accounts for.
        drop(status.wait_for(|status| status.ending().is_some()).await);
        self.silence()
    }

    /// Waits for the lease's save.
    pub async fn receipt(&self) -> Result<Receipt, ErrorOf<B>> {
        let mut status = self.status.clone();
        let settled = status.wait_for(|status| matches!(status, LeaseStatus::Settled(..))).await;
        match settled.as_deref() {
            Ok(LeaseStatus::Settled(_, result)) => result.clone(),
            _ => Err(Refusal::Crashed.into()),
        }
    }

    /// Why the actor no longer answers for this lease.
    fn silence(&self) -> Refusal {
        self.status.borrow().ending().map_or(Refusal::Crashed, Refusal::LeaseEnded)
    }
}

/// A lease. Dropping it releases it.
pub struct LeaseGuard<B: Backend> {
    /// The lease.
    pub link: LeaseRef<B>,
    /// Whether the container has changes that an earlier save could not make durable.
    pub unsaved: bool,
}

impl<B: Backend> Drop for LeaseGuard<B> {
    fn drop(&mut self) {
        self.link.release();
    }
}

/// A hold or a call in flight. Dropping it is `WriteDone`.
pub struct PermitGuard<B: Backend> {
    lease: LeaseRef<B>,
    id: PermitId,
}

impl<B: Backend> PermitGuard<B> {
    pub(crate) fn new(lease: LeaseRef<B>, id: PermitId) -> Self {
        Self { lease, id }
    }

    /// Names it in further permits.
    pub fn id(&self) -> PermitId {
        self.id
    }

    /// Has the scope's actor run a job for this call. Dropping the future cancels the job.
    pub async fn run(&self, job: B::Job) -> Result<(), ErrorOf<B>> {
        let (reply, answer) = oneshot::channel();
        self.lease.actor.do_send(RunJob { lease: self.lease.id, permit: self.id, job, reply });
        answer.await.unwrap_or_else(|_| Err(self.lease.silence().into()))
    }

    /// Ends it, and fails if it had been cut off or ended before.
    pub async fn finish(&self) -> Result<(), Refusal> {
        let (reply, answer) = oneshot::channel();
        self.lease.actor.do_send(WriteDone {
            lease: self.lease.id,
            permit: self.id,
            reply: Some(reply),
        });
        answer.await.unwrap_or_else(|_| Err(self.lease.silence()))
    }
}

impl<B: Backend> Drop for PermitGuard<B> {
    fn drop(&mut self) {
        self.lease.actor.do_send(WriteDone { lease: self.lease.id, permit: self.id, reply: None });
    }
}

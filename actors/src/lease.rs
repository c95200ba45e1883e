//! The callers' handles to a lease and its permits. They work from any thread, and dropping them
//! never blocks.

use std::sync::{Arc, OnceLock};

use actix::Addr;
use tokio::sync::{oneshot, watch};
use tokio::time::Instant;

use crate::machine::{Changes, LeaseId, Outlook, Permit, PermitId};
use crate::sandbox::{CutOff, ErrorOf, Hold, Release, RunJob, SandboxActor, SetPaused, WriteDone};
use crate::{Backend, Ending, Receipt, Refusal};

/// What a scope's actor publishes about its lease.
pub(crate) struct LeaseNews<E> {
    pub status: LeaseStatus<E>,
    pub outlook: Outlook,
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
    actor: Addr<SandboxActor<B>>,
    pub(crate) id: LeaseId,
    news: watch::Receiver<LeaseNews<ErrorOf<B>>>,
    released_at: Arc<OnceLock<Instant>>,
}

impl<B: Backend> Clone for LeaseRef<B> {
    fn clone(&self) -> Self {
        Self {
            actor: self.actor.clone(),
            id: self.id,
            news: self.news.clone(),
            released_at: self.released_at.clone(),
        }
    }
}

impl<B: Backend> LeaseRef<B> {
    pub(crate) fn new(
        actor: Addr<SandboxActor<B>>,
        id: LeaseId,
        news: watch::Receiver<LeaseNews<ErrorOf<B>>>,
    ) -> Self {
        Self { actor, id, news, released_at: Arc::default() }
    }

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
        self.released_at.get_or_init(Instant::now);
        self.actor.do_send(Release(Some(self.id)));
    }

    /// When its holder released it. This is known a moment before the actor hears of it.
    pub fn released_at(&self) -> Option<Instant> {
        self.released_at.get().copied()
    }

    /// Ends the lease at once, and abandons its holds. It does nothing once the lease is over.
    pub fn cut_off(&self, changes: Changes) {
        self.released_at.get_or_init(Instant::now);
        self.actor.do_send(CutOff(self.id, changes));
    }

    /// A paused lease ends after the idle timeout, or once its scope or its room is needed.
    pub fn set_paused(&self, is_paused: bool) {
        self.actor.do_send(SetPaused(self.id, is_paused));
    }

    /// How far the lease has got.
    pub fn status(&self) -> LeaseStatus<ErrorOf<B>> {
        self.news.borrow().status.clone()
    }

    /// What its holds can expect.
    pub fn outlook(&self) -> Outlook {
        self.news.borrow().outlook
    }

    /// Also ends if the actor has gone, and the lease with it.
    async fn until(&self, is_reached: impl Fn(&LeaseNews<ErrorOf<B>>) -> bool) {
        drop(self.news.clone().wait_for(is_reached).await);
    }

    /// Waits until somebody waits for the scope, or the lease and its holds are over.
    pub async fn wanted(&self) {
        self.until(|news| news.outlook.is_wanted || news.status.ending().is_some()).await;
    }

    /// Waits until the lease has been released or has ended.
    pub async fn released(&self) {
        self.until(|news| !matches!(news.status, LeaseStatus::Active)).await;
    }

    /// Waits until the lease and its holds are over, and says why.
    pub async fn ended(&self) -> Refusal {
        self.until(|news| news.status.ending().is_some()).await;
        self.silence()
    }

    /// Waits for the lease's save.
    pub async fn receipt(&self) -> Result<Receipt, ErrorOf<B>> {
        self.until(|news| matches!(news.status, LeaseStatus::Settled(..))).await;
        match self.status() {
            LeaseStatus::Settled(_, result) => result,
            _ => Err(Refusal::Crashed.into()),
        }
    }

    /// Why the actor no longer answers for this lease.
    fn silence(&self) -> Refusal {
        self.news.borrow().status.ending().map_or(Refusal::Crashed, Refusal::LeaseEnded)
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

//! What callers and sandbox actors tell the registry.

use std::collections::BTreeSet;
use std::time::Duration;

use actix::{Context, Handler};
use tokio::sync::oneshot;
use tokio::time::Instant;
use tracing::Span;

use super::{CloseReply, Entry, ScopeRegistry, ScopeView, UPKEEP, Waiter};
use crate::machine::Status;
use crate::sandbox::{CallerGone, Close, ErrorOf, FindLease, Release, Work};
use crate::{Backend, LeaseRef, Left, Refusal, Scope, ScopeState};

pub(crate) struct Enqueue<B: Backend> {
    pub scope: Scope,
    /// Names the caller in a later [`Withdraw`].
    pub call: u64,
    pub work: Work<B>,
    pub wait: Duration,
    pub span: Span,
}

pub(crate) struct Withdraw {
    pub scope: Scope,
    pub call: u64,
}

pub(crate) struct Report {
    pub scope: Scope,
    pub generation: u64,
    pub status: Status,
    pub turns_ended: u64,
    pub unsaved: bool,
}

pub(crate) struct Disowned<B: Backend> {
    pub scope: Scope,
    pub left: Option<Left<ErrorOf<B>>>,
}

pub(crate) struct ActorEnded {
    pub scope: Scope,
    pub generation: u64,
}

pub(crate) struct Inspect<B: Backend> {
    pub scope: Option<Scope>,
    pub reply: oneshot::Sender<Vec<ScopeView<ErrorOf<B>>>>,
}

pub(crate) struct Flush(pub oneshot::Sender<()>);

pub(crate) struct SetBounds(pub super::Bounds);

pub(crate) struct LeaseOf<B: Backend> {
    pub scope: Scope,
    pub reply: oneshot::Sender<LeaseRef<B>>,
}

pub(crate) struct ReleaseScope {
    pub scope: Scope,
    pub reply: oneshot::Sender<bool>,
}

pub(crate) struct CloseAll<B: Backend> {
    pub grace: Instant,
    pub deadline: Instant,
    pub reply: CloseReply<B>,
}

crate::messages!(Withdraw, Report, ActorEnded, Flush, ReleaseScope, SetBounds; Enqueue, Disowned, Inspect, LeaseOf, CloseAll);

/// Longer waits are cut to this, which keeps them within what a timer can express.
const LONGEST_WAIT: Duration = Duration::from_secs(365 * 24 * 60 * 60);

impl<B: Backend> ScopeRegistry<B> {
    /// Whether the tenant has its share of the places in the queues, or all shares are taken.
    fn is_full_for(&self, tenant: &str) -> bool {
        let (all, share) = (self.deadlines.len(), self.bounds.waiters);
        let own = self.entries.iter().filter(|(scope, _)| scope.tenant() == tenant);
        // The first test only saves the count.
        (all >= share && own.map(|(_, entry)| entry.queue.len()).sum::<usize>() >= share)
            || all >= share.saturating_mul(super::TENANT_SHARES)
    }
}

impl<B: Backend> Handler<Enqueue<B>> for ScopeRegistry<B> {
    type Result = ();

    fn handle(
        &mut self,
        Enqueue { scope, call, work, wait, span }: Enqueue<B>,
        context: &mut Context<Self>,
    ) {
        let queued = self.entries.get(&scope).map_or(0, |entry| entry.queue.len());
        if self.closing.is_some() {
            return work.answer(Err(Refusal::Closed.into()));
        } else if (queued >= self.bounds.waiters_per_scope && work.turn() != UPKEEP)
            || self.is_full_for(scope.tenant())
        {
            return work.answer(Err(Refusal::QueueFull.into()));
        }
        let mut entry =
            self.entries.remove(&scope).unwrap_or_else(|| self.new_entry(&scope, context));
        let (ticket, arrived) = (self.next_ticket(), Instant::now());
        let deadline = arrived + wait.min(LONGEST_WAIT);
        entry.queue.insert(ticket, Waiter { call, work, arrived, deadline, span });
        self.entries.insert(scope.clone(), entry);
        self.deadlines.insert((deadline, ticket), scope.clone());
        self.schedule(&scope, context);
    }
}

impl<B: Backend> Handler<Withdraw> for ScopeRegistry<B> {
    type Result = ();

    fn handle(&mut self, Withdraw { scope, call }: Withdraw, context: &mut Context<Self>) {
        let Some(entry) = self.entries.get(&scope) else { return };
        match entry.queue.iter().find(|(_, waiter)| waiter.call == call) {
            Some((&ticket, _)) => self.refuse(&scope, ticket, Refusal::ScopeBusy(None), context),
            None => entry.actor.do_send(CallerGone),
        }
    }
}

impl<B: Backend> Handler<Report> for ScopeRegistry<B> {
    type Result = ();

    fn handle(&mut self, report: Report, context: &mut Context<Self>) {
        let scope = report.scope;
        let Some(entry) =
            self.entries.get_mut(&scope).filter(|entry| entry.generation == report.generation)
        else {
            return;
        };
        (entry.status, entry.unsaved) = (report.status, report.unsaved);
        // It may have been resumed before it heard.
        entry.is_preempted &= entry.status.phase != crate::ScopeState::Leased;
        if report.turns_ended == entry.turns_admitted {
            entry.is_preempted = false;
            entry.current = None;
            if entry.status.live {
                self.live.insert(scope.clone());
            } else {
                self.live.remove(&scope);
            }
        }
        self.schedule(&scope, context);
    }
}

impl<B: Backend> Handler<Disowned<B>> for ScopeRegistry<B> {
    type Result = ();

    fn handle(&mut self, Disowned { scope, left }: Disowned<B>, _: &mut Context<Self>) {
        match left {
            Some(left) => self.left.insert(scope.clone(), left),
            None => self.left.remove(&scope),
        };
        self.measure(&scope);
    }
}

impl<B: Backend> Handler<ActorEnded> for ScopeRegistry<B> {
    type Result = ();

    /// An actor that ends while it still has an entry has panicked. Its container stays in the
    /// catalog, so the next turn adopts and saves it.
    fn handle(
        &mut self,
        ActorEnded { scope, generation }: ActorEnded,
        context: &mut Context<Self>,
    ) {
        if self.entries.get(&scope).is_none_or(|entry| entry.generation != generation) {
            return;
        }
        tracing::error!(%scope, "the scope's actor has crashed");
        let fresh = self.new_entry(&scope, context);
        if let Some(dead) = self.entries.remove(&scope) {
            if dead.unsaved {
                self.left.insert(scope.clone(), Left::Unsaved(Refusal::Crashed.into()));
            }
            self.entries.insert(scope.clone(), Entry { queue: dead.queue, ..fresh });
        }
        self.live.remove(&scope);
        self.schedule(&scope, context);
    }
}

impl<B: Backend> Handler<Inspect<B>> for ScopeRegistry<B> {
    type Result = ();

    fn handle(&mut self, Inspect { scope, reply }: Inspect<B>, _: &mut Context<Self>) {
        let scopes: BTreeSet<&Scope> = match &scope {
            Some(scope) => [scope].into(),
            None => self.entries.keys().chain(self.left.keys()).collect(),
        };
        let view = |scope: &Scope| {
            let (entry, left) = (self.entries.get(scope), self.left.get(scope).cloned());
            (entry.is_some() || left.is_some()).then(|| ScopeView {
                scope: scope.clone(),
                status: entry.map(|entry| entry.status.clone()).unwrap_or_default(),
                waiting: entry.map_or(0, |entry| entry.queue.len()),
                is_lease_pending: entry.is_some_and(Entry::is_lease_pending),
                left,
            })
        };
        drop(reply.send(scopes.into_iter().filter_map(view).collect()));
    }
}

impl<B: Backend> Handler<Flush> for ScopeRegistry<B> {
    type Result = ();

    fn handle(&mut self, Flush(reply): Flush, _: &mut Context<Self>) {
        let _ = reply.send(());
    }
}

impl<B: Backend> Handler<SetBounds> for ScopeRegistry<B> {
    type Result = ();

    fn handle(&mut self, SetBounds(bounds): SetBounds, context: &mut Context<Self>) {
        self.bounds = bounds;
        self.make_room();
        self.settle(context);
    }
}

impl<B: Backend> Handler<LeaseOf<B>> for ScopeRegistry<B> {
    type Result = ();

    fn handle(&mut self, LeaseOf { scope, reply }: LeaseOf<B>, _: &mut Context<Self>) {
        self.entries.get(&scope).inspect(|entry| entry.actor.do_send(FindLease(reply)));
    }
}

impl<B: Backend> Handler<ReleaseScope> for ScopeRegistry<B> {
    type Result = ();

    fn handle(&mut self, ReleaseScope { scope, reply }: ReleaseScope, _: &mut Context<Self>) {
        let has_lease = |entry: &&Entry<B>| {
            matches!(entry.status.phase, ScopeState::Leased | ScopeState::Draining)
        };
        let entry = self.entries.get(&scope).filter(has_lease);
        entry.inspect(|entry| entry.actor.do_send(Release(None)));
        let _ = reply.send(entry.is_some_and(|entry| entry.status.phase == ScopeState::Leased));
    }
}

impl<B: Backend> Handler<CloseAll<B>> for ScopeRegistry<B> {
    type Result = ();

    fn handle(
        &mut self,
        CloseAll { grace, deadline, reply }: CloseAll<B>,
        context: &mut Context<Self>,
    ) {
        self.closing.get_or_insert((deadline, Vec::new())).1.push(reply);
        self.deadlines.clear();
        self.starved.clear();
        for entry in self.entries.values_mut() {
            std::mem::take(&mut entry.queue)
                .into_values()
                .for_each(|waiter| waiter.work.answer(Err(Refusal::Closed.into())));
            entry.actor.do_send(Close(grace));
        }
        for scope in self.entries.keys().cloned().collect::<Vec<_>>() {
            self.forget_if_done(&scope);
            self.measure(&scope);
        }
        self.settle(context);
    }
}

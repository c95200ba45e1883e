//! The actor that queues each scope's callers and bounds the live sandboxes.

mod capacity;
mod messages;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::SystemTime;

use actix::{Actor, Addr, AsyncContext, Context};
use tokio::sync::oneshot;
use tokio::time::Instant;
use tracing::Span;

use crate::alarm::Alarm;
use crate::machine::{Needs, Queue, Status, Turn};
use crate::sandbox::{Admit, Dismiss, ErrorOf, Queued, SandboxActor, Work};
use crate::{Backend, Happening, Holder, Left, Refusal, Scope, ScopeState};
pub(crate) use messages::{
    ActorEnded, CloseAll, Disowned, Enqueue, Flush, Inspect, LeaseOf, ReleaseScope, Report,
    SetBounds, Withdraw,
};

/// How many tenants can use the whole of their share of something at once.
pub const TENANT_SHARES: usize = 16;

/// How much a registry takes on.
#[derive(Debug, Clone, Copy)]
pub struct Bounds {
    /// The most live sandboxes.
    pub sandboxes: usize,
    /// The most callers that may wait for one scope.
    pub waiters_per_scope: usize,
    /// The most callers that may wait for all of one tenant's scopes.
    pub waiters: usize,
}

/// How busy a registry is.
#[derive(Debug, Clone, Copy)]
pub struct Load {
    /// The sandboxes that count against the bound.
    pub sandboxes: usize,
    /// The scopes whose last save failed.
    pub unsaved: usize,
    /// The callers in all queues.
    pub waiting: usize,
}

/// What a registry knows of a scope.
#[derive(Debug, Clone)]
pub struct ScopeView<E> {
    /// The scope.
    pub scope: Scope,
    /// What its actor last reported.
    pub status: Status,
    /// How many callers are in its queue.
    pub waiting: usize,
    /// Whether somebody has asked for a lease, and does not have it yet.
    pub is_lease_pending: bool,
    /// Why its container was left, if it was.
    pub left: Option<Left<E>>,
}

/// A position in the order of arrival, across all scopes.
type Ticket = u64;

struct Waiter<B: Backend> {
    call: u64,
    work: Work<B>,
    arrived: Instant,
    deadline: Instant,
    span: Span,
}

impl<B: Backend> Waiter<B> {
    fn urgency(&self) -> Queue {
        match self.work.turn() {
            Turn::Job(Needs::Nothing) => Queue::Disposal,
            // One that only tries its luck is about to leave.
            turn if turn == UPKEEP || self.deadline == self.arrived => Queue::Empty,
            _ => Queue::Caller,
        }
    }
}

/// A scope that has a sandbox, a turn or a waiter.
struct Entry<B: Backend> {
    actor: Addr<SandboxActor<B>>,
    generation: u64,
    queue: BTreeMap<Ticket, Waiter<B>>,
    /// The turn that the actor has not finished, if any.
    current: Option<Turn>,
    /// Who got the latest turn, and when.
    latest: Option<(String, SystemTime)>,
    turns_admitted: u64,
    status: Status,
    unsaved: bool,
    /// Whether its paused lease has been told to end, so that its room is on the way.
    is_preempted: bool,
    /// What the actor was last told of the queue.
    told: Queue,
}

impl<B: Backend> Entry<B> {
    fn holder(&self) -> Option<Box<Holder>> {
        let (who, since) = self.latest.clone().filter(|_| self.current.is_some())?;
        let (state, holds) = (self.status.phase, self.status.holds.clone());
        Some(Box::new(Holder { who, since: Some(since), state, holds }))
    }

    fn is_lease_pending(&self) -> bool {
        (self.current == Some(Turn::Lease) && self.status.phase == ScopeState::Starting)
            || self.queue.values().any(|waiter| waiter.work.turn() == Turn::Lease)
    }

    fn tell_of_queue(&mut self) {
        let queue = self.queue.values().map(Waiter::urgency).max().unwrap_or(Queue::Empty);
        if std::mem::replace(&mut self.told, queue) != queue {
            self.actor.do_send(Queued(queue));
        }
    }
}

/// Collection and repair, which go first, so that a scope that is never idle still gets them.
const UPKEEP: Turn = Turn::Job(Needs::SaveTried);

type CloseReply<B> = oneshot::Sender<Vec<(Scope, Left<ErrorOf<B>>)>>;

/// Keeps a first-in first-out queue for each scope, and the bound on live sandboxes.
pub struct ScopeRegistry<B: Backend> {
    backend: Arc<B>,
    bounds: Bounds,
    entries: HashMap<Scope, Entry<B>>,
    /// The scopes that count against the bound.
    live: HashSet<Scope>,
    /// The waiters that are first in their scope and need room.
    starved: BTreeMap<Ticket, Scope>,
    /// Every waiter, by when it gives up.
    deadlines: BTreeMap<(Instant, Ticket), Scope>,
    left: HashMap<Scope, Left<ErrorOf<B>>>,
    /// The scopes whose last save failed.
    failing: HashSet<Scope>,
    tickets: u64,
    /// The deadline for closing, and the callers that wait for it to finish.
    closing: Option<(Instant, Vec<CloseReply<B>>)>,
    alarm: Alarm,
}

impl<B: Backend> Actor for ScopeRegistry<B> {
    type Context = Context<Self>;
}

impl<B: Backend> ScopeRegistry<B> {
    pub(crate) fn new(backend: Arc<B>, bounds: Bounds) -> Self {
        Self {
            backend,
            bounds,
            entries: HashMap::new(),
            live: HashSet::new(),
            starved: BTreeMap::new(),
            deadlines: BTreeMap::new(),
            left: HashMap::new(),
            failing: HashSet::new(),
            tickets: 0,
            closing: None,
            alarm: Alarm::default(),
        }
    }

    fn next_ticket(&mut self) -> Ticket {
        self.tickets += 1;
        self.tickets
    }

    fn new_entry(&mut self, scope: &Scope, context: &Context<Self>) -> Entry<B> {
        let generation = self.next_ticket();
        Entry {
            actor: SandboxActor::spawn(
                scope.clone(),
                generation,
                self.backend.clone(),
                context.address(),
            ),
            generation,
            queue: BTreeMap::new(),
            current: None,
            latest: None,
            turns_admitted: 0,
            status: Status::default(),
            unsaved: false,
            is_preempted: false,
            told: Queue::Empty,
        }
    }

    fn take_waiter(&mut self, scope: &Scope, ticket: Ticket) -> Option<Waiter<B>> {
        let waiter = self.entries.get_mut(scope)?.queue.remove(&ticket)?;
        self.deadlines.remove(&(waiter.deadline, ticket));
        self.starved.remove(&ticket);
        Some(waiter)
    }

    /// The waiter whose turn is next, if the scope is free for it.
    fn next_in_line(&self, scope: &Scope) -> Option<(Ticket, Turn)> {
        let entry = self.entries.get(scope).filter(|entry| entry.current.is_none())?;
        let mut turns = entry.queue.iter().map(|(ticket, waiter)| (*ticket, waiter.work.turn()));
        let first = turns.next()?;
        // Upkeep goes first, but not ahead of a waiter for room, which may be admitted at any
        // moment.
        let is_final = first.1 == UPKEEP || self.starved.contains_key(&first.0);
        Some(turns.find(|(_, turn)| !is_final && *turn == UPKEEP).unwrap_or(first))
    }

    /// Admits, evicts or forgets whatever a change to `scope` has made possible.
    fn schedule(&mut self, scope: &Scope, context: &mut Context<Self>) {
        if let Some((ticket, Turn::Lease)) =
            self.next_in_line(scope).filter(|_| !self.live.contains(scope))
        {
            self.starved.insert(ticket, scope.clone());
        }
        // First, so that a scope that is never idle cannot keep its room from older waiters.
        self.make_room();
        match self.next_in_line(scope) {
            Some((ticket, _)) if !self.starved.contains_key(&ticket) => self.admit(scope, ticket),
            Some(_) => {}
            None => self.forget_if_done(scope),
        }
        self.entries.get_mut(scope).into_iter().for_each(Entry::tell_of_queue);
        self.measure(scope);
        self.settle(context);
    }

    /// Tells the backend the load, after a change to `scope`.
    fn measure(&mut self, scope: &Scope) {
        let is_failing = match self.entries.get(scope).filter(|entry| entry.status.live) {
            Some(entry) => entry.status.save_error.is_some(),
            None => matches!(self.left.get(scope), Some(Left::Unsaved(_))),
        };
        if is_failing {
            self.failing.insert(scope.clone());
        } else {
            self.failing.remove(scope);
        }
        let (sandboxes, unsaved) = (self.live.len(), self.failing.len());
        self.backend.measure(Load { sandboxes, unsaved, waiting: self.deadlines.len() });
    }

    /// Answers the callers of `close` if it is done, and sets the alarm for the next deadline.
    fn settle(&mut self, context: &mut Context<Self>) {
        self.finish_closing();
        let deadline = self.deadlines.first_key_value().map(|((at, _), _)| *at);
        let closing =
            self.closing.as_ref().filter(|(_, waiting)| !waiting.is_empty()).map(|(at, _)| *at);
        self.alarm.ring_by(
            deadline.into_iter().chain(closing).min(),
            context,
            Self::check_deadlines,
        );
    }

    fn admit(&mut self, scope: &Scope, ticket: Ticket) {
        let Some(Waiter { work, arrived, deadline, span, .. }) = self.take_waiter(scope, ticket)
        else {
            return;
        };
        if work.turn() == Turn::Lease {
            self.live.insert(scope.clone());
            self.backend.observe(scope, Happening::Admitted { waited: arrived.elapsed() });
        }
        self.begin_turn(scope, Admit { work, deadline, span });
    }

    fn begin_turn(&mut self, scope: &Scope, admit: Admit<B>) {
        if let Some(entry) = self.entries.get_mut(scope) {
            let who = match &admit.work {
                Work::Lease(request, _) => B::describe(request),
                Work::Job(..) | Work::Evict => "a maintenance job".into(),
            };
            (entry.current, entry.latest) =
                (Some(admit.work.turn()), Some((who, SystemTime::now())));
            entry.turns_admitted += 1;
            // First, so that the new lease is not taken to be wanted by its own caller.
            entry.tell_of_queue();
            entry.actor.do_send(admit);
        }
    }

    fn forget_if_done(&mut self, scope: &Scope) {
        let done = |entry: &Entry<B>| {
            entry.current.is_none()
                && entry.queue.is_empty()
                && entry.status.phase == ScopeState::Gone
        };
        if self.entries.get(scope).is_some_and(done) {
            self.entries.remove(scope).inspect(|entry| entry.actor.do_send(Dismiss));
        }
    }

    fn check_deadlines(&mut self, context: &mut Context<Self>) {
        self.alarm.rang();
        let now = Instant::now();
        while let Some((&(_, ticket), scope)) =
            self.deadlines.first_key_value().filter(|((at, _), _)| *at <= now)
        {
            let scope = scope.clone();
            let refusal = if self.starved.contains_key(&ticket) {
                Refusal::NoRoom
            } else {
                Refusal::ScopeBusy(self.entries.get(&scope).and_then(Entry::holder))
            };
            self.refuse(&scope, ticket, refusal, context);
        }
        if self.closing.as_ref().is_some_and(|(deadline, _)| *deadline <= now) {
            self.abandon_all();
        }
        self.settle(context);
    }

    fn refuse(
        &mut self,
        scope: &Scope,
        ticket: Ticket,
        refusal: Refusal,
        context: &mut Context<Self>,
    ) {
        if let Some(waiter) = self.take_waiter(scope, ticket) {
            waiter.work.answer(Err(refusal.into()));
        }
        self.schedule(scope, context);
    }

    /// Stops waiting for saves. Unsaved files stay in their containers, for the next start to save.
    fn abandon_all(&mut self) {
        self.live.clear();
        for (scope, entry) in self.entries.drain() {
            if entry.unsaved {
                self.left.insert(scope, Left::Unsaved(Refusal::ShutdownTimedOut.into()));
            }
            entry.actor.do_send(Dismiss);
        }
    }

    fn finish_closing(&mut self) {
        if let Some((_, waiting)) = self.closing.as_mut().filter(|_| self.entries.is_empty()) {
            let mut left: Vec<_> = self.left.clone().into_iter().collect();
            left.sort_by(|(a, _), (b, _)| a.cmp(b));
            waiting.drain(..).for_each(|reply| drop(reply.send(left.clone())));
        }
    }
}

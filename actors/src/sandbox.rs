//! The actor that owns one scope. It feeds the machine and carries out its effects.

use std::sync::Arc;

use actix::{
    Actor, ActorContext, ActorFutureExt, Addr, AsyncContext, Context, Handler, SpawnHandle,
    WrapFuture,
};
use futures_util::FutureExt;
use tokio::sync::{oneshot, watch};
use tokio::time::Instant;
use tracing::{Instrument, Span};

use crate::alarm::Alarm;
use crate::lease::{LeaseGuard, LeaseNews, LeaseRef, LeaseStatus, PermitGuard};
use crate::machine::{
    Changes, Completion, Done, Effect, Event, LeaseId, Machine, Needs, Permit, PermitId, Queue,
    Status, Step, StepId, Turn,
};
use crate::registry::{ActorEnded, Disowned, Report, ScopeRegistry};
use crate::{Backend, Driver, Ending, Notice, Pending, Refusal, Scope};

pub(crate) type ErrorOf<B> = <B as Backend>::Error;
pub(crate) type ReplyTo<T, B> = oneshot::Sender<Result<T, ErrorOf<B>>>;

/// A turn, with what its caller brought and where its answer goes.
pub(crate) enum Work<B: Backend> {
    Lease(B::Request, ReplyTo<(LeaseGuard<B>, B::Ready), B>),
    Job(Needs, Option<B::Job>, ReplyTo<(), B>),
    Evict,
}

impl<B: Backend> Work<B> {
    pub(crate) fn turn(&self) -> Turn {
        match self {
            Self::Lease(..) => Turn::Lease,
            Self::Job(needs, ..) => Turn::Job(*needs),
            Self::Evict => Turn::Evict,
        }
    }

    /// A caller that has gone needs no answer.
    pub(crate) fn answer(self, result: Result<(), ErrorOf<B>>) {
        match (self, result) {
            (Self::Lease(_, reply), Err(error)) => drop(reply.send(Err(error))),
            (Self::Job(_, _, reply), result) => drop(reply.send(result)),
            _ => {}
        }
    }

    fn is_abandoned(&self) -> bool {
        match self {
            Self::Lease(_, reply) => reply.is_closed(),
            Self::Job(_, _, reply) => reply.is_closed(),
            Self::Evict => false,
        }
    }
}

/// Owns one scope: its container, its lease and its holds.
pub struct SandboxActor<B: Backend> {
    scope: Scope,
    /// Tells this actor's reports from those of an earlier actor of the same scope.
    generation: u64,
    backend: Arc<B>,
    driver: Box<dyn Driver<B>>,
    registry: Addr<ScopeRegistry<B>>,
    machine: Machine<ErrorOf<B>>,
    work: Option<Work<B>>,
    /// The span of the current turn's caller, or between turns the scope's own.
    span: Span,
    ready: Option<B::Ready>,
    /// The lease that has not been settled yet.
    lease: Option<(LeaseId, watch::Sender<LeaseNews<ErrorOf<B>>>)>,
    step: Option<SpawnHandle>,
    alarm: Alarm,
    turns_ended: u64,
    reported: (Status, u64),
}

impl<B: Backend> SandboxActor<B> {
    pub(crate) fn spawn(
        scope: Scope,
        generation: u64,
        backend: Arc<B>,
        registry: Addr<ScopeRegistry<B>>,
    ) -> Addr<Self> {
        Self::create(|context| {
            let address = context.address().downgrade();
            let notices = Arc::new(move |notice| {
                address.upgrade().inspect(|actor: &Addr<Self>| actor.do_send(Noticed(notice)));
            });
            Self {
                driver: backend.driver(&scope, notices),
                span: scope.root_span(),
                scope,
                generation,
                backend,
                registry,
                machine: Machine::default(),
                work: None,
                ready: None,
                lease: None,
                step: None,
                alarm: Alarm::default(),
                turns_ended: 0,
                reported: Default::default(),
            }
        })
    }

    fn feed(&mut self, event: Event<ErrorOf<B>>, context: &mut Context<Self>) {
        let is_answer = |effect: &Effect<_>| {
            matches!(effect, Effect::Grant { .. } | Effect::Settle(_) | Effect::EndTurn(_))
        };
        let (answers, others): (Vec<_>, Vec<_>) =
            self.machine.handle(event, Instant::now()).into_iter().partition(is_answer);
        others.into_iter().for_each(|effect| self.apply(effect, context));
        if self.machine.is_waiting_for_removal() {
            self.driver.hurry();
        }
        // The registry hears first, so that a caller who wakes finds the scope's status up to date.
        self.turns_ended +=
            answers.iter().filter(|effect| matches!(effect, Effect::EndTurn(_))).count() as u64;
        self.publish(context);
        answers.into_iter().for_each(|effect| self.apply(effect, context));
    }

    fn publish(&mut self, context: &mut Context<Self>) {
        self.alarm.ring_by(self.machine.deadline(), context, |actor, context| {
            actor.alarm.rang();
            actor.feed(Event::Tick, context);
        });
        if let (Some((_, news)), Some(outlook)) = (&self.lease, self.machine.outlook()) {
            news.send_if_modified(|news| std::mem::replace(&mut news.outlook, outlook) != outlook);
        }
        let current = (self.machine.status(), self.turns_ended);
        if current != self.reported {
            self.reported = current.clone();
            let (status, turns_ended) = current;
            let unsaved = self.machine.has_unsaved_changes();
            self.registry.do_send(Report {
                scope: self.scope.clone(),
                generation: self.generation,
                status,
                turns_ended,
                unsaved,
            });
        }
    }

    fn apply(&mut self, effect: Effect<ErrorOf<B>>, context: &mut Context<Self>) {
        match effect {
            Effect::Run(id, step) => self.run(id, step, context),
            Effect::Grant { lease, unsaved } => self.grant(lease, unsaved, context),
            Effect::Released => self.set_lease_status(LeaseStatus::Draining),
            Effect::Revoked => self.driver.revoke(),
            Effect::Seal(reason) => {
                self.set_lease_status(LeaseStatus::Saving(reason));
                self.driver.seal();
            }
            Effect::Settle(result) => {
                let reason =
                    self.lease.as_ref().and_then(|(_, news)| news.borrow().status.ending());
                self.set_lease_status(LeaseStatus::Settled(
                    reason.unwrap_or(Ending::Released),
                    result,
                ));
                self.lease = None;
            }
            Effect::EndTurn(result) => {
                self.work.take().into_iter().for_each(|work| work.answer(result.clone()));
                self.span = self.scope.root_span();
            }
            Effect::Disowned(left) => {
                self.registry.do_send(Disowned { scope: self.scope.clone(), left })
            }
            Effect::Observe(happening) => {
                self.span.in_scope(|| self.backend.observe(&self.scope, happening))
            }
        }
    }

    fn set_lease_status(&self, status: LeaseStatus<ErrorOf<B>>) {
        self.lease.as_ref().inspect(|(_, news)| news.send_modify(|news| news.status = status));
    }

    fn grant(&mut self, id: LeaseId, unsaved: bool, context: &mut Context<Self>) {
        let outlook = self.machine.outlook().unwrap_or_default();
        let (sender, news) = watch::channel(LeaseNews { status: LeaseStatus::Active, outlook });
        self.lease = Some((id, sender));
        self.driver.grant();
        // If the caller has gone, the guard is dropped here, which releases the lease.
        let guard = LeaseGuard { link: LeaseRef::new(context.address(), id, news), unsaved };
        if let (Some(Work::Lease(_, reply)), Some(ready)) = (self.work.take(), self.ready.take()) {
            drop(reply.send(Ok((guard, ready))));
        }
    }

    fn run(&mut self, id: StepId, step: Step, context: &mut Context<Self>) {
        self.step.take().map(|overdue| context.cancel_future(overdue));
        let span = self.span.in_scope(|| tracing::debug_span!("step", ?step).or_current());
        let pending = span.in_scope(|| self.begin(step)).instrument(span);
        self.step =
            Some(context.spawn(pending.into_actor(self).map(move |result, actor, context| {
                let result = result.map(|(done, ready)| {
                    actor.ready = ready;
                    done
                });
                actor.feed(Event::StepEnded(id, result), context);
            })));
    }

    fn begin(&mut self, step: Step) -> Pending<(Done, Option<B::Ready>), B> {
        fn giving<T: 'static, B: Backend>(
            pending: Pending<T, B>,
            done: fn(T) -> Done,
        ) -> Pending<(Done, Option<B::Ready>), B> {
            pending.map(move |result| result.map(|value| (done(value), None))).boxed()
        }
        let finished = |pending| giving::<(), B>(pending, |()| Done::Finished);
        match (step, &mut self.work) {
            (Step::Claim(deadline), _) => {
                giving::<_, B>(self.driver.claim(deadline), Done::Claimed)
            }
            (Step::Start { unsaved }, Some(Work::Lease(request, _))) => {
                let started = self.driver.start(request, unsaved);
                started
                    .map(|result| result.map(|(started, ready)| (Done::Started(started), ready)))
                    .boxed()
            }
            (Step::Stop(services), _) => finished(self.driver.stop(services)),
            (Step::Save, _) => giving::<_, B>(self.driver.save(), Done::Saved),
            (Step::Discard { unsaved }, _) => finished(self.driver.discard(unsaved)),
            (Step::Confirm, _) => finished(self.driver.confirm()),
            (Step::Remove, _) => finished(self.driver.remove(self.machine.retiring())),
            (Step::Halt, _) => finished(self.driver.halt()),
            (Step::Disown, _) => finished(self.driver.disown()),
            (Step::Maintain, Some(Work::Job(_, job, _))) => {
                let job = job.take().expect("a turn runs its job once");
                giving::<_, B>(self.driver.maintain(job), Done::Maintained)
            }
            (Step::Start { .. } | Step::Maintain, _) => {
                unreachable!("{step:?} belongs to another kind of turn")
            }
        }
    }
}

impl<B: Backend> Actor for SandboxActor<B> {
    type Context = Context<Self>;
}

impl<B: Backend> Drop for SandboxActor<B> {
    /// Runs after a panic too, so that a dead actor never keeps its scope.
    fn drop(&mut self) {
        self.registry
            .do_send(ActorEnded { scope: self.scope.clone(), generation: self.generation });
    }
}

macro_rules! handle {
    ($message:ty, |$actor:ident, $pattern:pat_param, $context:ident| $body:expr) => {
        impl<B: Backend> Handler<$message> for SandboxActor<B> {
            type Result = ();

            fn handle(&mut self, $pattern: $message, $context: &mut Context<Self>) {
                let $actor = self;
                $body
            }
        }
    };
}

/// Begins the next turn.
pub(crate) struct Admit<B: Backend> {
    pub work: Work<B>,
    pub deadline: Instant,
    pub span: Span,
}

/// Asks for a hold, or for a permit to make a call.
pub(crate) struct Hold<B: Backend> {
    pub lease: LeaseRef<B>,
    pub via: Option<PermitId>,
    pub permit: Permit,
    pub reply: oneshot::Sender<Result<PermitGuard<B>, Refusal>>,
}

/// Releases a lease. `None` releases the current one on its holder's behalf.
pub(crate) struct Release(pub Option<LeaseId>);

/// Ends a lease without waiting for its holds.
pub(crate) struct CutOff(pub LeaseId, pub Changes);

/// Says whether a lease is paused.
pub(crate) struct SetPaused(pub LeaseId, pub bool);

/// Ends the lease if it is paused, to make room.
pub(crate) struct Preempt;

/// Asks for the lease that has not been settled yet. With none, the channel is dropped.
pub(crate) struct FindLease<B: Backend>(pub oneshot::Sender<LeaseRef<B>>);

/// Ends a hold or a call. Only one that has finished asks whether it was cut off before that.
pub(crate) struct WriteDone {
    pub lease: LeaseId,
    pub permit: PermitId,
    pub reply: Option<oneshot::Sender<Result<(), Refusal>>>,
}

/// Runs a job for the call that has this permit, such as a checkpoint.
pub(crate) struct RunJob<B: Backend> {
    pub lease: LeaseId,
    pub permit: PermitId,
    pub job: B::Job,
    pub reply: ReplyTo<(), B>,
}

/// Some caller has gone, perhaps that of the current turn.
pub(crate) struct CallerGone;
pub(crate) struct Queued(pub Queue);
pub(crate) struct Close(pub Instant);
/// The registry has no more use for the actor.
pub(crate) struct Dismiss;
struct Noticed(Notice);

crate::messages!(Release, WriteDone, CutOff, SetPaused, Preempt, CallerGone, Queued, Close, Dismiss, Noticed; Admit, Hold, FindLease, RunJob);

handle!(Admit<B>, |actor, Admit { work, deadline, span }, context| {
    let turn = work.turn();
    (actor.work, actor.span) = (Some(work), span);
    actor.feed(Event::Admit { turn, deadline }, context);
});

handle!(Hold<B>, |actor, Hold { lease, via, permit, reply }, context| {
    // A deadline that has passed counts, even if its alarm has not rung yet.
    actor.feed(Event::Tick, context);
    let granted = actor.machine.hold(lease.id, via, permit, Instant::now());
    actor.publish(context);
    if let Err(Ok(unwanted)) = reply.send(granted.map(|id| PermitGuard::new(lease, id))) {
        // The caller left before it got the permit, so it counts as finished.
        actor.feed(Event::WriteDone(unwanted.id(), Completion::Finished), context);
    }
});

handle!(Release, |actor, Release(lease), context| {
    actor.feed(lease.map_or(Event::Revoke, Event::Release), context);
});

handle!(WriteDone, |actor, WriteDone { lease, permit, reply }, context| {
    let stood = actor.machine.check(lease, permit);
    let completion = if reply.is_some() { Completion::Finished } else { Completion::Dropped };
    actor.feed(Event::WriteDone(permit, completion), context);
    reply.map(|reply| reply.send(stood));
});

handle!(RunJob<B>, |actor, RunJob { lease, permit, job, mut reply }, context| {
    if let Err(refusal) = actor.machine.check(lease, permit) {
        return drop(reply.send(Err(refusal.into())));
    }
    let running = actor.span.in_scope(|| actor.driver.maintain(job));
    let answer = async move {
        tokio::select! {
            result = running => drop(reply.send(result.map(drop))),
            () = reply.closed() => {}
        }
    };
    context.spawn(answer.into_actor(actor));
});

handle!(CutOff, |actor, CutOff(lease, changes), context| {
    actor.feed(Event::CutOff(lease, changes), context);
});

handle!(SetPaused, |actor, SetPaused(lease, is_paused), context| {
    actor.feed(if is_paused { Event::Pause(lease) } else { Event::Resume(lease) }, context);
});

handle!(Preempt, |actor, Preempt, context| actor.feed(Event::Preempt, context));

handle!(FindLease<B>, |actor, FindLease(reply), context| {
    if let Some((id, news)) = &actor.lease {
        drop(reply.send(LeaseRef::new(context.address(), *id, news.subscribe())));
    }
});

handle!(Queued, |actor, Queued(queue), context| actor.feed(Event::Queued(queue), context));

handle!(CallerGone, |actor, CallerGone, context| {
    if actor.work.as_ref().is_some_and(Work::is_abandoned) {
        actor.feed(Event::Withdraw, context);
    }
});

handle!(Close, |actor, Close(limit), context| actor.feed(Event::Close(limit), context));

handle!(Dismiss, |actor, Dismiss, context| {
    // A caller is still waiting only if closing has run out of time.
    let timed_out = || Refusal::ShutdownTimedOut.into();
    actor.set_lease_status(LeaseStatus::Settled(Ending::Closed, Err(timed_out())));
    actor.driver.seal();
    actor.work.take().into_iter().for_each(|work| work.answer(Err(timed_out())));
    context.stop();
});

handle!(Noticed, |actor, Noticed(notice), context| actor.feed(Event::Noticed(notice), context));

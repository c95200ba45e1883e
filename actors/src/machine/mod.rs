//! The lifecycle of one scope, as a pure function of state, event and time.
//!
//! ```text
//! Starting → Leased ─Release→ Draining ─last WriteDone, or deadline→ Stopping → Snapshotting
//!              ↑                                                                │      │ failed
//!              ├───────────────── next turn ────────────────────── Idle ←───────┘      ↓
//!              └───────────────── next turn ─────────────────────── │ ──────────── Unsaved (retries)
//!                                                                   ↓ idle timer, capacity, close
//!                                                             ShuttingDown → Gone
//! ```
//!
//! The phase is derived from the facts in `state`. This file records events in those facts, `steps`
//! records the driver's results, and `plan` picks the next step whenever nothing is going on.

mod lease;
mod plan;
mod state;
mod steps;
#[cfg(test)]
mod tests;
mod types;

use std::time::Duration;

use tokio::time::Instant;

use crate::{Ending, Failure, Happening, Notice, Receipt, Refusal, ScopeState};
pub use lease::MAX_PERMITS;
use state::*;
pub use types::{
    Changes, Claimed, Completion, Done, Effect, Event, LeaseId, Maintained, Needs, Outlook, Permit,
    PermitId, Queue, Saved, Services, Started, Step, StepId, Timers, Turn,
};

/// How long a save may take while a discard or a delete waits. A quick one still gives its receipt.
const DOOMED_SAVE: Duration = Duration::from_secs(2);

/// A discard or a delete, which disposes of the container whether or not it is saved.
const DISPOSAL: Turn = Turn::Job(Needs::Nothing);

/// What the registry and status calls see of a scope.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Status {
    /// Where it is in its life.
    pub phase: ScopeState,
    /// The labels of its holds.
    pub holds: Vec<String>,
    /// Whether it has a container that counts against the bound.
    pub live: bool,
    /// When its container was last used.
    pub idle_since: Option<Instant>,
    /// Why its last save failed, until one works.
    pub save_error: Option<String>,
}

/// The state of one scope. Its caller carries out the effects, and ticks it at each deadline.
#[derive(Debug)]
pub struct Machine<E> {
    ownership: Ownership,
    rival: Rival,
    container: Option<Container<E>>,
    /// Whether a [`Notice::Terminating`] waits for a start to end.
    is_terminating: bool,
    activity: Activity,
    turn: Option<CurrentTurn<E>>,
    queue: Queue,
    /// When leases and holds must have ended, once Holdover is closing.
    closing: Option<Instant>,
    /// How the last lease ended, for calls that come too late.
    last_ending: Option<(LeaseId, Ending)>,
    timers: Timers,
    ids: u64,
    effects: Vec<Effect<E>>,
}

impl<E> Default for Machine<E> {
    fn default() -> Self {
        Self {
            ownership: Ownership::None,
            rival: Rival::None,
            container: None,
            is_terminating: false,
            activity: Activity::Nothing,
            turn: None,
            queue: Queue::Empty,
            closing: None,
            last_ending: None,
            timers: Timers::default(),
            ids: 0,
            effects: Vec::new(),
        }
    }
}

impl<E: Failure> Machine<E> {
    /// Applies an event. [`Event::Admit`] must wait for the last turn's [`Effect::EndTurn`].
    pub fn handle(&mut self, event: Event<E>, now: Instant) -> Vec<Effect<E>> {
        match (event, &mut self.activity) {
            (Event::Admit { turn, deadline }, _) => self.admit(turn, deadline),
            // Past its claim a turn runs on without its caller, so nothing is left half done.
            (Event::Withdraw, Activity::Step(Running { step: Step::Claim(_), .. })) => {
                self.abort(Refusal::ScopeBusy(None), now)
            }
            (Event::Release(id), Activity::Lease(lease)) if lease.id == id => {
                let first = lease.release(Ending::Released, now);
                self.effects.extend(first.then_some(Effect::Released));
            }
            (Event::Revoke, Activity::Lease(lease)) => {
                self.effects.extend(lease.revoke(now).then_some(Effect::Released));
                self.effects.push(Effect::Revoked);
            }
            (Event::CutOff(id, changes), Activity::Lease(lease)) if lease.id == id => {
                self.effects.extend(lease.release(Ending::Forced, now).then_some(Effect::Released));
                self.end_lease((changes == Changes::Discard).then_some(Ending::Discarded), now);
            }
            (Event::Pause(id), Activity::Lease(lease)) if lease.id == id => lease.pause(now),
            (Event::Resume(id), Activity::Lease(lease)) if lease.id == id => lease.resume(now),
            (Event::Preempt, Activity::Lease(lease)) if lease.paused_at.is_some() => {
                self.effects
                    .extend(lease.release(Ending::Evicted, now).then_some(Effect::Released));
            }
            (Event::WriteDone(permit, how), Activity::Lease(lease)) => {
                lease.remove(permit, how, now)
            }
            (Event::StepEnded(id, result), Activity::Step(running)) if running.id == id => {
                self.step_ended(result, now)
            }
            (Event::Queued(queue), _) => self.queue = queue,
            (Event::Noticed(Notice::Wanted), _) => self.rival = self.rival.max(Rival::Waiting),
            (Event::Noticed(Notice::Deposed), _) => self.rival = Rival::TookOver,
            (Event::Noticed(Notice::Traffic), _) => {
                self.update(|it| it.idle_since = it.idle_since.map(|_| now))
            }
            (Event::Noticed(Notice::Died), Activity::Lease(_)) => {
                self.end_lease(Some(Ending::Lost), now)
            }
            (Event::Noticed(Notice::Died), Activity::Nothing) => {
                self.update(|it| match &mut it.contents {
                    Contents::Saved => it.retiring = Some(Ending::Lost),
                    Contents::Serving { next_save, .. } => *next_save = now,
                    Contents::Unsaved(_) => {}
                })
            }
            (Event::Noticed(Notice::Changed), Activity::Nothing) if self.container.is_some() => {
                self.begin_save(Services::Keep, now)
            }
            (Event::Noticed(Notice::Terminating), Activity::Step(_)) => self.is_terminating = true,
            (Event::Noticed(Notice::Terminating), _) => {
                self.is_terminating = self.container.is_some()
            }
            (Event::Close(limit), _) => self.close(limit, now),
            // A running step finds a dead container for itself, and a later one finds a change. The
            // rest concern what is over.
            (
                Event::Tick
                | Event::Noticed(Notice::Died | Notice::Changed)
                | Event::Withdraw
                | Event::StepEnded(..),
                _,
            ) => {}
            (Event::Release(_) | Event::Revoke | Event::CutOff(..) | Event::WriteDone(..), _) => {}
            (Event::Pause(_) | Event::Resume(_) | Event::Preempt, _) => {}
        }
        self.check_deadlines(now);
        let is_starting =
            matches!(self.activity, Activity::Step(Running { step: Step::Start { .. }, .. }));
        if self.container.is_some() && !is_starting && std::mem::take(&mut self.is_terminating) {
            self.end_lease(Some(Ending::Lost), now);
            self.begin_retiring(Ending::Lost);
        }
        self.plan(now);
        std::mem::take(&mut self.effects)
    }

    /// Adds a hold or a call to `lease`, asked for through the hold `via` or the lease itself.
    pub fn hold(
        &mut self,
        lease: LeaseId,
        via: Option<PermitId>,
        permit: Permit,
        now: Instant,
    ) -> Result<PermitId, Refusal> {
        let id = PermitId(self.next_id());
        match &mut self.activity {
            Activity::Lease(live) if live.id == lease => {
                live.add(id, permit, via, now).map(|()| id)
            }
            _ => Err(self.too_late(lease)),
        }
    }

    /// Checks that a permit of `lease` still stands, and so was not cut off.
    pub fn check(&self, lease: LeaseId, permit: PermitId) -> Result<(), Refusal> {
        match &self.activity {
            Activity::Lease(live) if live.has(permit) => Ok(()),
            _ => Err(self.too_late(lease)),
        }
    }

    /// When an [`Event::Tick`] is next needed.
    pub fn deadline(&self) -> Option<Instant> {
        match &self.activity {
            Activity::Step(step) => self.save_cutoff().into_iter().chain([step.deadline]).min(),
            Activity::Lease(lease) => lease.deadline(),
            Activity::Nothing => self.idle_deadline().into_iter().chain(self.next_save()).min(),
        }
    }

    /// Where the scope is in its life.
    pub fn phase(&self) -> ScopeState {
        match (&self.activity, self.contents()) {
            (Activity::Step(running), _) => match running.step {
                Step::Claim(_) | Step::Start { .. } => ScopeState::Starting,
                Step::Stop(_) => ScopeState::Stopping,
                Step::Save => ScopeState::Snapshotting,
                Step::Maintain => ScopeState::Maintaining,
                Step::Discard { .. } | Step::Confirm | Step::Remove | Step::Halt | Step::Disown => {
                    ScopeState::ShuttingDown
                }
            },
            (Activity::Lease(lease), _) if lease.is_released() => ScopeState::Draining,
            (Activity::Lease(lease), _) if lease.paused_at.is_some() => ScopeState::Paused,
            (Activity::Lease(_), _) => ScopeState::Leased,
            (Activity::Nothing, None) => ScopeState::Gone,
            (Activity::Nothing, Some(Contents::Unsaved(_))) => ScopeState::Unsaved,
            (Activity::Nothing, Some(_)) => ScopeState::Idle,
        }
    }

    /// What others see of the scope.
    pub fn status(&self) -> Status {
        let paused_at =
            if let Activity::Lease(lease) = &self.activity { lease.paused_at } else { None };
        Status {
            phase: self.phase(),
            holds: if let Activity::Lease(lease) = &self.activity {
                lease.labels()
            } else {
                vec![]
            },
            live: self.container.is_some(),
            idle_since: paused_at.or(self.container.as_ref().and_then(|it| it.idle_since)),
            save_error: self.failed_save().map(|failed| failed.error.to_string()),
        }
    }

    /// What the holds of the current lease can expect.
    pub fn outlook(&self) -> Option<Outlook> {
        let Activity::Lease(lease) = &self.activity else { return None };
        let is_wanted =
            self.queue != Queue::Empty || self.rival != Rival::None || self.closing.is_some();
        Some(Outlook { is_wanted, deadline: lease.holds_deadline() })
    }

    /// Whether a lease is waiting for nothing but the removal of a container.
    pub fn is_waiting_for_removal(&self) -> bool {
        matches!(self.activity, Activity::Step(Running { step: Step::Remove, .. }))
            && self.turn() == Some(Turn::Lease)
            && !matches!(self.stage(), Some(Stage::Failed(_)))
    }

    /// Why the container is being removed.
    pub fn retiring(&self) -> Ending {
        self.container.as_ref().and_then(|it| it.retiring).unwrap_or(Ending::Stopped)
    }

    /// Whether giving up now would leave changes that are not saved.
    pub fn has_unsaved_changes(&self) -> bool {
        matches!(self.contents(), Some(Contents::Unsaved(_) | Contents::Serving { .. }))
    }

    fn turn(&self) -> Option<Turn> {
        self.turn.as_ref().map(|turn| turn.kind)
    }

    fn stage(&self) -> Option<&Stage<E>> {
        self.turn.as_ref().map(|turn| &turn.stage)
    }

    fn set_stage(&mut self, stage: Stage<E>) {
        self.turn = self.turn.take().map(|turn| CurrentTurn { stage, ..turn });
    }

    fn contents(&self) -> Option<&Contents<E>> {
        self.container.as_ref().map(|container| &container.contents)
    }

    /// Changes the container's record, if there is a container.
    fn update(&mut self, change: impl FnOnce(&mut Container<E>)) {
        if let Some(container) = &mut self.container {
            change(container);
        }
    }

    fn failed_save(&self) -> Option<&FailedSave<E>> {
        if let Contents::Unsaved(failed) = self.contents()? { failed.as_ref() } else { None }
    }

    /// When the running save gives way to a discard or a delete.
    fn save_cutoff(&self) -> Option<Instant> {
        let Activity::Step(Running { step, began, .. }) = self.activity else { return None };
        let is_saving = matches!(step, Step::Stop(_) | Step::Save | Step::Confirm);
        let is_doomed = self.queue == Queue::Disposal || self.turn() == Some(DISPOSAL);
        (is_saving && is_doomed).then(|| began + DOOMED_SAVE)
    }

    fn next_id(&mut self) -> u64 {
        self.ids += 1;
        self.ids
    }

    fn observe(&mut self, happening: Happening<E>) {
        self.effects.push(Effect::Observe(happening));
    }

    fn too_late(&self, lease: LeaseId) -> Refusal {
        let known = self.last_ending.filter(|(last, _)| *last == lease);
        Refusal::LeaseEnded(known.map_or(Ending::Released, |(_, reason)| reason))
    }

    fn admit(&mut self, kind: Turn, deadline: Instant) {
        assert!(self.turn.is_none(), "a turn was admitted before the last had ended");
        self.turn = Some(CurrentTurn { kind, deadline, stage: Stage::FirstTry });
        if let Activity::Nothing = self.activity {
            self.update(|container| container.save = Attempt::Due);
        }
        if self.closing.is_some() {
            self.end_turn(Err(Refusal::Closed.into()));
        }
    }

    fn end_turn(&mut self, result: Result<(), E>) {
        if self.turn.take().is_some() {
            if let Ownership::New(next) = self.ownership {
                self.ownership = Ownership::Served(next);
            }
            self.effects.push(Effect::EndTurn(result));
        }
    }

    fn close(&mut self, limit: Instant, now: Instant) {
        let limit = *self.closing.get_or_insert(limit);
        let is_lease = self.turn() == Some(Turn::Lease);
        match &mut self.activity {
            Activity::Lease(lease) => lease.close_by(limit, now),
            Activity::Step(running) => match running.step {
                Step::Claim(_) | Step::Start { .. } if is_lease => self.abort(Refusal::Closed, now),
                // Recovery must still be able to claim a free scope.
                Step::Claim(_) => running.deadline = limit.min(running.deadline),
                _ => {}
            },
            Activity::Nothing => {}
        }
    }

    fn check_deadlines(&mut self, now: Instant) {
        if let Activity::Step(running) = self.activity
            && running.deadline <= now
        {
            let (doing, allowed) = running.step.allowance();
            self.abort(Refusal::TimedOut(doing, allowed), now);
        }
        if self.save_cutoff().is_some_and(|at| at <= now) {
            self.abort(Refusal::SaveCancelled, now);
        }
        if self.rival == Rival::TookOver {
            self.end_lease(Some(Ending::Lost), now);
        }
        let is_wanted = self.outlook().is_some_and(|outlook| outlook.is_wanted);
        if let Activity::Lease(lease) = &mut self.activity {
            let gives_way =
                is_wanted && lease.paused_at.is_some() && lease.release(Ending::Evicted, now);
            self.effects.extend(gives_way.then_some(Effect::Released));
            self.effects.extend(lease.expire(now).then_some(Effect::Released));
            if lease.is_drained(now) {
                self.end_lease(None, now);
            }
        }
    }

    fn abort(&mut self, refusal: Refusal, now: Instant) {
        self.step_ended(Err(refusal.into()), now);
    }

    fn end_lease(&mut self, cause: Option<Ending>, now: Instant) {
        let Activity::Lease(lease) = &self.activity else { return };
        let (reason, deferred, receipt) = lease.end(cause, now);
        self.last_ending = Some((lease.id, reason));
        self.effects.push(Effect::Seal(reason));
        let Receipt { abandoned_holds, unfinished_holds, .. } = receipt.clone();
        self.observe(Happening::LeaseEnded { reason, deferred, abandoned_holds, unfinished_holds });
        if reason == Ending::Discarded {
            self.set_stage(Stage::Discarding);
            self.run(Step::Discard { unsaved: self.failed_save().is_some() }, now);
        } else {
            self.set_stage(Stage::Settling(receipt));
            self.begin_save(Services::Keep, now);
        }
    }
}

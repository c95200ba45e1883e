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
//! The machine keeps facts: whether it owns the scope, what its container holds, and which turn is
//! current. This file records events in those facts, `steps` records the driver's results, and
//! `plan` picks the next step from the facts whenever none is running.

mod lease;
mod plan;
mod steps;
#[cfg(test)]
mod tests;
mod types;

use std::time::Duration;

use tokio::time::Instant;

use crate::{Ending, Failure, Happening, Refusal};
pub use lease::MAX_PERMITS;
use lease::{Ended, Lease};
pub use types::{
    Claimed, Completion, Done, Effect, Event, LeaseId, Needs, Permit, PermitId, Phase, Saved,
    Services, Started, Step, StepId, Timers, Turn,
};

/// How long a save may take while a discard or a delete waits. A quick one still gives its receipt.
const DOOMED_SAVE: Duration = Duration::from_secs(2);

/// What the scope's container holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Container {
    None,
    /// Nothing that would be missed. Only such a container is ever removed.
    Saved,
    /// Services, which may have written since the last save.
    Serving,
    /// Changes that are not saved.
    Unsaved,
}

#[derive(Debug, Clone, Copy)]
struct Running {
    id: StepId,
    step: Step,
    deadline: Instant,
}

/// What the registry and status calls see of a scope.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Status {
    /// Where it is in its life.
    pub phase: Phase,
    /// The labels of its holds.
    pub holds: Vec<String>,
    /// Whether it has a container that counts against the bound.
    pub live: bool,
    /// Since when its container has been without a lease.
    pub idle_since: Option<Instant>,
    /// Why its last save failed, until one works.
    pub save_error: Option<String>,
}

/// The state of one scope.
#[derive(Debug)]
pub struct Machine<E> {
    owned: bool,
    container: Container,
    timers: Timers,
    turn: Option<(Turn, Instant)>,
    running: Option<Running>,
    lease: Option<Lease>,
    /// The lease whose receipt waits for the save that is running.
    settling: Option<Ended>,
    /// How the last lease ended, for calls that come too late.
    last_ending: Option<(LeaseId, Ending)>,
    /// Why the container is on its way out.
    retiring: Option<Ending>,
    /// Whether the scope is to be given up, with its services left running.
    leaving: bool,
    /// Whether a save has been tried for the present purpose, so that none is tried for ever.
    tried_saving: bool,
    /// Whether this turn has already had a container fail it.
    start_retried: bool,
    /// Why this turn's start failed, while what it made is being removed.
    failed_start: Option<E>,
    wanted: bool,
    deposed: bool,
    /// Whether a discard or a delete is in the queue.
    doomed: bool,
    /// Whether a turn has ended since the scope was claimed, so that it is now another's go.
    served: bool,
    moves_between_machines: bool,
    has_services: bool,
    closing: Option<Instant>,
    idle_since: Option<Instant>,
    save_began: Option<Instant>,
    next_save: Option<Instant>,
    failed_saves: u32,
    save_error: Option<E>,
    ids: u64,
    effects: Vec<Effect<E>>,
}

impl<E> Default for Machine<E> {
    fn default() -> Self {
        Self {
            owned: false,
            container: Container::None,
            timers: Timers::default(),
            turn: None,
            running: None,
            lease: None,
            settling: None,
            last_ending: None,
            retiring: None,
            leaving: false,
            tried_saving: false,
            start_retried: false,
            failed_start: None,
            wanted: false,
            deposed: false,
            doomed: false,
            served: false,
            moves_between_machines: false,
            has_services: false,
            closing: None,
            idle_since: None,
            save_began: None,
            next_save: None,
            failed_saves: 0,
            save_error: None,
            ids: 0,
            effects: Vec::new(),
        }
    }
}

impl<E: Failure> Machine<E> {
    /// Applies an event. [`Event::Admit`] must wait for the last turn's [`Effect::EndTurn`].
    pub fn handle(&mut self, event: Event<E>, now: Instant) -> Vec<Effect<E>> {
        match event {
            Event::Admit { turn, deadline } => self.admit(turn, deadline),
            Event::Withdraw => self.withdraw(now),
            Event::Release(id) => {
                if self
                    .lease
                    .as_mut()
                    .is_some_and(|lease| lease.id == id && lease.release(Ending::Released, now))
                {
                    self.effects.push(Effect::Released);
                }
            }
            Event::Revoke => {
                if let Some(lease) = &mut self.lease {
                    self.effects.extend(lease.revoke(now).then_some(Effect::Released));
                    self.effects.push(Effect::Revoked);
                }
            }
            Event::WriteDone(permit, completion) => {
                self.lease.iter_mut().for_each(|lease| lease.remove(permit, completion, now))
            }
            Event::Doomed(doomed) => self.doomed = doomed,
            Event::StepEnded(id, result) => {
                if let Some(running) = self.running.take_if(|running| running.id == id) {
                    self.step_ended(running.step, result, now);
                }
            }
            Event::Tick => {}
            Event::Wanted => self.wanted = true,
            Event::Deposed => self.deposed = true,
            Event::Traffic => self.idle_since = self.idle_since.map(|_| now),
            Event::Died => self.died(now),
            Event::Close(limit) => self.close(limit, now),
        }
        self.check_deadlines(now);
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
        match self.lease.as_mut().filter(|current| current.id == lease) {
            Some(current) => current.add(id, permit, via, now).map(|()| id),
            None => Err(self.too_late(lease)),
        }
    }

    /// Checks that a permit of `lease` still stands, and so was not cut off.
    pub fn check(&self, lease: LeaseId, permit: PermitId) -> Result<(), Refusal> {
        if self.lease.as_ref().is_some_and(|current| current.has(permit)) {
            Ok(())
        } else {
            Err(self.too_late(lease))
        }
    }

    /// When an [`Event::Tick`] is next needed.
    pub fn deadline(&self) -> Option<Instant> {
        match (&self.running, &self.lease) {
            (Some(running), _) => self.save_cutoff().into_iter().chain([running.deadline]).min(),
            (None, Some(lease)) => lease.deadline(),
            (None, None) => self.idle_deadline().into_iter().chain(self.next_save).min(),
        }
    }

    /// Where the scope is in its life.
    pub fn phase(&self) -> Phase {
        match (self.running.map(|running| running.step), &self.lease, self.container) {
            (Some(Step::Claim(_) | Step::Start { .. }), ..) => Phase::Starting,
            (Some(Step::Stop(_)), ..) => Phase::Stopping,
            (Some(Step::Save), ..) => Phase::Snapshotting,
            (Some(Step::Maintain), ..) => Phase::Maintaining,
            (Some(Step::Confirm | Step::Remove | Step::Halt | Step::Disown), ..) => {
                Phase::ShuttingDown
            }
            (None, Some(lease), _) if lease.is_released() => Phase::Draining,
            (None, Some(_), _) => Phase::Leased,
            (None, None, Container::None) => Phase::Gone,
            (None, None, Container::Unsaved) => Phase::Unsaved,
            (None, None, Container::Saved | Container::Serving) => Phase::Idle,
        }
    }

    /// What others see of the scope.
    pub fn status(&self) -> Status {
        Status {
            phase: self.phase(),
            holds: self.lease.as_ref().map(Lease::labels).unwrap_or_default(),
            live: self.container != Container::None,
            idle_since: self.idle_since,
            save_error: self.save_error.as_ref().map(E::to_string),
        }
    }

    /// Whether a lease is waiting for nothing but the removal of a container.
    pub fn is_waiting_for_removal(&self) -> bool {
        matches!(self.running, Some(Running { step: Step::Remove, .. }))
            && matches!(self.turn, Some((Turn::Lease, _)))
            && self.failed_start.is_none()
    }

    /// Whether giving up now would leave changes that are not saved.
    pub fn has_unsaved_changes(&self) -> bool {
        matches!(self.container, Container::Unsaved | Container::Serving)
    }

    /// When the running save gives way to a discard or a delete.
    fn save_cutoff(&self) -> Option<Instant> {
        let is_saving = matches!(self.running?.step, Step::Stop(_) | Step::Save | Step::Confirm);
        let is_doomed = self.doomed || matches!(self.turn, Some((Turn::Job(Needs::Nothing), _)));
        self.save_began.filter(|_| is_saving && is_doomed).map(|began| began + DOOMED_SAVE)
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

    fn admit(&mut self, turn: Turn, deadline: Instant) {
        assert!(self.turn.is_none(), "a turn was admitted before the last had ended");
        self.turn = Some((turn, deadline));
        self.start_retried = false;
        if self.running.is_none() {
            self.tried_saving = false;
        }
        if self.closing.is_some() {
            self.end_turn(Err(Refusal::Closed.into()));
        }
    }

    fn end_turn(&mut self, result: Result<(), E>) {
        if self.turn.take().is_some() {
            self.served = self.owned;
            self.effects.push(Effect::EndTurn(result));
        }
    }

    /// A turn that has not begun is dropped. One that has runs on, so nothing is left half done.
    fn withdraw(&mut self, now: Instant) {
        if matches!(self.running, Some(Running { step: Step::Claim(_), .. })) {
            self.abort(Refusal::ScopeBusy, now);
        }
    }

    fn close(&mut self, limit: Instant, now: Instant) {
        let limit = *self.closing.get_or_insert(limit);
        if let Some(lease) = &mut self.lease {
            lease.close_by(limit, now);
        } else if matches!(self.running, Some(Running { step: Step::Start { .. }, .. })) {
            self.abort(Refusal::Closed, now);
        } else if let Some(Running { step: Step::Claim(_), deadline, .. }) = &mut self.running {
            // Recovery must be able to claim a free scope, but a lease has no more use for one.
            *deadline = limit.min(*deadline);
            if matches!(self.turn, Some((Turn::Lease, _))) {
                self.abort(Refusal::Closed, now);
            }
        }
    }

    fn died(&mut self, now: Instant) {
        if self.lease.is_some() {
            self.end_lease(true, now);
        } else if self.running.is_none() && self.container != Container::None {
            // A running step finds out for itself.
            match self.container {
                Container::Saved => self.retiring = Some(Ending::Lost),
                Container::Serving => self.next_save = Some(now),
                Container::Unsaved | Container::None => {}
            }
        }
    }

    fn check_deadlines(&mut self, now: Instant) {
        if let Some(running) = self.running.filter(|running| running.deadline <= now) {
            let (doing, allowed) = running.step.allowance();
            self.abort(Refusal::TimedOut(doing, allowed), now);
        }
        if self.save_cutoff().is_some_and(|at| at <= now) {
            self.abort(Refusal::SaveCancelled, now);
        }
        if self.deposed {
            self.end_lease(true, now);
        }
        if self.lease.as_mut().is_some_and(|lease| lease.expire(now)) {
            self.effects.push(Effect::Released);
        }
        if self.lease.as_ref().is_some_and(|lease| lease.is_drained(now)) {
            self.end_lease(false, now);
        }
    }

    fn abort(&mut self, refusal: Refusal, now: Instant) {
        if let Some(running) = self.running.take() {
            self.step_ended(running.step, Err(refusal.into()), now);
        }
    }

    fn end_lease(&mut self, lost: bool, now: Instant) {
        let Some(lease) = self.lease.take() else { return };
        let id = lease.id;
        let ended = lease.end(lost, now);
        self.last_ending = Some((id, ended.reason));
        self.effects.push(Effect::Seal(ended.reason));
        let Ended { reason, deferred, abandoned_holds, unfinished_holds, .. } = ended.clone();
        self.observe(Happening::LeaseEnded { reason, deferred, abandoned_holds, unfinished_holds });
        self.settling = Some(ended);
        self.begin_save(Services::Keep, now);
    }
}

//! Picks the next step, whenever no step is running and no lease has the sandbox.

use std::time::Duration;

use tokio::time::Instant;

use super::state::NextOwner::AnyMachine;
use super::state::Ownership::{Disowning, New, Served, Uncertain};
use super::state::{Activity, Attempt, Contents, Ownership, Rival, Running};
use super::{Effect, Machine, Needs, Services, Step, StepId, Turn};
use crate::{Ending, Failure, Refusal};

impl Step {
    /// What the step does, and the longest that it may take. Drivers notice a silent engine, guest
    /// or store much sooner; this bounds even a step that crawls.
    pub(super) fn allowance(self) -> (&'static str, Duration) {
        let (doing, minutes) = match self {
            Self::Claim(_) => ("claiming the scope", 2),
            Self::Start { .. } => ("starting the sandbox", 120),
            Self::Stop(_) => ("stopping the sandbox's processes", 30),
            Self::Save => ("saving the sandbox", 120),
            Self::Discard { .. } => ("discarding the lease", 120),
            Self::Confirm => ("checking the last snapshot", 120),
            Self::Remove => ("removing the container", 10),
            Self::Halt => ("stopping the container", 10),
            Self::Maintain => ("maintenance of the scope", 240),
            Self::Disown => ("giving up the scope", 60),
        };
        (doing, Duration::from_secs(minutes * 60))
    }
}

impl<E: Failure> Machine<E> {
    pub(super) fn plan(&mut self, now: Instant) {
        // Each round starts a step or settles something, so this ends.
        while matches!(self.activity, Activity::Nothing) && self.advance(now) {}
    }

    /// Says whether it did anything.
    fn advance(&mut self, now: Instant) -> bool {
        let is_retiring = self.container.as_ref().is_some_and(|it| it.retiring.is_some());
        match (self.turn.as_ref().map(|turn| (turn.kind, turn.deadline)), self.ownership) {
            (Some((Turn::Lease, _)), _) if self.closing.is_some() => {
                self.end_turn(Err(Refusal::Closed.into()))
            }
            (_, Uncertain | Disowning(_)) => self.disown(now),
            _ if is_retiring => self.retire(now),
            (None, Ownership::None) => return false,
            (None, _) => return self.rest(now),
            (Some((Turn::Evict, _)), _) if self.container.is_none() => self.end_turn(Ok(())),
            (Some((Turn::Evict, _)), _) => self.begin_retiring(Ending::Evicted),
            (Some((_, deadline)), Ownership::None) => self.run(Step::Claim(deadline), now),
            _ if self.rival == Rival::TookOver => self.begin_disowning(),
            (_, Served(_)) if self.must_yield() => self.begin_disowning(),
            (Some((Turn::Lease, _)), _) => {
                self.run(Step::Start { unsaved: self.is_unsaved() }, now)
            }
            (Some((Turn::Job(needs), _)), _) => self.prepare_job(needs, now),
        }
        true
    }

    fn is_unsaved(&self) -> bool {
        matches!(self.contents(), Some(Contents::Unsaved(_)))
    }

    fn is_serving(&self) -> bool {
        matches!(self.contents(), Some(Contents::Serving { .. }))
    }

    fn is_save_due(&self) -> bool {
        self.has_unsaved_changes()
            && self.container.as_ref().is_some_and(|it| it.save == Attempt::Due)
    }

    /// Whether the scope must go to another process. Unsaved work stays with its owner if the
    /// next one could not reach it.
    fn must_yield(&self) -> bool {
        let is_remote = matches!(self.ownership, New(AnyMachine) | Served(AnyMachine));
        self.rival == Rival::TookOver
            || (self.rival == Rival::Waiting && !(is_remote && self.is_unsaved()))
    }

    /// Does what is due between turns, and says whether there was anything.
    fn rest(&mut self, now: Instant) -> bool {
        if self.container.is_none() || self.closing.is_some() || self.must_yield() {
            self.begin_disowning();
        } else if self.idle_deadline().is_some_and(|at| at <= now) {
            self.begin_retiring(Ending::Expired);
        } else if self.next_save().is_some_and(|at| at <= now) {
            self.begin_save(Services::Keep, now);
        } else {
            self.update(|container| container.save = Attempt::Due);
            return false;
        }
        true
    }

    pub(super) fn idle_deadline(&self) -> Option<Instant> {
        let timeout = match self.contents()? {
            Contents::Serving { has_services: true, .. } => self.timers.service_timeout,
            Contents::Saved | Contents::Serving { .. } => self.timers.idle_timeout,
            Contents::Unsaved(_) => return None,
        };
        Some(self.container.as_ref()?.idle_since? + timeout)
    }

    pub(super) fn next_save(&self) -> Option<Instant> {
        match self.contents()? {
            Contents::Serving { next_save, .. } => Some(*next_save),
            _ => self.failed_save().map(|failed| failed.retry_at),
        }
    }

    pub(super) fn begin_retiring(&mut self, reason: Ending) {
        self.update(|it| (it.retiring, it.save) = (Some(reason), Attempt::Due));
    }

    /// Ends the services, saves, and removes the container if all of that worked.
    fn retire(&mut self, now: Instant) {
        if !self.has_unsaved_changes() {
            return self.run(Step::Confirm, now);
        } else if self.is_save_due() {
            return self.begin_save(Services::End, now);
        }
        self.update(|container| container.retiring = None);
        match self.turn() {
            Some(Turn::Evict) => self.run(Step::Halt, now),
            Some(Turn::Job(Needs::Removed)) => self.end_turn(Err(self.last_save_error())),
            _ => {}
        }
    }

    pub(super) fn begin_disowning(&mut self) {
        self.ownership = match self.ownership {
            New(next) | Served(next) | Disowning(next) => Disowning(next),
            Ownership::None | Uncertain => Uncertain,
        };
    }

    /// Saves, removes the container unless it is unsaved or serving, and gives up the scope.
    fn disown(&mut self, now: Instant) {
        match (self.contents(), self.ownership) {
            (Some(Contents::Saved), _) => {
                let reason = if self.closing.is_some() { Ending::Closed } else { Ending::Evicted };
                self.update(|container| container.retiring = container.retiring.or(Some(reason)));
                self.run(Step::Confirm, now);
            }
            // Only real services are left running, and only where the next owner can reach them.
            (Some(Contents::Serving { has_services: false, .. }), _)
            | (Some(Contents::Serving { .. }), Disowning(AnyMachine)) => {
                self.begin_save(Services::End, now)
            }
            _ if self.is_save_due() => self.begin_save(Services::Keep, now),
            _ => self.run(Step::Disown, now),
        }
    }

    fn prepare_job(&mut self, needs: Needs, now: Instant) {
        match needs {
            Needs::Removed if self.container.is_some() => self.begin_retiring(Ending::Stopped),
            Needs::Saved | Needs::SaveTried if self.is_save_due() => {
                self.begin_save(Services::Keep, now)
            }
            Needs::Stopped if self.is_serving() || self.is_save_due() => {
                self.begin_save(Services::End, now)
            }
            Needs::Saved | Needs::Stopped if self.is_unsaved() => {
                self.end_turn(Err(self.last_save_error()))
            }
            _ => self.run(Step::Maintain, now),
        }
    }

    pub(super) fn last_save_error(&self) -> E {
        self.failed_save().map_or_else(|| Refusal::Closed.into(), |failed| failed.error.clone())
    }

    pub(super) fn begin_save(&mut self, services: Services, now: Instant) {
        self.update(|container| container.save = Attempt::Made);
        self.run(Step::Stop(services), now);
    }

    pub(super) fn run(&mut self, step: Step, now: Instant) {
        self.run_since(now, step, now);
    }

    /// Starts a step that carries on work that `began` earlier.
    pub(super) fn run_since(&mut self, began: Instant, step: Step, now: Instant) {
        let id = StepId(self.next_id());
        let from = if let Step::Claim(deadline) = step { deadline.max(now) } else { now };
        let deadline = from + step.allowance().1;
        self.activity = Activity::Step(Running { id, step, began, deadline });
        self.effects.push(Effect::Run(id, step));
    }
}

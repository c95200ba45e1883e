//! Records what the driver's steps gave.

use std::time::Duration;

use tokio::time::Instant;

use super::lease::Lease;
use super::state::*;
use super::{
    Claimed, DISPOSAL, Done, Effect, LeaseId, Machine, Maintained, Needs, Saved, Services, Started,
    Step, Turn,
};
use crate::{Ending, Failure, FailureKind, Happening, Left, Receipt, Refusal};

const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(60);

impl<E: Failure> Machine<E> {
    /// Ends the running step with `result`.
    pub(super) fn step_ended(&mut self, result: Result<Done, E>, now: Instant) {
        let Activity::Step(Running { step, began, .. }) = self.activity else { return };
        self.activity = Activity::Nothing;
        match (step, result) {
            (Step::Claim(_), Ok(Done::Claimed(claimed))) => self.claimed(claimed, now),
            (Step::Claim(_), Err(error)) => {
                self.begin_disowning();
                self.end_turn(Err(error));
            }
            (Step::Start { .. }, Ok(Done::Started(Started::Outdated))) => {
                self.begin_retiring(Ending::Replaced)
            }
            (Step::Start { unsaved }, Ok(Done::Started(Started::Ready(timers)))) => {
                let lease = LeaseId(self.next_id());
                self.timers = timers;
                self.set_contents(Contents::Unsaved(self.failed_save().cloned()));
                self.activity = Activity::Lease(Lease::new(lease, timers, now));
                self.effects.push(Effect::Grant { lease, unsaved });
            }
            (Step::Start { .. }, Err(error)) => self.start_failed(error),
            (Step::Stop(_), Ok(_)) => self.run_since(began, Step::Save, now),
            (Step::Save, Ok(Done::Saved(saved))) => self.saved(saved, now - began, now),
            // A container that could not be given up is kept, like any other that is unsaved.
            (Step::Stop(_) | Step::Save | Step::Discard { .. }, Err(error)) => {
                self.save_failed(error, now)
            }
            (Step::Discard { .. }, Ok(_)) => {
                self.container_gone(Ending::Discarded);
                self.settle(Err(Refusal::LeaseEnded(Ending::Discarded).into()), now);
            }
            (Step::Confirm, Ok(_)) => self.run(Step::Remove, now),
            (Step::Confirm, Err(error)) => {
                // Confirming saves again if the store has lost something, so this is a failed save.
                self.update(|container| container.save = Attempt::Made);
                self.save_failed(error, now);
                self.report_failed_start();
            }
            (Step::Remove, result) => self.removed(result.err()),
            (Step::Halt, result) => {
                self.report_cleanup(result.err());
                self.begin_disowning();
            }
            (Step::Maintain, result) => self.maintained(result),
            (Step::Disown, result) => self.disowned(result.err()),
            (step, Ok(done)) => unreachable!("{step:?} cannot give {done:?}"),
        }
    }

    /// Records what the container holds, and that there is one.
    fn set_contents(&mut self, contents: Contents<E>) -> &mut Container<E> {
        let container = match self.container.take() {
            Some(container) => Container { contents, ..container },
            None => Container { contents, idle_since: None, retiring: None, save: Attempt::Due },
        };
        self.container.insert(container)
    }

    fn claimed(&mut self, claimed: Claimed, now: Instant) {
        let moves = claimed.moves_between_machines;
        let next = if moves { NextOwner::AnyMachine } else { NextOwner::ThisMachine };
        self.ownership = Ownership::New(next);
        self.timers = claimed.timers;
        if claimed.leftover {
            self.set_contents(Contents::Unsaved(None)).idle_since = Some(now);
            if self.turn() != Some(DISPOSAL) {
                self.begin_save(Services::Keep, now);
            }
        }
    }

    fn start_failed(&mut self, error: E) {
        let may_retry = matches!(self.stage(), Some(Stage::FirstTry)) && self.closing.is_none();
        match (error.failure_kind(), self.contents()) {
            (FailureKind::Declined, _) => self.end_turn(Err(error)),
            (FailureKind::Lost, Some(_)) => self.container_gone(Ending::Lost),
            // A warm container that has failed need not fail the caller, who can have a new one.
            (_, Some(Contents::Saved)) if may_retry => {
                self.set_stage(Stage::SecondTry);
                self.begin_retiring(Ending::Lost);
            }
            // Whatever the start made is removed first.
            (_, None | Some(Contents::Saved)) => {
                self.set_contents(Contents::Saved).retiring = Some(Ending::Lost);
                self.observe(Happening::StartFailed(error.clone()));
                self.set_stage(Stage::Failed(error));
            }
            (_, Some(_)) => {
                self.observe(Happening::StartFailed(error.clone()));
                self.end_turn(Err(error));
            }
        }
    }

    fn report_failed_start(&mut self) {
        if let Some(Stage::Failed(error)) = self.stage() {
            self.end_turn(Err(error.clone()));
        }
    }

    fn report_cleanup(&mut self, error: Option<E>) {
        self.effects.extend(error.map(Happening::CleanupFailed).map(Effect::Observe));
    }

    fn saved(&mut self, saved: Saved, took: Duration, now: Instant) {
        let Saved { mut receipt, serving, has_services } = saved;
        self.set_contents(if serving {
            Contents::Serving { next_save: now + self.timers.service_save_interval, has_services }
        } else {
            Contents::Saved
        });
        if let Some(Stage::Settling(ended)) = self.stage() {
            let Receipt { forced, abandoned_holds, unfinished_holds, .. } = ended.clone();
            receipt = Receipt { forced, abandoned_holds, unfinished_holds, ..receipt };
        }
        self.observe(Happening::Saved { receipt: receipt.clone(), took });
        self.settle(Ok(receipt), now);
    }

    fn save_failed(&mut self, error: E, now: Instant) {
        self.observe(Happening::SaveFailed(error.clone()));
        if error.failure_kind() == FailureKind::Lost {
            self.container_gone(Ending::Lost);
        } else {
            let earlier = self.failed_save().map_or(0, |failed| failed.count);
            let retry_at = now + LONGEST_RETRY.min(FIRST_RETRY * 2u32.pow(earlier.min(16)));
            let failed = FailedSave { error: error.clone(), count: earlier + 1, retry_at };
            self.set_contents(Contents::Unsaved(Some(failed)));
        }
        self.settle(Err(error), now);
    }

    fn is_settling(&self) -> bool {
        matches!(self.stage(), Some(Stage::Settling(_) | Stage::Discarding))
    }

    /// Gives the save's result to the lease that waits for it, if one does.
    fn settle(&mut self, result: Result<Receipt, E>, now: Instant) {
        if self.is_settling() {
            self.update(|container| container.idle_since = Some(now));
            self.effects.push(Effect::Settle(result));
            self.end_turn(Ok(()));
        }
    }

    fn removed(&mut self, error: Option<E>) {
        // If it is still there it has nothing unsaved, and the catalog remembers it for cleanup.
        let reason = self.retiring();
        self.container_gone(reason);
        self.report_cleanup(error.clone());
        if let Some(error) = error {
            // The next claim finds out what is really there.
            self.begin_disowning();
            if reason == Ending::Replaced || self.turn() == Some(Turn::Job(Needs::Removed)) {
                self.end_turn(Err(error));
            }
        }
        self.report_failed_start();
    }

    fn maintained(&mut self, result: Result<Done, E>) {
        if self.turn() == Some(DISPOSAL) {
            // However far the job got, the next claim finds out what is left.
            self.begin_disowning();
            match result {
                Ok(_) => self.container_gone(Ending::Stopped),
                Err(_) => self.update(|container| container.save = Attempt::Made),
            }
        } else if self.turn() == Some(Turn::Job(Needs::Stopped)) {
            match result {
                Ok(Done::Maintained(Maintained { has_container: true })) => {}
                Ok(_) => self.container_gone(Ending::Stopped),
                // It may be half changed.
                Err(_) => self.begin_retiring(Ending::Stopped),
            }
        }
        self.end_turn(result.map(drop));
    }

    fn container_gone(&mut self, reason: Ending) {
        self.is_terminating = false;
        // Observers are not told of a container that never served a lease or held any work.
        let was_used = self.container.take().is_some_and(|gone| gone.idle_since.is_some());
        if was_used || self.is_settling() {
            self.observe(Happening::SandboxEnded(reason));
        }
    }

    fn disowned(&mut self, error: Option<E>) {
        self.report_cleanup(error);
        if self.ownership != Ownership::Uncertain {
            self.effects.push(Effect::Disowned(match self.contents() {
                Some(Contents::Unsaved(_)) => Some(Left::Unsaved(self.last_save_error())),
                Some(Contents::Serving { .. }) => Some(Left::Serving),
                Some(Contents::Saved) | None => None,
            }));
        }
        self.is_terminating = false;
        (self.ownership, self.rival, self.container) = (Ownership::None, Rival::None, None);
    }
}

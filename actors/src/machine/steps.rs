//! Records what the driver's steps gave.

use std::time::Duration;

use tokio::time::Instant;

use super::lease::Lease;
use super::{
    Claimed, Container, Done, Effect, LeaseId, Machine, Needs, Saved, Services, Started, Step, Turn,
};
use crate::{Ending, Failure, FailureKind, Happening, Left, Receipt};

const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(60);

impl<E: Failure> Machine<E> {
    pub(super) fn step_ended(&mut self, step: Step, result: Result<Done, E>, now: Instant) {
        match (step, result) {
            (Step::Claim(_), Ok(Done::Claimed(claimed))) => self.claimed(claimed, now),
            (Step::Claim(_), Err(error)) => self.claim_failed(error),
            (Step::Start { .. }, Ok(Done::Started(Started::Outdated))) => {
                self.begin_retiring(Ending::Replaced)
            }
            (Step::Start { unsaved }, Ok(Done::Started(Started::Ready(timers)))) => {
                let lease = LeaseId(self.next_id());
                self.timers = timers;
                self.container = Container::Unsaved;
                self.lease = Some(Lease::new(lease, timers, now));
                self.effects.push(Effect::Grant { lease, unsaved });
            }
            (Step::Start { .. }, Err(error)) => self.start_failed(error),
            (Step::Stop(_), Ok(_)) => self.run(Step::Save, now),
            (Step::Save, Ok(Done::Saved(saved))) => self.saved(saved, now),
            (Step::Stop(_) | Step::Save, Err(error)) => self.save_failed(error, now),
            (Step::Confirm, Ok(_)) => self.run(Step::Remove, now),
            (Step::Confirm, Err(error)) => {
                // The container may have the only copy.
                self.tried_saving = true;
                self.save_failed(error, now);
                self.report_failed_start();
            }
            (Step::Remove, result) => self.removed(result.map(drop)),
            (Step::Halt, result) => {
                result
                    .err()
                    .into_iter()
                    .for_each(|error| self.observe(Happening::CleanupFailed(error)));
                self.leaving = true;
            }
            (Step::Maintain, result) => self.maintained(result.map(drop)),
            (Step::Disown, result) => self.disowned(result.map(drop)),
            (step, Ok(done)) => unreachable!("{step:?} cannot give {done:?}"),
        }
    }

    fn claimed(&mut self, claimed: Claimed, now: Instant) {
        self.owned = true;
        self.timers = claimed.timers;
        self.moves_between_machines = claimed.moves_between_machines;
        if claimed.leftover {
            self.container = Container::Unsaved;
            self.idle_since = Some(now);
            if !matches!(self.turn, Some((Turn::Job(Needs::Nothing), _))) {
                self.begin_save(Services::Keep, now);
            }
        }
    }

    fn claim_failed(&mut self, error: E) {
        // A claim that was cut short may have got as far as the lock.
        self.leaving = true;
        self.end_turn(Err(error));
    }

    fn start_failed(&mut self, error: E) {
        match (error.failure_kind(), self.container) {
            (FailureKind::Declined, _) => return self.end_turn(Err(error)),
            (FailureKind::Lost, Container::None) => self.discard_half_made(),
            (FailureKind::Lost, _) => {
                self.container_gone(Ending::Lost);
                return;
            }
            // A warm container that has failed need not fail the caller, who can have a new one.
            (FailureKind::Other, Container::Saved)
                if !self.start_retried && self.closing.is_none() =>
            {
                self.start_retried = true;
                self.retiring = Some(Ending::Lost);
                return;
            }
            (FailureKind::Other, Container::None | Container::Saved) => self.discard_half_made(),
            (FailureKind::Other, Container::Serving | Container::Unsaved) => {}
        }
        self.observe(Happening::StartFailed(error.clone()));
        self.failed_start = Some(error);
        if self.retiring.is_none() {
            self.report_failed_start();
        }
    }

    fn discard_half_made(&mut self) {
        self.container = Container::Saved;
        self.retiring = Some(Ending::Lost);
    }

    /// The caller hears of it only once nothing is left behind.
    fn report_failed_start(&mut self) {
        if let Some(error) = self.failed_start.take() {
            self.end_turn(Err(error));
        }
    }

    fn saved(&mut self, saved: Saved, now: Instant) {
        self.container = if saved.serving { Container::Serving } else { Container::Saved };
        self.next_save = saved.serving.then(|| now + self.timers.service_save_interval);
        self.has_services = saved.has_services;
        self.failed_saves = 0;
        self.save_error = None;
        let receipt = match &self.settling {
            Some(ended) => Receipt {
                forced: ended.forced,
                abandoned_holds: ended.abandoned_holds.clone(),
                unfinished_holds: ended.unfinished_holds.clone(),
                ..saved.receipt
            },
            None => saved.receipt,
        };
        let took = now - self.save_began.unwrap_or(now);
        self.observe(Happening::Saved { receipt: receipt.clone(), took });
        self.settle(Ok(receipt), now);
    }

    fn save_failed(&mut self, error: E, now: Instant) {
        self.observe(Happening::SaveFailed(error.clone()));
        if error.failure_kind() == FailureKind::Lost {
            self.container_gone(Ending::Lost);
        } else {
            self.container = Container::Unsaved;
            self.next_save =
                Some(now + LONGEST_RETRY.min(FIRST_RETRY * 2u32.pow(self.failed_saves.min(16))));
            self.failed_saves += 1;
            self.save_error = Some(error.clone());
        }
        self.settle(Err(error), now);
    }

    fn settle(&mut self, result: Result<Receipt, E>, now: Instant) {
        if self.settling.take().is_some() {
            self.idle_since = Some(now);
            self.effects.push(Effect::Settle(result));
            self.end_turn(Ok(()));
        }
    }

    fn removed(&mut self, result: Result<(), E>) {
        // If it is still there it has nothing unsaved, and the catalog remembers it for cleanup.
        let reason = self.retiring.unwrap_or(Ending::Stopped);
        self.container_gone(reason);
        if let Err(error) = result {
            self.observe(Happening::CleanupFailed(error.clone()));
            // The next claim finds out what is really there.
            self.leaving = true;
            if reason == Ending::Replaced
                || matches!(self.turn, Some((Turn::Job(Needs::Removed), _)))
            {
                self.end_turn(Err(error));
            }
        }
        self.report_failed_start();
    }

    fn maintained(&mut self, result: Result<(), E>) {
        if matches!(self.turn, Some((Turn::Job(Needs::Nothing), _))) {
            // However far the job got, the next claim finds out what is left.
            self.leaving = true;
            match result {
                Ok(()) => self.container_gone(Ending::Stopped),
                Err(_) => self.tried_saving = true,
            }
        }
        self.end_turn(result);
    }

    fn container_gone(&mut self, reason: Ending) {
        // One that never served a lease or held any work is nobody's news.
        if self.idle_since.is_some() || self.settling.is_some() {
            self.observe(Happening::SandboxEnded(reason));
        }
        self.forget_container();
    }

    fn forget_container(&mut self) {
        self.container = Container::None;
        (self.retiring, self.idle_since, self.next_save, self.save_error) =
            (None, None, None, None);
        self.failed_saves = 0;
    }

    fn disowned(&mut self, result: Result<(), E>) {
        result.err().into_iter().for_each(|error| self.observe(Happening::CleanupFailed(error)));
        if self.owned {
            self.effects.push(Effect::Disowned(match self.container {
                Container::Unsaved => Some(Left::Unsaved(self.last_save_error())),
                Container::Serving => Some(Left::Serving),
                Container::None | Container::Saved => None,
            }));
        }
        self.forget_container();
        (self.owned, self.leaving, self.wanted, self.tried_saving) = (false, false, false, false);
        (self.deposed, self.served) = (false, false);
    }
}

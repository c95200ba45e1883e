//! Picks the next step, whenever no step is running and no lease has the sandbox.

use std::time::Duration;

use tokio::time::Instant;

use super::{Container, Effect, Machine, Needs, Running, Services, Step, StepId, Turn};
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
        while self.running.is_none() && self.lease.is_none() && self.advance(now) {}
    }

    /// Says whether it did anything.
    fn advance(&mut self, now: Instant) -> bool {
        match self.turn {
            Some((Turn::Lease, _)) if self.closing.is_some() => {
                self.end_turn(Err(Refusal::Closed.into()))
            }
            _ if self.leaving => self.leave(now),
            _ if self.retiring.is_some() => self.retire(now),
            Some((Turn::Evict, _)) => self.evict(),
            Some((_, deadline)) if !self.owned => self.run(Step::Claim(deadline), now),
            Some(_) if self.deposed || (self.served && self.must_give_way()) => self.leaving = true,
            Some((Turn::Lease, _)) => {
                self.run(Step::Start { unsaved: self.container == Container::Unsaved }, now)
            }
            Some((Turn::Job(needs), _)) => self.prepare_job(needs, now),
            None => return self.owned && self.rest(now),
        }
        true
    }

    /// Unsaved work stays with its owner if the next one could not reach it.
    fn must_give_way(&self) -> bool {
        self.deposed
            || (self.wanted
                && !(self.moves_between_machines && self.container == Container::Unsaved))
    }

    fn rest(&mut self, now: Instant) -> bool {
        if self.container == Container::None || self.closing.is_some() || self.must_give_way() {
            self.leaving = true;
        } else if self.idle_deadline().is_some_and(|at| at <= now) {
            self.begin_retiring(Ending::Expired);
        } else if self.next_save.is_some_and(|at| at <= now) {
            self.begin_save(Services::Keep, now);
        } else {
            // What was tried before this rest says nothing of what comes after it.
            self.tried_saving = false;
            return false;
        }
        true
    }

    pub(super) fn idle_deadline(&self) -> Option<Instant> {
        match self.container {
            Container::Serving if self.has_services => {
                Some(self.idle_since? + self.timers.service_timeout)
            }
            Container::Saved | Container::Serving => {
                Some(self.idle_since? + self.timers.idle_timeout)
            }
            Container::None | Container::Unsaved => None,
        }
    }

    fn evict(&mut self) {
        match self.container {
            Container::None => self.end_turn(Ok(())),
            _ => self.begin_retiring(Ending::Evicted),
        }
    }

    pub(super) fn begin_retiring(&mut self, reason: Ending) {
        self.retiring = Some(reason);
        self.tried_saving = false;
    }

    /// Ends the services, saves, and removes the container if all of that worked.
    fn retire(&mut self, now: Instant) {
        match self.container {
            Container::None => self.retiring = None,
            Container::Saved => self.begin_removal(now),
            _ if !self.tried_saving => self.begin_save(Services::End, now),
            _ => {
                self.retiring = None;
                match self.turn {
                    Some((Turn::Evict, _)) => self.run(Step::Halt, now),
                    Some((Turn::Job(Needs::Removed), _)) => self.fail_job(),
                    _ => {}
                }
            }
        }
    }

    /// Saves, removes the container unless it is unsaved or serving, and gives up the scope.
    fn leave(&mut self, now: Instant) {
        match self.container {
            Container::Saved => {
                self.retiring.get_or_insert(if self.closing.is_some() {
                    Ending::Closed
                } else {
                    Ending::Evicted
                });
                self.begin_removal(now);
            }
            Container::Serving if self.moves_between_machines || !self.has_services => {
                self.begin_save(Services::End, now)
            }
            Container::Serving | Container::Unsaved if !self.tried_saving => {
                self.begin_save(Services::Keep, now)
            }
            _ => self.run(Step::Disown, now),
        }
    }

    fn prepare_job(&mut self, needs: Needs, now: Instant) {
        match (needs, self.container) {
            (Needs::Nothing, _) | (_, Container::None) => self.run(Step::Maintain, now),
            (Needs::Removed, _) => self.begin_retiring(Ending::Stopped),
            (_, Container::Serving | Container::Unsaved) if !self.tried_saving => {
                self.begin_save(Services::Keep, now)
            }
            (Needs::Saved, Container::Unsaved) => self.fail_job(),
            (Needs::Saved | Needs::SaveTried, _) => self.run(Step::Maintain, now),
        }
    }

    fn fail_job(&mut self) {
        self.end_turn(Err(self.last_save_error()));
    }

    pub(super) fn last_save_error(&self) -> E {
        self.save_error.clone().unwrap_or_else(|| Refusal::Closed.into())
    }

    pub(super) fn begin_save(&mut self, services: Services, now: Instant) {
        self.tried_saving = true;
        self.save_began = Some(now);
        self.run(Step::Stop(services), now);
    }

    /// Confirming saves again if the store has lost something.
    fn begin_removal(&mut self, now: Instant) {
        self.save_began = Some(now);
        self.run(Step::Confirm, now);
    }

    pub(super) fn run(&mut self, step: Step, now: Instant) {
        let id = StepId(self.next_id());
        let from = if let Step::Claim(deadline) = step { deadline.max(now) } else { now };
        self.running = Some(Running { id, step, deadline: from + step.allowance().1 });
        self.effects.push(Effect::Run(id, step));
    }
}

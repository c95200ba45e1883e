//! One lease: its holds, its calls, and when it ends.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use super::{Completion, LeaseId, Permit, PermitId, Timers};
use crate::{Ending, Receipt, Refusal};

/// The most holds and calls that one lease may have at once.
pub const MAX_PERMITS: usize = 1024;

#[derive(Debug)]
pub struct Lease {
    pub id: LeaseId,
    timers: Timers,
    /// Each with the hold that it was asked for through, if not through the lease itself.
    permits: BTreeMap<PermitId, (Permit, Option<PermitId>)>,
    unfinished_holds: Vec<String>,
    last_used: Instant,
    pub paused_at: Option<Instant>,
    /// The last permit from before the pause. Calls up to it are frozen, and will not end by themselves.
    last_frozen: Option<PermitId>,
    /// When and why it was released.
    released: Option<(Instant, Ending)>,
    /// While closing: when the lease is released by force, and when its holds are cut off.
    limits: Option<(Instant, Instant)>,
}

impl Lease {
    pub fn new(id: LeaseId, timers: Timers, now: Instant) -> Self {
        Self {
            id,
            timers,
            permits: BTreeMap::new(),
            unfinished_holds: Vec::new(),
            last_used: now,
            paused_at: None,
            last_frozen: None,
            released: None,
            limits: None,
        }
    }

    pub fn is_released(&self) -> bool {
        self.released.is_some()
    }

    pub fn has(&self, permit: PermitId) -> bool {
        self.permits.contains_key(&permit)
    }

    pub fn labels(&self) -> Vec<String> {
        let label = |(permit, _): &(Permit, _)| match permit {
            Permit::Hold(label) => Some(label.clone()),
            Permit::Call | Permit::Upkeep => None,
        };
        self.permits.values().filter_map(label).collect()
    }

    /// Adds a permit that was asked for through the hold `via`, or through the lease itself.
    pub fn add(
        &mut self,
        id: PermitId,
        permit: Permit,
        via: Option<PermitId>,
        now: Instant,
    ) -> Result<(), Refusal> {
        match (via, self.released, &permit) {
            (Some(hold), ..) if !self.has(hold) => {
                return Err(Refusal::LeaseEnded(Ending::Released));
            }
            (None, Some((_, reason)), Permit::Call | Permit::Upkeep) => {
                return Err(Refusal::LeaseEnded(reason));
            }
            _ if self.permits.len() >= MAX_PERMITS => return Err(Refusal::TooManyHolds),
            _ => {}
        }
        self.note_use(&permit, now);
        self.permits.insert(id, (permit, via));
        Ok(())
    }

    fn note_use(&mut self, permit: &Permit, now: Instant) {
        if *permit != Permit::Upkeep {
            self.last_used = now;
        }
    }

    pub fn pause(&mut self, now: Instant) {
        self.paused_at.get_or_insert(now);
        self.last_frozen = self.permits.keys().next_back().copied();
    }

    pub fn resume(&mut self, now: Instant) {
        (self.paused_at, self.last_used) = (None, now);
    }

    /// Whether it is paused, and no hold or later call has work left. Nothing is lost by ending such a lease.
    pub fn is_dormant(&self) -> bool {
        let has_work = |(id, (permit, _)): (&PermitId, &(Permit, _))| match permit {
            Permit::Hold(_) => true,
            Permit::Call => Some(*id) > self.last_frozen,
            Permit::Upkeep => false,
        };
        self.paused_at.is_some() && !self.permits.iter().any(has_work)
    }

    pub fn remove(&mut self, id: PermitId, completion: Completion, now: Instant) {
        let Some((permit, _)) = self.permits.remove(&id) else { return };
        self.note_use(&permit, now);
        if let (Permit::Hold(label), Completion::Dropped) = (permit, completion)
            && self.unfinished_holds.len() < MAX_PERMITS
        {
            self.unfinished_holds.push(label);
        }
    }

    /// Releases it and cuts off its own calls. Says whether this was the first release.
    pub fn revoke(&mut self, now: Instant) -> bool {
        let first = self.release(Ending::Released, now);
        if self.permits.extract_if(.., |_, permit| *permit == (Permit::Call, None)).count() > 0 {
            self.released = self.released.map(|(at, _)| (at, Ending::Forced));
        }
        first
    }

    /// Says whether this was the first release.
    pub fn release(&mut self, reason: Ending, now: Instant) -> bool {
        let first = self.released.is_none();
        self.released.get_or_insert((now, reason));
        first
    }

    pub fn close_by(&mut self, limit: Instant, now: Instant) {
        self.limits.get_or_insert((limit.min(now + self.timers.max_defer), limit));
    }

    /// When its holds are abandoned at the latest, if it has been released or Holdover is closing.
    pub fn holds_deadline(&self) -> Option<Instant> {
        match self.released {
            Some(_) => self.deadline(),
            None => self.limits.map(|(lease, holds)| holds.min(lease + self.timers.max_defer)),
        }
    }

    /// When it next expires or is cut off, if nothing else happens.
    pub fn deadline(&self) -> Option<Instant> {
        let (own, limit) = match self.released {
            Some((at, _)) => {
                (Some(at + self.timers.max_defer), self.limits.map(|(_, holds)| holds))
            }
            None => (self.expiry(), self.limits.map(|(lease, _)| lease)),
        };
        own.into_iter().chain(limit).min()
    }

    fn expiry(&self) -> Option<Instant> {
        if let Some(paused_at) = self.paused_at {
            return Some(paused_at + self.timers.idle_timeout);
        }
        let in_use = self.permits.values().any(|(permit, _)| *permit == Permit::Call);
        (!in_use).then(|| self.last_used + self.timers.lease_ttl)
    }

    /// Releases it if its time is up, and says whether it did.
    pub fn expire(&mut self, now: Instant) -> bool {
        let is_unused = self.expiry().is_some_and(|at| at <= now);
        let reason = if is_unused { Ending::Expired } else { Ending::Forced };
        self.deadline().is_some_and(|at| at <= now) && self.release(reason, now)
    }

    /// Whether there is nothing more to wait for.
    pub fn is_drained(&self, now: Instant) -> bool {
        self.is_released()
            && (self.permits.is_empty()
                || self.is_dormant()
                || self.deadline().is_some_and(|at| at <= now))
    }

    /// Why it ends, how long its holds kept it after the release, and its part of the receipt.
    /// A `cause` overrules the reason for its release.
    pub fn end(&self, cause: Option<Ending>, now: Instant) -> (Ending, Duration, Receipt) {
        let (released_at, reason) = self.released.unwrap_or((now, Ending::Forced));
        let cuts_off = self.permits.values().any(|(permit, _)| *permit != Permit::Upkeep);
        let forced = (cuts_off && !self.is_dormant()) || reason == Ending::Forced;
        let reason = if forced { Ending::Forced } else { reason };
        let (abandoned_holds, unfinished_holds) = (self.labels(), self.unfinished_holds.clone());
        let receipt = Receipt { forced, abandoned_holds, unfinished_holds, ..Receipt::default() };
        (cause.unwrap_or(reason), now - released_at, receipt)
    }
}

//! One lease: its holds, its calls, and when it ends.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::Instant;

use super::{Completion, LeaseId, Permit, PermitId, Timers};
use crate::{Ending, Refusal};

/// The most holds and calls that one lease may have at once.
pub const MAX_PERMITS: usize = 1024;

#[derive(Debug)]
pub struct Lease {
    pub id: LeaseId,
    timers: Timers,
    permits: BTreeMap<PermitId, Permit>,
    /// The calls that were made through the lease itself, and not through a hold.
    own_calls: BTreeSet<PermitId>,
    unfinished_holds: Vec<String>,
    last_used: Instant,
    /// When and why it was released.
    released: Option<(Instant, Ending)>,
    /// While closing: when the lease is released for its holder, and when its holds end.
    limits: Option<(Instant, Instant)>,
}

/// How a lease ended.
#[derive(Debug, Clone)]
pub struct Ended {
    pub reason: Ending,
    pub forced: bool,
    pub deferred: Duration,
    pub abandoned_holds: Vec<String>,
    pub unfinished_holds: Vec<String>,
}

impl Lease {
    pub fn new(id: LeaseId, timers: Timers, now: Instant) -> Self {
        Self {
            id,
            timers,
            permits: BTreeMap::new(),
            own_calls: BTreeSet::new(),
            unfinished_holds: Vec::new(),
            last_used: now,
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
        let label = |permit: &Permit| {
            if let Permit::Hold(label) = permit { Some(label.clone()) } else { None }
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
            (None, Some((_, reason)), Permit::Call) => return Err(Refusal::LeaseEnded(reason)),
            _ if self.permits.len() >= MAX_PERMITS => return Err(Refusal::TooManyHolds),
            _ => {}
        }
        if (via, &permit) == (None, &Permit::Call) {
            self.own_calls.insert(id);
        }
        self.permits.insert(id, permit);
        self.last_used = now;
        Ok(())
    }

    pub fn remove(&mut self, id: PermitId, completion: Completion, now: Instant) {
        let Some(permit) = self.permits.remove(&id) else { return };
        self.own_calls.remove(&id);
        self.last_used = now;
        if let (Permit::Hold(label), Completion::Dropped) = (permit, completion)
            && self.unfinished_holds.len() < MAX_PERMITS
        {
            self.unfinished_holds.push(label);
        }
    }

    /// Releases it and cuts off its own calls. Says whether this was the first release.
    pub fn revoke(&mut self, now: Instant) -> bool {
        let first = self.release(Ending::Released, now);
        for call in std::mem::take(&mut self.own_calls) {
            self.permits.remove(&call);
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

    /// When time alone next changes it.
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
        let in_use = self.permits.values().any(|permit| *permit == Permit::Call);
        (!in_use).then(|| self.last_used + self.timers.lease_ttl)
    }

    /// Releases it if its time is up, and says whether it did.
    pub fn expire(&mut self, now: Instant) -> bool {
        let reason = if self.expiry().is_some_and(|at| at <= now) {
            Ending::Expired
        } else {
            Ending::Forced
        };
        self.deadline().is_some_and(|at| at <= now) && self.release(reason, now)
    }

    /// Whether there is nothing more to wait for.
    pub fn is_drained(&self, now: Instant) -> bool {
        self.is_released()
            && (self.permits.is_empty() || self.deadline().is_some_and(|at| at <= now))
    }

    pub fn end(self, lost: bool, now: Instant) -> Ended {
        let (released_at, reason) = self.released.unwrap_or((now, Ending::Forced));
        let forced = !self.permits.is_empty() || reason == Ending::Forced;
        let reason = match (lost, forced) {
            (true, _) => Ending::Lost,
            (false, true) => Ending::Forced,
            (false, false) => reason,
        };
        Ended {
            reason,
            forced,
            deferred: now - released_at,
            abandoned_holds: self.labels(),
            unfinished_holds: self.unfinished_holds,
        }
    }
}

//! Keeps to the bound on live sandboxes: admits waiters in order of arrival, and evicts for them.

use std::collections::HashSet;

use tokio::time::Instant;

use super::{ScopeRegistry, Ticket};
use crate::machine::Turn;
use crate::sandbox::{Admit, Preempt, Work};
use crate::{Backend, Scope, ScopeState};

impl<B: Backend> ScopeRegistry<B> {
    /// Admits the waiters that there is room for, and evicts a sandbox for each of the others.
    pub(super) fn make_room(&mut self) {
        let has_room = self.starved.is_empty() && self.live.len() <= self.bounds.sandboxes;
        if has_room || self.closing.is_some() {
            return;
        }
        let is_evicting = |scope: &&Scope| {
            self.entries
                .get(*scope)
                .is_some_and(|entry| entry.current == Some(Turn::Evict) || entry.is_preempted)
        };
        let mut evicting: Vec<Scope> = self.live.iter().filter(is_evicting).cloned().collect();
        // Recovery adopts containers whether or not there is room for them.
        for _ in self.bounds.sandboxes..self.live.len() {
            if evicting.pop().is_none() {
                self.longest_idle(Ticket::MAX, |_| true)
                    .into_iter()
                    .for_each(|victim| self.evict(&victim));
            }
        }
        let mut stuck_tenants = HashSet::new();
        let mut after = 0;
        while let Some((&ticket, scope)) = self.starved.range(after + 1..).next() {
            after = ticket;
            let scope = scope.clone();
            if stuck_tenants.contains(scope.tenant()) {
                continue;
            }
            let tenant_is_full = self.tenant_is_full(scope.tenant());
            // A tenant at its own cap gains nothing from another's eviction.
            let helps = |other: &Scope| !tenant_is_full || other.tenant() == scope.tenant();
            if !tenant_is_full && self.live.len() < self.bounds.sandboxes {
                self.admit(&scope, ticket);
            } else if let Some(under_way) = evicting.iter().position(helps) {
                evicting.swap_remove(under_way);
            } else if let Some(victim) = self.longest_idle(ticket, helps) {
                self.evict(&victim);
            } else if self.preempt_longest_paused(helps) {
                continue;
            } else if tenant_is_full {
                stuck_tenants.insert(scope.tenant().to_owned());
            } else {
                break;
            }
        }
    }

    fn evict(&mut self, scope: &Scope) {
        self.begin_turn(
            scope,
            Admit { work: Work::Evict, deadline: Instant::now(), span: scope.root_span() },
        );
    }

    /// Says whether there was one. It is idle once its lease has been saved, and is evicted then.
    fn preempt_longest_paused(&mut self, helps: impl Fn(&Scope) -> bool) -> bool {
        let paused = self.entries.iter_mut().filter(|(scope, entry)| {
            entry.status.phase == ScopeState::Paused && !entry.is_preempted && helps(scope)
        });
        let Some((_, entry)) = paused.min_by_key(|(_, entry)| entry.status.idle_since) else {
            return false;
        };
        entry.is_preempted = true;
        entry.actor.do_send(Preempt);
        true
    }

    fn tenant_is_full(&self, tenant: &str) -> bool {
        let used = || self.live.iter().filter(|scope| scope.tenant() == tenant).count();
        self.backend.tenant_cap(tenant).is_some_and(|cap| used() >= cap)
    }

    /// The sandbox to evict for the waiter with `ticket`. One that has waiters of its own is taken
    /// last, and only if they all came later.
    fn longest_idle(&self, ticket: Ticket, helps: impl Fn(&Scope) -> bool) -> Option<Scope> {
        let candidates = self.live.iter().filter(|scope| helps(scope)).filter_map(|scope| {
            let entry = self.entries.get(scope).filter(|entry| entry.current.is_none())?;
            let first = entry.queue.first_key_value().map(|(first, _)| *first);
            first
                .is_none_or(|first| first > ticket)
                .then_some(((first.is_some(), entry.status.idle_since), scope))
        });
        candidates.min().map(|(_, scope)| scope.clone())
    }
}

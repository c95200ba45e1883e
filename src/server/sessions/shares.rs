//! Gives each tenant a share of what requests can use up, so that none can starve the others.
//!
//! Places in the scopes' queues are shared out by the registry, which the library's own callers use
//! too. What is remembered after a request has ended is bounded by [`Recent`](super::tables::Recent).

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use holdover_actors::TENANT_SHARES;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};

use super::Caller;
use super::access::Grant;
use crate::model::{Error, Result};
use crate::settings::Settings;
use crate::support::in_use::InUse;
use crate::support::runtime::lock;

/// A request waits for a slot only if one was taken within this time. So a burst of short requests
/// queues, and a request behind stalled ones is refused.
const TURNOVER: Duration = Duration::from_secs(2);
const MAX_WAITING: usize = 1024;

/// What a request can use up.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Resource {
    /// Any request, until its answer has been sent: an event stream, a socket or an MCP call too.
    Request,
    /// A command or a turn, with its buffered output.
    Command,
    /// A KiB of a large body that is in memory.
    Memory,
    /// A large body that is still arriving.
    Body,
    File,
    // Each of the rest keeps a blocking thread. All shares together leave 256 threads for saves.
    Tar,
    Import,
    Export,
    History,
    Search,
    Rewrite,
}

impl Resource {
    /// The share of a tenant that may have this many sandboxes, and what it counts.
    fn share(self, sandboxes: usize, settings: &Settings) -> (usize, &'static str) {
        let each = |amount: usize| sandboxes.saturating_mul(amount);
        match self {
            // Callers who only wait in a queue can never lock out the one who has the lease.
            Self::Request => (each(512).saturating_add(settings.max_waiters), "open requests"),
            Self::Command => (each(256), "commands"),
            Self::Memory => (each(64 << 10), "KiB of large requests in progress"),
            Self::Body => (16, "uploads of large requests"),
            Self::File => (64, "transfers of files"),
            Self::Tar => (16, "transfers of folders"),
            Self::Import => (16, "imports"),
            Self::Export => (16, "exports"),
            Self::History => (16, "reads of snapshots"),
            Self::Search => (32, "searches"),
            Self::Rewrite => (16, "rollbacks and forks"),
        }
    }

    /// Such work does not go at a client's pace, so a slot is always worth waiting for.
    fn ends_by_itself(self) -> bool {
        matches!(self, Self::Search | Self::Rewrite)
    }
}

/// A tenant, or those of its users who are limited to the same scopes. `None` is the whole server.
type Holder = Option<(String, Option<BTreeSet<String>>)>;

/// A pool's size is part of its key, so that a change of settings takes effect at once.
#[derive(Default)]
pub struct Shares(InUse<(Holder, Resource, usize), Pool>);

struct Pool {
    free: Arc<Semaphore>,
    waiting: Semaphore,
    last_taken: Mutex<Instant>,
}

/// A part of a tenant's share and of the server's total. Dropping its last clone gives it back.
#[derive(Clone)]
pub struct Slot {
    _parts: Arc<[(OwnedSemaphorePermit, Arc<Pool>); 2]>,
}

impl Caller {
    pub async fn take(&self, kind: Resource, amount: u32) -> Result<Slot> {
        let settings = self.holdover().current_settings();
        self.sessions.shares.take(&settings, &self.grant, kind, amount).await
    }
}

impl Shares {
    pub async fn take(
        &self,
        settings: &Settings,
        grant: &Grant,
        kind: Resource,
        amount: u32,
    ) -> Result<Slot> {
        let take = async |holder: Holder, whose: &str, size: usize, what: &str| {
            let pool = self.0.get_or((holder, kind, size), || Pool::new(size));
            let refusal = || {
                format!("{whose} may have {size} {what} at once; try again when some have ended")
            };
            let permit =
                pool.take(kind, amount).await.ok_or_else(|| Error::Exhausted(refusal()))?;
            Ok::<_, Error>((permit, pool))
        };
        let cap = settings.tenants.get(&grant.tenant).and_then(|tenant| tenant.max_sandboxes);
        let (share, what) = kind.share(cap.unwrap_or(settings.max_sandboxes), settings);
        let (full_share, _) = kind.share(settings.max_sandboxes, settings);
        let holder = Some((grant.tenant.clone(), grant.scopes.clone()));
        let own = take(holder, "a tenant", share.min(full_share), what).await?;
        let all = take(None, "the server", full_share.saturating_mul(TENANT_SHARES), what).await?;
        Ok(Slot { _parts: Arc::new([own, all]) })
    }
}

impl Pool {
    fn new(size: usize) -> Self {
        let free = Arc::new(Semaphore::new(size.min(Semaphore::MAX_PERMITS)));
        Self { free, waiting: Semaphore::new(MAX_WAITING), last_taken: Mutex::new(Instant::now()) }
    }

    async fn take(&self, kind: Resource, amount: u32) -> Option<OwnedSemaphorePermit> {
        let _waiting = self.waiting.try_acquire().ok()?;
        let mut next = std::pin::pin!(self.free.clone().acquire_many_owned(amount));
        let permit = loop {
            let last_taken = *lock(&self.last_taken);
            match timeout_at(last_taken + TURNOVER, &mut next).await {
                Ok(permit) => break permit,
                Err(_) if kind.ends_by_itself() => break next.await,
                Err(_) if *lock(&self.last_taken) == last_taken => return None,
                Err(_) => {}
            }
        };
        *lock(&self.last_taken) = Instant::now();
        permit.ok()
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::{join_all, try_join_all};

    use super::*;
    use crate::server::sessions::Access;

    #[tokio::test(start_paused = true)]
    async fn a_burst_queues_and_all_callers_together_are_bounded() {
        let (shares, settings) = (Shares::default(), Settings::default());
        let take = async |Access(grant), kind| shares.take(&settings, &grant, kind, 1).await;
        for (kind, lasting) in [(Resource::Export, TURNOVER / 2), (Resource::Search, TURNOVER * 9)]
        {
            let work = async |_| {
                let _slot = take(Access::tenant("t"), kind).await?;
                tokio::time::sleep(lasting).await;
                Ok::<_, Error>(())
            };
            try_join_all((0..500).map(work)).await.unwrap();
        }

        let stalled = |user| take(Access::tenant("t").scopes([user]), Resource::Export);
        let taken = join_all((0..1000).map(stalled)).await;
        assert_eq!(taken.iter().flatten().count(), 16 * TENANT_SHARES);
    }
}

//! Recovers what other processes left, removes what nothing needs, and checks what is stored.
//!
//! Every pass reads the real state of the catalog, the store and the engine. Nothing is remembered
//! from one to the next.

mod backup;
mod engine;
mod janitor;
mod migrate;
mod scopes;
mod transfer;
mod verify;

use std::sync::Arc;

use crate::instance::Instance;
use crate::model::{GcReport, Result};
use crate::scope::peers::Peers;
use crate::scope::{Core, forks, reconcile};
use crate::store::catalog::ScopeSummary;
pub use backup::backup;
pub(crate) use janitor::{keep_current, keep_tidy, recover_at_start, watch_for_stranded};
pub use migrate::migrate;

pub use verify::verify;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    DryRun,
    Remove,
}

/// Collects everything, once the catalog is known to be current.
pub async fn collect_all(instance: Arc<Instance>, mode: Mode) -> Result<GcReport> {
    let unreconciled = reconcile::reconcile_all(&instance.core).await?;
    let mut report = collect(&instance, mode, |_, _| true).await?;
    report.skipped.extend(unreconciled);
    if mode == Mode::Remove {
        report
            .add(None, reconcile::forget_old_deletions(&instance.core).await.map(|()| Vec::new()));
    }
    Ok(report)
}

/// Collects on the engine, and in the scopes that `worth_a_look` picks.
async fn collect(
    instance: &Arc<Instance>,
    mode: Mode,
    worth_a_look: impl Fn(&Peers, &ScopeSummary) -> bool,
) -> Result<GcReport> {
    let mut report = GcReport::default();
    // The engine comes first, so that a dry run, which drops no snapshot, lists the same garbage.
    let swept =
        engine::Sweep { core: &instance.core, mode, report: &mut report }.everything().await;
    report.add(None, swept.map(|()| Vec::new()));
    let (mut all, peers) = (AllScopes::default(), Peers::read(&instance.core).await?);
    let deep = instance.core.catalog.forks_deeper_than(forks::LONGEST_LINEAGE).await?;
    while let Some(summary) = all.next(&instance.core).await? {
        let is_deep = deep.contains(&summary.id)
            && forks::wants_own_copy(&instance.core, &summary.scope, &summary.id).await?;
        if is_deep || worth_a_look(&peers, &summary) {
            report
                .add(Some(&summary.scope), scopes::collect(instance, &peers, &summary, mode).await);
        }
    }
    scopes::trim_deleted(instance, &peers, mode, &mut report).await?;
    report.add(None, scopes::erase_deleted(&instance.core, mode).await);
    if mode == Mode::Remove {
        report.add(None, forget_what_others_left(&instance.core).await.map(|()| Vec::new()));
    }
    Ok(report)
}

async fn forget_what_others_left(core: &Core) -> Result<()> {
    #[cfg(feature = "server")]
    core.catalog.forget_expired_keys().await?;
    #[cfg(feature = "postgres")]
    if let Some(cluster) = &core.catalog.cluster {
        cluster.forget_old().await?;
        super::membership::forget_old_witnesses(core).await?;
    }
    for scope_id in core.store.cached_scope_ids().await {
        if core.catalog.standing(&scope_id).await?.is_none() {
            core.store.forget_cached(scope_id).await;
        }
    }
    Ok(())
}

/// Goes through every tenant's scopes, a page at a time.
#[derive(Default)]
struct AllScopes {
    tenants: Option<Vec<String>>,
    after: String,
    page: std::vec::IntoIter<ScopeSummary>,
}

impl AllScopes {
    async fn next(&mut self, core: &Core) -> Result<Option<ScopeSummary>> {
        let tenants = match &mut self.tenants {
            Some(tenants) => tenants,
            unread => unread.insert(core.catalog.tenants().await?),
        };
        while let (Some(tenant), 0) = (tenants.last(), self.page.len()) {
            let page = core.catalog.scopes(tenant, &self.after, 500).await?;
            self.after = page.last().map(|last| last.scope.name().to_owned()).unwrap_or_default();
            tenants.pop_if(|_| page.is_empty());
            self.page = page.into_iter();
        }
        Ok(self.page.next())
    }
}

//! Drops one scope's old snapshots, and compacts its packs.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use holdover_actors::Scope;

use super::retention::Retention;
use crate::model::{Error, Garbage, GarbageKind, Result};
use crate::scope::peers::Peers;
use crate::scope::{Core, Owner, forks};
use crate::store::catalog::{Collection, Fence, ScopeSummary, SnapshotRecord, is_hidden};
use crate::store::records;
use crate::store::snapshot::{
    self, Access, Aims, Index, PackRecord, Plan, Reader, Space, Totals, Writer,
};
use crate::support::reserve::{NEARLY_FULL, Reserve};

/// With less than this free in the store, old snapshots give way to new ones.
const SHORT_OF_ROOM: u64 = 8 << 20;

/// How many files a snapshot may have for a walk of it to take no longer than a few turns.
const QUICK_WALK: u64 = 5000;

/// A scope whose template has left the settings keeps everything, as its retention is unknown. So
/// does one whose replicas disagree.
pub fn retention(core: &Core, peers: &Peers, scope: &Scope, template: &str) -> Retention {
    match core.settings.get().template(template) {
        _ if is_hidden(scope) => Retention::NOTHING,
        Ok(_) if !peers.agree_on_retention(&core.settings.get(), template) => Retention::EVERYTHING,
        Ok(template) if core.store.free_space() < SHORT_OF_ROOM => {
            Retention::of(template).by_count_only()
        }
        Ok(template) => Retention::of(template),
        Err(_) => Retention::EVERYTHING,
    }
}

/// Changes whenever collecting the scope again could find more.
pub fn state_to_collect(summary: &ScopeSummary, retention: Retention) -> String {
    format!("{:?} {} {} {retention:?}", summary.head, summary.unnamed_snapshots, summary.pinned)
}

/// What a scope has that it does not need.
pub struct Survey {
    snapshots: Vec<u64>,
    plan: Arc<Plan>,
    strays: Vec<(String, u64)>,
    has_unknown_fork: bool,
}

/// The files of a scope's folder that are no pack of it and no record.
fn strays(mut files: Vec<(String, u64)>, packs: &[PackRecord]) -> Vec<(String, u64)> {
    let known = HashSet::<_>::from_iter(packs.iter().map(|pack| Space::file_name(&pack.id)));
    files.retain(|(name, _)| !known.contains(name) && records::revision_of(name).is_none());
    files
}

impl Survey {
    /// `forks` pin snapshots, by their numbers.
    pub async fn take(
        core: &Core,
        scope: &Scope,
        retention: Retention,
        snapshots: Vec<SnapshotRecord>,
        forks: &HashMap<String, u64>,
        index: Arc<Index>,
    ) -> Result<Self> {
        let (space, files) = (&index.space, index.space.files().await?);
        // After the listing, since a rescue pins the scope before it writes what would seem a stray.
        if core.catalog.is_pinned(&space.scope_id).await? {
            return Err(Error::ScopeBusy(None));
        }
        let marked = forks::marked(&core.store, &space.scope_id).await?;
        let has_unknown_fork = marked.iter().any(|fork| !forks.contains_key(fork));
        let (mut kept, mut old) = retention.split(snapshots);
        let head = kept.iter().find(|snapshot| !snapshot.is_side()).map(|head| head.content.root);
        let pinned = HashSet::<_>::from_iter(forks.values());
        kept.extend(old.extract_if(.., |snapshot| pinned.contains(&snapshot.number)));
        let roots = kept.into_iter().map(|snapshot| snapshot.content.root);
        let lent = lendable_reserve(core).map_or(0, |reserve| reserve.size());
        let aims = Aims {
            room: core.store.free_space().saturating_add(lent).saturating_sub(2 * NEARLY_FULL),
            is_exact: is_hidden(scope),
            leaves_base: forks::wants_own_copy(core, scope, &space.scope_id).await?,
        };
        let strays = strays(files, &index.packs);
        let plan = move |bridge: &_| {
            snapshot::plan(&mut Reader::new(&index, bridge, Access::Sparse), head, roots, aims)
        };
        Ok(Self {
            snapshots: old.iter().rev().map(|snapshot| snapshot.number).collect(),
            plan: Arc::new(core.io.blocking(plan).await?),
            strays,
            has_unknown_fork,
        })
    }

    pub fn garbage(&self, scope: &Scope) -> Vec<Garbage> {
        let scope = Some(scope).filter(|scope| !is_hidden(scope));
        let strays = self
            .strays
            .iter()
            .map(|(name, bytes)| GarbageKind::StrayFile.named(scope, name, *bytes));
        let snapshots =
            self.snapshots.iter().map(|number| GarbageKind::Snapshot.named(scope, number, 0));
        let named = |pack: &PackRecord| {
            GarbageKind::Pack.named(scope, Space::file_name(&pack.id), pack.bytes)
        };
        let packs = self.plan.dead.iter().chain(&self.plan.sparse).map(named);
        strays.chain(snapshots).chain(packs).collect()
    }
}

/// The reserve, if compaction may need it and is on the same disk.
fn lendable_reserve(core: &Core) -> Option<Arc<Reserve>> {
    let is_short =
        core.settings.get().store_url.is_none() && core.store.free_space() < SHORT_OF_ROOM;
    core.catalog.reserve.clone().filter(|_| is_short)
}

/// A store with no room for a record can only get some by deleting first.
fn unless_full<T>(core: &Core, published: Result<T>) -> Result<Option<T>> {
    match published {
        Err(Error::Store { .. }) if core.store.free_space() < 2 * NEARLY_FULL => Ok(None),
        other => other.map(Some),
    }
}

impl Owner {
    /// Whether a collection is worth a walk of the scope's snapshots: they are small, or it would free
    /// a good part of them, or the last was cut short.
    pub(super) async fn is_collection_due(&mut self) -> Result<bool> {
        let (core, record, scope) = (self.core.clone(), self.claim.record()?, &self.claim.scope);
        let (catalog, scope_id) = (&core.catalog, &record.fence.scope_id);
        let retention = retention(&core, &Peers::read(&core).await?, scope, &record.template);
        let (kept, mut old) = retention.split(catalog.snapshots(scope_id).await?);
        let (packs, forks) = (catalog.packs(scope_id).await?, catalog.forks_of(scope_id).await?);
        let pinned = HashSet::<_>::from_iter(forks.values());
        old.retain(|snapshot| !pinned.contains(&snapshot.number));
        let Totals { files, bytes } = kept.first().map(|it| it.content.totals).unwrap_or_default();
        // What they wrote, or what has been deleted since.
        let freed = old.iter().map(|SnapshotRecord { content, .. }| {
            content.bytes_written.max(content.totals.bytes.saturating_sub(bytes))
        });
        let is_worthwhile = files <= QUICK_WALK || freed.sum::<u64>() >= bytes / 8;
        Ok((!old.is_empty() && is_worthwhile)
            || self.stored.is_half_collected
            || snapshot::has_many_small(&packs)
            || (self.stored.is_untidy
                && !strays(self.claim.space()?.files().await?, &packs).is_empty()))
    }

    /// Mending damage here would end the lease's processes, so that is left to the next save.
    pub async fn collect_in_lease(&mut self) -> Result<()> {
        let is_on = !self.claim.settings.gc_interval.is_zero();
        if is_on && self.is_collection_due().await? && !self.audit().await? {
            self.collect_as_it_is().await?;
        }
        Ok(())
    }

    /// Saves the scope afresh if the store has lost some of it, and collects it.
    pub async fn collect(&mut self) -> Result<Vec<Garbage>> {
        if self.claim.record().is_err() {
            return Ok(Vec::new());
        }
        self.mend().await?;
        self.collect_as_it_is().await
    }

    /// A file is deleted only after the transaction and the record that forget it, and a new pack is
    /// durable before the transaction that lists it. What needs no new space goes first, so this works
    /// on a full disk.
    async fn collect_as_it_is(&mut self) -> Result<Vec<Garbage>> {
        let (core, template) = (self.core.clone(), self.claim.record()?.template.clone());
        unless_full(&core, self.stored.publish_if_behind(&mut self.claim).await)?;
        self.refresh().await?;
        let forks = forks::settle(&core, self.claim.scope_id()?).await?;
        let (mut fence, index) =
            (self.claim.fence()?.clone(), self.stored.objects(&self.claim).await?);
        let (space, scope) = (index.space.clone(), self.claim.scope.clone());
        let retention = retention(&core, &Peers::read(&core).await?, &scope, &template);
        let snapshots = core.catalog.snapshots_as(&fence).await?;
        let survey =
            Survey::take(&core, &scope, retention, snapshots, &forks, index.clone()).await?;
        let plan = survey.plan.clone();
        // After the listing: the packs of a later owner, or of a rescue, would look like strays.
        match core.catalog.standing(&fence.scope_id).await? {
            Some(now) if now.fence.epoch != fence.epoch => return Err(Error::OwnershipLost),
            Some(now) if now.fence.revision == fence.revision && !survey.has_unknown_fork => {}
            _ => return Err(Error::ScopeBusy(None)),
        }
        self.stored.is_half_collected = true;
        for (name, _) in &survey.strays {
            space.delete_file(name).await?;
        }
        if !survey.snapshots.is_empty() || !plan.dead.is_empty() {
            let dropping =
                Collection { snapshots_removed: &survey.snapshots, ..Default::default() };
            self.replace_packs(&mut fence, &plan.dead, dropping).await?;
        }
        if plan.copies_anything() || plan.leaves_base {
            let lent = lendable_reserve(&core).inspect(|reserve| reserve.release(u64::MAX));
            let (to, moving) = (Index::empty(space.for_compaction()), plan.clone());
            let compact = move |bridge: &_| {
                Writer::with(&to, bridge, |writer| {
                    snapshot::compact(
                        &mut Reader::new(&index, bridge, Access::Bulk),
                        writer,
                        &moving,
                    )
                })
            };
            let compacted = async {
                let ((), written) = core.io.blocking(compact).await?;
                let (packs_added, leaves_source) = (&written.packs, plan.leaves_base);
                let moving = Collection { packs_added, leaves_source, ..Default::default() };
                self.replace_packs(&mut fence, &plan.sparse, moving).await
            };
            let compacted = compacted.await;
            if let Some(reserve) = lent
                && let Err(error) = tokio::task::spawn_blocking(move || reserve.keep()).await?
            {
                tracing::warn!(%error, "the disk's reserve is not whole, so saves are refused");
            }
            compacted?;
        }
        self.stored.publish_if_behind(&mut self.claim).await?;
        self.stored.is_half_collected = false;
        if let Some(mut summary) = core.catalog.scope(&scope).await?.filter(|_| !plan.lacks_room) {
            // A fork may have gone since the survey.
            summary.pinned = HashSet::<_>::from_iter(forks.into_values()).into_iter().sum();
            core.catalog.mark_collected(&summary.id, state_to_collect(&summary, retention)).await?;
        }
        Ok(survey.garbage(&self.claim.scope))
    }

    /// `fence` has the revision that the survey saw, so that no change since then goes unnoticed.
    async fn replace_packs(
        &mut self,
        fence: &mut Fence,
        removed: &[PackRecord],
        rest: Collection<'_>,
    ) -> Result<()> {
        let (core, packs_removed) =
            (self.core.clone(), &Vec::from_iter(removed.iter().map(|pack| pack.id.clone())));
        self.stored.forget_objects();
        if !core.catalog.collect(fence, Collection { packs_removed, ..rest }).await? {
            return Err(Error::ScopeBusy(None));
        }
        self.claim.set_revision(fence.revision + 1);
        // The collection and its record are a revision each.
        fence.revision += 2;
        unless_full(&core, self.stored.publish(&mut self.claim).await)?;
        for pack in packs_removed {
            core.store.space(&fence.scope_id).delete_file(&Space::file_name(pack)).await?;
        }
        Ok(())
    }
}

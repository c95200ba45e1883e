//! Drops one scope's old snapshots, and compacts its packs.

use std::collections::HashSet;
use std::sync::Arc;

use holdover_actors::Scope;

use super::retention::Retention;
use crate::model::{Error, Garbage, GarbageKind, Result};
use crate::scope::peers::Peers;
use crate::scope::{Core, Owner};
use crate::store::catalog::{Collection, Fence, ScopeSummary, SnapshotRecord};
use crate::store::records;
use crate::store::snapshot::{self, Access, Index, PackRecord, Plan, Reader, Space, Writer};
use crate::support::reserve::{NEARLY_FULL, Reserve};

/// With less than this free in the store, old snapshots give way to new ones.
const SHORT_OF_ROOM: u64 = 8 << 20;

/// A scope whose template has left the settings keeps everything, as its retention is unknown. So
/// does one whose replicas disagree.
pub fn retention(core: &Core, peers: &Peers, template: &str) -> Retention {
    match core.settings.get().template(template) {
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
    format!("{:?} {} {retention:?}", summary.head, summary.unnamed_snapshots)
}

/// What a scope has that it does not need.
pub struct Survey {
    snapshots: Vec<u64>,
    plan: Arc<Plan>,
    strays: Vec<(String, u64)>,
}

impl Survey {
    pub async fn take(
        core: &Core,
        retention: Retention,
        snapshots: Vec<SnapshotRecord>,
        space: Space,
        index: Arc<Index>,
    ) -> Result<Self> {
        let known: HashSet<String> =
            index.packs.iter().map(|pack| Space::file_name(&pack.id)).collect();
        let mut strays = space.files().await?;
        strays.retain(|(name, _)| !known.contains(name) && records::revision_of(name).is_none());
        // After the listing, since a rescue pins the scope before it writes what would seem a stray.
        if core.catalog.is_pinned(&space.scope_id).await? {
            return Err(Error::ScopeBusy(None));
        }
        let (kept, old) = retention.split(snapshots);
        let head = kept.iter().find(|snapshot| !snapshot.is_side()).map(|head| head.content.root);
        let roots = kept.into_iter().map(|snapshot| snapshot.content.root);
        let lent = lendable_reserve(core).map_or(0, |reserve| reserve.size());
        let room = core.store.free_space().saturating_add(lent).saturating_sub(2 * NEARLY_FULL);
        let plan = move |bridge: &_| {
            snapshot::plan(
                &mut Reader::new(&space, &index, bridge, Access::Sparse),
                head,
                roots,
                room,
            )
        };
        Ok(Self {
            snapshots: old.iter().rev().map(|snapshot| snapshot.number).collect(),
            plan: Arc::new(core.io.blocking(plan).await?),
            strays,
        })
    }

    pub fn garbage(&self, scope: &Scope) -> Vec<Garbage> {
        let scope = Some(scope);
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
    /// Collects the scope, if it has snapshots to drop or many small packs.
    pub(super) async fn collect_if_due(&mut self) -> Result<()> {
        let (core, record) = (self.core.clone(), self.claim.record()?);
        let retention = retention(&core, &Peers::read(&core).await?, &record.template);
        let (_, old) = retention.split(core.catalog.snapshots(&record.fence.scope_id).await?);
        if old.is_empty()
            && !snapshot::has_many_small(&core.catalog.packs(&record.fence.scope_id).await?)
        {
            return Ok(());
        }
        self.collect().await.map(drop)
    }

    /// Collects the scope.
    ///
    /// A file is deleted only after the transaction and the record that forget it, and a new pack is
    /// durable before the transaction that lists it. What needs no new space goes first, so this works
    /// on a full disk.
    pub async fn collect(&mut self) -> Result<Vec<Garbage>> {
        let (core, Ok(template)) =
            (self.core.clone(), self.claim.record().map(|record| record.template.clone()))
        else {
            return Ok(Vec::new());
        };
        self.mend().await?;
        unless_full(&core, self.stored.publish_if_behind(&mut self.claim).await)?;
        self.refresh().await?;
        let (mut fence, (space, index)) =
            (self.claim.fence()?.clone(), self.stored.objects(&self.claim).await?);
        let retention = retention(&core, &Peers::read(&core).await?, &template);
        let snapshots = core.catalog.snapshots_as(&fence).await?;
        let survey =
            Survey::take(&core, retention, snapshots, space.clone(), index.clone()).await?;
        let plan = survey.plan.clone();
        // After the listing: the packs of a later owner, or of a rescue, would look like strays.
        match core.catalog.standing(&fence.scope_id).await? {
            Some(now) if now.fence.epoch != fence.epoch => return Err(Error::OwnershipLost),
            Some(now) if now.fence.revision == fence.revision => {}
            _ => return Err(Error::ScopeBusy(None)),
        }
        for (name, _) in &survey.strays {
            space.delete_file(name).await?;
        }
        if !survey.snapshots.is_empty() || !plan.dead.is_empty() {
            self.replace_packs(&mut fence, &survey.snapshots, &plan.dead, &[]).await?;
        }
        if !plan.sparse.is_empty() {
            let lent = lendable_reserve(&core).inspect(|reserve| reserve.release(u64::MAX));
            let (from, moving) = (space.for_compaction(), plan.clone());
            let compact = move |bridge: &_| {
                Writer::with(&from, &index, bridge, |writer| {
                    snapshot::compact(
                        &mut Reader::new(&from, &index, bridge, Access::Bulk),
                        writer,
                        &moving,
                    )
                })
            };
            let compacted = async {
                let ((), written) = core.io.blocking(compact).await?;
                self.replace_packs(&mut fence, &[], &plan.sparse, &written.packs).await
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
        if let Some(summary) = core.catalog.scope(&self.claim.scope).await? {
            core.catalog.mark_collected(&summary.id, state_to_collect(&summary, retention)).await?;
        }
        Ok(survey.garbage(&self.claim.scope))
    }

    /// `fence` has the revision that the survey saw, so that no change since then goes unnoticed.
    async fn replace_packs(
        &mut self,
        fence: &mut Fence,
        snapshots_removed: &[u64],
        removed: &[PackRecord],
        packs_added: &[PackRecord],
    ) -> Result<()> {
        let (core, packs_removed) =
            (self.core.clone(), &Vec::from_iter(removed.iter().map(|pack| pack.id.clone())));
        self.stored.forget_objects();
        if !core
            .catalog
            .collect(fence, Collection { snapshots_removed, packs_removed, packs_added })
            .await?
        {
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

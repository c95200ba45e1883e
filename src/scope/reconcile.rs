//! Brings the catalog up to date from the store's records.

use std::collections::{BTreeSet, HashSet};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use holdover_actors::Scope;
use object_store::path::Path;

use crate::model::{EventKind, Result, Skipped};
use crate::scope::{Core, forks};
use crate::store::catalog::is_hidden;
use crate::store::records;
use crate::support::reserve::NEARLY_FULL;
use crate::support::runtime::lock;

const PARALLEL_SCOPES: usize = 8;

/// A catalog that goes back further than this brings deleted scopes back, as damaged ones.
const DELETIONS_KEPT: Duration = Duration::from_secs(90 * 24 * 60 * 60);

fn tombstone(scope_id: &str) -> Path {
    Path::from_iter(["deleted", scope_id])
}

/// The scopes that this process has compared with the store. A catalog on one machine goes back in time
/// only while nothing runs, so it is known to be current for these.
#[derive(Default)]
pub struct Compared {
    all: AtomicBool,
    some: Mutex<HashSet<Scope>>,
}

impl Compared {
    pub fn has(&self, scope: &Scope) -> bool {
        self.all.load(SeqCst) || lock(&self.some).contains(scope)
    }

    pub(super) fn add(&self, scope: &Scope) {
        if !self.all.load(SeqCst) {
            lock(&self.some).insert(scope.clone());
        }
    }
}

/// What comparing a scope with its records found.
#[derive(Default, Clone, Copy)]
pub struct Reconciled {
    /// The latest revision that the store has.
    pub published: u64,
    /// Whether the catalog was behind.
    pub has_changed: bool,
    /// Whether the scope has been erased, so that its id must never be used again.
    pub is_erased: bool,
    /// Whether the catalog had the scope when it was asked.
    is_in_catalog: bool,
    /// Whether the catalog now has the scope, with a snapshot.
    has_head: bool,
    /// Whether the catalog has changes that the store lacks.
    is_unpublished: bool,
}

/// Makes sure that the catalog has all that the store knows of the scope with this name.
pub async fn reconcile(core: &Core, scope: &Scope) -> Result<Reconciled> {
    let known = core.catalog.scope_id(scope).await?;
    let mut reconciled = Reconciled::default();
    if let Some(scope_id) = &known {
        reconciled = reconcile_id(core, scope_id).await?;
    }
    if reconciled.has_head {
        return Ok(reconciled);
    }
    match core.store.read(&records::name_path(&core.catalog.store_id, scope)).await? {
        Some(scope_id) if known.as_deref().map(str::as_bytes) != Some(&scope_id) => {
            let scope_id = String::from_utf8_lossy(&scope_id);
            let found = reconcile_id(core, &scope_id).await?;
            if core.catalog.is_hidden(&scope_id).await? {
                // Its name must not be used again before the store knows of the delete.
                records::publish(&core.catalog, &core.store.space(&scope_id)).await?;
            } else if found.is_in_catalog {
                // Whoever brought it back meanwhile, the catalog was behind, and may go back again.
                return Ok(Reconciled { has_changed: true, ..found });
            }
            Ok(if found.has_changed { found } else { reconciled })
        }
        Some(_) => Ok(reconciled),
        None => core.store.require_marker().await.map(|()| reconciled),
    }
}

pub async fn reconcile_id(core: &Core, scope_id: &str) -> Result<Reconciled> {
    let (catalog, space) = (&core.catalog, core.store.space(scope_id));
    // The store first, since a record is written only after its change to the catalog.
    let tombstone = tombstone(scope_id);
    let (files, is_deleted) = tokio::try_join!(space.files(), core.store.has(&tombstone))?;
    let published = records::newest(&files);
    let standing = catalog.standing(scope_id).await?;
    let (revision, head) = standing.as_ref().map_or((0, 0), |now| (now.fence.revision, now.head));
    // A scope may have only side snapshots, and format 1 had no revisions.
    let has_history = head > 0 || revision > 0;
    let as_it_is = Reconciled {
        published,
        is_in_catalog: standing.is_some(),
        has_head: head > 0,
        is_unpublished: has_history && published < revision.max(1),
        ..Reconciled::default()
    };
    let erased = Reconciled { is_erased: true, ..Reconciled::default() };
    if standing.is_none()
        && catalog.deleted_scopes().await?.iter().any(|deleted| deleted == scope_id)
    {
        // Its name must not be used again before it has a tombstone.
        return erase(core, scope_id, None).await.map(|()| erased);
    } else if is_deleted {
        // Whatever a catalog that has gone back remembers of it.
        let has_changed = standing.is_some() && forget_if_deleted(core, scope_id).await?;
        return space.erase().await.map(|()| Reconciled { has_changed, ..erased });
    } else if published <= revision {
        return Ok(as_it_is);
    }
    let record = records::read(&space, published).await;
    // After the catalog, since the tombstone is written before the catalog forgets the delete.
    if standing.is_none() && core.store.has(&tombstone).await? {
        return space.erase().await.map(|()| erased);
    }
    let record = record?;
    if record.store_id != catalog.store_id {
        return Ok(as_it_is);
    } else if let Some(namesake) =
        catalog.scope_id(&record.scope()).await?.filter(|id| id != scope_id)
    {
        // It has been deleted since, and has either a tombstone or a record under no name.
        if !forget_if_deleted(core, &namesake).await? {
            catch_up_if_hidden(core, &namesake).await?;
        }
    }
    if catalog.catch_up(scope_id, &record).await? && !is_hidden(&record.scope()) {
        let (scope, snapshot) = (record.scope(), record.head);
        tracing::warn!(%scope, tenant = scope.tenant(), snapshot, "the catalog had gone back in time, and has caught up from the store");
        core.events.publish(&scope, EventKind::CaughtUp { snapshot });
        core.catalog_went_back.notify_one();
    }
    Ok(Reconciled {
        published,
        has_changed: true,
        has_head: record.head > 0,
        ..Reconciled::default()
    })
}

async fn catch_up_if_hidden(core: &Core, scope_id: &str) -> Result<()> {
    let space = core.store.space(scope_id);
    let published = records::newest(&space.files().await?);
    if published > 0 {
        let record = records::read(&space, published).await?;
        if is_hidden(&record.scope()) {
            core.catalog.catch_up(scope_id, &record).await?;
        }
    }
    Ok(())
}

/// Says whether the scope has a tombstone, which the catalog had gone back to before.
async fn forget_if_deleted(core: &Core, scope_id: &str) -> Result<bool> {
    let is_deleted = core.store.has(&tombstone(scope_id)).await?;
    if is_deleted {
        core.catalog.forget_scope(scope_id).await?;
        core.catalog_went_back.notify_one();
    }
    Ok(is_deleted)
}

/// Reconciles every scope of the catalog and of the store, and writes the records that the store
/// lacks. Gives what went wrong with single scopes.
pub async fn reconcile_all(core: &Core) -> Result<Vec<Skipped>> {
    core.store.require_marker().await?;
    let mut scope_ids = BTreeSet::from_iter(core.catalog.scope_ids().await?);
    scope_ids.extend(records::scope_ids(&core.store).await?);
    let each = stream::iter(scope_ids).map(async |scope_id| {
        let error = reconcile_and_publish(core, scope_id.clone()).await.err()?;
        // The error is what matters, and the catalog may be its cause.
        let record = core.catalog.describe(&scope_id).await.unwrap_or_default();
        Some(Skipped {
            scope: record.map(|record| record.scope()).filter(|it| !is_hidden(it)),
            error,
        })
    });
    let skipped: Vec<_> =
        each.buffer_unordered(PARALLEL_SCOPES).filter_map(std::future::ready).collect().await;
    if skipped.is_empty() {
        core.compared.all.store(true, SeqCst);
        *lock(&core.compared.some) = HashSet::new();
    }
    Ok(skipped)
}

pub async fn reconcile_and_publish(core: &Core, scope_id: String) -> Result<()> {
    if reconcile_id(core, &scope_id).await?.is_unpublished {
        records::publish(&core.catalog, &core.store.space(&scope_id)).await?;
    }
    Ok(())
}

/// Erases a deleted scope from the store, and leaves a tombstone for any earlier catalog. With
/// `scope`, the caller owns that name.
pub async fn erase(core: &Core, scope_id: &str, scope: Option<&Scope>) -> Result<()> {
    let (space, markers) = (core.store.space(scope_id), forks::markers(&core.store, scope_id));
    let was_saved = scope.is_none() || !space.files().await?.is_empty();
    // The tombstone goes first, so that no catalog brings half a scope back. A full disk has no room for it yet.
    let is_full = core.store.free_space() < 2 * NEARLY_FULL;
    if is_full {
        space.erase().await?;
    }
    if was_saved {
        core.store.put(&tombstone(scope_id), Bytes::new()).await?;
    }
    tokio::try_join!(space.erase(), markers.erase())?;
    if let Some(scope) = scope.filter(|_| was_saved) {
        core.store.delete(&records::name_path(&core.catalog.store_id, scope)).await?;
    }
    core.catalog.mark_erased(scope_id).await
}

pub async fn forget_old_deletions(core: &Core) -> Result<()> {
    core.store.delete_older(&"deleted".into(), DELETIONS_KEPT).await
}

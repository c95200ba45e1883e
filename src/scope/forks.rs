//! Lets a scope rest on another's snapshot, and keeps that snapshot for as long as it does.
//!
//! The catalog says which snapshot each fork pins. A catalog can go back in time and forget a fork,
//! so each also has a marker in the store, written before the fork exists. Nothing of
//! a source is dropped while it has a marker that is not accounted for.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use holdover_actors::Scope;
use object_store::path::Path;

use super::pinned::Pinned;
use super::{Core, Owner, reconcile};
use crate::model::{Error, Origin, Result};
use crate::store::catalog::{Catalog, Cause, NewSnapshot, SnapshotRecord, Source, is_hidden};
use crate::store::records;
use crate::store::snapshot::{
    self, Access, Base, Index, Pack, PackRecord, Reached, Reader, Space, Store,
};

/// A fork with a longer lineage gets its own copy at its next collection.
pub const LONGEST_LINEAGE: u64 = 4;

/// The folder in which each fork of a scope has an empty file, named after its id.
pub fn markers(store: &Arc<Store>, source_id: &str) -> Space {
    store.space(&format!("{source_id}-forks"))
}

fn marker(store: &Arc<Store>, source_id: &str, fork_id: &str) -> Path {
    Path::from_iter([&markers(store, source_id).scope_id, fork_id])
}

pub async fn mark(store: &Arc<Store>, source_id: &str, fork_id: &str) -> Result<()> {
    store.put(&marker(store, source_id, fork_id), Bytes::new()).await
}

/// In order.
pub async fn marked(store: &Arc<Store>, source_id: &str) -> Result<Vec<String>> {
    let files = markers(store, source_id).files().await?.into_iter();
    Ok(files.map(|(name, _)| name).filter(|name| records::is_scope_id(name)).collect())
}

/// The packs in which a source's objects are, oldest first.
pub async fn borrowed_packs(
    catalog: &Catalog,
    space_of: impl Fn(&str) -> Space,
    source: Source,
) -> Result<Vec<Pack>> {
    let (lineage, mut all) = (catalog.lineage(Some(source)).await?, Vec::new());
    // The nearest last, since it may meanwhile copy what it needs of the others.
    for (depth, source) in lineage.iter().enumerate().rev() {
        let is_trusted = lineage[..=depth].iter().all(|source| source.trusted);
        let pack = |record: PackRecord| Pack {
            space: space_of(&source.scope_id),
            record: PackRecord { trusted: record.trusted && is_trusted, ..record },
        };
        all.extend(catalog.packs(&source.scope_id).await?.into_iter().map(pack));
    }
    Ok(all)
}

/// What a scope in `space` reads through, if it is a fork. Ask before its own packs are listed,
/// since it may meanwhile get its own copy.
pub async fn base_of(core: &Arc<Core>, space: &Space) -> Result<Option<Base>> {
    let Some(source) = core.catalog.source_of(&space.scope_id).await? else { return Ok(None) };
    let (core, space, root, trusted) = (core.clone(), space.clone(), source.root, source.trusted);
    let packs = move |must_be_sure: bool| {
        let (core, space, source) = (core.clone(), space.clone(), source.clone());
        let look_up = async move {
            if must_be_sure {
                // Nearest first, as each tells of the next.
                let mut next = Some(source.clone());
                for _ in 0..u16::MAX {
                    let Some(Source { scope_id, .. }) = next else { break };
                    reconcile::reconcile_id(&core, &scope_id).await?;
                    next = core.catalog.source_of(&scope_id).await?;
                }
            }
            borrowed_packs(&core.catalog, |scope_id| space.sibling(scope_id), source).await
        };
        look_up.boxed()
    };
    Ok(Some(Base { root, trusted, packs: Arc::new(packs) }))
}

/// The index of a scope that the caller does not own.
pub async fn index_of(core: &Arc<Core>, space: Space) -> Result<Index> {
    let base = base_of(core, &space).await?;
    let packs = core.catalog.packs(&space.scope_id).await?;
    Index::load(space, packs, base).await
}

/// Whether a scope should have its own copy of what it needs of its source. A deleted one must not
/// keep another deleted one's files alive.
pub async fn wants_own_copy(core: &Core, scope: &Scope, scope_id: &str) -> Result<bool> {
    let lineage = core.catalog.lineage(core.catalog.source_of(scope_id).await?).await?;
    Ok(match lineage.first() {
        Some(_) if lineage.len() as u64 > LONGEST_LINEAGE => true,
        Some(source) if is_hidden(scope) => core.catalog.is_hidden(&source.scope_id).await?,
        _ => false,
    })
}

/// A scope's forks, each with the number that it pins, once the catalog and the markers agree.
pub async fn settle(core: &Core, scope_id: &str) -> Result<HashMap<String, u64>> {
    let (catalog, store) = (&core.catalog, &core.store);
    let marked = marked(store, scope_id).await?;
    // A fork that is being made has pinned its source. That of a hidden one is bound to fail.
    let is_busy = !marked.is_empty()
        && catalog.is_pinned(scope_id).await?
        && !catalog.is_hidden(scope_id).await?;
    let (known, mut unmarked) = (catalog.forks_of(scope_id).await?, Vec::new());
    for fork in marked.iter().filter(|fork| !known.contains_key(*fork)) {
        if is_busy {
            return Err(Error::ScopeBusy(None));
        }
        reconcile::reconcile_and_publish(core, fork.clone()).await?;
        if catalog.source_of(fork).await?.is_none_or(|source| source.scope_id != scope_id) {
            store.delete(&marker(store, scope_id, fork)).await?;
            // A fork looks for its marker after it has written its record, so one of the two sees the other.
            reconcile::reconcile_id(core, fork).await?;
            unmarked.push(fork);
        }
    }
    let forks = catalog.forks_of(scope_id).await?;
    for fork in forks.keys() {
        if marked.binary_search(fork).is_err() || unmarked.contains(&fork) {
            mark(store, scope_id, fork).await?;
        }
    }
    Ok(forks)
}

/// Erases a hidden scope unless it has a fork, and then each source that was kept only for it. Says
/// whether it did. With `name`, the caller owns the name that it had.
pub async fn erase_unless_forked(
    core: &Core,
    scope_id: &str,
    name: Option<&Scope>,
) -> Result<bool> {
    let (mut next, mut name, mut has_erased) = (scope_id.to_owned(), name, false);
    while core.catalog.is_hidden(&next).await? {
        if name.is_none() {
            // The delete may be one that only this catalog has heard of, before it went back.
            reconcile::reconcile_id(core, &next).await?;
        }
        if !settle(core, &next).await?.is_empty() {
            break;
        }
        let source = core.catalog.source_of(&next).await?;
        if !core.catalog.delete_hidden(&next).await? {
            break;
        }
        reconcile::erase(core, &next, name.take()).await?;
        has_erased = true;
        let Some(source) = source else { break };
        core.store.delete(&marker(&core.store, &source.scope_id, &next)).await?;
        next = source.scope_id;
    }
    Ok(has_erased)
}

/// Fails if a snapshot cannot be read. It reads the snapshot only if its scope shows damage.
async fn require_readable(core: &Arc<Core>, Pinned { pin, snapshot }: &Pinned) -> Result<()> {
    let (space, root) = (core.store.space(&pin.scope.id), snapshot.content.root);
    let (packs, base) = (core.catalog.packs(&pin.scope.id).await?, base_of(core, &space).await?);
    if packs.iter().all(|pack| pack.trusted)
        && base.as_ref().is_none_or(|base| base.trusted)
        && space.lost_pack(&space.files().await?, &packs).is_none()
        && Index::load(space, Vec::new(), base).await?.base_damage().await?.is_none()
    {
        return Ok(());
    }
    let index = pin.objects().await?;
    let verify = move |bridge: &_| {
        let mut reader = Reader::new(&index, bridge, Access::Bulk);
        snapshot::verify(&mut reader, &mut Reached::default(), root)
    };
    core.io.blocking(verify).await
}

impl Owner {
    /// Makes another scope's snapshot this one's first head. It copies nothing.
    pub(super) async fn rest_on(
        &mut self,
        pinned: &Pinned,
        template: &str,
        origin: Origin,
    ) -> Result<SnapshotRecord> {
        let (core, Pinned { pin, snapshot }) = (self.core.clone(), pinned);
        pin.taken.clone()?;
        tokio::try_join!(require_readable(&core, pinned), self.claim.ensure_record(template))?;
        let (source_id, scope_id) = (&pin.scope.id, self.claim.scope_id()?.to_owned());
        // One with only side snapshots can have forks, and must not end up resting on itself.
        if !core.catalog.forks_of(&scope_id).await?.is_empty() {
            return Err(Error::ScopeExists(self.claim.scope.to_string()));
        }
        mark(&core.store, source_id, &scope_id).await?;
        let (number, content) = (snapshot.number, snapshot.content.clone());
        let source =
            Source { scope_id: source_id.clone(), number, root: content.root, trusted: true };
        let content = NewSnapshot { origin, changed_files: content.totals.files, ..content };
        self.stored.forget_objects();
        let head = match self.commit(content, Default::default(), Cause::Forked(source)).await {
            // Its source may have been erased, and then no collection would find the marker.
            Err(gone @ Error::SnapshotNotFound(_)) => {
                return core
                    .store
                    .delete(&marker(&core.store, source_id, &scope_id))
                    .await
                    .and(Err(gone));
            }
            head => head?,
        };
        match core.store.has(&marker(&core.store, source_id, &scope_id)).await? {
            true => Ok(head),
            false => Err(Error::OwnershipLost),
        }
    }
}

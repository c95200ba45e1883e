//! Copies every scope to another catalog and store.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use holdover_actors::machine::Needs;

use super::{ScopePages, Skipped};
use crate::catalog::SnapshotRecord;
use crate::instance::Core;
use crate::snapshot::{self, Access, Index, Reached, Reader};
use crate::{Error, Holdover, Result, Scope};

const PARALLEL_COPIES: usize = 4;

/// What [`Holdover::migrate_to`] did.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct MigrationReport {
    /// How many scopes were copied.
    pub copied: u64,
    /// How many were there already.
    pub already_there: u64,
    /// Those that are not there, each with the reason.
    pub skipped: Vec<Skipped>,
}

impl Holdover {
    /// Copies every scope, with its history, names and services, to `target`'s catalog and store.
    ///
    /// Each is first saved and stopped, and its latest snapshot is read back before it is recorded.
    /// Nothing is deleted here, and running it again copies only what is missing.
    pub async fn migrate_to(&self, target: &Holdover) -> Result<MigrationReport> {
        let (source, target) = (self.clone(), target.clone());
        self.with_core(async move |core| {
            // Each catalog would take the other's new packs for strays.
            let old = core.clone();
            if target.with_core(async move |new| new.store.is_paired_with(&old.catalog).await).await? {
                return Err(Error::Settings("the new store is also the old one; set `catalog_url` to the new catalog, and `store_url` to another bucket, prefix or folder".into()));
            }
            let (mut report, mut pages) = (MigrationReport::default(), ScopePages::default());
            while let Some(page) = pages.next(&core).await? {
                for summary in page {
                    match source.migrate_scope(&summary.scope, target.clone()).await {
                        Ok(true) => report.copied += 1,
                        Ok(false) => report.already_there += 1,
                        Err(error) => {
                            report.skipped.push(Skipped { scope: Some(summary.scope), error })
                        }
                    }
                }
            }
            Ok(report)
        })
        .await
    }

    async fn migrate_scope(&self, scope: &Scope, target: Holdover) -> Result<bool> {
        self.maintain(scope, Needs::Removed, async move |source| {
            let (from, scope) = (source.core.clone(), source.scope.clone());
            target
                .maintain(&source.scope, Needs::SaveTried, async move |target| {
                    copy(&from, &target.core, &scope).await
                })
                .await
        })
        .await
    }
}

/// Says whether there was anything to do.
async fn copy(from: &Arc<Core>, to: &Arc<Core>, scope: &Scope) -> Result<bool> {
    let (reader, wanted) = (from.clone(), scope.clone());
    let read = async move {
        let catalog = &reader.catalog;
        let summary = catalog
            .scope(&wanted)
            .await?
            .ok_or_else(|| Error::ScopeNotFound(wanted.to_string()))?;
        let id = &summary.id;
        Ok((
            catalog.snapshots(id).await?,
            catalog.packs(id).await?,
            catalog.services(id).await?,
            summary,
        ))
    };
    let (history, packs, services, summary) = from.io.run(read).await?;
    let head = history
        .iter()
        .find(|snapshot| Some(snapshot.number) == summary.head)
        .map(|head| (head.number, head.content.root));
    if let Some(there) = to.catalog.scope(scope).await? {
        let is_head =
            |snapshot: &SnapshotRecord| Some((snapshot.number, snapshot.content.root)) == head;
        let has_head = head.is_none() || to.catalog.snapshots(&there.id).await?.iter().any(is_head);
        return if there.id == summary.id && has_head {
            Ok(false)
        } else {
            Err(Error::ScopeExists(scope.to_string()))
        };
    } else if to.catalog.deleted_scopes().await?.contains(&summary.id) {
        return Err(Error::ScopeBusy);
    }

    let (source, space) = (from.store.space(&summary.id), to.store.space(&summary.id).uncached());
    let copies = stream::iter(packs.clone()).map(|pack| {
        let (source, space) = (source.clone(), space.clone());
        async move { space.put(&pack.id, source.get(&pack.id, 0..pack.bytes).await?).await }
    });
    copies.buffer_unordered(PARALLEL_COPIES).try_collect::<()>().await?;
    if let Some((_, root)) = head {
        let index = Index::load(&space, packs.clone()).await?;
        let verify = move |bridge: &_| {
            snapshot::verify(
                &mut Reader::new(&space, &index, bridge, Access::Bulk),
                &mut Reached::default(),
                root,
            )
        };
        to.io.blocking(verify).await?;
    }
    to.catalog.insert_scope(&summary, &history, &packs, &services).await.map(|()| true)
}

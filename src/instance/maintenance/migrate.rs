//! Copies every scope to another catalog and store.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use holdover_actors::Scope;
use holdover_actors::machine::Needs;

use super::AllScopes;
use crate::instance::Instance;
use crate::model::{Error, MigrationReport, Result, Skipped};
use crate::scope::{Core, reconcile};
use crate::store::catalog::Record;
use crate::store::records;
use crate::store::snapshot::{self, Access, Index, Reached, Reader, Space};
use crate::support::runtime::Io;

const PARALLEL_COPIES: usize = 4;

pub async fn migrate(source: Arc<Instance>, target: Arc<Instance>) -> Result<MigrationReport> {
    let (old, new) = (source.core.clone(), target.core.clone());
    // Each catalog would take the other's new packs for strays.
    if target.core.io.run(async move { records::is_paired(&new.store, &old.catalog).await }).await?
    {
        return Err(Error::Settings("the new store is also the old one; set `catalog_url` to the new catalog, and `store_url` to another bucket, prefix or folder".into()));
    }
    let (mut report, mut all) = (MigrationReport::default(), AllScopes::default());
    report.skipped = reconcile::reconcile_all(&source.core).await?;
    while let Some(summary) = all.next(&source.core).await? {
        match migrate_scope(&source, target.clone(), &summary.scope).await {
            Ok(true) => report.copied += 1,
            Ok(false) => report.already_there += 1,
            Err(error) => report.skipped.push(Skipped { scope: Some(summary.scope), error }),
        }
    }
    Ok(report)
}

/// Takes the scope's turn on both sides.
async fn migrate_scope(source: &Instance, target: Arc<Instance>, scope: &Scope) -> Result<bool> {
    let wait = source.core.settings.get().acquire_timeout;
    let (from, to, name) = (source.core.clone(), target.core.clone(), scope.clone());
    let work = async move |_| {
        let scope = name.clone();
        target
            .maintain(&name, Needs::SaveTried, wait, async move |_| copy(&from, &to, &scope).await)
            .await
    };
    source.maintain(scope, Needs::Removed, wait, work).await
}

/// Says whether there was anything to do.
async fn copy(from: &Arc<Core>, to: &Arc<Core>, scope: &Scope) -> Result<bool> {
    let (reader, wanted) = (from.clone(), scope.clone());
    let read = async move {
        let missing = || Error::ScopeNotFound(wanted.to_string());
        let scope_id = reader.catalog.scope_id(&wanted).await?.ok_or_else(missing)?;
        Ok((reader.catalog.describe(&scope_id).await?.ok_or_else(missing)?, scope_id))
    };
    let (record, scope_id) = from.io.run(read).await?;
    let there = to.catalog.scope_id(scope).await?;
    let root = record.head_snapshot().map(|head| head.content.root);
    let has_head = match to.catalog.migrated_head(&scope_id).await? {
        Some(head) => head == record.head,
        None if there.as_ref() == Some(&scope_id) => {
            let history = to.catalog.snapshots(&scope_id).await?;
            history
                .iter()
                .any(|there| (there.number, Some(there.content.root)) == (record.head, root))
        }
        None if there.is_some() => false,
        None => {
            copy_packs(&to.io, from.store.space(&scope_id), to.store.space(&scope_id), &record)
                .await?;
            let record = Record { container: None, ..record };
            to.catalog.add_migrated(&scope_id, &record).await?;
            return records::publish(&to.catalog, &to.store.space(&scope_id)).await.map(|()| true);
        }
    };
    match (has_head, there) {
        (true, _) => Ok(false),
        (false, Some(there)) if there != scope_id => Err(Error::ScopeExists(scope.to_string())),
        (false, _) => Err(Error::InvalidRequest(
            "the scope was used in its old place after it was migrated; `export` it there and `import` it here".into(),
        )),
    }
}

/// Copies a scope's packs, and reads its head back from the copies.
pub(super) async fn copy_packs(io: &Io, from: Space, to: Space, record: &Record) -> Result<()> {
    let to = to.uncached();
    let copies = stream::iter(record.packs.clone()).map(|pack| {
        let (from, to) = (from.clone().uncached(), to.clone());
        async move {
            match from.get(&pack.id, 0..pack.bytes).await {
                // A pack that is known to be damaged matters only if the head needs it, which is checked below.
                Err(Error::Corrupt(_)) if !pack.trusted => Ok(()),
                bytes => to.put(&pack.id, bytes?).await,
            }
        }
    });
    copies.buffer_unordered(PARALLEL_COPIES).try_collect::<()>().await?;
    let Some(root) = record.head_snapshot().map(|head| head.content.root) else { return Ok(()) };
    let index = Index::load(&to, record.packs.clone()).await?;
    let verify = move |bridge: &_| {
        snapshot::verify(
            &mut Reader::new(&to, &index, bridge, Access::Bulk),
            &mut Reached::default(),
            root,
        )
    };
    io.blocking(verify).await
}

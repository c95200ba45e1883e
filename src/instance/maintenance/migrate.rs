//! Copies every scope to another catalog and store.

use std::sync::Arc;

use holdover_actors::Scope;
use holdover_actors::machine::Needs;
use tokio::sync::OwnedMutexGuard;

use super::AllScopes;
use super::transfer::{Sound, Sources, copy_packs};
use crate::instance::Instance;
use crate::model::{Error, MigrationReport, Result, Skipped};
use crate::scope::{Core, Owner, reconcile};
use crate::store::catalog::{Record, is_hidden};
use crate::store::records;

pub async fn migrate(source: Arc<Instance>, target: Arc<Instance>) -> Result<MigrationReport> {
    let (old, new) = (source.core.clone(), target.core.clone());
    // Each catalog would take the other's new packs for strays.
    if target.core.io.run(async move { records::is_paired(&new.store, &old.catalog).await }).await?
    {
        return Err(Error::Settings("the new store is also the old one; set `catalog_url` to the new catalog, and `store_url` to another bucket, prefix or folder".into()));
    }
    let (mut report, mut all) = (MigrationReport::default(), AllScopes::default());
    report.skipped = reconcile::reconcile_all(&source.core).await?;
    let mut sources = Sources::default();
    while let Some(summary) = all.next(&source.core).await? {
        for summary in sources.then(&source.core, summary).await? {
            match migrate_scope(&source, target.clone(), &summary.scope, sources.sound.clone())
                .await
            {
                // If a deleted source is not there, its forks get their own copies.
                _ if is_hidden(&summary.scope) => {}
                Ok(true) => report.copied += 1,
                Ok(false) => report.already_there += 1,
                Err(error) => report.skipped.push(Skipped { scope: Some(summary.scope), error }),
            }
        }
    }
    Ok(report)
}

/// Takes the scope's turn on both sides.
async fn migrate_scope(
    source: &Instance,
    target: Arc<Instance>,
    scope: &Scope,
    sound: Sound,
) -> Result<bool> {
    let wait = source.core.settings.get().acquire_timeout;
    let (from, to, name) = (source.core.clone(), target.core.clone(), scope.clone());
    let work = async move |mut owner: OwnedMutexGuard<Owner>| {
        owner.remove_parked().await?;
        let scope = name.clone();
        target
            .maintain_any(&name, Needs::SaveTried, wait, async move |_| {
                copy(&from, &to, &scope, sound).await
            })
            .await
    };
    source.maintain_any(scope, Needs::Removed, wait, work).await
}

/// Says whether there was anything to do.
async fn copy(from: &Arc<Core>, to: &Arc<Core>, scope: &Scope, sound: Sound) -> Result<bool> {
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
            let record =
                copy_packs(from, &to.catalog, to.store.space(&scope_id), record, &sound).await?;
            let record = Record { container: None, ..record };
            to.catalog.add_migrated(&scope_id, &record).await?;
            from.catalog.copy_commands(&scope_id, &to.catalog).await?;
            from.catalog.copy_e2b_rows(scope, &to.catalog).await?;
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

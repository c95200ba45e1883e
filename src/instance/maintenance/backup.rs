//! Copies every scope into a new data directory, while the instance goes on working.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::AllScopes;
use super::transfer::{Sound, Sources, copy_packs};
use crate::model::{BackupReport, Error, Result, Skipped};
use crate::scope::image_cache::{self, Cached};
use crate::scope::pinned::Pin;
use crate::scope::{Core, reconcile};
use crate::settings::Settings;
use crate::store::catalog::{Catalog, ScopeSummary, is_hidden};
use crate::store::records;
use crate::store::snapshot::Store;
use crate::support::data_dir;

pub async fn backup(core: Arc<Core>, folder: PathBuf) -> Result<BackupReport> {
    let folder = std::path::absolute(&folder).map_err(|error| unusable(&folder, &error))?;
    // It is built in a subfolder, so that half a backup never passes for a data directory.
    let partial = folder.join("partial");
    let (empty, inner) = (folder.clone(), partial.clone());
    on_disk(&folder, move || prepare(&empty, &inner)).await?;
    let settings = Settings {
        data_dir: partial.clone(),
        catalog_url: None,
        store_url: None,
        ..Settings::clone(&core.settings.get())
    };
    let mut catalog = Catalog::open(&settings, &core.io).await?;
    let report = fill(&core, &partial, &mut catalog, Arc::new(Store::open(&settings)?)).await;
    catalog.close().await;
    let (report, token, whole) =
        (report?, core.settings.get().data_dir.join("token"), folder.clone());
    on_disk(&folder, move || finish(&partial, &whole, &token)).await.map(|()| report)
}

fn unusable(folder: &Path, error: &io::Error) -> Error {
    Error::InvalidRequest(format!(
        "cannot back up to {folder:?}: {error}; name a new or empty folder"
    ))
}

async fn on_disk(
    folder: &Path,
    work: impl FnOnce() -> io::Result<()> + Send + 'static,
) -> Result<()> {
    tokio::task::spawn_blocking(work).await?.map_err(|error| unusable(folder, &error))
}

fn prepare(folder: &Path, partial: &Path) -> io::Result<()> {
    data_dir::private_dir(folder)?;
    for entry in folder.read_dir()? {
        if entry?.file_name() != "lost+found" {
            return Err(ErrorKind::DirectoryNotEmpty.into());
        }
    }
    data_dir::private_dir(partial)
}

fn finish(partial: &Path, folder: &Path, token: &Path) -> io::Result<()> {
    match std::fs::read(token) {
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        token => data_dir::replace_file(&folder.join("token"), &token?)?,
    }
    for name in ["store", "images", "catalog.db-wal", "catalog.db"] {
        // Closing the catalog usually leaves no log.
        if partial.join(name).try_exists()? {
            std::fs::rename(partial.join(name), folder.join(name))?;
        }
    }
    std::fs::remove_dir_all(partial)?;
    std::fs::File::open(folder)?.sync_all()
}

async fn fill(
    core: &Arc<Core>,
    folder: &Path,
    catalog: &mut Catalog,
    store: Arc<Store>,
) -> Result<BackupReport> {
    catalog.stand_in_for(&core.catalog).await?;
    store.mark_format().await?;
    if let Some(marker) = &core.store.marker {
        store.put(&marker.as_str().into(), Default::default()).await?;
    }
    let (mut report, mut all) = (BackupReport::default(), AllScopes::default());
    report.skipped = reconcile::reconcile_all(core).await?;
    let mut sources = Sources::default();
    while let Some(summary) = all.next(core).await? {
        for summary in sources.then(core, summary).await? {
            let (scope, is_hidden) = (summary.scope.clone(), is_hidden(&summary.scope));
            match copy(core, summary, folder, catalog, &store, &sources.sound).await {
                Ok(bytes) => {
                    report.scopes += u64::from(!is_hidden);
                    report.bytes += bytes;
                }
                // If a deleted source is not there, its forks get their own copies.
                Err(error) if is_hidden || matches!(error, Error::ScopeNotFound(_)) => {}
                Err(error) => report.skipped.push(Skipped { scope: Some(scope), error }),
            }
        }
    }
    Ok(report)
}

/// Gives the bytes copied.
async fn copy(
    core: &Arc<Core>,
    summary: ScopeSummary,
    folder: &Path,
    catalog: &Catalog,
    store: &Arc<Store>,
    sound: &Sound,
) -> Result<u64> {
    let pin = Pin::of(core, summary).await?;
    let (scope_id, deleted) = (&pin.scope.id, || Error::ScopeNotFound(pin.scope.scope.to_string()));
    let to = store.space(scope_id);
    let copy = async {
        reconcile::reconcile_id(core, scope_id).await?;
        let record = core.catalog.describe(scope_id).await?;
        // What is left of a deleted scope is copied only for a fork.
        let record =
            record.filter(|record| record.scope() == pin.scope.scope).ok_or_else(deleted)?;
        let record = match copy_packs(core, catalog, to.clone(), record, sound).await {
            Ok(record) => record,
            Err(error) => {
                to.erase().await?;
                return core.catalog.standing(scope_id).await?.ok_or_else(deleted).and(Err(error));
            }
        };
        catalog.catch_up(scope_id, &record).await?;
        core.catalog.copy_commands(scope_id, catalog).await?;
        core.catalog.copy_e2b_rows(&pin.scope.scope, catalog).await?;
        // So that a restored backup saves the containers that are still there.
        for container in core.catalog.containers_of(scope_id).await? {
            if container.state.holds_work() && !core.catalog.is_shared() {
                catalog.remember_container(scope_id, &container).await?;
            }
        }
        for image in record.snapshots.iter().filter_map(|snapshot| snapshot.content.image.as_ref())
        {
            let listing = Cached::paths(folder, &image.id);
            if !listing.exists() {
                let paths = image_cache::read_paths(core, &image.id).await?;
                if !paths.is_empty() {
                    listing.write(paths).await?;
                }
            }
        }
        let bytes = record.packs.iter().map(|pack| pack.bytes).sum();
        records::write(&to, record).await.map(|()| bytes)
    };
    let copied = copy.await;
    pin.close().await;
    copied
}

//! Collection, verification, backups and migration, on request.

use std::path::Path;

use holdover_actors::Scope;

use crate::api::Holdover;
use crate::instance::maintenance::{self, Mode};
use crate::model::{BackupReport, GcReport, MigrationReport, Result, VerifyReport};

impl Holdover {
    /// Removes old snapshots, packs that they alone needed, stray files, expired scopes, and stray
    /// containers, volumes and image tags. It runs by itself every `gc_interval`.
    pub async fn gc(&self) -> Result<GcReport> {
        self.collect(Mode::Remove).await
    }

    /// Lists what [`Self::gc`] would remove now, and changes nothing.
    pub async fn gc_dry_run(&self) -> Result<GcReport> {
        self.collect(Mode::DryRun).await
    }

    async fn collect(&self, mode: Mode) -> Result<GcReport> {
        self.check_open()?;
        self.io().run(maintenance::collect_all(self.instance.clone(), mode)).await
    }

    /// Checks every block of every snapshot, of one scope or of all. It waits for no lease.
    ///
    /// If a scope's latest snapshot is damaged and it still has a container, it is saved afresh.
    pub async fn verify(&self, scope: Option<&Scope>) -> Result<VerifyReport> {
        self.check_open()?;
        self.io().run(maintenance::verify(self.instance.clone(), scope.cloned())).await
    }

    /// Copies every scope, with its history, names and services, into `folder`, which must be new
    /// or empty. The result is a data directory, whatever catalog and store this instance has.
    ///
    /// It waits for no lease and is safe beside collection. Each scope is copied as it was at one
    /// moment, and its latest snapshot is read back. Work that has no receipt yet is not in it.
    pub async fn backup(&self, folder: impl AsRef<Path>) -> Result<BackupReport> {
        self.check_open()?;
        self.with_core(|core| maintenance::backup(core, folder.as_ref().to_owned())).await
    }

    /// Copies every scope, with its history, names and services, to `target`'s catalog and store.
    ///
    /// Each is first saved and stopped, and its latest snapshot is read back before it is recorded.
    /// Nothing is deleted here, and running it again copies only what is missing.
    pub async fn migrate_to(&self, target: &Holdover) -> Result<MigrationReport> {
        self.check_open()?;
        self.io().run(maintenance::migrate(self.instance.clone(), target.instance.clone())).await
    }
}

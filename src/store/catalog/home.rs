//! Tells a SQLite catalog from a copy of it.
//!
//! A copy knows all of the original's containers, and would take them. So each place that the
//! catalog has been opened in is a *home*, with a label of its own on the engine. A file that
//! replaces an earlier one, as a restored backup or a moved directory does, inherits its label.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::database::Pool;
use super::{Catalog, from_json, schema, to_json};
use crate::model::{Error, Result};
use crate::support::data_dir;
use crate::support::runtime::random_id;

/// Identifies a file across renames. Device numbers are left out, since a reboot can change them.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileId {
    inode: u64,
    created: Option<SystemTime>,
}

impl FileId {
    pub fn of(path: &Path) -> std::io::Result<Self> {
        path.metadata().map(|file| Self { inode: file.ino(), created: file.created().ok() })
    }
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Home {
    file: FileId,
    host: String,
    path: PathBuf,
    label: String,
}

impl Home {
    fn is_occupied(&self) -> bool {
        FileId::of(&self.path).is_ok_and(|file| file == self.file)
    }
}

impl Catalog {
    /// Sets the label for this file's containers. With `shares_store`, a copy is refused, since it
    /// would write to the original's store.
    pub async fn find_home(&mut self, shares_store: bool) -> Result<()> {
        self.label = self.store_id.clone();
        let Some((path, file)) = self.file.clone() else { return Ok(()) };
        let path = path.canonicalize().map_err(|error| data_dir::unusable(&path, error))?;
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let mut transaction = self.writer.begin().await?;
        let stored = schema::meta(&mut transaction, "homes").await?;
        let mut homes: Vec<Home> = stored.as_deref().map_or(Ok(Vec::new()), from_json)?;
        let find = |test: &dyn Fn(&Home) -> bool| homes.iter().position(test);
        // Homes whose label has gone to another file of this catalog, such as a restored backup.
        let mut taken = Vec::new();
        for home in homes.iter().filter(|home| home.host == host && home.path != path) {
            if FileId::of(&home.path).is_ok_and(|other| other != file)
                && !self.is_unrelated_to(&home.path).await
            {
                taken.push(home.clone());
            }
        }
        let is_taken = |home: &Home| taken.contains(home);
        let earlier = find(&|home| home.file == file && !is_taken(home))
            .or_else(|| find(&|home| home.host == host && home.path == path))
            .or_else(|| find(&|home| home.host == host && !home.is_occupied() && !is_taken(home)));
        let label = match (earlier, homes.last()) {
            (Some(index), _) => homes[index].label.clone(),
            (None, None) => self.store_id.clone(),
            (None, Some(original))
                if shares_store && (original.is_occupied() || is_taken(original)) =>
            {
                return Err(Error::settings(format!(
                    "this catalog is a copy of {:?}, and two catalogs cannot share a store; use that one, or move it away",
                    original.path
                )));
            }
            (None, Some(Home { host, path, label, .. })) => {
                tracing::warn!(
                    host,
                    ?path,
                    label,
                    "this catalog is a copy, so it leaves the original's containers alone"
                );
                random_id()
            }
        };
        let home = Home { file, host, path, label: label.clone() };
        if !homes.contains(&home) {
            earlier.map(|index| homes.remove(index));
            homes.push(home);
            schema::set_meta("homes", &to_json(&homes)?).run(&mut transaction).await?;
        }
        if label != self.store_id {
            (self.replica, self.label) = (label.clone(), label);
        }
        transaction.commit().await
    }

    /// Whether the catalog at `path` can be read, and belongs to a different store.
    async fn is_unrelated_to(&self, path: &Path) -> bool {
        let other = Pool::sqlite_reader(path);
        let store_id = schema::meta(&other, "store_id").await;
        other.close().await;
        store_id.is_ok_and(|id| id.as_ref() != Some(&self.store_id))
    }

    /// Fails if the file was replaced or deleted, since SQLite would go on writing to the old one.
    pub(super) fn require_same_file(&self) -> Result<()> {
        match &self.file {
            Some((path, file)) if FileId::of(path).ok() != Some(*file) => {
                Err(Error::Catalog(format!(
                    "{path:?} is no longer the file that was opened; put it back, or restart Holdover"
                ).into()))
            }
            _ => Ok(()),
        }
    }

    /// Makes this new catalog a backup of `original`, which can take its place.
    pub async fn stand_in_for(&mut self, original: &Self) -> Result<()> {
        for key in ["store_id", "secret", "has_store", "homes"] {
            if let Some(value) = original.meta(key).await? {
                self.set_meta(key, &value).await?;
            }
        }
        self.store_id = original.store_id.clone();
        if original.is_shared() {
            // The cluster's label stays the cluster's, wherever the backup is opened.
            let (file, label) = (FileId { inode: 0, created: None }, self.store_id.clone());
            let cluster = Home { file, host: String::new(), path: PathBuf::new(), label };
            self.set_meta("homes", &to_json(&[cluster])?).await?;
        }
        Ok(())
    }
}

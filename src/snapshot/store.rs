//! Where packs are kept.

use std::io::ErrorKind;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::TryStreamExt;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};

use crate::error::root_cause;
use crate::runtime::{random_id, within};
use crate::{Error, Result, data_dir};

const FORMAT: i64 = 1;

pub struct Store {
    objects: Arc<dyn ObjectStore>,
    /// Set for a local store, whose half-written files and empty folders `objects` does not show.
    folder: Option<PathBuf>,
    timeout: Duration,
}

/// One scope's part of the store.
#[derive(Clone)]
pub struct Space {
    pub store: Arc<Store>,
    pub scope_id: String,
}

fn failed(doing: String, error: &(dyn std::error::Error + 'static)) -> Error {
    Error::Store { doing, cause: root_cause(error) }
}

impl Store {
    pub fn local(folder: PathBuf, timeout: Duration) -> Result<Self> {
        data_dir::private_dir(&folder).map_err(|error| data_dir::unusable(&folder, &error))?;
        let objects = LocalFileSystem::new_with_prefix(&folder)
            .map_err(|error| failed(format!("opening {folder:?}"), &error))?;
        Ok(Self { objects: Arc::new(objects.with_fsync(true)), folder: Some(folder), timeout })
    }

    pub fn custom(objects: Arc<dyn ObjectStore>, timeout: Duration) -> Self {
        Self { objects, folder: None, timeout }
    }

    pub fn space(self: &Arc<Self>, scope_id: &str) -> Space {
        Space { store: self.clone(), scope_id: scope_id.to_owned() }
    }

    /// Gives `None` for an object that does not exist.
    async fn ask<T>(
        &self,
        verb: &str,
        path: &Path,
        request: impl Future<Output = object_store::Result<T>>,
    ) -> Result<Option<T>> {
        within(self.timeout, "a request to the snapshot store", async {
            match request.await {
                Err(object_store::Error::NotFound { .. }) if verb != "writing" => Ok(None),
                answer => {
                    answer.map(Some).map_err(|error| failed(format!("{verb} {path}"), &error))
                }
            }
        })
        .await
    }

    async fn put(&self, path: &Path, bytes: Bytes) -> Result<()> {
        self.ask("writing", path, self.objects.put(path, bytes.into())).await.map(drop)
    }

    async fn delete(&self, path: &Path) -> Result<()> {
        self.ask("deleting", path, self.objects.delete(path)).await.map(drop)
    }

    /// Refuses a store of a later format, and marks a new one with ours.
    pub async fn check_format(&self) -> Result<()> {
        let path = Path::from("format");
        let Some(marker) = self
            .ask("reading", &path, async { self.objects.get(&path).await?.bytes().await })
            .await?
        else {
            return self.put(&path, format!("{FORMAT}\n").into()).await;
        };
        match String::from_utf8_lossy(&marker).trim().parse() {
            Ok(..=FORMAT) => Ok(()),
            Ok(found) => Err(Error::NewerFormat { what: "snapshot store", found, known: FORMAT }),
            Err(_) => Err(Error::Corrupt(format!(
                "the store's `format` file should hold the number {FORMAT}"
            ))),
        }
    }

    /// Proves that the store takes writes.
    pub async fn probe(&self) -> Result<()> {
        let path = Path::from(format!("probe-{}", random_id()));
        self.put(&path, Bytes::from_static(b"probe")).await?;
        self.delete(&path).await
    }
}

impl Space {
    pub fn file_name(pack: &str) -> String {
        format!("{pack}.pack")
    }

    pub fn path(&self, pack: &str) -> Path {
        Path::from_iter([self.scope_id.clone(), Self::file_name(pack)])
    }

    /// Returns once the pack is durable.
    pub async fn put(&self, pack: &str, bytes: Bytes) -> Result<()> {
        self.store.put(&self.path(pack), bytes).await
    }

    pub async fn get(&self, pack: &str, range: Range<u64>) -> Result<Bytes> {
        let (path, objects) = (self.path(pack), &self.store.objects);
        let cut_short = || Error::Corrupt(format!("the pack {path} is cut short"));
        match self.store.ask("reading", &path, objects.get_range(&path, range.clone())).await {
            Ok(Some(bytes)) if bytes.len() as u64 == range.end - range.start => Ok(bytes),
            Ok(Some(_)) => Err(cut_short()),
            Ok(None) => Err(Error::Corrupt(format!("the pack {path} is missing"))),
            // Stores report a range past the end as they do any other failure.
            Err(error) => match self.store.ask("reading", &path, objects.head(&path)).await {
                Ok(Some(found)) if found.size < range.end => Err(cut_short()),
                _ => Err(error),
            },
        }
    }

    /// The name and size of every file that is really there, half-written ones included.
    pub async fn files(&self) -> Result<Vec<(String, u64)>> {
        let prefix = Path::from(self.scope_id.as_str());
        let mut files = match &self.store.folder {
            Some(folder) => {
                let folder = folder.join(&self.scope_id);
                let list = move || -> std::io::Result<Vec<(String, u64)>> {
                    let describe = |entry: std::fs::DirEntry| {
                        Ok((
                            entry.file_name().to_string_lossy().into_owned(),
                            entry.metadata()?.len(),
                        ))
                    };
                    std::fs::read_dir(folder)?.map(|entry| describe(entry?)).collect()
                };
                self.locally("listing", tokio::task::spawn_blocking(list).await?)?
            }
            None => {
                let listed = self
                    .store
                    .ask(
                        "listing",
                        &prefix,
                        self.store.objects.list(Some(&prefix)).try_collect::<Vec<_>>(),
                    )
                    .await?;
                listed
                    .unwrap_or_default()
                    .into_iter()
                    .map(|file| {
                        (file.location.filename().unwrap_or_default().to_owned(), file.size)
                    })
                    .collect()
            }
        };
        files.sort();
        Ok(files)
    }

    pub async fn delete_file(&self, name: &str) -> Result<()> {
        match &self.store.folder {
            Some(folder) => self.locally(
                "deleting from",
                tokio::fs::remove_file(folder.join(&self.scope_id).join(name)).await,
            ),
            None => self.store.delete(&Path::from_iter([self.scope_id.as_str(), name])).await,
        }
    }

    pub async fn erase(&self) -> Result<()> {
        if let Some(folder) = &self.store.folder {
            return self
                .locally("deleting", tokio::fs::remove_dir_all(folder.join(&self.scope_id)).await);
        }
        for (name, _) in self.files().await? {
            self.delete_file(&name).await?;
        }
        Ok(())
    }

    fn locally<T: Default>(&self, verb: &str, result: std::io::Result<T>) -> Result<T> {
        match result {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(T::default()),
            other => other.map_err(|error| failed(format!("{verb} {}", self.scope_id), &error)),
        }
    }
}

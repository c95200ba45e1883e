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

use super::PackRecord;
use super::cache::{self, Cache};
use crate::catalog::Catalog;
use crate::error::{printable, root_cause};
use crate::runtime::random_id;
use crate::{Error, Result, Settings, data_dir};

const FORMAT: i64 = 1;

pub struct Store {
    objects: Arc<dyn ObjectStore>,
    /// Set for a local store, whose half-written files and empty folders `objects` does not show.
    folder: Option<PathBuf>,
    cache: Option<Arc<Cache>>,
    /// For messages: empty, or a URL that ends in `/`.
    place: String,
    timeout: Duration,
}

/// One scope's part of the store.
#[derive(Clone)]
pub struct Space {
    pub store: Arc<Store>,
    pub scope_id: String,
    cache: Option<Arc<Cache>>,
}

fn failed(doing: String, error: &(dyn std::error::Error + 'static)) -> Error {
    let cause = root_cause(error);
    // S3's answer may quote the whole signed request, with its session token.
    let tag = |name: &str| Some(cause.split_once(&format!("<{name}>"))?.1.split_once('<')?.0);
    let brief = tag("Code")
        .map(|code| printable(&format!("{code}: {}", tag("Message").unwrap_or_default())));
    Error::Store { doing, cause: brief.unwrap_or(cause) }
}

fn marker_of(catalog: &Catalog) -> Path {
    format!("catalog-{}", catalog.store_id).into()
}

impl Store {
    pub fn open(settings: &Settings) -> Result<Self> {
        let (url, timeout) = (settings.store_url.as_deref(), settings.store_timeout);
        if let Some(bucket) = url.and_then(|url| url.strip_prefix("s3://")) {
            #[cfg(not(feature = "s3"))]
            let objects =
                Err(Error::Settings("a store in S3 needs Holdover's `s3` feature".into()));
            #[cfg(feature = "s3")]
            let objects = super::s3::open(bucket, settings);
            let (store, place) = (
                Self::custom(objects?, timeout),
                format!("s3://{}/", bucket.trim_end_matches('/')),
            );
            return Ok(Self {
                cache: Some(Cache::open(settings.data_dir.join("cache"), settings.cache_size)?),
                place,
                ..store
            });
        } else if url.is_none() && settings.is_cluster() {
            return Err(Error::Settings("a PostgreSQL catalog needs a `store_url` that every replica can reach, such as s3://BUCKET".into()));
        }
        Self::local(
            data_dir::local_path(
                "store_url",
                url,
                ["file://", "s3://"],
                settings.data_dir.join("store"),
            )?,
            timeout,
        )
    }

    pub fn local(folder: PathBuf, timeout: Duration) -> Result<Self> {
        data_dir::private_dir(&folder).map_err(|error| data_dir::unusable(&folder, &error))?;
        let objects = LocalFileSystem::new_with_prefix(&folder)
            .map_err(|error| failed(format!("opening {folder:?}"), &error))?;
        Ok(Self {
            folder: Some(folder),
            ..Self::custom(Arc::new(objects.with_fsync(true)), timeout)
        })
    }

    pub fn custom(objects: Arc<dyn ObjectStore>, timeout: Duration) -> Self {
        Self { objects, folder: None, cache: None, place: String::new(), timeout }
    }

    pub fn space(self: &Arc<Self>, scope_id: &str) -> Space {
        Space { store: self.clone(), scope_id: scope_id.to_owned(), cache: self.cache.clone() }
    }

    /// Gives `None` for an object that does not exist.
    async fn ask<T>(
        &self,
        verb: &str,
        path: &Path,
        request: impl Future<Output = object_store::Result<T>>,
    ) -> Result<Option<T>> {
        let doing = || format!("{verb} {}{path}", self.place);
        match tokio::time::timeout(self.timeout, request).await {
            // A bucket that is missing says nothing of the packs.
            Ok(Err(error @ object_store::Error::NotFound { .. }))
                if verb != "writing" && !error.to_string().contains("NoSuchBucket") =>
            {
                Ok(None)
            }
            Ok(answer) => answer.map(Some).map_err(|error| failed(doing(), &error)),
            Err(_) => Err(Error::TimedOut {
                doing: "a request to the snapshot store",
                after: self.timeout,
            }),
        }
    }

    async fn read_whole(&self, path: &Path) -> Result<Option<Bytes>> {
        self.ask("reading", path, async { self.objects.get(path).await?.bytes().await }).await
    }

    async fn put(&self, path: &Path, bytes: Bytes) -> Result<()> {
        self.ask("writing", path, self.objects.put(path, bytes.into())).await.map(drop)
    }

    async fn delete(&self, path: &Path) -> Result<()> {
        self.ask("deleting", path, self.objects.delete(path)).await.map(drop)
    }

    /// Refuses a store of a later format.
    pub async fn check_format(&self) -> Result<()> {
        let Some(marker) = self.read_whole(&"format".into()).await? else { return Ok(()) };
        match String::from_utf8_lossy(&marker).trim().parse() {
            Ok(..=FORMAT) => Ok(()),
            Ok(found) => Err(Error::NewerFormat { what: "snapshot store", found, known: FORMAT }),
            Err(_) => Err(Error::Corrupt(format!(
                "the store's `format` file should hold the number {FORMAT}"
            ))),
        }
    }

    /// Marks the store as the catalog's, the first time, and afterwards refuses any other. With a
    /// wrong bucket or an unmounted disk, every pack would seem lost.
    pub async fn pair_with(&self, catalog: &Catalog) -> Result<()> {
        let marker = marker_of(catalog);
        if catalog.meta("has_store").await?.is_none() {
            self.put(&"format".into(), format!("{FORMAT}\n").into()).await?;
            self.put(&marker, Bytes::new()).await?;
            return catalog.set_meta("has_store", "1").await;
        }
        self.is_paired_with(catalog).await?.then_some(()).ok_or_else(|| {
            Error::Settings(format!("the snapshot store is not this catalog's, since {}{marker} is missing; check `store_url`, and that its disk is mounted", self.place))
        })
    }

    pub async fn is_paired_with(&self, catalog: &Catalog) -> Result<bool> {
        let marker = marker_of(catalog);
        Ok(self.ask("reading", &marker, self.objects.head(&marker)).await?.is_some())
    }

    /// Drops the cached packs of scopes that other replicas have deleted.
    pub async fn tidy_cache(&self, catalog: &Catalog) -> Result<()> {
        let Some(cache) = &self.cache else { return Ok(()) };
        for scope_id in cache.scope_ids().await {
            if !catalog.has_scope(&scope_id).await? {
                cache.forget(scope_id).await;
            }
        }
        Ok(())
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
        self.store.put(&self.path(pack), bytes.clone()).await?;
        if let Some(cache) =
            self.cache.as_ref().filter(|cache| cache.has_room_for(bytes.len() as u64))
        {
            cache.write(cache::name(&self.scope_id, pack), bytes).await;
        }
        Ok(())
    }

    /// The same, read from the store itself.
    pub fn uncached(self) -> Self {
        Self { cache: None, ..self }
    }

    /// Whether [`Self::download`] has anything to do.
    pub fn is_worth_downloading(&self, pack: &PackRecord) -> bool {
        self.cache.as_ref().is_some_and(|cache| {
            cache.has_room_for(pack.bytes) && !cache.has(&cache::name(&self.scope_id, &pack.id))
        })
    }

    /// Brings a whole pack into the cache, in one request. A missing one is left for its reader.
    pub async fn download(&self, pack: &PackRecord) -> Result<()> {
        if let Some(cache) = self.cache.as_ref().filter(|_| self.is_worth_downloading(pack))
            && let Some(bytes) = self.store.read_whole(&self.path(&pack.id)).await?
        {
            cache.write(cache::name(&self.scope_id, &pack.id), bytes).await;
        }
        Ok(())
    }

    /// For a pack that seems damaged. Says whether there was a copy that could be to blame.
    pub async fn forget_cached(&self, pack: &str) -> bool {
        let Some(cache) = &self.cache else { return false };
        cache.forget(cache::name(&self.scope_id, pack)).await
    }

    pub async fn get(&self, pack: &str, range: Range<u64>) -> Result<Bytes> {
        if let Some(cache) = &self.cache
            && let Some(bytes) = cache.read(cache::name(&self.scope_id, pack), range.clone()).await
        {
            return Ok(bytes);
        }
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
        self.forget_cached(name.trim_end_matches(".pack")).await;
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

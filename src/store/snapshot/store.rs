//! The folder or the bucket in which packs and records are kept.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{ListResult, ObjectStore, ObjectStoreExt};

use super::Space;
use super::cache::Cache;
use crate::model::{Cause, Error, Result, printable};
use crate::settings::Settings;
use crate::support::data_dir;
use crate::support::reserve::{self, Reserve};
use crate::support::runtime::random_id;
#[cfg(test)]
use crate::support::testing;

const FORMAT: i64 = 3;

pub struct Store {
    pub(super) objects: Arc<dyn ObjectStore>,
    /// Set for a local store, whose half-written files and empty folders `objects` does not show.
    pub(super) folder: Option<PathBuf>,
    pub(super) cache: Option<Arc<Cache>>,
    /// For messages: empty, or a URL that ends in `/`.
    pub place: String,
    timeout: Duration,
    /// The object that shows this to be the catalog's store, and not an empty mount point.
    pub marker: Option<String>,
    /// What must be in place before a save may use up more of the disk.
    pub reserve: Option<Arc<Reserve>>,
    #[cfg(test)]
    faults: crate::support::faults::Hook,
}

pub(super) fn failed(
    doing: String,
    error: impl std::error::Error + Send + Sync + 'static,
) -> Error {
    let cause = Cause::of(error);
    // S3's answer may quote the whole signed request, with its session token, so it is not kept.
    let tag = |name: &str| Some(cause.split_once(&format!("<{name}>"))?.1.split_once('<')?.0);
    let brief = tag("Code")
        .map(|code| printable(&format!("{code}: {}", tag("Message").unwrap_or_default())));
    Error::Store { doing, cause: brief.map_or(cause, Cause::from) }
}

impl Store {
    pub fn open(settings: &Settings) -> Result<Self> {
        let (url, timeout) = (settings.store_url.as_deref(), settings.store_timeout);
        if let Some(bucket) = url.and_then(|url| url.strip_prefix("s3://")) {
            #[cfg(not(feature = "s3"))]
            let objects = Err(Error::settings("a store in S3 needs Holdover's `s3` feature"));
            #[cfg(feature = "s3")]
            let objects = super::s3::open(bucket, settings);
            let store = Self::custom(objects?, timeout);
            let cache = Cache::open(settings.data_dir.join("cache"), settings.cache_size)?;
            let place = format!("s3://{}/", bucket.trim_end_matches('/'));
            return Ok(Self { cache: Some(cache), place, ..store });
        } else if url.is_none() && settings.is_cluster() {
            return Err(Error::settings(
                "a PostgreSQL catalog needs a `store_url` that every replica can reach, such as s3://BUCKET",
            ));
        }
        let default = settings.data_dir.join("store");
        Self::local(data_dir::local_path("store_url", url, ["file://", "s3://"], default)?, timeout)
    }

    pub fn local(folder: PathBuf, timeout: Duration) -> Result<Self> {
        data_dir::private_dir(&folder).map_err(|error| data_dir::unusable(&folder, error))?;
        let objects = LocalFileSystem::new_with_prefix(&folder)
            .map_err(|error| failed(format!("opening {folder:?}"), error))?;
        let folder = folder.canonicalize().map_err(|error| data_dir::unusable(&folder, error))?;
        let store = Self::custom(Arc::new(objects.with_fsync(true)), timeout);
        Ok(Self { folder: Some(folder), ..store })
    }

    pub fn custom(objects: Arc<dyn ObjectStore>, timeout: Duration) -> Self {
        Self {
            objects,
            folder: None,
            cache: None,
            place: String::new(),
            timeout,
            marker: None,
            reserve: None,
            #[cfg(test)]
            faults: testing::STARTING.with_borrow(Clone::clone),
        }
    }

    pub fn space(self: &Arc<Self>, scope_id: &str) -> Space {
        Space::new(self.clone(), scope_id)
    }

    /// Gives `None` for an object that does not exist.
    pub(super) async fn ask<T>(
        &self,
        verb: &str,
        path: &Path,
        request: impl Future<Output = object_store::Result<T>>,
    ) -> Result<Option<T>> {
        let doing = || format!("{verb} {}{path}", self.place);
        #[cfg(test)]
        let request = testing::store_request(&self.faults, request);
        match tokio::time::timeout(self.timeout, request).await {
            // A missing bucket does not mean a missing pack, and only the text tells them apart.
            Ok(Err(error @ object_store::Error::NotFound { .. }))
                if verb != "writing" && !error.to_string().contains("NoSuchBucket") =>
            {
                Ok(None)
            }
            Ok(answer) => answer.map(Some).map_err(|error| failed(doing(), error)),
            Err(_) => Err(Error::TimedOut {
                doing: "a request to the snapshot store",
                after: self.timeout,
            }),
        }
    }

    pub async fn read(&self, path: &Path) -> Result<Option<Bytes>> {
        self.ask("reading", path, async { self.objects.get(path).await?.bytes().await }).await
    }

    pub async fn has(&self, path: &Path) -> Result<bool> {
        Ok(self.ask("reading", path, self.objects.head(path)).await?.is_some())
    }

    /// Returns once the object is durable.
    pub async fn put(&self, path: &Path, bytes: Bytes) -> Result<()> {
        // A folder can turn into an empty one at any moment, when its disk is unmounted.
        let require_mounted = async || match self.folder {
            Some(_) => self.require_marker().await,
            None => Ok(()),
        };
        require_mounted().await?;
        self.ask("writing", path, self.objects.put(path, bytes.into())).await?;
        require_mounted().await
    }

    pub async fn delete(&self, path: &Path) -> Result<()> {
        self.ask("deleting", path, self.objects.delete(path)).await.map(drop)
    }

    /// The folders and the files directly in `folder`, or with `None` at the top.
    pub async fn list(&self, folder: Option<&Path>) -> Result<Option<ListResult>> {
        let path = folder.cloned().unwrap_or_default();
        self.ask("listing", &path, self.objects.list_with_delimiter(folder)).await
    }

    /// Deletes the files in `folder` that were written more than `age` ago.
    pub async fn delete_older(&self, folder: &Path, age: Duration) -> Result<()> {
        for file in self.list(Some(folder)).await?.into_iter().flat_map(|list| list.objects) {
            if SystemTime::from(file.last_modified).elapsed().is_ok_and(|found| found > age) {
                self.delete(&file.location).await?;
            }
        }
        Ok(())
    }

    /// Fails unless this is still the catalog's store. Only then does a missing file mean damage.
    pub async fn require_marker(&self) -> Result<()> {
        let Some(marker) = &self.marker else { return Ok(()) };
        let is_there = match &self.folder {
            // This `stat` is always cached, so it is cheaper than a trip to the blocking pool.
            Some(folder) => folder
                .join(marker)
                .try_exists()
                .map_err(|error| failed(format!("reading {marker}"), error))?,
            None => self.has(&marker.as_str().into()).await?,
        };
        is_there.then_some(()).ok_or_else(|| Error::Store {
            doing: "checking that it is this catalog's".into(),
            cause: format!("{}{marker} is missing, as when its disk is not mounted", self.place)
                .into(),
        })
    }

    /// Refuses a store of a later format, and says whether it is marked as having this one.
    pub async fn check_format(&self) -> Result<bool> {
        let Some(marker) = self.read(&"format".into()).await? else { return Ok(false) };
        match String::from_utf8_lossy(&marker).trim().parse() {
            Ok(found @ ..=FORMAT) => Ok(found == FORMAT),
            Ok(found) => Err(Error::NewerFormat { what: "snapshot store", found, known: FORMAT }),
            Err(_) => Err(Error::Corrupt(format!(
                "the store's `format` file should hold the number {FORMAT}"
            ))),
        }
    }

    /// Each format so far only adds kinds of file to the one before.
    pub async fn mark_format(&self) -> Result<()> {
        self.put(&"format".into(), format!("{FORMAT}\n").into()).await
    }

    pub fn is_local(&self) -> bool {
        self.folder.is_some()
    }

    /// How many more bytes it can take, where that is known.
    pub fn free_space(&self) -> u64 {
        self.folder.as_deref().map_or(u64::MAX, reserve::free_space)
    }

    /// The scopes that have packs in the local cache.
    pub async fn cached_scope_ids(&self) -> Vec<String> {
        match &self.cache {
            Some(cache) => cache.scope_ids().await.into_iter().collect(),
            None => Vec::new(),
        }
    }

    pub async fn forget_cached(&self, scope_id: String) {
        if let Some(cache) = &self.cache {
            cache.forget(scope_id).await;
        }
    }

    /// Proves that the store is the catalog's, and takes writes.
    pub async fn probe(&self) -> Result<()> {
        self.require_marker().await?;
        let path = Path::from(format!("probe-{}", random_id()));
        self.put(&path, Bytes::from_static(b"probe")).await?;
        self.delete(&path).await
    }
}

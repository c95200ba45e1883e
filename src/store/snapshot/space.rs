//! One scope's part of the store.

use std::io::ErrorKind;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::TryStreamExt;
use object_store::ObjectStoreExt;
use object_store::path::Path;

use super::cache::{self, Cache};
use super::store::failed;
use super::{PackRecord, Store};
use crate::model::{Error, Result};
use crate::support::data_dir;

#[derive(Clone)]
pub struct Space {
    pub store: Arc<Store>,
    pub scope_id: String,
    cache: Option<Arc<Cache>>,
    may_use_reserve: bool,
}

impl Space {
    pub(super) fn new(store: Arc<Store>, scope_id: &str) -> Self {
        Self {
            cache: store.cache.clone(),
            store,
            scope_id: scope_id.to_owned(),
            may_use_reserve: false,
        }
    }

    /// Another scope's, which is read as this one is.
    pub fn sibling(&self, scope_id: &str) -> Self {
        Self { scope_id: scope_id.to_owned(), ..self.clone() }
    }

    /// A space that may write without the reserve, for packs that will free more than they take.
    pub fn for_compaction(self) -> Self {
        Self { may_use_reserve: true, ..self }
    }

    /// Whether a listing from [`Self::files`] has the pack, at its full size.
    pub fn lists_whole(files: &[(String, u64)], pack: &super::PackRecord) -> bool {
        files.binary_search(&(Self::file_name(&pack.id), pack.bytes)).is_ok()
    }

    /// Describes a trusted pack that such a listing lacks.
    pub fn lost_pack<'p>(
        &self,
        files: &[(String, u64)],
        packs: impl IntoIterator<Item = &'p PackRecord>,
    ) -> Option<String> {
        let lost =
            packs.into_iter().find(|pack| pack.trusted && !Self::lists_whole(files, pack))?;
        Some(format!("the pack {} is missing or cut short", self.path(&lost.id)))
    }

    pub fn file_name(pack: &str) -> String {
        format!("{pack}.pack")
    }

    pub fn path(&self, pack: &str) -> Path {
        Path::from_iter([self.scope_id.clone(), Self::file_name(pack)])
    }

    /// Returns once the pack is durable.
    pub async fn put(&self, pack: &str, bytes: Bytes) -> Result<()> {
        if let Some(reserve) = self.store.reserve.clone().filter(|_| !self.may_use_reserve) {
            let kept = tokio::task::spawn_blocking(move || reserve.keep()).await?;
            kept.map_err(|error| failed("keeping room for the catalog".into(), error))?;
        }
        self.store.put(&self.path(pack), bytes.clone()).await?;
        if let Some(cache) =
            self.cache.as_ref().filter(|cache| cache.has_room_for(bytes.len() as u64))
        {
            cache.write(cache::name(&self.scope_id, pack), bytes).await;
        }
        Ok(())
    }

    /// A space that reads from the store itself, and never from the cache.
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
            && let Some(bytes) = self.store.read(&self.path(&pack.id)).await?
        {
            cache.write(cache::name(&self.scope_id, &pack.id), bytes).await;
        }
        Ok(())
    }

    /// Drops the cached copy of a pack that seems damaged, and says whether there was one.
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
            Ok(None) => {
                self.store.require_marker().await?;
                Err(Error::Corrupt(format!("the pack {path} is missing")))
            }
            // Stores report a range past the end as they do any other failure.
            Err(error) => match self.store.ask("reading", &path, objects.head(&path)).await {
                Ok(Some(found)) if found.size < range.end => Err(cut_short()),
                _ => Err(error),
            },
        }
    }

    /// The name and size of every file that is really there, half-written ones included.
    pub async fn files(&self) -> Result<Vec<(String, u64)>> {
        let mut files = match &self.store.folder {
            Some(folder) => {
                let folder = folder.join(&self.scope_id);
                let listed =
                    tokio::task::spawn_blocking(move || data_dir::files_in(&folder)).await?;
                let listed = self.locally("listing", listed)?.into_iter();
                listed.map(|(name, file)| (name, file.len())).collect::<Vec<_>>()
            }
            None => {
                let prefix = Path::from(self.scope_id.as_str());
                let listing = self.store.objects.list(Some(&prefix)).map_ok(|file| {
                    (file.location.filename().unwrap_or_default().to_owned(), file.size)
                });
                self.store.ask("listing", &prefix, listing.try_collect()).await?.unwrap_or_default()
            }
        };
        if files.is_empty() {
            self.store.require_marker().await?;
        }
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
            self.store.require_marker().await?;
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
            other => other.map_err(|error| failed(format!("{verb} {}", self.scope_id), error)),
        }
    }
}

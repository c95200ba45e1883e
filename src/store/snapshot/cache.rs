//! A least-recently-used cache of a remote store's packs, on the local disk.
//!
//! Packs never change and every read is checked, so nothing here is synced, and no failure here is
//! a failure of the read.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use bytes::Bytes;

use crate::model::Result;
use crate::support::data_dir;
use crate::support::runtime::{lock, random_id};

/// What even the smallest file takes on a disk.
const LEAST_SIZE: u64 = 4096;

pub struct Cache {
    folder: PathBuf,
    capacity: u64,
    files: Mutex<Files>,
}

#[derive(Default)]
struct Files {
    /// The time of last use and the size of each.
    by_name: HashMap<String, (u64, u64)>,
    by_use: BTreeMap<u64, String>,
    clock: u64,
    bytes: u64,
}

impl Files {
    fn remove(&mut self, name: &str) -> Option<u64> {
        let (used, size) = self.by_name.remove(name)?;
        self.by_use.remove(&used);
        self.bytes -= size;
        Some(size)
    }

    fn add(&mut self, name: &str, size: u64) {
        self.remove(name);
        (self.clock, self.bytes) = (self.clock + 1, self.bytes + size);
        self.by_name.insert(name.to_owned(), (self.clock, size));
        self.by_use.insert(self.clock, name.to_owned());
    }
}

pub fn name(scope_id: &str, pack: &str) -> String {
    format!("{scope_id}-{pack}")
}

impl Cache {
    pub fn open(folder: PathBuf, capacity: u64) -> Result<Arc<Self>> {
        let cache = Self { folder, capacity, files: Mutex::default() };
        data_dir::private_dir(&cache.folder)
            .and_then(|()| cache.scan())
            .map_err(|error| data_dir::unusable(&cache.folder, error))?;
        Ok(Arc::new(cache))
    }

    /// Counts the files that earlier processes left, or that others have added.
    fn scan(&self) -> io::Result<()> {
        let mut found = data_dir::files_in(&self.folder)?;
        found.sort_by_cached_key(|(name, file)| (file.modified().ok(), name.clone()));
        let mut new = found.iter().filter(|(name, _)| !self.has(name));
        new.try_for_each(|(name, file)| self.admit(name, file.len()))
    }

    fn admit(&self, name: &str, size: u64) -> io::Result<()> {
        let (mut files, mut evicted) = (lock(&self.files), Vec::new());
        files.add(name, size.max(LEAST_SIZE));
        while files.bytes > self.capacity
            && let Some((_, oldest)) = files.by_use.pop_first()
        {
            files.remove(&oldest);
            evicted.push(oldest);
        }
        drop(files);
        evicted.iter().try_for_each(|name| self.unlink(name))
    }

    fn unlink(&self, name: &str) -> io::Result<()> {
        match fs::remove_file(self.folder.join(name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            other => other,
        }
    }

    async fn best_effort<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> io::Result<T> + Send + 'static,
    ) -> Option<T> {
        let cache = self.clone();
        let done = tokio::task::spawn_blocking(move || work(&cache)).await.ok()?;
        let warn =
            |error| tracing::warn!(%error, "the cache of packs failed, so the store is used");
        done.map_err(warn).ok()
    }

    pub fn has(&self, name: &str) -> bool {
        lock(&self.files).by_name.contains_key(name)
    }

    /// Whether a pack is likely to stay until it has been read.
    pub fn has_room_for(&self, size: u64) -> bool {
        size.max(LEAST_SIZE) * 8 <= self.capacity
    }

    pub async fn read(self: &Arc<Self>, name: String, range: Range<u64>) -> Option<Bytes> {
        {
            let mut files = lock(&self.files);
            let size = files.remove(&name)?;
            files.add(&name, size);
        }
        self.best_effort(move |cache| {
            let mut bytes = vec![0; (range.end - range.start) as usize];
            let read = File::open(cache.folder.join(&name))
                .and_then(|file| file.read_exact_at(&mut bytes, range.start));
            if read.is_err() {
                lock(&cache.files).remove(&name);
                cache.unlink(&name)?;
            }
            read.map(|()| bytes.into())
        })
        .await
    }

    pub async fn write(self: &Arc<Self>, name: String, bytes: Bytes) {
        let write = move |cache: &Self| {
            let partial = format!("{name}.{}", random_id());
            let written = fs::write(cache.folder.join(&partial), &bytes)
                .and_then(|()| fs::rename(cache.folder.join(&partial), cache.folder.join(&name)));
            written.and(cache.unlink(&partial))?;
            cache.admit(&name, bytes.len() as u64)
        };
        self.best_effort(write).await;
    }

    /// Removes the files whose names begin with `prefix`, and says whether there were any.
    pub async fn forget(self: &Arc<Self>, prefix: String) -> bool {
        let forget = move |cache: &Self| {
            let mut files = lock(&cache.files);
            let names: Vec<String> =
                files.by_name.keys().filter(|name| name.starts_with(&prefix)).cloned().collect();
            for name in &names {
                files.remove(name);
            }
            drop(files);
            names.iter().try_for_each(|name| cache.unlink(name)).map(|()| !names.is_empty())
        };
        self.best_effort(forget).await.unwrap_or(true)
    }

    pub async fn scope_ids(self: &Arc<Self>) -> HashSet<String> {
        self.best_effort(Self::scan).await;
        let files = lock(&self.files);
        files.by_name.keys().filter_map(|name| Some(name.split_once('-')?.0.to_owned())).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_least_recently_used_make_room_and_a_restart_keeps_the_bound() {
        let folder = tempfile::tempdir().unwrap();
        let on_disk = || fs::read_dir(folder.path()).unwrap().count();
        let cache = Cache::open(folder.path().into(), 30_000).unwrap();
        for name in ["a", "b", "c"] {
            cache.write(name.into(), name.repeat(10_000).into()).await;
        }
        assert_eq!(cache.read("a".into(), 5..8).await.unwrap(), "aaa");
        cache.write("d".into(), vec![0; 10_000].into()).await;
        assert_eq!(
            (["a", "b", "c", "d"].map(|name| cache.has(name)), on_disk()),
            ([true, false, true, true], 3)
        );
        Cache::open(folder.path().into(), 15_000).unwrap();
        assert_eq!(on_disk(), 1);
    }
}

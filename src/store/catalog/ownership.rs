//! Decides which process owns a scope.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use holdover_actors::Holder;
use tokio::time::{Instant, sleep};

use crate::model::Result;
use crate::support::data_dir;
use crate::support::tenure::Tenure;

/// Gives each key to one process at a time. A process that dies owns nothing.
pub trait Ownership: Send + Sync {
    /// Waits for `key` until `deadline`, and meanwhile asks its owner to release it. With a
    /// deadline that has passed, it tries once and asks nothing of the owner.
    fn claim<'a>(
        &'a self,
        key: &'a str,
        deadline: Instant,
    ) -> BoxFuture<'a, Result<Option<Box<dyn Owned>>>>;

    /// Who has `key`, if that is known.
    fn holder<'a>(&'a self, _key: &'a str) -> BoxFuture<'a, Result<Option<Holder>>> {
        std::future::ready(Ok(None)).boxed()
    }
}

/// Ownership, which lasts until this is dropped.
pub trait Owned: Send + Sync {
    /// Ends when another process is waiting for the key.
    fn wanted(&self) -> BoxFuture<'static, ()>;

    /// Ends when another process has taken the key, because this one was out of touch.
    fn lost(&self) -> BoxFuture<'static, ()> {
        std::future::pending().boxed()
    }

    fn tenure(&self) -> Tenure {
        Tenure::default()
    }
}

const CLAIM_POLL: Duration = Duration::from_millis(10);
const WANTED_POLL: Duration = Duration::from_millis(100);

/// Ownership among the processes of one machine.
///
/// A waiter first takes the key's turnstile, and holds it until it has the key. The owner sees a
/// held turnstile as a request to give way, and cannot take the key back without passing it.
pub struct FileLocks {
    folder: PathBuf,
}

impl FileLocks {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder }
    }

    fn path_of(&self, key: &str) -> PathBuf {
        self.folder.join(&blake3::hash(key.as_bytes()).to_hex()[..32])
    }

    async fn wait_for(&self, key: &str, deadline: Instant) -> io::Result<Option<LockedFile>> {
        let path = self.path_of(key);
        let turnstile = turnstile_of(&path);
        if !is_locked(&turnstile)
            && let Some(owned) = LockedFile::try_lock(&path)?
        {
            return Ok(Some(owned));
        }
        let mut passing = None;
        while Instant::now() < deadline {
            if passing.is_none() {
                passing = LockedFile::try_lock(&turnstile)?;
            }
            if passing.is_some()
                && let Some(owned) = LockedFile::try_lock(&path)?
            {
                return Ok(Some(owned));
            }
            sleep(CLAIM_POLL).await;
        }
        Ok(None)
    }
}

impl Ownership for FileLocks {
    fn claim<'a>(
        &'a self,
        key: &'a str,
        deadline: Instant,
    ) -> BoxFuture<'a, Result<Option<Box<dyn Owned>>>> {
        async move {
            let owned = self
                .wait_for(key, deadline)
                .await
                .map_err(|error| data_dir::unusable(&self.folder, error))?;
            Ok(owned.inspect(LockedFile::sign).map(|owned| Box::new(owned) as Box<dyn Owned>))
        }
        .boxed()
    }

    fn holder<'a>(&'a self, key: &'a str) -> BoxFuture<'a, Result<Option<Holder>>> {
        // The owner may have left since, or found no room to sign.
        let read = |path: PathBuf| {
            let id: u32 = fs::read_to_string(&path).ok()?.trim().parse().ok()?;
            Some(Holder::elsewhere(
                format!("the process {id}"),
                path.metadata().ok()?.modified().ok(),
            ))
        };
        std::future::ready(Ok(read(self.path_of(key)))).boxed()
    }
}

fn turnstile_of(path: &Path) -> PathBuf {
    path.with_extension("wanted")
}

fn is_locked(path: &Path) -> bool {
    File::open(path)
        .is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

/// A lock on a file. Dropping it removes the file, so that lock files do not pile up.
struct LockedFile {
    file: File,
    path: PathBuf,
}

impl LockedFile {
    /// Tells waiters who has the lock. A full disk must not keep anybody from taking it.
    fn sign(&self) {
        if let Err(error) =
            self.file.write_all_at(format!("{:<10}\n", std::process::id()).as_bytes(), 0)
        {
            tracing::debug!(path = ?self.path, %error, "could not write this process's id into a lock file");
        }
    }

    fn try_lock(path: &Path) -> io::Result<Option<Self>> {
        loop {
            let file = data_dir::private_file(path)?;
            match file.try_lock() {
                Err(TryLockError::WouldBlock) => return Ok(None),
                locked => locked?,
            }
            // Its last owner may have removed it between our opening and our locking it.
            match fs::metadata(path) {
                Ok(named) if named.ino() == file.metadata()?.ino() => {
                    return Ok(Some(Self { file, path: path.to_owned() }));
                }
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
    }
}

impl Drop for LockedFile {
    fn drop(&mut self) {
        // Unlocked explicitly, since a child that is being forked shares the descriptor.
        if let Err(error) = fs::remove_file(&self.path).and(self.file.unlock()) {
            tracing::debug!(path = ?self.path, %error, "could not tidy a lock file away");
        }
    }
}

impl Owned for LockedFile {
    fn wanted(&self) -> BoxFuture<'static, ()> {
        let turnstile = turnstile_of(&self.path);
        async move {
            while !is_locked(&turnstile) {
                sleep(WANTED_POLL).await;
            }
        }
        .boxed()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn an_owner_that_gives_way_cannot_jump_the_waiter() {
        let folder = tempfile::tempdir().unwrap();
        let locks = FileLocks::new(folder.path().into());
        let later = Instant::now() + Duration::from_secs(60);
        let first = locks.claim("a", later).await.unwrap().unwrap();
        assert!(locks.claim("a", Instant::now()).await.unwrap().is_none());
        assert!(first.wanted().now_or_never().is_none(), "a single try disturbs nobody");

        let give_way_and_come_back = async {
            first.wanted().await;
            drop(first);
            locks.claim("a", later).await.unwrap()
        };
        let (again, waiter) = tokio::join!(give_way_and_come_back, locks.claim("a", later));
        assert!(again.is_none() && waiter.as_ref().unwrap().is_some());
        drop(waiter);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    }
}

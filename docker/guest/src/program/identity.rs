//! Lets the host find out, after a restart, whether the files are the ones that it left, and
//! remembers the latest owner's epoch. Both are kept as extended attributes where that is possible.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst};

use super::fault::{Context, Result};
use super::sys::{self, Xattrs};
use super::{Guest, borrowed, cgroup, coverage, pod};
use crate::protocol::{
    EPOCH_MARK, FILLED_MARK, Identity, STATE_DIR, SYSTEM_ROOT, WORKSPACE, WORKSPACE_ROOT,
};

pub struct Marks {
    /// Whether the host has had the filesystems marked as filled.
    is_set: AtomicBool,
    epoch: AtomicI64,
}

/// New each time that the guest starts.
pub fn boot() -> u64 {
    static BOOT: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one("boot"));
    *BOOT
}

/// The top-level name and the path of each saved filesystem.
fn filesystems(guest: &Guest) -> impl Iterator<Item = (&'static [u8], &'static str)> {
    let system = guest.setup().whole_filesystem.then_some((SYSTEM_ROOT, "/"));
    system.into_iter().chain((!borrowed::is_borrowed()).then_some((WORKSPACE_ROOT, WORKSPACE)))
}

/// gVisor keeps no extended attribute on a volume. So a mark that must outlive the root is a link
/// in [`STATE_DIR`], if there is one. Unlike a file, a link is read without opening anything.
fn link_for(path: &str, name: &[u8]) -> Option<PathBuf> {
    static IS_MOUNTED: LazyLock<bool> = LazyLock::new(|| fs::exists(STATE_DIR).unwrap_or(false));
    (*IS_MOUNTED && (path, name) != ("/", FILLED_MARK))
        .then(|| Path::new(STATE_DIR).join(OsStr::from_bytes(name)))
}

fn read_mark(path: &str, name: &[u8]) -> io::Result<Option<Vec<u8>>> {
    if let Some(link) = link_for(path, name) {
        return Ok(fs::read_link(link).ok().map(|value| value.into_os_string().into_vec()));
    }
    let top = File::open(path)?;
    let is_marked = Xattrs::Of(&top).names()?.iter().any(|listed| listed == name);
    if is_marked { Xattrs::Of(&top).get(name) } else { Ok(None) }
}

/// A filesystem that cannot take a mark goes without, and the host sees that in its identity.
fn set_mark(path: &str, name: &[u8], value: &[u8]) {
    if read_mark(path, name).is_ok_and(|old| old.as_deref() != Some(value)) {
        drop(match link_for(path, name) {
            Some(link) => {
                let new = link.with_extension("new");
                drop(fs::remove_file(&new));
                symlink(OsStr::from_bytes(value), &new).and_then(|()| fs::rename(new, link))
            }
            None => File::open(path).and_then(|top| Xattrs::Of(&top).set(name, value)),
        });
    }
}

impl Marks {
    pub fn read() -> Self {
        let stored = || {
            let epoch = read_mark("/", EPOCH_MARK).ok()??;
            str::from_utf8(&epoch).ok()?.parse().ok().filter(|_| !borrowed::is_borrowed())
        };
        Self { is_set: false.into(), epoch: stored().unwrap_or(0).into() }
    }

    /// Fails, and gives the latest epoch, if `epoch` is older than that.
    pub fn admit(&self, epoch: i64) -> std::result::Result<(), i64> {
        match self.epoch.fetch_max(epoch, SeqCst) {
            latest if latest > epoch => return Err(latest),
            latest if latest < epoch => self.store_epoch(),
            _ => {}
        }
        Ok(())
    }

    fn store_epoch(&self) {
        set_mark("/", EPOCH_MARK, self.epoch.load(SeqCst).to_string().as_bytes());
    }

    pub fn is_set(&self) -> bool {
        self.is_set.load(SeqCst)
    }

    pub fn mark(&self, guest: &Guest) {
        self.is_set.store(true, SeqCst);
        filesystems(guest).for_each(|(_, path)| set_mark(path, FILLED_MARK, b"1"));
        self.store_epoch();
    }

    /// Puts back the marks that a command has removed, as `rsync -X` can.
    pub fn renew_marks(&self, guest: &Guest) {
        if self.is_set() {
            self.mark(guest);
        }
    }
}

/// Whether the workspace has a scope's files, from this boot or an earlier one.
pub fn holds_work(guest: &Guest) -> bool {
    guest.identity.is_set() || !matches!(read_mark(WORKSPACE, FILLED_MARK), Ok(None))
}

pub fn identify(guest: &Guest) -> Result<Identity> {
    let mut filled = Vec::new();
    for (name, path) in filesystems(guest) {
        let is_filled = match name {
            // Even where gVisor keeps the rest of the root, `/tmp` is new at every start.
            SYSTEM_ROOT if coverage::is_gvisor() => guest.identity.is_set(),
            _ => read_mark(path, FILLED_MARK).context(path)?.is_some(),
        };
        filled.extend(is_filled.then(|| name.to_vec()));
    }
    // A runtime with a kernel of its own may have none to show.
    let machine_boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    Ok(Identity {
        boot: format!("{:016x}", boot()),
        machine_boot,
        filled,
        loses_root: coverage::is_gvisor() || pod::is_pod(),
        confinement: cgroup::confinement(),
    })
}

/// Makes status 0 mean that the files are on the disk, whatever then becomes of the machine.
pub fn flush() -> io::Result<()> {
    ["/", WORKSPACE].into_iter().try_for_each(|path| sys::sync_filesystem(&File::open(path)?))
}

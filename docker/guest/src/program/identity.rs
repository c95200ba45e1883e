//! Lets the host find out, after a restart, whether the files are the ones that it left.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use super::fault::{Context, Result};
use super::{Guest, sys};
use crate::protocol::{FILLED_MARK, Identity, Reply, SYSTEM_ROOT, WORKSPACE, WORKSPACE_ROOT};

/// Whether the host has had the filesystems marked.
#[derive(Default)]
pub struct Marks(AtomicBool);

impl Marks {
    pub fn is_set(&self) -> bool {
        self.0.load(SeqCst)
    }

    /// Puts back a mark that a command has removed, as `rsync -X` can.
    pub fn renew_marks(&self, guest: &Guest) {
        if self.is_set() {
            filled(guest, true)
                .err()
                .inspect(|fault| eprintln!("holdover guest: {}", fault.message));
        }
    }
}

pub fn identify(guest: &Guest, mark: bool) -> Result<Reply> {
    static BOOT: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one("boot"));
    guest.identity.0.fetch_or(mark, SeqCst);
    let identity = Identity {
        boot: format!("{:016x}", *BOOT),
        // A runtime with a kernel of its own may have none to show.
        machine_boot: fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default(),
        filled: filled(guest, mark)?,
    };
    Ok(Reply::Identity { identity })
}

/// The saved filesystems that have the mark. One that cannot take it is left out.
fn filled(guest: &Guest, mark: bool) -> Result<Vec<Vec<u8>>> {
    let system = guest.setup().whole_filesystem.then_some((SYSTEM_ROOT, "/"));
    let mut filled = Vec::new();
    for (name, path) in system.into_iter().chain([(WORKSPACE_ROOT, WORKSPACE)]) {
        let top = File::open(path).context(path)?;
        let attribute = [(FILLED_MARK.to_vec(), b"1".to_vec())];
        if sys::user_xattrs(&top).context(path)?.contains(&attribute[0])
            || (mark && sys::set_xattrs(&top, &attribute).is_ok())
        {
            filled.push(name.to_vec());
        }
    }
    Ok(filled)
}

/// Makes status 0 mean that the files are on the disk, whatever then becomes of the machine.
pub fn flush() -> io::Result<()> {
    ["/", WORKSPACE].into_iter().try_for_each(|path| sys::sync_filesystem(&File::open(path)?))
}

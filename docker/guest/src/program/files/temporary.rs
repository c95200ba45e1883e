//! The temporary files in which uploads are gathered.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use super::paths::make_parents;
use crate::program::fault::Result;
use crate::program::{Guest, lock};
use crate::protocol::Setup;

/// How the names of this container's temporary files begin. No snapshot includes them.
pub fn temporary_prefix(setup: &Setup) -> String {
    format!(".holdover-{}-", setup.token)
}

/// What the file calls that are in flight share.
#[derive(Default)]
pub struct Uploads {
    named: AtomicU64,
    active: AtomicU64,
    aborts: AtomicU64,
    order: Mutex<()>,
}

impl Guest {
    /// Keeps out captures and other calls' changes, so that neither an edit nor the undoing of a
    /// failed append loses another call's bytes.
    pub(super) fn changing_files(&self) -> impl Sized {
        (self.changing(), lock(&self.uploads.order))
    }
}

impl Uploads {
    pub fn any(&self) -> bool {
        self.active.load(SeqCst) > 0
    }

    pub fn abort_all(&self) {
        self.aborts.fetch_add(1, SeqCst);
    }

    /// Changes when the uploads that are under way must stop.
    pub(super) fn aborts(&self) -> u64 {
        self.aborts.load(SeqCst)
    }
}

/// A temporary path, whose file is removed when it is dropped.
pub struct Temporary<'a> {
    pub path: PathBuf,
    uploads: &'a Uploads,
}

impl<'a> Temporary<'a> {
    pub fn inside(guest: &'a Guest, directory: &Path) -> Self {
        let uploads = &guest.uploads;
        uploads.active.fetch_add(1, SeqCst);
        // The boot tells these from any that a killed guest left.
        let boot = crate::program::identity::boot() as u32;
        let name = format!(
            "{}{boot:x}-{}",
            temporary_prefix(&guest.setup()),
            uploads.named.fetch_add(1, SeqCst)
        );
        Self { path: directory.join(name), uploads }
    }

    pub fn beside(guest: &'a Guest, destination: &Path) -> Result<Self> {
        make_parents(destination)?;
        Ok(Self::inside(guest, destination.parent().unwrap_or(destination)))
    }

    pub fn create(&self, mode: u32) -> io::Result<File> {
        OpenOptions::new().read(true).write(true).create_new(true).mode(mode).open(&self.path)
    }
}

impl Drop for Temporary<'_> {
    fn drop(&mut self) {
        // Usually it has been renamed. If it stays, the next capture removes it.
        let _ = fs::remove_file(&self.path);
        self.uploads.active.fetch_sub(1, SeqCst);
    }
}

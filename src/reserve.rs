//! Room that is set aside on the catalog's disk, so that a full disk can still be cleaned up.
//!
//! Collecting and deleting begin with a write to the catalog. So a save is refused unless the
//! reserve is in place, and the catalog gives the reserve up when it would otherwise run out.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use crate::data_dir;

/// Enough for SQLite's log at its longest, and for a scope's record.
const RESERVED: u64 = 1 << 20;

/// With less than this free, the next write to the catalog may fail.
pub const NEARLY_FULL: u64 = 256 << 10;

pub struct Reserve {
    folder: PathBuf,
    file: PathBuf,
}

/// The bytes that may still be written to a folder's disk, or no bound if it will not say.
pub fn free_space(folder: &Path) -> u64 {
    rustix::fs::statvfs(folder)
        .ok()
        .filter(|disk| disk.f_blocks > 0)
        .map_or(u64::MAX, |disk| disk.f_bavail.saturating_mul(disk.f_frsize))
}

impl Reserve {
    pub fn in_folder(folder: &Path) -> Self {
        Self { folder: folder.to_owned(), file: folder.join("reserve") }
    }

    /// Sets the room aside unless it is, and fails if that leaves too little.
    pub fn keep(&self) -> io::Result<()> {
        let is_kept = self.file.exists();
        if free_space(&self.folder) < NEARLY_FULL + if is_kept { 0 } else { RESERVED } {
            return Err(ErrorKind::StorageFull.into());
        } else if !is_kept {
            // Noise, since zeros take no room on a disk that compresses.
            let mut noise = vec![0; RESERVED as usize];
            blake3::Hasher::new().finalize_xof().fill(&mut noise);
            data_dir::replace_file(&self.file, &noise)?;
        }
        Ok(())
    }

    pub fn release_if_needed(&self) {
        if free_space(&self.folder) < NEARLY_FULL {
            self.release();
        }
    }

    pub fn release(&self) {
        match fs::remove_file(&self.file) {
            Ok(()) => {
                tracing::warn!(folder = ?self.folder, "the disk is full, so its reserve is in use")
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => tracing::warn!(%error, "could not free the disk's reserve"),
        }
    }
}

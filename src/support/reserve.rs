//! Room that is set aside on the catalog's disk, so that a full disk can still be cleaned up.
//!
//! Collecting and deleting begin with a write to the catalog. So a save is refused unless the
//! reserve is in place, and the catalog gives the reserve up when it would otherwise run out.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::data_dir;

/// Enough for SQLite's log at its longest, and for a scope's record.
const RESERVED: u64 = 1 << 20;

/// With less than this free, the next write to the catalog may fail.
pub const NEARLY_FULL: u64 = 256 << 10;

pub struct Reserve {
    folder: PathBuf,
    file: PathBuf,
}

/// The free bytes on a folder's disk, or `u64::MAX` if the filesystem does not report them.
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

    pub fn size(&self) -> u64 {
        self.file.metadata().map_or(0, |file| file.len())
    }

    /// Grows the reserve as far as the disk allows, and fails unless it is then complete.
    pub fn keep(&self) -> io::Result<()> {
        let (size, free) = (self.size(), free_space(&self.folder));
        let added = RESERVED.saturating_sub(size).min(free.saturating_sub(2 * NEARLY_FULL));
        if added > 0 {
            // Incompressible bytes, since zeros take no space on a disk that compresses.
            let mut noise = vec![0; added as usize];
            blake3::Hasher::new().finalize_xof().fill(&mut noise);
            data_dir::private_file(&self.file)?.write_all_at(&noise, size)?;
        }
        if free < NEARLY_FULL || size + added < RESERVED {
            return Err(ErrorKind::StorageFull.into());
        }
        Ok(())
    }

    /// Frees a part at a time, since whatever has filled the disk may take that too.
    pub fn release_if_needed(&self) {
        if free_space(&self.folder) < NEARLY_FULL {
            self.release(NEARLY_FULL);
        }
    }

    pub fn release(&self, bytes: u64) {
        let size = self.size();
        if size == 0 {
            return;
        }
        let file = fs::File::options().write(true).open(&self.file);
        match file.and_then(|file| file.set_len(size.saturating_sub(bytes))) {
            Ok(()) => {
                tracing::warn!(folder = ?self.folder, "the disk is full, so its reserve is in use")
            }
            Err(error) => tracing::warn!(%error, "could not free the disk's reserve"),
        }
    }
}

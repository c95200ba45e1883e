//! Finds where a path really leads, whether or not it exists yet.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::program::fault::{Context, Result};
use crate::protocol::{Fault, FaultKind};

const MAX_SYMLINKS: usize = 40;

/// Whether a final symlink is followed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Follow {
    Yes,
    No,
}

pub fn absolute(path: &[u8]) -> PathBuf {
    crate::program::visitor::home().join(OsStr::from_bytes(path))
}

/// Replaces the symlinks and `..` in an absolute path.
pub fn resolve(path: &Path, follow: Follow) -> Result<PathBuf> {
    let parts = |path: &Path| path.iter().rev().map(OsStr::to_owned).collect::<Vec<OsString>>();
    let mut pending = parts(path);
    let mut real = PathBuf::from("/");
    let mut symlinks = 0;
    while let Some(part) = pending.pop() {
        if part == ".." {
            real.pop();
            continue;
        } else if part == "." {
            continue;
        }
        real.push(part);
        if pending.is_empty() && follow == Follow::No {
            break;
        }
        match fs::read_link(&real) {
            Ok(_) if symlinks == MAX_SYMLINKS => {
                return Err(Fault::new(
                    FaultKind::Invalid,
                    format!("{path:?} leads through too many symlinks"),
                ));
            }
            Ok(target) => {
                symlinks += 1;
                real.pop();
                pending.extend(parts(&target));
            }
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::InvalidInput) => {
            }
            Err(error) => return Err(error).at(path),
        }
    }
    Ok(real)
}

pub fn make_parents(path: &Path) -> Result<()> {
    path.parent().map_or(Ok(()), |parent| fs::create_dir_all(parent).at(parent))
}

//! Finds where a path really leads, whether or not it exists yet.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::program::borrowed;
use crate::program::fault::{Context, Result};
use crate::program::users::User;
use crate::protocol::{Fault, FaultKind, Setup};

const MAX_SYMLINKS: usize = 40;

/// Whether a final symlink is followed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Follow {
    Yes,
    No,
}

/// The path as the user's shell takes it, where `~` and `~name` are home directories.
pub fn absolute(path: &[u8], setup: &Setup, user: &User) -> PathBuf {
    let (first, rest) = path.split_at(path.iter().take_while(|byte| **byte != b'/').count());
    let home = match first.strip_prefix(b"~").map(str::from_utf8) {
        Some(Ok("")) => {
            let chosen = setup.env.iter().rfind(|(name, _)| name == "HOME");
            Some(chosen.map_or(&user.home, |(_, home)| home).clone())
        }
        // As in the shell, the name of no user stays as it is written.
        Some(Ok(name)) if !name.contains(':') && name.parse::<u32>().is_err() => {
            User::resolve(name).ok().map(|user| user.home)
        }
        _ => None,
    };
    let expanded = home.map(|home| [home.as_bytes(), rest].concat());
    borrowed::home().join(OsStr::from_bytes(expanded.as_deref().unwrap_or(path)))
}

/// The path of an entry of the tree at `root`. The root itself has an empty name.
pub fn under(root: &Path, name: &[u8]) -> PathBuf {
    if name.is_empty() { root.to_owned() } else { root.join(OsStr::from_bytes(name)) }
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
    // Looking is cheaper than trying, which locks the folder above.
    let missing = path.parent().filter(|parent| !parent.is_dir());
    missing.map_or(Ok(()), |parent| fs::create_dir_all(parent).at(parent))
}

//! Removes files and directories.

use std::ffi::{CStr, CString};
use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;

use super::attributes::open_directory;

use crate::program::fault::{Context, Result};
use crate::program::sys::{Dir, c_path};
use crate::program::users::User;
use crate::protocol::{Fault, FaultKind, WORKSPACE};

pub fn remove(path: &Path, recursive: bool) -> Result<()> {
    spare_roots(path)?;
    match (fs::symlink_metadata(path).at(path)?.is_dir(), recursive) {
        (true, true) => fs::remove_dir_all(path),
        (true, false) => fs::remove_dir(path),
        (false, _) => fs::remove_file(path),
    }
    .at(path)
}

/// Refuses `/` and `/workspace`, since removing one would empty it and only then fail.
pub fn spare_roots(path: &Path) -> Result<()> {
    if path == Path::new("/") || path == Path::new(WORKSPACE) {
        return Err(Fault::new(
            FaultKind::Invalid,
            format!("{path:?} cannot be removed; remove what is in it"),
        ));
    }
    Ok(())
}

/// Empties `path` if it is the user's directory, and otherwise removes it.
///
/// That takes root, and the user may be swapping symlinks in meanwhile. So root works only through
/// an open directory that the user owns, whose entries they could have moved away themselves.
pub fn clear(user: &User, path: &Path) -> Result<()> {
    spare_roots(path)?;
    let metadata = fs::symlink_metadata(path).at(path)?;
    let (top, names) = if metadata.is_dir() && metadata.uid() == user.uid {
        open_directory(user, path)?;
        let top = c_path(path).and_then(|path| Dir::open(&path)).at(path)?;
        let names = top.names().at(path)?;
        (top, names)
    } else {
        let (parent, name) = (path.parent().unwrap_or(path), path.file_name().unwrap_or_default());
        let top = c_path(parent).and_then(|parent| Dir::open(&parent)).at(parent)?;
        (top, vec![c_path(name).at(path)?])
    };
    if top.file().metadata().at(path)?.uid() == user.uid {
        user.as_root(|| remove_trees(user, top, names).at(path))
    } else {
        remove_trees(user, top, names).at(path)
    }
}

/// Follows no symlink. Mounts stay, and the emptied directories that lead to them become the user's.
fn remove_trees(user: &User, top: Dir, names: Vec<CString>) -> io::Result<()> {
    let mut open = vec![(top, names, None)];
    while let Some((directory, names, _)) = open.last_mut() {
        if let Some(name) = names.pop() {
            if try_remove(directory, &name)? == Removal::NotEmpty {
                let child = directory.child(&name)?;
                let names = child.names()?;
                open.push((child, names, Some(name)));
            }
        } else if let (Some((emptied, _, Some(name))), Some((parent, ..))) =
            (open.pop(), open.last())
            && try_remove(parent, &name)? == Removal::NotEmpty
        {
            fchown(emptied.file(), Some(user.uid), Some(user.gid))?;
            emptied.file().set_permissions(Permissions::from_mode(0o755))?;
        }
    }
    Ok(())
}

/// Removes one entry, unless it is a mount. The kernel reports that as busy, even if it has files.
fn try_remove(directory: &Dir, name: &CStr) -> io::Result<Removal> {
    match directory.stat(name).and_then(|stat| directory.remove(name, stat.kind())) {
        Ok(()) => Ok(Removal::Done),
        Err(error) => match error.kind() {
            ErrorKind::NotFound | ErrorKind::ResourceBusy => Ok(Removal::Done),
            ErrorKind::DirectoryNotEmpty => Ok(Removal::NotEmpty),
            _ => Err(error),
        },
    }
}

#[derive(PartialEq)]
enum Removal {
    Done,
    NotEmpty,
}

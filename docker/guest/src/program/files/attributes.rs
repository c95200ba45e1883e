//! Modes, times, owners and extended attributes. All are set as the user, and never as root.

use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;

use crate::program::fault::{Context, Result};
use crate::program::sys::{self, Xattrs};
use crate::program::users::User;
use crate::protocol::{FileInfo, Meta, Time};

const SETUID: u32 = 0o4000;
const SETGID: u32 = 0o2000;
const GROUP_EXECUTE: u32 = 0o010;
const OWNER_ALL: u32 = 0o700;

/// What a call asks a file to have.
#[derive(Default, Clone, Copy, PartialEq)]
pub struct Attributes {
    pub mode: Option<u32>,
    pub modified: Option<Time>,
}

impl From<&Meta> for Attributes {
    fn from(meta: &Meta) -> Self {
        Self { mode: Some(meta.mode), modified: Some(meta.modified) }
    }
}

impl From<&FileInfo> for Attributes {
    /// A symlink has no mode of its own.
    fn from(file: &FileInfo) -> Self {
        Self { mode: file.target.is_none().then_some(file.mode), modified: Some(file.modified) }
    }
}

impl Attributes {
    pub fn set(self, file: &File) -> io::Result<()> {
        self.mode.map_or(Ok(()), |mode| file.set_permissions(Permissions::from_mode(mode)))?;
        self.modified.map_or(Ok(()), |time| file.set_modified(time.to_system_time()))
    }

    pub fn set_at(self, path: &Path) -> io::Result<()> {
        self.mode.map_or(Ok(()), |mode| fs::set_permissions(path, Permissions::from_mode(mode)))?;
        self.modified.map_or(Ok(()), |time| sys::set_modified(path, time))
    }

    /// What is left to set once `user` has written `file`, or `None` if the kernel would refuse it.
    pub fn allowed(self, user: &User, file: &Metadata) -> Option<Self> {
        if user.uid == 0 || user.uid == file.uid() {
            return Some(self);
        }
        let same_mode = self.mode.is_none_or(|mode| mode == mode_after_write(user, file));
        (same_mode && self.modified.is_none()).then(Self::default)
    }

    /// For a copy of a file that had this owner and group. As with `cp -a`, a program that ran as
    /// one user must not come to run as another.
    pub fn for_copy(self, (uid, gid): (u32, u32), copy: &Metadata) -> Self {
        let lost = |bit, is_same| if is_same { 0 } else { bit };
        let lost = lost(SETUID, uid == copy.uid()) | lost(SETGID, gid == copy.gid());
        Self { mode: self.mode.map(|mode| mode & !lost), ..self }
    }
}

/// The kernel takes a program's privileges away when anybody but root writes it.
fn mode_after_write(user: &User, file: &Metadata) -> u32 {
    let lost = match (user.uid, file.mode() & GROUP_EXECUTE) {
        (0, _) => 0,
        (_, 0) => SETUID,
        _ => SETUID | SETGID,
    };
    file.mode() & 0o7777 & !lost
}

/// Gives `new` all that `old` would still have after a write by `user`.
pub fn inherit(user: &User, old: &File, new: &File) -> io::Result<()> {
    let metadata = old.metadata()?;
    // This comes first, because it clears the setuid bit.
    fchown(new, Some(metadata.uid()), Some(metadata.gid()))?;
    copy_xattrs(old, new)?;
    new.set_permissions(Permissions::from_mode(mode_after_write(user, &metadata)))
}

/// Copies the ACLs and the `user` attributes. A file's capabilities do not outlive a write.
pub fn copy_xattrs(old: &File, new: &File) -> io::Result<()> {
    let (old, new) = (Xattrs::Of(old), Xattrs::Of(new));

    // These come from the directory's default ACL, which is for new files.
    new.clear()?;
    // Backwards, which puts the ACLs last: they can take away the right to set the others.
    for name in old.names()?.iter().rev().filter(|name| Meta::keeps_xattr(name)) {
        match old.get(name)?.map_or(Ok(()), |value| new.set(name, &value)) {
            // As `mv` does, on a filesystem that has none.
            Err(error) if error.kind() == io::ErrorKind::Unsupported => {}
            copied => copied?,
        }
    }
    Ok(())
}

/// Makes a directory, or lets the user list and change one of theirs. Gives its old mode, if that
/// had to change.
pub fn open_directory(user: &User, path: &Path) -> Result<Option<u32>> {
    let Some(existing) = fs::metadata(path).ok().filter(Metadata::is_dir) else {
        return fs::create_dir_all(path).at(path).map(|()| None);
    };
    let mode = existing.mode() & 0o7777;
    if existing.uid() != user.uid || mode & OWNER_ALL == OWNER_ALL {
        return Ok(None);
    }
    fs::set_permissions(path, Permissions::from_mode(mode | OWNER_ALL)).at(path)?;
    Ok(Some(mode))
}

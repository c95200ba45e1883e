//! Moves a file or a directory, across filesystems too, as `mv` does.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use super::attributes::{self, Attributes};
use super::items::write_block;
use super::paths::{make_parents, under};
use super::temporary::Temporary;
use super::walk::walk;
use super::{read, remove};
use crate::program::call::Call;
use crate::program::fault::{Context, Result};
use crate::program::users::User;
use crate::program::{Guest, sys};
use crate::protocol::{FileInfo, FileKind, Item, NEW_WORKSPACE, WORKSPACE, blocks_of};

pub fn relocate(guest: &Guest, call: &Call, user: &User, from: &Path, to: &Path) -> Result<()> {
    let moving = format!("moving {from:?} to {to:?}");
    make_parents(to)?;
    match fs::rename(from, to) {
        Err(error) if error.kind() == ErrorKind::CrossesDevices && !to.starts_with(from) => {}
        renamed => return renamed.context(moving),
    }
    remove::spare_roots(from)?;
    let copy = Temporary::beside(guest, to)?;
    let moved = copy_tree(Some(call), from, &copy.path)
        .and_then(|()| fs::rename(&copy.path, to).context(moving));
    if moved.is_err() && copy.path.symlink_metadata().is_ok_and(|partial| partial.is_dir()) {
        remove::clear(user, &copy.path)?;
        fs::remove_dir(&copy.path).at(&copy.path)?;
    }
    moved.and_then(|()| remove::remove(from, true))
}

/// Gives a pod's workspace what its image has there, as Docker does for a new volume.
pub fn fill_workspace() -> Result<()> {
    let (from, to) = (Path::new(WORKSPACE), Path::new(NEW_WORKSPACE));
    // Init containers run again after their node has been restarted.
    if fs::read_dir(to).at(to)?.next().is_some() {
        return Ok(());
    }
    fs::read_dir(from).at(from)?.try_for_each(|entry| {
        let name = entry.at(from)?.file_name();
        copy_tree(None, &from.join(&name), &to.join(name))
    })
}

fn copy_tree(call: Option<&Call>, from: &Path, to: &Path) -> Result<()> {
    let (mut directories, mut first_names) = (Vec::new(), HashMap::<_, PathBuf>::new());
    let copy = |from: &Path, info: FileInfo| {
        let to = under(to, &info.name);
        if let Some(first) = info.shared_inode.and_then(|inode| first_names.get(&inode)) {
            fs::hard_link(first, &to).at(from)?;
        } else if info.kind == FileKind::Directory {
            DirBuilder::new().mode(0o700).create(&to).at(from)?;
            directories.push((from.to_owned(), to, info));
        } else {
            copy_leaf(call, from, &to, &info)?;
            copy_status(&info, &to).at(from)?;
            first_names.extend(info.shared_inode.map(|inode| (inode, to)));
        }
        Ok(true)
    };
    walk(call, from, copy, |_, fault| Err(fault))?;
    // Last, so that their modes and default ACLs do not bear on their entries.
    directories.iter().rev().try_for_each(|(from, to, info)| {
        let open = |path: &PathBuf| File::open(path.join("."));
        let copied = open(from).and_then(|old| attributes::copy_xattrs(&old, &open(to)?));
        copied.and_then(|()| copy_status(info, to)).at(from)
    })
}

fn copy_leaf(call: Option<&Call>, from: &Path, to: &Path, info: &FileInfo) -> Result<()> {
    if let Some(target) = &info.target {
        return symlink(OsStr::from_bytes(target), to).at(from);
    } else if info.kind == FileKind::Fifo {
        return sys::make_fifo(to).at(from);
    }
    let (old, info) = read::open(from)?;
    let new = OpenOptions::new().write(true).create_new(true).mode(0o600).open(to).at(from)?;
    for block in blocks_of((&old).take(info.size)) {
        call.map_or(Ok(()), Call::check)?;
        if let Item::Block { index, pages, bytes } = block.at(from)? {
            write_block(&new, index, pages, &bytes).at(from)?;
        }
    }
    new.set_len(info.size).and_then(|()| attributes::copy_xattrs(&old, &new)).at(from)?;
    sys::close(new).at(from)
}

/// Copies the owner, the mode and the time. A file that the user cannot give away stays theirs.
fn copy_status(old: &FileInfo, new: &Path) -> io::Result<()> {
    match lchown(new, Some(old.uid), Some(old.gid)) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {}
        given => given?,
    }
    Attributes::from(old).for_copy((old.uid, old.gid), &fs::symlink_metadata(new)?).set_at(new)
}

//! Moves a file or a directory, across filesystems too, as `mv` does.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File, Metadata, OpenOptions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{
    DirBuilderExt, FileExt, FileTypeExt, MetadataExt, OpenOptionsExt, lchown, symlink,
};
use std::path::{Path, PathBuf};

use super::attributes::{self, Attributes};
use super::paths::{c_path, make_parents};
use super::temporary::Temporary;
use super::{read, remove};
use crate::program::call::Call;
use crate::program::fault::{Context, Result};
use crate::program::users::User;
use crate::program::{Guest, sys};
use crate::protocol::{CHUNK, Time};

pub fn relocate(guest: &Guest, call: &Call, user: &User, from: &Path, to: &Path) -> Result<()> {
    let moving = format!("moving {from:?} to {to:?}");
    make_parents(to)?;
    match fs::rename(from, to) {
        Err(error) if error.kind() == ErrorKind::CrossesDevices && !to.starts_with(from) => {}
        renamed => return renamed.context(moving),
    }
    remove::spare_roots(from)?;
    let copy = Temporary::beside(guest, to)?;
    let moved =
        copy_tree(call, from, &copy.path).and_then(|()| fs::rename(&copy.path, to).context(moving));
    if moved.is_err() && copy.path.symlink_metadata().is_ok_and(|partial| partial.is_dir()) {
        remove::clear(user, &copy.path)?;
        fs::remove_dir(&copy.path).at(&copy.path)?;
    }
    moved.and_then(|()| remove::remove(from, true))
}

fn copy_tree(call: &Call, from: &Path, to: &Path) -> Result<()> {
    let mut pending = vec![(from.to_owned(), to.to_owned())];
    let (mut directories, mut first_names) = (Vec::new(), HashMap::<_, PathBuf>::new());
    while let Some((from, to)) = pending.pop() {
        call.check()?;
        let metadata = fs::symlink_metadata(&from).at(&from)?;
        let inode = (metadata.dev(), metadata.ino());
        if let Some(first) = first_names.get(&inode) {
            fs::hard_link(first, &to).at(&from)?;
        } else if metadata.is_dir() {
            DirBuilder::new().mode(0o700).create(&to).at(&from)?;
            for entry in fs::read_dir(&from).at(&from)? {
                let name = entry.at(&from)?.file_name();
                pending.push((from.join(&name), to.join(&name)));
            }
            directories.push((from, to, metadata));
        } else {
            copy_leaf(call, &from, &to, &metadata)?;
            copy_status(&metadata, &to).at(&from)?;
            first_names.extend((metadata.nlink() > 1).then_some((inode, to)));
        }
    }
    // Last, so that their modes and default ACLs do not bear on their entries.
    directories.iter().rev().try_for_each(|(from, to, metadata)| {
        let open = |path: &PathBuf| File::open(path.join("."));
        let copied = open(from).and_then(|old| attributes::copy_xattrs(&old, &open(to)?));
        copied.and_then(|()| copy_status(metadata, to)).at(from)
    })
}

fn copy_leaf(call: &Call, from: &Path, to: &Path, metadata: &Metadata) -> Result<()> {
    if metadata.is_symlink() {
        return fs::read_link(from).and_then(|target| symlink(target, to)).at(from);
    } else if metadata.file_type().is_fifo() {
        return c_path(to).and_then(|to| sys::make_fifo(&to)).at(from);
    }
    let (old, info) = read::open(from)?;
    let new = OpenOptions::new().write(true).create_new(true).mode(0o600).open(to).at(from)?;
    let mut bytes = Vec::with_capacity(CHUNK);
    for offset in (0..info.size).step_by(CHUNK) {
        call.check()?;
        bytes.clear();
        (&old).take(CHUNK as u64).read_to_end(&mut bytes).at(from)?;
        // Zeros that are not written become holes.
        if bytes.iter().any(|byte| *byte != 0) {
            new.write_all_at(&bytes, offset).at(from)?;
        }
    }
    new.set_len(info.size).and_then(|()| attributes::copy_xattrs(&old, &new)).at(from)?;
    sys::close(new).at(from)
}

/// The owner, the mode and the time. A file that the user cannot give away stays theirs.
fn copy_status(old: &Metadata, new: &Path) -> io::Result<()> {
    match lchown(new, Some(old.uid()), Some(old.gid())) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {}
        given => given?,
    }
    let attributes = Attributes {
        mode: (!old.is_symlink()).then_some(old.mode() & 0o7777),
        modified: Some(Time { seconds: old.mtime(), nanos: old.mtime_nsec() as u32 }),
    };
    attributes.for_copy((old.uid(), old.gid()), &fs::symlink_metadata(new)?).set_at(new)
}

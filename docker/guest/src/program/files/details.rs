//! What `ls -l` and `getfattr` would say of a file, and the setting of its attributes.

use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::paths::under;
use super::{read, walk};
use crate::program::call::Call;
use crate::program::fault::{Context, Result};
use crate::program::sys::{Xattrs, c_path};
use crate::program::users::Names;
use crate::protocol::{Attributes, FileDetails, FileInfo, FileKind, Output};

/// Of one file's attributes. With this, a message of [`BATCH`] files fits in a frame.
const MAX_ATTRIBUTE_BYTES: usize = 16 << 10;
const BATCH: usize = 32;

pub fn describe(call: &Call, path: &Path, depth: u32) -> Result<()> {
    let names = Names::read();
    let send = |files: Vec<FileInfo>| {
        let details = |file: &FileInfo| details(&names, under(path, &file.name), file.clone());
        files.chunks(BATCH).try_for_each(|some| {
            call.hold_back(Output::Details { files: some.iter().map(details).collect() })?;
            if files.len() > 1 { call.flush() } else { Ok(()) }
        })
    };
    match depth {
        0 => send(vec![FileInfo { name: Vec::new(), ..read::describe(path)? }]),
        _ => walk::entries(call, path, depth, &[], send),
    }
}

/// What the user may not read, or has gone meanwhile, is left out.
fn details(names: &Names, path: PathBuf, file: FileInfo) -> FileDetails {
    let real = file.target.as_ref().and_then(|_| fs::canonicalize(&path).ok());
    let real = real.and_then(|real| {
        Some((
            FileKind::of_mode(fs::metadata(&real).ok()?.mode()),
            real.into_os_string().into_vec(),
        ))
    });
    let (mut attributes, mut room) = (Vec::new(), MAX_ATTRIBUTE_BYTES);
    if let Ok(path) = c_path(&path) {
        let xattrs = Xattrs::Named(&path);
        for name in xattrs.names().unwrap_or_default() {
            let Some((key, Ok(Some(value)))) =
                name.strip_prefix(b"user.").map(|key| (key, xattrs.get(&name)))
            else {
                continue;
            };
            if let Some(left) = room.checked_sub(name.len() + value.len()) {
                attributes.push((key.to_vec(), value));
                room = left;
            }
        }
    }
    let (owner, group) = names.of(file.uid, file.gid);
    let name = path.components().collect::<PathBuf>().into_os_string().into_vec();
    FileDetails { file: FileInfo { name, ..file }, owner, group, real, attributes }
}

pub fn set_attributes(path: &Path, Attributes { prefix, values }: &Attributes) -> Result<()> {
    let (name, prefix) = (c_path(path).at(path)?, format!("user.{prefix}"));
    let xattrs = Xattrs::Named(&name);
    for old in xattrs.names().at(path)?.iter().filter(|old| old.starts_with(prefix.as_bytes())) {
        xattrs.remove(old).at(path)?;
    }
    values.iter().try_for_each(|(key, value)| {
        let set = xattrs.set(format!("{prefix}{key}").as_bytes(), value.as_bytes());
        set.context(format_args!("{path:?} was written, but not its attribute {key:?}"))
    })
}

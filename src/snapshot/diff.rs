//! Compares two snapshots, reading only the directories that differ.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use holdover_guest::protocol::WORKSPACE;

use super::Reader;
use super::tree::{Directory, Entries, Node, Root};
use crate::Result;

/// One path that differs between two snapshots.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Change {
    /// Its absolute path in the sandbox.
    pub path: PathBuf,
    /// How it differs.
    pub kind: ChangeKind,
    /// Whether it is a directory, or was one if it is gone.
    pub is_directory: bool,
}

/// How a path differs.
///
/// A snapshot does not list the inside of an image's directory until something in it changes. So
/// the first change there shows an edited file as added, and a deletion as a modified directory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ChangeKind {
    /// Only the later snapshot has it.
    Added,
    /// Its content, type, owner, mode or attributes differ, or a file's mtime does.
    Modified,
    /// Only the earlier snapshot has it.
    Removed,
}

pub fn diff(
    reader: &mut Reader,
    from: &Root,
    to: &Root,
    found: &mut impl FnMut(Change),
) -> Result<()> {
    for (path, from, to) in
        [("/", from.system(), to.system()), (WORKSPACE, from.workspace(), to.workspace())]
    {
        children(
            reader,
            Path::new(path),
            from.and_then(Node::as_directory),
            to.and_then(Node::as_directory),
            found,
        )?;
    }
    Ok(())
}

/// How many files differ.
pub fn count_changes(reader: &mut Reader, from: &Root, to: &Root) -> Result<u64> {
    let mut count = 0;
    diff(reader, from, to, &mut |change| count += u64::from(!change.is_directory))?;
    Ok(count)
}

fn children(
    reader: &mut Reader,
    path: &Path,
    from: Option<&Directory>,
    to: Option<&Directory>,
    found: &mut impl FnMut(Change),
) -> Result<()> {
    if from.map(|directory| &directory.pages) == to.map(|directory| &directory.pages) {
        return Ok(());
    }
    let both_listed = from.is_some() && to.is_some();
    let mut entries = |directory: Option<&Directory>| {
        directory.map_or(Ok(Entries::new()), |directory| reader.entries(directory))
    };
    let (from, to) = (entries(from)?, entries(to)?);
    for name in from.keys().chain(to.keys()).collect::<BTreeSet<_>>() {
        let (old, new) = (from.get(name), to.get(name));
        if old == new {
            continue;
        }
        let path = path.join(OsStr::from_bytes(name));
        let kind = match (old, new) {
            (Some(Node::Inherited), None) | (None, Some(Node::Inherited)) if !both_listed => None,
            (None, _) => Some(ChangeKind::Added),
            (_, None) => Some(ChangeKind::Removed),
            (Some(Node::Directory(old)), Some(Node::Directory(new))) => {
                let attributes = |directory: &Directory| {
                    (
                        directory.meta.mode,
                        directory.meta.uid,
                        directory.meta.gid,
                        directory.meta.xattrs.clone(),
                    )
                };
                (attributes(old) != attributes(new)).then_some(ChangeKind::Modified)
            }
            _ => Some(ChangeKind::Modified),
        };
        let (old, is_directory) =
            (old.and_then(Node::as_directory), new.or(old).and_then(Node::as_directory).is_some());
        if let Some(kind) = kind {
            found(Change { path: path.clone(), kind, is_directory });
        }
        children(reader, &path, old, new.and_then(Node::as_directory), found)?;
    }
    Ok(())
}

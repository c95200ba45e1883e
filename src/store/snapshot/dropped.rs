//! Finds the files outside the workspace that one tree stores and another does not.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::tree::Directory;
use super::{Node, Reader, Root};
use crate::model::{Error, Result};

/// Tells `found` of each file of `from` that `to` lacks, or has with other content.
pub fn dropped_files(
    reader: &mut Reader,
    from: &Root,
    to: &Root,
    found: &mut dyn FnMut(PathBuf),
) -> Result<()> {
    let [from, to] = [from, to].map(|root| root.system().and_then(Node::as_directory));
    from.map_or(Ok(()), |from| compare(reader, Path::new("/"), from, to, found))
}

/// Tells `found` of each of the snapshot's files at `path` or below it.
pub fn files_at(
    reader: &mut Reader,
    root: &Root,
    path: &Path,
    found: &mut dyn FnMut(PathBuf),
) -> Result<()> {
    match super::browse::find(reader, root, path) {
        Ok((path, Node::Directory(folder))) => return compare(reader, &path, &folder, None, found),
        Ok((path, Node::Leaf(_))) => found(path),
        Ok((_, Node::Inherited)) | Err(Error::File { .. }) => {}
        Err(error) => return Err(error),
    }
    Ok(())
}

fn compare(
    reader: &mut Reader,
    path: &Path,
    from: &Directory,
    to: Option<&Directory>,
    found: &mut dyn FnMut(PathBuf),
) -> Result<()> {
    let kept = to.map(|to| reader.entries(to)).transpose()?.unwrap_or_default();
    for (name, node) in reader.entries(from)? {
        let path = path.join(OsStr::from_bytes(&name));
        match (&node, kept.get(&name)) {
            (Node::Inherited, _) => {}
            (Node::Directory(from), to) => {
                compare(reader, &path, from, to.and_then(Node::as_directory), found)?
            }
            (Node::Leaf(from), Some(Node::Leaf(to))) if from.content == to.content => {}
            (Node::Leaf(_), _) => found(path),
        }
    }
    Ok(())
}

//! Lists, reads and exports a snapshot's files, with no container.

use std::ffi::OsStr;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use holdover_guest::protocol::{self, BLOCK, FileKind, WORKSPACE, WORKSPACE_ROOT};

use super::Reader;
use super::tree::{Content, Directory, Entries, Leaf, Meta, Node, Root};
use crate::archive::{self, Entry, EntryKind};
use crate::{Error, FileErrorKind, FileInfo, Result};

const MAX_SYMLINKS: usize = 40;

fn file_error(kind: FileErrorKind, path: &Path, what: &str) -> Error {
    Error::File { kind, message: format!("{path:?} {what}") }
}

/// What a directory holds. `/` holds the workspace, beside the differences from the image.
fn entries(
    reader: &mut Reader,
    root: &Root,
    path: &Path,
    directory: &Directory,
) -> Result<Entries> {
    let mut entries = reader.entries(directory)?;
    if path == Path::new("/") {
        entries
            .extend(root.workspace().map(|workspace| (WORKSPACE_ROOT.to_vec(), workspace.clone())));
    }
    entries.retain(|_, node| *node != Node::Inherited);
    Ok(entries)
}

/// Follows a path and its symlinks within the snapshot. Gives the real path and what is there.
pub fn find(reader: &mut Reader, root: &Root, path: &Path) -> Result<(PathBuf, Node)> {
    let empty = || {
        Node::Directory(Directory {
            meta: Meta { mode: 0o755, ..Meta::default() },
            pages: Vec::new(),
            totals: root.totals(),
        })
    };
    let path = Path::new(WORKSPACE).join(path);
    let steps = |path: &Path| {
        path.components().rev().map(|step| PathBuf::from(step.as_os_str())).collect::<Vec<_>>()
    };
    let mut trail = vec![(PathBuf::from("/"), root.system().cloned().unwrap_or_else(empty))];
    let (mut pending, mut symlinks) = (steps(&path), 0);
    while let Some(step) = pending.pop() {
        let (here, node) = &trail[trail.len() - 1];
        let directory = node
            .as_directory()
            .ok_or_else(|| file_error(FileErrorKind::WrongKind, here, "is not a directory"))?;
        match step.components().next() {
            Some(Component::RootDir) => trail.truncate(1),
            Some(Component::ParentDir) => trail.truncate((trail.len() - 1).max(1)),
            Some(Component::Normal(name)) => {
                match entries(reader, root, here, directory)?.remove(name.as_bytes()) {
                    Some(Node::Leaf(Leaf { content: Content::Symlink(target), .. }))
                        if symlinks < MAX_SYMLINKS =>
                    {
                        symlinks += 1;
                        pending.extend(steps(Path::new(OsStr::from_bytes(&target))));
                    }
                    Some(node) => trail.push((here.join(name), node)),
                    None => {
                        return Err(file_error(
                            FileErrorKind::NotFound,
                            &path,
                            "is not in the snapshot, which leaves out what the image supplies",
                        ));
                    }
                }
            }
            _ => {}
        }
    }
    Ok(trail.swap_remove(trail.len() - 1))
}

pub fn list(reader: &mut Reader, root: &Root, path: &Path) -> Result<Vec<FileInfo>> {
    let (path, node) = find(reader, root, path)?;
    let directory = node
        .as_directory()
        .ok_or_else(|| file_error(FileErrorKind::WrongKind, &path, "is not a directory"))?;
    Ok(entries(reader, root, &path, directory)?
        .into_iter()
        .filter_map(|(name, node)| describe(name, node))
        .collect())
}

fn describe(name: Vec<u8>, node: Node) -> Option<FileInfo> {
    let (meta, kind, size, target) = match node {
        Node::Inherited => return None,
        Node::Directory(directory) => (directory.meta, FileKind::Directory, 0, None),
        Node::Leaf(Leaf { meta, content: Content::File { size, .. }, .. }) => {
            (meta, FileKind::File, size, None)
        }
        Node::Leaf(Leaf { meta, content: Content::Symlink(target), .. }) => {
            (meta, FileKind::Symlink, target.len() as u64, Some(target))
        }
        Node::Leaf(Leaf { meta, content: Content::Fifo, .. }) => (meta, FileKind::Other, 0, None),
    };
    Some(
        protocol::FileInfo {
            name,
            kind,
            size,
            mode: meta.mode,
            uid: meta.uid,
            gid: meta.gid,
            modified: meta.modified(),
            target,
            ..Default::default()
        }
        .into(),
    )
}

/// Writes a file's content. Any other kind of entry has none.
pub fn read_file(reader: &mut Reader, node: &Node, out: &mut impl Write) -> Result<()> {
    let Node::Leaf(Leaf { content: Content::File { size, blocks, .. }, .. }) = node else {
        return Ok(());
    };
    let zeros =
        |out: &mut _, count| io::copy(&mut io::repeat(0).take(count), out).map_err(Error::from_io);
    let mut position = 0;
    for block in reader.blocks(blocks)? {
        let bytes = reader.block(&block, *size)?;
        let start = block.index * BLOCK as u64;
        zeros(out, start.saturating_sub(position))?;
        out.write_all(&bytes).map_err(Error::from_io)?;
        position = start + bytes.len() as u64;
    }
    zeros(out, size - position).map(drop)
}

/// Writes the directory at `top` as a tar.
pub fn export(
    reader: &mut Reader,
    root: &Root,
    top: &Path,
    node: Node,
    out: impl Write,
) -> Result<()> {
    let mut export = Export { reader, root, top, tar: archive::Writer::new(out) };
    export.node(top, node)?;
    export.tar.finish()
}

struct Export<'a, 'r, W: Write> {
    reader: &'a mut Reader<'r>,
    root: &'a Root,
    top: &'a Path,
    tar: archive::Writer<W>,
}

impl<W: Write> Export<'_, '_, W> {
    fn node(&mut self, path: &Path, node: Node) -> Result<()> {
        let relative = |path: &Path| path.strip_prefix(self.top).ok().map(Path::to_owned);
        let entry = |meta: &Meta, kind| Entry {
            path: relative(path).unwrap_or_default(),
            meta: meta.clone().into(),
            kind,
        };
        match &node {
            Node::Inherited => Ok(()),
            Node::Directory(directory) => {
                self.tar.add(&entry(&directory.meta, EntryKind::Directory), |_| Ok(()))?;
                let entries = entries(self.reader, self.root, path, directory)?;
                entries.into_iter().try_for_each(|(name, node)| {
                    self.node(&path.join(OsStr::from_bytes(&name)), node)
                })
            }
            Node::Leaf(leaf) => {
                // A link to a file outside what is exported becomes a copy.
                let kind = match (
                    leaf.link
                        .as_ref()
                        .and_then(|first| relative(Path::new(OsStr::from_bytes(first)))),
                    &leaf.content,
                ) {
                    (Some(first), _) => EntryKind::HardLink(first),
                    (None, Content::File { size, .. }) => EntryKind::File { size: *size },
                    (None, Content::Symlink(target)) => EntryKind::Symlink(target.clone()),
                    (None, Content::Fifo) => EntryKind::Fifo,
                };
                let entry = entry(&leaf.meta, kind);
                self.tar.add(&entry, |out| read_file(self.reader, &node, out))
            }
        }
    }
}

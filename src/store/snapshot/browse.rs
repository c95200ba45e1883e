//! Lists, reads and exports a snapshot's files, with no container.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use holdover_guest::protocol::{self, BLOCK, FileKind, WORKSPACE, WORKSPACE_ROOT, data_runs};

use super::Reader;
use super::tree::{Block, Content, Directory, Entries, Leaf, Meta, Node, Root, block_length};
use crate::model::{Error, FileErrorKind, FileInfo, Result};
use crate::store::archive::{self, Entry, EntryKind};

const MAX_SYMLINKS: usize = 40;

/// Fewer holes than this are exported as zeros, since not every tar reads sparse files.
const SPARSE_EXPORT_HOLES: u64 = 16 << 20;

fn file_error(kind: FileErrorKind, path: &Path, what: &str) -> Error {
    Error::File { kind, message: format!("{path:?} {what}") }
}

fn directory<'n>(path: &Path, node: &'n Node) -> Result<&'n Directory> {
    node.as_directory()
        .ok_or_else(|| file_error(FileErrorKind::WrongKind, path, "is not a directory"))
}

/// What the directory at `path` holds. `/` holds the workspace, beside the changes to the image.
fn entries(reader: &mut Reader, root: &Root, path: &Path, node: &Node) -> Result<Entries> {
    let mut entries = reader.entries(directory(path, node)?)?;
    if let Some(workspace) = root.workspace().filter(|_| path == Path::new("/")) {
        entries.insert(WORKSPACE_ROOT.to_vec(), workspace.clone());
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
        let directory = directory(here, node)?;
        let mut entry = |name: &[u8]| match (trail.len(), name) {
            (1, WORKSPACE_ROOT) => Ok(root.workspace().cloned()),
            _ => reader.entry(directory, name),
        };
        match step.components().next() {
            Some(Component::RootDir) => trail.truncate(1),
            Some(Component::ParentDir) => trail.truncate((trail.len() - 1).max(1)),
            Some(Component::Normal(name)) => match entry(name.as_bytes())? {
                Some(Node::Leaf(Leaf { content: Content::Symlink(target), .. }))
                    if symlinks < MAX_SYMLINKS =>
                {
                    symlinks += 1;
                    pending.extend(steps(Path::new(OsStr::from_bytes(&target))));
                }
                Some(node) if node != Node::Inherited => trail.push((here.join(name), node)),
                _ => {
                    let why = "is not in the snapshot, which leaves out what the image supplies";
                    return Err(file_error(FileErrorKind::NotFound, &path, why));
                }
            },
            _ => {}
        }
    }
    Ok(trail.swap_remove(trail.len() - 1))
}

pub fn list(reader: &mut Reader, root: &Root, path: &Path) -> Result<Vec<FileInfo>> {
    let (path, node) = find(reader, root, path)?;
    let entries = entries(reader, root, &path, &node)?;
    Ok(entries.into_iter().filter_map(|(name, node)| describe(name, node)).collect())
}

fn describe(name: Vec<u8>, node: Node) -> Option<FileInfo> {
    let (meta, content) = match node {
        Node::Inherited => return None,
        Node::Directory(directory) => (directory.meta, None),
        Node::Leaf(leaf) => (leaf.meta, Some(leaf.content)),
    };
    let (kind, size, target) = match content {
        None => (FileKind::Directory, 0, None),
        Some(Content::File { size, .. }) => (FileKind::File, size, None),
        Some(Content::Symlink(target)) => (FileKind::Symlink, target.len() as u64, Some(target)),
        Some(Content::Fifo) => (FileKind::Fifo, 0, None),
    };
    let protocol::Meta { mode, uid, gid, modified, .. } = meta.into();
    let info = protocol::FileInfo {
        name,
        kind,
        size,
        mode,
        uid,
        gid,
        modified,
        target,
        shared_inode: None,
    };
    Some(info.into())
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
    let mut export =
        Export { reader, root, top, tar: archive::Writer::new(out), stand_ins: HashMap::new() };
    export.node(top, node)?;
    export.tar.finish()
}

struct Export<'a, 'r, W: Write> {
    reader: &'a mut Reader<'r>,
    root: &'a Root,
    top: &'a Path,
    tar: archive::Writer<W>,
    /// For each file whose first name is outside the export, its first name inside.
    stand_ins: HashMap<Vec<u8>, PathBuf>,
}

impl<W: Write> Export<'_, '_, W> {
    fn relative(&self, path: &Path) -> Option<PathBuf> {
        path.strip_prefix(self.top).ok().map(Path::to_owned)
    }

    fn entry(&self, path: &Path, meta: &Meta, kind: EntryKind) -> Entry {
        Entry { path: self.relative(path).unwrap_or_default(), meta: meta.clone().into(), kind }
    }

    fn node(&mut self, path: &Path, node: Node) -> Result<()> {
        let leaf = match &node {
            Node::Inherited => return Ok(()),
            Node::Directory(directory) => {
                self.tar
                    .add(&self.entry(path, &directory.meta, EntryKind::Directory), |_| Ok(()))?;
                let mut entries = entries(self.reader, self.root, path, &node)?.into_iter();
                return entries.try_for_each(|(name, node)| {
                    self.node(&path.join(OsStr::from_bytes(&name)), node)
                });
            }
            Node::Leaf(leaf) => leaf,
        };
        let kind = match (self.earlier_name(path, leaf), &leaf.content) {
            (Some(first), _) => EntryKind::HardLink(first),
            (None, Content::File { size, .. }) => EntryKind::File { size: *size },
            (None, Content::Symlink(target)) => EntryKind::Symlink(target.clone()),
            (None, Content::Fifo) => EntryKind::Fifo,
        };
        let entry = self.entry(path, &leaf.meta, kind);
        if let (EntryKind::File { size }, Content::File { blocks, .. }) =
            (&entry.kind, &leaf.content)
            && *size >= SPARSE_EXPORT_HOLES
        {
            let blocks = self.reader.blocks(blocks)?;
            if let Some(runs) = sparse_map(*size, &blocks) {
                let content = |out: &mut W| write_data(self.reader, *size, &blocks, out);
                return self.tar.add_sparse(&entry, *size, &runs, content);
            }
        }
        self.tar.add(&entry, |out| read_file(self.reader, &node, out))
    }

    /// The name under which the archive already has this file.
    fn earlier_name(&mut self, path: &Path, leaf: &Leaf) -> Option<PathBuf> {
        let first = leaf.link.as_ref()?;
        let earlier = self.relative(Path::new(OsStr::from_bytes(first)));
        let earlier = earlier.or_else(|| self.stand_ins.get(first).cloned());
        if earlier.is_none() {
            self.stand_ins.insert(first.clone(), self.relative(path)?);
        }
        earlier
    }
}

/// Where a file's data is, if it is best exported as a sparse file.
fn sparse_map(size: u64, blocks: &[Block]) -> Option<Vec<Range<u64>>> {
    let mut runs: Vec<Range<u64>> = Vec::new();
    for block in blocks {
        for run in data_runs(block.pages, block_length(size, block.index)?) {
            let [start, end] =
                [run.start, run.end].map(|at| block.index * BLOCK as u64 + at as u64);
            match runs.last_mut() {
                Some(last) if last.end == start => last.end = end,
                _ => runs.push(start..end),
            }
        }
    }
    let holes = size.saturating_sub(runs.iter().map(|run| run.end - run.start).sum());
    (holes >= SPARSE_EXPORT_HOLES && runs.len() < archive::MAX_SPARSE_RUNS).then_some(runs)
}

/// Writes a file without its holes.
fn write_data(
    reader: &mut Reader,
    size: u64,
    blocks: &[Block],
    out: &mut impl Write,
) -> Result<()> {
    blocks.iter().try_for_each(|block| {
        let bytes = reader.block(block, size)?;
        data_runs(block.pages, bytes.len())
            .try_for_each(|run| out.write_all(&bytes[run]))
            .map_err(Error::from_io)
    })
}

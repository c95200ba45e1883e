//! Turns a tar into a workspace tree.

use std::collections::{BTreeMap, HashMap};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::rc::Rc;
use std::time::SystemTime;

use holdover_guest::protocol::{self, BLOCK, Limits, WORKSPACE, pages_with_data};

use super::Writer;
use super::tree::{Block, Content, Entries, Leaf, Meta, Node};
use crate::archive::{self, Entry, EntryKind, Piece};
use crate::{Error, Result};

/// A tar lists its entries in any order, so the tree is gathered before it is stored.
enum Draft {
    Directory(Meta, BTreeMap<Vec<u8>, Draft>),
    /// Hard links share one.
    Leaf(Rc<Leaf>),
}

pub fn import(writer: &mut Writer, tar: impl Read, limits: Limits) -> Result<Node> {
    let implied: Meta =
        protocol::Meta { mode: 0o755, modified: SystemTime::now().into(), ..Default::default() }
            .into();
    let mut import = Import {
        writer,
        limits,
        entries: 0,
        bytes: 0,
        root: Draft::Directory(implied.clone(), BTreeMap::new()),
        implied,
    };
    let mut tar = archive::Reader::new(tar)?;
    while let Some(entry) = tar.next_entry()? {
        import.add(entry, &mut tar)?;
    }
    store(import.writer, import.root, WORKSPACE.as_bytes(), &mut HashMap::new())
}

struct Import<'a, 'w> {
    writer: &'a mut Writer<'w>,
    limits: Limits,
    entries: u64,
    bytes: u64,
    root: Draft,
    /// For directories that the tar does not list.
    implied: Meta,
}

fn refused(path: &Path, why: &str) -> Error {
    Error::InvalidRequest(format!("the archive's entry {path:?} {why}"))
}

impl Import<'_, '_> {
    fn add(
        &mut self,
        Entry { path, meta, kind }: Entry,
        tar: &mut archive::Reader<impl Read>,
    ) -> Result<()> {
        if path.iter().count() > self.limits.depth as usize {
            return Err(refused(&path, "is nested deeper than `max_snapshot_depth`"));
        }
        let leaf =
            |content| Draft::Leaf(Rc::new(Leaf { meta: meta.clone().into(), link: None, content }));
        let draft = match kind {
            EntryKind::Directory => Draft::Directory(meta.clone().into(), BTreeMap::new()),
            EntryKind::File { size } => leaf(self.content(&path, size, tar)?),
            EntryKind::Symlink(target) => leaf(Content::Symlink(target)),
            EntryKind::Fifo => leaf(Content::Fifo),
            EntryKind::HardLink(first) => match self.slot(&first)? {
                Draft::Leaf(first) => Draft::Leaf(first.clone()),
                Draft::Directory(..) => {
                    return Err(refused(&path, "is a hard link to no earlier file"));
                }
            },
        };
        match (self.slot(&path)?, draft) {
            (Draft::Directory(old, _), Draft::Directory(new, _)) => *old = new,
            (Draft::Directory(_, children), _)
                if !children.is_empty() || path.as_os_str().is_empty() =>
            {
                return Err(refused(&path, "would replace a directory"));
            }
            (slot, draft) => *slot = draft,
        }
        Ok(())
    }

    /// What is at `path`, which is made a directory if it is new.
    fn slot(&mut self, path: &Path) -> Result<&mut Draft> {
        let mut here = &mut self.root;
        for name in path {
            let Draft::Directory(_, children) = here else {
                return Err(refused(
                    path,
                    "leads through a symlink or a file, and so could escape the root",
                ));
            };
            self.entries += u64::from(!children.contains_key(name.as_bytes()));
            if self.entries > self.limits.entries {
                return Err(refused(path, "is one more than `max_snapshot_entries` allows"));
            }
            here = children
                .entry(name.as_bytes().to_vec())
                .or_insert_with(|| Draft::Directory(self.implied.clone(), BTreeMap::new()));
        }
        Ok(here)
    }

    fn content(
        &mut self,
        path: &Path,
        size: u64,
        tar: &mut archive::Reader<impl Read>,
    ) -> Result<Content> {
        let mut blocks = Vec::new();
        let mut open: Option<(u64, Vec<u8>)> = None;
        while let Some(Piece { offset, bytes }) = tar.next_piece()? {
            self.bytes += bytes.len() as u64;
            if self.bytes > self.limits.bytes {
                return Err(refused(path, "takes the archive past `max_snapshot_bytes`"));
            }
            let (index, within) = (offset / BLOCK as u64, (offset % BLOCK as u64) as usize);
            if let Some(full) = open.take_if(|(open, _)| *open != index) {
                blocks.extend(self.block(full)?);
            }
            let (_, block) = open.get_or_insert_with(|| {
                (index, vec![0; (size - index * BLOCK as u64).min(BLOCK as u64) as usize])
            });
            block[within..within + bytes.len()].copy_from_slice(&bytes);
        }
        blocks.extend(open.map(|last| self.block(last)).transpose()?.flatten());
        self.writer.put_file(size, blocks)
    }

    /// Most tars write holes as zeros, so pages of zeros become holes again.
    fn block(&mut self, (index, bytes): (u64, Vec<u8>)) -> Result<Option<Block>> {
        let pages = pages_with_data(&bytes);
        (pages != 0).then(|| Ok(Block { index, pages, id: self.writer.put(&bytes)? })).transpose()
    }
}

fn store(
    writer: &mut Writer,
    draft: Draft,
    path: &[u8],
    first_names: &mut HashMap<*const Leaf, Vec<u8>>,
) -> Result<Node> {
    match draft {
        Draft::Leaf(leaf) => {
            let link = first_names.get(&Rc::as_ptr(&leaf)).cloned();
            if link.is_none() && Rc::strong_count(&leaf) > 1 {
                first_names.insert(Rc::as_ptr(&leaf), path.to_vec());
            }
            Ok(Node::Leaf(Leaf { link, ..Rc::unwrap_or_clone(leaf) }))
        }
        Draft::Directory(meta, children) => {
            let mut entries = Entries::new();
            for (name, child) in children {
                let node = store(writer, child, &[path, b"/", &name].concat(), first_names)?;
                entries.insert(name, node);
            }
            writer.put_directory(meta, &entries)
        }
    }
}

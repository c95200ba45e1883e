//! Turns a tar into a workspace tree.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::rc::Rc;
use std::time::SystemTime;

use holdover_guest::protocol::{self, BLOCK, Limits, WORKSPACE, is_mark, pages_with_data};

use super::Writer;
use super::builder::{max_metadata, xattr_bytes};
use super::tree::{Block, Content, Entries, Leaf, Meta, Node};
use crate::model::Result;
use crate::store::archive::{self, Entry, EntryKind, Piece, refused};

/// The largest file that ext4 holds. A sparse one takes no room in a tar, and must still restore.
const MAX_FILE_SIZE: u64 = (1 << 44) - 4096;

/// Linux's own bounds on an extended attribute, and on the list of a file's.
const MAX_XATTR_NAME: usize = 255;
const MAX_XATTR_BYTES: usize = 64 << 10;

/// A tar lists its entries in any order, so the tree is gathered before it is stored.
enum Draft {
    Directory(Meta, BTreeMap<Vec<u8>, Draft>),
    /// Hard links share one.
    Leaf(Rc<Leaf>),
}

/// The workspace itself belongs to whoever packed the archive, as its first entry does. A restore
/// gives that owner's files to the sandbox's user.
pub fn import(writer: &mut Writer, tar: impl Read, limits: Limits) -> Result<Node> {
    let mut tar = archive::Reader::new(tar)?;
    let mut next = tar.next_entry()?;
    let (uid, gid) = next.as_ref().map_or((0, 0), |first| (first.meta.uid, first.meta.gid));
    let modified = SystemTime::now().into();
    let implied: Meta =
        protocol::Meta { mode: 0o755, uid, gid, modified, xattrs: Vec::new() }.into();
    let mut import = Import {
        writer,
        limits,
        entries: 0,
        bytes: 0,
        metadata: 0,
        repository_owners: HashSet::new(),
        root: Draft::Directory(implied.clone(), BTreeMap::new()),
        implied,
    };
    while let Some(entry) = next {
        import.add(entry, &mut tar)?;
        next = tar.next_entry()?;
    }
    let Import { writer, mut root, repository_owners, .. } = import;
    let mut packer = (uid, gid);
    if let Draft::Directory(top, _) = &mut root {
        // Whatever folder was packed, the sandbox's user can write the workspace.
        top.mode |= 0o700;
        top.xattrs.retain(|(name, _)| !is_mark(name));
        packer = (top.uid, top.gid);
    }
    let mut finish = Finish { writer, packer, repository_owners, first_names: HashMap::new() };
    finish.store(root, WORKSPACE.as_bytes())
}

struct Import<'a, 'w> {
    writer: &'a mut Writer<'w>,
    limits: Limits,
    entries: u64,
    bytes: u64,
    metadata: u64,
    repository_owners: HashSet<u32>,
    root: Draft,
    /// For directories that the tar does not list.
    implied: Meta,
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
        if path.ends_with(".git") {
            self.repository_owners.insert(meta.uid);
        }
        self.check_size(&path, &meta, &kind)?;
        let leaf =
            |content| Draft::Leaf(Rc::new(Leaf { meta: meta.clone().into(), link: None, content }));
        let draft = match kind {
            EntryKind::Directory => Draft::Directory(meta.clone().into(), BTreeMap::new()),
            EntryKind::File { size } => leaf(self.content(&path, size, tar)?),
            EntryKind::Symlink(target) => leaf(Content::Symlink(target)),
            EntryKind::Fifo => leaf(Content::Fifo),
            EntryKind::HardLink(first) => match self.slot(&first)? {
                Draft::Leaf(first) => {
                    let first = first.clone();
                    self.count_metadata(&path, xattr_bytes(&first.meta.xattrs))?;
                    Draft::Leaf(first)
                }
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

    /// Refuses what no restore could write, or what would take too much memory.
    fn check_size(&mut self, path: &Path, meta: &protocol::Meta, kind: &EntryKind) -> Result<()> {
        let is_too_long = |(name, value): &(Vec<u8>, Vec<u8>)| {
            name.len() > MAX_XATTR_NAME || value.len() > MAX_XATTR_BYTES
        };
        let names: usize = meta.xattrs.iter().map(|(name, _)| name.len() + 1).sum();
        if names > MAX_XATTR_BYTES || meta.xattrs.iter().any(is_too_long) {
            return Err(refused(path, "has larger extended attributes than Linux allows"));
        }
        let target = match kind {
            EntryKind::File { size } if *size > MAX_FILE_SIZE => {
                return Err(refused(path, "is 16 TiB or larger, which a sandbox cannot hold"));
            }
            EntryKind::Symlink(target) => target.len(),
            EntryKind::HardLink(first) => first.as_os_str().len(),
            _ => 0,
        };
        self.count_metadata(path, target + xattr_bytes(&meta.xattrs))
    }

    fn count_metadata(&mut self, path: &Path, bytes: usize) -> Result<()> {
        self.metadata += bytes as u64;
        if self.metadata > max_metadata(self.limits) {
            return Err(refused(
                path,
                "takes its links and attributes past what `max_snapshot_entries` allows",
            ));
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

        while let Some(Piece { offset, bytes, stored }) = tar.next_piece()? {
            self.bytes += stored as u64;
            if self.bytes > self.limits.bytes {
                return Err(refused(path, "takes the archive past `max_snapshot_bytes`"));
            }
            // Most tars write holes as zeros, so pages of zeros become holes again.
            let (index, pages) = (offset / BLOCK as u64, pages_with_data(&bytes));
            if pages != 0 {
                blocks.push(Block { index, pages, id: self.writer.put(&bytes)? });
            }
        }
        self.writer.put_file(size, blocks)
    }
}

/// Stores a draft.
struct Finish<'a, 'w> {
    writer: &'a mut Writer<'w>,
    packer: (u32, u32),
    repository_owners: HashSet<u32>,
    first_names: HashMap<*const Leaf, Vec<u8>>,
}

impl Finish<'_, '_> {
    fn store(&mut self, draft: Draft, path: &[u8]) -> Result<Node> {
        match draft {
            Draft::Leaf(leaf) => {
                let link = self.first_names.get(&Rc::as_ptr(&leaf)).cloned();
                if link.is_none() && Rc::strong_count(&leaf) > 1 {
                    self.first_names.insert(Rc::as_ptr(&leaf), path.to_vec());
                }
                let Leaf { mut meta, content, .. } = Rc::unwrap_or_clone(leaf);
                if self.give_to_packer(&mut meta) {
                    meta.mode &= !protocol::Meta::SET_ID_BITS;
                }
                Ok(Node::Leaf(Leaf { meta, link, content }))
            }
            Draft::Directory(mut meta, children) => {
                let mut entries = Entries::new();
                for (name, child) in children {
                    let node = self.store(child, &[path, b"/", &name].concat())?;
                    entries.insert(name, node);
                }
                self.give_to_packer(&mut meta);
                self.writer.put_directory(meta, &entries)
            }
        }
    }

    /// Git refuses a repository that is another user's, even to root. Says whether the owner changed.
    fn give_to_packer(&self, meta: &mut Meta) -> bool {
        let is_given = meta.uid != self.packer.0 && self.repository_owners.contains(&meta.uid);
        if is_given {
            (meta.uid, meta.gid) = self.packer;
        }
        is_given
    }
}

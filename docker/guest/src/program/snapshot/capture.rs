//! Compares a scan with the one before, and sends the difference.

use std::cell::{Cell, OnceCell};
use std::collections::HashMap;
use std::ffi::CStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;

use super::blocks::{Block, BlockHasher, BlockHashes};
use super::holes::{DataReader, OpenLeaf};
use super::index::{self, Body, Node, component};
use super::xattrs;
use crate::program::call::Call;
use crate::program::fault::{Context, Result};
use crate::program::sys::{self, Dir, Stat, Xattrs};
use crate::protocol::{BLOCK, Batch, FileKind, Item, Leaf, Listing, Meta, Output, is_mark};

/// Sends how `new` differs from `old`, and fills in `new`'s block hashes and skipped attributes.
pub fn send_changes(
    call: &Call,
    hasher: &BlockHasher,
    data: &DataReader,
    old: &[Node],
    new: &mut [Node],
) -> Result<()> {
    let mut capture =
        Capture { call, hasher, data, batch: Batch::default(), shared: HashMap::new() };
    for root in new {
        capture.directory(None, index::find(old, &root.name), root)?;
    }
    call.send(Output::Items { items: capture.batch.finish() })
}

struct Capture<'a> {
    call: &'a Call,
    hasher: &'a BlockHasher,
    data: &'a DataReader<'a>,
    batch: Batch,
    /// The files with several names whose content has been sent, by device and inode.
    shared: HashMap<(u32, u64), Shared>,
}

struct Shared {
    id: u64,
    stat: Stat,
    hashes: Option<BlockHashes>,
}

/// A directory on the way down. It is opened and announced only once something in it has changed.
struct Place<'a> {
    parent: Option<&'a Place<'a>>,
    name: &'a CStr,
    stat: Stat,
    listing: Listing,
    /// Set once its `Enter` has been sent.
    dir: OnceCell<Dir>,
    skipped_xattrs: Cell<u16>,
}

impl Place<'_> {
    fn path(&self) -> PathBuf {
        match self.parent {
            Some(parent) => parent.path().join(component(self.name)),
            None => index::root_path(self.name).1.to_owned(),
        }
    }
}

impl Capture<'_> {
    fn push(&mut self, item: Item) -> Result<()> {
        self.batch.push(item).map_or(Ok(()), |items| self.call.send(Output::Items { items }))
    }

    /// Opens a directory and sends its `Enter`, and those of its parents, unless that is done.
    fn announce<'p>(&mut self, place: &'p Place) -> Result<&'p Dir> {
        if let Some(dir) = place.dir.get() {
            return Ok(dir);
        }
        let dir = match place.parent {
            Some(parent) => self.announce(parent)?.child(place.name),
            None => Dir::open(index::root_path(place.name).0),
        };
        let opened = dir.and_then(|dir| Ok((xattrs::read(Xattrs::Of(dir.file()))?, dir)));
        let (mut xattrs, dir) = opened.or_else(|error| Err(error).at(&place.path()))?;
        xattrs.kept.retain(|(name, _)| place.parent.is_some() || !is_mark(name));
        place.skipped_xattrs.set(xattrs.skipped);
        let meta = meta(&place.stat, xattrs.kept);
        self.push(Item::Enter {
            name: place.name.to_bytes().to_vec(),
            meta,
            listing: place.listing,
        })?;
        Ok(place.dir.get_or_init(|| dir))
    }

    fn directory(
        &mut self,
        parent: Option<&Place>,
        old: Option<&Node>,
        new: &mut Node,
    ) -> Result<()> {
        let old = old.filter(|old| matches!(old.body, Body::Directory(_)));
        let unchanged = old.is_some_and(|old| new.is_same_as(old));
        let listing = if old.is_some() { Listing::Changes } else { Listing::Complete };
        let place = Place {
            parent,
            name: &new.name,
            stat: new.stat,
            listing,
            dir: OnceCell::new(),
            skipped_xattrs: Cell::new(old.map_or(0, |old| old.skipped_xattrs)),
        };
        // The roots are always named, which tells the host which of them are covered.
        if !unchanged || parent.is_none() {
            self.announce(&place)?;
        }
        let saved = |node: &&Node| !matches!(node.body, Body::Skipped | Body::Removed);
        let removed = |gone: &Node| Item::Removed { name: gone.name.to_bytes().to_vec() };
        let before = old.map_or(&[][..], Node::children);
        match &mut new.body {
            Body::Patch(patch) => {
                for child in patch {
                    match index::find(before, &child.name).filter(saved) {
                        Some(gone) if !saved(&&*child) => self.push_in(&place, removed(gone))?,
                        old => self.entry(&place, old, child)?,
                    }
                }
            }
            Body::Directory(children) => {
                let mut before = before.iter().filter(saved).peekable();
                for child in children.iter_mut().filter(|child| saved(&&**child)) {
                    while let Some(gone) = before.next_if(|old| old.name < child.name) {
                        self.push_in(&place, removed(gone))?;
                    }
                    self.entry(&place, before.next_if(|old| old.name == child.name), child)?;
                }
                before.try_for_each(|gone| self.push_in(&place, removed(gone)))?;
            }
            _ => {}
        }
        if place.dir.get().is_some() {
            self.push(Item::Leave)?;
        }
        new.skipped_xattrs = place.skipped_xattrs.get();
        Ok(())
    }

    /// Sends an item that belongs in `place`.
    fn push_in(&mut self, place: &Place, item: Item) -> Result<()> {
        self.announce(place)?;
        self.push(item)
    }

    fn entry(&mut self, place: &Place, old: Option<&Node>, new: &mut Node) -> Result<()> {
        let unchanged = old.is_some_and(|old| new.is_same_as(old));
        match (&mut new.body, old.map(|old| &old.body)) {
            (Body::Directory(_) | Body::Patch(_), _) => self.directory(Some(place), old, new),
            (Body::Skipped | Body::Removed, _) | (Body::Inherited, Some(Body::Inherited)) => Ok(()),
            (Body::Inherited, _) => {
                self.push_in(place, Item::Inherited { name: new.name.to_bytes().to_vec() })
            }
            (Body::Leaf { link, blocks }, old_body) => {
                if let Some(Body::Leaf { link: old_link, blocks: old_blocks }) = old_body {
                    blocks.clone_from(old_blocks);
                    // A mapped file may have changed since, whatever was so at the last scan.
                    if unchanged && !new.suspect && link == old_link {
                        new.skipped_xattrs = old.map_or(0, |old| old.skipped_xattrs);
                        return Ok(());
                    }
                }
                self.leaf(place, new)
            }
        }
    }

    /// `node` comes with the block hashes that it had in the base.
    fn leaf(&mut self, place: &Place, node: &mut Node) -> Result<()> {
        let Node { name, stat, skipped_xattrs, body: Body::Leaf { link, blocks }, .. } = node
        else {
            return Ok(());
        };
        self.call.check()?;
        let (dir, path) = (self.announce(place)?, &place.path().join(component(name)));
        let (leaf, file) = match stat.kind() {
            FileKind::Symlink => (Leaf::Symlink { target: dir.read_link(name).at(path)? }, None),
            FileKind::Fifo => (Leaf::Fifo, None),
            _ => (Leaf::File { size: stat.size }, Some(dir.open_file(name).at(path)?)),
        };
        let xattrs = match (&file, &leaf) {
            (Some(file), _) => xattrs::read(Xattrs::Of(file)).at(path)?,
            (None, Leaf::Fifo) => xattrs::read(Xattrs::At(dir, name)).at(path)?,
            (None, _) => xattrs::Found::default(),
        };
        *skipped_xattrs = xattrs.skipped;
        self.push(Item::Leaf {
            name: name.to_bytes().to_vec(),
            meta: meta(stat, xattrs.kept),
            leaf,
            link: link.as_ref().map(|path| path.as_os_str().as_bytes().to_vec()),
        })?;
        let old = blocks.take();
        if let Some(file) = &file {
            *blocks = self.content_once(&OpenLeaf { dir, name, path, file, stat }, old)?;
        }
        Ok(())
    }

    /// Sends a file's content, unless it has been sent under another name.
    fn content_once(
        &mut self,
        leaf: &OpenLeaf,
        old: Option<BlockHashes>,
    ) -> Result<Option<BlockHashes>> {
        let (stat, inode) = (*leaf.stat, (leaf.stat.device, leaf.stat.inode));
        match self.shared.get(&inode) {
            Some(Shared { id, stat: first, hashes }) if first.same_state(&stat) => {
                let hashes = hashes.clone();
                self.push(Item::SharedContent { id: *id }).map(|()| hashes)
            }
            None if stat.links > 1 => {
                let id = self.shared.len() as u64;
                self.push(Item::SharedContent { id })?;
                let hashes = self.content(leaf, old)?;
                self.shared.insert(inode, Shared { id, stat, hashes: hashes.clone() });
                Ok(hashes)
            }
            _ => self.content(leaf, old),
        }
    }

    fn content(
        &mut self,
        leaf: &OpenLeaf,
        old: Option<BlockHashes>,
    ) -> Result<Option<BlockHashes>> {
        // Otherwise, after a power cut, the file could be older than the snapshot that has it.
        sys::start_writeback(leaf.file);

        let old = old.as_ref().map_or(&[][..], |old| old.as_slice());
        let (data, has_several) = (self.data, leaf.stat.size > BLOCK as u64);
        let mut hashes = Vec::new();
        let mut same: Option<(u64, u64)> = None;
        data.read(leaf, |Block { index, pages, bytes }| {
            let hash = has_several.then(|| (index, self.hasher.hash(pages, &bytes)));
            hashes.extend(hash);
            let unchanged = hash.is_some_and(|hash| old.binary_search(&hash).is_ok());
            if let Some((index, count)) =
                same.take_if(|(first, count)| !unchanged || *first + *count != index)
            {
                self.push(Item::SameBlocks { index, count })?;
            }
            if unchanged {
                same.get_or_insert((index, 0)).1 += 1;
                Ok(bytes)
            } else {
                self.push(Item::Block { index, pages, bytes }).map(|()| Vec::new())
            }
        })?;
        if let Some((index, count)) = same {
            self.push(Item::SameBlocks { index, count })?;
        }
        Ok((!hashes.is_empty()).then(|| Arc::new(hashes)))
    }
}

fn meta(stat: &Stat, xattrs: Vec<(Vec<u8>, Vec<u8>)>) -> Meta {
    Meta { mode: stat.mode & 0o7777, uid: stat.uid, gid: stat.gid, modified: stat.modified, xattrs }
}

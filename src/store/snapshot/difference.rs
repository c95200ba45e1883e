//! What it takes to turn one tree into another. It reads nothing that the two share.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use holdover_guest::protocol::{self, Item, Listing, SYSTEM_ROOT, WORKSPACE};

use super::tree::{Content, Directory, Entries, Leaf, Node, Root};
use super::{Reached, Reader};
use crate::model::{Error, Result};

/// Gives `sink` the items that bring a container which holds `from` to `to`, with every block
/// checked. A new container holds the empty tree. `excluded` are the paths that it does not save.
///
/// Fails with [`Error::ContainerUnusable`] if `to` has one of the image's own files, and the
/// container has changed that.
pub fn difference(
    reader: &mut Reader,
    [from, to]: [&Root; 2],
    excluded: &[String],
    sink: &mut dyn FnMut(Item) -> Result<()>,
) -> Result<()> {
    let mut difference = Difference { reader, excluded, sink };
    if from.system().is_some() && to.system().is_none() {
        return Err(needs_image(Path::new("/")));
    }
    to.0.iter().try_for_each(|(name, node)| {
        let path = PathBuf::from(if name == SYSTEM_ROOT { "/" } else { WORKSPACE });
        let old = from.0.get(name).unwrap_or(&Node::Inherited);
        difference.entry(&path, name.clone(), Some(old), node.clone())
    })
}

fn needs_image(path: &Path) -> Error {
    Error::ContainerUnusable(format!("only a new container has the image's own {path:?}"))
}

struct Difference<'a, 'r> {
    reader: &'a mut Reader<'r>,
    excluded: &'a [String],
    sink: &'a mut dyn FnMut(Item) -> Result<()>,
}

impl Difference<'_, '_> {
    fn entry(&mut self, path: &Path, name: Vec<u8>, old: Option<&Node>, new: Node) -> Result<()> {
        match (old, new) {
            (_, Node::Leaf(leaf)) => self.leaf(name, leaf),
            (Some(Node::Directory(old)), Node::Directory(new)) => {
                self.changes(path, name, old, new)
            }
            (old, Node::Directory(new)) => {
                let meta = new.meta.into();
                (self.sink)(Item::Enter { name, meta, listing: Listing::Complete })?;
                let old = old.filter(|old| **old == Node::Inherited);
                for page in new.pages {
                    for (name, node) in self.reader.page(page)? {
                        self.entry(&path.join(OsStr::from_bytes(&name)), name, old, node)?;
                    }
                }
                (self.sink)(Item::Leave)
            }
            (old, Node::Inherited)
                if old == Some(&Node::Inherited)
                    || self.excluded.iter().any(|excluded| Path::new(excluded) == path) =>
            {
                (self.sink)(Item::Inherited { name })
            }
            (_, Node::Inherited) => Err(needs_image(path)),
        }
    }

    fn changes(
        &mut self,
        path: &Path,
        name: Vec<u8>,
        old: &Directory,
        new: Directory,
    ) -> Result<()> {
        let [old_entries, mut entries] = self.reader.unshared([old, &new])?;
        (self.sink)(Item::Enter { name, meta: new.meta.into(), listing: Listing::Changes })?;
        let names = BTreeSet::from_iter(old_entries.keys().chain(entries.keys()).cloned());
        for name in names {
            match (old_entries.get(&name), entries.remove(&name)) {
                (old, new) if old == new.as_ref() => {}
                (old, Some(new)) => {
                    self.entry(&path.join(OsStr::from_bytes(&name)), name, old, new)?
                }
                (_, None) => (self.sink)(Item::Removed { name })?,
            }
        }
        (self.sink)(Item::Leave)
    }

    fn leaf(&mut self, name: Vec<u8>, Leaf { meta, link, content }: Leaf) -> Result<()> {
        let (leaf, file) = match content {
            // A link's content came with the file's first name.
            Content::File { size, blocks, .. } => {
                (protocol::Leaf::File { size }, link.is_none().then_some((size, blocks)))
            }
            Content::Symlink(target) => (protocol::Leaf::Symlink { target }, None),
            Content::Fifo => (protocol::Leaf::Fifo, None),
        };
        (self.sink)(Item::Leaf { name, meta: meta.into(), leaf, link })?;
        let Some((size, blocks)) = file else { return Ok(()) };
        self.reader.blocks(&blocks)?.into_iter().try_for_each(|block| {
            let bytes = self.reader.block(&block, size)?;
            (self.sink)(Item::Block { index: block.index, pages: block.pages, bytes })
        })
    }
}

/// Reads and checks the objects of `new` that `old` does not have in the same place.
pub fn verify_unshared(reader: &mut Reader, old: &Entries, new: &Entries) -> Result<()> {
    verify_entries(reader, &mut Reached::default(), old, new)
}

fn verify_entries(
    reader: &mut Reader,
    reached: &mut Reached,
    old: &Entries,
    new: &Entries,
) -> Result<()> {
    let blocks_of = |node: &Node| match node {
        Node::Leaf(Leaf { content: Content::File { blocks, .. }, .. }) => Some(blocks.clone()),
        _ => None,
    };
    for (name, node) in new.iter().filter(|(name, node)| old.get(*name) != Some(node)) {
        match (old.get(name), node) {
            (Some(Node::Directory(old)), Node::Directory(new)) => {
                let [old, new] = reader.unshared([old, new])?;
                verify_entries(reader, reached, &old, &new)?;
            }
            (Some(old), new) if let Some((old, new)) = blocks_of(old).zip(blocks_of(new)) => {
                let shared = HashSet::<_>::from_iter(reader.blocks(&old)?.iter().map(|old| old.id));
                for block in reader.blocks(&new)?.iter().filter(|new| !shared.contains(&new.id)) {
                    reader.stored_and_plain(block.id)?;
                }
            }
            _ => reached
                .node(reader, node, &mut |reader, id| reader.stored_and_plain(id).map(drop))?,
        }
    }
    Ok(())
}

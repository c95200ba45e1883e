//! Visits whole trees: to restore them, copy them, check them, or see what they need.

use std::collections::HashSet;

use holdover_guest::protocol::{self, Item, Listing};

use super::tree::{BlockList, Content, Leaf, Node, Root};
use super::{ObjectId, Reader, Writer};
use crate::model::Result;

/// Gives a tree to `sink` as the guest restores it, with every block checked.
pub fn items(
    reader: &mut Reader,
    root: Root,
    sink: &mut impl FnMut(Item) -> Result<()>,
) -> Result<()> {
    root.0.into_iter().try_for_each(|entry| entry_items(reader, entry, sink))
}

fn entry_items(
    reader: &mut Reader,
    (name, node): (Vec<u8>, Node),
    sink: &mut impl FnMut(Item) -> Result<()>,
) -> Result<()> {
    let Leaf { meta, link, content } = match node {
        Node::Inherited => return sink(Item::Inherited { name }),
        Node::Directory(directory) => {
            sink(Item::Enter { name, meta: directory.meta.into(), listing: Listing::Complete })?;
            for page in directory.pages {
                reader
                    .page(page)?
                    .into_iter()
                    .try_for_each(|entry| entry_items(reader, entry, sink))?;
            }
            return sink(Item::Leave);
        }
        Node::Leaf(leaf) => leaf,
    };
    let (leaf, file) = match content {
        // A link's content came with the file's first name.
        Content::File { size, blocks, .. } => {
            (protocol::Leaf::File { size }, link.is_none().then_some((size, blocks)))
        }
        Content::Symlink(target) => (protocol::Leaf::Symlink { target }, None),
        Content::Fifo => (protocol::Leaf::Fifo, None),
    };
    sink(Item::Leaf { name, meta: meta.into(), leaf, link })?;
    let Some((size, blocks)) = file else { return Ok(()) };
    reader.blocks(&blocks)?.into_iter().try_for_each(|block| {
        let bytes = reader.block(&block, size)?;
        sink(Item::Block { index: block.index, pages: block.pages, bytes })
    })
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Role {
    Page,
    BlockPage,
    Data,
}

/// The objects that some trees need. A part that they share is visited once.
///
/// The same bytes can be a user's file and a page of a tree, so each role is visited separately.
#[derive(Default)]
pub struct Reached(HashSet<(ObjectId, Role)>);

type Visit<'v> = dyn FnMut(&mut Reader, ObjectId) -> Result<()> + 'v;

impl Reached {
    pub fn objects(&self) -> HashSet<ObjectId> {
        self.0.iter().map(|(id, _)| *id).collect()
    }

    /// Adds the tree at `root`, calling `visit` for each object that is new. An object is marked
    /// only once all under it has been visited, so a failure is met again by each tree that has it.
    pub fn add(&mut self, reader: &mut Reader, root: ObjectId, visit: &mut Visit) -> Result<()> {
        self.reach(reader, root, Role::Page, visit)
    }

    fn reach(
        &mut self,
        reader: &mut Reader,
        id: ObjectId,
        role: Role,
        visit: &mut Visit,
    ) -> Result<()> {
        if self.0.contains(&(id, role)) {
            return Ok(());
        }
        match role {
            Role::Page => {
                reader.page(id)?.iter().try_for_each(|(_, node)| self.node(reader, node, visit))?
            }
            Role::BlockPage => reader
                .block_page(id)?
                .iter()
                .try_for_each(|block| self.reach(reader, block.id, Role::Data, visit))?,
            Role::Data => {}
        }
        visit(reader, id)?;
        self.0.insert((id, role));
        Ok(())
    }

    fn node(&mut self, reader: &mut Reader, node: &Node, visit: &mut Visit) -> Result<()> {
        let (ids, role) = match node {
            Node::Directory(directory) => (directory.pages.clone(), Role::Page),
            Node::Leaf(Leaf { content: Content::File { blocks, .. }, .. }) => match blocks {
                BlockList::Inline(blocks) => {
                    (blocks.iter().map(|block| block.id).collect(), Role::Data)
                }
                BlockList::Paged(pages) => (pages.clone(), Role::BlockPage),
            },
            _ => return Ok(()),
        };
        ids.into_iter().try_for_each(|id| self.reach(reader, id, role, visit))
    }
}

/// Reads and checks all of a tree that `reached` does not have yet.
pub fn verify(reader: &mut Reader, reached: &mut Reached, root: ObjectId) -> Result<()> {
    reached.add(reader, root, &mut |reader, id| reader.stored_and_plain(id).map(drop))
}

/// Copies a tree into another scope's packs.
pub fn copy(reader: &mut Reader, writer: &mut Writer, root: ObjectId) -> Result<()> {
    Reached::default().add(reader, root, &mut |reader, id| match writer.has(id) {
        true => Ok(()),
        false => writer.put_stored(id, &reader.stored_and_plain(id)?.0),
    })
}

//! Visits whole trees: to check them, or to see what they need.

use std::collections::HashSet;

use super::pack::Part;
use super::tree::{BlockList, Content, Leaf, Node};
use super::{ObjectId, Reader};
use crate::model::{Error, Result};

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
pub struct Reached {
    objects: HashSet<(ObjectId, Role)>,
    /// Whether it stops at an object of the scope's base, which has all that is under it too.
    stops_at_base: bool,
    /// Whether it has stopped at one.
    pub needs_base: bool,
}

type Visit<'v> = dyn FnMut(&mut Reader, ObjectId) -> Result<()> + 'v;

impl Reached {
    /// One that has only what is in the scope's own packs.
    pub fn own() -> Self {
        Self { stops_at_base: true, ..Self::default() }
    }

    /// One with which to [`verify`] a scope's snapshots. Forks share a base, so that is read here unless
    /// it `is_sound` already, and then not again.
    pub fn for_verifying(reader: &mut Reader, is_sound: &mut bool) -> Result<Self> {
        if let (Some(base), false) = (&reader.index.base, *is_sound) {
            match verify(reader, &mut Self::default(), base.root) {
                Err(Error::Corrupt(_)) => return Ok(Self::default()),
                verified => *is_sound = verified.map(|()| true)?,
            }
        }
        Ok(Self::own())
    }

    /// An object that has several roles comes once for each.
    pub fn objects(&self) -> impl Iterator<Item = (ObjectId, Part)> {
        let part = |role| if role == Role::Data { Part::Content } else { Part::Tree };
        self.objects.iter().map(move |(id, role)| (*id, part(*role)))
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
        if self.objects.contains(&(id, role)) {
            return Ok(());
        } else if self.stops_at_base && reader.index.is_borrowed(reader.place(id)?) {
            self.needs_base = true;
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
        self.objects.insert((id, role));
        Ok(())
    }

    pub(super) fn node(
        &mut self,
        reader: &mut Reader,
        node: &Node,
        visit: &mut Visit,
    ) -> Result<()> {
        let (ids, role) = match node {
            Node::Directory(directory) => (directory.pages.clone(), Role::Page),
            Node::Leaf(Leaf { content: Content::File { blocks, .. }, .. }) => match blocks {
                BlockList::Inline(_) => (blocks.objects(), Role::Data),
                BlockList::Paged(_) => (blocks.objects(), Role::BlockPage),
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

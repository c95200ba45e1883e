//! Changes a directory by reading and writing only the pages that have the changed names.

use std::collections::BTreeMap;

use crate::model::Result;
use crate::store::snapshot::tree::{Directory, Entries, Meta, Node, Totals};
use crate::store::snapshot::writer::{NAMES_PER_PAGE, Pager};
use crate::store::snapshot::{ObjectId, Reader, Writer};

pub struct Paged {
    pages: Vec<ObjectId>,
    /// The last name of each page that has been read, by its position.
    read: BTreeMap<usize, Vec<u8>>,
    /// Of the pages that have not been read.
    totals: Totals,
}

impl Paged {
    pub fn new(Directory { pages, totals, .. }: Directory) -> Self {
        Self { pages, read: BTreeMap::new(), totals }
    }

    /// Adds the page that would have `name` to `entries`, unless it is there. Names come in order.
    pub fn reach(&mut self, reader: &mut Reader, name: &[u8], entries: &mut Entries) -> Result<()> {
        let next = match self.read.last_key_value() {
            Some((_, last)) if name <= last.as_slice() => return Ok(()),
            Some((position, _)) => position + 1,
            None => 0,
        };
        if next < self.pages.len() {
            let position = next + reader.page_for(&self.pages[next..], name)?;
            self.read_page(reader, position, entries)?;
        }
        Ok(())
    }

    fn read_page(&mut self, reader: &mut Reader, at: usize, entries: &mut Entries) -> Result<()> {
        let page = reader.page(self.pages[at])?;
        let Totals { files, bytes } = Totals::of(page.iter().map(|(_, node)| node));
        self.totals.files = self.totals.files.saturating_sub(files);
        self.totals.bytes = self.totals.bytes.saturating_sub(bytes);
        self.read.insert(at, page.last().map(|(name, _)| name.clone()).unwrap_or_default());
        entries.extend(page);
        Ok(())
    }

    /// The directory with `entries` in the place of the pages that were read.
    pub fn finish(
        mut self,
        reader: &mut Reader,
        writer: &mut Writer,
        meta: Meta,
        mut entries: Entries,
    ) -> Result<Node> {
        if self.read.is_empty() && entries.is_empty() {
            return Ok(Node::Directory(Directory { meta, pages: self.pages, totals: self.totals }));
        }
        // A directory that has become small has one page. Every page has at least one entry.
        let at_least =
            |paged: &Self, entries: &Entries| entries.len() + paged.pages.len() - paged.read.len();
        while at_least(&self, &entries) <= usize::from(NAMES_PER_PAGE)
            && let Some(unread) = (0..self.pages.len()).find(|at| !self.read.contains_key(at))
        {
            self.read_page(reader, unread, &mut entries)?;
        }
        let (mut pager, mut pending) =
            (Pager::new(at_least(&self, &entries)), entries.iter().peekable());
        for (position, page) in self.pages.iter().enumerate() {
            if let Some(last) = self.read.get(&position) {
                while let Some((name, node)) = pending.next_if(|(name, _)| *name <= last) {
                    pager.push(writer, name, node)?;
                }
            } else if !pager.push_page(*page) {
                let page = reader.page(*page)?;
                page.iter().try_for_each(|(name, node)| pager.push(writer, name, node))?;
            }
        }
        pending.try_for_each(|(name, node)| pager.push(writer, name, node))?;
        let totals = self.totals.plus(Totals::of(entries.values()));
        Ok(Node::Directory(Directory { meta, pages: pager.finish(writer)?, totals }))
    }
}

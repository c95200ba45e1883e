//! Reads objects, and checks each against its id.

use std::collections::{HashMap, HashSet, VecDeque};
use std::ops::Range;

use bytes::Bytes;
use holdover_guest::protocol::is_valid_name;
use serde::de::DeserializeOwned;
use tokio_util::task::AbortOnDropHandle;

use super::index::{Moved, Pack, Place};
use super::pack::Decoder;
use super::tree::{Block, BlockList, Directory, Entries, Page, Root, block_length};
use super::{Index, Node, ObjectId};
use crate::model::{Error, Result};
use crate::support::runtime::Bridge;

const CACHED_SEGMENTS: usize = 12;
/// How many packs of a remote store are downloaded ahead of the one being read.
const PACKS_AHEAD: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// Pages, and little content.
    Sparse,
    /// Whole trees with their content, which mostly lies in the order in which it is read.
    Bulk,
}

impl Access {
    /// How much is read around an object.
    fn segment(self) -> u64 {
        if self == Self::Bulk { 1 << 20 } else { 64 << 10 }
    }
}

pub struct Reader<'a> {
    pub index: &'a Index,
    pub bridge: &'a Bridge,
    access: Access,
    decoder: Decoder,
    /// By pack and number, the latest used first.
    segments: VecDeque<((u32, u64), Bytes)>,
    /// By pack. `None` once it has been waited for.
    downloads: HashMap<u32, Option<AbortOnDropHandle<Result<()>>>>,
}

impl<'a> Reader<'a> {
    pub fn new(index: &'a Index, bridge: &'a Bridge, access: Access) -> Self {
        Self {
            index,
            bridge,
            access,
            decoder: Decoder::default(),
            segments: VecDeque::new(),
            downloads: HashMap::new(),
        }
    }

    pub fn place(&self, id: ObjectId) -> Result<Place> {
        self.index.known_place(id).map_or_else(|| self.bridge.wait(self.index.place(id)), Ok)
    }

    /// An object as it is stored, and as it was written.
    pub fn stored_and_plain(&mut self, id: ObjectId) -> Result<(Bytes, Vec<u8>)> {
        loop {
            let (seen, place) = (self.index.generation(), self.place(id)?);
            match self.read_at(id, place) {
                Err(Error::Corrupt(_))
                    if self.index.is_borrowed(place)
                        && self
                            .bridge
                            .wait(self.index.look_up_base_again(seen, Moved::Away))? => {}
                read => return read,
            }
        }
    }

    fn read_at(&mut self, id: ObjectId, place: Place) -> Result<(Bytes, Vec<u8>)> {
        let mut may_be_the_cache = true;
        loop {
            let stored = self.fetch(place)?;
            if let Some(plain) = self.decoder.decode(id, &stored) {
                return Ok((stored, plain));
            }
            self.segments.clear();
            let Pack { space, record } = &*self.index.pack(place.pack);
            let was_cached =
                self.bridge.wait(async { Ok(space.forget_cached(&record.id).await) })?;
            if !(std::mem::take(&mut may_be_the_cache) && was_cached) {
                return Err(Error::Corrupt(format!(
                    "the pack {} fails its checksum at byte {}",
                    space.path(&record.id),
                    place.offset
                )));
            }
        }
    }

    /// Trees are written in the order in which they are read, so the next packs are needed next.
    fn download_from(&mut self, first: u32) -> Result<()> {
        if matches!(self.downloads.get(&first), Some(None)) {
            return Ok(());
        }
        for (number, pack) in self.index.packs_from(first, 1 + PACKS_AHEAD) {
            if !self.downloads.contains_key(&number)
                && pack.space.is_worth_downloading(&pack.record)
            {
                let download = async move { pack.space.download(&pack.record).await };
                self.downloads.insert(number, Some(self.bridge.io.spawn(download)));
            }
        }
        self.downloads
            .insert(first, None)
            .flatten()
            .map_or(Ok(()), |download| self.bridge.wait(async { download.await? }))
    }

    fn fetch(&mut self, place: Place) -> Result<Bytes> {
        if self.access == Access::Bulk {
            self.download_from(place.pack)?;
        }
        let range = u64::from(place.offset)..u64::from(place.offset) + u64::from(place.length);
        let segment = self.access.segment();
        let number = range.start / segment;
        if range.end > (number + 1) * segment {
            return self.get(place.pack, range);
        }
        let start = (range.start % segment) as usize;
        Ok(self.segment(place.pack, number)?.slice(start..start + place.length as usize))
    }

    fn get(&self, pack: u32, range: Range<u64>) -> Result<Bytes> {
        let Pack { space, record } = &*self.index.pack(pack);
        self.bridge.wait(space.get(&record.id, range.start..range.end.min(record.bytes)))
    }

    fn segment(&mut self, pack: u32, number: u64) -> Result<Bytes> {
        let cached = self.segments.iter().position(|(key, _)| *key == (pack, number));
        let size = self.access.segment();
        let bytes = match cached.and_then(|position| self.segments.remove(position)) {
            Some((_, bytes)) => bytes,
            // Any thread may have read it, and the allocator would keep a whole cache's room for each.
            None => Bytes::copy_from_slice(&self.get(pack, number * size..(number + 1) * size)?),
        };
        self.segments.truncate(CACHED_SEGMENTS - 1);
        self.segments.push_front(((pack, number), bytes.clone()));
        Ok(bytes)
    }

    fn parse<T: DeserializeOwned>(&mut self, id: ObjectId) -> Result<T> {
        postcard::from_bytes(&self.stored_and_plain(id)?.1).map_err(|_| malformed(id))
    }

    pub fn page(&mut self, id: ObjectId) -> Result<Page> {
        let page: Page = self.parse(id)?;
        if page.iter().all(|(name, _)| is_valid_name(name)) { Ok(page) } else { Err(malformed(id)) }
    }

    pub fn root(&mut self, id: ObjectId) -> Result<Root> {
        Ok(Root(self.page(id)?.into_iter().collect()))
    }

    pub fn entries(&mut self, directory: &Directory) -> Result<Entries> {
        let mut entries = Vec::new();
        for page in &directory.pages {
            entries.extend(self.page(*page)?);
        }
        Ok(entries.into_iter().collect())
    }

    /// The position among `pages` of the one that has `name`, or would have it.
    pub fn page_for(&mut self, pages: &[ObjectId], name: &[u8]) -> Result<usize> {
        let (mut first, mut last) = (0, pages.len().saturating_sub(1));
        while first < last {
            let middle = first.midpoint(last);
            match self.page(pages[middle])?.last() {
                Some((end, _)) if name <= end.as_slice() => last = middle,
                _ => first = middle + 1,
            }
        }
        Ok(first)
    }

    pub fn entry(&mut self, directory: &Directory, name: &[u8]) -> Result<Option<Node>> {
        let position = self.page_for(&directory.pages, name)?;
        let Some(page) = directory.pages.get(position) else { return Ok(None) };
        Ok(self.page(*page)?.into_iter().find(|(listed, _)| listed == name).map(|(_, node)| node))
    }

    /// The entries of two directories, without the pages that they share.
    pub fn unshared(&mut self, directories: [&Directory; 2]) -> Result<[Entries; 2]> {
        let mut entries = [Entries::new(), Entries::new()];
        for side in [0, 1] {
            let shared = HashSet::<_>::from_iter(&directories[1 - side].pages);
            for page in directories[side].pages.iter().filter(|page| !shared.contains(page)) {
                entries[side].extend(self.page(*page)?);
            }
        }
        Ok(entries)
    }

    pub fn block_page(&mut self, id: ObjectId) -> Result<Vec<Block>> {
        self.parse(id)
    }

    pub fn blocks(&mut self, list: &BlockList) -> Result<Vec<Block>> {
        match list {
            BlockList::Inline(blocks) => Ok(blocks.clone()),
            BlockList::Paged(pages) => pages.iter().try_fold(Vec::new(), |mut blocks, page| {
                blocks.extend(self.block_page(*page)?);
                Ok(blocks)
            }),
        }
    }

    /// The bytes of one block of a file of `size` bytes.
    pub fn block(&mut self, block: &Block, size: u64) -> Result<Vec<u8>> {
        let (_, bytes) = self.stored_and_plain(block.id)?;
        if block_length(size, block.index) == Some(bytes.len()) {
            Ok(bytes)
        } else {
            Err(malformed(block.id))
        }
    }
}

fn malformed(id: ObjectId) -> Error {
    Error::Corrupt(format!("the object {id} is not what its tree says it is"))
}

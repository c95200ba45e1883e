//! Reads objects, and checks each against its id.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use bytes::Bytes;
use holdover_guest::protocol::is_valid_name;
use serde::de::DeserializeOwned;
use tokio_util::task::AbortOnDropHandle;

use super::index::Place;
use super::pack::Decoder;
use super::tree::{Block, BlockList, Directory, Entries, Page, Root, block_length};
use super::{Index, ObjectId, Space};
use crate::model::{Error, Result};
use crate::support::runtime::Bridge;

const SEGMENT: u64 = 1 << 20;
const CACHED_SEGMENTS: usize = 12;
/// How many packs of a remote store are downloaded ahead of the one being read.
const PACKS_AHEAD: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// A few objects: read exactly those.
    Sparse,
    /// Whole trees, whose objects mostly lie side by side: read ahead.
    Bulk,
}

pub struct Reader<'a> {
    space: &'a Space,
    pub index: &'a Index,
    bridge: &'a Bridge,
    access: Access,
    decoder: Decoder,
    /// By pack and number, the latest used first.
    segments: VecDeque<((u32, u64), Bytes)>,
    /// By pack. `None` once it has been waited for.
    downloads: HashMap<usize, Option<AbortOnDropHandle<Result<()>>>>,
}

impl<'a> Reader<'a> {
    pub fn new(space: &'a Space, index: &'a Index, bridge: &'a Bridge, access: Access) -> Self {
        Self {
            space,
            index,
            bridge,
            access,
            decoder: Decoder::default(),
            segments: VecDeque::new(),
            downloads: HashMap::new(),
        }
    }

    /// An object as it is stored, and as it was written.
    pub fn stored_and_plain(&mut self, id: ObjectId) -> Result<(Bytes, Vec<u8>)> {
        let place = self.index.place(id)?;
        let pack = &self.index.packs[place.pack as usize].id;
        let mut may_be_the_cache = true;
        loop {
            let stored = self.fetch(place)?;
            if let Some(plain) = self.decoder.decode(id, &stored) {
                return Ok((stored, plain));
            }
            self.segments.clear();
            let was_cached =
                self.bridge.wait(async { Ok(self.space.forget_cached(pack).await) })?;
            if !(std::mem::take(&mut may_be_the_cache) && was_cached) {
                let path = self.space.path(pack);
                return Err(Error::Corrupt(format!(
                    "the pack {path} fails its checksum at byte {}",
                    place.offset
                )));
            }
        }
    }

    /// Trees are written in the order in which they are read, so the next packs are needed next.
    fn download_from(&mut self, first: usize) -> Result<()> {
        if matches!(self.downloads.get(&first), Some(None)) {
            return Ok(());
        }
        for (number, pack) in self.index.packs.iter().enumerate().skip(first).take(1 + PACKS_AHEAD)
        {
            if !self.downloads.contains_key(&number) && self.space.is_worth_downloading(pack) {
                let (space, pack) = (self.space.clone(), pack.clone());
                let download = self.bridge.io.spawn(async move { space.download(&pack).await });
                self.downloads.insert(number, Some(download));
            }
        }
        self.downloads
            .insert(first, None)
            .flatten()
            .map_or(Ok(()), |download| self.bridge.wait(async { download.await? }))
    }

    fn fetch(&mut self, place: Place) -> Result<Bytes> {
        if self.access == Access::Bulk {
            self.download_from(place.pack as usize)?;
        }
        let range = u64::from(place.offset)..u64::from(place.offset) + u64::from(place.length);
        let number = range.start / SEGMENT;
        if self.access == Access::Sparse || range.end > (number + 1) * SEGMENT {
            return self.get(place.pack, range);
        }
        let start = (range.start % SEGMENT) as usize;
        Ok(self.segment(place.pack, number)?.slice(start..start + place.length as usize))
    }

    fn get(&self, pack: u32, range: Range<u64>) -> Result<Bytes> {
        self.bridge.wait(self.space.get(&self.index.packs[pack as usize].id, range))
    }

    fn segment(&mut self, pack: u32, number: u64) -> Result<Bytes> {
        let cached = self.segments.iter().position(|(key, _)| *key == (pack, number));
        let bytes = match cached.and_then(|position| self.segments.remove(position)) {
            Some((_, bytes)) => bytes,
            None => {
                let end = self.index.packs[pack as usize].bytes.min((number + 1) * SEGMENT);
                self.get(pack, number * SEGMENT..end)?
            }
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

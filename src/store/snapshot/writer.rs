//! Writes the objects that a scope does not have yet into new packs.

use std::collections::HashSet;
use std::sync::Arc;

use futures_util::future::OptionFuture;
use serde::Serialize;
use tokio::task::JoinHandle;

use super::index::{Key, key};
use super::pack::{Encoder, MAX_OBJECT, PackBuilder, PackRecord, Part, TableEntry};
use super::tree::{
    Block, BlockList, Content, Directory, Entries, Meta, Node, Root, Totals, block_length,
};
use super::{Access, Index, ObjectId, Reached, Reader, Space};
use crate::model::{Error, Result};
use crate::support::runtime::{Bridge, random_id};

/// A page ends after one name in this many, chosen by hash, so that adding a name moves no others.
pub const NAMES_PER_PAGE: u8 = 64;
const MAX_PAGE_BYTES: usize = 256 << 10;
const INLINE_BLOCKS: usize = 4;
const BLOCKS_PER_PAGE: usize = 256;

/// Once a write is this large, and as large as the unread tables, it is worth finding out all that the scope has already.
const LARGE_WRITE: usize = 512 << 10;

/// Packs that are durable, and that the catalog does not know of yet.
#[derive(Default)]
pub struct Written {
    pub packs: Vec<PackRecord>,
    tables: Vec<Vec<TableEntry>>,
}

impl Written {
    pub fn bytes(&self) -> u64 {
        self.packs.iter().map(|pack| pack.bytes).sum()
    }

    pub fn add_to(&self, index: &mut Arc<Index>) {
        for (pack, table) in self.packs.iter().zip(&self.tables) {
            Arc::make_mut(index).add(pack.clone(), table);
        }
    }

    pub fn append(&mut self, mut later: Self) {
        self.packs.append(&mut later.packs);
        self.tables.append(&mut later.tables);
    }

    /// Deletes packs that will never be committed. Collection finds any that this misses.
    pub async fn discard(self, space: &Space) {
        for pack in self.packs {
            if let Err(error) = space.delete_file(&Space::file_name(&pack.id)).await {
                return tracing::debug!(%error, "could not take back an unused pack");
            }
        }
    }
}

pub struct Writer<'a> {
    /// What need not be written again.
    existing: &'a Index,
    bridge: &'a Bridge,
    encoder: Encoder,
    /// What has been written, or is in the snapshot that this one is made from.
    present: HashSet<Key>,
    /// How much more may be written before every table is read.
    unchecked: Option<usize>,
    pack: PackBuilder,
    /// The last pack is stored while the next is filled.
    upload: Option<JoinHandle<Result<()>>>,
    written: Written,
}

impl<'a> Writer<'a> {
    /// Runs `write`, and makes all that it wrote durable. If that fails, nothing stays behind, so
    /// retries cannot fill a disk that is nearly full.
    pub fn with<T>(
        existing: &'a Index,
        bridge: &'a Bridge,
        write: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<(T, Written)> {
        let mut writer = Self {
            existing,
            bridge,
            encoder: Encoder::default(),
            present: HashSet::new(),
            unchecked: Some(LARGE_WRITE.max(existing.unread_bytes() as usize)),
            pack: PackBuilder::default(),
            upload: None,
            written: Written::default(),
        };
        let value = write(&mut writer).and_then(|value| writer.close_pack().map(|()| value));
        let stored = writer.finish_upload();
        match value.and_then(|value| stored.map(|()| value)) {
            Ok(value) => Ok((value, writer.written)),
            Err(error) => {
                // A task of its own, since the failure may be that this work was cancelled.
                let (space, Self { upload, written, .. }) = (existing.space.clone(), writer);
                let discard = bridge.io.detach(async move {
                    drop(OptionFuture::from(upload).await);
                    written.discard(&space).await
                });
                bridge.wait(async { Ok(discard.await?) }).and(Err(error))
            }
        }
    }

    /// Notes objects of the snapshot that the new one is made from, which need no looking up.
    pub fn keep(&mut self, ids: impl IntoIterator<Item = ObjectId>) {
        self.present.extend(ids.into_iter().map(key));
    }

    /// From now on, nothing that the scope can rely on is written again.
    pub fn check_everything(&mut self) -> Result<()> {
        self.unchecked = None;
        self.bridge.wait(self.existing.read_all_tables())?;
        let Some(root) = self.existing.unexplored_base() else { return Ok(()) };
        let (mut reader, mut reached) =
            (Reader::new(self.existing, self.bridge, Access::Sparse), Reached::default());
        match reached.add(&mut reader, root, &mut |_, _| Ok(())) {
            // Whatever needs the damaged part finds that out for itself.
            Ok(()) | Err(Error::Corrupt(_)) => {}
            Err(other) => return Err(other),
        }
        self.existing.set_pinned(reached.objects().map(|(id, _)| id));
        Ok(())
    }

    fn has(&self, id: ObjectId) -> bool {
        self.present.contains(&key(id)) || self.existing.can_rely_on(id)
    }

    /// Puts a block of a file.
    pub fn put(&mut self, plain: &[u8]) -> Result<ObjectId> {
        self.put_plain(Part::Content, plain)
    }

    fn put_plain(&mut self, part: Part, plain: &[u8]) -> Result<ObjectId> {
        let id = ObjectId::of(plain);
        if plain.len() > MAX_OBJECT {
            return Err(Error::OverLimit("one directory or file has too many parts".into()));
        } else if self.has(id) {
            return Ok(id);
        }
        match self.unchecked.map(|left| left.checked_sub(plain.len())) {
            Some(None) => {
                return self.check_everything().and_then(|()| self.put_plain(part, plain));
            }
            left => self.unchecked = left.flatten(),
        }
        let stored = self
            .encoder
            .encode(plain)
            .map_err(|error| Error::Internal(format!("compressing: {error}")))?;
        self.put_stored(part, id, &stored).map(|()| id)
    }

    pub fn put_stored(&mut self, part: Part, id: ObjectId, stored: &[u8]) -> Result<()> {
        self.present.insert(key(id));
        self.pack.add(part, id, stored);
        if self.pack.is_full() { self.close_pack() } else { Ok(()) }
    }

    fn close_pack(&mut self) -> Result<()> {
        if self.pack.is_empty() {
            return Ok(());
        }
        self.finish_upload()?;
        let (bytes, table) = std::mem::take(&mut self.pack).finish();
        let (space, id) = (self.existing.space.clone(), random_id());
        self.written.packs.push(PackRecord {
            id: id.clone(),
            bytes: bytes.len() as u64,
            objects: table.len() as u32,
            trusted: true,
        });
        self.written.tables.push(table);
        self.upload =
            Some(self.bridge.io.detach(async move { space.put(&id, bytes.into()).await }));
        Ok(())
    }

    fn finish_upload(&mut self) -> Result<()> {
        let Some(upload) = &mut self.upload else { return Ok(()) };
        let stored = self.bridge.wait(async { Ok(upload.await) })?;
        self.upload = None;
        stored?
    }

    fn put_value(&mut self, value: &(impl Serialize + ?Sized)) -> Result<ObjectId> {
        self.put_plain(Part::Tree, &postcard::to_stdvec(value).map_err(encoding_failed)?)
    }

    pub fn put_root(&mut self, root: &Root) -> Result<ObjectId> {
        self.put_value(&root.0.iter().collect::<Vec<_>>())
    }

    pub fn put_directory(&mut self, meta: Meta, entries: &Entries) -> Result<Node> {
        let mut pager = Pager::new(entries.len());
        entries.iter().try_for_each(|(name, node)| pager.push(self, name, node))?;
        let (pages, totals) = (pager.finish(self)?, Totals::of(entries.values()));
        Ok(Node::Directory(Directory { meta, pages, totals }))
    }

    /// The content of a file whose blocks have been put.
    pub fn put_file(&mut self, size: u64, blocks: Vec<Block>) -> Result<Content> {
        let data =
            blocks.iter().filter_map(|block| block_length(size, block.index)).sum::<usize>() as u64;
        let blocks = if blocks.len() <= INLINE_BLOCKS {
            BlockList::Inline(blocks)
        } else {
            let pages = blocks.chunks(BLOCKS_PER_PAGE).map(|page| self.put_value(page));
            BlockList::Paged(pages.collect::<Result<_>>()?)
        };
        Ok(Content::File { size, data, blocks })
    }
}

/// Cuts a directory's entries into pages. Where a page ends depends only on where it began, so a
/// page that is put in whole gives what its entries would.
pub struct Pager {
    is_large: bool,
    pages: Vec<ObjectId>,
    /// A page is its count followed by its entries, so each entry is encoded only once.
    count: usize,
    encoded: Vec<u8>,
}

impl Pager {
    /// `entries` need be exact only up to [`NAMES_PER_PAGE`].
    pub fn new(entries: usize) -> Self {
        let is_large = entries > usize::from(NAMES_PER_PAGE);
        Self { is_large, pages: Vec::new(), count: 0, encoded: Vec::new() }
    }

    pub fn push(&mut self, writer: &mut Writer, name: &Vec<u8>, node: &Node) -> Result<()> {
        let encoded = postcard::to_extend(&(name, node), std::mem::take(&mut self.encoded));
        (self.encoded, self.count) = (encoded.map_err(encoding_failed)?, self.count + 1);
        let is_boundary = self.is_large && ObjectId::of(name).0[0].is_multiple_of(NAMES_PER_PAGE);
        if is_boundary || self.encoded.len() >= MAX_PAGE_BYTES {
            self.end_page(writer)
        } else {
            Ok(())
        }
    }

    /// Takes a whole page, and says so, unless another has been begun.
    pub fn push_page(&mut self, page: ObjectId) -> bool {
        self.pages.extend((self.count == 0).then_some(page));
        self.count == 0
    }

    fn end_page(&mut self, writer: &mut Writer) -> Result<()> {
        if self.count > 0 {
            let count = std::mem::take(&mut self.count);
            let mut page = postcard::to_stdvec(&count).map_err(encoding_failed)?;
            page.append(&mut self.encoded);
            self.pages.push(writer.put_plain(Part::Tree, &page)?);
        }
        Ok(())
    }

    pub fn finish(mut self, writer: &mut Writer) -> Result<Vec<ObjectId>> {
        self.end_page(writer).map(|()| self.pages)
    }
}

fn encoding_failed(error: postcard::Error) -> Error {
    Error::Internal(format!("encoding a tree: {error}"))
}

//! Writes the objects that a scope does not have yet into new packs.

use std::collections::HashSet;

use futures_util::future::OptionFuture;
use serde::Serialize;
use tokio::task::JoinHandle;

use super::index::{Key, key};
use super::pack::{Encoder, MAX_OBJECT, PackBuilder, PackRecord, TableEntry};
use super::tree::{
    Block, BlockList, Content, Directory, Entries, Meta, Node, Root, Totals, block_length,
};
use super::{Index, ObjectId, Space};
use crate::model::{Error, Result};
use crate::support::runtime::{Bridge, random_id};

/// A page ends after one name in this many, chosen by hash, so that adding a name moves no others.
const NAMES_PER_PAGE: u8 = 64;
const MAX_PAGE_BYTES: usize = 256 << 10;
const INLINE_BLOCKS: usize = 4;
const BLOCKS_PER_PAGE: usize = 256;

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

    pub fn add_to(&self, index: &mut Index) {
        for (pack, table) in self.packs.iter().zip(&self.tables) {
            index.add(pack.clone(), table);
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
    space: &'a Space,
    /// What need not be written again.
    existing: &'a Index,
    bridge: &'a Bridge,
    encoder: Encoder,
    added: HashSet<Key>,
    pack: PackBuilder,
    /// The last pack is stored while the next is filled.
    upload: Option<JoinHandle<Result<()>>>,
    written: Written,
}

impl<'a> Writer<'a> {
    /// Runs `write`, and makes all that it wrote durable. If that fails, nothing stays behind, so
    /// retries cannot fill a disk that is nearly full.
    pub fn with<T>(
        space: &'a Space,
        existing: &'a Index,
        bridge: &'a Bridge,
        write: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<(T, Written)> {
        let mut writer = Self {
            space,
            existing,
            bridge,
            encoder: Encoder::default(),
            added: HashSet::new(),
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
                let (space, Self { upload, written, .. }) = (space.clone(), writer);
                let discard = bridge.io.detach(async move {
                    drop(OptionFuture::from(upload).await);
                    written.discard(&space).await
                });
                bridge.wait(async { Ok(discard.await?) }).and(Err(error))
            }
        }
    }

    pub fn has(&self, id: ObjectId) -> bool {
        self.existing.can_rely_on(id) || self.added.contains(&key(id))
    }

    pub fn put(&mut self, plain: &[u8]) -> Result<ObjectId> {
        let id = ObjectId::of(plain);
        if plain.len() > MAX_OBJECT {
            return Err(Error::OverLimit("one directory or file has too many parts".into()));
        } else if !self.has(id) {
            let stored = self
                .encoder
                .encode(plain)
                .map_err(|error| Error::Internal(format!("compressing: {error}")))?;
            self.put_stored(id, &stored)?;
        }
        Ok(id)
    }

    pub fn put_stored(&mut self, id: ObjectId, stored: &[u8]) -> Result<()> {
        self.added.insert(key(id));
        self.pack.add(id, stored);
        if self.pack.is_full() { self.close_pack() } else { Ok(()) }
    }

    fn close_pack(&mut self) -> Result<()> {
        if self.pack.is_empty() {
            return Ok(());
        }
        self.finish_upload()?;
        let (bytes, table) = std::mem::take(&mut self.pack).finish();
        let (space, id) = (self.space.clone(), random_id());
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
        self.put(&postcard::to_stdvec(value).map_err(encoding_failed)?)
    }

    pub fn put_root(&mut self, root: &Root) -> Result<ObjectId> {
        self.put_value(&root.0.iter().collect::<Vec<_>>())
    }

    pub fn put_directory(&mut self, meta: Meta, entries: &Entries) -> Result<Node> {
        let mut pages = Vec::new();
        // A page is its count followed by its entries, so each entry is encoded only once.
        let (mut count, mut encoded) = (0usize, Vec::new());
        for (position, entry) in entries.iter().enumerate() {
            encoded = postcard::to_extend(&entry, encoded).map_err(encoding_failed)?;
            count += 1;
            let is_boundary = || {
                entries.len() > usize::from(NAMES_PER_PAGE)
                    && ObjectId::of(entry.0).0[0].is_multiple_of(NAMES_PER_PAGE)
            };
            if position + 1 == entries.len() || encoded.len() >= MAX_PAGE_BYTES || is_boundary() {
                let mut page =
                    postcard::to_stdvec(&std::mem::take(&mut count)).map_err(encoding_failed)?;
                page.append(&mut encoded);
                pages.push(self.put(&page)?);
            }
        }
        Ok(Node::Directory(Directory { meta, pages, totals: Totals::of(entries.values()) }))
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

fn encoding_failed(error: postcard::Error) -> Error {
    Error::Internal(format!("encoding a tree: {error}"))
}

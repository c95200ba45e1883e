//! The layout of a pack.
//!
//! ```text
//! "HOLDPAK" 1 | object … | (id (32) | offset (4) | length (4)) … | BLAKE3 of that table (32)
//! object = codec (1) | plain length (4) | bytes
//! ```

use std::io;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::ObjectId;

const MAGIC: &[u8; 8] = b"HOLDPAK\x01";
const ENTRY: usize = 40;
const CHECKSUM: usize = 32;
const RAW: u8 = 0;
const ZSTD: u8 = 1;

/// A pack is closed once it is this large.
pub const TARGET_BYTES: usize = 8 << 20;

/// The capacity of a large pack's buffer, most of which is never touched. glibc returns a block
/// over 32 MiB to the kernel, but after freeing a smaller one keeps twice its size in each arena.
const RESERVED_BYTES: usize = 33 << 20;

/// No object is larger, stored or plain.
pub const MAX_OBJECT: usize = 8 << 20;

/// What the catalog knows of a pack.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PackRecord {
    pub id: String,
    pub bytes: u64,
    pub objects: u32,
    /// Whether a new snapshot may rely on its objects without reading them.
    pub trusted: bool,
}

impl PackRecord {
    /// Where its table is, if its numbers allow for one.
    pub fn table_range(&self) -> Option<Range<u64>> {
        let length = u64::from(self.objects) * ENTRY as u64 + CHECKSUM as u64;
        Some(self.bytes.checked_sub(length)?..self.bytes)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TableEntry {
    pub id: ObjectId,
    pub offset: u32,
    pub length: u32,
}

/// What an object of `length` stored bytes takes up in a pack.
pub fn footprint(length: u32) -> u64 {
    u64::from(length) + ENTRY as u64
}

/// What an object is a part of.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Part {
    Content,
    Tree,
}

/// Puts the pages of trees after all content, so that walking a tree takes a few reads.
#[derive(Default)]
pub struct PackBuilder {
    content: Objects,
    tree: Objects,
}

#[derive(Default)]
struct Objects {
    bytes: Vec<u8>,
    /// With offsets into `bytes`.
    table: Vec<TableEntry>,
}

impl PackBuilder {
    pub fn is_empty(&self) -> bool {
        self.content.table.is_empty() && self.tree.table.is_empty()
    }

    pub fn is_full(&self) -> bool {
        let size = |part: &Objects| part.bytes.len() + part.table.len() * ENTRY;
        size(&self.content) + size(&self.tree) >= TARGET_BYTES
    }

    /// Adds an object that is already in its stored form.
    pub fn add(&mut self, part: Part, id: ObjectId, stored: &[u8]) {
        let content = &mut self.content.bytes;
        if content.is_empty() {
            content.extend_from_slice(MAGIC);
        } else if content.len() > 256 << 10 {
            content.reserve_exact(RESERVED_BYTES.saturating_sub(content.len()));
        }
        let Objects { bytes, table } = match part {
            Part::Content => &mut self.content,
            Part::Tree => &mut self.tree,
        };
        table.push(TableEntry { id, offset: bytes.len() as u32, length: stored.len() as u32 });
        bytes.extend_from_slice(stored);
    }

    pub fn finish(self) -> (Vec<u8>, Vec<TableEntry>) {
        let Self { content: Objects { mut bytes, mut table }, tree } = self;
        let shift =
            |entry: TableEntry| TableEntry { offset: bytes.len() as u32 + entry.offset, ..entry };
        table.extend(tree.table.into_iter().map(shift));
        bytes.reserve_exact(tree.bytes.len() + table.len() * ENTRY + CHECKSUM);
        bytes.extend(tree.bytes);
        let start = bytes.len();
        for entry in &table {
            bytes.extend_from_slice(&entry.id.0);
            bytes.extend_from_slice(&entry.offset.to_le_bytes());
            bytes.extend_from_slice(&entry.length.to_le_bytes());
        }
        let checksum = blake3::hash(&bytes[start..]);
        bytes.extend_from_slice(checksum.as_bytes());
        (bytes, table)
    }
}

/// Reads the table of a pack whose objects end at `end`.
pub fn parse_table(bytes: &[u8], end: u64) -> Option<Vec<TableEntry>> {
    let (table, checksum) = bytes.split_last_chunk::<CHECKSUM>()?;
    if blake3::hash(table) != *checksum {
        return None;
    }
    let entry = |bytes: &[u8; ENTRY]| {
        let (id, numbers) = bytes.split_first_chunk()?;
        let entry = TableEntry {
            id: ObjectId(*id),
            offset: u32::from_le_bytes(*numbers.first_chunk()?),
            length: u32::from_le_bytes(*numbers.last_chunk()?),
        };
        (u64::from(entry.offset) + u64::from(entry.length) <= end
            && entry.length as usize <= MAX_OBJECT + 5)
            .then_some(entry)
    };
    table.as_chunks().0.iter().map(entry).collect()
}

#[derive(Default)]
pub struct Encoder(Option<zstd::bulk::Compressor<'static>>);

impl Encoder {
    pub fn encode(&mut self, plain: &[u8]) -> io::Result<Vec<u8>> {
        let compressor = match &mut self.0 {
            Some(compressor) => compressor,
            empty => empty.insert(zstd::bulk::Compressor::new(1)?),
        };
        let compressed = compressor.compress(plain)?;
        let (codec, bytes) = if compressed.len() < plain.len() {
            (ZSTD, compressed.as_slice())
        } else {
            (RAW, plain)
        };
        Ok([&[codec][..], &(plain.len() as u32).to_le_bytes(), bytes].concat())
    }
}

#[derive(Default)]
pub struct Decoder(zstd::bulk::Decompressor<'static>);

impl Decoder {
    /// The plain bytes of a stored object, if they are those that `id` names.
    pub fn decode(&mut self, id: ObjectId, stored: &[u8]) -> Option<Vec<u8>> {
        let (&[codec, length @ ..], bytes) = stored.split_first_chunk::<5>()?;
        let length = u32::from_le_bytes(length) as usize;
        let plain = match codec {
            RAW => bytes.to_vec(),
            ZSTD if length <= MAX_OBJECT => self.0.decompress(bytes, length).ok()?,
            _ => return None,
        };
        (plain.len() == length && ObjectId::of(&plain) == id).then_some(plain)
    }
}

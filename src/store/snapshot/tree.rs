//! The stored form of a tree of files. These types are the format: see docs/storage.md.

use std::collections::BTreeMap;
use std::fmt;

use holdover_guest::protocol::{self, BLOCK, SYSTEM_ROOT, Time, WORKSPACE_ROOT};
use serde::{Deserialize, Serialize};

/// The BLAKE3 hash of an object's plain bytes.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ObjectId(pub [u8; 32]);

impl ObjectId {
    pub fn of(bytes: &[u8]) -> Self {
        Self(blake3::hash(bytes).into())
    }

    pub fn from_hex(text: &str) -> Option<Self> {
        blake3::Hash::from_hex(text).ok().map(|hash| Self(hash.into()))
    }
}

impl fmt::Display for ObjectId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        blake3::Hash::from(self.0).fmt(formatter)
    }
}

impl fmt::Debug for ObjectId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

/// A directory's entries, by name.
pub type Entries = BTreeMap<Vec<u8>, Node>;

/// Some of a directory's entries, in order of name. It is stored as one object.
pub type Page = Vec<(Vec<u8>, Node)>;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Node {
    /// Whatever the image has under this name.
    Inherited,
    Directory(Directory),
    Leaf(Leaf),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Directory {
    pub meta: Meta,
    pub pages: Vec<ObjectId>,
    /// Of everything under it.
    pub totals: Totals,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Leaf {
    pub meta: Meta,
    /// The absolute path of the first name of the same inode, if this is not it.
    pub link: Option<Vec<u8>>,
    pub content: Content,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Content {
    /// `data` counts the bytes of its blocks, which is less than `size` if it has holes.
    File {
        size: u64,
        data: u64,
        blocks: BlockList,
    },
    Symlink(Vec<u8>),
    Fifo,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum BlockList {
    Inline(Vec<Block>),
    /// Objects that each hold a `Vec<Block>`, so that an append rewrites only the last.
    Paged(Vec<ObjectId>),
}

impl BlockList {
    /// Its blocks, or its pages.
    pub fn objects(&self) -> Vec<ObjectId> {
        match self {
            Self::Inline(blocks) => blocks.iter().map(|block| block.id).collect(),
            Self::Paged(pages) => pages.clone(),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Block {
    /// Its offset in the file, in blocks.
    pub index: u64,
    /// A bit for each 4 KiB of it that is not a hole.
    pub pages: u16,
    pub id: ObjectId,
}

/// How long the block at `index` is in a file of `size` bytes, if the file has such a block.
pub fn block_length(size: u64, index: u64) -> Option<usize> {
    let left = size.checked_sub(index.checked_mul(BLOCK as u64)?).filter(|left| *left > 0)?;
    Some(left.min(BLOCK as u64) as usize)
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Meta {
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub modified_seconds: i64,
    pub modified_nanos: u32,
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
}

impl Meta {
    pub fn modified(&self) -> Time {
        Time { seconds: self.modified_seconds, nanos: self.modified_nanos }
    }
}

impl From<protocol::Meta> for Meta {
    fn from(protocol::Meta { mode, uid, gid, modified, xattrs }: protocol::Meta) -> Self {
        Self {
            mode,
            uid,
            gid,
            modified_seconds: modified.seconds,
            modified_nanos: modified.nanos,
            xattrs,
        }
    }
}

impl From<Meta> for protocol::Meta {
    fn from(meta: Meta) -> Self {
        Self {
            modified: meta.modified(),
            mode: meta.mode,
            uid: meta.uid,
            gid: meta.gid,
            xattrs: meta.xattrs,
        }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Totals {
    /// Everything but directories.
    pub files: u64,
    /// File content, holes aside.
    pub bytes: u64,
}

impl Totals {
    pub fn of<'a>(nodes: impl IntoIterator<Item = &'a Node>) -> Self {
        nodes.into_iter().map(Node::totals).fold(Self::default(), Self::plus)
    }

    #[must_use]
    pub fn plus(self, other: Self) -> Self {
        Self {
            files: self.files.saturating_add(other.files),
            bytes: self.bytes.saturating_add(other.bytes),
        }
    }
}

impl Node {
    pub fn totals(&self) -> Totals {
        match self {
            Self::Inherited => Totals::default(),
            Self::Directory(directory) => directory.totals,
            Self::Leaf(Leaf { content: Content::File { data, .. }, .. }) => {
                Totals { files: 1, bytes: *data }
            }
            Self::Leaf(_) => Totals { files: 1, bytes: 0 },
        }
    }

    pub fn is_file(&self) -> bool {
        matches!(self, Self::Leaf(Leaf { content: Content::File { .. }, .. }))
    }

    pub fn as_directory(&self) -> Option<&Directory> {
        if let Self::Directory(directory) = self { Some(directory) } else { None }
    }
}

/// The top level of a snapshot. It is stored as a page, whose id names the whole tree.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Root(pub Entries);

impl Root {
    pub fn workspace(&self) -> Option<&Node> {
        self.0.get(WORKSPACE_ROOT)
    }

    /// How the rest of the filesystem differs from the image.
    pub fn system(&self) -> Option<&Node> {
        self.0.get(SYSTEM_ROOT)
    }

    #[must_use]
    pub fn without_system(mut self) -> Self {
        self.0.remove(SYSTEM_ROOT);
        self
    }

    pub fn totals(&self) -> Totals {
        Totals::of(self.0.values())
    }
}

//! Tar archives, as GNU tar, bsdtar and Python write and read them.
//!
//! The `tar` crate parses and formats the headers. Its reader is not used, because it puts no bound
//! on a long name, and misreads pax sparse files and pax values that hold a newline.

mod acl;
mod reader;
mod writer;
mod xattrs;

use std::collections::BTreeMap;
use std::path::PathBuf;

use holdover_guest::protocol::Meta;
pub use reader::{Piece, Reader, inside, refused};
pub use writer::Writer;

const RECORD: usize = 512;

/// The most stretches of data that a sparse file may have.
pub const MAX_SPARSE_RUNS: usize = 1 << 20;

/// The keys and values of a pax header.
type Records = BTreeMap<Vec<u8>, Vec<u8>>;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Entry {
    /// Relative, with no `.` or `..`. Empty for the root.
    pub path: PathBuf,
    pub meta: Meta,
    pub kind: EntryKind,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum EntryKind {
    Directory,
    File { size: u64 },
    Symlink(Vec<u8>),
    HardLink(PathBuf),
    Fifo,
}

fn padding(size: u64) -> usize {
    (size.wrapping_neg() % RECORD as u64) as usize
}

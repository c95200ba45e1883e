//! Tar archives, as GNU tar, bsdtar and Python write and read them.
//!
//! The `tar` crate parses and formats the headers. Its reader is not used, because it puts no bound
//! on a long name, and misreads pax sparse files and pax values that hold a newline.

mod reader;
mod writer;

use std::path::PathBuf;

use holdover_guest::protocol::Meta;
pub use reader::{Piece, Reader};
pub use writer::Writer;

const RECORD: usize = 512;
const XATTR_PREFIX: &str = "SCHILY.xattr.";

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

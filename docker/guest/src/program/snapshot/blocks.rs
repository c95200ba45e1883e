//! Cuts a file into blocks, and recognises those that have not changed.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use crate::program::coverage;
use crate::program::sys::{self, Stat};
use crate::protocol::{BLOCK, PAGE, pages_with_data};

/// The index and hash of each block of a file that is longer than one block, in order.
pub type BlockHashes = Arc<Vec<(u64, u64)>>;

/// Its key is random and never leaves the guest, so no content can be made to collide.
#[derive(Default)]
pub struct BlockHasher(RandomState);

impl BlockHasher {
    pub fn hash(&self, pages: u16, bytes: &[u8]) -> u64 {
        self.0.hash_one((pages, bytes))
    }
}

pub struct Block {
    pub index: u64,
    pub pages: u16,
    pub bytes: Vec<u8>,
}

/// Reads the blocks of a file that may hold data.
pub struct Blocks<'a> {
    file: &'a File,
    size: u64,
    /// It has holes and its filesystem will not say where, so pages of zeros stand for them.
    hides_holes: bool,
    /// The stretch of data that is being read, from the first byte not yet in a block.
    data: Range<u64>,
    /// Where the last stretch begins, if that is known without asking the filesystem.
    tail: Option<u64>,
}

impl<'a> Blocks<'a> {
    pub fn of(file: &'a File, stat: &Stat) -> io::Result<Self> {
        let size = stat.size;
        let mut blocks = Self { file, size, hides_holes: false, data: 0..size, tail: None };
        // On gVisor, a file seems to take as much space as it is long.
        if coverage::is_gvisor() {
            blocks.hides_holes = true;
        } else if stat.allocated < size {
            blocks.data = 0..0;
            blocks.hides_holes = blocks.find_data()? && blocks.data == (0..size);
        }
        Ok(blocks)
    }

    /// Reads only `length` bytes, a whole number of blocks, at each end of a much larger file.
    pub fn at_ends(file: &'a File, size: u64, length: u64) -> Self {
        let tail = (size - length) / BLOCK as u64 * BLOCK as u64;
        Self { file, size, hides_holes: true, data: 0..length, tail: Some(tail) }
    }

    pub fn hides_holes(&self) -> bool {
        self.hides_holes
    }

    /// Makes `data` the next stretch, if the last is used up and there is another.
    fn find_data(&mut self) -> io::Result<bool> {
        if self.data.is_empty() && self.data.end < self.size {
            let next = match self.tail {
                Some(tail) => tail..self.size,
                None => sys::next_data(self.file, self.data.end)?.unwrap_or(self.size..self.size),
            };
            self.data = next.start.min(self.size)..next.end.min(self.size);
        }
        Ok(!self.data.is_empty())
    }

    /// The next block, read into `buffer`. Where holes are hidden, it may have no pages of data.
    pub fn next(&mut self, mut buffer: Vec<u8>) -> io::Result<Option<Block>> {
        if !self.find_data()? {
            return Ok(None);
        }
        let index = self.data.start / BLOCK as u64;
        let start = index * BLOCK as u64;
        let end = self.size.min(start + BLOCK as u64);
        let mut pages = 0u32;
        while self.find_data()? && self.data.start < end {
            let run_end = self.data.end.min(end);
            let (first, last) =
                ((self.data.start - start) as usize / PAGE, (run_end - 1 - start) as usize / PAGE);
            pages |= (2 << last) - (1 << first);
            self.data.start = run_end;
        }
        buffer.resize((end - start) as usize, 0);
        self.file.read_exact_at(&mut buffer, start)?;
        let pages = if self.hides_holes { pages_with_data(&buffer) } else { pages as u16 };
        Ok(Some(Block { index, pages, bytes: buffer }))
    }
}

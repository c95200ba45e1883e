//! Cuts a file into blocks, and recognises those that have not changed.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use crate::program::sys::{self, Stat};
use crate::protocol::{BLOCK, PAGE, pages_with_data};

/// The index and hash of each block of a file that has several, in order.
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

/// Reads the blocks of a file that hold data.
pub struct Blocks<'a> {
    file: &'a File,
    size: u64,
    sparse: bool,
    /// It has holes and its filesystem will not say where, so pages of zeros stand for them.
    hides_holes: bool,
    /// The stretch of data that is being read, from the first byte not yet in a block.
    data: Range<u64>,
}

impl<'a> Blocks<'a> {
    pub fn of(file: &'a File, stat: &Stat) -> Self {
        let sparse = stat.allocated < stat.size;
        Self {
            file,
            size: stat.size,
            sparse,
            hides_holes: false,
            data: 0..if sparse { 0 } else { stat.size },
        }
    }

    /// Makes `data` the next stretch, if the last is used up and there is another.
    fn find_data(&mut self) -> io::Result<bool> {
        if self.data.is_empty() && self.sparse && self.data.end < self.size {
            let next = sys::next_data(self.file, self.data.end)?.unwrap_or(self.size..self.size);
            self.hides_holes = next == (0..self.size);
            self.data = next.start.min(self.size)..next.end.min(self.size);
        }
        Ok(!self.data.is_empty())
    }

    /// The next block, read into `buffer`.
    pub fn next(&mut self, mut buffer: Vec<u8>) -> io::Result<Option<Block>> {
        while let Some(mut block) = self.read(buffer)? {
            if self.hides_holes {
                block.pages = pages_with_data(&block.bytes);
            }
            if block.pages != 0 {
                return Ok(Some(block));
            }
            buffer = block.bytes;
        }
        Ok(None)
    }

    fn read(&mut self, mut buffer: Vec<u8>) -> io::Result<Option<Block>> {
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
        Ok(Some(Block { index, pages: pages as u16, bytes: buffer }))
    }
}

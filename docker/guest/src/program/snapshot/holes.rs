//! Reads sparse files in a time that depends on their data, and not on their length.
//!
//! Most filesystems say where a file's holes are. fuse-overlayfs does not, so there the only way
//! to find the data in a terabyte of holes is to read the terabyte.

use std::cell::Cell;
use std::ffi::CStr;
use std::fs::File;
use std::path::Path;

use super::blocks::{Block, Blocks};
use super::index::over_limit;
use crate::program::call::Call;
use crate::program::fault::{Context, Result};
use crate::program::sys::{Dir, Stat};
use crate::protocol::{BLOCK, PAGE};

/// The holes that one capture reads through before it gives up. That takes a few seconds.
const MAX_HOLES_READ: u64 = 2 << 30;

/// A file that has given this many zeros is sparse, and not merely compressed by its filesystem.
const SURELY_SPARSE: u64 = 64 << 20;

/// Reading this many bytes of holes is quicker than proving that they are holes.
const FEW_HOLES: u64 = 1 << 20;

pub struct OpenLeaf<'a> {
    pub dir: &'a Dir,
    pub name: &'a CStr,
    pub path: &'a Path,
    pub file: &'a File,
    pub stat: &'a Stat,
}

/// Reads the files of one capture.
pub struct DataReader<'a> {
    call: &'a Call,
    /// A filesystem that hides holes, and is known to report the space that a file takes.
    fuse_overlay: Option<u32>,
    holes_read: Cell<u64>,
}

impl<'a> DataReader<'a> {
    pub fn new(call: &'a Call, fuse_overlay: Option<u32>) -> Self {
        Self { call, fuse_overlay, holes_read: Cell::new(0) }
    }

    /// Gives `visit` each block that has data. It may hand the block's buffer back for reuse.
    pub fn read(&self, leaf: &OpenLeaf, visit: impl FnMut(Block) -> Result<Vec<u8>>) -> Result<()> {
        let blocks = Blocks::of(leaf.file, leaf.stat).at(leaf.path)?;
        let holes = leaf.stat.size.saturating_sub(leaf.stat.allocated);
        if !blocks.hides_holes() {
            self.drain(leaf, blocks, 0, visit)
        } else if holes > FEW_HOLES
            && self.fuse_overlay == Some(leaf.stat.device)
            && let Some(length) = self.ends_with_all_data(leaf)?
        {
            self.drain(leaf, Blocks::at_ends(leaf.file, leaf.stat.size, length), 0, visit)
        } else {
            self.drain(leaf, blocks, holes, visit)
        }
    }

    /// How much of each end of a file holds all of its data, as it does after `truncate`. The
    /// middle is a hole if the data at the ends is exactly what the file takes on disk.
    fn ends_with_all_data(&self, leaf: &OpenLeaf) -> Result<Option<u64>> {
        // What a process has written takes no space until it has reached the FUSE server.
        leaf.file.sync_data().at(leaf.path)?;
        let allocated = leaf.dir.stat_uncached(leaf.name).at(leaf.path)?.allocated;
        let length = allocated.next_multiple_of(BLOCK as u64) + BLOCK as u64;
        if length > leaf.stat.size / 4 {
            return Ok(None);
        }
        let mut found = 0;
        self.drain(leaf, Blocks::at_ends(leaf.file, leaf.stat.size, length), 0, |block| {
            found += data_bytes(&block);
            Ok(block.bytes)
        })?;
        Ok((found == allocated).then_some(length))
    }

    /// `holes` is how much of what `blocks` will read may be holes.
    fn drain(
        &self,
        leaf: &OpenLeaf,
        mut blocks: Blocks,
        holes: u64,
        mut visit: impl FnMut(Block) -> Result<Vec<u8>>,
    ) -> Result<()> {
        let (before, mut zeros, mut buffer) = (self.holes_read.get(), 0, Vec::new());
        while let Some(block) = blocks.next(buffer).at(leaf.path)? {
            self.call.check()?;
            zeros += (block.bytes.len() as u64).saturating_sub(data_bytes(&block));
            let expected = if zeros > SURELY_SPARSE { holes } else { zeros.min(holes) };
            if before + expected > MAX_HOLES_READ {
                return Err(over_limit(format!(
                    "{:?} is sparse, and its filesystem does not say where its data is; a save \
                     reads at most {} GiB of such holes, so remove the file, move it into \
                     /workspace, or add it to `exclude`",
                    leaf.path,
                    MAX_HOLES_READ >> 30
                )));
            }
            buffer = if block.pages == 0 { block.bytes } else { visit(block)? };
        }
        self.holes_read.set(before + zeros.min(holes));
        Ok(())
    }
}

fn data_bytes(block: &Block) -> u64 {
    u64::from(block.pages.count_ones()) * PAGE as u64
}

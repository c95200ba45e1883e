//! Receives a stream of items and writes their blocks, for restores and uploads alike.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use crate::program::call::Call;
use crate::program::fault::{Result, unexpected_input};
use crate::protocol::{BLOCK, Input, Item, data_runs};

/// The items of a call's input, up to its end.
pub fn receive(call: &Call) -> impl Iterator<Item = Result<Item>> {
    let mut batch = Vec::new().into_iter();
    std::iter::from_fn(move || {
        while batch.as_slice().is_empty() {
            match call.receive() {
                Ok(Input::Items { items }) => batch = items.into_iter(),
                Ok(Input::End) => return None,
                other => return Some(other.and(Err(unexpected_input()))),
            }
        }
        batch.next().map(|item| call.check().map(|()| item))
    })
    .fuse()
}

/// Writes the pages that hold data, so that the others are holes. Gives where the last one ends.
pub fn write_block(file: &File, index: u64, pages: u16, bytes: &[u8]) -> io::Result<u64> {
    data_runs(pages, bytes.len()).try_fold(0, |_, run| {
        let [start, end] = [run.start, run.end].map(|at| index * BLOCK as u64 + at as u64);
        file.write_all_at(&bytes[run], start).map(|()| end)
    })
}

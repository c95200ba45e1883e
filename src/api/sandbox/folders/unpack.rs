//! Turns an uploaded tar into the items that a guest unpacks.

use std::collections::HashSet;
use std::io::Read;

use holdover_guest::protocol::{BLOCK, Item, Leaf, Limits, Listing, pages_with_data};

use crate::model::{Error, Result, bytes_of};
use crate::store::archive::{self, Entry, EntryKind, Piece};

pub fn items(
    tar: impl Read,
    limits: Limits,
    sink: &mut dyn FnMut(Item) -> Result<()>,
) -> Result<()> {
    let mut tar = archive::Reader::new(tar)?;
    let (mut entries, mut bytes, mut symlinks) = (0, 0u64, HashSet::new());
    while let Some(Entry { path, mut meta, kind }) = tar.next_entry()? {
        let size = if let EntryKind::File { size } = kind { Some(size) } else { None };
        (entries, bytes) = (entries + 1, bytes.saturating_add(size.unwrap_or(0)));
        if entries > limits.entries || bytes > limits.bytes {
            let why = "is larger than `max_snapshot_entries` or `max_snapshot_bytes` allow";
            return Err(Error::InvalidRequest(format!("the archive {why}")));
        }
        let first = if let EntryKind::HardLink(first) = &kind { Some(first) } else { None };
        let above_first = first.into_iter().flat_map(|first| first.ancestors().skip(1));
        if path.ancestors().chain(above_first).any(|above| symlinks.contains(above)) {
            let why = "leads through a symlink, and so could escape the root";
            return Err(archive::refused(&path, why));
        }
        let (name, link) = (bytes_of(&path)?, first.map(bytes_of).transpose()?);
        let links_to_symlink = first.is_some_and(|first| symlinks.contains(first));
        if links_to_symlink || matches!(kind, EntryKind::Symlink(_)) {
            symlinks.insert(path);
        }
        meta.xattrs.clear();
        sink(match kind {
            EntryKind::Directory => Item::Enter { name, meta, listing: Listing::Changes },
            EntryKind::Symlink(target) => {
                Item::Leaf { name, meta, leaf: Leaf::Symlink { target }, link }
            }
            EntryKind::Fifo => Item::Leaf { name, meta, leaf: Leaf::Fifo, link },
            _ => Item::Leaf { name, meta, leaf: Leaf::File { size: size.unwrap_or(0) }, link },
        })?;
        let Some(size) = size else { continue };
        // The short block that ends the file is sent even if it is a hole, or empty.
        let (last, mut tail) = (size / BLOCK as u64, vec![0; (size % BLOCK as u64) as usize]);
        let mut send = |index, bytes: Vec<u8>| {
            sink(Item::Block { index, pages: pages_with_data(&bytes), bytes })
        };
        while let Some(Piece { offset, bytes, .. }) = tar.next_piece()? {
            match offset / BLOCK as u64 {
                index if index == last => tail = bytes,
                index => send(index, bytes)?,
            }
        }
        send(last, tail)?;
    }
    Ok(())
}

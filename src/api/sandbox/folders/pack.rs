//! Turns the items that a guest sends of a folder into a tar.

use std::io::Write;

use holdover_guest::protocol::{BLOCK, Item, Leaf, Meta, Output, Reply};

use crate::guest::{Call, Incoming};
use crate::model::{Error, Result};
use crate::store::archive::{self, Entry, EntryKind};
use crate::support::runtime::Bridge;

pub async fn next_items(call: &mut Call) -> Result<Option<Vec<Item>>> {
    match call.next().await? {
        Incoming::Output(Output::Items { items }) => Ok(Some(items)),
        Incoming::Reply(Reply::Done) => Ok(None),
        _ => Err(Error::unexpected_answer()),
    }
}

/// Writes the `first` items, which have already arrived, and then the rest of the call's.
pub fn tar(bridge: &Bridge, first: Vec<Item>, mut call: Call, out: impl Write) -> Result<()> {
    let (mut tar, mut batch) = (archive::Writer::new(out), first.into_iter());
    let mut next = || -> Result<Option<Item>> {
        while batch.as_slice().is_empty()
            && let Some(items) = bridge.wait(next_items(&mut call))?
        {
            batch = items.into_iter();
        }
        Ok(batch.next())
    };
    while let Some(item) = next()? {
        let entry = entry(item).ok_or_else(Error::unexpected_answer)?;
        tar.add(&entry, |out| {
            let mut left = if let EntryKind::File { size } = entry.kind { size } else { 0 };
            while let Some(Item::Block { bytes, .. }) = next()? {
                left = left.checked_sub(bytes.len() as u64).ok_or_else(Error::unexpected_answer)?;
                out.write_all(&bytes).map_err(Error::from_io)?;
                match (bytes.len(), left) {
                    (BLOCK, _) => {}
                    (_, 0) => return Ok(()),
                    _ => break,
                }
            }
            let path = &entry.path;
            Err(Error::InvalidRequest(format!("{path:?} shrank while it was read; try again")))
        })?;
    }
    tar.finish()
}

/// `None` for an item that is no entry, or that would escape the archive's root.
fn entry(item: Item) -> Option<Entry> {
    let (name, meta, kind) = match item {
        Item::Enter { name, meta, .. } => (name, meta, EntryKind::Directory),
        Item::Leaf { name, meta, leaf, link } => {
            let kind = match (link, leaf) {
                (Some(first), _) => EntryKind::HardLink(archive::inside(&first)?),
                (_, Leaf::File { size }) => EntryKind::File { size },
                (_, Leaf::Symlink { target }) => EntryKind::Symlink(target),
                (_, Leaf::Fifo) => EntryKind::Fifo,
            };
            (name, meta, kind)
        }
        _ => return None,
    };
    let meta = Meta { mode: meta.mode & 0o7777, xattrs: Vec::new(), ..meta };
    Some(Entry { path: archive::inside(&name)?, meta, kind })
}

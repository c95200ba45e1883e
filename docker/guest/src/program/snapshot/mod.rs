//! The guest's side of snapshots: a capture sends what has changed, and a restore writes it back.

mod aliases;
mod blocks;
mod capture;
mod holes;
mod image;
mod index;
mod links;
mod parallel;
mod restore;
mod scan;
mod workspace;
mod writers;
mod xattrs;

use std::fs::File;
use std::thread;
use std::time::Duration;

use super::call::Call;
use super::fault::{Result, unexpected_input};
use super::process::{self, Frozen};
use super::{Guest, disk_watch, files, sys};
use crate::protocol::{Captured, FaultKind, Input, Output, WORKSPACE};
use blocks::BlockHasher;
use holes::DataReader;
pub use image::Image;
use index::Node;
use scan::{Purpose, Scan};

/// How long processes stay frozen for a host that has stopped reading.
const PATIENCE: Duration = Duration::from_secs(120);

/// The index of the last snapshot that the host committed, which the next capture compares with.
#[derive(Default)]
pub struct Snapshots {
    tag: Option<Vec<u8>>,
    roots: Vec<Node>,
    hasher: BlockHasher,
    aliases: aliases::Aliases,
    writers: writers::Writers,
    /// The attributes that the restore could not set, until a receipt has counted them.
    unrestored_xattrs: u64,
}

impl Snapshots {
    pub fn capture(&mut self, guest: &Guest, call: &Call, base: Option<Vec<u8>>) -> Result<()> {
        let old = if base.is_some() && base == self.tag { self.roots.as_slice() } else { &[] };
        let (roots, summary) = {
            let _still = guest.still();
            let frozen = Frozen::everything()?;
            call.set_patience(Some(PATIENCE));
            let mapped =
                if frozen.any { process::shared_writable_inodes()? } else { Default::default() };
            let scan = Scan::new(guest, Some(call), Purpose::Capture, mapped)?;
            let mut roots = scan.run(old)?;
            self.aliases.resolve(&mut roots, &(files::temporary_prefix(&guest.setup()) + "link"));
            self.writers.mark(&mut roots)?;
            index::finish(&mut roots, &guest.setup().limits)?;
            let data = DataReader::new(call, scan.fuse_overlay(&roots));
            capture::send_changes(call, &self.hasher, &data, old, &mut roots)?;
            let skipped = index::skipped(&roots) + self.unrestored_xattrs;
            (
                roots,
                Captured {
                    skipped,
                    busy: frozen.any || guest.background.is_serving(guest),
                    finished_services: guest.background.finished_services(),
                },
            )
        };
        call.set_patience(None);
        call.send(Output::Captured { summary })?;
        let Input::Commit { tag } = call.receive()? else { return Err(unexpected_input()) };
        (self.tag, self.roots, self.unrestored_xattrs) = (Some(tag), roots, 0);
        self.writers.committed();
        Ok(())
    }

    pub fn restore(
        &mut self,
        guest: &Guest,
        call: &Call,
        tag: Vec<u8>,
        give_to_user: bool,
    ) -> Result<()> {
        self.tag = None;
        let written = restore::receive(guest, call, &self.hasher, give_to_user)?;
        self.unrestored_xattrs += written.refused_xattrs;
        flush_in_background();
        let scanned = Scan::new(guest, Some(call), Purpose::Index, Default::default())?.run(&[]);
        disk_watch::start_from(scanned.as_deref().ok().map(index::allocated));
        // Without a tag, the next capture sends everything.
        let mut roots = match scanned {
            _ if written.differs => return Ok(()),
            // A limit that has been lowered must not keep the owner from going in to clean up.
            Err(fault) if fault.kind == FaultKind::OverLimit => return Ok(()),
            scanned => scanned?,
        };
        roots.retain(|root| written.roots.iter().any(|name| name == root.name.to_bytes()));
        self.writers.mark(&mut roots)?;
        index::name_hard_links(&mut roots);
        index::attach_block_hashes(&mut roots, &written.block_hashes);
        (self.tag, self.roots) = (Some(tag), roots);
        Ok(())
    }
}

/// Restored files should reach the disk soon, in case of a power cut. The kernel would wait half a
/// minute.
fn flush_in_background() {
    let warn = |error| super::warn(format_args!("flushing the workspace: {error}"));
    let flush = || File::open(WORKSPACE).and_then(|workspace| sys::sync_filesystem(&workspace));
    thread::Builder::new().spawn(move || flush().unwrap_or_else(warn)).map_or_else(warn, drop);
}

/// Readies a container in which nothing has run.
pub fn prepare(guest: &Guest, call: &Call) -> Result<()> {
    workspace::give_to_user(&guest.setup())?;
    disk_watch::start_from(Some(0));
    guest.image.record(guest, call)
}

/// The disk space that the sandbox's own files take.
pub fn disk_usage(guest: &Guest) -> Result<u64> {
    Ok(index::allocated(&Scan::new(guest, None, Purpose::Measure, Default::default())?.run(&[])?))
}

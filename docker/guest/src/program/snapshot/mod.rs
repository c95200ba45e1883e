//! Finds what has changed, sends it, and writes it back.

mod blocks;
mod capture;
mod image;
mod index;
mod parallel;
mod restore;
mod scan;

use std::os::unix::fs::chown;
use std::time::Duration;

use super::Guest;
use super::call::Call;
use super::fault::{Context, Result, unexpected_input};
use super::process::{self, Frozen};
use super::users::User;
use crate::protocol::{Captured, FaultKind, Input, Output, WORKSPACE};
use blocks::BlockHasher;
pub use image::Image;
use index::Node;
use scan::{Purpose, Scan};

/// How long processes stay frozen for a host that has stopped reading.
const PATIENCE: Duration = Duration::from_secs(120);

/// The guest's memory of the last snapshot that the host committed.
#[derive(Default)]
pub struct Snapshots {
    tag: Option<Vec<u8>>,
    roots: Vec<Node>,
    hasher: BlockHasher,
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
            let mut roots = Scan::new(guest, Purpose::Capture, mapped)?.run(old)?;
            let skipped = index::finish(&mut roots, &guest.setup().limits)?;
            capture::send_changes(call, &self.hasher, old, &mut roots)?;
            (
                roots,
                Captured {
                    skipped,
                    busy: frozen.any,
                    finished_services: guest.background.finished_services(),
                },
            )
        };
        call.set_patience(None);
        call.send(Output::Captured { summary })?;
        let Input::Commit { tag } = call.receive()? else { return Err(unexpected_input()) };
        (self.tag, self.roots) = (Some(tag), roots);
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
        flush_in_background();
        // Without a tag, the next capture sends everything.
        let mut roots = match Scan::new(guest, Purpose::Index, Default::default())?.run(&[]) {
            _ if written.differs => return Ok(()),
            // A limit that has been lowered must not keep the owner from going in to clean up.
            Err(fault) if fault.kind == FaultKind::OverLimit => return Ok(()),
            scanned => scanned?,
        };
        roots.retain(|root| written.roots.iter().any(|name| name == root.name.to_bytes()));
        index::name_hard_links(&mut roots);
        index::attach_block_hashes(&mut roots, &written.block_hashes);
        (self.tag, self.roots) = (Some(tag), roots);
        Ok(())
    }
}

/// After a power cut the container is taken for the scope's files, so they should reach the disk
/// soon. The kernel would take half a minute.
fn flush_in_background() {
    let flush = || {
        if let Err(error) = std::fs::File::open(WORKSPACE)
            .and_then(|workspace| super::sys::sync_filesystem(&workspace))
        {
            eprintln!("holdover guest: flushing the workspace: {error}");
        }
    };
    if let Err(error) = std::thread::Builder::new().spawn(flush) {
        eprintln!("holdover guest: flushing the workspace: {error}");
    }
}

/// Readies a container in which nothing has run.
pub fn prepare(guest: &Guest, call: &Call) -> Result<()> {
    let setup = guest.setup();
    let user = User::resolve(&setup.user)?;
    chown(WORKSPACE, Some(user.uid), Some(user.gid)).context(WORKSPACE)?;
    guest.image.record(guest, call)
}

/// The disk space that the sandbox's own files take.
pub fn disk_usage(guest: &Guest) -> Result<u64> {
    Ok(index::allocated(&Scan::new(guest, Purpose::Measure, Default::default())?.run(&[])?))
}

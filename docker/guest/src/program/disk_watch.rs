//! Stops a sandbox that keeps filling the host's disk.
//!
//! Docker cannot limit a container's disk on most filesystems. Watching free space is nearly free,
//! so the sandbox is only measured after the disk has lost some. Being large is no offence, only
//! growing, so the owner of a full sandbox can still run commands to clean it up.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use super::fault::{Context, Result};
use super::{Guest, process, snapshot, sys};
use crate::protocol::{FaultKind, ToHost};

const INTERVAL: Duration = Duration::from_millis(500);

/// With less than this free on the host, no sandbox may go on growing.
const RESERVE: u64 = 512 * 1024 * 1024;

const MAX_STEP: u64 = 128 * 1024 * 1024;

static KILLS: AtomicU64 = AtomicU64::new(0);

/// How often the watch has killed the sandbox's processes. It rises before they die, so a command
/// that ends with another count than it began with was killed for the disk.
pub fn kills() -> u64 {
    KILLS.load(SeqCst)
}

#[derive(Default)]
struct Watch {
    /// The most free space seen since the sandbox was last measured.
    most_free: u64,
    /// Its size when it was last seen to shrink, or to be within its limit.
    accepted: Option<u64>,
}

pub fn run(guest: &Guest) -> io::Result<()> {
    let mut watch = Watch::default();
    loop {
        thread::sleep(INTERVAL);
        if let Err(fault) = watch.check(guest) {
            eprintln!("holdover guest: watching the disk: {}", fault.message);
        }
    }
}

impl Watch {
    fn check(&mut self, guest: &Guest) -> Result<()> {
        let limit = guest.setup().disk;
        let step = (limit / 8).min(MAX_STEP);
        let free = sys::free_space(c"/workspace").context("reading free space")?;
        self.most_free = self.most_free.max(free);
        if limit == 0 || self.most_free - free < step {
            return Ok(());
        }
        self.most_free = free;
        if !process::anything_runs()? && !guest.uploads.any() {
            return Ok(());
        }

        let used = match snapshot::disk_usage(guest) {
            Ok(used) => used + process::deleted_but_open_bytes()?,
            // Too many entries to measure, and the disk is still shrinking.
            Err(fault) if fault.kind == FaultKind::OverLimit => {
                self.accepted.unwrap_or(0).max(limit) + step + 1
            }
            Err(fault) => return Err(fault),
        };
        // The first measure cannot tell who is using the disk up, so it only sets the mark.
        let accepted = *self.accepted.get_or_insert(used);
        if used < accepted || (used <= limit && free >= RESERVE) {
            self.accepted = Some(used);
        } else if used - accepted >= step {
            self.accepted = Some(used);
            guest.uploads.abort_all();
            guest.background.interrupt_services();
            // Said first, so that the host knows why by the time that the commands end.
            if let Some(nonce) = guest.outbox.attachment() {
                guest.outbox.tell(nonce, &ToHost::DiskFilled { used });
            }
            // The command that comes to clean up must not be caught too.
            let _no_new_commands = guest.still();
            KILLS.fetch_add(1, SeqCst);
            process::kill_all_but(&[])?;
        }
        Ok(())
    }
}

//! The guest's side of snapshots: a capture sends what has changed, and a restore writes it back.

mod aliases;
mod blocks;
mod capture;
mod compare;
mod holes;
mod image;
mod index;
mod journal;
mod leftovers;
mod links;
mod parallel;
mod parked;
mod probe;
mod restore;
mod scan;
mod tally;
mod tracker;
mod workspace;
mod writers;
mod xattrs;

use std::ffi::CStr;
use std::fs::File;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use super::call::Call;
use super::coverage::{self, Coverage, RootKind};
use super::fault::{Context, Result, unexpected_input};
use super::process::{self, Frozen, InUse};
use super::{Guest, connection, disk_watch, identity, sys, warn};
use crate::protocol::{
    Captured, FaultKind, Input, MISSED_PATHS, Output, PARKING_ROOM, ToHost, WORKSPACE,
};
use blocks::BlockHasher;
use holes::DataReader;
pub use image::Image;
use index::Node;
use journal::Filesystem;
use leftovers::unfit;
use parked::Parked;
use probe::Pace;
pub use probe::await_change;
use scan::{Purpose, Scan};
use tally::Tally;
use tracker::Tracker;

/// How long processes stay frozen for a host that has stopped reading.
const PATIENCE: Duration = Duration::from_secs(120);

/// What the guest knows of the last snapshot that the host committed.
#[derive(Default)]
pub struct Snapshots {
    tag: Option<Vec<u8>>,
    tracker: Tracker,
    /// Its index, while that is still in the file in which the boot before left it.
    parked: Option<Parked>,
    hasher: BlockHasher,
    /// The attributes that the restore could not set, until a receipt has counted them.
    unrestored_xattrs: u64,
    pace: Pace,
}

fn in_use(any_process: bool) -> Result<InUse> {
    if any_process { process::files_in_use(!coverage::is_gvisor()) } else { Ok(InUse::default()) }
}

impl Snapshots {
    /// Before anything has run in this boot.
    pub fn at_boot() -> Self {
        LazyLock::force(&leftovers::AT_BOOT);
        // Without it, the container is not woken.
        Self { parked: Parked::take().unwrap_or_default(), ..Self::default() }
    }

    /// Leaves the index of the snapshot `tag`, or none if the guest knows another. Says which.
    fn select(&mut self, tag: Option<&Vec<u8>>) -> bool {
        let is_known = tag.is_some() && tag == self.tag.as_ref();
        match self.parked.take().filter(|_| is_known).map(Parked::roots) {
            Some(Ok(roots)) => self.tracker.set_index(roots),
            None if is_known => {}
            unknown => {
                unknown
                    .into_iter()
                    .filter_map(Result::err)
                    .for_each(|error| warn(format_args!("reading the parked index: {error}")));
                self.tag = None;
                self.tracker.set_index(Vec::new());
            }
        }
        self.tag.is_some()
    }

    pub fn capture(&mut self, guest: &Guest, call: &Call, base: Option<Vec<u8>>) -> Result<()> {
        self.select(base.as_ref());
        let (scanned, summary) = {
            let _still = guest.still();
            let (began, frozen) = (Instant::now(), Frozen::everything()?);
            call.set_patience(Some(PATIENCE));
            let scan = Scan::new(guest, Some(call), Purpose::Capture, in_use(frozen.any)?)?;
            let mut scanned = self.tracker.scan(guest, &scan, Purpose::Capture)?;
            let (old, new) = (&self.tracker.roots, &mut scanned.roots);
            self.tracker.tally(new).check(new.len(), &guest.setup().limits)?;
            let data = DataReader::new(call, scan.fuse_overlay(new));
            capture::send_changes(call, &self.hasher, &data, old, new)?;
            let summary = Captured {
                skipped: self.tracker.tally(new).skipped as u64 + self.unrestored_xattrs,
                busy: frozen.any || guest.background.is_serving(guest),
                walked: !new.last().is_some_and(Node::is_patch),
                finished_services: guest.background.finished_services(),
            };
            // One process alone is the spare supervisor, which has no work to be kept from.
            let frozen_for = if frozen.count() > 1 { began.elapsed() } else { Duration::ZERO };
            self.pace = Pace::after(frozen_for, scan.has_suspects.load(SeqCst));
            (scanned, summary)
        };
        call.set_patience(None);
        call.send(Output::Captured { summary })?;
        let Input::Commit { tag } = call.receive()? else { return Err(unexpected_input()) };
        (self.tag, self.unrestored_xattrs) = (Some(tag), 0);
        self.tracker.commit(scanned);
        Ok(())
    }

    pub fn is_unchecked(&self) -> bool {
        self.tracker.is_unchecked
    }

    /// Checks the journal against a walk, and tells the host what it has missed. Says whether the
    /// files differ from the last snapshot.
    pub fn check(&mut self, guest: &Guest, call: Option<&Call>) -> Result<bool> {
        if !self.tracker.is_unchecked {
            return Ok(self.tracker.has_found_change);
        }
        let _still = guest.still();
        let frozen = Frozen::everything()?;
        let scan = Scan::new(guest, call, Purpose::Check, in_use(frozen.any)?)?;
        let (mut count, mut paths) = (0, Vec::new());
        for new in self.tracker.scan(guest, &scan, Purpose::Check)?.roots {
            let (filesystem, mut has_changed) = (Filesystem::named(new.name.to_bytes()), false);
            let Some(old) = index::find(&self.tracker.roots, &new.name) else { continue };
            let has_firm_times = scan.fuse_overlay(std::slice::from_ref(&new)).is_none();
            compare::differences(old, &new, self.tracker.dirty(filesystem), &mut |found| {
                let was_missed =
                    found.is_unforeseen && (found.shows || (found.has_new_mtime && has_firm_times));
                (has_changed, count) = (true, count + u64::from(was_missed));
                if was_missed && paths.len() < MISSED_PATHS {
                    paths.push(format!("{:.1024}", found.path.to_string_lossy()));
                }
            });
            if has_changed {
                self.tracker.has_found_change = true;
                self.tracker
                    .journal()
                    .into_iter()
                    .for_each(|journal| journal.require_walk(filesystem));
            }
        }
        if count > 0 {
            connection::tell(&ToHost::Missed { count, paths });
        }
        self.tracker.is_unchecked = false;
        Ok(self.tracker.has_found_change)
    }

    /// Fails unless the container has exactly the snapshot `held`, and nothing that a new one would not.
    fn confirm(&mut self, guest: &Guest, call: &Call, held: &Vec<u8>) -> Result<()> {
        if !self.select(Some(held)) {
            return Err(unfit("it holds another snapshot"));
        } else if self.tracker.tally(&[]).skipped > 0 {
            return Err(unfit("it has things that no snapshot keeps"));
        }
        let scan = Scan::new(guest, Some(call), Purpose::Capture, InUse::default())?;
        let (mut scanned, mut first) = (self.tracker.scan(guest, &scan, Purpose::Capture)?, None);
        scanned.roots.retain(|new| {
            let old = index::find(&self.tracker.roots, &new.name);
            old.inspect(|old| {
                compare::differences(old, new, None, &mut |found| {
                    first = first.take().or(Some(found.path.to_owned()))
                })
            })
            .is_some()
        });
        first.map_or(Ok(()), |path| Err(unfit(format_args!("{path:?} has changed"))))?;
        self.tracker.commit(scanned);
        // Nothing has ever run in a container of the pool.
        if identity::holds_work(guest) { leftovers::clear(guest, &scan.coverage) } else { Ok(()) }
    }

    pub fn restore(
        &mut self,
        guest: &Guest,
        call: &Call,
        held: Option<Vec<u8>>,
        tag: Vec<u8>,
        give_to_user: bool,
    ) -> Result<()> {
        match &held {
            Some(held) => self.confirm(guest, call, held)?,
            None => drop(self.select(None)),
        }
        self.tag = None;
        let written = restore::receive(guest, call, &self.hasher, give_to_user)?;
        self.unrestored_xattrs += written.refused_xattrs;
        flush_in_background();
        let scan = Scan::new(guest, Some(call), Purpose::Index, InUse::default())?;
        let mut scanned = match self.tracker.scan(guest, &scan, Purpose::Index) {
            // A limit that has been lowered must not keep the owner from going in to clean up.
            Err(fault) if fault.kind == FaultKind::OverLimit => {
                disk_watch::start_from(None);
                return Ok(());
            }
            scanned => scanned?,
        };
        let tally = self.tracker.tally(&scanned.roots);
        disk_watch::start_from(Some(tally.allocated as u64));
        scanned.roots.retain(|root| written.roots.iter().any(|name| name == root.name.to_bytes()));
        index::attach_block_hashes(&mut scanned.roots, &written.block_hashes);
        self.tracker.commit(scanned);
        // Without a tag, the next capture sends everything.
        self.tag = (!written.differs).then_some(tag);
        Ok(())
    }

    pub fn park(&mut self, guest: &Guest, tag: Vec<u8>) -> Result<()> {
        if !self.select(Some(&tag)) || process::anything_runs()? {
            return Err(unfit("it does not hold that snapshot alone"));
        } else if sys::free_space(c"/workspace").context(WORKSPACE)? < PARKING_ROOM {
            return Err(unfit("its disk is short of space"));
        }
        let used = disk_watch::last_measured().max(self.tracker.tally(&[]).allocated as u64);
        let is_fuse = Coverage::now(&guest.setup())?.root == RootKind::FuseOverlay;
        parked::write(tag, used, &mut self.tracker.roots, is_fuse).context("writing the index")?;
        guest.is_parked.store(true, SeqCst);
        Ok(())
    }

    /// The index is read only when it is needed, so that the first command does not wait for it.
    pub fn wake(&mut self, tag: Vec<u8>) -> Result<()> {
        let parked = self.parked.as_ref().filter(|parked| parked.header.tag == tag);
        let parked = parked.ok_or_else(|| unfit("it was not parked with that snapshot"))?;
        disk_watch::start_from(Some(parked.header.allocated));
        self.tag = Some(tag);
        Ok(())
    }
}

/// Restored files should reach the disk soon, in case of a power cut. The kernel would wait half a
/// minute.
fn flush_in_background() {
    let warn = |error| warn(format_args!("flushing the workspace: {error}"));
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
    let scan = Scan::new(guest, None, Purpose::Measure, in_use(true)?)?;
    let measure = |name: &&CStr| {
        // A capture has the index for as long as it waits for the host, and must not wait for a walk.
        if let Ok(mut snapshots) = guest.snapshots.try_lock()
            && snapshots.tracker.journal().is_some()
        {
            snapshots.tracker.catch_up(guest, &scan, false)?;
            if let Some(used) = snapshots.tracker.measure(&scan, name)? {
                return Ok(used);
            }
        }
        Ok(Tally::of(&scan.walk(name, None, None)?).allocated)
    };
    scan.root_names().iter().map(measure).sum::<Result<i64>>().map(|used| used.max(0) as u64)
}

//! Enforces a sandbox's disk limit.
//!
//! Docker cannot limit a container's disk on most filesystems, so this does it in two ways:
//!
//! - The watch kills the processes of a sandbox that goes on growing past its limit.
//! - A short command is over before any watch can act. So once a sandbox is past its limit, each
//!   new command and file call is told how large a file it may write. Cleaning up needs none.
//!
//! Measuring the sandbox takes a scan, which follows the journal where it can, while reading the disk's free space is nearly free. So it
//! is measured only when the disk has lost enough to matter.

use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::fault::{Context, Result};
use super::{Guest, borrowed, lock, process, snapshot, sys};
use crate::protocol::{Fault, FaultKind, ToHost};

const MIB: u64 = 1024 * 1024;

/// With less than this free on the host, no sandbox may go on growing.
const RESERVE: u64 = 512 * MIB;

const MAX_STEP: u64 = 128 * MIB;

/// How far past the limit commands get no limit on file size, since a cleanup may need scratch
/// space.
const GRACE: u64 = 64 * MIB;

/// How far past the limit small files, such as locks and notes, can still be written.
const OVERSHOOT: u64 = 128 * MIB;
const SMALL_FILE: u64 = 64 * 1024;

/// A sandbox with less room than this could use it up within one `INTERVAL`.
const NEAR: u64 = 1024 * MIB;

const INTERVAL: Duration = Duration::from_millis(500);

/// The interval for a sandbox that is near its limit, for a while after each command or write.
const ALERT_INTERVAL: Duration = Duration::from_millis(25);
const ALERT_FOR: Duration = Duration::from_secs(5);

/// A measurement this quick can be afforded before every command.
const QUICK: Duration = Duration::from_millis(20);

static KILLS: AtomicU64 = AtomicU64::new(0);

/// Held while processes are killed, so that the command that comes to clean up is not caught too.
/// Since that waits for [`Guest::still`], nobody may take it while they change files.
static WATCH: Mutex<Watch> = Mutex::new(Watch::new());
static CHANGED: Condvar = Condvar::new();

struct Watch {
    /// The sandbox's size when it was last measured.
    used: Option<u64>,
    /// Its size when it was last seen to shrink, or to be within its limit.
    accepted: Option<u64>,
    /// Its least size since the host ran short of space, if the host is short.
    size_at_shortage: Option<u64>,
    /// The disk's free space when it was last read.
    free: u64,
    /// The free space lost since the last measurement, to this sandbox or to others.
    lost: u64,
    measure_took: Duration,
    /// Whether it may have written since the last measure.
    active: bool,
    last_admitted: Option<Instant>,
    /// Whether a command or a write waits for a measure.
    measure_wanted: bool,
}

/// How much one file call may write.
#[derive(Clone, Copy, Default)]
pub struct Allowance(Option<u64>);

impl Allowance {
    pub fn check(self, path: &Path, bytes: u64) -> Result<()> {
        if self.0.is_none_or(|allowed| bytes <= allowed) {
            return Ok(());
        }
        Err(Fault::new(
            FaultKind::NoSpace,
            format!("{path:?}: the sandbox is over its disk limit; remove some files first"),
        ))
    }
}

/// How often the watch has killed the sandbox's processes. It rises before they die, so a command
/// that ends with another count than it began with was killed for the disk.
pub fn kills() -> u64 {
    KILLS.load(SeqCst)
}

/// The largest file that a command which starts now may write, if there is a bound.
/// The caller must not hold [`Guest::changing`].
pub fn admit_command(guest: &Guest) -> Option<u64> {
    // What others free can hide what the sandbox wrote, so a measure is better than an estimate.
    let excess = admit(guest, |watch| watch.measure_took < QUICK);
    (excess > GRACE).then(|| max_file_size(excess))
}

/// The caller must not hold [`Guest::changing`].
pub fn admit_write(guest: &Guest) -> Allowance {
    let excess = admit(guest, |_| false);
    Allowance((excess > 0).then(|| max_file_size(excess)))
}

fn max_file_size(excess: u64) -> u64 {
    if excess > OVERSHOOT { 0 } else { SMALL_FILE }
}

/// Gives how far the sandbox is past its limit.
fn admit(guest: &Guest, measure_if_near: impl FnOnce(&Watch) -> bool) -> u64 {
    let limit = guest.setup().disk;
    if limit == 0 || borrowed::is_borrowed() {
        return 0;
    }
    let mut watch = lock(&WATCH);
    report(watch.read_free_space());
    let (room, was_alert) = (watch.room(limit), watch.is_alert(limit));
    let may_be_over = room == 0 || watch.lost > room.max(MIB);
    if may_be_over || (room < NEAR && watch.active && measure_if_near(&watch)) {
        watch.measure_wanted = true;
        CHANGED.notify_all();
        watch = CHANGED
            .wait_while(watch, |watch| watch.measure_wanted)
            .unwrap_or_else(PoisonError::into_inner);
    }
    (watch.active, watch.last_admitted) = (true, Some(Instant::now()));
    if !was_alert && watch.is_alert(limit) {
        CHANGED.notify_all();
    }
    watch.used.unwrap_or(0).saturating_sub(watch.ceiling(limit))
}

/// Sets the size of a sandbox that has just been made or restored, which spares it a scan.
pub fn start_from(used: Option<u64>) {
    let mut watch = lock(&WATCH);
    report(watch.read_free_space());
    (watch.used, watch.accepted, watch.lost) = (used, used, 0);
    watch.size_at_shortage = None;
}

pub fn last_measured() -> u64 {
    lock(&WATCH).used.unwrap_or(0)
}

pub fn run(guest: &Guest) -> io::Result<()> {
    let mut watch = lock(&WATCH);
    loop {
        if !watch.measure_wanted {
            let is_alert = watch.is_alert(guest.setup().disk);
            let interval = if is_alert { ALERT_INTERVAL } else { INTERVAL };
            watch = CHANGED.wait_timeout(watch, interval).unwrap_or_else(PoisonError::into_inner).0;
        }
        report(watch.check(guest));
        if std::mem::take(&mut watch.measure_wanted) {
            CHANGED.notify_all();
        }
    }
}

/// Only logs a failure, since a broken watch must not block commands.
fn report(outcome: Result<()>) {
    if let Err(fault) = outcome {
        crate::program::warn(format_args!("watching the disk: {}", fault.message));
    }
}

/// How much growth prompts a measurement and, past the limit, a kill.
fn step(limit: u64) -> u64 {
    (limit / 8).min(MAX_STEP)
}

impl Watch {
    const fn new() -> Self {
        Self {
            used: None,
            accepted: None,
            size_at_shortage: None,
            free: 0,
            lost: 0,
            measure_took: Duration::ZERO,
            active: false,
            last_admitted: None,
            measure_wanted: false,
        }
    }

    /// The limit, or less while the host is short of space.
    fn ceiling(&self, limit: u64) -> u64 {
        self.size_at_shortage.map_or(limit, |size| limit.min(size + step(limit)))
    }

    fn room(&self, limit: u64) -> u64 {
        self.used.map_or(0, |used| self.ceiling(limit).saturating_sub(used))
    }

    fn is_alert(&self, limit: u64) -> bool {
        self.room(limit) < NEAR && self.last_admitted.is_some_and(|at| at.elapsed() < ALERT_FOR)
    }

    fn read_free_space(&mut self) -> Result<()> {
        let free = sys::free_space(c"/workspace").context("reading free space")?;
        self.lost += self.free.saturating_sub(free);
        self.free = free;
        if free >= RESERVE {
            self.size_at_shortage = None;
        } else if let Some(used) = self.used {
            self.size_at_shortage = Some(self.size_at_shortage.map_or(used, |size| size.min(used)));
        }
        Ok(())
    }

    fn check(&mut self, guest: &Guest) -> Result<()> {
        let limit = guest.setup().disk;
        self.read_free_space()?;
        if limit == 0 || !(self.measure_wanted || self.lost >= step(limit)) {
            return Ok(());
        }
        let is_busy = process::anything_runs()? || guest.uploads.any();
        if !(self.measure_wanted || self.active || is_busy) {
            self.lost = 0;
            return Ok(());
        }
        let used = self.measure(guest, limit)?;
        self.active = is_busy;
        // Processes are killed for growing past the limit, and not for being past it.
        let accepted = *self.accepted.get_or_insert(used);
        if used < accepted || used <= self.ceiling(limit) {
            self.accepted = Some(used);
        } else if used - accepted >= step(limit) {
            self.accepted = Some(used);
            kill_everything(guest, used)?;
            // They kept writing until they died, and the next command must not be blamed.
            self.accepted = Some(self.measure(guest, limit)?);
        }
        Ok(())
    }

    fn measure(&mut self, guest: &Guest, limit: u64) -> Result<u64> {
        self.read_free_space()?;
        let (started, lost) = (Instant::now(), std::mem::take(&mut self.lost));
        let used = match snapshot::disk_usage(guest) {
            Ok(used) => used + process::deleted_but_open_bytes()?,
            // With too many entries to scan, assume that it took all that the disk lost.
            Err(fault) if fault.kind == FaultKind::OverLimit => self.used.unwrap_or(limit) + lost,
            Err(fault) => return Err(fault),
        };
        (self.used, self.measure_took) = (Some(used), started.elapsed());
        Ok(used)
    }
}

fn kill_everything(guest: &Guest, used: u64) -> Result<()> {
    guest.uploads.abort_all();
    guest.background.interrupt_services();
    // Said first, so that the host knows why by the time that the commands end.
    super::connection::tell(&ToHost::DiskFilled { used });
    let _no_new_commands = guest.still();
    KILLS.fetch_add(1, SeqCst);
    process::kill_all_but(&[])
}

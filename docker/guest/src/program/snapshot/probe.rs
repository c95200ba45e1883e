//! Finds out that there is something to save, without freezing a process or reading a file.

use std::time::{Duration, Instant};

use super::journal::Filesystem;
use super::scan::{Purpose, Scan};
use super::{Snapshots, compare, in_use, index};
use crate::program::Guest;
use crate::program::call::Call;
use crate::program::fault::Result;

const INTERVAL: Duration = Duration::from_secs(1);

/// How soon files are saved again that can change without their stat data changing.
const DOUBT_INTERVAL: Duration = Duration::from_secs(3);

/// A capture or a probe is followed by a rest this many times as long, so each takes 5% at most.
const REST: u32 = 19;

/// What the last capture means for the next.
#[derive(Default)]
pub struct Pace {
    rest_until: Option<Instant>,
    doubt_until: Option<Instant>,
}

impl Pace {
    pub fn after(frozen_for: Duration, has_suspects: bool) -> Self {
        let now = Instant::now();
        let doubt_until = has_suspects.then(|| now + DOUBT_INTERVAL);
        Self { rest_until: Some(now + frozen_for * REST), doubt_until }
    }
}

/// Returns once the files may differ from the last snapshot, and the processes have had their rest.
pub fn await_change(guest: &Guest, call: &Call) -> Result<()> {
    let (mut due, mut unchanged_at) = (Instant::now() + INTERVAL, None);
    loop {
        while let Some(left) = due.checked_duration_since(Instant::now()) {
            call.check()?;
            call.wait([None; 4], Some(left))?;
        }
        let began = Instant::now();
        due = began + INTERVAL;
        // Only a process or a file call can change a file, so an idle sandbox is not scanned again.
        let stillness = guest.spawner.stillness().zip(guest.file_calls.stillness());
        if stillness.is_some() && stillness == unchanged_at {
            continue;
        }
        // A capture has the index for as long as it waits for the host.
        let Ok(mut snapshots) = guest.snapshots.try_lock() else { continue };
        let Pace { rest_until, doubt_until } = snapshots.pace;
        if let Some(rested) = rest_until.filter(|rested| *rested > began) {
            due = rested;
            continue;
        }
        // A scan fails when files move under it, and a capture reports any other cause.
        if doubt_until.is_some_and(|at| at <= began) || snapshots.differs(guest, call) != Ok(false)
        {
            return call.check();
        }
        unchanged_at = stillness.filter(|_| doubt_until.is_none());
        due = due.max(Instant::now() + began.elapsed() * REST);
    }
}

impl Snapshots {
    fn differs(&mut self, guest: &Guest, call: &Call) -> Result<bool> {
        let scan = Scan::new(guest, Some(call), Purpose::Probe, in_use(true)?)?;
        self.tracker.catch_up(guest, &scan, false)?;
        let mut differs = self.tag.is_none();
        for name in scan.root_names() {
            let Some(old) = index::find(&self.tracker.roots, name).filter(|_| !differs) else {
                return Ok(true);
            };
            let filesystem = Filesystem::named(name.to_bytes());
            let dirty = self.tracker.dirty(filesystem);
            let dirty = dirty.filter(|_| scan.can_follow_journal(filesystem));
            let new = match dirty.map(|dirty| scan.follow(old, dirty, None)).transpose()? {
                Some(Some(patch)) => patch,
                _ => scan.walk(name, Some(old), None)?,
            };
            compare::differences(old, &new, None, &mut |_| differs = true);
        }
        Ok(differs)
    }
}

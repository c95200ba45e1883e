//! Freezes the sandbox while its host cannot be sure that it owns the scope.
//!
//! Another replica may then be running the scope, and the two must not both write to a mount or
//! talk to the world. The guest keeps the time itself, since its host may be paused or dead.

use std::io;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::fault::Result;
use super::{Guest, lock, process};
use crate::protocol::{Fault, FaultKind};

pub struct Tenure {
    started: Instant,
    /// On [`Self::clock`]. `None` outside a cluster, where ownership never lapses.
    until: Mutex<Option<Duration>>,
    changed: Condvar,
}

impl Tenure {
    pub fn new() -> Self {
        Self { started: Instant::now(), until: Mutex::default(), changed: Condvar::new() }
    }

    pub fn clock(&self) -> Duration {
        self.started.elapsed()
    }

    pub fn set(&self, until: Duration) {
        *lock(&self.until) = Some(until);
        self.changed.notify_all();
    }

    pub fn has_lapsed(&self) -> bool {
        lock(&self.until).is_some_and(|until| until <= self.clock())
    }

    pub fn check(&self) -> Result<()> {
        if self.has_lapsed() { Err(lapsed()) } else { Ok(()) }
    }

    fn wait_for_lapse(&self) {
        let mut until = lock(&self.until);
        loop {
            let left = until.map_or(Duration::MAX, |until| until.saturating_sub(self.clock()));
            if left.is_zero() {
                return;
            }
            until =
                self.changed.wait_timeout(until, left).unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    fn wait_for_renewal(&self) {
        let has_lapsed =
            |until: &mut Option<Duration>| until.is_some_and(|until| until <= self.clock());
        drop(self.changed.wait_while(lock(&self.until), has_lapsed));
    }
}

pub fn lapsed() -> Fault {
    Fault::new(FaultKind::NotOwned, "the host's ownership has lapsed")
}

/// Freezes the sandbox at each lapse. If that fails, the guest exits, which kills every process.
pub fn run(guest: &Guest) -> io::Result<()> {
    loop {
        guest.tenure.wait_for_lapse();
        process::begin_standstill().map_err(|fault| io::Error::other(fault.message))?;
        loop {
            guest.tenure.wait_for_renewal();
            // A capture that found the processes frozen relies on their staying so.
            let _no_capture = guest.changing();
            if !guest.tenure.has_lapsed() {
                process::end_standstill()?;
                break;
            }
        }
    }
}

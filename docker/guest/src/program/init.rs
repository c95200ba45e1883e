//! The duties of PID 1: reaping orphans, and ending when the engine says so.

use std::collections::VecDeque;
use std::io;
use std::sync::Mutex;
use std::time::Duration;

use super::sys::{self, Received};
use super::{Guest, lock, process, side_door};

/// Shorter than the ten seconds after which `docker stop` kills.
const GRACE: Duration = Duration::from_secs(5);

const REMEMBERED: usize = 2048;

/// The wait statuses of the processes reaped last. A command whose supervisor was killed finds its
/// own here.
#[derive(Default)]
pub struct Orphans(Mutex<VecDeque<(i32, i32)>>);

impl Orphans {
    pub fn status(&self, pid: i32) -> Option<i32> {
        lock(&self.0).iter().rev().find(|(reaped, _)| *reaped == pid).map(|(_, status)| *status)
    }

    fn reap(&self) {
        // Locked first, so that a process that has gone is always found here.
        let mut reaped = lock(&self.0);
        while let Some(child) = sys::reap_any() {
            if reaped.len() == REMEMBERED {
                reaped.pop_front();
            }
            reaped.push_back(child);
        }
    }
}

pub fn run(guest: &Guest) -> io::Result<()> {
    loop {
        match sys::next_signal()? {
            Received::ChildEnded => guest.orphans.reap(),
            Received::TerminateFromOutside => return shut_down(guest, GRACE),
            Received::Knock { .. } if super::borrowed::is_borrowed() => {}
            Received::Knock { pid } => {
                if let Err(error) = side_door::answer(pid) {
                    eprintln!("holdover guest: opening the side door: {error}");
                }
            }
            Received::Other => {}
        }
    }
}

/// Ends the processes and flushes the files, which is what status 0 promises.
pub fn shut_down(guest: &Guest, grace: Duration) -> io::Result<()> {
    // Callers are to hear that the sandbox was lost, and not that their commands got a signal.
    guest.outbox.set_attachment(None);
    guest.calls.cancel_keepers_calls();
    guest.background.interrupt_services();
    // No process may start between here and the exit.
    std::mem::forget(guest.still());
    process::end_all(guest, grace).map_err(|fault| io::Error::other(fault.message))?;
    super::identity::flush()
}

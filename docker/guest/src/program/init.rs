//! The duties of PID 1: reaping orphans, and ending when the engine says so.

use std::collections::VecDeque;
use std::io;
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::sys::{self, Received};
use super::{Guest, connection, connector, identity, lock, pod, process};
use crate::protocol::PARKED;

/// Shorter than the ten seconds after which `docker stop` kills.
const GRACE: Duration = Duration::from_secs(5);

const REMEMBERED: usize = 2048;

/// The wait statuses of the processes reaped last. A command whose supervisor was killed finds its
/// own here.
static REAPED: Mutex<VecDeque<(i32, i32)>> = Mutex::new(VecDeque::new());

pub fn orphan_status(pid: i32) -> Option<i32> {
    lock(&REAPED).iter().rev().find(|(reaped, _)| *reaped == pid).map(|(_, status)| *status)
}

pub fn reap() -> io::Result<()> {
    // Locked first, so that a process that has gone is always found here.
    let mut reaped = lock(&REAPED);
    while let Some(first) = sys::any_ended_child()? {
        // A connector that was killed must stay unreaped, and then hides the others from `wait`.
        let is_hidden = connector::is_current(first);
        let ended = if is_hidden { process::all_ids().unwrap_or_default() } else { vec![first] };
        reaped.extend(ended.into_iter().filter_map(|pid| Some((pid, sys::try_reap(pid)?))));
        let forgotten = reaped.len().saturating_sub(REMEMBERED);
        reaped.drain(..forgotten);
        if is_hidden {
            break;
        }
    }
    Ok(())
}

pub fn run(guest: &Guest) -> io::Result<()> {
    loop {
        match sys::next_signal()? {
            Received::ChildEnded => reap()?,
            // The kubelet sends whichever signal the image names.
            Received::Sent { sender: 0, .. } if pod::is_pod() => {
                match identity::holds_work(guest) {
                    true => wait_to_be_saved(guest),
                    false => return shut_down(guest),
                }
            }
            Received::Sent { signal: sys::SIGTERM, sender }
                if sender == 0 || (pod::is_pod() && process::was_started_from_outside(sender)) =>
            {
                return shut_down(guest);
            }
            Received::Sent { .. } | Received::Other => {}
        }
    }
}

/// A pod's files go with it, so the guest stays up for as long as Kubernetes lets it.
fn wait_to_be_saved(guest: &Guest) {
    pod::begin_terminating();
    // With no host to end them, they could run on beside the scope's next sandbox.
    if !connection::is_open() {
        guest.background.interrupt_services();
        if let Err(fault) = process::end_all(guest, GRACE) {
            super::warn(format_args!("ending the pod's processes: {}", fault.message));
        }
    }
}

/// Ends the processes and flushes the files, which is what status 0 promises.
fn shut_down(guest: &Guest) -> io::Result<()> {
    // Callers are to hear that the sandbox was lost, and not that their commands got a signal.
    connection::fall_silent();
    guest.calls.cancel_keepers_calls();
    guest.background.interrupt_services();
    // No process may start between here and the exit.
    std::mem::forget(guest.still());
    process::end_all(guest, GRACE).map_err(|fault| io::Error::other(fault.message))?;
    identity::flush()?;
    if guest.is_parked.load(SeqCst) {
        std::process::exit(PARKED);
    }
    Ok(())
}

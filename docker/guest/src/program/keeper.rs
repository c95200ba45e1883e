//! Serves, one at a time, the calls that must work when no thread can be started.

use std::io;
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use super::call::Call;
use super::fault::Result;
use super::{Guest, identity, lock, process, snapshot, sys};
use crate::protocol::{Reply, Request};

const JOIN_TIMEOUT: Duration = Duration::from_secs(20);

/// After this long without work, freed memory goes back to the kernel.
const QUIET: Duration = Duration::from_millis(250);

/// After this long without a command, a walk checks the journal.
const CHECK_AFTER: Duration = Duration::from_secs(60);

/// How many calls of one kind run, and when the last one ended.
#[derive(Default)]
pub struct Activity(Mutex<(usize, Option<Instant>)>);

pub struct Running<'a>(&'a Activity);

impl Activity {
    pub fn begin(&self) -> Running<'_> {
        lock(&self.0).0 += 1;
        Running(self)
    }

    /// `None` while one runs. None has run between two calls that give the same value.
    pub fn stillness(&self) -> Option<Option<Instant>> {
        let (running, ended) = *lock(&self.0);
        (running == 0).then_some(ended)
    }

    fn have_rested(&self) -> bool {
        let (running, ended) = *lock(&self.0);
        running == 0 && ended.is_none_or(|at| at.elapsed() >= CHECK_AFTER)
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let (running, ended) = &mut *lock(&self.0.0);
        (*running, *ended) = (*running - 1, Some(Instant::now()));
    }
}

type Queue = mpsc::Receiver<(Arc<Call>, Request)>;

/// Waits for a call, and meanwhile does what is due in an idle sandbox. `unchecked_since` is when a
/// capture first relied on the journal.
fn next_call(
    guest: &Guest,
    queue: &Queue,
    unchecked_since: &mut Option<Instant>,
) -> Option<(Arc<Call>, Request)> {
    let mut pause = QUIET;
    loop {
        match queue.recv_timeout(pause) {
            Err(mpsc::RecvTimeoutError::Timeout) => {}
            next => return next.ok(),
        }
        let mut snapshots = lock(&guest.snapshots);
        *unchecked_since =
            unchecked_since.or(Some(Instant::now())).filter(|_| snapshots.is_unchecked());
        if guest.commands.have_rested()
            && unchecked_since.take_if(|since| since.elapsed() >= CHECK_AFTER).is_some()
            && let Err(fault) = snapshots.check(guest, None)
        {
            super::warn(format_args!("checking the journal: {}", fault.message));
        }
        sys::release_free_memory();
        pause = if unchecked_since.is_some() { CHECK_AFTER / 12 } else { Duration::MAX };
    }
}

pub fn run(guest: &Guest, queue: Queue) -> io::Result<()> {
    let (snapshots, mut unchecked_since) = (|| lock(&guest.snapshots), None);
    loop {
        // The main thread is on its way out, and decides the status.
        let Some((call, request)) = next_call(guest, &queue, &mut unchecked_since) else {
            super::wait_for_ever()
        };
        guest.calls.answer(&call, || {
            call.check()?;
            match request {
                Request::Stop { service_grace_ms } => {
                    stop(guest, service_grace_ms.map(Duration::from_millis))
                }
                Request::Capture { base } => snapshots().capture(guest, &call, base),
                Request::Restore { held, tag, give_to_user } => {
                    snapshots().restore(guest, &call, held, tag, give_to_user)
                }
                Request::Check => {
                    let has_changed = snapshots().check(guest, Some(&call))?;
                    return Ok(if has_changed { Reply::Changed } else { Reply::Done });
                }
                Request::Pause => pause(guest),
                Request::Resume => {
                    lock(&guest.paused).clear();
                    Ok(())
                }
                Request::Park { tag } => snapshots().park(guest, tag),
                Request::Wake { tag } => snapshots().wake(tag),
                Request::Mark => {
                    guest.identity.mark(guest);
                    return identity::identify(guest).map(|identity| Reply::Identity { identity });
                }
                Request::EndChild { child } => process::end_child(guest, child),
                Request::Prepare => snapshot::prepare(guest, &call),
                _ => unreachable!("the other requests get their own threads"),
            }
            .map(|()| Reply::Done)
        });
    }
}

fn pause(guest: &Guest) -> Result<()> {
    let _no_new_commands = guest.still();
    // A standstill would thaw them when it ends.
    guest.tenure.check()?;
    let frozen = process::Frozen::everything()?;
    lock(&guest.paused).extend((frozen.count() > 0).then_some(frozen));
    Ok(())
}

fn stop(guest: &Guest, service_grace: Option<Duration>) -> Result<()> {
    // The first kill frees the CPU for the cancelled calls. The second catches what they were starting.
    let joined = guest.calls.join_cancelled(Duration::ZERO);
    if joined.is_err() {
        guest.background.kill_leased()?;
        guest.calls.join_cancelled(JOIN_TIMEOUT)?;
    }
    guest.background.kill_leased()?;
    lock(&guest.paused).clear();
    if let Some(grace) = service_grace {
        guest.background.interrupt_services();
        guest.background.hang_up_terminals()?;
        process::end_all(guest, grace)?;
    }
    guest.spawner.forget_spare();
    guest.background.forget_leased();
    guest.children.forget();
    guest.identity.renew_marks(guest);
    guest.proxy.sweep();
    Ok(())
}

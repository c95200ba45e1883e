//! Serves, one at a time, the calls that must work when no thread can be started.

use std::io;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use super::call::Call;
use super::fault::Result;
use super::{Guest, identity, process, snapshot, sys};
use crate::protocol::{Reply, Request};

const JOIN_TIMEOUT: Duration = Duration::from_secs(20);

/// After this long without work, freed memory goes back to the kernel.
const QUIET: Duration = Duration::from_millis(250);

pub fn run(guest: &Guest, queue: mpsc::Receiver<(Arc<Call>, Request)>) -> io::Result<()> {
    let mut snapshots = snapshot::Snapshots::default();
    loop {
        let next = queue.recv_timeout(QUIET).or_else(|_| {
            sys::release_free_memory();
            queue.recv()
        });
        // The main thread is on its way out, and decides the status.
        let Ok((call, request)) = next else { super::wait_for_ever() };
        guest.calls.answer(&call, || {
            call.check()?;
            match request {
                Request::Stop { service_grace_ms } => {
                    stop(guest, service_grace_ms.map(Duration::from_millis))
                }
                Request::Capture { base } => snapshots.capture(guest, &call, base),
                Request::Restore { tag, give_to_user } => {
                    snapshots.restore(guest, &call, tag, give_to_user)
                }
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

fn stop(guest: &Guest, service_grace: Option<Duration>) -> Result<()> {
    // The first kill frees the CPU for the cancelled calls. The second catches what they were starting.
    let joined = guest.calls.join_cancelled(Duration::ZERO);
    if joined.is_err() {
        guest.background.kill_leased()?;
        guest.calls.join_cancelled(JOIN_TIMEOUT)?;
    }
    guest.background.kill_leased()?;
    if let Some(grace) = service_grace {
        guest.background.interrupt_services();
        guest.background.hang_up_terminals()?;
        process::end_all(guest, grace)?;
    }
    guest.spawner.forget_spare();
    guest.background.forget_leased();
    guest.children.forget();
    guest.identity.renew_marks(guest);
    Ok(())
}

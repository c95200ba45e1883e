//! Restarts a service whenever it fails, after a delay that doubles while it keeps failing.

use std::time::{Duration, Instant};

use super::watched::{Process, Run};
use crate::program::call::shortened;
use crate::program::fault::Result;
use crate::program::{Guest, connection, lock};
use crate::protocol::{Failure, FaultKind, ProcessState, ToHost};

const FIRST_DELAY: Duration = Duration::from_millis(500);
const LONGEST_DELAY: Duration = Duration::from_secs(30);

/// A run that lasted this long was a recovery, so the delay begins afresh.
const STABLE: Duration = Duration::from_secs(10);

/// Returns once the service has exited with 0, or has been dismissed.
pub fn keep_running(guest: &Guest, service: &Process, mut run: Result<Run>) {
    let mut delay = FIRST_DELAY;
    loop {
        let began = Instant::now();
        match run.and_then(|run| service.watch(run)) {
            Ok(None) => return service.update(|state| state.end_run(ProcessState::Ended)),
            Ok(Some(exit)) => fail(service, Failure::Exited { exit }),
            // That is no fault of the service's.
            Err(fault) if fault.kind == FaultKind::NotOwned => {}
            Err(fault) => fail(service, Failure::NotStarted { fault: shortened(fault) }),
        }
        if began.elapsed() >= STABLE {
            delay = FIRST_DELAY;
        }
        service.back_off(delay);
        delay = LONGEST_DELAY.min(delay * 2);
        let Some(next) = guest.background.restart(guest, service) else { return };
        run = next;
    }
}

fn fail(service: &Process, failure: Failure) {
    service.update(|state| {
        match &failure {
            Failure::Exited { exit } => state.exit = Some(*exit),
            // It has no output of its own that could say why.
            Failure::NotStarted { fault } => {
                state.output.push(format!("holdover: {}\n", fault.message).as_bytes())
            }
        }
        state.end_run(ProcessState::Restarting);
    });
    let was_asked_to_end = lock(&service.state).dismissal.is_some()
        && !matches!(failure, Failure::Exited { exit } if exit.disk_killed);
    if !was_asked_to_end {
        connection::tell(&ToHost::ServiceFailed { name: service.name.clone(), failure });
    }
}

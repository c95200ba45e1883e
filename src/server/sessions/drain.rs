//! Lets a replica that is shutting down finish the requests that it passes on to others.
//!
//! Closing Holdover waits only for this replica's own leases. A forwarded request has none here, and
//! cutting it off would make its owner kill the command.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use crate::store::catalog::Peer;
use crate::support::runtime::lock;

/// How long a client has to send the next request of its turn, such as the release after a command.
const NEXT_REQUEST: Duration = Duration::from_secs(1);

/// Every restart of a replica makes a new peer, so past this many the old ones are forgotten.
const MAX_PEERS: usize = 1024;

#[derive(Default)]
pub struct Drain {
    activity: watch::Sender<Activity>,
    /// By process. Once the catalog has closed, this is how a lease's requests find their replica.
    peers: Mutex<HashMap<String, Peer>>,
}

#[derive(Default, Clone, Copy)]
struct Activity {
    in_flight: usize,
    last_ended: Option<Instant>,
}

impl Drain {
    /// Counts a request to `peer`, until the guard is dropped.
    pub fn begin(&self, peer: &Peer) -> InFlight {
        let mut peers = lock(&self.peers);
        if peers.len() >= MAX_PEERS {
            peers.clear();
        }
        peers.insert(peer.process.clone(), peer.clone());
        self.activity.send_modify(|activity| activity.in_flight += 1);
        InFlight(self.activity.clone())
    }

    pub fn last_known(&self, process: &str) -> Option<Peer> {
        lock(&self.peers).get(process).cloned()
    }

    /// Waits until no request is in flight, and none has just ended. At `deadline` it gives up.
    pub async fn finish(&self, deadline: Instant) {
        let mut changes = self.activity.subscribe();
        loop {
            let Activity { in_flight, last_ended } = *changes.borrow_and_update();
            let until = match (in_flight, last_ended) {
                (0, None) => return,
                (0, Some(ended)) => deadline.min(ended + NEXT_REQUEST),
                _ => deadline,
            };
            tokio::select! {
                biased;
                () = tokio::time::sleep_until(until) => {
                    if in_flight > 0 {
                        tracing::warn!(in_flight, "`shutdown_timeout` has passed, so requests to other replicas are cut off");
                    }
                    return;
                }
                _ = changes.changed() => {}
            }
        }
    }
}

pub struct InFlight(watch::Sender<Activity>);

impl Drop for InFlight {
    fn drop(&mut self) {
        self.0.send_modify(|activity| {
            activity.in_flight -= 1;
            activity.last_ended = Some(Instant::now());
        });
    }
}

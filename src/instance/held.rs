//! What the clones of one hold share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use holdover_actors::PermitGuard;
use holdover_guest::protocol::Request;
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, Span};

use crate::guest::Client;
use crate::model::{Error, Result};
use crate::scope::Sandboxes;
use crate::support::runtime::Io;
use crate::support::trace;

/// Dropping it ends the hold as unfinished.
pub struct Held {
    permit: Arc<PermitGuard<Sandboxes>>,
    /// A child's processes end before its permit does.
    processes: Option<Processes>,
    is_done: AtomicBool,
    trace: trace::Span,
    /// Cancelled once it is done, or has been given up.
    pub finished: CancellationToken,
}

#[derive(Clone)]
pub struct Processes {
    pub child: u32,
    pub client: Client,
    pub io: Io,
    pub span: Span,
}

impl Processes {
    async fn kill(&self) -> Result<()> {
        self.client.check_pass()?;
        // Not as one of the lease's calls, whose allowance these very processes may have used up.
        self.client.link().open(Request::EndChild { child: self.child }).await?.done().await
    }
}

impl Held {
    pub fn new(
        permit: PermitGuard<Sandboxes>,
        processes: Option<Processes>,
        trace: trace::Span,
    ) -> Arc<Self> {
        Arc::new(Self {
            permit: Arc::new(permit),
            processes,
            is_done: false.into(),
            trace,
            finished: CancellationToken::new(),
        })
    }

    /// Ends the hold as done. Fails if it had already been abandoned or ended.
    pub async fn finish(&self) -> Result<()> {
        let killed = match &self.processes {
            Some(processes) => processes.kill().await,
            None => Ok(()),
        };
        // Read first, since the turn's span may end as soon as the permit has.
        let ended = std::time::SystemTime::now();
        let finished = self.permit.finish().await;
        self.is_done.store(true, SeqCst);
        self.trace.end(ended);
        self.finished.cancel();
        finished.map_err(Error::from).and(killed)
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        // A span that has ended takes no status.
        self.trace.fail("unfinished");
        let Some(processes) = self.processes.take().filter(|_| !self.is_done.load(SeqCst)) else {
            return;
        };
        let (permit, Processes { io, span, .. }) = (self.permit.clone(), processes.clone());
        let kill = async move {
            match processes.kill().await {
                Ok(()) | Err(Error::LeaseEnded(_)) => drop(permit),
                Err(error) => {
                    tracing::warn!(%error, "a child's processes are left until its lease ends")
                }
            }
        };
        io.detach(kill.instrument(span));
    }
}

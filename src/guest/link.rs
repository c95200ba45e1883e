//! Keeps a connection to one guest, and makes a new one when it breaks.
//!
//! It never starts or stops a container, since only the scope may decide that. It also decides
//! which calls are still accepted: each lease has a [`Pass`], which works until the link is sealed.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use holdover_actors::Ending;
use holdover_guest::protocol::{Request, Setup};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::Span;

use super::call::Call;
use super::connection::{Connection, Share};
use super::pump::{News, NotConnected, Pump, Streams};
use crate::model::{Error, EventKind, Result};
use crate::support::runtime::{Io, lock};
use crate::support::tenure::Tenure;

const ATTEMPTS: u32 = 7;

pub enum LinkEvent {
    /// There is a connection, and this is the first that the listener hears of it.
    Connected(Arc<Connection>),
    /// The guest can no longer be reached, as the error says.
    Died(Error),
    /// The guest has news of its disk or of a service.
    Reported(EventKind),
    /// The engine is about to remove the container.
    Terminating,
}

/// Tells one lease's calls from those of the next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Pass {
    number: u64,
    /// The link's count of restarts when it was issued.
    restarts: u64,
    is_hold: bool,
}

impl Pass {
    /// The same pass, for calls that go on when the lease's own are revoked.
    pub fn for_hold(self) -> Self {
        Self { is_hold: true, ..self }
    }
}

type Listener = Arc<dyn Fn(LinkEvent) + Send + Sync>;

/// Opens streams to the guest, and says how to configure it.
type Dial = Box<dyn Fn() -> BoxFuture<'static, Result<(Streams, Setup)>> + Send + Sync>;

pub struct Link {
    /// The container's.
    pub name: String,
    dial: Dial,
    io: Io,
    timeout: Duration,
    state: Mutex<State>,
    connecting: tokio::sync::Mutex<()>,
    closed: CancellationToken,
}

#[derive(Default)]
struct State {
    connection: Option<Arc<Connection>>,
    pass: u64,
    /// Whether only holds may still use the current pass.
    revoked: bool,
    /// How often a new connection has found the guest in another boot.
    restarts: u64,
    epoch: i64,
    tenure: Tenure,
    listener: Option<Listener>,
    /// That of the scope that has the container, which may have come from a pool.
    span: Option<Span>,
    death: Option<Error>,
    is_terminating: bool,
    services_restarted: Option<Instant>,
}

impl State {
    fn admit(&self, pass: Pass) -> Result<()> {
        match self.pass == pass.number && (pass.is_hold || !self.revoked) {
            true => Ok(()),
            false => Err(Error::LeaseEnded(Ending::Forced)),
        }
    }

    fn cancel_calls_of(&self, shares: &[Share]) {
        self.connection.iter().for_each(|connection| connection.cancel_calls_of(shares));
    }
}

impl Link {
    pub fn new<F>(
        name: String,
        io: Io,
        timeout: Duration,
        dial: impl Fn() -> F + Send + Sync + 'static,
    ) -> Arc<Self>
    where
        F: Future<Output = Result<(Streams, Setup)>> + Send + 'static,
    {
        let (dial, closed) = (Box::new(move || dial().boxed()), CancellationToken::new());
        Arc::new(Self {
            name,
            dial,
            io,
            timeout,
            state: Mutex::default(),
            connecting: Default::default(),
            closed,
        })
    }

    pub fn listen(&self, listener: impl Fn(LinkEvent) + Send + Sync + 'static) {
        let span = self.span();
        let listener = move |event| span.in_scope(|| listener(event));
        let (listener, mut state) = (Arc::new(listener), lock(&self.state));
        state.listener = Some(listener.clone());
        let connection = state.connection.clone();
        drop(state);
        connection.into_iter().for_each(|connection| listener(LinkEvent::Connected(connection)));
    }

    pub fn log_under(&self, span: Span) {
        lock(&self.state).span = Some(span);
    }

    fn span(&self) -> Span {
        lock(&self.state).span.clone().unwrap_or_else(Span::none)
    }

    /// Has the guest freeze every process whenever `tenure` has run out.
    pub fn bind_to(&self, tenure: Tenure) {
        let mut state = lock(&self.state);
        state.connection.iter().for_each(|connection| connection.assurance.bind_to(tenure.clone()));
        state.tenure = tenure;
    }

    /// Sets the epoch with which it greets the guest from now on.
    pub fn set_epoch(&self, epoch: i64) {
        lock(&self.state).epoch = epoch;
    }

    pub fn note_services_restarted(&self) {
        lock(&self.state).services_restarted = Some(Instant::now());
    }

    pub fn services_restarted_within(&self, time: Duration) -> bool {
        lock(&self.state).services_restarted.is_some_and(|at| at.elapsed() < time)
    }

    /// The pass that is accepted now.
    pub fn pass(&self) -> Pass {
        let state = lock(&self.state);
        Pass { number: state.pass, restarts: state.restarts, is_hold: false }
    }

    pub fn check_pass(&self, pass: Pass) -> Result<()> {
        lock(&self.state).admit(pass)
    }

    /// Cancels the lease's own calls, and refuses more until the next seal. Holds' calls go on.
    pub fn revoke(&self) {
        let mut state = lock(&self.state);
        state.revoked = true;
        state.cancel_calls_of(&[Share::Lease]);
    }

    /// Ends the current pass. Its open calls are cancelled and no more can be opened, under one
    /// lock, so none reaches the guest after a request that is sent later.
    pub fn seal(&self) {
        let mut state = lock(&self.state);
        (state.pass, state.revoked) = (state.pass + 1, false);
        state.cancel_calls_of(&[Share::Lease, Share::Hold]);
    }

    /// Disconnects for good.
    pub fn close(&self) {
        self.seal();
        self.closed.cancel();
    }

    /// Why the guest could not be reached, if that was the last thing to happen.
    pub fn death(&self) -> Option<Error> {
        lock(&self.state).death.clone()
    }

    /// Whether the engine is about to remove the container.
    pub fn is_terminating(&self) -> bool {
        lock(&self.state).is_terminating
    }

    pub fn is_connected(&self) -> bool {
        self.open_connection().is_some()
    }

    /// Opens a call of Holdover's own.
    pub async fn open(self: &Arc<Self>, request: Request) -> Result<Call> {
        self.connection().await?.open(request, None)
    }

    /// Opens a call for a lease.
    pub async fn open_in(self: &Arc<Self>, pass: Pass, request: Request) -> Result<Call> {
        self.check_pass(pass)?;
        let connection = self.connection().await?;
        if pass.restarts != lock(&self.state).restarts {
            // It may have come back with other files than the lease has written.
            return Err(self.report(Error::SandboxLost {
                reason: "its container was restarted".into(),
                removed: false,
            }));
        }
        let room = connection.room(if pass.is_hold { Share::Hold } else { Share::Lease }).await?;
        let state = lock(&self.state);
        state.admit(pass).and_then(|()| connection.open(request, Some(room)))
    }

    /// Opens a call that belongs to no lease, and outlasts them.
    pub async fn open_inbound(self: &Arc<Self>, request: Request) -> Result<Call> {
        let connection = self.connection().await?;
        let room = timeout(self.timeout, connection.room(Share::Inbound)).await;
        let full = |_| {
            Error::Exhausted(
                "the sandbox's ports have as many connections as they may; close some".into(),
            )
        };
        connection.open(request, Some(room.map_err(full)??))
    }

    fn open_connection(&self) -> Option<Arc<Connection>> {
        lock(&self.state).connection.clone().filter(|connection| connection.is_open())
    }

    /// The open connection, or a new one.
    pub fn connect(self: &Arc<Self>) -> BoxFuture<'static, Result<Arc<Connection>, NotConnected>> {
        let link = self.clone();
        Box::pin(async move {
            if let Some(connection) = link.open_connection() {
                return Ok(connection);
            }
            // On our own threads, since the caller's runtime may end before the streams do.
            let connecting = link.io.clone().detach(async move {
                let _one_at_a_time = link.connecting.lock().await;
                let connected = link.closed.run_until_cancelled(link.connect_with_retries()).await;
                connected.unwrap_or(Err(Error::LeaseEnded(Ending::Closed).into()))
            });
            connecting.await.map_err(Error::from)?
        })
    }

    /// Like [`Self::connect`], and tells the listener if the guest is out of reach for good.
    pub async fn connection(self: &Arc<Self>) -> Result<Arc<Connection>> {
        let death = match self.connect().await {
            Ok(connection) => return Ok(connection),
            Err(NotConnected::Unresponsive(error)) => Error::SandboxLost {
                reason: format!("its guest does not answer ({error})"),
                removed: false,
            },
            Err(NotConnected::Failed(error)) if !is_death(&error) => return Err(error),
            Err(other) => other.into(),
        };
        Err(self.report(death))
    }

    fn report(&self, death: Error) -> Error {
        if lock(&self.state).death.replace(death.clone()).is_none() {
            self.notify(LinkEvent::Died(death.clone()));
        }
        death
    }

    fn notify(&self, event: LinkEvent) {
        let listener = lock(&self.state).listener.clone();
        listener.inspect(|listener| listener(event));
    }

    async fn connect_with_retries(self: &Arc<Self>) -> Result<Arc<Connection>, NotConnected> {
        let (mut attempt, mut was_unresponsive) = (0, false);
        loop {
            match self.connect_once().await {
                // An engine refuses to connect to a container that it does not yet show as stopped.
                Err(NotConnected::Failed(Error::ConnectionLost(_) | Error::Engine { .. }))
                    if attempt < ATTEMPTS => {}
                // The container may have been stopping, which the next try shows.
                Err(NotConnected::Unresponsive(_)) if !was_unresponsive => was_unresponsive = true,
                outcome => return outcome,
            }
            sleep(Duration::from_millis(20 << attempt)).await;
            attempt += 1;
        }
    }

    async fn connect_once(self: &Arc<Self>) -> Result<Arc<Connection>, NotConnected> {
        if let Some(connection) = self.open_connection() {
            return Ok(connection);
        }
        let ((streams, setup), after) = ((self.dial)().await?, self.timeout / 2);
        let (epoch, doing) = (lock(&self.state).epoch, "waiting for the sandbox's guest");
        let greeted = timeout(after, Pump::greet(streams, epoch, setup)).await;
        let pump =
            greeted.map_err(|_| NotConnected::Unresponsive(Error::TimedOut { doing, after }))??;

        let (connection, mut state) = (pump.connection.clone(), lock(&self.state));
        connection.assurance.bind_to(state.tenure.clone());
        let before = state.connection.replace(connection.clone());
        state.restarts +=
            u64::from(before.is_some_and(|old| old.identity.boot != connection.identity.boot));
        state.death = None;
        let listener = state.listener.clone();
        drop(state);
        let supervised =
            supervise(Arc::downgrade(self), FailOnDrop(connection.clone()), pump, after);
        self.io.detach_alone(self.closed.clone().run_until_cancelled_owned(supervised));
        listener.inspect(|listener| listener(LinkEvent::Connected(connection.clone())));
        Ok(connection)
    }
}

fn is_death(error: &Error) -> bool {
    matches!(error, Error::SandboxLost { .. } | Error::ContainerUnusable(_) | Error::OwnershipLost)
}

impl Drop for Link {
    fn drop(&mut self) {
        self.closed.cancel();
    }
}

/// No call may wait for ever on a connection whose task was cancelled.
struct FailOnDrop(Arc<Connection>);

impl Drop for FailOnDrop {
    fn drop(&mut self) {
        self.0.fail(&Error::LeaseEnded(Ending::Closed));
    }
}

/// When the stream ends, finds out why before failing its calls, so that they can say.
async fn supervise(link: Weak<Link>, connection: FailOnDrop, pump: Pump, patience: Duration) {
    let notify = |news| match (link.upgrade(), news) {
        (Some(link), News::Event(event)) => link.notify(LinkEvent::Reported(event)),
        (Some(link), News::Warning(text)) => {
            link.span().in_scope(|| tracing::warn!(text, "the guest complained"))
        }
        (Some(link), News::Terminating) => {
            if !std::mem::replace(&mut lock(&link.state).is_terminating, true) {
                link.notify(LinkEvent::Terminating)
            }
        }
        (None, _) => {}
    };
    let ended = pump.run(patience, notify).await;
    let Some(link) = link.upgrade() else { return };
    link.span().in_scope(|| tracing::debug!(%ended, "the connection to a guest ended"));
    connection.0.fail(&link.connection().await.err().filter(is_death).unwrap_or(ended));
}

//! Keeps one container attached, through dropped streams and restarts.

use std::mem::replace;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use holdover_actors::Ending;
use holdover_guest::protocol::{Request, Setup};
use tokio_util::sync::CancellationToken;

use super::call::Call;
use super::connection::{Connection, Share};
use super::pump::{NotGreeted, Pump};
use crate::engine::docker::{ContainerState, Engine, Visitor};
use crate::model::{Error, Result};
use crate::support::runtime::{Io, lock, within};
use crate::support::tenure::Tenure;

const ATTEMPTS: u32 = 7;

const WAITING_FOR_GUEST: &str = "waiting for the sandbox's guest";

/// File times come from a clock that lags by up to a tick.
const CLOCK_TICK: Duration = Duration::from_millis(20);

/// Whether a container that has stopped is started again.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Revive {
    Yes,
    No,
}

/// How the guest is reached.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Entrance {
    /// It is PID 1 of a container of ours.
    Attach { may_prune: bool },
    /// It is brought into the caller's container, which is never started or stopped.
    Visit,
}

pub enum LinkEvent {
    /// There is an attachment, and this is the first that the listener hears of it.
    Attached(Arc<Connection>),
    /// The container stopped or was removed, as the error says.
    Died(Error),
    DiskFilled {
        used: u64,
    },
    ServiceFailed {
        name: String,
        error: Error,
    },
}

/// Tells one lease's calls from those of the next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Turn {
    number: u64,
    is_hold: bool,
}

impl Turn {
    /// The same turn, for calls that go on when the lease's own are revoked.
    pub fn for_hold(self) -> Self {
        Self { is_hold: true, ..self }
    }
}

type Listener = Arc<dyn Fn(LinkEvent) + Send + Sync>;

pub struct Link {
    pub name: String,
    engine: Arc<Engine>,
    io: Io,
    setup: Setup,
    entrance: Entrance,
    state: Mutex<State>,
    connecting: tokio::sync::Mutex<()>,
    restarted: AtomicBool,
    blocked: AtomicBool,
    detached: CancellationToken,
}

#[derive(Default)]
struct State {
    connection: Option<Arc<Connection>>,
    turn: u64,
    /// Whether only holds may still make calls in this turn.
    revoked: bool,
    tenure: Tenure,
    listener: Option<Listener>,
    death: Option<Error>,
    services_restarted: Option<Instant>,
}

impl State {
    fn admit(&self, turn: Turn) -> Result<()> {
        match self.turn == turn.number && (turn.is_hold || !self.revoked) {
            true => Ok(()),
            false => Err(Error::LeaseEnded(Ending::Forced)),
        }
    }

    fn cancel_calls_of(&self, shares: &[Share]) {
        self.connection.iter().for_each(|connection| connection.cancel_calls_of(shares));
    }
}

impl Link {
    pub fn new(
        name: String,
        engine: Arc<Engine>,
        io: Io,
        setup: Setup,
        entrance: Entrance,
    ) -> Arc<Self> {
        Arc::new(Self {
            name,
            engine,
            io,
            setup,
            entrance,
            state: Mutex::default(),
            connecting: tokio::sync::Mutex::default(),
            restarted: AtomicBool::new(false),
            blocked: AtomicBool::new(false),
            detached: CancellationToken::new(),
        })
    }

    pub fn listen(&self, listener: impl Fn(LinkEvent) + Send + Sync + 'static) {
        let (listener, mut state) = (Arc::new(listener), lock(&self.state));
        state.listener = Some(listener.clone());
        let attached = state.connection.clone();
        drop(state);
        attached.into_iter().for_each(|connection| listener(LinkEvent::Attached(connection)));
    }

    /// Has the guest freeze every process whenever `tenure` has run out.
    pub fn bind_to(&self, tenure: Tenure) {
        let mut state = lock(&self.state);
        state.connection.iter().for_each(|connection| connection.assurance.bind_to(tenure.clone()));
        state.tenure = tenure;
    }

    pub fn note_services_restarted(&self) {
        lock(&self.state).services_restarted = Some(Instant::now());
    }

    pub fn services_restarted_within(&self, time: Duration) -> bool {
        lock(&self.state).services_restarted.is_some_and(|at| at.elapsed() < time)
    }

    /// The turn whose calls are accepted now.
    pub fn turn(&self) -> Turn {
        Turn { number: lock(&self.state).turn, is_hold: false }
    }

    /// Fails unless calls are still accepted for `turn`.
    pub fn check_turn(&self, turn: Turn) -> Result<()> {
        lock(&self.state).admit(turn)
    }

    /// Cancels the lease's own calls, and refuses more until the next fence. Holds' calls go on.
    pub fn revoke(&self) {
        let mut state = lock(&self.state);
        state.revoked = true;
        state.cancel_calls_of(&[Share::Lease]);
    }

    /// Ends the turn. Its open calls are cancelled and no more can be opened, under one lock, so
    /// none reaches the guest after a request that is sent later.
    pub fn seal(&self) {
        let mut state = lock(&self.state);
        (state.turn, state.revoked) = (state.turn + 1, false);
        state.cancel_calls_of(&[Share::Lease, Share::Hold]);
    }

    /// Lets go of the container for good.
    pub fn detach(&self) {
        self.seal();
        self.detached.cancel();
    }

    /// What was last seen to happen to the container, if it has died.
    pub fn death(&self) -> Option<Error> {
        lock(&self.state).death.clone()
    }

    /// Whether the container has been started again since this was last asked.
    pub fn take_restarted(&self) -> bool {
        self.restarted.swap(false, SeqCst)
    }

    /// Whether the container's own streams were found blocked, so that the side door is in use.
    pub fn is_blocked(&self) -> bool {
        self.blocked.load(SeqCst)
    }

    pub fn is_attached(&self) -> bool {
        self.open_connection().is_some()
    }

    /// Opens a call of Holdover's own.
    pub async fn open(self: &Arc<Self>, request: Request) -> Result<Call> {
        self.connection(Revive::No).await?.open(request, None)
    }

    /// Opens a call for a lease.
    pub async fn open_in(self: &Arc<Self>, turn: Turn, request: Request) -> Result<Call> {
        self.check_turn(turn)?;
        let connection = self.connection(Revive::No).await?;
        let room = connection.room(if turn.is_hold { Share::Hold } else { Share::Lease }).await?;
        let state = lock(&self.state);
        state.admit(turn).and_then(|()| connection.open(request, Some(room)))
    }

    /// Opens a call that belongs to no lease, and outlasts them.
    pub async fn open_inbound(self: &Arc<Self>, request: Request) -> Result<Call> {
        let connection = self.connection(Revive::No).await?;
        let room = tokio::time::timeout(self.engine.timeout, connection.room(Share::Inbound)).await;
        let full = |_| {
            Error::Exhausted(
                "the sandbox's ports have as many connections as they may; close some".into(),
            )
        };
        connection.open(request, Some(room.map_err(full)??))
    }

    /// Makes sure that the guest is running and attached.
    pub async fn revive(self: &Arc<Self>) -> Result<()> {
        self.connection(Revive::Yes).await.map(drop)
    }

    fn open_connection(&self) -> Option<Arc<Connection>> {
        lock(&self.state).connection.clone().filter(|connection| connection.is_open())
    }

    fn connection(
        self: &Arc<Self>,
        revive: Revive,
    ) -> futures_util::future::BoxFuture<'static, Result<Arc<Connection>>> {
        let link = self.clone();
        Box::pin(async move {
            if let Some(connection) = link.open_connection() {
                return Ok(connection);
            }
            // To its end, so that a restart is never left halfway.
            link.io
                .clone()
                .run_to_end(async move {
                    let _connecting = link.connecting.lock().await;
                    let connected = link.detached.run_until_cancelled(link.connect(revive)).await;
                    let connected = connected.unwrap_or(Err(Error::LeaseEnded(Ending::Closed)));
                    if let (
                        Err(death @ (Error::SandboxLost { .. } | Error::ContainerUnusable(_))),
                        Revive::No,
                    ) = (&connected, revive)
                    {
                        link.report_death(death);
                    }
                    connected
                })
                .await
        })
    }

    fn report_death(&self, death: &Error) {
        if lock(&self.state).death.replace(death.clone()).is_none() {
            self.notify(LinkEvent::Died(death.clone()));
        }
    }

    fn notify(&self, event: LinkEvent) {
        let listener = lock(&self.state).listener.clone();
        if let Some(listener) = listener {
            listener(event);
        }
    }

    async fn connect(self: &Arc<Self>, mut revive: Revive) -> Result<Arc<Connection>> {
        if let Some(connection) = self.open_connection() {
            return Ok(connection);
        }
        if self.entrance == Entrance::Visit {
            return self.visit().await;
        }
        let (mut restarted, mut started, mut guest_replaced) = (false, false, false);
        let mut failure = Error::Guest("its container stops as soon as it is started".into());
        for attempt in 0..ATTEMPTS {
            let created = match self.engine.state(&self.name).await? {
                ContainerState::Running { created } => created,
                ContainerState::Gone => {
                    return Err(Error::SandboxLost {
                        reason: "its container was removed".into(),
                        removed: true,
                    });
                }
                ContainerState::Stopped { reason, .. } if revive == Revive::No => {
                    return Err(Error::SandboxLost { reason, removed: false });
                }
                ContainerState::Stopped { .. } => {
                    // It would not start or stay up. A power cut can leave its program empty.
                    if replace(&mut started, true)
                        && !replace(&mut guest_replaced, true)
                        && let Err(error) = self.engine.replace_guest(&self.name).await
                    {
                        tracing::warn!(container = self.name, %error, "could not replace the guest");
                    }
                    self.blocked.store(false, SeqCst);
                    self.restarted.store(true, SeqCst);
                    match self.engine.start(&self.name).await {
                        // It may be on its way out, which the next look shows.
                        Err(refused @ Error::Engine { .. }) => {
                            failure = self.pause(attempt, refused).await
                        }
                        other => other?,
                    }
                    continue;
                }
            };
            let error = match self.attach(created).await {
                Ok(connection) => return Ok(connection),
                Err(NotGreeted::OtherProtocol(_)) if !replace(&mut guest_replaced, true) => {
                    tracing::info!(container = self.name, "replacing another version's guest");
                    self.engine.replace_guest(&self.name).await?;
                    revive = Revive::Yes;
                    continue;
                }
                Err(why) => Error::from(why),
            };
            match error {
                Error::ConnectionLost(_) => failure = self.pause(attempt, error).await,
                // Another attachment that never reads stalls them all.
                Error::TimedOut { doing: WAITING_FOR_GUEST, .. }
                    if !restarted && !self.is_blocked() =>
                {
                    tracing::warn!(
                        container = self.name,
                        "the guest does not answer; trying a second way in"
                    );
                    self.blocked.store(true, SeqCst);
                }
                Error::TimedOut { doing: WAITING_FOR_GUEST, .. } | Error::Engine { .. }
                    if !restarted && self.is_blocked() =>
                {
                    tracing::warn!(
                        container = self.name,
                        "the guest still does not answer; restarting its container"
                    );
                    self.engine.stop(&self.name).await?;
                    (restarted, revive) = (true, Revive::Yes);
                }
                other => return Err(other),
            }
        }
        Err(failure)
    }

    async fn visit(self: &Arc<Self>) -> Result<Arc<Connection>> {
        // Its processes have ended with it, and a stopping container would be left with a copy.
        if lock(&self.state).connection.is_some() {
            return Err(Error::ContainerUnusable("the container has stopped, or Holdover's guest in it was killed; acquire it again once it runs".into()));
        }
        let link = self.clone();
        // To its end, so that the guest's file is not left in the container.
        let visit = async move {
            let (engine, visitor) = (&link.engine, Visitor::new());
            engine.find_borrowed(&link.name).await?;
            let greet = async {
                link.greet(engine.visit(&link.name, &visitor).await?, link.setup.clone()).await
            };
            let greeted = greet.await.map_err(Error::from);
            let removed = engine.remove_visitor(&link.name, &visitor).await;
            greeted.and_then(|connection| removed.map(|()| connection))
        };
        self.io.run_to_end(visit).await
    }

    async fn pause(&self, attempt: u32, failure: Error) -> Error {
        tokio::time::sleep(Duration::from_millis(20 << attempt)).await;
        failure
    }

    async fn attach(
        self: &Arc<Self>,
        created: Option<SystemTime>,
    ) -> Result<Arc<Connection>, NotGreeted> {
        let patience = self.engine.timeout / 2;
        let attachment = if self.is_blocked() {
            self.restarted.store(true, SeqCst);
            self.engine.attach_by_side_door(&self.name).await?
        } else {
            // The engine does not even accept an attachment while another one is stalled.
            within(patience, WAITING_FOR_GUEST, self.engine.attach(&self.name)).await?
        };
        let made = created
            .filter(|_| self.entrance == Entrance::Attach { may_prune: true })
            .and_then(|created| (created - CLOCK_TICK).duration_since(UNIX_EPOCH).ok());
        let setup =
            Setup { prune_before: made.map(|made| made.as_nanos() as i64), ..self.setup.clone() };
        self.greet(attachment, setup).await
    }

    async fn greet(
        self: &Arc<Self>,
        attachment: crate::engine::docker::Attachment,
        setup: Setup,
    ) -> Result<Arc<Connection>, NotGreeted> {
        let patience = self.engine.timeout / 2;
        let greeting = async { Ok(Pump::greet(attachment, setup).await) };
        let pump = tokio::select! {
            greeted = within(patience, WAITING_FOR_GUEST, greeting) => greeted??,
            () = self.stopped() => return Err(Error::ConnectionLost("the container has stopped".into()).into()),
        };
        let connection = pump.connection.clone();
        let mut state = lock(&self.state);
        connection.assurance.bind_to(state.tenure.clone());
        (state.connection, state.death) = (Some(connection.clone()), None);
        let (link, detached) = (Arc::downgrade(self), self.detached.clone());
        let supervised = supervise(link, FailOnDrop(connection.clone()), pump, patience);
        self.io.detach(detached.run_until_cancelled_owned(supervised));
        let listener = state.listener.clone();
        drop(state);
        listener.inspect(|listener| listener(LinkEvent::Attached(connection.clone())));
        Ok(connection)
    }

    /// An attachment to a container that has just stopped stays open and silent.
    async fn stopped(&self) {
        loop {
            tokio::time::sleep(Duration::from_millis(100)).await;
            if matches!(
                self.engine.state(&self.name).await,
                Ok(ContainerState::Stopped { .. } | ContainerState::Gone)
            ) {
                return;
            }
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.detached.cancel();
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
    let notify = |event| link.upgrade().map_or((), |link| link.notify(event));
    let ended = pump.run(patience, notify).await;
    let Some(again) = link.upgrade().map(|link| link.connection(Revive::No)) else { return };
    tracing::debug!(%ended, "the attachment ended");
    match again.await {
        Err(death @ (Error::SandboxLost { .. } | Error::ContainerUnusable(_))) => {
            connection.0.fail(&death)
        }
        _ => connection.0.fail(&ended),
    }
}

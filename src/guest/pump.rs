//! Greets a guest, moves frames between its streams and its connection, and notices when they stop.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures_util::StreamExt;
use holdover_guest::protocol::frame::{self, Decoder};
use holdover_guest::protocol::{
    CHUNK, Failure, Identity, MISSED_PATHS, Malformed, Setup, ToGuest, ToHost, VERSION,
};
use tokio::io::{AsyncWrite, AsyncWriteExt, BufWriter};
use tokio::sync::mpsc;
use tokio::time::MissedTickBehavior;

use super::call::Incoming;
use super::connection::Connection;
use crate::model::{Cause, Error, EventKind, Result, brief, printable};
use crate::support::runtime::ByteStream;

/// How many times within its patience the host checks on a quiet guest.
const CHECKS: u32 = 10;

fn lost(reason: impl Into<Cause>) -> Error {
    Error::ConnectionLost(reason.into())
}

/// A byte stream each way, to and from a guest.
pub struct Streams {
    pub output: ByteStream,
    pub input: Pin<Box<dyn AsyncWrite + Send>>,
}

pub struct Pump {
    pub connection: Arc<Connection>,
    streams: Streams,
    decoder: Decoder,
    outgoing: mpsc::UnboundedReceiver<Vec<u8>>,
}

/// Why there is no connection to a guest.
#[derive(Debug)]
pub enum NotConnected {
    /// Its container runs, but it does not answer, or is another version's.
    Unresponsive(Error),
    /// An owner with this later epoch has connected to it.
    Superseded(i64),
    Failed(Error),
}

impl From<Error> for NotConnected {
    fn from(error: Error) -> Self {
        match error {
            Error::Guest(_) => Self::Unresponsive(error),
            _ => Self::Failed(error),
        }
    }
}

impl From<NotConnected> for Error {
    fn from(why: NotConnected) -> Self {
        match why {
            NotConnected::Superseded(_) => Self::OwnershipLost,
            NotConnected::Unresponsive(error) | NotConnected::Failed(error) => error,
        }
    }
}

impl Pump {
    /// Greets the guest as the owner with `epoch`, which ends any earlier connection.
    pub async fn greet(
        mut streams: Streams,
        epoch: i64,
        setup: Setup,
    ) -> Result<Self, NotConnected> {
        let messages = [ToGuest::Hello { version: VERSION, epoch }, ToGuest::Configure { setup }];
        let opening: Result<Vec<_>, _> = messages.iter().map(frame::encode).collect();
        let opening = opening
            .map_err(|_| Error::Settings("the template's `env` is larger than 1 MiB".into()))?
            .concat();
        let (Streams { output, input }, mut decoder) = (&mut streams, Decoder::default());
        // A guest that refuses stops reading, so its answer says more than a failure to send.
        let send = async {
            drop(input.write_all(&opening).await.and(input.flush().await));
            std::future::pending().await
        };
        let (identity, clock_ms) = tokio::select! {
            ready = welcome(output, &mut decoder) => ready?,
            never = send => never,
        };
        let (sender, outgoing) = mpsc::unbounded_channel();
        let connection = Arc::new(Connection::new(identity, sender));
        connection.assurance.note_clock(clock_ms);
        Ok(Self { connection, streams, decoder, outgoing })
    }

    /// Runs until the streams are of no more use, and says why.
    pub async fn run(self, patience: Duration, notify: impl Fn(News)) -> Error {
        let Self { connection, streams, decoder, outgoing } = self;
        let heard = AtomicBool::new(false);
        let (Err(error) | Ok(error)) = tokio::select! {
            ended = read(streams.output, decoder, &connection, &heard, notify) => ended,
            ended = write(streams.input, outgoing) => ended.map(|()| Error::Closed).map_err(|error| lost(Cause::of(error))),
            silent = watch(&connection, &heard, patience) => Ok(silent),
            never = connection.assurance.keep_renewing(&connection) => match never {},
        };
        connection.mark_broken();
        error
    }
}

/// Reads the answers to the greeting, and gives the guest's identity and clock.
async fn welcome(
    output: &mut ByteStream,
    decoder: &mut Decoder,
) -> Result<(Identity, u64), NotConnected> {
    loop {
        let failure = match decoder.take().map(|taken| taken.map(|(message, _)| message)) {
            Ok(Some(ToHost::Ready { identity, clock_ms })) => return Ok((identity, clock_ms)),
            Ok(Some(ToHost::Superseded { epoch })) => return Err(NotConnected::Superseded(epoch)),
            Ok(Some(ToHost::Welcome { version })) if version != VERSION => format!(
                "it speaks protocol {version} and this build {VERSION}; run one version of Holdover on this data directory"
            ),
            // A service that goes on failing is heard of again.
            Ok(Some(_)) => continue,
            Ok(None) => {
                decoder.push(&output.next().await.ok_or_else(|| lost("the stream ended"))??);
                continue;
            }
            // An engine reports here that it could not start the connector.
            Err(Malformed) => "it did not answer the greeting".into(),
        };
        return Err(Error::Guest(failure).into());
    }
}

/// What a guest says unasked.
pub enum News {
    Event(EventKind),
    Warning(String),
    Terminating,
}

async fn read(
    mut output: ByteStream,
    mut decoder: Decoder,
    connection: &Connection,
    heard: &AtomicBool,
    notify: impl Fn(News),
) -> Result<Error> {
    let malformed = || lost("the guest sent a malformed message");
    loop {
        while let Some((message, cost)) = decoder.take().map_err(|Malformed| malformed())? {
            match message {
                ToHost::Output { call, output } => {
                    connection.deliver(call, Incoming::Output(output), cost)?
                }
                ToHost::Reply { call, reply } => {
                    connection.deliver(call, Incoming::Reply(reply), cost)?
                }
                ToHost::Credit { call, bytes } => connection.credited(call, bytes),
                ToHost::Abandoned { call } => connection.note_abandoned(call),
                ToHost::DiskFilled { used } => notify(News::Event(EventKind::DiskFilled { used })),
                ToHost::Missed { count, paths } => {
                    let paths = paths.iter().take(MISSED_PATHS).map(|path| brief(path)).collect();
                    notify(News::Event(EventKind::ChangesMissed { count, paths }))
                }
                ToHost::ServiceFailed { name, failure } => {
                    notify(News::Event(service_failed(&name, failure)))
                }
                ToHost::Pong { clock_ms } => connection.assurance.note_clock(clock_ms),
                ToHost::Warning { text } => notify(News::Warning(brief(&text))),
                ToHost::Terminating => notify(News::Terminating),
                ToHost::Welcome { .. } | ToHost::Ready { .. } | ToHost::Superseded { .. } => {
                    return Err(malformed());
                }
            }
        }
        let Some(chunk) = output.next().await else { return Ok(lost("the stream ended")) };
        decoder.push(&chunk?);
        heard.store(true, Relaxed);
    }
}

fn service_failed(name: &str, failure: Failure) -> EventKind {
    const LONGEST_NAME: usize = 256;
    let error = match failure {
        Failure::Exited { exit } => Error::ServiceFailed(exit.into()),
        Failure::NotStarted { fault } => fault.into(),
    };
    EventKind::ServiceFailed { name: printable(name).chars().take(LONGEST_NAME).collect(), error }
}

async fn write(
    input: impl AsyncWrite + Unpin,
    mut outgoing: mpsc::UnboundedReceiver<Vec<u8>>,
) -> std::io::Result<()> {
    let mut input = BufWriter::with_capacity(CHUNK / 4, input);
    while let Some(frame) = outgoing.recv().await {
        input.write_all(&frame).await?;
        if outgoing.is_empty() {
            input.flush().await?;
        }
    }
    Ok(())
}

/// Checks are counted and not timed, so that a pause of our own is not blamed on the guest.
async fn watch(connection: &Connection, heard: &AtomicBool, patience: Duration) -> Error {
    let mut checks = tokio::time::interval((patience / CHECKS).max(Duration::from_millis(1)));
    checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut silent = 0;
    while silent <= CHECKS {
        checks.tick().await;
        silent = if heard.swap(false, Relaxed) || !connection.has_calls() { 0 } else { silent + 1 };
        if silent == 1 {
            connection.tell(&ToGuest::Ping);
        }
    }
    lost("the guest stopped answering")
}

//! Moves frames between an attachment and its connection, and notices when they stop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures_util::StreamExt;
use holdover_guest::protocol::frame::{self, Decoded, Decoder};
use holdover_guest::protocol::{CHUNK, Failure, Setup, ToGuest, ToHost, VERSION, Wire, cost};
use tokio::io::{AsyncWrite, AsyncWriteExt, BufWriter};
use tokio::sync::mpsc;
use tokio::time::MissedTickBehavior;

use super::call::Incoming;
use super::connection::Connection;
use super::link::LinkEvent;
use crate::engine::docker::Attachment;
use crate::model::{Error, Result, printable};
use crate::support::runtime::ByteStream;

/// How many times within its patience the host checks on a quiet guest.
const CHECKS: u32 = 10;

fn lost(reason: impl ToString) -> Error {
    Error::ConnectionLost(reason.to_string().into())
}

pub struct Pump {
    pub connection: Arc<Connection>,
    attachment: Attachment,
    decoder: Decoder,
    outgoing: mpsc::UnboundedReceiver<Vec<u8>>,
}

/// Why there is no connection to a guest.
pub enum NotGreeted {
    /// The guest is another build's, and speaks this version of the protocol.
    OtherProtocol(u32),
    Failed(Error),
}

impl From<Error> for NotGreeted {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl From<NotGreeted> for Error {
    fn from(why: NotGreeted) -> Self {
        match why {
            NotGreeted::OtherProtocol(version) => Self::Guest(format!(
                "it speaks protocol {version} and this build {VERSION}; run one version of Holdover on this data directory"
            )),
            NotGreeted::Failed(error) => error,
        }
    }
}

impl Pump {
    /// Greets the guest, which cancels the calls of any earlier attachment.
    pub async fn greet(mut attachment: Attachment, setup: Setup) -> Result<Self, NotGreeted> {
        let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
        let nonce = high ^ low;
        let mut opening = frame::padding();
        for message in
            [ToGuest::Hello { version: VERSION }, ToGuest::Configure { setup }, ToGuest::Ping]
        {
            let frame = frame::encode(nonce, &message);
            opening.extend(frame.map_err(|_| {
                Error::Settings("the template's `env` is larger than 1 MiB".into())
            })?);
        }
        let mut decoder = Decoder::only(nonce);
        // Both at once: the guest may have output to get rid of before it can read.
        let send = async {
            attachment.input.write_all(&opening).await.map_err(lost)?;
            Ok(attachment.input.flush().await.map_err(lost)?)
        };
        let ((), clock_ms) = tokio::try_join!(send, welcome(&mut attachment.output, &mut decoder))?;
        let (sender, outgoing) = mpsc::unbounded_channel();
        let connection = Arc::new(Connection::new(nonce, sender));
        connection.assurance.note_clock(clock_ms);
        Ok(Self { connection, attachment, decoder, outgoing })
    }

    /// Runs until the attachment is of no more use, and says why.
    pub async fn run(self, patience: Duration, notify: impl Fn(LinkEvent)) -> Error {
        let Self { connection, attachment, decoder, outgoing } = self;
        let heard = AtomicBool::new(false);
        let (Err(error) | Ok(error)) = tokio::select! {
            ended = read(attachment.output, decoder, &connection, &heard, notify) => ended,
            ended = write(attachment.input, outgoing) => ended.map(|()| Error::Closed).map_err(lost),
            silent = watch(&connection, &heard, patience) => Ok(silent),
            never = connection.assurance.keep_renewing(&connection) => match never {},
        };
        connection.mark_broken();
        error
    }
}

/// Reads the answers to the greeting, and gives the guest's clock.
async fn welcome(output: &mut ByteStream, decoder: &mut Decoder) -> Result<u64, NotGreeted> {
    loop {
        decoder.push(&output.next().await.ok_or_else(|| lost("the stream ended"))??);
        while let Some(decoded) = decoder.take() {
            // Until the welcome, anything else is the tail of an earlier attachment.
            let Decoded::Frame { payload, .. } = decoded else { continue };
            return match ToHost::decode(payload) {
                // A service that goes on failing is heard of again.
                Ok(
                    ToHost::Welcome { version: VERSION }
                    | ToHost::ServiceFailed { .. }
                    | ToHost::DiskFilled { .. },
                ) => continue,
                Ok(ToHost::Pong { clock_ms }) => Ok(clock_ms),
                Ok(ToHost::Welcome { version }) => Err(NotGreeted::OtherProtocol(version)),
                _ => Err(lost("the guest did not answer the greeting").into()),
            };
        }
    }
}

async fn read(
    mut output: ByteStream,
    mut decoder: Decoder,
    connection: &Connection,
    heard: &AtomicBool,
    notify: impl Fn(LinkEvent),
) -> Result<Error> {
    loop {
        while let Some(decoded) = decoder.take() {
            let Decoded::Frame { payload, .. } = decoded else {
                return Err(lost("the guest sent damaged data"));
            };
            let cost = cost(payload.len());
            match ToHost::decode(payload).map_err(|_| lost("the guest sent a malformed message"))? {
                ToHost::Output { call, output } => {
                    connection.deliver(call, Incoming::Output(output), cost)?
                }
                ToHost::Reply { call, reply } => {
                    connection.deliver(call, Incoming::Reply(reply), cost)?
                }
                ToHost::Credit { call, bytes } => connection.credited(call, bytes),
                ToHost::DiskFilled { used } => notify(LinkEvent::DiskFilled { used }),
                ToHost::ServiceFailed { name, failure } => notify(service_failed(&name, failure)),
                ToHost::Pong { clock_ms } => connection.assurance.note_clock(clock_ms),
                ToHost::Broken | ToHost::Welcome { .. } => {
                    return Err(lost("something else wrote to the container's input"));
                }
            }
        }
        let Some(chunk) = output.next().await else { return Ok(lost("the stream ended")) };
        decoder.push(&chunk?);
        heard.store(true, Relaxed);
    }
}

fn service_failed(name: &str, failure: Failure) -> LinkEvent {
    const LONGEST_NAME: usize = 256;
    let error = match failure {
        Failure::Exited { exit } => Error::ServiceFailed(exit.into()),
        Failure::NotStarted { fault } => fault.into(),
    };
    LinkEvent::ServiceFailed { name: printable(name).chars().take(LONGEST_NAME).collect(), error }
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

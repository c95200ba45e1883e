//! A simulated guest: serves one connection, on the files and processes of its container.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use futures_util::future::{AbortHandle, BoxFuture, abortable};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use holdover_guest::protocol::frame::{self, Decoder};
use holdover_guest::protocol::{
    CHUNK, Confinement, Fault, FaultKind, Identity, Output, Reply, Request, SYSTEM_ROOT, Setup,
    ToGuest, ToHost, VERSION, WORKSPACE_ROOT, cost,
};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::call::{Call, Incoming, Mailbox};
use super::machine::{Boot, Container};
use super::tree::{Node, Result};
use super::{Machine, files, processes, snapshots};
use crate::support::faults::{Boundary, Hook, Outcome};
use crate::support::runtime::lock;

/// What the calls of one connection share.
pub struct Guest {
    pub machine: Arc<Machine>,
    pub container: String,
    setup: Mutex<Arc<Setup>>,
    /// The windows of the calls bound these.
    frames: mpsc::UnboundedSender<Vec<u8>>,
    ended: CancellationToken,
}

pub fn cancelled() -> Fault {
    Fault::new(FaultKind::Cancelled, "the call was cancelled")
}

impl Guest {
    pub fn setup(&self) -> Arc<Setup> {
        lock(&self.setup).clone()
    }

    /// Gives what the message costs.
    pub fn tell(&self, message: &ToHost) -> i64 {
        let Ok(frame) = frame::encode(message) else {
            self.ended.cancel();
            return 0;
        };
        let cost = cost(frame.len());
        // If the connection has ended, so has every call.
        drop(self.frames.send(frame));
        cost
    }

    /// Works on the container, unless this connection to it has ended.
    pub fn with<T>(&self, work: impl FnOnce(&mut Container, &mut Boot) -> Result<T>) -> Result<T> {
        let outcome = self.machine.while_running(&self.container, |container, boot| {
            (!self.ended.is_cancelled()).then(|| work(container, boot))
        });
        outcome.flatten().unwrap_or_else(|| {
            self.ended.cancel();
            Err(cancelled())
        })
    }

    pub fn files<T>(&self, work: impl FnOnce(&mut Node) -> Result<T>) -> Result<T> {
        self.with(|container, _| work(&mut container.files))
    }

    fn saved_roots(&self) -> impl Iterator<Item = &'static [u8]> {
        self.setup().whole_filesystem.then_some(SYSTEM_ROOT).into_iter().chain([WORKSPACE_ROOT])
    }

    fn identity(&self) -> Result<Identity> {
        self.with(|container, boot| {
            Ok(Identity {
                boot: boot.id.clone(),
                machine_boot: boot.machine.clone(),
                filled: self
                    .saved_roots()
                    .filter(|root| container.marked.contains(root))
                    .map(Vec::from)
                    .collect(),
                loses_root: boot.has_own_kernel,
                // Its processes use nothing.
                confinement: Confinement {
                    memory: Some(0),
                    pids: Some(0),
                    millicpus: Some(0),
                    has_network: false,
                },
            })
        })
    }
}

struct Session {
    guest: Arc<Guest>,
    started: Instant,
    /// Whether a later owner had connected first.
    is_refused: bool,
    open: HashMap<u32, (Mailbox, AbortHandle)>,
    /// They all run in this one task, so a call that is cancelled does nothing more.
    calls: FuturesUnordered<BoxFuture<'static, (u32, Reply)>>,
}

pub async fn serve(
    machine: Arc<Machine>,
    container: String,
    stream: DuplexStream,
    faults: Hook,
) -> Option<()> {
    let ((sender, mut frames), ended) = (mpsc::unbounded_channel(), CancellationToken::new());
    let guest = Arc::new(Guest {
        machine,
        container,
        setup: Mutex::default(),
        frames: sender,
        ended: ended.clone(),
    });
    let mut session = Session {
        guest,
        started: Instant::now(),
        is_refused: false,
        open: HashMap::new(),
        calls: FuturesUnordered::new(),
    };
    let (mut input, mut output) = tokio::io::split(stream);
    let (mut decoder, mut buffer) = (Decoder::default(), vec![0; CHUNK]);
    let serving = async {
        loop {
            // In this order, so that each message has had its effect before the next is read.
            let (message, cost) = tokio::select! {
                biased;
                Some((call, reply)) = session.calls.next() => {
                    session.open.remove(&call);
                    session.guest.tell(&ToHost::Reply { call, reply });
                    continue;
                }
                frame = frames.recv() => {
                    output.write_all(&frame.filter(|_| !ended.is_cancelled())?).await.ok()?;
                    continue;
                }
                message = next_message(&mut input, &mut decoder, &mut buffer) => message?,
            };
            let mut outcome = Outcome::Works;
            if let (
                ToGuest::Hello { .. } | ToGuest::Open { .. } | ToGuest::Input { .. },
                Some(hook),
            ) = (&message, &faults)
            {
                hook.delay(Boundary::Guest).await;
                outcome = hook.outcome(Boundary::Guest);
            }
            match (outcome, message) {
                (Outcome::Fails, ToGuest::Open { call, .. }) => {
                    let fault = Fault::new(FaultKind::Other, "a simulated fault");
                    session.guest.tell(&ToHost::Reply { call, reply: Reply::Failed { fault } });
                }
                (Outcome::Fails, _) => return None,
                (Outcome::LosesAnswer, message) => {
                    session.handle(message, cost).ok()?;
                    session.calls.next().now_or_never();
                    return None;
                }
                (Outcome::Works, message) => session.handle(message, cost).ok()?,
            }
        }
    };
    ended.run_until_cancelled(serving).await?
}

async fn next_message(
    input: &mut (impl AsyncRead + Unpin),
    decoder: &mut Decoder,
    buffer: &mut [u8],
) -> Option<(ToGuest, i64)> {
    loop {
        if let Some(message) = decoder.take().ok()? {
            return Some(message);
        }
        let length = input.read(buffer).await.ok().filter(|length| *length > 0)?;
        decoder.push(&buffer[..length]);
    }
}

impl Session {
    fn handle(&mut self, message: ToGuest, cost: i64) -> Result<()> {
        let (guest, clock_ms) = (&self.guest, self.started.elapsed().as_millis() as u64);
        let open = |call| self.open.get(&call).into_iter();
        match message {
            ToGuest::Hello { epoch, .. } => {
                let answer = guest.with(|container, boot| {
                    if epoch < container.epoch {
                        return Ok(ToHost::Superseded { epoch: container.epoch });
                    }
                    boot.is_parked = false;
                    (container.epoch, boot.connection) =
                        (epoch, Some(guest.ended.clone().drop_guard()));
                    Ok(ToHost::Welcome { version: VERSION })
                });
                self.is_refused = matches!(answer, Ok(ToHost::Superseded { .. }));
                guest.tell(&answer?);
            }
            _ if self.is_refused => return Err(cancelled()),
            ToGuest::Configure { setup } => {
                *lock(&guest.setup) = Arc::new(setup);
                guest.tell(&ToHost::Ready { identity: guest.identity()?, clock_ms });
            }
            ToGuest::Ping => drop(guest.tell(&ToHost::Pong { clock_ms })),
            ToGuest::Open { call: id, request } => {
                let (call, mailbox) = Call::open(guest.clone(), id);
                let (answer, abort) = abortable(answer(call, request));
                self.open.insert(id, (mailbox, abort));
                self.calls.push(Box::pin(async move {
                    let answer = answer.await.unwrap_or_else(|_| Err(cancelled()));
                    (id, answer.unwrap_or_else(|fault| Reply::Failed { fault }))
                }));
            }
            ToGuest::Input { call, input } => {
                if let Some((mailbox, _)) = open(call).next() {
                    mailbox.deliver(Incoming::Input(input), cost);
                }
            }
            ToGuest::Signal { call, signal } => {
                open(call).for_each(|(mailbox, _)| mailbox.deliver(Incoming::Signal(signal), 0))
            }
            ToGuest::Credit { call, bytes } => {
                open(call).for_each(|(mailbox, _)| mailbox.credit(bytes))
            }
            ToGuest::Cancel { call } => open(call).for_each(|(_, abort)| abort.abort()),
            ToGuest::Owned { .. } => {}
        }
        Ok(())
    }
}

async fn answer(mut call: Call, request: Request) -> Result<Reply> {
    let guest = call.guest.clone();
    let change = |change: &dyn Fn(&mut processes::Table)| {
        guest.with(|_, boot| {
            change(&mut boot.processes);
            Ok(Reply::Done)
        })
    };
    match request {
        Request::Run { launch, timeout_ms, output_limit, announce } => {
            if announce {
                call.send(Output::Started { pid: 2 }).await;
            }
            processes::run(&mut call, launch, timeout_ms, output_limit).await
        }
        Request::File { request, ephemeral, .. } => {
            files::serve(&mut call, request, ephemeral).await
        }
        Request::Process { request } => processes::serve(&mut call, request).await,
        Request::Stop { service_grace_ms } => {
            change(&|table| table.stop(service_grace_ms.is_some()))
        }
        Request::EndChild { child } => change(&|table| table.end_child(child)),
        Request::Capture { base } => snapshots::capture(&mut call, base).await,
        Request::Restore { held, tag, .. } => snapshots::restore(&mut call, held, tag).await,
        Request::Check | Request::Pause | Request::Resume => Ok(Reply::Done),
        Request::AwaitChange => {
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
            Ok(Reply::Done)
        }
        Request::Measure => Ok(Reply::Used { used: Default::default() }),
        Request::Park { tag } => snapshots::park(&guest, &tag),
        Request::Wake { tag } => snapshots::wake(&guest, &tag),
        Request::Prepare => {
            while call.receive_data().await.is_some() {}
            Ok(Reply::Done)
        }
        Request::Mark => {
            guest.with(|container, _| {
                container.marked.extend(guest.saved_roots());
                Ok(())
            })?;
            guest.identity().map(|identity| Reply::Identity { identity })
        }
        // Nothing listens in it, and nothing dials out.
        Request::Connect { port } => Err(Fault::new(FaultKind::PortClosed, port.to_string())),
        Request::Accept => std::future::pending().await,
    }
}

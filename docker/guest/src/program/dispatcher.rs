//! Reads the host's frames and hands each to its call. It never waits for a call.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{io, thread};

use super::call::{Call, Lane};
use super::connection::Shared;
use super::fault::Context;
use super::reserve::Reserve;
use super::{Guest, cgroup, files, identity, lock, pod, process, snapshot, tenure, tunnel, warn};
use crate::protocol::frame::Decoder;
use crate::protocol::{CHUNK, Malformed, Reply, Request, ToGuest, ToHost, Used};

/// Bounded by the calls that the host may have open.
pub type ToThread = mpsc::Sender<(Arc<Call>, Request)>;

/// Has the threads that take calls.
pub struct Dispatcher {
    guest: Arc<Guest>,
    keeper: ToThread,
    /// There is none in a borrowed container, whose limit on processes is the caller's concern.
    reserve: Option<Reserve>,
    /// Started ahead, for the next call that needs one of its own.
    spare: Option<ToThread>,
}

impl Dispatcher {
    pub fn new(guest: &Arc<Guest>, keeper: ToThread, reserve: Option<Reserve>) -> Self {
        Self { guest: guest.clone(), keeper, reserve, spare: None }
    }

    fn own_thread(&mut self, request: &Request) -> io::Result<ToThread> {
        self.spare.take().map_or_else(|| start_thread(&self.guest), Ok).or_else(|error| {
            self.reserve.as_ref().and_then(|reserve| reserve.queue_for(request)).ok_or(error)
        })
    }

    /// Serves one connection to its end, and then cancels its calls.
    pub fn run(&mut self, connection: &Shared) {
        let (mut decoder, mut buffer) = (Decoder::default(), vec![0; CHUNK]);
        loop {
            match decoder.take() {
                Ok(Some((message, cost))) => self.dispatch(connection, message, cost),
                Ok(None) => {
                    // If the sandbox is out of processes, the next call finds that out for itself.
                    self.spare = self.spare.take().or_else(|| start_thread(&self.guest).ok());
                    let Some(length) = connection.read(&mut buffer) else { break };
                    decoder.push(&buffer[..length]);
                }
                Err(Malformed) => break,
            }
        }
        connection.end();
        self.guest.calls.cancel_all();
    }

    fn dispatch(&mut self, connection: &Shared, message: ToGuest, cost: i64) {
        let guest = &self.guest;
        let (calls, clock_ms) = (&guest.calls, || guest.tenure.clock().as_millis() as u64);
        match message {
            ToGuest::Hello { .. } => connection.end(),
            ToGuest::Owned { until_ms } => guest.tenure.set(Duration::from_millis(until_ms)),
            ToGuest::Configure { setup } => {
                guest.is_parked.store(false, SeqCst);
                // Opened here, ahead of any command. If that fails, `Accept` says why.
                drop(setup.proxy.then(|| guest.proxy.listen()));
                *lock(&guest.setup) = Arc::new(setup);
                match identity::identify(guest) {
                    Ok(identity) => {
                        connection.tell(&ToHost::Ready { identity, clock_ms: clock_ms() });
                        if pod::is_terminating() {
                            connection.tell(&ToHost::Terminating);
                        }
                    }
                    Err(fault) => {
                        warn(format_args!("{}", fault.message));
                        connection.end();
                    }
                }
            }
            ToGuest::Open { call, request } => self.open(connection, call, request),
            ToGuest::Input { call, input } => {
                calls.with(connection, call, |call| call.feed(input, cost))
            }
            ToGuest::Credit { call, bytes } => {
                calls.with(connection, call, |call| call.credit(bytes))
            }
            ToGuest::Cancel { call } => calls.with(connection, call, Call::cancel),
            ToGuest::Signal { call, signal } => {
                calls.with(connection, call, |call| call.signal(signal))
            }
            ToGuest::Ping => connection.tell(&ToHost::Pong { clock_ms: clock_ms() }),
        }
    }

    fn open(&mut self, connection: &Shared, id: u32, request: Request) {
        let lane = match request {
            Request::Run { .. }
            | Request::File { .. }
            | Request::Process { .. }
            | Request::Connect { .. }
            | Request::AwaitChange
            | Request::Measure
            | Request::Accept => Lane::OwnThread,
            _ => Lane::Keeper,
        };
        let call = match self.guest.calls.open(connection, id, lane) {
            Ok(call) => call,
            Err(fault) => {
                return connection
                    .tell(&ToHost::Reply { call: id, reply: Reply::Failed { fault } });
            }
        };
        let thread = match lane {
            Lane::Keeper => Ok(self.keeper.clone()),
            Lane::OwnThread => self.own_thread(&request),
        };
        let handed_over = thread
            .and_then(|thread| thread.send((call.clone(), request)).map_err(io::Error::other));
        if let Err(fault) = handed_over.context(process::OUT_OF_PROCESSES) {
            self.guest.calls.answer(&call, || Err(fault));
        }
    }
}

/// It serves one call, since a call may leave it with a user's identity.
fn start_thread(guest: &Arc<Guest>) -> io::Result<ToThread> {
    let (guest, (sender, calls)) = (guest.clone(), mpsc::channel());
    let serve_one = move || calls.recv().map(|(call, request)| serve(&guest, &call, request));
    thread::Builder::new().spawn(serve_one).map(|_| sender)
}

pub fn serve(guest: &Arc<Guest>, call: &Arc<Call>, request: Request) {
    let mut leftovers = process::Leftovers::default();
    guest.calls.answer(call, || match request {
        // It was sent in time, and held up on its way.
        Request::File { .. } | Request::Process { .. } if guest.tenure.has_lapsed() => {
            Err(tenure::lapsed())
        }
        Request::Run { launch, timeout_ms, output_limit, announce } => {
            let _running = guest.commands.begin();
            process::run(guest, call, &launch, (timeout_ms, output_limit), announce, &mut leftovers)
        }
        Request::File { request, ephemeral, user } => {
            let _running = guest.file_calls.begin();
            call.check().and_then(|()| files::serve(guest, call, request, ephemeral, user))
        }
        Request::Process { request } => process::serve(guest, call, request),
        Request::Connect { port } => tunnel::connect(call, port),
        Request::Accept => guest.proxy.accept(call),
        Request::AwaitChange => snapshot::await_change(guest, call).map(|()| Reply::Done),
        Request::Measure => snapshot::disk_usage(guest)
            .map(|disk| Reply::Used { used: Used { disk, ..cgroup::used() } }),
        _ => unreachable!("the keeper serves the other requests"),
    });
    leftovers.discard();
}

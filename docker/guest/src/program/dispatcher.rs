//! Reads the host's frames and hands each to its call. It never waits for a call.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use super::call::{Call, Lane};
use super::fault::Context;
use super::reserve::Reserve;
use super::{Guest, files, lock, process, tenure, tunnel};
use crate::protocol::frame::{Decoded, Decoder};
use crate::protocol::{CHUNK, Reply, Request, ToGuest, ToHost, VERSION, Wire, cost};

/// Bounded by the calls that the host may have open.
pub type ToThread = mpsc::Sender<(Arc<Call>, Request)>;

/// The threads that take calls.
pub struct Threads {
    keeper: ToThread,
    /// A visitor has none, since the container's `pids` are its owner's affair.
    reserve: Option<Reserve>,
    /// Started ahead, for the next call that needs one of its own.
    spare: Option<ToThread>,
}

impl Threads {
    pub fn new(keeper: ToThread, reserve: Option<Reserve>) -> Self {
        Self { keeper, reserve, spare: None }
    }

    fn own_thread(&mut self, guest: &Arc<Guest>, request: &Request) -> io::Result<ToThread> {
        self.spare.take().map_or_else(|| start_thread(guest), Ok).or_else(|error| {
            self.reserve.as_ref().and_then(|reserve| reserve.queue_for(request)).ok_or(error)
        })
    }
}

pub fn run(guest: &Arc<Guest>, mut threads: Threads) -> io::Result<()> {
    let mut stdin = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut decoder = Decoder::default();
    let mut buffer = vec![0; CHUNK];
    loop {
        // If the sandbox is out of processes, the next call finds that out for itself.
        threads.spare = threads.spare.take().or_else(|| start_thread(guest).ok());
        match stdin.read(&mut buffer) {
            // The engine closes it only when it goes away itself.
            Ok(0) => return Ok(()),
            Ok(length) => decoder.push(&buffer[..length]),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Err(error) => return Err(error),
        }
        while let Some(decoded) = decoder.take() {
            let Decoded::Frame { nonce, payload } = decoded else {
                end_attachment(guest);
                continue;
            };
            match ToGuest::decode(payload) {
                Ok(ToGuest::Hello { version }) => begin_attachment(guest, nonce, version),
                _ if guest.outbox.attachment() != Some(nonce) => {}
                Ok(message) => dispatch(guest, &mut threads, nonce, message, cost(payload.len())),
                Err(_) => end_attachment(guest),
            }
        }
    }
}

fn begin_attachment(guest: &Guest, nonce: u64, version: u32) {
    end_attachment(guest);
    guest.outbox.set_attachment(Some(nonce));
    guest.outbox.tell(nonce, &ToHost::Welcome { version: VERSION });
    if version != VERSION {
        guest.outbox.set_attachment(None);
    }
}

/// Part of some call's input may be missing, so none of them can go on.
fn end_attachment(guest: &Guest) {
    if let Some(nonce) = guest.outbox.attachment() {
        guest.outbox.tell(nonce, &ToHost::Broken);
        guest.outbox.set_attachment(None);
        guest.calls.cancel_all();
    }
}

fn dispatch(guest: &Arc<Guest>, threads: &mut Threads, nonce: u64, message: ToGuest, cost: i64) {
    let calls = &guest.calls;
    match message {
        ToGuest::Hello { .. } => {}
        ToGuest::Owned { until_ms } => guest.tenure.set(Duration::from_millis(until_ms)),
        ToGuest::Configure { setup } => {
            // Opened here, ahead of any command. If that fails, `Accept` says why.
            drop(setup.proxy.then(tunnel::proxy));
            *lock(&guest.setup) = Arc::new(setup);
        }
        ToGuest::Open { call, request } => open(guest, threads, nonce, call, request),
        ToGuest::Input { call, input } => calls.with(nonce, call, |call| call.feed(input, cost)),
        ToGuest::Credit { call, bytes } => calls.with(nonce, call, |call| call.credit(bytes)),
        ToGuest::Cancel { call } => calls.with(nonce, call, Call::cancel),
        ToGuest::Signal { call, signal } => calls.with(nonce, call, |call| call.signal(signal)),
        ToGuest::Ping => {
            let clock_ms = guest.tenure.clock().as_millis() as u64;
            guest.outbox.tell(nonce, &ToHost::Pong { clock_ms });
        }
    }
}

fn open(guest: &Arc<Guest>, threads: &mut Threads, nonce: u64, id: u32, request: Request) {
    let lane = match request {
        Request::Run { .. }
        | Request::File { .. }
        | Request::Process { .. }
        | Request::Connect { .. }
        | Request::Accept => Lane::OwnThread,
        _ => Lane::Keeper,
    };
    let call = match guest.calls.open(&guest.outbox, nonce, id, lane) {
        Ok(call) => call,
        Err(fault) => {
            return guest
                .outbox
                .tell(nonce, &ToHost::Reply { call: id, reply: Reply::Failed { fault } });
        }
    };
    let thread = match lane {
        Lane::Keeper => Ok(threads.keeper.clone()),
        Lane::OwnThread => threads.own_thread(guest, &request),
    };
    let handed_over =
        thread.and_then(|thread| thread.send((call.clone(), request)).map_err(io::Error::other));
    if let Err(fault) = handed_over.context(process::OUT_OF_PROCESSES) {
        guest.calls.answer(&call, || Err(fault));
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
        Request::Run { launch, timeout_ms, output_limit } => {
            process::run(guest, call, &launch, timeout_ms, output_limit, &mut leftovers)
        }
        Request::File { request, ephemeral } => {
            call.check().and_then(|()| files::serve(guest, call, request, ephemeral))
        }
        Request::Process { request } => process::serve(guest, call, request),
        Request::Connect { port } => tunnel::connect(call, port),
        Request::Accept => tunnel::accept(call),
        _ => unreachable!("the keeper serves the other requests"),
    });
    leftovers.discard();
}

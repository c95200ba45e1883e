//! How the host's streams reach PID 1.
//!
//! The host has the engine run this program a second time, as a connector. It reads the host's
//! greeting, sends that and its own standard streams to PID 1, and then only waits, since the
//! engine closes the streams when it ends. So the host can connect again without ending a process.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};
use std::time::Duration;

use super::{Guest, connection, pod, process, sys, warn};
use crate::protocol::{ToGuest, frame};

/// In the abstract namespace, where no command can remove it.
const ADDRESS: &str = "holdover-guest";

/// How long a connector waits for a PID 1 that has only just been started.
const STARTING: Duration = Duration::from_secs(2);

/// The connector whose streams are in use, or 0.
static CURRENT: AtomicI32 = AtomicI32::new(0);

pub fn is_current(pid: i32) -> bool {
    pid == CURRENT.load(SeqCst)
}

/// Reads the host's first frame from standard input, and not a byte more.
pub fn read_greeting() -> io::Result<Vec<u8>> {
    let mut greeting = frame::encode(&ToGuest::Hello { version: 0, epoch: 0 }).unwrap_or_default();
    File::from(io::stdin().as_fd().try_clone_to_owned()?).read_exact(&mut greeting)?;
    Ok(greeting)
}

/// The connector's whole job.
pub fn run() -> io::Result<()> {
    let greeting = match read_greeting() {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(()),
        read => read?,
    };
    let (socket, address) = (UnixDatagram::unbound()?, SocketAddr::from_abstract_name(ADDRESS)?);
    // Under PID 1 of a version that had no pods, any process could have taken the address.
    let program = |pid| std::fs::read_link(format!("/proc/{pid}/exe")).ok();
    let is_this_version = || pod::is_pod() || program("1") == program("self");
    let is_ready = || Ok(is_this_version() && socket.connect_addr(&address).is_ok());
    if process::retry_for(STARTING, is_ready) != Ok(true) {
        return Err(io::Error::other("PID 1 does not take connections"));
    }
    sys::send_standard_streams(&socket, &greeting)?;
    super::wait_for_ever()
}

/// To be called before any command runs, so that none can take the address.
pub fn bind() -> io::Result<UnixDatagram> {
    let socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(ADDRESS)?)?;
    sys::identify_senders(&socket).map(|()| socket)
}

/// Takes each connector's streams, and gives `serve` the connections that are accepted.
pub fn listen(
    guest: &Guest,
    socket: &UnixDatagram,
    serve: impl Fn(connection::Shared),
) -> io::Result<()> {
    let mut greeting = [0; 64];
    loop {
        let (length, pid, streams) = match sys::receive_streams(socket, &mut greeting) {
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            received => received?,
        };
        // Only the engine can start a process whose parent is outside the container.
        let (Ok(streams), true) =
            (<[OwnedFd; 2]>::try_from(streams), process::was_started_from_outside(pid))
        else {
            continue;
        };
        match connection::accept(guest, &greeting[..length], streams, pid) {
            Ok(Some(connection)) => serve(connection),
            Ok(None) => {}
            Err(error) => warn(format_args!("taking a connection: {error}")),
        }
    }
}

/// Spares a connector from the guest's own kills. A command's `kill -9 -1` still reaches it, but
/// the engine learns of that only from its tracer, and so keeps the streams open. Where tracing is
/// not allowed, such a command costs the host its connection.
pub fn keep(pid: i32) {
    CURRENT.store(pid, SeqCst);
    drop(sys::trace(pid));
}

/// Ends a connector, which makes the engine close its streams.
pub fn dismiss(pid: i32) {
    // It fails if a later connector has taken its place already.
    let _ = CURRENT.compare_exchange(pid, 0, SeqCst, SeqCst);
    if process::was_started_from_outside(pid)
        && let Err(error) = sys::signal(pid, sys::SIGKILL)
    {
        warn(format_args!("ending a connector: {error}"));
    }
    sys::try_reap(pid);
}

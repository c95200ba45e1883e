//! Carries TCP connections between the sandbox's loopback and the host.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use super::call::Call;
use super::fault::{Context, Result};
use super::sys::{self, Interest};
use crate::protocol::{CHUNK, Fault, FaultKind, Input, Output, PROXY_PORT, Reply};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a peer may go without reading what the host wrote before it hung up.
const LINGER: Duration = Duration::from_secs(120);

/// The proxy's socket. Connections wait in its backlog while no host is attached.
pub fn proxy() -> io::Result<&'static TcpListener> {
    static LISTENER: OnceLock<TcpListener> = OnceLock::new();
    if let Some(listener) = LISTENER.get() {
        return Ok(listener);
    }
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, PROXY_PORT))?;
    listener.set_nonblocking(true)?;
    Ok(LISTENER.get_or_init(|| listener))
}

pub fn connect(call: &Call, port: u16) -> Result<Reply> {
    let dial = |address: SocketAddr| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT);
    // A server that binds `localhost` may get either.
    let socket = dial((Ipv4Addr::LOCALHOST, port).into())
        .or_else(|first| dial((Ipv6Addr::LOCALHOST, port).into()).map_err(|_| first));
    match socket {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
            Err(Fault::new(FaultKind::PortClosed, port.to_string()))
        }
        socket => relay(call, &socket.context(format_args!("connecting to port {port}"))?),
    }
}

pub fn accept(call: &Call) -> Result<Reply> {
    let listener = proxy().context("opening the proxy's port")?;
    loop {
        call.check()?;
        match unless_blocked(listener.accept()).context("accepting a connection")? {
            Some((socket, _)) => return relay(call, &socket),
            None => call.wait([Some(Interest::Read(listener.as_fd())), None, None, None], None)?,
        };
    }
}

fn broke(error: io::Error) -> Fault {
    Fault::new(FaultKind::ConnectionBroke, error.to_string())
}

fn unless_blocked<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        other => other.map(Some),
    }
}

fn relay(call: &Call, socket: &TcpStream) -> Result<Reply> {
    // A reset, so that the peer does not take a part for the whole.
    carry(call, socket).or_else(|fault| {
        sys::reset_on_close(socket).context("resetting a connection").and(Err(fault))
    })
}

fn carry(call: &Call, mut socket: &TcpStream) -> Result<Reply> {
    socket.set_nonblocking(true).and_then(|()| socket.set_nodelay(true)).map_err(broke)?;
    call.send(Output::Connected)?;
    let mut inbound = Inbound { socket, pending: Vec::new(), open: true };
    let (mut buffer, mut reading) = (vec![0; CHUNK], true);
    loop {
        call.check()?;
        if !call.take_signals().is_empty() {
            return inbound.deliver_the_rest(call);
        }
        inbound.feed(call).map_err(broke)?;
        if reading && call.can_send() {
            match unless_blocked(socket.read(&mut buffer)).map_err(broke)? {
                Some(0) => {
                    reading = false;
                    call.send(Output::End)?;
                }
                Some(length) => {
                    call.send(Output::Data { bytes: buffer[..length].to_vec() })?;
                    continue;
                }
                None => {}
            }
        }
        if !reading && !inbound.open {
            return Ok(Reply::Done);
        }
        let readable = (reading && call.can_send()).then(|| Interest::Read(socket.as_fd()));
        call.wait([readable, inbound.interest(), None, None], None)?;
    }
}

/// What goes from the host to the socket.
struct Inbound<'a> {
    socket: &'a TcpStream,
    pending: Vec<u8>,
    open: bool,
}

impl Inbound<'_> {
    fn interest(&self) -> Option<Interest<'_>> {
        (self.open && !self.pending.is_empty()).then(|| Interest::Write(self.socket.as_fd()))
    }

    /// Passes on as much as the socket takes now.
    fn feed(&mut self, call: &Call) -> io::Result<()> {
        while self.open {
            let written = if self.pending.is_empty() {
                match call.try_receive() {
                    Some(Input::Data { bytes }) => {
                        self.pending = bytes;
                        continue;
                    }
                    Some(_) => {
                        self.open = false;
                        self.socket.shutdown(Shutdown::Write).map(|()| Some(0))
                    }
                    None => break,
                }
            } else {
                unless_blocked(self.socket.write(&self.pending))
            };
            match written {
                Ok(Some(length)) => drop(self.pending.drain(..length)),
                Ok(None) => break,
                // A server may answer and hang up without reading, and its answer must get through.
                Err(error) if is_hang_up(&error) => self.open = false,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// The host has hung up, and all that it wrote is in the queue.
    fn deliver_the_rest(&mut self, call: &Call) -> Result<Reply> {
        let mut moved = Instant::now();
        loop {
            self.feed(call).map_err(broke)?;
            if self.interest().is_none() {
                return Ok(Reply::Done);
            } else if call.wait([self.interest(), None, None, None], Some(LINGER))?[0] {
                moved = Instant::now();
            } else if moved.elapsed() >= LINGER {
                return Err(broke(ErrorKind::TimedOut.into()));
            }
            call.check()?;
        }
    }
}

fn is_hang_up(error: &io::Error) -> bool {
    use ErrorKind::*;
    matches!(error.kind(), BrokenPipe | ConnectionReset | NotConnected)
}

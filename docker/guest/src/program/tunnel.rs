//! Carries TCP connections between the sandbox's loopback and the host.

use std::io::{self, ErrorKind, Read};
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpStream};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use super::call::Call;
use super::fault::{Context, Result};
use super::process::feeder::{Feeder, is_hang_up};
use super::sys::{self, Interest};
use crate::protocol::{CHUNK, Fault, FaultKind, Output, Reply};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a peer may go without reading what the host wrote before it hung up.
const LINGER: Duration = Duration::from_secs(120);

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

fn broke(error: io::Error) -> Fault {
    Fault::new(FaultKind::ConnectionBroke, error.to_string())
}

pub fn unless_blocked<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        other => other.map(Some),
    }
}

pub fn relay(call: &Call, socket: &TcpStream) -> Result<Reply> {
    // On a failure, reset the connection, so that the peer does not take cut-off data as complete.
    carry(call, socket).or_else(|fault| {
        sys::reset_on_close(socket).context("resetting a connection").and(Err(fault))
    })
}

fn carry(call: &Call, mut socket: &TcpStream) -> Result<Reply> {
    socket.set_nonblocking(true).and_then(|()| socket.set_nodelay(true)).map_err(broke)?;
    call.send(Output::Connected)?;
    let mut inbound = Feeder::new(Some(socket));
    let (mut buffer, mut reading) = (vec![0; CHUNK], true);
    loop {
        call.check()?;
        if !call.take_signals().is_empty() {
            return deliver_the_rest(inbound, call);
        }
        feed(&mut inbound, call)?;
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
        if !reading && inbound.to.is_none() {
            return Ok(Reply::Done);
        }
        let readable = (reading && call.can_send()).then(|| Interest::Read(socket.as_fd()));
        call.wait([readable, inbound.interest(), None, None], None)?;
    }
}

/// Passes on what the host has sent, and the end of its input.
fn feed(inbound: &mut Feeder<&TcpStream>, call: &Call) -> Result<()> {
    if inbound.feed(call).map_err(broke)?.is_some()
        && let Some(Err(error)) = inbound.to.take().map(|socket| socket.shutdown(Shutdown::Write))
        && !is_hang_up(&error)
    {
        return Err(broke(error));
    }
    Ok(())
}

/// The host has hung up, and all that it wrote is in the queue.
fn deliver_the_rest(mut inbound: Feeder<&TcpStream>, call: &Call) -> Result<Reply> {
    let mut moved = Instant::now();
    loop {
        feed(&mut inbound, call)?;
        if inbound.interest().is_none() {
            return Ok(Reply::Done);
        } else if call.wait([inbound.interest(), None, None, None], Some(LINGER))?[0] {
            moved = Instant::now();
        } else if moved.elapsed() >= LINGER {
            return Err(broke(ErrorKind::TimedOut.into()));
        }
        call.check()?;
    }
}

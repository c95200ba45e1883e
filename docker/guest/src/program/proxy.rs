//! The sandbox's end of the proxy: its port, and who is connected to it.
//!
//! A request outlives its process in the kernel's and the host's buffers. The host must not judge it
//! by the rules that follow its lease, so each stop finds the connections that no process has.

use std::collections::{HashSet, VecDeque};
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, OnceLock};

use super::call::Call;
use super::fault::{Context, Result};
use super::sys::Interest;
use super::tunnel::{relay, unless_blocked};
use super::{lock, warn};
use crate::protocol::{PROXY_PORT, Reply};

/// More than the kernel queues for the listener.
const MAX_WAITING: usize = 1024;

#[derive(Default)]
pub struct Proxy {
    /// Connections wait in its backlog while no host is attached.
    listener: OnceLock<TcpListener>,
    clients: Mutex<Clients>,
}

#[derive(Default)]
struct Clients {
    /// What a stop has taken out of the backlog, and kept.
    waiting: VecDeque<(TcpStream, SocketAddr)>,
    /// The open `Accept` calls, each with its client's port once it has one.
    calls: Vec<(Arc<Call>, Option<u16>)>,
}

impl Proxy {
    pub fn listen(&self) -> io::Result<&TcpListener> {
        if let Some(listener) = self.listener.get() {
            return Ok(listener);
        }
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, PROXY_PORT))?;
        listener.set_nonblocking(true)?;
        Ok(self.listener.get_or_init(|| listener))
    }

    pub fn accept(&self, call: &Arc<Call>) -> Result<Reply> {
        let relayed = self.next_client(call).and_then(|socket| relay(call, &socket));
        lock(&self.clients).forget(call);
        relayed
    }

    fn next_client(&self, call: &Arc<Call>) -> Result<TcpStream> {
        let listener = self.listen().context("opening the proxy's port")?;
        loop {
            call.check()?;
            let mut clients = lock(&self.clients);
            let next = clients.waiting.pop_front().map_or_else(|| listener.accept(), Ok);
            let next = unless_blocked(next).context("accepting a connection")?;
            clients.forget(call);
            clients.calls.push((call.clone(), next.as_ref().map(|(_, client)| client.port())));
            drop(clients);
            match next {
                Some((socket, _)) => return Ok(socket),
                None => {
                    call.wait([Some(Interest::Read(listener.as_fd())), None, None, None], None)?
                }
            };
        }
    }

    /// Drops the waiting connections that no process has any more, and tells the host of the others.
    pub fn sweep(&self) {
        let Some(listener) = self.listener.get() else { return };
        let Clients { waiting, calls } = &mut *lock(&self.clients);
        let backlog = std::iter::from_fn(|| unless_blocked(listener.accept()).transpose());
        let mut failure = None;
        for next in backlog.take(MAX_WAITING) {
            failure = next.map(|next| waiting.push_back(next)).err().or(failure);
        }
        // A stop that failed would keep the files from being saved.
        failure.inspect(|error| warn(format_args!("accepting a connection: {error}")));
        if waiting.is_empty() && calls.iter().all(|(_, port)| port.is_none()) {
            return;
        }
        let owned = owned_ports();
        waiting.retain(|(_, client)| owned.contains(&client.port()));
        waiting.truncate(MAX_WAITING);
        for (call, port) in calls {
            match port {
                None => call.ring(),
                Some(port) if !owned.contains(port) => call.report_abandoned(),
                Some(_) => {}
            }
        }
    }
}

impl Clients {
    fn forget(&mut self, call: &Arc<Call>) {
        self.calls.retain(|(other, _)| !Arc::ptr_eq(other, call));
    }
}

/// The ports from which a process is connected to the proxy. If that is unknown, none is.
fn owned_ports() -> HashSet<u16> {
    let read = |path| match std::fs::read_to_string(path) {
        Ok(table) => table,
        // There is no IPv6.
        Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
        Err(error) => {
            warn(format_args!("reading {path}: {error}"));
            String::new()
        }
    };
    ["/proc/net/tcp", "/proc/net/tcp6"].map(read).concat().lines().filter_map(owned_port).collect()
}

/// A socket that every process has closed stays in the kernel's table, with inode 0.
fn owned_port(row: &str) -> Option<u16> {
    let mut columns = row.split_whitespace();
    let (local, remote, inode) = (columns.nth(1)?, columns.next()?, columns.nth(6)?);
    let port = |address: &str| u16::from_str_radix(address.rsplit_once(':')?.1, 16).ok();
    port(local).filter(|_| port(remote) == Some(PROXY_PORT) && inode != "0")
}

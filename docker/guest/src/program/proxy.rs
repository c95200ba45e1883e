//! The sandbox's end of the proxy: its port, and who is connected to it.
//!
//! A request outlives its process in the kernel's and the host's buffers. The host must not judge it
//! by the rules that follow its lease, so each stop finds the connections that no process has.

use std::collections::{HashSet, VecDeque};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, OnceLock};

use super::call::Call;
use super::fault::{Context, Result};
use super::sys::Interest;
use super::tunnel::{relay, unless_blocked};
use super::{lock, warn};
use crate::protocol::{PROXY_PORT, Reply};

const ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), PROXY_PORT);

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
    /// The open `Accept` calls, each with its client's address once it has one.
    calls: Vec<(Arc<Call>, Option<SocketAddr>)>,
}

impl Proxy {
    pub fn listen(&self) -> io::Result<&TcpListener> {
        if let Some(listener) = self.listener.get() {
            return Ok(listener);
        }
        let listener = TcpListener::bind(ADDRESS)?;
        listener.set_nonblocking(true)?;
        Ok(self.listener.get_or_init(|| listener))
    }

    pub fn accept(&self, call: &Arc<Call>) -> Result<Reply> {
        let relayed = self.next_client(call).and_then(|socket| relay(call, &socket));
        if relayed.is_err() {
            // A stop could otherwise miss the call, and reply before it does.
            call.report_abandoned();
        }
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
            clients.calls.push((call.clone(), next.as_ref().map(|(_, client)| *client)));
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
        if waiting.is_empty() && calls.iter().all(|(_, client)| client.is_none()) {
            return;
        }
        let owned = owned_addresses();
        waiting.retain(|(_, client)| owned.contains(client));
        waiting.truncate(MAX_WAITING);
        for (call, client) in calls {
            match client {
                None => call.ring(),
                Some(client) if !owned.contains(client) => call.report_abandoned(),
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

/// The addresses from which a process is connected to the proxy. If that is unknown, none is.
fn owned_addresses() -> HashSet<SocketAddr> {
    let read = |path| match std::fs::read_to_string(path) {
        Ok(table) => table,
        // There is no IPv6.
        Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
        Err(error) => {
            warn(format_args!("reading {path}: {error}"));
            String::new()
        }
    };
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(read);
    tables.iter().flat_map(|table| table.lines()).filter_map(owned_address).collect()
}

/// A socket that every process has closed stays in the kernel's table, with inode 0.
fn owned_address(row: &str) -> Option<SocketAddr> {
    let mut columns = row.split_whitespace();
    let (local, remote, inode) = (columns.nth(1)?, columns.next()?, columns.nth(6)?);
    parse_address(local).filter(|_| parse_address(remote) == Some(ADDRESS) && inode != "0")
}

/// An IPv6 socket that speaks IPv4 has that address in its last word.
fn parse_address(text: &str) -> Option<SocketAddr> {
    let (ip, port) = text.split_once(':')?;
    let word = u128::from_str_radix(ip, 16).ok()? as u32;
    Some((word.to_ne_bytes(), u16::from_str_radix(port, 16).ok()?).into())
}

#[test]
fn a_client_is_known_by_its_whole_address_while_a_process_has_it() {
    let owned = |local: &str, remote: &str, inode: u32| {
        let row =
            format!("0: {local} {remote} 01 00000000:00000000 00:00000000 00000000 0 0 {inode} 1");
        owned_address(&row).map(|address| address.to_string())
    };
    let (proxy, mapped) = ("0100007F:EEC8", "0000000000000000FFFF00000100007F");
    assert_eq!(owned("0200007F:1F40", proxy, 7).unwrap(), "127.0.0.2:8000");
    assert_eq!(
        owned(&format!("{mapped}:1F40"), &format!("{mapped}:EEC8"), 7).unwrap(),
        "127.0.0.1:8000"
    );
    assert_eq!(owned("0200007F:1F40", proxy, 0), None);
    // The guest's own end of a connection from the proxy's port on another address.
    assert_eq!(owned(proxy, "0200007F:EEC8", 7), None);
}

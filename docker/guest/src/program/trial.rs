//! Finds out what an engine enforces, as the only program of a container made for that.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::process::Command;
use std::time::Duration;
use std::{env, hint, thread};

use super::process;
use crate::protocol::{GUEST_PATH, HINDERED, TRY};

const PORT: u16 = 61129;

/// The first takes both kinds of connection, where the kernel has it.
const ANYWHERE: [IpAddr; 2] =
    [IpAddr::V6(Ipv6Addr::UNSPECIFIED), IpAddr::V4(Ipv4Addr::UNSPECIFIED)];

/// Many times what a connection over a bridge takes.
const ATTEMPT: Duration = Duration::from_millis(300);

/// Long enough to get over a lost packet, or a listener that is slow to start.
const REACHING: Duration = Duration::from_millis(1200);

/// After this, a trial that Holdover has left behind ends by itself.
const LONGEST: Duration = Duration::from_secs(120);

pub fn run() -> io::Result<()> {
    let [what, value] = [2, 3].map(|position| env::args().nth(position).unwrap_or_default());
    let amount = || value.parse::<usize>().map_err(io::Error::other);
    let was_allowed = match what.as_str() {
        "memory" => !hint::black_box(vec![1u8; amount()?]).is_empty(),
        "processes" => {
            (0..amount()?).all(|_| Command::new(GUEST_PATH).args([TRY, "wait"]).spawn().is_ok())
        }
        "reach" => {
            let address = (value.parse::<IpAddr>().map_err(io::Error::other)?, PORT).into();
            let connects = || Ok(TcpStream::connect_timeout(&address, ATTEMPT).is_ok());
            process::retry_for(REACHING, connects) == Ok(true)
        }
        "listen" | "wait" => {
            let listen =
                || TcpListener::bind(&ANYWHERE.map(|address| SocketAddr::new(address, PORT))[..]);
            let _listener = (what == "listen").then(listen).transpose()?;
            thread::sleep(LONGEST);
            true
        }
        _ => return Err(ErrorKind::InvalidInput.into()),
    };
    std::process::exit(if was_allowed { 0 } else { HINDERED })
}

//! Changes the pod's network namespace. The numbers are those of Linux's `rtnetlink.h` and
//! `nf_tables.h`.

use std::os::fd::OwnedFd;
use std::{fs, io};

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, Protocol, RecvFlags, SendFlags, SocketType, netdevice, netlink,
};

const REQUEST: u16 = 0x1;
const ACKNOWLEDGE: u16 = 0x4;
const CREATE: u16 = 0x400;
const APPEND: u16 = 0x800;

const HEADER: usize = 16;

fn open(protocol: Option<Protocol>) -> io::Result<OwnedFd> {
    Ok(net::socket(AddressFamily::NETLINK, SocketType::RAW, protocol)?)
}

fn message(kind: u16, flags: u16, body: &[u8]) -> Vec<u8> {
    let length = ((HEADER + body.len()) as u32).to_ne_bytes();
    [&length[..], &kind.to_ne_bytes(), &(REQUEST | flags).to_ne_bytes(), &[0; 8], body].concat()
}

/// Sends messages, of which `count` ask to be acknowledged.
fn exchange(socket: &OwnedFd, messages: &[u8], count: usize) -> Result<(), Errno> {
    net::send(socket, messages, SendFlags::empty())?;
    (0..count).try_for_each(|_| {
        let mut answer = [0; HEADER + 4];
        net::recv(socket, &mut answer, RecvFlags::empty())?;
        let [.., a, b, c, d] = answer;
        match i32::from_ne_bytes([a, b, c, d]) {
            0 => Ok(()),
            error => Err(Errno::from_raw_os_error(-error)),
        }
    })
}

/// Deletes every interface but the loopback, so that no capability can bring one back up.
pub fn remove_interfaces() -> io::Result<()> {
    const DELETE_LINK: u16 = 17;
    let (socket, table) = (open(None)?, fs::read_to_string("/proc/net/dev")?);
    let names = table.lines().filter_map(|line| Some(line.split_once(':')?.0.trim()));
    for name in names.filter(|name| *name != "lo") {
        let index = netdevice::name_to_index(&socket, name)?.to_ne_bytes();
        let link = [&[0; 4][..], &index, &[0; 8]].concat();
        match exchange(&socket, &message(DELETE_LINK, ACKNOWLEDGE, &link), 1) {
            // Some tunnel devices are in every namespace. They have no route, which is checked below.
            Ok(()) | Err(Errno::OPNOTSUPP) => {}
            Err(error) => return Err(error.into()),
        }
    }
    // The interface is in the first column of one table, and the last of the other.
    let (four, six) = (
        fs::read_to_string("/proc/net/route")?,
        fs::read_to_string("/proc/net/ipv6_route").unwrap_or_default(),
    );
    let four = four.lines().skip(1).filter_map(|route| route.split_whitespace().next());
    match four
        .chain(six.lines().filter_map(|route| route.split_whitespace().last()))
        .find(|name| *name != "lo")
    {
        Some(name) => Err(io::Error::other(format!("{name} cannot be removed"))),
        None => Ok(()),
    }
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes =
        [&(4 + value.len() as u16).to_ne_bytes()[..], &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn nested(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | 0x8000, &attributes.concat())
}

fn number(kind: u16, value: u32) -> Vec<u8> {
    attribute(kind, &value.to_be_bytes())
}

fn text(kind: u16, value: &str) -> Vec<u8> {
    attribute(kind, &[value.as_bytes(), &[0]].concat())
}

/// Sets what `nft` would write as this, where the last state is that of IPv6's neighbour discovery:
///
/// ```text
/// type filter hook input priority 0; policy drop;
/// iif lo accept
/// ct state established,related,untracked accept
/// ```
pub fn refuse_inbound() -> io::Result<()> {
    const NFTABLES: u16 = 10;
    const REGISTER: u32 = 1;
    let change = |kind: u16, flags, attributes: &[Vec<u8>]| {
        let both_families = [1, 0, 0, 0];
        let body = [&both_families[..], &text(1, "holdover"), &attributes.concat()].concat();
        message(NFTABLES << 8 | kind, ACKNOWLEDGE | CREATE | flags, &body)
    };
    let step = |name, attributes: &[Vec<u8>]| nested(1, &[text(1, name), nested(2, attributes)]);
    let data = |kind, value: u32| nested(kind, &[attribute(1, &value.to_ne_bytes())]);
    let load = |source, key| step(source, &[number(1, REGISTER), number(2, key)]);
    let compare = |is_equal: bool, value| {
        step("cmp", &[number(1, REGISTER), number(2, (!is_equal).into()), data(3, value)])
    };
    let mask = |bits| {
        step(
            "bitwise",
            &[number(1, REGISTER), number(2, REGISTER), number(3, 4), data(4, bits), data(5, 0)],
        )
    };
    let accept = step("immediate", &[number(1, 0), nested(2, &[nested(2, &[number(1, 1)])])]);
    let rule = |steps: &[Vec<u8>]| change(6, APPEND, &[text(2, "input"), nested(4, steps)]);

    let (input_hook, drop_policy) = (nested(4, &[number(1, 1), number(2, 0)]), number(5, 0));
    let (interface, loopback, state, known_states) = (4, 1, 0, 2 | 4 | 64);
    let changes = [
        change(0, 0, &[]),
        change(3, 0, &[text(3, "input"), input_hook, drop_policy, text(7, "filter")]),
        rule(&[load("meta", interface), compare(true, loopback), accept.clone()]),
        rule(&[load("ct", state), mask(known_states), compare(false, 0), accept]),
    ];
    let [begin, end] =
        [0x10, 0x11].map(|kind| message(kind, 0, &[[0, 0], NFTABLES.to_be_bytes()].concat()));
    Ok(exchange(
        &open(Some(netlink::NETFILTER))?,
        &[begin, changes.concat(), end].concat(),
        changes.len(),
    )?)
}

//! Connections into and out of sandboxes. They use the guest's channel, so a sandbox needs no
//! network interface.

mod egress;
mod narrowing;
mod ports;
mod tunnel;

pub(crate) use egress::{offer_proxy, proxy_variables};
pub(crate) use narrowing::Narrowing;
pub(crate) use ports::Ports;
pub use tunnel::Tunnel;

/// The headers that belong to one connection, and that no proxy passes on.
pub(crate) fn is_hop_by_hop(name: &str) -> bool {
    matches!(
        name,
        "connection"
            | "keep-alive"
            | "proxy-authenticate"
            | "proxy-authorization"
            | "proxy-connection"
            | "te"
            | "trailer"
            | "transfer-encoding"
            | "upgrade"
            | "expect"
    )
}

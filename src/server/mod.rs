//! Serves Holdover over the network. `sessions` has what every protocol needs, and `rest`, `mcp` and
//! `e2b` only translate to and from it and the public handles. `previews` and `ui` need no token.

#[cfg(feature = "e2b")]
pub mod e2b;
#[cfg(feature = "mcp")]
pub mod mcp;
#[cfg(feature = "server")]
mod previews;
pub mod problem;
#[cfg(feature = "server")]
pub mod rest;
#[cfg(feature = "server")]
mod sessions;
#[cfg(feature = "server")]
mod ui;

/// Whether a URL leads to this machine, whatever DNS says.
#[cfg(feature = "server")]
pub fn is_loopback(url: &url::Url) -> bool {
    url.host().is_some_and(|host| match host {
        url::Host::Domain(name) => name == "localhost",
        url::Host::Ipv4(address) => address.is_loopback(),
        url::Host::Ipv6(address) => address.is_loopback(),
    })
}

//! Serves Holdover over the network. Each protocol only translates to and from the public handles.

#[cfg(feature = "mcp")]
pub mod mcp;
pub mod problem;
#[cfg(feature = "server")]
pub mod rest;

/// Whether a URL leads to this machine, whatever DNS says.
#[cfg(feature = "mcp")]
pub fn is_loopback(url: &url::Url) -> bool {
    url.host().is_some_and(|host| match host {
        url::Host::Domain(name) => name == "localhost",
        url::Host::Ipv4(address) => address.is_loopback(),
        url::Host::Ipv6(address) => address.is_loopback(),
    })
}

//! Connections into and out of sandboxes. They use the guest's channel, so a sandbox needs no
//! network interface.

#[cfg(feature = "credentials")]
mod authority;
mod egress;
#[cfg(feature = "credentials")]
mod intercept;
mod narrowing;
mod ports;
mod rules;
mod tunnel;
mod upstream;

#[cfg(feature = "credentials")]
pub(crate) use authority::Authority;
pub(crate) use egress::{Proxy, proxy_variables};
pub(crate) use narrowing::Narrowing;
pub(crate) use ports::Ports;
pub(crate) use rules::Rules;
pub use tunnel::Tunnel;

type Failure = Box<dyn std::error::Error + Send + Sync>;

/// Without the feature there is never one.
#[cfg(not(feature = "credentials"))]
pub(crate) struct Authority {
    pub certificate: String,
    pub spare_roots: String,
}

/// It is made once a template has a proxy.
pub(crate) type SharedAuthority = std::sync::Arc<std::sync::OnceLock<Authority>>;

//! What a lease leaves of its template's allowlist.

use std::net::SocketAddr;
use std::sync::Arc;

use crate::model::allowlist::{self, Allowed, Host};

#[derive(Clone, Default, PartialEq, Eq)]
pub enum Narrowing {
    #[default]
    None,
    To(Arc<[Allowed]>),
    /// An earlier owner's lease may have been narrowed, and its processes may still run. Connections
    /// wait until they have been stopped.
    Unknown,
    /// An earlier lease's processes could not be stopped.
    Barred,
}

impl Narrowing {
    pub(super) fn keeps_host(&self, host: &Host, port: u16) -> bool {
        self.check(|list| allowlist::allows_host(list, host, port))
    }

    pub(super) fn keeps(&self, host: &Host, address: SocketAddr) -> bool {
        self.check(|list| allowlist::keeps(list, host, address))
    }

    fn check(&self, test: impl FnOnce(&[Allowed]) -> bool) -> bool {
        match self {
            Self::None => true,
            Self::To(list) => test(list),
            Self::Unknown | Self::Barred => false,
        }
    }
}

//! What a lease leaves of its template's allowlist.

use std::net::SocketAddr;
use std::sync::Arc;

use tokio::sync::watch;

use crate::model::allowlist::{self, Allowed, Host};

#[derive(Clone, Default, PartialEq, Eq)]
pub enum Narrowing {
    #[default]
    None,
    To(Arc<[Allowed]>),
    /// An earlier owner's lease may have been narrowed, and its processes may still run. Connections
    /// wait until they have been stopped.
    Unknown,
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
            Self::Unknown => false,
        }
    }
}

/// The right to one connection, which a later lease may take away.
pub(super) struct Permission {
    pub narrowing: watch::Receiver<Narrowing>,
    pub host: Host,
    pub address: SocketAddr,
}

impl Permission {
    /// Runs the connection's `work`, and drops it before it moves another byte once it is forbidden.
    pub async fn guard<T>(mut self, work: impl Future<Output = T>) -> Option<T> {
        let forbidden = self.narrowing.wait_for(|now| !now.keeps(&self.host, self.address));
        tokio::select! {
            biased;
            _ = forbidden => None,
            outcome = work => Some(outcome),
        }
    }
}

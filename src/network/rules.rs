//! What one sandbox may reach now, and with which credentials.

use std::net::SocketAddr;
use std::sync::Arc;

use tokio::sync::watch;

use super::Narrowing;
use crate::model::allowlist::{self, Allowed, Host};
use crate::settings::{Injection, Network, Settings, Template};

/// Each part can change under an open connection: by a reload, or as leases come and go.
#[derive(Clone)]
pub struct Rules {
    pub settings: watch::Receiver<Arc<Settings>>,
    pub template: String,
    pub narrowing: watch::Receiver<Narrowing>,
    /// The credentials of the lease that has the sandbox.
    pub lent: watch::Receiver<Arc<[Injection]>>,
}

/// Where a request goes.
#[derive(Clone)]
pub(super) struct Origin {
    pub is_tls: bool,
    pub host: Host,
    pub port: u16,
}

impl Rules {
    /// A template that has gone, or that has no proxy any more, allows nothing.
    fn with_template<T: Default>(&self, read: impl FnOnce(&Template) -> T) -> T {
        let settings = self.settings.borrow().clone();
        let template = settings.template(&self.template).ok();
        template
            .filter(|template| template.network == Network::Allowlist)
            .map(read)
            .unwrap_or_default()
    }

    pub(super) fn allows(&self, test: impl FnOnce(&[Allowed]) -> bool) -> bool {
        self.with_template(|template| test(&template.allow))
    }

    /// The template's come first, so that the lease's replace them.
    pub(super) fn credentials(&self, origin: &Origin) -> Vec<Injection> {
        let mut all: Vec<_> = self.with_template(|template| {
            template.credentials.iter().filter_map(|credential| credential.check().ok()).collect()
        });
        all.extend(self.lent.borrow().iter().cloned());
        all.retain(|it| {
            (it.is_tls, &it.host, it.port) == (origin.is_tls, &origin.host, origin.port)
        });
        all
    }

    /// Gives `false` once the sandbox has gone.
    async fn changed(&mut self) -> bool {
        tokio::select! {
            changed = self.settings.changed() => changed.is_ok(),
            changed = self.narrowing.changed() => changed.is_ok(),
            changed = self.lent.changed() => changed.is_ok(),
        }
    }
}

/// The right to one connection, which a reload or a lease may take away.
pub(super) struct Permission {
    pub rules: Rules,
    pub origin: Origin,
    pub address: SocketAddr,
    /// The credentials that the connection carries. It ends with them.
    pub credentials: Vec<Injection>,
}

impl Permission {
    fn holds(&self) -> bool {
        let Self { rules, origin, address, credentials } = self;
        let is_listed = |list: &[Allowed]| {
            allowlist::allows_host(list, &origin.host, origin.port)
                && allowlist::allows_address(list, *address)
        };
        let current = if credentials.is_empty() { Vec::new() } else { rules.credentials(origin) };
        rules.allows(is_listed)
            && rules.narrowing.borrow().keeps(&origin.host, *address)
            && credentials.iter().all(|credential| current.contains(credential))
    }

    /// Runs the connection's `work`, and drops it before it moves another byte once it is forbidden.
    pub async fn guard<T>(mut self, work: impl Future<Output = T>) -> Option<T> {
        let forbidden = async { while self.holds() && self.rules.changed().await {} };
        tokio::select! {
            biased;
            () = forbidden => None,
            outcome = work => Some(outcome),
        }
    }
}

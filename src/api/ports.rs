//! Connects to servers in sandboxes, with a lease or without one.

use std::sync::Arc;
use std::time::Duration;

use holdover_actors::{Notice, Scope};
use holdover_guest::protocol::Request;
use tokio::time::Instant;

use crate::api::{Holdover, Sandbox};
use crate::guest::Link;
use crate::model::{Error, Result};
use crate::network::Tunnel;

/// How long a service that Holdover has started again gets to open its port.
const WAKING: Duration = Duration::from_secs(20);
const WAKING_POLL: Duration = Duration::from_millis(25);
/// Traffic is reported to the scope's actor no more often than this.
const NOTICE_INTERVAL: Duration = Duration::from_millis(200);

/// Tries a closed port again while a service may still be on its way up.
async fn patiently<F: Future<Output = Result<Tunnel>>>(
    link: &Link,
    port: u16,
    dial: impl Fn() -> F,
) -> Result<Tunnel> {
    if port == 0 {
        return Err(Error::InvalidRequest("a port is between 1 and 65535".into()));
    }
    loop {
        match dial().await {
            Err(Error::PortClosed(_)) if link.services_restarted_within(WAKING) => {
                tokio::time::sleep(WAKING_POLL).await
            }
            other => return other,
        }
    }
}

impl Holdover {
    /// Connects to a port on the loopback of a scope's sandbox, without waiting for its lease.
    ///
    /// Traffic keeps the sandbox up. A stopped one is started, and its services with it.
    pub async fn connect(&self, scope: &Scope, port: u16) -> Result<Tunnel> {
        scope.validate()?;
        self.check_open()?;
        let (holdover, scope) = (self.clone(), scope.clone());
        self.io().run(async move { holdover.visit(&scope, port).await }).await
    }

    async fn visit(&self, scope: &Scope, port: u16) -> Result<Tunnel> {
        let ports = &self.instance.core.ports;
        let wake = async {
            self.status(scope).await?;
            self.acquire(scope.clone()).await
        };
        // A lease keeps a sandbox with no `idle_timeout` up until the connection has been tried.
        let (link, notices, _lease) = tokio::select! {
            biased;
            (link, notices) = ports.once_open(scope) => (link, notices, None),
            lease = wake => {
                let lease = lease?;
                let notices = ports.notices(scope);
                (lease.client.link().clone(), notices.unwrap_or(Arc::new(drop)), Some(lease))
            }
        };
        notices(Notice::Traffic);
        let dial =
            || async { Tunnel::over(link.open_inbound(Request::Connect { port }).await?).await };
        let mut told = Instant::now();
        Ok(patiently(&link, port, dial).await?.on_traffic(move || {
            if told.elapsed() >= NOTICE_INTERVAL {
                told = Instant::now();
                notices(Notice::Traffic);
            }
        }))
    }
}

impl Sandbox {
    /// Connects to a port on the sandbox's loopback. The connection ends with the lease, and does
    /// not delay its release. [`Holdover::connect`] needs no lease.
    pub async fn connect(&self, port: u16) -> Result<Tunnel> {
        let calls = self.client.clone();
        let connect = async move {
            let dial =
                || async { Tunnel::over(calls.open(Request::Connect { port }).await?).await };
            patiently(calls.link(), port, dial).await
        };
        let (tunnel, watching) =
            self.observe(async { self.lease.holdover.io().run(connect).await }).await?;
        Ok(tunnel.on_traffic(move || {
            let _keeps_the_lease_from_expiring = &watching;
        }))
    }
}

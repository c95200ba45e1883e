//! Takes a turn on a scope through the HTTP API, for the commands that work in a sandbox.

use std::time::Duration;

use holdover_actors::{Receipt, ScopeState};

use super::client::{Client, Fetch, millis};
use super::progress::Progress;
use super::{Failure, Outcome, Signals};
use crate::model::ScopeStatus;
use crate::server::rest::wire;

/// The longest that the API lets a request wait.
const A_DAY: Duration = Duration::from_secs(24 * 60 * 60);
/// A lease never expires under a call, so this only bounds how long a killed command keeps its scope.
const LEASE_TTL: Duration = Duration::from_secs(20);

#[derive(Default)]
pub struct TurnOptions {
    pub template: Option<String>,
    pub wait: Option<Duration>,
    pub label: Option<String>,
    pub allow: Option<Vec<String>>,
    /// Whether to save nothing.
    pub discard: bool,
    /// Whether to fail instead of making a new scope.
    pub must_exist: bool,
    /// Whether the name is that of the user's own container.
    pub container: bool,
}

impl Client {
    /// Acquires the scope, runs `work` with a client for its lease, and waits for the save, however
    /// `work` ends.
    pub async fn turn<T>(
        &self,
        scope: &str,
        options: TurnOptions,
        signals: &mut Signals,
        work: impl AsyncFnOnce(&Client, &mut Signals) -> Outcome<T>,
    ) -> Outcome<T> {
        let status = self.scope(scope)?;
        if options.must_exist {
            status.get("").done().await?;
        }
        let progress = Progress::follow(self, scope).await?;
        let request = wire::AcquireRequest {
            scope: (!options.container).then(|| scope.into()),
            container: options.container.then(|| scope.into()),
            template: options.template,
            wait_ms: Some(millis(options.wait.unwrap_or(A_DAY).min(A_DAY))),
            ttl_ms: Some(millis(LEASE_TTL)),
            label: options.label,
            allow: options.allow,
            ..Default::default()
        };
        let acquire = async {
            tokio::select! {
                lease = self.post("/v1/leases").json(&request).answer::<wire::Lease>() => lease,
                never = mention_waiting(&status) => never,
            }
        };
        let lease = signals.interrupt(acquire).await?;
        progress.clear();
        if lease.took_over {
            say!(
                "{scope} goes on from its last snapshot, because the replica that had it is out of touch"
            );
        }
        if lease.unsaved {
            say!("{scope} has changes that could not be saved so far; `holdover ls` says why");
        }
        let lease = self.at("v1/leases", &lease.id)?;
        let outcome = work(&lease, signals).await;
        if options.discard {
            let discarded = signals.insist(lease.post("/discard").done()).await;
            progress.clear();
            return discarded
                .map_err(|failure| {
                    failure!("the changes to {scope} may have been saved: {failure}")
                })
                .and(outcome);
        }
        let saved = signals.insist(lease.post("/release?wait=true").answer()).await;
        progress.clear();
        match (outcome, saved) {
            (outcome, Ok(Receipt { skipped, .. })) => {
                if skipped > 0 {
                    say!(
                        "{scope} was saved without {skipped} socket(s), device(s) or attribute(s), which no snapshot can hold"
                    );
                }
                outcome
            }
            (Err(lost), Err(_)) if lost.code() == "sandbox_lost" => Err(lost),
            (Err(failed @ (Failure::Refused(_) | Failure::Other(_))), Err(failure)) => {
                Err(failure!("{failed}; and {scope} was not saved: {failure}"))
            }
            (_, Err(failure)) => Err(failure!("{scope} was not saved: {failure}")),
        }
    }
}

/// Tells the user if the scope is still in use after two seconds. It never returns.
async fn mention_waiting<T>(scope: &Client) -> T {
    let look = async || {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let ScopeStatus { scope, state, container, waiting, .. } =
            scope.get("").answer().await.ok()?;
        (waiting > 0 || (state == ScopeState::Starting && container.is_some())).then_some(scope)
    };
    // Twice, since the last moment of its own start looks the same.
    if let (Some(_), Some(scope)) = (look().await, look().await) {
        say!("waiting for {scope}, which is in use");
    }
    std::future::pending().await
}

//! What all of one instance's scopes share.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use holdover_actors::{Ending, Happening, Scope};
use tokio::sync::Notify;

use super::reconcile::Compared;
use super::{Pool, Trail, Turns};
use crate::engine::Engine;
use crate::model::{Error, EventKind, Result};
use crate::network::{Ports, SharedAuthority};
use crate::settings::CurrentSettings;
use crate::store::catalog::{Catalog, ContainerRecord};
use crate::store::snapshot::Store;
use crate::support::events::Publisher;
use crate::support::metrics::Metrics;
use crate::support::runtime::Io;
use crate::support::trace::Tracer;

pub struct Core {
    pub settings: CurrentSettings,
    pub io: Io,
    pub engine: Arc<dyn Engine>,
    pub catalog: Catalog,
    pub store: Arc<Store>,
    pub pool: Pool,
    pub ports: Ports,
    pub events: Publisher,
    pub metrics: Metrics,
    pub tracer: Tracer,
    pub turns: Turns,
    pub trail: Trail,
    pub authority: SharedAuthority,
    /// Notified when one scope shows that the catalog is behind the store, since others then are too.
    pub catalog_went_back: Notify,
    pub compared: Compared,
    /// Notified when a container has been parked.
    pub parked: Notify,
    /// Whether the log has said that the engine does not enforce a limit.
    pub lacks_limits: AtomicBool,
}

impl Core {
    /// Whether this replica can reach a container that another has made.
    pub async fn can_adopt(&self, record: &ContainerRecord) -> Result<bool> {
        Ok(self.engine.nature().is_shared && record.facts.engine_id == self.engine.info().await?.id)
    }

    /// Makes the proxy's certificate authority, if these settings have a use for one.
    #[cfg_attr(not(feature = "credentials"), expect(unused_variables))]
    pub async fn prepare_for(&self, settings: &crate::settings::Settings) -> Result<()> {
        #[cfg(feature = "credentials")]
        if self.authority.get().is_none()
            && settings
                .all_templates()
                .any(|(_, it)| it.network == crate::settings::Network::Allowlist)
        {
            use crate::network::Authority;
            let key = self.catalog.set_meta_once("authority_key", &Authority::new_key()?).await?;
            let authority = self.io.blocking(move |_| Authority::new(&key)).await?;
            self.authority.get_or_init(|| authority);
        }
        Ok(())
    }

    /// Logs, counts and publishes what has happened in a sandbox.
    pub(super) fn report(&self, scope: &Scope, kind: EventKind) {
        match &kind {
            EventKind::SaveFailed(error) => {
                tracing::error!(%scope, tenant = scope.tenant(), %error, "the save failed");
                self.metrics.failed("save", error);
            }
            EventKind::ContainerDied(error) => {
                tracing::warn!(%scope, %error, "the container died");
                self.metrics.failed("container", error);
            }
            EventKind::ServiceFailed { name, error } => {
                tracing::warn!(%scope, service = name, code = error.code(), "a service failed");
                self.metrics.failed("service", error);
            }
            EventKind::DiskFilled { used } => {
                tracing::warn!(%scope, used, "the sandbox kept filling the disk, so its processes were killed");
            }
            EventKind::ChangesMissed { count, paths } => {
                tracing::error!(%scope, count, ?paths, "a walk found changes that the journal had missed, and they are saved now; please report this");
                self.metrics.missed_changes.inc_by(*count);
            }
            _ => {}
        }
        self.events.publish(scope, kind);
    }

    /// Turns what the lifecycle reports into metrics, logs and events.
    pub(super) fn observe(&self, scope: &Scope, happening: Happening<Error>) {
        let Core { events, metrics, .. } = self;
        let tenant = scope.tenant();
        self.turns.observe(scope, &happening);
        let event = match happening {
            Happening::Admitted { waited } => {
                return metrics.queue_wait.observe(waited.as_secs_f64());
            }
            Happening::LeaseEnded { reason, deferred, abandoned_holds, unfinished_holds } => {
                metrics.deferral.observe(deferred.as_secs_f64());
                metrics.leases_ended.get_or_create(&[("reason", reason.to_string())]).inc();
                if reason == Ending::Forced {
                    metrics.forced_releases.inc();
                    tracing::warn!(%scope, tenant, ?abandoned_holds, "the release was forced");
                }
                if !unfinished_holds.is_empty() {
                    metrics.unfinished_holds.inc_by(unfinished_holds.len() as u64);
                    tracing::warn!(%scope, tenant, ?unfinished_holds, "holds ended without `done()`, so their writes may be missing");
                }
                EventKind::LeaseEnded { reason, abandoned_holds }
            }
            Happening::Saved { receipt, took } => {
                metrics.save.observe(took.as_secs_f64());
                metrics.saved_bytes.inc_by(receipt.bytes_written);
                tracing::info!(%scope, tenant, snapshot = receipt.snapshot, bytes = receipt.bytes_written, ?took, "saved");
                EventKind::Saved(receipt)
            }
            Happening::SaveFailed(error) => {
                return self.report(scope, EventKind::SaveFailed(error));
            }
            Happening::StartFailed(error) => {
                let error = error.redacted();
                metrics.failed("start", &error);
                tracing::warn!(%scope, tenant, %error, "the sandbox did not start");
                EventKind::StartFailed(error)
            }
            Happening::CleanupFailed(error) => {
                metrics.failed("cleanup", &error);
                return tracing::warn!(%scope, tenant, %error, "cleaning up failed, and will be tried again");
            }
            Happening::SandboxEnded(reason) => {
                metrics.sandboxes_ended.get_or_create(&[("reason", reason.to_string())]).inc();
                tracing::info!(%scope, tenant, %reason, "the sandbox ended");
                EventKind::SandboxEnded { reason }
            }
        };
        events.publish(scope, event);
    }
}

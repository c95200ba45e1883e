//! The parts of one running Holdover, and how the actors reach them.

pub mod life;
pub mod maintenance;
pub mod tasks;

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use holdover_actors::machine::Needs;
use holdover_actors::{Backend, Ending, Happening, Notices, Registry, Scope};
use tokio::sync::{Notify, oneshot};

use crate::engine::docker::Engine;
use crate::instance::life::Launch;
use crate::model::{Error, EventKind, Result};
use crate::network::Ports;
use crate::scope::{AnyDriver, Core, Owner, Pool, reconcile};
use crate::store::catalog::Catalog;
use crate::store::records::{self, Unpaired};
use crate::store::snapshot::Store;
use crate::support::data_dir;
use crate::support::events::Publisher;
use crate::support::metrics::Metrics;
use crate::support::runtime::{Io, within};

const LEAVING: Duration = Duration::from_secs(1);

impl Core {
    pub async fn open(launch: Launch, io: Io) -> Result<Self> {
        let Launch { settings, objects, unpaired, .. } = launch;
        data_dir::prepare(&settings.data_dir)?;
        let is_own_store = settings.store_url.is_none() && objects.is_none();
        let mut store = match objects {
            Some(objects) => Store::custom(objects, settings.store_timeout),
            None => Store::open(&settings)?,
        };
        // Neither is written to until both are known to be of a format that this version has.
        let has_format = store.check_format().await?;
        let mut catalog = Catalog::open(&settings, &io).await?;
        let is_beside = is_own_store && settings.catalog_url.is_none();
        let unpaired =
            if is_beside && unpaired == Unpaired::Refuse { Unpaired::StandIn } else { unpaired };
        let paired = async {
            let is_recovered = records::pair(&mut store, &mut catalog, unpaired).await?;
            if !has_format {
                store.mark_format().await?;
            }
            catalog.find_home(settings.store_url.is_some()).await.map(|()| is_recovered)
        };
        let paired = paired.await;
        store.reserve = catalog.reserve.clone();
        let engine = Engine::new(
            settings.docker_host.clone(),
            catalog.label.clone(),
            settings.engine_timeout,
        );
        let core = Self {
            settings: Arc::new(settings),
            io,
            engine: Arc::new(engine),
            catalog,
            store: Arc::new(store),
            pool: Pool::new(),
            ports: Ports::default(),
            events: Publisher::new(),
            metrics: Metrics::new(),
            catalog_went_back: Notify::new(),
        };
        let joined = async {
            if paired? {
                reconcile::reconcile_all(&core).await?.iter().for_each(
                    |skipped| tracing::error!(error = %skipped.error, "a scope could not be recovered from the store"),
                );
            }
            if core.catalog.is_shared() { crate::scope::peers::join(&core).await } else { Ok(()) }
        };
        if let Err(error) = joined.await {
            core.close().await;
            return Err(error);
        }
        Ok(core)
    }

    pub async fn close(&self) {
        if self.catalog.is_shared()
            && let Err(error) =
                within(LEAVING, "leaving the cluster", self.catalog.remove_member()).await
        {
            tracing::debug!(%error, "the other replicas will forget this one by themselves");
        }
        self.catalog.close().await;
    }
}

/// The adapters, with the actors that drive them.
pub struct Instance {
    pub core: Arc<Core>,
    pub registry: Registry<Sandboxes>,
    /// The scopes whose collection is in their queue.
    pub collecting: Mutex<HashSet<Scope>>,
}

impl Instance {
    /// Runs `work` as a maintenance turn in the scope's queue.
    pub async fn maintain<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        scope: &Scope,
        needs: Needs,
        wait: Duration,
        work: impl FnOnce(tokio::sync::OwnedMutexGuard<Owner>) -> F + Send + 'static,
    ) -> Result<T> {
        scope.validate()?;
        let (give, given) = oneshot::channel();
        let job: crate::scope::Job = Box::new(move |mut owner| {
            Box::pin(async move {
                // Discarding and deleting are the ways out, so they depend on as little as they can.
                if needs != Needs::Nothing {
                    owner.refresh().await?;
                }
                work(owner).await.map(|value| drop(give.send(value)))
            })
        });
        self.registry.maintain(scope.clone(), needs, job, wait).await?;
        given.await.map_err(|_| Error::Closed)
    }
}

pub struct Sandboxes(pub Arc<Core>);

impl Backend for Sandboxes {
    type Driver = AnyDriver;

    fn driver(&self, scope: &Scope, notices: Notices) -> AnyDriver {
        AnyDriver::new(self.0.clone(), scope, notices)
    }

    fn tenant_cap(&self, tenant: &str) -> Option<usize> {
        self.0.settings.tenants.get(tenant)?.max_sandboxes
    }

    fn observe(&self, scope: &Scope, happening: Happening<Error>) {
        let Core { events, metrics, .. } = &*self.0;
        let tenant = scope.tenant();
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
                metrics.failed("save", &error);
                tracing::error!(%scope, tenant, %error, "the save failed");
                EventKind::SaveFailed(error)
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

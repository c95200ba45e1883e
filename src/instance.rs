//! The parts of one running Holdover, and how the actors reach them.

use std::sync::Arc;
use std::time::Duration;

use holdover_actors::machine::Needs;
use holdover_actors::{Backend, Happening, Notices, Registry};
use object_store::ObjectStore;
use tokio::sync::oneshot;

use crate::catalog::Catalog;
use crate::docker::Engine;
use crate::driver::{AnyDriver, Owner, Pool};
use crate::events::Publisher;
use crate::metrics::Metrics;
use crate::network::Ports;
use crate::runtime::Io;
use crate::snapshot::Store;
use crate::{Ending, Error, EventKind, Result, Scope, Settings, data_dir};

/// The adapters, which know nothing of the actors.
pub struct Core {
    pub settings: Settings,
    pub io: Io,
    pub engine: Arc<Engine>,
    pub catalog: Catalog,
    pub store: Arc<Store>,
    pub pool: Pool,
    pub ports: Ports,
    pub events: Publisher,
    pub metrics: Metrics,
}

impl Core {
    pub async fn open(
        settings: Settings,
        objects: Option<Arc<dyn ObjectStore>>,
        io: Io,
    ) -> Result<Self> {
        data_dir::prepare(&settings.data_dir)?;
        let store = match objects {
            Some(objects) => Store::custom(objects, settings.store_timeout),
            None => Store::open(&settings)?,
        };
        // Neither is written to until both are known to be of a format that this version has.
        store.check_format().await?;
        let catalog = Catalog::open(&settings, &io).await?;
        if let Err(error) = store.pair_with(&catalog).await {
            catalog.close().await;
            return Err(error);
        }
        let engine = Engine::new(
            settings.docker_host.clone(),
            catalog.store_id.clone(),
            settings.engine_timeout,
        );
        Ok(Self {
            settings,
            io,
            engine: Arc::new(engine),
            catalog,
            store: Arc::new(store),
            pool: Pool::new(),
            ports: Ports::default(),
            events: Publisher::new(),
            metrics: Metrics::new(),
        })
    }
}

/// The adapters, with the actors that drive them.
pub struct Instance {
    pub core: Arc<Core>,
    pub registry: Registry<Sandboxes>,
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
        let job: crate::driver::Job = Box::new(|owner| {
            Box::pin(async { work(owner).await.map(|value| drop(give.send(value))) })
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

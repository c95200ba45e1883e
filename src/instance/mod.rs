//! One running Holdover: how it starts and closes, and the work that it does for all its scopes.
//! It chooses the engine, and knows nothing of the public handles.

#[cfg(feature = "testing")]
pub mod fake;
pub mod held;
pub mod life;
pub mod maintenance;
pub mod membership;
mod parked;
mod pool;
pub mod tasks;

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use holdover_actors::machine::Needs;
use holdover_actors::{Registry, Scope};
use tokio::sync::Notify;
use tracing::Instrument;

use crate::instance::life::Launch;
use crate::model::Result;
use crate::network::Ports;
use crate::scope::{Core, Owner, Pool, Sandboxes, job, reconcile};
use crate::settings::CurrentSettings;
use crate::store::records::{self, Unpaired};
use crate::store::snapshot::Store;
use crate::support::data_dir;
use crate::support::events::Publisher;
use crate::support::metrics::Metrics;
use crate::support::runtime::{Io, within};
use crate::support::trace::Tracer;

const LEAVING: Duration = Duration::from_secs(1);

impl Core {
    pub async fn open(launch: Launch, io: Io) -> Result<Self> {
        let Launch { settings, objects, unpaired, engine, catalog, .. } = launch;
        let tracer = Tracer::from_environment()?;
        let is_own_store = settings.store_url.is_none() && objects.is_none();
        let mut store = match objects {
            Some(objects) => Store::custom(objects, settings.store_timeout),
            None => data_dir::prepare(&settings.data_dir).and_then(|()| Store::open(&settings))?,
        };
        // Neither is written to until both are known to be of a format that this version has.
        let has_format = store.check_format().await?;
        let mut catalog = catalog(&settings, &io).await?;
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
        let engine = engine(&settings, &mut catalog);
        let metrics = Metrics::new();
        let core = Self {
            settings: CurrentSettings::new(settings),
            io,
            engine,
            catalog,
            store: Arc::new(store),
            pool: Pool::new(metrics.pooled.clone()),
            ports: Ports::default(),
            events: Publisher::new(),
            metrics,
            tracer,
            turns: Default::default(),
            trail: Default::default(),
            authority: Default::default(),
            catalog_went_back: Notify::new(),
            compared: Default::default(),
            parked: Notify::new(),
            lacks_limits: false.into(),
        };
        let joined = async {
            let is_recovered = paired?;
            core.prepare_for(&core.settings.get()).await?;
            if is_recovered {
                reconcile::reconcile_all(&core).await?.iter().for_each(
                    |skipped| tracing::error!(scope = skipped.scope.as_ref().map(display), error = %skipped.error, "a scope could not be recovered from the store"),
                );
            }
            if core.catalog.is_shared() { membership::join(&core).await } else { Ok(()) }
        };
        if let Err(error) = joined.await {
            core.close().await;
            return Err(error);
        }
        Ok(core)
    }

    pub async fn close(&self) {
        if let Err(error) = self.write_trail().await {
            tracing::error!(%error, "the last entries of the audit trail are lost");
        }
        if self.catalog.is_shared()
            && let Err(error) =
                within(LEAVING, "leaving the cluster", self.catalog.remove_member()).await
        {
            tracing::debug!(%error, "the other replicas will forget this one by themselves");
        }
        self.catalog.close().await;
    }
}

/// What the scopes share, and the actors that own them.
pub struct Instance {
    pub core: Arc<Core>,
    pub registry: Registry<Sandboxes>,
    /// The scopes whose collection is in their queue.
    pub collecting: Mutex<HashSet<Scope>>,
}

impl Instance {
    /// Whether this process holds a container of the scope.
    pub async fn has_container(&self, scope: &Scope) -> Result<bool> {
        Ok(self.registry.inspect(Some(scope.clone())).await?.iter().any(|view| view.status.live))
    }

    /// Runs `work` as a maintenance turn in the scope's queue.
    pub async fn maintain<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        scope: &Scope,
        needs: Needs,
        wait: Duration,
        work: impl FnOnce(tokio::sync::OwnedMutexGuard<Owner>) -> F + Send + 'static,
    ) -> Result<T> {
        scope.validate()?;
        self.maintain_any(scope, needs, wait, work).await
    }

    /// The same for a scope that the catalog has named, which may be a hidden one.
    async fn maintain_any<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        scope: &Scope,
        needs: Needs,
        wait: Duration,
        work: impl FnOnce(tokio::sync::OwnedMutexGuard<Owner>) -> F + Send + 'static,
    ) -> Result<T> {
        let (job, value) = job(async move |mut owner| {
            // Discarding and deleting are the ways out, so they depend on as little as they can.
            if needs != Needs::Nothing {
                owner.refresh().await?;
            }
            work(owner).await
        });
        self.registry.maintain(scope.clone(), needs, job, wait).instrument(scope.span()).await?;
        value.await
    }
}

//! What all of one instance's scopes share.

use std::sync::Arc;

use tokio::sync::Notify;

use super::Pool;
use crate::engine::docker::Engine;
use crate::network::Ports;
use crate::settings::Settings;
use crate::store::catalog::Catalog;
use crate::store::snapshot::Store;
use crate::support::events::Publisher;
use crate::support::metrics::Metrics;
use crate::support::runtime::Io;

/// The adapters, which know nothing of the actors.
pub struct Core {
    pub settings: Arc<Settings>,
    pub io: Io,
    pub engine: Arc<Engine>,
    pub catalog: Catalog,
    pub store: Arc<Store>,
    pub pool: Pool,
    pub ports: Ports,
    pub events: Publisher,
    pub metrics: Metrics,
    /// Told when one scope shows the catalog to be behind the store, since others then are too.
    pub catalog_went_back: Notify,
}

//! Starts an instance that has everything in memory.

use std::sync::Arc;

use object_store::memory::InMemory;

use super::life::Launch;
use crate::engine::simulated::SimulatedEngine;
pub use crate::engine::simulated::{Machine, Run};
use crate::settings::Settings;
use crate::store::catalog::Catalog;
use crate::support::runtime::random_id;

impl Launch {
    /// It keeps the templates and limits of `settings`, and none of the places that they name.
    pub fn fake(mut settings: Settings, machine: Arc<Machine>) -> Self {
        // A folder that does not exist, so that no real instance's caches are read.
        settings.data_dir = std::env::temp_dir().join(format!("holdover-fake-{}", random_id()));
        (settings.catalog_url, settings.store_url) = (None, None);
        // A pooled container would not know whose it is.
        settings
            .templates
            .values_mut()
            .chain([&mut settings.sandbox])
            .for_each(|template| template.pool = None);
        Self {
            objects: Some(Arc::new(InMemory::new())),
            catalog: |settings, _| Box::pin(Catalog::in_memory(settings.store_timeout)),
            engine: Box::new(|settings, catalog| {
                let (label, timeout) = (catalog.label.clone(), settings.engine_timeout);
                Arc::new(SimulatedEngine { machine, label, timeout, faults: None })
            }),
            ..Self::new(settings)
        }
    }
}

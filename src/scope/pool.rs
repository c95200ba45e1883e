//! Containers that were made ahead of need. Each serves one scope, once.

use std::collections::HashMap;
use std::sync::Mutex;

use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::Notify;

use super::Container;
use crate::model::Image;
use crate::store::catalog::ContainerState;
use crate::support::runtime::lock;

/// By template.
type Ready = HashMap<String, Vec<Container>>;

pub struct Pool {
    ready: Mutex<Ready>,
    size: Gauge,
    pub taken: Notify,
}

impl Container {
    pub fn can_serve(&self, image: &Image, fingerprint: &str) -> bool {
        self.facts.image.reference.id == image.reference.id
            && self.facts.fingerprint == fingerprint
            && self.link.is_connected()
            && !self.link.is_terminating()
    }
}

impl Pool {
    pub fn new(size: Gauge) -> Self {
        Self { ready: Mutex::default(), size, taken: Notify::new() }
    }

    /// Looks at or changes the containers that are ready.
    pub fn with<T>(&self, work: impl FnOnce(&mut Ready) -> T) -> T {
        let mut ready = lock(&self.ready);
        let value = work(&mut ready);
        self.size.set(ready.values().map(Vec::len).sum::<usize>() as i64);
        value
    }

    pub(super) fn take(
        &self,
        template: &str,
        image: &Image,
        fingerprint: &str,
    ) -> Option<Container> {
        let mut container = self.with(|ready| {
            let containers = ready.get_mut(template)?;
            self.taken.notify_one();
            let found =
                containers.iter().position(|container| container.can_serve(image, fingerprint))?;
            Some(containers.swap_remove(found))
        })?;
        // The scope may know the same image by another name.
        (container.facts.image, container.state) = (image.clone(), ContainerState::Empty);
        Some(container)
    }
}

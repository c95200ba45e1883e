//! Containers that were made ahead of need. Each serves one scope, once.

use std::collections::HashMap;
use std::sync::Mutex;

use holdover_actors::Scope;
use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::Notify;

use super::Container;
use crate::model::Image;
use crate::settings::{Settings, Template};
use crate::store::catalog::ContainerState;
use crate::store::snapshot::ObjectId;
use crate::support::runtime::lock;

/// By template.
type Ready = HashMap<String, Vec<Container>>;

/// The snapshot of a template's seed that a container of the pool holds.
#[derive(Clone, PartialEq, Eq)]
pub struct Seeded {
    pub scope_id: String,
    pub root: ObjectId,
}

pub struct Pool {
    ready: Mutex<Ready>,
    size: Gauge,
    /// Notified when a container has been taken, or a seed has changed.
    pub is_outdated: Notify,
}

impl Container {
    pub fn can_serve(&self, image: &Image, template: &Template) -> bool {
        self.facts.image.reference.id == image.reference.id
            && self.fits(template)
            && self.link.is_connected()
            && !self.link.is_terminating()
    }
}

impl Pool {
    pub fn new(size: Gauge) -> Self {
        Self { ready: Mutex::default(), size, is_outdated: Notify::new() }
    }

    /// Looks at or changes the containers that are ready.
    pub fn with<T>(&self, work: impl FnOnce(&mut Ready) -> T) -> T {
        let mut ready = lock(&self.ready);
        let value = work(&mut ready);
        self.size.set(ready.values().map(Vec::len).sum::<usize>() as i64);
        value
    }

    /// Hears that a scope has a new head, or has been deleted.
    pub(super) fn note_commit(&self, settings: &Settings, scope: &Scope) {
        let mut seeds = settings.all_templates().filter_map(|(_, it)| it.seed_scope.as_ref());
        if seeds.any(|seed| seed.scope == scope.name()) {
            self.is_outdated.notify_one();
        }
    }

    pub(super) fn take(
        &self,
        name: &str,
        image: &Image,
        template: &Template,
        fits: impl Fn(Option<&Seeded>) -> bool,
    ) -> Option<Container> {
        let mut container = self.with(|ready| {
            let containers = ready.get_mut(name)?;
            self.is_outdated.notify_one();
            let found = containers
                .iter()
                .position(|it| it.can_serve(image, template) && fits(it.seeded.as_ref()))?;
            Some(containers.swap_remove(found))
        })?;
        // The scope may know the same image by another name.
        (container.facts.image, container.state) = (image.clone(), ContainerState::Empty);
        Some(container)
    }
}

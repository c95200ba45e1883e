//! Containers that were made ahead of need. Each serves one scope, once.

use std::collections::HashMap;
use std::sync::Mutex;

use tokio::sync::Notify;

use super::Container;
use crate::model::Image;
use crate::store::catalog::ContainerState;
use crate::support::runtime::lock;

#[derive(Default)]
pub struct Pool {
    /// By template.
    pub ready: Mutex<HashMap<String, Vec<Container>>>,
    pub taken: Notify,
}

impl Container {
    pub fn can_serve(&self, image: &Image, fingerprint: &str) -> bool {
        self.facts.image.reference.id == image.reference.id
            && self.facts.fingerprint == fingerprint
            && self.link.is_connected()
    }
}

impl Pool {
    pub(super) fn take(
        &self,
        template: &str,
        image: &Image,
        fingerprint: &str,
    ) -> Option<Container> {
        let mut ready = lock(&self.ready);
        let containers = ready.get_mut(template)?;
        self.taken.notify_one();
        let found =
            containers.iter().position(|container| container.can_serve(image, fingerprint))?;
        let mut container = containers.swap_remove(found);
        // The scope may know the same image by another name.
        (container.facts.image, container.state) = (image.clone(), ContainerState::Empty);
        Some(container)
    }

    /// How many containers are ready.
    pub fn size(&self) -> usize {
        lock(&self.ready).values().map(Vec::len).sum()
    }
}

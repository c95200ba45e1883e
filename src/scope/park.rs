//! Keeps a saved container, stopped, so that the scope's next lease need not fill a new one.
//!
//! It is only a cache. Whatever goes wrong with it, the container is removed and nothing is lost.

use std::time::{Duration, SystemTime};

use holdover_guest::protocol::Request;

use super::start::saved_roots;
use super::{Container, Owner};
use crate::model::{Error, Image, Result};
use crate::settings::Template;
use crate::store::catalog::{ContainerRecord, ContainerState, NewSnapshot, Parked};

fn unfit(why: &str) -> Error {
    Error::ContainerUnusable(why.into())
}

impl Owner {
    /// Parks a container whose snapshot has been confirmed, if it can be. Otherwise it is still the
    /// scope's, and must be removed.
    pub(super) async fn park(&mut self) {
        let template = self.claim.template();
        let timeout = template.park_timeout.unwrap_or_default();
        let is_wanted = !timeout.is_zero()
            && !template.idle_timeout.is_zero()
            && self.claim.settings.max_parked > 0
            && !self.core.engine.nature().is_shared;
        let fits = |ours: &Container| {
            ours.is_clean()
                && ours.link.is_connected()
                && ours.facts.fingerprint == template.fingerprint()
        };
        if is_wanted && self.slot.in_use().is_some_and(fits) {
            if let Err(error) = self.stop_as_parked(timeout).await {
                tracing::debug!(%error, "the container cannot be parked, so it is removed");
            }
            self.core.parked.notify_one();
        }
    }

    async fn stop_as_parked(&mut self, timeout: Duration) -> Result<()> {
        let head =
            self.stored.head(&self.claim).await?.ok_or_else(|| unfit("it has no snapshot"))?;
        let (core, container, root) = (&self.core, self.slot.get()?, head.content.root);
        if container.link.connection().await?.identity.loses_root {
            return Err(unfit("it would come back with a new root"));
        }
        core.ports.close(&self.claim.scope);
        container.link.open(Request::Park { tag: root.0.to_vec() }).await?.done().await?;
        container.link.close();
        core.engine.park(&container.link.name).await?;
        let since = SystemTime::now();
        let state = ContainerState::Parked(Parked { root, since, until: since + timeout });
        let record = ContainerRecord { state, ..container.record(core) };
        core.catalog.assign_container(&self.claim.strict_fence()?, &record).await?;
        self.slot.container = None;
        Ok(())
    }

    /// Gives the scope its parked container with the `head` in it, and says whether it could. One
    /// that cannot serve is removed.
    pub(super) async fn wake(
        &mut self,
        head: Option<&NewSnapshot>,
        image: &Image,
        template: &Template,
    ) -> Result<bool> {
        let catalog = &self.core.catalog;
        let mut records = catalog.containers_of(self.claim.scope_id()?).await?.into_iter();
        let ours = records.find(|one| one.state.is_parked() && one.replica == catalog.replica);
        let Some(
            record @ ContainerRecord { state: ContainerState::Parked(Parked { root, .. }), .. },
        ) = ours
        else {
            return Ok(false);
        };
        let record = ContainerRecord { state: ContainerState::Empty, ..record };
        self.slot.adopt(&self.claim, Container::recorded(&self.core, record, template))?;
        // First, since it will no longer hold what its record says.
        self.slot.record(&self.claim).await?;
        let woken = async {
            let (core, container) = (&self.core, self.slot.get_mut()?);
            let (facts, name) = (&container.facts, &container.link.name);
            let fits = |head: &&NewSnapshot| {
                facts.fingerprint == template.fingerprint()
                    && facts.image.reference.id == image.reference.id
                    && (head.root == root || container.can_become(head))
            };
            let head = head.filter(fits).ok_or_else(|| unfit("its scope has changed too much"))?;
            if !core.engine.status(name).await?.is_parked() {
                return Err(unfit("somebody else has started or removed it"));
            }
            core.engine.start(name).await?;
            let boot = container.revive(Some(&self.claim)).await?;
            if boot.filled != saved_roots(container.facts.coverage) {
                return Err(unfit("it has come back with other files"));
            }
            (container.seen_boot, container.was_restarted) = (Some(boot.id), false);
            container.link.open(Request::Wake { tag: root.0.to_vec() }).await?.done().await?;
            if head.root == root { Ok(()) } else { self.bring_up_to_date(root, head).await }
        };
        let Err(error) = woken.await else { return Ok(true) };
        tracing::debug!(%error, "the parked container cannot serve, so it is removed");
        self.slot.begin_removal(&self.claim).await.map(|()| false)
    }
}

//! Readies a container for a lease.

use std::sync::{Arc, Weak};

use holdover_actors::machine::Timers;
use holdover_guest::protocol::{SYSTEM_ROOT, WORKSPACE_ROOT};
use tokio::sync::Mutex;

use super::container::Container;
use super::{Owner, Ready, Request, seed, setup};
use crate::guest::{Client, Link};
use crate::model::{Error, EventKind, Image, ImageRef, Origin, Result, Start};
use crate::scope::peers::Peers;
use crate::settings::{Coverage, ImageChange, Template};
use crate::store::catalog::{Boot, SnapshotRecord};

impl Owner {
    /// `None` means that the container's template has changed, and it must be replaced first.
    pub(super) async fn start(
        &mut self,
        request: &Request,
        unsaved: bool,
        handle: Weak<Mutex<Self>>,
    ) -> Result<Option<(Timers, Ready)>> {
        let core = self.core.clone();
        let has = self.held.record.as_ref().map(|record| record.template.clone());
        let (name, template) = core.settings.choose_template(
            self.scope.tenant(),
            has.as_deref(),
            request.template.as_deref(),
        )?;
        if unsaved {
            self.require_whole_container().await?;
        }
        let took_over = self.held.is_in_use_elsewhere;
        let start = match &self.held.container {
            Some(container) if container.in_use => {
                if !unsaved && container.facts.fingerprint != template.fingerprint() {
                    return Ok(None);
                }
                self.revive().await?;
                self.mark_dirty().await?;
                Start::Warm
            }
            _ => self.start_cold(name, template).await?,
        };
        let link = self.link()?;
        if let Err(error) =
            seed::sync(&Client::new(link.clone()), template, start != Start::New).await
        {
            // The user must be able to go in and free some space, whatever else is wrong.
            if !unsaved {
                return Err(error);
            }
            tracing::warn!(%error, "an unsaved sandbox is leased without its synced folders");
        }
        self.start_services().await?;
        core.ports.open(&self.scope, &link, &self.notices);
        let snapshot = self.head().await?.map(|head| head.number);

        self.held.used = true;
        tracing::info!(%start, "leased");
        core.metrics.leases_started.get_or_create(&[("start", start.to_string())]).inc();
        core.events.publish(&self.scope, EventKind::LeaseStarted { start });
        let timers =
            Timers { lease_ttl: request.ttl.unwrap_or(template.lease_ttl), ..template.timers() };
        Ok(Some((
            timers,
            Ready {
                client: Client::new(link),
                owner: handle,
                tenure: self.tenure(),
                took_over,
                template: name.to_owned(),
                start,
                snapshot,
            },
        )))
    }

    pub(super) fn container(&self) -> Result<&Container> {
        self.held.container.as_ref().ok_or_else(|| Error::SandboxLost {
            reason: "its container was removed".into(),
            removed: true,
        })
    }

    /// The container, if it holds the scope's files.
    pub(super) fn container_in_use(&self) -> Option<&Container> {
        self.held.container.as_ref().filter(|container| container.in_use)
    }

    pub(super) fn link(&self) -> Result<Arc<Link>> {
        Ok(self.container()?.link.clone())
    }

    /// The lifecycle must hear that the container is gone even if its remains cannot be cleared.
    pub(super) async fn forget_lost_container(&mut self) -> Result<()> {
        match self.remove_container().await {
            Err(error) if self.held.container.is_none() => {
                tracing::warn!(%error, "what is left of a container is kept for collection")
            }
            removed => removed?,
        }
        Ok(())
    }

    /// Fails, and removes it, if the container was never fully restored.
    pub(super) async fn require_whole_container(&mut self) -> Result<()> {
        if !self.container()?.in_use {
            self.forget_lost_container().await?;
        }
        self.container().map(drop)
    }

    /// Before anything runs, so that after a power cut it is known whether there is work to rescue.
    async fn mark_dirty(&mut self) -> Result<()> {
        if self.container()?.dirty == Some(true) {
            return Ok(());
        }
        match self.set_dirty(true).await {
            Err(Error::OwnershipLost) => {
                self.require_current().await?;
                self.set_dirty(true).await
            }
            marked => marked,
        }
    }

    async fn start_cold(&mut self, name: &str, template: &Template) -> Result<Start> {
        self.refresh().await?;
        self.spare_unsaved_elsewhere().await?;
        self.begin_removal().await?;
        if let (None, Some(seed)) = (self.head().await?, &template.seed_scope) {
            self.seed_from(seed, name).await?;
        }
        let head = self.head().await?;
        let stays_on = head.as_ref().and_then(|head| head.content.image.clone());
        self.provision(name, template, stays_on).await?;
        self.take_over().await?;

        // Only now is it the scope's files. Saved any earlier, it would replace them with a part.
        let (fence, container) = (self.fence()?, self.container()?);
        let boot = container.identify(false).await?;
        // The catalog comes before the mark, which would keep an unrecorded container for ever.
        let boot = Boot { filled: saved_roots(container.facts.coverage), ..boot };
        let (link, facts) = (container.link.clone(), container.facts.clone());
        if let Some(container) = &mut self.held.container {
            (container.in_use, container.boot) = (true, Some(boot.clone()));
        }
        self.core.catalog.assign_container(&fence, &link.name, &facts, Some(&boot)).await?;
        self.trust_this_boot().await?;
        Ok(if is_new(head.as_ref()) { Start::New } else { Start::Restored })
    }

    /// Gives the scope a container with the head in it, which the catalog does not yet take for its
    /// files. It runs the template's image, unless there is one that it `stays_on`.
    pub(super) async fn provision(
        &mut self,
        name: &str,
        own: &Template,
        stays_on: Option<ImageRef>,
    ) -> Result<()> {
        let (core, head) = (self.core.clone(), self.head().await?);
        let template = &Peers::read(&core).await?.widen(name, own);
        let (image, moved) = self.choose_image(stays_on, template).await?;
        let fence = self.ensure_record(name).await?;

        let is_widened = template.fingerprint() != own.fingerprint();
        let pooled = if is_widened { None } else { core.pool.take(name, &image) };
        let is_pooled = pooled.is_some();
        let mut container = match pooled {
            Some(container) => container,
            None => Container::planned(&core, image, template).await?,
        };
        container.facts.fingerprint = own.fingerprint();
        let (link, facts) = (container.link.clone(), container.facts.clone());
        self.adopt(container);
        if !is_pooled {
            core.catalog.assign_container(&fence, &link.name, &facts, None).await?;
            let creating =
                core.io.detach(self.container()?.create(&core, template, Some(&self.scope)));
            let created = self.held.creating.insert(creating).await;
            self.held.creating = None;
            created??;
            self.container()?.boot(&core).await?;
        }
        if let Some(head) = &head {
            self.restore(head, template, moved).await?;
        }
        let (client, is_new) = (Client::new(link), is_new(head.as_ref()));
        if !is_new && !moved {
            return Ok(());
        }
        // A scope that moves keeps its workspace, and gets the rest as a new one would.
        seed::seed(&client, template, !is_new).await?;
        if !template.setup.is_empty() {
            seed::sync(&client, template, !is_new).await?;
            setup::run(&client, template).await?;
        }
        Ok(())
    }

    /// The image to run, and whether it is another than the one that the scope was `saved_on`.
    async fn choose_image(
        &self,
        saved_on: Option<ImageRef>,
        template: &Template,
    ) -> Result<(Image, bool)> {
        let (engine, tell) = (&self.core.engine, self.core.events.throttled(&self.scope));
        match saved_on {
            Some(saved_on) if template.on_image_change == ImageChange::Stay => {
                Ok((engine.exact_image(&saved_on, &tell).await?, false))
            }
            saved_on => {
                let image = engine.template_image(template, &tell).await?;
                let moved = saved_on.is_none_or(|saved_on| saved_on.id != image.reference.id);
                Ok((image, moved))
            }
        }
    }
}

fn is_new(head: Option<&SnapshotRecord>) -> bool {
    head.is_none_or(|head| head.content.origin == Origin::Seed)
}

/// The top-level names of the filesystems that a snapshot has.
fn saved_roots(coverage: Coverage) -> Vec<String> {
    let system = (coverage == Coverage::Filesystem).then_some(SYSTEM_ROOT);
    system
        .into_iter()
        .chain([WORKSPACE_ROOT])
        .map(|name| String::from_utf8_lossy(name).into())
        .collect()
}

//! Readies a container for a lease: the warm one, or a new one with the head restored into it.

use holdover_guest::protocol::{SYSTEM_ROOT, WORKSPACE_ROOT};

use super::container::require_same_boot;
use super::peers::Peers;
use super::{Container, Owner, Ready, Request, Seeded, seed, setup};
use crate::guest::Client;
use crate::model::{Error, EventKind, Image, ImageRef, Origin, Result, Start};
use crate::settings::{Coverage, ImageChange, Network, Template};
use crate::store::catalog::{Boot, ContainerState, NewSnapshot, SnapshotRecord};

impl Owner {
    /// `None` means that the container must be replaced first, as when its template has changed.
    pub(super) async fn start(
        &mut self,
        request: &Request,
        unsaved: bool,
    ) -> Result<Option<Ready>> {
        let (name, template) = self.claim.choose_template(request.template.as_deref())?;
        if request.allow.is_some() && template.network == Network::Open {
            return Err(Error::CannotNarrow("a sandbox whose network is `open`"));
        }
        template.require_credentials()?;
        if !request.credentials.is_empty() && template.network != Network::Allowlist {
            return Err(Error::InvalidRequest(
                "the proxy adds credentials, so they need a template with `network = \"allowlist\"`".into(),
            ));
        }
        // If the catalog had gone back, another container may have taken this one's place.
        match self.require_compared().await {
            // The scope is claimed again, and the caller need not hear of it.
            Err(Error::OwnershipLost) if self.slot.container.is_some() => return Ok(None),
            checked => checked?,
        }
        if unsaved {
            self.slot.require_whole(&self.claim).await?;
        }
        let took_over = self.slot.is_elsewhere;
        let start = match self.slot.in_use() {
            Some(warm) if !unsaved && (!warm.fits(&template) || warm.link.is_terminating()) => {
                return Ok(None);
            }
            // No save is tried during a lease, so this one's writes would go with the earlier ones.
            Some(warm) if warm.link.is_terminating() => {
                return Err(Error::EngineUnavailable(
                    "the scope's sandbox is being removed, and its last save has failed; mend what `status` names, and try again".into(),
                ));
            }
            Some(_) => {
                self.revive().await?;
                self.mark_dirty().await?;
                if self.slot.get()?.is_restored { Start::Restored } else { Start::Warm }
            }
            None => self.start_cold(&name, &template).await?,
        };
        let (link, core) = (self.slot.link()?, &self.core);
        let client = Client::new(link.clone());
        // The client notices only the restarts that come after it is made.
        let guest = &link.connection().await?.identity;
        require_same_boot(self.slot.get()?.seen_boot.as_deref(), &guest.boot)?;
        if request.allow.is_some() && unsaved && guest.confinement.has_network {
            return Err(Error::CannotNarrow(
                "this unsaved sandbox, which was made with an `open` network",
            ));
        }
        match seed::sync(&client, &template, start != Start::New).await {
            // The user must be able to go in and free some space, whatever else is wrong.
            Err(error) if unsaved => {
                tracing::warn!(%error, "an unsaved sandbox is leased without its synced folders")
            }
            synced => synced?,
        }
        let snapshot = self.stored.head(&self.claim).await?.map(|head| head.number);
        let container = self.slot.get()?;
        let before = container.narrow_for_lease(request, unsaved).await;
        let started = self.services.start(&self.claim, link.clone()).await;
        started.inspect_err(|_| container.narrow(before))?;
        core.ports.open(&self.claim.scope, &link, &self.claim.notices);
        (self.claim.was_used, self.slot.get_mut()?.is_restored) = (true, false);
        self.services.keep_changes();
        self.label.clone_from(&request.label);
        tracing::info!(scope = %self.claim.scope, %start, "leased");
        core.metrics.leases_started.get_or_create(&[("start", start.to_string())]).inc();
        core.events.publish(&self.claim.scope, EventKind::LeaseStarted { start });
        Ok(Some(Ready {
            client,
            tenure: self.claim.tenure(),
            took_over,
            scope_id: Some(self.claim.scope_id()?.to_owned()),
            template_name: name,
            template,
            start,
            snapshot,
        }))
    }

    /// Before anything runs, so that after a power cut it is known whether there is work to rescue.
    async fn mark_dirty(&mut self) -> Result<()> {
        match self.slot.get()?.dirty {
            Some(true) => return Ok(()),
            Some(false) => {}
            // A change that reported failure may have made the catalog give the container up.
            None => self.require_current().await?,
        }
        match self.slot.set_dirty(&self.claim, true).await {
            Err(Error::OwnershipLost) => {
                self.require_current().await?;
                self.slot.set_dirty(&self.claim, true).await
            }
            marked => marked,
        }
    }

    async fn start_cold(&mut self, name: &str, template: &Template) -> Result<Start> {
        self.refresh().await?;
        self.slot.spare_unsaved_elsewhere(&self.claim).await?;
        self.slot.begin_removal(&self.claim).await?;
        if let (None, Some(seed)) = (self.stored.head(&self.claim).await?, &template.seed_scope) {
            self.seed_from(seed, name).await?;
        }
        let head = self.stored.head(&self.claim).await?;
        let stays_on = head.as_ref().and_then(|head| head.content.image.clone());
        self.provision(name, template, stays_on).await?;
        self.slot.take_over(&self.claim).await?;
        self.put_to_use().await?;
        Ok(if is_new(head.as_ref()) { Start::New } else { Start::Restored })
    }

    /// Only from now on is the container the scope's files. Saved any earlier, it would replace
    /// them with a part.
    pub(super) async fn put_to_use(&mut self) -> Result<()> {
        let container = self.slot.get_mut()?;
        let boot = Boot::from(&container.link.connection().await?.identity);
        // It counts as seen again only once it is marked.
        require_same_boot(container.seen_boot.take().as_deref(), &boot.id)?;
        // The catalog comes before the mark, which would keep an unrecorded container for ever.
        container.boot =
            Some(Boot { filled: saved_roots(container.facts.coverage), ..boot.clone() });
        container.state = ContainerState::InUse { error: None };
        self.slot.record(&self.claim).await?;
        self.trust_boot(&boot.id).await
    }

    /// Gives the scope a container with the head in it, which the catalog does not yet take for its
    /// files. It runs the template's image, unless there is one that it `stays_on`.
    pub(super) async fn provision(
        &mut self,
        name: &str,
        own: &Template,
        stays_on: Option<ImageRef>,
    ) -> Result<()> {
        let head = self.stored.head(&self.claim).await?;
        let template = &Peers::read(&self.core).await?.widen(name, own);
        let (image, moved) = self.choose_image(stays_on, template).await?;
        self.claim.ensure_record(name).await?;
        let content = head.as_ref().map(|head| &head.content);
        // Unless it has files of another image, which a difference would not drop.
        let reusable = content.filter(|head| !moved || head.image.is_none());
        let has_head = (content.is_some() && self.wake(reusable, &image, own).await?)
            || self.take_seeded(name, reusable, &image, template).await?;
        if !has_head {
            self.take_empty(name, image, own, template).await?;
            if let Some(head) = content {
                self.restore(head, template, moved).await?;
            }
        }
        let (client, is_new) = (Client::new(self.slot.link()?), is_new(head.as_ref()));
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

    /// Takes a container of the pool that holds a snapshot of the scope's seed, and brings it to the
    /// `head`. Says whether it could.
    async fn take_seeded(
        &mut self,
        name: &str,
        head: Option<&NewSnapshot>,
        image: &Image,
        template: &Template,
    ) -> Result<bool> {
        let (catalog, scope_id) = (&self.core.catalog, self.claim.scope_id()?);
        let Some(head) = head.filter(|_| template.seed_scope.is_some()) else { return Ok(false) };
        // Only these scopes' snapshots can be read through this one's index.
        let lineage = catalog.lineage(catalog.source_of(scope_id).await?).await?;
        let is_kin = |seeded: &Seeded| {
            seeded.scope_id == scope_id || lineage.iter().any(|it| it.scope_id == seeded.scope_id)
        };
        let fits = |seeded: Option<&Seeded>| seeded.is_some_and(is_kin);
        let Some(mut pooled) = self.core.pool.take(name, image, template, fits) else {
            return Ok(false);
        };
        let outdated = pooled.seeded.take().map(|it| it.root).filter(|root| *root != head.root);
        self.slot.adopt(&self.claim, pooled)?;
        if let Some(held) = outdated
            && let Err(error) = self.bring_up_to_date(held, head).await
        {
            tracing::debug!(%error, "the pool's container cannot serve, so it is removed");
            return self.slot.begin_removal(&self.claim).await.map(|()| false);
        }
        Ok(true)
    }

    async fn take_empty(
        &mut self,
        name: &str,
        image: Image,
        own: &Template,
        template: &Template,
    ) -> Result<()> {
        let Self { core, slot, claim, .. } = self;
        let is_empty = |seeded: Option<&Seeded>| seeded.is_none();
        if let Some(pooled) = core.pool.take(name, &image, template, is_empty) {
            return slot.adopt(claim, pooled);
        }
        let mut container = Container::planned(core, image, template).await?;
        container.facts.fingerprint = own.fingerprint();
        let request = container.create(template, Some(&claim.scope));
        slot.adopt(claim, container)?;
        slot.record(claim).await?;
        slot.create(claim, request).await?;
        slot.get_mut()?.launch(core, template).await
    }

    /// The image to run, and whether it is another than the one that the scope was `saved_on`.
    async fn choose_image(
        &self,
        saved_on: Option<ImageRef>,
        template: &Template,
    ) -> Result<(Image, bool)> {
        let (engine, tell) = (&self.core.engine, self.core.events.throttled(&self.claim.scope));
        match saved_on {
            Some(saved_on) if template.on_image_change == ImageChange::Stay => {
                Ok((engine.exact_image(&saved_on, template, &tell).await?, false))
            }
            saved_on => {
                let image = engine.template_image(template, &tell).await?;
                let Some(mut saved_on) = saved_on else { return Ok((image, true)) };
                if saved_on.content.is_none() && saved_on.id != image.reference.id {
                    // Format 1 has only the id. Without a digest, nothing is pulled for this.
                    match engine
                        .exact_image(
                            &ImageRef { digest: None, ..saved_on.clone() },
                            template,
                            &tell,
                        )
                        .await
                    {
                        Err(Error::Image(_)) => {}
                        found => saved_on = found?.reference,
                    }
                }
                let moved = !saved_on.is_same_as(&image.reference);
                Ok((image, moved))
            }
        }
    }
}

fn is_new(head: Option<&SnapshotRecord>) -> bool {
    head.is_none_or(|head| head.content.origin == Origin::Seed)
}

/// The top-level names of the filesystems that a snapshot has.
pub(super) fn saved_roots(coverage: Coverage) -> Vec<String> {
    let system = (coverage == Coverage::Filesystem).then_some(SYSTEM_ROOT);
    let name = |root| String::from_utf8_lossy(root).into();
    system.into_iter().chain([WORKSPACE_ROOT]).map(name).collect()
}

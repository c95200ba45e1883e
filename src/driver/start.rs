//! Readies a container for a lease.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};

use holdover_actors::machine::Timers;
use holdover_guest::protocol::{self, Batch, Input};
use tokio::sync::Mutex;

use super::container::Container;
use super::{Owner, Ready, Request, furnish, setup};
use crate::catalog::SnapshotRecord;
use crate::channel::Link;
use crate::docker::Image;
use crate::sandbox::Port;
use crate::snapshot::{self, Access, Reader};
use crate::{Coverage, Error, EventKind, ImageChange, Origin, Result, Start, Template, Work};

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
                Start::Warm
            }
            _ => self.start_cold(name, template).await?,
        };
        let link = self.link()?;
        if let Err(error) = furnish::sync(&Port::new(link.clone()), template).await {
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
                port: Port::new(link),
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

    pub(super) fn link(&self) -> Result<Arc<Link>> {
        Ok(self.container()?.link.clone())
    }

    /// The lifecycle must hear that the container is gone even if its remains cannot be cleared.
    async fn forget_lost_container(&mut self) -> Result<()> {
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

    /// Makes sure that the container runs. If it no longer exists, forgets it and says so.
    pub(super) async fn revive(&mut self) -> Result<()> {
        let revived = self.link()?.revive().await;
        if let Err(Error::SandboxLost { removed: true, .. }) = &revived {
            if self.container()?.facts.engine_id != self.core.engine.info().await?.id {
                return Err(Error::EngineUnavailable(
                    "the scope's container is on another Docker engine, and may hold unsaved work; point DOCKER_HOST at that engine, or give the work up with `holdover discard`".into(),
                ));
            }
            self.forget_lost_container().await?;
        }
        if revived.is_ok() && self.link()?.engine_crashed.load(SeqCst) {
            self.keep_head_from_before_the_crash().await?;
            self.link()?.engine_crashed.store(false, SeqCst);
        }
        revived
    }

    /// A machine that loses power can leave a container's newest files cut short, which looks like
    /// any other change. Naming the last snapshot keeps it from ever being collected.
    async fn keep_head_from_before_the_crash(&mut self) -> Result<()> {
        let Some(head) = self.head().await? else { return Ok(()) };
        let name = format!("before-crash-{}", head.number);
        tracing::warn!(
            name,
            "the engine went down under this container, so its last snapshot is kept"
        );
        self.core.catalog.name_snapshot(&self.fence()?.scope_id, &name, head.number).await.map(drop)
    }

    async fn start_cold(&mut self, name: &str, template: &Template) -> Result<Start> {
        self.spare_unsaved_elsewhere().await?;
        self.begin_removal().await?;
        let core = self.core.clone();
        if let (None, Some(seed)) = (self.head().await?, &template.seed_scope) {
            self.seed_from(seed, name).await?;
        }
        let head = self.head().await?;
        let is_new = head.as_ref().is_none_or(|head| head.content.origin == Origin::Seed);
        let (image, moved) = self.choose_image(head.as_ref(), template).await?;
        let fence = self.ensure_record(name).await?;

        let pooled = core.pool.take(name, &image);
        let is_pooled = pooled.is_some();
        self.adopt(match pooled {
            Some(container) => container,
            None => Container::planned(&core, image, template).await?,
        });
        let (link, facts) = (self.link()?, self.container()?.facts.clone());
        if !is_pooled {
            core.catalog.assign_container(&fence, &link.name, &facts, false).await?;
            let creating =
                core.io.detach(self.container()?.create(&core, template, Some(&self.scope)));
            let created = self.held.creating.insert(creating).await;
            self.held.creating = None;
            created??;
            self.container()?.boot(&core).await?;
        }
        if let Some(head) = &head {
            let restored =
                self.restore(head, !moved && template.snapshot == Coverage::Filesystem).await;
            if let Err(Error::Corrupt(_)) = &restored {
                self.distrust_store().await?;
            }
            restored?;
        }
        let port = Port::new(link.clone());
        if is_new {
            furnish::seed(&port, template).await?;
        }
        if (is_new || moved) && !template.setup.is_empty() {
            furnish::sync(&port, template).await?;
            setup::run(&port, template).await?;
        }
        self.take_over().await?;
        // Only now is it the scope's files. Saved any earlier, it would replace them with a part.
        self.held.container.iter_mut().for_each(|container| container.in_use = true);
        core.catalog.assign_container(&fence, &link.name, &facts, true).await?;
        Ok(if is_new { Start::New } else { Start::Restored })
    }

    /// The image to run, and whether it is another than the one that the head was saved on.
    async fn choose_image(
        &self,
        head: Option<&SnapshotRecord>,
        template: &Template,
    ) -> Result<(Image, bool)> {
        let (engine, tell) = (&self.core.engine, self.core.events.throttled(&self.scope));
        match head.and_then(|head| head.content.image.as_ref()) {
            Some(saved_on) if template.on_image_change == ImageChange::Stay => {
                Ok((engine.exact_image(saved_on, &tell).await?, false))
            }
            saved_on => {
                let image = engine.template_image(template, &tell).await?;
                let moved = saved_on.is_none_or(|saved_on| saved_on.id != image.reference.id);
                Ok((image, moved))
            }
        }
    }

    async fn restore(&mut self, head: &SnapshotRecord, with_system: bool) -> Result<()> {
        let (space, index) = self.objects().await?;
        let (core, scope, content) = (self.core.clone(), self.scope.clone(), head.content.clone());
        let request = protocol::Request::Restore {
            tag: content.root.0.to_vec(),
            give_to_user: content.imported,
        };
        let mut call = self.link()?.open(request).await?;
        let input = call.input();
        let send = self.core.io.blocking(move |bridge| {
            let mut reader = Reader::new(&space, &index, bridge, Access::Bulk);
            let root = reader.root(content.root)?;
            let root = if with_system { root } else { root.without_system() };
            let (tell, total) = (core.events.throttled(&scope), root.totals().bytes);
            let (mut batch, mut done) = (Batch::default(), 0);
            let send = |message| {
                if bridge.wait(input.send(message))? {
                    Ok(())
                } else {
                    Err(Error::unexpected_answer())
                }
            };
            snapshot::items(&mut reader, root, &mut |item| {
                if let protocol::Item::Block { bytes, .. } = &item {
                    done += bytes.len() as u64;
                }
                let Some(items) = batch.push(item) else { return Ok(()) };
                tell(EventKind::Progress { work: Work::Restore, done, total: Some(total) });
                send(Input::Items { items })
            })?;
            send(Input::Items { items: batch.finish() })?;
            send(Input::End)
        });
        // The guest's failure comes first, since it is why sending stopped.
        tokio::select! {
            biased;
            done = call.done() => done?,
            Err(error) = send => return Err(error),
        }
        self.held.stored.suspect = false;
        Ok(())
    }
}

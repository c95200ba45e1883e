//! Finds out what a container's files are worth once it has been restarted.
//!
//! | Its filesystem | Then |
//! | --- | --- |
//! | Is intact | It is saved. |
//! | Is new, as gVisor's root is | That filesystem is taken from the head, and the other is saved. |
//! | Has lost power | The head stands, and what is there becomes a side snapshot. |
//!
//! One that was killed when nothing had run in it since its last save is simply replaced.

use std::sync::atomic::Ordering::SeqCst;

use holdover_guest::protocol::SYSTEM_ROOT;

use super::Owner;
use super::capture::Capture;
use super::container::Container;
use crate::engine::docker::ContainerState;
use crate::model::{Error, Origin, Result};
use crate::settings::Coverage;
use crate::store::catalog::ContainerFacts;
use crate::store::snapshot::{Reader, Root, Writer};
use crate::support::runtime::Bridge;

/// The guest exits with this only once its files are on the disk.
const FLUSHED: i64 = 0;

/// What an engine gives the containers that it finds dead when it starts.
const FOUND_DEAD: i64 = 255;

fn lost(reason: impl Into<String>) -> Error {
    Error::SandboxLost { reason: reason.into(), removed: true }
}

impl Owner {
    /// Makes sure that the container runs, and has the files that it had. If not, the scope is left
    /// with no container, and the error says why.
    pub(super) async fn revive(&mut self) -> Result<()> {
        match self.try_to_revive().await {
            // An attachment that has only just broken still looks open.
            Err(Error::ConnectionLost(_) | Error::SandboxLost { .. })
                if self.held.container.is_some() =>
            {
                self.try_to_revive().await
            }
            revived => revived,
        }
    }

    async fn try_to_revive(&mut self) -> Result<()> {
        let link = self.link()?;
        // Before it is started, which would wipe its exit status.
        if !link.is_attached()
            && let ContainerState::Stopped { reason, status } =
                self.core.engine.state(&link.name).await?
        {
            self.held
                .container
                .iter_mut()
                .for_each(|container| container.stopped_with = Some(status));
            if status != FLUSHED && self.is_expendable().await? {
                return self.give_up_container(reason).await;
            } else if status == FOUND_DEAD {
                return self.set_aside().await;
            }
        }
        let revived = link.revive().await;
        if let Err(Error::SandboxLost { removed: true, .. }) = &revived {
            if self.container()?.facts.engine_id != self.core.engine.info().await?.id {
                return Err(Error::EngineUnavailable(
                    "the scope's container is on another Docker engine, and may hold unsaved work; point DOCKER_HOST at that engine, or give the work up with `holdover discard`".into(),
                ));
            }
            self.forget_lost_container().await?;
        }
        revived?;
        self.check_boot().await
    }

    /// Spares the lifecycle a save that can only fail. Whatever goes wrong here, that save meets again.
    pub(super) async fn remove_if_stopped_and_expendable(&mut self) {
        let remove = async {
            let container = self.container()?;
            if container.is_clean()
                && matches!(
                    self.core.engine.state(&container.link.name).await?,
                    ContainerState::Stopped { status, .. } if status != FLUSHED
                )
                && self.is_expendable().await?
            {
                self.forget_lost_container().await?;
            }
            Ok::<_, Error>(())
        };
        if let Err(error) = remove.await {
            tracing::debug!(%error, "could not look at a container that was left");
        }
    }

    /// Whether the store has all that the container had.
    async fn is_expendable(&mut self) -> Result<bool> {
        // The audit may find that the catalog had gone back, and its word is then worth nothing.
        Ok(self.container()?.is_clean() && !self.audit().await? && self.container()?.is_clean())
    }

    async fn give_up_container(&mut self, reason: String) -> Result<()> {
        self.forget_lost_container().await.and(Err(lost(reason)))
    }

    /// Fails if the guest may have changed since its boot was checked.
    pub(super) fn require_same_attachment(&self) -> Result<()> {
        let container = self.container()?;
        match container.attachments.load(SeqCst) == container.checked_attachments {
            true => Ok(()),
            false => {
                Err(Error::ConnectionLost("the guest was attached anew during the save".into()))
            }
        }
    }

    /// After each new attachment, since anybody can restart a container.
    pub(super) async fn check_boot(&mut self) -> Result<()> {
        let container = self.container()?;
        if container.link.is_attached() && self.require_same_attachment().is_ok() {
            return Ok(());
        }
        let now = container.identify(false).await?;
        if let Some(before) = container.boot.clone().filter(|before| before.id != now.id) {
            let is_flushed = container.stopped_with == Some(FLUSHED);
            // If this owner has had the container all along, so has the machine. A runtime with a
            // kernel of its own shows another machine at every start.
            let has_rebooted = before.machine != now.machine && !container.was_watched;
            let mut new_roots = before.filled;
            new_roots.retain(|name| !now.filled.contains(name));
            if !is_flushed && self.is_expendable().await? {
                return self.give_up_container("its container was restarted".into()).await;
            } else if has_rebooted && !is_flushed {
                return self.set_aside().await;
            } else if !new_roots.is_empty() {
                return self.save_all_but(new_roots).await;
            }
        }
        self.trust_this_boot().await
    }

    /// Marks the container's filesystems, and records that they hold the scope's files.
    pub(super) async fn trust_this_boot(&mut self) -> Result<()> {
        let (fence, container) = (self.fence()?, self.container()?);
        let (attachments, boot) =
            (container.attachments.load(SeqCst), container.identify(true).await?);
        if container.boot.as_ref() != Some(&boot) {
            self.core
                .catalog
                .assign_container(&fence, &container.link.name, &container.facts, Some(&boot))
                .await?;
            self.note_dirty(Some(true));
        }
        if let Some(container) = &mut self.held.container {
            (container.boot, container.stopped_with) = (Some(boot), None);
            (container.checked_attachments, container.was_watched) = (attachments, true);
        }
        Ok(())
    }

    /// After a power cut, files that look whole may be empty, and files that had a receipt missing.
    async fn set_aside(&mut self) -> Result<()> {
        let (core, fence, name) = (self.core.clone(), self.fence()?, self.link()?.name.clone());
        tracing::warn!(scope = %self.scope, "the machine went down under this container, so its last snapshot stands");
        core.catalog.strand_container(&fence).await?;
        core.ports.close(&self.scope);
        self.held.container = None;
        let records = core.catalog.containers_of(&fence.scope_id).await?;
        let kept = match records.iter().find(|record| record.name == name) {
            Some(record) => super::rescue(&core, record).await,
            None => Ok(None),
        };
        Err(lost(match kept {
            Ok(Some(number)) => {
                format!("its machine went down, and what was left is the snapshot rescued-{number}")
            }
            Ok(None) => "its machine went down".into(),
            Err(error) => {
                format!("its machine went down, and what was left is still in {name} ({error})")
            }
        }))
    }

    /// Saves the filesystems that survived, with the head's in place of the `new_roots`.
    async fn save_all_but(&mut self, new_roots: Vec<String>) -> Result<()> {
        let (core, old) = (self.core.clone(), self.container()?);
        let has_new_system = new_roots.iter().any(|name| name.as_bytes() == SYSTEM_ROOT);
        let coverage = if has_new_system { Coverage::Workspace } else { old.facts.coverage };
        let facts = ContainerFacts { coverage, ..old.facts.clone() };
        // A second attachment, which is told to leave a new root out. It ends the first.
        let mut container = Container::new(&core, old.link.name.clone(), facts, self.template());
        (container.in_use, container.boot) = (true, old.boot.clone());
        (container.stopped_with, container.was_watched) = (old.stopped_with, old.was_watched);
        container.dirty = old.dirty;
        self.held.container = None;
        self.adopt(container);

        let Capture { content, written, .. } = self.capture_in_full(Origin::Turn).await?;
        let captured = content.root;
        let graft = move |_: &Bridge, reader: &mut Reader, _: &mut Writer, head: &Root| {
            let mut root = reader.root(captured)?;
            for name in new_roots.into_iter().map(String::into_bytes) {
                root.0.remove(&name);
                root.0.extend(head.0.get(&name).map(|saved| (name, saved.clone())));
            }
            Ok(root)
        };
        self.commit_tree(content, written, graft).await?;
        let new = if has_new_system { "root filesystem" } else { "/workspace" };
        self.give_up_container(format!(
            "its container came back with a new {new}, which is taken from the last snapshot"
        ))
        .await
    }
}

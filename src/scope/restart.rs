//! Finds out what a container's files are worth once it has been restarted.
//!
//! | Its filesystem | Then |
//! | --- | --- |
//! | Is intact | It is saved. |
//! | Is new, as gVisor's root is | That filesystem is taken from the head, and the other is saved. |
//! | Has lost power | The head stands, and what is there becomes a side snapshot. |
//!
//! One that was killed when nothing had run in it since its last save is simply replaced.

use futures_util::future::BoxFuture;
use holdover_guest::protocol::SYSTEM_ROOT;

use super::capture::Capture;
use super::{Container, Owner};
use crate::engine::{Status, Stop};
use crate::model::{Error, Origin, Result};
use crate::settings::Coverage;
use crate::store::catalog::{Boot, ContainerRecord};
use crate::store::snapshot::{Reader, Root, Writer};
use crate::support::runtime::Bridge;

impl Owner {
    /// Makes sure that the container runs, and has the files that it had. If not, the scope is left
    /// with no container, and the error says why.
    pub(super) fn revive(&mut self) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            match self.try_to_revive().await {
                // A connection that has only just broken still looks open.
                Err(error) if self.can_retry(&error) => self.try_to_revive().await,
                revived => revived,
            }
        })
    }

    async fn try_to_revive(&mut self) -> Result<()> {
        let container = self.slot.get_mut()?;
        // Before it is started, which would wipe its exit status.
        if !container.link.is_connected()
            && let Status::Stopped { how, reason } =
                self.core.engine.status(&container.link.name).await?
        {
            container.last_stop = Some(how);
            if !how.is_flushed() && self.is_expendable().await? {
                return self.give_up_container(reason).await;
            } else if how == Stop::PowerLost {
                return self.set_aside().await;
            }
        }
        let revived = self.slot.get_mut()?.revive(Some(&self.claim)).await;
        if let Err(Error::SandboxLost { removed: true, .. }) = &revived {
            if self.slot.get()?.facts.engine_id != self.core.engine.info().await?.id {
                return Err(Error::EngineUnavailable(
                    "the scope's container is on another engine, and may hold unsaved work; point DOCKER_HOST or KUBECONFIG at that engine, or give the work up with `holdover discard`".into(),
                ));
            }
            self.slot.forget_lost(&self.claim).await?;
        }
        revived?;
        self.check_boot().await
    }

    /// Spares the lifecycle a save that can only fail. Whatever goes wrong here, that save meets again.
    pub(super) async fn remove_if_stopped_and_expendable(&mut self) {
        let remove = async {
            let container = self.slot.get()?;
            if container.is_clean()
                && let Status::Stopped { how, .. } =
                    self.core.engine.status(&container.link.name).await?
                && !how.is_flushed()
                && self.is_expendable().await?
            {
                self.slot.forget_lost(&self.claim).await?;
            }
            Ok::<_, Error>(())
        };
        if let Err(error) = remove.await {
            tracing::debug!(%error, "could not look at a container that was left");
        }
    }

    /// Whether the store has all that the container had.
    async fn is_expendable(&mut self) -> Result<bool> {
        // Asked again, since the audit may find that the catalog had gone back in time.
        if !self.slot.get()?.is_clean() || self.audit().await? || !self.slot.get()?.is_clean() {
            return Ok(false);
        }
        self.stored.publish_if_behind(&mut self.claim).await.map(|()| true)
    }

    async fn give_up_container(&mut self, reason: String) -> Result<()> {
        self.slot.forget_lost(&self.claim).await.and(Err(Error::sandbox_removed(reason)))
    }

    /// Compares the guest's boot with the last that was checked, since anybody can restart a container.
    pub(super) async fn check_boot(&mut self) -> Result<()> {
        let container = self.slot.get()?;
        let guest = container.link.connection().await?;
        let now = Boot::from(&guest.identity);
        if container.seen_boot.as_ref() == Some(&now.id) {
            return Ok(());
        }
        if container.boot.is_none() && container.facts.coverage == Coverage::Filesystem {
            return self.check_unmarked(&now.id).await;
        } else if let Some(before) = container.boot.clone().filter(|before| before.id != now.id) {
            let is_flushed = container.last_stop.is_some_and(Stop::is_flushed);
            // A runtime with a kernel of its own shows another machine at every start. But the machine
            // has stayed up if this owner, or the engine, has had the container all along.
            let was_seen_all_along =
                container.seen_boot.is_some() && !self.core.engine.nature().restarts_by_itself;
            let has_rebooted = before.machine != now.machine
                && !was_seen_all_along
                && !(guest.identity.loses_root
                    && self.core.engine.has_stayed_up(&container.link.name).await?);
            let mut new_roots = before.filled;
            new_roots.retain(|name| !now.filled.contains(name));
            if !is_flushed && self.is_expendable().await? {
                return self.give_up_container("its container was restarted".into()).await;
            } else if has_rebooted && !is_flushed {
                return self.set_aside().await;
            } else if !new_roots.is_empty() {
                return self.save_all_but(new_roots, now.id).await;
            }
        }
        self.trust_boot(&now.id).await
    }

    /// A container from catalog format 1 has no marks, and has been restarted to get this guest. So it
    /// is marked and restarted once more, which shows whether its engine keeps a root.
    async fn check_unmarked(&mut self, boot: &str) -> Result<()> {
        let container = self.slot.get_mut()?;
        let mut new_roots = container.mark(boot).await?.filled;
        self.core.engine.reinstall_guest(&container.link.name).await?;
        // The old connection may not have noticed yet.
        drop(container.mark(boot).await);
        let now = container.revive(Some(&self.claim)).await?;
        new_roots.retain(|name| !now.filled.contains(name));
        if new_roots.is_empty() {
            self.trust_boot(&now.id).await
        } else {
            self.save_all_but(new_roots, now.id).await
        }
    }

    /// Marks the container's filesystems, and records that in this boot they hold the scope's files.
    pub(super) async fn trust_boot(&mut self, checked: &str) -> Result<()> {
        // The catalog may not have heard that the container is in use.
        if self.slot.get()?.dirty.is_none() {
            self.slot.record(&self.claim).await?;
        }
        let container = self.slot.get_mut()?;
        let boot = container.mark(checked).await?;
        if container.boot.as_ref() != Some(&boot) {
            let record =
                ContainerRecord { boot: Some(boot.clone()), ..container.record(&self.core) };
            self.core.catalog.assign_container(self.claim.fence()?, &record).await?;
            container.dirty = Some(true);
        }
        (container.seen_boot, container.boot, container.last_stop) =
            (Some(boot.id.clone()), Some(boot), None);
        Ok(())
    }

    /// After a power cut, files that look whole may be empty, and files that had a receipt missing.
    async fn set_aside(&mut self) -> Result<()> {
        let name = self.slot.link()?.name.clone();
        tracing::warn!(scope = %self.claim.scope, "the machine went down under this container, so its last snapshot stands");
        Err(Error::sandbox_removed(match self.strand_and_rescue().await? {
            Ok(Some(number)) => {
                format!("its machine went down, and what was left is the snapshot rescued-{number}")
            }
            Ok(None) => "its machine went down".into(),
            Err(error) => {
                format!("its machine went down, and what was left is still in {name} ({error})")
            }
        }))
    }

    /// Goes on without the container, and then tries to keep its files as a side snapshot. If only
    /// that fails, it is tried again at each collection.
    pub(super) async fn strand_and_rescue(&mut self) -> Result<Result<Option<u64>>> {
        let (core, name) = (&self.core, self.slot.link()?.name.clone());
        self.slot.note_dirty(None);
        core.catalog.strand_container(&self.claim.strict_fence()?).await?;
        core.ports.close(&self.claim.scope);
        self.slot.container = None;
        let rescue = async {
            let records = core.catalog.containers_of(self.claim.scope_id()?).await?;
            let Some(record) = records.iter().find(|record| record.name == name) else {
                return Ok(None);
            };
            super::rescue(core, record).await
        };
        Ok(rescue.await)
    }

    /// Saves the filesystems that survived into `boot`, with the head's in place of the `new_roots`.
    async fn save_all_but(&mut self, new_roots: Vec<String>, boot: String) -> Result<()> {
        // As before any save, and before any container goes.
        self.audit().await?;
        let (has_new_system, old) =
            (new_roots.iter().any(|name| name.as_bytes() == SYSTEM_ROOT), self.slot.get()?);
        if has_new_system {
            // A new connection, on which the guest is told to leave the root out.
            let mut record = old.record(&self.core);
            record.facts.coverage = Coverage::Workspace;
            let mut container = Container::recorded(&self.core, record, self.claim.template());
            (container.last_stop, container.seen_boot) = (old.last_stop, old.seen_boot.clone());
            self.slot.container = None;
            self.slot.adopt(&self.claim, container)?;
            self.slot.get_mut()?.revive(Some(&self.claim)).await?;
        }
        let Capture { content, written, .. } =
            self.capture_in_full(Origin::Turn, Some(boot)).await?;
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
        // An earlier try may have got only as far as the catalog.
        self.stored.publish_if_behind(&mut self.claim).await?;
        let new = if has_new_system { "root filesystem" } else { "/workspace" };
        self.give_up_container(format!(
            "its container came back with a new {new}, which is taken from the last snapshot"
        ))
        .await
    }
}

//! Gives the scope a new head: first in the catalog, and then in the store's records.

use holdover_actors::Notice;

use super::pinned::Pinned;
use super::{Owner, image_cache, reconcile};
use crate::model::{Error, Origin, Result};
use crate::settings::SeedScope;
use crate::store::catalog::{Cause, ContainerState, NewSnapshot, SnapshotRecord};
use crate::store::snapshot::{self, Access, ImagePaths, Reader, Root, Writer, Written};
use crate::support::runtime::Bridge;

impl Owner {
    /// Moves the head to a snapshot whose new packs are durable.
    pub(super) async fn commit(
        &mut self,
        content: NewSnapshot,
        written: Written,
        cause: Cause,
    ) -> Result<SnapshotRecord> {
        // The fence cannot show that a catalog was already behind when the scope was claimed.
        if self.claim.is_unreconciled {
            self.require_current().await?;
        }
        let is_a_leases =
            matches!(content.origin, Origin::Turn | Origin::Checkpoint | Origin::Autosave);
        let content = NewSnapshot { label: self.label.clone().filter(|_| is_a_leases), ..content };
        let Self { claim, slot, stored, .. } = self;
        slot.take_over(claim).await?;
        slot.note_dirty(None);
        let outdated = slot.container.take_if(|_| cause == Cause::RolledBack);
        let advanced = stored.advance(claim, content, written, &cause).await;
        match outdated {
            Some(mut container) if advanced.is_ok() => {
                container.state = ContainerState::Empty;
                slot.container = Some(container);
            }
            // The commit may yet be on the disk. A new claim finds out what the container is.
            Some(_) => (claim.notices)(Notice::Deposed),
            None => {}
        }
        let (snapshot, packs) = advanced?;
        slot.note_dirty(Some(cause == Cause::Saved { is_final: false }));
        let container = slot.in_use().map(|container| container.link.name.clone());
        let published = match cause {
            // Only a whole record names a source.
            Cause::Forked(_) => stored.publish(claim).await,
            _ => stored.publish_commit(claim, snapshot.clone(), packs, container).await,
        };
        self.core.pool.note_commit(&self.claim.settings, &self.claim.scope);
        self.confirm_head(&snapshot, published).await.map(|()| snapshot)
    }

    /// Follows the writing of the head's record. A failover may have lost the commit by then, and
    /// others may have gone on without that record.
    pub(super) async fn confirm_head(
        &mut self,
        ours: &SnapshotRecord,
        published: Result<()>,
    ) -> Result<()> {
        let confirm = async {
            published?;
            if self.claim.can_lapse() {
                if self.claim.tenure().check().is_err() {
                    // A later owner may have come and gone, and be known only to the store.
                    reconcile::reconcile_id(&self.core, self.claim.scope_id()?).await?;
                }
                self.require_current().await?;
                let is_ours = |head: &SnapshotRecord| {
                    (head.number, head.content.root) == (ours.number, ours.content.root)
                };
                self.stored.head(&self.claim).await?.filter(is_ours).ok_or(Error::OwnershipLost)?;
            }
            Ok(())
        };
        let confirmed = confirm.await;
        if let Err(Error::OwnershipLost) = confirmed {
            // The container may now have the only copy.
            self.stored.forget();
            self.slot.note_dirty(None);
        }
        confirmed
    }

    /// Commits the tree that `make` gives from the head's, with the rest of its description from
    /// `content`. The tree may use the packs that are `written` already.
    pub(super) async fn commit_tree(
        &mut self,
        content: NewSnapshot,
        mut written: Written,
        make: impl FnOnce(&Bridge, &mut Reader, &mut Writer, &Root) -> Result<Root> + Send + 'static,
    ) -> Result<SnapshotRecord> {
        let head = self.stored.head(&self.claim).await?.map(|head| head.content.root);
        let mut index = self.stored.objects(&self.claim).await?;
        let space = index.space.clone();
        written.add_to(&mut index);
        let image = match &content.image {
            Some(image) => image_cache::read_paths(&self.core, &image.id).await?,
            None => Vec::new(),
        };
        let write = move |bridge: &Bridge| {
            let mut reader = Reader::new(&index, bridge, Access::Sparse);
            // A damaged head is one reason for a rollback.
            let head = match head.map(|root| reader.root(root)).transpose() {
                Err(Error::Corrupt(_)) if content.origin == Origin::Rollback => None,
                head => head?,
            };
            let head = head.unwrap_or_default();
            let ((root, id), added) = Writer::with(&index, bridge, |writer| {
                let root = make(bridge, &mut reader, writer, &head)?;
                writer.put_root(&root).map(|id| (root, id))
            })?;
            drop(reader);
            added.add_to(&mut index);
            let mut reader = Reader::new(&index, bridge, Access::Sparse);
            let changed_files = match snapshot::count_changes(
                &mut reader,
                &head,
                &root,
                &ImagePaths::parse(&image),
            ) {
                Err(Error::Corrupt(_)) => root.totals().files,
                count => count?,
            };
            Ok((NewSnapshot { root: id, totals: root.totals(), changed_files, ..content }, added))
        };
        match self.core.io.blocking(write).await {
            Ok((content, added)) => {
                written.append(added);
                let is_same = |head: &SnapshotRecord| head.content.root == content.root;
                if content.origin == Origin::Turn
                    && written.packs.is_empty()
                    && let Some(head) = self.stored.head(&self.claim).await?.filter(is_same)
                {
                    return Ok(head);
                }
                let is_rollback = content.origin == Origin::Rollback;
                let cause = if is_rollback { Cause::RolledBack } else { Cause::FINAL_SAVE };
                self.commit(content, written, cause).await
            }
            Err(error) => {
                // A pack that was missing may be put back before the next try.
                self.stored.forget_objects();
                written.discard(&space).await;
                Err(error)
            }
        }
    }

    /// `None` for the seed itself, which has to start from nothing.
    pub(super) async fn pin_seed(&self, seed: &SeedScope) -> Result<Option<Pinned>> {
        match seed.scope == self.claim.scope.name() {
            true => Ok(None),
            false => Pinned::of_seed(&self.core, seed, self.claim.scope.tenant()).await.map(Some),
        }
    }

    pub(super) async fn seed_from(&mut self, seed: &SeedScope, template: &str) -> Result<()> {
        let Some(pinned) = self.pin_seed(seed).await? else { return Ok(()) };
        let seeded = self.rest_on(&pinned, template, Origin::Seed).await;
        pinned.pin.close().await;
        seeded.map(drop)
    }
}

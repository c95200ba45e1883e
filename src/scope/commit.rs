//! Gives the scope a new head: first in the catalog, and then in the store's records.

use holdover_actors::Scope;

use super::pinned::Pinned;
use super::{Owner, image_cache, reconcile};
use crate::model::{Error, Origin, Result, SnapshotRef};
use crate::settings::SeedScope;
use crate::store::catalog::{NewSnapshot, SnapshotRecord};
use crate::store::snapshot::{self, Access, ImagePaths, Index, Reader, Root, Writer, Written};
use crate::support::runtime::Bridge;

impl Owner {
    /// Moves the head to a snapshot whose new packs are durable. With `is_final`, nothing in the
    /// scope's container writes any more.
    pub(super) async fn commit(
        &mut self,
        content: NewSnapshot,
        written: Written,
        is_final: bool,
    ) -> Result<SnapshotRecord> {
        // The fence cannot show that a catalog was already behind when the scope was claimed.
        if self.claim.is_unreconciled {
            self.require_current().await?;
        }
        let Self { claim, slot, stored, .. } = self;
        slot.take_over(claim).await?;
        slot.note_dirty(None);
        let (snapshot, packs) = stored.advance(claim, content, written, is_final).await?;
        slot.note_dirty(Some(!is_final));
        let container = slot.in_use().map(|container| container.link.name.clone());
        let published = stored.publish_commit(claim, snapshot.clone(), packs, container).await;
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

    /// Copies another scope's snapshot into this one, as its head.
    pub(super) async fn copy_in(
        &mut self,
        source: &Pinned,
        template: &str,
        origin: Origin,
    ) -> Result<SnapshotRecord> {
        self.claim.ensure_record(template).await?;
        let (space, index) = self.stored.objects(&self.claim).await?;
        let (from, content) = (source.pin.objects().await?, source.snapshot.content.clone());
        let copy = move |bridge: &_| {
            let mut reader = Reader::new(&from.0, &from.1, bridge, Access::Bulk);
            Writer::with(&space, &index, bridge, |writer| {
                snapshot::copy(&mut reader, writer, content.root)
            })
        };
        let ((), written) = self.core.io.blocking(copy).await?;
        let content = NewSnapshot { origin, changed_files: content.totals.files, ..content };
        self.commit(content, written, true).await
    }

    /// Commits the tree that `make` gives from the head's, with the rest of its description from
    /// `content`. The tree may use the packs that are `written` already.
    pub(super) async fn commit_tree(
        &mut self,
        content: NewSnapshot,
        mut written: Written,
        make: impl FnOnce(&Bridge, &mut Reader, &mut Writer, &Root) -> Result<Root> + Send + 'static,
    ) -> Result<SnapshotRecord> {
        let (head, (space, index)) = (
            self.stored.head(&self.claim).await?.map(|head| head.content.root),
            self.stored.objects(&self.claim).await?,
        );
        let (mut index, from) = (Index::clone(&index), space.clone());
        written.add_to(&mut index);
        let image = match &content.image {
            Some(image) => image_cache::read_paths(&self.core, &image.id).await?,
            None => Vec::new(),
        };
        let write = move |bridge: &Bridge| {
            let mut reader = Reader::new(&from, &index, bridge, Access::Bulk);
            // A damaged head is one reason for a rollback.
            let head = match head.map(|root| reader.root(root)).transpose() {
                Err(Error::Corrupt(_)) if content.origin == Origin::Rollback => None,
                head => head?,
            };
            let head = head.unwrap_or_default();
            let ((root, id), added) = Writer::with(&from, &index, bridge, |writer| {
                let root = make(bridge, &mut reader, writer, &head)?;
                writer.put_root(&root).map(|id| (root, id))
            })?;
            drop(reader);
            added.add_to(&mut index);
            let mut reader = Reader::new(&from, &index, bridge, Access::Sparse);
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
                self.commit(content, written, true).await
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
        let source = Scope::new(&seed.scope).in_tenant(self.claim.scope.tenant());
        if source == self.claim.scope {
            return Ok(None);
        }
        let snapshot = seed.snapshot.as_deref().map_or(Ok(SnapshotRef::Latest), str::parse)?;
        Pinned::open(&self.core, &source, &snapshot).await.map(Some).map_err(|error| match error {
            Error::ScopeNotFound(_) | Error::SnapshotNotFound(_) => {
                Error::Setup(format!("`seed_scope`: {error}"))
            }
            other => other,
        })
    }

    pub(super) async fn seed_from(&mut self, seed: &SeedScope, template: &str) -> Result<()> {
        let Some(pinned) = self.pin_seed(seed).await? else { return Ok(()) };
        let copied = self.copy_in(&pinned, template, Origin::Seed).await;
        pinned.pin.close().await;
        copied.map(drop)
    }
}

//! The owner's view of its scope's snapshots, and the commit that adds one.

use std::sync::Arc;

use holdover_actors::Scope;

use super::Owner;
use crate::model::{Error, Origin, Result, SnapshotRef};
use crate::scope::image_cache;
use crate::scope::pinned::Pinned;
use crate::settings::SeedScope;
use crate::store::catalog::{NewSnapshot, Record, SnapshotRecord};
use crate::store::records;
use crate::store::snapshot::{
    self, Access, ImagePaths, Index, PackRecord, Reader, Root, Space, Writer, Written,
};
use crate::support::runtime::Bridge;

/// A cache of the catalog and of the packs' tables. It is emptied before each change and filled
/// after it, so a change that is cut short leaves nothing stale.
#[derive(Default)]
pub(super) struct Stored {
    head: Option<Option<SnapshotRecord>>,
    index: Option<Arc<Index>>,
    /// Stored data is known to be damaged, so the next save must rely on none of it.
    pub suspect: bool,
    pub has_committed: bool,
    /// The packs of a commit that reported failure.
    doubtful: Vec<String>,
    /// The latest revision of which the store is known to have a record.
    pub published: u64,
    /// How many of the scope's files the saves since the last listing have paid for listing.
    pub listing_credit: usize,
}

impl Stored {
    /// The head as the owner last knew it, without asking the catalog.
    pub fn known_head(&self) -> Option<Option<&SnapshotRecord>> {
        self.head.as_ref().map(Option::as_ref)
    }
}

impl Owner {
    pub async fn head(&mut self) -> Result<Option<SnapshotRecord>> {
        if let (None, Some(record)) = (&self.held.stored.head, &self.held.record) {
            self.held.stored.head = Some(self.core.catalog.head(&record.fence.scope_id).await?);
        }
        Ok(self.held.stored.head.clone().flatten())
    }

    pub async fn objects(&mut self) -> Result<(Space, Arc<Index>)> {
        let space = self.core.store.space(&self.fence()?.scope_id);
        let stored = &mut self.held.stored;
        if stored.index.is_none() {
            let index =
                Index::load(&space, self.core.catalog.packs(&space.scope_id).await?).await?;
            stored.suspect |= index.has_new_damage;
            stored.index = Some(Arc::new(index));
        }
        Ok((space, stored.index.clone().unwrap_or_default()))
    }

    /// Takes in the packs that a rescue has added.
    pub(super) async fn refresh_objects(&mut self) -> Result<()> {
        let Some(index) = self.held.stored.index.clone() else { return Ok(()) };
        if self.core.catalog.packs(&self.fence()?.scope_id).await? != index.packs {
            // First, since it compares the catalog with what was known.
            self.head_is_suspect().await?;
            self.forget_objects();
        }
        Ok(())
    }

    pub fn set_revision(&mut self, revision: u64) {
        self.held.record.iter_mut().for_each(|record| record.fence.revision = revision);
    }

    /// Writes a whole record of the scope to the store, and gives its revision.
    pub async fn publish(&mut self) -> Result<u64> {
        let space = self.core.store.space(&self.fence()?.scope_id);
        let revision = records::publish(&self.core.catalog, &space).await?;
        self.held.stored.published = revision;
        self.set_revision(revision);
        Ok(revision)
    }

    pub async fn publish_if_behind(&mut self) -> Result<()> {
        if self.held.stored.published < self.fence()?.revision.max(1)
            && self.head().await?.is_some()
        {
            self.publish().await?;
        }
        Ok(())
    }

    /// Writes the record of the commit that has just made the owner's latest revision.
    async fn publish_commit(
        &mut self,
        snapshot: SnapshotRecord,
        packs: Vec<PackRecord>,
    ) -> Result<()> {
        let (owner, published) = (self.record()?, self.held.stored.published);
        let (space, revision) =
            (self.core.store.space(&owner.fence.scope_id), owner.fence.revision);
        if published == 0 || published + 1 != revision {
            return self.publish().await.map(drop);
        }
        let container = self.container_in_use();
        let record = Record {
            store_id: self.core.catalog.store_id.clone(),
            tenant: self.scope.tenant().into(),
            name: self.scope.name().into(),
            template: owner.template.clone(),
            epoch: owner.fence.epoch,
            revision,
            head: snapshot.number,
            used_at: snapshot.created_at,
            container: container.map(|container| container.link.name.clone()),
            is_whole: false,
            snapshots: vec![snapshot],
            packs,
            services: Vec::new(),
        };
        records::write(&space, record).await?;
        self.held.stored.published = revision;
        Ok(())
    }

    /// To be called before packs are removed.
    pub fn forget_objects(&mut self) {
        self.held.stored.index = None;
    }

    /// Makes the next save store every file afresh, and no later one rely on what is stored now.
    pub async fn distrust_store(&mut self) -> Result<()> {
        (self.held.stored.suspect, self.held.stored.index) = (true, None);
        self.core.catalog.distrust_packs(&self.fence()?.scope_id).await
    }

    /// Whether the head may rest on damaged data, as a `verify` in any process can find out.
    pub async fn head_is_suspect(&mut self) -> Result<bool> {
        let distrusted = self.core.catalog.count_distrusted_packs(&self.fence()?.scope_id).await?;
        if distrusted > 0 && !self.held.stored.suspect {
            let (_, index) = self.objects().await?;
            if distrusted > index.packs.iter().filter(|pack| !pack.trusted).count() {
                // What was saved since may share blocks with the damaged packs.
                self.distrust_store().await?;
            } else if let Some(head) = self.head().await? {
                self.held.stored.suspect |= !index.can_rely_on(head.content.root);
            }
        }
        Ok(self.held.stored.suspect)
    }

    /// Deletes what a failed commit did not record, so that its retries cannot fill the store.
    pub(super) async fn take_back_doubtful_packs(&mut self) -> Result<()> {
        let (space, index) = self.objects().await?;
        while let Some(pack) = self.held.stored.doubtful.last() {
            if index.packs.iter().all(|recorded| recorded.id != *pack) {
                space.delete_file(&Space::file_name(pack)).await?;
            }
            self.held.stored.doubtful.pop();
        }
        Ok(())
    }

    /// Moves the head to a snapshot whose new packs are durable. With `is_final`, nothing in the
    /// scope's container writes any more.
    pub async fn commit(
        &mut self,
        content: NewSnapshot,
        written: Written,
        is_final: bool,
    ) -> Result<SnapshotRecord> {
        self.take_over().await?;
        let (fence, after) = (self.fence()?, self.head().await?.map_or(0, |head| head.number));
        self.note_dirty(None);
        let (catalog, stored) = (&self.core.catalog, &mut self.held.stored);
        let mut index = stored.index.take();
        stored.head = None;
        match catalog
            .commit(
                &fence,
                after,
                NewSnapshot { bytes_written: written.bytes(), ..content },
                &written.packs,
                is_final,
            )
            .await
        {
            Ok((record, revision)) => {
                if let Some(index) = &mut index {
                    written.add_to(Arc::make_mut(index));
                }
                (stored.head, stored.index, stored.has_committed) =
                    (Some(Some(record.clone())), index, true);
                self.set_revision(revision);
                self.note_dirty(Some(!is_final));
                self.publish_commit(record.clone(), written.packs).await?;
                // After a long pause, a failover may have lost the commit and given the scope away.
                if self.tenure().check().is_err() {
                    self.require_current().await?;
                }
                Ok(record)
            }
            // The scope may have been deleted, and then no collection would ever find them.
            Err(Error::OwnershipLost) => {
                written.discard(&self.core.store.space(&fence.scope_id)).await;
                Err(Error::OwnershipLost)
            }
            // The packs stay: a commit that reported failure may yet turn out to be on the disk.
            Err(error) => {
                stored.doubtful.extend(written.packs.into_iter().map(|pack| pack.id));
                self.held.untidy = true;
                Err(error)
            }
        }
    }

    /// Copies another scope's snapshot into this one, as its head.
    pub async fn copy_in(
        &mut self,
        source: &Pinned,
        template: &str,
        origin: Origin,
    ) -> Result<SnapshotRecord> {
        self.ensure_record(template).await?;
        let (space, index) = self.objects().await?;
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
    pub async fn commit_tree(
        &mut self,
        content: NewSnapshot,
        mut written: Written,
        make: impl FnOnce(&Bridge, &mut Reader, &mut Writer, &Root) -> Result<Root> + Send + 'static,
    ) -> Result<SnapshotRecord> {
        let (head, (space, index)) =
            (self.head().await?.map(|head| head.content.root), self.objects().await?);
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
                    && let Some(head) = self.head().await?.filter(is_same)
                {
                    return Ok(head);
                }
                self.commit(content, written, true).await
            }
            Err(error) => {
                written.discard(&space).await;
                Err(error)
            }
        }
    }

    /// `None` for the seed itself, which has to start from nothing.
    pub(super) async fn pin_seed(&self, seed: &SeedScope) -> Result<Option<Pinned>> {
        let source = Scope::new(&seed.scope).in_tenant(self.scope.tenant());
        if source == self.scope {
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

//! The owner's view of its scope's snapshots, and the commit that adds one.

use std::sync::Arc;

use super::Owner;
use crate::catalog::{NewSnapshot, SnapshotRecord};
use crate::history::Pinned;
use crate::snapshot::{self, Access, Index, Reader, Space, Writer, Written};
use crate::{Error, Origin, Result, Scope, SeedScope, SnapshotRef};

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
            stored.suspect |= !index.damage.is_empty();
            stored.index = Some(Arc::new(index));
        }
        Ok((space, stored.index.clone().unwrap_or_default()))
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

    /// Moves the head to a snapshot whose new packs are durable.
    pub async fn commit(
        &mut self,
        content: NewSnapshot,
        written: Written,
    ) -> Result<SnapshotRecord> {
        self.take_over().await?;
        let (fence, after) = (self.fence()?, self.head().await?.map_or(0, |head| head.number));
        let (catalog, stored) = (&self.core.catalog, &mut self.held.stored);
        let mut index = stored.index.take();
        stored.head = None;
        match catalog
            .commit(
                &fence,
                after,
                NewSnapshot { bytes_written: written.bytes(), ..content },
                &written.packs,
            )
            .await
        {
            Ok(record) => {
                if let Some(index) = &mut index {
                    written.add_to(Arc::make_mut(index));
                }
                (stored.head, stored.index, stored.has_committed) =
                    (Some(Some(record.clone())), index, true);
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
        self.commit(NewSnapshot { origin, changed_files: content.totals.files, ..content }, written)
            .await
    }

    pub(super) async fn seed_from(&mut self, seed: &SeedScope, template: &str) -> Result<()> {
        let source = Scope::new(&seed.scope).in_tenant(self.scope.tenant());
        // The seed itself has to start from nothing.
        if source == self.scope {
            return Ok(());
        }
        let snapshot = seed.snapshot.as_deref().map_or(Ok(SnapshotRef::Latest), str::parse)?;
        let pinned =
            Pinned::open(&self.core, &source, &snapshot).await.map_err(|error| match error {
                Error::ScopeNotFound(_) | Error::SnapshotNotFound(_) => {
                    Error::Setup(format!("`seed_scope`: {error}"))
                }
                other => other,
            })?;
        let copied = self.copy_in(&pinned, template, Origin::Seed).await;
        pinned.pin.close().await;
        copied.map(drop)
    }
}

//! The owner's view of its scope's snapshots and packs, and of the store's records of them.

use std::sync::Arc;

use super::claim::Claim;
use super::forks;
use crate::model::{Error, Result};
use crate::store::catalog::{Cause, NewSnapshot, Record, SnapshotRecord, is_hidden};
use crate::store::records;
use crate::store::snapshot::{Index, PackRecord, Space, Written};

/// A cache of the catalog and of the packs' tables. It is emptied before each change and filled
/// after it, so a change that is cut short leaves nothing stale.
#[derive(Default)]
pub struct Stored {
    head: Option<Option<SnapshotRecord>>,
    index: Option<Arc<Index>>,
    /// Stored data is known to be damaged, so the next save must rely on none of it.
    pub is_suspect: bool,
    pub has_committed: bool,
    /// Whether a save may have been cut short, and left packs that nothing needs.
    pub is_untidy: bool,
    /// Whether a collection has begun to delete, and not come to its end.
    pub is_half_collected: bool,
    /// The packs of a commit that reported failure.
    doubtful: Vec<String>,
    /// The latest revision of which the store is known to have a record.
    pub published: u64,
    /// How many store objects the next listing may cover. Each save adds to it.
    pub listing_credit: usize,
}

impl Stored {
    /// The head as the owner last knew it, without asking the catalog.
    pub fn known_head(&self) -> Option<Option<&SnapshotRecord>> {
        self.head.as_ref().map(Option::as_ref)
    }

    pub async fn head(&mut self, claim: &Claim) -> Result<Option<SnapshotRecord>> {
        if let (None, Ok(fence)) = (&self.head, claim.fence()) {
            self.head = Some(claim.core.catalog.head_as(fence).await?);
        }
        Ok(self.head.clone().flatten())
    }

    pub async fn objects(&mut self, claim: &Claim) -> Result<Arc<Index>> {
        let index = match self.index.clone() {
            Some(index) => index,
            None => {
                // By the head, the owner sees when the catalog has moved on from these packs.
                self.head(claim).await?;
                let space = claim.space()?;
                let base = forks::base_of(&claim.core, &space).await?;
                let packs = claim.core.catalog.packs_as(claim.fence()?).await?;
                self.index.insert(Arc::new(Index::load(space, packs, base).await?)).clone()
            }
        };
        self.is_suspect |= index.take_new_damage();
        Ok(index)
    }

    /// Takes in the packs that a rescue has added.
    pub async fn refresh_objects(&mut self, claim: &Claim) -> Result<()> {
        if let Some(index) = self.index.clone()
            && claim.core.catalog.packs(claim.scope_id()?).await? != index.packs
        {
            // First, since it compares the catalog with what was known.
            self.head_is_suspect(claim).await?;
            self.forget_objects();
        }
        Ok(())
    }

    /// To be called before packs are removed.
    pub fn forget_objects(&mut self) {
        self.index = None;
    }

    /// Forgets all that came from the catalog.
    pub fn forget(&mut self) {
        let Self { is_untidy, is_half_collected, .. } = *self;
        *self = Self { is_untidy, is_half_collected, ..Self::default() };
    }

    /// Writes a whole record of the scope to the store.
    pub async fn publish(&mut self, claim: &mut Claim) -> Result<()> {
        let record =
            claim.core.catalog.describe_as(claim.fence()?, claim.first_revision()?).await?;
        // A catalog that went back may have reached the owner's revision again, by other changes.
        if self.known_head().flatten().is_some_and(|head| head.number != record.head) {
            return Err(Error::OwnershipLost);
        }
        let revision = record.revision;
        records::replace_all(&claim.space()?, record).await?;
        self.published = revision;
        claim.set_revision(revision);
        Ok(())
    }

    /// Whether the store lacks a record of the owner's latest revision.
    pub fn is_behind(&self, claim: &Claim) -> Result<bool> {
        Ok(self.published < claim.fence()?.revision.max(claim.first_revision()?))
    }

    pub async fn publish_if_behind(&mut self, claim: &mut Claim) -> Result<()> {
        if self.is_behind(claim)? && (is_hidden(&claim.scope) || self.head(claim).await?.is_some())
        {
            self.publish(claim).await?;
        }
        Ok(())
    }

    /// Writes the record of the commit that has just made the owner's latest revision.
    pub async fn publish_commit(
        &mut self,
        claim: &mut Claim,
        snapshot: SnapshotRecord,
        packs: Vec<PackRecord>,
        container: Option<String>,
    ) -> Result<()> {
        let (owner, revision) = (claim.record()?, claim.fence()?.revision);
        if self.published < claim.first_revision()? || self.published + 1 != revision {
            return self.publish(claim).await;
        }
        let record = Record {
            store_id: claim.core.catalog.store_id.clone(),
            tenant: claim.scope.tenant().into(),
            name: claim.scope.name().into(),
            template: owner.template.clone(),
            epoch: owner.fence.epoch,
            revision,
            head: snapshot.number,
            used_at: snapshot.created_at,
            container,
            is_whole: false,
            snapshots: vec![snapshot],
            packs,
            services: Vec::new(),
            source: None,
        };
        records::write(&claim.space()?, record).await?;
        self.published = revision;
        Ok(())
    }

    /// Makes the next save store every file afresh, and no later one rely on what is stored now.
    pub async fn distrust(&mut self, claim: &Claim) -> Result<()> {
        (self.is_suspect, self.index) = (true, None);
        claim.core.catalog.distrust_packs(claim.scope_id()?).await
    }

    /// Whether the head may rest on damaged data, as a `verify` in any process can find out.
    pub async fn head_is_suspect(&mut self, claim: &Claim) -> Result<bool> {
        let distrusted = claim.core.catalog.count_distrusted_packs(claim.scope_id()?).await?;
        if distrusted > 0 && !self.is_suspect {
            let index = self.objects(claim).await?;
            let trusted = index.packs.iter().map(|pack| pack.trusted);
            let trusted = trusted.chain(index.base.as_ref().map(|base| base.trusted));
            if distrusted > trusted.filter(|is_trusted| !is_trusted).count() {
                // What was saved since may share blocks with the damaged packs.
                self.distrust(claim).await?;
            } else if let Some(head) = self.head(claim).await? {
                self.is_suspect |= !index.is_trusted(head.content.root).await?;
            }
        }
        Ok(self.is_suspect)
    }

    /// Deletes what a failed commit did not record, so that its retries cannot fill the store.
    pub async fn delete_doubtful_packs(&mut self, claim: &Claim) -> Result<()> {
        let index = self.objects(claim).await?;
        while let Some(pack) = self.doubtful.last() {
            if index.packs.iter().all(|recorded| recorded.id != *pack) {
                index.space.delete_file(&Space::file_name(pack)).await?;
            }
            self.doubtful.pop();
        }
        Ok(())
    }

    /// Moves the catalog's head to a snapshot whose new packs are durable.
    pub async fn advance(
        &mut self,
        claim: &mut Claim,
        content: NewSnapshot,
        written: Written,
        cause: &Cause,
    ) -> Result<(SnapshotRecord, Vec<PackRecord>)> {
        let after = self.head(claim).await?.map_or(0, |head| head.number);
        let (mut index, content) =
            (self.index.take(), NewSnapshot { bytes_written: written.bytes(), ..content });
        self.head = None;
        let empties_container = *cause == Cause::RolledBack;
        let fence = if empties_container { claim.strict_fence()? } else { claim.fence()?.clone() };
        match claim.core.catalog.commit(&fence, after, content, &written.packs, cause).await {
            Ok((record, revision)) => {
                index.iter_mut().for_each(|index| written.add_to(index));
                (self.head, self.index, self.has_committed) =
                    (Some(Some(record.clone())), index, true);
                claim.set_revision(revision);
                Ok((record, written.packs))
            }
            // The scope may have been deleted, and then no collection would ever find them.
            Err(Error::OwnershipLost) => {
                written.discard(&claim.space()?).await;
                Err(Error::OwnershipLost)
            }
            // The packs stay: a commit that reported failure may yet turn out to be on the disk.
            Err(error) => {
                self.doubtful.extend(written.packs.into_iter().map(|pack| pack.id));
                self.is_untidy = true;
                Err(error)
            }
        }
    }
}

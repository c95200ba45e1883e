//! Makes sure that the catalog and the store are the ones that the owner has been writing to, and
//! still have all that it wrote. Nothing gets a receipt, and no container goes, before that.

use holdover_actors::Notice;

use super::Owner;
use super::claim::Claim;
use super::stored::Stored;
use crate::model::{Error, Result};
use crate::scope::reconcile;
use crate::store::catalog::Standing;
use crate::store::records;
use crate::store::snapshot::{Index, Space};

/// How many store objects a save may list on average: in a folder, and in any other store. A scope
/// with more is listed at only some of its saves.
const LISTED_PER_SAVE: [usize; 2] = [512, 64];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Depth {
    /// At least the head's record, and every pack if that is cheap or due.
    Save,
    EveryPack,
}

/// What the store has of a scope.
pub(super) struct Findings {
    /// The revision that its records reach.
    published: u64,
    /// A pack that is relied on, and that is missing or cut short.
    damaged: Option<String>,
}

/// `None` unless the latest record that the owner knows of is there, and is the latest.
async fn probe(space: &Space, published: u64) -> Result<Option<Findings>> {
    let (ours, later) =
        tokio::try_join!(records::exists(space, published), records::exists(space, published + 1))?;
    Ok((ours && !later).then_some(Findings { published, damaged: None }))
}

async fn list(space: &Space, index: &Index) -> Result<Findings> {
    let files = space.files().await?;
    let mut damaged = space.lost_pack(&files, &index.packs);
    if damaged.is_none() {
        damaged = index.base_damage().await?;
    }
    if damaged.is_some() {
        space.store.require_marker().await?;
    }
    Ok(Findings { published: records::newest(&files), damaged })
}

impl Stored {
    /// Gives a check of the store that can run beside a capture. Its findings go to [`Owner::end_audit`].
    pub async fn begin_audit(
        &mut self,
        claim: &Claim,
        depth: Depth,
    ) -> Result<impl Future<Output = Result<Findings>> + use<>> {
        let index = self.objects(claim).await?;
        let space = index.space.clone();
        let is_remote = !space.store.is_local();
        self.listing_credit += LISTED_PER_SAVE[usize::from(is_remote)];
        // About one record goes with each pack.
        let objects = (index.packs.len() + index.borrowed().len()) * 2;
        let lists = depth == Depth::EveryPack || self.listing_credit >= objects;
        if lists {
            self.listing_credit = 0;
        }
        let published = self.published;
        Ok(async move {
            let quick = if lists { None } else { probe(&space, published).await? };
            match quick {
                Some(findings) => Ok(findings),
                None => list(&space, &index).await,
            }
        })
    }
}

impl Owner {
    /// Fails unless this is still the scope's owner. A catalog that has gone back in time and
    /// forgotten that is brought up to date.
    pub(super) async fn require_current(&mut self) -> Result<()> {
        let checked = self.check_catalog().await;
        if let Err(Error::OwnershipLost) = checked {
            (self.claim.notices)(Notice::Deposed);
        }
        checked
    }

    /// The same, but only if the claim may have been made in a catalog that had gone back.
    pub(super) async fn require_compared(&mut self) -> Result<()> {
        match self.claim.is_unreconciled && self.claim.may_be_behind {
            true => self.require_current().await,
            false => Ok(()),
        }
    }

    async fn check_catalog(&mut self) -> Result<()> {
        let core = self.core.clone();
        if self.claim.is_unreconciled {
            let head = self.stored.head(&self.claim).await?.map_or(0, |head| head.number);
            let reconciled = reconcile::reconcile(&core, &self.claim.scope).await?;
            let standing = match core.catalog.scope_id(&self.claim.scope).await? {
                Some(scope_id) => core.catalog.standing(&scope_id).await?,
                None => None,
            };
            let claimed = standing
                .as_ref()
                .map(|now| &now.fence)
                .filter(|now| self.claim.scope_id().is_ok_and(|ours| ours == now.scope_id));
            // The claim may have been made in an outdated catalog, and must then be made again.
            if reconciled.has_changed
                || claimed.map_or(0, |now| now.revision) < reconciled.published
                || standing.is_some_and(|now| now.head != head || !self.has_container_of(&now))
            {
                return Err(Error::OwnershipLost);
            }
            (self.claim.is_unreconciled, self.stored.published) = (false, reconciled.published);
            core.compared.add(&self.claim.scope);
        }
        let Ok(ours) = self.claim.fence().cloned() else { return Ok(()) };
        let revision = match core.catalog.standing(&ours.scope_id).await? {
            Some(now) if now.fence.epoch > ours.epoch => return Err(Error::OwnershipLost),
            Some(now)
                if now.fence.epoch == ours.epoch
                    && now.fence.revision >= ours.revision
                    && self
                        .stored
                        .known_head()
                        .is_none_or(|head| head.map_or(0, |head| head.number) == now.head)
                    && self.has_container_of(&now) =>
            {
                now.fence.revision
            }
            _ => self.reinstate().await?,
        };
        self.claim.set_revision(revision);
        Ok(())
    }

    fn has_container_of(&self, standing: &Standing) -> bool {
        let ours = self.slot.in_use();
        ours.is_none_or(|ours| standing.container.as_ref() == Some(&ours.link.name))
    }

    /// Gives the scope's revision afterwards.
    async fn reinstate(&mut self) -> Result<u64> {
        let (core, record) = (self.core.clone(), self.claim.record()?.clone());
        let scope_id = &record.fence.scope_id;
        if reconcile::reconcile_id(&core, scope_id).await?.is_erased {
            return Err(Error::OwnershipLost);
        } else if let Some(ours) = self.stored.known_head()
            && let Some(now) = core.catalog.head(scope_id).await?
            && ours.is_none_or(|ours| {
                now.number >= ours.number && now.content.root != ours.content.root
            })
        {
            // Another owner has committed meanwhile, so this container's files are out of date.
            return Err(Error::OwnershipLost);
        }
        let container = self.slot.in_use().map(|ours| ours.record(&core));
        // Otherwise the scope may be missing because a later owner has deleted it.
        let may_create = self.claim.tenure().check().is_ok() && self.stored.published == 0;
        core.catalog.reinstate(&self.claim.scope, &record, container.as_ref(), may_create).await?;
        tracing::warn!(scope = %self.claim.scope, "the catalog had forgotten this scope's owner or its work");
        self.stored.forget();
        self.slot.note_dirty(Some(true));
        if self.claim.can_lapse() {
            // The catalog may have forgotten the claim too, so the scope is given up after this turn.
            (self.claim.notices)(Notice::Wanted);
        }
        let standing = core.catalog.standing(scope_id).await?;
        Ok(standing.ok_or(Error::OwnershipLost)?.fence.revision)
    }

    /// Catches up with what others may change without owning the scope: names, side snapshots, and
    /// which packs are trusted.
    pub async fn refresh(&mut self) -> Result<()> {
        self.require_current().await?;
        self.stored.refresh_objects(&self.claim).await
    }

    /// Fails with [`Error::Corrupt`] if the store has lost a pack.
    pub(super) async fn end_audit(&mut self, findings: Findings) -> Result<()> {
        let fence = self.claim.fence()?;
        if findings.published > fence.revision {
            reconcile::reconcile_id(&self.core, &fence.scope_id).await?;
            self.require_current().await?;
        }
        self.stored.published = findings.published;
        findings.damaged.map_or(Ok(()), |damage| Err(Error::Corrupt(damage)))
    }

    /// Looks for every pack, and says whether the head may rest on damaged data.
    pub(super) async fn audit(&mut self) -> Result<bool> {
        self.require_current().await?;
        let findings = self.stored.begin_audit(&self.claim, Depth::EveryPack).await?.await?;
        match self.end_audit(findings).await {
            Err(Error::Corrupt(damage)) => {
                tracing::error!(scope = %self.claim.scope, damage, "the store has lost data");
                self.stored.distrust(&self.claim).await?;
            }
            other => other?,
        }
        self.stored.head_is_suspect(&self.claim).await
    }

    /// Saves every file afresh if the container may have the only good copy of the head. Says
    /// whether the head is sound afterwards.
    pub async fn mend(&mut self) -> Result<bool> {
        if self.audit().await? && self.slot.in_use().is_some() {
            self.save_unless_gone().await?;
        }
        Ok(!self.stored.is_suspect)
    }

    /// Makes sure that removing the container loses nothing.
    pub(super) async fn confirm(&mut self) -> Result<()> {
        if let Some(container) = self.slot.in_use().filter(|container| container.is_clean())
            && container.finds_unsaved_change().await
        {
            self.slot.note_dirty(None);
        }
        self.confirm_store().await
    }

    /// Makes sure that the store has all that the container is known to have.
    pub(super) async fn confirm_store(&mut self) -> Result<()> {
        let confirm = async {
            if self.slot.in_use().is_none() {
                return Ok(());
            }
            let is_suspect = self.audit().await?;
            if is_suspect || !self.slot.get()?.is_clean() {
                self.save_unless_gone().await?;
            }
            self.stored.publish_if_behind(&mut self.claim).await
        };
        match confirm.await {
            // The removal is fenced too, and so leaves the container to whoever rescues it.
            Err(Error::OwnershipLost) => Ok(()),
            confirmed => self.note_failure(confirmed).await,
        }
    }

    async fn save_unless_gone(&mut self) -> Result<()> {
        match self.save().await {
            Ok(_) | Err(Error::SandboxLost { removed: true, .. }) => Ok(()),
            Err(error) => Err(error),
        }
    }
}

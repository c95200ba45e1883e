//! A process's ownership of one scope, and the fence that proves it to the catalog.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::FutureExt;
use holdover_actors::{Notice, Notices, Scope};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::{Core, reconcile};
use crate::model::{Error, Result};
use crate::settings::{Settings, Template};
use crate::store::catalog::{Fence, Owned, Quota, ScopeRecord};
use crate::store::snapshot::Space;
use crate::support::tenure::Tenure;

/// A scope's time of last use is stored no more precisely than this.
const USE_PRECISION: Duration = Duration::from_secs(60);

/// Epochs are milliseconds, so this is far more than an owner can use.
const REVISIONS_PER_EPOCH: u64 = 1000;

pub fn ownership_key(scope: &Scope) -> String {
    format!("scope\n{}\n{}", scope.tenant(), scope.name())
}

pub struct Claim {
    pub core: Arc<Core>,
    pub scope: Scope,
    pub notices: Notices,
    /// As they were when the current step began.
    pub settings: Arc<Settings>,
    /// `None` until the scope first gets a container or a snapshot.
    pub record: Option<ScopeRecord>,
    /// Whether the claim may have been made in a catalog that was behind the store.
    pub is_unreconciled: bool,
    /// Whether the catalog could have been behind at all. It may have caught up since the claim.
    pub may_be_behind: bool,
    /// Whether there has been a lease since the catalog was last told of one.
    pub was_used: bool,
    /// The lock, and the task that tells the actor when it is wanted or lost.
    lock: Option<(AbortOnDropHandle<()>, Box<dyn Owned>)>,
}

impl Claim {
    /// One that owns nothing yet.
    pub fn new(core: Arc<Core>, scope: Scope, notices: Notices) -> Self {
        let settings = core.settings.get();
        Self {
            core,
            scope,
            notices,
            settings,
            record: None,
            is_unreconciled: false,
            may_be_behind: true,
            was_used: false,
            lock: None,
        }
    }

    /// Waits for the scope, and fences off its earlier owners. Gives the latest revision that the
    /// store has.
    pub async fn take(&mut self, deadline: Instant) -> Result<u64> {
        let (ownership, key) = (&self.core.catalog.ownership, ownership_key(&self.scope));
        let Some(owned) = ownership.claim(&key, deadline).await? else {
            return Err(Error::ScopeBusy(ownership.holder(&key).await?.map(Box::new)));
        };
        let (wanted, lost, notices) = (owned.wanted(), owned.lost(), self.notices.clone());
        let watcher = self.core.io.spawn(async move {
            tokio::join!(
                wanted.map(|()| notices(Notice::Wanted)),
                lost.map(|()| notices(Notice::Deposed))
            );
        });
        self.lock = Some((watcher, owned));
        self.may_be_behind = self.can_lapse() || !self.core.compared.has(&self.scope);
        loop {
            // First, so that the fence shows any step back that the catalog takes after the comparison.
            self.raise_epoch().await?;
            // A store that is down must not keep anybody from a discard, nor on one machine from an
            // unsaved container.
            let reconciled = reconcile::reconcile(&self.core, &self.scope).await.ok();
            if reconciled.is_none_or(|it| !it.has_changed) && self.still_has_name().await? {
                let published = reconciled.map_or(0, |reconciled| reconciled.published);
                // Another process may have brought the catalog up to date in between.
                self.is_unreconciled = reconciled.is_none()
                    || self.fence().map_or(0, |ours| ours.revision) < published;
                if !self.is_unreconciled {
                    self.core.compared.add(&self.scope);
                }
                return Ok(published);
            }
        }
    }

    /// Somebody else may have brought the catalog up to date since the claim, and found the scope deleted.
    async fn still_has_name(&self) -> Result<bool> {
        Ok(!self.may_be_behind
            || self.core.catalog.scope_id(&self.scope).await?.as_deref() == self.scope_id().ok())
    }

    async fn raise_epoch(&mut self) -> Result<()> {
        self.tenure().check()?;
        let record = self.core.catalog.claim_scope(&self.scope).await?;
        // Paused in between, this process could have raised the epoch after a later owner did.
        self.tenure().check()?;
        self.record = record;
        Ok(())
    }

    /// Records the scope, with `template`, unless it exists.
    pub async fn ensure_record(&mut self, template: &str) -> Result<()> {
        if self.record.is_none() {
            // An earlier try may have been cut short after its write.
            self.raise_epoch().await?;
            if self.record.take_if(|found| found.fence.revision > 0).is_some() {
                // That is no new scope, but one that a catalog has brought back.
                return Err(Error::OwnershipLost);
            }
        }
        if self.record.is_none() {
            let tenant = self.settings.tenants.get(self.scope.tenant());
            let quota =
                tenant.map(|it| Quota { scopes: it.max_scopes, stored_bytes: it.max_stored_bytes });
            self.record = Some(
                self.core
                    .catalog
                    .create_scope(&self.scope, template, quota.unwrap_or_default())
                    .await?,
            );
        }
        Ok(())
    }

    pub fn record(&self) -> Result<&ScopeRecord> {
        self.record.as_ref().ok_or_else(|| Error::ScopeNotFound(self.scope.to_string()))
    }

    pub fn fence(&self) -> Result<&Fence> {
        Ok(&self.record()?.fence)
    }

    /// The fence for giving a container up. An owner that has been out of touch may still save, but a
    /// later one may have adopted its container, and a catalog that went back have forgotten that.
    pub fn strict_fence(&self) -> Result<Fence> {
        Ok(Fence { tenure: self.tenure(), ..self.fence()?.clone() })
    }

    pub fn scope_id(&self) -> Result<&str> {
        Ok(&self.fence()?.scope_id)
    }

    pub fn space(&self) -> Result<Space> {
        Ok(self.core.store.space(self.scope_id()?))
    }

    pub fn set_revision(&mut self, revision: u64) {
        self.record.iter_mut().for_each(|record| record.fence.revision = revision);
    }

    pub fn tenure(&self) -> Tenure {
        self.lock.as_ref().map(|(_, owned)| owned.tenure()).unwrap_or_default()
    }

    /// Whether the scope can be given to another machine while this process lives, as in a cluster.
    pub fn can_lapse(&self) -> bool {
        self.tenure().remaining().is_some()
    }

    /// The least revision that this owner's records may have.
    ///
    /// A former owner can still write a record late, with a revision that a catalog which has gone
    /// back would give again. So revisions follow epochs, and such a record ranks below this owner's.
    pub fn first_revision(&self) -> Result<u64> {
        let epoch = self.fence()?.epoch.unsigned_abs();
        Ok(if self.can_lapse() { epoch.saturating_mul(REVISIONS_PER_EPOCH) } else { 1 })
    }

    /// Fails unless both the lock and the catalog say that there has been no later owner.
    pub async fn require_latest(&self) -> Result<()> {
        let (ours, now) = (self.fence()?, self.core.catalog.standing(self.scope_id()?).await?);
        now.filter(|now| now.fence.epoch == ours.epoch).ok_or(Error::OwnershipLost)?;
        self.tenure().check()
    }

    /// The scope's template. If that has been taken out of the settings, the scope's files must
    /// still be saved, and the default one does for that.
    pub fn template(&self) -> &Template {
        let own =
            self.record.as_ref().and_then(|record| self.settings.template(&record.template).ok());
        own.unwrap_or(&self.settings.sandbox)
    }

    /// The template that the scope may use now, given the one that a caller has `asked` for.
    pub fn choose_template(&self, asked: Option<&str>) -> Result<(String, Template)> {
        let has = self.record.as_ref().map(|record| record.template.as_str());
        let (name, template) = self.settings.choose_template(self.scope.tenant(), has, asked)?;
        Ok((name.to_owned(), template.clone()))
    }

    /// Tells the catalog of a lease that changed nothing, if its last news is old enough to matter.
    pub async fn mark_used(&mut self) -> Result<()> {
        let precision = Some(self.template().expire_after / 100).filter(|time| !time.is_zero());
        let precision = precision.map_or(USE_PRECISION, |time| time.min(USE_PRECISION));
        if let Some(record) = &mut self.record
            && self.was_used
            && record.used_at.elapsed().is_ok_and(|age| age >= precision)
        {
            self.core.catalog.mark_used(&record.fence).await?;
            record.used_at = SystemTime::now();
        }
        Ok(())
    }
}

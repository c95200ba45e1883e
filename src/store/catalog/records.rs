//! Gives all that the catalog knows of a scope as one value, and takes such a value back.

use std::time::SystemTime;

use holdover_actors::Scope;
use serde::{Deserialize, Serialize};

use super::database::{Row, Transaction, sql};
use super::scopes::{self, revise};
use super::{
    Catalog, ContainerRecord, Fence, ScopeRecord, SnapshotRecord, Source, containers, forks,
    from_millis, packs, snapshots, to_json, to_millis,
};
use crate::model::{Error, Result};
use crate::store::snapshot::PackRecord;

/// A scope at one revision. This type is a stored format: see docs/storage.md.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {
    pub store_id: String,
    pub tenant: String,
    pub name: String,
    pub template: String,
    pub epoch: i64,
    pub revision: u64,
    pub head: u64,
    pub used_at: SystemTime,
    /// The container that held its files.
    pub container: Option<String>,
    /// If not, the lists below have only what the revision before lacks.
    pub is_whole: bool,
    /// Newest first.
    pub snapshots: Vec<SnapshotRecord>,
    /// Oldest first.
    pub packs: Vec<PackRecord>,
    pub services: Vec<(String, serde_json::Value)>,
    /// The snapshot of another scope on which it rests.
    pub source: Option<Source>,
}

impl Record {
    pub fn scope(&self) -> Scope {
        Scope::new(&self.name).in_tenant(&self.tenant)
    }

    pub fn head_snapshot(&self) -> Option<&SnapshotRecord> {
        self.snapshots.iter().find(|snapshot| snapshot.number == self.head)
    }
}

/// A scope that has no snapshot may have been deleted without a trace. Its name is then free.
async fn free_name(transaction: &mut Transaction, scope_id: &str, scope: &Scope) -> Result<()> {
    let text = "SELECT id FROM scopes WHERE tenant = $1 AND name = $2 AND id <> $3";
    let other = sql!(text, scope.tenant(), scope.name(), scope_id)
        .first(&mut *transaction, |row| row.text("id"));
    let Some(other) = other.await? else { return Ok(()) };
    if sql!("SELECT 1 FROM snapshots WHERE scope_id = $1", &other).any(&mut *transaction).await? {
        return Err(Error::ScopeExists(scope.to_string()));
    }
    forget(transaction, &other).await
}

/// They become unknown ones, which are reported and never removed.
const FORGET_CONTAINERS: &str = "DELETE FROM containers WHERE scope_id = $1";

async fn forget(transaction: &mut Transaction, scope_id: &str) -> Result<()> {
    for text in [FORGET_CONTAINERS, "DELETE FROM scopes WHERE id = $1"] {
        sql!(text, scope_id).run(&mut *transaction).await?;
    }
    Ok(())
}

impl Catalog {
    /// The whole of a scope.
    pub async fn describe(&self, scope_id: &str) -> Result<Option<Record>> {
        self.describe_in(self.begin_on(scope_id).await?.0, scope_id).await
    }

    /// The same as a new revision, unless the catalog is behind the one that is `published`. A new
    /// revision would hide that.
    pub async fn describe_anew(&self, scope_id: &str, published: u64) -> Result<Option<Record>> {
        let (mut transaction, now) = self.begin_on(scope_id).await?;
        if now.is_none_or(|now| now.revision < published) {
            return Ok(None);
        }
        revise(&mut transaction, scope_id).await?;
        self.describe_in(transaction, scope_id).await
    }

    /// The same as a new revision, of at least `floor`, unless the catalog has gone back in time or
    /// has another owner.
    pub async fn describe_as(&self, owner: &Fence, floor: u64) -> Result<Record> {
        let mut transaction = self.begin_as(owner).await?;
        let text = "UPDATE scopes SET revision = CASE WHEN revision < $2 THEN $2 ELSE revision + 1 END WHERE id = $1";
        sql!(text, &owner.scope_id, floor).run(&mut transaction).await?;
        self.describe_in(transaction, &owner.scope_id).await?.ok_or(Error::OwnershipLost)
    }

    async fn describe_in(
        &self,
        mut transaction: Transaction,
        scope_id: &str,
    ) -> Result<Option<Record>> {
        let [history, names] = snapshots::select_all(scope_id);
        let (history, names) =
            (history.rows(&mut transaction).await?, names.rows(&mut transaction).await?);
        let packs = packs::select_all(scope_id).all(&mut transaction, packs::record).await?;
        let services = scopes::services(&mut transaction, scope_id).await?;
        let source = forks::source_of(&mut transaction, scope_id).await?;
        let text = "SELECT s.*, c.name AS container FROM scopes s LEFT JOIN containers c ON c.scope_id = s.id AND c.state = 'in_use' WHERE s.id = $1";
        let row = sql!(text, scope_id).rows(&mut transaction).await?.pop();
        transaction.commit().await?;
        let record = |row: Row| {
            Ok(Record {
                store_id: self.store_id.clone(),
                tenant: row.text("tenant")?,
                name: row.text("name")?,
                template: row.text("template")?,
                epoch: row.number("epoch")?,
                revision: row.count("revision")?,
                head: row.count("head")?,
                used_at: from_millis(row.number("used_at")?),
                container: row.text_or_null("container")?,
                is_whole: true,
                snapshots: snapshots::with_names(history, names)?,
                packs,
                services,
                source,
            })
        };
        row.map(record).transpose()
    }

    /// Makes a scope what a whole record says, unless the catalog has that revision or a later one.
    /// Says whether it did.
    pub async fn catch_up(&self, scope_id: &str, record: &Record) -> Result<bool> {
        let (mut transaction, current) = self.begin_on(scope_id).await?;
        if current.is_some_and(|current| current.revision >= record.revision) {
            return Ok(false);
        }
        put(&mut transaction, scope_id, record).await?;
        transaction.commit().await.map(|()| true)
    }

    /// Records a scope of another catalog, whose packs are durable in this one's store.
    pub async fn add_migrated(&self, scope_id: &str, record: &Record) -> Result<()> {
        let mut transaction = self.writer.begin().await?;
        if let Some(source) = &record.source {
            self.hold_source(&mut transaction, source).await?;
        }
        put(&mut transaction, scope_id, record).await?;
        sql!("INSERT INTO migrated VALUES ($1, $2)", scope_id, record.head)
            .run(&mut transaction)
            .await?;
        transaction.commit().await
    }

    /// The head that a scope had when it was migrated here, whatever has become of it since.
    pub async fn migrated_head(&self, scope_id: &str) -> Result<Option<u64>> {
        let text = "SELECT head FROM migrated WHERE scope_id = $1";
        sql!(text, scope_id).first(&self.readers, |row| row.count("head")).await
    }

    /// Forgets a scope that was deleted after the moment to which the catalog has gone back.
    pub async fn forget_scope(&self, scope_id: &str) -> Result<()> {
        let (mut transaction, _) = self.begin_on(scope_id).await?;
        forget(&mut transaction, scope_id).await?;
        transaction.commit().await
    }

    /// Puts back an owner that the catalog has forgotten, with its container, unless the scope has
    /// been claimed since. Only with `may_create` does it put back the scope too.
    pub async fn reinstate(
        &self,
        scope: &Scope,
        owner: &ScopeRecord,
        container: Option<&ContainerRecord>,
        may_create: bool,
    ) -> Result<()> {
        let (scope_id, epoch) = (&owner.fence.scope_id, owner.fence.epoch);
        let (mut transaction, current) = self.begin_on(scope_id).await?;
        let reinstate = match current {
            Some(current) if current.epoch <= epoch => {
                sql!("UPDATE scopes SET epoch = $2 WHERE id = $1 RETURNING 1", scope_id, epoch)
            }
            None if may_create => sql!(
                "INSERT INTO scopes VALUES ($1, $2, $3, $4, $5, 0, $6, 0, NULL) ON CONFLICT DO NOTHING RETURNING 1",
                scope_id,
                scope.tenant(),
                scope.name(),
                &owner.template,
                epoch,
                to_millis(owner.used_at),
            ),
            _ => return Err(Error::OwnershipLost),
        };
        if !reinstate.any(&mut transaction).await? {
            return Err(Error::OwnershipLost);
        }
        containers::strand(scope_id, container.map_or("", |container| &container.name))
            .run(&mut transaction)
            .await?;
        if let Some(container) = container {
            containers::assignment(Some(scope_id), container)?.run(&mut transaction).await?;
        }
        transaction.commit().await
    }
}

async fn put(transaction: &mut Transaction, scope_id: &str, record: &Record) -> Result<()> {
    free_name(transaction, scope_id, &record.scope()).await?;
    if forks::is_hidden(&record.scope()) {
        sql!(FORGET_CONTAINERS, scope_id).run(&mut *transaction).await?;
        // Whoever has claimed it under its old name must not go on in it.
        let text = "UPDATE scopes SET epoch = epoch + 1 WHERE id = $1 AND name >= ' '";
        sql!(text, scope_id).run(&mut *transaction).await?;
    }
    // Any other container has been left behind, and must never be saved over the later head.
    let current = record.container.as_deref().unwrap_or_default();
    containers::strand(scope_id, current).run(&mut *transaction).await?;
    // It has been woken or rolled back since, and may hold work.
    let text = "UPDATE containers SET state = 'in_use', detail = NULL
        WHERE scope_id = $1 AND name = $2 AND state IN ('parked', 'empty') AND boot IS NOT NULL";
    sql!(text, scope_id, current).run(&mut *transaction).await?;
    containers::set_dirty(scope_id, true).run(&mut *transaction).await?;
    let scope = sql!(
        "INSERT INTO scopes VALUES ($1, $2, $3, $4, $5, $6, $7, $8, NULL) ON CONFLICT (id) DO UPDATE SET name = $3, template = $4,
            epoch = CASE WHEN scopes.epoch < $5 THEN $5 ELSE scopes.epoch END, head = $6, used_at = $7, revision = $8",
        scope_id, &record.tenant, &record.name, &record.template, record.epoch, record.head, to_millis(record.used_at), record.revision,
    );
    scope.run(&mut *transaction).await?;
    for text in [
        "DELETE FROM snapshots WHERE scope_id = $1",
        "DELETE FROM packs WHERE scope_id = $1",
        "DELETE FROM services WHERE scope_id = $1",
        "DELETE FROM forks WHERE scope_id = $1",
    ] {
        sql!(text, scope_id).run(&mut *transaction).await?;
    }
    if let Some(source) = &record.source {
        forks::insert(scope_id, source).run(&mut *transaction).await?;
    }
    for snapshot in &record.snapshots {
        snapshots::insert(transaction, scope_id, snapshot).await?;
    }
    for (name, definition) in &record.services {
        sql!("INSERT INTO services VALUES ($1, $2, $3)", scope_id, name, to_json(definition)?)
            .run(&mut *transaction)
            .await?;
    }
    packs::insert(transaction, scope_id, &record.packs).await
}

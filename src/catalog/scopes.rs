//! Scopes, and the services that belong to them.

use std::time::SystemTime;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::database::{Row, Transaction, sql};
use super::{
    Catalog, SnapshotRecord, from_json, from_millis, now, packs, snapshots, to_json, to_millis,
};
use crate::runtime::random_id;
use crate::snapshot::PackRecord;
use crate::{Error, Result, Scope};

/// Proof of having owned a scope, which stops working when another claims it.
#[derive(Debug, Clone)]
pub struct Fence {
    pub scope_id: String,
    pub(super) epoch: i64,
}

#[derive(Debug, Clone)]
pub struct ScopeRecord {
    pub fence: Fence,
    pub template: String,
    pub used_at: SystemTime,
}

#[derive(Debug, Clone)]
pub struct ScopeSummary {
    pub scope: Scope,
    pub id: String,
    pub template: String,
    pub head: Option<u64>,
    pub used_at: SystemTime,
    pub container: Option<String>,
    pub save_error: Option<String>,
    pub stored_bytes: u64,
    pub unnamed_snapshots: u64,
}

macro_rules! summaries {
    ($filter:literal) => {
        concat!(
            "SELECT s.id, s.tenant, s.name, s.template, s.head, s.used_at, c.name AS container, c.save_error,
                (SELECT CAST(COALESCE(SUM(bytes), 0) AS BIGINT) FROM packs WHERE scope_id = s.id) AS stored_bytes,
                (SELECT COUNT(*) FROM snapshots WHERE scope_id = s.id)
                    - (SELECT COUNT(DISTINCT number) FROM snapshot_names WHERE scope_id = s.id) AS unnamed
             FROM scopes s LEFT JOIN containers c ON c.scope_id = s.id AND c.in_use = 1 ",
            $filter
        )
    };
}

fn summary(row: &Row) -> Result<ScopeSummary> {
    Ok(ScopeSummary {
        scope: Scope::new(row.text("name")?).in_tenant(row.text("tenant")?),
        id: row.text("id")?,
        template: row.text("template")?,
        head: Some(row.count("head")?).filter(|head| *head > 0),
        used_at: from_millis(row.number("used_at")?),
        container: row.text_or_null("container")?,
        save_error: row.text_or_null("save_error")?,
        stored_bytes: row.count("stored_bytes")?,
        unnamed_snapshots: row.count("unnamed")?,
    })
}

fn record(row: &Row) -> Result<ScopeRecord> {
    Ok(ScopeRecord {
        fence: Fence { scope_id: row.text("id")?, epoch: row.number("epoch")? },
        template: row.text("template")?,
        used_at: from_millis(row.number("used_at")?),
    })
}

impl Catalog {
    /// Begins a transaction behind every change to the scope that is under way, and gives the
    /// scope's epoch. In SQLite, beginning is enough for that.
    pub(super) async fn begin_on(&self, scope_id: &str) -> Result<(Transaction, Option<i64>)> {
        let mut transaction = self.writer.begin().await?;
        let text = if self.is_shared() {
            "SELECT epoch FROM scopes WHERE id = $1 FOR UPDATE"
        } else {
            "SELECT epoch FROM scopes WHERE id = $1"
        };
        let epoch = sql!(text, scope_id).first(&mut transaction, |row| row.number("epoch")).await?;
        Ok((transaction, epoch))
    }

    /// Begins a change to a scope, unless another has claimed it since.
    pub(super) async fn begin_as(&self, owner: &Fence) -> Result<Transaction> {
        let (transaction, epoch) = self.begin_on(&owner.scope_id).await?;
        if epoch == Some(owner.epoch) { Ok(transaction) } else { Err(Error::OwnershipLost) }
    }

    /// Fails if another has claimed the scope since.
    pub async fn confirm(&self, owner: &Fence) -> Result<()> {
        self.begin_as(owner).await?.commit().await
    }

    /// Fences off every earlier owner. Call it with the scope's ownership in hand.
    pub async fn claim_scope(&self, scope: &Scope) -> Result<Option<ScopeRecord>> {
        let text =
            "UPDATE scopes SET epoch = epoch + 1 WHERE tenant = $1 AND name = $2 RETURNING *";
        sql!(text, scope.tenant(), scope.name()).first(&self.writer, record).await
    }

    pub async fn create_scope(&self, scope: &Scope, template: &str) -> Result<ScopeRecord> {
        let text = "INSERT INTO scopes VALUES ($1, $2, $3, $4, 1, 0, $5) ON CONFLICT DO NOTHING RETURNING *";
        let created = sql!(text, random_id(), scope.tenant(), scope.name(), template, now())
            .first(&self.writer, record)
            .await?;
        created.ok_or(Error::OwnershipLost)
    }

    /// Records a whole scope of another catalog, whose packs are durable in this one's store.
    pub async fn insert_scope(
        &self,
        scope: &ScopeSummary,
        history: &[SnapshotRecord],
        packs: &[PackRecord],
        services: &[(String, serde_json::Value)],
    ) -> Result<()> {
        let ScopeSummary { scope, id, template, head, used_at, .. } = scope;
        let mut transaction = self.writer.begin().await?;
        let text = "INSERT INTO scopes VALUES ($1, $2, $3, $4, 1, $5, $6)";
        sql!(
            text,
            id,
            scope.tenant(),
            scope.name(),
            template,
            head.unwrap_or(0),
            to_millis(*used_at)
        )
        .run(&mut transaction)
        .await?;
        for snapshot in history {
            snapshots::insert(&mut transaction, id, snapshot).await?;
        }
        packs::insert(&mut transaction, id, packs).await?;
        for (name, definition) in services {
            sql!("INSERT INTO services VALUES ($1, $2, $3)", id, name, to_json(definition)?)
                .run(&mut transaction)
                .await?;
        }
        transaction.commit().await
    }

    pub async fn mark_used(&self, owner: &Fence) -> Result<()> {
        sql!(
            "UPDATE scopes SET used_at = $1 WHERE id = $2 AND epoch = $3",
            now(),
            &owner.scope_id,
            owner.epoch
        )
        .run(&self.writer)
        .await
    }

    /// Forgets a scope that has no container left, and notes that its packs are to be erased.
    pub async fn delete_scope(&self, owner: &Fence) -> Result<()> {
        let mut transaction = self.begin_as(owner).await?;
        for text in ["DELETE FROM scopes WHERE id = $1", "INSERT INTO deleted_scopes VALUES ($1)"] {
            sql!(text, &owner.scope_id).run(&mut transaction).await?;
        }
        transaction.commit().await
    }

    pub async fn deleted_scopes(&self) -> Result<Vec<String>> {
        sql!("SELECT id FROM deleted_scopes ORDER BY id")
            .all(&self.readers, |row| row.text("id"))
            .await
    }

    pub async fn mark_erased(&self, scope_id: &str) -> Result<()> {
        sql!("DELETE FROM deleted_scopes WHERE id = $1", scope_id).run(&self.writer).await
    }

    pub async fn has_scope(&self, scope_id: &str) -> Result<bool> {
        sql!("SELECT 1 FROM scopes WHERE id = $1", scope_id).any(&self.readers).await
    }

    pub async fn scope(&self, scope: &Scope) -> Result<Option<ScopeSummary>> {
        sql!(summaries!("WHERE s.tenant = $1 AND s.name = $2"), scope.tenant(), scope.name())
            .first(&self.readers, summary)
            .await
    }

    /// At most `limit` of a tenant's scopes, in order of name, from the first one past `after`.
    pub async fn scopes(
        &self,
        tenant: &str,
        after: &str,
        limit: usize,
    ) -> Result<Vec<ScopeSummary>> {
        // PostgreSQL refuses a NUL, and no name has one.
        let after = after.split('\0').next().unwrap_or_default();
        let text = summaries!("WHERE s.tenant = $1 AND s.name > $2 ORDER BY s.name LIMIT $3");
        sql!(text, tenant, after, limit as u64).all(&self.readers, summary).await
    }

    pub async fn tenants(&self) -> Result<Vec<String>> {
        sql!("SELECT DISTINCT tenant FROM scopes ORDER BY tenant")
            .all(&self.readers, |row| row.text("tenant"))
            .await
    }

    pub async fn services<T: DeserializeOwned>(&self, scope_id: &str) -> Result<Vec<(String, T)>> {
        let service = |row: &Row| Ok((row.text("name")?, from_json(&row.text("definition")?)?));
        sql!("SELECT name, definition FROM services WHERE scope_id = $1 ORDER BY name", scope_id)
            .all(&self.readers, service)
            .await
    }

    /// Records a service, or with `None` forgets it.
    pub async fn set_service(
        &self,
        owner: &Fence,
        name: &str,
        definition: Option<&impl Serialize>,
    ) -> Result<()> {
        let definition = definition.map(to_json).transpose()?;
        let mut transaction = self.begin_as(owner).await?;
        sql!("DELETE FROM services WHERE scope_id = $1 AND name = $2", &owner.scope_id, name)
            .run(&mut transaction)
            .await?;
        if let Some(definition) = definition {
            sql!("INSERT INTO services VALUES ($1, $2, $3)", &owner.scope_id, name, definition)
                .run(&mut transaction)
                .await?;
        }
        transaction.commit().await
    }
}

//! Scopes, and the services that belong to them.

use std::time::SystemTime;

use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::Row;
use sqlx::sqlite::SqliteRow;

use super::{Catalog, Transaction, from_json, from_millis, now, to_json};
use crate::runtime::random_id;
use crate::{Error, Result, Scope};

/// Proof of having owned a scope, which stops working when another claims it.
#[derive(Debug, Clone)]
pub struct Fence {
    pub scope_id: String,
    epoch: i64,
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
                (SELECT COALESCE(SUM(bytes), 0) FROM packs WHERE scope_id = s.id) AS stored_bytes,
                (SELECT COUNT(*) FROM snapshots WHERE scope_id = s.id)
                    - (SELECT COUNT(DISTINCT number) FROM snapshot_names WHERE scope_id = s.id) AS unnamed
            FROM scopes s LEFT JOIN containers c ON c.scope_id = s.id AND c.in_use = 1 ",
            $filter
        )
    };
}

fn summary(row: &SqliteRow) -> Result<ScopeSummary> {
    Ok(ScopeSummary {
        scope: Scope::new(row.try_get::<&str, _>("name")?)
            .in_tenant(row.try_get::<&str, _>("tenant")?),
        id: row.try_get("id")?,
        template: row.try_get("template")?,
        head: Some(row.try_get("head")?).filter(|head| *head > 0),
        used_at: from_millis(row.try_get("used_at")?),
        container: row.try_get("container")?,
        save_error: row.try_get("save_error")?,
        stored_bytes: row.try_get("stored_bytes")?,
        unnamed_snapshots: row.try_get("unnamed")?,
    })
}

fn record(row: &SqliteRow) -> Result<ScopeRecord> {
    Ok(ScopeRecord {
        fence: Fence { scope_id: row.try_get("id")?, epoch: row.try_get("epoch")? },
        template: row.try_get("template")?,
        used_at: from_millis(row.try_get("used_at")?),
    })
}

impl Catalog {
    /// Begins a change to a scope, unless another has claimed it since.
    pub(super) async fn begin_as(&self, owner: &Fence) -> Result<Transaction> {
        let mut transaction = self.begin().await?;
        let query = sqlx::query("SELECT 1 FROM scopes WHERE id = $1 AND epoch = $2")
            .bind(&owner.scope_id)
            .bind(owner.epoch);
        query.fetch_optional(&mut *transaction).await?.ok_or_else(taken_over)?;
        Ok(transaction)
    }

    /// Fences off every earlier owner. Call it with the scope's ownership in hand.
    pub async fn claim_scope(&self, scope: &Scope) -> Result<Option<ScopeRecord>> {
        let query = sqlx::query(
            "UPDATE scopes SET epoch = epoch + 1 WHERE tenant = $1 AND name = $2 RETURNING *",
        );
        query
            .bind(scope.tenant())
            .bind(scope.name())
            .fetch_all(&self.writer)
            .await?
            .first()
            .map(record)
            .transpose()
    }

    pub async fn create_scope(&self, scope: &Scope, template: &str) -> Result<ScopeRecord> {
        let query = sqlx::query("INSERT INTO scopes VALUES ($1, $2, $3, $4, 1, 0, $5) RETURNING *");
        let rows = query
            .bind(random_id())
            .bind(scope.tenant())
            .bind(scope.name())
            .bind(template)
            .bind(now())
            .fetch_all(&self.writer)
            .await?;
        record(rows.first().ok_or(sqlx::Error::RowNotFound)?)
    }

    pub async fn mark_used(&self, owner: &Fence) -> Result<()> {
        let query = sqlx::query("UPDATE scopes SET used_at = $1 WHERE id = $2 AND epoch = $3");
        Ok(query
            .bind(now())
            .bind(&owner.scope_id)
            .bind(owner.epoch)
            .execute(&self.writer)
            .await
            .map(drop)?)
    }

    /// Forgets a scope that has no container left, and notes that its packs are to be erased.
    pub async fn delete_scope(&self, owner: &Fence) -> Result<()> {
        let mut transaction = self.begin_as(owner).await?;
        for statement in
            ["DELETE FROM scopes WHERE id = $1", "INSERT INTO deleted_scopes VALUES ($1)"]
        {
            sqlx::query(statement).bind(&owner.scope_id).execute(&mut *transaction).await?;
        }
        Ok(transaction.commit().await?)
    }

    pub async fn deleted_scopes(&self) -> Result<Vec<String>> {
        Ok(sqlx::query_scalar("SELECT id FROM deleted_scopes ORDER BY id")
            .fetch_all(&self.readers)
            .await?)
    }

    pub async fn mark_erased(&self, scope_id: &str) -> Result<()> {
        Ok(sqlx::query("DELETE FROM deleted_scopes WHERE id = $1")
            .bind(scope_id)
            .execute(&self.writer)
            .await
            .map(drop)?)
    }

    pub async fn scope(&self, scope: &Scope) -> Result<Option<ScopeSummary>> {
        let query = sqlx::query(summaries!("WHERE s.tenant = $1 AND s.name = $2"))
            .bind(scope.tenant())
            .bind(scope.name());
        query.fetch_optional(&self.readers).await?.as_ref().map(summary).transpose()
    }

    /// At most `limit` of a tenant's scopes, in order of name, from the first one past `after`.
    pub async fn scopes(
        &self,
        tenant: &str,
        after: &str,
        limit: usize,
    ) -> Result<Vec<ScopeSummary>> {
        let query =
            sqlx::query(summaries!("WHERE s.tenant = $1 AND s.name > $2 ORDER BY s.name LIMIT $3"));
        query
            .bind(tenant)
            .bind(after)
            .bind(limit.min(i64::MAX as usize) as i64)
            .fetch_all(&self.readers)
            .await?
            .iter()
            .map(summary)
            .collect()
    }

    pub async fn tenants(&self) -> Result<Vec<String>> {
        Ok(sqlx::query_scalar("SELECT DISTINCT tenant FROM scopes ORDER BY tenant")
            .fetch_all(&self.readers)
            .await?)
    }

    pub async fn services<T: DeserializeOwned>(&self, scope_id: &str) -> Result<Vec<(String, T)>> {
        let rows =
            sqlx::query("SELECT name, definition FROM services WHERE scope_id = $1 ORDER BY name")
                .bind(scope_id)
                .fetch_all(&self.readers)
                .await?;
        rows.iter()
            .map(|row| Ok((row.try_get("name")?, from_json(row.try_get("definition")?)?)))
            .collect()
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
        sqlx::query("DELETE FROM services WHERE scope_id = $1 AND name = $2")
            .bind(&owner.scope_id)
            .bind(name)
            .execute(&mut *transaction)
            .await?;
        if let Some(definition) = definition {
            sqlx::query("INSERT INTO services VALUES ($1, $2, $3)")
                .bind(&owner.scope_id)
                .bind(name)
                .bind(definition)
                .execute(&mut *transaction)
                .await?;
        }
        Ok(transaction.commit().await?)
    }
}

impl Fence {
    pub(super) fn epoch(&self) -> i64 {
        self.epoch
    }
}

pub(super) fn taken_over() -> Error {
    Error::Catalog("another process has taken the scope over".into())
}

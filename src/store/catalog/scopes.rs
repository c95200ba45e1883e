//! Scopes, and the services that belong to them.

use std::time::SystemTime;

use holdover_actors::Scope;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::database::{On, Row, Statement, Transaction, sql};
use super::{Catalog, Quota, from_json, from_millis, now, to_json};
use crate::model::{Error, Result};
use crate::support::runtime::random_id;
use crate::support::tenure::Tenure;

/// Proof of having owned a scope. It stops working when another claims the scope, or when the
/// catalog goes back in time.
#[derive(Debug, Clone)]
pub struct Fence {
    pub scope_id: String,
    pub epoch: i64,
    /// The scope's latest revision that its owner knows of.
    pub revision: u64,
    /// If this lapses, it stops working too. Most fences have one that never does.
    pub tenure: Tenure,
}

/// What the catalog says of a scope just now.
pub struct Standing {
    pub fence: Fence,
    pub head: u64,
    /// The container that holds its files.
    pub container: Option<String>,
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
    /// A container that is parked for it, on any replica.
    pub parked: Option<String>,
    pub save_error: Option<String>,
    pub stored_bytes: u64,
    pub unnamed_snapshots: u64,
    /// The sum of the numbers of the snapshots that forks pin, which changes when those do.
    pub pinned: u64,
    /// What [`Catalog::mark_collected`] was last given.
    pub collected: Option<String>,
}

macro_rules! summaries {
    ($filter:literal) => {
        concat!(
            "SELECT s.id, s.tenant, s.name, s.template, s.head, s.used_at, s.collected, c.name AS container, c.save_error,
                (SELECT CAST(COALESCE(SUM(bytes), 0) AS BIGINT) FROM packs WHERE scope_id = s.id) AS stored_bytes,
                (SELECT MIN(name) FROM containers WHERE scope_id = s.id AND state = 'parked') AS parked,
                (SELECT CAST(COALESCE(SUM(number), 0) AS BIGINT) FROM snapshots n WHERE scope_id = s.id
                    AND EXISTS (SELECT 1 FROM forks WHERE source_id = s.id AND number = n.number)) AS pinned,
                (SELECT COUNT(*) FROM snapshots WHERE scope_id = s.id)
                    - (SELECT COUNT(DISTINCT number) FROM snapshot_names WHERE scope_id = s.id) AS unnamed
             FROM scopes s LEFT JOIN containers c ON c.scope_id = s.id AND c.state = 'in_use' ",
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
        parked: row.text_or_null("parked")?,
        pinned: row.count("pinned")?,
        save_error: row.text_or_null("save_error")?,
        stored_bytes: row.count("stored_bytes")?,
        unnamed_snapshots: row.count("unnamed")?,
        collected: row.text_or_null("collected")?,
    })
}

fn fence(row: &Row) -> Result<Fence> {
    Ok(Fence {
        scope_id: row.text("id")?,
        epoch: row.number("epoch")?,
        revision: row.count("revision")?,
        tenure: Tenure::default(),
    })
}

/// Counts a change that the store's records must repeat, and gives the new revision.
pub(super) async fn revise(transaction: &mut Transaction, scope_id: &str) -> Result<u64> {
    let text = "UPDATE scopes SET revision = revision + 1 WHERE id = $1 RETURNING revision";
    let revision = sql!(text, scope_id).first(transaction, |row| row.count("revision")).await?;
    Ok(revision.unwrap_or(0))
}

fn record(row: &Row) -> Result<ScopeRecord> {
    Ok(ScopeRecord {
        fence: fence(row)?,
        template: row.text("template")?,
        used_at: from_millis(row.number("used_at")?),
    })
}

pub(super) async fn services<T: DeserializeOwned>(
    on: impl Into<On<'_>>,
    scope_id: &str,
) -> Result<Vec<(String, T)>> {
    let service = |row: &Row| Ok((row.text("name")?, from_json(&row.text("definition")?)?));
    sql!("SELECT name, definition FROM services WHERE scope_id = $1 ORDER BY name", scope_id)
        .all(on, service)
        .await
}

impl Catalog {
    /// Begins a transaction behind every change to the scope that is under way, and gives the
    /// scope's fence. In SQLite, beginning is enough for that.
    pub(super) async fn begin_on(&self, scope_id: &str) -> Result<(Transaction, Option<Fence>)> {
        self.require_same_file()?;
        let mut transaction = self.writer.begin().await?;
        let text = if self.is_shared() {
            "SELECT id, epoch, revision FROM scopes WHERE id = $1 FOR UPDATE"
        } else {
            "SELECT id, epoch, revision FROM scopes WHERE id = $1"
        };
        let current = sql!(text, scope_id).first(&mut transaction, fence).await?;
        Ok((transaction, current))
    }

    /// Begins a change to a scope, if its owner's fence still works.
    pub(super) async fn begin_as(&self, owner: &Fence) -> Result<Transaction> {
        match self.begin_on(&owner.scope_id).await? {
            (transaction, Some(now))
                if now.epoch == owner.epoch && now.revision >= owner.revision =>
            {
                // Under the row's lock, which keeps any later claim waiting.
                owner.tenure.check().map(|()| transaction)
            }
            _ => Err(Error::OwnershipLost),
        }
    }

    /// Runs one statement, if the owner's fence still works.
    pub(super) async fn rows_as(&self, owner: &Fence, statement: Statement) -> Result<Vec<Row>> {
        let mut transaction = self.begin_as(owner).await?;
        let rows = statement.rows(&mut transaction).await?;
        transaction.commit().await.map(|()| rows)
    }

    pub(super) async fn run_as(&self, owner: &Fence, statement: Statement) -> Result<()> {
        self.rows_as(owner, statement).await.map(drop)
    }

    pub async fn standing(&self, scope_id: &str) -> Result<Option<Standing>> {
        self.require_same_file()?;
        let text = "SELECT s.id, s.epoch, s.revision, s.head, c.name AS container
            FROM scopes s LEFT JOIN containers c ON c.scope_id = s.id AND c.state = 'in_use' WHERE s.id = $1";
        let standing = |row: &Row| {
            Ok(Standing {
                fence: fence(row)?,
                head: row.count("head")?,
                container: row.text_or_null("container")?,
            })
        };
        sql!(text, scope_id).first(&self.readers, standing).await
    }

    /// Fences off every earlier owner. Call it with the scope's ownership in hand.
    ///
    /// An epoch is at least the time, so that a catalog that has gone back never gives one twice.
    pub async fn claim_scope(&self, scope: &Scope) -> Result<Option<ScopeRecord>> {
        let text = "UPDATE scopes SET epoch = CASE WHEN epoch < $3 THEN $3 ELSE epoch + 1 END
            WHERE tenant = $1 AND name = $2 RETURNING *";
        sql!(text, scope.tenant(), scope.name(), self.clock().await?)
            .first(&self.writer, record)
            .await
    }

    pub async fn create_scope(
        &self,
        scope: &Scope,
        template: &str,
        quota: Quota,
    ) -> Result<ScopeRecord> {
        let text = "INSERT INTO scopes VALUES ($1, $2, $3, $4, $5, 0, $5, 0, NULL) ON CONFLICT DO NOTHING RETURNING *";
        let create =
            sql!(text, random_id(), scope.tenant(), scope.name(), template, self.clock().await?);
        let created = if quota == Quota::default() {
            create.first(&self.writer, record).await?
        } else {
            let mut transaction = self.begin_within(scope.tenant(), quota).await?;
            let created = create.first(&mut transaction, record).await?;
            transaction.commit().await.map(|()| created)?
        };
        created.ok_or(Error::OwnershipLost)
    }

    pub async fn set_template(&self, owner: &Fence, template: &str) -> Result<()> {
        let text = "UPDATE scopes SET template = $2, revision = revision + 1 WHERE id = $1";
        self.run_as(owner, sql!(text, &owner.scope_id, template)).await
    }

    pub async fn mark_collected(&self, scope_id: &str, collected: String) -> Result<()> {
        let text = "UPDATE scopes SET collected = $2 WHERE id = $1";
        sql!(text, scope_id, collected).run(&self.writer).await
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

    pub async fn deleted_scopes(&self) -> Result<Vec<String>> {
        sql!("SELECT id FROM deleted_scopes ORDER BY id")
            .all(&self.readers, |row| row.text("id"))
            .await
    }

    pub async fn mark_erased(&self, scope_id: &str) -> Result<()> {
        sql!("DELETE FROM deleted_scopes WHERE id = $1", scope_id).run(&self.writer).await
    }

    pub async fn scope_id(&self, scope: &Scope) -> Result<Option<String>> {
        let text = "SELECT id FROM scopes WHERE tenant = $1 AND name = $2";
        sql!(text, scope.tenant(), scope.name()).first(&self.readers, |row| row.text("id")).await
    }

    /// In any tenant. It gives two at most.
    pub async fn scope_ids_named(&self, name: &str) -> Result<Vec<String>> {
        let query = sql!("SELECT id FROM scopes WHERE name = $1 LIMIT 2", name);
        query.all(&self.readers, |row| row.text("id")).await
    }

    pub async fn scope_ids(&self) -> Result<Vec<String>> {
        sql!("SELECT id FROM scopes").all(&self.readers, |row| row.text("id")).await
    }

    pub async fn scope(&self, scope: &Scope) -> Result<Option<ScopeSummary>> {
        sql!(summaries!("WHERE s.tenant = $1 AND s.name = $2"), scope.tenant(), scope.name())
            .first(&self.readers, summary)
            .await
    }

    pub async fn scope_with_id(&self, scope_id: &str) -> Result<Option<ScopeSummary>> {
        sql!(summaries!("WHERE s.id = $1"), scope_id).first(&self.readers, summary).await
    }

    pub async fn hidden_scopes(&self) -> Result<Vec<ScopeSummary>> {
        sql!(summaries!("WHERE s.name < ' '")).all(&self.readers, summary).await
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
        let text = summaries!(
            "WHERE s.tenant = $1 AND s.name > $2 AND s.name >= ' ' ORDER BY s.name LIMIT $3"
        );
        sql!(text, tenant, after, limit as u64).all(&self.readers, summary).await
    }

    pub async fn tenants(&self) -> Result<Vec<String>> {
        sql!("SELECT DISTINCT tenant FROM scopes ORDER BY tenant")
            .all(&self.readers, |row| row.text("tenant"))
            .await
    }

    pub async fn services<T: DeserializeOwned>(&self, scope_id: &str) -> Result<Vec<(String, T)>> {
        services(&self.readers, scope_id).await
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
        revise(&mut transaction, &owner.scope_id).await?;
        if let Some(definition) = definition {
            sql!("INSERT INTO services VALUES ($1, $2, $3)", &owner.scope_id, name, definition)
                .run(&mut transaction)
                .await?;
        }
        transaction.commit().await
    }
}

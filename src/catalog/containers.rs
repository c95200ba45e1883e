//! The record of every container, from before it is made until after it is removed.

use serde::{Deserialize, Serialize};
use sqlx::Row;
use sqlx::sqlite::SqliteRow;

use super::{Catalog, Fence, from_json, to_json};
use crate::docker::Image;
use crate::{Coverage, Result, Scope};

/// What a later owner must know of a container, whatever the settings say by then.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ContainerFacts {
    pub engine_id: String,
    pub image: Image,
    /// Of the template, when the container was made.
    pub fingerprint: String,
    pub coverage: Coverage,
    pub excluded: Vec<String>,
    pub volumes: Vec<String>,
}

#[derive(Debug, Clone)]
pub struct ContainerRecord {
    pub name: String,
    pub scope: Option<Scope>,
    /// The instance in whose pool it is.
    pub holder: Option<String>,
    /// Whether it holds its scope's files.
    pub in_use: bool,
    pub facts: ContainerFacts,
    pub save_error: Option<String>,
}

macro_rules! containers {
    ($filter:literal) => {
        concat!("SELECT c.*, s.tenant, s.name AS scope FROM containers c LEFT JOIN scopes s ON s.id = c.scope_id ", $filter)
    };
}

fn record(row: &SqliteRow) -> Result<ContainerRecord> {
    let (name, tenant): (Option<&str>, Option<&str>) =
        (row.try_get("scope")?, row.try_get("tenant")?);
    Ok(ContainerRecord {
        name: row.try_get("name")?,
        scope: name.zip(tenant).map(|(name, tenant)| Scope::new(name).in_tenant(tenant)),
        holder: row.try_get("holder")?,
        in_use: row.try_get::<i64, _>("in_use")? != 0,
        facts: from_json(row.try_get("facts")?)?,
        save_error: row.try_get("save_error")?,
    })
}

impl Catalog {
    /// Records a container that is about to be made for a scope, or taken from a pool for it.
    pub async fn assign_container(
        &self,
        owner: &Fence,
        name: &str,
        facts: &ContainerFacts,
        in_use: bool,
    ) -> Result<()> {
        let facts = to_json(facts)?;
        let mut transaction = self.begin_as(owner).await?;
        sqlx::query("INSERT INTO containers VALUES ($1, $2, NULL, $3, $4, NULL) ON CONFLICT (name) DO UPDATE SET scope_id = $2, holder = NULL, in_use = $3")
            .bind(name)
            .bind(&owner.scope_id)
            .bind(i64::from(in_use))
            .bind(facts)
            .execute(&mut *transaction)
            .await?;
        Ok(transaction.commit().await?)
    }

    /// Records a container that is about to be made for the pool of the instance `holder`.
    pub async fn add_pooled_container(
        &self,
        holder: &str,
        name: &str,
        facts: &ContainerFacts,
    ) -> Result<()> {
        let query = sqlx::query("INSERT INTO containers VALUES ($1, NULL, $2, 0, $3, NULL)")
            .bind(name)
            .bind(holder)
            .bind(to_json(facts)?);
        Ok(query.execute(&self.writer).await.map(drop)?)
    }

    pub async fn set_save_error(&self, name: &str, error: Option<&str>) -> Result<()> {
        let query = sqlx::query("UPDATE containers SET save_error = $1 WHERE name = $2")
            .bind(error)
            .bind(name);
        Ok(query.execute(&self.writer).await.map(drop)?)
    }

    pub async fn forget_container(&self, name: &str) -> Result<()> {
        Ok(sqlx::query("DELETE FROM containers WHERE name = $1")
            .bind(name)
            .execute(&self.writer)
            .await
            .map(drop)?)
    }

    pub async fn containers_of(&self, scope_id: &str) -> Result<Vec<ContainerRecord>> {
        sqlx::query(containers!("WHERE c.scope_id = $1"))
            .bind(scope_id)
            .fetch_all(&self.readers)
            .await?
            .iter()
            .map(record)
            .collect()
    }

    pub async fn containers(&self) -> Result<Vec<ContainerRecord>> {
        sqlx::query(containers!("ORDER BY c.name"))
            .fetch_all(&self.readers)
            .await?
            .iter()
            .map(record)
            .collect()
    }
}

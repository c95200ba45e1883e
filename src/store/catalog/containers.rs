//! The record of every container, from before it is made until after it is removed.

use holdover_actors::Scope;
use serde::{Deserialize, Serialize};

use super::database::{Row, Statement, sql};
use super::{Catalog, Fence, from_json, to_json};
use crate::model::{Image, Result};
use crate::settings::Coverage;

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
    /// Who runs its commands.
    pub user: Option<String>,
}

/// One run of a container, in which its files were known to be the scope's.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Boot {
    pub id: String,
    /// Names the run of the machine that it was on.
    pub machine: String,
    /// The top-level names of the filesystems that were marked as filled.
    pub filled: Vec<String>,
}

#[derive(Debug, Clone)]
pub struct ContainerRecord {
    pub name: String,
    pub replica: String,
    pub scope: Option<Scope>,
    /// The instance in whose pool it is.
    pub holder: Option<String>,
    /// Whether it holds its scope's files.
    pub in_use: bool,
    /// If its scope went on without it, after a takeover or a power cut: the root that was the head then, or else empty.
    pub stranded_at: Option<String>,
    pub facts: ContainerFacts,
    pub save_error: Option<String>,
    /// Whether a lease or a service has run in it since its last save.
    pub dirty: bool,
    /// `None` until it has been put to use.
    pub boot: Option<Boot>,
}

impl ContainerRecord {
    /// Whether it may have files that no snapshot has.
    pub fn holds_work(&self) -> bool {
        self.in_use || self.stranded_at.is_some()
    }
}

macro_rules! containers {
    ($filter:literal) => {
        concat!("SELECT c.*, s.tenant, s.name AS scope FROM containers c LEFT JOIN scopes s ON s.id = c.scope_id ", $filter)
    };
}

fn record(row: &Row) -> Result<ContainerRecord> {
    let (name, tenant) = (row.text_or_null("scope")?, row.text_or_null("tenant")?);
    Ok(ContainerRecord {
        name: row.text("name")?,
        replica: row.text("replica")?,
        scope: name.zip(tenant).map(|(name, tenant)| Scope::new(name).in_tenant(tenant)),
        dirty: row.flag("dirty")?,
        boot: row.text_or_null("boot")?.as_deref().map(from_json).transpose()?,
        holder: row.text_or_null("holder")?,
        in_use: row.flag("in_use")?,
        stranded_at: row.text_or_null("stranded_at")?,
        facts: from_json(&row.text("facts")?)?,
        save_error: row.text_or_null("save_error")?,
    })
}

pub(super) fn set_dirty(scope_id: &str, dirty: bool) -> Statement {
    let text =
        "UPDATE containers SET dirty = $2 WHERE scope_id = $1 AND in_use = 1 AND dirty <> $2";
    sql!(text, scope_id, dirty)
}

/// From then on, what the scope's container holds can only become a side snapshot, unless it is the
/// one called `except`.
pub(super) fn strand(scope_id: &str, except: &str) -> Statement {
    let text = "UPDATE containers SET in_use = 0, save_error = NULL,
            stranded_at = COALESCE((SELECT root FROM snapshots n JOIN scopes s ON s.id = n.scope_id AND s.head = n.number WHERE s.id = $1), '')
        WHERE scope_id = $1 AND in_use = 1 AND name <> $2";
    sql!(text, scope_id, except)
}

impl Catalog {
    /// Records a scope's container. It holds the scope's files in `boot`. Without one it holds none:
    /// it is about to be made, or to be removed.
    pub async fn assign_container(
        &self,
        owner: &Fence,
        name: &str,
        facts: &ContainerFacts,
        boot: Option<&Boot>,
    ) -> Result<()> {
        let mut transaction = self.begin_as(owner).await?;
        self.assignment(&owner.scope_id, name, facts, boot.is_some(), boot)?
            .run(&mut transaction)
            .await?;
        transaction.commit().await
    }

    pub(super) fn assignment(
        &self,
        scope_id: &str,
        name: &str,
        facts: &ContainerFacts,
        in_use: bool,
        boot: Option<&Boot>,
    ) -> Result<Statement> {
        Ok(sql!(
            "INSERT INTO containers (name, replica, scope_id, in_use, facts, boot) VALUES ($1, $2, $3, $4, $5, $6)
             ON CONFLICT (name) DO UPDATE SET scope_id = $3, holder = NULL, in_use = $4, stranded_at = NULL, dirty = 1, boot = COALESCE($6, containers.boot)",
            name, &self.replica, scope_id, in_use, to_json(facts)?, boot.map(to_json).transpose()?,
        ))
    }

    /// Says whether anything may write in the scope's container before its next save.
    pub async fn set_dirty(&self, owner: &Fence, dirty: bool) -> Result<()> {
        let mut transaction = self.begin_as(owner).await?;
        set_dirty(&owner.scope_id, dirty).run(&mut transaction).await?;
        transaction.commit().await
    }

    /// Records a container that holds work of a scope, unless the catalog knows it already.
    pub async fn remember_container(
        &self,
        scope_id: &str,
        container: &ContainerRecord,
    ) -> Result<()> {
        let ContainerRecord { name, replica, in_use, stranded_at, facts, boot, .. } = container;
        let remember = sql!(
            "INSERT INTO containers (name, replica, scope_id, in_use, stranded_at, facts, boot)
             SELECT $1, $2, id, $4, $5, $6, $7 FROM scopes WHERE id = $3 ON CONFLICT DO NOTHING",
            name,
            replica,
            scope_id,
            *in_use,
            stranded_at.clone(),
            to_json(facts)?,
            boot.as_ref().map(to_json).transpose()?,
        );
        remember.run(&self.writer).await
    }

    /// Records a container that is about to be made for the pool of the instance `holder`.
    pub async fn add_pooled_container(
        &self,
        holder: &str,
        name: &str,
        facts: &ContainerFacts,
    ) -> Result<()> {
        let text = "INSERT INTO containers (name, replica, holder, in_use, facts) VALUES ($1, $2, $3, 0, $4)";
        sql!(text, name, &self.replica, holder, to_json(facts)?).run(&self.writer).await
    }

    /// From now on, what the scope's container holds can only become a side snapshot.
    pub async fn strand_container(&self, owner: &Fence) -> Result<()> {
        let mut transaction = self.begin_as(owner).await?;
        strand(&owner.scope_id, "").run(&mut transaction).await?;
        transaction.commit().await
    }

    /// Gives up the work that a container may hold. Its replica then removes it.
    pub async fn abandon_container(&self, owner: &Fence, name: &str) -> Result<()> {
        let mut transaction = self.begin_as(owner).await?;
        let text = "UPDATE containers SET scope_id = NULL, in_use = 0, stranded_at = NULL, save_error = NULL WHERE name = $1";
        sql!(text, name).run(&mut transaction).await?;
        transaction.commit().await
    }

    /// Does nothing to a container that has been stranded meanwhile.
    pub async fn set_save_error(&self, name: &str, error: Option<&str>) -> Result<()> {
        sql!(
            "UPDATE containers SET save_error = $1 WHERE name = $2 AND in_use = 1",
            error.map(String::from),
            name
        )
        .run(&self.writer)
        .await
    }

    pub async fn set_rescue_error(&self, name: &str, error: String) -> Result<()> {
        sql!("UPDATE containers SET save_error = $1 WHERE name = $2", error, name)
            .run(&self.writer)
            .await
    }

    /// The other replica that is up, and has a container of the scope that it could not save.
    pub async fn replica_with_unsaved(&self, scope_id: &str) -> Result<Option<String>> {
        if !self.is_shared() {
            return Ok(None);
        }
        let text = "SELECT c.replica FROM containers c JOIN sessions s ON s.replica = c.replica
            WHERE c.scope_id = $1 AND c.in_use = 1 AND c.save_error IS NOT NULL AND c.replica <> $2 AND s.expires_at > now_ms()";
        sql!(text, scope_id, &self.replica).first(&self.readers, |row| row.text("replica")).await
    }

    pub async fn forget_container(&self, name: &str) -> Result<()> {
        sql!("DELETE FROM containers WHERE name = $1", name).run(&self.writer).await
    }

    /// On every replica.
    pub async fn containers_of(&self, scope_id: &str) -> Result<Vec<ContainerRecord>> {
        sql!(containers!("WHERE c.scope_id = $1"), scope_id).all(&self.readers, record).await
    }

    /// This replica's.
    pub async fn containers(&self) -> Result<Vec<ContainerRecord>> {
        sql!(containers!("WHERE c.replica = $1 ORDER BY c.name"), &self.replica)
            .all(&self.readers, record)
            .await
    }

    /// Every replica's, since some may share an engine.
    pub async fn all_containers(&self) -> Result<Vec<ContainerRecord>> {
        sql!(containers!("")).all(&self.readers, record).await
    }
}

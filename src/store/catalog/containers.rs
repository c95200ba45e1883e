//! The record of every container, from before it is made until after it is removed.

use std::time::SystemTime;

use holdover_actors::Scope;
use holdover_guest::protocol::Identity;
use serde::{Deserialize, Serialize};

use super::database::{Row, Statement, sql};
use super::{Catalog, Fence, damaged, from_json, to_json};
use crate::model::{Image, Result};
use crate::settings::Coverage;
use crate::store::snapshot::ObjectId;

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

impl From<&Identity> for Boot {
    fn from(guest: &Identity) -> Self {
        let filled = guest.filled.iter().map(|name| String::from_utf8_lossy(name).into()).collect();
        Self { id: guest.boot.clone(), machine: guest.machine_boot.clone(), filled }
    }
}

/// What a parked container holds, and for how long.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Parked {
    /// That of the snapshot which it holds.
    pub root: ObjectId,
    pub since: SystemTime,
    pub until: SystemTime,
}

/// What a container is for.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ContainerState {
    /// It waits for a scope, in the pool of this instance.
    Pooled { holder: String },
    /// It holds no scope's files: it is being made, or removed.
    Empty,
    /// It holds its scope's files. The error is that of its last save.
    InUse { error: Option<String> },
    /// It was saved and stopped, and is kept only as a cache.
    Parked(Parked),
    /// Its scope went on without it, after a takeover or a power cut, so its files can only become a
    /// side snapshot. `head` is the root of the head at that time, or empty. The error is that of its
    /// last rescue.
    Stranded { head: String, error: Option<String> },
}

impl ContainerState {
    pub fn is_in_use(&self) -> bool {
        matches!(self, Self::InUse { .. })
    }

    pub fn is_parked(&self) -> bool {
        matches!(self, Self::Parked(_))
    }

    /// Whether it may have files that no snapshot has.
    pub fn holds_work(&self) -> bool {
        matches!(self, Self::InUse { .. } | Self::Stranded { .. })
    }

    pub fn has_failed(&self) -> bool {
        matches!(self, Self::InUse { error: Some(_) } | Self::Stranded { error: Some(_), .. })
    }

    /// Its `state` and `detail` columns.
    fn columns(&self) -> Result<(&'static str, Option<String>)> {
        Ok(match self {
            Self::Parked(parked) => ("parked", Some(to_json(parked)?)),
            Self::Pooled { holder } => ("pooled", Some(holder.clone())),
            Self::Empty => ("empty", None),
            Self::InUse { .. } => ("in_use", None),
            Self::Stranded { head, .. } => ("stranded", Some(head.clone())),
        })
    }

    fn read(row: &Row) -> Result<Self> {
        let error = row.text_or_null("save_error")?;
        Ok(match (row.text("state")?.as_str(), row.text_or_null("detail")?) {
            ("pooled", Some(holder)) => Self::Pooled { holder },
            ("empty", _) => Self::Empty,
            ("parked", Some(parked)) => Self::Parked(from_json(&parked)?),
            ("in_use", _) => Self::InUse { error },
            ("stranded", Some(head)) => Self::Stranded { head, error },
            _ => return Err(damaged("a container's state")),
        })
    }
}

#[derive(Debug, Clone)]
pub struct ContainerRecord {
    pub name: String,
    pub replica: String,
    pub scope: Option<Scope>,
    pub state: ContainerState,
    pub facts: ContainerFacts,
    /// Whether a lease or a service has run in it since its last save.
    pub dirty: bool,
    /// `None` until it has been put to use.
    pub boot: Option<Boot>,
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
        state: ContainerState::read(row)?,
        facts: from_json(&row.text("facts")?)?,
    })
}

pub(super) fn set_dirty(scope_id: &str, dirty: bool) -> Statement {
    let text =
        "UPDATE containers SET dirty = $2 WHERE scope_id = $1 AND state = 'in_use' AND dirty <> $2";
    sql!(text, scope_id, dirty)
}

/// From then on, the scope's container is never saved.
pub(super) fn empty(scope_id: &str) -> Statement {
    let text = "UPDATE containers SET state = 'empty', save_error = NULL WHERE scope_id = $1 AND state = 'in_use'";
    sql!(text, scope_id)
}

/// From then on, what the scope's container holds can only become a side snapshot, unless it is the
/// one called `except`.
pub(super) fn strand(scope_id: &str, except: &str) -> Statement {
    let text = "UPDATE containers SET state = 'stranded', save_error = NULL,
        detail = COALESCE((SELECT root FROM snapshots n JOIN scopes s ON s.id = n.scope_id AND s.head = n.number WHERE s.id = $1), '')
        WHERE scope_id = $1 AND state = 'in_use' AND name <> $2";
    sql!(text, scope_id, except)
}

pub(super) fn assignment(scope_id: Option<&str>, container: &ContainerRecord) -> Result<Statement> {
    let text = "INSERT INTO containers (name, replica, scope_id, state, detail, facts, boot) VALUES ($1, $2, $3, $4, $5, $6, $7)
        ON CONFLICT (name) DO UPDATE SET replica = $2, scope_id = $3, state = $4, detail = $5, dirty = 1, boot = COALESCE($7, containers.boot)";
    let ContainerRecord { name, replica, facts, boot, .. } = container;
    let ((state, detail), boot) =
        (container.state.columns()?, boot.as_ref().map(to_json).transpose()?);
    Ok(sql!(text, name, replica, scope_id.map(String::from), state, detail, to_json(facts)?, boot))
}

impl Catalog {
    /// Records a scope's container. A container that is in use counts as dirty from then on.
    pub async fn assign_container(&self, owner: &Fence, container: &ContainerRecord) -> Result<()> {
        self.run_as(owner, assignment(Some(&owner.scope_id), container)?).await
    }

    /// Makes a container that another replica had this one's.
    pub async fn adopt_container(&self, owner: &Fence, name: &str) -> Result<()> {
        let text = "UPDATE containers SET replica = $1 WHERE name = $2";
        self.run_as(owner, sql!(text, &self.replica, name)).await
    }

    /// The containers of the other replicas that are down.
    pub async fn orphaned_containers(&self) -> Result<Vec<ContainerRecord>> {
        let text = containers!(
            "WHERE c.replica <> $1 AND c.replica NOT IN (SELECT replica FROM sessions WHERE expires_at > now_ms())"
        );
        sql!(text, &self.replica).all(&self.readers, record).await
    }

    /// Makes one of those this replica's, unless another has been first.
    pub async fn adopt_orphan(&self, orphan: &ContainerRecord) -> Result<()> {
        let text = "UPDATE containers SET replica = $1 WHERE name = $2 AND replica = $3";
        sql!(text, &self.replica, &orphan.name, &orphan.replica).run(&self.writer).await
    }

    /// Says whether anything may write in the scope's container before its next save.
    pub async fn set_dirty(&self, owner: &Fence, dirty: bool) -> Result<()> {
        self.run_as(owner, set_dirty(&owner.scope_id, dirty)).await
    }

    /// Records a container that holds work of a scope, unless the catalog knows it already or the
    /// scope has been deleted.
    pub async fn remember_container(
        &self,
        scope_id: &str,
        container: &ContainerRecord,
    ) -> Result<()> {
        let text = "INSERT INTO containers (name, replica, scope_id, state, detail, facts, boot)
            SELECT $1, $2, id, $4, $5, $6, $7 FROM scopes WHERE id = $3 AND name >= ' ' ON CONFLICT DO NOTHING";
        Statement(text, assignment(Some(scope_id), container)?.1).run(&self.writer).await
    }

    /// Records a container that is about to be made for a pool.
    pub async fn add_pooled_container(&self, container: &ContainerRecord) -> Result<()> {
        assignment(None, container)?.run(&self.writer).await
    }

    /// From now on, what the scope's container holds can only become a side snapshot.
    pub async fn strand_container(&self, owner: &Fence) -> Result<()> {
        self.run_as(owner, strand(&owner.scope_id, "")).await
    }

    /// Gives up the work that a container may hold. Its replica then removes it.
    pub async fn abandon_container(&self, owner: &Fence, name: &str) -> Result<()> {
        let text = "UPDATE containers SET scope_id = NULL, state = 'empty', detail = NULL, save_error = NULL WHERE name = $1";
        self.run_as(owner, sql!(text, name)).await
    }

    /// Gives up a container, and says so, if it is still parked.
    pub async fn abandon_parked(&self, name: &str) -> Result<bool> {
        let text = "UPDATE containers SET scope_id = NULL, state = 'empty', detail = NULL WHERE name = $1 AND state = 'parked' RETURNING 1";
        sql!(text, name).any(&self.writer).await
    }

    /// Notes how a container's last save or rescue ended, unless its state or its replica has changed since.
    pub async fn set_container_error(
        &self,
        name: &str,
        state: &ContainerState,
        error: Option<String>,
    ) -> Result<()> {
        let text =
            "UPDATE containers SET save_error = $1 WHERE name = $2 AND state = $3 AND replica = $4";
        sql!(text, error, name, state.columns()?.0, &self.replica).run(&self.writer).await
    }

    /// The other replica that is up, and has a container of the scope that it could not save.
    pub async fn replica_with_unsaved(&self, scope_id: &str) -> Result<Option<String>> {
        if !self.is_shared() {
            return Ok(None);
        }
        let text = "SELECT c.replica FROM containers c JOIN sessions s ON s.replica = c.replica
            WHERE c.scope_id = $1 AND c.state = 'in_use' AND c.save_error IS NOT NULL AND c.replica <> $2 AND s.expires_at > now_ms()";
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

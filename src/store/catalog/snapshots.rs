//! Snapshots and their names.

use std::collections::HashSet;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::database::{Row, Statement, Transaction, sql};
use super::scopes::revise;
use super::{
    Catalog, Fence, Source, containers, damaged, forks, from_json, from_millis, now, packs,
    to_json, to_millis,
};
use crate::model::{Error, ImageRef, Origin, Result, Snapshot, SnapshotRef};
use crate::store::snapshot::{ObjectId, PackRecord, Totals};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NewSnapshot {
    pub root: ObjectId,
    pub image: Option<ImageRef>,
    pub origin: Origin,
    pub totals: Totals,
    pub changed_files: u64,
    pub bytes_written: u64,
    /// Whether the workspace's owners are those of a tar, and not yet those of a sandbox.
    pub imported: bool,
    /// The sandbox's user when it was saved.
    pub user: Option<String>,
    /// The label of the lease that made it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
}

impl NewSnapshot {
    /// One whose tree is still to be filled in.
    pub fn blank(origin: Origin) -> Self {
        Self {
            root: ObjectId([0; 32]),
            image: None,
            origin,
            totals: Totals::default(),
            changed_files: 0,
            bytes_written: 0,
            imported: false,
            user: None,
            label: None,
        }
    }
}

/// Why a head moves, which decides what else changes in the same transaction.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Cause {
    /// The scope's container, if it has one, holds the new head. With `is_final`, nothing in it
    /// writes any more.
    Saved { is_final: bool },
    /// Its container holds the old head, which must never be saved over the new one.
    RolledBack,
    /// The scope's first head is another scope's snapshot.
    Forked(Source),
}

impl Cause {
    pub const FINAL_SAVE: Self = Self::Saved { is_final: true };
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SnapshotRecord {
    pub number: u64,
    pub created_at: SystemTime,
    pub names: Vec<String>,
    pub content: NewSnapshot,
}

impl SnapshotRecord {
    /// Whether it stands beside the line of the scope's heads.
    pub fn is_side(&self) -> bool {
        self.content.origin == Origin::Rescue
    }

    /// The one that `wanted` names, from a history that has its newest first.
    pub fn pick(history: Vec<Self>, wanted: &SnapshotRef) -> Result<Self> {
        let found = history.into_iter().find(|snapshot| match wanted {
            SnapshotRef::Latest => !snapshot.is_side(),
            SnapshotRef::Number(number) => snapshot.number == *number,
            SnapshotRef::Name(name) => snapshot.names.contains(name),
        });
        found.ok_or_else(|| Error::SnapshotNotFound(format!("{:?}", wanted.to_string())))
    }
}

impl From<SnapshotRecord> for Snapshot {
    fn from(SnapshotRecord { number, created_at, names, content }: SnapshotRecord) -> Self {
        Self {
            number,
            created_at,
            names,
            label: content.label,
            origin: content.origin,
            image: content.image.map(|image| image.name),
            files: content.totals.files,
            bytes: content.totals.bytes,
            changed_files: content.changed_files,
            bytes_written: content.bytes_written,
        }
    }
}

fn record(row: &Row) -> Result<SnapshotRecord> {
    Ok(SnapshotRecord {
        number: row.count("number")?,
        created_at: from_millis(row.number("created_at")?),
        names: Vec::new(),
        content: NewSnapshot {
            root: ObjectId::from_hex(&row.text("root")?)
                .ok_or_else(|| damaged("a snapshot's root"))?,
            image: row.text_or_null("image")?.as_deref().map(from_json).transpose()?,
            origin: Origin::parse(&row.text("origin")?)
                .ok_or_else(|| damaged("a snapshot's origin"))?,
            totals: Totals { files: row.count("files")?, bytes: row.count("bytes")? },
            changed_files: row.count("changed_files")?,
            bytes_written: row.count("bytes_written")?,
            imported: row.flag("imported")?,
            user: row.text_or_null("sandbox_user")?,
            label: row.text_or_null("label")?,
        },
    })
}

pub(super) async fn insert(
    transaction: &mut Transaction,
    scope_id: &str,
    snapshot: &SnapshotRecord,
) -> Result<()> {
    let SnapshotRecord { number, created_at, names, content } = snapshot;
    let insert = sql!(
        "INSERT INTO snapshots VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13)",
        scope_id,
        *number,
        content.root.to_string(),
        content.image.as_ref().map(to_json).transpose()?,
        content.origin.as_str(),
        to_millis(*created_at),
        content.totals.files,
        content.totals.bytes,
        content.changed_files,
        content.bytes_written,
        content.imported,
        content.user.clone(),
        content.label.clone(),
    );
    insert.run(&mut *transaction).await?;
    for name in names {
        let text = "INSERT INTO snapshot_names VALUES ($1, $2, $3) ON CONFLICT (scope_id, name) DO UPDATE SET number = $3";
        sql!(text, scope_id, name, *number).run(&mut *transaction).await?;
    }
    Ok(())
}

/// Gives a snapshot the scope's next number, and records it with its new packs.
async fn append(
    transaction: &mut Transaction,
    scope_id: &str,
    content: NewSnapshot,
    packs: &[PackRecord],
) -> Result<SnapshotRecord> {
    let text = "SELECT number FROM snapshots WHERE scope_id = $1 ORDER BY number DESC LIMIT 1";
    let newest = sql!(text, scope_id).first(&mut *transaction, |row| row.count("number")).await?;
    let number = newest.unwrap_or(0) + 1;
    let mut snapshot =
        SnapshotRecord { number, created_at: from_millis(now()), names: Vec::new(), content };
    snapshot.names.extend(snapshot.is_side().then(|| format!("rescued-{number}")));
    insert(transaction, scope_id, &snapshot).await?;
    packs::insert(transaction, scope_id, packs).await.map(|()| snapshot)
}

fn select_head(scope_id: &str) -> Statement {
    sql!(
        "SELECT * FROM snapshots WHERE scope_id = $1 AND number = (SELECT head FROM scopes WHERE id = $1)",
        scope_id
    )
}

pub(super) fn select_all(scope_id: &str) -> [Statement; 2] {
    [
        sql!("SELECT * FROM snapshots WHERE scope_id = $1 ORDER BY number DESC", scope_id),
        sql!("SELECT name, number FROM snapshot_names WHERE scope_id = $1 ORDER BY name", scope_id),
    ]
}

/// The snapshots that the two statements of [`select_all`] gave, newest first.
pub(super) fn with_names(snapshots: Vec<Row>, names: Vec<Row>) -> Result<Vec<SnapshotRecord>> {
    let mut snapshots = snapshots.iter().map(record).collect::<Result<Vec<_>>>()?;
    for row in names {
        let number = row.count("number")?;
        if let Ok(index) = snapshots.binary_search_by(|snapshot| number.cmp(&snapshot.number)) {
            snapshots[index].names.push(row.text("name")?);
        }
    }
    Ok(snapshots)
}

impl Catalog {
    /// Makes a snapshot the scope's head, if the head is still `after`. Its packs are durable.
    /// Gives the new revision.
    pub async fn commit(
        &self,
        owner: &Fence,
        after: u64,
        content: NewSnapshot,
        packs: &[PackRecord],
        cause: &Cause,
    ) -> Result<(SnapshotRecord, u64)> {
        let (mut transaction, scope_id) = (self.begin_as(owner).await?, &owner.scope_id);
        let snapshot = append(&mut transaction, scope_id, content, packs).await?;
        let advance = sql!(
            "UPDATE scopes SET head = $2, used_at = $3, revision = revision + 1 WHERE id = $1 AND head = $4 RETURNING revision",
            scope_id,
            snapshot.number,
            to_millis(snapshot.created_at),
            after,
        );
        let revision = advance.first(&mut transaction, |row| row.count("revision")).await?;
        let revision = revision.ok_or(Error::OwnershipLost)?;
        let change = match cause {
            Cause::Saved { is_final } => containers::set_dirty(scope_id, !is_final),
            Cause::RolledBack => containers::empty(scope_id),
            Cause::Forked(source) => {
                if forks::is_hidden(&self.hold_source(&mut transaction, source).await?) {
                    return Err(Error::SnapshotNotFound(source.number.to_string()));
                }
                forks::insert(scope_id, source)
            }
        };
        change.run(&mut transaction).await?;
        transaction.commit().await.map(|()| (snapshot, revision))
    }

    /// Keeps what a stranded container held as a named snapshot, and leaves the head where it is.
    /// That needs no ownership, but a catalog that has reached the revision that is `published` in the
    /// store, and that still has the packs and the source which the snapshot relies on.
    pub async fn commit_beside(
        &self,
        scope_id: &str,
        (published, relies_on, has_source): (u64, &[PackRecord], bool),
        container: &str,
        content: NewSnapshot,
        packs: &[PackRecord],
    ) -> Result<SnapshotRecord> {
        let (mut transaction, now) = self.begin_on(scope_id).await?;
        let text = "UPDATE containers SET state = 'empty', detail = NULL WHERE name = $1 AND scope_id = $2 AND state = 'stranded' RETURNING 1";
        let listed =
            packs::select_all(scope_id).all(&mut transaction, |row| row.text("id")).await?;
        let listed = HashSet::<String>::from_iter(listed);
        if now.is_some_and(|now| now.revision < published)
            || relies_on.iter().any(|pack| !listed.contains(&pack.id))
            || (has_source && forks::source_of(&mut transaction, scope_id).await?.is_none())
            || !sql!(text, container, scope_id).any(&mut transaction).await?
        {
            return Err(Error::SaveCancelled);
        }
        let snapshot = append(&mut transaction, scope_id, content, packs).await?;
        revise(&mut transaction, scope_id).await?;
        transaction.commit().await.map(|()| snapshot)
    }

    /// A scope's snapshots, newest first.
    pub async fn snapshots(&self, scope_id: &str) -> Result<Vec<SnapshotRecord>> {
        let [snapshots, names] = select_all(scope_id);
        with_names(snapshots.rows(&self.readers).await?, names.rows(&self.readers).await?)
    }

    /// Like [`Self::snapshots`], unless the catalog has gone back in time or has another owner.
    pub async fn snapshots_as(&self, owner: &Fence) -> Result<Vec<SnapshotRecord>> {
        let [snapshots, names] = select_all(&owner.scope_id);
        with_names(self.rows_as(owner, snapshots).await?, self.rows_as(owner, names).await?)
    }

    /// It waits for any commit that is still under way, though its caller has given up.
    pub async fn head(&self, scope_id: &str) -> Result<Option<SnapshotRecord>> {
        self.read_settled(scope_id, select_head(scope_id)).await?.first().map(record).transpose()
    }

    /// Like [`Self::head`], unless the catalog has gone back in time or has another owner.
    pub async fn head_as(&self, owner: &Fence) -> Result<Option<SnapshotRecord>> {
        self.rows_as(owner, select_head(&owner.scope_id)).await?.first().map(record).transpose()
    }

    /// Points a name at a snapshot, and says whether there is such a snapshot.
    pub async fn name_snapshot(&self, scope_id: &str, name: &str, number: u64) -> Result<bool> {
        let (mut transaction, _) = self.begin_on(scope_id).await?;
        let point = sql!(
            "INSERT INTO snapshot_names SELECT scope_id, $2, number FROM snapshots WHERE scope_id = $1 AND number = $3
             ON CONFLICT (scope_id, name) DO UPDATE SET number = $3 RETURNING 1",
            scope_id, name, number,
        );
        let named = point.any(&mut transaction).await?;
        revise(&mut transaction, scope_id).await?;
        transaction.commit().await.map(|()| named)
    }

    /// Says whether there was such a name.
    pub async fn remove_snapshot_name(&self, scope_id: &str, name: &str) -> Result<bool> {
        let remove = sql!(
            "DELETE FROM snapshot_names WHERE scope_id = $1 AND name = $2 RETURNING 1",
            scope_id,
            name
        );
        let (mut transaction, _) = self.begin_on(scope_id).await?;
        let removed = !name.contains('\0') && remove.any(&mut transaction).await?;
        revise(&mut transaction, scope_id).await?;
        transaction.commit().await.map(|()| removed)
    }

    /// The ids of the images that some snapshot or container needs.
    pub async fn images_in_use(&self) -> Result<HashSet<String>> {
        // Containers first: one is recorded before, and forgotten after, the snapshots that it makes.
        let containers = self.all_containers().await?;
        let running = containers.into_iter().map(|container| container.facts.image.reference.id);
        let id = |row: &Row| Ok(from_json::<ImageRef>(&row.text("image")?)?.id);
        let saved = sql!("SELECT DISTINCT image FROM snapshots WHERE image IS NOT NULL");
        Ok(running.chain(saved.all(&self.readers, id).await?).collect())
    }
}

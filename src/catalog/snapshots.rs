//! Snapshots and their names.

use std::collections::HashSet;
use std::time::SystemTime;

use super::database::{Row, Transaction, sql};
use super::{Catalog, Fence, damaged, from_json, from_millis, now, packs, to_json, to_millis};
use crate::docker::ImageRef;
use crate::snapshot::{ObjectId, PackRecord, Totals};
use crate::{Error, Origin, Result};

#[derive(Debug, Clone)]
pub struct NewSnapshot {
    pub root: ObjectId,
    pub image: Option<ImageRef>,
    pub origin: Origin,
    pub totals: Totals,
    pub changed_files: u64,
    pub bytes_written: u64,
    /// Whether the workspace's owners are those of a tar, and not yet those of a sandbox.
    pub imported: bool,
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
        }
    }
}

#[derive(Debug, Clone)]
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
        "INSERT INTO snapshots VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)",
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
    );
    insert.run(&mut *transaction).await?;
    for name in names {
        let text = "INSERT INTO snapshot_names VALUES ($1, $2, $3) ON CONFLICT (scope_id, name) DO UPDATE SET number = $3";
        sql!(text, scope_id, name, *number).run(&mut *transaction).await?;
    }
    Ok(())
}

impl Catalog {
    /// Makes a snapshot the scope's head, if the head is still `after`. Its packs are durable.
    pub async fn commit(
        &self,
        owner: &Fence,
        after: u64,
        content: NewSnapshot,
        packs: &[PackRecord],
    ) -> Result<SnapshotRecord> {
        let (mut transaction, created_at) = (self.writer.begin().await?, now());
        let advance = sql!(
            "UPDATE scopes SET head = (SELECT COALESCE(MAX(number), 0) + 1 FROM snapshots WHERE scope_id = $1), used_at = $2
             WHERE id = $1 AND epoch = $3 AND head = $4 RETURNING head",
            &owner.scope_id, created_at, owner.epoch, after,
        );
        let number = advance
            .first(&mut transaction, |row| row.count("head"))
            .await?
            .ok_or(Error::OwnershipLost)?;
        let snapshot = SnapshotRecord {
            number,
            created_at: from_millis(created_at),
            names: Vec::new(),
            content,
        };
        insert(&mut transaction, &owner.scope_id, &snapshot).await?;
        packs::insert(&mut transaction, &owner.scope_id, packs).await?;
        transaction.commit().await.map(|()| snapshot)
    }

    /// Keeps what a stranded container held as a named snapshot, and leaves the head where it is.
    pub async fn commit_beside(
        &self,
        owner: &Fence,
        container: &str,
        content: NewSnapshot,
        packs: &[PackRecord],
    ) -> Result<SnapshotRecord> {
        let mut transaction = self.begin_as(owner).await?;
        let newest = sql!(
            "SELECT number FROM snapshots WHERE scope_id = $1 ORDER BY number DESC LIMIT 1",
            &owner.scope_id
        );
        let number =
            newest.first(&mut transaction, |row| row.count("number")).await?.unwrap_or(0) + 1;
        let snapshot = SnapshotRecord {
            number,
            created_at: SystemTime::now(),
            names: vec![format!("rescued-{number}")],
            content,
        };
        insert(&mut transaction, &owner.scope_id, &snapshot).await?;
        packs::insert(&mut transaction, &owner.scope_id, packs).await?;
        sql!("UPDATE containers SET stranded_at = NULL WHERE name = $1", container)
            .run(&mut transaction)
            .await?;
        transaction.commit().await.map(|()| snapshot)
    }

    /// A scope's snapshots, newest first.
    pub async fn snapshots(&self, scope_id: &str) -> Result<Vec<SnapshotRecord>> {
        let mut snapshots =
            sql!("SELECT * FROM snapshots WHERE scope_id = $1 ORDER BY number DESC", scope_id)
                .all(&self.readers, record)
                .await?;
        let names = sql!(
            "SELECT name, number FROM snapshot_names WHERE scope_id = $1 ORDER BY name",
            scope_id
        );
        for (name, number) in
            names.all(&self.readers, |row| Ok((row.text("name")?, row.count("number")?))).await?
        {
            if let Ok(index) = snapshots.binary_search_by(|snapshot| number.cmp(&snapshot.number)) {
                snapshots[index].names.push(name);
            }
        }
        Ok(snapshots)
    }

    /// Read behind any commit whose caller stopped waiting for it.
    pub async fn head(&self, scope_id: &str) -> Result<Option<SnapshotRecord>> {
        let head = sql!(
            "SELECT * FROM snapshots WHERE scope_id = $1 AND number = (SELECT head FROM scopes WHERE id = $1)",
            scope_id
        );
        self.read_settled(scope_id, head, record).await.map(|mut found| found.pop())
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
        transaction.commit().await.map(|()| named)
    }

    /// Says whether there was such a name.
    pub async fn remove_snapshot_name(&self, scope_id: &str, name: &str) -> Result<bool> {
        let remove = sql!(
            "DELETE FROM snapshot_names WHERE scope_id = $1 AND name = $2 RETURNING 1",
            scope_id,
            name
        );
        Ok(!name.contains('\0') && remove.any(&self.writer).await?)
    }

    /// The ids of the images that some snapshot or container needs.
    pub async fn images_in_use(&self) -> Result<HashSet<String>> {
        // Containers first: one is recorded before, and forgotten after, the snapshots that it makes.
        let running = self
            .all_containers()
            .await?
            .into_iter()
            .map(|container| container.facts.image.reference.id);
        let saved = sql!("SELECT DISTINCT image FROM snapshots WHERE image IS NOT NULL");
        Ok(running
            .chain(
                saved
                    .all(&self.readers, |row| Ok(from_json::<ImageRef>(&row.text("image")?)?.id))
                    .await?,
            )
            .collect())
    }
}

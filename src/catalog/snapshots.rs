//! Snapshots, their names, their packs, and the pins of their readers.

use std::collections::HashSet;
use std::time::{Duration, SystemTime};

use sqlx::Row;
use sqlx::sqlite::SqliteRow;

use super::scopes::taken_over;
use super::{Catalog, Fence, Transaction, from_json, from_millis, now, to_json};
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

/// What one collection changes, all at once.
pub struct Collection<'a> {
    pub snapshots_removed: &'a [u64],
    pub packs_removed: &'a [String],
    pub packs_added: &'a [PackRecord],
}

fn record(row: &SqliteRow) -> Result<SnapshotRecord> {
    let damaged = || Error::Catalog("a snapshot's record is damaged".into());
    Ok(SnapshotRecord {
        number: row.try_get("number")?,
        created_at: from_millis(row.try_get("created_at")?),
        names: Vec::new(),
        content: NewSnapshot {
            root: ObjectId::from_hex(row.try_get("root")?).ok_or_else(damaged)?,
            image: row.try_get::<Option<&str>, _>("image")?.map(from_json).transpose()?,
            origin: Origin::parse(row.try_get("origin")?).ok_or_else(damaged)?,
            totals: Totals { files: row.try_get("files")?, bytes: row.try_get("bytes")? },
            changed_files: row.try_get("changed_files")?,
            bytes_written: row.try_get("bytes_written")?,
            imported: row.try_get::<i64, _>("imported")? != 0,
        },
    })
}

async fn add_packs(
    transaction: &mut Transaction,
    scope_id: &str,
    packs: &[PackRecord],
) -> Result<()> {
    for pack in packs {
        sqlx::query("INSERT INTO packs VALUES ($1, (SELECT COALESCE(MAX(position), 0) + 1 FROM packs WHERE scope_id = $1), $2, $3, $4, 1)")
            .bind(scope_id)
            .bind(&pack.id)
            .bind(pack.bytes as i64)
            .bind(i64::from(pack.objects))
            .execute(&mut **transaction)
            .await?;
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
        let (number, created_at, image) =
            (after + 1, now(), content.image.as_ref().map(to_json).transpose()?);
        let mut transaction = self.begin().await?;
        let moved = sqlx::query("UPDATE scopes SET head = $1, used_at = $2 WHERE id = $3 AND epoch = $4 AND head = $1 - 1")
            .bind(number as i64)
            .bind(created_at)
            .bind(&owner.scope_id)
            .bind(owner.epoch())
            .execute(&mut *transaction)
            .await?;
        if moved.rows_affected() != 1 {
            return Err(taken_over());
        }
        sqlx::query("INSERT INTO snapshots VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)")
            .bind(&owner.scope_id)
            .bind(number as i64)
            .bind(content.root.to_string())
            .bind(image)
            .bind(content.origin.as_str())
            .bind(created_at)
            .bind(content.totals.files as i64)
            .bind(content.totals.bytes as i64)
            .bind(content.changed_files as i64)
            .bind(content.bytes_written as i64)
            .bind(i64::from(content.imported))
            .execute(&mut *transaction)
            .await?;
        add_packs(&mut transaction, &owner.scope_id, packs).await?;
        transaction.commit().await?;
        Ok(SnapshotRecord {
            number,
            created_at: from_millis(created_at),
            names: Vec::new(),
            content,
        })
    }

    /// A scope's snapshots, newest first.
    pub async fn snapshots(&self, scope_id: &str) -> Result<Vec<SnapshotRecord>> {
        let rows = sqlx::query("SELECT * FROM snapshots WHERE scope_id = $1 ORDER BY number DESC")
            .bind(scope_id)
            .fetch_all(&self.readers)
            .await?;
        let mut snapshots = rows.iter().map(record).collect::<Result<Vec<_>>>()?;
        let names = sqlx::query_as::<_, (String, u64)>(
            "SELECT name, number FROM snapshot_names WHERE scope_id = $1 ORDER BY name",
        );
        for (name, number) in names.bind(scope_id).fetch_all(&self.readers).await? {
            if let Ok(index) = snapshots.binary_search_by(|snapshot| number.cmp(&snapshot.number)) {
                snapshots[index].names.push(name);
            }
        }
        Ok(snapshots)
    }

    /// Read through the writer, behind any commit whose caller stopped waiting for it.
    pub async fn head(&self, scope_id: &str) -> Result<Option<SnapshotRecord>> {
        let query =
            sqlx::query("SELECT * FROM snapshots WHERE scope_id = $1 ORDER BY number DESC LIMIT 1")
                .bind(scope_id);
        query.fetch_optional(&self.writer).await?.as_ref().map(record).transpose()
    }

    /// Read through the writer, like [`Self::head`]: a pack missed here could be deleted as a stray.
    pub async fn packs(&self, scope_id: &str) -> Result<Vec<PackRecord>> {
        let query = sqlx::query_as(
            "SELECT id, bytes, objects, trusted FROM packs WHERE scope_id = $1 ORDER BY position",
        )
        .bind(scope_id);
        Ok(query
            .fetch_all(&self.writer)
            .await?
            .into_iter()
            .map(|(id, bytes, objects, trusted)| PackRecord { id, bytes, objects, trusted })
            .collect())
    }

    pub async fn distrust_packs(&self, scope_id: &str) -> Result<()> {
        Ok(sqlx::query("UPDATE packs SET trusted = 0 WHERE scope_id = $1")
            .bind(scope_id)
            .execute(&self.writer)
            .await
            .map(drop)?)
    }

    /// Points a name at a snapshot, and says whether there is such a snapshot.
    pub async fn name_snapshot(&self, scope_id: &str, name: &str, number: u64) -> Result<bool> {
        let query = sqlx::query(
            "INSERT INTO snapshot_names SELECT scope_id, $2, number FROM snapshots WHERE scope_id = $1 AND number = $3
            ON CONFLICT (scope_id, name) DO UPDATE SET number = $3",
        );
        Ok(query
            .bind(scope_id)
            .bind(name)
            .bind(number as i64)
            .execute(&self.writer)
            .await?
            .rows_affected()
            > 0)
    }

    /// Says whether there was such a name.
    pub async fn remove_snapshot_name(&self, scope_id: &str, name: &str) -> Result<bool> {
        let query = sqlx::query("DELETE FROM snapshot_names WHERE scope_id = $1 AND name = $2")
            .bind(scope_id)
            .bind(name);
        Ok(query.execute(&self.writer).await?.rows_affected() > 0)
    }

    /// Applies a collection, unless somebody is reading the scope or has just named one of the
    /// snapshots. Says whether it did.
    pub async fn collect(&self, owner: &Fence, collection: Collection<'_>) -> Result<bool> {
        let scope_id = &owner.scope_id;
        let mut transaction = self.begin_as(owner).await?;
        sqlx::query("DELETE FROM pins WHERE scope_id = $1 AND expires_at < $2")
            .bind(scope_id)
            .bind(now())
            .execute(&mut *transaction)
            .await?;
        let pinned = sqlx::query("SELECT 1 FROM pins WHERE scope_id = $1")
            .bind(scope_id)
            .fetch_optional(&mut *transaction)
            .await?;
        let named: Vec<u64> =
            sqlx::query_scalar("SELECT number FROM snapshot_names WHERE scope_id = $1")
                .bind(scope_id)
                .fetch_all(&mut *transaction)
                .await?;
        let named: HashSet<u64> = named.into_iter().collect();
        if pinned.is_some()
            || collection.snapshots_removed.iter().any(|number| named.contains(number))
        {
            return Ok(false);
        }
        for number in collection.snapshots_removed {
            sqlx::query("DELETE FROM snapshots WHERE scope_id = $1 AND number = $2")
                .bind(scope_id)
                .bind(*number as i64)
                .execute(&mut *transaction)
                .await?;
        }
        add_packs(&mut transaction, scope_id, collection.packs_added).await?;
        for pack in collection.packs_removed {
            sqlx::query("DELETE FROM packs WHERE scope_id = $1 AND id = $2")
                .bind(scope_id)
                .bind(pack)
                .execute(&mut *transaction)
                .await?;
        }
        transaction.commit().await?;
        Ok(true)
    }

    /// Makes or renews a pin. Once the scope is deleted this does nothing.
    pub async fn pin(&self, scope_id: &str, pin: &str, lifetime: Duration) -> Result<()> {
        let query = sqlx::query(
            "INSERT INTO pins SELECT $1, id, $3 FROM scopes WHERE id = $2 ON CONFLICT (id) DO UPDATE SET expires_at = $3",
        );
        Ok(query
            .bind(pin)
            .bind(scope_id)
            .bind(now() + lifetime.as_millis() as i64)
            .execute(&self.writer)
            .await
            .map(drop)?)
    }

    pub async fn unpin(&self, pin: &str) -> Result<()> {
        Ok(sqlx::query("DELETE FROM pins WHERE id = $1")
            .bind(pin)
            .execute(&self.writer)
            .await
            .map(drop)?)
    }

    pub async fn is_pinned(&self, scope_id: &str) -> Result<bool> {
        let query = sqlx::query("SELECT 1 FROM pins WHERE scope_id = $1 AND expires_at >= $2")
            .bind(scope_id)
            .bind(now());
        Ok(query.fetch_optional(&self.readers).await?.is_some())
    }

    /// The ids of the images that some snapshot or container needs.
    pub async fn images_in_use(&self) -> Result<HashSet<String>> {
        // Containers first: one is recorded before, and forgotten after, the snapshots that it makes.
        let mut ids: HashSet<String> = self
            .containers()
            .await?
            .into_iter()
            .map(|container| container.facts.image.reference.id)
            .collect();
        let images: Vec<String> =
            sqlx::query_scalar("SELECT DISTINCT image FROM snapshots WHERE image IS NOT NULL")
                .fetch_all(&self.readers)
                .await?;
        for image in images {
            ids.insert(from_json::<ImageRef>(&image)?.id);
        }
        Ok(ids)
    }
}

//! The catalog's rows for a scope's packs, and the pins that keep collection from their readers.

use std::time::Duration;

use super::database::{Row, Statement, Transaction, sql};
use super::scopes::revise;
use super::{Catalog, Fence, damaged};
use crate::model::Result;
use crate::store::snapshot::PackRecord;

/// What one collection changes, all at once.
#[derive(Default)]
pub struct Collection<'a> {
    pub snapshots_removed: &'a [u64],
    pub packs_removed: &'a [String],
    pub packs_added: &'a [PackRecord],
    /// Whether the scope stops resting on another's snapshot.
    pub leaves_source: bool,
}

pub(super) fn select_all(scope_id: &str) -> Statement {
    sql!("SELECT * FROM packs WHERE scope_id = $1 ORDER BY position", scope_id)
}

pub(super) fn record(row: &Row) -> Result<PackRecord> {
    let objects = row.count("objects")?.try_into().map_err(damaged)?;
    Ok(PackRecord {
        id: row.text("id")?,
        bytes: row.count("bytes")?,
        objects,
        trusted: row.flag("trusted")?,
    })
}

pub(super) async fn insert(
    transaction: &mut Transaction,
    scope_id: &str,
    packs: &[PackRecord],
) -> Result<()> {
    let text = "INSERT INTO packs VALUES ($1, (SELECT COALESCE(MAX(position), 0) + 1 FROM packs WHERE scope_id = $1), $2, $3, $4, $5)";
    for pack in packs {
        sql!(text, scope_id, &pack.id, pack.bytes, i64::from(pack.objects), pack.trusted)
            .run(&mut *transaction)
            .await?;
    }
    Ok(())
}

impl Catalog {
    /// Waits for any change to the scope whose caller has stopped waiting for it, and then reads.
    pub(super) async fn read_settled(&self, scope_id: &str, query: Statement) -> Result<Vec<Row>> {
        if self.is_shared() {
            let wait = sql!("SELECT 1 FROM scopes WHERE id = $1 FOR SHARE", scope_id);
            wait.run(&self.writer).await?;
        }
        query.rows(&self.writer).await
    }

    /// Waits for running changes, since a pack that this missed could be deleted as a stray.
    pub async fn packs(&self, scope_id: &str) -> Result<Vec<PackRecord>> {
        self.read_settled(scope_id, select_all(scope_id)).await?.iter().map(record).collect()
    }

    /// Like [`Self::packs`], unless the catalog has gone back in time or has another owner.
    pub async fn packs_as(&self, owner: &Fence) -> Result<Vec<PackRecord>> {
        self.rows_as(owner, select_all(&owner.scope_id)).await?.iter().map(record).collect()
    }

    pub async fn distrust_packs(&self, scope_id: &str) -> Result<()> {
        let (mut transaction, _) = self.begin_on(scope_id).await?;
        for text in [
            "UPDATE packs SET trusted = 0 WHERE scope_id = $1",
            "UPDATE forks SET trusted = 0 WHERE scope_id = $1",
        ] {
            sql!(text, scope_id).run(&mut transaction).await?;
        }
        revise(&mut transaction, scope_id).await?;
        transaction.commit().await
    }

    /// A source that is distrusted counts as one.
    pub async fn count_distrusted_packs(&self, scope_id: &str) -> Result<usize> {
        let text = "SELECT (SELECT COUNT(*) FROM packs WHERE scope_id = $1 AND trusted = 0)
            + (SELECT COUNT(*) FROM forks WHERE scope_id = $1 AND trusted = 0) AS count";
        let count = sql!(text, scope_id).first(&self.readers, |row| row.count("count")).await?;
        Ok(count.unwrap_or(0) as usize)
    }

    /// Applies a collection, unless somebody is reading the scope, has forked one of those
    /// snapshots, or has changed it since the owner's revision.
    /// Says whether it did, which takes the scope to its next revision.
    pub async fn collect(&self, owner: &Fence, collection: Collection<'_>) -> Result<bool> {
        let (scope_id, now) = (&owner.scope_id, self.clock().await?);
        let mut transaction = self.begin_as(owner).await?;
        sql!("DELETE FROM pins WHERE scope_id = $1 AND expires_at < $2", scope_id, now)
            .run(&mut transaction)
            .await?;
        if sql!("SELECT 1 FROM pins WHERE scope_id = $1", scope_id).any(&mut transaction).await?
            || revise(&mut transaction, scope_id).await? != owner.revision + 1
        {
            return Ok(false);
        }
        for number in collection.snapshots_removed {
            let text = "DELETE FROM snapshots WHERE scope_id = $1 AND number = $2
                AND NOT EXISTS (SELECT 1 FROM forks WHERE source_id = $1 AND number = $2) RETURNING 1";
            if !sql!(text, scope_id, *number).any(&mut transaction).await? {
                return Ok(false);
            }
        }
        if collection.leaves_source {
            sql!("DELETE FROM forks WHERE scope_id = $1", scope_id).run(&mut transaction).await?;
        }
        insert(&mut transaction, scope_id, collection.packs_added).await?;
        for pack in collection.packs_removed {
            sql!("DELETE FROM packs WHERE scope_id = $1 AND id = $2", scope_id, pack)
                .run(&mut transaction)
                .await?;
        }
        transaction.commit().await.map(|()| true)
    }

    /// Makes or renews a pin. Once the scope is deleted this does nothing.
    pub async fn pin(&self, scope_id: &str, pin: &str, lifetime: Duration) -> Result<()> {
        let expires_at = self.clock().await? + lifetime.as_millis() as i64;
        let (mut transaction, _) = self.begin_on(scope_id).await?;
        let text = "INSERT INTO pins SELECT $1, id, $3 FROM scopes WHERE id = $2 ON CONFLICT (id) DO UPDATE SET expires_at = $3";
        sql!(text, pin, scope_id, expires_at).run(&mut transaction).await?;
        transaction.commit().await
    }

    pub async fn unpin(&self, pin: &str) -> Result<()> {
        sql!("DELETE FROM pins WHERE id = $1", pin).run(&self.writer).await
    }

    pub async fn is_pinned(&self, scope_id: &str) -> Result<bool> {
        let now = self.clock().await?;
        sql!("SELECT 1 FROM pins WHERE scope_id = $1 AND expires_at >= $2", scope_id, now)
            .any(&self.readers)
            .await
    }
}

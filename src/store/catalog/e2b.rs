//! E2B's sandboxes and snapshots. Each names a scope, and goes with it. Its terms are its protocol's concern.

use holdover_actors::Scope;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::database::{Row, Statement, sql};
use super::{Catalog, from_json, to_json};
use crate::model::Result;

/// The time of what is never due.
#[cfg(feature = "e2b")]
pub const NEVER: i64 = i64::MAX;

#[derive(Clone)]
pub struct E2bRow<T> {
    pub id: String,
    /// It may not exist yet.
    pub scope: Scope,
    pub created_at: i64,
    /// It grows with each change, so that none is made over another unseen.
    pub version: i64,
    pub terms: T,
}

fn scope(row: &Row) -> Result<Scope> {
    Ok(Scope::new(row.text("scope")?).in_tenant(row.text("tenant")?))
}

fn whole<T: DeserializeOwned>(row: &Row) -> Result<E2bRow<T>> {
    let (id, created_at, version) =
        (row.text("id")?, row.number("created_at")?, row.number("version")?);
    Ok(E2bRow {
        id,
        scope: scope(row)?,
        created_at,
        version,
        terms: from_json(&row.text("terms")?)?,
    })
}

fn insert(row: &E2bRow<impl Serialize>, due_at: i64, version: i64) -> Result<Statement> {
    let text = "INSERT INTO e2b VALUES ($1, $2, $3, $4, $5, $6, $7) ON CONFLICT (id) DO NOTHING RETURNING 1";
    let E2bRow { id, scope, created_at, terms, .. } = row;
    Ok(sql!(text, id, scope.tenant(), scope.name(), *created_at, due_at, version, to_json(terms)?))
}

impl Catalog {
    /// Says whether its id was free.
    pub async fn add_e2b_row(&self, row: &E2bRow<impl Serialize>, due_at: i64) -> Result<bool> {
        insert(row, due_at, row.version)?.any(&self.writer).await
    }

    pub async fn copy_e2b_rows(&self, of: &Scope, to: &Self) -> Result<()> {
        let read = |row: &Row| Ok((whole::<serde_json::Value>(row)?, row.number("due_at")?));
        let rows =
            sql!("SELECT * FROM e2b WHERE tenant = $1 AND scope = $2", of.tenant(), of.name());
        for (row, due_at) in rows.all(&self.readers, read).await? {
            to.add_e2b_row(&row, due_at).await?;
        }
        Ok(())
    }
}

#[cfg(feature = "e2b")]
impl Catalog {
    pub async fn e2b_row<T: DeserializeOwned>(&self, id: &str) -> Result<Option<E2bRow<T>>> {
        sql!("SELECT * FROM e2b WHERE id = $1", id).first(&self.readers, whole).await
    }

    /// Says whether the row still had the version that `row` has, which then becomes the next.
    pub async fn replace_e2b_row(
        &self,
        row: &mut E2bRow<impl Serialize>,
        due_at: i64,
    ) -> Result<bool> {
        let text = "UPDATE e2b SET due_at = $3, terms = $4, version = version + 1 WHERE id = $1 AND version = $2 RETURNING 1";
        let replaced = sql!(text, &row.id, row.version, due_at, to_json(&row.terms)?)
            .any(&self.writer)
            .await?;
        row.version += i64::from(replaced);
        Ok(replaced)
    }

    /// Replaces `draft` with `row`, which is never due. A row that had that id becomes the draft, with its
    /// own scope. Nothing changes, and it says so, if the draft has changed or another got there first.
    pub async fn finish_e2b_row<T: Serialize>(
        &self,
        draft: &E2bRow<T>,
        draft_due_at: i64,
        row: &E2bRow<T>,
    ) -> Result<bool> {
        let mut transaction = self.writer.begin().await?;
        let text = "DELETE FROM e2b WHERE id = $1 AND version = $2 RETURNING 1";
        if !sql!(text, &draft.id, draft.version).any(&mut transaction).await? {
            return Ok(false);
        }
        let text =
            "UPDATE e2b SET id = $2, due_at = $3, terms = $4 WHERE id = $1 RETURNING version";
        let replaced = sql!(text, &row.id, &draft.id, draft_due_at, to_json(&draft.terms)?)
            .first(&mut transaction, |old| old.number("version"))
            .await?;
        let version = replaced.map_or(row.version, |version| version + 1);
        if !insert(row, NEVER, version)?.any(&mut transaction).await? {
            return Ok(false);
        }
        transaction.commit().await.map(|()| true)
    }

    /// It stays if it has been given another scope.
    pub async fn remove_e2b_row(&self, id: &str, scope: &Scope) -> Result<()> {
        sql!("DELETE FROM e2b WHERE id = $1 AND scope = $2", id, scope.name())
            .run(&self.writer)
            .await
    }

    /// A tenant's, by time of creation and id, from the one `after` such a pair.
    pub async fn e2b_rows<T: DeserializeOwned>(
        &self,
        tenant: &str,
        after: Option<(i64, String)>,
        is_ascending: bool,
        limit: u64,
    ) -> Result<Vec<E2bRow<T>>> {
        let (text, first) = match is_ascending {
            true => (
                "SELECT * FROM e2b WHERE tenant = $1 AND (created_at, id) > ($2, $3) ORDER BY created_at, id LIMIT $4",
                0,
            ),
            false => (
                "SELECT * FROM e2b WHERE tenant = $1 AND (created_at, id) < ($2, $3) ORDER BY created_at DESC, id DESC LIMIT $4",
                NEVER,
            ),
        };
        let (time, id) = after.unwrap_or((first, String::new()));
        sql!(text, tenant, time, id, limit).all(&self.readers, whole).await
    }

    /// Up to 256 that are due at `time`, and the first that is due later.
    pub async fn e2b_deadlines(&self, time: i64) -> Result<Vec<(String, Scope, i64)>> {
        let text = "SELECT * FROM (SELECT id, tenant, scope, due_at FROM e2b WHERE due_at <= $1 ORDER BY due_at LIMIT 256) AS due
            UNION ALL SELECT * FROM (SELECT id, tenant, scope, due_at FROM e2b WHERE due_at > $1 ORDER BY due_at LIMIT 1) AS later";
        sql!(text, time)
            .all(&self.readers, |row| Ok((row.text("id")?, scope(row)?, row.number("due_at")?)))
            .await
    }

    /// The 10,000 that are due first, which those that run are among.
    pub async fn e2b_ids_with_deadlines(&self) -> Result<Vec<String>> {
        sql!("SELECT id FROM e2b WHERE due_at < $1 ORDER BY due_at LIMIT 10000", NEVER)
            .all(&self.readers, |row| row.text("id"))
            .await
    }
}

//! Which scopes rest on another's snapshot, and the deleted scopes that are kept for them.

use std::collections::{HashMap, HashSet};

use holdover_actors::Scope;
use serde::{Deserialize, Serialize};

use super::database::{On, Row, Statement, Transaction, sql};
use super::{Catalog, Fence, damaged};
use crate::model::{Error, Result};
use crate::store::snapshot::ObjectId;

/// Begins the name of a scope that has been deleted. No caller's name has a control character, and
/// so every other name sorts after a space.
const HIDDEN: &str = "\tdeleted ";

/// A former owner can record its container at any moment of a delete. Its replica then removes it.
const ABANDON_CONTAINERS: &str =
    "UPDATE containers SET scope_id = NULL, state = 'empty', detail = NULL, save_error = NULL
    WHERE scope_id IN (SELECT id FROM scopes WHERE id = $1 AND name < ' ')";

/// Whether the scope has been deleted, and is kept only for its forks.
pub fn is_hidden(scope: &Scope) -> bool {
    scope.name().starts_with(HIDDEN)
}

/// The snapshot on which a fork rests. This type is a stored format: see docs/storage.md.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Source {
    pub scope_id: String,
    pub number: u64,
    pub root: ObjectId,
    /// Whether the fork's new snapshots may refer to its objects.
    pub trusted: bool,
}

pub(super) async fn source_of(on: impl Into<On<'_>>, scope_id: &str) -> Result<Option<Source>> {
    let source = |row: &Row| {
        Ok(Source {
            scope_id: row.text("source_id")?,
            number: row.count("number")?,
            root: ObjectId::from_hex(&row.text("root")?).ok_or_else(|| damaged("a fork's root"))?,
            trusted: row.flag("trusted")?,
        })
    };
    sql!("SELECT * FROM forks WHERE scope_id = $1", scope_id).first(on, source).await
}

pub(super) fn insert(scope_id: &str, source: &Source) -> Statement {
    let Source { scope_id: source_id, number, root, trusted } = source;
    let text = "INSERT INTO forks VALUES ($1, $2, $3, $4, $5)";
    sql!(text, scope_id, source_id, *number, root.to_string(), *trusted)
}

impl Catalog {
    /// Fails unless the snapshot is there, and keeps it so until the transaction ends. Gives its scope.
    pub(super) async fn hold_source(
        &self,
        transaction: &mut Transaction,
        Source { scope_id, number, root, .. }: &Source,
    ) -> Result<Scope> {
        if self.is_shared() {
            let lock = sql!("SELECT 1 FROM scopes WHERE id = $1 FOR SHARE", scope_id);
            lock.run(&mut *transaction).await?;
        }
        let text = "SELECT s.name FROM scopes s JOIN snapshots n ON n.scope_id = s.id
            WHERE s.id = $1 AND n.number = $2 AND n.root = $3";
        let found = sql!(text, scope_id, *number, root.to_string())
            .first(transaction, |row| row.text("name").map(Scope::new));
        found.await?.ok_or(Error::SnapshotNotFound(number.to_string()))
    }

    pub async fn source_of(&self, scope_id: &str) -> Result<Option<Source>> {
        source_of(&self.readers, scope_id).await
    }

    /// `nearest`, then the snapshot on which its scope rests, and so on.
    pub async fn lineage(&self, mut nearest: Option<Source>) -> Result<Vec<Source>> {
        let (mut lineage, mut seen) = (Vec::new(), HashSet::new());
        while let Some(source) = nearest.filter(|source| seen.insert(source.scope_id.clone())) {
            nearest = self.source_of(&source.scope_id).await?;
            lineage.push(source);
        }
        Ok(lineage)
    }

    /// The id of each fork of a scope, with the number of the snapshot that it pins.
    pub async fn forks_of(&self, scope_id: &str) -> Result<HashMap<String, u64>> {
        let query = sql!("SELECT scope_id, number FROM forks WHERE source_id = $1", scope_id);
        let fork = |row: &Row| Ok((row.text("scope_id")?, row.count("number")?));
        query.rows(&self.readers).await?.iter().map(fork).collect()
    }

    /// The ids of the scopes whose lineage is longer than `length`.
    pub async fn forks_deeper_than(&self, length: u64) -> Result<HashSet<String>> {
        let text = "WITH RECURSIVE chain (id, depth) AS (
                SELECT scope_id, 1 FROM forks f WHERE NOT EXISTS (SELECT 1 FROM forks WHERE scope_id = f.source_id)
                UNION ALL SELECT scope_id, depth + 1 FROM forks JOIN chain ON source_id = id
            ) SELECT id FROM chain WHERE depth > $1";
        sql!(text, length).rows(&self.readers).await?.iter().map(|row| row.text("id")).collect()
    }

    /// Deletes a scope, as far as callers can see. It gets no new fork from then on. Its revision
    /// stays, since a new one could hide that the catalog has gone back.
    pub async fn hide_scope(&self, owner: &Fence) -> Result<()> {
        let (mut transaction, scope_id) = (self.begin_as(owner).await?, &owner.scope_id);
        let text = "DELETE FROM e2b WHERE (tenant, scope) IN (SELECT tenant, name FROM scopes WHERE id = $1)";
        sql!(text, scope_id).run(&mut transaction).await?;
        let text = "UPDATE scopes SET name = $2, head = 0, collected = NULL WHERE id = $1";
        sql!(text, scope_id, format!("{HIDDEN}{scope_id}")).run(&mut transaction).await?;
        for text in [
            ABANDON_CONTAINERS,
            "DELETE FROM services WHERE scope_id = $1",
            "DELETE FROM commands WHERE scope_id = $1",
            "DELETE FROM previews WHERE scope_id = $1",
            "DELETE FROM snapshot_names WHERE scope_id = $1",
        ] {
            sql!(text, scope_id).run(&mut transaction).await?;
        }
        transaction.commit().await
    }

    pub async fn is_hidden(&self, scope_id: &str) -> Result<bool> {
        sql!("SELECT 1 FROM scopes WHERE id = $1 AND name < ' '", scope_id).any(&self.readers).await
    }

    /// Forgets a hidden scope unless it has a fork, and notes that its packs are to be erased. Says
    /// whether it did.
    pub async fn delete_hidden(&self, scope_id: &str) -> Result<bool> {
        let (mut transaction, _) = self.begin_on(scope_id).await?;
        sql!(ABANDON_CONTAINERS, scope_id).run(&mut transaction).await?;
        let text = "DELETE FROM scopes WHERE id = $1 AND name < ' '
            AND NOT EXISTS (SELECT 1 FROM forks WHERE source_id = $1) RETURNING 1";
        if !sql!(text, scope_id).any(&mut transaction).await? {
            return Ok(false);
        }
        sql!("INSERT INTO deleted_scopes VALUES ($1)", scope_id).run(&mut transaction).await?;
        transaction.commit().await.map(|()| true)
    }
}

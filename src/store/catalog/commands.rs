//! The audit trail.

use std::collections::BTreeSet;

use super::database::sql;
use super::{Catalog, from_json, to_json};
use crate::model::{CommandRecord, Result};

/// For each scope. Older entries are dropped.
const KEPT: u64 = 10_000;

impl Catalog {
    /// Adds entries, each under its scope's id, or brings them up to date. Those of a scope that has
    /// been deleted are left out.
    pub async fn record_commands(&self, entries: &[(String, CommandRecord)]) -> Result<()> {
        let mut transaction = self.writer.begin().await?;
        // The lock keeps a delete from coming between the look and the insert.
        let lock = if self.is_shared() {
            "SELECT 1 FROM scopes WHERE id = $1 AND name >= ' ' FOR SHARE"
        } else {
            "SELECT 1 FROM scopes WHERE id = $1 AND name >= ' '"
        };
        for scope_id in BTreeSet::from_iter(entries.iter().map(|(scope_id, _)| scope_id)) {
            if !sql!(lock, scope_id).any(&mut transaction).await? {
                continue;
            }
            for (_, record) in entries.iter().filter(|(own, _)| own == scope_id) {
                let text = "INSERT INTO commands VALUES ($1, $2, $3) ON CONFLICT (scope_id, id) DO UPDATE SET record = $3";
                sql!(text, scope_id, record.id, to_json(record)?).run(&mut transaction).await?;
            }
            let text = "DELETE FROM commands WHERE scope_id = $1
                AND id <= (SELECT id FROM commands WHERE scope_id = $1 ORDER BY id DESC LIMIT 1 OFFSET $2)";
            sql!(text, scope_id, KEPT).run(&mut transaction).await?;
        }
        transaction.commit().await
    }

    /// Newest first.
    pub async fn commands(
        &self,
        scope_id: &str,
        before: u64,
        limit: u64,
    ) -> Result<Vec<CommandRecord>> {
        let text =
            "SELECT record FROM commands WHERE scope_id = $1 AND id < $2 ORDER BY id DESC LIMIT $3";
        let query = sql!(text, scope_id, before.min(i64::MAX as u64), limit.min(KEPT));
        query.all(&self.readers, |row| from_json(&row.text("record")?)).await
    }

    pub async fn copy_commands(&self, scope_id: &str, to: &Self) -> Result<()> {
        let records = self.commands(scope_id, u64::MAX, KEPT).await?;
        let entries =
            Vec::from_iter(records.into_iter().map(|record| (scope_id.to_owned(), record)));
        if entries.is_empty() { Ok(()) } else { to.record_commands(&entries).await }
    }
}

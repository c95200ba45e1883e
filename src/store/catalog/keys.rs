//! The idempotency keys that must outlast the process.

use super::Catalog;
use super::database::sql;
use crate::model::Result;

/// Longer than any request may wait and run, with its retries.
pub const REQUEST_MILLIS: i64 = 49 * 60 * 60 * 1000;

impl Catalog {
    /// Says whether the key was unspent.
    pub async fn spend_key(&self, key: &str) -> Result<bool> {
        let now = self.clock().await?;
        sql!("DELETE FROM spent_keys WHERE expires_at < $1", now).run(&self.writer).await?;
        let text = "INSERT INTO spent_keys VALUES ($1, $2) ON CONFLICT DO NOTHING RETURNING 1";
        sql!(text, key, now + REQUEST_MILLIS).any(&self.writer).await
    }
}

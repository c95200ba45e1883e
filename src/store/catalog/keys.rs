//! The idempotency keys that must outlast the process. A cluster also routes retries by this table.

use super::Catalog;
use super::database::sql;
use crate::model::Result;

/// How long a key is kept: longer than any request may wait and run, with its retries.
pub const KEY_MILLIS: i64 = 49 * 60 * 60 * 1000;

impl Catalog {
    /// Marks a request as begun, and says whether it had not been. It uses the row that routed the
    /// request, if there is one that no other request has spent.
    pub async fn spend_key(&self, key: &str, request: &str) -> Result<bool> {
        let text = "INSERT INTO idempotency_keys (key, spent, expires_at)
            SELECT COALESCE((SELECT key FROM idempotency_keys WHERE key = $1 AND spent IS NULL), $2), $2, $3
            WHERE NOT EXISTS (SELECT 1 FROM idempotency_keys WHERE spent = $2)
            ON CONFLICT (key) DO UPDATE SET spent = $2, expires_at = $3 WHERE idempotency_keys.spent IS NULL RETURNING 1";
        sql!(text, key, request, self.clock().await? + KEY_MILLIS).any(&self.writer).await
    }

    /// Forgets that a request was sent to this process, where it has not run and never will.
    pub async fn free_key(&self, key: &str) -> Result<()> {
        let text = "DELETE FROM idempotency_keys WHERE key = $1 AND process = $2 AND spent IS NULL";
        sql!(text, key, self.process()).run(&self.writer).await
    }

    pub async fn forget_expired_keys(&self) -> Result<()> {
        let text = "DELETE FROM idempotency_keys WHERE expires_at < $1";
        sql!(text, self.clock().await?).run(&self.writer).await
    }
}

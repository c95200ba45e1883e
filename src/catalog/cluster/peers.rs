//! Finds the process to which a request belongs.

use super::Cluster;
use crate::Result;
use crate::catalog::database::{Row, sql};

/// Longer than any request may wait and run, with its retries.
const REQUEST_MILLIS: u64 = 49 * 60 * 60 * 1000;

/// A live process, and where it serves the HTTP API.
#[derive(Clone)]
pub struct Peer {
    pub process: String,
    pub url: Option<String>,
}

fn peer(row: &Row) -> Result<Peer> {
    Ok(Peer { process: row.text("process")?, url: row.text_or_null("url")? })
}

impl Cluster {
    pub async fn peer(&self, process: &str) -> Result<Option<Peer>> {
        sql!(
            "SELECT process, url FROM sessions WHERE process = $1 AND expires_at > now_ms()",
            process
        )
        .first(&self.pool, peer)
        .await
    }

    /// The key's owner, if that is another server and takes new work.
    pub async fn peer_owning(&self, key: &str) -> Result<Option<Peer>> {
        if self.owns(key) {
            return Ok(None);
        }
        let text = "SELECT s.process, s.url FROM owners o JOIN sessions s ON s.id = o.session
            WHERE o.key = $1 AND s.process <> $2 AND s.url IS NOT NULL AND s.closing = 0 AND s.expires_at > now_ms()";
        sql!(text, key, &self.process).first(&self.pool, peer).await
    }

    /// Records where a request goes, or gives the process to which an earlier copy of it went.
    pub async fn direct_request(&self, key: &str, process: &str) -> Result<Option<String>> {
        let record = sql!(
            "INSERT INTO requests VALUES ($1, $2, now_ms() + $3) ON CONFLICT DO NOTHING RETURNING 1",
            key,
            process,
            REQUEST_MILLIS
        );
        if record.any(&self.pool).await? {
            return Ok(None);
        }
        sql!("SELECT process FROM requests WHERE key = $1", key)
            .first(&self.pool, |row| row.text("process"))
            .await
    }

    /// Takes over a request that had no effect in `from`, unless another process has done so.
    pub async fn take_request(&self, key: &str, from: &str) -> Result<bool> {
        sql!(
            "UPDATE requests SET process = $3 WHERE key = $1 AND process IN ($2, $3) RETURNING 1",
            key,
            from,
            &self.process
        )
        .any(&self.pool)
        .await
    }
}

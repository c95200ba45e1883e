//! Finds the process to which a request belongs.

use holdover_actors::Scope;

use super::Cluster;
use crate::model::Result;
use crate::store::catalog::database::{Row, sql};
use crate::store::catalog::keys::KEY_MILLIS;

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

    /// The other server that should take a request for the scope: the one with a container that
    /// could not be saved, or else its owner, or else one that has parked it. One that is closing takes none.
    pub async fn peer_for(&self, key: &str, scope: &Scope) -> Result<Option<Peer>> {
        if self.owns(key) {
            return Ok(None);
        }
        let text = "SELECT process, url FROM (
                SELECT 0 AS rank, s.* FROM owners o JOIN sessions s ON s.id = o.session WHERE o.key = $1
                UNION ALL SELECT CASE WHEN c.state = 'parked' THEN -1 ELSE 1 END, s.* FROM scopes JOIN containers c ON c.scope_id = scopes.id JOIN sessions s ON s.replica = c.replica
                WHERE scopes.tenant = $2 AND scopes.name = $3 AND (c.state = 'parked' OR (c.state = 'in_use' AND c.save_error IS NOT NULL))
            ) AS found WHERE url IS NOT NULL AND closing = 0 AND expires_at > now_ms() ORDER BY rank DESC, process <> $4 LIMIT 1";
        let found = sql!(text, key, scope.tenant(), scope.name(), &self.process)
            .first(&self.pool, peer)
            .await?;
        Ok(found.filter(|peer| peer.process != self.process))
    }

    /// Records where a keyed request goes, or gives the process to which an earlier copy went.
    pub async fn direct_key(&self, key: &str, process: &str) -> Result<Option<String>> {
        let text =
            "INSERT INTO idempotency_keys (key, process, expires_at) VALUES ($1, $2, now_ms() + $3)
            ON CONFLICT (key) DO UPDATE SET repeated = 1 RETURNING process, repeated";
        let earlier = |row: &Row| row.flag("repeated")?.then(|| row.text("process")).transpose();
        Ok(sql!(text, key, process, KEY_MILLIS).first(&self.pool, earlier).await?.flatten())
    }

    /// Takes over a request of which this copy had no effect in `from`. Unless it `is_harmless` to
    /// repeat, no other copy may have gone there.
    pub async fn take_key(&self, key: &str, from: &str, is_harmless: bool) -> Result<bool> {
        let text = "INSERT INTO idempotency_keys AS k (key, process, expires_at) VALUES ($1, $2, now_ms() + $3)
            ON CONFLICT (key) DO UPDATE SET process = $2, repeated = 1
            WHERE k.process = $2 OR (k.process = $4 AND k.repeated <= $5) RETURNING 1";
        sql!(text, key, &self.process, KEY_MILLIS, from, is_harmless).any(&self.pool).await
    }
}

//! The links to sandboxes' ports.

use std::time::Duration;

use holdover_actors::Scope;

use super::database::{Row, sql};
use super::{Catalog, from_millis};
use crate::model::{Error, Preview, Result};

/// For each scope.
const MAX_PREVIEWS: u64 = 256;

fn preview(row: &Row) -> Result<Preview> {
    let (id, port) = (row.text("id")?, row.count("port")? as u16);
    Ok(Preview { id, port, expires_at: from_millis(row.number("expires_at")?) })
}

impl Catalog {
    pub async fn add_preview(
        &self,
        scope_id: &str,
        id: &str,
        port: u16,
        ttl: Duration,
    ) -> Result<Preview> {
        let (now, (mut transaction, _)) = (self.clock().await?, self.begin_on(scope_id).await?);
        let expired = "DELETE FROM previews WHERE scope_id = $1 AND expires_at <= $2";
        sql!(expired, scope_id, now).run(&mut transaction).await?;
        let text = "INSERT INTO previews SELECT $1, id, $3, $4 FROM scopes
            WHERE id = $2 AND (SELECT COUNT(*) FROM previews WHERE scope_id = $2) < $5 RETURNING *";
        let add =
            sql!(text, id, scope_id, u64::from(port), now + ttl.as_millis() as i64, MAX_PREVIEWS);
        let added = add.first(&mut transaction, preview).await?;
        transaction.commit().await?;
        added.ok_or_else(|| {
            Error::Exhausted(format!("a scope has at most {MAX_PREVIEWS} previews; revoke one"))
        })
    }

    pub async fn previews(&self, scope_id: &str) -> Result<Vec<Preview>> {
        let text =
            "SELECT * FROM previews WHERE scope_id = $1 AND expires_at > $2 ORDER BY expires_at";
        sql!(text, scope_id, self.clock().await?).all(&self.readers, preview).await
    }

    /// Where a preview leads, while it lasts.
    pub async fn preview_target(&self, id: &str) -> Result<Option<(Scope, u16)>> {
        let text = "SELECT tenant, name, port FROM previews p JOIN scopes s ON s.id = p.scope_id
            WHERE p.id = $1 AND expires_at > $2 AND name >= ' '";
        let target = |row: &Row| {
            Ok((
                Scope::new(row.text("name")?).in_tenant(row.text("tenant")?),
                row.count("port")? as u16,
            ))
        };
        sql!(text, id, self.clock().await?).first(&self.readers, target).await
    }

    pub async fn remove_preview(&self, scope_id: &str, id: &str) -> Result<()> {
        let text = "DELETE FROM previews WHERE scope_id = $1 AND id = $2 RETURNING 1";
        sql!(text, scope_id, id)
            .any(&self.writer)
            .await?
            .then_some(())
            .ok_or(Error::PreviewNotFound)
    }
}

//! What each process of a cluster tells the others about its templates.

use super::Catalog;
use super::database::{Row, sql};
use crate::model::Result;

pub struct Member {
    pub process: String,
    pub replica: String,
    pub templates: String,
    /// Whether its session is alive.
    pub is_live: bool,
}

impl Catalog {
    /// Adds this process, or says that it is still there.
    pub async fn renew_member(&self, templates: &str) -> Result<()> {
        let text = "INSERT INTO members VALUES ($1, $2, $3, now_ms()) ON CONFLICT (process) DO UPDATE SET seen_at = now_ms(), templates = $3";
        sql!(text, self.process(), &self.replica, templates).run(&self.writer).await
    }

    /// Removes the processes that this one has replaced or that have long been silent.
    pub async fn remove_former_members(&self) -> Result<()> {
        let text = "DELETE FROM members m WHERE process <> $1 AND (replica = $2 OR seen_at < now_ms() - 3600000)
            AND NOT EXISTS (SELECT 1 FROM sessions WHERE process = m.process AND expires_at > now_ms())";
        sql!(text, self.process(), &self.replica).run(&self.writer).await
    }

    pub async fn remove_member(&self) -> Result<()> {
        sql!("DELETE FROM members WHERE process = $1", self.process()).run(&self.writer).await
    }

    /// Every process but this one. On one machine there are none.
    pub async fn other_members(&self) -> Result<Vec<Member>> {
        if !self.is_shared() {
            return Ok(Vec::new());
        }
        let text = "SELECT m.*, (SELECT COUNT(*) FROM sessions WHERE process = m.process AND expires_at > now_ms()) AS live
            FROM members m WHERE process <> $1 ORDER BY replica";
        let member = |row: &Row| {
            Ok(Member {
                process: row.text("process")?,
                replica: row.text("replica")?,
                templates: row.text("templates")?,
                is_live: row.flag("live")?,
            })
        };
        sql!(text, self.process()).all(&self.readers, member).await
    }
}

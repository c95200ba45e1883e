//! The catalog's tables, and the steps from each format to the next.

use sqlx::Row;

use super::Catalog;
use crate::runtime::random_id;
use crate::{Error, Result};

/// Entry `n` takes the catalog from format `n` to format `n + 1`. Never edit a released one.
const MIGRATIONS: [&str; 1] = [include_str!("format-1.sql")];

impl Catalog {
    /// Brings the catalog up to date, and gives its store's id.
    pub(super) async fn migrate(&self) -> Result<String> {
        // Read without the writer, whose settings would already be a change to a newer catalog.
        let (found, known) = (self.format().await?, MIGRATIONS.len() as i64);
        if found > known {
            return Err(Error::NewerFormat { what: "catalog", found, known });
        } else if found < known {
            let mut transaction = self.begin().await?;
            for migration in MIGRATIONS.iter().skip(found as usize) {
                sqlx::raw_sql(*migration).execute(&mut *transaction).await?;
            }
            sqlx::query("INSERT INTO meta VALUES ('store_id', $1) ON CONFLICT DO NOTHING")
                .bind(random_id())
                .execute(&mut *transaction)
                .await?;
            sqlx::query(
                "INSERT INTO meta VALUES ('format', $1) ON CONFLICT (key) DO UPDATE SET value = $1",
            )
            .bind(known.to_string())
            .execute(&mut *transaction)
            .await?;
            transaction.commit().await?;
        }
        self.meta("store_id").await
    }

    async fn format(&self) -> Result<i64> {
        if sqlx::query("SELECT 1 FROM sqlite_master WHERE name = 'meta'")
            .fetch_optional(&self.readers)
            .await?
            .is_none()
        {
            return Ok(0);
        }
        self.meta("format")
            .await?
            .parse::<u32>()
            .map(i64::from)
            .map_err(|_| Error::Catalog("its format is unreadable".into()))
    }

    async fn meta(&self, key: &str) -> Result<String> {
        Ok(sqlx::query("SELECT value FROM meta WHERE key = $1")
            .bind(key)
            .fetch_one(&self.readers)
            .await?
            .try_get(0)?)
    }
}

//! The catalog's tables, and the migrations from each format to the next.

use super::database::{On, Pool, Statement, sql};
use crate::model::{Error, Result};
use crate::support::runtime::random_id;

struct Migration {
    /// In SQLite's dialect.
    tables: &'static str,
    only_postgres: &'static str,
}

/// Entry `n` takes the catalog from format `n` to format `n + 1`. Never edit a released one.
const MIGRATIONS: [Migration; 3] = [
    Migration {
        tables: include_str!("format-1.sql"),
        only_postgres: include_str!("cluster/format-1.sql"),
    },
    Migration {
        tables: include_str!("format-2.sql"),
        only_postgres: include_str!("cluster/format-2.sql"),
    },
    Migration { tables: include_str!("format-3.sql"), only_postgres: "" },
];

/// Brings the catalog up to date, and gives its store's id. If that fails, the pools are closed.
pub async fn migrate(writer: &Pool, readers: &Pool) -> Result<String> {
    let migrated = async {
        let is_sqlite = matches!(writer, Pool::Sqlite(..));
        // Use a reader: the writer's settings alone would modify a catalog that is too new.
        if format(readers, is_sqlite).await? < MIGRATIONS.len() {
            upgrade(writer, is_sqlite).await?;
        }
        meta(readers, "store_id").await?.ok_or_else(|| super::damaged("it has no store_id"))
    };
    let migrated = migrated.await;
    if migrated.is_err() {
        readers.close().await;
        writer.close().await;
    }
    migrated
}

async fn upgrade(writer: &Pool, is_sqlite: bool) -> Result<()> {
    let mut transaction = writer.begin().await?;
    if !is_sqlite {
        // Replicas that start together take turns. The number is "holdover" in ASCII.
        sql!("SELECT pg_advisory_xact_lock(7525352680762598770)").run(&mut transaction).await?;
    }
    let has_meta = has_meta(is_sqlite).any(&mut transaction).await?;
    let found = if has_meta { checked(meta(&mut transaction, "format").await?)? } else { 0 };
    if !is_sqlite && (1..MIGRATIONS.len()).contains(&found) {
        let running = sql!("SELECT replica FROM sessions WHERE expires_at > now_ms()");
        if let Some(replica) = running.first(&mut transaction, |row| row.text("replica")).await? {
            return Err(Error::settings(format!(
                "the replica {replica:?} runs an earlier version, which cannot use this version's catalog; stop every replica, wait for `ownership_ttl` if one was killed, and then start the new version"
            )));
        }
    }
    for Migration { tables, only_postgres } in &MIGRATIONS[found..] {
        // The collation makes PostgreSQL sort names by their bytes, as SQLite does.
        let for_postgres = || {
            tables.replace(" WITHOUT ROWID", "").replace(" TEXT", " TEXT COLLATE \"C\"")
                + only_postgres
        };
        transaction.script(if is_sqlite { tables.to_string() } else { for_postgres() }).await?;
    }
    for (key, value) in [("store_id", random_id()), ("secret", random_id() + &random_id())] {
        sql!("INSERT INTO meta VALUES ($1, $2) ON CONFLICT DO NOTHING", key, value)
            .run(&mut transaction)
            .await?;
    }
    set_meta("format", &MIGRATIONS.len().to_string()).run(&mut transaction).await?;
    transaction.commit().await
}

fn has_meta(is_sqlite: bool) -> Statement {
    match is_sqlite {
        true => sql!("SELECT 1 FROM sqlite_master WHERE name = 'meta'"),
        false => sql!(
            "SELECT 1 FROM pg_tables WHERE schemaname = current_schema() AND tablename = 'meta'"
        ),
    }
}

async fn format(readers: &Pool, is_sqlite: bool) -> Result<usize> {
    if has_meta(is_sqlite).any(readers).await? {
        checked(meta(readers, "format").await?)
    } else {
        Ok(0)
    }
}

fn checked(format: Option<String>) -> Result<usize> {
    let known = MIGRATIONS.len();
    match format.and_then(|format| format.parse::<u32>().ok()) {
        Some(found) if found as usize <= known => Ok(found as usize),
        Some(found) => {
            Err(Error::NewerFormat { what: "catalog", found: found.into(), known: known as i64 })
        }
        None => Err(Error::Catalog(
            "its format is unreadable; give Holdover a database of its own".into(),
        )),
    }
}

pub async fn meta(on: impl Into<On<'_>>, key: &str) -> Result<Option<String>> {
    sql!("SELECT value FROM meta WHERE key = $1", key).first(on, |row| row.text("value")).await
}

pub fn set_meta(key: &str, value: &str) -> Statement {
    sql!("INSERT INTO meta VALUES ($1, $2) ON CONFLICT (key) DO UPDATE SET value = $2", key, value)
}

//! The catalog: which scopes exist, what their snapshots are, and which containers serve them.
//!
//! Every change to a scope names the epoch at which its owner claimed it, so a former owner's late
//! write changes nothing.

mod containers;
mod ownership;
mod schema;
mod scopes;
mod snapshots;

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};
use sqlx::{Sqlite, SqlitePool};
use tokio::time::Instant;

use crate::{Error, Result, data_dir};
pub use containers::{ContainerFacts, ContainerRecord};
pub use ownership::{Owned, Ownership};
pub use scopes::{Fence, ScopeRecord, ScopeSummary};
pub use snapshots::{Collection, NewSnapshot, SnapshotRecord};

type Transaction = sqlx::Transaction<'static, Sqlite>;

pub struct Catalog {
    /// One connection, so that this process's writers queue here and not on SQLite's lock.
    writer: SqlitePool,
    readers: SqlitePool,
    /// Labels all that this catalog's sandboxes make on the engine.
    pub store_id: String,
    pub ownership: Arc<dyn Ownership>,
}

impl Catalog {
    pub async fn open(path: &Path, timeout: Duration) -> Result<Self> {
        let locks = path.with_file_name("locks");
        data_dir::private_dir(&locks).map_err(|error| data_dir::unusable(&locks, &error))?;
        let ownership = Arc::new(ownership::FileLocks::new(locks));
        // SQLite does not wait for a process that is switching a new database to WAL.
        let opening = ownership.claim("catalog", Instant::now() + timeout).await?;
        let _opening =
            opening.ok_or(Error::TimedOut { doing: "opening the catalog", after: timeout })?;
        // Closing a descriptor of a database that this process has open would drop SQLite's locks.
        if !path.exists() {
            data_dir::private_file(path).map_err(|error| data_dir::unusable(path, &error))?;
        }

        let options = SqliteConnectOptions::new()
            .filename(path)
            .busy_timeout(timeout.min(Duration::from_secs(3600)))
            .synchronous(SqliteSynchronous::Full)
            .foreign_keys(true);
        let pool = |size| {
            SqlitePoolOptions::new()
                .max_connections(size)
                .acquire_timeout(timeout)
                .test_before_acquire(false)
                .idle_timeout(None)
                .max_lifetime(None)
        };
        let readers = pool(2).connect_lazy_with(options.clone());
        // A short log keeps the data directory's size close to that of its data.
        let writer = pool(1).connect_lazy_with(
            options.journal_mode(SqliteJournalMode::Wal).pragma("wal_autocheckpoint", "128"),
        );
        let mut catalog = Self { writer, readers, store_id: String::new(), ownership };
        match catalog.migrate().await {
            Ok(store_id) => catalog.store_id = store_id,
            Err(error) => {
                catalog.close().await;
                return Err(error);
            }
        }
        Ok(catalog)
    }

    async fn begin(&self) -> Result<Transaction> {
        Ok(self.writer.begin_with("BEGIN IMMEDIATE").await?)
    }

    pub async fn check(&self) -> Result<()> {
        sqlx::query("SELECT value FROM meta").fetch_one(&self.readers).await?;
        Ok(self.begin().await?.rollback().await?)
    }

    pub async fn close(&self) {
        self.readers.close().await;
        self.writer.close().await;
    }
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        match error {
            sqlx::Error::PoolClosed => Self::Closed,
            other => Self::Catalog(crate::error::root_cause(&other)),
        }
    }
}

fn to_millis(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64)
}

fn from_millis(millis: i64) -> SystemTime {
    UNIX_EPOCH + Duration::from_millis(millis.max(0).unsigned_abs())
}

fn now() -> i64 {
    to_millis(SystemTime::now())
}

fn to_json(value: &impl serde::Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(|error| Error::Internal(error.to_string()))
}

fn from_json<T: serde::de::DeserializeOwned>(text: &str) -> Result<T> {
    serde_json::from_str(text)
        .map_err(|error| Error::Catalog(format!("a record is damaged: {error}")))
}
#[derive(Default, Clone)]
pub struct Tenure(());

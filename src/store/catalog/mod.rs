//! The catalog: which scopes exist, what their snapshots are, and which containers serve them.
//!
//! Every change to a scope names the epoch at which its owner claimed it, so a former owner's late
//! write changes nothing.

#[cfg(feature = "postgres")]
mod cluster;
mod commands;
#[cfg(all(test, feature = "postgres"))]
mod conformance;
mod containers;
mod database;
mod e2b;
mod forks;
mod home;
#[cfg(feature = "server")]
mod keys;
mod members;
#[cfg(feature = "testing")]
mod memory;
mod ownership;
mod packs;
#[cfg(feature = "server")]
mod previews;
mod records;
mod schema;
mod scopes;
mod snapshots;
mod usage;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tokio::time::Instant;

use crate::model::{Error, Result};
use crate::settings::{Secret, Settings};
use crate::support::data_dir;
use crate::support::reserve::Reserve;
use crate::support::runtime::Io;
#[cfg(all(feature = "postgres", feature = "server"))]
pub use cluster::{Cluster, PROCESS_ID_LENGTH, Peer};
pub use containers::{Boot, ContainerFacts, ContainerRecord, ContainerState, Parked};
use database::{Pool, sql};
#[cfg(feature = "e2b")]
pub use e2b::{E2bRow, NEVER};
pub use forks::{Source, is_hidden};
pub use ownership::{Owned, Ownership};
pub use packs::Collection;
pub use records::Record;
pub use scopes::{Fence, ScopeRecord, ScopeSummary, Standing};
pub use snapshots::{Cause, NewSnapshot, SnapshotRecord};
pub use usage::Quota;

pub struct Catalog {
    writer: Pool,
    readers: Pool,
    /// With SQLite, the file that was opened.
    file: Option<(PathBuf, home::FileId)>,
    /// With SQLite, the room that is set aside for it.
    pub reserve: Option<Arc<Reserve>>,
    /// Marks the store, and its records, as this catalog's.
    pub store_id: String,
    /// Labels all that this catalog's sandboxes make on the engine. Only a copy has another.
    pub label: String,
    /// Names this machine among those that share the catalog. Each touches only its own containers.
    pub replica: String,
    pub ownership: Arc<dyn Ownership>,
    #[cfg(feature = "postgres")]
    pub cluster: Option<Arc<cluster::Cluster>>,
}

impl Catalog {
    #[cfg_attr(not(feature = "postgres"), allow(unused_variables))]
    pub async fn open(settings: &Settings, io: &Io) -> Result<Self> {
        match &settings.catalog_url {
            #[cfg(feature = "postgres")]
            Some(url) if settings.is_cluster() => Self::open_postgres(url, settings, io).await,
            #[cfg(not(feature = "postgres"))]
            Some(_) if settings.is_cluster() => {
                Err(Error::settings("a PostgreSQL catalog needs Holdover's `postgres` feature"))
            }
            url => {
                let default = settings.data_dir.join("catalog.db");
                let path = data_dir::local_path(
                    "catalog_url",
                    url.as_ref().map(Secret::expose),
                    ["sqlite://", "postgres://"],
                    default,
                )?;
                Self::open_sqlite(&path, settings.store_timeout).await
            }
        }
    }

    async fn open_sqlite(path: &Path, timeout: Duration) -> Result<Self> {
        let reserve = Arc::new(Reserve::in_folder(path.parent().unwrap_or(path)));
        reserve.release_if_needed();
        let locks = path.with_file_name("locks");
        data_dir::private_dir(&locks).map_err(|error| data_dir::unusable(&locks, error))?;
        let ownership = Arc::new(ownership::FileLocks::new(locks));
        // SQLite does not wait for a process that is switching a new database to WAL.
        let opening = ownership.claim("catalog", Instant::now() + timeout).await?;
        let _opening =
            opening.ok_or(Error::TimedOut { doing: "opening the catalog", after: timeout })?;
        // Closing a descriptor of a database that this process has open would drop SQLite's locks.
        if !path.exists() {
            data_dir::private_file(path).map_err(|error| data_dir::unusable(path, error))?;
        }
        let file = home::FileId::of(path).map_err(|error| data_dir::unusable(path, error))?;
        let (writer, readers) = Pool::sqlite(path, timeout, reserve.clone());
        let catalog = Self::on_one_machine(writer, readers, ownership).await?;
        Ok(Self { file: Some((path.to_owned(), file)), reserve: Some(reserve), ..catalog })
    }

    async fn on_one_machine(
        writer: Pool,
        readers: Pool,
        ownership: Arc<dyn Ownership>,
    ) -> Result<Self> {
        let store_id = schema::migrate(&writer, &readers).await?;
        Ok(Self {
            file: None,
            reserve: None,
            label: store_id.clone(),
            store_id,
            writer,
            readers,
            replica: String::new(),
            ownership,
            #[cfg(feature = "postgres")]
            cluster: None,
        })
    }

    /// Whether other machines may use it too.
    pub fn is_shared(&self) -> bool {
        !matches!(self.writer, Pool::Sqlite(..))
    }

    /// Names this process among those of a cluster. Empty on one machine.
    pub fn process(&self) -> &str {
        #[cfg(feature = "postgres")]
        if let Some(cluster) = &self.cluster {
            return &cluster.process;
        }
        ""
    }

    pub async fn meta(&self, key: &str) -> Result<Option<String>> {
        schema::meta(&self.readers, key).await
    }

    pub async fn set_meta(&self, key: &str, value: &str) -> Result<()> {
        schema::set_meta(key, value).run(&self.writer).await
    }

    /// Makes this the catalog of a store that another has marked.
    pub async fn set_store(&mut self, store_id: &str, pairing: &str) -> Result<()> {
        let mut transaction = self.writer.begin().await?;
        schema::set_meta("store_id", store_id).run(&mut transaction).await?;
        schema::set_meta("has_store", pairing).run(&mut transaction).await?;
        self.store_id = store_id.to_owned();
        transaction.commit().await
    }

    /// Sets a value unless there is one, and gives the one that there is then.
    pub async fn set_meta_once(&self, key: &str, value: &str) -> Result<String> {
        if let Some(kept) = self.meta(key).await? {
            return Ok(kept);
        }
        let text = "INSERT INTO meta VALUES ($1, $2) ON CONFLICT (key) DO UPDATE SET key = $1 RETURNING value";
        let kept = sql!(text, key, value).first(&self.writer, |row| row.text("value")).await?;
        kept.ok_or_else(|| damaged(key))
    }

    /// The time by the one clock that all who use the catalog share.
    async fn clock(&self) -> Result<i64> {
        let shared = if self.is_shared() {
            sql!("SELECT now_ms() AS now").first(&self.readers, |row| row.number("now")).await?
        } else {
            None
        };
        Ok(shared.unwrap_or_else(now))
    }

    pub async fn check(&self) -> Result<()> {
        self.require_same_file()?;
        self.meta("format").await?;
        let mut transaction = self.writer.begin().await?;
        // It changes nothing, and a database that is read-only refuses it.
        sql!("DELETE FROM meta WHERE key = ''").run(&mut transaction).await?;
        transaction.commit().await
    }

    /// Tells the other replicas to send this one no new work.
    pub async fn announce_closing(&self) -> Result<()> {
        #[cfg(feature = "postgres")]
        if let Some(cluster) = &self.cluster {
            cluster.announce_closing().await?;
        }
        Ok(())
    }

    pub async fn close(&self) {
        #[cfg(feature = "postgres")]
        if let Some(cluster) = &self.cluster {
            cluster.end_session().await;
        }
        self.readers.close().await;
        self.writer.close().await;
    }
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::Catalog(
        format!("a record is damaged: {cause}; restore the catalog from a backup").into(),
    )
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
    serde_json::from_str(text).map_err(damaged)
}

#[cfg(test)]
mod testing {
    use super::*;

    impl Catalog {
        /// Runs statements in one transaction.
        pub async fn run_script(&self, text: String) -> Result<()> {
            let mut transaction = self.writer.begin().await?;
            transaction.script(text).await?;
            transaction.commit().await
        }
    }
}

//! Several machines on one PostgreSQL, which alone decides who owns what.
//!
//! Each process keeps one session alive with a heartbeat on the database's clock, and owns its keys
//! through that session. Whoever needs a key of an expired session deletes the session. That delete
//! and the heartbeat lock the same row, so exactly one of them wins.

mod claims;
#[cfg(feature = "server")]
mod peers;
mod postgres;
mod session;

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::database::{Pool, sql};
use super::{Catalog, schema};
use crate::model::Result;
use crate::settings::{Secret, Settings};
use crate::support::data_dir;
use crate::support::runtime::{Io, lock, random_id};
#[cfg(feature = "server")]
pub use peers::Peer;
pub use postgres::Postgres;
use session::Session;

pub const PROCESS_ID_LENGTH: usize = 12;

/// This process, as one of those that share a catalog.
pub struct Cluster {
    pub process: String,
    /// The secret by which replicas authenticate to each other.
    #[cfg_attr(not(feature = "server"), allow(dead_code))]
    pub secret: Secret,
    replica: String,
    server: Postgres,
    pool: Pool,
    io: Io,
    ttl: Duration,
    url: Option<String>,
    closing: AtomicBool,
    stopped: CancellationToken,
    session: Mutex<Arc<Session>>,
    /// The keys that are owned, being claimed or being given up here.
    keys: Mutex<HashMap<String, Arc<claims::Key>>>,
}

impl Catalog {
    pub(super) async fn open_postgres(url: &Secret, settings: &Settings, io: &Io) -> Result<Self> {
        let server = Postgres::connect(url, settings).await?;
        let pool = Pool::Postgres(server.clone());
        let store_id = schema::migrate(&pool, &pool).await?;
        let kept_name = || data_dir::kept_line(&settings.data_dir.join("replica"), random_id);
        let replica = settings.replica.clone().map_or_else(kept_name, Ok)?;
        let secret = schema::meta(&pool, "secret").await?;
        let cluster = Arc::new(Cluster {
            process: random_id()[..PROCESS_ID_LENGTH].to_owned(),
            secret: Secret::new(secret.ok_or_else(|| super::damaged("it has no secret"))?),
            replica: replica.clone(),
            server,
            pool: pool.clone(),
            io: io.clone(),
            ttl: settings.ownership_ttl,
            url: settings.advertise_url.clone(),
            closing: AtomicBool::new(false),
            stopped: CancellationToken::new(),
            session: Mutex::new(Session::new()),
            keys: Mutex::default(),
        });
        cluster.join().await?;
        Ok(Self {
            writer: pool.clone(),
            readers: pool,
            file: None,
            reserve: None,
            label: store_id.clone(),
            store_id,
            replica,
            ownership: Arc::new(cluster.clone()),
            cluster: Some(cluster),
        })
    }
}

impl Cluster {
    fn session(&self) -> Arc<Session> {
        lock(&self.session).clone()
    }

    pub(super) async fn announce_closing(&self) -> Result<()> {
        self.closing.store(true, SeqCst);
        sql!("UPDATE sessions SET closing = 1 WHERE id = $1", &self.session().id)
            .run(&self.pool)
            .await
    }

    /// Deletes the session, which releases all of its keys at once.
    pub(super) async fn end_session(&self) {
        self.stopped.cancel();
        let session = self.session();
        session.end();
        let delete = sql!(
            "WITH gone AS (DELETE FROM sessions WHERE id = $1) SELECT pg_notify('holdover', 'left')",
            &session.id
        );
        if let Err(error) = delete.run(&self.pool).await {
            tracing::warn!(%error, "this replica's scopes stay its own until `ownership_ttl` has passed");
        }
    }
}

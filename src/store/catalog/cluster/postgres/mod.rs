//! Connects to PostgreSQL, and explains its errors without its password.

mod parameters;
mod tls;
mod tunnel;
mod verifier;

use std::sync::Arc;
use std::time::Duration;

use sqlx::postgres::PgPoolOptions;
use sqlx::{ConnectOptions, Connection, PgConnection, PgPool};

use crate::model::{Cause, Error, Result, root_cause};
use crate::settings::{Secret, Settings};
use parameters::Parameters;
use tunnel::Tunnel;

const CONNECTIONS: u32 = 8;
/// A pool keeps retrying a server that refuses connections, so this bounds a caller's wait.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Postgres {
    pub pool: PgPool,
    /// Its host and port, for messages.
    place: Arc<str>,
    timeout: Duration,
    ownership_ttl: Duration,
    _tunnel: Option<Arc<Tunnel>>,
}

impl Postgres {
    pub async fn connect(url: &Secret, settings: &Settings) -> Result<Self> {
        let (options, parameters) = Parameters::parse(url)?;
        let place = format!("{}:{}", options.get_host(), options.get_port()).into();
        let (options, tunnel) = tls::secure(options, &parameters, settings).await?;
        // PgBouncer refuses all but a few start-up parameters, and `extra_float_digits` is not one.
        let options = options
            .application_name("holdover")
            .extra_float_digits(None)
            .disable_statement_logging();
        let (timeout, ownership_ttl) = (settings.store_timeout, settings.ownership_ttl);
        let pool = pool_options(ownership_ttl)
            .max_connections(CONNECTIONS)
            .acquire_timeout(timeout.min(CONNECT_TIMEOUT))
            .test_before_acquire(false)
            // The pool's own check has no time limit, so silent connections would use it up.
            .after_release(|connection, _| {
                Box::pin(async move {
                    tokio::time::timeout(CONNECT_TIMEOUT, connection.ping())
                        .await
                        .map_err(std::io::Error::from)?
                        .map(|()| true)
                })
            })
            .before_acquire(|connection, about| {
                Box::pin(async move {
                    let is_stale = about.idle_for > Duration::from_secs(1);
                    if is_stale { connection.ping().await.map(|()| true) } else { Ok(true) }
                })
            });
        let server = Self {
            pool: pool.connect_lazy_with(options),
            place,
            timeout,
            ownership_ttl,
            _tunnel: tunnel.map(Arc::new),
        };
        // Without the pool, which would hide the cause behind its timeout.
        let first =
            server.ask_within(timeout.min(CONNECT_TIMEOUT), server.own_connection()).await?;
        server.ask(first.close()).await.map(|()| server)
    }

    pub async fn own_connection(&self) -> sqlx::Result<PgConnection> {
        let mut connection = PgConnection::connect_with(&self.pool.connect_options()).await?;
        configure_session(&mut connection, self.ownership_ttl).await.map(|()| connection)
    }

    /// A pool of one connection, which waits behind no other work.
    pub fn own_pool(&self) -> PgPool {
        pool_options(self.ownership_ttl)
            .max_connections(1)
            .max_lifetime(None)
            .idle_timeout(None)
            .connect_lazy_with((*self.pool.connect_options()).clone())
    }

    pub async fn ask<T>(&self, request: impl Future<Output = sqlx::Result<T>>) -> Result<T> {
        self.ask_within(self.timeout, request).await
    }

    pub async fn ask_within<T>(
        &self,
        timeout: Duration,
        request: impl Future<Output = sqlx::Result<T>>,
    ) -> Result<T> {
        let explain = |cause: &str| {
            format!("PostgreSQL at {}: {cause}; check that it is up, and `catalog_url`", self.place)
        };
        Err(Error::Catalog(match tokio::time::timeout(timeout, request).await {
            Ok(Ok(answer)) => return Ok(answer),
            Ok(Err(sqlx::Error::PoolClosed)) => return Err(Error::Closed),
            Ok(Err(sqlx::Error::PoolTimedOut)) => explain("no connection could be had").into(),
            Ok(Err(error)) => Cause::new(explain(&root_cause(&error)), error),
            Err(_) => {
                explain(&format!("no answer within {}", humantime::format_duration(timeout))).into()
            }
        }))
    }
}

fn pool_options(ownership_ttl: Duration) -> PgPoolOptions {
    PgPoolOptions::new()
        .after_connect(move |connection, _| Box::pin(configure_session(connection, ownership_ttl)))
}

/// Uses a statement, since a connection pooler refuses or drops start-up options.
async fn configure_session(
    connection: &mut PgConnection,
    ownership_ttl: Duration,
) -> sqlx::Result<()> {
    // A replica that is paused in a transaction must not keep its locks for longer than its scopes.
    let text = "SELECT set_config('idle_in_transaction_session_timeout', $1, false),
        set_config('synchronous_commit', 'on', false)";
    let query = sqlx::query(text).bind(ownership_ttl.as_millis().to_string());
    query.execute(connection).await.map(drop)
}

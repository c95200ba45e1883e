//! Connects to PostgreSQL, and explains its errors without its password.

use std::sync::Arc;
use std::time::Duration;

use sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use sqlx::{Connection, PgConnection, PgPool};

use crate::error::root_cause;
use crate::{Error, Result, Secret, Settings};

const PARAMETERS: [&str; 12] = [
    "application_name",
    "sslmode",
    "sslrootcert",
    "sslcert",
    "sslkey",
    "host",
    "hostaddr",
    "port",
    "dbname",
    "user",
    "password",
    "options",
];
const CONNECTIONS: u32 = 8;
/// A pool waits for a server that refuses connections, and a caller should hear of that sooner.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Postgres {
    pub pool: PgPool,
    /// Where it is, for messages.
    place: Arc<str>,
    timeout: Duration,
}

impl Postgres {
    pub async fn connect(url: &Secret, settings: &Settings) -> Result<Self> {
        // sqlx logs the value of a parameter that it does not know, which may be a password.
        let parameters = url::Url::parse(url.expose())
            .map(|url| url.query_pairs().map(|(name, _)| name.into_owned()).collect::<Vec<_>>());
        if let Some(name) =
            parameters.unwrap_or_default().iter().find(|name| !PARAMETERS.contains(&name.as_str()))
        {
            return Err(Error::Settings(format!(
                "the setting `catalog_url` takes the parameters {}, and not {name:.20?}",
                PARAMETERS.join(", ")
            )));
        }
        // The parser's own message may quote the URL.
        let options: PgConnectOptions = url.expose().parse().map_err(|_| {
            Error::Settings("the setting `catalog_url` must look like postgres://USER:PASSWORD@HOST:5432/DATABASE, with any special character in the password percent-encoded".into())
        })?;
        let place = format!("{}:{}", options.get_host(), options.get_port()).into();
        // A replica that is paused in a transaction must not keep its locks for longer than its scopes.
        let session = [
            ("idle_in_transaction_session_timeout", settings.ownership_ttl.as_millis().to_string()),
            ("synchronous_commit", "on".into()),
        ];
        let options = sqlx::ConnectOptions::disable_statement_logging(
            options.application_name("holdover").options(session),
        );
        let timeout = settings.store_timeout;
        let pool = PgPoolOptions::new()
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
                    if about.idle_for > Duration::from_secs(1) {
                        connection.ping().await.map(|()| true)
                    } else {
                        Ok(true)
                    }
                })
            });
        let server = Self { pool: pool.connect_lazy_with(options), place, timeout };
        // Without the pool, which would hide the cause behind its timeout.
        let first =
            server.ask_within(timeout.min(CONNECT_TIMEOUT), server.own_connection()).await?;
        server.ask(first.close()).await.map(|()| server)
    }

    pub async fn own_connection(&self) -> sqlx::Result<PgConnection> {
        PgConnection::connect_with(&self.pool.connect_options()).await
    }

    /// A pool of one connection, which waits behind no other work.
    pub fn own_pool(&self) -> PgPool {
        PgPoolOptions::new()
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
        let cause = match tokio::time::timeout(timeout, request).await {
            Ok(Ok(answer)) => return Ok(answer),
            Ok(Err(sqlx::Error::PoolClosed)) => return Err(Error::Closed),
            Ok(Err(sqlx::Error::PoolTimedOut)) => "no connection could be had".into(),
            Ok(Err(error)) => root_cause(&error),
            Err(_) => format!("no answer within {}", humantime::format_duration(timeout)),
        };
        Err(Error::Catalog(format!(
            "PostgreSQL at {}: {cause}; check that it is up, and `catalog_url`",
            self.place
        )))
    }
}

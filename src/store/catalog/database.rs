//! Runs the same SQL on SQLite and on PostgreSQL.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use sqlx::sqlite::{
    SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteRow, SqliteSynchronous,
};
use sqlx::{AssertSqlSafe, Row as _, SqlitePool};

use crate::model::{Cause, Error, Result, root_cause};
use crate::support::reserve::Reserve;
#[cfg(test)]
use crate::support::{faults, testing};

#[cfg(feature = "postgres")]
use super::cluster::Postgres;

#[derive(Clone)]
pub enum Pool {
    Sqlite(Sqlite),
    #[cfg(feature = "postgres")]
    Postgres(Postgres),
}

pub enum Transaction {
    Sqlite(sqlx::Transaction<'static, sqlx::Sqlite>, Sqlite),
    #[cfg(feature = "postgres")]
    Postgres(sqlx::Transaction<'static, sqlx::Postgres>, Postgres),
}

#[derive(Clone)]
pub struct Sqlite {
    pool: SqlitePool,
    /// The writer draws on this when the disk is full.
    reserve: Option<Arc<Reserve>>,
    #[cfg(test)]
    faults: faults::Hook,
}

impl Sqlite {
    fn new(pool: SqlitePool, reserve: Option<Arc<Reserve>>) -> Self {
        Self {
            pool,
            reserve,
            #[cfg(test)]
            faults: testing::STARTING.with_borrow(Clone::clone),
        }
    }

    /// Makes a request that takes a connection from the pool.
    async fn ask<T>(&self, request: impl Future<Output = sqlx::Result<T>>) -> Result<T> {
        self.reserve.iter().for_each(|reserve| reserve.release_if_needed());
        #[cfg(test)]
        faults::delay(&self.faults, faults::Boundary::Catalog).await;
        self.ask_in_transaction(request).await
    }

    async fn ask_in_transaction<T>(
        &self,
        request: impl Future<Output = sqlx::Result<T>>,
    ) -> Result<T> {
        #[cfg(test)]
        let request = testing::catalog_request(&self.faults, request, sqlx::Error::Io);
        request.await.map_err(|error| match error {
            sqlx::Error::PoolClosed => Error::Closed,
            other => {
                let text = format!(
                    "{}; check the data directory's space and permissions",
                    root_cause(&other)
                );
                Error::Catalog(Cause::new(text, other))
            }
        })
    }
}

fn lasting_pool(size: u32, timeout: Duration, options: SqliteConnectOptions) -> SqlitePool {
    let pool = SqlitePoolOptions::new()
        .max_connections(size)
        .acquire_timeout(timeout)
        .test_before_acquire(false);
    pool.idle_timeout(None).max_lifetime(None).connect_lazy_with(options)
}

impl Pool {
    /// A writer and the readers. The writer has one connection, so that this process's writers
    /// queue here and not on SQLite's lock.
    pub fn sqlite(path: &Path, timeout: Duration, reserve: Arc<Reserve>) -> (Self, Self) {
        let options = SqliteConnectOptions::new()
            .filename(path)
            .busy_timeout(timeout.min(Duration::from_secs(3600)))
            .synchronous(SqliteSynchronous::Full)
            // On macOS, a plain fsync leaves the data in the drive's cache.
            .pragma("fullfsync", "ON")
            .foreign_keys(true);
        let pool = |size, options, reserve| {
            Self::Sqlite(Sqlite::new(lasting_pool(size, timeout, options), reserve))
        };
        // A short log keeps the data directory's size close to that of its data.
        let writing = options
            .clone()
            .journal_mode(SqliteJournalMode::Wal)
            .pragma("wal_autocheckpoint", "128");
        (pool(1, writing, Some(reserve)), pool(2, options, None))
    }

    /// One connection, which is the database.
    #[cfg(feature = "testing")]
    pub fn sqlite_in_memory(timeout: Duration) -> Self {
        let options =
            SqliteConnectOptions::new().in_memory(true).filename(":memory:").foreign_keys(true);
        Self::Sqlite(Sqlite::new(lasting_pool(1, timeout, options), None))
    }

    /// For a look at another catalog's file.
    pub fn sqlite_reader(path: &Path) -> Self {
        let options = SqliteConnectOptions::new().filename(path).read_only(true);
        Self::Sqlite(Sqlite::new(SqlitePool::connect_lazy_with(options), None))
    }

    pub fn begin(&self) -> BoxFuture<'_, Result<Transaction>> {
        Box::pin(async move {
            Ok(match self {
                Self::Sqlite(file) => Transaction::Sqlite(
                    file.ask(file.pool.begin_with("BEGIN IMMEDIATE")).await?,
                    file.clone(),
                ),
                #[cfg(feature = "postgres")]
                Self::Postgres(server) => {
                    Transaction::Postgres(server.ask(server.pool.begin()).await?, server.clone())
                }
            })
        })
    }

    pub async fn close(&self) {
        match self {
            Self::Sqlite(file) => file.pool.close().await,
            #[cfg(feature = "postgres")]
            Self::Postgres(server) => server.pool.close().await,
        }
    }
}

impl Transaction {
    /// Runs several statements that take no values.
    pub async fn script(&mut self, text: String) -> Result<()> {
        let script = sqlx::raw_sql(AssertSqlSafe(text));
        match self {
            Self::Sqlite(transaction, file) => {
                file.ask_in_transaction(script.execute(&mut **transaction)).await.map(drop)
            }
            #[cfg(feature = "postgres")]
            Self::Postgres(transaction, server) => {
                server.ask(script.execute(&mut **transaction)).await.map(drop)
            }
        }
    }

    pub fn commit(self) -> BoxFuture<'static, Result<()>> {
        Box::pin(async move {
            match self {
                Self::Sqlite(transaction, file) => {
                    file.ask_in_transaction(transaction.commit()).await
                }
                #[cfg(feature = "postgres")]
                Self::Postgres(transaction, server) => server.ask(transaction.commit()).await,
            }
        })
    }
}

/// Where a statement runs.
pub enum On<'a> {
    Pool(&'a Pool),
    Transaction(&'a mut Transaction),
}

impl<'a> From<&'a Pool> for On<'a> {
    fn from(pool: &'a Pool) -> Self {
        Self::Pool(pool)
    }
}

impl<'a> From<&'a mut Transaction> for On<'a> {
    fn from(transaction: &'a mut Transaction) -> Self {
        Self::Transaction(transaction)
    }
}

pub enum Value {
    Text(Option<String>),
    Number(i64),
}

macro_rules! values {
    ($($type:ty => |$value:ident| $made:expr,)*) => {$(
        impl From<$type> for Value {
            fn from($value: $type) -> Self {
                $made
            }
        }
    )*};
}

values! {
    &str => |text| Self::Text(Some(text.to_owned())),
    &String => |text| Self::Text(Some(text.clone())),
    String => |text| Self::Text(Some(text)),
    Option<String> => |text| Self::Text(text),
    i64 => |number| Self::Number(number),
    u64 => |number| Self::Number(number.try_into().unwrap_or(i64::MAX)),
    bool => |flag| Self::Number(flag.into()),
}

pub struct Statement(pub &'static str, pub Vec<Value>);

/// A statement, and the values of its `$1`, `$2` and so on.
macro_rules! sql {
    ($text:expr $(, $value:expr)* $(,)?) => {
        $crate::store::catalog::database::Statement($text, vec![$($crate::store::catalog::database::Value::from($value)),*])
    };
}
pub(super) use sql;

impl Statement {
    /// A change that must say whether it did anything ends in `RETURNING`.
    pub fn rows<'a>(self, on: impl Into<On<'a>>) -> BoxFuture<'a, Result<Vec<Row>>> {
        // Boxed, since the compiler would otherwise go through sqlx's futures again for each caller.
        Box::pin(self.fetch(on.into()))
    }

    async fn fetch(self, on: On<'_>) -> Result<Vec<Row>> {
        macro_rules! fetch {
            ($executor:expr) => {{
                let query =
                    self.1.into_iter().fold(sqlx::query(self.0), |query, value| match value {
                        Value::Text(text) => query.bind(text),
                        Value::Number(number) => query.bind(number),
                    });
                query.fetch_all($executor)
            }};
        }
        let sqlite = |rows: Result<Vec<_>>| Ok(rows?.into_iter().map(Row::Sqlite).collect());
        #[cfg(feature = "postgres")]
        let postgres = |rows: Result<Vec<_>>| Ok(rows?.into_iter().map(Row::Postgres).collect());
        match on {
            On::Pool(Pool::Sqlite(file)) => sqlite(file.ask(fetch!(&file.pool)).await),
            On::Transaction(Transaction::Sqlite(transaction, file)) => {
                sqlite(file.ask_in_transaction(fetch!(&mut **transaction)).await)
            }
            #[cfg(feature = "postgres")]
            On::Pool(Pool::Postgres(server)) => postgres(server.ask(fetch!(&server.pool)).await),
            #[cfg(feature = "postgres")]
            On::Transaction(Transaction::Postgres(transaction, server)) => {
                postgres(server.ask(fetch!(&mut **transaction)).await)
            }
        }
    }

    pub async fn run(self, on: impl Into<On<'_>>) -> Result<()> {
        self.rows(on).await.map(drop)
    }

    /// Whether it gave a row.
    pub async fn any(self, on: impl Into<On<'_>>) -> Result<bool> {
        Ok(!self.rows(on).await?.is_empty())
    }

    pub async fn all<T>(
        self,
        on: impl Into<On<'_>>,
        read: impl Fn(&Row) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.rows(on).await?.iter().map(read).collect()
    }

    pub async fn first<T>(
        self,
        on: impl Into<On<'_>>,
        read: impl Fn(&Row) -> Result<T>,
    ) -> Result<Option<T>> {
        self.rows(on).await?.first().map(read).transpose()
    }
}

pub enum Row {
    Sqlite(SqliteRow),
    #[cfg(feature = "postgres")]
    Postgres(sqlx::postgres::PgRow),
}

macro_rules! columns {
    ($($name:ident: $type:ty),*) => {$(
        pub fn $name(&self, column: &str) -> Result<$type> {
            let value = match self {
                Self::Sqlite(row) => row.try_get(column),
                #[cfg(feature = "postgres")]
                Self::Postgres(row) => row.try_get(column),
            };
            value.map_err(super::damaged)
        }
    )*};
}

impl Row {
    columns!(text: String, text_or_null: Option<String>, number: i64);

    pub fn count(&self, column: &str) -> Result<u64> {
        self.number(column)?.try_into().map_err(super::damaged)
    }

    pub fn flag(&self, column: &str) -> Result<bool> {
        Ok(self.number(column)? != 0)
    }
}

//! A catalog that lasts only as long as its instance, for the fake.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::OwnedMutexGuard;
use tokio::time::{Instant, timeout_at};

use super::{Catalog, Owned, Ownership, Pool};
use crate::model::Result;
use crate::support::runtime::lock;

impl Catalog {
    pub async fn in_memory(timeout: Duration) -> Result<Self> {
        let pool = Pool::sqlite_in_memory(timeout);
        Self::on_one_machine(pool.clone(), pool, Arc::new(Locks::default())).await
    }
}

#[derive(Default)]
struct Locks(Mutex<HashMap<String, Arc<tokio::sync::Mutex<()>>>>);

impl Ownership for Locks {
    fn claim<'a>(
        &'a self,
        key: &'a str,
        deadline: Instant,
    ) -> BoxFuture<'a, Result<Option<Box<dyn Owned>>>> {
        let mut locks = lock(&self.0);
        locks.retain(|_, lock| Arc::strong_count(lock) > 1);
        let taken = timeout_at(deadline, locks.entry(key.into()).or_default().clone().lock_owned());
        taken.map(|taken| Ok(taken.ok().map(|guard| Box::new(guard) as _))).boxed()
    }
}

impl Owned for OwnedMutexGuard<()> {
    /// There is no other process.
    fn wanted(&self) -> BoxFuture<'static, ()> {
        std::future::pending().boxed()
    }
}

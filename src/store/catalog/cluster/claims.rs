//! Claims and releases keys in PostgreSQL. The table `owners` gives each key to one session, and
//! `waiters` queues the others.

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use holdover_actors::Holder;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::sync::CancellationToken;

use super::{Cluster, Session};
use crate::model::Result;
use crate::store::catalog::database::{Row, sql};
use crate::store::catalog::{Owned, Ownership, from_millis};
use crate::support::runtime::lock;
use crate::support::tenure::Tenure;

/// A key that this process owns, is claiming or is releasing.
#[derive(Default)]
pub struct Key {
    maybe_free: Notify,
    wanted: CancellationToken,
    is_owned: AtomicBool,
    is_releasing: AtomicBool,
    gone: CancellationToken,
}

/// A claim on a key, granted or not. Dropping it deletes its rows in `owners` and `waiters`.
struct Claim {
    cluster: Arc<Cluster>,
    session: Arc<Session>,
    name: String,
    key: Arc<Key>,
    queued: AtomicBool,
}

enum Attempt {
    Taken,
    /// Worth another try after this long, or when the key is said to be free.
    Refused(Duration),
}

impl Cluster {
    /// Starts a claim. If this process already has one on `name`, gives that one's key.
    fn begin_claim(self: &Arc<Self>, name: &str) -> Result<Claim, Arc<Key>> {
        let key = match lock(&self.keys).entry(name.to_owned()) {
            Entry::Occupied(other) => return Err(other.get().clone()),
            Entry::Vacant(free) => free.insert(Arc::default()).clone(),
        };
        Ok(Claim {
            cluster: self.clone(),
            session: self.session(),
            name: name.to_owned(),
            key,
            queued: AtomicBool::new(false),
        })
    }

    /// Tells the key's owner that another process waits. If there is no such owner here, a
    /// statement that timed out took the key after all, and dropping the new claim releases it.
    pub(super) fn note_wanted(self: &Arc<Self>, name: &str) {
        if let Err(key) = self.begin_claim(name) {
            key.wanted.cancel();
        }
    }

    pub(super) fn note_free(&self, name: Option<&str>) {
        let keys = lock(&self.keys);
        match name {
            Some(name) => keys.get(name).into_iter().for_each(|key| key.maybe_free.notify_one()),
            None => keys.values().for_each(|key| key.maybe_free.notify_one()),
        }
    }

    #[cfg(feature = "server")]
    pub(super) fn owns(&self, name: &str) -> bool {
        let is_owned = lock(&self.keys)
            .get(name)
            .is_some_and(|key| key.is_owned.load(SeqCst) && !key.is_releasing.load(SeqCst));
        is_owned && self.session().tenure().check().is_ok()
    }

    async fn wait_for(
        self: &Arc<Self>,
        name: &str,
        deadline: Instant,
    ) -> Result<Option<Box<dyn Owned>>> {
        loop {
            let claim = match self.begin_claim(name) {
                Ok(claim) => Arc::new(claim),
                Err(other) => {
                    let until = if other.is_releasing.load(SeqCst) {
                        deadline.max(Instant::now() + self.ttl / 3)
                    } else {
                        deadline
                    };
                    if Instant::now() < until {
                        other.wanted.cancel();
                    }
                    match timeout_at(until, other.gone.cancelled()).await {
                        Ok(()) => continue,
                        // If the database is what blocks the release, report its error.
                        Err(_) => return sql!("SELECT 1").run(&self.pool).await.map(|()| None),
                    }
                }
            };
            // If the session is lost, this claim is dropped and a new one is made.
            loop {
                // Never cancelled, so that the claim is dropped only after its statements have run.
                let attempt =
                    self.io.run_to_end(claim.clone().attempt(Instant::now() < deadline)).await?;
                let Attempt::Refused(pause) = attempt else { return Ok(Some(Box::new(claim))) };
                if Instant::now() >= deadline {
                    return Ok(None);
                }
                let retry_at = deadline.min(Instant::now() + pause);
                drop(timeout_at(retry_at, claim.key.maybe_free.notified()).await);
                if claim.session.id != self.session().id {
                    break;
                }
            }
        }
    }
}

impl Claim {
    async fn attempt(self: Arc<Self>, queue: bool) -> Result<Attempt> {
        let (pool, name, session) = (&self.cluster.pool, &self.name, &self.session.id);
        loop {
            let take = sql!(
                "INSERT INTO owners (key, session) SELECT $1, id FROM sessions WHERE id = $2 AND NOT EXISTS (
                    SELECT 1 FROM waiters w JOIN sessions s ON s.id = w.session WHERE w.key = $1 AND s.expires_at > now_ms()
                    AND w.place < ALL (SELECT place FROM waiters WHERE key = $1 AND session = $2))
                 ON CONFLICT (key) DO UPDATE SET session = $2 WHERE owners.session = $2 RETURNING 1",
                name, session,
            );
            if take.any(pool).await? {
                self.key.is_owned.store(true, SeqCst);
                if self.queued.load(SeqCst) {
                    self.leave_queue().await?;
                }
                return Ok(Attempt::Taken);
            }
            let depose = "DELETE FROM sessions WHERE expires_at < now_ms() AND id = (SELECT session FROM owners WHERE key = $1) RETURNING 1";
            if sql!(depose, name).any(pool).await? {
                continue;
            } else if !queue {
                return Ok(Attempt::Refused(Duration::ZERO));
            } else if self.queued.swap(true, SeqCst) {
                break;
            }
            // Try once more, in case the owner released the key before it could see this row.
            sql!("INSERT INTO waiters SELECT $1, id FROM sessions WHERE id = $2 ON CONFLICT DO NOTHING", name, session).run(pool).await?;
        }
        let ask = sql!(
            "SELECT pg_notify('holdover', o.session || ' ' || o.key), GREATEST(s.expires_at - now_ms(), 0) + 1 AS remaining
             FROM owners o JOIN sessions s ON s.id = o.session WHERE o.key = $1",
            name,
        );
        let remaining = ask
            .first(pool, |row| row.count("remaining"))
            .await?
            .map_or(Duration::MAX, Duration::from_millis);
        Ok(Attempt::Refused(remaining.min(self.cluster.ttl / 3)))
    }

    async fn leave_queue(&self) -> Result<()> {
        let leave = sql!(
            "WITH gone AS (DELETE FROM waiters WHERE key = $1 AND session = $2)
             SELECT 1 FROM waiters w JOIN sessions s ON s.id = w.session WHERE w.key = $1 AND w.session <> $2 AND s.expires_at > now_ms()",
            &self.name, &self.session.id,
        );
        if leave.any(&self.cluster.pool).await? {
            self.key.wanted.cancel();
        }
        Ok(())
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.key.is_releasing.store(true, SeqCst);
        let (cluster, session) = (self.cluster.clone(), self.session.clone());
        let (name, key) = (std::mem::take(&mut self.name), self.key.clone());
        self.cluster.io.detach(async move {
            let until_it_works = async {
                while let Err(error) = release(&cluster, &name, &session.id).await {
                    tracing::debug!(%error, "could not give a key up yet");
                    sleep(cluster.ttl / 6).await;
                }
            };
            session.lost.run_until_cancelled(until_it_works).await;
            lock(&cluster.keys).remove(&name);
            key.gone.cancel();
        });
    }
}

/// Two statements, so that a waiter either finds the key free or is notified.
async fn release(cluster: &Cluster, name: &str, session: &str) -> Result<()> {
    let text = "WITH gone AS (DELETE FROM waiters WHERE key = $1 AND session = $2) DELETE FROM owners WHERE key = $1 AND session = $2";
    sql!(text, name, session).run(&cluster.pool).await?;
    sql!("SELECT pg_notify('holdover', 'free ' || $1) WHERE EXISTS (SELECT 1 FROM waiters WHERE key = $1)", name).run(&cluster.pool).await
}

impl Ownership for Arc<Cluster> {
    fn claim<'a>(
        &'a self,
        key: &'a str,
        deadline: Instant,
    ) -> BoxFuture<'a, Result<Option<Box<dyn Owned>>>> {
        self.wait_for(key, deadline).boxed()
    }

    fn holder<'a>(&'a self, key: &'a str) -> BoxFuture<'a, Result<Option<Holder>>> {
        let text = "SELECT s.replica, o.since FROM owners o JOIN sessions s ON s.id = o.session WHERE o.key = $1";
        let holder = |row: &Row| {
            let who = format!("the replica {:?}", row.text("replica")?);
            Ok(Holder::elsewhere(who, Some(from_millis(row.number("since")?))))
        };
        sql!(text, key).first(&self.pool, holder).boxed()
    }
}

impl Owned for Arc<Claim> {
    fn wanted(&self) -> BoxFuture<'static, ()> {
        self.key.wanted.clone().cancelled_owned().boxed()
    }

    fn lost(&self) -> BoxFuture<'static, ()> {
        self.session.lost.clone().cancelled_owned().boxed()
    }

    fn tenure(&self) -> Tenure {
        self.session.tenure()
    }
}

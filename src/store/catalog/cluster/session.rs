//! Keeps this process's session alive, and listens for the others' notifications.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use sqlx::PgConnection;
use sqlx::postgres::PgListener;
use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at, sleep};
use tokio_util::sync::CancellationToken;

use super::Cluster;
use crate::model::Result;
use crate::store::catalog::database::sql;
use crate::support::runtime::{lock, random_id};
use crate::support::tenure::Tenure;

/// How many heartbeats there are in one `ownership_ttl`.
const BEATS: u32 = 6;

/// Each is timed from the last one's start, so that one that timed out is made up for while trust lasts.
fn beats(ttl: Duration) -> Interval {
    let mut beats = interval_at(Instant::now() + ttl / BEATS, ttl / BEATS);
    beats.set_missed_tick_behavior(MissedTickBehavior::Delay);
    beats
}

fn beat_timeout(ttl: Duration) -> Duration {
    ttl / 3
}

pub struct Session {
    pub id: String,
    trusted_until: Arc<Mutex<Instant>>,
    pub lost: CancellationToken,
}

impl Session {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            id: random_id(),
            trusted_until: Arc::new(Mutex::new(Instant::now())),
            lost: CancellationToken::new(),
        })
    }

    pub fn tenure(&self) -> Tenure {
        Tenure { until: Some(self.trusted_until.clone()) }
    }

    pub fn end(&self) {
        self.lost.cancel();
        *lock(&self.trusted_until) = Instant::now();
    }

    /// Trusts the session for two thirds of `ttl` from when the heartbeat was sent, so that this
    /// process stops relying on it well before the database lets another take over.
    fn renew(&self, sent: Instant, ttl: Duration) {
        let mut until = lock(&self.trusted_until);
        if !self.lost.is_cancelled() {
            *until = sent + ttl * 2 / 3;
        }
    }
}

impl Cluster {
    pub(super) async fn join(self: &Arc<Self>) -> Result<()> {
        self.register(&self.session()).await?;
        let listener = self.server.ask(self.subscribe()).await?;
        let stopped = &self.stopped;
        self.io.detach(stopped.clone().run_until_cancelled_owned(self.clone().keep_alive()));
        self.io.detach(stopped.clone().run_until_cancelled_owned(self.clone().listen(listener)));
        Ok(())
    }

    async fn register(&self, session: &Session) -> Result<()> {
        let sent = Instant::now();
        let register = sql!(
            "INSERT INTO sessions VALUES ($1, $2, $3, $4, $5, now_ms() + $6)",
            &session.id,
            &self.process,
            &self.replica,
            self.url.clone(),
            self.closing.load(SeqCst),
            self.ttl.as_millis() as u64,
        );
        register.run(&self.pool).await.map(|()| session.renew(sent, self.ttl))
    }

    async fn keep_alive(self: Arc<Self>) {
        let (mut connection, mut beats) = (None, beats(self.ttl));
        loop {
            beats.tick().await;
            if let Err(error) = self.beat(&mut connection).await {
                tracing::warn!(%error, "a heartbeat failed");
                connection = None;
            }
        }
    }

    async fn beat(self: &Arc<Self>, connection: &mut Option<PgConnection>) -> Result<()> {
        let (session, sent) = (self.session(), Instant::now());
        let beat = async {
            let connection = match connection {
                Some(connection) => connection,
                none => none.insert(self.server.own_connection().await?),
            };
            // It also returns the keys that others wait for, in case a notification was lost.
            let text = "UPDATE sessions SET expires_at = now_ms() + $2 WHERE id = $1 RETURNING ARRAY(
                SELECT o.key FROM owners o JOIN waiters w ON w.key = o.key JOIN sessions s ON s.id = w.session
                WHERE o.session = $1 AND w.session <> $1 AND s.expires_at > now_ms())";
            sqlx::query_scalar::<_, Vec<String>>(text)
                .bind(&session.id)
                .bind(self.ttl.as_millis() as i64)
                .fetch_all(connection)
                .await
        };
        if let Some(wanted) = self.server.ask_within(beat_timeout(self.ttl), beat).await?.pop() {
            session.renew(sent, self.ttl);
            wanted.iter().for_each(|key| self.note_wanted(key));
            return Ok(());
        }
        tracing::error!(
            "this replica was out of touch for longer than `ownership_ttl`, and has lost its scopes"
        );
        let next = Session::new();
        let registered = self.register(&next).await;
        if registered.is_ok() {
            *lock(&self.session) = next;
        }
        session.end();
        registered
    }

    async fn subscribe(&self) -> sqlx::Result<PgListener> {
        let mut listener = PgListener::connect_with(&self.server.own_pool()).await?;
        listener.listen("holdover").await.map(|()| listener)
    }

    /// A missed notification only costs time, since waiters also poll.
    async fn listen(self: Arc<Self>, mut listener: PgListener) {
        loop {
            let notification = match listener.try_recv().await {
                Ok(notification) => notification,
                Err(error) => {
                    tracing::debug!(%error, "the listener's connection is down");
                    sleep(self.ttl / BEATS).await;
                    continue;
                }
            };
            match notification
                .as_ref()
                .and_then(|notification| notification.payload().split_once(' '))
            {
                Some(("free", key)) => self.note_free(Some(key)),
                Some((owner, key)) if owner == self.session().id => self.note_wanted(key),
                Some(_) => {}
                None => self.note_free(None),
            }
        }
    }

    /// Forgets sessions that have long been dead.
    pub async fn forget_old(&self) -> Result<()> {
        sql!("DELETE FROM sessions WHERE expires_at < now_ms() - 3600000").run(&self.pool).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_heartbeat_that_times_out_is_made_up_for_while_the_session_is_trusted() {
        let (session, ttl) = (Session::new(), Duration::from_secs(30));
        let mut beats = beats(ttl);
        session.renew(Instant::now(), ttl);
        beats.tick().await;
        sleep(beat_timeout(ttl)).await;
        beats.tick().await;
        assert_eq!(session.tenure().remaining(), Some(ttl / BEATS));
    }
}

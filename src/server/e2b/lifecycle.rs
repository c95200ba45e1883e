//! Starts, pauses, resumes and kills sandboxes, on request and when their time is up.
//!
//! Each change runs to its end under its sandbox's lock, and is stored before it is carried out, so
//! that the next start finishes what a crash cuts short.

use std::sync::Arc;
use std::time::Duration;

use actix_web::http::StatusCode;
use dashmap::DashMap;
use holdover_actors::Scope;
use tokio::sync::{Mutex, Notify};
use tokio_util::sync::CancellationToken;

use super::entry::{Entry, Pause, State, Terms, now};
use super::failure::{Failure, Reply, failure, gone, not_found};
use super::session::Session;
use super::tokens::Key;
use crate::api::Holdover;
use crate::model::{Error, Result, SnapshotRef};
use crate::settings::LONGEST;
use crate::store::catalog::NEVER;
use crate::support::in_use::InUse;

pub const DEFAULT_TIMEOUT_MS: i64 = 300_000;
/// A start that takes longer than this is not counted against the timeout.
const QUICK_START_MS: i64 = 500;
/// How soon an expiry is tried again, and how soon another replica's are noticed.
const RETRY: Duration = Duration::from_secs(2);
/// How often a session is compared with its entry, which a restored catalog may have lost.
const RECHECK: Duration = Duration::from_secs(60);

pub fn raced() -> Failure {
    let message = "another request changed the sandbox meanwhile; try again";
    failure(StatusCode::SERVICE_UNAVAILABLE, "conflict", message)
}

pub struct Sandboxes {
    pub(super) holdover: Holdover,
    pub(super) key: Key,
    open: DashMap<String, Arc<Session>>,
    locks: InUse<String, Mutex<()>>,
    deadline_changed: Notify,
}

impl Sandboxes {
    pub async fn start(holdover: Holdover) -> Result<Arc<Self>> {
        let (key, io) = (Key::of(&holdover).await?, holdover.io().clone());
        let all = Arc::new(Self {
            holdover,
            key,
            open: DashMap::new(),
            locks: InUse::default(),
            deadline_changed: Notify::new(),
        });
        let keeper = all.clone();
        io.detach_alone(async move {
            tokio::select! {
                () = keeper.keep_deadlines() => {}
                () = keeper.holdover.closing() => {}
            }
        });
        Ok(all)
    }

    pub(super) fn session(&self, id: &str) -> Option<Arc<Session>> {
        self.open
            .get(id)
            .map(|session| session.clone())
            .filter(|session| !session.lease.is_released())
    }

    /// A sandbox or a snapshot, whatever its state.
    pub(super) async fn find(&self, id: &str) -> Result<Option<Entry>> {
        // PostgreSQL refuses some characters that no id has.
        let id = crate::model::printable(id);
        self.holdover.with_core(async move |core| core.catalog.e2b_row(&id).await).await
    }

    /// The same, with no query for a sandbox that is in use here.
    pub(super) async fn known(&self, id: &str) -> Result<Option<Arc<Entry>>> {
        match self.session(id) {
            Some(session) => Ok(Some(session.entry())),
            None => Ok(self.find(id).await?.map(Arc::new)),
        }
    }

    /// Says whether it is new.
    pub(super) async fn add(&self, entry: Entry) -> Result<bool> {
        let added = self.holdover.with_core(async move |core| {
            core.catalog.add_e2b_row(&entry, entry.terms.due_at()).await
        });
        added.await.inspect(|_| self.deadline_changed.notify_one())
    }

    pub(super) async fn store(
        &self,
        entry: &mut Entry,
        change: impl FnOnce(&mut Terms),
    ) -> Reply<()> {
        let mut new = entry.clone();
        change(&mut new.terms);
        if new.terms != entry.terms {
            let write = self.holdover.with_core(async move |core| {
                let due_at = new.terms.due_at();
                Ok(core.catalog.replace_e2b_row(&mut new, due_at).await?.then_some(new))
            });
            *entry = write.await?.ok_or_else(raced)?;
            self.deadline_changed.notify_one();
        }
        self.open
            .get(&entry.id)
            .inspect(|session| drop(session.entry.send_replace(entry.clone().into())));
        Ok(())
    }

    /// Runs `work` on a sandbox that is running or paused, once what is due has been done.
    pub(super) async fn change<T: Send + 'static, F: Future<Output = Reply<T>> + Send>(
        self: &Arc<Self>,
        id: &str,
        work: impl FnOnce(Arc<Self>, Entry) -> F + Send + 'static,
    ) -> Reply<T> {
        let (this, id) = (self.clone(), id.to_owned());
        self.under_lock(&id.clone(), async move {
            let entry = this
                .settle(&id)
                .await?
                .ok_or_else(|| not_found(format_args!("the sandbox {id:.64?}")))?;
            let (scope, had_session) = (entry.scope.clone(), this.session(&id).is_some());
            let done = work(this.clone(), entry).await?;
            if !had_session {
                // Another replica may have opened it meanwhile, on the old terms. A retry goes there.
                this.require_here(&scope).await?;
            }
            Ok(done)
        })
        .await
    }

    async fn under_lock<T: Send + 'static>(
        &self,
        id: &str,
        work: impl Future<Output = Reply<T>> + Send + 'static,
    ) -> Reply<T> {
        let turn = self.locks.get_or(id.into(), Mutex::default).lock_owned().await;
        let work = async move {
            let _turn = turn;
            work.await
        };
        self.holdover.io().detach(work).await.map_err(Error::from)?
    }

    /// Makes a sandbox. If that fails, or is `abandoned` first, nothing is left of it.
    pub(super) async fn create(
        self: &Arc<Self>,
        mut entry: Entry,
        abandoned: CancellationToken,
    ) -> Reply<Entry> {
        let this = self.clone();
        self.under_lock(&entry.id.clone(), async move {
            if !this.add(entry.clone()).await? {
                let used = || failure(StatusCode::CONFLICT, "conflict", "this idempotency key was used for another sandbox; use a new one");
                let is_same = |earlier: &Entry| earlier.scope == entry.scope && earlier.terms.is_like(&entry.terms);
                return this.settle(&entry.id).await?.filter(is_same).ok_or_else(used);
            }
            let start = async {
                this.fill(&mut entry).await?;
                abandoned.run_until_cancelled(this.open(&mut entry)).await.ok_or(Error::Closed)??;
                match now() - entry.created_at {
                    ..=QUICK_START_MS => Ok(()),
                    took => this.store(&mut entry, |terms| terms.ends_at += took).await,
                }
            };
            let Err(failure) = start.await else { return Ok(entry) };
            this.session(&entry.id).inspect(|session| drop(session.lease.release()));
            if let Err(error) = this.kill(&mut entry).await {
                tracing::warn!(scope = %entry.scope, %error, "a sandbox that did not start is left to its timeout");
            }
            Err(failure)
        })
        .await
    }

    /// Gives a sandbox the files of its source, if it has yet to get them.
    async fn fill(&self, entry: &mut Entry) -> Reply<()> {
        let Some((name, number)) = entry.terms.source.clone() else { return Ok(()) };
        let source = Scope::new(name).in_tenant(entry.scope.tenant());
        let snapshot = number.map_or(SnapshotRef::Latest, SnapshotRef::from);
        match self.holdover.fork(&source, snapshot, entry.scope.name()).await {
            Err(Error::ScopeExists(_)) if !entry.terms.is_lasting => {}
            forked => drop(forked?),
        }
        self.store(entry, |terms| terms.source = None).await
    }

    /// The session for a call into a sandbox, which may have to be restored or resumed first.
    pub(super) async fn enter(self: &Arc<Self>, id: &str) -> Reply<Arc<Session>> {
        if let Some(session) =
            self.session(id).filter(|session| session.entry.borrow().terms.is_running())
        {
            // A resume is stored only once it has been carried out.
            return Ok(session);
        }
        let entered = self.change(id, async |this, mut entry| match entry.terms.state {
            State::Running => this.open(&mut entry).await,
            _ if entry.terms.auto_resume => this.resume(&mut entry, DEFAULT_TIMEOUT_MS).await,
            _ => Err(gone()),
        });
        entered
            .await
            .map_err(|failure| if failure.0.code == "not_found" { gone() } else { failure })
    }

    async fn open(self: &Arc<Self>, entry: &mut Entry) -> Reply<Arc<Session>> {
        if let Some(session) = self.session(&entry.id) {
            return Ok(session);
        }
        self.fill(entry).await?;
        let Terms { template, env, network, .. } = &entry.terms;
        let acquire = self
            .holdover
            .acquire(entry.scope.clone())
            .template(template)
            .label("e2b")
            .ttl(LONGEST)
            .autosave();
        let acquire = network.narrowing()?.into_iter().fold(acquire, |it, list| it.allow(list));
        let acquire = env.iter().fold(acquire, |it, (name, value)| it.env(name, value));
        let lease = tokio::select! {
            lease = acquire => lease?,
            taken = self.until_taken(&entry.scope) => return Err(taken),
        };
        // While it waited for its turn, its scope may have been deleted, or another replica changed it.
        if self.find(&entry.id).await?.ok_or_else(|| not_found("the sandbox"))?.version
            != entry.version
        {
            return Err(raced());
        }
        let (this, session) = (self.clone(), Arc::new(Session::new(lease, entry.clone())));
        self.open.insert(entry.id.clone(), session.clone());
        self.holdover.io().detach_alone(this.attend(session.clone()));
        Ok(session)
    }

    /// Lasts as long as the session's lease.
    async fn attend(self: Arc<Self>, session: Arc<Session>) {
        let id = session.entry().id.clone();
        let recheck = async {
            // The first finds what another replica changed just as this one opened it.
            for pause in std::iter::once(RETRY).chain(std::iter::repeat(RECHECK)) {
                tokio::time::sleep(pause).await;
                let (this, key) = (self.clone(), id.clone());
                if let Err(error) =
                    self.under_lock(&id, async move { this.settle(&key).await }).await
                {
                    tracing::warn!(scope = %session.lease.scope(), %error, "a sandbox's entry could not be checked");
                }
            }
        };
        tokio::select! {
            () = session.lease.guard.link.released() => {}
            () = self.holdover.closing() => drop(session.lease.release()),
            () = recheck => {}
        }
        session.closed.cancel();
        self.open.remove_if(&id, |_, open| Arc::ptr_eq(open, &session));
    }

    /// Ends a session's processes, and waits for its save.
    pub(super) async fn close(&self, id: &str) -> Reply<()> {
        let Some((_, session)) = self.open.remove(id) else { return Ok(()) };
        session.closed.cancel();
        Ok(session.lease.release().await.map(drop)?)
    }

    pub(super) async fn resume(
        self: &Arc<Self>,
        entry: &mut Entry,
        timeout_ms: i64,
    ) -> Reply<Arc<Session>> {
        if let Some(session) =
            self.session(&entry.id).filter(|_| entry.terms.state == State::Paused)
            && session.lease.resume().await.is_err()
        {
            // Its processes are gone, and the next lease finds its files.
            session.lease.release();
        }
        let (session, was_paused) = (self.open(entry).await?, entry.terms.state == State::Paused);
        let run = |terms: &mut Terms| {
            (terms.state, terms.ends_at) = (State::Running, terms.ends_at.max(now() + timeout_ms))
        };
        match self.store(entry, run).await {
            Err(failure) if was_paused => self.close(&entry.id).await.and(Err(failure)),
            stored => stored.map(|()| session),
        }
    }

    /// If the save fails, the sandbox goes on as it was.
    pub(super) async fn pause(&self, entry: &mut Entry, how: Pause) -> Reply<()> {
        let before = entry.terms.clone();
        self.store(entry, |terms| {
            (terms.state, terms.ends_at) = (State::Paused, terms.ends_at.min(now()))
        })
        .await?;
        let saved = match (self.session(&entry.id), how) {
            (Some(session), Pause::Freeze) => {
                session.lease.pause().await.map(drop).map_err(Failure::from)
            }
            (Some(_), Pause::EndProcesses) => self.close(&entry.id).await,
            // Its last lease may have ended unsaved.
            (None, _) => {
                self.holdover.save_unless_leased(&entry.scope).await.map_err(Failure::from)
            }
        };
        match saved {
            Err(failure) if before.is_running() => {
                self.store(entry, |terms| *terms = before).await.and(Err(failure))
            }
            // Its time is up all the same. The scope keeps the container, and tries the save again.
            Err(_) => self.close(&entry.id).await,
            saved => saved,
        }
    }

    /// Deletes a sandbox or a snapshot. A lasting scope is saved and released instead.
    pub(super) async fn kill(&self, entry: &mut Entry) -> Reply<()> {
        self.store(entry, |terms| terms.state = State::Killed).await?;
        let saved = if entry.terms.is_lasting {
            self.close(&entry.id).await
        } else {
            if let Some((_, session)) = self.open.remove(&entry.id) {
                session.closed.cancel();
                // The delete waits for it, and removes whatever it leaves.
                session.lease.discard();
            }
            match self.holdover.delete(&entry.scope).await {
                Ok(()) | Err(Error::ScopeNotFound(_)) => Ok(()),
                Err(error) => return Err(error.into()),
            }
        };
        let Entry { id, scope, .. } = entry.clone();
        self.holdover
            .with_core(async move |core| core.catalog.remove_e2b_row(&id, &scope).await)
            .await?;
        saved
    }

    /// The same for a snapshot or a draft, whose lock the caller does not have.
    pub(super) async fn kill_snapshot(self: &Arc<Self>, mut entry: Entry) -> Reply<()> {
        let this = self.clone();
        self.under_lock(&entry.id.clone(), async move { this.kill(&mut entry).await }).await
    }

    /// Does what is due, and gives the sandbox if it is still alive.
    async fn settle(&self, id: &str) -> Reply<Option<Entry>> {
        let Some(mut entry) = self.find(id).await? else {
            return self.close(id).await.map(|()| None);
        };
        if self.session(id).is_some_and(|session| session.entry().version != entry.version) {
            // The next call opens it on the terms that are stored.
            self.close(id).await?;
        }
        match (entry.terms.state_at(now()), entry.terms.auto_pause) {
            (State::Killed, _) => return self.kill(&mut entry).await.map(|()| None),
            (State::Snapshot { .. } | State::Draft, _) => return Ok(None),
            (State::Paused, Some(how)) if entry.terms.state == State::Running => {
                self.pause(&mut entry, how).await?
            }
            _ => {}
        }
        Ok(Some(entry))
    }

    /// The next deadline is all that wakes it, unless other replicas may set one.
    async fn keep_deadlines(self: &Arc<Self>) {
        loop {
            let next = self.begin_expiries().await.unwrap_or_else(|error| {
                tracing::warn!(%error, "E2B sandboxes' deadlines could not be read, and will be tried again");
                0
            });
            let is_shared = self.holdover.instance.core.catalog.is_shared();
            let pause =
                u64::try_from(next - now()).map_or(RETRY, |left| Duration::from_millis(left + 1));
            tokio::select! {
                () = tokio::time::sleep(pause.min(if is_shared { RETRY } else { LONGEST })) => {}
                () = self.deadline_changed.notified() => {}
            }
        }
    }

    /// Gives when to look again.
    async fn begin_expiries(self: &Arc<Self>) -> Result<i64> {
        let (mut next, time) = (NEVER, now());
        for (id, scope, due_at) in self
            .holdover
            .with_core(async move |core| core.catalog.e2b_deadlines(time).await)
            .await?
        {
            next = next.min(if due_at > time { due_at } else { time + RETRY.as_millis() as i64 });
            let turn = self.locks.get_or(id.clone(), Mutex::default).try_lock_owned();
            let (this, Ok(turn), true) = (self.clone(), turn, due_at <= time) else { continue };
            self.holdover.io().detach_alone(async move {
                if this.require_here(&scope).await.is_ok()
                    && let Err(error) = this.settle(&id).await
                {
                    this.holdover.instance.core.metrics.failed_as("e2b", &error.0.code);
                    tracing::warn!(%scope, %error, "a sandbox could not be ended at its deadline");
                    tokio::time::sleep(RETRY).await;
                }
                drop(turn);
            });
        }
        Ok(next)
    }

    /// Only the replica that has a scope may change its sandbox, since it may have the session.
    #[cfg_attr(not(feature = "postgres"), expect(unused_variables))]
    pub(super) async fn require_here(&self, scope: &Scope) -> Reply<()> {
        #[cfg(feature = "postgres")]
        if crate::server::sessions::forward::owner_of(&self.holdover, scope).await?.is_some() {
            let message = "another replica has the sandbox, and did not get the request; try again";
            return Err(failure(StatusCode::SERVICE_UNAVAILABLE, "replica_unreachable", message));
        }
        Ok(())
    }

    /// Ends if another replica wins the scope, since that one will not let go of it.
    async fn until_taken(&self, scope: &Scope) -> Failure {
        while self.holdover.instance.core.catalog.is_shared() {
            tokio::time::sleep(RETRY / 8).await;
            if let Err(taken) = self.require_here(scope).await {
                return taken;
            }
        }
        std::future::pending().await
    }
}

//! Makes a retry safe: a request with an `Idempotency-Key` takes effect once.
//!
//! Answers are kept in memory. The key of a one-request turn is also spent in the catalog, since
//! nothing else would refuse its retry after a restart.

use std::sync::Arc;

use actix_web::HttpResponse;
use actix_web::http::StatusCode;
use bytes::Bytes;
use serde::Serialize;
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio_util::sync::CancellationToken;

use super::access::Target;
use super::tables::Recent;
use super::{Answer, Caller, Request, denied, invalid};
use crate::api::{Acquire, Lease, Sandbox};
use crate::model::Error;
use crate::scope::Core;
use crate::server::problem::Problem;
use crate::support::in_use::InUse;

/// For each tenant. A key is never forgotten early, so past this new ones are refused.
const MAX_KEYS: usize = 250_000;
/// For each tenant. Past this the oldest answers are dropped, and their keys kept.
const MAX_ANSWER_BYTES: usize = 32 << 20;

/// A status and a JSON body, or a problem.
pub type Outcome = Answer<(StatusCode, Bytes)>;

#[derive(Default)]
pub(super) struct Keys {
    running: InUse<String, Attempts>,
    /// The request that used each key, and the sandbox that a caller must reach to get its answer.
    spent: Recent<(String, Target), { usize::MAX }>,
    answers: Recent<Outcome, MAX_ANSWER_BYTES>,
    /// Cancels every request that has a key.
    pub cancel_all: CancellationToken,
}

/// The copies of one request that are in progress. One at a time holds the lock.
struct Attempts {
    request: String,
    lock: Arc<Mutex<()>>,
    cancelled: CancellationToken,
}

impl Keys {
    fn attempts(&self, key: &Key) -> Arc<Attempts> {
        self.running.get_or(key.id.clone(), || Attempts {
            request: key.request.clone(),
            lock: Arc::default(),
            cancelled: self.cancel_all.child_token(),
        })
    }
}

/// A request's `Idempotency-Key`, as two hashes. Catalogs store both, so they cannot change.
#[derive(Clone)]
pub(super) struct Key {
    /// Of the tenant and the key.
    pub id: String,
    /// Of those, the path and the body.
    request: String,
}

impl Key {
    /// Callers who are limited to some scopes must not meet each other's keys, so theirs are kept
    /// apart by `subject`: the scope's name, or the id of the lease or hold.
    pub fn of(request: &Request, subject: &str, body: &[u8]) -> Answer<Option<Self>> {
        let Some(given) = request.http.headers().get("idempotency-key") else { return Ok(None) };
        if !(1..=255).contains(&given.len()) {
            return Err(invalid("an Idempotency-Key has 1 to 255 bytes"));
        }
        let hash = |parts: &[&[u8]]| blake3::hash(&parts.join(&b'\n')).to_string();
        let subject =
            request.grant.scopes.as_ref().map_or(String::new(), |_| format!("{subject}\n"));
        let (tenant, key) =
            (request.grant.tenant.as_bytes(), [subject.as_bytes(), given.as_bytes()].concat());
        let content = hash(&[request.http.path().as_bytes(), body]);
        let request = hash(&[tenant, hash(&[&key]).as_bytes(), content.as_bytes()]);
        Ok(Some(Self { id: hash(&[tenant, &key]), request }))
    }
}

pub(super) fn already_executed(what: &str) -> Problem {
    let detail = format!("a request with this Idempotency-Key {what}");
    Problem::new(StatusCode::CONFLICT, "already_executed", detail)
}

fn not_kept() -> Problem {
    already_executed(
        "has begun before, but its answer was streamed or is no longer kept; it was not run again",
    )
}

fn cancelled() -> Problem {
    already_executed("was cancelled")
}

fn reused() -> Problem {
    let detail = "this Idempotency-Key was used for another request; give each request its own";
    Problem::new(StatusCode::UNPROCESSABLE_ENTITY, "idempotency_key_reused", detail)
}

/// What a request is to do.
pub enum Admission {
    Proceed(Ticket),
    /// Nothing, but give this answer again.
    Replay(HttpResponse),
}

/// The right to do a request's work. Dropped before [`Self::commit`], it leaves the key free. For a
/// request with no key, its methods record nothing.
pub struct Ticket {
    pub(super) caller: Caller,
    key: Option<Key>,
    /// Set once the key is spent.
    target: Option<Target>,
    attempt: Option<(OwnedMutexGuard<()>, Arc<Attempts>)>,
}

impl Request {
    /// Waits for an earlier request with the same key, if one is in progress.
    pub async fn admit(&self, subject: &str, body: &[u8]) -> Answer<Admission> {
        let mut ticket = Ticket::without_key(&self.caller);
        let Some(key) = Key::of(self, subject, body)? else {
            return Ok(Admission::Proceed(ticket));
        };
        let (keys, tenant) = (&self.sessions.keys, &self.grant.tenant);
        let attempts = keys.attempts(&key);
        if attempts.request != key.request {
            return Err(reused());
        }
        let guard = attempts.lock.clone().lock_owned().await;
        match keys.spent.get(tenant, &key.id) {
            Some((request, _)) if request != key.request => Err(reused()),
            Some((_, target)) if !self.may_reach(&target) => Err(denied(
                "this Idempotency-Key was used in a sandbox that your access does not include; use a key of your own",
            )),
            Some(_) => respond(keys.answers.get(tenant, &key.id).ok_or_else(not_kept)?)
                .map(Admission::Replay),
            // Its cancellation overtook it.
            None if keys.answers.get(tenant, &key.id).is_some() => Err(cancelled()),
            None if keys.spent.count(tenant) >= MAX_KEYS => {
                let detail = format!("a tenant may use {MAX_KEYS} idempotency keys in ten minutes");
                Err(Error::Exhausted(detail + "; try again shortly").into())
            }
            None => {
                (ticket.key, ticket.attempt) = (Some(key), Some((guard, attempts)));
                Ok(Admission::Proceed(ticket))
            }
        }
    }

    /// Stops the request that has this one's key, and gives its answer if it had succeeded.
    pub async fn cancel(&self, subject: &str) -> Answer<Option<Bytes>> {
        let key = Key::of(self, subject, b"")?;
        let key =
            key.ok_or_else(|| invalid("give the Idempotency-Key of the request to cancel"))?;
        let (keys, tenant) = (&self.sessions.keys, &self.grant.tenant);
        let attempts = keys.attempts(&key);
        attempts.cancelled.cancel();
        let _stopped = attempts.lock.lock().await;
        let answer = keys.answers.get(tenant, &key.id);
        if answer.is_none() {
            keys.answers.insert(tenant, &key.id, Err(cancelled()), size_of::<Problem>());
        }
        Ok(answer.and_then(Result::ok).map(|(_, body)| body))
    }
}

impl Ticket {
    pub fn without_key(caller: &Caller) -> Self {
        Self { caller: caller.clone(), key: None, target: None, attempt: None }
    }

    /// Ends if the request is cancelled by its key.
    pub fn cancellation(&self) -> impl Future<Output = ()> + use<> {
        let token = self.attempt.as_ref().map(|(_, attempts)| attempts.cancelled.clone());
        token.unwrap_or_default().cancelled_owned()
    }

    async fn unless_cancelled<T>(&self, work: impl Future<Output = T>) -> Answer<T> {
        match &self.attempt {
            Some((_, attempts)) => {
                attempts.cancelled.run_until_cancelled(work).await.ok_or_else(cancelled)
            }
            None => Ok(work.await),
        }
    }

    /// A failure has had no effect, so if this replica is closing, another may take the request.
    pub async fn acquire(&self, acquire: Acquire) -> Answer<Lease> {
        let acquire =
            self.caller.traceparent.as_deref().into_iter().fold(acquire, Acquire::traceparent);
        let acquired = self.unless_cancelled(acquire.into_future()).await?;
        let Err(Error::Closed) = acquired else { return Ok(acquired?) };
        if let Some(Key { id, .. }) = self.key.clone() {
            let free = async move |core: Arc<Core>| core.catalog.free_key(&id).await;
            // If this fails then a retry elsewhere is refused, which is safe.
            if let Err(error) = self.caller.holdover().with_core(free).await {
                tracing::debug!(%error, "could not free an idempotency key");
            }
        }
        Err(Problem { is_unstarted: true, ..Error::Closed.into() })
    }

    /// From here on the request may have had an effect, so the key is spent whatever happens.
    pub fn commit(&mut self, sandbox: &Sandbox) {
        self.target = self.key.as_ref().map(|_| Target::of(sandbox));
    }

    /// The same, in the catalog too.
    pub(super) async fn commit_durably(&mut self, sandbox: &Sandbox) -> Answer<()> {
        let Some(Key { id, request }) = self.key.clone() else { return Ok(()) };
        let spend = async move |core: Arc<Core>| core.catalog.spend_key(&id, &request).await;
        let was_unspent = self.caller.holdover().with_core(spend).await?;
        self.commit(sandbox);
        was_unspent.then_some(()).ok_or_else(not_kept)
    }

    /// Answers with the outcome of `work`, and keeps that for retries. Without a key the work ends
    /// when its client goes. With one it runs on until it is cancelled, since the client may come back.
    pub async fn answer(self, work: impl Future<Output = Outcome> + Send + 'static) -> Answer {
        if self.key.is_none() {
            return respond(work.await);
        }
        let io = self.caller.holdover().io().clone();
        let run = async move {
            let outcome = self.unless_cancelled(work).await.flatten();
            Ok(self.remember(outcome))
        };
        respond(io.run_to_end(run).await?)
    }

    pub fn remember(self, outcome: Outcome) -> Outcome {
        let size = match &outcome {
            Ok((_, body)) => body.len(),
            Err(problem) => serde_json::json!(problem).to_string().len(),
        };
        if let Some(Key { id, .. }) = &self.key {
            let Caller { sessions, grant, .. } = &self.caller;
            sessions.keys.answers.insert(&grant.tenant, id, outcome.clone(), size);
        }
        outcome
    }
}

impl Drop for Ticket {
    /// This runs before the lock is released, so a waiting retry finds the key spent.
    fn drop(&mut self) {
        if let Some((Key { id, request }, target)) = self.key.take().zip(self.target.take()) {
            let Caller { sessions, grant, .. } = &self.caller;
            sessions.keys.spent.insert(&grant.tenant, &id, (request, target), 1);
        }
    }
}

pub fn outcome(status: StatusCode, body: &impl Serialize) -> Outcome {
    let body = serde_json::to_vec(body).map_err(|error| Error::Internal(error.to_string()))?;
    Ok((status, body.into()))
}

pub fn respond(outcome: Outcome) -> Answer {
    let (status, body) = outcome?;
    Ok(HttpResponse::build(status).content_type("application/json").body(body))
}

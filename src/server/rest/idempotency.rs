//! Makes a retry safe: a request with an `Idempotency-Key` takes effect once.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use actix_web::HttpResponse;
use actix_web::http::StatusCode;
use bytes::Bytes;
use serde::Serialize;
use tokio::sync::OwnedMutexGuard;

use super::access::{Target, denied};
use super::extract::{Answer, Caller, invalid};
use crate::api::Sandbox;
use crate::model::Error;
use crate::scope::Core;
use crate::server::problem::Problem;
use crate::support::runtime::lock;

/// How long a key is remembered after its request has ended.
const LIFETIME: Duration = Duration::from_secs(600);

/// For each tenant. A key is never forgotten early, so past this new ones are refused.
const MAX_KEYS: usize = 250_000;

/// For each tenant. Past this the oldest answers are dropped, and their keys kept.
const MAX_ANSWER_BYTES: usize = 32 << 20;

pub type Outcome = Answer<(StatusCode, Bytes)>;

type Key = blake3::Hash;

#[derive(Default)]
pub struct Keys(Mutex<HashMap<String, Arc<Mutex<Table>>>>);

#[derive(Default)]
struct Table {
    entries: HashMap<Key, Entry>,
    ended: VecDeque<(Instant, Key)>,
    /// How many of the oldest of `ended` have had their answers dropped.
    dropped: usize,
    answer_bytes: usize,
}

struct Entry {
    request: blake3::Hash,
    /// Held by the request that is at work under this key.
    turn: Arc<tokio::sync::Mutex<()>>,
    outcome: Option<Outcome>,
    /// The sandbox that the request worked in, which a caller must reach to get its answer.
    target: Option<Target>,
}

/// The request's `Idempotency-Key`, as it is known within its tenant.
///
/// Callers who are held to some scopes are strangers to each other, so their keys are kept apart
/// by `subject`: the scope's name, or the id of the lease or hold.
pub fn key_of(caller: &Caller, subject: &str) -> Option<Vec<u8>> {
    let key = caller.request.headers().get("idempotency-key")?.as_bytes();
    Some(match caller.grant.scopes {
        Some(_) => [subject.as_bytes(), b"\n", key].concat(),
        None => key.to_vec(),
    })
}

fn size(outcome: &Option<Outcome>) -> usize {
    match outcome {
        Some(Ok((_, body))) => body.len(),
        Some(Err(Problem { result: Some(result), .. })) => ["stdout", "stderr"]
            .iter()
            .filter_map(|name| result[*name].as_str())
            .map(str::len)
            .sum(),
        _ => 0,
    }
}

fn not_kept() -> Problem {
    let detail = "a request with this Idempotency-Key has begun before, but its answer was streamed or is no longer kept; it was not run again";
    Problem::new(StatusCode::CONFLICT, "already_executed", detail)
}

impl Table {
    fn forget_old(&mut self) {
        while let Some((_, key)) = self.ended.pop_front_if(|(at, _)| at.elapsed() > LIFETIME) {
            self.dropped = self.dropped.saturating_sub(1);
            self.answer_bytes -= self.entries.remove(&key).map_or(0, |entry| size(&entry.outcome));
        }
        while self.answer_bytes > MAX_ANSWER_BYTES
            && let Some(entry) =
                self.ended.get(self.dropped).and_then(|(_, key)| self.entries.get_mut(key))
        {
            self.dropped += 1;
            if size(&entry.outcome) > 0 {
                self.answer_bytes -= size(&entry.outcome.replace(Err(not_kept())));
            }
        }
    }
}

/// What a request is to do.
pub enum Admission {
    /// Its work. With a key, it must then say how that went.
    Proceed(Option<Ticket>),
    /// Nothing, but give this answer again.
    Replay(HttpResponse),
}

/// The right to work under a key. Dropped before [`Self::commit`], it leaves the key free.
pub struct Ticket {
    table: Arc<Mutex<Table>>,
    key: Key,
    request: blake3::Hash,
    turn: Arc<tokio::sync::Mutex<()>>,
    guard: Option<OwnedMutexGuard<()>>,
    target: Option<Target>,
    outcome: Option<Outcome>,
}

impl Ticket {
    /// Says in which sandbox the request works, before it is committed or finished.
    pub fn bind(&mut self, sandbox: &Sandbox) {
        self.target = Some(Target::of(sandbox));
    }

    /// From here on the request may have had an effect, so the key is spent whatever happens.
    pub fn commit(&mut self) {
        self.outcome = Some(Err(not_kept()));
    }

    /// The same, for a request that a restart would not refuse as it does one through a lease.
    pub async fn commit_durably(&mut self, caller: &Caller) -> Answer<()> {
        let name = format!("{}\n{}\n{}", caller.grant.tenant, self.key, self.request);
        let name = blake3::hash(name.as_bytes()).to_string();
        let spend = async move |core: Arc<Core>| core.catalog.spend_key(&name).await;
        let was_unspent = caller.state.holdover.with_core(spend).await?;
        self.commit();
        was_unspent.then_some(()).ok_or_else(not_kept)
    }

    pub fn finish(mut self, outcome: &Outcome) {
        self.outcome = Some(outcome.clone());
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut table = lock(&self.table);
        self.guard = None;
        let Some(entry) = table.entries.get_mut(&self.key).filter(|entry| entry.outcome.is_none())
        else {
            return;
        };
        if self.outcome.is_some() {
            (entry.outcome, entry.target) = (self.outcome.take(), self.target.take());
            table.answer_bytes += size(&table.entries[&self.key].outcome);
            table.ended.push_back((Instant::now(), self.key));
            table.forget_old();
        } else if Arc::strong_count(&self.turn) <= 2 {
            // The table's and ours: no retry is waiting.
            table.entries.remove(&self.key);
        }
    }
}

impl Keys {
    fn table_of(&self, tenant: &str) -> Arc<Mutex<Table>> {
        let mut tables = lock(&self.0);
        // A gateway may have a tenant for each user, so idle ones go before the map grows.
        if tables.len() == tables.capacity() && !tables.contains_key(tenant) {
            tables.retain(|_, shared| {
                let mut table = lock(shared);
                table.forget_old();
                Arc::strong_count(shared) > 1 || !table.entries.is_empty()
            });
        }
        tables.entry(tenant.to_owned()).or_default().clone()
    }

    /// Waits for an earlier request with the same key, if one is at work.
    pub async fn admit(&self, caller: &Caller, subject: &str, body: &[u8]) -> Answer<Admission> {
        let given = caller.request.headers().get("idempotency-key");
        if given.is_some_and(|key| !(1..=255).contains(&key.len())) {
            return Err(invalid("an Idempotency-Key has 1 to 255 bytes"));
        }
        let Some(key) = key_of(caller, subject).map(|key| blake3::hash(&key)) else {
            return Ok(Admission::Proceed(None));
        };
        let request = blake3::Hasher::new()
            .update(caller.request.path().as_bytes())
            .update(b"\n")
            .update(body)
            .finalize();
        let table = self.table_of(&caller.grant.tenant);
        let turn = {
            let mut table = lock(&table);
            table.forget_old();
            if table.entries.len() >= MAX_KEYS && !table.entries.contains_key(&key) {
                return Err(Error::Exhausted(format!(
                    "at most {MAX_KEYS} idempotency keys are kept; try again shortly"
                ))
                .into());
            }
            let entry = table.entries.entry(key).or_insert_with(|| Entry {
                request,
                turn: Arc::default(),
                outcome: None,
                target: None,
            });
            if entry.request != request {
                let detail =
                    "this Idempotency-Key was used for another request; give each request its own";
                return Err(Problem::new(
                    StatusCode::UNPROCESSABLE_ENTITY,
                    "idempotency_key_reused",
                    detail,
                ));
            }
            entry.turn.clone()
        };
        let mut ticket =
            Ticket { table, key, request, turn, guard: None, target: None, outcome: None };
        ticket.guard = Some(ticket.turn.clone().lock_owned().await);
        let earlier = match lock(&ticket.table).entries.get(&key) {
            Some(Entry { target: Some(target), .. }) if !caller.may_reach(target) => {
                Some(Err(denied(
                    "this Idempotency-Key was used in a sandbox that your access does not include; use a key of your own",
                )))
            }
            Some(entry) => entry.outcome.clone(),
            None => Some(Err(not_kept())),
        };
        earlier.map_or(Ok(Admission::Proceed(Some(ticket))), |outcome| {
            respond(outcome).map(Admission::Replay)
        })
    }
}

pub fn outcome(status: StatusCode, body: &impl Serialize) -> Outcome {
    Ok((
        status,
        serde_json::to_vec(body).map_err(|error| Error::Internal(error.to_string()))?.into(),
    ))
}

pub fn respond(outcome: Outcome) -> Answer {
    outcome.map(|(status, body)| {
        HttpResponse::build(status).content_type("application/json").body(body)
    })
}

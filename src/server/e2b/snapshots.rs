//! Snapshots and forks. Both are forks of the sandbox's scope, and so copy nothing.

use std::sync::Arc;

use actix_web::{HttpResponse, web};
use futures_util::future::join_all;
use holdover_actors::Scope;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::entry::{Entry, State, Terms, now};
use super::failure::{Reply, invalid, not_found, unsupported};
use super::gate::may_use;
use super::lifecycle::raced;
use super::sandboxes::{
    SCOPE_KEY, SNAPSHOT_PREFIX, change, credentials, no_content, scope_name, timeout_ms,
};
use super::{Sandboxes, listing};
use crate::model::{Error, SnapshotRef};
use crate::server::sessions::{Request, Resource};
use crate::support::runtime::random_id;

const MAX_FORKS: usize = 100;
/// Far longer than a fork takes.
const DRAFT_LIFE_MS: i64 = 600_000;

/// The sandbox's terms for a copy of it, and the snapshot that has all that it has written, if not the latest.
async fn save(all: &web::Data<Sandboxes>, request: &Request) -> Reply<(Entry, Option<u64>)> {
    let save = async |all: Arc<Sandboxes>, mut entry: Entry| {
        let session = all.session(&entry.id).filter(|_| entry.terms.state == State::Running);
        let snapshot = match session {
            Some(session) => Some(session.lease.checkpoint().await?.snapshot),
            None => None,
        };
        entry.terms.metadata.remove(SCOPE_KEY);
        (entry.terms.is_lasting, entry.terms.contexts) = (false, Vec::new());
        Ok((entry, snapshot))
    };
    change(all, request, save).await
}

pub async fn fork(all: web::Data<Sandboxes>, request: Request, payload: web::Payload) -> Reply {
    #[derive(Deserialize)]
    struct Forks {
        timeout: Option<u32>,
        count: Option<usize>,
    }
    let Forks { timeout, count } = request.json(payload).await?;
    let count = Some(count.unwrap_or(1)).filter(|count| (1..=MAX_FORKS).contains(count));
    let count = count.ok_or_else(|| invalid(format!("`count` is between 1 and {MAX_FORKS}")))?;
    let (timeout_ms, (source, snapshot)) = (timeout_ms(timeout)?, save(&all, &request).await?);
    let abandoned = CancellationToken::new();
    let _if_the_client_goes = abandoned.clone().drop_guard();
    let fork = async || {
        let (id, _slot) = (random_id(), request.take(Resource::Rewrite, 1).await?);
        request.check_fork(&source.scope, &scope_name(&id)).await?;
        let (scope, created_at) = (request.named_scope(&scope_name(&id))?, now());
        let terms = Terms {
            state: State::Running,
            ends_at: created_at + timeout_ms,
            source: Some((source.scope.name().into(), snapshot)),
            ..source.terms.clone()
        };
        let entry = Entry { id, scope, created_at, version: 0, terms };
        credentials(&all, &request, &all.create(entry, abandoned.clone()).await?)
    };
    let outcome = |forked: Reply<Value>| {
        forked.map_or_else(
            |failure| json!({"error": failure.body()}),
            |made| json!({"sandbox": made}),
        )
    };
    Ok(HttpResponse::Created()
        .json(Vec::from_iter(join_all((0..count).map(|_| fork())).await.into_iter().map(outcome))))
}

fn describe(entry: &Entry) -> Option<Value> {
    let State::Snapshot { name, .. } = &entry.terms.state else { return None };
    Some(json!({"snapshotID": entry.id, "names": Vec::from_iter(name)}))
}

/// The caller's snapshot of this id or name.
pub async fn named(all: &Sandboxes, request: &Request, wanted: &str) -> Reply<Option<Entry>> {
    let name = wanted.strip_suffix(":default").unwrap_or(wanted);
    for id in [name.to_owned(), all.key.id_of("snapshot", &request.grant.tenant, name)] {
        if let Some(entry) = all
            .find(&id)
            .await?
            .filter(|entry| describe(entry).is_some() && may_use(request, entry))
        {
            return Ok(Some(entry));
        }
    }
    Ok(None)
}

pub async fn create(all: web::Data<Sandboxes>, request: Request, payload: web::Payload) -> Reply {
    #[derive(Deserialize)]
    struct Named {
        name: Option<String>,
    }
    let Named { name } = request.json(payload).await?;
    if name.as_ref().is_some_and(|name| Scope::new(name).validate().is_err()) {
        return Err(invalid("a snapshot's name has 1 to 256 bytes, with no control characters"));
    }
    let (to, _slot) =
        (format!("{SNAPSHOT_PREFIX}{}", random_id()), request.take(Resource::Rewrite, 1).await?);
    let (scope, (source, snapshot)) = (request.named_scope(&to)?, save(&all, &request).await?);
    request.check_fork(&source.scope, &to).await?;
    let id = name
        .as_ref()
        .map_or_else(random_id, |name| all.key.id_of("snapshot", scope.tenant(), name));
    if all.find(&id).await?.is_some_and(|old| !may_use(&request, &old)) {
        return Err(invalid("a snapshot outside your access has that name; choose another"));
    }
    let terms = Terms { state: State::Snapshot { source: source.id, name }, ..source.terms };
    let entry = Entry { id, scope, created_at: now(), version: 0, terms };
    let described = describe(&entry);
    let (io, snapshot) =
        (all.holdover.io().clone(), snapshot.map_or(SnapshotRef::Latest, SnapshotRef::from));
    io.detach(make(all.into_inner(), source.scope, snapshot, entry))
        .await
        .map_err(Error::from)??;
    Ok(HttpResponse::Created().json(described))
}

/// Each scope has an entry throughout, so a crash leaves none that nothing would delete.
async fn make(all: Arc<Sandboxes>, source: Scope, of: SnapshotRef, entry: Entry) -> Reply<()> {
    let terms = Terms { state: State::Draft, ends_at: now() + DRAFT_LIFE_MS, ..Terms::default() };
    let draft = Entry { id: random_id(), terms, ..entry.clone() };
    all.add(draft.clone()).await?;
    let finish = async {
        all.holdover.fork(&source, of, entry.scope.name()).await?;
        let row = draft.clone();
        let finished = all.holdover.with_core(async move |core| {
            core.catalog.finish_e2b_row(&row, row.terms.due_at(), &entry).await
        });
        if !finished.await? {
            // It may have expired before its scope was there to be deleted.
            all.add(draft.clone()).await?;
            return Err(raced());
        }
        Ok(())
    };
    let finished = finish.await;
    let delete_unused = async {
        match all.find(&draft.id).await? {
            Some(unused) => all.kill_snapshot(unused).await,
            None => Ok(()),
        }
    };
    if let Err(error) = delete_unused.await {
        tracing::warn!(%error, "an unused snapshot's scope is left to its deadline");
    }
    finished
}

pub async fn list(all: web::Data<Sandboxes>, request: Request) -> Reply {
    #[derive(Deserialize)]
    struct Filter {
        #[serde(rename = "sandboxID")]
        sandbox: Option<String>,
        name: Option<String>,
    }
    let wanted: Filter = request.query()?;
    let show = |entry: &Entry| {
        let State::Snapshot { source, name } = &entry.terms.state else { return None };
        let is_wanted = wanted.sandbox.as_ref().is_none_or(|id| id == source)
            && (wanted.name.is_none() || wanted.name == *name);
        describe(entry).filter(|_| is_wanted)
    };
    listing::page(&all, &request, show).await
}

pub async fn delete(all: web::Data<Sandboxes>, request: Request, id: web::Path<String>) -> Reply {
    let Some(entry) = named(&all, &request, &id).await? else {
        let is_template = all.holdover.current_settings().template(&id).is_ok()
            && request.check_template(&id).is_ok();
        return Err(if is_template {
            unsupported("deleting a template")
        } else {
            not_found("the snapshot")
        });
    };
    all.into_inner().kill_snapshot(entry).await.map(no_content)
}

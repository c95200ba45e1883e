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
use super::sandboxes::{
    SCOPE_KEY, SNAPSHOT_PREFIX, change, credentials, no_content, scope_name, timeout_ms,
};
use super::{Sandboxes, listing};
use crate::model::{Error, SnapshotRef};
use crate::server::sessions::{Request, Resource};
use crate::support::runtime::random_id;

const MAX_FORKS: usize = 100;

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
    let (mut entry, all) =
        (Entry { id, scope, created_at: now(), version: 0, terms }, all.into_inner());
    let io = all.holdover.io().clone();
    let make = async move {
        let snapshot = snapshot.map_or(SnapshotRef::Latest, SnapshotRef::from);
        all.holdover.fork(&source.scope, snapshot, &to).await?;
        let described = describe(&entry);
        // A name moves to the new snapshot, and whichever scope then has no entry goes.
        let record = async {
            let Some(old) = all.find(&entry.id).await? else {
                return Ok::<_, Error>(
                    (!all.add(entry.clone()).await?).then(|| entry.scope.clone()),
                );
            };
            entry.version = old.version;
            let (mut new, due_at) = (entry.clone(), entry.terms.due_at());
            let replaced = all
                .holdover
                .with_core(async move |core| core.catalog.replace_e2b_row(&mut new, due_at).await);
            Ok(Some(if replaced.await? { old.scope } else { entry.scope.clone() }))
        };
        let Some(unused) = record.await? else { return Ok(described) };
        match all.holdover.delete(&unused).await {
            Ok(()) | Err(Error::ScopeNotFound(_)) => Ok(described),
            Err(error) => Err(error),
        }
    };
    Ok(HttpResponse::Created().json(io.run_to_end(make).await?))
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
    let Some(mut entry) = named(&all, &request, &id).await? else {
        let is_template = all.holdover.current_settings().template(&id).is_ok()
            && request.check_template(&id).is_ok();
        return Err(if is_template {
            unsupported("deleting a template")
        } else {
            not_found("the snapshot")
        });
    };
    all.kill(&mut entry).await.map(no_content)
}

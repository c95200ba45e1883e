//! What happens to a request before its route: authentication, and forwarding in a cluster.

use std::sync::Arc;

use actix_web::body::BoxBody;
use actix_web::dev::{ServiceRequest, ServiceResponse};
use actix_web::http::header::{self, HeaderName, HeaderValue};
use actix_web::http::{Method, StatusCode};
use actix_web::middleware::Next;
use actix_web::{HttpMessage, HttpResponse, ResponseError, web};
use holdover_actors::Scope;

use super::entry::{Entry, now};
use super::failure::{Failure, Reply, failure, gone, invalid, not_found};
use super::files::FileQuery;
use super::tokens::{is_same, tokens_in};
use super::{Sandboxes, addressed, header, sandboxes};
use crate::server::sessions::{
    Caller, Request, Resource, Sessions, Slot, keep_until_sent, parse_json,
};

const SANDBOX_ID: &str = "e2b-sandbox-id";
pub const TRAFFIC_TOKEN: &str = "e2b-traffic-access-token";

enum Admission {
    Answered(HttpResponse),
    Proceed(Slot),
}

fn unauthorized(message: &str) -> Failure {
    failure(StatusCode::UNAUTHORIZED, "unauthorized", message)
}

async fn conclude(
    admission: Reply<Admission>,
    mut request: ServiceRequest,
    next: Next<BoxBody>,
) -> actix_web::Result<ServiceResponse> {
    match admission {
        Ok(Admission::Proceed(slot)) => {
            let (request, response) = next.call(request).await?.into_parts();
            Ok(ServiceResponse::new(request, keep_until_sent(response, slot)))
        }
        Ok(Admission::Answered(response)) => Ok(request.into_response(response)),
        Err(failure) => {
            // With its body unread and kept, the connection is closed and not drained.
            let refusal = keep_until_sent(failure.error_response(), request.take_payload());
            Ok(request.into_response(refusal))
        }
    }
}

pub async fn control(
    sessions: web::Data<Sessions>,
    all: web::Data<Sandboxes>,
    mut request: ServiceRequest,
    next: Next<BoxBody>,
) -> actix_web::Result<ServiceResponse> {
    let admit = async {
        let caller = identify(&sessions, &mut request)?;
        let slot = caller.take(Resource::Request, 1).await?;
        request.extensions_mut().insert(caller.clone());
        if all.holdover.instance.core.catalog.is_shared()
            && let Some(scope) = subject(&all, &caller, &mut request).await?
            && let Some(answer) = elsewhere(&all, &caller, &scope, &mut request).await?
        {
            return Ok(Admission::Answered(answer));
        }
        Ok(Admission::Proceed(slot))
    };
    conclude(admit.await, request, next).await
}

/// The API's own authentication sees the key as a bearer token.
fn identify(sessions: &Arc<Sessions>, request: &mut ServiceRequest) -> Reply<Caller> {
    let key = header(request.headers(), "x-api-key").unwrap_or_default().to_owned();
    for token in tokens_in(&key) {
        if let Ok(bearer) = HeaderValue::from_bytes(&[b"Bearer ", &token[..]].concat()) {
            request.headers_mut().insert(header::AUTHORIZATION, bearer);
            if let Ok(caller) = sessions.clone().identify(request.request()) {
                return Ok(caller);
            }
        }
    }
    Err(unauthorized(
        "the API key is not one of this server's tokens; `holdover e2b env` prints one",
    ))
}

/// The scope whose replica has to serve the request, if it needs one.
async fn subject(
    all: &Sandboxes,
    caller: &Caller,
    request: &mut ServiceRequest,
) -> Reply<Option<Scope>> {
    let path = request.path().trim_start_matches("/v2").to_owned();
    match Vec::from_iter(path.split('/').skip(1))[..] {
        ["sandboxes"] if request.method() == Method::POST => {
            let reader = Request { caller: caller.clone(), http: request.request().clone() };
            let body = reader.body(request.take_payload()).await?;
            request.set_payload(body.clone().into());
            let lasting = parse_json::<sandboxes::New>(&body)?.lasting_scope().cloned();
            Ok(lasting.map(|name| caller.named_scope(&name)).transpose()?)
        }
        ["sandboxes", _] if request.method() == Method::GET => Ok(None),
        ["sandboxes", id, ..] => Ok(Some(reachable(all, caller, id).await?.scope.clone())),
        _ => Ok(None),
    }
}

/// One that is another's looks just like one that does not exist.
pub async fn reachable(all: &Sandboxes, caller: &Caller, id: &str) -> Reply<Arc<Entry>> {
    let entry =
        all.known(id).await?.filter(|entry| entry.terms.is_alive() && may_use(caller, entry));
    entry.ok_or_else(|| not_found(format_args!("the sandbox {id:.64?}")))
}

pub fn may_use(caller: &Caller, entry: &Entry) -> bool {
    caller.may_use(&entry.scope, &entry.terms.template)
}

#[cfg_attr(not(feature = "postgres"), expect(unused_variables))]
async fn elsewhere(
    all: &Sandboxes,
    caller: &Caller,
    scope: &Scope,
    service: &mut ServiceRequest,
) -> Reply<Option<HttpResponse>> {
    #[cfg(feature = "postgres")]
    if let Some(cluster) =
        crate::server::sessions::forward::cluster_of(&all.holdover).filter(|_| !caller.is_forwarded)
    {
        use crate::server::sessions::forward::{Route, Subject};
        let request = &Request { caller: caller.clone(), http: service.request().clone() };
        let route = Route { request, cluster, subject: Subject::Scope(scope.name().into()) };
        if let Some(answer) = route.follow(service.parts_mut().1).await? {
            return Ok(Some(answer));
        }
    }
    all.require_here(scope).await.map(|()| None)
}

/// Leaves the sandbox's session in the request.
pub async fn inside(
    sessions: web::Data<Sessions>,
    all: web::Data<Sandboxes>,
    mut request: ServiceRequest,
    next: Next<BoxBody>,
) -> actix_web::Result<ServiceResponse> {
    let admit = async {
        let id = authorized_id(&all, &request).await?;
        let entry =
            all.known(&id).await?.filter(|entry| entry.terms.is_alive()).ok_or_else(gone)?;
        if request.path() == "/health" {
            let healthy = || Admission::Answered(HttpResponse::NoContent().finish());
            return entry.terms.is_running().then(healthy).ok_or_else(gone);
        }
        // The next replica is given another `Host`.
        let named = HeaderValue::from_str(&id).map_err(|_| gone())?;
        request.headers_mut().insert(HeaderName::from_static(SANDBOX_ID), named);
        let caller = sessions.clone().into_inner().delegate(&entry.scope, request.request());
        let (slot, mut has_raced) = (caller.take(Resource::Request, 1).await?, false);
        let session = loop {
            if let Some(answer) = elsewhere(&all, &caller, &entry.scope, &mut request).await? {
                return Ok(Admission::Answered(answer));
            }
            match all.enter(&id).await {
                Err(taken) if taken.0.code == "replica_unreachable" && !has_raced => {
                    has_raced = true
                }
                entered => break entered?,
            }
        };
        request.extensions_mut().insert(caller);
        request.extensions_mut().insert(session);
        Ok(Admission::Proceed(slot))
    };
    conclude(admit.await, request, next).await
}

/// The sandbox whose token or signature the request has.
async fn authorized_id(all: &Sandboxes, request: &ServiceRequest) -> Reply<String> {
    let given = |name| header(request.headers(), name);
    let named = addressed(&all.holdover, request.head())
        .map(|(_, id)| id)
        .or(given(SANDBOX_ID).map(String::from));
    if let Some(id) = &named {
        // The SDKs send no other token with these.
        let is_for_contexts = request.path().split('/').nth(1) == Some("contexts");
        if is_same(given("x-access-token"), &all.key.access_token(id))
            || (is_for_contexts && is_same(given(TRAFFIC_TOKEN), &all.key.traffic_token(id)))
        {
            return Ok(id.clone());
        }
    }
    let refused = || {
        unauthorized("this needs the sandbox's own access token, or a URL that is signed with it")
    };
    let query = web::Query::<FileQuery>::from_query(request.query_string());
    let query = query.map_err(|_| invalid("the query is malformed"))?;
    let signature =
        query.signature.as_deref().filter(|_| request.path() == "/files").ok_or_else(refused)?;
    let operation = if request.method() == Method::GET { "read" } else { "write" };
    let signed = [
        query.path.as_deref().unwrap_or_default(),
        operation,
        query.username.as_deref().unwrap_or_default(),
    ];
    // On a port that all sandboxes share, nothing but the signature says whose the URL is.
    let candidates = match named {
        Some(id) => vec![id],
        None => {
            all.holdover.with_core(async |core| core.catalog.e2b_ids_with_deadlines().await).await?
        }
    };
    let has_signed = |id: &String| {
        is_same(Some(signature), &all.key.signature(id, signed, query.signature_expiration))
    };
    let id = candidates.into_iter().find(has_signed).ok_or_else(refused)?;
    match query.signature_expiration {
        Some(expiry) if expiry < now() / 1000 => Err(unauthorized("signature is already expired")),
        _ => Ok(id),
    }
}

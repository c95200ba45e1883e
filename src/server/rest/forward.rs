//! In a cluster, passes a request to the replica that has its lease or its scope.
//!
//! A request is passed on once at most. One that still ends up at the wrong replica waits there for
//! the scope to be handed over, which is slower and just as right.

use std::sync::Arc;
use std::time::Duration;

use actix_web::dev::{Payload, ServiceRequest};
use actix_web::http::{Method, StatusCode};
use actix_web::{FromRequest, HttpMessage, HttpRequest, HttpResponse, web};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use percent_encoding::percent_decode_str;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_util::io::InspectReader;

use super::access::Grant;
use super::extract::{Answer, Caller};
use super::{UNSTARTED, idempotency, relay};
use crate::api::Holdover;
use crate::model::Result;
use crate::scope::ownership_key;
use crate::server::problem::Problem;
use crate::store::catalog::{Cluster, PROCESS_ID_LENGTH, Peer};

/// A signature, its time, and the access that the first replica found the caller to have.
const FORWARDED: &str = "holdover-forwarded";
/// How far a signature's time may be from this machine's.
const SIGNATURE_SECONDS: u64 = 300;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// The path and the query, as they came, without the path at which the API is mounted.
fn own_target(request: &HttpRequest) -> String {
    let (path, steps) =
        (request.uri().path(), request.match_info().unprocessed().matches('/').count());
    let start = path.rmatch_indices('/').take(steps).last().map_or(path.len(), |(at, _)| at);
    [&path[start..]].into_iter().chain(request.uri().query()).collect::<Vec<_>>().join("?")
}

fn seconds_now() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

fn signature(cluster: &Cluster, time: u64, grant: &str, request: &HttpRequest) -> blake3::Hash {
    let key =
        blake3::derive_key("holdover forwarded requests 2", cluster.secret.expose().as_bytes());
    blake3::keyed_hash(
        &key,
        format!("{time}\n{grant}\n{}\n{}", request.method(), own_target(request)).as_bytes(),
    )
}

/// The value of [`FORWARDED`] with which this replica vouches for a caller.
fn vouch(cluster: &Cluster, caller: &Caller) -> String {
    let (time, grant) =
        (seconds_now(), STANDARD.encode(serde_json::json!(&*caller.grant).to_string()));
    format!("{} {time} {grant}", signature(cluster, time, &grant, &caller.request))
}

/// The access for which another replica vouches.
pub fn vouched_grant(holdover: &Holdover, request: &HttpRequest) -> Option<Grant> {
    let cluster = holdover.instance.core.catalog.cluster.as_ref()?;
    let (signed, rest) = request.headers().get(FORWARDED)?.to_str().ok()?.split_once(' ')?;
    let (time, grant) = rest.split_once(' ')?;
    let time =
        time.parse().ok().filter(|time| seconds_now().abs_diff(*time) <= SIGNATURE_SECONDS)?;
    // Hashes compare in constant time.
    if blake3::Hash::from_hex(signed).ok()? != signature(cluster, time, grant, request) {
        return None;
    }
    serde_json::from_slice(&STANDARD.decode(grant).ok()?).ok()
}

fn request_key(caller: &Caller, scope: &str) -> Option<String> {
    let key = idempotency::key_of(caller, scope)?;
    Some(blake3::hash(&[caller.grant.tenant.as_bytes(), b"\n", &key].concat()).to_string())
}

/// Lets a retry run on another replica. If this fails the retry is refused, which is safe.
pub async fn free_key(caller: &Caller, scope: &str) {
    let holdover = &caller.state.holdover;
    if let Some((cluster, key)) =
        holdover.instance.core.catalog.cluster.clone().zip(request_key(caller, scope))
        && let Err(error) = holdover.io().run(async move { cluster.free_request(&key).await }).await
    {
        tracing::debug!(%error, "could not free an idempotency key");
    }
}

/// What a request is about.
enum Subject {
    /// A lease, a hold or a command of this process.
    Id(String),
    Scope(String),
    /// Repeating it does no harm.
    Acquire(String),
    Turn(String),
}

/// The owner's answer, or `None` if the request is to be served here.
pub async fn elsewhere(
    caller: Caller,
    request: &mut ServiceRequest,
) -> Answer<Option<HttpResponse>> {
    let Some(cluster) = caller.state.holdover.instance.core.catalog.cluster.clone() else {
        return Ok(None);
    };
    let target = own_target(&caller.request);
    let steps: Vec<&str> =
        target.split('?').next().unwrap_or_default().split('/').skip(1).collect();
    let (is_post, mut body) = (caller.request.method() == Method::POST, None);
    if is_post && matches!(steps[..], ["v1", "leases"] | ["v1", "scopes", _, "exec"]) {
        let payload =
            web::Payload::from_request(&caller.request, &mut request.take_payload()).into_inner();
        body = Some(
            caller
                .body(payload.map_err(|error| super::extract::invalid(error.to_string()))?)
                .await?,
        );
    }
    let decoded = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let subject = match (&steps[..], &body) {
        (["v1", "leases"], Some(body)) => scope_in(body).map(Subject::Acquire),
        (["v1", "leases" | "holds" | "commands", id, ..], _) => id
            .get(..PROCESS_ID_LENGTH)
            .filter(|process| *process != cluster.process)
            .map(|process| Subject::Id(process.to_owned())),
        // Any replica can read these.
        (["v1", "scopes", _, "snapshots" | "diff" | "names", ..], _) => None,
        (["v1", "scopes", scope, "exec"], Some(_)) => Some(Subject::Turn(decoded(scope))),
        (["v1", "scopes", scope, ..], _) => Some(Subject::Scope(decoded(scope))),
        #[cfg(feature = "mcp")]
        (["mcp"], _) => caller
            .query::<crate::server::mcp::Query>()
            .ok()
            .map(|query| Subject::Scope(query.scope)),
        _ => None,
    };
    let answer = match subject {
        Some(subject) => {
            Router { caller: &caller, cluster, target: &target, body: &body }
                .route(subject, request)
                .await?
        }
        None => None,
    };
    body.into_iter().for_each(|body| request.set_payload(body.into()));
    Ok(answer)
}

/// A body that makes no sense is left for the handler to refuse.
fn scope_in(body: &[u8]) -> Option<String> {
    #[derive(serde::Deserialize)]
    struct Named {
        scope: String,
    }
    serde_json::from_slice(body).ok().map(|named: Named| named.scope)
}

struct Router<'a> {
    caller: &'a Caller,
    cluster: Arc<Cluster>,
    target: &'a str,
    /// If it has been read already.
    body: &'a Option<Bytes>,
}

/// Why a peer gave no answer.
enum Miss {
    /// It did nothing with the request.
    Unstarted(String),
    Broke(String),
}

impl From<Miss> for Problem {
    fn from(miss: Miss) -> Self {
        match miss {
            Miss::Unstarted(cause) => Problem::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "replica_unreachable",
                format!(
                    "the replica that has this cannot be reached: {cause}; try again, and check its `advertise_url`"
                ),
            ),
            Miss::Broke(cause) => Problem::new(
                StatusCode::BAD_GATEWAY,
                "replica_lost",
                format!(
                    "the replica that had the request stopped answering: {cause}; it was not repeated, so check its effect before you retry"
                ),
            ),
        }
    }
}

impl Router<'_> {
    async fn ask<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        text: &str,
        query: impl FnOnce(Arc<Cluster>, String) -> F,
    ) -> Result<T> {
        self.caller.state.holdover.io().run(query(self.cluster.clone(), text.to_owned())).await
    }

    async fn peer(&self, process: &str) -> Result<Option<Peer>> {
        let state = &self.caller.state;
        match self.ask(process, async |cluster, process| cluster.peer(&process).await).await {
            Err(error) if state.holdover.check_open().is_err() => {
                state.drain.last_known(process).map(Some).ok_or(error)
            }
            found => found,
        }
    }

    async fn route(
        &self,
        subject: Subject,
        request: &mut ServiceRequest,
    ) -> Answer<Option<HttpResponse>> {
        let name = match &subject {
            // The lease of a replica that has gone has ended, as any other can say.
            Subject::Id(process) => match self.peer(process).await? {
                Some(peer) => return Ok(Some(self.pass_on(&peer, request).await?)),
                None => return Ok(None),
            },
            Subject::Scope(name) | Subject::Acquire(name) | Subject::Turn(name) => name,
        };
        let scope = self.caller.named_scope(name)?;
        let mut peer = self
            .ask(&ownership_key(&scope), async move |cluster, key| {
                cluster.peer_for(&key, &scope).await
            })
            .await?;
        let is_acquire = matches!(subject, Subject::Acquire(_));

        // A retry must reach the process that remembers its key.
        let key = request_key(self.caller, name).filter(|_| self.body.is_some());
        if let Some(key) = &key {
            let process = peer.as_ref().map_or(&self.cluster.process, |peer| &peer.process).clone();
            if let Some(earlier) = self
                .ask(key, async move |cluster, key| cluster.direct_request(&key, &process).await)
                .await?
            {
                peer = match self.peer(&earlier).await? {
                    _ if earlier == self.cluster.process => None,
                    Some(peer) => Some(peer),
                    None if is_acquire => Some(Peer { process: earlier, url: None }),
                    None => {
                        let detail = "a request with this Idempotency-Key went to a replica that has since gone; it may have run, and was not run again";
                        return Err(Problem::new(StatusCode::CONFLICT, "already_executed", detail));
                    }
                };
            }
        }
        let Some(peer) = peer else { return Ok(None) };
        let miss = match self.pass_on(&peer, request).await {
            Ok(answer) => return Ok(Some(answer)),
            Err(miss) => miss,
        };
        let may_serve_here = is_acquire || matches!(miss, Miss::Unstarted(_));
        let from = peer.process;
        match key {
            _ if !may_serve_here => Err(miss.into()),
            Some(key)
                if !self
                    .ask(&key, async move |cluster, key| {
                        cluster.take_request(&key, &from, is_acquire).await
                    })
                    .await? =>
            {
                Err(miss.into())
            }
            _ => Ok(None),
        }
    }

    async fn pass_on(
        &self,
        peer: &Peer,
        request: &mut ServiceRequest,
    ) -> Result<HttpResponse, Miss> {
        let in_flight = self.caller.state.drain.begin(peer);
        let url = peer.url.as_ref().and_then(|url| url.parse::<hyper::Uri>().ok());
        let url = url.ok_or_else(|| Miss::Unstarted("it has no `advertise_url`".into()))?;
        let stream =
            self.connect(peer, &url).await.map_err(|error| Miss::Unstarted(error.to_string()))?;
        let original = &self.caller.request;
        let head = relay::head(
            original,
            &format!("{}{}", url.path().trim_end_matches('/'), self.target),
            |name| name != FORWARDED && name != "host",
        )
        .header("host", url.authority().map_or("", |authority| authority.as_str()))
        .header(FORWARDED, vouch(&self.cluster, self.caller));
        let payload = self.body.clone().map_or_else(|| request.take_payload(), Payload::from);
        let broke = |error: relay::Failure| Miss::Broke(crate::model::root_cause(&*error));
        let relayed = relay::send(stream, head, original, payload).await.map_err(broke)?;
        if relayed.header(UNSTARTED).is_some() && self.body.is_some() {
            return Err(Miss::Unstarted("it is closing".into()));
        }
        let response = relayed.respond(|_| true).await.map_err(broke)?;
        // A socket to a port belongs to no turn and may never end. Its owner does not wait for it either.
        let is_port_socket = response.status() == StatusCode::SWITCHING_PROTOCOLS
            && self.target.starts_with("/v1/scopes/");
        Ok(if is_port_socket { response } else { in_flight.until_sent(response) })
    }

    /// A connection that is cut when the peer's session expires, since a paused peer never ends one.
    async fn connect(
        &self,
        peer: &Peer,
        url: &hyper::Uri,
    ) -> std::io::Result<impl AsyncRead + AsyncWrite + Send + Unpin + use<>> {
        let address =
            (url.host().unwrap_or_default().trim_matches(['[', ']']), url.port_u16().unwrap_or(80));
        let stream = tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect(address))
            .await??
            .into_std()?;
        stream.set_nodelay(true)?;
        let (holdover, cluster, process, cutter) = (
            &self.caller.state.holdover,
            self.cluster.clone(),
            peer.process.clone(),
            stream.try_clone()?,
        );
        let pause = holdover.settings().ownership_ttl / 3;
        let watcher = holdover.io().spawn(async move {
            loop {
                tokio::time::sleep(pause).await;
                // While the database cannot say, the peer has the benefit of the doubt.
                if let Ok(None) = cluster.peer(&process).await {
                    return cutter.shutdown(std::net::Shutdown::Both);
                }
            }
        });
        Ok(InspectReader::new(TcpStream::from_std(stream)?, move |_| {
            let _kept_while_it_is_open = &watcher;
        }))
    }
}

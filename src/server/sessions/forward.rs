//! In a cluster, passes a request to the replica that has its lease or its scope.
//!
//! A request is passed on once at most. One that still ends up at the wrong replica waits there for
//! the scope to be handed over, which is slower but still correct.

use std::sync::Arc;
use std::time::Duration;

use actix_web::dev::Payload;
use actix_web::http::StatusCode;
use actix_web::{HttpRequest, HttpResponse};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use holdover_actors::Scope;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_util::io::InspectReader;

use super::access::Grant;
use super::idempotency::{Key, already_executed};
use super::{Answer, Request, keep_until_sent, relay};
use crate::api::Holdover;
use crate::model::{Result, root_cause};
use crate::scope::ownership_key;
use crate::server::problem::{Problem, UNSTARTED};
use crate::store::catalog::{Cluster, PROCESS_ID_LENGTH, Peer};

/// A signature, its time, and the access that the first replica found the caller to have.
const FORWARDED: &str = "holdover-forwarded";
/// How far a signature's time may be from this machine's.
const SIGNATURE_SECONDS: u64 = 300;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

pub fn cluster_of(holdover: &Holdover) -> Option<&Arc<Cluster>> {
    holdover.instance.core.catalog.cluster.as_ref()
}

/// The other replica that should serve the scope, if there is one.
pub async fn owner_of(holdover: &Holdover, scope: &Scope) -> Result<Option<Peer>> {
    let (Some(cluster), scope) = (cluster_of(holdover).cloned(), scope.clone()) else {
        return Ok(None);
    };
    holdover.io().run(async move { cluster.peer_for(&ownership_key(&scope), &scope).await }).await
}

/// The path, still encoded, without the part at which the API is mounted.
pub fn own_path(request: &HttpRequest) -> &str {
    relay::split_path(request, request.match_info().unprocessed().matches('/').count()).1
}

fn own_target(request: &HttpRequest) -> String {
    [own_path(request)].into_iter().chain(request.uri().query()).collect::<Vec<_>>().join("?")
}

fn seconds_now() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

fn signature(cluster: &Cluster, time: u64, grant: &str, request: &HttpRequest) -> blake3::Hash {
    let key =
        blake3::derive_key("holdover forwarded requests 2", cluster.secret.expose().as_bytes());
    let text = format!("{time}\n{grant}\n{}\n{}", request.method(), own_target(request));
    blake3::keyed_hash(&key, text.as_bytes())
}

/// The value of [`FORWARDED`] with which this replica vouches for a caller.
fn vouch(cluster: &Cluster, request: &Request) -> String {
    let time = seconds_now();
    let grant = STANDARD.encode(serde_json::json!(&*request.grant).to_string());
    format!("{} {time} {grant}", signature(cluster, time, &grant, &request.http))
}

/// The access for which another replica vouches.
pub(super) fn vouched_grant(holdover: &Holdover, request: &HttpRequest) -> Option<Grant> {
    let (signed, rest) = request.headers().get(FORWARDED)?.to_str().ok()?.split_once(' ')?;
    let (time, grant) = rest.split_once(' ')?;
    let time =
        time.parse().ok().filter(|time| seconds_now().abs_diff(*time) <= SIGNATURE_SECONDS)?;
    // Hashes compare in constant time.
    if blake3::Hash::from_hex(signed).ok()?
        != signature(cluster_of(holdover)?, time, grant, request)
    {
        return None;
    }
    serde_json::from_slice(&STANDARD.decode(grant).ok()?).ok()
}

/// What a request is about, which its protocol works out.
pub enum Subject {
    /// A lease, a hold or a command.
    Id(String),
    Scope(String),
    /// An acquire of this scope, with its body. Repeating it does no harm.
    Acquire(String, Bytes),
    /// A one-request turn on this scope, with its body.
    Turn(String, Bytes),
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
            Miss::Unstarted(cause) => {
                let detail = format!(
                    "the replica that has this cannot be reached: {cause}; try again, and check its `advertise_url`"
                );
                Self::new(StatusCode::SERVICE_UNAVAILABLE, "replica_unreachable", detail)
            }
            Miss::Broke(cause) => {
                let detail = format!(
                    "the replica that had the request stopped answering: {cause}; it was not repeated, so check its effect before you retry"
                );
                Self::new(StatusCode::BAD_GATEWAY, "replica_lost", detail)
            }
        }
    }
}

/// One request, on its way to the replica that should serve it.
pub struct Route<'a> {
    pub request: &'a Request,
    pub cluster: &'a Arc<Cluster>,
    pub subject: Subject,
}

impl Route<'_> {
    /// Another replica's answer, or `None` if the request is to be served here.
    pub async fn follow(&self, payload: &mut Payload) -> Answer<Option<HttpResponse>> {
        let (name, key) = match &self.subject {
            Subject::Id(id) => {
                let Some(process) = id.get(..PROCESS_ID_LENGTH) else { return Ok(None) };
                // If its replica has gone then the lease has ended, which this one can say too.
                let Some(peer) = self.peer(process).await? else { return Ok(None) };
                return Ok(Some(self.pass_on(&peer, payload).await?));
            }
            Subject::Scope(name) => (name, None),
            Subject::Acquire(name, body) | Subject::Turn(name, body) => {
                (name, Key::of(self.request, name, body)?.map(|key| key.id))
            }
        };
        let mut peer = owner_of(self.request.holdover(), &self.request.named_scope(name)?).await?;
        if let Some(key) = key.clone() {
            peer = self.peer_for_key(key, peer).await?;
        }
        let Some(peer) = peer else { return Ok(None) };
        let miss = match self.pass_on(&peer, payload).await {
            Ok(answer) => return Ok(Some(answer)),
            Err(miss) => miss,
        };
        let is_acquire = matches!(self.subject, Subject::Acquire(..));
        let mut may_serve_here = is_acquire || matches!(miss, Miss::Unstarted(_));
        if may_serve_here && let Some(key) = key {
            let take = async move |cluster: Arc<Cluster>| {
                cluster.take_key(&key, &peer.process, is_acquire).await
            };
            may_serve_here = self.ask(take).await?;
        }
        if may_serve_here { Ok(None) } else { Err(miss.into()) }
    }

    /// A retry must reach the process that remembers its key, whoever owns the scope by now.
    async fn peer_for_key(&self, key: String, owner: Option<Peer>) -> Answer<Option<Peer>> {
        let process = owner.as_ref().map_or(&self.cluster.process, |peer| &peer.process).clone();
        let direct = async move |cluster: Arc<Cluster>| cluster.direct_key(&key, &process).await;
        let Some(earlier) = self.ask(direct).await? else { return Ok(owner) };
        match self.peer(&earlier).await? {
            peer if peer.is_some() || earlier == self.cluster.process => Ok(peer),
            _ if matches!(self.subject, Subject::Acquire(..)) => {
                Ok(Some(Peer { process: earlier, url: None }))
            }
            _ => Err(already_executed(
                "went to a replica that has since gone; it may have run, and was not run again",
            )),
        }
    }

    async fn ask<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        query: impl FnOnce(Arc<Cluster>) -> F,
    ) -> Result<T> {
        self.request.holdover().io().run(query(self.cluster.clone())).await
    }

    /// The process, if it is alive and is not this one.
    async fn peer(&self, process: &str) -> Result<Option<Peer>> {
        if process == self.cluster.process {
            return Ok(None);
        }
        let wanted = process.to_owned();
        match self.ask(async move |cluster| cluster.peer(&wanted).await).await {
            Err(error) if self.request.holdover().check_open().is_err() => {
                self.request.sessions.drain.last_known(process).map(Some).ok_or(error)
            }
            found => found,
        }
    }

    async fn pass_on(&self, peer: &Peer, payload: &mut Payload) -> Result<HttpResponse, Miss> {
        let (in_flight, original) = (self.request.sessions.drain.begin(peer), &self.request.http);
        let connected = connect(self.request.holdover(), self.cluster, peer).await;
        let (stream, url) = connected.map_err(|error| Miss::Unstarted(error.to_string()))?;
        let target = format!("{}{}", url.path().trim_end_matches('/'), own_target(original));
        let head = relay::head(original, &target, |name| name != FORWARDED && name != "host")
            .header("host", url.authority().map_or("", |authority| authority.as_str()))
            .header(FORWARDED, vouch(self.cluster, self.request));
        let (payload, can_resend) = match &self.subject {
            Subject::Acquire(_, body) | Subject::Turn(_, body) => (body.clone().into(), true),
            Subject::Id(_) | Subject::Scope(_) => (payload.take(), false),
        };
        let broke = |error: relay::Failure| Miss::Broke(root_cause(&*error));
        let relayed = relay::send(stream, head, original, payload).await.map_err(broke)?;
        if can_resend && relayed.header(UNSTARTED).is_some() {
            return Err(Miss::Unstarted("it is closing".into()));
        }
        let response = relayed.respond(|_| true).await.map_err(broke)?;
        // A socket to a port belongs to no turn and may never end. Its owner does not wait for it either.
        let is_port_socket = response.status() == StatusCode::SWITCHING_PROTOCOLS
            && matches!(self.subject, Subject::Scope(_));
        Ok(if is_port_socket { response } else { keep_until_sent(response, in_flight) })
    }
}

/// A connection that is cut when the peer's session expires, since a paused peer never ends one.
pub async fn connect(
    holdover: &Holdover,
    cluster: &Arc<Cluster>,
    peer: &Peer,
) -> std::io::Result<(impl AsyncRead + AsyncWrite + Send + Unpin + use<>, hyper::Uri)> {
    let url = peer.url.as_ref().and_then(|url| url.parse::<hyper::Uri>().ok());
    let url = url.ok_or_else(|| std::io::Error::other("it has no `advertise_url`"))?;
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
    let connect = TcpStream::connect((host, url.port_u16().unwrap_or(80)));
    let stream = tokio::time::timeout(CONNECT_TIMEOUT, connect).await??.into_std()?;
    stream.set_nodelay(true)?;
    let (cluster, process) = (cluster.clone(), peer.process.clone());
    let cutter = stream.try_clone()?;
    let pause = holdover.current_settings().ownership_ttl / 3;
    let watcher = holdover.io().spawn(async move {
        loop {
            tokio::time::sleep(pause).await;
            // If the database does not answer, the peer is taken to be alive.
            if let Ok(None) = cluster.peer(&process).await {
                return cutter.shutdown(std::net::Shutdown::Both);
            }
        }
    });
    Ok((
        InspectReader::new(TcpStream::from_std(stream)?, move |_| {
            let _kept_while_it_is_open = &watcher;
        }),
        url,
    ))
}

//! The HTTP proxy through which a sandbox reaches what its allowlist names.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use holdover_guest::protocol::{PROXY_PORT, Request as GuestRequest};
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::header::{self, HeaderMap};
use hyper::{Method, Request, Response, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tracing::Instrument;

use super::narrowing::{Narrowing, Permission};
use super::{Tunnel, is_hop_by_hop};
use crate::guest::{Connection, Share};
use crate::model::allowlist::{self, Allowed, Host};
use crate::model::{EventKind, Result, root_cause};

const DIAL_TIMEOUT: Duration = Duration::from_secs(10);
const HALF_CLOSED: Duration = Duration::from_secs(300);
const RETRY_PAUSE: Duration = Duration::from_millis(200);
const BUFFER: usize = 64 << 10;

type Answer = Response<Either<Incoming, Full<Bytes>>>;

/// The variables by which programs find the proxy.
pub fn proxy_variables(list: &[Allowed]) -> impl Iterator<Item = (String, String)> + use<> {
    // Loopback is the sandbox's own, unless the list names the host's.
    let is_own = |name: &&str| {
        let host = name.parse().map_or_else(|_| Host::Name(name.to_string()), Host::Address);
        !list.iter().any(|entry| entry.names(&host))
    };
    let loopback = ["localhost", "sandbox", "127.0.0.1", "::1"];
    let direct = loopback.into_iter().filter(is_own).collect::<Vec<_>>().join(",");
    let proxy = format!("http://127.0.0.1:{PROXY_PORT}");
    [("http_proxy", proxy.clone()), ("https_proxy", proxy), ("no_proxy", direct)]
        .into_iter()
        .flat_map(|(name, value)| [(name.to_uppercase(), value.clone()), (name.to_owned(), value)])
        .chain([("NODE_USE_ENV_PROXY".to_owned(), "1".to_owned())])
}

/// A connection out of the host, and the right to it.
type Outside = (TcpStream, Permission);

struct Proxy {
    list: Vec<Allowed>,
    narrowing: watch::Receiver<Narrowing>,
    publish: Arc<dyn Fn(EventKind) + Send + Sync>,
}

/// Serves the sandbox's connections to the proxy for as long as this attachment lasts.
pub async fn offer_proxy(
    connection: Arc<Connection>,
    list: Vec<Allowed>,
    narrowing: watch::Receiver<Narrowing>,
    publish: Arc<dyn Fn(EventKind) + Send + Sync>,
) {
    let (proxy, mut serving) = (Arc::new(Proxy { list, narrowing, publish }), JoinSet::new());
    while connection.is_open() {
        match accept(&connection).await {
            Ok(tunnel) => drop(serving.spawn(proxy.clone().serve(tunnel).in_current_span())),
            // The sandbox may have no thread to spare just now.
            Err(error) => {
                tracing::debug!(%error, "the proxy could not take a connection");
                tokio::time::sleep(RETRY_PAUSE).await;
            }
        }
        while serving.try_join_next().is_some() {}
    }
}

async fn accept(connection: &Arc<Connection>) -> Result<Tunnel> {
    let room = connection.room(Share::Egress).await?;
    Tunnel::over(connection.open(GuestRequest::Accept, Some(room))?).await
}

/// Why a request was not forwarded, worded for the command that made it.
struct Refusal(StatusCode, String);

impl Proxy {
    async fn serve(self: Arc<Self>, tunnel: Tunnel) {
        let (upgrade, mut upgrades) = mpsc::channel(1);
        let answer = hyper::service::service_fn(|request| {
            let (proxy, upgrade) = (self.clone(), upgrade.clone());
            async move {
                let answer = proxy.answer(request, upgrade).await;
                Ok::<_, Infallible>(answer.unwrap_or_else(Refusal::into_answer))
            }
        });
        let served = hyper::server::conn::http1::Builder::new()
            .serve_connection(TokioIo::new(tunnel), answer)
            .with_upgrades()
            .await;
        let relayed = async {
            served.map_err(std::io::Error::other)?;
            let Ok((inside, (outside, permission))) = upgrades.try_recv() else { return Ok(()) };
            let inside = TokioIo::new(inside.await.map_err(std::io::Error::other)?);
            permission.guard(relay(inside, outside)).await.unwrap_or(Ok(()))
        };
        // The command sees its connection close, which is the only way to tell it.
        if let Err(error) = relayed.await {
            tracing::debug!(%error, "a connection through the proxy broke");
        }
    }

    async fn answer(
        &self,
        mut request: Request<Incoming>,
        upgrade: mpsc::Sender<(hyper::upgrade::OnUpgrade, Outside)>,
    ) -> Result<Answer, Refusal> {
        let (target, is_tunnel) = (request.uri().clone(), request.method() == Method::CONNECT);
        let port = match target.scheme_str() {
            None if is_tunnel => target.port_u16(),
            Some("http") if !is_tunnel => target.port_u16().or(Some(80)),
            _ => None,
        };
        let (host, port) = target.host().zip(port).ok_or_else(|| {
            let why = "this is a proxy; send it CONNECT HOST:PORT, or a whole http:// URL";
            Refusal(StatusCode::BAD_REQUEST, why.into())
        })?;
        let outside = self.dial(host, port).await?;
        if is_tunnel {
            // A connection is upgraded only once, so the channel has room.
            drop(upgrade.try_send((hyper::upgrade::on(&mut request), outside)));
            return Ok(Response::new(Either::Right(Full::default())));
        }
        forward(request, &target, outside).await.map_err(|error| {
            let why = format!("{host}:{port} did not answer: {}", root_cause(&*error));
            Refusal(StatusCode::BAD_GATEWAY, why)
        })
    }

    /// Connects to the very address that was checked, so that DNS rebinding cannot swap it.
    async fn dial(&self, name: &str, port: u16) -> Result<Outside, Refusal> {
        let refuse = |why: &str| {
            let host = format!("{name:.253}");
            let message = format!("{host}:{port} {why}");
            (self.publish)(EventKind::EgressRefused { host, port, reason: message.clone() });
            Refusal(StatusCode::FORBIDDEN, message)
        };
        let failed = |error: std::io::Error| {
            Refusal(StatusCode::BAD_GATEWAY, format!("cannot reach {name}:{port}: {error}"))
        };
        let host = Host::parse(name).filter(|host| allowlist::allows_host(&self.list, host, port));
        let host = host.ok_or_else(|| {
            refuse("is not on this sandbox's allowlist; its operator can add it to `allow`")
        })?;
        let mut narrowing = self.narrowing.clone();
        let known = narrowing.wait_for(|now| *now != Narrowing::Unknown).await;
        let lease = known.map_or(Narrowing::Unknown, |known| known.clone());
        let narrowed = || refuse("is not in the `allow` of the lease that has this sandbox now");
        let mut addresses: Vec<SocketAddr> = match &host {
            _ if !lease.keeps_host(&host, port) => return Err(narrowed()),
            Host::Address(address) => vec![(*address, port).into()],
            Host::Name(name) => timed(tokio::net::lookup_host((name.as_str(), port)))
                .await
                .map_err(failed)?
                .collect(),
        };
        addresses.retain(|address| allowlist::allows_address(&self.list, *address));
        if addresses.is_empty() {
            return Err(refuse(
                "has a private, loopback or link-local address, which the allowlist must name itself",
            ));
        }
        let mut failure = None;
        for address in addresses.into_iter().filter(|address| lease.keeps(&host, *address)) {
            match timed(TcpStream::connect(address)).await {
                Ok(socket) => {
                    socket.set_nodelay(true).map_err(failed)?;
                    return Ok((socket, Permission { narrowing, host, address }));
                }
                Err(error) => failure = Some(error),
            }
        }
        Err(failure.map_or_else(narrowed, failed))
    }
}

/// Copies both ways. A killed command looks like one that has only stopped sending, so a
/// half-closed connection times out.
async fn relay(inside: impl AsyncRead + AsyncWrite, outside: TcpStream) -> std::io::Result<()> {
    async fn copy(
        from: impl AsyncRead + Unpin,
        mut to: impl AsyncWrite + Unpin,
    ) -> std::io::Result<()> {
        tokio::io::copy_buf(&mut BufReader::with_capacity(BUFFER, from), &mut to).await?;
        to.shutdown().await
    }
    let ((from_inside, to_inside), (from_outside, to_outside)) =
        (tokio::io::split(inside), outside.into_split());
    let (mut up, mut down) =
        (pin!(copy(from_inside, to_outside)), pin!(copy(from_outside, to_inside)));
    tokio::select! {
        sent = &mut up => timeout(HALF_CLOSED, down).await?.and(sent),
        received = &mut down => async { received?; up.await }.await,
    }
}

async fn timed<T>(work: impl Future<Output = std::io::Result<T>>) -> std::io::Result<T> {
    timeout(DIAL_TIMEOUT, work).await?
}

async fn forward(
    mut request: Request<Incoming>,
    target: &Uri,
    (outside, permission): Outside,
) -> Result<Answer, Box<dyn std::error::Error + Send + Sync>> {
    *request.uri_mut() = target.path_and_query().map_or("/", |path| path.as_str()).parse()?;
    drop_hop_by_hop(request.headers_mut());
    // Name the host that was checked, and not another virtual host on the same server.
    let authority = target.authority().and_then(|authority| authority.as_str().rsplit('@').next());
    request.headers_mut().insert(header::HOST, authority.unwrap_or_default().parse()?);
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(outside)).await?;
    // The task ends with the response's body, which reports its errors.
    tokio::spawn(permission.guard(connection));
    let mut answer = sender.send_request(request).await?;
    drop_hop_by_hop(answer.headers_mut());
    Ok(answer.map(Either::Left))
}

fn drop_hop_by_hop(headers: &mut HeaderMap) {
    let names: Vec<_> =
        headers.keys().filter(|name| is_hop_by_hop(name.as_str())).cloned().collect();
    names.iter().for_each(|name| drop(headers.remove(name)));
}

impl Refusal {
    fn into_answer(self) -> Answer {
        let Self(status, why) = self;
        let why = format!("Holdover: {why}");
        let mut answer = Response::new(Either::Right(Full::from(format!("{why}\n"))));
        *answer.status_mut() = status;
        // When CONNECT is refused, most programs show only the status line.
        if let Ok(phrase) = hyper::ext::ReasonPhrase::try_from(why) {
            answer.extensions_mut().insert(phrase);
        }
        let plain = header::HeaderValue::from_static("text/plain");
        answer.headers_mut().insert(header::CONTENT_TYPE, plain);
        answer
    }
}

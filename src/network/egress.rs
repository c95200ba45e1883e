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
use hyper::{Method, Request, Response, StatusCode, header};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tracing::Instrument;

use super::rules::{Origin, Permission};
use super::upstream::Upstream;
use super::{Failure, Narrowing, Rules, SharedAuthority, Tunnel};
use crate::guest::{CallInput, Connection, Share};
use crate::model::allowlist::{self, Allowed, Host};
use crate::model::{EventKind, Result, root_cause};

pub(super) const DIAL_TIMEOUT: Duration = Duration::from_secs(10);
const HALF_CLOSED: Duration = Duration::from_secs(300);
const RETRY_PAUSE: Duration = Duration::from_millis(200);
const BUFFER: usize = 64 << 10;
const NOT_LISTED: &str = "is not on this sandbox's allowlist; its operator can add it to `allow`";

pub(super) type Answer = Response<Either<Incoming, Full<Bytes>>>;

/// The variables by which programs find the proxy.
pub fn proxy_variables(list: &[Allowed]) -> impl Iterator<Item = (String, String)> + use<> {
    let direct = allowlist::own_loopback(list);
    let proxy = format!("http://127.0.0.1:{PROXY_PORT}");
    [("http_proxy", proxy.clone()), ("https_proxy", proxy), ("no_proxy", direct)]
        .into_iter()
        .flat_map(|(name, value)| [(name.to_uppercase(), value.clone()), (name.to_owned(), value)])
        .chain([("NODE_USE_ENV_PROXY".to_owned(), "1".to_owned())])
}

/// What a connection becomes once its `CONNECT` has been answered.
enum Outside {
    Tunnel(TcpStream, Box<Permission>),
    #[cfg(feature = "credentials")]
    Intercepted(Box<super::intercept::Interception>),
}

pub struct Proxy {
    pub rules: Rules,
    #[cfg_attr(not(feature = "credentials"), expect(dead_code))]
    pub authority: SharedAuthority,
    pub publish: Box<dyn Fn(EventKind) + Send + Sync>,
}

/// One of the sandbox's connections to the proxy.
pub(super) struct Client {
    pub proxy: Arc<Proxy>,
    pub call: CallInput,
}

async fn accept(connection: &Arc<Connection>) -> Result<Tunnel> {
    let room = connection.room(Share::Egress).await?;
    Tunnel::over(connection.open(GuestRequest::Accept, Some(room))?).await
}

/// Why a request was not forwarded, worded for the command that made it.
pub(super) struct Refusal(pub StatusCode, pub String);

impl Proxy {
    /// Serves the sandbox's connections to the proxy for as long as this attachment lasts.
    pub async fn offer(self: Arc<Self>, connection: Arc<Connection>) {
        let mut serving = JoinSet::new();
        while connection.is_open() {
            match accept(&connection).await {
                Ok(tunnel) => {
                    let client = Client { proxy: self.clone(), call: tunnel.input() };
                    serving.spawn(async move { client.serve(tunnel).await }.in_current_span());
                }
                // The sandbox may have no thread to spare just now.
                Err(error) => {
                    tracing::debug!(%error, "the proxy could not take a connection");
                    tokio::time::sleep(RETRY_PAUSE).await;
                }
            }
            while serving.try_join_next().is_some() {}
        }
    }
}

impl Client {
    async fn serve(&self, tunnel: Tunnel) {
        let (upgrade, mut upgrades) = mpsc::channel(1);
        let answer = hyper::service::service_fn(|request| {
            let upgrade = upgrade.clone();
            async move {
                let answer = self.answer(request, upgrade).await;
                Ok::<_, Infallible>(answer.unwrap_or_else(Refusal::into_answer))
            }
        });
        let served = hyper::server::conn::http1::Builder::new()
            .serve_connection(TokioIo::new(tunnel), answer)
            .with_upgrades()
            .await;
        let relayed = async {
            served?;
            let Ok((inside, outside)) = upgrades.try_recv() else { return Ok::<_, Failure>(()) };
            match outside {
                Outside::Tunnel(outside, permission) => {
                    let relay = relay(TokioIo::new(inside.await?), outside);
                    Ok(permission.guard(relay).await.unwrap_or(Ok(()))?)
                }
                #[cfg(feature = "credentials")]
                Outside::Intercepted(interception) => interception.serve(self, inside.await?).await,
            }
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
        let (name, port) = target.host().zip(port).ok_or_else(|| {
            let why = "this is a proxy; send it CONNECT HOST:PORT, or a whole http:// URL";
            Refusal(StatusCode::BAD_REQUEST, why.into())
        })?;
        let host = Host::parse(name).ok_or_else(|| self.refuse(name, port, NOT_LISTED))?;
        let origin = Origin { is_tls: is_tunnel, host, port };
        if is_tunnel {
            // A connection is upgraded only once, so the channel has room.
            drop(
                upgrade
                    .try_send((hyper::upgrade::on(&mut request), self.open(name, origin).await?)),
            );
            return Ok(Response::new(Either::Right(Full::default())));
        }
        let (socket, permission) = self.dial(name, &origin).await?;
        let authority = target.authority().and_then(|it| it.as_str().rsplit('@').next());
        let forward = async {
            Upstream::over(socket, permission)
                .await?
                .send(request, authority.unwrap_or_default())
                .await
        };
        let answer = forward
            .await
            .map_err(|error| Refusal::unreachable(name, &origin, "did not answer", &*error))?;
        Ok(answer.map(Either::Left))
    }

    async fn open(&self, name: &str, origin: Origin) -> Result<Outside, Refusal> {
        #[cfg(feature = "credentials")]
        if !self.proxy.rules.credentials(&origin).is_empty() {
            return Ok(Outside::Intercepted(self.intercept(name, origin).await?.into()));
        }
        let (socket, permission) = self.dial(name, &origin).await?;
        Ok(Outside::Tunnel(socket, Permission { credentials: Vec::new(), ..permission }.into()))
    }

    fn refuse(&self, name: &str, port: u16, why: &str) -> Refusal {
        let host = format!("{name:.253}");
        let message = format!("{host}:{port} {why}");
        (self.proxy.publish)(EventKind::EgressRefused { host, port, reason: message.clone() });
        Refusal(StatusCode::FORBIDDEN, message)
    }

    /// Connects to the very address that was checked, so that DNS rebinding cannot swap it.
    pub(super) async fn dial(
        &self,
        name: &str,
        origin: &Origin,
    ) -> Result<(TcpStream, Permission), Refusal> {
        let (mut rules, host, port) = (self.proxy.rules.clone(), &origin.host, origin.port);
        let refuse = |why: &str| self.refuse(name, port, why);
        let failed = |error: std::io::Error| {
            Refusal(StatusCode::BAD_GATEWAY, format!("cannot reach {name}:{port}: {error}"))
        };
        if !rules.allows(|list| allowlist::allows_host(list, host, port)) {
            return Err(refuse(NOT_LISTED));
        }
        let known = rules.narrowing.wait_for(|now| *now != Narrowing::Unknown).await;
        let lease = known.map_or(Narrowing::Unknown, |known| known.clone());
        let credentials = rules.credentials(origin);
        // Asked last, since the guest says so before the rules that follow a lease apply.
        if self.call.is_abandoned() {
            return Err(refuse("was asked for by a process that has since been stopped"));
        }
        let narrowed = || refuse("is not in the `allow` of the lease that has this sandbox now");
        let mut addresses: Vec<SocketAddr> = match host {
            _ if !lease.keeps_host(host, port) => return Err(narrowed()),
            Host::Address(address) => vec![(*address, port).into()],
            Host::Name(name) => timed(tokio::net::lookup_host((name.as_str(), port)))
                .await
                .map_err(failed)?
                .collect(),
        };
        addresses.retain(|address| rules.allows(|list| allowlist::allows_address(list, *address)));
        if addresses.is_empty() {
            return Err(refuse(
                "has a private, loopback or link-local address, which the allowlist must name itself",
            ));
        }
        let mut failure = None;
        for address in addresses.into_iter().filter(|address| lease.keeps(host, *address)) {
            match timed(TcpStream::connect(address)).await {
                Ok(socket) => {
                    socket.set_nodelay(true).map_err(failed)?;
                    let origin = origin.clone();
                    return Ok((socket, Permission { rules, origin, address, credentials }));
                }
                Err(error) => failure = Some(error),
            }
        }
        Err(failure.map_or_else(narrowed, failed))
    }
}

/// Copies both ways. A killed command looks like one that has only stopped sending, so a
/// half-closed connection times out.
pub(super) async fn relay(
    inside: impl AsyncRead + AsyncWrite,
    outside: impl AsyncRead + AsyncWrite,
) -> std::io::Result<()> {
    async fn copy(
        from: impl AsyncRead + Unpin,
        mut to: impl AsyncWrite + Unpin,
    ) -> std::io::Result<()> {
        tokio::io::copy_buf(&mut BufReader::with_capacity(BUFFER, from), &mut to).await?;
        to.shutdown().await
    }
    let ((from_inside, to_inside), (from_outside, to_outside)) =
        (tokio::io::split(inside), tokio::io::split(outside));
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

impl Refusal {
    pub fn unreachable(
        name: &str,
        origin: &Origin,
        how: &str,
        error: &(dyn std::error::Error + 'static),
    ) -> Self {
        Self(
            StatusCode::BAD_GATEWAY,
            format!("{name}:{} {how}: {}", origin.port, root_cause(error)),
        )
    }

    pub fn into_answer(self) -> Answer {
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

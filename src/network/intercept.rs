//! Ends TLS for an origin that has a credential, so that each request can be given it.

use std::convert::Infallible;

use http_body_util::Either;
use hyper::body::Incoming;
use hyper::upgrade::Upgraded;
use hyper::{Method, Request, StatusCode, header};
use hyper_util::rt::TokioIo;
use tokio::sync::Mutex;

use super::egress::{Answer, Client, DIAL_TIMEOUT, Refusal};
use super::rules::Origin;
use super::upstream::Upstream;
use super::{Authority, Failure};
use crate::model::allowlist::Host;

pub(super) struct Interception {
    /// As the sandbox wrote it.
    name: String,
    origin: Origin,
    upstream: Mutex<Upstream>,
}

impl Client {
    fn authority(&self) -> Result<&Authority, Failure> {
        Ok(self.proxy.authority.get().ok_or("the proxy has no certificate authority")?)
    }

    /// Verifies the real server before the sandbox is answered.
    pub(super) async fn intercept(
        &self,
        name: &str,
        origin: Origin,
    ) -> Result<Interception, Refusal> {
        let upstream = self.dial_securely(name, &origin).await?.into();
        Ok(Interception { name: name.to_owned(), origin, upstream })
    }

    async fn dial_securely(&self, name: &str, origin: &Origin) -> Result<Upstream, Refusal> {
        let (socket, permission) = self.dial(name, origin).await?;
        let secure = async {
            let handshake = self.authority()?.connect(&origin.host, socket);
            Upstream::over(tokio::time::timeout(DIAL_TIMEOUT, handshake).await??, permission).await
        };
        secure
            .await
            .map_err(|error| Refusal::unreachable(name, origin, "could not be verified", &*error))
    }
}

impl Interception {
    pub async fn serve(self, client: &Client, inside: Upgraded) -> Result<(), Failure> {
        let handshake = client.authority()?.accept(&self.origin.host, TokioIo::new(inside));
        let inside = tokio::time::timeout(DIAL_TIMEOUT, handshake).await??;
        let this = &self;
        let answer = hyper::service::service_fn(|request| async move {
            Ok::<_, Infallible>(
                this.answer(client, request).await.unwrap_or_else(Refusal::into_answer),
            )
        });
        let connection = hyper::server::conn::http1::Builder::new()
            .serve_connection(TokioIo::new(inside), answer);
        Ok(connection.with_upgrades().await?)
    }

    async fn answer(&self, client: &Client, request: Request<Incoming>) -> Result<Answer, Refusal> {
        let Self { name, origin, upstream } = self;
        let is_dialled = |authority: &[u8]| {
            hyper::http::uri::Authority::try_from(authority).is_ok_and(|named| {
                Host::parse(named.host()).as_ref() == Some(&origin.host)
                    && named.port_u16().is_none_or(|port| port == origin.port)
            })
        };
        let hosts = request.headers().get_all(header::HOST).iter().map(|host| host.as_bytes());
        let mut named = hosts.chain(request.uri().authority().map(|it| it.as_str().as_bytes()));
        if !named.all(is_dialled) || request.method() == Method::CONNECT {
            let why = format!("this connection serves only {name}:{}", origin.port);
            return Err(Refusal(StatusCode::MISDIRECTED_REQUEST, why));
        }
        let mut upstream = upstream.lock().await;
        if client.call.is_abandoned()
            || upstream.credentials != client.proxy.rules.credentials(origin)
            || !upstream.is_ready().await
        {
            *upstream = client.dial_securely(name, origin).await?;
        }
        let authority =
            if origin.port == 443 { name.clone() } else { format!("{name}:{}", origin.port) };
        let answer = upstream.send(request, &authority).await;
        let answer = answer
            .map_err(|error| Refusal::unreachable(name, origin, "did not answer", &*error))?;
        Ok(answer.map(Either::Left))
    }
}

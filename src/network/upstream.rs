//! Passes a sandbox's HTTP requests on to one origin, with that origin's credentials.

use hyper::body::Incoming;
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::oneshot;

use super::Failure;
use super::egress::relay;
use super::rules::Permission;
use crate::model::is_hop_by_hop;
use crate::settings::Injection;

type Upgrades = [hyper::upgrade::OnUpgrade; 2];

/// One connection to an origin. It is cut when its permission, or one of its credentials, ends.
pub(super) struct Upstream {
    sender: SendRequest<Incoming>,
    pub credentials: Vec<Injection>,
    upgrades: Option<oneshot::Sender<Upgrades>>,
}

impl Upstream {
    pub async fn over(
        outside: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        permission: Permission,
    ) -> Result<Self, Failure> {
        let ((sender, connection), credentials) =
            (handshake(TokioIo::new(outside)).await?, permission.credentials.clone());
        let (upgrades, upgraded) = oneshot::channel::<Upgrades>();
        // The task ends with the connection. A response's body reports its errors.
        tokio::spawn(permission.guard(async move {
            connection.with_upgrades().await?;
            let [inside, outside] = upgraded.await?;
            Ok::<_, Failure>(
                relay(TokioIo::new(inside.await?), TokioIo::new(outside.await?)).await?,
            )
        }));
        Ok(Self { sender, credentials, upgrades: Some(upgrades) })
    }

    #[cfg(feature = "credentials")]
    pub async fn is_ready(&mut self) -> bool {
        self.sender.ready().await.is_ok()
    }

    /// `authority` names the host that was checked, so that no other on the same server is reached.
    pub async fn send(
        &mut self,
        mut request: Request<Incoming>,
        authority: &str,
    ) -> Result<Response<Incoming>, Failure> {
        *request.uri_mut() =
            request.uri().path_and_query().map_or("/", |path| path.as_str()).parse()?;
        let inside = hyper::upgrade::on(&mut request);
        // TRACE is answered with the request itself.
        let credentials =
            if request.method() == Method::TRACE { &[][..] } else { &self.credentials };
        let headers = request.headers_mut();
        let is_upgrade = drop_hop_by_hop(headers);
        headers.insert(header::HOST, authority.parse()?);
        for Injection { name, value, .. } in credentials {
            headers.insert(name, value.clone());
        }
        let mut answer = self.sender.send_request(request).await?;
        drop_hop_by_hop(answer.headers_mut());
        if answer.status() == StatusCode::SWITCHING_PROTOCOLS {
            let upgrades = self
                .upgrades
                .take()
                .filter(|_| is_upgrade)
                .ok_or("it switched protocols unasked")?;
            upgrades
                .send([inside, hyper::upgrade::on(&mut answer)])
                .map_err(|_| "the connection was cut")?;
        }
        Ok(answer)
    }
}

/// Says whether the headers are those of a WebSocket, which keeps the two that make it one. Any other
/// protocol could carry further requests, to other hosts.
fn drop_hop_by_hop(headers: &mut HeaderMap) -> bool {
    let is_websocket = headers
        .get(header::UPGRADE)
        .is_some_and(|to| to.as_bytes().eq_ignore_ascii_case(b"websocket"));
    let names: Vec<_> =
        headers.keys().filter(|name| is_hop_by_hop(name.as_str())).cloned().collect();
    names.iter().for_each(|name| drop(headers.remove(name)));
    if is_websocket {
        headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
        headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
    }
    is_websocket
}

//! Passes one request on to another server, and its answer back. Bodies and WebSockets stream.

use actix_web::body::{BodyStream, SizedStream};
use actix_web::dev::Payload;
use actix_web::http::{Method, StatusCode, Version, header};
use actix_web::{HttpRequest, HttpResponse, HttpResponseBuilder};
use futures_util::{StreamExt, TryStreamExt};
use http_body_util::{BodyDataStream, Either, Empty, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio_util::io::{ReaderStream, StreamReader};
use tokio_util::task::AbortOnDropHandle;

use crate::model::is_hop_by_hop;

pub type Failure = Box<dyn std::error::Error>;

/// An answer whose head has arrived.
pub struct Relayed {
    answer: hyper::Response<Incoming>,
    /// What the client goes on to send, if it asked for a WebSocket.
    upgrading: Option<Payload>,
    connection: AbortOnDropHandle<hyper::Result<()>>,
}

/// Splits the path before its last `steps` segments. The router's own copy has been decoded.
pub fn split_path(request: &HttpRequest, steps: usize) -> (&str, &str) {
    let path = request.uri().path();
    path.split_at(path.rmatch_indices('/').take(steps).last().map_or(path.len(), |(at, _)| at))
}

/// The head of the request to pass on, with the headers that `keep` accepts.
pub fn head(
    request: &HttpRequest,
    target: &str,
    keep: impl Fn(&str) -> bool,
) -> hyper::http::request::Builder {
    let start = hyper::Request::builder().method(request.method().as_str()).uri(target);
    let is_kept = |name: &str| !is_hop_by_hop(name) && keep(name);
    let kept = request.headers().iter().filter(|(name, _)| is_kept(name.as_str()));
    kept.fold(start, |head, (name, value)| head.header(name.as_str(), value.as_bytes()))
}

pub async fn send(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    mut head: hyper::http::request::Builder,
    request: &HttpRequest,
    payload: Payload,
) -> Result<Relayed, Failure> {
    let headers = request.headers();
    let has_body = headers.contains_key(header::CONTENT_LENGTH)
        || headers.contains_key(header::TRANSFER_ENCODING)
        || (request.version() == Version::HTTP_2
            && !matches!(*request.method(), Method::GET | Method::HEAD));
    let (mut body, mut upgrading) = (Either::Left(Empty::new()), None);
    let upgrade = headers.get(header::UPGRADE);
    if upgrade.is_some_and(|to| to.as_bytes().eq_ignore_ascii_case(b"websocket")) {
        head = head.header("connection", "upgrade").header("upgrade", "websocket");
        upgrading = Some(payload);
    } else if has_body {
        body = Either::Right(StreamBody::new(payload.map_ok(Frame::data).map_err(broken)));
    }
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    let connection = AbortOnDropHandle::new(actix_web::rt::spawn(connection.with_upgrades()));
    Ok(Relayed { answer: sender.send_request(head.body(body)?).await?, upgrading, connection })
}

pub fn broken(error: actix_web::error::PayloadError) -> std::io::Error {
    std::io::Error::other(error.to_string())
}

impl Relayed {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.answer.headers().get(name)?.to_str().ok()
    }

    /// The answer for the client, with the headers that `keep` accepts.
    pub async fn respond(self, keep: impl Fn(&str) -> bool) -> Result<HttpResponse, Failure> {
        let length = self.header("content-length").and_then(|length| length.parse().ok());
        let Self { mut answer, upgrading, connection } = self;
        let status = StatusCode::from_u16(answer.status().as_u16())?;
        let mut response = HttpResponseBuilder::new(status);
        for (name, value) in answer.headers() {
            if !is_hop_by_hop(name.as_str()) && name != "content-length" && keep(name.as_str()) {
                response.append_header((name.as_str(), value.as_bytes()));
            }
        }
        match (status, upgrading) {
            (StatusCode::SWITCHING_PROTOCOLS, Some(payload)) => {
                let (from_server, mut to_server) =
                    tokio::io::split(TokioIo::new(hyper::upgrade::on(&mut answer).await?));
                // If this fails, so does the other direction, which ends the response.
                let sending = AbortOnDropHandle::new(actix_web::rt::spawn(async move {
                    let mut from_client = StreamReader::new(payload.map_err(broken));
                    tokio::io::copy_buf(&mut from_client, &mut to_server).await?;
                    to_server.shutdown().await
                }));
                let frames =
                    ReaderStream::with_capacity(from_server, 64 << 10).inspect(move |_| {
                        let _kept_while_it_streams = &sending;
                    });
                return Ok(response.upgrade("websocket").body(BodyStream::new(frames)));
            }
            (StatusCode::SWITCHING_PROTOCOLS, None) => {
                return Err("it switched protocols unasked".into());
            }
            (StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED, _) => return Ok(response.finish()),
            (_, Some(_)) => drop(response.force_close()),
            (_, None) => {}
        }
        // An empty chunk would end the response.
        let body = BodyDataStream::new(answer.into_body()).try_filter(move |chunk| {
            let _kept_while_it_streams = &connection;
            std::future::ready(!chunk.is_empty())
        });
        Ok(match length {
            Some(length) => response.body(SizedStream::new(length, body)),
            None => response.body(BodyStream::new(body)),
        })
    }
}

//! The Connect protocol, in JSON. A stream's frame is a byte of flags, a length and a message.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use actix_web::http::StatusCode;
use actix_web::{HttpMessage, HttpResponse, ResponseError, web};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::{BufMut, Bytes};
use futures_util::{Stream, StreamExt, stream};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio_util::codec::{FramedRead, LengthDelimitedCodec, LengthDelimitedCodecError};
use tokio_util::io::StreamReader;

use super::failure::{Failure, Reply, failure, invalid};
use super::header;
use super::session::{Session, User};
use crate::server::sessions::transfers::unless_stalled;
use crate::server::sessions::{Request, parse_json, relay};

const HEADER: usize = 5;
const END_OF_STREAM: u8 = 2;
/// As gRPC and Connect have it by default.
const MAX_MESSAGE: usize = 4 << 20;
const STREAM_TYPE: &str = "application/connect+json";
const KEEPALIVE_SECONDS: u64 = 50;

pub type Inside = web::ReqData<Arc<Session>>;

/// The user that the request's Basic authorization names, or else the template's.
pub async fn user(session: &Session, request: &Request) -> Reply<User> {
    let basic = header(request.http.headers(), "authorization")
        .and_then(|value| value.strip_prefix("Basic "));
    let name = |encoded| {
        Some(String::from_utf8(STANDARD.decode(encoded).ok()?).ok()?.split(':').next()?.to_owned())
    };
    let name =
        basic.map(|encoded| name(encoded).ok_or_else(|| invalid("the user's name is malformed")));
    session.user(name.transpose()?).await
}

fn require_type(request: &Request, expected: &str) -> Reply<()> {
    let encodings = ["content-encoding", "connect-content-encoding"]
        .map(|name| header(request.http.headers(), name));
    if request.http.content_type() == expected
        && encodings.iter().flatten().all(|it| *it == "identity")
    {
        return Ok(());
    }
    Err(failure(
        StatusCode::UNSUPPORTED_MEDIA_TYPE,
        "invalid_request",
        format!("send {expected}, and do not compress it"),
    ))
}

pub fn refusal(failure: &Failure) -> HttpResponse {
    HttpResponse::build(failure.status_code()).json(failure.connect_body())
}

/// Answers a call that has one message each way. `call` gets the method's name and the message.
pub async fn unary(
    session: &Session,
    request: &Request,
    payload: web::Payload,
    call: impl AsyncFnOnce(&str, &[u8]) -> Reply<Value>,
) -> HttpResponse {
    let answer = async {
        require_type(request, "application/json")?;
        let body = request.body(payload).await?;
        call(request.http.match_info().query("method"), &body)
            .await
            .map_err(|failure| session.explain(failure))
    };
    answer
        .await
        .map_or_else(|failure| refusal(&failure), |message| HttpResponse::Ok().json(message))
}

/// The messages of a request's stream.
pub fn messages<T: DeserializeOwned>(
    request: &Request,
    body: impl Stream<Item = Result<Bytes, actix_web::error::PayloadError>>,
) -> Reply<impl Stream<Item = Reply<T>>> {
    require_type(request, STREAM_TYPE)?;
    let mut codec = LengthDelimitedCodec::builder();
    codec
        .length_field_offset(1)
        .length_adjustment(HEADER as isize)
        .num_skip(0)
        .max_frame_length(MAX_MESSAGE);
    let frames = FramedRead::new(
        StreamReader::new(body.map(|chunk| chunk.map_err(relay::broken))),
        codec.new_codec(),
    );
    Ok(frames.map(|frame| match frame {
        Ok(frame) if frame[0] == 0 => Ok(parse_json(&frame[HEADER..])?),
        Ok(_) => Err(invalid("a request's frame has no flags")),
        Err(error)
            if error.get_ref().is_some_and(|cause| cause.is::<LengthDelimitedCodecError>()) =>
        {
            Err(failure(
                StatusCode::PAYLOAD_TOO_LARGE,
                "body_too_large",
                "a message has 4 MiB at most",
            ))
        }
        Err(error) => Err(invalid(format!("a frame was cut short: {error}"))),
    }))
}

/// The one message of a call whose answer is a stream.
pub async fn only_message<T: DeserializeOwned>(
    request: &Request,
    payload: web::Payload,
) -> Reply<T> {
    let mut all = std::pin::pin!(messages(request, unless_stalled(payload))?);
    match (all.next().await.transpose()?, all.next().await.transpose()?) {
        (Some(message), None) => Ok(message),
        _ => Err(invalid("this call takes exactly one message")),
    }
}

fn framed(flags: u8, message: &Value) -> Bytes {
    let text = message.to_string();
    let mut frame = Vec::with_capacity(HEADER + text.len());
    frame.put_u8(flags);
    frame.put_u32(text.len() as u32);
    frame.put_slice(text.as_bytes());
    frame.into()
}

pub fn frame(message: &Value) -> Bytes {
    framed(0, message)
}

/// Answers with `frames`, up to their first failure, and with `keepalive` whenever they pause.
pub fn respond(
    request: &Request,
    keepalive: &Value,
    frames: impl Stream<Item = Reply<Bytes>> + 'static,
) -> HttpResponse {
    let asked = header(request.http.headers(), "keepalive-ping-interval")
        .and_then(|seconds| seconds.parse().ok());
    let (interval, keepalive) =
        (Duration::from_secs(asked.unwrap_or(KEEPALIVE_SECONDS).clamp(1, 3600)), frame(keepalive));
    let body = stream::unfold(Some((Box::pin(frames), keepalive)), move |state| async move {
        let (mut frames, keepalive) = state?;
        let end = match tokio::time::timeout(interval, frames.next()).await {
            Ok(Some(Ok(frame))) => return Some((frame, Some((frames, keepalive)))),
            Err(_) => return Some((keepalive.clone(), Some((frames, keepalive)))),
            Ok(Some(Err(failure))) => json!({"error": failure.connect_body()}),
            Ok(None) => json!({}),
        };
        Some((framed(END_OF_STREAM, &end), None))
    });
    HttpResponse::Ok().content_type(STREAM_TYPE).streaming(body.map(Ok::<_, Infallible>))
}

/// Answers a call that sends one message and gets a stream. A failure after the message has been read
/// is that stream's end.
pub async fn streaming<T: DeserializeOwned, S: Stream<Item = Reply<Bytes>> + 'static>(
    request: &Request,
    payload: web::Payload,
    keepalive: &Value,
    call: impl AsyncFnOnce(T) -> Reply<S>,
) -> HttpResponse {
    match only_message(request, payload).await {
        Ok(message) => match call(message).await {
            Ok(frames) => respond(request, keepalive, frames),
            Err(failure) => respond(request, keepalive, stream::iter([Err(failure)])),
        },
        Err(failure) => refusal(&failure),
    }
}

//! Reads requests strictly, and names what is wrong with them.

use std::future::{Ready, ready};
use std::sync::Arc;
use std::time::Duration;

use actix_web::dev::Payload;
use actix_web::http::{StatusCode, header};
use actix_web::{FromRequest, HttpMessage, HttpRequest, web};
use bytes::{Bytes, BytesMut};
use futures_util::{Stream, TryStreamExt};
use holdover_actors::Scope;
use serde::de::DeserializeOwned;

use super::State;
use super::access::Grant;
use super::transfers::{Transfer, unless_stalled};
use crate::api::Sandbox;
use crate::model::{Error, SnapshotRef};
use crate::server::problem::Problem;

pub type Answer<T = actix_web::HttpResponse> = Result<T, Problem>;

pub const MAX_JSON: usize = 16 << 20;

/// A body that grows past this needs one of its caller's slots while it arrives.
const SMALL_BODY: usize = 64 << 10;

/// The longest wait, time limit or lease that a request may ask for: a day.
pub const MAX_MILLIS: u64 = 86_400_000;

pub fn invalid(detail: impl Into<String>) -> Problem {
    Error::InvalidRequest(detail.into()).into()
}

/// An authenticated request.
pub struct Caller {
    pub state: Arc<State>,
    pub(super) grant: Arc<Grant>,
    pub request: HttpRequest,
}

impl FromRequest for Caller {
    type Error = Problem;
    type Future = Ready<Answer<Self>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        let found = request
            .app_data::<web::Data<State>>()
            .zip(request.extensions().get::<Arc<Grant>>().cloned());
        let caller = found.map(|(state, grant)| Self {
            state: state.clone().into_inner(),
            grant,
            request: request.clone(),
        });
        ready(
            caller.ok_or_else(|| {
                Error::Internal("a route is outside the authentication".into()).into()
            }),
        )
    }
}

impl Caller {
    /// One segment of the path, decoded.
    pub fn segment(&self, name: &str) -> String {
        // The router has decoded all but `%`, `/` and `+`, so nothing is decoded twice.
        percent_encoding::percent_decode_str(self.request.match_info().query(name))
            .decode_utf8_lossy()
            .into_owned()
    }

    pub fn scope(&self) -> Answer<Scope> {
        self.named_scope(&self.segment("scope"))
    }

    pub fn snapshot(&self) -> Answer<SnapshotRef> {
        Ok(self.segment("snapshot").parse()?)
    }

    /// The sandbox of the lease or the hold in the path.
    pub fn sandbox(&self) -> Answer<Sandbox> {
        match self.request.match_info().get("hold") {
            Some(id) => Ok(Sandbox::clone(&*self.state.ids.hold(self, id)?)),
            None => Ok(Sandbox::clone(&*self.lease()?)),
        }
    }

    pub fn lease(&self) -> Answer<Arc<crate::api::Lease>> {
        self.state.ids.lease(self, self.request.match_info().query("lease"))
    }

    pub fn query<T: DeserializeOwned>(&self) -> Answer<T> {
        let parsed = web::Query::<T>::from_query(self.request.query_string());
        parsed.map(web::Query::into_inner).map_err(|error| {
            invalid(format!(
                "bad query {:.200?}: {}",
                self.request.query_string(),
                crate::model::root_cause(&error)
            ))
        })
    }

    pub fn wants_stream(&self) -> bool {
        self.request
            .headers()
            .get_all(header::ACCEPT)
            .any(|value| value.to_str().is_ok_and(|types| types.contains("text/event-stream")))
    }

    pub async fn body(&self, payload: web::Payload) -> Answer<Bytes> {
        let too_large = || {
            Problem::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                "body_too_large",
                "this body has at most 16 MiB; upload large data as a file",
            )
        };
        let declared = self
            .request
            .headers()
            .get(header::CONTENT_LENGTH)
            .and_then(|length| length.to_str().ok()?.parse::<u64>().ok());
        let (mut body, mut slot) = (BytesMut::new(), None);
        let mut payload = std::pin::pin!(unless_stalled(payload));
        let mut fits = declared.is_none_or(|length| length <= MAX_JSON as u64);
        while fits
            && let Some(chunk) = payload
                .try_next()
                .await
                .map_err(|error| invalid(format!("the body was cut short: {error}")))?
        {
            body.extend_from_slice(&chunk);
            if body.len() > SMALL_BODY && slot.is_none() {
                slot = Some(self.state.transfers.take(&self.grant, Transfer::Body).await?);
            }
            fits = body.len() <= MAX_JSON;
        }
        if fits { Ok(body.freeze()) } else { Err(too_large()) }
    }

    pub async fn json<T: DeserializeOwned>(&self, payload: web::Payload) -> Answer<T> {
        parse_json(&self.body(payload).await?)
    }
}

/// No body is the same as `{}`.
pub fn parse_json<T: DeserializeOwned>(body: &[u8]) -> Answer<T> {
    let body = match body.trim_ascii() {
        [] => b"{}",
        body @ [b'{', ..] => body,
        _ => return Err(invalid("the body must be a JSON object")),
    };
    let bad = |error: &dyn std::fmt::Display| {
        invalid(format!("bad JSON body: {:.500}", crate::model::printable(&error.to_string())))
    };
    let mut parser = serde_json::Deserializer::from_slice(body);
    let value = serde_path_to_error::deserialize(&mut parser).map_err(|error| bad(&error))?;
    parser.end().map(|()| value).map_err(|error| bad(&error))
}

pub fn millis(field: &str, value: Option<u64>, least: u64) -> Answer<Option<Duration>> {
    match value {
        Some(millis) if !(least..=MAX_MILLIS).contains(&millis) => Err(invalid(format!(
            "`{field}` must be between {least} and {MAX_MILLIS}, which is a day"
        ))),
        _ => Ok(value.map(Duration::from_millis)),
    }
}

/// A body that is cut short ends in an error, never in a shorter file.
pub fn upload(payload: web::Payload) -> impl Stream<Item = std::io::Result<Bytes>> {
    payload.map_err(|error| std::io::Error::other(error.to_string()))
}

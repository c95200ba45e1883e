//! Reads an authenticated request's query and body strictly, and names what is wrong with them.

use std::future::{Ready, ready};

use actix_web::dev::Payload;
use actix_web::error::PayloadError;
use actix_web::http::{StatusCode, header};
use actix_web::{FromRequest, HttpMessage, HttpRequest, web};
use bytes::{Bytes, BytesMut};
use futures_util::{Stream, TryStreamExt};
use serde::de::DeserializeOwned;

use super::shares::Slot;
use super::transfers::unless_stalled;
use super::{Answer, Caller, Resource, invalid};
use crate::model::{Error, root_cause};
use crate::server::problem::Problem;

pub const MAX_JSON: usize = 16 << 20;
/// A larger body counts against its tenant's share.
const SMALL_BODY: usize = 64 << 10;

/// An HTTP request and its caller.
pub struct Request {
    pub caller: Caller,
    pub http: HttpRequest,
}

impl std::ops::Deref for Request {
    type Target = Caller;

    fn deref(&self) -> &Caller {
        &self.caller
    }
}

impl FromRequest for Request {
    type Error = Problem;
    type Future = Ready<Answer<Self>>;

    fn from_request(http: &HttpRequest, _: &mut Payload) -> Self::Future {
        let missing = || Error::Internal("a route is outside the authentication".into()).into();
        let caller = http.extensions().get::<Caller>().cloned();
        ready(caller.map(|caller| Self { caller, http: http.clone() }).ok_or_else(missing))
    }
}

impl Request {
    pub fn query<T: DeserializeOwned>(&self) -> Answer<T> {
        let text = self.http.query_string();
        let bad = |error| invalid(format!("bad query {text:.200?}: {}", root_cause(&error)));
        web::Query::from_query(text).map(web::Query::into_inner).map_err(bad)
    }

    /// A query in which a parameter may be given several times.
    pub fn query_with_lists<T: DeserializeOwned>(&self) -> Answer<T> {
        let text = self.http.query_string();
        let bad = |error| invalid(format!("bad query {text:.200?}: {}", root_cause(&error)));
        serde_html_form::from_str(text).map_err(bad)
    }

    pub async fn body(
        &self,
        payload: impl Stream<Item = Result<Bytes, PayloadError>> + Unpin,
    ) -> Answer<Bytes> {
        let declared = self.http.headers().get(header::CONTENT_LENGTH);
        let declared = declared.and_then(|length| length.to_str().ok()?.parse::<u64>().ok());
        let cut_short = |error| invalid(format!("the body was cut short: {error}"));
        let (mut body, mut arriving) = (BytesMut::new(), None);
        let mut payload = std::pin::pin!(unless_stalled(payload));
        let mut fits = declared.is_none_or(|length| length <= MAX_JSON as u64);
        while fits && let Some(chunk) = payload.try_next().await.map_err(cut_short)? {
            body.extend_from_slice(&chunk);
            if body.len() > SMALL_BODY && arriving.is_none() {
                arriving = Some(self.take(Resource::Body, 1).await?);
            }
            fits = body.len() <= MAX_JSON;
        }
        if !fits {
            let detail = "this body has at most 16 MiB; upload large data as a file";
            return Err(Problem::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", detail));
        }
        // It counts until the request ends, and only once if forwarding has read it already.
        if arriving.is_some() && !self.http.extensions().contains::<Slot>() {
            let memory = self.take(Resource::Memory, (body.len() >> 10) as u32).await?;
            self.http.extensions_mut().insert(memory);
        }
        Ok(body.freeze())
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

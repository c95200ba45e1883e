//! Reads what a REST request names in its path and its headers.

use std::time::Duration;

use actix_web::http::header;
use actix_web::web;
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use holdover_actors::Scope;

use crate::api::Sandbox;
use crate::model::SnapshotRef;
use crate::server::sessions::{Answer, Request, invalid, relay};

/// The longest wait, time limit or lease that a request may ask for: a day.
const MAX_MILLIS: u64 = 86_400_000;

impl Request {
    /// One segment of the path, decoded.
    pub(super) fn segment(&self, name: &str) -> String {
        // The router has decoded all but `%`, `/` and `+`, so nothing is decoded twice.
        let text = self.http.match_info().query(name);
        percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned()
    }

    pub(super) fn scope(&self) -> Answer<Scope> {
        self.named_scope(&self.segment("scope"))
    }

    /// The scope, for a call that may start its sandbox and names no template.
    pub(super) async fn runnable_scope(&self) -> Answer<Scope> {
        let scope = self.scope()?;
        self.template_for(&scope, None).await.map(|_| scope)
    }

    pub(super) fn snapshot(&self) -> Answer<SnapshotRef> {
        Ok(self.segment("snapshot").parse()?)
    }

    /// The id of the lease or the hold that the path names.
    pub(super) fn handle_id(&self) -> String {
        self.segment("lease") + &self.segment("hold")
    }

    /// The sandbox of the lease or the hold in the path.
    pub(super) fn sandbox(&self) -> Answer<Sandbox> {
        Ok(match self.http.match_info().get("hold") {
            Some(id) => Sandbox::clone(&*self.hold(id)?),
            None => Sandbox::clone(&*self.lease(&self.segment("lease"))?),
        })
    }

    pub(super) fn wants_stream(&self) -> bool {
        let mut accepted = self.http.headers().get_all(header::ACCEPT);
        accepted.any(|value| value.to_str().is_ok_and(|types| types.contains("text/event-stream")))
    }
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
    payload.map_err(relay::broken)
}

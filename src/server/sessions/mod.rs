//! What every protocol needs: who is calling, the ids of leases, idempotency, each tenant's share of
//! the server, one-request turns, and the replica that owns a scope. It knows no protocol's routes.

mod access;
mod auth;
mod body;
#[cfg(feature = "postgres")]
mod drain;
#[cfg(feature = "postgres")]
pub mod forward;
pub mod idempotency;
pub mod ids;
pub mod relay;
mod request;
mod shares;
mod tables;
pub mod transfers;
pub mod turn;

use std::sync::Arc;

use actix_web::HttpRequest;
use actix_web::http::StatusCode;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::problem::Problem;
use crate::api::Holdover;
use crate::model::Error;
use crate::support::in_use::InUse;
pub use access::Access;
pub use auth::{Revocation, Tokens};
pub use body::{cut_off, drain_unread, keep_until_sent, until};
#[cfg(feature = "mcp")]
pub use request::MAX_JSON;
pub use request::{Request, parse_json};
pub use shares::Resource;
#[cfg(feature = "e2b")]
pub use shares::Slot;

pub type Answer<T = actix_web::HttpResponse> = Result<T, Problem>;
type Authenticate = dyn Fn(&HttpRequest) -> actix_web::Result<Access> + Send + Sync;

/// The state that all of a server's workers and protocols share.
pub struct Sessions {
    pub holdover: Holdover,
    authenticate: Box<Authenticate>,
    ids: ids::Ids,
    keys: idempotency::Keys,
    shares: shares::Shares,
    /// For each preview that has visitors, what is cancelled when it ends, and the task that does so.
    pub links: InUse<String, (CancellationToken, AbortOnDropHandle<()>)>,
    #[cfg(feature = "postgres")]
    pub drain: drain::Drain,
}

impl Sessions {
    pub fn new(holdover: Holdover, authenticate: Box<Authenticate>) -> Self {
        Self {
            ids: ids::Ids::new(&holdover),
            holdover,
            authenticate,
            keys: Default::default(),
            shares: Default::default(),
            links: Default::default(),
            #[cfg(feature = "postgres")]
            drain: Default::default(),
        }
    }
}

/// Somebody who has been authenticated. Protocols reach scopes, templates and ids only through it.
#[derive(Clone)]
pub struct Caller {
    sessions: Arc<Sessions>,
    pub grant: Arc<access::Grant>,
    /// Whether another replica authenticated the caller, and passed the request on.
    pub is_forwarded: bool,
    traceparent: Option<Arc<str>>,
}

impl Caller {
    pub fn holdover(&self) -> &Holdover {
        &self.sessions.holdover
    }
}

pub fn invalid(detail: impl Into<String>) -> Problem {
    Error::InvalidRequest(detail.into()).into()
}

pub fn denied(detail: impl Into<String>) -> Problem {
    Problem::new(StatusCode::FORBIDDEN, "permission_denied", detail)
}

//! The HTTP API: to mount in your own actix-web app with [`Api`], or to run with [`serve`].
//!
//! ```no_run
//! use actix_web::{App, HttpRequest, error};
//! use holdover::Holdover;
//! use holdover::http::{Access, Api};
//!
//! fn access_of(request: &HttpRequest) -> actix_web::Result<Access> {
//!     // Check the caller however your app does.
//!     # let customer_of = |_| Some("acme");
//!     let customer = customer_of(request).ok_or_else(|| error::ErrorUnauthorized("sign in"))?;
//!     Ok(Access::tenant(format!("customer:{customer}")))
//! }
//!
//! # fn app(holdover: Holdover) {
//! // Once, outside the closure that builds each worker's app: the workers share its leases.
//! let api = Api::new(holdover, access_of);
//! let app = App::new().service(api.mount("/sandboxes"));
//! # }
//! ```

mod access;
mod auth;
mod body;
#[cfg(feature = "postgres")]
mod drain;
mod extract;
#[cfg(feature = "postgres")]
mod forward;
mod handlers;
mod idempotency;
mod ids;
mod openapi;
mod relay;
mod routes;
mod server;
mod socket;
mod sse;
mod transfers;
pub(crate) mod wire;

use std::sync::Arc;

use actix_web::dev::HttpServiceFactory;
use actix_web::middleware::from_fn;
use actix_web::{HttpRequest, web};

use crate::api::Holdover;
pub use access::Access;
pub use auth::Tokens;
pub use server::serve;

/// On the answer of a closing replica that did nothing with the request.
const UNSTARTED: &str = "holdover-unstarted";

type Authenticate = dyn Fn(&HttpRequest) -> actix_web::Result<Access> + Send + Sync;

/// What the API's handlers share, across workers.
struct State {
    holdover: Holdover,
    authenticate: Box<Authenticate>,
    ids: ids::Ids,
    idempotency: idempotency::Keys,
    transfers: transfers::Slots,
    #[cfg(feature = "postgres")]
    drain: drain::Drain,
    #[cfg(feature = "mcp")]
    mcp_calls: handlers::mcp::Calls,
    health: handlers::operations::HealthCheck,
}

/// The HTTP API of one [`Holdover`]. Clones share their leases and holds.
#[derive(Clone)]
pub struct Api {
    state: Arc<State>,
    has_ports: bool,
}

impl Api {
    /// `authenticate` runs for every request but `/healthz`, and says what the caller may reach.
    /// Its error is the response.
    pub fn new(
        holdover: Holdover,
        authenticate: impl Fn(&HttpRequest) -> actix_web::Result<Access> + Send + Sync + 'static,
    ) -> Self {
        let ids = ids::Ids::new(&holdover);
        let state = Arc::new(State {
            holdover,
            authenticate: Box::new(authenticate),
            ids,
            idempotency: Default::default(),
            transfers: Default::default(),
            #[cfg(feature = "postgres")]
            drain: Default::default(),
            #[cfg(feature = "mcp")]
            mcp_calls: Default::default(),
            health: Default::default(),
        });
        Self { state, has_ports: false }
    }

    /// The API with bearer tokens as its authentication.
    pub fn with_tokens(holdover: Holdover, tokens: Tokens) -> Self {
        Self::new(holdover, move |request| Ok(tokens.access_of(request)?))
    }

    /// Adds the proxy and the tunnels to sandboxes' ports. The proxy serves sandboxes' pages from
    /// your app's origin, confined by a Content-Security-Policy, so it is left out unless asked for.
    #[must_use]
    pub fn with_ports(self) -> Self {
        Self { has_ports: true, ..self }
    }

    /// Every route, under `path`.
    pub fn mount(&self, path: &str) -> impl HttpServiceFactory + use<> {
        let guarded = routes::register(web::scope(""));
        let guarded = if self.has_ports { routes::register_ports(guarded) } else { guarded };
        let guarded = guarded.wrap(from_fn(auth::guard));
        web::scope(path)
            .app_data(web::Data::from(self.state.clone()))
            .service(routes::open())
            .service(guarded)
    }

    /// The OpenAPI document.
    pub fn openapi() -> serde_json::Value {
        openapi::document("/")
    }
}

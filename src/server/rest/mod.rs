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

mod extract;
mod guard;
mod handlers;
mod openapi;
mod routes;
mod server;
mod socket;
mod sse;
pub(crate) mod wire;

use actix_web::dev::HttpServiceFactory;
use actix_web::guard::GuardContext;
use actix_web::middleware::from_fn;
use actix_web::{HttpRequest, web};

use super::sessions::{Resource, Sessions, drain_unread, transfers};
use crate::api::Holdover;

pub use super::sessions::{Access, Tokens};
pub use server::serve;

/// The HTTP API of one [`Holdover`]. Clones share their leases and holds.
#[derive(Clone)]
pub struct Api {
    pub(crate) sessions: web::Data<Sessions>,
    health: web::Data<handlers::operations::HealthCheck>,
    #[cfg(feature = "mcp")]
    mcp_calls: web::Data<super::mcp::http::Calls>,
    controls: web::Data<handlers::oversight::Controls>,
    #[cfg(feature = "e2b")]
    e2b: Option<std::sync::Arc<super::e2b::Sandboxes>>,
    has_ports: bool,
}

impl Api {
    /// `authenticate` runs for every request but `/healthz`, and says what the caller may reach.
    /// Its error is the response.
    pub fn new(
        holdover: Holdover,
        authenticate: impl Fn(&HttpRequest) -> actix_web::Result<Access> + Send + Sync + 'static,
    ) -> Self {
        Self {
            sessions: web::Data::new(Sessions::new(holdover, Box::new(authenticate))),
            health: Default::default(),
            #[cfg(feature = "mcp")]
            mcp_calls: Default::default(),
            controls: Default::default(),
            #[cfg(feature = "e2b")]
            e2b: None,
            has_ports: false,
        }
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

    /// Has `POST /v1/reload` call this, which reads the settings again and gives them to
    /// [`Holdover::reload`] and [`Tokens::replace`].
    #[must_use]
    pub fn with_reload<F>(self, reload: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = crate::model::Result<crate::model::Reloaded>> + Send + 'static,
    {
        *crate::support::runtime::lock(&self.controls.reload) =
            Some(std::sync::Arc::new(move || Box::pin(reload())));
        self
    }

    /// Begins to keep the deadlines of E2B's sandboxes, whose routes [`Self::e2b`] and [`serve`] then have.
    #[cfg(feature = "e2b")]
    pub async fn with_e2b(self) -> crate::model::Result<Self> {
        Ok(Self {
            e2b: Some(super::e2b::Sandboxes::start(self.sessions.holdover.clone()).await?),
            ..self
        })
    }

    /// Serves E2B's protocol, after [`Self::with_e2b`]. Register it at the root of your app, first of
    /// all. Your authentication sees an API key as a bearer token.
    #[cfg(feature = "e2b")]
    pub fn e2b(&self) -> impl HttpServiceFactory + use<> {
        super::e2b::service(self.sessions.clone(), self.e2b.clone())
    }

    /// Serves previews. Register it at the root of your app, before every other service, since a
    /// preview's paths are all its sandbox's. Without this, none can be made.
    pub fn previews(&self) -> impl HttpServiceFactory + use<> {
        self.controls.serves_previews.store(true, std::sync::atomic::Ordering::SeqCst);
        super::previews::service(self.sessions.clone())
    }

    /// Every route, and the page, under `path`.
    pub fn mount(&self, path: &str) -> impl HttpServiceFactory + use<> {
        let guarded = web::scope("");
        #[cfg(feature = "mcp")]
        let guarded = guarded.service(super::mcp::http::endpoint(self.mcp_calls.clone()));
        let guarded = routes::register(guarded);
        let guarded = if self.has_ports { routes::register_ports(guarded) } else { guarded };
        let counted = from_fn(|request, next| transfers::limit(Resource::Request, request, next));
        let holdover = self.sessions.holdover.clone();
        let is_no_preview = move |request: &GuardContext| {
            super::previews::name_in(&holdover, request.head()).is_none()
        };
        web::scope(path)
            .guard(actix_web::guard::fn_guard(is_no_preview))
            .app_data(self.controls.clone())
            .app_data(self.sessions.clone())
            .app_data(self.health.clone())
            .service(routes::open())
            .service(super::ui::service())
            .service(guarded.wrap(counted).wrap(from_fn(guard::guard)))
            .wrap(from_fn(drain_unread))
    }

    /// The OpenAPI document.
    pub fn openapi() -> serde_json::Value {
        openapi::document("/")
    }
}

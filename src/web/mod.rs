//! Gives an actix-web handler its user's sandbox.
//!
//! ```no_run
//! use actix_web::{App, HttpRequest, error, web};
//! use holdover::web::{LazyLease, Sandboxes};
//! use holdover::{Holdover, Scope};
//!
//! fn scope_of(request: &HttpRequest) -> actix_web::Result<Scope> {
//!     let user = request.match_info().get("user").ok_or_else(|| error::ErrorBadRequest("no user"))?;
//!     Ok(Scope::user(user))
//! }
//!
//! async fn answer(lease: LazyLease) -> Result<Vec<u8>, holdover::Error> {
//!     Ok(lease.get().await?.exec("ls").await?.stdout)
//! }
//!
//! # fn app(holdover: Holdover) {
//! let app = App::new()
//!     .wrap(Sandboxes::new(holdover, scope_of))
//!     .route("/{user}/files", web::get().to(answer));
//! # }
//! ```
//!
//! Build the server with `h1_allow_half_closed(false)`. Without it actix-web does not drop a handler
//! whose client has gone, which then keeps its place in the queue or its lease until it returns.
//! Give it [`close_on_signal`] too, so that its workers outlast the holds that they have.

mod lazy_lease;
mod middleware;

mod shutdown;

pub use crate::server::problem::Problem;
pub use lazy_lease::LazyLease;
pub use middleware::{ReleasingBody, Sandboxes, SandboxesService};
pub use shutdown::close_on_signal;

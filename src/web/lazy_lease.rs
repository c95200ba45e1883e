//! The extractor that gives a handler its lease, on first use.

use std::future::{Ready, ready};
use std::rc::Rc;

use actix_web::dev::Payload;
use actix_web::{FromRequest, HttpMessage, HttpRequest};
use holdover_actors::{Ending, Scope};
use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;

use super::Sandboxes;
use crate::api::{Acquire, Lease};
use crate::model::{Error, Result};

/// One request's lease, if it has taken one.
pub(super) struct Slot {
    sandboxes: Sandboxes,
    lease: OnceCell<Lease>,
    over: CancellationToken,
}

impl Slot {
    pub fn new(sandboxes: Sandboxes) -> Rc<Self> {
        Rc::new(Self { sandboxes, lease: OnceCell::new(), over: CancellationToken::new() })
    }

    /// Releases the lease, even if some task still has a [`LazyLease`].
    pub fn end(&self) {
        self.over.cancel();
        self.lease.get().map(Lease::release);
    }
}

/// The request's lease, which is taken on first use and released when the response body ends.
///
/// Move a clone into a streamed body to use the sandbox while streaming. For work that outlives the
/// response, take a [`hold`](crate::Sandbox::hold) or use [`spawn`](crate::Sandbox::spawn).
#[derive(Clone)]
pub struct LazyLease {
    slot: Rc<Slot>,
    scope: Scope,
}

impl LazyLease {
    /// The scope that the middleware's function gave for this request.
    pub fn scope(&self) -> &Scope {
        &self.scope
    }

    /// The lease. The first call waits for the scope's turn, and starts its sandbox.
    pub async fn get(&self) -> Result<&Lease> {
        self.get_with(|acquire| acquire).await
    }

    /// Like [`Self::get`], with options such as a template. They count only on the first call.
    pub async fn get_with(&self, options: impl FnOnce(Acquire) -> Acquire) -> Result<&Lease> {
        let Slot { sandboxes, lease, over } = &*self.slot;
        let acquire = lease.get_or_try_init(|| {
            options(sandboxes.holdover.acquire(self.scope.clone())).into_future()
        });
        tokio::select! {
            biased;
            () = over.cancelled() => Err(Error::LeaseEnded(Ending::Released)),
            acquired = acquire => acquired,
        }
    }
}

impl FromRequest for LazyLease {
    type Error = actix_web::Error;
    type Future = Ready<actix_web::Result<Self>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        let slot = request.extensions().get::<Rc<Slot>>().cloned();
        let missing = || {
            Error::settings(
                "a handler asks for a LazyLease; wrap its app in holdover::web::Sandboxes",
            )
            .into()
        };
        ready(
            slot.ok_or_else(missing)
                .and_then(|slot| Ok(Self { scope: (slot.sandboxes.scope_of)(request)?, slot })),
        )
    }
}

//! The extractor that gives a handler its lease, on first use.

use std::cell::OnceCell;
use std::future::{Ready, ready};
use std::rc::Rc;

use actix_web::dev::Payload;
use actix_web::{FromRequest, HttpMessage, HttpRequest};
use holdover_actors::{Ending, Scope};
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use super::Sandboxes;
use crate::api::{Acquire, Lease, Release};
use crate::model::{Error, Result};

/// A request keeps each lease that it has lent out, so their number is bounded.
const MAX_LEASES: usize = 256;

/// One request's leases, of which only the last can be live.
pub(super) struct Slot {
    sandboxes: Sandboxes,
    first: OnceCell<Taken>,
    /// How the first was asked for.
    options: OnceCell<Acquire>,
    /// The last one's save, until the handler has been told how that went. It is locked while a
    /// lease is being taken.
    unreported: Mutex<Option<Release>>,
    over: CancellationToken,
}

struct Taken {
    lease: Lease,
    next: OnceCell<Box<Taken>>,
}

impl Slot {
    pub fn new(sandboxes: Sandboxes) -> Rc<Self> {
        Rc::new(Self {
            sandboxes,
            first: OnceCell::new(),
            options: OnceCell::new(),
            unreported: Mutex::default(),
            over: CancellationToken::new(),
        })
    }

    fn taken(&self) -> impl Iterator<Item = &Taken> {
        std::iter::successors(self.first.get(), |taken| taken.next.get().map(Box::as_ref))
    }

    fn release(&self) {
        self.taken().last().map(|last| last.lease.release());
    }

    /// Releases the lease, even if some task still has a [`LazyLease`].
    pub fn end(&self) {
        self.over.cancel();
        self.release();
    }

    async fn live_lease(&self, first_acquire: impl FnOnce() -> Acquire) -> Result<&Lease> {
        let mut unreported = self.unreported.lock().await;
        let last = self.taken().last();
        if let Some(Taken { lease, .. }) = last {
            // Renewing also keeps it from expiring just after it is handed out.
            match lease.renew().await {
                Ok(()) => return Ok(lease),
                Err(error @ Error::Exhausted(_)) => return Err(error),
                Err(_) => drop(lease.release()),
            }
        }
        if let Some(save) = unreported.clone() {
            let saved = save.await;
            *unreported = None;
            match saved {
                Ok(_) | Err(Error::LeaseEnded(Ending::Discarded)) => {}
                Err(error) => return Err(error),
            }
        }
        if self.taken().count() == MAX_LEASES {
            let advice =
                format!("`get()` takes at most {MAX_LEASES} leases in one request; use `turn()`");
            return Err(Error::InvalidRequest(advice));
        }
        let acquire = self.options.get().cloned().unwrap_or_else(first_acquire);
        let lease = acquire.clone().await?;
        self.options.get_or_init(|| acquire);
        *unreported = Some(lease.outcome());
        let taken = Taken { lease, next: OnceCell::new() };
        Ok(match last {
            Some(last) => &last.next.get_or_init(|| taken.into()).lease,
            None => &self.first.get_or_init(|| taken).lease,
        })
    }
}

/// The request's lease, which is taken on first use and released when the response body ends.
///
/// Move a clone into a streamed body to use the sandbox while streaming. For work that outlives the
/// response, take a [`hold`](crate::Sandbox::hold) or use [`spawn`](crate::Sandbox::spawn). On a
/// WebSocket, take a [`turn`](Self::turn) for each message.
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

    /// A lease that is live. The first call waits for the scope's turn, and starts its sandbox.
    ///
    /// If that lease has ended since, as by expiry, another is taken once it has been saved. If it
    /// could not be saved, this fails once with the reason, so that no lost write goes unnoticed.
    pub async fn get(&self) -> Result<&Lease> {
        self.get_with(|acquire| acquire).await
    }

    /// Like [`Self::get`], with options such as a template. Those of the request's first lease
    /// count for all that follow it.
    pub async fn get_with(&self, options: impl FnOnce(Acquire) -> Acquire) -> Result<&Lease> {
        tokio::select! {
            biased;
            () = self.slot.over.cancelled() => Err(Error::LeaseEnded(Ending::Released)),
            lease = self.slot.live_lease(|| options(self.acquire())) => lease,
        }
    }

    /// A lease of its own, for one message of a WebSocket or another long response. Await it, or set
    /// options first. Dropping that lease saves it, and lets the user's other requests in.
    ///
    /// It releases any lease from [`Self::get`], which it would otherwise wait for, and starts from
    /// that one's options. It also works
    /// after the client has gone, so that a last message can be dealt with.
    pub fn turn(&self) -> Acquire {
        self.slot.release();
        self.slot.options.get().cloned().unwrap_or_else(|| self.acquire())
    }

    fn acquire(&self) -> Acquire {
        self.slot.sandboxes.holdover.acquire(self.scope.clone())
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

//! Ties a request's lease to the life of its response body.

use std::future::{Ready, ready};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{self, Context, Poll};

use actix_web::body::{BodySize, BoxBody, MessageBody};
use actix_web::dev::{Service, ServiceRequest, ServiceResponse, Transform, forward_ready};
use actix_web::{HttpMessage, HttpRequest};
use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use holdover_actors::Scope;

use super::lazy_lease::Slot;
use crate::api::Holdover;

type ScopeOf = dyn Fn(&HttpRequest) -> actix_web::Result<Scope> + Send + Sync;

/// The middleware that lets handlers take a [`LazyLease`](super::LazyLease).
#[derive(Clone)]
pub struct Sandboxes {
    pub(super) holdover: Holdover,
    pub(super) scope_of: Arc<ScopeOf>,
}

impl Sandboxes {
    /// `scope_of` says whose sandbox a request gets. It runs after routing and after your other
    /// middleware, and only for a handler that asks for a lease. Its error is the response.
    pub fn new(
        holdover: Holdover,
        scope_of: impl Fn(&HttpRequest) -> actix_web::Result<Scope> + Send + Sync + 'static,
    ) -> Self {
        Self { holdover, scope_of: Arc::new(scope_of) }
    }
}

impl<S, B> Transform<S, ServiceRequest> for Sandboxes
where
    S: Service<
            ServiceRequest,
            Response = ServiceResponse<B>,
            Error = actix_web::Error,
            Future: 'static,
        >,
    B: MessageBody + 'static,
{
    type Response = ServiceResponse<ReleasingBody>;
    type Error = actix_web::Error;
    type Transform = SandboxesService<S>;
    type InitError = ();
    type Future = Ready<Result<SandboxesService<S>, ()>>;

    fn new_transform(&self, service: S) -> Self::Future {
        ready(Ok(SandboxesService { service, sandboxes: self.clone() }))
    }
}

/// The service that [`Sandboxes`] makes.
pub struct SandboxesService<S> {
    service: S,
    sandboxes: Sandboxes,
}

impl<S, B> Service<ServiceRequest> for SandboxesService<S>
where
    S: Service<
            ServiceRequest,
            Response = ServiceResponse<B>,
            Error = actix_web::Error,
            Future: 'static,
        >,
    B: MessageBody + 'static,
{
    type Response = ServiceResponse<ReleasingBody>;
    type Error = actix_web::Error;
    type Future = LocalBoxFuture<'static, actix_web::Result<Self::Response>>;

    forward_ready!(service);

    fn call(&self, request: ServiceRequest) -> Self::Future {
        let slot = Slot::new(self.sandboxes.clone());
        request.extensions_mut().insert(slot.clone());
        let (guard, response) = (EndOnDrop(slot), self.service.call(request));
        Box::pin(async move {
            Ok(response.await?.map_body(|_, body| ReleasingBody { body: body.boxed(), guard }))
        })
    }
}

struct EndOnDrop(Rc<Slot>);

impl Drop for EndOnDrop {
    fn drop(&mut self) {
        self.0.end();
    }
}

/// A response body that releases the request's lease when it ends or is dropped.
pub struct ReleasingBody {
    body: BoxBody,
    guard: EndOnDrop,
}

impl MessageBody for ReleasingBody {
    type Error = Box<dyn std::error::Error>;

    fn size(&self) -> BodySize {
        self.body.size()
    }

    fn poll_next(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Bytes, Self::Error>>> {
        let next = task::ready!(Pin::new(&mut self.body).poll_next(context));
        if !matches!(next, Some(Ok(_))) {
            self.guard.0.end();
        }
        Poll::Ready(next)
    }
}

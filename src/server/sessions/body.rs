//! Ties things to the life of a request and of its response.

use std::cell::RefCell;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use actix_web::body::{BodySize, BoxBody, MessageBody};
use actix_web::dev::{Payload, ServiceRequest, ServiceResponse};
use actix_web::error::PayloadError;
use actix_web::http::header;
use actix_web::middleware::Next;
use actix_web::{HttpMessage, HttpResponse};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

/// A body of fewer bytes is not worth a task to watch it.
const SENT_AT_ONCE: u64 = 4096;

/// Middleware for every route that takes a body. actix-web reads the rest of a chunked one that a
/// handler has dropped, but is not woken for that if the handler was holding it back. Its client
/// would then wait for ever.
pub async fn drain_unread(
    mut request: ServiceRequest,
    next: Next<impl MessageBody>,
) -> actix_web::Result<ServiceResponse<impl MessageBody>> {
    if request.headers().contains_key(header::TRANSFER_ENCODING) {
        let waker = std::future::poll_fn(|context| Poll::Ready(context.waker().clone())).await;
        let connection = WakeOnDrop(waker);
        let payload = request.take_payload().inspect(move |_| {
            let _goes_with_the_body = &connection;
        });
        request.set_payload(Payload::Stream { payload: Box::pin(payload) });
    }
    next.call(request).await
}

struct WakeOnDrop(Waker);

impl Drop for WakeOnDrop {
    fn drop(&mut self) {
        self.0.wake_by_ref();
    }
}

/// Drops `kept` when all of the response has been sent, or its client has gone.
pub fn keep_until_sent(response: HttpResponse, kept: impl Unpin + 'static) -> HttpResponse {
    response.map_body(|_, body| BoxBody::new(Keeping { body, _kept: kept }))
}

struct Keeping<T> {
    body: BoxBody,
    _kept: T,
}

impl<T: Unpin> MessageBody for Keeping<T> {
    type Error = Box<dyn std::error::Error>;

    fn size(&self) -> BodySize {
        self.body.size()
    }

    fn poll_next(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Bytes, Self::Error>>> {
        Pin::new(&mut self.body).poll_next(context)
    }
}

/// Serves a request until `cut` is cancelled. Then its body and its handler fail, so that neither
/// looks whole. It gives `None` if there was no response by then. [`until`] does the same for that.
pub async fn cut_off<T>(
    cut: &CancellationToken,
    payload: Payload,
    serve: impl AsyncFnOnce(Payload) -> T,
) -> Option<T> {
    let token = cut.clone();
    let failure =
        stream::once(
            async move { token.is_cancelled().then_some(Err(PayloadError::Incomplete(None))) },
        );
    let payload: Payload = match payload {
        Payload::None => Payload::None,
        payload => {
            let until_cut = payload.take_until(cut.clone().cancelled_owned());
            Payload::Stream {
                payload: Box::pin(until_cut.chain(failure.filter_map(std::future::ready))),
            }
        }
    };
    cut.run_until_cancelled(serve(payload)).await
}

/// Fails a response's body when `cut` is cancelled, and drops all that it keeps.
pub fn until(cut: &CancellationToken, response: HttpResponse) -> HttpResponse {
    response.map_body(|_, body| {
        let size = body.size();
        if matches!(size, BodySize::None | BodySize::Sized(..SENT_AT_ONCE)) {
            return body;
        }
        let (cut, open) = (cut.clone(), Rc::new(RefCell::new((Some(body), Waker::noop().clone()))));
        // The server does not poll a body while its client takes nothing.
        let watched = open.clone();
        let watch = async move {
            cut.cancelled().await;
            let (body, reader) = &mut *watched.borrow_mut();
            *body = None;
            reader.wake_by_ref();
        };
        BoxBody::new(Cuttable {
            size,
            open,
            _watcher: AbortOnDropHandle::new(actix_web::rt::spawn(watch)),
        })
    })
}

struct Cuttable {
    size: BodySize,
    open: Rc<RefCell<(Option<BoxBody>, Waker)>>,
    _watcher: AbortOnDropHandle<()>,
}

impl MessageBody for Cuttable {
    type Error = Box<dyn std::error::Error>;

    fn size(&self) -> BodySize {
        self.size
    }

    fn poll_next(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Bytes, Self::Error>>> {
        let (Some(body), reader) = &mut *self.open.borrow_mut() else {
            return Poll::Ready(Some(Err("its token, its link or its sandbox has ended".into())));
        };
        reader.clone_from(context.waker());
        Pin::new(body).poll_next(context)
    }
}

//! Ties things to the life of a request and of its response.

use std::cell::RefCell;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use actix_web::HttpResponse;
use actix_web::body::{BodySize, BoxBody, MessageBody};
use actix_web::dev::Payload;
use actix_web::error::PayloadError;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

/// A body of fewer bytes is not worth a task to watch it.
const SENT_AT_ONCE: u64 = 4096;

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

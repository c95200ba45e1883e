//! Keeps a request's slot for as long as the request lasts, and ends a transfer whose client has
//! stopped, since it would keep its buffers and its thread for ever.

use std::cell::RefCell;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use actix_web::body::{BodySize, BoxBody, MessageBody};
use actix_web::dev::{Payload, ServiceRequest, ServiceResponse};
use actix_web::error::PayloadError;
use actix_web::http::Method;
use actix_web::middleware::Next;
use actix_web::{HttpMessage, HttpResponse, ResponseError};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::shares::Slot;
use super::{Request, Resource, keep_until_sent};

/// How long a request's body may send nothing.
const SILENT_SENDER: Duration = Duration::from_secs(30);
/// How long a download may go unread. It is long because somebody may be paging through it.
const SILENT_READER: Duration = Duration::from_secs(600);

/// The middleware that gives each request one slot of this kind.
pub async fn limit(
    kind: Resource,
    mut request: ServiceRequest,
    next: Next<BoxBody>,
) -> actix_web::Result<ServiceResponse> {
    let caller = request.extract::<Request>().await?.caller;
    let slot = match caller.take(kind, 1).await {
        Ok(slot) => slot,
        Err(error) => {
            // actix-web closes a connection whose body is unread, but drains one that was dropped.
            // A refused client could then keep a descriptor by never ending its body.
            let refusal = keep_until_sent(error.error_response(), request.take_payload());
            return Ok(request.into_response(refusal));
        }
    };
    if kind == Resource::Request {
        let (request, response) = next.call(request).await?.into_parts();
        return Ok(ServiceResponse::new(request, keep_until_sent(response, slot)));
    } else if request.method() == Method::GET {
        let (request, response) = next.call(request).await?.into_parts();
        return Ok(ServiceResponse::new(request, unless_unread(response, slot)));
    }
    let payload = Box::pin(unless_stalled(request.take_payload()));
    request.set_payload(Payload::Stream { payload });
    next.call(request).await
}

/// A download, which keeps its slot until it ends or goes unread.
pub fn unless_unread(response: HttpResponse, slot: Slot) -> HttpResponse {
    response.map_body(|_, body| BoxBody::new(Download::new(body, slot)))
}

/// A request's body, which fails if its sender goes silent.
pub fn unless_stalled(
    body: impl Stream<Item = Result<Bytes, PayloadError>> + Unpin,
) -> impl Stream<Item = Result<Bytes, PayloadError>> {
    let next = async |body: Option<_>| {
        let mut body = body?;
        match tokio::time::timeout(SILENT_SENDER, StreamExt::next(&mut body)).await {
            Ok(chunk) => Some((chunk?, Some(body))),
            Err(_) => {
                let why = format!(
                    "nothing came for {SILENT_SENDER:?}; send the body without such pauses"
                );
                let error = std::io::Error::new(std::io::ErrorKind::TimedOut, why);
                Some((Err(PayloadError::Io(error)), None))
            }
        }
    };
    stream::unfold(Some(body), next).fuse()
}

/// A response's body that keeps its slot until it ends, or until its reader has stopped.
///
/// The server does not poll a body while the client takes nothing, so a task has to watch it.
struct Download {
    size: BodySize,
    open: Rc<RefCell<Option<Open>>>,
    _watcher: AbortOnDropHandle<()>,
}

struct Open {
    body: BoxBody,
    /// `None` while the client is waiting for the next chunk.
    unread_since: Option<Instant>,
    _slot: Slot,
}

impl Download {
    fn new(body: BoxBody, slot: Slot) -> Self {
        let size = body.size();
        let open = Open { body, unread_since: Some(Instant::now()), _slot: slot };
        let open = Rc::new(RefCell::new(Some(open)));
        let watched = open.clone();
        let watch = async move {
            let is_stalled =
                |open: &mut Open| open.unread_since.is_some_and(|at| at.elapsed() >= SILENT_READER);
            while watched.borrow_mut().take_if(is_stalled).is_none() {
                tokio::time::sleep(SILENT_READER / 10).await;
            }
        };
        Self { size, open, _watcher: AbortOnDropHandle::new(actix_web::rt::spawn(watch)) }
    }
}

impl MessageBody for Download {
    type Error = Box<dyn std::error::Error>;

    fn size(&self) -> BodySize {
        self.size
    }

    fn poll_next(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Bytes, Self::Error>>> {
        let mut open = self.open.borrow_mut();
        let Some(open) = open.as_mut() else {
            return Poll::Ready(Some(Err("the client stopped reading".into())));
        };
        let next = Pin::new(&mut open.body).poll_next(context);
        open.unread_since = next.is_ready().then(Instant::now);
        next
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::try_join_all;

    use super::*;
    use crate::server::sessions::Access;
    use crate::server::sessions::shares::Shares;

    #[tokio::test(start_paused = true)]
    async fn a_body_may_be_slow_but_not_silent() {
        let slow = stream::iter(0..5).then(async |_| {
            tokio::time::sleep(SILENT_SENDER / 2).await;
            Ok(Bytes::from_static(b"x"))
        });
        let chunks: Vec<_> =
            unless_stalled(Box::pin(slow.chain(stream::pending()))).collect().await;
        assert!(matches!(
            chunks[..],
            [Ok(_), Ok(_), Ok(_), Ok(_), Ok(_), Err(PayloadError::Io(_))]
        ));
    }

    #[tokio::test(start_paused = true)]
    async fn a_download_that_nobody_reads_gives_its_slot_back_and_never_looks_whole() {
        let (slots, Access(grant)) = (Shares::default(), Access::tenant("t"));
        let test = async {
            let settings = crate::settings::Settings::default();
            let take = || slots.take(&settings, &grant, Resource::Export, 1);
            let taken = try_join_all((0..16).map(|_| take())).await.unwrap();
            let mut unread: Vec<_> =
                taken.into_iter().map(|slot| Download::new(BoxBody::new("x"), slot)).collect();
            assert!(take().await.is_err());
            tokio::time::sleep(SILENT_READER * 2).await;
            assert!(take().await.is_ok());
            assert!(actix_web::body::to_bytes(unread.remove(0)).await.is_err());
        };
        tokio::task::LocalSet::new().run_until(test).await;
    }
}

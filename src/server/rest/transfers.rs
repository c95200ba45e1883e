//! Bounds what slow uploads and downloads can take from everybody else.
//!
//! A transfer keeps buffers, and some keep a thread, for as long as its client likes. So each needs
//! a slot, of which a caller has few, and one whose client has stopped is ended.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;

use actix_web::body::{BodySize, BoxBody, MessageBody};
use actix_web::dev::{Payload, ServiceRequest, ServiceResponse};
use actix_web::error::PayloadError;
use actix_web::http::Method;
use actix_web::middleware::Next;
use actix_web::{HttpMessage, ResponseError};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::access::Grant;
use super::body::keep_until_sent;
use super::extract::Caller;
use crate::model::{Error, Result};
use crate::support::runtime::lock;

/// How long a request's body may send nothing.
const SILENT_SENDER: Duration = Duration::from_secs(30);
/// How long a download may go unread. It is long because somebody may be paging through it.
const SILENT_READER: Duration = Duration::from_secs(600);

/// A request waits for a slot only if one has changed hands within this time. So a burst of short
/// transfers queues, and one behind stalled transfers is refused.
const TURNOVER: Duration = Duration::from_secs(2);
const MAX_WAITING: usize = 1024;

/// How many callers can have all their slots of a kind at once. With it, transfers take at most
/// half of the threads that saves need too.
const BUSY_CALLERS: usize = 16;

/// The kinds of transfer, each of which has its own slots.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Transfer {
    Import,
    Export,
    /// Any other reading of stored snapshots.
    History,
    /// A folder, into or out of a sandbox.
    Tar,
    /// A file, into or out of a sandbox.
    File,
    /// A large body that is gathered in memory.
    Body,
}

impl Transfer {
    fn per_caller(self) -> usize {
        if self == Self::File { 64 } else { 16 }
    }

    fn refusal(self, whose: &str, most: usize) -> Error {
        let what = match self {
            Self::Import => "imports",
            Self::Export => "exports",
            Self::History => "reads of snapshots",
            Self::Tar => "transfers of folders",
            Self::File => "transfers of files",
            Self::Body => "uploads of large requests",
        };
        Error::Exhausted(format!(
            "{whose} may have {most} {what} at once; try again when one has ended"
        ))
    }
}

/// A tenant, or those of its users who are held to the same scopes.
type Holder = (String, Option<BTreeSet<String>>);

/// The slots of each holder, and under `None` those of the whole server.
#[derive(Default)]
pub struct Slots(Mutex<HashMap<PoolKey, Arc<Pool>>>);

type PoolKey = (Option<Holder>, Transfer);

struct Pool {
    free: Arc<Semaphore>,
    waiting: Semaphore,
    last_taken: Mutex<Instant>,
}

/// The right to one transfer, until it is dropped.
pub struct Slot {
    _places: [(OwnedSemaphorePermit, Arc<Pool>); 2],
}

impl Slots {
    pub(super) async fn take(&self, grant: &Grant, kind: Transfer) -> Result<Slot> {
        let holder = (grant.tenant.clone(), grant.scopes.clone());
        let (own, all) = (kind.per_caller(), kind.per_caller() * BUSY_CALLERS);
        let callers = self.pool((Some(holder), kind), own).take().await;
        let callers = callers.ok_or_else(|| kind.refusal("a tenant", own))?;
        let servers = self.pool((None, kind), all).take().await;
        Ok(Slot { _places: [callers, servers.ok_or_else(|| kind.refusal("the server", all))?] })
    }

    fn pool(&self, key: PoolKey, size: usize) -> Arc<Pool> {
        let mut pools = lock(&self.0);
        if pools.len() == pools.capacity() {
            pools.retain(|_, pool| Arc::strong_count(pool) > 1);
        }
        let new = || Pool {
            free: Arc::new(Semaphore::new(size)),
            waiting: Semaphore::new(MAX_WAITING),
            last_taken: Mutex::new(Instant::now()),
        };
        pools.entry(key).or_insert_with(|| Arc::new(new())).clone()
    }
}

impl Pool {
    async fn take(self: Arc<Self>) -> Option<(OwnedSemaphorePermit, Arc<Self>)> {
        let waiting = self.waiting.try_acquire().ok()?;
        let mut next = std::pin::pin!(self.free.clone().acquire_owned());
        let permit = loop {
            let last_taken = *lock(&self.last_taken);
            match tokio::time::timeout_at(last_taken + TURNOVER, &mut next).await {
                Ok(permit) => break permit.ok()?,
                Err(_) if *lock(&self.last_taken) == last_taken => return None,
                Err(_) => {}
            }
        };
        *lock(&self.last_taken) = Instant::now();
        drop(waiting);
        Some((permit, self))
    }
}

/// The middleware of a route that is a transfer.
pub async fn limit(
    kind: Transfer,
    mut request: ServiceRequest,
    next: Next<BoxBody>,
) -> actix_web::Result<ServiceResponse> {
    let Caller { state, grant, .. } = request.extract::<Caller>().await?;
    let slot = match state.transfers.take(&grant, kind).await {
        Ok(slot) => slot,
        Err(error) => {
            // actix-web closes a connection whose body is unread, but drains one that was dropped.
            // A refused client could then keep a descriptor by never ending its body.
            let refusal = keep_until_sent(error.error_response(), request.take_payload());
            return Ok(request.into_response(refusal));
        }
    };
    if request.method() == Method::GET {
        return Ok(next
            .call(request)
            .await?
            .map_body(|_, body| BoxBody::new(Download::new(body, slot))));
    }
    let payload = Box::pin(unless_stalled(request.take_payload()));
    request.set_payload(Payload::Stream { payload });
    next.call(request).await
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
                Some((
                    Err(PayloadError::Io(std::io::Error::new(std::io::ErrorKind::TimedOut, why))),
                    None,
                ))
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
    /// `None` while it is the client that waits.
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
    use futures_util::future::{join_all, try_join_all};

    use super::*;
    use crate::server::rest::Access;

    #[tokio::test(start_paused = true)]
    async fn a_burst_queues_and_all_callers_together_are_bounded() {
        let (slots, Access(grant)) = (Slots::default(), Access::tenant("t"));
        let short = async |_| {
            let _slot = slots.take(&grant, Transfer::Export).await?;
            tokio::time::sleep(TURNOVER / 2).await;
            Ok::<_, Error>(())
        };
        try_join_all((0..500).map(short)).await.unwrap();

        let stalled =
            async |user| slots.take(&Access::tenant("t").scopes([user]).0, Transfer::Export).await;
        let taken = join_all((0..1000).map(stalled)).await;
        assert_eq!(taken.iter().flatten().count(), Transfer::Export.per_caller() * BUSY_CALLERS);
    }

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
        let (slots, Access(grant)) = (Slots::default(), Access::tenant("t"));
        let test = async {
            let take = || slots.take(&grant, Transfer::Export);
            let taken =
                try_join_all((0..Transfer::Export.per_caller()).map(|_| take())).await.unwrap();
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

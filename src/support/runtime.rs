//! Runs work on Holdover's own threads, whichever runtime the caller is on.

use std::io;
use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use bytes::{Buf, Bytes};
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::task::JoinError;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tracing::{Instrument, Span};

use crate::model::{Error, Result};

/// A download that nobody reads is given up, since it keeps a thread and may hold off collection.
const STALLED_READER: Duration = Duration::from_secs(600);

/// One of Holdover's own runtimes. Closing shuts it down, which cancels and joins all that is on it.
#[derive(Clone)]
pub struct Io {
    handle: Arc<RwLock<Handle>>,
    closed: CancellationToken,
}

impl Io {
    pub fn new(handle: Handle) -> Self {
        Self { handle: Arc::new(RwLock::new(handle)), closed: CancellationToken::new() }
    }

    /// Ends the waits of blocking work, which shutting down a runtime cannot, and sends further
    /// work to `ended`. A handle to the real runtime would keep its descriptors open.
    pub fn close(&self, ended: Handle) {
        self.closed.cancel();
        *self.handle.write().unwrap_or_else(PoisonError::into_inner) = ended;
    }

    fn handle(&self) -> Handle {
        self.handle.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Starts work that runs until it ends, whatever becomes of the caller.
    pub fn detach<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> tokio::task::JoinHandle<T> {
        self.handle().spawn(work.in_current_span())
    }

    /// The same, outside the caller's span, which work that lasts would keep open.
    pub fn detach_alone(&self, work: impl Future<Output: Send + 'static> + Send + 'static) {
        self.handle().spawn(work);
    }

    /// Starts work that runs until it ends or the handle is dropped.
    pub fn spawn<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> AbortOnDropHandle<T> {
        AbortOnDropHandle::new(self.detach(work))
    }

    /// Starts work, and waits for it. Dropping the future cancels it.
    pub fn run<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        work: F,
    ) -> impl Future<Output = Result<T>> + use<T, F> {
        let task = self.spawn(work);
        async { task.await? }
    }

    /// Starts work that must not stop halfway, and waits for it.
    pub async fn run_to_end<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        self.detach(work).await?
    }

    /// Runs work that hashes, compresses or blocks. Dropping the future fails its next wait.
    pub async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Bridge) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let bridge = Bridge { io: self.clone(), cancelled: self.closed.child_token() };
        let _cancel_on_drop = bridge.cancelled.clone().drop_guard();
        let span = Span::current();
        let work = move || span.in_scope(|| work(&bridge));
        #[cfg(test)]
        return super::testing::blocking(self.handle(), work).await?;
        #[cfg(not(test))]
        self.handle().spawn_blocking(work).await?
    }

    /// The bytes that `produce` sends, at the reader's pace. It runs to its end, so it can clean up.
    pub fn stream<F>(&self, produce: impl FnOnce(mpsc::Sender<Bytes>) -> F) -> ByteStream
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let (sender, mut receiver) = mpsc::channel(8);
        let task = self.detach(produce(sender));
        let chunks =
            futures_util::stream::poll_fn(move |context| receiver.poll_recv(context)).map(Ok);
        let failure = futures_util::stream::once(task).filter_map(async |ended| {
            ended.unwrap_or_else(|error| Err(error.into())).err().map(Err)
        });
        chunks.chain(failure).boxed()
    }
}

/// Bytes that arrive at the reader's pace. An error means that they are incomplete.
pub type ByteStream = BoxStream<'static, Result<Bytes>>;

impl From<JoinError> for Error {
    fn from(error: JoinError) -> Self {
        if error.is_cancelled() { Self::Closed } else { Self::Internal(error.to_string()) }
    }
}

/// Brings a caller's stream, which may be tied to its thread, to ours. The future moves the bytes,
/// and ends only if the source fails. Dropping it early is a failure to the reader too.
pub fn relay<T>(
    source: impl Stream<Item = Result<Bytes>>,
) -> (ByteStream, impl Future<Output = Result<T>>) {
    let (sender, mut receiver) = mpsc::channel::<Option<Bytes>>(4);
    let chunks = futures_util::stream::poll_fn(move |context| {
        receiver.poll_recv(context).map(|chunk| chunk.ok_or(Error::Closed).transpose())
    });
    let moving = async move {
        let mut source = std::pin::pin!(source);
        loop {
            let chunk = source.next().await.transpose()?;
            let is_end = chunk.is_none();
            if sender.send(chunk).await.is_err() || is_end {
                return std::future::pending().await;
            }
        }
    };
    (chunks.boxed(), moving)
}

/// Fails work that takes longer than `after`.
pub async fn within<T>(
    after: Duration,
    doing: &'static str,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    tokio::time::timeout(after, work).await.unwrap_or(Err(Error::TimedOut { doing, after }))
}

/// Lets blocking work wait for async work.
pub struct Bridge {
    pub io: Io,
    cancelled: CancellationToken,
}

impl Bridge {
    pub fn wait<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let work = self.cancelled.run_until_cancelled(work);
        #[cfg(test)]
        let work = super::testing::waiting(work);
        self.io.handle().block_on(work).unwrap_or(Err(Error::Closed))
    }

    pub fn reader<S: Stream<Item = Result<Bytes>> + Unpin>(&self, chunks: S) -> impl io::Read {
        BridgedReader { bridge: self, chunks: chunks.fuse(), chunk: Bytes::new() }
    }

    pub fn writer(&self, chunks: mpsc::Sender<Bytes>) -> impl io::Write {
        io::BufWriter::with_capacity(
            holdover_guest::protocol::CHUNK,
            BridgedWriter { bridge: self, chunks },
        )
    }
}

struct BridgedReader<'a, S> {
    bridge: &'a Bridge,
    chunks: S,
    chunk: Bytes,
}

impl<S: Stream<Item = Result<Bytes>> + Unpin> io::Read for BridgedReader<'_, S> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.is_empty() {
            match self
                .bridge
                .wait(async { self.chunks.next().await.transpose() })
                .map_err(io::Error::other)?
            {
                Some(chunk) => self.chunk = chunk,
                None => return Ok(0),
            }
        }
        let length = buffer.len().min(self.chunk.len());
        self.chunk.copy_to_slice(&mut buffer[..length]);
        Ok(length)
    }
}

struct BridgedWriter<'a> {
    bridge: &'a Bridge,
    chunks: mpsc::Sender<Bytes>,
}

impl io::Write for BridgedWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let send = async {
            self.chunks.send(Bytes::copy_from_slice(bytes)).await.map_err(|_| Error::Closed)
        };
        self.bridge
            .wait(within(STALLED_READER, "waiting for the reader of a download", send))
            .map(|()| bytes.len())
            .map_err(io::Error::other)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// An id that cannot be guessed.
pub fn random_id() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}

/// A panic elsewhere has been reported already, and none of our locks guards a half-made change.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

//! Callers' background tasks, which run under a hold on threads of their own.

use std::fmt::Display;
use std::panic::AssertUnwindSafe;
use std::pin::Pin;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll};

use futures_util::FutureExt;
use holdover_actors::ClaimGuard;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;
use tracing::Instrument;

use crate::instance::Sandboxes;
use crate::runtime::{Io, lock};
use crate::{Error, Hold, Result, Sandbox};

tokio::task_local! {
    static CURRENT: Arc<Current>;
}

/// The task that is running.
struct Current {
    hold: Weak<ClaimGuard<Sandboxes>>,
    /// The hold, from when the task drops it until the task next yields or ends.
    dropped: Mutex<Option<Arc<ClaimGuard<Sandboxes>>>>,
    /// Given up when the task itself closes Holdover, which must then not wait for it.
    joined: Mutex<Option<TaskTrackerToken>>,
}

/// A task drops its hold as it returns, a moment before anybody can know whether it succeeded.
pub(crate) fn keep_until_outcome(claim: &Arc<ClaimGuard<Sandboxes>>) {
    if let Ok(current) = CURRENT.try_with(Arc::clone)
        && current.hold.as_ptr() == Arc::as_ptr(claim)
    {
        *lock(&current.dropped) = Some(claim.clone());
    }
}

#[derive(Clone)]
pub(crate) struct Tasks {
    pub runtime: Io,
    cancel: CancellationToken,
    joined: TaskTracker,
    /// Those too that are closing Holdover.
    pub all: TaskTracker,
}

impl Tasks {
    pub fn new(runtime: Io) -> Self {
        Self {
            runtime,
            cancel: CancellationToken::new(),
            joined: TaskTracker::new(),
            all: TaskTracker::new(),
        }
    }

    /// If the caller is one of these tasks, ends its hold and spares it from being cancelled.
    pub async fn excuse_caller(&self) {
        let Ok(current) = CURRENT.try_with(Arc::clone) else { return };
        let ours = lock(&current.joined)
            .take_if(|token| TaskTracker::ptr_eq(token.task_tracker(), &self.joined));
        if let (Some(_), Some(hold)) = (ours, current.hold.upgrade()) {
            // It fails only if the hold is over already.
            drop(hold.finish().await);
        }
    }

    pub async fn cancel_and_join(&self) {
        self.cancel.cancel();
        self.joined.close();
        self.all.close();
        self.joined.wait().await;
    }
}

impl Sandbox {
    /// Takes a hold and runs `work` under it in the background, on Holdover's own threads.
    ///
    /// The hold is done when `work` returns `Ok`. An error or a panic is logged, whether or not
    /// anybody awaits the task, and the receipt names the hold as unfinished.
    /// [`Holdover::close`](crate::Holdover::close) gives the task its
    /// hold's time, and then cancels and joins it.
    ///
    /// ```no_run
    /// # async fn example(lease: holdover::Lease, line: String) -> holdover::Result<()> {
    /// lease.spawn("transcript", async move |hold| hold.append("transcript.jsonl", line).await).await?;
    /// lease.release();
    /// # Ok(()) }
    /// ```
    pub async fn spawn<T, E, F>(
        &self,
        label: impl Into<String>,
        work: impl FnOnce(Hold) -> F,
    ) -> Result<Task<Result<T, E>>>
    where
        T: Send + 'static,
        E: Display + Send + 'static,
        F: Future<Output = Result<T, E>> + Send + 'static,
    {
        let tasks = self.lease.holdover.tasks();
        let (joined, counted) = (tasks.joined.token(), tasks.all.token());
        let hold = self.hold(label).await?;
        let label = hold.label().to_owned();
        let current = Arc::new(Current {
            hold: Arc::downgrade(&hold.claim),
            dropped: Mutex::default(),
            joined: Mutex::new(Some(joined)),
        });
        let work =
            CURRENT.scope(current.clone(), CURRENT.sync_scope(current.clone(), || work(hold)));
        let cancel = tasks.cancel.clone();
        let task = async move {
            let mut work = std::pin::pin!(AssertUnwindSafe(work).catch_unwind());
            let work = std::future::poll_fn(|context| {
                let polled = work.as_mut().poll(context);
                if polled.is_pending() {
                    // It goes on without its hold.
                    lock(&current.dropped).take();
                }
                polled
            });
            let cancelled = async {
                cancel.cancelled().await;
                if lock(&current.joined).is_none() {
                    std::future::pending().await
                }
            };
            let outcome = tokio::select! {
                outcome = work => outcome.map_err(|panic| {
                    let text = panic.downcast_ref::<String>().map(String::as_str);
                    let panic = text.or(panic.downcast_ref::<&str>().copied());
                    tracing::error!(hold = label, panic, "a background task panicked");
                    Error::TaskPanicked(label.clone())
                }),
                () = cancelled => {
                    tracing::error!(hold = label, "a background task was cancelled, because Holdover closed");
                    Err(Error::Closed)
                }
            };
            if let Ok(Err(error)) = &outcome {
                tracing::error!(hold = label, %error, "a background task failed");
            }
            let hold = lock(&current.dropped).take().filter(|_| matches!(outcome, Ok(Ok(_))));
            if let Some(hold) = hold {
                // It fails only if the hold is over already, and the receipt then says how.
                drop(hold.finish().await);
            }
            drop(counted);
            outcome
        };
        Ok(Task(tasks.runtime.detach(task.instrument(self.lease.span.clone()))))
    }
}

/// A task from [`Sandbox::spawn`]. Await it for its result, or drop it: it runs on.
#[derive(Debug)]
pub struct Task<T>(JoinHandle<Result<T>>);

impl<T> Task<T> {
    /// Cancels the task, which leaves its hold unfinished.
    pub fn abort(&self) {
        self.0.abort();
    }
}

impl<T> Future for Task<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        Pin::new(&mut self.0).poll(context).map(|joined| joined?)
    }
}

//! Callers' background tasks, which run under a hold on threads of their own.

use std::fmt::Display;
use std::pin::Pin;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll};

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

/// The task that is running, as closing needs to know it.
struct Current {
    hold: Weak<ClaimGuard<Sandboxes>>,
    /// Given up when the task itself closes Holdover, which must then not wait for it.
    joined: Mutex<Option<TaskTrackerToken>>,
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
    /// The hold ends when `work` drops it, returns or panics. An error is logged, whether or not
    /// anybody awaits the task. [`Holdover::close`](crate::Holdover::close) gives the task its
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
            joined: Mutex::new(Some(joined)),
        });
        let (work, cancel) = (CURRENT.scope(current.clone(), work(hold)), tasks.cancel.clone());
        let task = async move {
            let cancelled = async {
                cancel.cancelled().await;
                if lock(&current.joined).is_none() {
                    std::future::pending().await
                }
            };
            let outcome = tokio::select! {
                outcome = work => Ok(outcome),
                () = cancelled => Err(Error::Closed),
            };
            match &outcome {
                Ok(Ok(_)) => {}
                Ok(Err(error)) => tracing::error!(hold = label, %error, "a background task failed"),
                Err(_) => tracing::error!(
                    hold = label,
                    "a background task was cancelled, because Holdover closed"
                ),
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
    /// Cancels the task, which ends its hold.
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

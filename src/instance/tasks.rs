//! Callers' background tasks, which run under a hold on threads of their own.

use std::fmt::Display;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex, Weak};

use futures_util::FutureExt;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::held::Held;
use crate::model::{Error, Result};
use crate::support::runtime::{Io, lock};

tokio::task_local! {
    static CURRENT: Arc<Current>;
}

/// The task that is running.
struct Current {
    hold: Weak<Held>,
    /// The hold, from when the task drops it until the task next yields or ends.
    dropped: Mutex<Option<Arc<Held>>>,
    /// Given up when the task itself closes Holdover, which must then not wait for it.
    joined: Mutex<Option<TaskTrackerToken>>,
}

/// A task drops its hold as it returns, a moment before anybody can know whether it succeeded.
pub(crate) fn keep_until_outcome(permit: &Arc<Held>) {
    if let Ok(current) = CURRENT.try_with(Arc::clone)
        && current.hold.as_ptr() == Arc::as_ptr(permit)
    {
        *lock(&current.dropped) = Some(permit.clone());
    }
}

/// A task that is about to start.
pub struct Place {
    joined: TaskTrackerToken,
    counted: TaskTrackerToken,
}

#[derive(Clone)]
pub(crate) struct Tasks {
    pub runtime: Io,
    cancel: CancellationToken,
    joined: TaskTracker,
    /// Every task, including those that are closing Holdover.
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

    /// Counts a task from before it has its hold, so that closing cannot miss it.
    pub fn reserve(&self) -> Place {
        Place { joined: self.joined.token(), counted: self.all.token() }
    }

    /// Runs `work`, and marks `hold` as done if it succeeds.
    pub fn spawn<
        T: Send + 'static,
        E: Display + Send + 'static,
        F: Future<Output = Result<T, E>> + Send + 'static,
    >(
        &self,
        Place { joined, counted }: Place,
        label: String,
        hold: Weak<Held>,
        work: impl FnOnce() -> F,
    ) -> JoinHandle<Result<Result<T, E>>> {
        let current =
            Arc::new(Current { hold, dropped: Mutex::default(), joined: Mutex::new(Some(joined)) });
        let work = CURRENT.scope(current.clone(), CURRENT.sync_scope(current.clone(), work));
        let cancel = self.cancel.clone();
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
        self.runtime.detach(task)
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

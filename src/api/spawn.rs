//! Runs a caller's background task under a hold.

use std::fmt::Display;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::task::JoinHandle;

use crate::api::{Hold, Sandbox};
use crate::model::Result;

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
        self.spawn_under(self.hold(label), work).await
    }

    pub(super) async fn spawn_under<T, E, F>(
        &self,
        hold: impl Future<Output = Result<Hold>>,
        work: impl FnOnce(Hold) -> F,
    ) -> Result<Task<Result<T, E>>>
    where
        T: Send + 'static,
        E: Display + Send + 'static,
        F: Future<Output = Result<T, E>> + Send + 'static,
    {
        let tasks = self.lease.holdover.tasks();
        let place = tasks.reserve();
        let hold = hold.await?;
        let label = hold.label().to_owned();
        let held = std::sync::Arc::downgrade(&hold.held);
        Ok(Task(self.lease.span.in_scope(|| tasks.spawn(place, label, held, || work(hold)))))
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

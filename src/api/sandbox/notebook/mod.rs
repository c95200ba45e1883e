//! Notebook cells, which run in the image's own Jupyter kernels.
//!
//! Each context is a background process that outlives leases: `bridge.py`, with a kernel under it.
//! A cell attaches to that process, sends one line, and reads lines until its own last one.

mod conversation;
mod messages;

use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::{Stream, TryStreamExt};
use tokio::sync::mpsc;

use super::{Sandbox, checked_name};
use crate::model::{Cell, CellEvent, CellOutput, CellStatus, Error, Result, check_variables};
use conversation::Conversation;

const MAX_CODE_BYTES: usize = 4 << 20;
const MAX_CONTEXT_BYTES: usize = 128;
const DEFAULT_LANGUAGE: &str = "python";

impl Sandbox {
    /// Runs a notebook cell and gathers its output. An exception in the cell is no error.
    ///
    /// Variables last from cell to cell and through releases, until the sandbox stops. Dropping the
    /// future interrupts the cell.
    ///
    /// ```no_run
    /// # async fn example(lease: holdover::Lease) -> holdover::Result<()> {
    /// lease.run_code("x = 20").await?;
    /// assert_eq!(lease.run_code("x + 1").await?.results[0]["text/plain"], "21");
    /// # Ok(())
    /// # }
    /// ```
    pub async fn run_code(&self, cell: impl Into<Cell>) -> Result<CellOutput> {
        let (mut running, mut output) = (self.stream_code(cell).await?, CellOutput::default());
        while let Some(event) = running.try_next().await? {
            match event {
                CellEvent::Stdout(text) => output.stdout.push_str(&text),
                CellEvent::Stderr(text) => output.stderr.push_str(&text),
                CellEvent::Result(result) | CellEvent::Value(result) => output.results.push(result),
                CellEvent::End(status) => return Ok(CellOutput { status, ..output }),
            }
        }
        Err(Error::Closed)
    }

    /// The kernel of a context, which is a background process. Stopping it clears the context.
    pub fn kernel(&self, context: &str) -> super::Process {
        self.process(format!("kernel:{context}"))
    }

    /// Starts a cell whose output is streamed. It returns once the kernel has the cell.
    pub async fn stream_code(&self, cell: impl Into<Cell>) -> Result<RunningCell> {
        let cell = cell.into();
        let context = cell.checked_context()?;
        let (sender, mut events) = mpsc::channel(16);
        let (sandbox, permit) = (self.clone(), self.permit().await?);
        let mut activity = self.record("cell", || (cell.code.clone(), None)).await?;
        // It outlives a caller that has gone, in order to interrupt the cell before the save.
        self.lease.holdover.io().detach(async move {
            let lock = sandbox.lease.contexts.get_or(context.clone(), Default::default);
            let turn = tokio::select! {
                turn = lock.lock() => turn,
                () = sender.closed() => return,
            };
            let ended = Conversation::new(&sandbox, &context, &cell, &sender).run().await;
            let ended = ended.and_then(|status| sandbox.lease.tenure.check().map(|()| status));
            match &ended {
                Ok(CellStatus { error: Some(error), .. }) => {
                    activity.end(format_args!("raised {}", error.name), None)
                }
                Ok(_) => activity.end("ran", None),
                Err(error) => activity.failed(error),
            }
            let last = ended.map(|status| Some(CellEvent::End(status)));
            let last = last.map_err(|error| sandbox.explain(error));
            drop((turn, permit));
            // This fails only if the caller has gone.
            drop(sender.send(last).await);
        });
        events.recv().await.ok_or(Error::Closed)?.map(|_| RunningCell { events })
    }
}

impl Cell {
    /// The name of its context. Fails if the cell could not be run.
    pub(crate) fn checked_context(&self) -> Result<String> {
        let refuse = |message| Err(Error::InvalidRequest(message));
        if self.code.len() > MAX_CODE_BYTES {
            return refuse("a cell has at most 4 MiB of code; write large data to a file".into());
        }
        check_variables(&self.env)?;
        let language = self.language.as_deref().unwrap_or(DEFAULT_LANGUAGE).to_lowercase();
        let language = checked_name("a language", language)?;
        let context = checked_name("a context's name", self.context.clone().unwrap_or(language))?;
        if context.len() > MAX_CONTEXT_BYTES {
            return refuse(format!("a context's name has at most {MAX_CONTEXT_BYTES} bytes"));
        }
        Ok(context)
    }
}

/// An event, or `None` to say that the kernel has the cell. That comes first.
type Report = Result<Option<CellEvent>>;

/// A running cell, as a stream of [`CellEvent`]s. Dropping it interrupts the cell.
pub struct RunningCell {
    events: mpsc::Receiver<Report>,
}

impl Stream for RunningCell {
    type Item = Result<CellEvent>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.events.poll_recv(context).map(|report| report.and_then(Result::transpose))
    }
}

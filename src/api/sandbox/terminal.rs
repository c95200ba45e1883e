//! Attaches to background processes, and above all to those that have a terminal.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_util::Stream;
use holdover_guest::protocol::{self, Input, ProcessRequest, Reply, Request};

use super::processes::described;
use super::{Process, Sandbox, Watching};
use crate::api::{Lifetime, ProcessInfo, ProcessOutput};
use crate::guest::{Call, CallInput, Incoming};
use crate::model::{Command, Error, Result, TerminalSize};

impl Sandbox {
    /// Starts a command on a new terminal, as a background process, and attaches to it.
    ///
    /// Dropping the [`Terminal`] leaves it running, and [`Process::attach`] comes back to it.
    pub async fn open_terminal(
        &self,
        name: impl Into<String>,
        command: impl Into<Command>,
        size: TerminalSize,
        lifetime: Lifetime,
    ) -> Result<Terminal> {
        let started = self.start_process(name, command.into().terminal(size), lifetime).await?;
        self.process(started.name).attach(0).await
    }
}

impl Process {
    /// Its output from `offset` on, and a way to type, until its first process ends. Meanwhile it
    /// runs no faster than you read. This does not delay a release.
    pub async fn attach(&self, offset: u64) -> Result<Terminal> {
        let request = Request::Process {
            request: ProcessRequest::Attach { name: self.name.clone(), offset },
        };
        let attach = async {
            let mut call = self.sandbox.client.open(request).await?;
            call.connected().await.map(|()| call)
        };
        let (call, watching) = self.sandbox.observe(attach).await?;
        Ok(Terminal {
            sandbox: self.sandbox.clone(),
            keyboard: Keyboard(call.input()),
            attached: Some((call, watching)),
        })
    }
}

/// What an attached process gives.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum TerminalEvent {
    /// What it wrote. [`ProcessOutput::end`] is where to attach again.
    Output(ProcessOutput),
    /// Its first process has ended. This is the last event.
    Exit(ProcessInfo),
}

/// An connection to a process, as a stream of [`TerminalEvent`]s. Dropping it only detaches.
pub struct Terminal {
    sandbox: Sandbox,
    keyboard: Keyboard,
    attached: Option<(Call, Watching)>,
}

impl Terminal {
    /// A handle that types and resizes, from any task.
    pub fn keyboard(&self) -> Keyboard {
        self.keyboard.clone()
    }
}

impl Stream for Terminal {
    type Item = Result<TerminalEvent>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Some((call, _)) = &mut self.attached else { return Poll::Ready(None) };
        let last = match ready!(call.poll_next(context)) {
            Ok(Incoming::Output(protocol::Output::Log { offset, bytes })) => {
                return Poll::Ready(Some(Ok(TerminalEvent::Output(ProcessOutput {
                    offset,
                    bytes: bytes.into(),
                }))));
            }
            Ok(Incoming::Reply(reply @ Reply::Processes { .. })) => {
                described(reply).map(TerminalEvent::Exit)
            }
            Ok(_) => Err(Error::unexpected_answer()),
            Err(error) => Err(self.sandbox.explain(error)),
        };
        self.attached = None;
        Poll::Ready(Some(last))
    }
}

/// The input of a [`Terminal`]. Each call gives `false` once the connection has ended.
#[derive(Clone)]
pub struct Keyboard(CallInput);

impl Keyboard {
    /// Types these bytes.
    pub async fn write(&self, bytes: impl AsRef<[u8]>) -> Result<bool> {
        self.0.send_bytes(bytes.as_ref()).await
    }

    /// Changes the terminal's size, which its foreground job is told of.
    pub async fn resize(&self, size: TerminalSize) -> Result<bool> {
        self.0.send(Input::Resize { size: size.into() }).await
    }
}

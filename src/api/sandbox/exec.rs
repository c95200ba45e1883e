//! Runs commands.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::{Stream, stream};
use holdover_guest::protocol::{self, Reply};
use tokio_util::task::AbortOnDropHandle;

use super::activity::Activity;
use super::{CallPermit, Sandbox};
use crate::guest::{Call, CallInput, Incoming};
use crate::model::{Command, Error, ExitStatus, Input, Output, Result};

impl Sandbox {
    /// Runs a command and gathers its output. A status other than 0 is no error.
    ///
    /// It returns when the command itself ends. Whatever that leaves running lives until the
    /// release. Dropping the future kills the command.
    pub async fn exec(&self, command: impl Into<Command>) -> Result<Output> {
        let command = self.own(command);
        let mut activity = self.record("command", || command.describe()).await?;
        let output = self.call(self.client.exec(command, &self.lease.terms)).await;
        output
            .inspect(|output| activity.exited(output.status))
            .inspect_err(|error| activity.failed(error))
    }

    /// Starts a command whose output is streamed. It runs no faster than you read.
    pub async fn stream(&self, command: impl Into<Command>) -> Result<Execution> {
        let command = self.own(command);
        let mut activity = self.record("command", || command.describe()).await?;
        let begun = self.begin(self.client.run(&command, &self.lease.terms, true)).await;
        let (call, permit) = begun.inspect_err(|error| activity.failed(error))?;
        let (input, mut stdin, mut feeder) = (call.input(), None, None);
        match command.input {
            Some(Input::Bytes(bytes)) => {
                let input = call.input();
                feeder = Some(
                    self.lease
                        .holdover
                        .io()
                        .spawn(async move { input.send_all(stream::iter([Ok(bytes)])).await }),
                );
            }
            Some(Input::Piped) => stdin = Some(Stdin(call.input())),
            None => {}
        }
        Ok(Execution {
            sandbox: self.clone(),
            running: Some((call, permit)),
            input,
            stdin,
            activity,
            pid: None,
            _feeder: feeder,
        })
    }
}

/// What a running command gives.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ExecEvent {
    /// Bytes of standard output. A character may be split between two.
    Stdout(Bytes),
    /// Bytes of standard error.
    Stderr(Bytes),
    /// The command has ended. This is the last event.
    Exit(ExitStatus),
}

/// A running command, as a stream of [`ExecEvent`]s. Dropping it kills the command.
pub struct Execution {
    sandbox: Sandbox,
    running: Option<(Call, CallPermit)>,
    input: CallInput,
    stdin: Option<Stdin>,
    activity: Activity,
    pid: Option<u32>,
    _feeder: Option<AbortOnDropHandle<Result<()>>>,
}

impl Execution {
    /// Takes the standard input of a command made with [`Command::piped_stdin`].
    pub fn stdin(&mut self) -> Option<Stdin> {
        self.stdin.take()
    }

    /// Waits until the command has started, and gives its process id in the sandbox.
    pub async fn pid(&mut self) -> Result<u32> {
        std::future::poll_fn(|context| self.poll_pid(context)).await
    }

    fn poll_pid(&mut self, context: &mut Context<'_>) -> Poll<Result<u32>> {
        if let (None, Some((call, _))) = (self.pid, &mut self.running) {
            let error = match ready!(call.poll_next(context)) {
                Ok(Incoming::Output(protocol::Output::Started { pid })) => {
                    return Poll::Ready(Ok(*self.pid.insert(pid)));
                }
                Ok(_) => Error::unexpected_answer(),
                Err(error) => self.sandbox.explain(error),
            };
            self.activity.failed(&error);
            self.running = None;
            return Poll::Ready(Err(error));
        }
        Poll::Ready(
            self.pid.ok_or_else(|| Error::InvalidRequest("the command did not start".into())),
        )
    }

    /// A handle that signals the command, from any task.
    pub fn signaller(&self) -> Signaller {
        Signaller(self.input.clone())
    }
}

/// Signals a running command.
#[derive(Clone)]
pub struct Signaller(CallInput);

impl Signaller {
    /// Sends a signal, such as 2 for SIGINT, to the command's process group.
    pub fn signal(&self, signal: i32) -> Result<()> {
        self.0.signal(checked_signal(signal)?);
        Ok(())
    }
}

pub(super) fn checked_signal(signal: i32) -> Result<i32> {
    Some(signal).filter(|signal| (1..=64).contains(signal)).ok_or_else(|| {
        Error::InvalidRequest(format!("{signal} is no signal; they run from 1 to 64"))
    })
}

impl Stream for Execution {
    type Item = Result<ExecEvent>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.running.is_some() {
            ready!(self.poll_pid(context))?;
        }
        let Some((call, _)) = &mut self.running else { return Poll::Ready(None) };
        let last = match ready!(call.poll_next(context)) {
            Ok(Incoming::Output(protocol::Output::Data { bytes })) => {
                return Poll::Ready(Some(Ok(ExecEvent::Stdout(bytes.into()))));
            }
            Ok(Incoming::Output(protocol::Output::Stderr { bytes })) => {
                return Poll::Ready(Some(Ok(ExecEvent::Stderr(bytes.into()))));
            }
            Ok(Incoming::Reply(Reply::Exited { exit })) => Ok(ExecEvent::Exit(exit.into())),
            Ok(_) => Err(Error::unexpected_answer()),
            Err(error) => Err(self.sandbox.explain(error)),
        };
        match &last {
            Ok(ExecEvent::Exit(status)) => self.activity.exited(*status),
            Ok(_) => {}
            Err(error) => self.activity.failed(error),
        }
        self.running = None;
        Poll::Ready(Some(last))
    }
}

/// A command's standard input. Dropping it is the end of that input.
pub struct Stdin(CallInput);

impl Stdin {
    /// Waits until the command has room for the bytes. Gives `false` if the command has ended.
    pub async fn write(&mut self, bytes: impl AsRef<[u8]>) -> Result<bool> {
        self.0.send_bytes(bytes.as_ref()).await
    }
}

impl Drop for Stdin {
    fn drop(&mut self) {
        self.0.end();
    }
}

//! Takes one cell through its context's bridge, and starts the bridge if there is none.

use std::collections::VecDeque;
use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{FutureExt, stream};
use holdover_guest::protocol::{Output, ProcessRequest, Request};
use serde_json::json;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use super::messages::{Message, Messages};
use super::{DEFAULT_LANGUAGE, Report};
use crate::api::sandbox::processes::described;
use crate::api::{Process, Sandbox};
use crate::guest::{CallInput, Incoming};
use crate::model::{Cell, CellError, CellStatus, Command, Error, ExitStatus, Result};
use crate::settings::LONGEST;
use crate::support::runtime::random_id;

const BRIDGE: &str = include_str!("bridge.py");
/// The script goes in a variable, so that listings stay short and `pkill -f` does not match it.
const LOADER: &str = "import os; exec(os.environ.pop('HOLDOVER_BRIDGE'))";
/// Any input interrupts the cell that is running.
const INTERRUPT: &[u8] = b"\n";

/// The bridge gives up sooner on both, and says why. These are for one that is itself stuck.
const START_LIMIT: Duration = Duration::from_secs(90);
const INTERRUPT_LIMIT: Duration = Duration::from_secs(10);
const READ_LIMIT: Duration = Duration::from_secs(2);
/// Their bytes are bounded already. Past this many, the bridge waits for the caller.
const MAX_UNREPORTED: usize = 65_536;

pub struct Conversation<'a> {
    sandbox: &'a Sandbox,
    bridge: Process,
    cell: &'a Cell,
    caller: &'a mpsc::Sender<Report>,
    status: CellStatus,
}

enum Outcome {
    Ended,
    /// There was no bridge, or it ended before it took the cell. This has what it said.
    NotTaken(ExitStatus, String),
}

/// What is waited for, until a deadline.
#[derive(PartialEq)]
enum Phase {
    Start,
    End,
    EndAfterInterrupt,
}

impl<'a> Conversation<'a> {
    pub fn new(
        sandbox: &'a Sandbox,
        context: &str,
        cell: &'a Cell,
        caller: &'a mpsc::Sender<Report>,
    ) -> Self {
        let bridge = sandbox.kernel(context);
        Self { sandbox, bridge, cell, caller, status: CellStatus::default() }
    }

    pub async fn run(mut self) -> Result<CellStatus> {
        let outcome = self.run_in_some_kernel().await;
        if matches!(outcome, Err(Error::LeaseEnded(_)))
            && let Err(error) = self.interrupt_without_lease().await
        {
            tracing::debug!(%error, "a cell is left to its context's next one to interrupt");
        }
        outcome.map(|()| self.status)
    }

    async fn run_in_some_kernel(&mut self) -> Result<()> {
        match self.exchange(u64::MAX).await {
            Ok(Outcome::Ended) => return Ok(()),
            // What a dead kernel left running keeps its name taken.
            Ok(Outcome::NotTaken(..)) => self.clear_away().await?,
            Err(Error::ProcessNotFound(_)) => {}
            Err(error) => return Err(error),
        }
        let language = self.cell.language.as_deref().unwrap_or(DEFAULT_LANGUAGE);
        let command = Command::argv(["python3", "-c", LOADER, language]);
        let command = command.env("HOLDOVER_BRIDGE", BRIDGE).piped_stdin().cwd(&self.cell.cwd);
        let command = self.cell.user.iter().fold(command, Command::user);
        self.sandbox
            .start_unrecorded(&self.bridge.name, command, self.cell.ends_with_lease)
            .await?;
        let Outcome::NotTaken(exit, said) = self.exchange(0).await? else { return Ok(()) };
        self.clear_away().await?;
        Err(Error::KernelUnavailable(match exit.code {
            Some(127) => "cells need Python 3 and ipykernel, and the sandbox has no `python3`; use an image with Python, and `pip install ipykernel`".into(),
            _ if said.is_empty() => format!("the kernel {exit} as it started"),
            _ => said,
        }))
    }

    async fn clear_away(&self) -> Result<()> {
        match self.bridge.kill_lingering().await {
            Err(Error::ProcessNotFound(_)) => Ok(()),
            other => other,
        }
    }

    /// A bridge that does not even read is killed.
    async fn interrupt(&self, input: &CallInput) -> Result<()> {
        match tokio::time::timeout(READ_LIMIT, input.send_bytes(INTERRUPT)).await {
            Ok(sent) => sent.map(drop),
            Err(_) => self.clear_away().await,
        }
    }

    /// No release ends a kernel, so its cell would run on into the next lease.
    async fn interrupt_without_lease(&self) -> Result<()> {
        let request = ProcessRequest::Write { name: self.bridge.name.clone(), close: false };
        let mut call = self.sandbox.client.link().open(Request::Process { request }).await?;
        let write = call.feed(stream::iter([Ok(Bytes::from_static(INTERRUPT))]));
        crate::support::runtime::within(INTERRUPT_LIMIT, "interrupting a cell", write)
            .await
            .map(drop)
    }

    /// Sends the cell, and reads the bridge's output from `offset`.
    async fn exchange(&mut self, offset: u64) -> Result<Outcome> {
        let (id, terms) = (random_id(), &self.sandbox.lease.terms);
        let limit = usize::try_from(terms.max_output).unwrap_or(usize::MAX);
        let timeout = self.cell.timeout.unwrap_or(terms.exec_timeout).min(LONGEST);
        let Cell { code, language, .. } = self.cell;
        let env = [&self.sandbox.env, &self.cell.env[..]].concat();
        let line =
            json!({"id": id, "code": code, "language": language, "env": env, "limit": limit});
        // The first line break ends whatever an abandoned cell left: half a line, or a run.
        let line = format!("\n{line}\n");

        let request = ProcessRequest::Attach { name: self.bridge.name.clone(), offset };
        let mut call = self.sandbox.client.open(Request::Process { request }).await?;
        let input = call.input();
        let mut sending = pin!(input.send_bytes(line.as_bytes()).fuse());
        let (mut messages, mut unreported) = (Messages::new(&id, limit), VecDeque::new());
        let (mut phase, mut deadline) = (Phase::Start, Instant::now() + START_LIMIT);
        let mut outcome = None;
        while outcome.is_none() || !unreported.is_empty() && !self.caller.is_closed() {
            let is_running = outcome.is_none();
            let may_read = unreported.len() < MAX_UNREPORTED;
            tokio::select! {
                biased;
                sent = &mut sending => drop(sent?),
                () = self.caller.closed(), if is_running && phase != Phase::EndAfterInterrupt => {
                    self.interrupt(&input).await?;
                    if phase == Phase::Start {
                        return Ok(Outcome::Ended);
                    }
                    (phase, deadline) = (Phase::EndAfterInterrupt, Instant::now() + INTERRUPT_LIMIT);
                }
                () = sleep_until(deadline) => match phase {
                    // The caller has not read in all the cell's time, and must not keep the lease for ever.
                    _ if !is_running => (self.status.truncated, unreported) = (true, VecDeque::new()),
                    Phase::Start => {
                        let said = format!("the kernel did not take the cell within {START_LIMIT:?}");
                        return Ok(Outcome::NotTaken(ExitStatus::default(), said));
                    }
                    Phase::End => {
                        self.status.timed_out = true;
                        self.interrupt(&input).await?;
                        (phase, deadline) = (Phase::EndAfterInterrupt, deadline + INTERRUPT_LIMIT);
                    }
                    Phase::EndAfterInterrupt => {
                        self.clear_away().await?;
                        outcome = Some(self.died(ExitStatus::default()));
                    }
                },
                Ok(slot) = self.caller.reserve(), if !unreported.is_empty() => {
                    slot.send(Ok(unreported.pop_front().flatten()));
                }
                incoming = call.next(), if is_running && may_read => match incoming? {
                    Incoming::Output(Output::Log { bytes, .. }) => {
                        for message in messages.push(&bytes) {
                            match message {
                                Message::Started { new_kernel } if phase == Phase::Start => {
                                    self.status.new_kernel = new_kernel;
                                    (phase, deadline) = (Phase::End, Instant::now() + timeout);
                                    unreported.push_back(None);
                                }
                                Message::OtherLanguage(other) => return Err(other_language(&other)),
                                _ if phase == Phase::Start => return Err(Error::unexpected_answer()),
                                Message::End { error, execution_count } => {
                                    self.status.execution_count = execution_count;
                                    outcome = Some(self.ended(error, timeout));
                                }
                                output => unreported.extend(messages.event(output).map(Some)),
                            }
                        }
                    }
                    Incoming::Output(_) => {}
                    Incoming::Reply(reply) => {
                        let exit = described(reply)?.status.unwrap_or_default();
                        if phase == Phase::Start {
                            return Ok(Outcome::NotTaken(exit, messages.stray_text()));
                        }
                        outcome = Some(self.died(exit));
                    }
                },
            }
        }
        self.status.truncated |= messages.truncated;
        outcome.ok_or_else(Error::unexpected_answer)
    }

    fn ended(&mut self, error: Option<CellError>, timeout: Duration) -> Outcome {
        self.status.error = match self.status.timed_out {
            false => error,
            true => Some(CellError {
                name: "TimeoutError".into(),
                value: format!(
                    "the cell was interrupted after {timeout:?}; its variables are kept"
                ),
                traceback: error.map(|error| error.traceback).unwrap_or_default(),
            }),
        };
        Outcome::Ended
    }

    fn died(&mut self, exit: ExitStatus) -> Outcome {
        let how = match self.status.timed_out {
            true => "did not stop when the cell timed out, and was killed".into(),
            false => exit.to_string(),
        };
        let value =
            format!("the kernel {how}; its variables are lost, and the next cell gets a new one");
        self.status.error =
            Some(CellError { name: "KernelDied".into(), value, traceback: String::new() });
        Outcome::Ended
    }
}

fn other_language(language: &str) -> Error {
    Error::InvalidRequest(format!(
        "this context runs {language:.64?}; use another context for another language"
    ))
}

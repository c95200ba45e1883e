//! Background processes and services.

use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use holdover_guest::protocol::{self, Launch, ProcessRequest, Reply, Request};
use serde::{Deserialize, Serialize};

use super::exec::checked_signal;
use super::{Sandbox, Watching, checked_name};
use crate::guest::{Call, Incoming};
use crate::model::{Command, Error, ExitStatus, Input, Result, json};

/// How much one read of a process's output gives, which is more than the guest keeps.
const MAX_READ: usize = 2 << 20;

/// How long a background process lives: `lease` ends it at release, and `workspace` makes it a service.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
pub enum Lifetime {
    /// Until the lease and its holds are over.
    Lease,
    /// It is a service. It outlives leases and restarts of Holdover, and is started again after a
    /// failure or a restore, until it is stopped or exits with 0.
    Workspace,
}

/// Where a background process is in its life.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ProcessState {
    /// It, or something that it started, runs.
    Running,
    /// It is a service that has failed, and is started again after a delay.
    Restarting,
    /// It is a service that was killed for filling the disk. The next acquire starts it again.
    Suspended,
    /// It is over.
    Ended,
}

impl fmt::Display for ProcessState {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// The state of a background process.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema), schema(as = Process))]
#[non_exhaustive]
pub struct ProcessInfo {
    /// Its name.
    pub name: String,
    /// Its process id in the sandbox.
    pub pid: u32,
    /// How long it lives.
    pub lifetime: Lifetime,
    /// Whether it, or anything that it started, still runs.
    pub running: bool,
    /// `running`, `ended`, `restarting` for a service that has failed, or `suspended` for one that
    /// was killed for filling the disk and waits for the next acquire.
    #[cfg_attr(feature = "server", schema(value_type = String))]
    pub state: ProcessState,
    /// How often it has been restarted after a failure, in this container.
    pub restarts: u32,
    /// How its latest run ended.
    #[serde(flatten, with = "json")]
    #[cfg_attr(feature = "server", schema(inline, value_type = json::LastExit))]
    pub status: Option<ExitStatus>,
    /// How many bytes of output it has written in all.
    pub output_bytes: u64,
}

impl From<protocol::ProcessInfo> for ProcessInfo {
    fn from(info: protocol::ProcessInfo) -> Self {
        let protocol::ProcessInfo { name, pid, lifetime, state, restarts, exit, output_bytes } =
            info;
        let lifetime = match lifetime {
            protocol::Lifetime::Lease => Lifetime::Lease,
            protocol::Lifetime::Sandbox | protocol::Lifetime::Service => Lifetime::Workspace,
        };
        let state = match state {
            protocol::ProcessState::Running => ProcessState::Running,
            protocol::ProcessState::Restarting => ProcessState::Restarting,
            protocol::ProcessState::Suspended => ProcessState::Suspended,
            protocol::ProcessState::Ended => ProcessState::Ended,
        };
        let (running, status) = (state == ProcessState::Running, exit.map(Into::into));
        Self { name, pid, lifetime, running, state, restarts, status, output_bytes }
    }
}

/// A stretch of a background process's standard output and error, which are merged.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ProcessOutput {
    /// Where it begins. Only the last 1 MiB is kept, so this may be past the offset asked for.
    pub offset: u64,
    /// The bytes.
    pub bytes: Bytes,
}

impl ProcessOutput {
    /// The offset from which to read on.
    pub fn end(&self) -> u64 {
        self.offset.saturating_add(self.bytes.len() as u64)
    }
}

impl Sandbox {
    /// Starts a command in the background, with no time limit and its standard input open.
    ///
    /// A service's command and environment are stored with the scope. It does not get the lease's
    /// variables.
    pub async fn start_process(
        &self,
        name: impl Into<String>,
        command: impl Into<Command>,
        lifetime: Lifetime,
    ) -> Result<ProcessInfo> {
        let name = checked_name("a process's name", name.into())?;
        let service = lifetime == Lifetime::Workspace;
        let command = if service { command.into() } else { self.own(command) };
        let launch = Launch { stdin: true, ..command.launch()? };
        let process = self.process(&name);
        let mut activity = self.record("process", || command.describe()).await?;
        let info = match self.lease.is_borrowed && !service {
            true => self
                .call(self.client.processes(start_request(name, launch, service)))
                .await
                .and_then(one),
            false => self.start_and_record(name, launch, service).await,
        };
        let info = info.inspect_err(|error| activity.failed(error))?;
        activity.end(format_args!("started as {}", info.name), None);
        if let Some(Input::Bytes(bytes)) = command.input {
            process.send(bytes, true).await?;
        }
        Ok(info)
    }

    /// Starts a process that is neither stored nor started again. Unless it `ends_with_lease`, it
    /// lasts as long as the sandbox, and so does not get the lease's variables.
    pub(crate) async fn start_unrecorded(
        &self,
        name: &str,
        command: Command,
        ends_with_lease: bool,
    ) -> Result<Process> {
        let (command, lifetime) = match ends_with_lease {
            true => (command.under(&self.env, None), protocol::Lifetime::Lease),
            false => (command, protocol::Lifetime::Sandbox),
        };
        let request =
            ProcessRequest::Start { name: name.to_owned(), launch: command.launch()?, lifetime };
        self.call(self.client.processes(request)).await.map(|_| self.process(name))
    }

    async fn start_and_record(
        &self,
        name: String,
        launch: Launch,
        service: bool,
    ) -> Result<ProcessInfo> {
        let client = self.client.clone();
        self.as_owner(async move |mut owner| {
            // Taken apart from the caller, so that a service never runs without being recorded.
            let io = owner.core.io.clone();
            let start = async move {
                let definition = service.then(|| launch.clone());
                let info =
                    one(client.processes(start_request(name.clone(), launch, service)).await?)?;
                if let Err(error) = owner.set_service(&name, definition).await {
                    return client
                        .processes(ProcessRequest::Stop { name, grace_ms: 0 })
                        .await
                        .and(Err(error));
                }
                Ok(info)
            };
            io.run_to_end(start).await
        })
        .await
    }

    /// The background processes, running or ended, in order of name.
    pub async fn processes(&self) -> Result<Vec<ProcessInfo>> {
        Ok(self
            .call(self.client.processes(ProcessRequest::List))
            .await?
            .into_iter()
            .map(Into::into)
            .collect())
    }

    /// The background process of this name. Its calls fail if there is none.
    pub fn process(&self, name: impl Into<String>) -> Process {
        Process { sandbox: self.clone(), name: name.into() }
    }
}

fn start_request(name: String, launch: Launch, service: bool) -> ProcessRequest {
    let lifetime = if service { protocol::Lifetime::Service } else { protocol::Lifetime::Lease };
    ProcessRequest::Start { name, launch, lifetime }
}

fn one(mut processes: Vec<protocol::ProcessInfo>) -> Result<ProcessInfo> {
    processes.pop().map(Into::into).ok_or_else(Error::unexpected_answer)
}

pub(super) fn described(reply: Reply) -> Result<ProcessInfo> {
    if let Reply::Processes { processes } = reply {
        one(processes)
    } else {
        Err(Error::unexpected_answer())
    }
}

/// A background process, by name.
#[derive(Debug, Clone)]
pub struct Process {
    pub(super) sandbox: Sandbox,
    pub(super) name: String,
}

impl Process {
    /// Its state now.
    pub async fn info(&self) -> Result<ProcessInfo> {
        self.wait(Duration::ZERO).await
    }

    /// What it has written from `offset` on.
    pub async fn output(&self, offset: u64) -> Result<ProcessOutput> {
        let mut pieces = self.read(offset, false).await?;
        let (mut start, mut bytes) = (offset, Vec::new());
        while let Some(piece) = pieces.try_next().await? {
            // A gap means that older output was dropped meanwhile.
            if Some(piece.offset) != start.checked_add(bytes.len() as u64) {
                (start, bytes) = (piece.offset, Vec::new());
            }
            bytes.extend_from_slice(&piece.bytes);
            if bytes.len() >= MAX_READ {
                break;
            }
        }
        Ok(ProcessOutput { offset: start, bytes: bytes.into() })
    }

    /// Its output from `offset` on, as it is written, until it ends. This does not delay a release.
    pub async fn follow(&self, offset: u64) -> Result<BoxStream<'static, Result<ProcessOutput>>> {
        self.read(offset, true).await
    }

    async fn read(
        &self,
        offset: u64,
        follow: bool,
    ) -> Result<BoxStream<'static, Result<ProcessOutput>>> {
        let watching =
            self.watch(ProcessRequest::Read { name: self.name.clone(), offset, follow }).await?;
        let pieces = stream::try_unfold(
            (watching, self.sandbox.clone()),
            async |(mut watching, sandbox)| match watching
                .0
                .next()
                .await
                .map_err(|error| sandbox.explain(error))?
            {
                Incoming::Output(protocol::Output::Log { offset, bytes }) => {
                    Ok(Some((ProcessOutput { offset, bytes: bytes.into() }, (watching, sandbox))))
                }
                Incoming::Reply(_) => Ok(None),
                Incoming::Output(_) => Err(Error::unexpected_answer()),
            },
        );
        Ok(pieces.boxed())
    }

    /// Waits until it has ended or `timeout` has passed, and gives its state. For a service, that
    /// is the end of its present run. This does not delay a release.
    pub async fn wait(&self, timeout: impl Into<Option<Duration>>) -> Result<ProcessInfo> {
        let timeout_ms =
            timeout.into().map(|time| u64::try_from(time.as_millis()).unwrap_or(u64::MAX));
        let (mut call, _leave) =
            self.watch(ProcessRequest::Wait { name: self.name.clone(), timeout_ms }).await?;
        described(call.reply().await.map_err(|error| self.sandbox.explain(error))?)
    }

    async fn watch(&self, request: ProcessRequest) -> Result<(Call, Watching)> {
        self.sandbox.observe(self.sandbox.client.open(Request::Process { request })).await
    }

    /// Writes to its standard input.
    pub async fn write_stdin(&self, bytes: impl Into<Bytes>) -> Result<()> {
        self.send(bytes.into(), false).await
    }

    /// Ends its standard input.
    pub async fn close_stdin(&self) -> Result<()> {
        self.send(Bytes::new(), true).await
    }

    async fn send(&self, bytes: Bytes, close: bool) -> Result<()> {
        let request =
            Request::Process { request: ProcessRequest::Write { name: self.name.clone(), close } };
        self.sandbox
            .call(async {
                self.sandbox.client.open(request).await?.feed(stream::iter([Ok(bytes)])).await
            })
            .await
            .map(drop)
    }

    /// Sends a signal, such as 15 for SIGTERM, to its process group.
    pub async fn signal(&self, signal: i32) -> Result<()> {
        let request =
            ProcessRequest::Signal { name: self.name.clone(), signal: checked_signal(signal)? };
        self.sandbox.call(self.sandbox.client.processes(request)).await.map(drop)
    }

    /// Works even if the lease has been ended, since no release would kill such a process.
    pub(crate) async fn kill_lingering(&self) -> Result<()> {
        let request = ProcessRequest::Stop { name: self.name.clone(), grace_ms: 0 };
        self.sandbox.client.link().open(Request::Process { request }).await?.reply().await.map(drop)
    }

    /// Sends SIGTERM, kills what is left of it after `service_grace`, and forgets it.
    pub async fn stop(&self) -> Result<ProcessInfo> {
        let (sandbox, name) = (&self.sandbox, self.name.clone());
        let request = ProcessRequest::Stop {
            name: name.clone(),
            grace_ms: sandbox.lease.terms.service_grace.as_millis() as u64,
        };
        sandbox
            .call(async {
                if !sandbox.lease.is_borrowed {
                    sandbox
                        .as_owner(async move |mut owner| owner.set_service(&name, None).await)
                        .await?;
                }
                one(sandbox.client.processes(request).await?)
            })
            .await
    }
}

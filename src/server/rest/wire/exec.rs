use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Receipt, answer, query, request};
use crate::api::ProcessInfo;
use crate::model::{Command, ExitStatus};
use crate::server::rest::extract::{Answer, invalid, millis};

/// How bytes are written in JSON. `base64` keeps them exact. `utf8` gives U+FFFD for what is not text.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Encoding {
    #[default]
    #[serde(alias = "utf-8", alias = "text")]
    Utf8,
    Base64,
}

impl Encoding {
    pub fn encode(self, bytes: &[u8]) -> String {
        match self {
            Self::Utf8 => String::from_utf8_lossy(bytes).into_owned(),
            Self::Base64 => STANDARD.encode(bytes),
        }
    }

    pub fn decode(self, field: &str, text: String) -> Answer<Vec<u8>> {
        match self {
            Self::Utf8 => Ok(text.into_bytes()),
            Self::Base64 => STANDARD
                .decode(text)
                .map_err(|error| invalid(format!("`{field}` is not base64: {error}"))),
        }
    }

    /// How much of `bytes` can be encoded without splitting a character.
    pub fn whole_length(self, bytes: &[u8]) -> usize {
        let tail = bytes.len().saturating_sub(3)..bytes.len();
        let is_unfinished = |start: &usize| {
            str::from_utf8(&bytes[*start..])
                .is_err_and(|error| error.valid_up_to() == 0 && error.error_len().is_none())
        };
        tail.filter(|_| self == Self::Utf8).find(is_unfinished).unwrap_or(bytes.len())
    }
}

/// Declares a request that names a command, with these fields besides.
macro_rules! command_request {
    ($name:ident { $($extra:tt)* }) => {
        request! {
            pub struct $name {
                /// Text for the sandbox's shell. Give this or `argv`.
                #[schema(example = "echo hello")]
                pub command: Option<String>,
                /// A program and its arguments.
                pub argv: Option<Vec<String>>,
                /// Where to start, if not in `/workspace`.
                pub cwd: Option<String>,
                pub env: Option<BTreeMap<String, String>>,
                /// A name, `uid` or `uid:gid`.
                pub user: Option<String>,
                $($extra)*
            }
        }

        impl $name {
            fn take_command(&mut self) -> Answer<Command> {
                command(self.command.take(), self.argv.take(), self.cwd.take(), self.env.take(), self.user.take())
            }
        }
    };
}

macro_rules! exec_request {
    ($name:ident { $($extra:tt)* }) => {
        command_request!($name {
            /// Standard input, in `encoding`.
            pub stdin: Option<String>,
            /// For a streamed command: take its input from `/v1/commands/{command}/stdin`.
            pub stdin_open: Option<bool>,
            /// Kill it after this long, instead of after the template's `exec_timeout`.
            #[schema(minimum = 1, maximum = 86_400_000)]
            pub timeout_ms: Option<u64>,
            /// Give it no time limit.
            pub no_timeout: Option<bool>,
            pub encoding: Option<Encoding>,
            $($extra)*
        });

        impl $name {
            pub fn take_exec(&mut self, streamed: bool) -> Answer<(Command, Encoding)> {
                let (command, encoding) = (self.take_command()?, self.encoding.unwrap_or_default());
                let command = match (self.stdin.take(), self.stdin_open == Some(true)) {
                    (None, false) => command,
                    (Some(text), false) => command.stdin(encoding.decode("stdin", text)?),
                    (None, true) if streamed => command.piped_stdin(),
                    _ => return Err(invalid("`stdin_open` needs `Accept: text/event-stream`, and no `stdin`")),
                };
                match (millis("timeout_ms", self.timeout_ms, 1)?, self.no_timeout == Some(true)) {
                    (None, false) => Ok((command, encoding)),
                    (Some(_), true) => Err(invalid("give `timeout_ms` or `no_timeout`, not both")),
                    (limit, _) => Ok((command.timeout(limit), encoding)),
                }
            }
        }
    };
}

exec_request!(ExecRequest {});

exec_request!(TurnRequest {
    /// The template of a new scope.
    pub template: Option<String>,
    /// How long to wait for the scope's turn.
    #[schema(maximum = 86_400_000)]
    pub wait_ms: Option<u64>,
});

command_request!(ProcessRequest {
    #[schema(min_length = 1, max_length = 256, example = "web")]
    pub name: String,
    pub lifetime: Option<Lifetime>,
    /// Give it a terminal of this size.
    pub terminal: Option<TerminalSize>,
});

impl ProcessRequest {
    pub fn into_parts(mut self) -> Answer<(String, Command, crate::api::Lifetime)> {
        let lifetime = if self.lifetime == Some(Lifetime::Workspace) {
            crate::api::Lifetime::Workspace
        } else {
            crate::api::Lifetime::Lease
        };
        if matches!(self.name.as_str(), "." | "..") {
            return Err(invalid("`.` and `..` cannot name a process"));
        }
        let command = self.take_command()?;
        Ok((
            self.name,
            self.terminal.map(Into::into).into_iter().fold(command, Command::terminal),
            lifetime,
        ))
    }
}

fn command(
    text: Option<String>,
    argv: Option<Vec<String>>,
    cwd: Option<String>,
    env: Option<BTreeMap<String, String>>,
    user: Option<String>,
) -> Answer<Command> {
    let command = match (text, argv) {
        (Some(text), None) => Command::shell(text),
        (None, Some(argv)) => Command::argv(argv),
        _ => return Err(invalid("give either `command` or `argv`")),
    };
    let command = env
        .into_iter()
        .flatten()
        .fold(command.cwd(cwd.unwrap_or_default()), |command, (name, value)| {
            command.env(name, value)
        });
    let command = user.into_iter().fold(command, Command::user);
    Ok(command.check().map(|()| command)?)
}

/// `lease`, the default, ends it at release. `workspace` makes it a service.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Lifetime {
    Lease,
    Workspace,
}

request! {
    pub struct SignalRequest {
        /// Such as 2 for SIGINT or 15 for SIGTERM.
        #[schema(minimum = 1, maximum = 64)]
        pub signal: i32,
    }

    pub struct TerminalSize {
        #[schema(maximum = 65_535)]
        pub columns: u16,
        #[schema(maximum = 65_535)]
        pub rows: u16,
    }

    pub struct WaitRequest {
        /// Answer after this long even if it still runs.
        #[schema(maximum = 86_400_000)]
        pub timeout_ms: Option<u64>,
    }
}

query! {
    pub struct StdinQuery {
        /// End the input after this body.
        #[serde(default)]
        pub close: bool,
    }

    pub struct AttachQuery {
        /// Where to begin, in bytes of output.
        #[serde(default)]
        pub offset: u64,
    }

    pub struct OutputQuery {
        /// Where to begin, in bytes of output.
        #[serde(default)]
        pub offset: u64,
        #[serde(default)]
        #[param(inline)]
        pub encoding: Encoding,
    }
}

answer! {
    pub struct Exit {
        /// Null if a signal killed it, or if its status is not known.
        pub exit_code: Option<i32>,
        pub signal: Option<i32>,
        pub timed_out: bool,
        pub oom_killed: bool,
        /// Whether it was killed because the sandbox kept filling the disk.
        pub disk_killed: bool,
        /// Whether output past the template's `max_output` was dropped.
        pub truncated: bool,
    }

    pub struct ExecAnswer {
        #[serde(flatten)]
        pub exit: Exit,
        pub stdout: String,
        pub stderr: String,
    }

    pub struct TurnAnswer {
        #[serde(flatten)]
        pub exec: ExecAnswer,
        pub receipt: Receipt,
    }

    /// The data of a `stdout` or `stderr` event.
    pub struct Chunk {
        pub data: String,
    }

    pub struct Process {
        pub name: String,
        pub pid: u32,
        pub lifetime: Lifetime,
        /// Whether it, or anything that it started, still runs.
        pub running: bool,
        /// `running`, `ended`, `restarting` for a service that has failed, or `suspended` for one that
        /// was killed for filling the disk and waits for the next acquire.
        pub state: String,
        /// How often a service has been restarted after a failure, in this container.
        pub restarts: u32,
        pub exit_code: Option<i32>,
        pub signal: Option<i32>,
        pub oom_killed: bool,
        pub disk_killed: bool,
        pub output_bytes: u64,
    }

    /// A text message of an attached process.
    #[serde(tag = "type", rename_all = "snake_case")]
    pub enum TerminalNews {
        /// Output was no longer kept, and goes on from here.
        Skipped { offset: u64 },
        Exit(Process),
        Error(super::Failure),
    }

    /// Standard output and error, merged. The last 1 MiB is kept.
    pub struct ProcessOutput {
        /// Where `data` begins.
        pub offset: u64,
        /// The offset from which to read on.
        pub next_offset: u64,
        pub data: String,
    }
}

impl From<ExitStatus> for Exit {
    fn from(
        ExitStatus { code, signal, timed_out, oom_killed, disk_killed, truncated }: ExitStatus,
    ) -> Self {
        Self { exit_code: code, signal, timed_out, oom_killed, disk_killed, truncated }
    }
}

impl ExecAnswer {
    pub fn new(output: crate::model::Output, encoding: Encoding) -> Self {
        Self {
            exit: output.status.into(),
            stdout: encoding.encode(&output.stdout),
            stderr: encoding.encode(&output.stderr),
        }
    }
}

impl From<ProcessInfo> for Process {
    fn from(
        ProcessInfo { name, pid, lifetime, running, state, restarts, status, output_bytes }: ProcessInfo,
    ) -> Self {
        let lifetime = if lifetime == crate::api::Lifetime::Workspace {
            Lifetime::Workspace
        } else {
            Lifetime::Lease
        };
        let state = state.to_string();
        let ExitStatus { code: exit_code, signal, oom_killed, disk_killed, .. } =
            status.unwrap_or_default();
        Self {
            name,
            pid,
            lifetime,
            running,
            state,
            restarts,
            exit_code,
            signal,
            oom_killed,
            disk_killed,
            output_bytes,
        }
    }
}

impl From<TerminalSize> for crate::model::TerminalSize {
    fn from(TerminalSize { columns, rows }: TerminalSize) -> Self {
        Self { columns, rows }
    }
}

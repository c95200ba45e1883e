//! Commands and background processes.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use holdover_actors::Receipt;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{CredentialRequest, answer, query, request};
use crate::api::{Lifetime, ProcessInfo};
use crate::model::json::Failure;
use crate::model::{Cell, Command, ExitStatus, Output, TerminalSize};
use crate::server::rest::extract::millis;
use crate::server::sessions::{Answer, invalid};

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
                let command = match (self.command.take(), self.argv.take()) {
                    (Some(text), None) => Command::shell(text),
                    (None, Some(argv)) => Command::argv(argv),
                    _ => return Err(invalid("give either `command` or `argv`")),
                };
                let command = command.cwd(self.cwd.take().unwrap_or_default());
                let command = self.user.take().into_iter().fold(command, Command::user);
                let env = self.env.take().into_iter().flatten();
                let command = env.fold(command, |command, (name, value)| command.env(name, value));
                Ok(command.check().map(|()| command)?)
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
    /// Names the lease in logs, and to callers who time out waiting for it.
    #[schema(min_length = 1, max_length = 256)]
    pub label: Option<String>,
    /// Narrows the template's allowlist until the lease and its holds are over, for services too.
    #[schema(max_items = 1024, example = json!(["*.example.com"]))]
    pub allow: Option<Vec<String>>,
    /// How long holds may outlast the release, if that is less than the template's `max_defer`.
    #[schema(maximum = 86_400_000)]
    pub max_defer_ms: Option<u64>,
    /// Headers that the proxy adds until the lease and its holds are over. They are never stored or logged.
    #[schema(max_items = 64)]
    pub credentials: Option<Vec<CredentialRequest>>,
});

command_request!(ProcessRequest {
    #[schema(min_length = 1, max_length = 256, example = "web")]
    pub name: String,
    /// The default is `lease`.
    pub lifetime: Option<Lifetime>,
    /// Give it a terminal of this size.
    pub terminal: Option<TerminalSize>,
});

impl ProcessRequest {
    pub fn into_parts(mut self) -> Answer<(String, Command, Lifetime)> {
        if matches!(self.name.as_str(), "." | "..") {
            return Err(invalid("`.` and `..` cannot name a process"));
        }
        let command = self.terminal.into_iter().fold(self.take_command()?, Command::terminal);
        Ok((self.name, command, self.lifetime.unwrap_or(Lifetime::Lease)))
    }
}

impl CodeRequest {
    pub fn into_cell(self) -> Answer<Cell> {
        let cell = self.language.into_iter().fold(Cell::new(self.code), Cell::language);
        let cell =
            self.context.into_iter().fold(cell, Cell::context).cwd(self.cwd.unwrap_or_default());
        let cell =
            self.env.into_iter().flatten().fold(cell, |it, (name, value)| it.env(name, value));
        let cell = millis("timeout_ms", self.timeout_ms, 1)?.into_iter().fold(cell, Cell::timeout);
        Ok(cell.checked_context().map(|_| cell)?)
    }
}

request! {
    pub struct CodeRequest {
        #[schema(example = "1 + 1")]
        pub code: String,
        /// The language or the name of one of the image's Jupyter kernels. A new context's default is `python`.
        #[schema(min_length = 1, max_length = 128)]
        pub language: Option<String>,
        /// Names a kernel that shares no variables with others. The default is the language.
        #[schema(min_length = 1, max_length = 128)]
        pub context: Option<String>,
        /// Variables for this cell alone, in a kernel for Python.
        pub env: Option<BTreeMap<String, String>>,
        /// Where its kernel starts, if that is new.
        pub cwd: Option<String>,
        /// Interrupt it after this long, instead of after the template's `exec_timeout`.
        #[schema(minimum = 1, maximum = 86_400_000)]
        pub timeout_ms: Option<u64>,
    }

    pub struct SignalRequest {
        /// Such as 2 for SIGINT or 15 for SIGTERM.
        #[schema(minimum = 1, maximum = 64)]
        pub signal: i32,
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
    pub struct ExecAnswer {
        #[serde(flatten)]
        pub exit: ExitStatus,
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

    /// A text message of an attached process.
    #[serde(tag = "type", rename_all = "snake_case")]
    pub enum TerminalNews {
        /// Output was no longer kept, and goes on from here.
        Skipped { offset: u64 },
        Exit(ProcessInfo),
        Error(Failure),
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

impl ExecAnswer {
    pub fn new(Output { status, stdout, stderr }: Output, encoding: Encoding) -> Self {
        Self { exit: status, stdout: encoding.encode(&stdout), stderr: encoding.encode(&stderr) }
    }
}

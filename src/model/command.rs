//! Commands, their exit statuses and their output.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytes::Bytes;
use holdover_guest::protocol::{self, Launch, MAX_LIST, Program};
use serde::{Deserialize, Serialize};

use super::bytes_of;
use crate::model::{Error, Result};

/// Something to run in a sandbox. Text converts to a shell command.
///
/// ```
/// use std::time::Duration;
/// use holdover::Command;
///
/// let tests = Command::shell("pytest -q | tail -n 20").cwd("app").timeout(Duration::from_secs(60));
/// let count = Command::argv(["wc", "-c"]).stdin("some text");
/// ```
#[derive(Clone)]
#[must_use]
pub struct Command {
    program: Program,
    cwd: PathBuf,
    env: Vec<(String, String)>,
    user: Option<String>,
    terminal: Option<TerminalSize>,
    child: Option<u32>,
    pub(crate) input: Option<Input>,
    /// `None` is the template's, and `Some(None)` is no limit.
    pub(crate) timeout: Option<Option<Duration>>,
    pub(crate) max_output: Option<u64>,
}

#[derive(Clone)]
pub(crate) enum Input {
    Bytes(Bytes),
    Piped,
}

impl Command {
    /// Text for the template's shell. It appears in no process's arguments.
    pub fn shell(text: impl AsRef<[u8]>) -> Self {
        Self::new(Program::Shell { text: text.as_ref().to_vec(), shell: None })
    }

    /// A program and its arguments, which no shell interprets.
    pub fn argv(argv: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        Self::new(Program::Argv {
            argv: argv.into_iter().map(|argument| argument.as_ref().as_bytes().to_vec()).collect(),
        })
    }

    fn new(program: Program) -> Self {
        Self {
            program,
            cwd: PathBuf::new(),
            env: Vec::new(),
            user: None,
            terminal: None,
            child: None,
            input: None,
            timeout: None,
            max_output: None,
        }
    }

    /// Where it starts, if not in `/workspace`.
    pub fn cwd(self, path: impl AsRef<Path>) -> Self {
        Self { cwd: path.as_ref().to_owned(), ..self }
    }

    /// Sets a variable. Holdover stores the value only if the command is a service.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// Who runs it, if not the template's user: a name, `uid` or `uid:gid`.
    pub fn user(self, user: impl Into<String>) -> Self {
        Self { user: Some(user.into()), ..self }
    }

    /// Its standard input, which is otherwise empty.
    pub fn stdin(self, bytes: impl Into<Bytes>) -> Self {
        Self { input: Some(Input::Bytes(bytes.into())), ..self }
    }

    /// Leaves its standard input open, for [`Execution::stdin`](crate::Execution::stdin).
    pub fn piped_stdin(self) -> Self {
        Self { input: Some(Input::Piped), ..self }
    }

    /// Kills it, and all that it started, after this long. `None` is no limit. Without this call
    /// the template's `exec_timeout` applies.
    pub fn timeout(self, limit: impl Into<Option<Duration>>) -> Self {
        Self { timeout: Some(limit.into()), ..self }
    }

    /// Keeps at most this many bytes of each output. Without this call, a buffered command keeps
    /// the template's `max_output`, and a streamed one everything.
    pub fn max_output(self, bytes: u64) -> Self {
        Self { max_output: Some(bytes), ..self }
    }

    /// Gives it a terminal, when it is started as a background process.
    pub fn terminal(self, size: TerminalSize) -> Self {
        Self { terminal: Some(size), ..self }
    }

    /// Has `program` run its text, instead of the template's shell.
    #[cfg(feature = "mcp")]
    pub(crate) fn with_shell(mut self, program: &str) -> Self {
        if let Program::Shell { shell, .. } = &mut self.program {
            *shell = Some(program.to_owned());
        }
        self
    }

    /// Adds variables that its own override, and names the child that it ends with.
    pub(crate) fn under(mut self, env: &[(String, String)], child: Option<u32>) -> Self {
        self.env.splice(..0, env.iter().cloned());
        Self { child, ..self }
    }

    /// Its text, and who runs it, for the audit trail.
    pub(crate) fn describe(&self) -> (String, Option<String>) {
        let quoted = |word: &Vec<u8>| {
            let word = String::from_utf8_lossy(word);
            let is_plain = |c: char| c.is_alphanumeric() || "-_./=:,+@%".contains(c);
            if !word.is_empty() && word.chars().all(is_plain) {
                word.into()
            } else {
                format!("'{}'", word.replace('\'', r"'\''"))
            }
        };
        let text = match &self.program {
            Program::Shell { text, .. } => String::from_utf8_lossy(text).into_owned(),
            Program::Argv { argv } => argv.iter().map(quoted).collect::<Vec<String>>().join(" "),
        };
        (text, self.user.clone())
    }

    /// Fails if it could not be run, so that no sandbox need be started to find that out.
    pub fn check(&self) -> Result<()> {
        self.launch().map(drop)
    }

    pub(crate) fn launch(&self) -> Result<Launch> {
        let invalid = |message: String| Err(Error::InvalidRequest(message));
        match &self.program {
            Program::Shell { text, .. } if text.contains(&0) => {
                return invalid(
                    "shell text cannot hold a NUL byte; pass such data as input".into(),
                );
            }
            Program::Argv { argv } if argv.first().is_none_or(Vec::is_empty) => {
                return invalid("`argv` needs a program to run".into());
            }
            Program::Argv { argv } if argv.iter().any(|argument| argument.contains(&0)) => {
                return invalid("an argument cannot hold a NUL byte".into());
            }
            Program::Argv { argv } if argv.len() > MAX_LIST => {
                return invalid(format!("a command takes at most {MAX_LIST} arguments; use xargs"));
            }
            _ if self.env.len() > MAX_LIST / 2 => {
                return invalid(format!("a command takes at most {} variables", MAX_LIST / 2));
            }
            _ => {}
        }
        check_variables(&self.env)?;
        let command = protocol::Command {
            program: self.program.clone(),
            cwd: bytes_of(&self.cwd)?,
            env: self.env.clone(),
            user: self.user.clone(),
        };
        Ok(Launch {
            command,
            stdin: self.input.is_some(),
            terminal: self.terminal.map(Into::into),
            child: self.child,
        })
    }
}

pub(crate) fn is_valid_variable(name: &str, value: &str) -> bool {
    !name.is_empty() && !name.contains(['=', '\0']) && !value.contains('\0')
}

pub(crate) fn check_variables(env: &[(String, String)]) -> Result<()> {
    match env.iter().find(|(name, value)| !is_valid_variable(name, value)) {
        Some((name, _)) => Err(Error::InvalidRequest(format!(
            "the variable {name:.64?} needs a name without `=`, and no NUL bytes"
        ))),
        None => Ok(()),
    }
}

impl fmt::Debug for Command {
    /// Shows nothing, since a command's text and environment must stay out of logs.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Command").finish_non_exhaustive()
    }
}

impl From<&str> for Command {
    fn from(text: &str) -> Self {
        Self::shell(text)
    }
}

impl From<String> for Command {
    fn from(text: String) -> Self {
        Self::shell(text)
    }
}

impl From<&String> for Command {
    fn from(text: &String) -> Self {
        Self::shell(text)
    }
}

/// How a command ended. A program that does not exist ends with code 127, as in a shell.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema), schema(as = Exit))]
#[non_exhaustive]
pub struct ExitStatus {
    /// The status that it exited with, unless a signal killed it or that is not known.
    #[serde(rename = "exit_code")]
    pub code: Option<i32>,
    /// The signal that killed it.
    pub signal: Option<i32>,
    /// Whether it was killed because its time ran out.
    pub timed_out: bool,
    /// Whether it failed while the kernel was killing the sandbox's processes for memory.
    pub oom_killed: bool,
    /// Whether it was killed because the sandbox kept filling the disk.
    pub disk_killed: bool,
    /// Whether some of its output was dropped.
    pub truncated: bool,
}

impl ExitStatus {
    /// Whether it exited with 0, in time.
    pub fn success(&self) -> bool {
        self.code == Some(0) && !self.timed_out
    }
}

impl From<protocol::Exit> for ExitStatus {
    fn from(
        protocol::Exit { code, signal, timed_out, oom_killed, disk_killed, truncated }: protocol::Exit,
    ) -> Self {
        Self { code, signal, timed_out, oom_killed, disk_killed, truncated }
    }
}

impl fmt::Display for ExitStatus {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.code, self.signal) {
            _ if self.timed_out => formatter.write_str("timed out"),
            _ if self.disk_killed => formatter.write_str("was killed for filling the disk"),
            _ if self.oom_killed => formatter.write_str("ran out of memory"),
            (Some(code), _) => write!(formatter, "exited with {code}"),
            (None, Some(signal)) => write!(formatter, "was killed by signal {signal}"),
            (None, None) => formatter.write_str("ended with an unknown status"),
        }
    }
}

/// All that a buffered command gave.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Output {
    /// How it ended.
    pub status: ExitStatus,
    /// Its standard output, byte for byte.
    pub stdout: Vec<u8>,
    /// Its standard error, byte for byte.
    pub stderr: Vec<u8>,
}

impl Output {
    /// Its standard output as text, with U+FFFD for whatever is not UTF-8.
    pub fn stdout_text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.stdout)
    }

    /// Its standard error as text, with U+FFFD for whatever is not UTF-8.
    pub fn stderr_text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.stderr)
    }
}

/// The size of a terminal, in characters.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
pub struct TerminalSize {
    /// Its width.
    #[cfg_attr(feature = "server", schema(maximum = 65_535))]
    pub columns: u16,
    /// Its height.
    #[cfg_attr(feature = "server", schema(maximum = 65_535))]
    pub rows: u16,
}

impl Default for TerminalSize {
    fn default() -> Self {
        Self { columns: 80, rows: 24 }
    }
}

impl From<TerminalSize> for protocol::TerminalSize {
    fn from(TerminalSize { columns, rows }: TerminalSize) -> Self {
        Self { columns, rows }
    }
}

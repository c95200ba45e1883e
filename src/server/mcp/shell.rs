//! Chooses the shell for a model's commands. Models write bash even when told otherwise.

use crate::api::Sandbox;
use crate::model::{Command, ExitStatus, Result};

/// A template's `shell` when nobody has chosen one.
const DEFAULT_SHELL: &str = "/bin/sh";
const BASH: &str = "bash";

pub struct Shell(String);

impl Shell {
    /// The template's shell if the operator chose one, and otherwise bash where it runs. A sandbox
    /// may install or break bash at any time, so the answer is not kept.
    pub async fn of(sandbox: &Sandbox) -> Result<Self> {
        let configured = &sandbox.lease.terms.shell;
        // Not as one of the caller's commands, which are recorded.
        let probe = sandbox.client.exec(Command::argv([BASH, "--version"]), &sandbox.lease.terms);
        let takes_bash = configured == DEFAULT_SHELL && sandbox.call(probe).await?.status.success();
        Ok(Self(if takes_bash { BASH } else { configured }.to_owned()))
    }

    pub fn command(&self, text: String, cwd: Option<String>) -> Command {
        let command = Command::shell(text).cwd(cwd.unwrap_or_default());
        if self.0 == BASH { command.with_shell(BASH) } else { command }
    }

    /// Names the shell after a failure that bash's syntax or built-in commands may have caused.
    pub fn note(&self, status: ExitStatus) -> Option<String> {
        (matches!(status.code, Some(2 | 127)) && !self.0.ends_with(BASH))
            .then(|| format!("\n[the shell is {}, not bash]", self.0))
    }
}

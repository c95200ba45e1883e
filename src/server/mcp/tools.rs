//! Does what each tool says. Each call is a whole turn, so its work is saved before it answers.

use std::path::Path;
use std::time::Duration;

use futures_util::{FutureExt, TryStreamExt};
use holdover_actors::Scope;
use rmcp::model::JsonObject;
use tokio_util::sync::CancellationToken;

use super::arguments::{self, Action, Edit, Read, Rollback, Services, Write, parse};
use super::clip::{self, Clip};
use super::shell::Shell;
use super::{ToolAnswer, cells};
use crate::api::{Acquire, Lifetime, ProcessInfo, ProcessState, Sandbox, Search, TerminalEvent};
use crate::model::{Cell, Command, Error, Result, printable};
use crate::server::problem::Problem;
use crate::server::sessions::idempotency::Ticket;
use crate::server::sessions::turn::{Finished, Turn};
use crate::server::sessions::{Answer, Caller, Resource, invalid};
use crate::support::runtime::random_id;

const DEFAULT_TIMEOUT_SECONDS: u64 = 120;
const MAX_FOUND: usize = 500;
/// How long the last of a command's processes get to end before they count as left running.
const SETTLING: Duration = Duration::from_millis(100);
/// A service that fails within this time is reported as failed, with its output.
const STARTING: Duration = Duration::from_millis(500);

/// The tools of one scope, which the operator chose.
#[derive(Clone)]
pub struct Tools {
    caller: Caller,
    scope: Scope,
    template: Option<String>,
}

impl From<String> for ToolAnswer {
    fn from(text: String) -> Self {
        Self::new(text, false)
    }
}

/// A call that took effect must not look as if it had not, or the model would repeat it.
fn report(finished: Finished<impl Into<ToolAnswer>>) -> Answer<ToolAnswer> {
    let text = match finished {
        Finished::Saved(answer, _) => return Ok(answer.into()),
        Finished::Failed(error) => return Err(advised(error)),
        Finished::Unsaved(Ok(answer), unsaved) => {
            let ToolAnswer { text, .. } = answer.into();
            format!("{text}\n[that was done, but the sandbox could not be saved: {unsaved}]")
        }
        Finished::Unsaved(Err(error), unsaved) => {
            format!("{}\n[also, the sandbox could not be saved: {unsaved}]", advised(error))
        }
    };
    Ok(ToolAnswer::new(text, true))
}

/// The error, with a way out that a model can take, which has these tools and no command line.
fn advised(error: Error) -> Problem {
    let detail = match &error {
        Error::SnapshotNotFound(which) => {
            format!("there is no snapshot {which}; `history` lists them")
        }
        Error::ScopeNotFound(_) => {
            "there are no snapshots yet; the first call that uses the sandbox makes one".into()
        }
        Error::PathNotSaved(path) => format!(
            "no snapshot covers {path}; write under /workspace, or use `run` for a file that need not be kept"
        ),
        other => other.to_string(),
    };
    Problem { detail, ..error.into() }
}

fn shown(path: &Path) -> String {
    printable(&path.to_string_lossy())
}

fn checked_timeout(seconds: Option<u64>) -> Answer<u64> {
    let seconds = Some(seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS));
    let seconds = seconds.filter(|seconds| (1..=86_400).contains(seconds));
    seconds.ok_or_else(|| invalid("`timeout_seconds` must be between 1 and 86400"))
}

impl Tools {
    pub async fn new(caller: &Caller, scope: Scope, template: Option<String>) -> Answer<Self> {
        let template = caller.template_for(&scope, template).await?;
        Ok(Self { caller: caller.clone(), scope, template })
    }

    pub async fn call(&self, name: &str, arguments: JsonObject) -> Answer<ToolAnswer> {
        match name {
            "run" => self.run(parse(arguments)?).await,
            "run_code" => self.run_code(parse(arguments)?).await,
            "read" => self.in_turn(parse(arguments)?, read).await,
            "write" => self.in_turn(parse(arguments)?, write).await,
            "edit" => self.in_turn(parse(arguments)?, edit).await,
            "search" => self.in_turn(parse(arguments)?, search).await,
            "services" => self.in_turn(parse(arguments)?, services).await,
            "history" => self.history(parse(arguments)?).await.map(Into::into).map_err(advised),
            "rollback" => self.rollback(parse(arguments)?).await.map(Into::into).map_err(advised),
            _ => Err(invalid(format!("there is no tool {name:.100?}"))),
        }
    }

    async fn begin(&self) -> Answer<Turn> {
        let acquire = self.caller.holdover().acquire(self.scope.clone());
        let acquire = self.template.iter().fold(acquire, Acquire::template);
        Turn::begin(acquire, &mut Ticket::without_key(&self.caller)).await
    }

    async fn in_turn<A, T: Into<ToolAnswer>, F: Future<Output = Result<T>>>(
        &self,
        arguments: A,
        tool: impl FnOnce(Sandbox, A) -> F,
    ) -> Answer<ToolAnswer> {
        report(self.begin().await?.run(|sandbox| tool(sandbox, arguments)).await)
    }

    async fn run(&self, arguments: arguments::Run) -> Answer<ToolAnswer> {
        let seconds = checked_timeout(arguments.timeout_seconds)?;
        Command::shell(&arguments.command).check()?;
        let (holdover, abandoned) = (self.caller.holdover().clone(), CancellationToken::new());
        let _abandon_on_drop = abandoned.clone().drop_guard();
        let given_up = async move {
            tokio::select! {
                () = tokio::time::sleep(Duration::from_secs(seconds)) => format!("timed out after {seconds} s, and was killed"),
                () = abandoned.cancelled() => "was cancelled".into(),
                () = holdover.closing() => "was killed, because Holdover is closing".into(),
            }
        };
        // No release kills this command, so the turn outlives an abandoned call in order to kill it.
        let turn = self.begin().await?.run(|sandbox| run(sandbox, arguments, given_up));
        report(self.caller.holdover().io().run_to_end(turn.map(Ok)).await?)
    }

    async fn run_code(&self, arguments: arguments::RunCode) -> Answer<ToolAnswer> {
        let arguments::RunCode { code, language, context, timeout_seconds } = arguments;
        let cell = Cell::new(code).timeout(Duration::from_secs(checked_timeout(timeout_seconds)?));
        let cell = context
            .into_iter()
            .fold(language.into_iter().fold(cell, Cell::language), Cell::context);
        cell.checked_context()?;
        self.in_turn(cell, async |sandbox: Sandbox, cell| {
            sandbox.run_code(cell).await.map(cells::answer)
        })
        .await
    }

    async fn history(&self, arguments: arguments::History) -> Result<String> {
        let holdover = self.caller.holdover();
        if let Some(number) = arguments.snapshot {
            let _slot = self.caller.take(Resource::Search, 1).await?;
            let changes = holdover.diff(&self.scope, None, number).await?;
            let lines =
                changes.iter().map(|change| format!("{:?} {}", change.kind, shown(&change.path)));
            return Ok(clip::list(lines, false, "It changed no file.", "more files changed"));
        }
        let snapshots = match holdover.snapshots(&self.scope).await {
            Err(Error::ScopeNotFound(_)) => Vec::new(),
            snapshots => snapshots?,
        };
        let lines = snapshots.iter().map(|snapshot| {
            let at = humantime::format_rfc3339_seconds(snapshot.created_at);
            let (number, changed) = (snapshot.number, snapshot.changed_files);
            let (origin, names) = (snapshot.origin.as_str(), snapshot.names.join(" "));
            format!("snapshot {number}: {at}, {origin}, {changed} changed file(s) {names}")
        });
        Ok(clip::list(lines, false, "There are no snapshots yet.", "there are older ones"))
    }

    async fn rollback(&self, Rollback { snapshot }: Rollback) -> Result<String> {
        let _slot = self.caller.take(Resource::Rewrite, 1).await?;
        let made = self.caller.holdover().rollback(&self.scope, snapshot).await?.number;
        Ok(format!("The files are as they were in snapshot {snapshot}. This is snapshot {made}."))
    }
}

async fn run(
    sandbox: Sandbox,
    arguments: arguments::Run,
    given_up: impl Future<Output = String>,
) -> Result<ToolAnswer> {
    let shell = Shell::of(&sandbox).await?;
    let command = shell.command(arguments.command, arguments.cwd);
    let name = format!("run-{:.6}", random_id());
    let mut activity = sandbox.record("command", || command.describe()).await?;
    let (process, mut clip) =
        (sandbox.start_unrecorded(&name, command, false).await?, Clip::default());
    let follow = async {
        let mut attached = process.attach(0).await?;
        while let Some(TerminalEvent::Output(output)) = attached.try_next().await? {
            clip.push(&output);
        }
        process.wait(SETTLING).await
    };
    let ended = tokio::select! {
        info = follow => info.map_err(|error| format!("was cut off: {error}")),
        why = given_up => Err(why),
    };
    let mut status = match &ended {
        Ok(info) => {
            let status = info.status.unwrap_or_default();
            activity.exited(status);
            format!("[the command {status}]{}", shell.note(status).unwrap_or_default())
        }
        Err(why) => {
            activity.end(why, None);
            format!("[the command {why}]")
        }
    };
    if ended.as_ref().is_ok_and(|info| info.running) {
        status.push_str(&format!(
            "\n[what it left running is in `services` as {name}, until the sandbox stops]"
        ));
    } else if let Err(error) = process.kill_lingering().await {
        // The command's output is still worth more to the model than this error alone.
        status.push_str(&format!("\n[its processes could not be cleared away: {error}]"));
    }
    let output = clip.text();
    let gap = if output.is_empty() || output.ends_with('\n') { "" } else { "\n" };
    Ok(ToolAnswer::new(format!("{output}{gap}{status}"), ended.is_err()))
}

async fn read(sandbox: Sandbox, Read { path, first_line, line_count }: Read) -> Result<String> {
    let first = first_line.unwrap_or(1);
    let lines = sandbox.read_lines(&path, first, line_count.unwrap_or(2000)).await?;
    if lines.text.contains('\0') {
        return Err(Error::InvalidRequest(format!(
            "{path:?} is not a text file; look at it with `run`"
        )));
    }
    let numbered = lines.text.split_terminator('\n').zip(first..);
    let numbered = numbered.map(|(line, number)| format!("{number}\t{line}"));
    let is_last = lines.text.split_terminator('\n').nth(1).is_none() && !lines.more;
    Ok(match clip::fit(numbered) {
        (_, 0, _) => format!("[the file has no line {first}]"),
        (text, 1, true) if text.len() > clip::MAX_TEXT => {
            let next = format!(", or read on with first_line = {}", first + 1);
            let next = if is_last { "" } else { &next };
            format!(
                "{text}[line {first} is truncated; see the rest of it with `run` and `cut -b`{next}]"
            )
        }
        (text, count, was_cut) if was_cut || lines.more => {
            format!("{text}[truncated; read on with first_line = {}]", first + count as u64)
        }
        (text, ..) => text,
    })
}

async fn write(sandbox: Sandbox, Write { path, content, append }: Write) -> Result<String> {
    match append {
        true => sandbox.append(&path, &content).await?,
        false => sandbox.write(&path, &content).await?,
    }
    Ok(format!("Wrote {} bytes to {path}.", content.len()))
}

async fn edit(sandbox: Sandbox, Edit { path, old, new }: Edit) -> Result<String> {
    sandbox.edit(&path, old, new).await.map(|()| format!("Edited {path}."))
}

async fn search(
    sandbox: Sandbox,
    arguments::Search { pattern, glob, path, ignore_case }: arguments::Search,
) -> Result<String> {
    let (path, narrow) = (path.unwrap_or_default(), "narrow the search to see the rest");
    let Some(pattern) = pattern else {
        let glob =
            glob.ok_or_else(|| Error::InvalidRequest("give `pattern`, `glob` or both".into()))?;
        let glob = if glob.contains('/') { glob } else { format!("**/{glob}") };
        let glob = Path::new(&globset::escape(&path)).join(glob);
        let found = sandbox.glob(&glob.to_string_lossy(), MAX_FOUND).await?;
        let paths = found.items.iter().map(|path| shown(path));
        return Ok(clip::list(paths, found.truncated, "No file matches.", narrow));
    };
    let search = Search::regex(pattern).path(path).ignore_case(ignore_case).limit(MAX_FOUND);
    let found = sandbox.search(glob.into_iter().fold(search, Search::glob)).await?;
    let lines = found.items.iter().map(|it| format!("{}:{}:{}", shown(&it.path), it.line, it.text));
    Ok(clip::list(lines, found.truncated, "No line matches.", narrow))
}

fn state(process: &ProcessInfo) -> String {
    let (name, status) = (&process.name, process.status.unwrap_or_default());
    match process.state {
        ProcessState::Running if process.restarts == 0 => format!("{name} is running"),
        ProcessState::Running => {
            format!("{name} is running, after {} restart(s)", process.restarts)
        }
        ProcessState::Restarting => {
            format!("{name} {status}, and will be restarted until you stop it")
        }
        ProcessState::Suspended => format!("{name} {status}, and starts again with your next call"),
        ProcessState::Ended => format!("{name} {status}"),
    }
}

async fn services(
    sandbox: Sandbox,
    Services { action, name, command, cwd }: Services,
) -> Result<ToolAnswer> {
    let needed = |field: &str| Error::InvalidRequest(format!("this action needs `{field}`"));
    let (name, mut is_error) = (name.ok_or_else(|| needed("name")), false);
    let with_output = async |info: ProcessInfo| {
        let mut clip = Clip::default();
        clip.push(&sandbox.process(&info.name).output(0).await?);
        Ok::<_, Error>(format!("[{}]\n{}", state(&info), clip.text()))
    };
    let text = match action {
        Action::List => {
            let all = sandbox.processes().await?;
            clip::list(all.iter().map(state), false, "There are no services.", "there are more")
        }
        Action::Logs => with_output(sandbox.process(name?).info().await?).await?,
        Action::Stop => format!("Stopped {}.", sandbox.process(name?).stop().await?.name),
        Action::Start => {
            let command =
                Shell::of(&sandbox).await?.command(command.ok_or_else(|| needed("command"))?, cwd);
            let started = sandbox.start_process(name?, command, Lifetime::Workspace).await?;
            let info = sandbox.process(started.name).wait(STARTING).await?;
            let has_failed = !info.running && !info.status.is_some_and(|status| status.success());
            is_error = has_failed || info.restarts > 0;
            with_output(info).await?
        }
    };
    Ok(ToolAnswer::new(text, is_error))
}

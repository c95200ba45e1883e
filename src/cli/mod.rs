//! The `holdover` command.
//!
//! Every command is a client of the HTTP API. Where no server runs, the command starts one of its
//! own on loopback for as long as it lasts, so the embedded and the remote case are the same code.

/// Formats one of Holdover's own messages, and writes it to stderr.
macro_rules! say {
    ($($message:tt)*) => { $crate::cli::say(format_args!($($message)*)) };
}

/// Formats a [`Failure::Other`].
macro_rules! failure {
    ($($message:tt)*) => { $crate::cli::Failure::Other(format!($($message)*)) };
}

mod args;

mod client;
mod companion;
mod connect;
mod copy;
mod forward;
mod history;
mod mcp;
mod offline;
mod operations;
mod output;
mod oversight;
mod progress;
mod run;
mod scopes;
mod screen;
mod serve;
mod services;
mod shell;
mod signals;
mod turn;

use std::io;

use clap::{CommandFactory, Parser};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use crate::model::{ExitStatus, printable};
use crate::server::problem::Problem;
use crate::server::rest::wire;
use args::{Args, ClientCommand, Command, Global, LogFormat};
use client::{Client, Fetch};
use signals::Signals;

/// The status of Holdover's own failures, as `docker run` and `env` have it.
const FAILED: i32 = 125;

/// Why a command failed.
#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Library(#[from] crate::model::Error),
    #[error("{0}")]
    Refused(Problem),
    #[error("{0}")]
    Other(String),
    /// Whoever reads our output has stopped, as `head` does.
    #[error("the output was closed")]
    OutputClosed,
    #[error("interrupted")]
    Interrupted(i32),
}

impl Failure {
    fn code(&self) -> &str {
        if let Self::Refused(problem) = self { &problem.code } else { "" }
    }

    fn writing_output(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::BrokenPipe {
            Self::OutputClosed
        } else {
            failure!("cannot write the output: {error}")
        }
    }

    fn at(path: &std::path::Path) -> impl Fn(io::Error) -> Self {
        move |error| failure!("{path:?}: {}", crate::model::root_cause(&error))
    }
}

type Outcome<T = ()> = Result<T, Failure>;

/// A program's status as a shell gives it, if it is known.
fn shell_status(status: ExitStatus) -> Option<i32> {
    status.code.or(status.signal.map(|signal| 128 + signal))
}

fn say(message: impl std::fmt::Display) {
    // If stderr is closed there is nowhere left to say so.
    drop(io::Write::write_all(
        &mut io::stderr(),
        format!("holdover: {}\n", printable(&message.to_string())).as_bytes(),
    ));
}

/// Runs the command line, and exits.
pub fn main() -> ! {
    let args = Args::try_parse().unwrap_or_else(|error| {
        drop(error.print());
        std::process::exit(if error.use_stderr() { FAILED } else { 0 })
    });
    start_logging(&args);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let outcome = runtime
        .as_ref()
        .map_err(|error| failure!("cannot start: {error}"))
        .and_then(|runtime| runtime.block_on(execute(args)));
    // Without dropping the runtime, which would wait for a read of the terminal.
    std::process::exit(match outcome {
        Ok(status) => status,
        Err(Failure::Interrupted(signal)) => 128 + signal,
        Err(Failure::OutputClosed) => 128 + signals::SIGPIPE,
        Err(failure) => {
            say(failure);
            FAILED
        }
    })
}

fn start_logging(Args { global, command }: &Args) {
    let level = global.log.unwrap_or(if matches!(command, Command::Serve { .. }) {
        LevelFilter::INFO
    } else {
        LevelFilter::OFF
    });
    // Other crates' debug logs hold request bodies, and so secrets.
    let filter =
        Targets::new().with_target("holdover", level).with_default(level.min(LevelFilter::WARN));
    let (subscriber, lines) = (
        tracing_subscriber::registry().with(filter),
        tracing_subscriber::fmt::layer().with_writer(io::stderr),
    );
    match global.log_format {
        LogFormat::Json => subscriber.with(lines.json().flatten_event(true)).init(),
        LogFormat::Text => {
            subscriber.with(lines.with_ansi(io::IsTerminal::is_terminal(&io::stderr()))).init()
        }
    }
}

async fn execute(Args { global, command }: Args) -> Outcome<i32> {
    match command {
        Command::Client(command) => return with_server(&global, command).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Args::command(), "holdover", &mut script);
            output::print(&script)
        }
        Command::Serve { listen } => serve::serve(&global, listen).await,
        Command::Ui => oversight::page(&global).await,
        Command::E2b(args::E2bCommand::Env) => oversight::e2b_variables(&global).await,
        Command::Companion => return companion::accompany(&global).await,
        Command::InitPod { protocol, isolate } => {
            let Err(error) = crate::engine::kubernetes::init_pod(protocol, isolate) else {
                return Ok(0);
            };
            say(&error);
            return Ok(error.status());
        }
        Command::Migrate(args) => offline::migrate(&global, args).await,
        Command::Backup { folder } => offline::backup(&global, &folder).await,
        Command::Recover => offline::recover(&global).await,
    }
    .map(|()| 0)
}

async fn with_server(global: &Global, command: ClientCommand) -> Outcome<i32> {
    let mut signals = Signals::listen()?;
    let connection = connect::connect(global, command.needs()).await?;
    let outcome = dispatch(&connection.client, command, &mut signals).await;
    // The command's own failure is the one to report, and closing would only repeat it.
    let closed = connection.close(outcome.is_err(), &mut signals).await;
    outcome.and_then(|status| closed.map(|()| status))
}

async fn dispatch(client: &Client, command: ClientCommand, signals: &mut Signals) -> Outcome<i32> {
    use ClientCommand::*;
    match command {
        Run(args) => return run::run(client, args, signals).await,
        Shell(args) => return shell::shell(client, args, signals).await,
        Forward { scope, port, local_port } => {
            forward::forward(client, &scope, port, local_port, signals).await
        }
        Mcp { scope, template } => signals.interrupt(mcp::serve(client, &scope, template)).await,
        Cp { source, destination } => copy::copy(client, &source, &destination, signals).await,
        Service(command) => services::dispatch(client, command, signals).await,
        Doctor { format } => operations::doctor(client, format, signals).await,
        Simple(command) => signals.interrupt(simple(client, command)).await,
    }
    .map(|()| 0)
}

async fn simple(client: &Client, command: args::SimpleCommand) -> Outcome {
    use args::SimpleCommand::*;
    match command {
        Ls { path: None, format, .. } => scopes::list(client, format).await,
        Ls { path: Some(path), snapshot, format } => {
            history::list(client, &path, &snapshot, format).await
        }
        Cat { path, snapshot } => history::cat(client, &path, &snapshot).await,
        Events { scope, format } => scopes::events(client, scope, format).await,
        Release { scope } => scopes::release(client, &scope).await,
        Stop { scope } => scopes::act(client, &scope, "/stop").await,
        Discard { scope } => scopes::act(client, &scope, "/discard").await,
        Rm { scope } => client.scope(&scope)?.delete("").done().await,
        Ps { scope, format } => oversight::processes(client, &scope, format).await,
        Usage { format } => oversight::usage(client, format).await,
        Reload => oversight::reload(client).await,
        Preview { scope, revoke: Some(id), .. } => {
            client.scope(&scope)?.at("previews", &id)?.delete("").done().await
        }
        Preview { scope, port: Some(port), ttl, format, .. } => {
            oversight::preview(client, &scope, port, ttl, format).await
        }
        Preview { scope, format, .. } => oversight::previews(client, &scope, format).await,
        Log { scope, commands: true, format } => oversight::commands(client, &scope, format).await,
        Log { scope, format, .. } => history::log(client, &scope, format).await,
        Diff(args) => history::diff(client, args).await,
        Tag { scope, name, snapshot } => history::tag(client, &scope, &name, snapshot).await,
        Untag { scope, name } => client.scope(&scope)?.at("names", &name)?.delete("").done().await,
        Rollback { scope, snapshot } => history::rollback(client, &scope, snapshot).await,
        Fork { scope, to, snapshot } => history::fork(client, &scope, &to, snapshot).await,
        Upgrade { scope: Some(scope), yes, .. } => history::upgrade(client, &scope, yes).await,
        Upgrade { yes, .. } => history::upgrade_all(client, yes).await,
        SetTemplate { scope, template } => {
            let body = wire::TemplateRequest { template };
            client.scope(&scope)?.put("/template").json(&body).done().await
        }
        Export { scope, file, output, snapshot, path } => {
            history::export(client, &scope, file.or(output), &snapshot, &path).await
        }
        Import { scope, file, template } => history::import(client, &scope, file, template).await,
        Gc { dry_run, format } => operations::gc(client, dry_run, format).await,
        Verify { scope, format } => operations::verify(client, scope, format).await,
    }
}

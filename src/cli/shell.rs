//! `holdover shell`: connects the user's terminal to a process in a sandbox.

use std::io::IsTerminal;

use futures_util::{SinkExt, StreamExt, TryStreamExt};
use tokio::io::AsyncReadExt;
use tokio::signal::unix::{SignalKind, signal};
use tokio_tungstenite::tungstenite::Message;

use super::args::{Program, RunArgs, ShellArgs};
use super::client::{Client, Fetch, Socket};
use super::screen::{self, Screen};
use super::turn::TurnOptions;
use super::{Failure, Outcome, Signals, run, shell_status};
use crate::api::{Lifetime, ProcessInfo};
use crate::server::rest::wire::{self, TerminalNews};

const BEST_SHELL: [&str; 3] = ["/bin/sh", "-c", "command -v bash >/dev/null && exec bash; exec sh"];
/// How much of a session's earlier output is shown on coming back to it.
const REPLAYED: u64 = 16 << 10;

pub async fn shell(client: &Client, args: ShellArgs, signals: &mut Signals) -> Outcome<i32> {
    let ShellArgs { scope, session, container, surroundings, mut argv } = args;
    if argv.is_empty() {
        argv = BEST_SHELL.map(String::from).into();
    }
    let program = Program { surroundings, argv };
    if !std::io::stdin().is_terminal() && session.is_none() {
        let args = RunArgs {
            scope,
            container,
            timeout: None,
            wait: None,
            label: None,
            allow: None,
            discard: false,
            program,
        };
        return run::run(client, args, signals).await;
    }
    let template = program.surroundings.template.clone();
    let unnamed = || format!("shell-{:.6}", crate::support::runtime::random_id());
    let mut request = program.into_process(session.clone().unwrap_or_else(unnamed))?;
    request.lifetime = session.as_ref().map(|_| Lifetime::Workspace);
    request.terminal = Some(screen::size());
    for name in ["TERM", "COLORTERM"] {
        if let Ok(value) = std::env::var(name) {
            request.env.get_or_insert_default().entry(name.into()).or_insert(value);
        }
    }
    let options = TurnOptions { template, container, ..Default::default() };
    let work = async |lease: &Client, signals: &mut Signals| {
        signals.interrupt(attach(lease, &request)).await
    };
    let status = client.turn(&scope, options, signals, work).await?;
    if let (None, Some(session)) = (status, session) {
        say!("left {session}, which goes on running; the same command comes back to it");
    }
    Ok(status.unwrap_or(0))
}

/// Starts the process, or returns to it. Gives its status, or `None` if the user left it running.
async fn attach(lease: &Client, request: &wire::ProcessRequest) -> Outcome<Option<i32>> {
    let process = lease.at("processes", &request.name)?;
    let start = || lease.post("/processes").json(request).done();
    let mut offset = 0;
    match start().await {
        Err(failure) if failure.code() == "process_exists" => {
            let ProcessInfo { status, output_bytes, .. } = process.get("").answer().await?;
            if status.and_then(shell_status).is_none() {
                offset = output_bytes.saturating_sub(REPLAYED);
            } else {
                // Its shell has ended, and only that shell's jobs are left.
                process.delete("").done().await?;
                start().await?;
            }
        }
        started => started?,
    }
    relay(process.socket(&format!("/attach?offset={offset}")).await?).await
}

async fn relay(socket: Socket) -> Outcome<Option<i32>> {
    let broken =
        |error: &dyn std::fmt::Display| failure!("the terminal's connection broke: {error}");
    let mut resized = signal(SignalKind::window_change()).map_err(|error| broken(&error))?;
    let ((mut sink, mut messages), mut screen) = (socket.split(), Screen::take()?);
    let typing = async {
        let (mut stdin, mut keys, mut escape) =
            (tokio::io::stdin(), vec![0; 16 << 10], Escape::LineStart);
        let size = || Message::text(serde_json::json!(screen::size()).to_string());
        let mut message = size();
        // If sending fails, what is still to be read says why.
        while sink.send(message).await.is_ok() {
            if matches!(escape, Escape::Leaving) {
                return;
            }
            message = tokio::select! {
                _ = resized.recv() => size(),
                read = stdin.read(&mut keys) => match read {
                    Ok(length @ 1..) => Message::binary(escape.filter(&keys[..length])),
                    _ => return,
                },
            };
        }
        std::future::pending().await
    };
    let showing = async {
        loop {
            match messages.try_next().await.map_err(|error| broken(&error))? {
                Some(Message::Binary(bytes)) => screen.show(&bytes)?,
                Some(Message::Text(text)) => {
                    match serde_json::from_str(&text).map_err(|error| broken(&error))? {
                        TerminalNews::Exit(process) => {
                            return Ok(process
                                .status
                                .and_then(shell_status)
                                .unwrap_or(super::FAILED));
                        }
                        TerminalNews::Error(failure) => return Err(Failure::Other(failure.detail)),
                        TerminalNews::Skipped { .. } => {}
                    }
                }
                Some(Message::Close(_)) | None => return Err(broken(&"the server closed it")),
                Some(_) => {}
            }
        }
    };
    tokio::select! {
        status = showing => status.map(Some),
        () = typing => Ok(None),
    }
}

/// As in ssh, `~.` at the start of a line leaves, and `~~` there is one `~`.
enum Escape {
    LineStart,
    Tilde,
    InLine,
    Leaving,
}

impl Escape {
    /// The keys to pass on.
    fn filter(&mut self, keys: &[u8]) -> Vec<u8> {
        let mut passed = Vec::with_capacity(keys.len() + 1);
        for &key in keys {
            match (&*self, key) {
                (Self::LineStart, b'~') => {
                    *self = Self::Tilde;
                    continue;
                }
                (Self::Tilde, b'.') => {
                    *self = Self::Leaving;
                    break;
                }
                (Self::Tilde, key) if key != b'~' => passed.extend([b'~', key]),
                _ => passed.push(key),
            }
            *self = if matches!(key, b'\r' | b'\n') { Self::LineStart } else { Self::InLine };
        }
        passed
    }
}

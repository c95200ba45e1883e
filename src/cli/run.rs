//! `holdover run`: runs a program in one turn, with its input, output and signals passed on.

use std::collections::BTreeMap;
use std::time::Duration;

use super::args::{Program, RunArgs, Surroundings};
use super::client::{Client, EventStream, Fetch, millis};
use super::turn::TurnOptions;
use super::{FAILED, Failure, Outcome, Signals, output, say, shell_status};
use crate::model::ExitStatus;
use crate::server::rest::wire::{self, Encoding};

/// The status that `timeout` gives.
const TIMED_OUT: i32 = 124;

/// How long a program has to end by itself after a signal.
const GRACE: Duration = Duration::from_secs(2);

pub async fn run(client: &Client, args: RunArgs, signals: &mut Signals) -> Outcome<i32> {
    if args.timeout.is_some_and(|limit| !(1..=86_400_000).contains(&millis(limit))) {
        return Err(failure!("--timeout must be between 1ms and 24h; leave it out for no limit"));
    }
    let request = wire::ExecRequest {
        env: Some(args.program.variables()?),
        argv: Some(args.program.argv),
        cwd: args.program.surroundings.cwd,
        user: args.program.surroundings.user,
        stdin_open: Some(true),
        timeout_ms: args.timeout.map(millis),
        no_timeout: Some(args.timeout.is_none()),
        encoding: Some(Encoding::Base64),
        ..Default::default()
    };
    let (template, wait, container) =
        (args.program.surroundings.template, args.wait, args.container);
    let (label, allow, discard) = (args.label, args.allow, args.discard);
    let options =
        TurnOptions { template, wait, label, allow, discard, container, must_exist: false };
    let mut status = None;
    let work = async |lease: &Client, signals: &mut Signals| {
        exec(client, lease, &request, signals).await.inspect(|code| status = Some(*code))
    };
    match (client.turn(&args.scope, options, signals, work).await, status) {
        (Err(unsaved), Some(status)) if !matches!(unsaved, Failure::Interrupted(_)) => {
            Err(failure!("the program ran, and its status was {status}, but {unsaved}"))
        }
        (outcome, _) => outcome,
    }
}

impl Program {
    pub fn variables(&self) -> Outcome<BTreeMap<String, String>> {
        let variable = |text: &String| match text.split_once('=') {
            Some((name, value)) => Ok((name.to_owned(), value.to_owned())),
            None => std::env::var(text)
                .map(|value| (text.clone(), value))
                .map_err(|error| failure!("--env {text}: {error}")),
        };
        self.surroundings.env.iter().map(variable).collect()
    }

    /// The request to start it in the background.
    pub fn into_process(self, name: String) -> Outcome<wire::ProcessRequest> {
        let (env, Surroundings { cwd, user, .. }) = (Some(self.variables()?), self.surroundings);
        Ok(wire::ProcessRequest {
            name,
            argv: Some(self.argv),
            env,
            cwd,
            user,
            ..Default::default()
        })
    }
}

/// Returning drops the stream, which kills the program if it still runs.
async fn exec(
    client: &Client,
    lease: &Client,
    request: &wire::ExecRequest,
    signals: &mut Signals,
) -> Outcome<i32> {
    let mut events = lease.post("/exec").json(request).events().await?;
    let command = client.at("v1/commands", &events.next().await?.parse::<wire::Id>()?.id)?;
    let feed = async {
        let stdin = command.post("/stdin?close=true").body(output::upload(None).await?);
        if let Err(failure) = stdin.done().await {
            // A program need not read its input. If it has ended, its status is on its way.
            if failure.code() != "command_ended" && command.post("/stdin").done().await.is_ok() {
                return Err(failure!("cannot pass on standard input: {failure}"));
            }
        }
        std::future::pending().await
    };
    let interruption = async {
        let signal = signals.next().await;
        let pass_on = async {
            // It fails if the program has ended meanwhile, which is what was wanted.
            drop(command.post("/signal").json(&wire::SignalRequest { signal }).done().await);
            std::future::pending::<()>().await;
        };
        tokio::select! {
            _ = tokio::time::timeout(GRACE, pass_on) => signal,
            _ = signals.next() => signal,
        }
    };
    tokio::select! {
        status = relay(&mut events) => status,
        failed = feed => failed,
        signal = interruption => Err(Failure::Interrupted(signal)),
    }
}

async fn relay(events: &mut EventStream) -> Outcome<i32> {
    let (mut stdout, mut stderr) = (tokio::io::stdout(), tokio::io::stderr());
    loop {
        let event = events.next().await?;
        let bytes = || output::decode(event.parse::<wire::Chunk>()?.data);
        match event.name.as_str() {
            "stdout" => output::write_all(&mut stdout, &bytes()?).await,
            "stderr" => output::write_all(&mut stderr, &bytes()?).await,
            "exit" => return event.parse().map(status),
            _ => Ok(()),
        }
        .map_err(Failure::writing_output)?;
    }
}

fn status(exit: ExitStatus) -> i32 {
    if exit.timed_out {
        say("the program ran out of time, and was killed");
        return TIMED_OUT;
    } else if exit.disk_killed {
        say("the program was killed for filling the disk; delete files, or raise `sandbox.disk`");
    } else if exit.oom_killed {
        say("the sandbox ran out of memory; raise `sandbox.memory`");
    }
    shell_status(exit).unwrap_or_else(|| {
        say("the program's status could not be learnt");
        FAILED
    })
}

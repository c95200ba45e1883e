//! `holdover run`.

use std::collections::BTreeMap;
use std::time::Duration;

use super::args::{Program, RunArgs};
use super::client::{Client, EventStream, Fetch, TurnOptions, millis, segment};
use super::{FAILED, Failure, Outcome, Signals, output, say};
use crate::server::rest::wire::{self, Encoding};

/// The status that `timeout` gives.
const TIMED_OUT: i32 = 124;

/// How long a program has to end by itself after a signal.
const GRACE: Duration = Duration::from_secs(2);

pub async fn run(client: &Client, args: RunArgs, signals: &mut Signals) -> Outcome<i32> {
    if args.timeout.is_some_and(|limit| !(1..=86_400_000).contains(&millis(limit))) {
        return Err(Failure::Other(
            "--timeout must be between 1ms and 24h; leave it out for no limit".into(),
        ));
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
    let options = TurnOptions {
        template: args.program.surroundings.template,
        wait: args.wait,
        must_exist: false,
        container: args.container,
    };
    let mut status = None;
    let work = async |lease: &str, signals: &mut Signals| {
        exec(client, lease, &request, signals).await.inspect(|code| status = Some(*code))
    };
    match (client.turn(&args.scope, options, signals, work).await, status) {
        (Err(unsaved), Some(status)) if !matches!(unsaved, Failure::Interrupted(_)) => Err(
            Failure::Other(format!("the program ran, and its status was {status}, but {unsaved}")),
        ),
        (outcome, _) => outcome,
    }
}

impl Program {
    pub fn variables(&self) -> Outcome<BTreeMap<String, String>> {
        let variable = |text: &String| match text.split_once('=') {
            Some((name, value)) => Ok((name.to_owned(), value.to_owned())),
            None => std::env::var(text)
                .map(|value| (text.clone(), value))
                .map_err(|error| Failure::Other(format!("--env {text}: {error}"))),
        };
        self.surroundings.env.iter().map(variable).collect()
    }
}

/// Returning drops the stream, which kills the program if it still runs.
async fn exec(
    client: &Client,
    lease: &str,
    request: &wire::ExecRequest,
    signals: &mut Signals,
) -> Outcome<i32> {
    let mut events = client.post(&format!("{lease}/exec")).json(request).events().await?;
    let command =
        format!("/v1/commands/{}", segment(&events.next().await?.parse::<wire::Id>()?.id)?);
    let feed = async {
        let stdin = client
            .post(&format!("{command}/stdin"))
            .query(&wire::StdinQuery { close: true })
            .body(output::upload(None).await?);
        if let Err(failure) = stdin.fetch().await {
            // A program need not read its input. If it has ended, its status is on its way.
            let is_running =
                async || client.post(&format!("{command}/stdin")).fetch().await.is_ok();
            if failure.code() != "command_ended" && is_running().await {
                return Err(Failure::Other(format!("cannot pass on standard input: {failure}")));
            }
        }
        std::future::pending().await
    };
    let interruption = async {
        let signal = signals.next().await;
        let pass_on = async {
            // It fails if the program has ended meanwhile, which is what was wanted.
            drop(
                client
                    .post(&format!("{command}/signal"))
                    .json(&wire::SignalRequest { signal })
                    .fetch()
                    .await,
            );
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
        let bytes = || {
            Encoding::Base64
                .decode("data", event.parse::<wire::Chunk>()?.data)
                .map_err(Failure::Refused)
        };
        match event.name.as_str() {
            "stdout" => output::write_all(&mut stdout, &bytes()?).await,
            "stderr" => output::write_all(&mut stderr, &bytes()?).await,
            "exit" => return event.parse().map(|exit| status(&exit)),
            _ => Ok(()),
        }
        .map_err(Failure::writing_output)?;
    }
}

fn status(exit: &wire::Exit) -> i32 {
    if exit.timed_out {
        say("the program ran out of time, and was killed");
        return TIMED_OUT;
    } else if exit.disk_killed {
        say("the program was killed for filling the disk; delete files, or raise `sandbox.disk`");
    } else if exit.oom_killed {
        say("the sandbox ran out of memory; raise `sandbox.memory`");
    }
    exit.exit_code.or(exit.signal.map(|signal| 128 + signal)).unwrap_or_else(|| {
        say("the program's status could not be learnt");
        FAILED
    })
}

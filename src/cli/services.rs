//! `holdover service`.

use reqwest::Method;

use super::args::ServiceCommand;
use super::client::{Client, Fetch, TurnOptions, segment};
use super::output::{self, or_dash, size};
use super::{Failure, Outcome, Signals};
use crate::model::printable;
use crate::server::rest::wire::{self, Encoding};

/// Long enough to learn that a program does not exist.
const SETTLING_MS: u64 = 100;

pub async fn dispatch(client: &Client, command: ServiceCommand, signals: &mut Signals) -> Outcome {
    let (scope, options) = match &command {
        ServiceCommand::Start { scope, program, .. } => (
            scope.clone(),
            TurnOptions { template: program.surroundings.template.clone(), ..Default::default() },
        ),
        ServiceCommand::Ls { scope, .. }
        | ServiceCommand::Logs { scope, .. }
        | ServiceCommand::Stop { scope, .. } => {
            (scope.clone(), TurnOptions { must_exist: true, ..Default::default() })
        }
    };
    client
        .turn(&scope, options, signals, async |lease, signals| {
            signals.interrupt(execute(client, &format!("{lease}/processes"), command)).await
        })
        .await
}

async fn execute(client: &Client, processes: &str, command: ServiceCommand) -> Outcome {
    match command {
        ServiceCommand::Start { name, program, .. } => {
            let env = Some(program.variables()?);
            let request = wire::ProcessRequest {
                name,
                env,
                argv: Some(program.argv),
                cwd: program.surroundings.cwd,
                user: program.surroundings.user,
                lifetime: Some(wire::Lifetime::Workspace),
                command: None,
                terminal: None,
            };
            let started: wire::Process = client.post(processes).json(&request).answer().await?;
            let service = format!("{processes}/{}", segment(&started.name)?);
            let settle = client.post(&format!("{service}/wait"));
            let ended: wire::Process =
                settle.json(&wire::WaitRequest { timeout_ms: Some(SETTLING_MS) }).answer().await?;
            if !matches!(ended.exit_code, Some(126 | 127)) {
                return Ok(());
            }
            // A mistyped program would otherwise be restarted for ever.
            let said: wire::ProcessOutput =
                client.get(&format!("{service}/output")).answer().await?;
            client.request(Method::DELETE, &service).fetch().await?;
            let why = printable(said.data.lines().last().unwrap_or_default());
            Err(Failure::Other(format!("the program could not be run: {why}")))
        }
        ServiceCommand::Ls { format, .. } => {
            let all: Vec<wire::Process> = client.get(processes).answer().await?;
            let row = |process: &wire::Process| {
                [
                    process.name.clone(),
                    process.state.clone(),
                    or_dash(process.exit_code.or(process.signal.map(|signal| 128 + signal))),
                    size(process.output_bytes),
                    process.restarts.to_string(),
                ]
            };
            format.show(
                &all,
                Some(["NAME", "STATE", "STATUS", "OUTPUT", "RESTARTS"]),
                all.iter().map(row),
            )
        }
        ServiceCommand::Logs { name, .. } => {
            let request = client
                .get(&format!("{processes}/{}/output", segment(&name)?))
                .query(&wire::OutputQuery { offset: 0, encoding: Encoding::Base64 });
            output::print(
                Encoding::Base64
                    .decode("data", request.answer::<wire::ProcessOutput>().await?.data)
                    .map_err(Failure::Refused)?,
            )
        }
        ServiceCommand::Stop { name, .. } => client
            .request(Method::DELETE, &format!("{processes}/{}", segment(&name)?))
            .fetch()
            .await
            .map(drop),
    }
}

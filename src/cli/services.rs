//! `holdover service`: starts, lists and stops services, each time in a turn of its own.

use super::args::ServiceCommand::{self, Logs, Ls, Start, Stop};
use super::client::{Client, Fetch};
use super::output::{self, or_dash, size};
use super::turn::TurnOptions;
use super::{Outcome, Signals, shell_status};
use crate::api::{Lifetime, ProcessInfo};
use crate::model::printable;
use crate::server::rest::wire;

/// Long enough to learn that a program does not exist.
const SETTLING_MS: u64 = 100;

pub async fn dispatch(client: &Client, command: ServiceCommand, signals: &mut Signals) -> Outcome {
    let (Start { scope, .. } | Ls { scope, .. } | Logs { scope, .. } | Stop { scope, .. }) =
        &command;
    let (scope, mut options) = (scope.clone(), TurnOptions::default());
    match &command {
        Start { program, .. } => options.template = program.surroundings.template.clone(),
        _ => options.must_exist = true,
    }
    let work = async |lease: &Client, signals: &mut Signals| {
        signals.interrupt(execute(lease, command)).await
    };
    client.turn(&scope, options, signals, work).await
}

async fn execute(lease: &Client, command: ServiceCommand) -> Outcome {
    match command {
        Start { name, program, .. } => start(lease, program.into_process(name)?).await,
        Ls { format, .. } => {
            let all: Vec<ProcessInfo> = lease.get("/processes").answer().await?;
            let header = ["NAME", "STATE", "STATUS", "OUTPUT", "RESTARTS"];
            let row =
                |ProcessInfo { name, state, status, output_bytes, restarts, .. }: &ProcessInfo| {
                    let status = or_dash(status.and_then(shell_status));
                    [
                        name.clone(),
                        state.to_string(),
                        status,
                        size(*output_bytes),
                        restarts.to_string(),
                    ]
                };
            format.show(&all, Some(header), all.iter().map(row))
        }
        Logs { name, .. } => {
            let request = lease.at("processes", &name)?.get("/output?encoding=base64");
            output::print(output::decode(request.answer::<wire::ProcessOutput>().await?.data)?)
        }
        Stop { name, .. } => lease.at("processes", &name)?.delete("").done().await,
    }
}

async fn start(lease: &Client, mut request: wire::ProcessRequest) -> Outcome {
    request.lifetime = Some(Lifetime::Workspace);
    lease.post("/processes").json(&request).done().await?;
    let service = lease.at("processes", &request.name)?;
    let settle = wire::WaitRequest { timeout_ms: Some(SETTLING_MS) };
    let ProcessInfo { status, .. } = service.post("/wait").json(&settle).answer().await?;
    if !matches!(status.and_then(|status| status.code), Some(126 | 127)) {
        return Ok(());
    }
    // A mistyped program would otherwise be restarted for ever.
    let said: wire::ProcessOutput = service.get("/output").answer().await?;
    service.delete("").done().await?;
    let why = printable(said.data.lines().last().unwrap_or_default());
    Err(failure!("the program could not be run: {why}"))
}

//! `gc`, `verify` and `doctor`.

use super::args::Format;
use super::client::{Client, Fetch, TurnOptions};
use super::output::{or_dash, size};
use super::{Failure, Outcome, Signals, say};
use crate::server::rest::wire;

fn owner(owner: &wire::Owner) -> String {
    match owner.tenant.as_deref() {
        None | Some(holdover_actors::Scope::DEFAULT_TENANT) => or_dash(owner.scope.as_ref()),
        Some(tenant) => format!("{} ({tenant})", or_dash(owner.scope.as_ref())),
    }
}

fn mention(skipped: &[wire::Skipped]) {
    for skipped in skipped {
        let what =
            if skipped.owner.scope.is_some() { owner(&skipped.owner) } else { "a part".into() };
        say(format_args!("skipped {what}: {}", skipped.failure.detail));
    }
}

pub async fn gc(client: &Client, dry_run: bool, format: Format) -> Outcome {
    let report: wire::GcReport =
        client.post("/v1/gc").json(&wire::GcRequest { dry_run: Some(dry_run) }).answer().await?;
    let row = |garbage: &wire::Garbage| {
        [
            garbage.kind.clone(),
            owner(&garbage.owner),
            garbage.name.clone(),
            or_dash(Some(garbage.bytes).filter(|bytes| *bytes > 0).map(size)),
        ]
    };
    format.show(&report, None, report.removed.iter().map(row))?;
    mention(&report.skipped);
    say(format_args!(
        "{} {} item(s)",
        if dry_run { "would remove" } else { "removed" },
        report.removed.len()
    ));
    // A scope that is in use is collected another time, and is no failure.
    match report.skipped.iter().filter(|skipped| skipped.failure.code != "scope_busy").count() {
        0 => Ok(()),
        failed => Err(Failure::Other(format!("{failed} part(s) could not be collected"))),
    }
}

pub async fn verify(client: &Client, scope: Option<String>, format: Format) -> Outcome {
    let report: wire::VerifyReport =
        client.post("/v1/verify").json(&wire::VerifyRequest { scope }).answer().await?;
    let row = |damage: &wire::Damage| {
        [owner(&damage.owner), format!("snapshot {}", damage.snapshot), damage.problem.clone()]
    };
    format.show(&report, None, report.damaged.iter().map(row))?;
    report.repaired.iter().for_each(|scope| {
        say(format_args!("{} was saved afresh from its container", owner(scope)))
    });
    mention(&report.skipped);
    match (report.damaged.len(), report.skipped.len()) {
        (0, 0) => say(format_args!(
            "{} snapshot(s) of {} scope(s) are whole",
            report.snapshots, report.scopes
        )),
        (0, skipped) => {
            return Err(Failure::Other(format!("{skipped} scope(s) could not be checked")));
        }
        (damaged, _) => {
            return Err(Failure::Other(format!(
                "{damaged} snapshot(s) are damaged; restore the store from a backup, or roll back to a whole one"
            )));
        }
    }
    Ok(())
}

pub async fn doctor(client: &Client, format: Format, signals: &mut Signals) -> Outcome {
    let mut diagnosis: wire::Diagnosis =
        signals.interrupt(client.get("/v1/doctor").answer()).await?;
    if diagnosis.checks.iter().all(|check| check.ok || check.name == "limits") {
        let (ok, detail) = match try_a_turn(client, signals).await {
            Err(interrupted @ Failure::Interrupted(_)) => return Err(interrupted),
            Err(failure) => (false, failure.to_string()),
            Ok(()) => (true, "a sandbox starts, runs a command and is saved".into()),
        };
        diagnosis.checks.push(wire::Check { name: "turn".into(), ok, detail });
    }
    let row = |check: &wire::Check| {
        [if check.ok { "ok" } else { "FAILED" }.into(), check.name.clone(), check.detail.clone()]
    };
    format.show(&diagnosis, None, diagnosis.checks.iter().map(row))?;
    diagnosis
        .checks
        .iter()
        .find(|check| !check.ok)
        .map_or(Ok(()), |check| Err(Failure::Other(check.detail.clone())))
}

async fn try_a_turn(client: &Client, signals: &mut Signals) -> Outcome {
    let scope = format!("doctor:{}", crate::support::runtime::random_id());
    let exec = async |lease: &str, _: &mut Signals| {
        let request = wire::ExecRequest {
            command: Some("true".into()),
            timeout_ms: Some(30_000),
            ..Default::default()
        };
        let answer: wire::ExecAnswer =
            client.post(&format!("{lease}/exec")).json(&request).answer().await?;
        if answer.exit.exit_code == Some(0) {
            Ok(())
        } else {
            Err(Failure::Other(format!(
                "the template's shell does not run: {}",
                answer.stderr.trim()
            )))
        }
    };
    let tried = client.turn(&scope, TurnOptions::default(), signals, exec).await;
    tried.and(super::scopes::delete(client, &scope).await)
}

//! `gc`, `verify` and `doctor`.

use holdover_actors::Scope;
use serde_json::Value;

use super::args::Format;
use super::client::{Client, Fetch};
use super::output::{or_dash, size, text};
use super::{Failure, Outcome, Signals};
use crate::server::rest::wire;

/// One of a report's lists. Reports are read as plain JSON, since an error cannot be read back.
fn list<'a>(report: &'a Value, name: &str) -> Outcome<&'a Vec<Value>> {
    report[name].as_array().ok_or_else(|| failure!("the server's report has no `{name}`"))
}

fn owner(item: &Value) -> String {
    let scope = or_dash(item["scope"].as_str());
    match item["tenant"].as_str() {
        None | Some(Scope::DEFAULT_TENANT) => scope,
        Some(tenant) => format!("{scope} ({tenant})"),
    }
}

fn mention(skipped: &[Value]) {
    for item in skipped {
        let what = if item["scope"].is_null() { "a part".into() } else { owner(item) };
        say!("skipped {what}: {}", text(&item["detail"]));
    }
}

pub async fn gc(client: &Client, dry_run: bool, format: Format) -> Outcome {
    let body = wire::GcRequest { dry_run: Some(dry_run) };
    let report = client.post("/v1/gc").json(&body).answer().await?;
    let (removed, skipped) = (list(&report, "removed")?, list(&report, "skipped")?);
    let row = |item: &Value| {
        let bytes = item["bytes"].as_u64().filter(|bytes| *bytes > 0);
        [text(&item["kind"]), owner(item), text(&item["name"]), or_dash(bytes.map(size))]
    };
    format.show(&report, None, removed.iter().map(row))?;
    mention(skipped);
    say!("{} {} item(s)", if dry_run { "would remove" } else { "removed" }, removed.len());
    // A scope that is in use is collected another time, and is no failure.
    match skipped.iter().filter(|item| item["code"] != "scope_busy").count() {
        0 => Ok(()),
        failed => Err(failure!("{failed} part(s) could not be collected")),
    }
}

pub async fn verify(client: &Client, scope: Option<String>, format: Format) -> Outcome {
    let report = client.post("/v1/verify").json(&wire::VerifyRequest { scope }).answer().await?;
    let (damaged, skipped) = (list(&report, "damaged")?, list(&report, "skipped")?);
    let row = |item: &Value| {
        [owner(item), format!("snapshot {}", item["snapshot"]), text(&item["problem"])]
    };
    format.show(&report, None, damaged.iter().map(row))?;
    for item in list(&report, "repaired")? {
        say!("{} was saved afresh from its container", owner(item));
    }
    mention(skipped);
    match (damaged.len(), skipped.len()) {
        (0, 0) => {
            say!("{} snapshot(s) of {} scope(s) are whole", report["snapshots"], report["scopes"])
        }
        (0, skipped) => return Err(failure!("{skipped} scope(s) could not be checked")),
        (damaged, _) => {
            return Err(failure!(
                "{damaged} snapshot(s) are damaged; restore the store from a backup, or roll back to a whole one"
            ));
        }
    }
    Ok(())
}

pub async fn doctor(client: &Client, format: Format, signals: &mut Signals) -> Outcome {
    let diagnosis: wire::Diagnosis = signals.interrupt(client.post("/v1/doctor").answer()).await?;
    let row = |check: &wire::Check| {
        [if check.ok { "ok" } else { "FAILED" }.into(), check.name.clone(), check.detail.clone()]
    };
    format.show(&diagnosis, None, diagnosis.checks.iter().map(row))?;
    let failed = diagnosis.checks.into_iter().find(|check| !check.ok);
    failed.map_or(Ok(()), |check| Err(Failure::Other(check.detail)))
}

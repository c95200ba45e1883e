//! `backup` and `recover`. They work on this machine's files and settings, and so use no server.

use std::path::Path;

use super::args::Global;
use super::output::{or_dash, size};
use super::{Failure, Outcome, Signals, connect, say};
use crate::api::Holdover;
use crate::settings::Settings;

fn settings(global: &Global) -> Outcome<Settings> {
    if global.url.as_ref().is_some_and(|url| !url.is_empty()) {
        return Err(Failure::Other(
            "this command opens the catalog and the store itself; run it with the server's settings, and without HOLDOVER_URL".into(),
        ));
    }
    Ok(Settings { advertise_url: None, ..connect::settings(global)? })
}

pub async fn backup(global: &Global, folder: &Path) -> Outcome {
    let (mut signals, settings) = (Signals::listen()?, settings(global)?);
    if settings.catalog_url.is_none() && !settings.data_dir.join("catalog.db").exists() {
        return Err(Failure::Other(format!(
            "{:?} has no catalog; name the data directory with --data-dir, or pass --config",
            settings.data_dir
        )));
    }
    let holdover = Holdover::builder(settings).on_demand().start().await?;
    let report = signals.interrupt(async { Ok(holdover.backup(folder).await?) }).await;
    let (closed, report) = (holdover.close().await, report?);
    for skipped in &report.skipped {
        say(format_args!("{} was not copied: {}", or_dash(skipped.scope.as_ref()), skipped.error));
    }
    say(format_args!("copied {} scope(s), {}, to {folder:?}", report.scopes, size(report.bytes)));
    match report.skipped.len() {
        0 => Ok(closed.map(drop)?),
        left => Err(Failure::Other(format!("{left} scope(s) are not in the backup"))),
    }
}

pub async fn recover(global: &Global) -> Outcome {
    let mut signals = Signals::listen()?;
    let holdover =
        Holdover::builder(settings(global)?).on_demand().recover_catalog().start().await?;
    let report = signals.interrupt(async { Ok(holdover.verify(None).await?) }).await;
    let (closed, report) = (holdover.close().await, report?);
    report.skipped.iter().for_each(|skipped| say(&skipped.error));
    say(format_args!(
        "the catalog has {} snapshot(s) of {} scope(s)",
        report.snapshots, report.scopes
    ));
    match report.damaged.len() + report.skipped.len() {
        0 => Ok(closed.map(drop)?),
        _ => Err(Failure::Other("not all of them are whole; `holdover verify` says which".into())),
    }
}

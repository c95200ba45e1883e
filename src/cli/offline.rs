//! `backup`, `recover` and `migrate`. They open the catalog and the store themselves, so they are
//! the only commands that are not clients of the HTTP API.

use std::path::Path;

use super::args::{Global, MigrateArgs};
use super::connect::{self, Advertisement};
use super::output::{or_dash, size};
use super::{Failure, Outcome, Signals};
use crate::api::Holdover;
use crate::model::Skipped;
use crate::settings::{Secret, Settings};

fn settings(global: &Global) -> Outcome<Settings> {
    if global.url.as_ref().is_some_and(|url| !url.is_empty()) {
        return Err(failure!(
            "this command opens the catalog and the store itself; run it with the server's settings, and without HOLDOVER_URL"
        ));
    }
    Ok(Settings { advertise_url: None, ..connect::settings(global)? })
}

/// Opening would make an empty catalog, and hide a mistyped path.
fn require_catalog(Settings { catalog_url, data_dir, .. }: &Settings, advice: &str) -> Outcome {
    let exists = catalog_url.is_some() || data_dir.join("catalog.db").exists();
    if exists { Ok(()) } else { Err(failure!("{data_dir:?} has no catalog; {advice}")) }
}

fn mention(skipped: &[Skipped]) {
    for Skipped { scope, error } in skipped {
        say!("{} was not copied: {error}", or_dash(scope.as_ref()));
    }
}

pub async fn backup(global: &Global, folder: &Path) -> Outcome {
    let (mut signals, settings) = (Signals::listen()?, settings(global)?);
    require_catalog(&settings, "name the data directory with --data-dir, or pass --config")?;
    let holdover = Holdover::builder(settings).on_demand().start().await?;
    let report = signals.interrupt(async { Ok(holdover.backup(folder).await?) }).await;
    let (closed, report) = (holdover.close().await, report?);
    mention(&report.skipped);
    say!("copied {} scope(s), {}, to {folder:?}", report.scopes, size(report.bytes));
    match report.skipped.len() {
        0 => Ok(closed.map(drop)?),
        left => Err(failure!("{left} scope(s) are not in the backup")),
    }
}

pub async fn recover(global: &Global) -> Outcome {
    let (mut signals, settings) = (Signals::listen()?, settings(global)?);
    let holdover = Holdover::builder(settings).on_demand().recover_catalog().start().await?;
    let report = signals.interrupt(async { Ok(holdover.verify(None).await?) }).await;
    let (closed, report) = (holdover.close().await, report?);
    report.skipped.iter().for_each(|skipped| say!("{}", skipped.error));
    say!("the catalog has {} snapshot(s) of {} scope(s)", report.snapshots, report.scopes);
    match report.damaged.len() + report.skipped.len() {
        0 => Ok(closed.map(drop)?),
        _ => Err(failure!("not all of them are whole; `holdover verify` says which")),
    }
}

pub async fn migrate(global: &Global, args: MigrateArgs) -> Outcome {
    let mut signals = Signals::listen()?;
    let new = Settings { advertise_url: None, ..connect::settings(global)? };
    let from = args.from.as_ref().unwrap_or(&new.data_dir);
    let old = Settings {
        data_dir: std::path::absolute(from).map_err(Failure::at(from))?,
        catalog_url: args.from_catalog.map(Secret::new),
        store_url: args.from_store,
        ..new.clone()
    };
    require_catalog(&old, "name the old data directory with --from")?;
    if Advertisement::find(&old.data_dir).is_some() {
        return Err(failure!(
            "a server is running on the old data directory; stop it first, or its later turns would be left behind"
        ));
    }
    let target = Holdover::builder(new).on_demand().start().await?;
    let migration = async {
        let source = Holdover::builder(old).on_demand().start().await?;
        let report = signals.interrupt(async { Ok(source.migrate_to(&target).await?) }).await;
        // A scope that could not be saved is in the report already.
        drop(source.close().await);
        report
    };
    let (report, closed) = (migration.await, target.close().await);
    let report = report?;
    mention(&report.skipped);
    let (copied, there) = (report.copied, report.already_there);
    say!("copied {copied} scope(s), and {there} were there already; the old snapshots are kept");
    match report.skipped.len() {
        0 => Ok(closed.map(drop)?),
        left => {
            Err(failure!("{left} scope(s) were not copied; run this again once that is mended"))
        }
    }
}

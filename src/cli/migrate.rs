//! `holdover migrate`. It has two catalogs open, so it is the one command that is no HTTP client.

use super::args::{Global, MigrateArgs};
use super::connect::{self, Advertisement};
use super::{Failure, Outcome, Signals, say};
use crate::api::Holdover;
use crate::settings::{Secret, Settings};

pub async fn migrate(global: &Global, args: MigrateArgs) -> Outcome {
    let mut signals = Signals::listen()?;
    let new = Settings { advertise_url: None, ..connect::settings(global)? };
    let old = Settings {
        data_dir: args.from.map_or(Ok(new.data_dir.clone()), |from| {
            std::path::absolute(&from).map_err(Failure::at(&from))
        })?,
        catalog_url: args.from_catalog.map(Secret::new),
        store_url: args.from_store,
        ..new.clone()
    };
    if old.catalog_url.is_none() && !old.data_dir.join("catalog.db").exists() {
        return Err(Failure::Other(format!(
            "{:?} has no catalog; name the old data directory with --from",
            old.data_dir
        )));
    } else if Advertisement::find(&old.data_dir).is_some() {
        return Err(Failure::Other("a server is running on the old data directory; stop it first, or its later turns would be left behind".into()));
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
    for skipped in &report.skipped {
        say(format_args!(
            "{} was not copied: {}",
            super::output::or_dash(skipped.scope.as_ref()),
            skipped.error
        ));
    }
    say(format_args!(
        "copied {} scope(s), and {} were there already; the old snapshots are kept",
        report.copied, report.already_there
    ));
    match report.skipped.len() {
        0 => Ok(closed.map(drop)?),
        left => Err(Failure::Other(format!(
            "{left} scope(s) were not copied; run this again once that is mended"
        ))),
    }
}

//! The commands that look at snapshots, or make new ones from them.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use reqwest::{Method, RequestBuilder};

use super::args::Format;
use super::client::{Client, Fetch, scope_path, segment};
use super::copy::sandbox_path;
use super::output::{self, or_dash, size};
use super::{Failure, Outcome, say};
use crate::server::rest::wire::{self, WhichSnapshot};

fn in_snapshot(
    client: &Client,
    scope: &str,
    snapshot: &str,
    call: &str,
    path: &str,
) -> Outcome<RequestBuilder> {
    Ok(client
        .get(&scope_path(scope, &format!("/snapshots/{}/{call}", segment(snapshot)?))?)
        .query(&wire::PathQuery { path: path.into() }))
}

pub async fn log(client: &Client, scope: &str, format: Format) -> Outcome {
    let snapshots: Vec<wire::Snapshot> =
        client.get(&scope_path(scope, "/snapshots")?).answer().await?;
    let row = |snapshot: &wire::Snapshot| {
        let wire::Snapshot {
            snapshot,
            created_at,
            origin,
            names,
            files,
            bytes,
            changed_files,
            bytes_written,
            ..
        } = snapshot;
        [
            snapshot.to_string(),
            output::time(created_at),
            origin.clone(),
            files.to_string(),
            size(*bytes),
            changed_files.to_string(),
            size(*bytes_written),
            or_dash(Some(names.join(", "))),
        ]
    };
    format.show(
        &snapshots,
        Some(["SNAPSHOT", "CREATED", "ORIGIN", "FILES", "SIZE", "CHANGED", "WRITTEN", "NAMES"]),
        snapshots.iter().map(row),
    )
}

pub async fn diff(
    client: &Client,
    scope: &str,
    from: Option<String>,
    to: Option<String>,
    format: Format,
) -> Outcome {
    let changes: Vec<wire::Change> = client
        .get(&scope_path(scope, "/diff")?)
        .query(&wire::DiffQuery { from, to })
        .answer()
        .await?;
    let row = |change: &wire::Change| {
        [
            change.change.clone(),
            format!("{}{}", change.path, if change.directory { "/" } else { "" }),
        ]
    };
    format.show(&changes, None, changes.iter().map(row))
}

pub async fn list(client: &Client, target: &str, snapshot: &str, format: Format) -> Outcome {
    let (scope, path) = sandbox_path(target).unwrap_or((target, ""));
    let files: Vec<wire::File> =
        in_snapshot(client, scope, snapshot, "files/list", path)?.answer().await?;
    let row = |file: &wire::File| {
        let name = match (&file.target, file.kind.as_str()) {
            (Some(target), _) => format!("{} -> {target}", file.name),
            (None, "directory") => format!("{}/", file.name),
            (None, _) => file.name.clone(),
        };
        [
            file.mode.clone(),
            format!("{}:{}", file.uid, file.gid),
            size(file.size),
            output::time(&file.modified),
            name,
        ]
    };
    format.show(&files, Some(["MODE", "OWNER", "SIZE", "MODIFIED", "NAME"]), files.iter().map(row))
}

pub async fn cat(client: &Client, target: &str, snapshot: &str) -> Outcome {
    let (scope, path) = sandbox_path(target).ok_or_else(|| {
        Failure::Other("name the file as SCOPE:/PATH, such as user:alice:/workspace/notes".into())
    })?;
    output::save(in_snapshot(client, scope, snapshot, "files", path)?.fetch().await?, None).await
}

pub async fn tag(client: &Client, scope: &str, name: &str, snapshot: String) -> Outcome {
    let request =
        client.request(Method::PUT, &scope_path(scope, &format!("/names/{}", segment(name)?))?);
    let named: wire::SnapshotName = request
        .json(&wire::SnapshotRequest { snapshot: WhichSnapshot::Name(snapshot) })
        .answer()
        .await?;
    say(format_args!("{name} names snapshot {}", named.snapshot));
    Ok(())
}

pub async fn untag(client: &Client, scope: &str, name: &str) -> Outcome {
    client
        .request(Method::DELETE, &scope_path(scope, &format!("/names/{}", segment(name)?))?)
        .fetch()
        .await
        .map(drop)
}

async fn new_head(scope: &str, request: RequestBuilder) -> Outcome {
    let head: wire::Snapshot = request.answer().await?;
    say(format_args!(
        "{scope} is now at snapshot {}, with {} file(s) changed",
        head.snapshot, head.changed_files
    ));
    Ok(())
}

pub async fn rollback(client: &Client, scope: &str, snapshot: String) -> Outcome {
    new_head(
        scope,
        client
            .post(&scope_path(scope, "/rollback")?)
            .json(&wire::SnapshotRequest { snapshot: WhichSnapshot::Name(snapshot) }),
    )
    .await
}

pub async fn fork(client: &Client, scope: &str, to: &str, snapshot: String) -> Outcome {
    new_head(
        to,
        client.post(&scope_path(scope, "/fork")?).json(&wire::ForkRequest {
            to: to.into(),
            snapshot: Some(WhichSnapshot::Name(snapshot)),
        }),
    )
    .await
}

pub async fn upgrade(client: &Client, scope: &str, yes: bool) -> Outcome {
    let request = wire::UpgradeRequest { drop_changes: Some(yes) };
    new_head(scope, client.post(&scope_path(scope, "/upgrade")?).json(&request)).await
}

pub async fn export(
    client: &Client,
    scope: &str,
    file: Option<PathBuf>,
    snapshot: &str,
    path: String,
) -> Outcome {
    if file.as_deref().is_none_or(|file| file == Path::new("-")) && std::io::stdout().is_terminal()
    {
        return Err(Failure::Other(
            "a tar does not belong on a terminal; name a file, or redirect the output".into(),
        ));
    }
    output::save(
        in_snapshot(client, scope, snapshot, "tar", &path)?.fetch().await?,
        file.as_deref(),
    )
    .await
}

pub async fn import(
    client: &Client,
    scope: &str,
    file: Option<PathBuf>,
    template: Option<String>,
) -> Outcome {
    if file.is_none() && std::io::stdin().is_terminal() {
        return Err(Failure::Other("name the tar to import, or pipe it in".into()));
    }
    let request =
        client.post(&scope_path(scope, "/import")?).query(&wire::ImportQuery { template });
    new_head(scope, request.body(output::upload(file.as_deref()).await?)).await
}

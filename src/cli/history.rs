//! The commands that look at snapshots, or make new ones from them.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use reqwest::RequestBuilder;

use super::Outcome;
use super::args::{DiffArgs, Format};
use super::client::{Client, Fetch};
use super::copy::sandbox_path;
use super::output::{self, or_dash, size};
use crate::model::{FileInfo, FileKind, Origin, Snapshot};
use crate::server::rest::wire::{self, WhichSnapshot};
use crate::store::snapshot::Change;

fn in_snapshot(scope: &Client, snapshot: &str, call: &str, path: &str) -> Outcome<RequestBuilder> {
    Ok(scope.at("snapshots", snapshot)?.get(call).query(&wire::PathQuery { path: path.into() }))
}

pub async fn log(client: &Client, scope: &str, format: Format) -> Outcome {
    let snapshots: Vec<Snapshot> = client.scope(scope)?.get("/snapshots").answer().await?;
    let header =
        ["SNAPSHOT", "CREATED", "ORIGIN", "FILES", "SIZE", "CHANGED", "WRITTEN", "NAMES", "LABEL"];
    let row = |snapshot: &Snapshot| {
        [
            snapshot.number.to_string(),
            output::time(snapshot.created_at),
            snapshot.origin.as_str().into(),
            snapshot.files.to_string(),
            size(snapshot.bytes),
            snapshot.changed_files.to_string(),
            size(snapshot.bytes_written),
            or_dash(Some(snapshot.names.join(", "))),
            or_dash(snapshot.label.as_ref()),
        ]
    };
    format.show(&snapshots, Some(header), snapshots.iter().map(row))
}

pub async fn diff(client: &Client, args: DiffArgs) -> Outcome {
    let DiffArgs { scope, from, to, include, exclude, folder, patch, format } = args;
    let query = serde_html_form::to_string(wire::DiffQuery { from, to, folder, include, exclude });
    let query = query.map_err(|error| failure!("{error}"))?;
    let request = |call| client.scope(&scope).map(|scope| scope.get(&format!("{call}?{query}")));
    if patch {
        let patch = request("/patch")?.fetch().await?;
        return match std::io::stdout().is_terminal() {
            true => output::show_text(patch).await,
            false => output::save(patch, None).await,
        };
    }
    let changes: Vec<Change> = request("/diff")?.answer().await?;
    let row = |Change { path, kind, is_directory }: &Change| {
        let slash = if *is_directory { "/" } else { "" };
        [format!("{kind:?}").to_lowercase(), format!("{}{slash}", path.display())]
    };
    format.show(&changes, None, changes.iter().map(row))
}

pub async fn list(client: &Client, target: &str, snapshot: &str, format: Format) -> Outcome {
    let (scope, path) = sandbox_path(target).unwrap_or((target, ""));
    let request = in_snapshot(&client.scope(scope)?, snapshot, "/files/list", path)?;
    let files: Vec<FileInfo> = request.answer().await?;
    let row = |file: &FileInfo| {
        let name = match (file.name.display(), &file.target, file.kind) {
            (name, Some(target), _) => format!("{name} -> {}", target.display()),
            (name, None, FileKind::Directory) => format!("{name}/"),
            (name, None, _) => name.to_string(),
        };
        let owner = format!("{}:{}", file.uid, file.gid);
        [format!("{:04o}", file.mode), owner, size(file.size), output::time(file.modified), name]
    };
    format.show(&files, Some(["MODE", "OWNER", "SIZE", "MODIFIED", "NAME"]), files.iter().map(row))
}

pub async fn cat(client: &Client, target: &str, snapshot: &str) -> Outcome {
    let (scope, path) = sandbox_path(target).ok_or_else(|| {
        failure!("name the file as SCOPE:/PATH, such as user:alice:/workspace/notes")
    })?;
    let request = in_snapshot(&client.scope(scope)?, snapshot, "/files", path)?;
    output::save(request.fetch().await?, None).await
}

pub async fn tag(client: &Client, scope: &str, name: &str, snapshot: String) -> Outcome {
    let body = wire::SnapshotRequest { snapshot: WhichSnapshot::Name(snapshot) };
    let request = client.scope(scope)?.at("names", name)?.put("").json(&body);
    say!("{name} names snapshot {}", request.answer::<wire::SnapshotName>().await?.snapshot);
    Ok(())
}

async fn new_head(scope: &str, request: RequestBuilder) -> Outcome {
    let Snapshot { number, changed_files, .. } = request.answer().await?;
    say!("{scope} is now at snapshot {number}, with {changed_files} file(s) changed");
    Ok(())
}

pub async fn rollback(client: &Client, scope: &str, snapshot: String) -> Outcome {
    let body = wire::SnapshotRequest { snapshot: WhichSnapshot::Name(snapshot) };
    new_head(scope, client.scope(scope)?.post("/rollback").json(&body)).await
}

pub async fn fork(client: &Client, scope: &str, to: &str, snapshot: String) -> Outcome {
    let body = wire::ForkRequest { to: to.into(), snapshot: Some(WhichSnapshot::Name(snapshot)) };
    new_head(to, client.scope(scope)?.post("/fork").json(&body)).await
}

pub async fn upgrade(client: &Client, scope: &str, yes: bool) -> Outcome {
    let body = wire::UpgradeRequest { drop_changes: Some(yes), if_outdated: None };
    new_head(scope, client.scope(scope)?.post("/upgrade").json(&body)).await
}

/// One scope's failure does not stop the others.
pub async fn upgrade_all(client: &Client, yes: bool) -> Outcome {
    let body = wire::UpgradeRequest { drop_changes: Some(yes), if_outdated: Some(true) };
    let (mut moved, mut current, mut failed) = (0, 0, 0);
    for status in super::scopes::all(client).await?.into_iter().filter(|it| it.snapshot.is_some()) {
        let request = client.scope(status.scope.name())?.post("/upgrade").json(&body);
        match request.answer::<Snapshot>().await {
            Ok(head) if head.origin == Origin::Upgrade && Some(head.number) > status.snapshot => {
                say!("{} has moved, as snapshot {}", status.scope, head.number);
                moved += 1;
            }
            Ok(_) => current += 1,
            Err(super::Failure::Refused(problem)) => {
                say!("{} has not moved: {problem}", status.scope);
                failed += 1;
            }
            Err(other) => return Err(other),
        }
    }
    let summary = format!("{moved} moved, {current} up to date, {failed} failed");
    if failed > 0 { Err(failure!("{summary}")) } else { output::print(summary + "\n") }
}

pub async fn export(
    client: &Client,
    scope: &str,
    file: Option<PathBuf>,
    snapshot: &str,
    path: &str,
) -> Outcome {
    let file = file.filter(|file| file != Path::new("-"));
    if file.is_none() && std::io::stdout().is_terminal() {
        return Err(failure!(
            "a tar does not belong on a terminal; name a file, or redirect the output"
        ));
    }
    let request = in_snapshot(&client.scope(scope)?, snapshot, "/tar", path)?;
    output::save(request.fetch().await?, file.as_deref()).await
}

pub async fn import(
    client: &Client,
    scope: &str,
    file: Option<PathBuf>,
    template: Option<String>,
) -> Outcome {
    if file.is_none() && std::io::stdin().is_terminal() {
        return Err(failure!("name the tar to import, or pipe it in"));
    }
    let request = client.scope(scope)?.post("/import").query(&wire::TemplateQuery { template });
    new_head(scope, request.body(output::upload(file.as_deref()).await?)).await
}

//! Reads a scope's snapshots, and makes new ones from them.

use actix_web::{HttpResponse, web};

use super::{download, no_content, ok};
use crate::api::Diff;
use crate::model::SnapshotRef;
use crate::server::rest::extract::upload;
use crate::server::rest::wire;
use crate::server::sessions::{Answer, Request};

pub async fn log(request: Request) -> Answer {
    ok(request.holdover().snapshots(&request.scope()?).await?)
}

fn comparison(request: &Request) -> Answer<Diff> {
    let wire::DiffQuery { from, to, folder, include, exclude } = request.query_with_lists()?;
    let parse = |text: Option<String>| text.map(|text| text.parse::<SnapshotRef>()).transpose();
    let diff =
        request.holdover().diff(&request.scope()?, parse(from)?, parse(to)?.unwrap_or_default());
    let diff = include.into_iter().fold(folder.into_iter().fold(diff, Diff::folder), Diff::include);
    Ok(exclude.into_iter().fold(diff, Diff::exclude))
}

pub async fn diff(request: Request) -> Answer {
    ok(comparison(&request)?.await?)
}

pub async fn patch(request: Request) -> Answer {
    Ok(download("application/octet-stream").streaming(comparison(&request)?.stream_patch().await?))
}

pub async fn name(request: Request, payload: web::Payload) -> Answer {
    let (wire::SnapshotRequest { snapshot }, name) =
        (request.json(payload).await?, request.segment("name"));
    let snapshot =
        request.holdover().name_snapshot(&request.scope()?, snapshot.parse()?, &name).await?;
    ok(wire::SnapshotName { name, snapshot })
}

pub async fn remove_name(request: Request) -> Answer {
    let name = request.segment("name");
    no_content(request.holdover().remove_snapshot_name(&request.scope()?, &name).await)
}

pub async fn rollback(request: Request, payload: web::Payload) -> Answer {
    let wire::SnapshotRequest { snapshot } = request.json(payload).await?;
    ok(request.holdover().rollback(&request.scope()?, snapshot.parse()?).await?)
}

pub async fn fork(request: Request, payload: web::Payload) -> Answer {
    let wire::ForkRequest { to, snapshot } = request.json(payload).await?;
    let scope = request.scope()?;
    request.check_fork(&scope, &to).await?;
    let forked =
        request.holdover().fork(&scope, snapshot.unwrap_or_default().parse()?, &to).await?;
    Ok(HttpResponse::Created().json(forked))
}

pub async fn upgrade(request: Request, payload: web::Payload) -> Answer {
    let wire::UpgradeRequest { drop_changes, if_outdated } = request.json(payload).await?;
    // It runs the template's set-up commands.
    let (holdover, scope) = (request.holdover(), request.runnable_scope().await?);
    if if_outdated == Some(true) && !holdover.is_outdated(&scope).await? {
        let head = holdover.status(&scope).await?.snapshot;
        let head = holdover.snapshots(&scope).await?.into_iter().find(|it| Some(it.number) == head);
        return ok(head.ok_or_else(|| crate::model::Error::SnapshotNotFound("yet".into()))?);
    }
    let upgrade = holdover.upgrade(&scope);
    let upgrade = if drop_changes == Some(true) { upgrade.drop_changes() } else { upgrade };
    ok(upgrade.await?)
}

pub async fn import(request: Request, payload: web::Payload) -> Answer {
    let wire::TemplateQuery { template } = request.query()?;
    let scope = request.scope()?;
    let template = request.template_for(&scope, template).await?;
    let imported = request.holdover().import(&scope, template.as_deref(), upload(payload)).await?;
    Ok(HttpResponse::Created().json(imported))
}

pub async fn list(request: Request) -> Answer {
    let wire::FolderQuery { path } = request.query()?;
    ok(request.holdover().list_snapshot(&request.scope()?, request.snapshot()?, path).await?)
}

pub async fn read(request: Request) -> Answer {
    let (wire::PathQuery { path }, scope) = (request.query()?, request.scope()?);
    let file = request.holdover().read_snapshot(&scope, request.snapshot()?, path).await?;
    Ok(download("application/octet-stream").streaming(file))
}

pub async fn export(request: Request) -> Answer {
    let (wire::FolderQuery { path }, scope) = (request.query()?, request.scope()?);
    let tar = request.holdover().export(&scope, request.snapshot()?, path).await?;
    Ok(download("application/x-tar").streaming(tar))
}

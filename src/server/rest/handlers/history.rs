use actix_web::{HttpResponse, web};

use super::{download, no_content, ok};
use crate::model::SnapshotRef;
use crate::server::rest::extract::{Answer, Caller, upload};
use crate::server::rest::wire;

pub async fn log(caller: Caller) -> Answer {
    ok(caller.state.holdover.snapshots(&caller.scope()?).await?)
}

pub async fn diff(caller: Caller) -> Answer {
    let wire::DiffQuery { from, to } = caller.query()?;
    let parse = |text: Option<String>| text.map(|text| text.parse::<SnapshotRef>()).transpose();
    ok(caller
        .state
        .holdover
        .diff(&caller.scope()?, parse(from)?, parse(to)?.unwrap_or_default())
        .await?)
}

pub async fn name(caller: Caller, payload: web::Payload) -> Answer {
    let (wire::SnapshotRequest { snapshot }, name) =
        (caller.json(payload).await?, caller.segment("name"));
    let snapshot =
        caller.state.holdover.name_snapshot(&caller.scope()?, snapshot.parse()?, &name).await?;
    ok(wire::SnapshotName { name, snapshot })
}

pub async fn remove_name(caller: Caller) -> Answer {
    no_content(
        caller.state.holdover.remove_snapshot_name(&caller.scope()?, &caller.segment("name")).await,
    )
}

pub async fn rollback(caller: Caller, payload: web::Payload) -> Answer {
    let wire::SnapshotRequest { snapshot } = caller.json(payload).await?;
    ok(caller.state.holdover.rollback(&caller.scope()?, snapshot.parse()?).await?)
}

pub async fn fork(caller: Caller, payload: web::Payload) -> Answer {
    let wire::ForkRequest { to, snapshot } = caller.json(payload).await?;
    let scope = caller.scope()?;
    caller.check_fork(&scope, &to).await?;
    let forked =
        caller.state.holdover.fork(&scope, snapshot.unwrap_or_default().parse()?, &to).await?;
    Ok(HttpResponse::Created().json(forked))
}

pub async fn upgrade(caller: Caller, payload: web::Payload) -> Answer {
    let wire::UpgradeRequest { drop_changes } = caller.json(payload).await?;
    // It runs the template's set-up commands.
    let upgrade = caller.state.holdover.upgrade(&caller.runnable_scope().await?);
    let upgrade = if drop_changes == Some(true) { upgrade.drop_changes() } else { upgrade };
    ok(upgrade.await?)
}

pub async fn import(caller: Caller, payload: web::Payload) -> Answer {
    let wire::TemplateQuery { template } = caller.query()?;
    let scope = caller.scope()?;
    let template = caller.template_for(&scope, template).await?;
    let imported =
        caller.state.holdover.import(&scope, template.as_deref(), upload(payload)).await?;
    Ok(HttpResponse::Created().json(imported))
}

pub async fn list(caller: Caller) -> Answer {
    let wire::FolderQuery { path } = caller.query()?;
    ok(caller.state.holdover.list_snapshot(&caller.scope()?, caller.snapshot()?, path).await?)
}

pub async fn read(caller: Caller) -> Answer {
    let wire::PathQuery { path } = caller.query()?;
    Ok(download("application/octet-stream").streaming(
        caller.state.holdover.read_snapshot(&caller.scope()?, caller.snapshot()?, path).await?,
    ))
}

pub async fn export(caller: Caller) -> Answer {
    let wire::FolderQuery { path } = caller.query()?;
    Ok(download("application/x-tar")
        .streaming(caller.state.holdover.export(&caller.scope()?, caller.snapshot()?, path).await?))
}

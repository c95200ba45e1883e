//! Decides when a scope is collected or expires, and queues the turn that does it.

use std::sync::Arc;
use std::time::Duration;

use holdover_actors::Scope;
use holdover_actors::machine::Needs;
use tokio::sync::OwnedMutexGuard;

use super::Mode;
use crate::instance::Instance;
use crate::model::{Error, Garbage, GarbageKind, Result};
use crate::scope::collect::{Survey, retention, state_to_collect};
use crate::scope::peers::Peers;
use crate::scope::{Core, Owner, reconcile};
use crate::store::catalog::ScopeSummary;
use crate::store::snapshot::Index;
use crate::support::runtime::lock;

/// How long a pass waits behind a lease of this process. The collection itself stays in the queue.
const PATIENCE: Duration = Duration::from_secs(5);
const LONGEST_WAIT: Duration = Duration::from_secs(3600);

pub(super) fn is_due(core: &Core, peers: &Peers, summary: &ScopeSummary) -> bool {
    let retention = retention(core, peers, &summary.template);
    let may_have_old = summary.unnamed_snapshots > retention.latest as u64
        && summary.collected != Some(state_to_collect(summary, retention));
    may_have_old || summary.head.is_none() || is_expired(core, peers, summary)
}

fn is_expired(core: &Core, peers: &Peers, summary: &ScopeSummary) -> bool {
    let after = core
        .settings
        .get()
        .template(&summary.template)
        .map_or(Duration::ZERO, |template| template.expire_after);
    !after.is_zero()
        && summary.save_error.is_none()
        && peers.agree_on_retention(&core.settings.get(), &summary.template)
        && summary.used_at.elapsed().is_ok_and(|unused| unused >= after)
}

pub(super) async fn collect(
    instance: &Arc<Instance>,
    peers: &Peers,
    summary: &ScopeSummary,
    mode: Mode,
) -> Result<Vec<Garbage>> {
    let (core, scope) = (&instance.core, &summary.scope);
    // Waiting for another process would make it give up its warm container.
    let is_here = instance.has_container(scope).await?;
    let wait = |longest| if is_here { longest } else { Duration::ZERO };
    if is_expired(core, peers, summary) {
        expire(instance, summary, mode, wait(PATIENCE)).await
    } else if mode == Mode::Remove {
        queue_collection(instance, scope, wait(LONGEST_WAIT)).await
    } else {
        let space = core.store.space(&summary.id);
        let snapshots = core.catalog.snapshots(&summary.id).await?;
        let index = Index::load(&space, core.catalog.packs(&summary.id).await?).await?;
        let retention = retention(core, peers, &summary.template);
        Ok(Survey::take(core, retention, snapshots, space, index.into()).await?.garbage(scope))
    }
}

async fn expire(
    instance: &Instance,
    summary: &ScopeSummary,
    mode: Mode,
    wait: Duration,
) -> Result<Vec<Garbage>> {
    let (core, scope) = (instance.core.clone(), summary.scope.clone());
    let mut records = core.catalog.containers_of(&summary.id).await?.into_iter();
    let ours = &core.catalog.replica;
    if let Some(other) = records.find(|one| one.state.holds_work() && one.replica != *ours) {
        return Err(Error::UnsavedElsewhere(other.replica));
    }
    let expired = vec![GarbageKind::Scope.named(Some(&scope), &scope, summary.stored_bytes)];
    if mode == Mode::DryRun {
        return Ok(expired);
    }
    let delete = async move |mut owner: OwnedMutexGuard<Owner>| {
        // It may have been used while this waited for its turn.
        let (peers, now) = (Peers::read(&core).await?, core.catalog.scope(&scope).await?);
        match now.is_some_and(|now| is_expired(&core, &peers, &now))
            && !owner.has_work_elsewhere().await?
        {
            true => owner.delete().await.map(|()| expired),
            false => Ok(Vec::new()),
        }
    };
    instance.maintain(&summary.scope, Needs::Removed, wait, delete).await
}

/// A scope that is in use for longer than [`PATIENCE`] is reported as busy, and collected later.
async fn queue_collection(
    instance: &Arc<Instance>,
    scope: &Scope,
    wait: Duration,
) -> Result<Vec<Garbage>> {
    if !lock(&instance.collecting).insert(scope.clone()) {
        return Err(Error::ScopeBusy(None));
    }
    let (begin, begun) = tokio::sync::oneshot::channel::<()>();
    let (io, instance, scope) = (&instance.core.io, instance.clone(), scope.clone());
    let turn = io.detach(async move {
        let collect = async move |mut owner: OwnedMutexGuard<Owner>| {
            drop(begin);
            owner.collect().await
        };
        let collected = instance.maintain(&scope, Needs::SaveTried, wait, collect).await;
        lock(&instance.collecting).remove(&scope);
        collected
    });
    if !wait.is_zero() && tokio::time::timeout(PATIENCE, begun).await.is_err() {
        return Err(Error::ScopeBusy(None));
    }
    turn.await?
}

/// Finishes the deletes that were cut short.
pub(super) async fn erase_deleted(core: &Core, mode: Mode) -> Result<Vec<Garbage>> {
    let mut garbage = Vec::new();
    for id in core.catalog.deleted_scopes().await? {
        garbage.extend(core.store.space(&id).files().await?.into_iter().map(|(name, bytes)| {
            GarbageKind::StrayFile.named(None, format!("{id}/{name}"), bytes)
        }));
        if mode == Mode::Remove {
            reconcile::erase(core, &id, None).await?;
        }
    }
    Ok(garbage)
}

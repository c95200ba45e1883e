//! Decides when a scope is collected or expires, and queues the turn that does it.

use std::sync::Arc;
use std::time::Duration;

use holdover_actors::Scope;
use holdover_actors::machine::Needs;
use tokio::sync::OwnedMutexGuard;

use super::Mode;
use crate::instance::Instance;
use crate::model::{Error, Garbage, GarbageKind, GcReport, Result};
use crate::scope::collect::{Survey, retention, state_to_collect};
use crate::scope::peers::Peers;
use crate::scope::{Core, Owner, forks, reconcile};
use crate::store::catalog::{ScopeSummary, is_hidden};
use crate::store::records;
use crate::support::runtime::lock;

/// How long a pass waits behind a lease of this process. The collection itself stays in the queue.
const PATIENCE: Duration = Duration::from_secs(5);
const LONGEST_WAIT: Duration = Duration::from_secs(3600);

pub(super) fn is_due(core: &Core, peers: &Peers, summary: &ScopeSummary) -> bool {
    let retention = retention(core, peers, &summary.scope, &summary.template);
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
        && !is_hidden(&summary.scope)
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
        let (catalog, scope_id) = (&core.catalog, &summary.id);
        let (snapshots, forks) =
            (catalog.snapshots(scope_id).await?, catalog.forks_of(scope_id).await?);
        let index = forks::index_of(core, core.store.space(scope_id)).await?.into();
        let retention = retention(core, peers, scope, &summary.template);
        Ok(Survey::take(core, scope, retention, snapshots, &forks, index).await?.garbage(scope))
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
        let collected = instance.maintain_any(&scope, Needs::SaveTried, wait, collect).await;
        lock(&instance.collecting).remove(&scope);
        collected
    });
    if !wait.is_zero() && tokio::time::timeout(PATIENCE, begun).await.is_err() {
        return Err(Error::ScopeBusy(None));
    }
    turn.await?
}

/// Leaves of each deleted scope only what its forks need.
pub(super) async fn trim_deleted(
    instance: &Arc<Instance>,
    peers: &Peers,
    mode: Mode,
    report: &mut GcReport,
) -> Result<()> {
    let (core, mut hidden) = (&instance.core, Vec::new());
    for summary in core.catalog.hidden_scopes().await? {
        let lineage = core.catalog.lineage(core.catalog.source_of(&summary.id).await?).await?;
        hidden.push((lineage.len(), summary.id));
    }
    // Forks first, since each may let go of its source.
    hidden.sort();
    for (_, scope_id) in hidden.into_iter().rev() {
        let trim = async {
            let Some(summary) = core.catalog.scope_with_id(&scope_id).await? else {
                return Ok(Vec::new());
            };
            let state = state_to_collect(&summary, retention(core, peers, &summary.scope, ""));
            let is_due = summary.collected != Some(state)
                || forks::wants_own_copy(core, &summary.scope, &scope_id).await?;
            if summary.pinned == 0 && mode == Mode::Remove {
                return erase(core, &scope_id, true, mode).await;
            } else if summary.pinned == 0 || !is_due {
                return Ok(Vec::new());
            } else if mode == Mode::Remove
                && !reconcile::reconcile_id(core, &scope_id).await?.has_changed
            {
                // The delete may have got only as far as the catalog.
                records::publish(&core.catalog, &core.store.space(&scope_id)).await?;
            }
            collect(instance, peers, &summary, mode).await
        };
        report.add(None, trim.await);
    }
    Ok(())
}

/// Finishes the deletes that were cut short, or that had to wait for a fork.
pub(super) async fn erase_deleted(core: &Core, mode: Mode) -> Result<Vec<Garbage>> {
    let mut garbage = Vec::new();
    let hidden = core.catalog.hidden_scopes().await?.into_iter().filter(|it| it.pinned == 0);
    let deleted = core.catalog.deleted_scopes().await?.into_iter().map(|id| (id, false));
    for (id, is_hidden) in deleted.chain(hidden.map(|summary| (summary.id, true))) {
        garbage.extend(erase(core, &id, is_hidden, mode).await?);
    }
    Ok(garbage)
}

async fn erase(core: &Core, id: &str, is_hidden: bool, mode: Mode) -> Result<Vec<Garbage>> {
    let files = core.store.space(id).files().await?;
    let is_erased = match mode {
        Mode::DryRun => true,
        Mode::Remove if is_hidden => forks::erase_unless_forked(core, id, None).await?,
        Mode::Remove => reconcile::erase(core, id, None).await.map(|()| true)?,
    };
    let named = |(name, bytes)| GarbageKind::StrayFile.named(None, format!("{id}/{name}"), bytes);
    Ok(files.into_iter().filter(|_| is_erased).map(named).collect())
}

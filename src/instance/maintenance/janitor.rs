//! The maintenance that runs by itself: at the start, and then every `gc_interval`.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use holdover_actors::Scope;
use holdover_actors::machine::Needs;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::engine::Sweep;
use super::{Mode, scopes};
use crate::instance::Instance;
use crate::model::{Error, GcReport, Result, Skipped};
use crate::scope::{Core, reconcile};
use crate::store::catalog::ContainerRecord;

/// A process that ends sooner than this looks only at the scopes that it uses.
const FIRST_RECONCILIATION: Duration = Duration::from_secs(2);
const RECONCILIATION_RETRY: Duration = Duration::from_secs(60);

/// Compares every scope with the store's records: soon after the start, and again whenever one
/// scope shows that the catalog has gone back in time.
pub(crate) async fn keep_current(core: Arc<Core>, closing: CancellationToken) -> Result<()> {
    let passes = async {
        tokio::time::sleep(FIRST_RECONCILIATION).await;
        loop {
            let warn = |scope: Option<&Scope>, error: &Error| tracing::warn!(scope = scope.map(display), %error, "could not compare the catalog with the store");
            match reconcile::reconcile_all(&core).await {
                Ok(failures) => {
                    failures.iter().for_each(|skipped| warn(skipped.scope.as_ref(), &skipped.error))
                }
                Err(error) => {
                    warn(None, &error);
                    tokio::time::sleep(RECONCILIATION_RETRY).await;
                    continue;
                }
            }
            core.catalog_went_back.notified().await;
        }
    };
    closing.run_until_cancelled(passes).await;
    Ok(())
}

pub(crate) async fn recover_at_start(instance: Arc<Instance>) -> Result<()> {
    instance.core.engine.info().await?;
    recover(&instance, Pace::AllAtOnce, |_| true).await
}

/// In a cluster, a replica that was out of touch finds out here what became of its containers.
pub(crate) async fn watch_for_stranded(
    instance: Arc<Instance>,
    closing: CancellationToken,
) -> Result<()> {
    let passes = async {
        while instance.core.catalog.is_shared() {
            tokio::time::sleep(instance.core.settings.get().ownership_ttl / 2).await;
            // A rescue that has failed is retried only at `gc_interval`.
            if let Err(error) =
                recover(&instance, Pace::OneByOne, |record| !record.state.has_failed()).await
            {
                tracing::debug!(%error, "could not look for stranded containers");
            }
        }
    };
    closing.run_until_cancelled(passes).await;
    Ok(())
}

/// Takes on the containers of replicas that are down, where the engine lets any replica reach them.
/// Gives their names.
async fn adopt_orphans(core: &Core) -> Result<HashSet<String>> {
    let mut adopted = HashSet::new();
    if core.catalog.is_shared() && core.engine.nature().is_shared {
        for orphan in core.catalog.orphaned_containers().await? {
            if core.can_adopt(&orphan).await? {
                core.catalog.adopt_orphan(&orphan).await?;
                adopted.insert(orphan.name);
            }
        }
    }
    Ok(adopted)
}

#[derive(PartialEq, Eq)]
enum Pace {
    AllAtOnce,
    /// Containers that were stopped to make room must not all come back together.
    OneByOne,
}

/// Rescues stranded containers, and queues a turn for each scope whose container no live process
/// owns. That turn has nothing to do, since claiming a scope adopts its container and saves it.
async fn recover(
    instance: &Arc<Instance>,
    pace: Pace,
    worth_a_try: fn(&ContainerRecord) -> bool,
) -> Result<()> {
    let adopted = adopt_orphans(&instance.core).await?;
    for record in instance.core.catalog.containers().await? {
        // Nobody is there to hear that it is being deleted, so it waits for nothing.
        let is_urgent = adopted.contains(&record.name);
        let Some(scope) = record
            .scope
            .clone()
            .filter(|_| record.state.holds_work() && (is_urgent || worth_a_try(&record)))
        else {
            continue;
        };
        if record.state.is_in_use() && instance.has_container(&scope).await? {
            continue;
        }
        let instance_of_turn = instance.clone();
        let mut turn = Box::pin(async move {
            let recovered = match record.state.is_in_use() {
                true => {
                    instance_of_turn
                        .maintain(&scope, Needs::SaveTried, Duration::ZERO, async |_| Ok(()))
                        .await
                }
                false => crate::scope::rescue(&instance_of_turn.core, &record)
                    .instrument(scope.span())
                    .await
                    .map(drop),
            };
            match recovered {
                Ok(()) | Err(Error::ScopeBusy(_) | Error::Closed | Error::ScopeNotFound(_)) => {}
                Err(error) => tracing::warn!(%scope, %error, "could not recover a container"),
            }
        });
        if pace == Pace::OneByOne && !is_urgent {
            turn.await;
        } else if (&mut turn).now_or_never().is_none() {
            // It was polled once, so that it is in the queue before anybody can close this instance.
            instance.core.io.detach(turn);
        }
    }
    Ok(())
}

pub(crate) async fn keep_tidy(instance: Arc<Instance>, closing: CancellationToken) -> Result<()> {
    let core = &instance.core;
    let failed_on = |scope: Option<&Scope>, error: &Error| {
        core.metrics.failed("gc", error);
        tracing::warn!(scope = scope.map(display), %error, "collection failed, and will be tried again");
    };
    let failed = |error: &Error| failed_on(None, error);
    let note = |report: GcReport| {
        for Skipped { scope, error } in &report.skipped {
            if !matches!(error, Error::ScopeBusy(_) | Error::Closed) {
                failed_on(scope.as_ref(), error);
            }
        }
        tracing::debug!(removed = report.removed.len(), "collected");
    };
    let first_sweep = async {
        let (mode, mut report) = (Mode::Remove, GcReport::default());
        let swept = Sweep { core, mode, report: &mut report }.containers().await;
        report.add(None, swept.map(|()| Vec::new()));
        report.add(None, scopes::erase_deleted(core, mode).await);
        report
    };
    tokio::select! {
        report = first_sweep => note(report),
        // Closing waits a little, so that even the shortest run clears what a crash has left.
        () = closing.cancelled().then(|()| tokio::time::sleep(Duration::from_secs(5))) => {}
    }

    let mut settings = core.settings.subscribe();
    let passes = async {
        loop {
            let interval = settings.borrow_and_update().gc_interval;
            tokio::select! {
                () = tokio::time::sleep(interval), if !interval.is_zero() => {}
                _ = settings.wait_for(|now| now.gc_interval != interval) => continue,
            }
            recover(&instance, Pace::OneByOne, |_| true).await.err().inspect(failed);
            let is_due = |peers: &_, summary: &_| scopes::is_due(core, peers, summary);
            match super::collect(&instance, Mode::Remove, is_due).await {
                Ok(report) => note(report),
                Err(error) => failed(&error),
            }
        }
    };
    closing.run_until_cancelled(passes).await;
    Ok(())
}

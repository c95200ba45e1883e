//! Removes parked containers: when their time is up, and oldest first when there are too many or the
//! disk is short.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use holdover_guest::protocol::PARKING_ROOM;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use crate::model::Result;
use crate::scope::{Core, discard_container, ownership_key, reconcile};
use crate::store::catalog::{ContainerRecord, ContainerState};

/// How often the disk is looked at, and what other processes have parked.
const CHECK_INTERVAL: Duration = Duration::from_secs(15);

/// How soon a container is tried again whose scope was owned just then.
const RETRY: Duration = Duration::from_millis(500);

pub async fn keep_within_bounds(core: Arc<Core>, closing: CancellationToken) -> Result<()> {
    loop {
        let pause = prune(&core).await.unwrap_or_else(|error| {
            core.metrics.failed("gc", &error);
            tracing::warn!(%error, "could not remove a parked container, and will try again");
            CHECK_INTERVAL
        });
        if closing.run_until_cancelled(timeout(pause, core.parked.notified())).await.is_none() {
            return Ok(());
        }
    }
}

/// Gives the time until it should look again.
pub async fn prune(core: &Core) -> Result<Duration> {
    let parked = |record: ContainerRecord| match record.state.clone() {
        ContainerState::Parked(parked) => Some((parked, record)),
        _ => None,
    };
    let mut all = Vec::from_iter(core.catalog.containers().await?.into_iter().filter_map(parked));
    all.sort_by_key(|(parked, _)| parked.since);
    let (mut count, mut pause, mut has_room) = (all.len(), CHECK_INTERVAL, false);
    for (parked, record) in all {
        has_room = has_room || core.engine.free_space().await?.is_none_or(|it| it >= PARKING_ROOM);
        match parked.until.duration_since(SystemTime::now()) {
            Ok(left) if has_room && count <= core.settings.get().max_parked => {
                pause = pause.min(left)
            }
            _ if discard(core, &record).await? => count -= 1,
            _ => pause = pause.min(RETRY),
        }
    }
    core.metrics.parked.set(count as i64);
    Ok(pause)
}

/// Removes a parked container, and says so, unless its scope's owner may be waking it.
pub async fn discard(core: &Core, record: &ContainerRecord) -> Result<bool> {
    let key = record.scope.as_ref().map(ownership_key).unwrap_or_default();
    let owned = core.catalog.ownership.claim(&key, Instant::now()).await?;
    if let (Some(_), Some(scope)) = (&owned, &record.scope) {
        // A catalog that has gone back may not know that it has been woken.
        reconcile::reconcile(core, scope).await?;
    }
    if owned.is_none() || !core.catalog.abandon_parked(&record.name).await? {
        return Ok(false);
    }
    drop(owned);
    discard_container(core, &record.name).await.map(|()| true)
}

//! The maintenance that runs by itself: at the start, and then every `gc_interval`.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use holdover_actors::machine::Needs;
use tokio_util::sync::CancellationToken;

use super::{Mode, engine, scopes};
use crate::instance::Instance;
use crate::{Error, Result};

pub(crate) async fn recover_at_start(instance: Arc<Instance>) -> Result<()> {
    instance.core.engine.info().await?;
    recover(&instance, Pace::AllAtOnce).await
}

#[derive(PartialEq, Eq)]
enum Pace {
    AllAtOnce,
    /// Containers that were stopped to make room must not all come back together.
    OneByOne,
}

/// Queues a turn for each scope whose container no live process owns. The turn itself does nothing:
/// it is claiming a scope that adopts its container and saves it.
async fn recover(instance: &Arc<Instance>, pace: Pace) -> Result<()> {
    let in_use =
        instance.core.catalog.containers().await?.into_iter().filter(|record| record.in_use);
    for scope in in_use.filter_map(|record| record.scope) {
        if instance.registry.inspect(Some(scope.clone())).await?.iter().any(|view| view.status.live)
        {
            continue;
        }
        let owner = instance.clone();
        let mut turn = Box::pin(async move {
            match owner.maintain(&scope, Needs::SaveTried, Duration::ZERO, async |_| Ok(())).await {
                Ok(()) | Err(Error::ScopeBusy | Error::Closed) => {}
                Err(error) => tracing::warn!(%scope, %error, "could not recover a container"),
            }
        });
        if pace == Pace::OneByOne {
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
    let failed = |error: &Error| {
        core.metrics.failed("gc", error);
        tracing::warn!(%error, "collection failed, and will be tried again");
    };
    let first_sweep = async {
        engine::containers(core, Mode::Remove)
            .await
            .and(scopes::erase_deleted(core, Mode::Remove).await)
    };
    tokio::select! {
        swept = first_sweep => drop(swept.inspect_err(failed)),
        // Closing waits a little, so that even the shortest run clears what a crash has left.
        () = closing.cancelled().then(|()| tokio::time::sleep(Duration::from_secs(5))) => {}
    }

    let interval = core.settings.gc_interval;
    let passes = async {
        while !interval.is_zero() {
            tokio::time::sleep(interval).await;
            recover(&instance, Pace::OneByOne).await.err().inspect(failed);
            match super::collect(&instance, Mode::Remove, |summary| scopes::is_due(core, summary))
                .await
            {
                Ok(report) => {
                    report
                        .skipped
                        .iter()
                        .map(|skipped| &skipped.error)
                        .filter(|error| !matches!(error, Error::ScopeBusy | Error::Closed))
                        .for_each(failed);
                    tracing::debug!(removed = report.removed.len(), "collected");
                }
                Err(error) => failed(&error),
            }
        }
    };
    closing.run_until_cancelled(passes).await;
    Ok(())
}

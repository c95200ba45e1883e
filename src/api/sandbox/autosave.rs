//! Saves a lease's files whenever the guest says that they have changed.

use std::time::Duration;

use holdover_actors::machine::Permit;
use holdover_guest::protocol::Request;

use super::Sandbox;
use crate::model::{Error, Result};
use crate::scope::job;

fn longer(pause: Duration) -> Duration {
    (pause * 2).clamp(Duration::from_secs(2), Duration::from_secs(60))
}

impl Sandbox {
    /// Lasts until the release. It is no use of the lease, which can still expire.
    pub(crate) async fn keep_saved(self) {
        // How long it waits after a save, and after a collection, that did not work.
        let (mut retry, mut collect_in) = (Duration::ZERO, Duration::ZERO);
        loop {
            let change = async {
                tokio::time::sleep(retry).await;
                self.client.open(Request::AwaitChange).await?.done().await
            };
            let saved = tokio::select! {
                biased;
                () = self.lease.link.released() => return,
                changed = change => changed.and(self.autosave().await),
                () = tokio::time::sleep(collect_in), if !collect_in.is_zero() => Ok(()),
            };
            (retry, collect_in) = match saved {
                Ok(()) if self.collect_earlier_saves().await => (Duration::ZERO, Duration::ZERO),
                Ok(()) => (Duration::ZERO, longer(collect_in)),
                // The owner has reported it, and a lost stream fails the next save too.
                Err(_) => (longer(retry), Duration::ZERO),
            };
        }
    }

    async fn autosave(&self) -> Result<()> {
        let (permit, client) =
            (self.lease.link.permit(None, Permit::Upkeep).await?, self.client.clone());
        let (job, _) = job(async move |mut owner| {
            client.check_pass()?;
            owner.autosave(client.pass()).await
        });
        permit.run(job).await
    }

    /// Says whether it did.
    async fn collect_earlier_saves(&self) -> bool {
        let (job, _) = job(async |mut owner| owner.collect_in_lease().await);
        let collect = async { self.lease.link.permit(None, Permit::Upkeep).await?.run(job).await };
        match collect.await {
            Ok(()) => return true,
            // Somebody is reading a snapshot, or the release has come.
            Err(Error::ScopeBusy(_) | Error::LeaseEnded(_)) => {}
            Err(error) => {
                self.lease.holdover.instance.core.metrics.failed("gc", &error);
                tracing::warn!(scope = %self.scope(), %error, "earlier autosaves could not be collected");
            }
        }
        false
    }
}

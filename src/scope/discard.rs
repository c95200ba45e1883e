//! Throws a lease's changes away, and nothing else.

use std::time::Duration;

use super::Owner;
use crate::model::Result;

impl Owner {
    /// Leaves the scope with no container, and with the services from before the lease's changes.
    pub(super) async fn discard_lease(&mut self, unsaved: bool) -> Result<()> {
        let discard = async {
            // First, since the rest may fail or take long. They go with the container in any case.
            // Services go too, or they would outlast the lease's `allow`.
            let stop = async { self.slot.get()?.stop_processes(Some(Duration::ZERO)).await };
            if let Err(error) = stop.await {
                tracing::debug!(%error, "could not stop the processes of a discarded lease");
            }
            self.services.revert(&self.claim).await?;
            let is_expendable = match self.slot.in_use() {
                Some(_) => !unsaved && self.store_has_head().await,
                None => true,
            };
            if is_expendable {
                return self.slot.forget_lost(&self.claim).await;
            }
            if let Err(error) = self.strand_and_rescue().await? {
                tracing::warn!(%error, "a discarded lease's container may have earlier work, and is kept until that is rescued");
            }
            Ok(())
        };
        let discarded = discard.await;
        self.note_failure(discarded).await
    }

    async fn store_has_head(&mut self) -> bool {
        let check = async {
            let is_suspect = self.audit().await?;
            self.stored.publish_if_behind(&mut self.claim).await.map(|()| !is_suspect)
        };
        let unknown = |error: &_| tracing::warn!(%error, "could not check the last snapshot before a discard");
        check.await.inspect_err(unknown).unwrap_or(false)
    }
}

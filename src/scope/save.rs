//! Stops a sandbox's processes and makes its files durable.

use std::time::Duration;

use holdover_actors::machine::{Saved, Services};
use holdover_actors::{Notice, Receipt};
use holdover_guest::protocol::{Input, Request};

use super::Owner;
use super::audit::Depth;
use super::capture::{Capture, Destination, capture};
use crate::guest::Turn;
use crate::model::{Error, Origin, Result};
use crate::store::catalog::NewSnapshot;

/// How often a stop or a save begins again at once, when its container or its stream has died.
const RETRIES: usize = 2;

/// A scope's time of last use is stored no more precisely than this.
const USE_PRECISION: Duration = Duration::from_secs(60);

fn was_interrupted(error: &Error) -> bool {
    matches!(error, Error::ConnectionLost(_) | Error::SandboxLost { .. })
}

impl Owner {
    pub(super) async fn stop(&mut self, services: Services) -> Result<()> {
        self.held.last_stop = Some(services);
        if services == Services::End {
            self.core.ports.close(&self.scope);
        }
        let stopped = self.stop_and_retry(async |_| Ok(())).await;
        self.note_failure(stopped).await
    }

    pub async fn save(&mut self) -> Result<Saved> {
        let saved = match self.snapshot(None, Origin::Turn).await {
            Err(error) if was_interrupted(&error) && self.held.container.is_some() => {
                self.stop_and_retry(async |owner| owner.snapshot(None, Origin::Turn).await).await
            }
            other => other,
        };
        let (receipt, busy) = self.note_failure(saved).await?;
        let serving = busy && self.held.last_stop != Some(Services::End);
        Ok(Saved { receipt, serving, has_services: !self.held.services.is_empty() })
    }

    /// Saves in mid-lease, with the lease's processes frozen and not killed.
    pub async fn checkpoint(&mut self, turn: Turn) -> Result<Receipt> {
        Ok(self.snapshot(Some(turn), Origin::Checkpoint).await?.0)
    }

    /// Stops the processes and then runs `next`, bringing the container back if it dies meanwhile.
    async fn stop_and_retry<T>(&mut self, next: impl AsyncFn(&mut Self) -> Result<T>) -> Result<T> {
        // An owner that has been out of touch may go on only if nobody has claimed the scope since.
        if self.tenure().check().is_err() {
            self.require_current().await?;
        }
        self.require_whole_container().await?;
        let mut retries = 0;
        loop {
            self.revive().await?;
            let outcome = match self.stop_processes().await {
                Ok(()) => next(self).await,
                Err(error) => Err(error),
            };
            match outcome {
                Err(error)
                    if was_interrupted(&error)
                        && retries < RETRIES
                        && self.held.container.is_some() =>
                {
                    retries += 1
                }
                // Only `revive` may declare a container gone, since it is what cleans up after one.
                Err(Error::SandboxLost { reason, .. }) if self.held.container.is_some() => {
                    return Err(Error::SandboxLost { reason, removed: false });
                }
                other => return other,
            }
        }
    }

    async fn stop_processes(&mut self) -> Result<()> {
        let link = self.link()?;
        // Cancels what a start that was cut short may have left running.
        link.seal();
        let end = self.held.last_stop == Some(Services::End);
        let service_grace_ms = end.then(|| self.template().service_grace.as_millis() as u64);
        link.open(Request::Stop { service_grace_ms }).await?.done().await?;
        if !end && link.take_restarted() {
            self.start_services().await?;
        }
        Ok(())
    }

    /// Tells other processes, through the catalog, whether this scope is unsaved.
    pub(super) async fn note_failure<T>(&mut self, outcome: Result<T>) -> Result<T> {
        match &outcome {
            Ok(_) => {}
            // Only a new claim can mend that, so this one has to end.
            Err(Error::OwnershipLost) => (self.notices)(Notice::Deposed),
            Err(error) => self.mark_unsaved(Some(error)).await,
        }
        outcome
    }

    async fn mark_unsaved(&mut self, error: Option<&Error>) {
        let Some(container) = self
            .held
            .container
            .as_mut()
            .filter(|container| container.marked_unsaved || error.is_some())
        else {
            return;
        };
        match self
            .core
            .catalog
            .set_save_error(&container.link.name, error.map(Error::to_string).as_deref())
            .await
        {
            Ok(()) => container.marked_unsaved = error.is_some(),
            Err(error) => {
                tracing::warn!(%error, "could not note the outcome of a save in the catalog")
            }
        }
    }

    /// Gives the receipt, and whether any process was running.
    async fn snapshot(&mut self, turn: Option<Turn>, origin: Origin) -> Result<(Receipt, bool)> {
        self.require_current().await?;
        self.require_whole_container().await?;
        self.check_boot().await?;
        let capture = match self.capture_and_audit(turn, origin).await {
            // The container has every file, so damage in the store is no reason to lose them.
            Err(Error::Corrupt(damage)) => {
                tracing::error!(scope = %self.scope, damage, "the store has lost data, so every file is saved afresh");
                self.distrust_store().await?;
                self.capture_and_audit(turn, origin).await?
            }
            other => other?,
        };
        let Capture { mut call, content, summary, written } = capture;
        let mut receipt = Receipt { skipped: summary.skipped, ..Receipt::default() };
        let tag = content.root.0.to_vec();
        let unchanged = |head: &NewSnapshot| {
            head.root == content.root && head.image == content.image && head.origin != Origin::Seed
        };
        let is_final = turn.is_none() && !summary.busy;
        match self.head().await? {
            Some(head) if unchanged(&head.content) && written.packs.is_empty() => {
                self.set_dirty(!is_final).await?;
                self.publish_if_behind().await?;
                receipt.snapshot = head.number;
                self.mark_used().await?;
            }
            _ => {
                let record = self.commit(content, written, is_final).await?;
                (receipt.snapshot, receipt.changed_files, receipt.bytes_written) =
                    (record.number, record.content.changed_files, record.content.bytes_written);
            }
        }
        (self.held.stored.suspect, self.held.used) = (false, turn.is_some());
        // If this does not arrive, the guest's next capture is a full one.
        call.input().send(Input::Commit { tag }).await?;
        self.core.io.detach(async move { call.done().await.is_ok() });
        self.mark_unsaved(None).await;
        for name in summary.finished_services {
            self.set_service(&name, None).await?;
        }
        Ok((receipt, summary.busy))
    }

    async fn mark_used(&mut self) -> Result<()> {
        let precision = Some(self.template().expire_after / 100)
            .filter(|time| !time.is_zero())
            .map_or(USE_PRECISION, |time| time.min(USE_PRECISION));
        if let Some(record) = self.held.record.as_mut().filter(|record| {
            self.held.used && record.used_at.elapsed().is_ok_and(|age| age >= precision)
        }) {
            self.core.catalog.mark_used(&record.fence).await?;
            record.used_at = std::time::SystemTime::now();
        }
        Ok(())
    }

    /// Tells the catalog whether anything may write in the container before its next save.
    pub(super) async fn set_dirty(&mut self, dirty: bool) -> Result<()> {
        self.note_dirty(None);
        self.core.catalog.set_dirty(&self.fence()?, dirty).await?;
        self.note_dirty(Some(dirty));
        Ok(())
    }

    pub(super) fn note_dirty(&mut self, dirty: Option<bool>) {
        self.held.container.iter_mut().for_each(|container| container.dirty = dirty);
    }

    /// Where a capture of the scope's container goes, as a difference from the head if possible.
    async fn destination(&mut self, origin: Origin) -> Result<Destination> {
        self.take_back_doubtful_packs().await?;
        let is_suspect = self.head_is_suspect().await?;
        let ((space, mut index), mut base) =
            (self.objects().await?, self.head().await?.map(|head| head.content.root));
        if is_suspect {
            (index, base) = (Default::default(), None);
        }
        let (scope, limits) = (self.scope.clone(), self.template().limits());
        Ok(Destination { scope, space, index, base, limits, origin })
    }

    /// Stops the container's commands, and captures all of its files without relying on the head.
    pub(super) async fn capture_in_full(&mut self, origin: Origin) -> Result<Capture> {
        let destination = Destination { base: None, ..self.destination(origin).await? };
        let container = self.container()?;
        container.link.open(Request::Stop { service_grace_ms: None }).await?.done().await?;
        capture(&self.core, &container.link, &container.facts, None, destination).await
    }

    /// The two run side by side, so that the audit takes none of the turn's time.
    async fn capture_and_audit(&mut self, turn: Option<Turn>, origin: Origin) -> Result<Capture> {
        let destination = self.destination(origin).await?;
        let (audit, space) = (self.begin_audit(Depth::Save).await?, destination.space.clone());
        let container = self.container()?;
        let capture = capture(&self.core, &container.link, &container.facts, turn, destination);
        let (capture, findings) = tokio::join!(capture, audit);
        let capture = capture?;
        let audited = async {
            self.end_audit(findings?).await?;
            self.require_same_attachment()
        };
        match audited.await {
            Ok(()) => Ok(capture),
            Err(error) => {
                capture.written.discard(&space).await;
                Err(error)
            }
        }
    }
}

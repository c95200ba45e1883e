//! Stops a sandbox's processes and makes its files durable.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use holdover_actors::machine::{Saved, Services};
use holdover_actors::{Notice, Receipt};
use holdover_guest::protocol::{Input, Launch};

use super::Owner;
use super::audit::Depth;
use super::capture::{Capture, Destination, capture};
use crate::guest::Pass;
use crate::model::{Allowed, Error, EventKind, Origin, Result};
use crate::network::Narrowing;
use crate::store::catalog::{Cause, NewSnapshot};
use crate::store::snapshot::Index;

/// How often a stop or a save begins again at once, when its container or its stream has died.
const RETRIES: usize = 2;

impl Owner {
    pub(super) async fn stop(&mut self, services: Services) -> Result<()> {
        self.services.were_ended = services == Services::End;
        if self.services.were_ended {
            self.core.ports.close(&self.claim.scope);
        }
        let stopped = self.stop_and_retry(async |_| Ok(())).await;
        self.note_failure(stopped).await
    }

    pub(super) fn save(&mut self) -> BoxFuture<'_, Result<Saved>> {
        Box::pin(async move {
            let saved = match self.snapshot(None, Origin::Turn).await {
                Err(error) if self.can_retry(&error) => {
                    self.stop_and_retry(async |owner| owner.snapshot(None, Origin::Turn).await)
                        .await
                }
                other => other,
            };
            let (receipt, busy) = self.note_failure(saved).await?;
            self.label = None;
            Ok(Saved {
                receipt,
                serving: busy && !self.services.were_ended,
                has_services: !self.services.is_empty(),
            })
        })
    }

    /// Saves in mid-lease, with the lease's processes frozen and not killed.
    pub async fn checkpoint(&mut self, pass: Pass) -> Result<Receipt> {
        self.save_in_lease(pass, Origin::Checkpoint).await
    }

    /// The same, in the place of the last such save. Nobody waits for it, so it reports its own failure.
    pub async fn autosave(&mut self, pass: Pass) -> Result<()> {
        match self.save_in_lease(pass, Origin::Autosave).await {
            Ok(_) => Ok(()),
            Err(ended @ Error::LeaseEnded(_)) => Err(ended),
            Err(error) => {
                self.core.report(&self.claim.scope, EventKind::SaveFailed(error.clone()));
                self.note_failure(Err(error)).await
            }
        }
    }

    /// Replaces what the lease leaves of its template's allowlist.
    pub fn narrow(&self, allow: Option<Arc<[Allowed]>>) -> Result<()> {
        let container = self.slot.get()?;
        if *container.narrowing.borrow() == Narrowing::Barred {
            return Err(Error::ContainerUnusable(
                "an earlier lease's processes could not be stopped, so it can reach nothing until the next lease".into(),
            ));
        }
        container.narrow(allow.map_or(Narrowing::None, Narrowing::To));
        Ok(())
    }

    async fn save_in_lease(&mut self, pass: Pass, origin: Origin) -> Result<Receipt> {
        let leased = self.slot.link()?;
        let saved = self.snapshot(Some(pass), origin).await;
        if !self.slot.link().is_ok_and(|link| Arc::ptr_eq(&link, &leased)) {
            // It was found restarted, before its link could report that.
            (self.claim.notices)(Notice::Died);
        }
        Ok(saved?.0)
    }

    /// Records a service, or with `None` forgets it.
    pub async fn set_service(&mut self, name: &str, launch: Option<Launch>) -> Result<()> {
        self.services.set(&self.claim, name, launch).await
    }

    /// Whether the container or its stream has died, and there is still a container to bring back.
    pub(super) fn can_retry(&self, error: &Error) -> bool {
        matches!(error, Error::ConnectionLost(_) | Error::SandboxLost { .. })
            && self.slot.container.is_some()
    }

    /// Stops the processes and then runs `next`, bringing the container back if it dies meanwhile.
    async fn stop_and_retry<T>(&mut self, next: impl AsyncFn(&mut Self) -> Result<T>) -> Result<T> {
        // An owner that has been out of touch may go on only if nobody has claimed the scope since.
        if self.claim.tenure().check().is_err() {
            self.require_current().await?;
        }
        self.slot.require_whole(&self.claim).await?;
        let mut retries = 0;
        loop {
            self.revive().await?;
            let outcome = match self.stop_processes().await {
                Ok(()) => next(self).await,
                Err(error) => Err(error),
            };
            match outcome {
                Err(error) if self.can_retry(&error) && retries < RETRIES => retries += 1,
                other => return other,
            }
        }
    }

    async fn stop_processes(&mut self) -> Result<()> {
        let (container, end) = (self.slot.get_mut()?, self.services.were_ended);
        // Cancels what a start that was cut short may have left running.
        container.link.seal();
        container.stop_processes(end.then(|| self.claim.template().service_grace)).await?;
        if !end && std::mem::take(&mut container.was_restarted) {
            self.services.start(&self.claim, container.link.clone()).await?;
        }
        Ok(())
    }

    /// Marks the scope as unsaved if `outcome` is a failure.
    pub(super) async fn note_failure<T>(&mut self, outcome: Result<T>) -> Result<T> {
        let outcome = self.unless_still_held(outcome);
        match &outcome {
            Ok(_) => {}
            // Only a new claim can mend that, so this one has to end.
            Err(Error::OwnershipLost) => (self.claim.notices)(Notice::Deposed),
            Err(error) => self.slot.note_save(&self.claim, Some(error)).await,
        }
        outcome
    }

    /// The lifecycle must not hear that a container is gone before [`Self::revive`] has cleaned up.
    fn unless_still_held<T>(&self, outcome: Result<T>) -> Result<T> {
        match outcome {
            Err(Error::SandboxLost { reason, .. }) if self.slot.container.is_some() => {
                Err(Error::SandboxLost { reason, removed: false })
            }
            other => other,
        }
    }

    /// Gives the receipt, and whether any process was running. With a `pass` it is a checkpoint.
    async fn snapshot(&mut self, pass: Option<Pass>, origin: Origin) -> Result<(Receipt, bool)> {
        self.require_current().await?;
        self.slot.require_whole(&self.claim).await?;
        self.check_boot().await?;
        let Capture { mut call, content, summary, written } = match self
            .capture_and_audit(pass, origin)
            .await
        {
            // The container has every file, so damage in the store is no reason to lose them.
            Err(Error::Corrupt(damage)) => {
                tracing::error!(scope = %self.claim.scope, damage, "the store has lost data, so every file is saved afresh");
                self.stored.distrust(&self.claim).await?;
                self.capture_and_audit(pass, origin).await?
            }
            other => other?,
        };
        let mut receipt = Receipt::default();
        receipt.skipped = summary.skipped;
        let (tag, is_final) = (content.root.0.to_vec(), pass.is_none() && !summary.busy);
        let unchanged = |head: &NewSnapshot| {
            // By id, since the engine keeps only the images that a snapshot names.
            let images = head.image.as_ref().zip(content.image.as_ref());
            head.root == content.root
                && images.is_some_and(|(old, new)| old.id == new.id)
                && head.origin != Origin::Seed
                // A receipt must not name a snapshot that the next one pushes out.
                && (head.origin != Origin::Autosave || origin == Origin::Autosave)
        };
        match self.stored.head(&self.claim).await? {
            Some(head) if unchanged(&head.content) && written.packs.is_empty() => {
                self.slot.set_dirty(&self.claim, !is_final).await?;
                if self.stored.is_behind(&self.claim)? {
                    let published = self.stored.publish(&mut self.claim).await;
                    self.confirm_head(&head, published).await?;
                }
                receipt.snapshot = head.number;
                self.claim.mark_used().await?;
            }
            _ => {
                let record = self.commit(content, written, Cause::Saved { is_final }).await?;
                (receipt.snapshot, receipt.changed_files, receipt.bytes_written) =
                    (record.number, record.content.changed_files, record.content.bytes_written);
            }
        }
        (self.stored.is_suspect, self.claim.was_used) = (false, pass.is_some());
        // If this does not arrive, the guest's next capture is a full one.
        call.input().send(Input::Commit { tag }).await?;
        self.core.io.detach(async move { call.done().await.is_ok() });
        self.slot.note_save(&self.claim, None).await;
        for name in summary.finished_services {
            self.set_service(&name, None).await?;
        }
        self.services.keep_changes();
        Ok((receipt, summary.busy))
    }

    /// Where a capture of the scope's container goes, as a difference from the head if possible.
    async fn destination(&mut self, origin: Origin) -> Result<Destination> {
        let Self { claim, stored, slot, .. } = self;
        stored.delete_doubtful_packs(claim).await?;
        let is_suspect = stored.head_is_suspect(claim).await?;
        let index = stored.objects(claim).await?;
        let base = stored.head(claim).await?.map(|head| head.content.root);
        let (index, base) =
            if is_suspect { (Index::empty(claim.space()?).into(), None) } else { (index, base) };
        Ok(Destination {
            scope: claim.scope.clone(),
            index,
            base,
            limits: slot.get()?.limits(claim.template().limits()),
            origin,
        })
    }

    /// Stops the container's commands, and captures all the files of its `boot`.
    pub(super) async fn capture_in_full(
        &mut self,
        origin: Origin,
        boot: Option<String>,
    ) -> Result<Capture> {
        let destination = Destination { base: None, ..self.destination(origin).await? };
        let container = self.slot.get()?;
        container.stop_processes(None).await?;
        capture(&self.core, container, boot.as_deref(), None, destination).await
    }

    /// The two run side by side, so that the audit takes none of the turn's time.
    async fn capture_and_audit(&mut self, pass: Option<Pass>, origin: Origin) -> Result<Capture> {
        let destination = self.destination(origin).await?;
        let (audit, container) =
            (self.stored.begin_audit(&self.claim, Depth::Save).await?, self.slot.get()?);
        let capture =
            capture(&self.core, container, container.seen_boot.as_deref(), pass, destination);
        let (capture, findings) = tokio::join!(capture, audit);
        let capture = capture?;
        if let Err(error) = async { self.end_audit(findings?).await }.await {
            capture.written.discard(&self.claim.space()?).await;
            return Err(error);
        }
        Ok(capture)
    }
}

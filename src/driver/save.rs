//! Stops a sandbox's processes and makes its files durable.

use std::sync::Arc;
use std::time::Duration;

use holdover_actors::Notice;
use holdover_actors::machine::{Saved, Services};
use holdover_guest::protocol::{Captured, Input, Output, Request};

use super::Owner;
use crate::catalog::{ContainerFacts, NewSnapshot};
use crate::channel::{Call, Incoming, Link, Turn};
use crate::snapshot::{Access, Builder, Index, ObjectId, Reader, Root, Writer, Written};
use crate::{Error, EventKind, Origin, Receipt, Result, Work};

/// How often a stop or a save begins again at once, when its container or its stream has died.
const RETRIES: usize = 2;

/// A scope's time of last use is stored no more precisely than this.
const USE_PRECISION: Duration = Duration::from_secs(60);

/// A capture whose packs are durable.
pub(super) struct Capture {
    call: Call,
    pub content: NewSnapshot,
    summary: Captured,
    pub written: Written,
}

fn was_interrupted(error: &Error) -> bool {
    matches!(error, Error::ConnectionLost(_) | Error::SandboxLost { .. })
}

impl Owner {
    pub(super) async fn stop(&mut self, services: Services) -> Result<()> {
        self.held.last_stop = Some(services);
        if services == Services::End {
            self.core.ports.close(&self.scope);
        }
        let stopped = self.persevere(async |_| Ok(())).await;
        self.note_failure(stopped).await
    }

    pub async fn save(&mut self) -> Result<Saved> {
        let saved = match self.snapshot(None, Origin::Turn).await {
            Err(error) if was_interrupted(&error) => {
                self.persevere(async |owner| owner.snapshot(None, Origin::Turn).await).await
            }
            other => other,
        };
        let (receipt, busy) = self.note_failure(saved).await?;
        Ok(Saved { receipt, serving: busy && self.held.last_stop != Some(Services::End) })
    }

    /// Saves every file afresh if the container may have the only good copy of the head.
    pub async fn mend(&mut self) -> Result<()> {
        let is_whole = self.held.container.as_ref().is_some_and(|container| container.in_use);
        if !is_whole || !self.head_is_suspect().await? {
            return Ok(());
        }
        match self.save().await {
            Ok(_) | Err(Error::SandboxLost { removed: true, .. }) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Saves in mid-lease, with the lease's processes frozen and not killed.
    pub async fn checkpoint(&mut self, turn: Turn) -> Result<Receipt> {
        Ok(self.snapshot(Some(turn), Origin::Checkpoint).await?.0)
    }

    /// An owner that has been out of touch may go on only if nobody has claimed the scope since.
    async fn require_ownership(&self) -> Result<()> {
        if self.tenure().check().is_ok() {
            Ok(())
        } else {
            self.core.catalog.confirm(&self.fence()?).await
        }
    }

    /// Stops the processes and then runs `next`, bringing the container back if it dies meanwhile.
    async fn persevere<T>(&mut self, next: impl AsyncFn(&mut Self) -> Result<T>) -> Result<T> {
        self.require_ownership().await?;
        self.require_whole_container().await?;
        let mut retries = 0;
        loop {
            self.revive().await?;
            let outcome = match self.stop_processes().await {
                Ok(()) => next(self).await,
                Err(error) => Err(error),
            };
            match outcome {
                Err(error) if was_interrupted(&error) && retries < RETRIES => retries += 1,
                // Only `revive` may declare a container gone, since it is what cleans up after one.
                Err(Error::SandboxLost { reason, .. }) => {
                    return Err(Error::SandboxLost { reason, removed: false });
                }
                other => return other,
            }
        }
    }

    async fn stop_processes(&mut self) -> Result<()> {
        let link = self.link()?;
        // Cancels what a start that was cut short may have left running.
        link.fence();
        let end = self.held.last_stop == Some(Services::End);
        let service_grace_ms = end.then(|| self.template().service_grace.as_millis() as u64);
        link.open(Request::Stop { service_grace_ms }).await?.done().await?;
        if !end && link.take_restarted() {
            self.start_services().await?;
        }
        Ok(())
    }

    /// Tells other processes, through the catalog, whether this scope is unsaved.
    async fn note_failure<T>(&mut self, outcome: Result<T>) -> Result<T> {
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
        self.require_ownership().await?;
        self.require_whole_container().await?;
        let (link, facts) = (self.link()?, self.container()?.facts.clone());
        let capture = match self.capture(&link, &facts, turn, origin).await {
            // The container has every file, so damage in the store is no reason to lose them.
            Err(Error::Corrupt(damage)) => {
                tracing::warn!(damage, "saving every file afresh");
                self.distrust_store().await?;
                self.capture(&link, &facts, turn, origin).await?
            }
            other => other?,
        };
        let Capture { mut call, content, summary, written } = capture;
        let mut receipt = Receipt { skipped: summary.skipped, ..Receipt::default() };
        let tag = content.root.0.to_vec();
        let unchanged = |head: &NewSnapshot| {
            head.root == content.root && head.image == content.image && head.origin != Origin::Seed
        };
        match self.head().await? {
            Some(head) if unchanged(&head.content) && written.packs.is_empty() => {
                self.require_ownership().await?;
                receipt.snapshot = head.number;
                self.mark_used().await?;
            }
            _ => {
                let record = self.commit(content, written).await?;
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

    pub(super) async fn capture(
        &mut self,
        link: &Arc<Link>,
        facts: &ContainerFacts,
        turn: Option<Turn>,
        origin: Origin,
    ) -> Result<Capture> {
        self.take_back_doubtful_packs().await?;
        let is_suspect = self.head_is_suspect().await?;
        let (space, mut index) = self.objects().await?;
        let mut base: Option<ObjectId> = self.head().await?.map(|head| head.content.root);
        if is_suspect {
            (index, base) = (Arc::new(Index::default()), None);
        }
        let request = Request::Capture { base: base.map(|root| root.0.to_vec()) };
        let mut call = match turn {
            Some(turn) => link.open_in(turn, request).await?,
            None => link.open(request).await?,
        };
        let (core, scope, limits) =
            (self.core.clone(), self.scope.clone(), self.template().limits());
        let image = Some(facts.image.reference.clone());
        let receive = move |bridge: &crate::runtime::Bridge| {
            let ((content, summary), written) = Writer::with(&space, &index, bridge, |writer| {
                let mut reader = Reader::new(&space, &index, bridge, Access::Sparse);
                let base = base.map_or(Ok(Root::default()), |root| reader.root(root))?;
                let mut builder = Builder::new(reader, writer, base, limits);
                let tell = core.events.throttled(&scope);
                let summary = loop {
                    match bridge.wait(call.next())? {
                        Incoming::Output(Output::Items { items }) => {
                            items.into_iter().try_for_each(|item| builder.apply(item))?
                        }
                        Incoming::Output(Output::Captured { summary }) => break summary,
                        _ => return Err(Error::unexpected_answer()),
                    }
                    tell(EventKind::Progress {
                        work: Work::Save,
                        done: builder.bytes,
                        total: None,
                    });
                };
                let (root, changed_files) = builder.finish()?;
                let content = NewSnapshot {
                    root: writer.put_root(&root)?,
                    image,
                    totals: root.totals(),
                    changed_files,
                    ..NewSnapshot::blank(origin)
                };
                Ok((content, summary))
            })?;
            Ok(Capture { call, content, summary, written })
        };
        self.core.io.blocking(receive).await
    }
}

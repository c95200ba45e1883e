//! Writes a snapshot into a container in which nothing has run.

use holdover_guest::protocol::{Batch, Input, Item, Listing, Request, WORKSPACE_ROOT};

use super::Owner;
use crate::model::{Error, EventKind, Result, Work};
use crate::scope::pinned::Pinned;
use crate::settings::{Coverage, Template};
use crate::store::catalog::SnapshotRecord;
use crate::store::snapshot::{self, Access, Reader};
use crate::support::runtime::Bridge;

/// The same item, for laying a tree over an image that it was not saved on.
fn merging(item: Item) -> Option<Item> {
    match item {
        Item::Inherited { .. } => None,
        Item::Enter { name, meta, .. } => {
            Some(Item::Enter { name, meta, listing: Listing::Changes })
        }
        other => Some(other),
    }
}

impl Owner {
    /// A scope that has `moved` to another image gets its own workspace, and its seed's other files.
    pub(super) async fn restore(
        &mut self,
        head: &SnapshotRecord,
        template: &Template,
        moved: bool,
    ) -> Result<()> {
        let has_system = template.snapshot == Coverage::Filesystem;
        let seed = match template.seed_scope.as_ref().filter(|_| moved && has_system) {
            // A seed that has gone must not lock the scope's user out.
            Some(seed) => self.pin_seed(seed).await.or_else(|error| match error {
                Error::Setup(_) => Ok(None),
                other => Err(other),
            })?,
            None => None,
        };
        let restored = self.send_trees(head, has_system && !moved, seed.as_ref()).await;
        match (seed, &restored) {
            (Some(seed), _) => seed.pin.close().await,
            (None, Err(Error::Corrupt(_))) => self.stored.distrust(&self.claim).await?,
            (None, _) => {}
        }
        restored.map(|()| self.stored.is_suspect = false)
    }

    async fn send_trees(
        &mut self,
        head: &SnapshotRecord,
        with_system: bool,
        seed: Option<&Pinned>,
    ) -> Result<()> {
        let (space, index) = self.stored.objects(&self.claim).await?;
        let (core, scope, content) =
            (self.core.clone(), self.claim.scope.clone(), head.content.clone());
        let facts = &self.slot.get()?.facts;
        let seed = match seed {
            Some(Pinned { pin, snapshot: SnapshotRecord { content, .. } }) => {
                let is_same_image = content
                    .image
                    .as_ref()
                    .is_some_and(|image| image.is_same_as(&facts.image.reference));
                Some((pin.objects().await?, content.root, is_same_image))
            }
            None => None,
        };
        let request = Request::Restore {
            // With a seed's files in it, the container is no snapshot of this scope.
            tag: if seed.is_some() { Vec::new() } else { content.root.0.to_vec() },
            give_to_user: content.imported
                || (content.user.is_some() && content.user != facts.user),
        };
        let mut call = self.slot.link()?.open(request).await?;
        let input = call.input();
        let send = self.core.io.blocking(move |bridge: &Bridge| {
            let mut reader = Reader::new(&space, &index, bridge, Access::Bulk);
            let root = reader.root(content.root)?;
            let root = if with_system { root } else { root.without_system() };
            let (tell, total) = (core.events.throttled(&scope), root.totals().bytes);
            let (mut batch, mut done) = (Batch::default(), 0);
            let send = |message| match bridge.wait(input.send(message))? {
                true => Ok(()),
                false => Err(Error::unexpected_answer()),
            };
            let mut sink = |item| {
                if let Item::Block { bytes, .. } = &item {
                    done = total.min(done + bytes.len() as u64);
                }
                let Some(items) = batch.push(item) else { return Ok(()) };
                tell(EventKind::Progress { work: Work::Restore, done, total: Some(total) });
                send(Input::Items { items })
            };
            if let Some(((space, index), root, is_same_image)) = &seed {
                let mut reader = Reader::new(space, index, bridge, Access::Bulk);
                let mut system = reader.root(*root)?;
                system.0.remove(WORKSPACE_ROOT);
                snapshot::items(&mut reader, system, &mut |item| {
                    if *is_same_image { Some(item) } else { merging(item) }
                        .map_or(Ok(()), &mut sink)
                })?;
            }
            snapshot::items(&mut reader, root, &mut sink)?;
            send(Input::Items { items: batch.finish() })?;
            send(Input::End)
        });
        // The guest's failure comes first, since it is why sending stopped.
        tokio::select! {
            biased;
            done = call.done() => done,
            Err(error) = send => Err(error),
        }
    }
}

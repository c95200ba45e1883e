//! Brings a container from the snapshot that it holds to another, by applying their difference. A
//! restore is the case in which it holds none.

use std::sync::Arc;

use holdover_actors::Scope;
use holdover_guest::protocol::{Batch, Input, Item, Listing, Request, WORKSPACE_ROOT};

use super::{Container, Core, Owner};
use crate::model::{Error, EventKind, Result, Work};
use crate::scope::pinned::Pinned;
use crate::settings::{Coverage, Template};
use crate::store::catalog::NewSnapshot;
use crate::store::snapshot::{self, Access, Index, ObjectId, Reader, Root};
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

/// Where a container gets its files outside the workspace from.
pub enum System {
    Snapshot,
    Image,
    /// Another scope's snapshot, which may have been saved on another image.
    Seed(Box<(Index, NewSnapshot)>),
}

pub struct Fill {
    pub index: Arc<Index>,
    /// The root of the snapshot that the container holds.
    pub held: Option<ObjectId>,
    pub wanted: NewSnapshot,
    pub system: System,
}

impl Container {
    /// Whether a snapshot's owners are not yet those of this container's user.
    fn changes_owners(&self, snapshot: &NewSnapshot) -> bool {
        snapshot.imported || (snapshot.user.is_some() && snapshot.user != self.facts.user)
    }

    pub(super) fn has_image_of(&self, snapshot: &NewSnapshot) -> bool {
        snapshot.image.as_ref().is_some_and(|image| image.is_same_as(&self.facts.image.reference))
    }

    /// Whether a difference can bring a container that has been used to this snapshot. Where only
    /// the workspace is saved, nobody knows what has become of the rest.
    pub(super) fn can_become(&self, snapshot: &NewSnapshot) -> bool {
        self.facts.coverage == Coverage::Filesystem
            && self.has_image_of(snapshot)
            && !self.changes_owners(snapshot)
    }

    /// If this fails, the container holds no snapshot any more. Its `scope` hears of the progress.
    pub async fn fill(
        &self,
        core: &Arc<Core>,
        Fill { index, held, wanted, system }: Fill,
        scope: Option<Scope>,
    ) -> Result<()> {
        let give_to_user = self.changes_owners(&wanted);
        if held.is_some() && give_to_user {
            return Err(Error::ContainerUnusable("its files have other owners".into()));
        }
        let (seed, with_system) = match system {
            System::Seed(seed) => (Some((self.has_image_of(&seed.1), seed)), false),
            System::Snapshot => (None, self.facts.coverage == Coverage::Filesystem),
            System::Image => (None, false),
        };
        let request = Request::Restore {
            held: held.map(|root| root.0.to_vec()),
            // With a seed's files in it, the container is no snapshot of this scope.
            tag: if seed.is_some() { Vec::new() } else { wanted.root.0.to_vec() },
            give_to_user,
        };
        let (mut call, excluded) = (self.link.open(request).await?, self.facts.excluded.clone());
        let (input, publisher) = (call.input(), core.clone());
        let send = core.io.blocking(move |bridge: &Bridge| {
            let tell = scope.as_ref().map(|scope| publisher.events.throttled(scope));
            let access = if held.is_some() { Access::Sparse } else { Access::Bulk };
            let mut reader = Reader::new(&index, bridge, access);
            let mut read = |root| {
                reader.root(root).map(|root| if with_system { root } else { root.without_system() })
            };
            let (from, to) = (held.map_or(Ok(Root::default()), &mut read)?, read(wanted.root)?);
            let (mut batch, mut done) = (Batch::default(), 0);
            let total = held.is_none().then(|| to.totals().bytes);
            let send = |message| match bridge.wait(input.send(message))? {
                true => Ok(()),
                false => Err(Error::unexpected_answer()),
            };
            let mut sink = |item| {
                if let Item::Block { bytes, .. } = &item {
                    done = total.unwrap_or(u64::MAX).min(done + bytes.len() as u64);
                }
                let Some(items) = batch.push(item) else { return Ok(()) };
                tell.iter().for_each(|tell| {
                    tell(EventKind::Progress { work: Work::Restore, done, total })
                });
                send(Input::Items { items })
            };
            if let Some((is_same_image, seed)) = &seed {
                let mut reader = Reader::new(&seed.0, bridge, Access::Bulk);
                let mut system = reader.root(seed.1.root)?;
                system.0.remove(WORKSPACE_ROOT);
                snapshot::difference(&mut reader, [&from, &system], &excluded, &mut |item| {
                    if *is_same_image { Some(item) } else { merging(item) }
                        .map_or(Ok(()), &mut sink)
                })?;
            }
            snapshot::difference(&mut reader, [&from, &to], &excluded, &mut sink)?;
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

impl Owner {
    /// Fills a new container. A scope that has `moved` to another image gets its own workspace, and
    /// its seed's other files.
    pub(super) async fn restore(
        &mut self,
        head: &NewSnapshot,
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
        // One that was only ever imported has nothing but a workspace.
        let laid_over = seed.as_ref().filter(|seed| seed.snapshot.content.image.is_some());
        let restored = async {
            let system = match laid_over {
                Some(Pinned { pin, snapshot }) => {
                    System::Seed(Box::new((pin.objects().await?, snapshot.content.clone())))
                }
                None if moved => System::Image,
                None => System::Snapshot,
            };
            self.fill(None, head, system).await
        };
        let restored = restored.await;
        let is_damaged = laid_over.is_none() && matches!(restored, Err(Error::Corrupt(_)));
        if let Some(seed) = seed {
            seed.pin.close().await;
        }
        if is_damaged {
            self.stored.distrust(&self.claim).await?;
        }
        restored.map(|()| self.stored.is_suspect = false)
    }

    /// Brings a container that the catalog does not take for the scope's files from `held` to the head.
    pub(super) async fn bring_up_to_date(
        &mut self,
        held: ObjectId,
        head: &NewSnapshot,
    ) -> Result<()> {
        self.fill(Some(held), head, System::Snapshot).await?;
        self.slot.get_mut()?.is_restored = true;
        Ok(())
    }

    async fn fill(
        &mut self,
        held: Option<ObjectId>,
        head: &NewSnapshot,
        system: System,
    ) -> Result<()> {
        let index = self.stored.objects(&self.claim).await?;
        let fill = Fill { index, held, wanted: head.clone(), system };
        self.slot.get()?.fill(&self.core, fill, Some(self.claim.scope.clone())).await
    }
}

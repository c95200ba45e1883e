//! Makes a new head out of an old snapshot, another scope's, or a tar.

use futures_util::{TryStreamExt, stream};
use holdover_guest::protocol::WORKSPACE_ROOT;

use super::Owner;
use super::pinned::Pinned;
use crate::model::{Error, Origin, Result};
use crate::store::catalog::{NewSnapshot, SnapshotRecord};
use crate::store::snapshot::{self, Reached, Reader, Root, Writer};
use crate::support::runtime::{Bridge, ByteStream, within};

impl Owner {
    /// The old snapshot is checked in full, so that the head never becomes unreadable.
    pub async fn roll_back(&mut self, Pinned { pin, snapshot }: &Pinned) -> Result<SnapshotRecord> {
        if self.claim.scope_id()? != pin.scope.id {
            return Err(Error::SnapshotNotFound(snapshot.number.to_string()));
        }
        let (root, content) = (
            snapshot.content.root,
            NewSnapshot { origin: Origin::Rollback, ..snapshot.content.clone() },
        );
        self.rewrite(content, move |_, reader, _, _| {
            snapshot::verify(reader, &mut Reached::default(), root).and_then(|()| reader.root(root))
        })
        .await
    }

    pub async fn fork_from(&mut self, source: &Pinned) -> Result<SnapshotRecord> {
        if self.stored.head(&self.claim).await?.is_some() {
            return Err(Error::ScopeExists(self.claim.scope.to_string()));
        }
        self.copy_in(source, &source.pin.scope.template, Origin::Fork).await
    }

    /// Replaces the workspace. A scope that does not exist is made, with the template `asked` for.
    pub async fn import(&mut self, asked: Option<&str>, tar: ByteStream) -> Result<SnapshotRecord> {
        let (name, template) = self.claim.choose_template(asked)?;
        self.claim.ensure_record(&name).await?;
        let image = self.stored.head(&self.claim).await?.and_then(|head| head.content.image);
        let (limits, patience) = (template.limits(), template.lease_ttl);
        // A sender that stalls keeps the scope no longer than an unused lease would.
        let tar = Box::pin(stream::try_unfold(tar, move |mut tar| async move {
            Ok(within(patience, "waiting for the archive", tar.try_next())
                .await?
                .map(|chunk| (chunk, tar)))
        }));
        let content = NewSnapshot { image, imported: true, ..NewSnapshot::blank(Origin::Import) };
        self.rewrite(content, move |bridge, _, writer, head| {
            let mut root = head.clone();
            root.0.insert(
                WORKSPACE_ROOT.to_vec(),
                snapshot::import(writer, bridge.reader(tar), limits)?,
            );
            Ok(root)
        })
        .await
    }

    async fn rewrite(
        &mut self,
        content: NewSnapshot,
        make: impl FnOnce(&Bridge, &mut Reader, &mut Writer, &Root) -> Result<Root> + Send + 'static,
    ) -> Result<SnapshotRecord> {
        // A container that is left would later be saved over the new head.
        self.slot.remove(&self.claim).await?;
        self.commit_tree(content, Default::default(), make).await
    }
}

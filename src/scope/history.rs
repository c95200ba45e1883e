//! Makes a new head out of an old snapshot, another scope's, or a tar.

use futures_util::{TryStreamExt, stream};
use holdover_guest::protocol::WORKSPACE_ROOT;

use super::pinned::Pinned;
use super::{Container, Owner};
use crate::model::{Error, Origin, Result};
use crate::store::catalog::{NewSnapshot, SnapshotRecord};
use crate::store::snapshot::{self, Access, Reached, Reader, Root, Writer};
use crate::support::runtime::{Bridge, ByteStream, within};

impl Owner {
    /// What the old snapshot does not share with a sound head is checked, so that a rollback never
    /// makes the head unreadable.
    pub async fn roll_back(&mut self, Pinned { pin, snapshot }: &Pinned) -> Result<SnapshotRecord> {
        if self.claim.scope_id()? != pin.scope.id {
            return Err(Error::SnapshotNotFound(snapshot.number.to_string()));
        }
        let content = NewSnapshot { origin: Origin::Rollback, ..snapshot.content.clone() };
        let fingerprint = self.claim.template().fingerprint();
        let fits =
            |ours: &Container| ours.facts.fingerprint == fingerprint && ours.can_become(&content);
        if self.slot.in_use().is_some_and(fits) {
            self.confirm_store().await?;
        } else {
            self.confirm().await?;
            self.slot.remove(&self.claim).await?;
        }
        let (root, is_suspect) = (content.root, self.audit().await?);
        let held = self.stored.head(&self.claim).await?.map(|head| head.content.root);
        let check = move |_: &Bridge, reader: &mut Reader, _: &mut Writer, head: &Root| {
            let new = reader.root(root)?;
            if is_suspect || snapshot::verify_unshared(reader, &head.0, &new.0).is_err() {
                // The damage may be the head's alone.
                let mut reader = Reader::new(reader.index, reader.bridge, Access::Bulk);
                snapshot::verify(&mut reader, &mut Reached::default(), root)?;
            }
            Ok(new)
        };
        let head = self.commit_tree(content, Default::default(), check).await?;
        if let (Some(held), true) = (held, self.slot.container.is_some()) {
            let rolled_back = async {
                self.bring_up_to_date(held, &head.content).await?;
                self.put_to_use().await?;
                self.slot.set_dirty(&self.claim, false).await
            };
            if let Err(error) = rolled_back.await {
                tracing::debug!(%error, "the container cannot be rolled back, so it is replaced");
                self.slot.begin_removal(&self.claim).await?;
            }
        }
        Ok(head)
    }

    pub async fn fork_from(&mut self, source: &Pinned) -> Result<SnapshotRecord> {
        if self.stored.head(&self.claim).await?.is_some() {
            return Err(Error::ScopeExists(self.claim.scope.to_string()));
        }
        self.rest_on(source, &source.pin.scope.template, Origin::Fork).await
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
        // A container that is left would later be saved over the new head.
        self.slot.remove(&self.claim).await?;
        self.commit_tree(content, Default::default(), move |bridge, _, writer, head| {
            let mut root = head.clone();
            root.0.insert(
                WORKSPACE_ROOT.to_vec(),
                snapshot::import(writer, bridge.reader(tar), limits)?,
            );
            Ok(root)
        })
        .await
    }
}

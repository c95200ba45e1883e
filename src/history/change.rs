//! Makes new snapshots out of old ones. Each takes its turn in the scope's queue.

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use holdover_actors::machine::Needs;
use holdover_guest::protocol::WORKSPACE_ROOT;

use super::Pinned;
use crate::catalog::NewSnapshot;
use crate::driver::Owner;
use crate::runtime::{Bridge, relay};
use crate::snapshot::{self, Access, Reached, Reader, Root, Writer};
use crate::{Error, Holdover, Origin, Result, Scope, Snapshot, SnapshotRef};

impl Holdover {
    /// Makes an old snapshot current again, as a *new* snapshot, so that it can be undone. Unsaved
    /// work is saved first. The old one is checked in full, so that the head never becomes unreadable.
    pub async fn rollback(
        &self,
        scope: &Scope,
        snapshot: impl Into<SnapshotRef>,
    ) -> Result<Snapshot> {
        let wanted = snapshot.into();
        // Resolved first, so that a mistake stops no service, and `latest` is what the caller saw.
        let pinned = self.pin(scope, wanted).await?;
        self.maintain(scope, Needs::Removed, async move |mut owner| {
            let target = pinned.snapshot.content.clone();
            let rolled_back = match owner.fence()?.scope_id == pinned.pin.scope.id {
                true => {
                    let (root, content) =
                        (target.root, NewSnapshot { origin: Origin::Rollback, ..target });
                    rewrite(&mut owner, content, move |_, reader, _, _| {
                        snapshot::verify(reader, &mut Reached::default(), root)
                            .and_then(|()| reader.root(root))
                    })
                    .await
                }
                false => Err(Error::SnapshotNotFound(pinned.snapshot.number.to_string())),
            };
            pinned.pin.close().await;
            rolled_back
        })
        .await
    }

    async fn pin(&self, scope: &Scope, snapshot: SnapshotRef) -> Result<Pinned> {
        let scope = scope.clone();
        self.with_core(async move |core| Pinned::open(&core, &scope, &snapshot).await).await
    }

    /// Copies a snapshot into a new scope of the same tenant, named `to`. The copy shares nothing
    /// with its source, and outlives it. Services are not copied.
    pub async fn fork(
        &self,
        scope: &Scope,
        snapshot: impl Into<SnapshotRef>,
        to: &str,
    ) -> Result<Snapshot> {
        let (to, snapshot) = (to.parse::<Scope>()?.in_tenant(scope.tenant()), snapshot.into());
        let pinned = self
            .maintain(scope, Needs::Saved, async move |owner| {
                owner.spare_unsaved_elsewhere().await?;
                Pinned::open(&owner.core, &owner.scope, &snapshot).await
            })
            .await?;
        self.maintain(&to, Needs::Saved, async move |mut owner| {
            let forked = match owner.head().await {
                Ok(None) => owner.copy_in(&pinned, &pinned.pin.scope.template, Origin::Fork).await,
                Ok(Some(_)) => Err(Error::ScopeExists(owner.scope.to_string())),
                Err(error) => Err(error),
            };
            pinned.pin.close().await;
            forked.map(Into::into)
        })
        .await
    }

    /// Moves a scope to the image that its template names now. The workspace is kept. Changes
    /// outside it are dropped, and remain in the snapshots before.
    pub async fn upgrade(&self, scope: &Scope) -> Result<Snapshot> {
        self.maintain(scope, Needs::Removed, async |mut owner| {
            owner.record()?;
            let head = owner.head().await?.ok_or_else(|| Error::SnapshotNotFound("yet".into()))?;
            let content = NewSnapshot { origin: Origin::Upgrade, image: None, ..head.content };
            rewrite(&mut owner, content, |_, _, _, head| Ok(head.clone().without_system())).await
        })
        .await
    }

    /// Replaces a scope's workspace with a tar or tar.gz, as a new snapshot. A scope that does not
    /// exist is made, with `template`.
    ///
    /// Owners are kept, except that a sandbox whose user is not root gives the files to that user.
    /// An entry that escapes the root is refused by name, and then nothing changes.
    pub async fn import(
        &self,
        scope: &Scope,
        template: Option<&str>,
        tar: impl Stream<Item = std::io::Result<Bytes>>,
    ) -> Result<Snapshot> {
        let (chunks, moving) = relay(tar.map_err(Error::from_io));
        let asked = template.map(str::to_owned);
        let import = self.maintain(scope, Needs::Removed, async move |mut owner| {
            let core = owner.core.clone();
            let has = owner.record().ok().map(|record| record.template.clone());
            let (name, template) = core.settings.choose_template(
                owner.scope.tenant(),
                has.as_deref(),
                asked.as_deref(),
            )?;
            owner.ensure_record(name).await?;
            let (image, limits, patience) = (
                owner.head().await?.and_then(|head| head.content.image),
                template.limits(),
                template.lease_ttl,
            );
            // A sender that stalls keeps the scope no longer than an unused lease would.
            let chunks =
                Box::pin(futures_util::stream::try_unfold(chunks, move |mut chunks| async move {
                    Ok(crate::runtime::within(
                        patience,
                        "waiting for the archive",
                        chunks.try_next(),
                    )
                    .await?
                    .map(|chunk| (chunk, chunks)))
                }));
            let content =
                NewSnapshot { image, imported: true, ..NewSnapshot::blank(Origin::Import) };
            rewrite(&mut owner, content, move |bridge, _, writer, head| {
                let mut root = head.clone();
                root.0.insert(
                    WORKSPACE_ROOT.to_vec(),
                    snapshot::import(writer, bridge.reader(chunks), limits)?,
                );
                Ok(root)
            })
            .await
        });
        tokio::select! {
            imported = import => imported,
            failed = moving => failed,
        }
    }
}

/// Commits the tree that `make` gives, with the rest of its description from `content`.
async fn rewrite(
    owner: &mut Owner,
    content: NewSnapshot,
    make: impl FnOnce(&Bridge, &mut Reader, &mut Writer, &Root) -> Result<Root> + Send + 'static,
) -> Result<Snapshot> {
    // A container that is left would later be saved over the new head.
    owner.remove_container().await?;
    let (head, (space, index)) =
        (owner.head().await?.map(|head| head.content.root), owner.objects().await?);
    let write = move |bridge: &Bridge| {
        let mut reader = Reader::new(&space, &index, bridge, Access::Bulk);
        // A damaged head is one reason to be here.
        let head = match head.map(|root| reader.root(root)).transpose() {
            Err(Error::Corrupt(_)) if content.origin == Origin::Rollback => None,
            head => head?,
        };
        let head = head.unwrap_or_default();
        let ((root, id), written) = Writer::with(&space, &index, bridge, |writer| {
            let root = make(bridge, &mut reader, writer, &head)?;
            writer.put_root(&root).map(|id| (root, id))
        })?;
        let mut with_new = (*index).clone();
        written.add_to(&mut with_new);
        let changed_files = match snapshot::count_changes(
            &mut Reader::new(&space, &with_new, bridge, Access::Sparse),
            &head,
            &root,
        ) {
            Err(Error::Corrupt(_)) => root.totals().files,
            count => count?,
        };
        Ok((NewSnapshot { root: id, totals: root.totals(), changed_files, ..content }, written))
    };
    let (content, written) = owner.core.io.blocking(write).await?;
    owner.commit(content, written).await.map(Into::into)
}

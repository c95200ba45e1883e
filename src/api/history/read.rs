//! Looks at snapshots. None of this needs a container, or waits for a lease.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use holdover_actors::Scope;
use tokio::sync::oneshot;

use crate::api::Holdover;
use crate::model::{Error, FileErrorKind, FileInfo, Result, Snapshot, SnapshotRef, check_name};
use crate::scope::pinned::{Pinned, existing};
use crate::scope::{Core, image_cache};
use crate::store::catalog::SnapshotRecord;
use crate::store::records;
use crate::store::snapshot::{self, Access, Change, ImagePaths, Node, Reader, Root, Side};
use crate::support::runtime::{Bridge, ByteStream};

async fn image_paths(core: &Core, snapshot: &SnapshotRecord) -> Result<Vec<u8>> {
    match &snapshot.content.image {
        Some(image) => image_cache::read_paths(core, &image.id).await,
        None => Ok(Vec::new()),
    }
}

/// Runs `read` on a pinned snapshot.
async fn reading<T: Send + 'static>(
    core: &Core,
    pinned: Pinned,
    access: Access,
    read: impl FnOnce(&Bridge, &mut Reader, Root) -> Result<T> + Send + 'static,
) -> Result<T> {
    let root = pinned.snapshot.content.root;
    let outcome = async {
        let (space, index) = pinned.pin.objects().await?;
        let read = move |bridge: &Bridge| {
            let mut reader = Reader::new(&space, &index, bridge, access);
            let root = reader.root(root)?;
            read(bridge, &mut reader, root)
        };
        core.io.blocking(read).await
    };
    let outcome = outcome.await;
    pinned.pin.close().await;
    outcome
}

impl Holdover {
    /// A scope's snapshots, newest first.
    pub async fn snapshots(&self, scope: &Scope) -> Result<Vec<Snapshot>> {
        let scope = scope.clone();
        let records = self
            .with_core(async move |core| {
                core.catalog.snapshots(&existing(&core, &scope).await?.id).await
            })
            .await?;
        Ok(records.into_iter().map(Into::into).collect())
    }

    /// Names a snapshot, which keeps it from being collected. A name that is in use moves.
    pub async fn name_snapshot(
        &self,
        scope: &Scope,
        snapshot: impl Into<SnapshotRef>,
        name: &str,
    ) -> Result<u64> {
        check_name(name)?;
        let (scope, snapshot, name) = (scope.clone(), snapshot.into(), name.to_owned());
        self.with_core(async move |core| {
            let id = existing(&core, &scope).await?.id;
            let number =
                SnapshotRecord::pick(core.catalog.snapshots(&id).await?, &snapshot)?.number;
            let named = core.catalog.name_snapshot(&id, &name, number).await?;
            records::publish(&core.catalog, &core.store.space(&id)).await?;
            named.then_some(number).ok_or(Error::SnapshotNotFound(number.to_string()))
        })
        .await
    }

    /// Takes a name off its snapshot.
    pub async fn remove_snapshot_name(&self, scope: &Scope, name: &str) -> Result<()> {
        check_name(name)?;
        let (scope, name) = (scope.clone(), name.to_owned());
        self.with_core(async move |core| {
            let id = existing(&core, &scope).await?.id;
            let removed = core.catalog.remove_snapshot_name(&id, &name).await?;
            records::publish(&core.catalog, &core.store.space(&id)).await?;
            removed.then_some(()).ok_or_else(|| Error::SnapshotNotFound(format!("{name:?}")))
        })
        .await
    }

    /// The paths that differ between two snapshots. Without `from`, it is the one before `to`.
    pub async fn diff(
        &self,
        scope: &Scope,
        from: Option<SnapshotRef>,
        to: impl Into<SnapshotRef>,
    ) -> Result<Vec<Change>> {
        let (scope, to) = (scope.clone(), to.into());
        self.with_core(async move |core| {
            let pinned = Pinned::open(&core, &scope, &to).await?;
            let from = pinned.pin.snapshots().await.and_then(|mut snapshots| match from {
                Some(from) => SnapshotRecord::pick(snapshots, &from).map(Some),
                None => {
                    snapshots.retain(|snapshot| snapshot.number < pinned.snapshot.number);
                    let sides = snapshots.iter().take_while(|snapshot| snapshot.is_side());
                    let before = pinned.snapshot.number - 1 - sides.count() as u64;
                    // The first snapshot differs from nothing.
                    (before > 0)
                        .then(|| SnapshotRecord::pick(snapshots, &before.into()))
                        .transpose()
                }
            });
            let images = async {
                let earlier =
                    from.as_ref().ok().and_then(Option::as_ref).unwrap_or(&pinned.snapshot);
                Ok::<_, Error>([
                    image_paths(&core, earlier).await?,
                    image_paths(&core, &pinned.snapshot).await?,
                ])
            };
            let images = images.await;
            reading(&core, pinned, Access::Sparse, move |_, reader, to| {
                let from =
                    from?.map_or(Ok(Root::default()), |from| reader.root(from.content.root))?;
                let (mut changes, [before, after]) =
                    (Vec::new(), images?.map(|list| ImagePaths::parse(&list)));
                let (from, to) =
                    (Side { root: &from, image: &before }, Side { root: &to, image: &after });
                snapshot::diff(reader, from, to, &mut |change| changes.push(change))?;
                Ok(changes)
            })
            .await
        })
        .await
    }

    /// The entries of a directory in a snapshot. Files that are as the image has them are not in it.
    pub async fn list_snapshot(
        &self,
        scope: &Scope,
        snapshot: impl Into<SnapshotRef>,
        path: impl AsRef<Path>,
    ) -> Result<Vec<FileInfo>> {
        let (scope, snapshot, path) = (scope.clone(), snapshot.into(), path.as_ref().to_owned());
        self.with_core(async move |core| {
            let pinned = Pinned::open(&core, &scope, &snapshot).await?;
            reading(&core, pinned, Access::Sparse, move |_, reader, root| {
                snapshot::list(reader, &root, &path)
            })
            .await
        })
        .await
    }

    /// The bytes of a file in a snapshot.
    pub async fn read_snapshot(
        &self,
        scope: &Scope,
        snapshot: impl Into<SnapshotRef>,
        path: impl AsRef<Path>,
    ) -> Result<ByteStream> {
        self.stream_from(scope, snapshot.into(), path.as_ref().to_owned(), Form::File).await
    }

    /// A directory of a snapshot as a plain tar, whose root is that directory. `/workspace` gives
    /// what [`Self::import`] takes. `/` adds every other file that differs from the image.
    pub async fn export(
        &self,
        scope: &Scope,
        snapshot: impl Into<SnapshotRef>,
        path: impl AsRef<Path>,
    ) -> Result<ByteStream> {
        self.stream_from(scope, snapshot.into(), path.as_ref().to_owned(), Form::Tar).await
    }

    /// Fails before the stream begins if the path is not what it should be.
    async fn stream_from(
        &self,
        scope: &Scope,
        snapshot: SnapshotRef,
        path: PathBuf,
        form: Form,
    ) -> Result<ByteStream> {
        let (core, scope): (Arc<Core>, _) = (self.instance.core.clone(), scope.clone());
        let (found, is_found) = oneshot::channel();
        let mut stream = self.io().stream(|out| async move {
            let pinned = Pinned::open(&core, &scope, &snapshot).await?;
            reading(&core, pinned, Access::Bulk, move |bridge, reader, root| {
                let (path, node) = snapshot::find(reader, &root, &path)?;
                form.check(&path, &node)?;
                found.send(()).map_err(|()| Error::Closed)?;
                let mut out = bridge.writer(out);
                match form {
                    Form::File => snapshot::read_file(reader, &node, &mut out)
                        .and_then(|()| out.flush().map_err(Error::from_io)),
                    Form::Tar => snapshot::export(reader, &root, &path, node, out),
                }
            })
            .await
        });
        if is_found.await.is_err() {
            futures_util::TryStreamExt::try_next(&mut stream).await?;
        }
        Ok(stream)
    }
}

#[derive(Clone, Copy)]
enum Form {
    File,
    Tar,
}

impl Form {
    fn check(self, path: &Path, node: &Node) -> Result<()> {
        let wanted = match self {
            Self::File if !node.is_file() => "a regular file",
            Self::Tar if node.as_directory().is_none() => "a directory",
            _ => return Ok(()),
        };
        Err(Error::File {
            kind: FileErrorKind::WrongKind,
            message: format!("{path:?} is not {wanted}"),
        })
    }
}

//! Looks at snapshots. None of this needs a container, or waits for a lease.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use holdover_actors::Scope;
use tokio::sync::{mpsc, oneshot};

use crate::api::Holdover;
use crate::model::{Error, FileErrorKind, FileInfo, Result, Snapshot, SnapshotRef, check_name};
use crate::scope::Core;
use crate::scope::pinned::{Pinned, existing};
use crate::store::catalog::SnapshotRecord;
use crate::store::records;
use crate::store::snapshot::{self, Access, Node, Reader, Root};
use crate::support::runtime::{Bridge, ByteStream};

/// Runs `read` on a pinned snapshot.
pub(super) async fn reading<T: Send + 'static>(
    core: &Core,
    pinned: Pinned,
    access: Access,
    read: impl FnOnce(&Bridge, &mut Reader, Root) -> Result<T> + Send + 'static,
) -> Result<T> {
    let root = pinned.snapshot.content.root;
    let outcome = async {
        let index = pinned.pin.objects().await?;
        let read = move |bridge: &Bridge| {
            let mut reader = Reader::new(&index, bridge, access);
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
        let records = self
            .with_scope(scope, async |core, scope| {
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
        let (snapshot, name) = (snapshot.into(), name.to_owned());
        self.with_scope(scope, async move |core, scope| {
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
        let name = name.to_owned();
        self.with_scope(scope, async move |core, scope| {
            let id = existing(&core, &scope).await?.id;
            let removed = core.catalog.remove_snapshot_name(&id, &name).await?;
            records::publish(&core.catalog, &core.store.space(&id)).await?;
            removed.then_some(()).ok_or_else(|| Error::SnapshotNotFound(format!("{name:?}")))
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
        let (snapshot, path) = (snapshot.into(), path.as_ref().to_owned());
        self.with_scope(scope, async move |core, scope| {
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
        self.stream_checked(scope, async move |core, scope, outlet| {
            let pinned = Pinned::open(&core, &scope, &snapshot).await?;
            reading(&core, pinned, Access::Bulk, move |bridge, reader, root| {
                let (path, node) = snapshot::find(reader, &root, &path)?;
                form.check(&path, &node)?;
                let mut out = outlet.open(bridge)?;
                match form {
                    Form::File => snapshot::read_file(reader, &node, &mut out)
                        .and_then(|()| out.flush().map_err(Error::from_io)),
                    Form::Tar => snapshot::export(reader, &root, &path, node, out),
                }
            })
            .await
        })
        .await
    }

    /// The bytes that `produce` writes. If it fails before it opens its outlet, there is no stream.
    pub(super) async fn stream_checked<F: Future<Output = Result<()>> + Send + 'static>(
        &self,
        scope: &Scope,
        produce: impl FnOnce(Arc<Core>, Scope, Outlet) -> F,
    ) -> Result<ByteStream> {
        let (core, (opened, is_opened)) = (self.instance.core.clone(), oneshot::channel());
        let produce = |chunks| produce(core, scope.clone(), Outlet { opened, chunks });
        let mut stream = scope.span().in_scope(|| self.io().stream(produce));
        if is_opened.await.is_err() {
            futures_util::TryStreamExt::try_next(&mut stream).await?;
        }
        Ok(stream)
    }
}

pub(super) struct Outlet {
    opened: oneshot::Sender<()>,
    chunks: mpsc::Sender<bytes::Bytes>,
}

impl Outlet {
    pub fn open(self, bridge: &Bridge) -> Result<impl Write> {
        self.opened.send(()).map_err(|()| Error::Closed)?;
        Ok(bridge.writer(self.chunks))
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

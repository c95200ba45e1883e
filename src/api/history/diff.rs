//! Compares two snapshots, as a list of paths or as a patch.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures_util::TryStreamExt;
use futures_util::future::BoxFuture;
use holdover_actors::Scope;
use holdover_guest::protocol::WORKSPACE;

use super::read::{Outlet, reading};
use crate::api::Holdover;
use crate::model::glob::PathFilter;
use crate::model::{Error, Result, SnapshotRef};
use crate::scope::pinned::Pinned;
use crate::scope::{Core, image_cache};
use crate::store::catalog::SnapshotRecord;
use crate::store::snapshot::{self, Access, Change, ImagePaths, Node, Patch, Reader, Root, Side};
use crate::support::runtime::{Bridge, ByteStream};

/// The largest patch that is gathered in memory.
const MAX_PATCH: usize = 64 << 20;

/// git refuses these paths, in any case.
const GITS_OWN: &str = ".[gG][iI][tT]";

impl Holdover {
    /// The paths that differ between two snapshots. Without `from`, it is the one before `to`.
    /// It needs no container, and waits for no lease.
    ///
    /// Await the result, narrow it first, or ask it for a [`patch`](Diff::patch).
    pub fn diff(
        &self,
        scope: &Scope,
        from: Option<SnapshotRef>,
        to: impl Into<SnapshotRef>,
    ) -> Diff {
        let wanted =
            Wanted { from, to: to.into(), folder: None, include: Vec::new(), exclude: Vec::new() };
        Diff { holdover: self.clone(), scope: scope.clone(), wanted }
    }
}

/// A comparison of two snapshots. Await it for the paths that differ.
///
/// A glob with no `/` matches names, such as `.git` or `*.py`. Any other is a path, absolute or
/// relative to the folder that is compared. One that matches a folder takes in all that is under it.
#[derive(Clone)]
#[must_use = "it does nothing until it is awaited"]
pub struct Diff {
    holdover: Holdover,
    scope: Scope,
    wanted: Wanted,
}

#[derive(Clone)]
struct Wanted {
    from: Option<SnapshotRef>,
    to: SnapshotRef,
    folder: Option<PathBuf>,
    include: Vec<String>,
    exclude: Vec<String>,
}

impl Diff {
    /// Only the paths that match this glob, or another that is included.
    pub fn include(mut self, glob: impl Into<String>) -> Self {
        self.wanted.include.push(glob.into());
        self
    }

    /// None of the paths that match this glob, even if they are included.
    pub fn exclude(mut self, glob: impl Into<String>) -> Self {
        self.wanted.exclude.push(glob.into());
        self
    }

    /// Only what is under this folder, such as a repository's. Globs and the paths of a patch are
    /// relative to it, and otherwise to `/workspace`.
    pub fn folder(mut self, path: impl AsRef<Path>) -> Self {
        self.wanted.folder = Some(Path::new(WORKSPACE).join(path).components().collect());
        self
    }

    /// A patch of at most 64 MiB that `git apply` accepts, with binary files, symlinks and modes. It
    /// has nothing from outside the folder or from `.git`, and no empty folders.
    pub async fn patch(self) -> Result<Vec<u8>> {
        let (mut chunks, mut patch) = (self.stream_patch().await?, Vec::new());
        while let Some(chunk) = chunks.try_next().await? {
            patch.extend_from_slice(&chunk);
            if patch.len() > MAX_PATCH {
                let advice =
                    "the patch is larger than 64 MiB; exclude some files, or use `stream_patch`";
                return Err(Error::InvalidRequest(advice.into()));
            }
        }
        Ok(patch)
    }

    /// The same patch as a stream, of any size.
    pub async fn stream_patch(self) -> Result<ByteStream> {
        let Self { holdover, scope, mut wanted } = self.exclude(GITS_OWN);
        let folder = wanted.folder.get_or_insert(WORKSPACE.into()).clone();
        let produce = async move |core: Arc<Core>, scope, outlet: Outlet| {
            let write = move |bridge: &Bridge, reader: &mut Reader, compare: Compare| {
                let (mut patch, mut added) = (Patch::default(), Ok(()));
                compare.run(reader, &mut |Change { path, .. }, nodes| {
                    // An image's folder has no content of its own to miss.
                    let is_file = |side: usize| !compare.sides[side].1.is_directory(&path);
                    let nodes = [0, 1].map(|side| {
                        nodes[side].filter(|node| **node != Node::Inherited || is_file(side))
                    });
                    if let (Ok(()), Ok(name)) = (&added, path.strip_prefix(&folder)) {
                        added = patch.add(&path, name, nodes);
                    }
                })?;
                added.and_then(|()| patch.write(reader, &mut outlet.open(bridge)?))
            };
            wanted.read(&core, &scope, write).await
        };
        holdover.stream_checked(&scope, produce).await
    }
}

impl IntoFuture for Diff {
    type Output = Result<Vec<Change>>;
    type IntoFuture = BoxFuture<'static, Result<Vec<Change>>>;

    fn into_future(self) -> Self::IntoFuture {
        let list = |_: &Bridge, reader: &mut Reader, compare: Compare| {
            let mut changes = Vec::new();
            compare.run(reader, &mut |change, _| changes.push(change)).map(|()| changes)
        };
        let Self { holdover, scope, wanted } = self;
        let read = async move |core: Arc<Core>, scope| wanted.read(&core, &scope, list).await;
        Box::pin(async move { holdover.with_scope(&scope, read).await })
    }
}

/// The two snapshots, each with its image's paths.
struct Compare {
    sides: [(Root, ImagePaths); 2],
    filter: PathFilter,
}

impl Compare {
    fn run(&self, reader: &mut Reader, found: &mut snapshot::Found) -> Result<()> {
        let [from, to] = self.sides.each_ref().map(|(root, image)| Side { root, image });
        snapshot::diff(reader, from, to, &self.filter, found)
    }
}

impl Wanted {
    async fn read<T: Send + 'static>(
        self,
        core: &Arc<Core>,
        scope: &Scope,
        read: impl FnOnce(&Bridge, &mut Reader, Compare) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let Self { from, to, folder, include, exclude } = self;
        let filter = PathFilter::new(folder.as_deref(), &include, &exclude)?;
        let pinned = Pinned::open(core, scope, &to).await?;
        let earlier = async {
            let from = earlier(pinned.pin.snapshots().await?, from, pinned.snapshot.number)?;
            let before = image_paths(core, from.as_ref().unwrap_or(&pinned.snapshot)).await?;
            Ok::<_, Error>((from, before, image_paths(core, &pinned.snapshot).await?))
        };
        let earlier = earlier.await;
        reading(core, pinned, Access::Sparse, move |bridge, reader, to| {
            let (from, before, after) = earlier?;
            let from = from.map_or(Ok(Root::default()), |from| reader.root(from.content.root))?;
            let sides = [(from, ImagePaths::parse(&before)), (to, ImagePaths::parse(&after))];
            // A mistyped folder would look like one in which nothing has changed.
            if let Some(folder) = folder {
                let [from, to] = sides.each_ref().map(|(root, image)| Side { root, image });
                snapshot::require_folder(reader, [from, to], &folder)?;
            }
            read(bridge, reader, Compare { sides, filter })
        })
        .await
    }
}

/// The snapshot that `from` names, or else the one before `to`. The first differs from nothing.
fn earlier(
    mut history: Vec<SnapshotRecord>,
    from: Option<SnapshotRef>,
    to: u64,
) -> Result<Option<SnapshotRecord>> {
    if let Some(from) = from {
        return SnapshotRecord::pick(history, &from).map(Some);
    }
    history.retain(|snapshot| snapshot.number < to);
    let before = to - 1 - history.iter().take_while(|snapshot| snapshot.is_side()).count() as u64;
    (before > 0).then(|| SnapshotRecord::pick(history, &before.into())).transpose()
}

async fn image_paths(core: &Core, snapshot: &SnapshotRecord) -> Result<Vec<u8>> {
    match &snapshot.content.image {
        Some(image) => image_cache::read_paths(core, &image.id).await,
        None => Ok(Vec::new()),
    }
}

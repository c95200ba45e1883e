//! Copies a template's host folders into a sandbox: `seed` once, and `sync` at every acquire.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use holdover_guest::protocol::{
    FileInfo, FileKind, FileRequest, Item, Leaf, TreeSource, WORKSPACE, blocks_of,
};
use tokio::runtime::Handle;

use crate::guest::Client;
use crate::model::FileErrorKind::{NoSpace, NotFound, WrongKind};
use crate::model::{Error, Result, bytes_of};
use crate::settings::{Copied, Template};
use crate::support::runtime::Io;

/// With more entries to remove than this, a synced folder is cleared and copied afresh.
const MAX_REMOVED: usize = 100_000;

/// Adds the seeds to what the sandbox has, as `cp -a` does. A sandbox that `is_used` has its user's
/// files, and its workspace is left alone.
pub async fn seed(client: &Client, template: &Template, is_used: bool) -> Result<()> {
    let spared = Vec::from_iter(is_used.then(|| PathBuf::from(WORKSPACE)));
    for copied in &template.seed {
        if !(is_used && Path::new(&copied.to).starts_with(WORKSPACE)) {
            let seeded = async { Tree::read(copied, &spared).await?.seed(client).await };
            seeded.await.map_err(|error| failed(copied, error))?;
        }
    }
    Ok(())
}

/// Makes each synced folder an exact copy of the host's, apart from the mounts in it.
pub async fn sync(client: &Client, template: &Template, is_used: bool) -> Result<()> {
    // They come back at every acquire, so they need not be where a snapshot covers.
    let client = client.ephemeral();
    let mounts: Vec<_> = template.mounts.iter().map(|mount| PathBuf::from(&mount.to)).collect();
    for copied in &template.sync {
        let synced = sync_or_replace(&client, copied, &mounts, is_used).await;
        synced.map_err(|error| failed(copied, error))?;
    }
    Ok(())
}

/// A turn may have left anything in the folder, such as what its user cannot remove.
async fn sync_or_replace(
    client: &Client,
    copied: &Copied,
    mounts: &[PathBuf],
    is_used: bool,
) -> Result<()> {
    let sync = || async { Tree::read(copied, mounts).await?.sync(client, mounts).await };
    match sync().await {
        Err(error) if is_in_the_way(&error) => {}
        outcome => return outcome,
    }
    let to = Path::new(&copied.to);
    match client.change(FileRequest::Clear { path: bytes_of(to)? }).await {
        // What is in the way is above the folder, and is not ours to remove. A lease can mend it.
        Err(error) if is_in_the_way(&error) && (is_used || to.starts_with(WORKSPACE)) => {
            tracing::warn!(%error, ?to, "the sandbox's own files keep a folder from being synced");
            Ok(())
        }
        Err(error) => Err(error),
        Ok(()) => sync().await,
    }
}

/// Whether the sandbox's files are the cause: their modes, owners or kinds, or a loop of symlinks.
fn is_in_the_way(error: &Error) -> bool {
    match error {
        Error::File { kind, .. } => *kind != NoSpace,
        other => matches!(other, Error::InvalidRequest(_)),
    }
}

fn failed(copied: &Copied, error: Error) -> Error {
    match error {
        Error::File { .. } | Error::PathNotSaved(_) => {
            Error::Setup(format!("copying {:?}: {error}", copied.from))
        }
        other => other,
    }
}

fn unreadable(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| Error::Setup(format!("reading {path:?}: {cause}"))
}

/// A host folder or file, and where it goes.
struct Tree {
    from: PathBuf,
    to: PathBuf,
    /// By relative path, which puts each folder before its entries.
    items: BTreeMap<PathBuf, Item>,
}

impl Tree {
    /// Leaves out sockets, devices, and whatever would replace one of the sandbox's `spared` paths.
    async fn read(Copied { from, to }: &Copied, spared: &[PathBuf]) -> Result<Self> {
        // Without a final slash, which would follow a symlink.
        let to = Path::new(to).components().collect();
        let mut tree = Self { from: from.clone(), to, items: BTreeMap::new() };
        let spared = spared.to_vec();
        tokio::task::spawn_blocking(move || {
            let top = fs::metadata(&tree.from).map_err(unreadable(&tree.from))?;
            let mut pending = vec![(PathBuf::new(), top)];
            while let Some((relative, metadata)) = pending.pop() {
                let path = tree.on_host(&relative);
                if metadata.is_dir() {
                    for entry in fs::read_dir(&path).map_err(unreadable(&path))? {
                        let entry = entry.map_err(unreadable(&path))?;
                        let metadata = entry.metadata().map_err(unreadable(&entry.path()))?;
                        let relative = relative.join(entry.file_name());
                        let to = tree.to.join(&relative);
                        let replaces = |spared: &PathBuf| {
                            *spared == to || (spared.starts_with(&to) && !metadata.is_dir())
                        };
                        if !spared.iter().any(replaces) {
                            pending.push((relative, metadata));
                        }
                    }
                }
                let info = FileInfo::of(&path, &metadata).map_err(unreadable(&path))?;
                // A file changes owner on the way, so it must not stay setuid or setgid.
                let mode = info.mode & if metadata.is_dir() { 0o7777 } else { 0o777 };
                let item = FileInfo { name: bytes_of(&relative)?, mode, ..info }.into_item(None);
                tree.items.extend(item.map(|item| (relative, item)));
            }
            Ok(tree)
        })
        .await?
    }

    fn on_host(&self, relative: &Path) -> PathBuf {
        self.from.components().chain(relative.components()).collect()
    }

    fn is_folder(&self, relative: &Path) -> bool {
        matches!(self.items.get(relative), Some(Item::Enter { .. }))
    }

    async fn seed(mut self, client: &Client) -> Result<()> {
        // As with `cp`, a file goes into a folder that is there.
        if !self.is_folder(Path::new("")) {
            match client.stat(&self.to.join(".")).await {
                Ok(_) => self.to.extend(self.from.file_name()),
                Err(Error::File { kind: NotFound | WrongKind, .. }) => {}
                Err(error) => return Err(error),
            }
        }
        self.send(client, TreeSource::Seed).await
    }

    /// Compares the sandbox's copy with the tree, and sends only the difference.
    async fn sync(mut self, client: &Client, mounts: &[PathBuf]) -> Result<()> {
        let path = bytes_of(&self.to)?;
        let top = match client.describe(FileRequest::Stat { path: path.clone() }).await {
            Err(error) if error.is_not_found() => return self.send(client, TreeSource::Sync).await,
            top => FileInfo { name: Vec::new(), ..top? },
        };
        let (mut unchanged, most) = (HashSet::new(), self.items.len() + MAX_REMOVED);
        let is_folder = top.kind == FileKind::Directory;
        self.compare(top, mounts, &mut unchanged);
        if is_folder {
            let skip = mounts.iter().map(bytes_of).collect::<Result<_>>()?;
            let mut walk = client.file(FileRequest::Walk { path, depth: u32::MAX, skip }).await?;
            while let Some(files) = walk.next_files().await? {
                files.into_iter().for_each(|file| self.compare(file, mounts, &mut unchanged));
                if self.items.len() > most {
                    return Err(Error::InvalidRequest(
                        "a synced folder has too many entries".into(),
                    ));
                }
            }
        }
        // A folder whose entries change must be made writable, and get its time back.
        let changed = self.items.keys().filter(|path| !unchanged.contains(*path));
        let parents: HashSet<_> =
            changed.filter_map(|path| path.parent().map(Path::to_owned)).collect();
        self.items.retain(|path, _| !unchanged.contains(path) || parents.contains(path));
        self.send(client, TreeSource::Sync).await
    }

    /// Notes that one of the sandbox's entries is `unchanged`, or adds an item that removes it.
    fn compare(&mut self, theirs: FileInfo, mounts: &[PathBuf], unchanged: &mut HashSet<PathBuf>) {
        let relative = PathBuf::from(OsStr::from_bytes(&theirs.name));
        if let Some(ours) = self.items.get(&relative) {
            unchanged.extend(theirs.matches(ours).then_some(relative));
        } else if relative.parent().is_some_and(|parent| self.is_folder(parent))
            // Removing the way to a mount would remove the host's own files.
            && !mounts.iter().any(|mount| mount.starts_with(self.to.join(&relative)))
        {
            self.items.insert(relative, Item::Removed { name: theirs.name });
        }
    }

    async fn send(mut self, client: &Client, source: TreeSource) -> Result<()> {
        if self.items.is_empty() {
            return Ok(());
        }
        let (io, to) = (Io::new(Handle::current()), self.to.clone());
        let sent = client.unpack(&io, &to, source, move |_, sink| {
            for (relative, item) in std::mem::take(&mut self.items) {
                let is_file = matches!(item, Item::Leaf { leaf: Leaf::File { .. }, .. });
                sink(item)?;
                if is_file {
                    let path = self.on_host(&relative);
                    let file = File::open(&path).map_err(unreadable(&path))?;
                    blocks_of(file)
                        .try_for_each(|block| sink(block.map_err(unreadable(&path))?))?;
                }
            }
            Ok(())
        });
        sent.await
    }
}

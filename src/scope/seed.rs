//! Gives a sandbox what its template asks for: seeds and synced folders.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::Metadata;
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use futures_util::TryStreamExt;
use holdover_guest::protocol::{CHUNK, FileRequest, Time, WORKSPACE, WriteMode};
use tokio_util::io::ReaderStream;

use crate::guest::Client;
use crate::model::{Error, FileErrorKind, FileInfo, FileKind, Result, bytes_of};
use crate::settings::{Copied, Template};

/// A sandbox that `is_used` has its user's files, and its workspace is left alone.
pub async fn seed(client: &Client, template: &Template, is_used: bool) -> Result<()> {
    let copier = Copier { client, template, purpose: Purpose::Seed, is_used };
    for copied in template.seed.iter().filter(|copied| !copier.spares(copied.to.as_ref())) {
        copier.copy(copied).await.map_err(|error| failed(copied, error))?;
    }
    Ok(())
}

pub async fn sync(client: &Client, template: &Template, is_used: bool) -> Result<()> {
    // They come back at every acquire, so they need not be where a snapshot covers.
    let copier = Copier { client: &client.ephemeral(), template, purpose: Purpose::Sync, is_used };
    for copied in &template.sync {
        copier.copy_or_start_afresh(copied).await.map_err(|error| failed(copied, error))?;
    }
    Ok(())
}

/// Whether the sandbox's files are the cause: their modes, owners or kinds, or a loop of symlinks.
fn is_in_the_way(error: &Error) -> bool {
    match error {
        Error::File { kind, .. } => *kind != FileErrorKind::NoSpace,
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

#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    /// Adds to what the sandbox has, as `cp -a` does.
    Seed,
    /// Makes an exact copy, and so removes what the host does not have.
    Sync,
}

/// Something of the host's, and what the sandbox has in its place.
struct Item {
    from: PathBuf,
    to: PathBuf,
    metadata: Metadata,
    /// Where it points, if it is a symlink.
    target: Option<PathBuf>,
    existing: Option<FileInfo>,
}

impl Item {
    fn mode(&self) -> u32 {
        // A file changes owner on the way, so it must not stay setuid or setgid.
        self.metadata.mode() & if self.metadata.is_dir() { 0o7777 } else { 0o777 }
    }

    fn modified(&self) -> Time {
        Time { seconds: self.metadata.mtime(), nanos: self.metadata.mtime_nsec() as u32 }
    }

    fn has_its_attributes(&self, existing: &FileInfo) -> bool {
        (existing.mode, Time::from(existing.modified)) == (self.mode(), self.modified())
    }

    /// Whether what is there can stay. A folder's entries are items of their own.
    fn is_in_place(&self) -> bool {
        self.existing.as_ref().is_some_and(|existing| match existing.kind {
            FileKind::Directory => self.metadata.is_dir(),
            FileKind::File => {
                self.metadata.is_file()
                    && existing.size == self.metadata.len()
                    && self.has_its_attributes(existing)
            }
            FileKind::Symlink => existing.target == self.target,
            FileKind::Other => {
                self.metadata.file_type().is_fifo() && self.has_its_attributes(existing)
            }
        })
    }
}

struct Copier<'a> {
    client: &'a Client,
    template: &'a Template,
    purpose: Purpose,
    is_used: bool,
}

impl Copier<'_> {
    /// A turn may have left anything in the folder, such as what its user cannot remove.
    async fn copy_or_start_afresh(&self, copied: &Copied) -> Result<()> {
        match self.copy(copied).await {
            Err(error) if is_in_the_way(&error) => {}
            outcome => return outcome,
        }
        let to = Path::new(&copied.to);
        match self.make_room(to).await {
            // What is in the way is above the folder, and is not ours to remove. A lease can mend it.
            Err(error) if is_in_the_way(&error) && (self.is_used || to.starts_with(WORKSPACE)) => {
                tracing::warn!(%error, ?to, "the sandbox's own files keep a folder from being synced");
                Ok(())
            }
            Err(error) => Err(error),
            Ok(()) => self.copy(copied).await,
        }
    }

    /// Leaves an empty folder at `to`, which the user can reach and fill.
    async fn make_room(&self, to: &Path) -> Result<()> {
        let above: Vec<_> = to.ancestors().skip(1).filter(|up| up.starts_with(WORKSPACE)).collect();
        for folder in above.into_iter().rev() {
            self.client.open_up(folder).await?;
        }
        match self.client.change(FileRequest::Clear { path: bytes_of(to)? }).await {
            Err(error) if error.is_not_found() => {}
            cleared => cleared?,
        }
        self.client.open_up(to).await.map(drop)
    }

    async fn copy(&self, copied: &Copied) -> Result<()> {
        let (mut pending, mut unfinished) = (vec![self.top(copied).await?], Vec::new());
        while let Some(mut item) = pending.pop() {
            if !item.metadata.is_dir() {
                self.copy_leaf(&item).await?;
            } else if self.enter(&mut item, &mut pending).await? {
                unfinished.push(item);
            }
        }
        // Last, and from the inside out, so that no folder's mode keeps its entries out.
        for folder in unfinished.iter().rev() {
            let (mode, modified) = match &folder.existing {
                Some(existing) if self.keeps_own_mode(folder) => (existing.mode, None),
                _ => (folder.mode(), Some(folder.modified())),
            };
            // It was not opened up, and may be another user's.
            if modified.is_none() && mode & 0o700 == 0o700 {
                continue;
            }
            let path = bytes_of(&folder.to)?;
            self.client.change(FileRequest::MakeDir { path, mode: Some(mode), modified }).await?;
        }
        Ok(())
    }

    /// A seed must not lock the user out of `/workspace`, or change the image's own folders.
    fn keeps_own_mode(&self, folder: &Item) -> bool {
        self.purpose == Purpose::Seed
            && !folder.to.parent().is_some_and(|parent| parent.starts_with(WORKSPACE))
    }

    async fn top(&self, Copied { from, to }: &Copied) -> Result<Item> {
        let metadata = tokio::fs::metadata(from).await.map_err(unreadable(from))?;
        // Without a final slash, which would follow a symlink.
        let mut to: PathBuf = Path::new(to).components().collect();
        if self.purpose == Purpose::Seed
            && !metadata.is_dir()
            && self.folder_at(&to).await?.is_some()
        {
            to.extend(from.file_name());
        }
        let existing = match self.client.stat(&to).await {
            Err(error) if error.is_not_found() => None,
            existing => Some(existing?),
        };
        Ok(Item { from: from.clone(), to, metadata, target: None, existing })
    }

    /// The folder that a path leads to, through a symlink too.
    async fn folder_at(&self, path: &Path) -> Result<Option<FileInfo>> {
        match self.client.stat(&path.join(".")).await {
            Err(Error::File {
                kind: FileErrorKind::NotFound | FileErrorKind::WrongKind, ..
            }) => Ok(None),
            folder => folder.map(Some),
        }
    }

    /// Readies a folder and queues its entries. Says whether its mode and time are still to be set.
    async fn enter(&self, folder: &mut Item, pending: &mut Vec<Item>) -> Result<bool> {
        let is_symlink = folder.existing.as_ref().is_some_and(|existing| existing.target.is_some());
        // An image's /bin and /lib are symlinks, and must stay so.
        if is_symlink && self.purpose == Purpose::Seed {
            folder.existing = self.folder_at(&folder.to).await?.or(folder.existing.take());
        }
        if folder.existing.is_some() && !folder.is_in_place() {
            self.remove(&folder.to).await?;
            folder.existing = None;
        }
        let listed = if folder.existing.is_some() {
            self.client.list(&folder.to).await?
        } else {
            Vec::new()
        };
        let mut theirs: BTreeMap<OsString, FileInfo> =
            listed.into_iter().map(|file| (file.name.clone(), file)).collect();
        let mut entries = list(folder.from.clone(), folder.to.clone()).await?;
        for entry in &mut entries {
            entry.existing = entry.to.file_name().and_then(|name| theirs.remove(name));
        }
        entries.retain(|entry| !self.spares(&entry.to));
        let extras: Vec<PathBuf> = (theirs.keys().map(|name| folder.to.join(name)))
            .filter(|extra| self.purpose == Purpose::Sync && !self.leads_to_mount(extra))
            .collect();
        let changes = folder.existing.is_none()
            || !extras.is_empty()
            || !entries.iter().all(Item::is_in_place);
        if changes {
            self.client.open_up(&folder.to).await?;
        }
        for extra in &extras {
            self.remove(extra).await?;
        }
        pending.append(&mut entries);
        Ok(changes || folder.existing.as_ref().is_some_and(|old| !folder.has_its_attributes(old)))
    }

    /// Whether what is at this path must not be written over.
    fn spares(&self, path: &Path) -> bool {
        match self.purpose {
            Purpose::Seed => self.is_used && path.starts_with(WORKSPACE),
            Purpose::Sync => self.template.mounts.iter().any(|mount| Path::new(&mount.to) == path),
        }
    }

    /// Removing such a path would remove the host's own files.
    fn leads_to_mount(&self, path: &Path) -> bool {
        self.template.mounts.iter().any(|mount| Path::new(&mount.to).starts_with(path))
    }

    async fn remove(&self, path: &Path) -> Result<()> {
        self.client.change(FileRequest::Remove { path: bytes_of(path)?, recursive: true }).await
    }

    async fn copy_leaf(&self, item: &Item) -> Result<()> {
        if item.is_in_place() {
            return Ok(());
        }
        if item.existing.as_ref().is_some_and(|existing| existing.kind == FileKind::Directory) {
            self.remove(&item.to).await?;
        }
        let (path, mode, modified) = (bytes_of(&item.to)?, item.mode(), item.modified());
        if let Some(target) = &item.target {
            self.client
                .change(FileRequest::Symlink { path, target: bytes_of(target)?, modified })
                .await
        } else if item.metadata.file_type().is_fifo() {
            self.client.change(FileRequest::Fifo { path, mode, modified }).await
        } else {
            let file = tokio::fs::File::open(&item.from).await.map_err(unreadable(&item.from))?;
            let content = ReaderStream::with_capacity(file, CHUNK).map_err(unreadable(&item.from));
            self.client.unpack(&item.to, content, WriteMode::Provision, mode, modified).await
        }
    }
}

/// A host folder's entries, but for sockets and devices.
async fn list(from: PathBuf, to: PathBuf) -> Result<Vec<Item>> {
    let list = move || {
        let mut items = Vec::new();
        for entry in std::fs::read_dir(&from).map_err(unreadable(&from))? {
            let entry = entry.map_err(unreadable(&from))?;
            let (from, to) = (entry.path(), to.join(entry.file_name()));
            let metadata = entry.metadata().map_err(unreadable(&from))?;
            let kind = metadata.file_type();
            let target = kind.is_symlink().then(|| std::fs::read_link(&from)).transpose();
            let target = target.map_err(unreadable(&from))?;
            if kind.is_dir() || kind.is_file() || kind.is_symlink() || kind.is_fifo() {
                items.push(Item { from, to, metadata, target, existing: None });
            }
        }
        Ok(items)
    };
    tokio::task::spawn_blocking(list).await?
}

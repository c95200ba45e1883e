//! Follows the changes in a folder.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use holdover_guest::protocol::{Change, ChangeKind, FileRequest, Output, is_valid_name};
use serde::Serialize;

use super::{Sandbox, Watching};
use crate::guest::{Call, Incoming};
use crate::model::{Error, Result, bytes_of, json};

const MAX_POLLED: usize = 10_000;

/// One change under a watched folder.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct FileEvent {
    /// Relative to the folder, and empty for the folder itself.
    #[serde(with = "json")]
    #[cfg_attr(feature = "server", schema(value_type = String))]
    pub path: PathBuf,
    /// `created`, `modified`, `attributes`, `moved`, `removed` or `overflow`.
    #[serde(rename = "change")]
    #[cfg_attr(feature = "server", schema(value_type = String))]
    pub kind: FileEventKind,
    /// Whether it is a directory.
    #[serde(rename = "directory")]
    pub is_directory: bool,
    /// Whether it was created with its content, as by a file call, and so gets no `modified`.
    #[serde(rename = "filled")]
    pub is_filled: bool,
}

/// What has happened to a path.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FileEventKind {
    /// It was made, or moved there, perhaps in the place of another file. An atomic write is this.
    Created,
    /// It was written to.
    Modified,
    /// Its mode, owner, times or attributes were set.
    Attributes,
    /// It was moved away.
    Moved,
    /// It was removed. For the folder itself, this is the last event.
    Removed,
    /// Changes came faster than they were read, and some are lost. List the folder again.
    Overflow,
}

impl TryFrom<Change> for FileEvent {
    type Error = Error;

    fn try_from(Change { path, kind, is_directory, is_filled }: Change) -> Result<Self> {
        if !path.is_empty() && !path.split(|byte| *byte == b'/').all(is_valid_name) {
            return Err(Error::unexpected_answer());
        }
        let kind = match kind {
            ChangeKind::Created => FileEventKind::Created,
            ChangeKind::Modified => FileEventKind::Modified,
            ChangeKind::Attributes => FileEventKind::Attributes,
            ChangeKind::Moved => FileEventKind::Moved,
            ChangeKind::Removed => FileEventKind::Removed,
            ChangeKind::Overflow => FileEventKind::Overflow,
        };
        Ok(Self { path: OsStr::from_bytes(&path).into(), kind, is_directory, is_filled })
    }
}

impl Sandbox {
    /// The changes anywhere under a folder, from when this has been awaited. The stream does not
    /// delay a release. It ends when the folder goes, and fails when the lease ends.
    pub fn watch(&self, path: impl AsRef<Path>) -> Watch {
        Watch { sandbox: self.clone(), path: path.as_ref().to_owned(), recursive: true }
    }
}

/// A request to follow a folder's changes. Await it.
#[must_use = "it does nothing until it is awaited"]
pub struct Watch {
    sandbox: Sandbox,
    path: PathBuf,
    recursive: bool,
}

impl Watch {
    /// Only the folder's own entries, and nothing in its subfolders.
    pub fn shallow(self) -> Self {
        Self { recursive: false, ..self }
    }

    /// Begins to watch, for a caller that asks for the changes when it wants them.
    pub async fn polled(self) -> Result<Watcher> {
        let Self { sandbox, path, recursive } = self;
        let open = async {
            let request = FileRequest::Watch { path: bytes_of(&path)?, recursive };
            let mut call = sandbox.client.file(request).await?;
            call.connected().await.map(|()| call)
        };
        let watching = Some(sandbox.observe(open).await?);
        Ok(Watcher { sandbox, watching, is_asking: false })
    }
}

/// A folder that is being watched. Dropping it ends the watch.
pub struct Watcher {
    sandbox: Sandbox,
    /// `None` once the folder has gone.
    watching: Option<(Call, Watching)>,
    /// Whether the guest has yet to say that it has caught up.
    is_asking: bool,
}

impl Watcher {
    /// The changes since the last call, up to about 10,000. It has all that were made before this
    /// call, and does not wait for more.
    pub async fn changes(&mut self) -> Result<Vec<FileEvent>> {
        let mut all = Vec::new();
        // The answer to an earlier call that was cut short says nothing of what has happened since.
        for is_ours in [false, true] {
            if let (true, Some((call, _))) = (is_ours, &self.watching) {
                call.input().end();
                self.is_asking = true;
            }
            while self.is_asking
                && let Some(more) = self.next_batch().await?
            {
                all.extend(more);
                if all.len() >= MAX_POLLED {
                    return Ok(all);
                }
            }
        }
        Ok(all)
    }

    async fn next_batch(&mut self) -> Result<Option<Vec<FileEvent>>> {
        let Some((call, _)) = &mut self.watching else { return Ok(None) };
        match call.next().await.map_err(|error| self.sandbox.explain(error))? {
            Incoming::Output(Output::Changes { changes }) => {
                return changes
                    .into_iter()
                    .map(FileEvent::try_from)
                    .collect::<Result<_>>()
                    .map(Some);
            }
            Incoming::Output(Output::Connected) => self.is_asking = false,
            Incoming::Output(_) => return Err(Error::unexpected_answer()),
            Incoming::Reply(_) => self.watching = None,
        }
        Ok(None)
    }
}

impl IntoFuture for Watch {
    type Output = Result<BoxStream<'static, Result<FileEvent>>>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let batches = stream::try_unfold(self.polled().await?, async |mut watcher| {
                let batch = watcher.next_batch().await?;
                Ok::<_, Error>(batch.map(|events| (stream::iter(events).map(Ok), watcher)))
            });
            Ok(batches.try_flatten().boxed())
        })
    }
}

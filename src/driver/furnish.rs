//! Gives a sandbox what its template asks for: seeds and synced folders.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use futures_util::TryStreamExt;
use holdover_guest::protocol::{CHUNK, FileRequest};
use tokio_util::io::ReaderStream;

use crate::sandbox::{Port, bytes_of};
use crate::{Copied, Error, FileInfo, FileKind, Result, Template, WriteOptions};

pub async fn seed(port: &Port, template: &Template) -> Result<()> {
    for copied in &template.seed {
        copy(port, copied, Extras::Keep).await?;
    }
    Ok(())
}

pub async fn sync(port: &Port, template: &Template) -> Result<()> {
    for copied in &template.sync {
        // They come back at every acquire, so they need not be where a snapshot covers.
        copy(&port.ephemeral(), copied, Extras::Remove).await?;
    }
    Ok(())
}

/// What becomes of files in the sandbox's folder that the host's does not have.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Extras {
    Keep,
    Remove,
}

async fn copy(port: &Port, copied: &Copied, extras: Extras) -> Result<()> {
    let (from, to) = (copied.from.clone(), PathBuf::from(&copied.to));
    let copy_all = async {
        let metadata = tokio::fs::metadata(&from).await.map_err(Error::from_io)?;
        let existing = port
            .stat(&to)
            .await
            .map(Some)
            .or_else(|error| if error.is_not_found() { Ok(None) } else { Err(error) })?;
        let mut pending = vec![(from.clone(), to.clone(), metadata, existing)];
        while let Some((from, to, metadata, existing)) = pending.pop() {
            let kept = copy_one(port, &from, &to, &metadata, existing).await?;
            if metadata.is_dir() {
                let listed = if kept { port.list(&to).await? } else { Vec::new() };
                let mut theirs: BTreeMap<OsString, FileInfo> =
                    listed.into_iter().map(|file| (file.name.clone(), file)).collect();
                for (name, metadata) in list(from.clone()).await? {
                    pending.push((
                        from.join(&name),
                        to.join(&name),
                        metadata,
                        theirs.remove(&name),
                    ));
                }
                for name in theirs.keys().filter(|_| extras == Extras::Remove) {
                    port.change(FileRequest::Remove {
                        path: bytes_of(to.join(name))?,
                        recursive: true,
                    })
                    .await?;
                }
            }
        }
        Ok(())
    };
    copy_all.await.map_err(|error| match error {
        Error::Source(cause) => Error::Setup(format!("reading {:?}: {cause}", copied.from)),
        Error::File { .. } | Error::PathNotSaved(_) => {
            Error::Setup(format!("copying {:?}: {error}", copied.from))
        }
        other => other,
    })
}

async fn list(folder: PathBuf) -> Result<Vec<(OsString, Metadata)>> {
    let list = move || -> io::Result<Vec<_>> {
        std::fs::read_dir(folder)?
            .map(|entry| entry.and_then(|entry| Ok((entry.file_name(), entry.metadata()?))))
            .collect()
    };
    tokio::task::spawn_blocking(list).await?.map_err(Error::from_io)
}

/// Says whether what the sandbox had there was already right.
async fn copy_one(
    port: &Port,
    from: &Path,
    to: &Path,
    metadata: &Metadata,
    existing: Option<FileInfo>,
) -> Result<bool> {
    let (mode, modified) = (metadata.mode() & 0o777, metadata.modified().map_err(Error::from_io)?);
    let target = if metadata.is_symlink() {
        Some(tokio::fs::read_link(from).await.map_err(Error::from_io)?)
    } else {
        None
    };
    if let Some(existing) = existing {
        let same = match existing.kind {
            FileKind::Directory => metadata.is_dir(),
            FileKind::File => {
                metadata.is_file()
                    && (existing.size, existing.mode, existing.modified)
                        == (metadata.len(), mode, modified)
            }
            FileKind::Symlink => existing.target == target,
            FileKind::Other => false,
        };
        if same {
            return Ok(true);
        }
        port.change(FileRequest::Remove { path: bytes_of(to)?, recursive: true }).await?;
    }
    if metadata.is_dir() {
        port.change(FileRequest::MakeDir { path: bytes_of(to)?, mode: None, modified: None })
            .await?;
    } else if let Some(target) = target {
        port.change(FileRequest::Link {
            path: bytes_of(to)?,
            target: bytes_of(target)?,
            hard: false,
        })
        .await?;
    } else if metadata.is_file() {
        let file = tokio::fs::File::open(from).await.map_err(Error::from_io)?;
        let content = ReaderStream::with_capacity(file, CHUNK).map_err(Error::from_io);
        port.write(to, content, WriteOptions::default().mode(mode).modified(modified)).await?;
    }
    Ok(false)
}

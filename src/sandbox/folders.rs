//! Moves whole folders in and out, as tar.

use std::collections::HashSet;
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt, stream};
use holdover_guest::protocol::{BLOCK, FileRequest, Meta};
use tokio::sync::mpsc;

use super::{Port, Sandbox, bytes_of};
use crate::archive::{self, Entry, EntryKind};
use crate::runtime::{Bridge, ByteStream};
use crate::{Error, FileInfo, FileKind, Result, WriteOptions};

impl Sandbox {
    /// Unpacks a tar or tar.gz into a folder, making it if need be. The files belong to the
    /// template's user. Each is written atomically, but the archive as a whole is not.
    pub async fn put_tar(
        &self,
        folder: impl AsRef<Path>,
        tar: impl Stream<Item = std::io::Result<Bytes>>,
    ) -> Result<()> {
        let (port, folder, limits) =
            (self.port.clone(), folder.as_ref().to_owned(), self.template()?.limits());
        let unpack = async {
            let (chunks, relay) = crate::runtime::relay(tar.map_err(Error::from_io));
            let unpack = self.lease.holdover.io().blocking(move |bridge| {
                let tar = archive::Reader::new(bridge.reader(chunks))?;
                Unpack {
                    port,
                    bridge,
                    folder,
                    tar,
                    symlinks: HashSet::new(),
                    directories: Vec::new(),
                }
                .all(limits)
            });
            tokio::select! {
                unpacked = unpack => unpacked,
                never = relay => never,
                // Or a stalled sender would keep this call going after its lease.
                ended = self.lease.link.ended() => Err(ended.into()),
            }
        };
        self.call(unpack).await
    }

    /// Streams a folder as a tar, whose root is the folder. Hard links become copies, and FIFOs,
    /// sockets and devices are left out.
    pub async fn get_tar(&self, folder: impl AsRef<Path>) -> Result<ByteStream> {
        // The last step makes it follow a symlink, and fail for anything but a directory.
        let folder = folder.as_ref().join(".");
        let (root, leave) = self.begin(self.port.stat(&folder)).await?;
        let (sandbox, io) = (self.clone(), self.lease.holdover.io().clone());
        Ok(io.clone().stream(|out| async move {
            let port = sandbox.port.clone();
            let packed = io.blocking(move |bridge| pack(&port, bridge, &folder, root, out)).await;
            drop(leave);
            packed.map_err(|error| sandbox.explain(error))
        }))
    }
}

struct Unpack<'a, R> {
    port: Port,
    bridge: &'a Bridge,
    folder: PathBuf,
    tar: archive::Reader<R>,
    symlinks: HashSet<PathBuf>,
    /// Their modes and times are set last, so that neither gets in the way of their entries.
    directories: Vec<(PathBuf, Meta)>,
}

impl<R: Read> Unpack<'_, R> {
    fn all(mut self, limits: holdover_guest::protocol::Limits) -> Result<()> {
        self.change(FileRequest::MakeDir {
            path: bytes_of(&self.folder)?,
            mode: None,
            modified: None,
        })?;
        let (mut entries, mut bytes) = (0, 0u64);
        while let Some(entry) = self.tar.next_entry()? {
            entries += 1;
            bytes = bytes.saturating_add(if let EntryKind::File { size } = entry.kind {
                size
            } else {
                0
            });
            if entries > limits.entries || bytes > limits.bytes {
                return Err(Error::InvalidRequest("the archive is larger than `max_snapshot_entries` or `max_snapshot_bytes` allow".into()));
            }
            self.entry(entry)?;
        }
        for (path, meta) in self.directories.iter().rev() {
            self.change(FileRequest::MakeDir {
                path: bytes_of(path)?,
                mode: Some(meta.mode),
                modified: Some(meta.modified),
            })?;
        }
        Ok(())
    }

    fn change(&self, request: FileRequest) -> Result<()> {
        self.bridge.wait(self.port.change(request))
    }

    fn entry(&mut self, Entry { path: relative, meta, kind }: Entry) -> Result<()> {
        let refused =
            |why| Err(Error::InvalidRequest(format!("the archive's entry {relative:?} {why}")));
        let link_source =
            if let EntryKind::HardLink(first) = &kind { first.parent() } else { None };
        if relative
            .ancestors()
            .chain(link_source.into_iter().flat_map(Path::ancestors))
            .any(|above| self.symlinks.contains(above))
        {
            return refused("leads through a symlink, and so could escape the root");
        }
        let path = self.folder.join(&relative);
        match kind {
            // The folder itself keeps its mode, as it may be `/workspace`.
            EntryKind::Directory if relative.as_os_str().is_empty() => Ok(()),
            EntryKind::Directory => {
                self.directories.push((path.clone(), Meta { xattrs: Vec::new(), ..meta }));
                self.change(FileRequest::MakeDir {
                    path: bytes_of(path)?,
                    mode: None,
                    modified: None,
                })
            }
            EntryKind::File { size } => self.file(&path, size, &meta),
            EntryKind::Symlink(target) => {
                self.symlinks.insert(relative);
                self.change(FileRequest::Link { path: bytes_of(path)?, target, hard: false })
            }
            EntryKind::HardLink(first) => self.change(FileRequest::Link {
                path: bytes_of(path)?,
                target: bytes_of(self.folder.join(first))?,
                hard: true,
            }),
            EntryKind::Fifo => refused("is a FIFO; leave it out, and make it with `mkfifo`"),
        }
    }

    fn file(&mut self, path: &Path, size: u64, meta: &Meta) -> Result<()> {
        let options =
            WriteOptions::default().mode(meta.mode).modified(meta.modified.to_system_time());
        let (sender, mut receiver) = mpsc::channel(4);
        let (port, path) = (self.port.clone(), path.to_owned());
        // Only `None` ends the file. A sender that is dropped must not commit a part of it.
        let content = stream::poll_fn(move |context| {
            receiver
                .poll_recv(context)
                .map(|piece: Option<Option<Bytes>>| piece.ok_or(Error::Closed).transpose())
        });
        let write = self.bridge.io.spawn(async move { port.write(&path, content, options).await });
        // If the write has failed its own error says why.
        let send = |bytes: Option<Vec<u8>>| {
            self.bridge.wait(async { Ok(sender.send(bytes.map(Bytes::from)).await.is_ok()) })
        };
        let mut position = 0;
        'file: while position < size {
            let piece = self.tar.next_piece()?;
            let (offset, bytes) =
                piece.map_or((size, Vec::new()), |piece| (piece.offset, piece.bytes));
            let hole = (position..offset)
                .step_by(BLOCK)
                .map(|start| vec![0; (offset - start).min(BLOCK as u64) as usize]);
            position = offset + bytes.len() as u64;
            for bytes in hole.chain([bytes]) {
                if !send(Some(bytes))? {
                    break 'file;
                }
            }
        }
        send(None)?;
        self.bridge.wait(async { write.await? })
    }
}

fn pack(
    port: &Port,
    bridge: &Bridge,
    folder: &Path,
    root: FileInfo,
    out: mpsc::Sender<Bytes>,
) -> Result<()> {
    let mut tar = archive::Writer::new(bridge.writer(out));
    let mut pending = vec![(PathBuf::new(), root)];
    while let Some((relative, info)) = pending.pop() {
        let path = folder.join(&relative);
        let entry = |info: &FileInfo, kind| {
            let meta = Meta {
                mode: info.mode & 0o7777,
                uid: info.uid,
                gid: info.gid,
                modified: info.modified.into(),
                xattrs: Vec::new(),
            };
            Entry { path: relative.clone(), meta, kind }
        };
        match (info.kind, &info.target) {
            (FileKind::Directory, _) => {
                tar.add(&entry(&info, EntryKind::Directory), |_| Ok(()))?;
                pending.extend(
                    bridge
                        .wait(port.list(&path))?
                        .into_iter()
                        .rev()
                        .map(|child| (relative.join(&child.name), child)),
                );
            }
            (FileKind::Symlink, Some(target)) => tar.add(
                &entry(&info, EntryKind::Symlink(target.as_os_str().as_bytes().to_vec())),
                |_| Ok(()),
            )?,
            (FileKind::File, _) => {
                let (info, mut call) = bridge.wait(port.read(&path, 0, None))?;
                tar.add(&entry(&info, EntryKind::File { size: info.size }), |out| {
                    let mut left = info.size;
                    while let Some(bytes) =
                        bridge.wait(std::future::poll_fn(|context| call.poll_data(context)))?
                    {
                        left = left
                            .checked_sub(bytes.len() as u64)
                            .ok_or_else(Error::unexpected_answer)?;
                        out.write_all(&bytes).map_err(Error::from_io)?;
                    }
                    if left == 0 {
                        Ok(())
                    } else {
                        Err(Error::InvalidRequest(format!(
                            "{path:?} shrank while it was read; try again"
                        )))
                    }
                })?;
            }
            _ => {}
        }
    }
    tar.finish()
}

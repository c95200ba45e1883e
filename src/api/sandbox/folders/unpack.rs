//! Unpacks a tar into a sandbox's folder.

use std::collections::{BTreeMap, HashSet};
use std::io::Read;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use futures_util::stream;
use holdover_guest::protocol::{BLOCK, FileRequest, Limits, Meta, Time, WriteMode};
use tokio::sync::mpsc;

use crate::api::sandbox::files::under;
use crate::guest::Client;
use crate::model::{Error, Result, bytes_of};
use crate::store::archive::{self, Entry, EntryKind};
use crate::support::runtime::Bridge;

pub fn unpack(
    client: &Client,
    bridge: &Bridge,
    folder: &Path,
    tar: archive::Reader<impl Read>,
    limits: Limits,
) -> Result<()> {
    let before = bridge.wait(client.open_up(folder))?;
    let mut unpack = Unpack {
        client,
        bridge,
        folder,
        is_new: before.is_none(),
        tar,
        symlinks: HashSet::new(),
        directories: BTreeMap::new(),
    };
    if let Some(before) = before.filter(|before| before.mode & 0o700 != 0o700) {
        unpack.directories.insert(folder.to_owned(), (before.mode, None));
    }
    // Even after a failure, so that no folder is left more open than it should be.
    unpack.entries(limits).and(unpack.close_directories())
}

struct Unpack<'a, R> {
    client: &'a Client,
    bridge: &'a Bridge,
    folder: &'a Path,
    /// Whether this call made the folder.
    is_new: bool,
    tar: archive::Reader<R>,
    symlinks: HashSet<PathBuf>,
    /// Their modes and times are set last, so that neither gets in the way of their entries.
    directories: BTreeMap<PathBuf, (u32, Option<Time>)>,
}

impl<R: Read> Unpack<'_, R> {
    fn entries(&mut self, limits: Limits) -> Result<()> {
        let (mut entries, mut bytes) = (0, 0u64);
        while let Some(entry) = self.tar.next_entry()? {
            entries += 1;
            if let EntryKind::File { size } = entry.kind {
                bytes = bytes.saturating_add(size);
            }
            if entries > limits.entries || bytes > limits.bytes {
                return Err(Error::InvalidRequest("the archive is larger than `max_snapshot_entries` or `max_snapshot_bytes` allow".into()));
            }
            self.entry(entry)?;
        }
        Ok(())
    }

    fn close_directories(&self) -> Result<()> {
        let close = |(path, &(mode, modified))| {
            self.change(FileRequest::MakeDir { path: bytes_of(path)?, mode: Some(mode), modified })
        };
        let mut outcome = Ok(());
        for directory in self.directories.iter().rev() {
            match close(directory) {
                Err(error @ Error::File { .. }) => outcome = outcome.and(Err(error)),
                closed => closed?,
            }
        }
        outcome
    }

    fn change(&self, request: FileRequest) -> Result<()> {
        self.bridge.wait(self.client.change(request))
    }

    fn entry(&mut self, Entry { path: relative, meta, kind }: Entry) -> Result<()> {
        let link_source =
            if let EntryKind::HardLink(first) = &kind { first.parent() } else { None };
        if relative
            .ancestors()
            .chain(link_source.into_iter().flat_map(Path::ancestors))
            .any(|above| self.symlinks.contains(above))
        {
            return Err(Error::InvalidRequest(format!(
                "the archive's entry {relative:?} leads through a symlink, and so could escape the root"
            )));
        }
        let (path, mode, modified) = (under(self.folder, &relative), meta.mode, meta.modified);
        match kind {
            // A folder that was there keeps its mode, as it may be `/workspace`.
            EntryKind::Directory if relative.as_os_str().is_empty() && !self.is_new => Ok(()),
            EntryKind::Directory => {
                self.bridge.wait(self.client.open_up(&path))?;
                self.directories.insert(path, (mode, Some(modified)));
                Ok(())
            }
            EntryKind::File { size } => self.file(path, size, meta),
            EntryKind::Symlink(target) => {
                self.symlinks.insert(relative);
                self.change(FileRequest::Symlink { path: bytes_of(path)?, target, modified })
            }
            EntryKind::HardLink(first) => {
                let existing = bytes_of(under(self.folder, &first))?;
                if self.symlinks.contains(&first) {
                    self.symlinks.insert(relative);
                }
                self.change(FileRequest::HardLink { path: bytes_of(path)?, existing })
            }
            EntryKind::Fifo => {
                self.change(FileRequest::Fifo { path: bytes_of(path)?, mode, modified })
            }
        }
    }

    fn file(&mut self, path: PathBuf, size: u64, meta: Meta) -> Result<()> {
        let (sender, mut receiver) = mpsc::channel(4);
        let (client, how) =
            (self.client.clone(), WriteMode::Unpack { uid: meta.uid, gid: meta.gid });
        // Only `None` ends the file. A sender that is dropped must not commit a part of it.
        let content = stream::poll_fn(move |context| {
            receiver
                .poll_recv(context)
                .map(|piece: Option<Option<Bytes>>| piece.ok_or(Error::Closed).transpose())
        });
        let write = self.bridge.io.spawn(async move {
            client.unpack(&path, content, how, meta.mode, meta.modified).await
        });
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

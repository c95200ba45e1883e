//! Packs a sandbox's folder as a tar.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use holdover_guest::protocol::{FileInfo, FileKind, FileRequest, Meta, Output, is_valid_name};

use crate::guest::{Call, Client, Incoming};
use crate::model::{Error, FileErrorKind, Result, bytes_of};
use crate::store::archive::{self, Entry, EntryKind};
use crate::support::runtime::Bridge;

/// The most entries that wait their turn, and the most files whose other names are looked for.
const MAX_REMEMBERED: usize = 1_000_000;

/// What becomes of a file that the user may not read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unreadable {
    Refuse,
    Skip,
}

pub fn pack(
    client: &Client,
    bridge: &Bridge,
    folder: &Path,
    root: FileInfo,
    unreadable: Unreadable,
    out: impl Write,
) -> Result<()> {
    let mut pack = Pack {
        client,
        bridge,
        folder,
        unreadable,
        tar: archive::Writer::new(out),
        pending: vec![(PathBuf::new(), root)],
        first_names: HashMap::new(),
    };
    while let Some((relative, info)) = pack.pending.pop() {
        pack.add(relative, info)?;
    }
    pack.tar.finish()
}

struct Pack<'a, W> {
    client: &'a Client,
    bridge: &'a Bridge,
    folder: &'a Path,
    unreadable: Unreadable,
    tar: archive::Writer<W>,
    pending: Vec<(PathBuf, FileInfo)>,
    first_names: HashMap<(u64, u64), PathBuf>,
}

impl<W: Write> Pack<'_, W> {
    fn add(&mut self, relative: PathBuf, info: FileInfo) -> Result<()> {
        let first_name = info.shared_inode.and_then(|inode| self.first_names.get(&inode));
        let kind = match (info.kind, &info.target, first_name) {
            (FileKind::File, _, Some(first)) => EntryKind::HardLink(first.clone()),
            (FileKind::File, _, None) => return self.add_file(relative),
            (FileKind::Directory, ..) => {
                let listed = self.list(&relative);
                self.unless_left_out(listed)?;
                EntryKind::Directory
            }
            (FileKind::Symlink, Some(target), _) => EntryKind::Symlink(target.clone()),
            (FileKind::Fifo, ..) => EntryKind::Fifo,
            _ => return Ok(()),
        };
        self.tar.add(&entry(relative, &info, kind), |_| Ok(()))
    }

    /// A running program may have removed a file since it was listed.
    fn unless_left_out<T>(&self, result: Result<T>) -> Result<Option<T>> {
        match result {
            Err(Error::File { kind: FileErrorKind::NotFound, .. }) => Ok(None),
            Err(Error::File { kind: FileErrorKind::PermissionDenied, .. })
                if self.unreadable == Unreadable::Skip =>
            {
                Ok(None)
            }
            result => result.map(Some),
        }
    }

    fn list(&mut self, relative: &Path) -> Result<()> {
        let path = self.folder.join(relative);
        let mut call =
            self.bridge.wait(self.client.file(FileRequest::List { path: bytes_of(&path)? }))?;
        let first = self.pending.len();
        while let Some(files) = next_files(self.bridge, &mut call)? {
            for file in files {
                let is_sound = is_valid_name(&file.name)
                    && file.target.as_ref().is_none_or(|target| target.len() < 4096);
                if !is_sound {
                    return Err(Error::unexpected_answer());
                }
                self.pending.push((relative.join(OsStr::from_bytes(&file.name)), file));
            }
            if self.pending.len() > MAX_REMEMBERED {
                return Err(Error::InvalidRequest(format!(
                    "{path:?} has too many entries; pack it with a command"
                )));
            }
        }
        self.pending[first..].reverse();
        Ok(())
    }

    fn add_file(&mut self, relative: PathBuf) -> Result<()> {
        let (path, bridge) = (self.folder.join(&relative), self.bridge);
        let request = FileRequest::Read { path: bytes_of(&path)?, offset: 0, length: None };
        let mut call = bridge.wait(self.client.file(request))?;
        let Some(opened) = self.unless_left_out(next_files(bridge, &mut call))? else {
            return Ok(());
        };
        let info = opened.and_then(|mut files| files.pop()).ok_or_else(Error::unexpected_answer)?;
        if let Some(inode) = info.shared_inode.filter(|_| self.first_names.len() < MAX_REMEMBERED) {
            self.first_names.insert(inode, relative.clone());
        }
        self.tar.add(&entry(relative, &info, EntryKind::File { size: info.size }), |out| {
            let mut left = info.size;
            while let Some(bytes) =
                bridge.wait(std::future::poll_fn(|context| call.poll_data(context)))?
            {
                left = left.checked_sub(bytes.len() as u64).ok_or_else(Error::unexpected_answer)?;
                out.write_all(&bytes).map_err(Error::from_io)?;
            }
            match left {
                0 => Ok(()),
                _ => Err(Error::InvalidRequest(format!(
                    "{path:?} shrank while it was read; try again"
                ))),
            }
        })
    }
}

fn next_files(bridge: &Bridge, call: &mut Call) -> Result<Option<Vec<FileInfo>>> {
    match bridge.wait(call.next())? {
        Incoming::Output(Output::Files { files }) => Ok(Some(files)),
        Incoming::Reply(_) => Ok(None),
        Incoming::Output(_) => Err(Error::unexpected_answer()),
    }
}

fn entry(path: PathBuf, info: &FileInfo, kind: EntryKind) -> Entry {
    let &FileInfo { mode, uid, gid, modified, .. } = info;
    Entry { path, meta: Meta { mode: mode & 0o7777, uid, gid, modified, xattrs: Vec::new() }, kind }
}

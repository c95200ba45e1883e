//! Packs a local folder as a tar.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use holdover_guest::protocol::{Meta, Time};

use crate::model::Error;
use crate::store::archive::{self, Entry, EntryKind};

/// Like `cp`, it names what it cannot read and goes on. It gives how many of those there were.
pub fn pack(folder: &Path, out: impl Write) -> crate::model::Result<usize> {
    let mut pack = Pack { folder, pending: vec![PathBuf::new()], first_names: HashMap::new() };
    let (mut tar, mut unreadable) = (archive::Writer::new(out), 0);
    while let Some(relative) = pack.pending.pop() {
        let path = folder.join(&relative);
        match pack.open(relative) {
            Ok(Some((entry, content))) => {
                tar.add(&entry, |out| content.map_or(Ok(()), |content| copy(&path, content, out)))?
            }
            Ok(None) => say!("skipped {path:?}, which is a socket or a device"),
            Err(error) => {
                say!("cannot read {path:?}: {error}");
                unreadable += 1;
            }
        }
    }
    tar.finish().map(|()| unreadable)
}

struct Pack<'a> {
    folder: &'a Path,
    pending: Vec<PathBuf>,
    first_names: HashMap<(u64, u64), PathBuf>,
}

impl Pack<'_> {
    /// An entry and its content, unless a tar cannot hold it.
    fn open(&mut self, relative: PathBuf) -> io::Result<Option<(Entry, Option<io::Take<File>>)>> {
        // For the folder itself this ends in a slash, which follows a symlink.
        let path = self.folder.join(&relative);
        let metadata = fs::symlink_metadata(&path)?;
        let (inode, mut content) = ((metadata.dev(), metadata.ino()), None);
        let kind = if metadata.is_dir() {
            let names = fs::read_dir(&path)?.map(|entry| Ok(relative.join(entry?.file_name())));
            let mut names = names.collect::<io::Result<Vec<_>>>()?;
            names.sort_unstable();
            self.pending.extend(names.into_iter().rev());
            EntryKind::Directory
        } else if metadata.is_symlink() {
            EntryKind::Symlink(fs::read_link(&path)?.into_os_string().into_vec())
        } else if metadata.file_type().is_fifo() {
            EntryKind::Fifo
        } else if !metadata.is_file() {
            return Ok(None);
        } else if let Some(first) = self.first_names.get(&inode) {
            EntryKind::HardLink(first.clone())
        } else {
            content = Some(File::open(&path)?.take(metadata.len()));
            if metadata.nlink() > 1 {
                self.first_names.insert(inode, relative.clone());
            }
            EntryKind::File { size: metadata.len() }
        };
        Ok(Some((Entry { path: relative, meta: meta(&metadata), kind }, content)))
    }
}

fn meta(metadata: &Metadata) -> Meta {
    Meta {
        mode: metadata.mode() & 0o7777,
        uid: metadata.uid(),
        gid: metadata.gid(),
        modified: Time { seconds: metadata.mtime(), nanos: metadata.mtime_nsec() as u32 },
        xattrs: Vec::new(),
    }
}

fn copy(
    path: &Path,
    mut content: io::Take<File>,
    out: &mut impl Write,
) -> crate::model::Result<()> {
    let why = match io::copy(&mut content, out) {
        Ok(_) if content.limit() == 0 => return Ok(()),
        Ok(_) => "it shrank while it was read; try again".into(),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
            return Err(Error::from_io(error));
        }
        Err(error) => error.to_string(),
    };
    Err(Error::InvalidRequest(format!("{path:?}: {why}")))
}

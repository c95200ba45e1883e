//! Writes that happen whole or not at all.
//!
//! Content is gathered in a temporary file beside its destination, and only touches the
//! destination once all of it has arrived.

use std::ffi::CString;
use std::fs::{self, File, Metadata, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use super::paths::make_parents;
use super::read::require_file;
use crate::program::call::Call;
use crate::program::fault::{Context, Result};
use crate::program::users::User;
use crate::program::{Guest, lock, sys};
use crate::protocol::{CHUNK, Fault, FaultKind, Setup, Time, WriteMode};

const MAX_EDITED: u64 = 16 << 20;

/// How the names of this container's temporary files begin. No snapshot includes them.
pub fn temporary_prefix(setup: &Setup) -> String {
    format!(".holdover-{}-", setup.token)
}

#[derive(Default)]
pub struct Uploads {
    named: AtomicU64,
    active: AtomicU64,
    aborts: AtomicU64,
    order: Mutex<()>,
}

impl Uploads {
    /// Keeps changes apart, so that neither an edit nor the undoing of a failed append takes
    /// another call's bytes with it.
    pub fn in_order(&self) -> impl Sized {
        lock(&self.order)
    }

    pub fn any(&self) -> bool {
        self.active.load(SeqCst) > 0
    }

    pub fn abort_all(&self) {
        self.aborts.fetch_add(1, SeqCst);
    }
}

/// A name that is removed when it is dropped.
struct Temporary<'a> {
    path: PathBuf,
    uploads: &'a Uploads,
}

impl<'a> Temporary<'a> {
    fn beside(guest: &'a Guest, destination: &Path) -> Result<Self> {
        make_parents(destination)?;
        let uploads = &guest.uploads;
        uploads.active.fetch_add(1, SeqCst);
        // The attachment tells these from any that a killed guest left.
        let attachment = guest.outbox.attachment().unwrap_or_default() as u32;
        let name = format!(
            "{}{attachment:x}-{}",
            temporary_prefix(&guest.setup()),
            uploads.named.fetch_add(1, SeqCst)
        );
        Ok(Self { path: destination.with_file_name(name), uploads })
    }
}

impl Drop for Temporary<'_> {
    fn drop(&mut self) {
        // Usually it has been renamed. If it stays, the next capture removes it.
        let _ = fs::remove_file(&self.path);
        self.uploads.active.fetch_sub(1, SeqCst);
    }
}

/// Has `make` create something at a temporary path, and moves that to `path`.
pub fn replace_with(
    guest: &Guest,
    path: &Path,
    make: impl FnOnce(&Path) -> io::Result<()>,
) -> Result<()> {
    let temporary = Temporary::beside(guest, path)?;
    make(&temporary.path).and_then(|()| fs::rename(&temporary.path, path)).at(path)
}

pub fn set_attributes(path: &Path, mode: Option<u32>, modified: Option<Time>) -> Result<()> {
    let set = || -> io::Result<()> {
        mode.map_or(Ok(()), |mode| fs::set_permissions(path, Permissions::from_mode(mode)))?;
        modified.map_or(Ok(()), |time| {
            sys::set_modified(&CString::new(path.as_os_str().as_bytes())?, time)
        })
    };
    set().at(path)
}

pub struct Upload<'a> {
    pub guest: &'a Guest,
    pub call: &'a Call,
    pub user: &'a User,
    pub path: &'a Path,
    pub mode: Option<u32>,
    pub modified: Option<Time>,
}

impl<'a> Upload<'a> {
    pub fn receive(&self, how: WriteMode) -> Result<()> {
        let old = self.open_existing()?;
        let mut first = Vec::new();
        if how == WriteMode::Append {
            // The usual append is one line, which needs no temporary file.
            while first.len() < CHUNK {
                match self.call.receive_data()? {
                    Some(bytes) => first.extend(bytes),
                    None => return self.append(first.as_slice()),
                }
            }
        }
        let (temporary, mut content) =
            self.gather(&first, if old.is_some() { 0o600 } else { 0o666 })?;
        if how == WriteMode::Append {
            content.rewind().at(self.path)?;
            return self.append(content);
        }
        if let Some((old, metadata)) = &old {
            self.user.as_root(|| copy_attributes(old, metadata, &content, self.path))?;
        }
        flush(&content).at(self.path)?;
        self.user
            .as_root(|| set_file_attributes(&content, self.mode, self.modified).at(self.path))?;
        // An executable cannot be run while it is open for writing.
        drop(content);
        let _changing = self.guest.changing();
        let _ordered = self.guest.uploads.in_order();
        self.call.check()?;
        fs::rename(&temporary.path, self.path).at(self.path)
    }

    pub fn edit(&self, old: &[u8], new: &[u8]) -> Result<()> {
        let _changing = self.guest.changing();
        let _ordered = self.guest.uploads.in_order();
        let refuse = |kind, why: &str| Err(Fault::new(kind, format!("{:?} {why}", self.path)));
        let mut text = Vec::new();
        super::read::open(self.path)?.0.take(MAX_EDITED + 1).read_to_end(&mut text).at(self.path)?;
        if text.len() as u64 > MAX_EDITED {
            return refuse(FaultKind::Invalid, "is larger than 16 MiB; change it with a command");
        }
        let Some(start) = sys::find(&text, old) else {
            return refuse(
                FaultKind::EditMismatch,
                "does not have the text to replace; read it again, and copy the text exactly",
            );
        };
        if text.get(start + 1..).is_some_and(|rest| sys::find(rest, old).is_some()) {
            return refuse(
                FaultKind::EditMismatch,
                "has the text to replace more than once; include more of what surrounds it",
            );
        }
        text.splice(start..start + old.len(), new.iter().copied());
        let existing = self.open_existing()?;
        let (temporary, content) = self.begin(&text, 0o600)?;
        if let Some((file, metadata)) = &existing {
            self.user.as_root(|| copy_attributes(file, metadata, &content, self.path))?;
        }
        sys::close(content).at(self.path)?;
        self.call.check()?;
        fs::rename(&temporary.path, self.path).at(self.path)
    }

    /// Opens the file that is there now, which proves that the user may write it.
    fn open_existing(&self) -> Result<Option<(File, Metadata)>> {
        let metadata = match fs::metadata(self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            metadata => metadata.at(self.path)?,
        };
        require_file(self.path, &metadata)?;
        let mut options = OpenOptions::new();
        let file = match options.write(true).custom_flags(sys::OPEN_CAREFULLY).open(self.path) {
            // The kernel checked the permission first, and a running program can be replaced.
            Err(error) if error.kind() == ErrorKind::ExecutableFileBusy => File::open(self.path),
            file => file,
        };
        Ok(Some((file.at(self.path)?, metadata)))
    }

    fn begin(&self, first: &[u8], mode: u32) -> Result<(Temporary<'a>, File)> {
        let temporary = Temporary::beside(self.guest, self.path)?;
        let mut file = OpenOptions::new()
            .read(true)
            .write(true)
            .create_new(true)
            .mode(mode)
            .open(&temporary.path)
            .at(self.path)?;
        file.write_all(first).at(self.path)?;
        Ok((temporary, file))
    }

    fn gather(&self, first: &[u8], mode: u32) -> Result<(Temporary<'a>, File)> {
        let aborts = self.guest.uploads.aborts.load(SeqCst);
        let (temporary, mut file) = self.begin(first, mode)?;
        while let Some(bytes) = self.call.receive_data()? {
            if self.guest.uploads.aborts.load(SeqCst) != aborts {
                return Err(Fault::new(
                    FaultKind::NoSpace,
                    format!("{:?}: the sandbox is over its disk limit", self.path),
                ));
            }
            file.write_all(&bytes).at(self.path)?;
        }
        Ok((temporary, file))
    }

    fn append(&self, mut content: impl Read) -> Result<()> {
        let _changing = self.guest.changing();
        let _ordered = self.guest.uploads.in_order();
        self.call.check()?;
        make_parents(self.path)?;
        let mut file = OpenOptions::new()
            .append(true)
            .create(true)
            .custom_flags(sys::OPEN_CAREFULLY)
            .open(self.path)
            .at(self.path)?;
        let before = file.metadata().at(self.path)?;
        require_file(self.path, &before)?;
        // A large buffer makes a short append one write, which a command's own cannot split.
        let mut writer = io::BufWriter::with_capacity(4 * CHUNK, &mut file);
        let written = io::copy(&mut content, &mut writer).and_then(|_| writer.flush());
        drop(writer.into_parts());
        let written = written
            .and_then(|()| flush(&file))
            .and_then(|()| set_file_attributes(&file, self.mode, self.modified));
        if written.is_err() {
            file.set_len(before.len()).at(self.path)?;
        }
        written.at(self.path)
    }
}

/// Finds the errors that closing the file would.
fn flush(file: &File) -> io::Result<()> {
    sys::close(file.try_clone()?)
}

fn copy_attributes(old: &File, metadata: &Metadata, new: &File, path: &Path) -> Result<()> {
    sys::set_xattrs(new, &sys::user_xattrs(old).at(path)?).at(path)?;
    // In this order, because a change of owner clears the setuid bit.
    fchown(new, Some(metadata.uid()), Some(metadata.gid())).at(path)?;
    new.set_permissions(metadata.permissions()).at(path)
}

fn set_file_attributes(file: &File, mode: Option<u32>, modified: Option<Time>) -> io::Result<()> {
    mode.map_or(Ok(()), |mode| file.set_permissions(Permissions::from_mode(mode)))?;
    modified.map_or(Ok(()), |time| file.set_modified(time.to_system_time()))
}

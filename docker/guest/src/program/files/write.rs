//! Writes that happen whole or not at all.
//!
//! Content is gathered in a temporary file, and only touches the destination once all of it has
//! arrived. That file is then renamed over the destination. Where the user could not do that, or the
//! result would differ from a write in their shell, it is copied into the destination instead.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use super::attributes::{self, Attributes};
use super::items::write_block;
use super::paths::make_parents;
use super::read::{self, require_file};
use super::temporary::Temporary;
use crate::program::call::Call;
use crate::program::disk_watch::Allowance;
use crate::program::fault::{Context, Result, unexpected_input};
use crate::program::users::User;
use crate::program::{Guest, borrowed, sys};
use crate::protocol::{BLOCK, CHUNK, Fault, FaultKind, Item, WriteMode};

const PRIVATE: u32 = 0o600;
/// The mode of a new file, before the umask.
const ORDINARY: u32 = 0o666;

/// One file that is being written.
pub struct Upload<'a> {
    pub guest: &'a Guest,
    pub call: &'a Call,
    pub user: &'a User,
    pub allowance: Allowance,
    pub path: &'a Path,
    pub attributes: Attributes,
}

/// Content that is on its way to the destination.
struct Staged<'a> {
    file: File,
    temporary: Temporary<'a>,
    /// Whether it is in the destination's directory, and so can be renamed.
    is_beside: bool,
}

/// The file that is at the destination.
struct Existing {
    file: File,
    /// A running program cannot be opened for writing, but it can be replaced.
    is_running: bool,
}

impl<'a> Upload<'a> {
    pub fn receive(&self, how: WriteMode) -> Result<()> {
        match how {
            WriteMode::Replace => self.receive_replacement(),
            WriteMode::Append => self.receive_addition(),
        }
    }

    /// Replaces the content with what `make` gives. No other call changes the file meanwhile.
    pub fn rewrite(&self, make: impl FnOnce() -> Result<Vec<u8>>) -> Result<()> {
        let _locked = self.guest.changing_files();
        let content = make()?;
        let existing = self.open_existing()?;
        let mut staged = self.stage(PRIVATE)?;
        staged.file.write_all(&content).at(self.path)?;
        self.replace(staged, existing)
    }

    fn receive_replacement(&self) -> Result<()> {
        let at_first = self.open_existing()?;
        let mut staged = self.stage(if at_first.is_some() { PRIVATE } else { ORDINARY })?;
        self.gather(0, |bytes| staged.file.write_all(bytes))?;
        let _locked = self.guest.changing_files();
        // Another file may have taken the name while the content arrived.
        self.replace(staged, self.open_existing()?.or(at_first))
    }

    fn receive_addition(&self) -> Result<()> {
        self.open_existing()?;
        // The usual append is one line, which needs no temporary file.
        let mut first = Vec::new();
        while first.len() < CHUNK {
            match self.call.receive_data()? {
                Some(bytes) => first.extend(bytes),
                None => return self.append(first.as_slice()),
            }
            self.allowance.check(self.path, first.len() as u64)?;
        }
        let mut staged = self.stage(PRIVATE)?;
        self.gather(first.len() as u64, |bytes| staged.file.write_all(bytes))?;
        staged.file.rewind().at(self.path)?;
        self.append(first.as_slice().chain(&staged.file))
    }

    /// Puts a new file in the place of any file or symlink, as `tar -x` does. It stays setuid or
    /// setgid only if it gets the `owner` and group that the original had.
    pub fn receive_copy(
        &self,
        mut blocks: impl Iterator<Item = Result<Item>>,
        owner: (u32, u32),
    ) -> Result<()> {
        let (staged, aborts) = (self.stage(PRIVATE)?, self.guest.uploads.aborts());
        loop {
            // The host ends the input early if its source fails, and reports that itself.
            let Some(block) = blocks.next().transpose()? else { return Ok(()) };
            let Item::Block { index, pages, bytes } = block else { return Err(unexpected_input()) };
            let length = index * BLOCK as u64 + bytes.len() as u64;
            self.check_room(aborts, length)?;
            let written = write_block(&staged.file, index, pages, &bytes).at(self.path)?;
            if bytes.len() < BLOCK {
                if written < length {
                    staged.file.set_len(length).at(self.path)?;
                }
                break;
            }
        }
        let attributes = self.attributes.for_copy(owner, &staged.file.metadata().at(self.path)?);
        let copy = Upload { attributes, ..*self };
        let _locked = self.guest.changing_files();
        copy.rename_or_overwrite(staged, || copy.open_existing())
    }

    /// Opens the file that is there now, which proves that the user may write it.
    fn open_existing(&self) -> Result<Option<Existing>> {
        let metadata = match fs::metadata(self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            metadata => metadata.at(self.path)?,
        };
        require_file(self.path, &metadata)?;
        let opened =
            OpenOptions::new().write(true).custom_flags(sys::OPEN_CAREFULLY).open(self.path);
        let is_running = is(&opened, ErrorKind::ExecutableFileBusy);
        // The kernel checked the permission before it found the file busy.
        let file = if is_running { File::open(self.path) } else { opened }.at(self.path)?;
        self.attributes_for(&file)?;
        Ok(Some(Existing { file, is_running }))
    }

    /// Refuses before the content changes what the kernel would refuse afterwards.
    fn attributes_for(&self, file: &File) -> Result<Attributes> {
        let metadata = file.metadata().at(self.path)?;
        require_file(self.path, &metadata)?;
        self.attributes.allowed(self.user, &metadata).ok_or_else(|| {
            let why =
                "is another user's, so its mode and time cannot be set; write it without them";
            Fault::new(FaultKind::PermissionDenied, format!("{:?} {why}", self.path))
        })
    }

    fn stage(&self, mode: u32) -> Result<Staged<'a>> {
        let temporary = Temporary::beside(self.guest, self.path)?;
        let refusal = match temporary.create(mode).at(self.path) {
            Ok(file) => return Ok(Staged { file, temporary, is_beside: true }),
            Err(fault) if fault.kind == FaultKind::PermissionDenied && self.path.is_file() => fault,
            Err(fault) => return Err(fault),
        };
        let elsewhere = |directory| {
            let temporary = Temporary::inside(self.guest, directory);
            Some(Staged { file: temporary.create(PRIVATE).ok()?, temporary, is_beside: false })
        };
        let directories = [borrowed::home(), Path::new("/tmp"), Path::new("/dev/shm")];
        directories.into_iter().find_map(elsewhere).ok_or(refusal)
    }

    fn gather(
        &self,
        mut received: u64,
        mut write: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> Result<()> {
        let aborts = self.guest.uploads.aborts();
        while let Some(bytes) = self.call.receive_data()? {
            received += bytes.len() as u64;
            self.check_room(aborts, received)?;
            write(&bytes).at(self.path)?;
        }
        Ok(())
    }

    /// Fails if the file may not be this long, or the disk watch has aborted uploads since `aborts`.
    fn check_room(&self, aborts: u64, length: u64) -> Result<()> {
        if self.guest.uploads.aborts() != aborts {
            let message = format!("{:?}: the sandbox is over its disk limit", self.path);
            return Err(Fault::new(FaultKind::NoSpace, message));
        }
        self.allowance.check(self.path, length)
    }

    fn replace(&self, staged: Staged, existing: Option<Existing>) -> Result<()> {
        let Some(existing) = existing else { return self.rename_or_overwrite(staged, || Ok(None)) };
        let has_other_names = existing.file.metadata().at(self.path)?.nlink() > 1;
        if has_other_names && !existing.is_running {
            return self.overwrite(&staged.file, existing);
        }
        match attributes::inherit(self.user, &existing.file, &staged.file) {
            Ok(()) => self.rename_or_overwrite(staged, || Ok(Some(existing))),
            // The file is another user's, or has something else that a new one cannot be given.
            Err(_) => self.overwrite(&staged.file, existing),
        }
    }

    fn rename_or_overwrite(
        &self,
        Staged { file, temporary, is_beside }: Staged,
        existing: impl FnOnce() -> Result<Option<Existing>>,
    ) -> Result<()> {
        let open = || read::open(&temporary.path).map(|(content, _)| content);
        // Opened now if the new mode forbids reading.
        let content = self.attributes.mode.filter(|mode| mode & 0o400 == 0).map(|_| open());
        let renamed = if is_beside {
            flush(&file).and_then(|()| self.attributes.set(&file)).at(self.path)?;
            // An executable cannot be run while it is open for writing.
            drop(file);
            self.call.check()?;
            fs::rename(&temporary.path, self.path)
        } else {
            Err(ErrorKind::PermissionDenied.into())
        };
        // The directory is sticky or not the user's, or the file is a mount.
        if (is(&renamed, ErrorKind::PermissionDenied) || is(&renamed, ErrorKind::ResourceBusy))
            && let Some(existing) = existing()?
        {
            return self.overwrite(&content.unwrap_or_else(open)?, existing);
        }
        renamed.at(self.path)
    }

    fn overwrite(&self, content: &File, Existing { file, is_running }: Existing) -> Result<()> {
        if is_running {
            let why = "is a running program that this user cannot replace; stop it first";
            return Err(Fault::new(FaultKind::PermissionDenied, format!("{:?} {why}", self.path)));
        }
        let attributes = self.attributes_for(&file)?;
        self.call.check()?;
        copy_over(content, &file).and_then(|()| attributes.set(&file)).at(self.path)
    }

    fn append(&self, mut content: impl Read) -> Result<()> {
        let _locked = self.guest.changing_files();
        self.call.check()?;
        make_parents(self.path)?;
        let open = |create| {
            let mut options = OpenOptions::new();
            options.append(true).create(create).custom_flags(sys::OPEN_CAREFULLY).open(self.path)
        };
        // Some kernels refuse `create` for another user's file in a sticky directory.
        let opened = open(false);
        let mut file =
            if is(&opened, ErrorKind::NotFound) { open(true) } else { opened }.at(self.path)?;
        let attributes = self.attributes_for(&file)?;
        let before = file.metadata().at(self.path)?;
        // A large buffer makes a short append one write, which a command's own cannot split.
        let mut writer = io::BufWriter::with_capacity(4 * CHUNK, &mut file);
        let written = io::copy(&mut content, &mut writer).and_then(|_| writer.flush());
        drop(writer.into_parts());
        let written = written.and_then(|()| flush(&file)).and_then(|()| attributes.set(&file));
        if written.is_err() {
            file.set_len(before.len()).at(self.path)?;
        }
        written.at(self.path)
    }
}

fn is<T>(result: &io::Result<T>, kind: ErrorKind) -> bool {
    result.as_ref().is_err_and(|error| error.kind() == kind)
}

/// Makes `file` a copy of `content`. What it grows by is written first, so that a full disk is
/// found while the old bytes are still there.
fn copy_over(mut content: &File, mut file: &File) -> io::Result<()> {
    let (old_length, length) = (file.metadata()?.len(), content.metadata()?.len());
    let mut copy = |start: u64, end: u64| {
        content.seek(SeekFrom::Start(start))?;
        file.seek(SeekFrom::Start(start))?;
        io::copy(&mut content.take(end - start), &mut file)?;
        flush(file)
    };
    let overlap = old_length.min(length);
    if let Err(error) = copy(overlap, length) {
        return file.set_len(old_length).and(Err(error));
    }
    copy(0, overlap)?;
    file.set_len(length)
}

/// Finds the errors that closing the file would.
fn flush(file: &File) -> io::Result<()> {
    sys::close(file.try_clone()?)
}

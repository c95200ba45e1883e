//! Unpacks a sandbox's tar into a local folder.
//!
//! The archive is not trusted. An entry goes only into a folder that an earlier entry made or found
//! to be a real one, and no entry replaces a folder, so nothing is written through a symlink.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use holdover_guest::protocol::{Meta, Time};
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_OMIT, futimens, utimensat};

use crate::cli::{Failure, Outcome};
use crate::store::archive::{self, Entry, EntryKind};
use crate::support::runtime::random_id;

pub fn unpack(tar: impl Read, folder: &Path) -> Outcome {
    let mut unpack = Unpack { tar: archive::Reader::new(tar)?, folder, folders: BTreeMap::new() };
    // Even after a failure, so that every folder has its mode back.
    unpack.entries().and(unpack.close_folders())
}

struct Unpack<'a, R> {
    tar: archive::Reader<R>,
    folder: &'a Path,
    /// The folders so far, each with the mode and the time that it gets at the end.
    folders: BTreeMap<PathBuf, Option<(u32, Time)>>,
}

impl<R: Read> Unpack<'_, R> {
    fn entries(&mut self) -> Outcome {
        while let Some(entry) = self.tar.next_entry()? {
            self.entry(entry)?;
        }
        Ok(())
    }

    fn entry(&mut self, Entry { path: relative, meta, kind }: Entry) -> Outcome {
        let is_placed = |path: &Path| path.parent().is_some_and(|up| self.folders.contains_key(up));
        let is_sound = match &kind {
            EntryKind::Directory => relative.as_os_str().is_empty() || is_placed(&relative),
            EntryKind::HardLink(first) => is_placed(&relative) && is_placed(first),
            _ => is_placed(&relative),
        };
        if !is_sound {
            return Err(failure!("the sandbox sent {relative:?} without its folder"));
        }
        let path = self.folder.join(&relative);
        let made = match kind {
            EntryKind::Directory => self.open_folder(relative, &meta),
            EntryKind::File { size } => return self.file(&path, size, &meta),
            EntryKind::Symlink(target) => remove_file(&path)
                .and_then(|()| symlink(OsStr::from_bytes(&target), &path))
                .and_then(|()| set_modified(&path, meta.modified)),
            EntryKind::HardLink(first) => {
                remove_file(&path).and_then(|()| fs::hard_link(self.folder.join(first), &path))
            }
            EntryKind::Fifo => remove_file(&path)
                .and_then(|()| make_fifo(&path))
                .and_then(|()| set_attributes(&path, meta.mode & 0o777, meta.modified)),
        };
        made.map_err(Failure::at(&path))
    }

    fn open_folder(&mut self, relative: PathBuf, meta: &Meta) -> io::Result<()> {
        let (path, is_top) = (self.folder.join(&relative), relative.as_os_str().is_empty());
        let mut last = Some((meta.mode, meta.modified));
        match fs::symlink_metadata(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => fs::create_dir_all(&path)?,
            Err(error) => return Err(error),
            Ok(there) if !there.is_dir() => return Err(ErrorKind::NotADirectory.into()),
            Ok(there) => {
                let mode = there.permissions().mode() & 0o7777;
                let is_locked = mode & 0o700 != 0o700;
                if is_locked {
                    fs::set_permissions(&path, Permissions::from_mode(mode | 0o700))?;
                }
                // The destination may be a home directory, whose mode is not the sandbox's to set.
                if is_top {
                    last = is_locked.then_some((mode, meta.modified));
                }
            }
        }
        self.folders.entry(relative).or_insert(last);
        Ok(())
    }

    fn file(&mut self, path: &Path, size: u64, meta: &Meta) -> Outcome {
        let failed = Failure::at(path);
        let create = |path| OpenOptions::new().write(true).create_new(true).mode(0o600).open(path);
        let beside;
        let (file, partial) = match create(path) {
            // So that a download that breaks off leaves the old file.
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                beside = path.with_file_name(format!(".holdover-{}", random_id()));
                (create(&beside), beside.as_path())
            }
            created => (created, path),
        };
        let file = file.map_err(&failed)?;
        let written = self.fill(&file, size, path).and_then(|()| {
            // Nothing from a sandbox becomes setuid or setgid here.
            futimens(&file, &timestamps(meta.modified))
                .map_err(io::Error::from)
                .and_then(|()| file.set_permissions(Permissions::from_mode(meta.mode & 0o777)))
                .and_then(|()| if partial == path { Ok(()) } else { fs::rename(partial, path) })
                .map_err(&failed)
        });
        written.or_else(|failure| remove_file(partial).map_err(&failed).and(Err(failure)))
    }

    fn fill(&mut self, file: &File, size: u64, path: &Path) -> Outcome {
        let mut length = 0;
        while let Some(piece) = self.tar.next_piece()? {
            // Zeros that are not written become holes.
            if piece.bytes.iter().any(|byte| *byte != 0) {
                file.write_all_at(&piece.bytes, piece.offset).map_err(Failure::at(path))?;
                length = piece.offset + piece.bytes.len() as u64;
            }
        }
        if length == size { Ok(()) } else { file.set_len(size).map_err(Failure::at(path)) }
    }

    fn close_folders(&self) -> Outcome {
        let mut outcome = Ok(());
        for (relative, last) in self.folders.iter().rev() {
            if let Some((mode, modified)) = *last {
                let path = self.folder.join(relative);
                outcome =
                    outcome.and(set_attributes(&path, mode, modified).map_err(Failure::at(&path)));
            }
        }
        outcome
    }
}

fn remove_file(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}

#[cfg(target_os = "linux")]
fn make_fifo(path: &Path) -> io::Result<()> {
    Ok(rustix::fs::mkfifoat(CWD, path, rustix::fs::Mode::RUSR)?)
}

/// rustix has no call for it on macOS.
#[cfg(not(target_os = "linux"))]
fn make_fifo(path: &Path) -> io::Result<()> {
    match std::process::Command::new("mkfifo").arg("--").arg(path).status()? {
        status if status.success() => Ok(()),
        status => Err(io::Error::other(format!("mkfifo failed: {status}"))),
    }
}

fn set_attributes(path: &Path, mode: u32, modified: Time) -> io::Result<()> {
    set_modified(path, modified)?;
    fs::set_permissions(path, Permissions::from_mode(mode))
}

fn timestamps(time: Time) -> Timestamps {
    Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        last_modification: Timespec { tv_sec: time.seconds, tv_nsec: time.nanos.into() },
    }
}

fn set_modified(path: &Path, time: Time) -> io::Result<()> {
    Ok(utimensat(CWD, path, &timestamps(time), AtFlags::SYMLINK_NOFOLLOW)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_is_written_through_a_symlink() {
        let root = tempfile::tempdir().unwrap();
        let outside = root.path().join("outside");
        fs::create_dir(&outside).unwrap();
        fs::write(outside.join("kept"), "").unwrap();
        let door = || EntryKind::Symlink(outside.as_os_str().as_bytes().to_vec());
        let file = || EntryKind::File { size: 0 };
        let archives = [
            vec![("door", door()), ("door/new", file())],
            vec![("door", door()), ("door", EntryKind::Directory), ("door/new", file())],
            vec![("door", EntryKind::Directory), ("door", door()), ("door/new", file())],
            vec![("door", door()), ("new", EntryKind::HardLink("door/kept".into()))],
        ];
        for (number, entries) in archives.into_iter().enumerate() {
            let mut bytes = Vec::new();
            let mut tar = archive::Writer::new(&mut bytes);
            for (path, kind) in [("", EntryKind::Directory)].into_iter().chain(entries) {
                let meta = Meta { mode: 0o755, ..Meta::default() };
                tar.add(&Entry { path: path.into(), meta, kind }, |_| Ok(())).unwrap();
            }
            tar.finish().unwrap();
            let folder = root.path().join(number.to_string());
            assert!(unpack(bytes.as_slice(), &folder).is_err(), "{number}");
            assert!(!outside.join("new").exists() && !folder.join("new").exists(), "{number}");
        }
    }
}

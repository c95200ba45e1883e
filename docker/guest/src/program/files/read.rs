//! The file calls that change nothing.

use std::fs::{self, File, Metadata, OpenOptions};
use std::io::{Read, Seek, SeekFrom, Take};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use crate::program::call::Call;
use crate::program::fault::{Context, Result};
use crate::program::sys;
use crate::protocol::{CHUNK, Fault, FaultKind, FileInfo, FileKind, Output, Time};

/// Few enough to fit in a frame even if each is a symlink with the longest target.
const ENTRIES_PER_MESSAGE: usize = 200;

pub fn open(path: &Path) -> Result<(File, FileInfo)> {
    // Asked first, because merely opening a FIFO disturbs whoever waits at its other end.
    require_file(path, &fs::metadata(path).at(path)?)?;
    let file =
        OpenOptions::new().read(true).custom_flags(sys::OPEN_CAREFULLY).open(path).at(path)?;
    let metadata = file.metadata().at(path)?;
    require_file(path, &metadata)?;
    Ok((file, info(path, &metadata, None)))
}

pub fn content(call: &Call, path: &Path, offset: u64, length: Option<u64>) -> Result<()> {
    let (mut file, info) = open(path)?;
    let size = info.size;
    call.hold_back(Output::Files { files: vec![info] })?;
    // A file that keeps growing must not keep the call going.
    let length = size.saturating_sub(offset).min(length.unwrap_or(u64::MAX));
    file.seek(SeekFrom::Start(offset.min(size))).at(path)?;
    if (1..=CHUNK as u64).contains(&length) {
        let mut bytes = Vec::with_capacity(length as usize);
        file.take(length).read_to_end(&mut bytes).at(path)?;
        return call.hold_back(Output::Data { bytes });
    }
    send_bytes(call, file.take(length), path)
}

pub fn send_bytes(call: &Call, mut rest: Take<File>, path: &Path) -> Result<()> {
    while rest.limit() > 0 {
        let mut bytes = Vec::with_capacity(CHUNK.min(rest.limit() as usize));
        if (&mut rest).take(CHUNK as u64).read_to_end(&mut bytes).at(path)? == 0 {
            break;
        }
        call.send(Output::Data { bytes })?;
    }
    Ok(())
}

pub fn require_file(path: &Path, metadata: &Metadata) -> Result<()> {
    if !metadata.is_file() {
        let what = if metadata.is_dir() { "a directory" } else { "not a regular file" };
        return Err(Fault::new(FaultKind::WrongKind, format!("{path:?} is {what}")));
    }
    // These calls run inside the guest, where /proc would open the guest's own memory.
    if metadata.dev() == fs::metadata("/proc").context("/proc")?.dev() {
        return Err(Fault::new(
            FaultKind::PermissionDenied,
            format!("{path:?} is in /proc; use a command for it"),
        ));
    }
    Ok(())
}

pub fn describe(path: &Path) -> Result<FileInfo> {
    let metadata = fs::symlink_metadata(path).at(path)?;
    let target = metadata.is_symlink().then(|| fs::read_link(path)).transpose().at(path)?;
    Ok(info(path, &metadata, target.map(|target| target.into_os_string().into_vec())))
}

pub fn list(call: &Call, path: &Path) -> Result<()> {
    let entries = fs::read_dir(path).at(path)?.map(|entry| entry.map(|entry| entry.file_name()));
    let mut names = entries.collect::<Result<Vec<_>, _>>().at(path)?;
    names.sort_unstable();
    for names in names.chunks(ENTRIES_PER_MESSAGE) {
        let mut files = Vec::new();
        for name in names {
            match describe(&path.join(name)) {
                Err(fault) if fault.kind == FaultKind::NotFound => {}
                described => files.push(described?),
            }
        }
        call.send(Output::Files { files })?;
    }
    Ok(())
}

fn info(path: &Path, metadata: &Metadata, target: Option<Vec<u8>>) -> FileInfo {
    let kind = match metadata.file_type() {
        kind if kind.is_file() => FileKind::File,
        kind if kind.is_dir() => FileKind::Directory,
        kind if kind.is_symlink() => FileKind::Symlink,
        kind if kind.is_fifo() => FileKind::Fifo,
        _ => FileKind::Other,
    };
    FileInfo {
        name: path.file_name().unwrap_or_default().as_bytes().to_vec(),
        kind,
        size: metadata.len(),
        mode: metadata.mode() & 0o7777,
        uid: metadata.uid(),
        gid: metadata.gid(),
        modified: Time { seconds: metadata.mtime(), nanos: metadata.mtime_nsec() as u32 },
        target,
        shared_inode: (metadata.is_file() && metadata.nlink() > 1)
            .then(|| (metadata.dev(), metadata.ino())),
    }
}

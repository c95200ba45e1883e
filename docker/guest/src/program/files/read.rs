//! Reads and describes one file, or one directory.

use std::ffi::OsString;
use std::fs::{self, File, Metadata, OpenOptions};
use std::io::{Read, Seek, SeekFrom, Take};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::OnceLock;

use crate::program::call::Call;
use crate::program::fault::{Context, Result};
use crate::program::sys;
use crate::protocol::{CHUNK, Fault, FaultKind, FileInfo, Output};

/// Few enough to fit in a frame even if each is a symlink with the longest target.
pub const ENTRIES_PER_MESSAGE: usize = 200;

pub fn open(path: &Path) -> Result<(File, FileInfo)> {
    // Asked first, because merely opening a FIFO disturbs whoever waits at its other end.
    require_file(path, &fs::metadata(path).at(path)?)?;
    let file =
        OpenOptions::new().read(true).custom_flags(sys::OPEN_CAREFULLY).open(path).at(path)?;
    let metadata = file.metadata().at(path)?;
    require_file(path, &metadata)?;
    Ok((file, FileInfo::of(path, &metadata).at(path)?))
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
    if metadata.dev() == proc_device()? {
        return Err(Fault::new(
            FaultKind::PermissionDenied,
            format!("{path:?} is in /proc; use a command for it"),
        ));
    }
    Ok(())
}

/// Nothing in a sandbox can mount another.
fn proc_device() -> Result<u64> {
    static DEVICE: OnceLock<u64> = OnceLock::new();
    if let Some(device) = DEVICE.get() {
        return Ok(*device);
    }
    fs::metadata("/proc").map(|proc| *DEVICE.get_or_init(|| proc.dev())).context("/proc")
}

pub fn describe(path: &Path) -> Result<FileInfo> {
    fs::symlink_metadata(path).and_then(|metadata| FileInfo::of(path, &metadata)).at(path)
}

pub fn sorted_names(path: &Path) -> Result<Vec<OsString>> {
    let entries = fs::read_dir(path).at(path)?.map(|entry| entry.map(|entry| entry.file_name()));
    let mut names = entries.collect::<Result<Vec<_>, _>>().at(path)?;
    names.sort_unstable();
    Ok(names)
}

pub fn list(call: &Call, path: &Path) -> Result<()> {
    for names in sorted_names(path)?.chunks(ENTRIES_PER_MESSAGE) {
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

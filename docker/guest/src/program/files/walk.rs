//! Goes through many files in one call, for the host to match patterns against.

use std::ffi::OsStr;
use std::fs;
use std::io::Read;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use super::read;
use crate::program::call::Call;
use crate::program::fault::{Context, Result};
use crate::protocol::{CHUNK, Fault, FaultKind, FileInfo, FileKind, Output};

/// Few enough to fit in a frame even if each has the longest path.
const ENTRIES_PER_MESSAGE: usize = 200;
const KERNELS: [&str; 3] = ["/proc", "/sys", "/dev"];

/// What has gone meanwhile, or is not the user's to read, is passed over.
fn if_readable<T>(result: Result<T>) -> Result<Option<T>> {
    use FaultKind::*;
    match result {
        Err(fault) if matches!(fault.kind, NotFound | PermissionDenied | WrongKind | Invalid) => {
            Ok(None)
        }
        other => other.map(Some),
    }
}

/// In reverse order of name, so that a stack gives them in order.
fn children(root: &Path, relative: &Path) -> Result<Vec<PathBuf>> {
    let folder = root.join(relative);
    let entries = fs::read_dir(&folder).at(&folder)?;
    let paths = entries.map(|entry| entry.map(|entry| relative.join(entry.file_name())));
    let mut paths = paths.collect::<Result<Vec<_>, _>>().at(&folder)?;
    paths.sort_unstable_by(|a, b| b.as_os_str().cmp(a.as_os_str()));
    Ok(paths)
}

pub fn entries(call: &Call, root: &Path, depth: u32, skip: &[Vec<u8>]) -> Result<()> {
    let (mut pending, mut files) = (children(root, Path::new(""))?, Vec::new());
    while let Some(relative) = pending.pop() {
        let path = root.join(&relative);
        let Some(file) = if_readable(read::describe(&path))? else { continue };
        if file.kind == FileKind::Directory
            && relative.iter().count() < depth as usize
            && !skip.contains(&file.name)
            && !KERNELS.iter().any(|kernels| path == Path::new(kernels))
        {
            pending.extend(if_readable(children(root, &relative))?.into_iter().flatten());
        }
        files.push(FileInfo { name: relative.into_os_string().into_vec(), target: None, ..file });
        if files.len() == ENTRIES_PER_MESSAGE {
            call.send(Output::Files { files: std::mem::take(&mut files) })?;
        }
    }
    call.send(Output::Files { files })
}

/// Names the first few files and directories under `root` that the user cannot read.
pub fn check_readable(call: &Call, root: &Path) -> Result<()> {
    const NAMED: usize = 10;
    let (mut pending, mut named, mut count) = (children(root, Path::new(""))?, Vec::new(), 0);
    while let Some(relative) = pending.pop() {
        call.check()?;
        let path: PathBuf = root.join(&relative).components().collect();
        let tried = read::describe(&path).and_then(|file| match file.kind {
            FileKind::Directory => children(root, &relative).map(|found| pending.extend(found)),
            FileKind::File => read::open(&path).map(drop),
            _ => Ok(()),
        });
        match tried {
            Err(fault) if fault.kind == FaultKind::PermissionDenied => {
                count += 1;
                named.extend((count <= NAMED).then(|| format!("{path:?}")));
            }
            Err(fault) if fault.kind == FaultKind::NotFound => {}
            tried => tried?,
        }
    }
    if count == 0 {
        return Ok(());
    }
    let more = if count > NAMED { format!(" and {} more", count - NAMED) } else { String::new() };
    let message = format!("the sandbox's user may not read {}{more}", named.join(", "));
    Err(Fault::new(FaultKind::PermissionDenied, message))
}

pub fn texts(call: &Call, paths: Vec<Vec<u8>>, absolute: impl Fn(&[u8]) -> PathBuf) -> Result<()> {
    for name in paths {
        let path = absolute(&name);
        let Some((mut file, info)) = if_readable(read::open(&path))? else { continue };
        let mut bytes = Vec::new();
        (&mut file).take(CHUNK as u64).read_to_end(&mut bytes).at(&path)?;
        if !bytes.contains(&0) {
            let rest = info.size.saturating_sub(bytes.len() as u64);
            call.send(Output::Files { files: vec![FileInfo { name: name.clone(), ..info }] })?;
            call.send(Output::Data { bytes })?;
            read::send_bytes(call, file.take(rest), Path::new(OsStr::from_bytes(&name)))?;
        }
    }
    Ok(())
}

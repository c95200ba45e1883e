//! Goes through many files in one call: to list them, to search them, or to send them as a tree.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::{Read, Seek};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use super::paths::under;
use super::read::{self, ENTRIES_PER_MESSAGE};
use crate::program::call::Call;
use crate::program::fault::{Context, Result};
use crate::program::sys;
use crate::protocol::{Batch, CHUNK, Fault, FaultKind, FileInfo, FileKind, Output, blocks_of};

const KERNEL_FILESYSTEMS: [&str; 3] = ["/proc", "/sys", "/dev"];

/// The most files whose other hard links a pack looks for.
const MAX_LINKED: usize = 1_000_000;

/// Visits `root` and all under it, depth first and in order of name, following no symlink. Entries
/// are named by their relative paths, and `visit` says whether to enter a directory. `failed` gets
/// each entry's error, and decides whether the walk goes on.
pub fn walk(
    call: Option<&Call>,
    root: &Path,
    mut visit: impl FnMut(&Path, FileInfo) -> Result<bool>,
    mut failed: impl FnMut(&Path, Fault) -> Result<()>,
) -> Result<()> {
    let mut pending = vec![PathBuf::new()];
    while let Some(relative) = pending.pop() {
        call.map_or(Ok(()), Call::check)?;
        let name = relative.clone().into_os_string().into_vec();
        let path = under(root, &name);
        let visited = read::describe(&path).and_then(|file| {
            let is_directory = file.kind == FileKind::Directory;
            if visit(&path, FileInfo { name, ..file })? && is_directory {
                pending.extend(
                    read::sorted_names(&path)?.iter().rev().map(|name| relative.join(name)),
                );
            }
            Ok(())
        });
        visited.or_else(|fault| failed(&path, fault))?;
    }
    Ok(())
}

/// Whether the entry has gone meanwhile, or is nothing that the user can read.
fn is_unreadable(fault: &Fault) -> bool {
    use FaultKind::*;
    matches!(fault.kind, NotFound | PermissionDenied | WrongKind | Invalid)
}

/// Gives `send` what is under `root`, a message at a time. Entries that cannot be read are left out.
pub fn entries(
    call: &Call,
    root: &Path,
    depth: u32,
    skip: &[Vec<u8>],
    send: impl Fn(Vec<FileInfo>) -> Result<()>,
) -> Result<()> {
    let skipped = skip.iter().map(|name| OsStr::from_bytes(name));
    let skipped: Vec<_> = skipped.chain(KERNEL_FILESYSTEMS.map(OsStr::new)).collect();
    let (mut files, mut bytes) = (Vec::new(), 0);
    let visit = |path: &Path, file: FileInfo| {
        if file.name.is_empty() {
            return Ok(true);
        }
        let enters = file.kind == FileKind::Directory
            && file.name.split(|byte| *byte == b'/').count() < depth as usize
            && !skipped.iter().any(|skipped| path.ends_with(skipped));
        bytes += file.name.len() + file.target.as_ref().map_or(0, Vec::len);
        files.push(file);
        if files.len() == ENTRIES_PER_MESSAGE || bytes > CHUNK {
            bytes = 0;
            send(std::mem::take(&mut files))?;
        }
        Ok(enters)
    };
    let failed = |path: &Path, fault| match path != root && is_unreadable(&fault) {
        true => Ok(()),
        false => Err(fault),
    };
    // The final slash follows a symlink, and fails for anything but a directory.
    walk(Some(call), &root.join(""), visit, failed)?;
    send(files)
}

/// Serves `Pack`.
pub fn pack(call: &Call, root: &Path, skip_unreadable: bool) -> Result<()> {
    let root = root.join("");
    read::describe(&root)?;
    if !skip_unreadable {
        check_readable(call, &root)?;
    }
    let (mut batch, mut first_names) = (Batch::default(), HashMap::new());
    let mut send =
        |item| batch.push(item).map_or(Ok(()), |items| call.send(Output::Items { items }));
    let visit = |path: &Path, info: FileInfo| {
        let link = info.shared_inode.and_then(|inode| first_names.get(&inode).cloned());
        if info.kind != FileKind::File || link.is_some() {
            return info.into_item(link).map_or(Ok(()), &mut send).map(|()| true);
        }
        let (file, opened) = read::open(path)?;
        if let Some(inode) = opened.shared_inode.filter(|_| first_names.len() < MAX_LINKED) {
            first_names.insert(inode, info.name.clone());
        }
        let mut blocks = blocks_of(file.take(opened.size));
        FileInfo { name: info.name, ..opened }.into_item(None).map_or(Ok(()), &mut send)?;
        blocks.try_for_each(|block| send(block.at(path)?)).map(|()| true)
    };
    walk(Some(call), &root, visit, |_, fault| match fault.kind {
        // A running program may have removed a file since it was listed.
        FaultKind::NotFound => Ok(()),
        FaultKind::PermissionDenied if skip_unreadable => Ok(()),
        _ => Err(fault),
    })?;
    call.send(Output::Items { items: batch.finish() })
}

/// Fails with the first few files and directories under `root` that the user cannot read.
fn check_readable(call: &Call, root: &Path) -> Result<()> {
    const NAMED: usize = 10;
    let (mut named, mut count) = (Vec::new(), 0);
    let visit = |path: &Path, file: FileInfo| match file.kind {
        FileKind::File => read::open(path).map(|_| true),
        _ => Ok(true),
    };
    walk(Some(call), root, visit, |path, fault| match fault.kind {
        FaultKind::PermissionDenied => {
            count += 1;
            named.extend(
                (count <= NAMED).then(|| format!("{:?}", PathBuf::from_iter(path.components()))),
            );
            Ok(())
        }
        FaultKind::NotFound => Ok(()),
        _ => Err(fault),
    })?;
    if count == 0 {
        return Ok(());
    }
    let more = if count > NAMED { format!(" and {} more", count - NAMED) } else { String::new() };
    let message = format!("the sandbox's user may not read {}{more}", named.join(", "));
    Err(Fault::new(FaultKind::PermissionDenied, message))
}

/// Serves `ReadTexts`. A file with a NUL in its first chunk is taken for binary.
pub fn texts(
    call: &Call,
    paths: Vec<Vec<u8>>,
    needles: &[Vec<u8>],
    absolute: impl Fn(&[u8]) -> PathBuf,
) -> Result<()> {
    let mut buffer = Vec::with_capacity(2 * CHUNK);
    for name in paths {
        let path = absolute(&name);
        let (mut file, info) = match read::open(&path) {
            Err(fault) if is_unreadable(&fault) => continue,
            opened => opened?,
        };
        if is_worth_sending(call, (&file).take(info.size), &path, needles, &mut buffer)? {
            file.rewind().at(&path)?;
            let content = file.take(info.size);
            call.hold_back(Output::Files { files: vec![FileInfo { name, ..info }] })?;
            read::send_bytes(call, content, &path)?;
        }
    }
    Ok(())
}

fn is_worth_sending(
    call: &Call,
    mut content: impl Read,
    path: &Path,
    needles: &[Vec<u8>],
    buffer: &mut Vec<u8>,
) -> Result<bool> {
    let overlap = needles.iter().map(Vec::len).max().unwrap_or(0);
    let mut add_chunk = |buffer: &mut Vec<u8>| {
        call.check()?;
        Ok::<_, Fault>((&mut content).take(CHUNK as u64).read_to_end(buffer).at(path)? > 0)
    };
    buffer.clear();
    if !add_chunk(buffer)? || buffer.contains(&0) {
        return Ok(false);
    }
    while !needles.is_empty() && needles.iter().all(|it| sys::find(buffer, it).is_none()) {
        buffer.drain(..buffer.len().saturating_sub(overlap));
        if !add_chunk(buffer)? {
            return Ok(false);
        }
    }
    Ok(true)
}

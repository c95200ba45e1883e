//! The files that processes have open or mapped, and so can change with no sign of it for now.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::table::{numbered, processes, unless_gone};
use crate::program::fault::{Context, Result};
use crate::program::{coverage, sys};

/// It writes to files that its process no longer shows.
const RING: &[u8] = b"anon_inode:[io_uring]";

/// How the kernel names memory that is in no folder.
const ANONYMOUS: [&[u8]; 4] = [b"/memfd:", b"/SYSV", b"/[aio]", b"/anon_hugepage"];

#[derive(Default)]
pub struct InUse {
    /// The files that are mapped shared and writable, which can change without their times changing.
    /// Only their numbers, because an overlay reports another device here than it does to `stat`.
    pub inodes: HashSet<u64>,
    /// Whether some process hides its mappings, so that any file may be among those.
    pub is_partial: bool,
    /// Every file that is open or mapped.
    pub paths: BTreeSet<PathBuf>,
    /// Those of them that were opened under a name which has gone, and may have another.
    pub unnamed: BTreeSet<PathBuf>,
    /// Whether there may be more than `paths` has.
    pub has_unknown: bool,
}

/// Without SYS_PTRACE, which a namespace may forbid, only a process's own user can look into it, and
/// not always. `None` means that it is hidden.
fn look_into<T: Default>(path: &str, look: impl Fn() -> io::Result<T>) -> Result<Option<T>> {
    let is_hidden = |error: &io::Error| {
        error.kind() == io::ErrorKind::PermissionDenied && !coverage::is_gvisor()
    };
    let as_its_user = || {
        let owner = fs::metadata(path)?;
        let seen = sys::use_file_identity(owner.uid(), owner.gid(), &[]).and_then(|()| look());
        sys::use_file_identity(0, 0, &[]).and(seen)
    };
    let seen = look().or_else(|error| if is_hidden(&error) { as_its_user() } else { Err(error) });
    match unless_gone(seen) {
        Err(error) if is_hidden(&error) => Ok(None),
        seen => seen.map(Some).context(path),
    }
}

/// `with_open` adds the files that are open to those that are mapped.
pub fn files_in_use(with_open: bool) -> Result<InUse> {
    let mut in_use = InUse::default();
    for process in processes()? {
        let (mut has_maps, mut tables) = (false, HashSet::new());
        for thread in numbered(&format!("/proc/{}/task", process.pid))? {
            let folder = format!("/proc/{}/task/{thread}", process.pid);
            // Threads share their mappings, but one that has exited shows none.
            if !has_maps {
                let path = format!("{folder}/maps");
                let maps = look_into(&path, || fs::read(&path))?;
                in_use.is_partial |= maps.is_none();
                has_maps = maps.as_ref().is_none_or(|maps| !maps.is_empty());
                maps.iter()
                    .flat_map(|maps| maps.split(|byte| *byte == b'\n'))
                    .for_each(|line| in_use.add_mapping(line));
            }
            // Nearly always they share their descriptors too.
            if with_open {
                match numbered(&format!("{folder}/fd")) {
                    Ok(table) if tables.contains(&table) => {}
                    Ok(table) => {
                        table.iter().for_each(|fd| in_use.add_descriptor(&folder, *fd));
                        tables.insert(table);
                    }
                    Err(_) => in_use.has_unknown = true,
                }
            }
        }
    }
    in_use.has_unknown |= in_use.is_partial;
    Ok(in_use)
}

impl InUse {
    fn add_mapping(&mut self, line: &[u8]) {
        let mut fields = line.splitn(6, |byte| *byte == b' ');
        let (Some(access), Some(inode), Some(name)) = (fields.nth(1), fields.nth(2), fields.next())
        else {
            return;
        };
        let name = name.trim_ascii_start();
        let (path, is_writable) =
            (Path::new(OsStr::from_bytes(name)), matches!(access, [_, b'w', _, b's']));
        if is_writable {
            self.inodes
                .extend(str::from_utf8(inode).ok().and_then(|inode| inode.parse::<u64>().ok()));
        }
        self.has_unknown |= name == RING;
        if !path.is_absolute() || (!is_writable && self.paths.contains(path)) {
            return;
        }
        match fs::symlink_metadata(path) {
            // Before Linux 6.8, an overlay gives another inode here too.
            Ok(file) => self.inodes.extend(is_writable.then(|| file.ino())),
            Err(_) if ANONYMOUS.iter().any(|start| name.starts_with(start)) => return,
            Err(_) => drop(self.unnamed.insert(path.to_owned())),
        }
        self.paths.insert(path.to_owned());
    }

    fn add_descriptor(&mut self, folder: &str, fd: i32) {
        let link = format!("{folder}/fd/{fd}");
        let look = || {
            let (path, file) = (fs::read_link(&link)?, fs::metadata(&link)?);
            let is_socket = path.as_os_str().as_bytes().starts_with(b"socket:");
            let info = if is_socket {
                fs::read_to_string(format!("{folder}/fdinfo/{fd}"))?
            } else {
                String::new()
            };
            Ok(Some((path, file, info)))
        };
        let (path, file, info) = match look_into(&link, look) {
            Ok(Some(Some(seen))) => seen,
            Ok(Some(None)) => return,
            Ok(None) | Err(_) => return self.has_unknown = true,
        };
        // A descriptor that is on its way through a socket is in no process's table.
        let in_flight = info
            .lines()
            .filter_map(|line| line.strip_prefix("scm_fds:"))
            .any(|count| count.trim() != "0");
        self.has_unknown |= in_flight || path.as_os_str().as_bytes() == RING;
        if path.is_absolute() && !file.is_dir() && file.nlink() > 0 {
            if fs::symlink_metadata(&path).ok().is_none_or(|named| named.ino() != file.ino()) {
                self.unnamed.insert(path.clone());
            }
            self.paths.insert(path);
        }
    }
}

//! Clears what a used container has, and a new one would not, in the places that no snapshot covers.

use std::path::Path;
use std::sync::LazyLock;
use std::{fs, io};

use super::image;
use super::restore::remove_all;
use crate::program::coverage::{Coverage, RootKind};
use crate::program::fault::{Context, Result};
use crate::program::sys::{Dir, Stat, c_path};
use crate::program::{Guest, process};
use crate::protocol::{Fault, FaultKind, FileKind, Time};

/// Folders in memory, which a new container has empty.
const IN_MEMORY: [&str; 2] = ["/dev/shm", "/dev/mqueue"];

/// What the engine makes at each start, and nothing here could put back.
const ENGINES_OWN: [&str; 4] = ["/dev", "/etc/hostname", "/etc/hosts", "/etc/resolv.conf"];

/// Not their ctimes, which `docker cp` changes.
fn engines_own() -> [Option<Stat>; 4] {
    let stat = |path| Some(Stat { changed: Time::default(), ..find(Path::new(path))?.2 });
    ENGINES_OWN.map(stat)
}

/// To be forced before anything has run.
pub static AT_BOOT: LazyLock<[Option<Stat>; 4]> = LazyLock::new(engines_own);

pub fn unfit(why: impl std::fmt::Display) -> Fault {
    Fault::new(FaultKind::Other, format!("the container cannot be made as good as new: {why}"))
}

fn find(path: &Path) -> Option<(Dir, std::ffi::CString, Stat)> {
    let (parent, name) = (Dir::reach(path.parent()?).ok()?, c_path(path.file_name()?).ok()?);
    let stat = parent.stat_uncached(&name).ok()?;
    Some((parent, name, stat))
}

fn exists_mark(path: &Path) -> u64 {
    image::fingerprint(path, b"", &Stat::default())
}

fn empty_mark(path: &Path, &Stat { mode, uid, gid, .. }: &Stat) -> u64 {
    image::fingerprint(path, b"", &Stat { mode, uid, gid, ..Stat::default() })
}

/// Fingerprints that say what a new container has at each excluded path.
pub fn describe_excluded(coverage: &Coverage) -> Vec<u64> {
    let mut marks = Vec::new();
    for path in &coverage.excluded {
        let Some((parent, name, stat)) = find(path) else { continue };
        let is_empty =
            parent.child(&name).and_then(|dir| dir.names()).is_ok_and(|it| it.is_empty());
        marks.extend(
            [exists_mark(path)].into_iter().chain(is_empty.then(|| empty_mark(path, &stat))),
        );
    }
    marks
}

fn empty(dir: &Dir) -> io::Result<()> {
    dir.names()?.iter().try_for_each(|name| remove_all(dir, name))
}

pub fn clear(guest: &Guest, coverage: &Coverage) -> Result<()> {
    let has_entries = |kind| {
        fs::read_to_string(format!("/proc/sysvipc/{kind}")).is_ok_and(|it| it.lines().count() > 1)
    };
    if process::anything_runs()? || ["shm", "sem", "msg"].into_iter().any(has_entries) {
        return Err(unfit("it has a process, or something that one shares"));
    } else if engines_own() != *AT_BOOT {
        return Err(unfit("one of the engine's own files has changed"));
    }
    guest.background.forget_all();
    // The mount table shows the host's own /dev/shm just as it does the sandbox's.
    let real = |path: &String| fs::canonicalize(path).unwrap_or_else(|_| path.into());
    let mounts = Vec::from_iter(guest.setup().mounts.iter().map(real));
    for path in IN_MEMORY.map(Path::new) {
        if mounts.iter().any(|mount| mount != path && mount.starts_with(path)) {
            return Err(unfit(format_args!("{path:?} has a mount in it")));
        } else if path.exists() && !mounts.iter().any(|mount| path.starts_with(mount)) {
            Dir::reach(path).and_then(|dir| empty(&dir)).at(path)?;
        }
    }
    let mut own = coverage.excluded.iter().filter(|path| !coverage.is_foreign(path));
    own.try_for_each(|path| clear_excluded(guest, coverage, path))
}

fn clear_excluded(guest: &Guest, coverage: &Coverage, path: &Path) -> Result<()> {
    let (image, changed) =
        (guest.image.listing()?, || unfit(format_args!("{path:?} is not as the image has it")));
    let is_listed = |fingerprint| image.binary_search(&fingerprint).is_ok();
    let Some((parent, name, stat)) = find(path) else {
        return if is_listed(exists_mark(path)) { Err(changed()) } else { Ok(()) };
    };
    let is_untouched = || {
        let made = guest.setup().prune_before.filter(|_| coverage.root != RootKind::Other);
        let is_old = made.is_some_and(|made| stat.changed < Time::from_nanos(made.into()));
        let above = path.parent().unwrap_or(path);
        (is_old || stat.kind() != FileKind::Directory)
            && is_listed(image::fingerprint(above, name.to_bytes(), &stat))
    };
    if coverage.mounts().any(|mount| mount.starts_with(path)) {
        Err(unfit(format_args!("{path:?} has a mount in it")))
    } else if !is_listed(exists_mark(path)) {
        let modified = parent.stat(c".").at(path)?.modified;
        remove_all(&parent, &name).and_then(|()| parent.set_modified(c".", modified)).at(path)
    } else if is_untouched() {
        Ok(())
    } else if is_listed(empty_mark(path, &stat)) {
        parent.child(&name).and_then(|dir| empty(&dir)).at(path)
    } else {
        Err(changed())
    }
}

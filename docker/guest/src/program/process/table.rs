//! What `/proc` says about the sandbox's processes.

use std::collections::{HashMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::{fs, io};

use crate::program::fault::{Context, Result};
use crate::program::{borrowed, connector, coverage, sys};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Process {
    pub pid: i32,
    pub parent: i32,
    pub group: i32,
    pub session: i32,
    /// The child hold that its name says it supervises a command of.
    pub child: Option<u32>,
    state: u8,
    pub threads: u32,
}

impl Process {
    fn parse(stat: &[u8]) -> Option<Self> {
        // The name, in brackets, may itself hold brackets and spaces.
        let name_end = stat.iter().rposition(|byte| *byte == b')')?;
        let pid = str::from_utf8(stat.split(|byte| *byte == b' ').next()?).ok()?.parse().ok()?;
        let fields: Vec<&str> =
            str::from_utf8(&stat[name_end + 1..]).ok()?.split_whitespace().take(18).collect();
        Some(Self {
            pid,
            child: super::children::child_named(
                stat[..name_end].splitn(2, |byte| *byte == b'(').nth(1)?,
            ),
            state: *fields.first()?.as_bytes().first()?,
            parent: fields.get(1)?.parse().ok()?,
            group: fields.get(2)?.parse().ok()?,
            session: fields.get(3)?.parse().ok()?,
            threads: fields.get(17)?.parse().ok()?,
        })
    }

    /// A process whose first thread has exited shows as a zombie while the others run on.
    fn is_alive(&self) -> bool {
        !matches!(self.state, b'Z' | b'X') || self.threads > 1
    }

    /// Whether none of its threads can run.
    pub fn is_stopped(&self) -> Result<bool> {
        let still = |state| matches!(state, b'T' | b't' | b'Z' | b'X');
        if self.threads <= 1 || !still(self.state) {
            return Ok(still(self.state));
        }
        for thread in numbered(&format!("/proc/{}/task", self.pid))? {
            let stat = read(&format!("/proc/{}/task/{thread}/stat", self.pid))?;
            if Self::parse(&stat).is_some_and(|thread| !still(thread.state)) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// Every live process but the guest and its connector. In a borrowed container, only the guest's descendants.
pub fn processes() -> Result<Vec<Process>> {
    let mut all = Vec::new();
    for pid in all_ids()? {
        all.extend(Process::parse(&read(&format!("/proc/{pid}/stat"))?).filter(Process::is_alive));
    }
    if borrowed::is_borrowed() {
        let own = families(&all, |process| process.parent as u32 == std::process::id());
        // What has become another user, as through sudo, is beyond its reach.
        all.retain(|process| own.contains(&process.pid) && sys::signal(process.pid, 0).is_ok());
    }
    Ok(all)
}

fn outsider(pid: i32) -> Option<Process> {
    let process = Process::parse(&read(&format!("/proc/{pid}/stat")).ok()?)?;
    (pid > 1 && process.parent == 0).then_some(process)
}

pub fn was_started_from_outside(pid: i32) -> bool {
    outsider(pid).is_some()
}

/// Whether it has ended, and only the engine can reap it. Podman does not while its output is unread.
pub fn awaits_the_engine(pid: i32) -> bool {
    outsider(pid).is_some_and(|process| !process.is_alive())
}

/// The id of every process but the guest and its connector, zombies included.
pub fn all_ids() -> Result<Vec<i32>> {
    let mut ids = numbered("/proc")?;
    ids.retain(|pid| *pid != 1 && !connector::is_current(*pid));
    Ok(ids)
}

pub fn anything_runs() -> Result<bool> {
    Ok(!processes()?.is_empty())
}

/// The ids of the processes that `is_root` picks, and of all their descendants.
pub fn families(all: &[Process], is_root: impl Fn(&Process) -> bool) -> HashSet<i32> {
    parents_first(all, is_root).into_iter().collect()
}

/// The same, with each process ahead of its children.
pub fn parents_first(all: &[Process], is_root: impl Fn(&Process) -> bool) -> Vec<i32> {
    let mut children: HashMap<i32, Vec<i32>> = HashMap::new();
    all.iter().for_each(|process| children.entry(process.parent).or_default().push(process.pid));
    let mut pending: Vec<i32> =
        all.iter().filter(|process| is_root(process)).map(|process| process.pid).collect();
    let mut members = Vec::new();
    while let Some(pid) = pending.pop() {
        members.push(pid);
        pending.extend(children.remove(&pid).unwrap_or_default());
    }
    members
}

pub fn inodes_open_for_writing() -> Result<HashSet<u64>> {
    const ACCESS_MODE: u32 = 3;
    let mut inodes = HashSet::new();
    for Process { pid, .. } in processes()? {
        for fd in numbered(&format!("/proc/{pid}/fd"))? {
            let info = fs::read_to_string(format!("/proc/{pid}/fdinfo/{fd}")).unwrap_or_default();
            let flags = info
                .lines()
                .find_map(|line| u32::from_str_radix(line.strip_prefix("flags:")?.trim(), 8).ok());
            if flags.is_none_or(|flags| flags & ACCESS_MODE != 0) {
                let file =
                    fs::metadata(format!("/proc/{pid}/fd/{fd}")).ok().filter(fs::Metadata::is_file);
                inodes.extend(file.map(|file| file.ino()));
            }
        }
    }
    Ok(inodes)
}

/// The space taken by files that have no name left but are still open.
pub fn deleted_but_open_bytes() -> Result<u64> {
    let mut sizes = HashMap::new();
    for process in processes()? {
        for fd in numbered(&format!("/proc/{}/fd", process.pid))? {
            let link = format!("/proc/{}/fd/{fd}", process.pid);
            // On a volume, gVisor goes on counting a name that is gone.
            let is_gone = || {
                coverage::is_gvisor()
                    && fs::read_link(&link)
                        .is_ok_and(|path| path.to_string_lossy().ends_with(" (deleted)"))
            };
            if let Ok(file) = fs::metadata(&link)
                && (file.nlink() == 0 || is_gone())
            {
                sizes.insert((file.dev(), file.ino()), file.blocks() * 512);
            }
        }
    }
    Ok(sizes.values().sum())
}

pub(super) fn numbered(directory: &str) -> Result<Vec<i32>> {
    let list = || -> io::Result<Vec<i32>> {
        let mut numbers = Vec::new();
        for entry in fs::read_dir(directory)? {
            numbers.extend(entry?.file_name().to_str().and_then(|name| name.parse::<i32>().ok()));
        }
        Ok(numbers)
    };
    unless_gone(list()).context(directory)
}

fn read(path: &str) -> Result<Vec<u8>> {
    unless_gone(fs::read(path)).context(path)
}

/// A process may end between being listed and being read.
pub(super) fn unless_gone<T: Default>(result: io::Result<T>) -> io::Result<T> {
    const ESRCH: i32 = 3;
    match result {
        Err(error)
            if error.kind() == io::ErrorKind::NotFound || error.raw_os_error() == Some(ESRCH) =>
        {
            Ok(T::default())
        }
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_pose_as_a_zombie() {
        let stat = b"42 (a) Z 1 \xff) S 7 8 9 0 -1 0 0 0 0 0 0 0 0 0 20 0 3 0 1";
        let expected = Process {
            pid: 42,
            parent: 7,
            group: 8,
            session: 9,
            child: None,
            state: b'S',
            threads: 3,
        };
        assert_eq!(Process::parse(stat), Some(expected));
    }
}

//! Reports the changes in a folder as they happen.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::ErrorKind;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io};

use super::temporary_prefix;
use crate::program::call::Call;
use crate::program::fault::{Context, Result};
use crate::program::quota;
use crate::program::sys::{Dir, Event, Inotify, Interest, c_path, events};
use crate::program::users::User;
use crate::protocol::{Change, ChangeKind, Fault, FaultKind, Output, Setup};

/// How many changes one message has at most.
const BATCH: usize = 32;

/// How many bytes of events may wait. Linux has a limit of about this, and gVisor has none.
const MAX_BACKLOG: usize = 4 << 20;
/// How often they are counted, which takes longer the more there are.
const BACKLOG_POLL: Duration = Duration::from_millis(100);

struct Watch<'a> {
    call: &'a Call,
    inotify: Inotify,
    top: PathBuf,
    recursive: bool,
    /// Relative to the top, by their watches.
    folders: HashMap<i32, PathBuf>,
    temporary_prefix: String,
    pending: Vec<Change>,
    /// Whether the file that is created next has its content already, as when an upload has left its
    /// temporary name.
    is_next_filled: bool,
    has_lost_events: bool,
    backlog_counted: Instant,
}

fn exhausted(error: io::Error) -> Fault {
    let advice = "watch fewer folders, or raise the host's fs.inotify.max_user_watches and max_user_instances";
    Fault::new(FaultKind::Exhausted, format!("cannot watch more files: {error}; {advice}"))
}

pub fn serve(call: &Call, setup: &Setup, user: &User, path: &Path, recursive: bool) -> Result<()> {
    let inotify = quota::new_inotify(setup).map_err(exhausted)?;
    user.assume()?;
    let top = fs::canonicalize(path).at(path)?;
    let (folders, pending, temporary_prefix) =
        (HashMap::new(), Vec::new(), temporary_prefix(setup));
    let mut watch = Watch {
        call,
        inotify,
        top,
        recursive,
        folders,
        temporary_prefix,
        pending,
        is_next_filled: false,
        has_lost_events: false,
        backlog_counted: Instant::now(),
    };
    let own = watch.add_one(Path::new(""))?;
    watch.add(PathBuf::new(), false)?;
    call.send(Output::Connected)?;
    let mut is_asked = false;
    loop {
        call.check()?;
        if std::mem::take(&mut watch.has_lost_events) {
            // Before the report, so that a listener who then looks for itself misses nothing.
            if !watch.start_over(own)? {
                return watch.end();
            }
            watch.report(PathBuf::new(), ChangeKind::Overflow, true)?;
            watch.flush()?;
            continue;
        }
        is_asked |= call.try_receive().is_some();
        let Some(all) = watch.inotify.read().at(path)? else {
            if std::mem::take(&mut is_asked) {
                call.send(Output::Connected)?;
            }
            call.wait([Some(Interest::Read(watch.inotify.fd())), None, None, None], None)?;
            continue;
        };
        for event in all {
            if event.watch == own && event.is(events::IGNORED | events::MOVE_SELF) {
                return watch.end();
            }
            watch.note(&event)?;
        }
        watch.flush()?;
    }
}

fn kind_of(event: &Event) -> Option<ChangeKind> {
    let kinds = [
        (events::CREATE | events::MOVED_TO, ChangeKind::Created),
        (events::MODIFY, ChangeKind::Modified),
        (events::ATTRIB, ChangeKind::Attributes),
        (events::MOVED_FROM, ChangeKind::Moved),
        (events::DELETE, ChangeKind::Removed),
    ];
    kinds.into_iter().find_map(|(bits, kind)| event.is(bits).then_some(kind))
}

impl Watch<'_> {
    fn add_one(&mut self, relative: &Path) -> Result<i32> {
        let path = self.top.join(relative);
        let dir =
            c_path(path.components().as_path()).and_then(|path| Dir::open(&path)).at(&path)?;
        let watch = match self.inotify.watch(&dir, events::CHANGES | events::MOVE_SELF) {
            Err(error) if error.kind() == ErrorKind::StorageFull => return Err(exhausted(error)),
            watch => watch.at(&path)?,
        };
        self.folders.insert(watch, relative.to_owned());
        Ok(watch)
    }

    /// Watches a folder with all under it. What is in one that `is_new` came before it was watched.
    fn add(&mut self, relative: PathBuf, is_new: bool) -> Result<()> {
        let mut pending = Vec::from_iter(self.recursive.then_some(relative));
        while let Some(folder) = pending.pop() {
            self.call.check()?;
            match self.add_one(&folder) {
                Err(fault) if fault.kind == FaultKind::Exhausted => return Err(fault),
                // It has gone again, or its user may not look into it.
                Err(_) => continue,
                Ok(_) => {}
            }
            for entry in fs::read_dir(self.top.join(&folder)).into_iter().flatten().flatten() {
                let (path, is_directory) =
                    (folder.join(entry.file_name()), entry.file_type().is_ok_and(|it| it.is_dir()));
                pending.extend(is_directory.then(|| path.clone()));
                if is_new {
                    self.is_next_filled = !is_directory;
                    self.report(path, ChangeKind::Created, is_directory)?;
                }
            }
        }
        Ok(())
    }

    /// Watches the folders that are there now, and no others. Says whether the top is still `own`.
    fn start_over(&mut self, own: i32) -> Result<bool> {
        self.inotify.discard_over(0).at(&self.top)?;
        let former = std::mem::take(&mut self.folders);
        match self.add_one(Path::new("")) {
            Ok(top) if top == own => self.add(PathBuf::new(), false)?,
            Ok(_) | Err(Fault { kind: FaultKind::NotFound, .. }) => return Ok(false),
            Err(fault) => return Err(fault),
        }
        let gone = former.into_keys().filter(|watch| !self.folders.contains_key(watch));
        gone.for_each(|watch| self.inotify.unwatch(watch));
        Ok(true)
    }

    fn end(mut self) -> Result<()> {
        self.report(PathBuf::new(), ChangeKind::Removed, true)?;
        self.flush()
    }

    fn note(&mut self, event: &Event) -> Result<()> {
        self.has_lost_events |= event.is(events::OVERFLOW);
        if event.is(events::IGNORED) {
            self.folders.remove(&event.watch);
        }
        let (Some(kind), name) = (kind_of(event), OsStr::from_bytes(event.name.to_bytes())) else {
            return Ok(());
        };
        let (watch, is_directory) = (event.watch, event.is(events::IS_DIRECTORY));
        // A folder's own changes are reported by its parent too.
        let Some(folder) = self.folders.get(&watch).filter(|_| !name.is_empty()) else {
            return Ok(());
        };
        let path = folder.join(name);
        self.report(path.clone(), kind, is_directory)?;
        match kind {
            ChangeKind::Created if is_directory => return self.add(path, true),
            ChangeKind::Moved if is_directory => {
                let gone = self.folders.extract_if(|_, folder| folder.starts_with(&path));
                gone.for_each(|(watch, _)| self.inotify.unwatch(watch));
            }
            _ => {}
        }
        Ok(())
    }

    fn report(&mut self, path: PathBuf, kind: ChangeKind, is_directory: bool) -> Result<()> {
        let is_own = path
            .file_name()
            .is_some_and(|name| name.as_bytes().starts_with(self.temporary_prefix.as_bytes()));
        let is_filled =
            std::mem::replace(&mut self.is_next_filled, is_own && kind == ChangeKind::Moved);
        self.pending.extend((!is_own).then(|| Change {
            path: path.into_os_string().into_vec(),
            kind,
            is_directory,
            is_filled: is_filled && kind == ChangeKind::Created,
        }));
        if self.pending.len() >= BATCH { self.flush() } else { Ok(()) }
    }

    fn bound_backlog(&mut self) -> Result<()> {
        if self.backlog_counted.elapsed() >= BACKLOG_POLL {
            self.has_lost_events |= self.inotify.discard_over(MAX_BACKLOG).at(&self.top)?;
            self.backlog_counted = Instant::now();
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        self.bound_backlog()?;
        while !self.call.can_send() {
            self.call.check()?;
            self.call.wait([None; 4], Some(BACKLOG_POLL))?;
            self.bound_backlog()?;
        }
        let changes = std::mem::take(&mut self.pending);
        if changes.is_empty() { Ok(()) } else { self.call.send(Output::Changes { changes }) }
    }
}

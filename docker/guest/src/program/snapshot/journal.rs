//! Tells a scan where to look. Stat data still decides what has changed.
//!
//! Every directory that a scan enters is watched with inotify. The events wait in the kernel until the
//! next scan. For each filesystem they give the paths that may have changed, or else the verdict that
//! only a walk can tell. docs/architecture.md has the argument that nothing escapes.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::{CStr, CString};
use std::io;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use super::index::{Body, Node};
use crate::program::coverage::Coverage;
use crate::program::process::InUse;
use crate::program::sys::{Dir, Event, Inotify, c_path, events};
use crate::program::{files, lock, quota};
use crate::protocol::{FileKind, Setup, WORKSPACE, WORKSPACE_ROOT};

/// With more events than this, or more entries to carry over, a walk costs no more than they do.
const MAX_NOTED: usize = 50_000;

/// Deeper than any tree that is saved.
const MAX_DEPTH: usize = 1100;

/// One of the two saved filesystems. No hard link joins them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Filesystem {
    System,
    Workspace,
}

impl Filesystem {
    pub fn named(root: &[u8]) -> Self {
        if root == WORKSPACE_ROOT { Self::Workspace } else { Self::System }
    }

    /// The one that has an absolute path, and the path within it.
    fn of(path: &Path) -> (Self, &Path) {
        match path.strip_prefix(WORKSPACE) {
            Ok(rest) => (Self::Workspace, rest),
            Err(_) => (Self::System, path.strip_prefix("/").unwrap_or(path)),
        }
    }
}

/// The entries of a directory that may have changed, or that lead to some that may have.
#[derive(Default)]
pub struct Dirty(pub BTreeMap<CString, Dirty>);

impl Dirty {
    fn add(&mut self, path: impl IntoIterator<Item = CString>) {
        path.into_iter().fold(self, |dirty, name| dirty.0.entry(name).or_default());
    }

    /// What must be looked at again whatever the events say: entries that were too new to trust, and
    /// the image's directories, which an overlay copies up in silence. `None` if that is too much.
    fn after(nodes: &[Node], room: &mut usize) -> Option<Self> {
        let mut dirty = Self::default();
        for node in nodes {
            let below = Self::after(node.children(), room)?;
            let is_images =
                matches!(node.body, Body::Inherited) && node.stat.kind() == FileKind::Directory;
            if node.suspect || is_images || !below.0.is_empty() {
                *room = room.checked_sub(1)?;
                dirty.0.insert(node.name.clone().into(), below);
            }
        }
        Some(dirty)
    }
}

/// What is known of a filesystem's changes since the last commit.
#[derive(Default)]
pub struct Changes {
    /// `None` if only a walk can tell.
    dirty: Option<Dirty>,
    events: usize,
    /// The names that have been made since. Each may be a new link to an old file.
    created: HashSet<(i32, CString)>,
    /// The cookies of those that are halfway through a move.
    moving: HashSet<u32>,
}

/// Where a watched directory is.
#[derive(Clone)]
enum Place {
    Top,
    In {
        parent: i32,
        name: CString,
    },
    /// At or under an excluded path.
    Excluded,
}

/// The part that a scan's threads share.
pub struct Watches {
    inotify: Inotify,
    places: Mutex<HashMap<i32, (Filesystem, Place)>>,
    /// Set once a directory could not be watched, as when the quota is used up.
    has_failed: AtomicBool,
}

impl Watches {
    /// Gives the directory's number, and where it was if it was watched already.
    fn add(&self, dir: &Dir, filesystem: Filesystem, place: Place) -> (i32, Option<Place>) {
        let watch = || self.inotify.watch(dir, events::CHANGES | events::CLOSE_WRITE).ok();
        let Some(watch) = (!self.has_failed.load(SeqCst)).then(watch).flatten() else {
            self.has_failed.store(true, SeqCst);
            return (0, None);
        };
        (watch, lock(&self.places).insert(watch, (filesystem, place)).map(|(_, place)| place))
    }

    /// Gives the number of a directory that is saved, and whether it was watched already. Its `parent`
    /// is 0 at the top of a filesystem.
    pub fn add_saved(
        &self,
        dir: &Dir,
        filesystem: Filesystem,
        parent: i32,
        name: &CStr,
    ) -> (i32, bool) {
        let place = if parent == 0 { Place::Top } else { Place::In { parent, name: name.into() } };
        let (watch, before) = self.add(dir, filesystem, place);
        (watch, before.is_some())
    }

    fn add_excluded(
        &self,
        dir: &Dir,
        path: &Path,
        coverage: &Coverage,
        depth: usize,
    ) -> io::Result<()> {
        self.add(dir, Filesystem::of(path).0, Place::Excluded);
        for name in dir.folder_names()? {
            let path = path.join(super::index::component(&name));
            if depth == MAX_DEPTH || self.has_failed.load(SeqCst) {
                return Err(io::ErrorKind::QuotaExceeded.into());
            } else if !coverage.foreign.contains(&path)
                && dir.stat(&name)?.kind() == FileKind::Directory
            {
                self.add_excluded(&dir.child(&name)?, &path, coverage, depth + 1)?;
            }
        }
        Ok(())
    }
}

pub struct Journal {
    pub watches: Watches,
    changes: [Changes; 2],
    temporary_prefix: String,
    /// Whether a directory at or under an excluded path may be unwatched.
    has_unwatched: bool,
}

impl Journal {
    pub fn open(setup: &Setup) -> io::Result<Self> {
        let inotify = quota::new_inotify(setup)?;
        Ok(Self {
            watches: Watches { inotify, places: Mutex::default(), has_failed: false.into() },
            changes: Default::default(),
            temporary_prefix: files::temporary_prefix(setup),
            has_unwatched: true,
        })
    }

    pub fn has_failed(&self) -> bool {
        self.watches.has_failed.load(SeqCst)
    }

    /// `None` if only a walk can tell what has changed.
    pub fn dirty(&self, filesystem: Filesystem) -> Option<&Dirty> {
        self.changes[filesystem as usize].dirty.as_ref()
    }

    pub fn require_walk(&mut self, filesystem: Filesystem) {
        self.changes[filesystem as usize] = Changes::default();
    }

    /// Takes in the events so far. With `are_own`, nothing but the guest has been at work, which makes no
    /// link that it does not leave.
    pub fn catch_up(&mut self, are_own: bool) -> io::Result<()> {
        let Self { watches, changes, temporary_prefix, has_unwatched } = self;
        let mut places = lock(&watches.places);
        let mut note = |event: Event| {
            if event.is(events::OVERFLOW) {
                (*changes, *has_unwatched) = (Default::default(), true);
            }
            let Some((filesystem, place)) = places.get(&event.watch) else { return };
            let changes = &mut changes[*filesystem as usize];
            let is_new_folder =
                event.is(events::IS_DIRECTORY) && event.is(events::CREATE | events::MOVED_TO);
            let is_excluded = matches!(place, Place::Excluded);
            *has_unwatched |= is_new_folder && is_excluded;
            if event.is(events::IGNORED) {
                places.remove(&event.watch);
            } else if changes.dirty.is_some() {
                let is_temporary = event.name.to_bytes().starts_with(temporary_prefix.as_bytes());
                // A folder can be filled before it is watched, and one of the image's may never have been.
                let may_be_unwatched = is_new_folder
                    || (*filesystem == Filesystem::System
                        && event.is(events::IS_DIRECTORY)
                        && event.is(events::DELETE));
                let is_doubtful = !are_own
                    && (may_be_unwatched || (!is_temporary && changes.loses_new_name(&event)));
                changes.events += 1;
                match (path_of(&places, &event), &mut changes.dirty) {
                    (Some(path), Some(dirty)) if !is_doubtful && changes.events < MAX_NOTED => {
                        dirty.add(path)
                    }
                    _ => *changes = Changes::default(),
                }
            }
        };
        let mut count = 0;
        while let Some(all) = watches.inotify.read()? {
            count += all.len();
            all.into_iter().for_each(&mut note);
            // Running processes could keep this busy for ever.
            if count > MAX_NOTED {
                (*changes, *has_unwatched) = (Default::default(), true);
                break;
            }
        }
        changes
            .iter_mut()
            .filter(|it| !it.moving.is_empty())
            .for_each(|it| *it = Changes::default());
        Ok(())
    }

    pub fn note_in_use(&mut self, in_use: &InUse, coverage: &Coverage) {
        note_in_use(&mut self.changes, in_use, coverage);
    }

    /// Watches the excluded folders, through which a link could change a saved file. Nothing may be running.
    pub fn watch_excluded(&mut self, coverage: &Coverage) {
        let are_unwatched = std::mem::take(&mut self.has_unwatched);
        for path in coverage.excluded.iter().filter(|path| !coverage.is_foreign(path)) {
            // One that is made or moved later causes a walk, and so this.
            let Ok(dir) = Dir::reach(path) else { continue };
            let filesystem = Filesystem::of(path).0;
            let (_, before) = self.watches.add(&dir, filesystem, Place::Excluded);
            let was_watched = matches!(before, Some(Place::Excluded));
            if (are_unwatched || !was_watched)
                && self.watches.add_excluded(&dir, path, coverage, 0).is_err()
            {
                self.watches.has_failed.store(true, SeqCst);
            }
        }
    }

    /// What [`Self::restart`] takes, once a scan with this result is committed.
    pub fn carried_over(roots: &[Node], in_use: &InUse, coverage: &Coverage) -> [Changes; 2] {
        let mut changes: [Changes; 2] = Default::default();
        // A directory that is not watched could change in silence.
        for root in roots.iter().filter(|root| root.watch != 0) {
            let dirty = Dirty::after(root.children(), &mut MAX_NOTED.clone());
            changes[Filesystem::named(root.name.to_bytes()) as usize].dirty = dirty;
        }
        note_in_use(&mut changes, in_use, coverage);
        changes
    }

    /// No event may have been taken in since that scan.
    pub fn restart(&mut self, carried_over: [Changes; 2]) {
        self.changes = carried_over;
    }
}

impl Changes {
    /// Follows the names that were made, and says whether one has gone before a scan could count its links.
    fn loses_new_name(&mut self, event: &Event) -> bool {
        let name = || (event.watch, event.name.clone());
        if event.is(events::CREATE) {
            self.created.insert(name());
        } else if event.is(events::MOVED_FROM) {
            // The old name stays marked, since the move may be half of an exchange.
            self.moving.extend(self.created.contains(&name()).then_some(event.cookie));
        } else if event.is(events::DELETE | events::MOVED_TO) {
            let was_new = self.created.remove(&name());
            self.created.extend(self.moving.remove(&event.cookie).then(name));
            return was_new;
        }
        false
    }
}

/// `None` if it is under an excluded path, or its place is not known.
fn path_of(places: &HashMap<i32, (Filesystem, Place)>, event: &Event) -> Option<Vec<CString>> {
    let mut path = Vec::from_iter((!event.name.is_empty()).then(|| event.name.clone()));
    let mut watch = event.watch;
    while path.len() < MAX_DEPTH {
        match &places.get(&watch)?.1 {
            Place::Top => return Some(path.into_iter().rev().collect()),
            Place::In { parent, name } => {
                path.push(name.clone());
                watch = *parent;
            }
            Place::Excluded => return None,
        }
    }
    None
}

/// A write through a mapping or a ring gives no event until its file is closed.
fn note_in_use(changes: &mut [Changes; 2], in_use: &InUse, coverage: &Coverage) {
    if in_use.has_unknown {
        return *changes = Default::default();
    }
    for path in &in_use.paths {
        let (filesystem, within) = Filesystem::of(path);
        let changes = &mut changes[filesystem as usize];
        if coverage.is_foreign(path) {
            continue;
        } else if in_use.unnamed.contains(path) {
            *changes = Changes::default();
        }
        changes.dirty.iter_mut().for_each(|dirty| dirty.add(within.iter().flat_map(c_path)));
    }
}

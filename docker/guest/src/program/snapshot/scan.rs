//! Gathers stat data: of a whole filesystem, or of what the journal names.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::ffi::{CStr, CString, OsStr, OsString};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::image::{self, Listing};
use super::index::{self, Body, Node, component, over_limit};
use super::journal::{Dirty, Filesystem, Watches};
use super::parallel::Helpers;
use super::tally::too_many_entries;
use crate::program::call::Call;
use crate::program::coverage::{Coverage, RootKind};
use crate::program::fault::{Context, Result};
use crate::program::process::InUse;
use crate::program::sys::{self, Dir, Stat};
use crate::program::{Guest, files, lock};
use crate::protocol::{FileKind, SYSTEM_ROOT, Setup, Time, WORKSPACE};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Capture,
    /// Remembering what a restore wrote.
    Index,
    /// A capture that takes no directory's names on trust.
    Check,
    /// Listing the image, in a container where nothing has run.
    ListImage,
    /// Adding up disk space, saved or not, while processes run.
    Measure,
    /// Looking for any change, while processes run.
    Probe,
}

pub struct Scan<'a> {
    guest: &'a Guest,
    /// The call whose cancellation ends the scan.
    call: Option<&'a Call>,
    setup: Arc<Setup>,
    purpose: Purpose,
    pub coverage: Coverage,
    /// The names to step over, by directory.
    left_out: HashMap<PathBuf, Vec<OsString>>,
    temporary_prefix: String,
    image: Listing,
    pub in_use: InUse,
    /// Set when a scan that follows the journal meets something that the journal cannot vouch for.
    needs_walk: AtomicBool,
    /// Set when it meets a file that may change without its stat data changing.
    pub has_suspects: AtomicBool,
    started: Time,
    entries: AtomicU64,
    unlisted: Mutex<Unlisted>,
    helpers: Helpers,
}

/// The entries that the image's listing lacks.
#[derive(Default)]
pub struct Unlisted {
    /// Each with whether every container of the image has it.
    pub fingerprints: Vec<(u64, bool)>,
    pub paths: Vec<u8>,
}

/// A directory that is being scanned.
#[derive(Clone, Copy)]
struct Place<'a> {
    dir: &'a Dir,
    path: &'a Path,
    depth: u32,
    watch: i32,
    left_out: &'a [OsString],
    root: &'a Root<'a>,
}

/// What holds throughout one filesystem's scan.
struct Root<'a> {
    filesystem: Filesystem,
    /// Where to have its directories watched.
    watches: Option<&'a Watches>,
    is_walk: bool,
}

impl<'a> Scan<'a> {
    pub fn new(
        guest: &'a Guest,
        call: Option<&'a Call>,
        purpose: Purpose,
        in_use: InUse,
    ) -> Result<Self> {
        let setup = guest.setup();
        let coverage = Coverage::now(&setup)?;
        let mut left_out: HashMap<PathBuf, Vec<OsString>> = HashMap::new();
        let workspace = PathBuf::from(WORKSPACE);
        let paths: Vec<&PathBuf> = match purpose {
            Purpose::Capture | Purpose::Index | Purpose::Check | Purpose::Probe => {
                coverage.left_out().collect()
            }
            Purpose::ListImage | Purpose::Measure => coverage.foreign.iter().collect(),
        };
        for path in paths.into_iter().chain([&workspace]) {
            if let (Some(parent), Some(name)) = (path.parent(), path.file_name()) {
                left_out.entry(parent.to_owned()).or_default().push(name.to_owned());
            }
        }
        Ok(Self {
            guest,
            call,
            purpose,
            coverage,
            left_out,
            temporary_prefix: files::temporary_prefix(&setup),
            image: guest.image.listing()?,
            in_use,
            needs_walk: false.into(),
            has_suspects: false.into(),
            started: sys::file_clock().context("reading the clock")?,
            entries: AtomicU64::new(0),
            unlisted: Mutex::default(),
            helpers: Helpers::new(),
            setup,
        })
    }

    /// The top-level names of all that is covered.
    pub fn root_names(&self) -> &'static [&'static CStr] {
        let with_system = self.setup.whole_filesystem || self.purpose == Purpose::Measure;
        if with_system { &[c"system", c"workspace"] } else { &[c"workspace"] }
    }

    /// Whether every change to a filesystem shows in a directory that a scan watches or looks at.
    pub fn can_follow_journal(&self, filesystem: Filesystem) -> bool {
        let shows_changes =
            self.coverage.root != RootKind::Other && self.setup.prune_before.is_some();
        filesystem == Filesystem::Workspace || shows_changes
    }

    /// Scans a whole filesystem. `old` saves listing the directories that have not changed.
    pub fn walk(&self, name: &CStr, old: Option<&Node>, watches: Option<&Watches>) -> Result<Node> {
        self.root(name, old, None, watches)
    }

    /// Gives a patch for `old`, unless it finds that only a walk will do.
    pub fn follow(
        &self,
        old: &Node,
        dirty: &Dirty,
        watches: Option<&Watches>,
    ) -> Result<Option<Node>> {
        let counted = self.entries.load(Relaxed);
        let patch = self.root(&old.name, Some(old), Some(dirty), watches)?;
        // A walk may count the same entries again.
        self.entries.store(counted, Relaxed);
        Ok((!self.needs_walk.swap(false, Relaxed)).then_some(patch))
    }

    /// The device of the root filesystem, if that is among `roots` and is fuse-overlayfs.
    pub fn fuse_overlay(&self, roots: &[Node]) -> Option<u32> {
        let system = roots.iter().find(|root| root.name.to_bytes() == SYSTEM_ROOT)?;
        (self.coverage.root == RootKind::FuseOverlay).then_some(system.stat.device)
    }

    pub fn unlisted(self) -> Result<Unlisted> {
        self.walk(c"system", None, None)?;
        Ok(std::mem::take(&mut lock(&self.unlisted)))
    }

    fn root(
        &self,
        name: &CStr,
        old: Option<&Node>,
        dirty: Option<&Dirty>,
        watches: Option<&Watches>,
    ) -> Result<Node> {
        let (c_path, path) = index::root_path(name);
        let dir = Dir::open(c_path).at(path)?;
        let mut node = self.node(name, dir.stat(c".").at(path)?);
        let root = Root {
            filesystem: Filesystem::named(name.to_bytes()),
            watches,
            is_walk: dirty.is_none(),
        };
        let above = Place { dir: &dir, path, depth: 0, watch: 0, left_out: &[], root: &root };
        self.enter(above, &mut node, old, dirty).map(|()| node)
    }

    fn node(&self, name: &CStr, stat: Stat) -> Node {
        // A filesystem that keeps no fractions may round by as much as two seconds.
        let slack = if stat.changed.nanos == 0 { 2 } else { 0 };
        let recent = Time { seconds: stat.changed.seconds.saturating_add(slack), ..stat.changed }
            >= self.started;
        let suspect = recent
            || self.in_use.is_partial
            || (!self.in_use.inodes.is_empty() && self.in_use.inodes.contains(&stat.inode));
        if suspect && stat.kind() == FileKind::File {
            self.has_suspects.store(true, Relaxed);
        }
        Node {
            name: name.into(),
            stat,
            suspect,
            weight: 1,
            skipped_xattrs: 0,
            watch: 0,
            body: Body::Inherited,
        }
    }

    /// Fills in the entries of the directory `node`. Its `place` has its parent's watch.
    fn enter(
        &self,
        place: Place,
        node: &mut Node,
        old: Option<&Node>,
        dirty: Option<&Dirty>,
    ) -> Result<()> {
        let (Place { dir, path, root, .. }, limits) = (place, &self.setup.limits);
        if place.depth > limits.depth {
            return Err(over_limit(format!(
                "{path:?} is nested deeper than `max_snapshot_depth`, {}",
                limits.depth
            )));
        }
        let old = old.filter(|old| matches!(old.body, Body::Directory(_)));
        let unchanged = old.filter(|old| node.is_same_as(old));
        node.watch = match (root.watches, unchanged) {
            (None, _) if root.is_walk => 0,
            (None, _) => old.map_or(0, |old| old.watch),
            (Some(_), Some(old)) if old.watch != 0 => old.watch,
            (Some(watches), _) => {
                let (watch, was_watched) =
                    watches.add_saved(dir, root.filesystem, place.watch, &node.name);
                let is_unseen = !was_watched && !root.is_walk && self.purpose != Purpose::Index;
                self.needs_walk.fetch_or(is_unseen, Relaxed);
                watch
            }
        };
        let left_out = self.left_out.get(path).map_or(&[][..], Vec::as_slice);
        let place = Place { watch: node.watch, left_out, ..place };
        if let Some((old, dirty)) = old.zip(dirty).filter(|(old, _)| old.watch == node.watch) {
            (node.weight, node.skipped_xattrs) = (old.weight, old.skipped_xattrs);
            node.body = Body::Patch(self.changed_entries(&place, old.children(), dirty)?);
            return Ok(());
        }
        let children = self.all_entries(&place, old, unchanged.is_some())?;
        node.weight += children.iter().map(|child| child.weight).sum::<u32>();
        node.body = Body::Directory(children);
        Ok(())
    }

    fn changed_entries(&self, place: &Place, old: &[Node], dirty: &Dirty) -> Result<Vec<Node>> {
        let mut patch = Vec::new();
        for (name, dirty) in &dirty.0 {
            // It may be another name of a file that is saved.
            let is_excluded = || self.coverage.excluded.contains(&place.path.join(component(name)));
            if self.needs_walk.load(Relaxed) || (!place.left_out.is_empty() && is_excluded()) {
                self.needs_walk.store(true, Relaxed);
                break;
            }
            let old = index::find(old, name);
            let is_unchanged = |new: &Node, old: &Node| {
                let is_alike =
                    std::mem::discriminant(&new.body) == std::mem::discriminant(&old.body);
                is_alike
                    && new.stat.kind() != FileKind::Directory
                    && new.is_same_as(old)
                    && !new.suspect
            };
            patch.extend(match self.entry(place, name, old, Some(dirty))? {
                Some(new) if old.is_some_and(|old| is_unchanged(&new, old)) => None,
                None => old.map(|_| Node {
                    suspect: false,
                    body: Body::Removed,
                    ..self.node(name, Stat::default())
                }),
                new => new,
            });
        }
        Ok(patch)
    }

    fn all_entries(
        &self,
        place: &Place,
        old: Option<&Node>,
        is_unchanged: bool,
    ) -> Result<Vec<Node>> {
        let (listed, old) = (OnceCell::new(), old.map_or(&[][..], Node::children));
        let names: Vec<(&CStr, Option<&Node>)> = if is_unchanged && self.purpose != Purpose::Check {
            old.iter().map(|child| (child.name.as_ref(), Some(child))).collect()
        } else {
            let names = match place.dir.names() {
                // A running process has just removed it.
                Err(_) if self.purpose == Purpose::Measure => Vec::new(),
                names => names.at(place.path)?,
            };
            let names: &Vec<CString> = listed.get_or_init(|| names);
            names.iter().map(|name| (name.as_c_str(), index::find(old, name))).collect()
        };
        let (count, limits) = (names.len() as u64, &self.setup.limits);
        if self.entries.fetch_add(count, Relaxed) + count > limits.entries
            && self.purpose != Purpose::ListImage
        {
            return Err(too_many_entries(limits));
        }
        let entry = |(name, old): &(&CStr, Option<&Node>)| self.entry(place, name, *old, None);
        self.helpers.map(&names, &|(_, old)| weight(*old), &entry)
    }

    fn entry(
        &self,
        place: &Place,
        name: &CStr,
        old: Option<&Node>,
        dirty: Option<&Dirty>,
    ) -> Result<Option<Node>> {
        self.call.map_or(Ok(()), Call::check)?;
        if self.needs_walk.load(Relaxed) {
            return Ok(None);
        } else if place.left_out.iter().any(|out| out == OsStr::from_bytes(name.to_bytes())) {
            return Ok(Some(Node { suspect: false, ..self.node(name, Stat::default()) }));
        }
        let describe = |error| Err(error).at(&place.path.join(component(name)));
        let mut stat = match place.dir.stat(name) {
            Ok(stat) => stat,
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            Err(error) => return describe(error),
        };
        if self.purpose != Purpose::Measure
            && name.to_bytes().starts_with(self.temporary_prefix.as_bytes())
            && stat.kind() != FileKind::Directory
        {
            // With no upload under way, a killed guest left it.
            if self.purpose != Purpose::Probe
                && !self.guest.uploads.any()
                && let Err(error) = place.dir.remove(name, stat.kind())
                && error.kind() != ErrorKind::NotFound
            {
                return describe(error);
            }
            return Ok(None);
        }

        let is_directory = stat.kind() == FileKind::Directory;
        let in_system = place.root.filesystem == Filesystem::System;
        if in_system
            && is_directory
            && self.coverage.root == RootKind::FuseOverlay
            && self.can_prune(&stat)
        {
            stat = place.dir.stat_uncached(name).at(place.path)?;
        }
        let own = in_system && self.is_images_own(place, name, &stat);
        let mut node = self.node(name, stat);
        if is_directory {
            let path = place.path.join(component(name));
            // An untouched directory says nothing of a volume that is mounted below it.
            let near_volume = || {
                self.coverage
                    .volumes
                    .iter()
                    .any(|volume| volume.starts_with(&path) || path.starts_with(volume))
            };
            if own && self.can_prune(&stat) && !near_volume() {
                return Ok(Some(node));
            }
            let dir = match place.dir.child(name) {
                Ok(dir) => dir,
                Err(_) if self.purpose == Purpose::Measure => return Ok(None),
                Err(error) => return describe(error),
            };
            let inner = Place { dir: &dir, path: &path, depth: place.depth + 1, ..*place };
            // Whether one of the image's is still all its own takes all of its entries to tell.
            self.enter(inner, &mut node, old, dirty.filter(|_| !own))?;
            if own && node.children().iter().all(|child| matches!(child.body, Body::Inherited)) {
                (node.body, node.weight) = (Body::Inherited, 1);
            }
        } else if !own && stat.kind() == FileKind::Other {
            node.body = Body::Skipped;
        } else if !own {
            let blocks = match old {
                Some(Node { body: Body::Leaf { blocks, .. }, stat: was, .. })
                    if was.same_state(&stat) =>
                {
                    blocks.clone()
                }
                _ => None,
            };
            node.body = Body::Leaf { link: None, blocks };
        }
        Ok((self.purpose != Purpose::ListImage).then_some(node))
    }

    fn is_images_own(&self, place: &Place, name: &CStr, stat: &Stat) -> bool {
        // gVisor numbers inodes as it meets them. Its overlay copies up whatever is moved or opened
        // for writing, so the times alone will do.
        let has_own_numbers = self.coverage.root == RootKind::GvisorOverlay;
        let stat = &Stat { inode: if has_own_numbers { 0 } else { stat.inode }, ..*stat };
        let fingerprint = image::fingerprint(place.path, name.to_bytes(), stat);
        let listed = self.image.binary_search(&fingerprint).is_ok();
        if !listed && self.purpose == Purpose::ListImage {
            let (mut unlisted, path) = (lock(&self.unlisted), place.path.join(component(name)));
            unlisted.fingerprints.push((fingerprint, self.can_prune(stat)));
            let end: &[u8] = if stat.kind() == FileKind::Directory { b"/\0" } else { b"\0" };
            unlisted.paths.extend([path.as_os_str().as_bytes(), end].concat());
        }
        // What the container's own layer held from the start can be mapped without a copy-up.
        listed && (has_own_numbers || !self.in_use.inodes.contains(&stat.inode))
    }

    /// Whether an entry is in one of the image's layers, where a change below it would show.
    fn can_prune(&self, stat: &Stat) -> bool {
        let made = self.setup.prune_before.filter(|_| self.coverage.root != RootKind::Other);
        made.is_some_and(|made| stat.changed < Time::from_nanos(made.into()))
    }
}

/// Guesses from the last scan how many entries there are at and under a name.
fn weight(old: Option<&Node>) -> usize {
    const UNKNOWN: usize = 8;
    old.map_or(UNKNOWN, |old| old.weight as usize)
}

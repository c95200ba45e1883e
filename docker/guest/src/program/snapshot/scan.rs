//! Walks the filesystem and gathers stat data.

use std::collections::HashMap;
use std::ffi::{CStr, CString, OsStr, OsString};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::image::{self, Listing};
use super::index::{self, Body, Node, component, over_limit};
use super::parallel::Helpers;
use crate::program::call::Call;
use crate::program::coverage::{Coverage, RootKind};
use crate::program::fault::{Context, Result};
use crate::program::process::Mapped;
use crate::program::sys::{self, Dir, Stat};
use crate::program::{Guest, files, lock};
use crate::protocol::{FileKind, SYSTEM_ROOT, Setup, Time, WORKSPACE, WORKSPACE_ROOT};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Capture,
    /// Remembering what a restore wrote.
    Index,
    /// Listing the image, in a container where nothing has run.
    ListImage,
    /// Adding up disk space, saved or not, while processes run.
    Measure,
}

pub struct Scan<'a> {
    guest: &'a Guest,
    /// The call whose cancellation ends the scan.
    call: Option<&'a Call>,
    setup: Arc<Setup>,
    purpose: Purpose,
    coverage: Coverage,
    /// The names to step over, by directory.
    left_out: HashMap<PathBuf, Vec<OsString>>,
    temporary_prefix: String,
    image: Listing,
    mapped: Mapped,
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
struct Place<'a> {
    dir: &'a Dir,
    path: &'a Path,
    depth: u32,
    /// Whether its entries may be the image's own.
    in_system: bool,
    left_out: &'a [OsString],
}

impl<'a> Scan<'a> {
    /// `mapped` are the inodes that some process has mapped shared and writable.
    pub fn new(
        guest: &'a Guest,
        call: Option<&'a Call>,
        purpose: Purpose,
        mapped: Mapped,
    ) -> Result<Self> {
        let setup = guest.setup();
        let coverage = Coverage::now(&setup)?;
        let mut left_out: HashMap<PathBuf, Vec<OsString>> = HashMap::new();
        let workspace = PathBuf::from(WORKSPACE);
        let paths: Vec<&PathBuf> = match purpose {
            Purpose::Capture | Purpose::Index => coverage.left_out().collect(),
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
            mapped,
            started: sys::file_clock().context("reading the clock")?,
            entries: AtomicU64::new(0),
            unlisted: Mutex::default(),
            helpers: Helpers::new(),
            setup,
        })
    }

    /// Scans all that is covered. `old` saves listing the directories that have not changed.
    pub fn run(&self, old: &[Node]) -> Result<Vec<Node>> {
        let with_system = self.setup.whole_filesystem || self.purpose == Purpose::Measure;
        let roots =
            if with_system { &[SYSTEM_ROOT, WORKSPACE_ROOT][..] } else { &[WORKSPACE_ROOT] };
        roots.iter().map(|name| self.root(name, old)).collect()
    }

    /// The device of the root filesystem, if that is among `roots` and is fuse-overlayfs.
    pub fn fuse_overlay(&self, roots: &[Node]) -> Option<u32> {
        let system = roots.iter().find(|root| root.name.to_bytes() == SYSTEM_ROOT)?;
        (self.coverage.root == RootKind::FuseOverlay).then_some(system.stat.device)
    }

    pub fn unlisted(self) -> Result<Unlisted> {
        self.root(SYSTEM_ROOT, &[])?;
        Ok(std::mem::take(&mut lock(&self.unlisted)))
    }

    fn root(&self, name: &[u8], old: &[Node]) -> Result<Node> {
        let name = CString::new(name).map_err(io::Error::from).context("naming a root")?;
        let (c_path, path) = index::root_path(&name);
        let dir = Dir::open(c_path).at(path)?;
        let mut node = self.node(&name, dir.stat(c".").at(path)?);
        let old = index::find(old, &name);
        node.body = Body::Directory(self.children(
            &dir,
            path,
            0,
            name.to_bytes() == SYSTEM_ROOT,
            &node,
            old,
        )?);
        Ok(node)
    }

    fn node(&self, name: &CStr, stat: Stat) -> Node {
        // A filesystem that keeps no fractions may round by as much as two seconds.
        let slack = if stat.changed.nanos == 0 { 2 } else { 0 };
        let recent = Time { seconds: stat.changed.seconds.saturating_add(slack), ..stat.changed }
            >= self.started;
        let suspect = recent
            || self.mapped.is_partial
            || (!self.mapped.inodes.is_empty() && self.mapped.inodes.contains(&stat.inode));
        Node {
            name: name.into(),
            stat,
            suspect,
            weight: 1,
            skipped_xattrs: 0,
            body: Body::Inherited,
        }
    }

    fn children(
        &self,
        dir: &Dir,
        path: &Path,
        depth: u32,
        in_system: bool,
        node: &Node,
        old: Option<&Node>,
    ) -> Result<Vec<Node>> {
        let limits = &self.setup.limits;
        if depth > limits.depth {
            return Err(over_limit(format!(
                "{path:?} is nested deeper than `max_snapshot_depth`, {}",
                limits.depth
            )));
        }
        let listed;
        let names: Vec<(&CStr, Option<&Node>)> = match old {
            Some(old @ Node { body: Body::Directory(children), .. }) if node.is_same_as(old) => {
                children.iter().map(|child| (child.name.as_ref(), Some(child))).collect()
            }
            _ => {
                listed = match dir.names() {
                    // A running process has just removed it.
                    Err(_) if self.purpose == Purpose::Measure => Vec::new(),
                    names => names.at(path)?,
                };
                let old = old.map_or(&[][..], Node::children);
                listed.iter().map(|name| (name.as_c_str(), index::find(old, name))).collect()
            }
        };
        let count = names.len() as u64;
        if self.entries.fetch_add(count, Relaxed) + count > limits.entries
            && self.purpose != Purpose::ListImage
        {
            return Err(over_limit(format!(
                "there are more files than `max_snapshot_entries`, {}",
                limits.entries
            )));
        }
        let left_out = self.left_out.get(path).map_or(&[][..], Vec::as_slice);
        let place = Place { dir, path, depth, in_system, left_out };
        self.helpers
            .map(&names, &|(_, old)| weight(*old), &|(name, old)| self.entry(&place, name, *old))
    }

    fn entry(&self, place: &Place, name: &CStr, old: Option<&Node>) -> Result<Option<Node>> {
        self.call.map_or(Ok(()), Call::check)?;
        if place.left_out.iter().any(|out| out == OsStr::from_bytes(name.to_bytes())) {
            return Ok(Some(self.node(name, Stat::default())));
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
            if !self.guest.uploads.any()
                && let Err(error) = place.dir.remove(name, stat.kind())
                && error.kind() != ErrorKind::NotFound
            {
                return describe(error);
            }
            return Ok(None);
        }

        let is_directory = stat.kind() == FileKind::Directory;
        if place.in_system
            && is_directory
            && self.coverage.root == RootKind::FuseOverlay
            && self.can_prune(&stat)
        {
            stat = place.dir.stat_uncached(name).at(place.path)?;
        }
        let own = place.in_system && self.is_images_own(place, name, &stat);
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
            let children =
                self.children(&dir, &path, place.depth + 1, place.in_system, &node, old)?;
            if !own || children.iter().any(|child| !matches!(child.body, Body::Inherited)) {
                node.weight += children.iter().map(|child| child.weight).sum::<u32>();
                node.body = Body::Directory(children);
            }
        } else if !own {
            node.body = if stat.kind() == FileKind::Other {
                Body::Skipped
            } else {
                Body::Leaf { link: None, blocks: None }
            };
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
        listed && (has_own_numbers || !self.mapped.inodes.contains(&stat.inode))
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

//! Works out from the mount table and the settings which paths a snapshot covers.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use super::fault::{Context, Result};
use super::lock;
use crate::protocol::{Setup, WORKSPACE};

/// Where the guest keeps the image's listing, so that it survives a restart of the container.
pub const IMAGE_LISTING: &str = "/.holdover-image";

/// What the engine or the guest puts in a container without mounting it.
const MANAGED: [&str; 2] = ["/.dockerenv", IMAGE_LISTING];

/// The mounts that are the image's volumes. Moving a directory moves them, and their ids stay.
static VOLUME_IDS: Mutex<BTreeSet<Vec<u8>>> = Mutex::new(BTreeSet::new());

/// How the root filesystem shows that something under a directory has changed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RootKind {
    /// Every directory above a change is copied up, which gives it a new ctime.
    Overlay,
    /// The same, but the kernel's cache of a directory does not learn of it.
    FuseOverlay,
    /// It shows nothing, or its behaviour is unknown.
    Other,
}

pub struct Coverage {
    whole_filesystem: bool,
    /// Mounts and files that are not the sandbox's own, and are neither saved nor restored.
    pub foreign: Vec<PathBuf>,
    excluded: Vec<PathBuf>,
    pub volumes: Vec<PathBuf>,
    pub root: RootKind,
}

impl Coverage {
    /// Reads the mounts afresh, since moving a directory moves the mounts under it.
    pub fn now(setup: &Setup) -> Result<Self> {
        let table = fs::read("/proc/self/mountinfo").context("reading the mount table")?;
        // A volume may be declared through a symlink, as under /var/run.
        let real = |path: &String| fs::canonicalize(path).unwrap_or_else(|_| path.into());
        let declared: Vec<PathBuf> = setup.volumes.iter().map(real).collect();
        let (mut volumes, mut volume_ids) = (Vec::new(), lock(&VOLUME_IDS));
        let mut foreign: Vec<PathBuf> = MANAGED.iter().map(PathBuf::from).collect();
        let mut root = RootKind::Other;
        for line in table.split(|byte| *byte == b'\n') {
            let Some(point) = line.split(|byte| *byte == b' ').nth(4).map(unescape) else {
                continue;
            };
            let id = line.split(|byte| *byte == b' ').next().unwrap_or_default();
            if point == Path::new("/") {
                root = root_kind(&String::from_utf8_lossy(line), redirects_off_by_default);
            } else if declared.contains(&point) || volume_ids.contains(id) {
                volume_ids.insert(id.to_vec());
                volumes.push(point);
            } else if point != Path::new(WORKSPACE) {
                foreign.push(point);
            }
        }
        let excluded = setup.excluded.iter().map(PathBuf::from).collect();
        Ok(Self { whole_filesystem: setup.whole_filesystem, foreign, excluded, volumes, root })
    }

    /// The paths that a scan skips.
    pub fn left_out(&self) -> impl Iterator<Item = &PathBuf> {
        self.foreign.iter().chain(&self.excluded)
    }

    /// The paths that cannot be removed or replaced.
    pub fn mounts(&self) -> impl Iterator<Item = &Path> {
        self.foreign.iter().chain(&self.volumes).map(PathBuf::as_path)
    }

    /// Whether a snapshot covers `path`, which has no symlinks in it.
    pub fn covers(&self, path: &Path) -> bool {
        (self.whole_filesystem || path.starts_with(WORKSPACE))
            && !self.left_out().any(|out| path.starts_with(out))
    }
}

fn root_kind(mount: &str, redirects_off_by_default: impl FnOnce() -> bool) -> RootKind {
    let Some((_, filesystem)) = mount.split_once(" - ") else { return RootKind::Other };
    let redirects =
        filesystem.split([' ', ',']).find_map(|option| option.strip_prefix("redirect_dir="));
    match filesystem.split(' ').next() {
        // It has no redirects: renaming an image's directory makes a copy.
        Some("fuse.fuse-overlayfs") => RootKind::FuseOverlay,
        Some("overlay") if redirects.map_or_else(redirects_off_by_default, |mode| mode != "on") => {
            RootKind::Overlay
        }
        _ => RootKind::Other,
    }
}

fn redirects_off_by_default() -> bool {
    fs::read("/sys/module/overlay/parameters/redirect_dir")
        .is_ok_and(|value| value.starts_with(b"N"))
}

/// The mount table writes awkward bytes as a backslash and three octal digits.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut path = Vec::with_capacity(field.len());
    loop {
        field = match field {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] => {
                path.push((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'));
                rest
            }
            [byte, rest @ ..] => {
                path.push(*byte);
                rest
            }
            [] => return OsString::from_vec(path).into(),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pruning_needs_redirects_known_to_be_off() {
        let kind = |tail: &str, off: bool| root_kind(&format!("1 0 0:4 / / rw - {tail}"), || off);
        assert_eq!(kind("overlay overlay rw,lowerdir=/a", true), RootKind::Overlay);
        assert_eq!(kind("overlay overlay rw,lowerdir=/a", false), RootKind::Other);
        assert_eq!(kind("overlay overlay rw,redirect_dir=on", true), RootKind::Other);
        assert_eq!(kind("overlay overlay rw,redirect_dir=nofollow", false), RootKind::Overlay);
        assert_eq!(kind("fuse.fuse-overlayfs fuse-overlayfs rw", false), RootKind::FuseOverlay);
        assert_eq!(kind("btrfs /dev/sda rw", true), RootKind::Other);
    }

    #[test]
    fn mount_points_are_unescaped() {
        assert_eq!(unescape(br"/my\040files\134"), Path::new(r"/my files\"));
    }
}

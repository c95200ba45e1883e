//! Works out from the mount table and the settings which paths a snapshot covers.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Mutex};

use super::fault::{Context, Result};
use super::lock;
use crate::protocol::{Setup, WORKSPACE};

/// Where the guest keeps the image's listing, so that it survives a restart of the container.
pub const IMAGE_LISTING: &str = "/.holdover-image";

/// Where it keeps its index while the container is parked.
pub const PARKED_INDEX: &str = "/.holdover-index";

/// What the engine or the guest puts in a container without mounting it.
const MANAGED: [&str; 3] = ["/.dockerenv", IMAGE_LISTING, PARKED_INDEX];

/// The mounts that are the image's volumes. Moving a directory moves them, and their ids stay.
static VOLUME_IDS: Mutex<BTreeSet<Vec<u8>>> = Mutex::new(BTreeSet::new());

/// How the root filesystem shows that something under a directory has changed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RootKind {
    /// Every directory above a change is copied up, which gives it a new ctime.
    Overlay,
    /// The same, but the kernel's cache of a directory does not learn of it.
    FuseOverlay,
    /// Like [`Self::Overlay`], but its inode numbers differ from one container to the next.
    GvisorOverlay,
    /// It shows nothing, or its behaviour is unknown.
    Other,
}

pub struct Coverage {
    whole_filesystem: bool,
    /// Mounts and files that are not the sandbox's own, and are neither saved nor restored.
    pub foreign: Vec<PathBuf>,
    pub excluded: Vec<PathBuf>,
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
                root = root_kind(&String::from_utf8_lossy(line), is_off_by_default);
            } else if declared.contains(&point)
                || volume_ids.contains(id)
                || is_gvisors_tmp(&point, line)
            {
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

    /// Whether `path` is at or under something that is not the sandbox's own.
    pub fn is_foreign(&self, path: &Path) -> bool {
        self.foreign.iter().any(|mount| path.starts_with(mount))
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

/// The mounted folders, other than the root and the kernel's own.
pub fn folders_on_disks() -> std::io::Result<Vec<String>> {
    let table = fs::read_to_string("/proc/self/mountinfo")?;
    let on_disks = table.lines().filter(|line| filesystem(line).0 != "tmpfs");
    let points = on_disks.filter_map(|line| Some(unescape(line.split(' ').nth(4)?.as_bytes())));
    let is_kernels =
        |point: &PathBuf| ["/dev", "/proc", "/sys"].iter().any(|top| point.starts_with(top));
    let folders =
        points.filter(|point| point.parent().is_some() && !is_kernels(point) && !point.is_file());
    Ok(folders.map(|folder| folder.to_string_lossy().into_owned()).collect())
}

/// Whether the kernel is gVisor's, whose files behave differently in several ways.
pub fn is_gvisor() -> bool {
    static IS_GVISOR: LazyLock<bool> = LazyLock::new(|| {
        let table = fs::read("/proc/self/mountinfo").unwrap_or_default();
        let is_root = |line: &&str| line.split(' ').nth(4) == Some("/");
        String::from_utf8_lossy(&table).lines().rfind(is_root).is_some_and(is_gvisors_root)
    });
    *IS_GVISOR
}

/// The type and the options of a line of the mount table.
fn filesystem(mount: &str) -> (&str, &str) {
    let after = mount.split_once(" - ").map_or("", |(_, after)| after);
    after.split_once(' ').unwrap_or_default()
}

/// Linux's overlay always names its layers.
fn is_gvisors_root(mount: &str) -> bool {
    match filesystem(mount) {
        ("overlay", options) => !options.contains("lowerdir"),
        (kind, options) => kind == "9p" && options.contains("trans=fd"),
    }
}

/// gVisor puts a tmpfs on an empty `/tmp`. It is saved, as that folder is on any other runtime.
fn is_gvisors_tmp(point: &Path, mount: &[u8]) -> bool {
    point == Path::new("/tmp")
        && is_gvisor()
        && filesystem(&String::from_utf8_lossy(mount)).0 == "tmpfs"
}

fn root_kind(mount: &str, is_off_by_default: impl Fn(&str) -> bool) -> RootKind {
    let (kind, options) = filesystem(mount);
    let is_off = |feature: &str| {
        let mode = options
            .split([' ', ','])
            .find_map(|option| option.strip_prefix(feature)?.strip_prefix('='));
        mode.map_or_else(|| is_off_by_default(feature), |mode| mode != "on")
    };
    match kind {
        // It has no redirects: renaming an image's directory makes a copy.
        "fuse.fuse-overlayfs" => RootKind::FuseOverlay,
        "overlay" if is_gvisors_root(mount) => RootKind::GvisorOverlay,
        // A redirect moves a directory without copying it. With an index, a write changes a file's
        // other names too, in directories that were never copied up.
        "overlay" if is_off("redirect_dir") && is_off("index") => RootKind::Overlay,
        _ => RootKind::Other,
    }
}

fn is_off_by_default(feature: &str) -> bool {
    fs::read(format!("/sys/module/overlay/parameters/{feature}"))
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
    fn pruning_needs_redirects_and_the_index_known_to_be_off() {
        let kind = |tail: &str, off: bool| root_kind(&format!("1 0 0:4 / / rw - {tail}"), |_| off);
        let overlay =
            |options: &str, off| kind(&format!("overlay overlay rw,lowerdir=/a{options}"), off);
        assert_eq!(overlay("", true), RootKind::Overlay);
        assert_eq!(overlay("", false), RootKind::Other);
        assert_eq!(overlay(",redirect_dir=on", true), RootKind::Other);
        assert_eq!(overlay(",index=on", true), RootKind::Other);
        assert_eq!(overlay(",redirect_dir=nofollow", false), RootKind::Other);
        assert_eq!(overlay(",redirect_dir=nofollow,index=off", false), RootKind::Overlay);
        assert_eq!(kind("overlay none rw", false), RootKind::GvisorOverlay);
        assert_eq!(kind("9p none rw,trans=fd,rfdno=4", true), RootKind::Other);
        assert_eq!(kind("fuse.fuse-overlayfs fuse-overlayfs rw", false), RootKind::FuseOverlay);
        assert_eq!(kind("btrfs /dev/sda rw", true), RootKind::Other);
    }

    #[test]
    fn mount_points_are_unescaped() {
        assert_eq!(unescape(br"/my\040files\134"), Path::new(r"/my files\"));
    }
}

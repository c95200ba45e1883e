//! Compares two snapshots, reading only the directories that differ.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use holdover_guest::protocol::WORKSPACE;

use super::Reader;
use super::tree::{Directory, Entries, Node, Root};
use crate::model::glob::{PathFilter, Verdict};
use crate::model::{Error, FileErrorKind, Result};

/// One path that differs between two snapshots.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Change {
    /// Its absolute path in the sandbox.
    #[serde(with = "crate::model::json")]
    #[cfg_attr(feature = "server", schema(value_type = String))]
    pub path: PathBuf,
    /// `added`, `modified` or `removed`.
    #[serde(rename = "change")]
    #[cfg_attr(feature = "server", schema(value_type = String))]
    pub kind: ChangeKind,
    /// Whether it is a directory, or was one if it is gone.
    #[serde(rename = "directory")]
    pub is_directory: bool,
}

/// How a path differs. A change to the mode or owner of a directory of the image is not listed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ChangeKind {
    /// Only the later snapshot has it.
    Added,
    /// Its content, type, owner, mode or attributes differ, or a file's mtime does.
    Modified,
    /// Only the earlier snapshot has it.
    Removed,
}

/// The entries of each of an image's directories, and whether each is a directory.
#[derive(Default)]
pub struct ImagePaths(HashMap<PathBuf, BTreeMap<Vec<u8>, bool>>);

impl ImagePaths {
    /// Reads paths that each end in NUL, and a directory's in `/` first.
    pub fn parse(list: &[u8]) -> Self {
        let mut image = Self::default();
        for bytes in list.split(|byte| *byte == 0) {
            let path = Path::new(OsStr::from_bytes(bytes));
            if let (Some(parent), Some(name)) = (path.parent(), path.file_name()) {
                image
                    .0
                    .entry(parent.to_owned())
                    .or_default()
                    .insert(name.as_bytes().to_vec(), bytes.ends_with(b"/"));
            }
        }
        image
    }

    pub(super) fn entries(&self, path: &Path) -> Entries {
        let names = self.0.get(path).into_iter().flat_map(BTreeMap::keys);
        names.map(|name| (name.clone(), Node::Inherited)).collect()
    }

    /// How many entries at and under `path` are not directories.
    pub(super) fn files(&self, path: &Path) -> u64 {
        if !self.is_directory(path) {
            return 1;
        }
        let names = self.0.get(path).into_iter().flat_map(BTreeMap::keys);
        names.map(|name| self.files(&path.join(OsStr::from_bytes(name)))).sum()
    }

    pub fn is_directory(&self, path: &Path) -> bool {
        let found = || self.0.get(path.parent()?)?.get(path.file_name()?.as_bytes());
        found() == Some(&true)
    }
}

/// A snapshot, with the image that it is a difference from. Where the image's paths are not known,
/// the first edit of one of its files shows as an addition, and the first deletion does not show.
#[derive(Clone, Copy)]
pub struct Side<'a> {
    pub root: &'a Root,
    pub image: &'a ImagePaths,
}

impl Side<'_> {
    fn entries(&self, reader: &mut Reader, path: &Path, node: Option<&Node>) -> Result<Entries> {
        match node {
            Some(Node::Directory(directory)) => reader.entries(directory),
            Some(Node::Inherited) => Ok(self.image.entries(path)),
            _ => Ok(Entries::new()),
        }
    }

    fn is_directory(&self, path: &Path, node: Option<&Node>) -> bool {
        node.is_some_and(|node| {
            node.as_directory().is_some()
                || (*node == Node::Inherited && self.image.is_directory(path))
        })
    }
}

/// Hears of a change, with what each snapshot has at its path.
pub type Found<'f> = dyn FnMut(Change, [Option<&Node>; 2]) + 'f;

/// Reads nothing under a directory that `filter` drops.
pub fn diff(
    reader: &mut Reader,
    from: Side,
    to: Side,
    filter: &PathFilter,
    found: &mut Found,
) -> Result<()> {
    let (top, workspace) = (Path::new("/"), Path::new(WORKSPACE));
    let [old, new] = [from, to].map(|side| side.root.system().or(Some(&Node::Inherited)));
    let verdict = filter.judge(top, true, Verdict::LookInside);
    children(reader, top, (from, old), (to, new), (filter, verdict), found)?;
    let [old, new] = [from, to].map(|side| side.root.workspace());
    children(
        reader,
        workspace,
        (from, old),
        (to, new),
        (filter, filter.judge(workspace, true, verdict)),
        found,
    )
}

/// Fails unless a side has a directory at this absolute path, with no symlink on the way.
pub fn require_folder(reader: &mut Reader, sides: [Side; 2], folder: &Path) -> Result<()> {
    for side in sides {
        let (mut path, mut node) = match folder.starts_with(WORKSPACE) {
            true => (PathBuf::from(WORKSPACE), side.root.workspace().cloned()),
            false => (PathBuf::from("/"), side.root.system().cloned().or(Some(Node::Inherited))),
        };
        for name in folder.iter().skip(path.iter().count()) {
            node = side.entries(reader, &path, node.as_ref())?.remove(name.as_bytes());
            path.push(name);
        }
        if side.is_directory(&path, node.as_ref()) || folder == Path::new("/") {
            return Ok(());
        }
    }
    let message = format!(
        "{folder:?} is a folder in neither snapshot; give its real path, with no `..` or symlink"
    );
    Err(Error::File { kind: FileErrorKind::NotFound, message })
}

/// How many files differ, on an image with these paths.
pub fn count_changes(
    reader: &mut Reader,
    from: &Root,
    to: &Root,
    image: &ImagePaths,
) -> Result<u64> {
    let (mut count, [from, to]) = (0, [from, to].map(|root| Side { root, image }));
    diff(reader, from, to, &PathFilter::default(), &mut |change, _| {
        count += u64::from(!change.is_directory)
    })?;
    Ok(count)
}

type Position<'a> = (Side<'a>, Option<&'a Node>);

fn children(
    reader: &mut Reader,
    path: &Path,
    (from, was): Position,
    (to, is): Position,
    (filter, folder): (&PathFilter, Verdict),
    found: &mut Found,
) -> Result<()> {
    if folder == Verdict::Drop {
        return Ok(());
    }
    let [before, after] = match (was, is) {
        (Some(Node::Directory(was)), Some(Node::Directory(is))) => reader.unshared([was, is])?,
        _ => [from.entries(reader, path, was)?, to.entries(reader, path, is)?],
    };
    for name in before.keys().chain(after.keys()).collect::<BTreeSet<_>>() {
        let (old, new) = (before.get(name), after.get(name));
        let path = path.join(OsStr::from_bytes(name));
        let (was_directory, is_directory) =
            (from.is_directory(&path, old), to.is_directory(&path, new));
        let kind = match (old, new) {
            _ if old == new => continue,
            // The image's own listing leaves out what the engine mounts.
            (Some(Node::Inherited), None) if is == Some(&Node::Inherited) => continue,
            (None, Some(Node::Inherited)) if was == Some(&Node::Inherited) => continue,
            (None, _) => Some(ChangeKind::Added),
            (_, None) => Some(ChangeKind::Removed),
            (Some(Node::Directory(old)), Some(Node::Directory(new))) => {
                (attributes(old) != attributes(new)).then_some(ChangeKind::Modified)
            }
            _ => (!was_directory || !is_directory).then_some(ChangeKind::Modified),
        };
        let verdict = filter.judge(&path, was_directory || is_directory, folder);
        if let Some(kind) = kind.filter(|_| filter.picks(&path, verdict)) {
            let is_directory = if new.is_some() { is_directory } else { was_directory };
            found(Change { path: path.clone(), kind, is_directory }, [old, new]);
        }
        children(reader, &path, (from, old), (to, new), (filter, verdict), found)?;
    }
    Ok(())
}

fn attributes(Directory { meta, .. }: &Directory) -> impl PartialEq {
    (meta.mode, meta.uid, meta.gid, &meta.xattrs)
}

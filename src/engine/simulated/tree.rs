//! A simulated container's files. Copies share all that has not changed, so they cost nothing.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use holdover_guest::protocol::{
    BLOCK, Fault, FaultKind, FileInfo, FileKind, Leaf, Meta, WORKSPACE, names_directory,
};

pub type Result<T> = std::result::Result<T, Fault>;
pub type Entries = BTreeMap<Vec<u8>, Node>;

/// The image has these folders besides the workspace, and nothing else.
pub const IMAGE_FOLDERS: [&str; 2] = ["root", "tmp"];

const MAX_SYMLINKS: usize = 40;
const MAX_NAME: usize = 255;
const MAX_FILE: u64 = 1 << 30;

#[derive(Clone, PartialEq, Eq)]
pub struct Node {
    pub meta: Meta,
    pub content: Content,
}

#[derive(Clone, PartialEq, Eq)]
pub enum Content {
    Directory(Arc<Entries>),
    File(Arc<Vec<u8>>),
    Symlink(Vec<u8>),
    Fifo,
}

/// Whether a final symlink is followed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Follow {
    Yes,
    No,
}

pub fn fault(kind: FaultKind, path: &Path, why: &str) -> Fault {
    Fault::new(kind, format!("{path:?} {why}"))
}

pub fn path_of(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

fn not_a_directory(path: &Path) -> Fault {
    fault(FaultKind::WrongKind, path, "is not a directory, or is under something that is not")
}

pub fn check_size(size: u64) -> Result<usize> {
    let too_large = || Fault::new(FaultKind::NoSpace, "a simulated file has at most 1 GiB");
    (size <= MAX_FILE).then_some(size as usize).ok_or_else(too_large)
}

/// Puts a block into a file that has its final length, or that grows with it.
pub fn write_block(file: &mut Vec<u8>, index: u64, bytes: &[u8]) -> Result<()> {
    let start = check_size(index.saturating_mul(BLOCK as u64))?;
    file.resize(file.len().max(start + bytes.len()), 0);
    file[start..start + bytes.len()].copy_from_slice(bytes);
    Ok(())
}

impl Node {
    pub fn new(mode: u32, content: Content) -> Self {
        Self { meta: Meta { mode, modified: SystemTime::now().into(), ..Meta::default() }, content }
    }

    /// The root of a new container.
    pub fn image() -> Self {
        let folder = |entries| Self {
            meta: Meta { mode: 0o755, ..Meta::default() },
            content: Content::Directory(Arc::new(entries)),
        };
        let names = IMAGE_FOLDERS.into_iter().chain([&WORKSPACE[1..]]);
        folder(names.map(|name| (name.into(), folder(Entries::new()))).collect())
    }

    /// A file is all zeros until its blocks arrive.
    pub fn of_leaf(meta: Meta, leaf: Leaf) -> Result<Self> {
        let content = match leaf {
            Leaf::File { size } => Content::File(vec![0; check_size(size)?].into()),
            Leaf::Symlink { target } => Content::Symlink(target),
            Leaf::Fifo => Content::Fifo,
        };
        Ok(Self { meta, content })
    }

    pub fn entries(&self) -> Option<&Entries> {
        if let Content::Directory(entries) = &self.content { Some(entries) } else { None }
    }

    pub fn bytes(&self, path: &Path) -> Result<&Arc<Vec<u8>>> {
        match &self.content {
            Content::File(bytes) => Ok(bytes),
            _ => Err(fault(FaultKind::WrongKind, path, "is not a regular file")),
        }
    }

    pub fn describe(&self, name: &[u8]) -> FileInfo {
        let (kind, size, target) = match &self.content {
            Content::Directory(_) => (FileKind::Directory, 0, None),
            Content::File(bytes) => (FileKind::File, bytes.len(), None),
            Content::Symlink(target) => (FileKind::Symlink, target.len(), Some(target.clone())),
            Content::Fifo => (FileKind::Fifo, 0, None),
        };
        let Meta { mode, uid, gid, modified, .. } = self.meta;
        FileInfo {
            name: name.into(),
            kind,
            size: size as u64,
            mode,
            uid,
            gid,
            modified,
            target,
            shared_inode: None,
        }
    }

    /// Itself and all under it, depth first, by relative path. `enters` chooses the directories.
    pub fn walk(&self, enters: impl Fn(&Path) -> bool) -> Vec<(PathBuf, &Self)> {
        let (mut found, mut pending) = (Vec::new(), vec![(PathBuf::new(), self)]);
        while let Some((path, node)) = pending.pop() {
            let entries = node.entries().filter(|_| enters(&path)).into_iter().flatten();
            pending.extend(entries.rev().map(|(name, node)| (path.join(path_of(name)), node)));
            found.push((path, node));
        }
        found
    }

    /// The regular files under it, by relative path.
    pub fn files(&self) -> impl Iterator<Item = (PathBuf, &Arc<Vec<u8>>)> {
        self.walk(|_| true)
            .into_iter()
            .filter_map(|(path, node)| node.bytes(&path).ok().map(|bytes| (path, bytes)))
    }

    /// What is at a real path.
    pub fn get(&self, path: &Path) -> Result<&Self> {
        path.iter().skip(1).try_fold(self, |node, name| match node.entries() {
            _ if name.len() > MAX_NAME => {
                Err(fault(FaultKind::Invalid, path, "has too long a name"))
            }
            Some(entries) => entries
                .get(name.as_bytes())
                .ok_or_else(|| fault(FaultKind::NotFound, path, "does not exist")),
            None => Err(not_a_directory(path)),
        })
    }

    /// The entries of the directory at a real path, which is made with its parents if need be.
    pub fn make_folder(&mut self, path: &Path) -> Result<&mut Entries> {
        fn entries<'n>(node: &'n mut Node, path: &Path) -> Result<&'n mut Entries> {
            match &mut node.content {
                Content::Directory(entries) => Ok(Arc::make_mut(entries)),
                _ => Err(fault(FaultKind::AlreadyExists, path, "is not a directory")),
            }
        }
        let new = || Self::new(0o755, Content::Directory(Arc::default()));
        path.iter().skip(1).try_fold(entries(self, path)?, |parent, name| {
            entries(parent.entry(name.as_bytes().into()).or_insert_with(new), path)
        })
    }

    /// Puts a node at a real path, in the place of whatever is there.
    pub fn put(&mut self, path: &Path, node: Self) -> Result<()> {
        match path.parent().zip(path.file_name()) {
            Some((parent, name)) => {
                drop(self.make_folder(parent)?.insert(name.as_bytes().into(), node))
            }
            None => *self = node,
        }
        Ok(())
    }

    pub fn remove(&mut self, path: &Path) -> Result<()> {
        self.get(path)?;
        let entry = path.parent().zip(path.file_name());
        entry.map_or(Ok(()), |(parent, name)| {
            self.make_folder(parent).map(|entries| drop(entries.remove(name.as_bytes())))
        })
    }

    /// Replaces the symlinks and `..` in an absolute path, which need not exist.
    pub fn resolve(&self, path: &Path, follow: Follow) -> Result<PathBuf> {
        let parts = |path: &Path| Vec::from_iter(path.iter().rev().map(OsStr::to_owned));
        let (mut pending, mut real, mut symlinks) = (parts(path), PathBuf::from("/"), 0);
        while let Some(part) = pending.pop() {
            match part.as_bytes() {
                b"." => continue,
                b".." => drop(real.pop()),
                _ => real.push(part),
            }
            if pending.is_empty() && follow == Follow::No {
                break;
            }
            match self.get(&real).map(|node| &node.content) {
                Ok(Content::Symlink(_)) if symlinks == MAX_SYMLINKS => {
                    return Err(fault(FaultKind::Invalid, path, "leads through too many symlinks"));
                }
                Ok(Content::Symlink(target)) => {
                    symlinks += 1;
                    real.pop();
                    pending.extend(parts(path_of(target)));
                }
                Err(fault) if fault.kind != FaultKind::NotFound => return Err(fault),
                _ => {}
            }
        }
        Ok(real)
    }

    /// The real path of something that exists, and what is there. A final `/` asks for a directory.
    pub fn find(&self, path: &Path, follow: Follow) -> Result<(PathBuf, &Self)> {
        let wants_directory = names_directory(path.as_os_str().as_bytes());
        let real = self.resolve(path, if wants_directory { Follow::Yes } else { follow })?;
        match self.get(&real)? {
            node if wants_directory && node.entries().is_none() => Err(not_a_directory(path)),
            node => Ok((real, node)),
        }
    }

    /// Sets the content of the file at a real path. One that exists keeps its mode.
    pub fn write(
        &mut self,
        path: &Path,
        content: impl FnOnce(&[u8]) -> Result<Vec<u8>>,
    ) -> Result<()> {
        let (mode, bytes) = match self.get(path) {
            Ok(old) => (old.meta.mode, content(old.bytes(path)?)?),
            Err(_) => (0o644, content(&[])?),
        };
        self.put(path, Self::new(mode, Content::File(bytes.into())))
    }
}

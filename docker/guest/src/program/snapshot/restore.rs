//! Writes a snapshot into a container in which nothing has run.

use std::collections::{BTreeSet, HashMap};
use std::ffi::{CStr, CString};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::blocks::{BlockHasher, BlockHashes};
use super::index::{self, component};
use crate::program::Guest;
use crate::program::call::Call;
use crate::program::coverage::Coverage;
use crate::program::fault::{Context, Result, unexpected_input};
use crate::program::sys::{self, Dir, Kind};
use crate::program::users::User;
use crate::protocol::{BLOCK, Input, Item, Leaf, Meta, WORKSPACE, WORKSPACE_ROOT, data_runs};

#[derive(Default)]
pub struct Written {
    pub roots: Vec<Vec<u8>>,
    /// Whether a scan would not find exactly the snapshot.
    pub differs: bool,
    /// By device and inode.
    pub block_hashes: HashMap<(u32, u64), BlockHashes>,
}

pub fn receive(
    guest: &Guest,
    call: &Call,
    hasher: &BlockHasher,
    give_to_user: bool,
) -> Result<Written> {
    let setup = guest.setup();
    let coverage = Coverage::now(&setup)?;
    let new_owner =
        give_to_user.then(|| User::resolve(&setup.user)).transpose()?.filter(|user| user.uid != 0);
    let mut restore = Restore {
        coverage,
        hasher,
        open: Vec::new(),
        passing_over: 0,
        file: None,
        path: PathBuf::new(),
        written: Written::default(),
    };
    loop {
        match call.receive()? {
            Input::Items { items } => {
                for mut item in items {
                    if let Some(user) = &new_owner {
                        restore.give(&mut item, user);
                    }
                    let applied = restore.apply(item);
                    applied.context(format_args!("restoring {:?}", restore.path))?;
                }
            }
            Input::End if restore.open.is_empty() => return Ok(restore.written),
            _ => return Err(unexpected_input()),
        }
    }
}

struct Restore<'a> {
    coverage: Coverage,
    hasher: &'a BlockHasher,
    open: Vec<OpenDir>,
    /// How deep we are in a directory whose place a mount has taken.
    passing_over: usize,
    file: Option<OpenFile>,
    /// The entry that is being written.
    path: PathBuf,
    written: Written,
}

struct OpenDir {
    dir: Dir,
    path: PathBuf,
    meta: Meta,
    /// What the image put here that the snapshot has not named so far.
    unnamed: BTreeSet<CString>,
}

struct OpenFile {
    file: File,
    name: CString,
    meta: Meta,
    size: u64,
    written_to: u64,
    hashes: Vec<(u64, u64)>,
}

impl Restore<'_> {
    fn give(&mut self, item: &mut Item, user: &User) {
        let in_workspace = match (&*item, self.open.first()) {
            (_, Some(root)) => root.path == Path::new(WORKSPACE),
            (Item::Enter { name, .. }, None) => name == WORKSPACE_ROOT,
            _ => false,
        };
        if let (true, Item::Enter { meta, .. } | Item::Leaf { meta, .. }) = (in_workspace, item) {
            self.written.differs |= (meta.uid, meta.gid) != (user.uid, user.gid);
            (meta.uid, meta.gid) = (user.uid, user.gid);
        }
    }

    fn apply(&mut self, item: Item) -> io::Result<()> {
        if self.passing_over > 0 {
            self.passing_over += usize::from(matches!(item, Item::Enter { .. }));
            self.passing_over -= usize::from(matches!(item, Item::Leave));
            return Ok(());
        }
        if !matches!(item, Item::Block { .. }) {
            self.close_file()?;
        }
        match item {
            Item::Enter { name, meta, .. } => self.enter(CString::new(name)?, meta),
            Item::Leave => self.leave(),
            Item::Leaf { name, meta, leaf, link } => {
                self.leaf(CString::new(name)?, meta, leaf, link)
            }
            Item::Block { index, pages, bytes } => self.block(index, pages, &bytes),
            Item::Inherited { name } => self.claim(&CString::new(name)?).map(drop),
            Item::SameBlocks { .. } | Item::Removed { .. } => Err(ErrorKind::InvalidData.into()),
        }
    }

    fn parent(&self) -> io::Result<&Dir> {
        self.open.last().map(|open| &open.dir).ok_or_else(|| ErrorKind::InvalidData.into())
    }

    /// Moves on to `name`, and says whether the image has something there.
    fn claim(&mut self, name: &CStr) -> io::Result<bool> {
        let parent = self.open.last_mut().ok_or(ErrorKind::InvalidData)?;
        self.path = parent.path.join(component(name));
        Ok(parent.unnamed.remove(name))
    }

    /// Notes an entry that a scan will step over, because the template has changed since.
    fn note_if_left_out(&mut self) {
        self.written.differs |= self.coverage.left_out().any(|out| *out == self.path);
    }

    fn is_mounted_over(&self) -> bool {
        self.coverage.foreign.contains(&self.path)
    }

    fn enter(&mut self, name: CString, meta: Meta) -> io::Result<()> {
        let (dir, existed) = if self.open.is_empty() {
            let (c_path, path) = index::root_path(&name);
            self.path = path.to_owned();
            self.written.roots.push(name.into_bytes());
            (Dir::open(c_path)?, true)
        } else {
            let mut existed = self.claim(&name)?;
            self.note_if_left_out();
            if existed && self.is_mounted_over() {
                self.passing_over = 1;
                return Ok(());
            }
            let parent = self.parent()?;
            if existed && parent.stat(&name)?.kind() != Kind::Directory {
                parent.remove(&name, Kind::File)?;
                existed = false;
            }
            if !existed {
                parent.make_dir(&name)?;
            }
            (parent.child(&name)?, existed)
        };
        let mut unnamed = BTreeSet::new();
        if existed {
            unnamed.extend(dir.names()?);
            sys::user_xattrs(dir.file())?
                .iter()
                .try_for_each(|(name, _)| sys::remove_xattr(dir.file(), name))?;
        }
        self.open.push(OpenDir { dir, path: self.path.clone(), meta, unnamed });
        Ok(())
    }

    fn leave(&mut self) -> io::Result<()> {
        let OpenDir { dir, path, meta, unnamed } = self.open.pop().ok_or(ErrorKind::InvalidData)?;
        for name in unnamed {
            self.path = path.join(component(&name));
            self.remove(&dir, &name, &self.path)?;
        }
        self.path = path;
        sys::set_xattrs(dir.file(), &meta.xattrs)?;
        set_meta(&dir, c".", &meta, Kind::Directory)
    }

    /// Removes what the image has and the snapshot does not, except what snapshots leave alone.
    fn remove(&self, parent: &Dir, name: &CStr, path: &Path) -> io::Result<()> {
        let spared =
            || self.coverage.left_out().map(PathBuf::as_path).chain([Path::new(WORKSPACE)]);
        if spared().any(|spared| spared == path) {
            Ok(())
        } else if spared().chain(self.coverage.mounts()).any(|below| below.starts_with(path))
            && parent.stat(name)?.kind() == Kind::Directory
        {
            let dir = parent.child(name)?;
            dir.names()?
                .iter()
                .try_for_each(|child| self.remove(&dir, child, &path.join(component(child))))
        } else {
            remove_all(parent, name)
        }
    }

    fn leaf(
        &mut self,
        name: CString,
        meta: Meta,
        leaf: Leaf,
        link: Option<Vec<u8>>,
    ) -> io::Result<()> {
        let existed = self.claim(&name)?;
        self.note_if_left_out();
        if existed && self.coverage.mounts().any(|mount| mount.starts_with(&self.path)) {
            self.written.differs = true;
            return Ok(());
        } else if existed {
            remove_all(self.parent()?, &name)?;
        }
        if let Some(first) = link {
            match open_parent(&first)
                .and_then(|(dir, first)| self.parent()?.make_hard_link(&name, &dir, &first))
            {
                // A mount has taken the first name's place, so this one becomes a copy.
                Err(error)
                    if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::CrossesDevices) =>
                {
                    self.written.differs = true
                }
                linked => return linked,
            }
        }
        let parent = self.parent()?;
        match leaf {
            Leaf::Symlink { target } => {
                parent.make_symlink(&name, &CString::new(target)?)?;
                set_meta(parent, &name, &meta, Kind::Symlink)
            }
            Leaf::Fifo => {
                parent.make_fifo(&name).and_then(|()| set_meta(parent, &name, &meta, Kind::Fifo))
            }
            Leaf::File { size } => {
                let file = parent.create_file(&name)?;
                self.file =
                    Some(OpenFile { file, name, meta, size, written_to: 0, hashes: Vec::new() });
                Ok(())
            }
        }
    }

    fn block(&mut self, index: u64, pages: u16, bytes: &[u8]) -> io::Result<()> {
        // There is none if the file is a hard link, or a mount has taken its place.
        let Some(open) = &mut self.file else { return Ok(()) };
        for run in data_runs(pages, bytes.len()) {
            let start = index * BLOCK as u64 + run.start as u64;
            open.written_to = start + run.len() as u64;
            open.file.write_all_at(&bytes[run], start)?;
        }
        if open.size > BLOCK as u64 {
            open.hashes.push((index, self.hasher.hash(pages, bytes)));
        }
        Ok(())
    }

    fn close_file(&mut self) -> io::Result<()> {
        let Some(OpenFile { file, name, meta, size, written_to, hashes }) = self.file.take() else {
            return Ok(());
        };
        if written_to != size {
            file.set_len(size)?;
        }
        sys::set_xattrs(&file, &meta.xattrs)?;
        // Closed first, because FUSE writes back on close, which would move the mtime.
        sys::close(file)?;
        let parent = self.parent()?;
        set_meta(parent, &name, &meta, Kind::File)?;
        if !hashes.is_empty() {
            let stat = parent.stat(&name)?;
            self.written.block_hashes.insert((stat.device, stat.inode), Arc::new(hashes));
        }
        Ok(())
    }
}

fn set_meta(dir: &Dir, name: &CStr, meta: &Meta, kind: Kind) -> io::Result<()> {
    // In this order, because a change of owner clears the setuid bit.
    dir.set_owner(name, meta.uid, meta.gid)?;
    if kind != Kind::Symlink {
        dir.set_mode(name, meta.mode)?;
    }
    dir.set_modified(name, meta.modified)
}

fn remove_all(parent: &Dir, name: &CStr) -> io::Result<()> {
    let kind = parent.stat(name)?.kind();
    if kind == Kind::Directory {
        let dir = parent.child(name)?;
        dir.names()?.iter().try_for_each(|child| remove_all(&dir, child))?;
    }
    parent.remove(name, kind)
}

/// Opens the directory of an absolute path of any length.
fn open_parent(path: &[u8]) -> io::Result<(Dir, CString)> {
    let mut parts = path.split(|byte| *byte == b'/').filter(|part| !part.is_empty());
    let name = CString::new(parts.next_back().ok_or(ErrorKind::InvalidData)?)?;
    let dir = parts.try_fold(Dir::open(c"/")?, |dir, part| dir.child(&CString::new(part)?))?;
    Ok((dir, name))
}

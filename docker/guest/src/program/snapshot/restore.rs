//! Writes a snapshot, or its difference from the one that is there. Nothing is running.

use std::collections::{BTreeSet, HashMap};
use std::ffi::{CStr, CString, OsStr};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::blocks::{BlockHasher, BlockHashes, Blocks};
use super::index::{self, component};
use super::links::FirstNames;
use super::xattrs;
use crate::program::call::Call;
use crate::program::coverage::Coverage;
use crate::program::fault::{Context, Result, unexpected_input};
use crate::program::sys::{self, Dir, Xattrs};
use crate::program::users::User;
use crate::program::{Guest, files};
use crate::protocol::{
    BLOCK, FileKind, Item, Leaf, Listing, Meta, WORKSPACE, WORKSPACE_ROOT, is_mark,
};

/// What a restore did.
#[derive(Default)]
pub struct Written {
    pub roots: Vec<Vec<u8>>,
    /// Whether a scan would not find exactly the snapshot.
    pub differs: bool,
    /// How many extended attributes the filesystem would not take.
    pub refused_xattrs: u64,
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
    let new_owner = give_to_user.then(|| User::resolve(&setup.user)).transpose()?;
    let mut restore = Restore {
        coverage,
        hasher,
        open: Vec::new(),
        first_names: FirstNames::new(&files::temporary_prefix(&setup)),
        former_owner: 0,
        file: None,
        path: PathBuf::new(),
        written: Written::default(),
    };
    for item in files::items::receive(call) {
        let mut item = item?;
        if let Some(user) = &new_owner {
            restore.give(&mut item, user);
        }
        let applied = restore.apply(item);
        applied.context(format_args!("restoring {:?}", restore.path))?;
    }
    if restore.open.is_empty() { Ok(restore.written) } else { Err(unexpected_input()) }
}

struct Restore<'a> {
    coverage: Coverage,
    hasher: &'a BlockHasher,
    open: Vec<OpenDir>,
    first_names: FirstNames,
    /// Who owns the workspace in the snapshot.
    former_owner: u32,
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
    listing: Listing,
}

/// Where an entry is written.
struct Slot {
    name: CString,
    /// A mount has taken its place, so it is not in the open directory.
    aside: bool,
}

struct OpenFile {
    file: File,
    slot: Slot,
    meta: Meta,
    size: u64,
    written_to: u64,
    hashes: Vec<(u64, u64)>,
}

impl Restore<'_> {
    /// An ordinary user gets the whole workspace. Root can use anybody's files, so it gets only
    /// those of the workspace's former owner, and a database's stay with the database's user.
    fn give(&mut self, item: &mut Item, user: &User) {
        let in_workspace = match (&*item, self.open.first()) {
            (_, Some(root)) => root.path == Path::new(WORKSPACE),
            (Item::Enter { name, meta, .. }, None) => {
                self.former_owner = meta.uid;
                name == WORKSPACE_ROOT
            }
            _ => false,
        };
        let is_leaf = matches!(item, Item::Leaf { .. });
        if let (true, Item::Enter { meta, .. } | Item::Leaf { meta, .. }) = (in_workspace, item)
            && (user.uid != 0 || (meta.uid != 0 && meta.uid == self.former_owner))
        {
            self.written.differs |= (meta.uid, meta.gid) != (user.uid, user.gid);
            (meta.uid, meta.gid) = (user.uid, user.gid);
            if is_leaf && user.uid == 0 {
                meta.mode &= !Meta::SET_ID_BITS;
            }
        }
    }

    fn apply(&mut self, item: Item) -> io::Result<()> {
        if !matches!(item, Item::Block { .. }) {
            self.close_file()?;
        }
        match item {
            Item::Enter { name, meta, listing } => self.enter(CString::new(name)?, meta, listing),
            Item::Leave => self.leave(),
            Item::Leaf { name, meta, leaf, link } => {
                self.leaf(CString::new(name)?, meta, leaf, link)
            }
            Item::Block { index, pages, bytes } => self.block(index, pages, &bytes),
            Item::Inherited { name } => self.advance(&CString::new(name)?).map(drop),
            Item::Removed { name } => {
                let name = CString::new(name)?;
                if self.advance(&name)? {
                    self.written.differs |= self.remove(self.parent()?, &name, &self.path)?;
                }
                Ok(())
            }
            Item::SameBlocks { .. } | Item::SharedContent { .. } => {
                Err(ErrorKind::InvalidData.into())
            }
        }
    }

    fn parent(&self) -> io::Result<&Dir> {
        self.open.last().map(|open| &open.dir).ok_or_else(|| ErrorKind::InvalidData.into())
    }

    /// Moves on to `name`, and says whether something is there.
    fn advance(&mut self, name: &CStr) -> io::Result<bool> {
        let parent = self.open.last_mut().ok_or(ErrorKind::InvalidData)?;
        self.path = parent.path.join(component(name));
        if parent.listing == Listing::Complete {
            return Ok(parent.unnamed.remove(name));
        }
        match parent.dir.stat(name) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            found => found.map(|_| true),
        }
    }

    /// Notes an entry that a scan will step over, because the template has changed since.
    fn note_if_left_out(&mut self) {
        self.written.differs |= self.coverage.left_out().any(|out| *out == self.path);
    }

    /// The slot for the current entry.
    fn slot(&mut self, name: CString, is_mounted_over: bool) -> io::Result<Slot> {
        if !is_mounted_over {
            return Ok(Slot { name, aside: false });
        }
        self.written.differs = true;
        let top = self.open.first().ok_or(ErrorKind::InvalidData)?;
        Ok(Slot { name: self.first_names.set_aside(&top.dir, &top.path, &self.path)?, aside: true })
    }

    fn dir_of(&self, slot: &Slot) -> io::Result<&Dir> {
        match &self.first_names.aside {
            Some(aside) if slot.aside => Ok(&aside.dir),
            _ => self.parent(),
        }
    }

    fn enter(&mut self, name: CString, mut meta: Meta, listing: Listing) -> io::Result<()> {
        let (dir, existed) = if self.open.is_empty() {
            let (c_path, path) = index::root_path(&name);
            self.path = path.to_owned();
            self.written.roots.push(name.into_bytes());
            meta.xattrs.retain(|(name, _)| !is_mark(name));
            (Dir::open(c_path)?, true)
        } else {
            let mut existed = self.advance(&name)?;
            self.note_if_left_out();
            let slot = self.slot(name, existed && self.coverage.foreign.contains(&self.path))?;
            existed &= !slot.aside;
            let (parent, name) = (self.dir_of(&slot)?, &slot.name);
            if existed && parent.stat(name)?.kind() != FileKind::Directory {
                parent.remove(name, FileKind::File)?;
                existed = false;
            }
            if !existed {
                parent.make_dir(name)?;
            }
            (parent.child(name)?, existed)
        };
        let mut unnamed = BTreeSet::new();
        if existed {
            if listing == Listing::Complete {
                unnamed.extend(dir.names()?);
            }
            // The snapshot's attributes are set last, so that no entry inherits a default ACL.
            Xattrs::Of(dir.file()).clear()?;
        }
        self.open.push(OpenDir { dir, path: self.path.clone(), meta, unnamed, listing });
        Ok(())
    }

    fn leave(&mut self) -> io::Result<()> {
        let OpenDir { dir, path, meta, unnamed, .. } =
            self.open.pop().ok_or(ErrorKind::InvalidData)?;
        for name in &unnamed {
            self.path = path.join(component(name));
            self.written.differs |= self.remove(&dir, name, &self.path)?;
        }
        self.path = path;
        if let Some(aside) = self.first_names.aside.take_if(|_| self.open.is_empty()) {
            remove_all(&dir, &aside.name)?;
        }
        self.written.refused_xattrs += xattrs::write(Xattrs::Of(dir.file()), &meta.xattrs)?;
        set_meta(&dir, c".", &meta, FileKind::Directory)
    }

    /// Removes what the snapshot does not have, except what snapshots leave alone. Says whether a
    /// folder had to stay, because it leads to such a thing.
    fn remove(&self, parent: &Dir, name: &CStr, path: &Path) -> io::Result<bool> {
        let spared =
            || self.coverage.left_out().map(PathBuf::as_path).chain([Path::new(WORKSPACE)]);
        if spared().any(|spared| spared == path) {
            return Ok(false);
        } else if !spared().chain(self.coverage.mounts()).any(|below| below.starts_with(path))
            || parent.stat(name)?.kind() != FileKind::Directory
        {
            return remove_all(parent, name).map(|()| false);
        }
        let dir = parent.child(name)?;
        for child in dir.names()? {
            self.remove(&dir, &child, &path.join(component(&child)))?;
        }
        match parent.remove(name, FileKind::Directory) {
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::DirectoryNotEmpty | ErrorKind::ResourceBusy
                ) =>
            {
                Ok(true)
            }
            removed => removed.map(|()| false),
        }
    }

    fn leaf(
        &mut self,
        name: CString,
        meta: Meta,
        leaf: Leaf,
        link: Option<Vec<u8>>,
    ) -> io::Result<()> {
        let existed = self.advance(&name)?;
        self.note_if_left_out();
        let is_mounted_over =
            existed && self.coverage.mounts().any(|mount| mount.starts_with(&self.path));
        if existed && !is_mounted_over {
            remove_all(self.parent()?, &name)?;
        }
        let slot = self.slot(name, is_mounted_over)?;
        match link {
            Some(first) => self.link(slot, meta, leaf, Path::new(OsStr::from_bytes(&first))),
            None => self.create(slot, meta, leaf),
        }
    }

    fn link(&mut self, slot: Slot, meta: Meta, leaf: Leaf, first: &Path) -> io::Result<()> {
        let (dir, name) = self.first_names.open(first)?;
        match self.dir_of(&slot)?.make_hard_link(&slot.name, &dir, &name) {
            Err(error)
                if matches!(error.kind(), ErrorKind::CrossesDevices | ErrorKind::TooManyLinks) => {}
            linked => return linked,
        }
        // This filesystem cannot give the file another name, so it gets a copy.
        self.written.differs = true;
        self.first_names.replace(first, &self.path);
        self.create(slot, meta, leaf)?;
        if self.file.is_some() {
            let original = dir.open_file(&name)?;
            let mut blocks = Blocks::of(&original, &dir.stat(&name)?)?;
            while let Some(block) = blocks.next(Vec::new())? {
                self.block(block.index, block.pages, &block.bytes)?;
            }
        }
        Ok(())
    }

    fn create(&mut self, slot: Slot, meta: Meta, leaf: Leaf) -> io::Result<()> {
        let (parent, name) = (self.dir_of(&slot)?, &slot.name);
        match leaf {
            Leaf::Symlink { target } => {
                parent.make_symlink(name, &CString::new(target)?)?;
                set_meta(parent, name, &meta, FileKind::Symlink)?;
            }
            Leaf::Fifo => {
                parent.make_fifo(name)?;
                let refused = xattrs::write(Xattrs::At(parent, name), &meta.xattrs)?;
                set_meta(parent, name, &meta, FileKind::Fifo)?;
                self.written.refused_xattrs += refused;
            }
            Leaf::File { size } => {
                let file = parent.create_file(name)?;
                self.file =
                    Some(OpenFile { file, slot, meta, size, written_to: 0, hashes: Vec::new() });
            }
        }
        Ok(())
    }

    fn block(&mut self, index: u64, pages: u16, bytes: &[u8]) -> io::Result<()> {
        let open = self.file.as_mut().ok_or(ErrorKind::InvalidData)?;
        let end = files::items::write_block(&open.file, index, pages, bytes)?;
        open.written_to = open.written_to.max(end);
        if open.size > BLOCK as u64 {
            open.hashes.push((index, self.hasher.hash(pages, bytes)));
        }
        Ok(())
    }

    fn close_file(&mut self) -> io::Result<()> {
        let Some(OpenFile { file, slot, meta, size, written_to, hashes }) = self.file.take() else {
            return Ok(());
        };
        if written_to != size {
            file.set_len(size)?;
        }
        self.written.refused_xattrs += xattrs::write(Xattrs::Of(&file), &meta.xattrs)?;
        // Closed first, because FUSE writes back on close, which would move the mtime.
        sys::close(file)?;
        let parent = self.dir_of(&slot)?;
        set_meta(parent, &slot.name, &meta, FileKind::File)?;
        if !hashes.is_empty() {
            let stat = parent.stat(&slot.name)?;
            self.written.block_hashes.insert((stat.device, stat.inode), Arc::new(hashes));
        }
        Ok(())
    }
}

fn set_meta(dir: &Dir, name: &CStr, meta: &Meta, kind: FileKind) -> io::Result<()> {
    // In this order, because a change of owner clears the setuid bit.
    dir.set_owner(name, meta.uid, meta.gid)?;
    if kind != FileKind::Symlink {
        dir.set_mode(name, meta.mode)?;
    }
    dir.set_modified(name, meta.modified)
}

pub fn remove_all(parent: &Dir, name: &CStr) -> io::Result<()> {
    let kind = parent.stat(name)?.kind();
    if kind == FileKind::Directory {
        let dir = parent.child(name)?;
        dir.names()?.iter().try_for_each(|child| remove_all(&dir, child))?;
    }
    parent.remove(name, kind)
}

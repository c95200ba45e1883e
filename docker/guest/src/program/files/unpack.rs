//! Writes a tree from the host: an uploaded tar, a seed, or the changes to a synced folder.
//!
//! Unlike a restore, this runs as the user and beside their processes, so each entry is checked
//! and replaced atomically, as by a call of its own.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use super::attributes::{Attributes, open_directory};
use super::paths::{Follow, resolve, under};
use super::temporary::Temporary;
use super::{FileCall, items, read, remove};
use crate::program::disk_watch::{self, Allowance};
use crate::program::fault::{Context, Result, unexpected_input};
use crate::program::sys;
use crate::protocol::{FileKind, Item, Leaf, Meta, TreeSource, WORKSPACE};

pub fn unpack(files: &FileCall, root: &Path, source: TreeSource) -> Result<()> {
    let mut unpack = Unpack { files, root, source, directories: BTreeMap::new() };
    // Even after a failure, so that no directory is left more open than it should be.
    unpack.entries().and(unpack.finish_directories())
}

struct Unpack<'a> {
    files: &'a FileCall<'a>,
    root: &'a Path,
    source: TreeSource,
    /// Their modes and times are set last, so that neither gets in the way of their entries.
    directories: BTreeMap<PathBuf, Attributes>,
}

impl Unpack<'_> {
    fn entries(&mut self) -> Result<()> {
        let had_root = self.root.is_dir();
        if self.source == TreeSource::Tar {
            self.open(self.files.target(self.root, Follow::Yes)?, None)?;
        }
        let mut items = items::receive(self.files.call);
        while let Some(item) = items.next().transpose()? {
            self.files.guest.tenure.check()?;
            match &item {
                // The folder keeps its mode, as it may be `/workspace`.
                Item::Enter { name, .. }
                    if name.is_empty() && had_root && self.source == TreeSource::Tar => {}
                Item::Enter { name, meta, .. } => self.directory(&under(self.root, name), meta)?,
                Item::Leaf { .. } => self.leaf(&item, &mut items)?,
                Item::Removed { name } => self.remove(&under(self.root, name))?,
                // The content of a file that was already in place.
                Item::Block { .. } => {}
                _ => return Err(unexpected_input()),
            }
        }
        Ok(())
    }

    fn directory(&mut self, path: &Path, meta: &Meta) -> Result<()> {
        let is_in_the_way = fs::symlink_metadata(path).is_ok_and(|existing| match self.source {
            TreeSource::Tar => false,
            // An image's /bin and /lib are symlinks, and must stay so.
            TreeSource::Seed => !path.is_dir(),
            TreeSource::Sync => !existing.is_dir(),
        });
        if is_in_the_way {
            self.remove(path)?;
        }
        // A seed must not lock the user out of `/workspace`, or change the image's own directories.
        let is_in_workspace = path.parent().is_some_and(|parent| parent.starts_with(WORKSPACE));
        if self.source == TreeSource::Seed && !is_in_workspace && path.is_dir() {
            return self.open(resolve(path, Follow::Yes)?, None);
        }
        self.open(self.files.target(path, Follow::Yes)?, Some(meta.into()))
    }

    /// Readies a directory for its entries. In the end it gets `attributes`, or its old mode.
    fn open(&mut self, path: PathBuf, attributes: Option<Attributes>) -> Result<()> {
        let _changing = self.files.guest.changing();
        let old_mode = open_directory(self.files.user, &path)?;
        let restored = old_mode.map(|mode| Attributes { mode: Some(mode), modified: None });
        self.directories.extend(attributes.or(restored).map(|attributes| (path, attributes)));
        Ok(())
    }

    fn finish_directories(&self) -> Result<()> {
        let _changing = self.files.guest.changing();
        let finish = |(path, attributes): (&PathBuf, &Attributes)| match read::describe(path)? {
            // It may be another user's, in which case setting them would fail.
            now if Attributes::from(&now) == *attributes => Ok(()),
            _ => attributes.set_at(path).at(path),
        };
        self.directories.iter().rev().map(finish).fold(Ok(()), Result::and)
    }

    fn remove(&self, path: &Path) -> Result<()> {
        let _locked = self.files.guest.changing_files();
        remove::remove(&self.files.target(path, Follow::No)?, true)
    }

    fn leaf(&self, item: &Item, blocks: impl Iterator<Item = Result<Item>>) -> Result<()> {
        let Item::Leaf { name, meta, leaf, link } = item else { return Err(unexpected_input()) };
        let (path, guest) = (under(self.root, name), self.files.guest);
        match (self.source != TreeSource::Tar).then(|| read::describe(&path)) {
            Some(Ok(existing)) if existing.matches(item) => return Ok(()),
            Some(Ok(existing)) if existing.kind == FileKind::Directory => self.remove(&path)?,
            _ => {}
        }
        let (path, attributes) = (self.files.target(&path, Follow::No)?, Attributes::from(meta));
        if let (None, Leaf::File { .. }) = (link, leaf) {
            // A sandbox that is past its disk limit still gets its template's files.
            let allowance = match self.source {
                TreeSource::Tar => disk_watch::admit_write(guest),
                TreeSource::Seed | TreeSource::Sync => Allowance::default(),
            };
            let upload = self.files.upload(&path, attributes, allowance);
            return upload.receive_copy(blocks, (meta.uid, meta.gid));
        }
        let _locked = guest.changing_files();
        let temporary = Temporary::beside(guest, &path)?;
        let new = &temporary.path;
        let made = match (link, leaf) {
            (Some(first), _) => fs::hard_link(under(self.root, first), new),
            (_, Leaf::Symlink { target }) => symlink(OsStr::from_bytes(target), new)
                .and_then(|()| Attributes { mode: None, ..attributes }.set_at(new)),
            _ => sys::make_fifo(new).and_then(|()| attributes.set_at(new)),
        };
        made.and_then(|()| fs::rename(new, &path)).at(&path)
    }
}

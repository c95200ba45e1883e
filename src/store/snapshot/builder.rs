//! Applies a guest's stream of changes to the last snapshot's tree, trusting none of it.

mod paged;
mod tally;

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use holdover_guest::protocol::{
    self, Item, Limits, Listing, SYSTEM_ROOT, WORKSPACE, WORKSPACE_ROOT, is_valid_name,
};

use super::tree::{Block, Content, Entries, Leaf, Meta, Node, Root, block_length};
use super::{Reader, Writer};
use crate::model::{Error, Result};
use paged::Paged;
use tally::Tally;

/// Well above what the names, link targets and attributes of a real entry take on average.
const METADATA_PER_ENTRY: u64 = 1024;

/// The most that a tree's link targets and attributes may take, since they are held in memory.
pub fn max_metadata(limits: Limits) -> u64 {
    limits.entries.max(1 << 16).saturating_mul(METADATA_PER_ENTRY)
}

pub fn xattr_bytes(xattrs: &[(Vec<u8>, Vec<u8>)]) -> usize {
    xattrs.iter().map(|(name, value)| 64 + name.len() + value.len()).sum()
}

pub struct Builder<'a, 'w> {
    reader: Reader<'a>,
    writer: &'a mut Writer<'w>,
    limits: Limits,
    top: Level,
    open: Vec<Level>,
    file: Option<OpenFile>,
    entries: u64,
    metadata: u64,
    /// The content that has arrived.
    pub bytes: u64,
    /// The content of the files that have several names, by the guest's id for each.
    shared: HashMap<u64, Content>,
    tally: Tally<'a>,
}

/// A directory that is being built.
#[derive(Default)]
struct Level {
    name: Vec<u8>,
    path: PathBuf,
    meta: Meta,
    /// The base's entries that the guest has not mentioned so far.
    old: Entries,
    /// Whether those come from the image's listing, as the base has not changed this directory.
    was_inherited: bool,
    /// Set if the guest gives only its changes. Then `old` has only the pages that those are in.
    changed: Option<Paged>,
    new: Entries,
    last_name: Vec<u8>,
}

struct OpenFile {
    name: Vec<u8>,
    meta: Meta,
    link: Option<Vec<u8>>,
    size: u64,
    blocks: Vec<Block>,
    old: Option<Node>,
    old_blocks: Vec<Block>,
    shared_id: Option<u64>,
}

fn invalid(what: &str) -> Error {
    Error::Guest(format!("its snapshot has {what}"))
}

fn over(what: &str, limit: u64) -> Error {
    Error::OverLimit(format!("{what}, {limit}"))
}

/// The guest's base differs from ours. As with damage, a full capture repairs that.
fn out_of_step() -> Error {
    Error::Corrupt("the sandbox's changes do not fit the last snapshot".into())
}

impl<'a, 'w> Builder<'a, 'w> {
    pub fn new(reader: Reader<'a>, writer: &'a mut Writer<'w>, base: Root, limits: Limits) -> Self {
        let top = Level { old: base.0, ..Level::default() };
        Self {
            reader,
            writer,
            limits,
            top,
            open: Vec::new(),
            file: None,
            entries: 0,
            metadata: 0,
            bytes: 0,
            shared: HashMap::new(),
            tally: Tally::default(),
        }
    }

    /// Lets it count the image's files that were removed. `read` gives the image's paths.
    #[must_use]
    pub fn with_image_paths(mut self, read: impl FnOnce() -> Result<Vec<u8>> + 'a) -> Self {
        self.tally.read_image = Some(Box::new(read));
        self
    }

    pub fn apply(&mut self, item: Item) -> Result<()> {
        if !matches!(
            item,
            Item::Block { .. } | Item::SameBlocks { .. } | Item::SharedContent { .. }
        ) {
            self.close_file()?;
        }
        match item {
            Item::Enter { name, meta, listing } => self.enter(name, meta, listing),
            Item::Block { index, pages, bytes } => self.block(index, pages, &bytes),
            Item::SameBlocks { index, count } => self.same_blocks(index, count),
            Item::SharedContent { id } => {
                let file = self.file.as_mut().ok_or_else(|| invalid("content outside any file"))?;
                file.shared_id = Some(id);
                Ok(())
            }
            _ if self.open.is_empty() => Err(invalid("an entry outside any directory")),
            Item::Leave => self.leave(),
            Item::Leaf { name, meta, leaf, link } => self.leaf(name, meta, leaf, link),
            Item::Inherited { name } => {
                let old = self.take_old(&name)?;
                self.place(name, old, Node::Inherited)
            }
            Item::Removed { name } => {
                let old = self.take_old(&name)?.ok_or_else(out_of_step)?;
                self.count_removed(&name, &old)
            }
        }
    }

    /// The new tree, and how many files differ from the base.
    pub fn finish(self) -> Result<(Root, u64)> {
        let root = Root(self.top.new);
        if !self.open.is_empty() || root.workspace().is_none() {
            return Err(invalid("no end, or no workspace"));
        }
        Ok((root, self.tally.changed_files))
    }

    fn level(&mut self) -> &mut Level {
        self.open.last_mut().unwrap_or(&mut self.top)
    }

    /// Moves on to `name` in the open directory, and gives what the base has there.
    fn take_old(&mut self, name: &[u8]) -> Result<Option<Node>> {
        self.entries += 1;
        // Each entry may also stand for one that was removed.
        if self.entries > 2 * self.limits.entries + 2 {
            return Err(over(
                "there are more files than `max_snapshot_entries`",
                self.limits.entries,
            ));
        }
        let level = self.open.last_mut().unwrap_or(&mut self.top);
        if !is_valid_name(name) || name <= level.last_name.as_slice() {
            return Err(invalid("a name that is invalid or out of order"));
        }
        name.clone_into(&mut level.last_name);
        if let Some(paged) = &mut level.changed {
            paged.reach(&mut self.reader, name, &mut level.old)?;
        }
        let old = level.old.remove(name);
        // What comes again as it was is not written again, though it is in no table that was read.
        match &old {
            Some(Node::Directory(directory)) => self.writer.keep(directory.pages.iter().copied()),
            Some(Node::Leaf(Leaf { content: Content::File { blocks, .. }, .. })) => {
                self.writer.keep(blocks.objects())
            }
            _ => {}
        }
        Ok(old)
    }

    fn checked(&mut self, meta: protocol::Meta, extra: usize) -> Result<Meta> {
        self.metadata += (extra + xattr_bytes(&meta.xattrs)) as u64;
        if self.metadata > max_metadata(self.limits) {
            return Err(Error::OverLimit(
                "its links and attributes are too large for `max_snapshot_entries`".into(),
            ));
        }
        if meta.mode > 0o7777
            || meta.modified.nanos >= 1_000_000_000
            || !meta.xattrs.iter().all(|(name, _)| protocol::Meta::keeps_xattr(name))
        {
            return Err(invalid("impossible attributes"));
        }
        Ok(meta.into())
    }

    /// The path in the sandbox of `name` in the open directory.
    fn path_of(&self, name: &[u8]) -> PathBuf {
        match self.open.last() {
            Some(level) => level.path.join(OsStr::from_bytes(name)),
            None if name == SYSTEM_ROOT => "/".into(),
            None => WORKSPACE.into(),
        }
    }

    fn count_removed(&mut self, name: &[u8], old: &Node) -> Result<()> {
        let path = self.path_of(name);
        let files = self.tally.files(&mut self.reader, &path, old)?;
        // An image's listing may have an empty directory that only led to some template's mount.
        let at_least = u64::from(!self.level().was_inherited);
        self.tally.add(files.max(at_least));
        Ok(())
    }

    fn place(&mut self, name: Vec<u8>, old: Option<Node>, new: Node) -> Result<()> {
        match (&old, &new) {
            (Some(old @ Node::Directory(_)), _) => self.count_removed(&name, old)?,
            (_, Node::Leaf(_)) if old.as_ref() != Some(&new) => self.tally.add(1),
            _ => {}
        }
        self.level().new.insert(name, new);
        Ok(())
    }

    fn enter(&mut self, name: Vec<u8>, meta: protocol::Meta, listing: Listing) -> Result<()> {
        if self.open.is_empty() && name != WORKSPACE_ROOT && name != SYSTEM_ROOT {
            return Err(invalid("an unknown root"));
        } else if self.open.len() > self.limits.depth as usize {
            let limit = self.limits.depth.into();
            return Err(over("directories are nested deeper than `max_snapshot_depth`", limit));
        }
        let meta = self.checked(meta, 0)?;
        let (old, path) = (self.take_old(&name)?, self.path_of(&name));
        let was_inherited = match &old {
            Some(old) => *old == Node::Inherited,
            None => self.open.is_empty() && name == SYSTEM_ROOT,
        };
        let mut changed = None;
        let old = match (old, listing) {
            (Some(Node::Directory(directory)), Listing::Changes) => {
                changed = Some(Paged::new(directory));
                Entries::new()
            }
            (Some(Node::Directory(directory)), _) => self.reader.entries(&directory)?,
            (_, Listing::Changes) => return Err(out_of_step()),
            _ if was_inherited => self.tally.inherited_entries(&path)?,
            (old, Listing::Complete) => {
                self.tally.add(u64::from(old.is_some()));
                Entries::new()
            }
        };
        self.open.push(Level { name, path, meta, old, was_inherited, changed, ..Level::default() });
        Ok(())
    }

    fn leave(&mut self) -> Result<()> {
        let level = self.level();
        if level.changed.is_some() {
            level.new.append(&mut level.old);
        }
        for (name, gone) in std::mem::take(&mut level.old) {
            self.count_removed(&name, &gone)?;
        }
        let Some(Level { name, meta, new, changed, .. }) = self.open.pop() else { return Ok(()) };
        let directory = match changed {
            Some(paged) => paged.finish(&mut self.reader, self.writer, meta, new)?,
            None => self.writer.put_directory(meta, &new)?,
        };
        self.level().new.insert(name, directory);
        Ok(())
    }

    fn leaf(
        &mut self,
        name: Vec<u8>,
        meta: protocol::Meta,
        leaf: protocol::Leaf,
        link: Option<Vec<u8>>,
    ) -> Result<()> {
        let is_plain = |path: &Vec<u8>| {
            path.strip_prefix(b"/")
                .is_some_and(|rest| rest.split(|byte| *byte == b'/').all(is_valid_name))
        };
        if !link.as_ref().is_none_or(is_plain) {
            return Err(invalid("a hard link to no plain path"));
        }
        let target_length =
            if let protocol::Leaf::Symlink { target } = &leaf { target.len() } else { 0 };
        let meta = self.checked(meta, target_length + link.as_ref().map_or(0, Vec::len))?;
        let old = self.take_old(&name)?;
        let content = match leaf {
            protocol::Leaf::File { size } if i64::try_from(size).is_ok() => {
                let old_blocks = match &old {
                    Some(Node::Leaf(Leaf { content: Content::File { blocks, .. }, .. })) => {
                        self.reader.blocks(blocks)?
                    }
                    _ => Vec::new(),
                };
                self.writer.keep(old_blocks.iter().map(|block| block.id));
                self.file = Some(OpenFile {
                    name,
                    meta,
                    link,
                    size,
                    blocks: Vec::new(),
                    old,
                    old_blocks,
                    shared_id: None,
                });
                return Ok(());
            }
            protocol::Leaf::Symlink { target }
                if (1..4096).contains(&target.len()) && !target.contains(&0) =>
            {
                Content::Symlink(target)
            }
            protocol::Leaf::Fifo => Content::Fifo,
            _ => return Err(invalid("an impossible file or symlink")),
        };
        self.place(name, old, Node::Leaf(Leaf { meta, link, content }))
    }

    fn block(&mut self, index: u64, pages: u16, bytes: &[u8]) -> Result<()> {
        // Counted as the guest counts, by the pages that are really there.
        self.bytes +=
            (bytes.len() as u64).min(u64::from(pages.count_ones()) * protocol::PAGE as u64);
        if self.bytes > self.limits.bytes {
            return Err(over("the files take more than `max_snapshot_bytes`", self.limits.bytes));
        }
        let file = self.file.as_mut().ok_or_else(|| invalid("a block outside any file"))?;
        if pages == 0
            || block_length(file.size, index) != Some(bytes.len())
            || file.blocks.last().is_some_and(|last| last.index >= index)
        {
            return Err(invalid("a block that does not fit its file"));
        }
        file.blocks.push(Block { index, pages, id: self.writer.put(bytes)? });
        Ok(())
    }

    fn same_blocks(&mut self, index: u64, count: u64) -> Result<()> {
        let file = self.file.as_mut().ok_or_else(|| invalid("a block outside any file"))?;
        let Some(Node::Leaf(Leaf { content: Content::File { size: old_size, .. }, .. })) =
            &file.old
        else {
            return Err(out_of_step());
        };
        let old = &file.old_blocks;
        let first = old.partition_point(|block| block.index < index);
        let run = old[first..].get(..count as usize).ok_or_else(out_of_step)?;
        let fits = |(block, expected): (&Block, u64)| {
            block.index == expected
                && block_length(file.size, expected) == block_length(*old_size, expected)
        };
        if !run.iter().zip(index..=u64::MAX).all(fits)
            || file.blocks.last().is_some_and(|last| last.index >= index)
        {
            return Err(out_of_step());
        }
        file.blocks.extend(run);
        Ok(())
    }

    fn close_file(&mut self) -> Result<()> {
        let Some(OpenFile { name, meta, link, size, blocks, old, shared_id, .. }) =
            self.file.take()
        else {
            return Ok(());
        };
        let content = match shared_id.and_then(|id| self.shared.get(&id)) {
            Some(content @ Content::File { size: first, .. })
                if *first == size && blocks.is_empty() =>
            {
                content.clone()
            }
            Some(_) => return Err(invalid("a file whose names differ in content")),
            None => {
                let content = self.writer.put_file(size, blocks)?;
                self.shared.extend(shared_id.map(|id| (id, content.clone())));
                content
            }
        };
        self.place(name, old, Node::Leaf(Leaf { meta, link, content }))
    }
}

//! Applies a guest's stream of changes to the last snapshot's tree, trusting none of it.

use holdover_guest::protocol::{
    self, Item, Limits, Listing, SYSTEM_ROOT, WORKSPACE_ROOT, is_valid_name,
};

use super::tree::{Block, Content, Entries, Leaf, Meta, Node, Root, block_length};
use super::{Reader, Writer};
use crate::{Error, Result};

/// Well above what the names, link targets and attributes of a real entry take on average.
const METADATA_PER_ENTRY: u64 = 1024;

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
    changed_files: u64,
}

/// A directory that is being built.
#[derive(Default)]
struct Level {
    name: Vec<u8>,
    meta: Meta,
    /// The base's entries that the guest has not mentioned so far.
    old: Entries,
    keeps_old: bool,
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
    old_blocks: Option<Vec<Block>>,
}

fn invalid(what: &str) -> Error {
    Error::Guest(format!("its snapshot has {what}"))
}

/// The guest's idea of the base is not ours. Like damage, a full capture mends that.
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
            changed_files: 0,
        }
    }

    pub fn apply(&mut self, item: Item) -> Result<()> {
        if !matches!(item, Item::Block { .. } | Item::SameBlocks { .. }) {
            self.close_file()?;
        }
        match item {
            Item::Enter { name, meta, listing } => self.enter(name, meta, listing),
            Item::Block { index, pages, bytes } => self.block(index, pages, &bytes),
            Item::SameBlocks { index, count } => self.same_blocks(index, count),
            _ if self.open.is_empty() => Err(invalid("an entry outside any directory")),
            Item::Leave => self.leave(),
            Item::Leaf { name, meta, leaf, link } => self.leaf(name, meta, leaf, link),
            Item::Inherited { name } => {
                let old = self.take_old(&name)?;
                self.place(name, old, Node::Inherited);
                Ok(())
            }
            Item::Removed { name } => {
                let old = self.take_old(&name)?.ok_or_else(out_of_step)?;
                self.count_removed(&old);
                Ok(())
            }
        }
    }

    /// The new tree, and how many files differ from the base.
    pub fn finish(self) -> Result<(Root, u64)> {
        let root = Root(self.top.new);
        if !self.open.is_empty() || root.workspace().is_none() {
            return Err(invalid("no end, or no workspace"));
        }
        Ok((root, self.changed_files))
    }

    fn level(&mut self) -> &mut Level {
        self.open.last_mut().unwrap_or(&mut self.top)
    }

    /// Moves on to `name` in the open directory, and gives what the base has there.
    fn take_old(&mut self, name: &[u8]) -> Result<Option<Node>> {
        self.entries += 1;
        // Each entry may also stand for one that was removed.
        if self.entries > 2 * self.limits.entries + 2 {
            return Err(Error::OverLimit(format!(
                "there are more files than `max_snapshot_entries`, {}",
                self.limits.entries
            )));
        }
        let level = self.level();
        if !is_valid_name(name) || name <= level.last_name.as_slice() {
            return Err(invalid("a name that is invalid or out of order"));
        }
        name.clone_into(&mut level.last_name);
        Ok(level.old.remove(name))
    }

    fn checked(&mut self, meta: protocol::Meta, extra: usize) -> Result<Meta> {
        self.metadata += (extra
            + meta.xattrs.iter().map(|(name, value)| 64 + name.len() + value.len()).sum::<usize>())
            as u64;
        if self.metadata > self.limits.entries.max(1 << 16) * METADATA_PER_ENTRY {
            return Err(Error::OverLimit(
                "its links and attributes are too large for `max_snapshot_entries`".into(),
            ));
        }
        let is_users = |name: &[u8]| name.starts_with(b"user.") && !name.contains(&0);
        if meta.mode > 0o7777
            || meta.modified.nanos >= 1_000_000_000
            || !meta.xattrs.iter().all(|(name, _)| is_users(name))
        {
            return Err(invalid("impossible attributes"));
        }
        Ok(meta.into())
    }

    fn count_removed(&mut self, old: &Node) {
        self.changed_files = self.changed_files.saturating_add(old.totals().files.max(1));
    }

    fn place(&mut self, name: Vec<u8>, old: Option<Node>, new: Node) {
        match (&old, &new) {
            (Some(old @ Node::Directory(_)), _) => self.count_removed(old),
            (_, Node::Leaf(_)) if old.as_ref() != Some(&new) => self.changed_files += 1,
            _ => {}
        }
        self.level().new.insert(name, new);
    }

    fn enter(&mut self, name: Vec<u8>, meta: protocol::Meta, listing: Listing) -> Result<()> {
        if self.open.is_empty() && name != WORKSPACE_ROOT && name != SYSTEM_ROOT {
            return Err(invalid("an unknown root"));
        } else if self.open.len() > self.limits.depth as usize {
            return Err(Error::OverLimit(format!(
                "directories are nested deeper than `max_snapshot_depth`, {}",
                self.limits.depth
            )));
        }
        let meta = self.checked(meta, 0)?;
        let old = match (self.take_old(&name)?, listing) {
            (Some(Node::Directory(directory)), _) => self.reader.entries(&directory)?,
            (_, Listing::Changes) => return Err(out_of_step()),
            (old, Listing::Complete) => {
                self.changed_files += u64::from(matches!(old, Some(Node::Leaf(_))));
                Entries::new()
            }
        };
        self.open.push(Level {
            name,
            meta,
            old,
            keeps_old: listing == Listing::Changes,
            ..Level::default()
        });
        Ok(())
    }

    fn leave(&mut self) -> Result<()> {
        let Some(Level { name, meta, mut old, keeps_old, mut new, .. }) = self.open.pop() else {
            return Ok(());
        };
        if keeps_old {
            new.append(&mut old);
        }
        old.values().for_each(|gone| self.count_removed(gone));
        let directory = self.writer.put_directory(meta, &new)?;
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
                self.file = Some(OpenFile {
                    name,
                    meta,
                    link,
                    size,
                    blocks: Vec::new(),
                    old,
                    old_blocks: None,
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
        self.place(name, old, Node::Leaf(Leaf { meta, link, content }));
        Ok(())
    }

    fn block(&mut self, index: u64, pages: u16, bytes: &[u8]) -> Result<()> {
        // Counted as the guest counts, by the pages that are really there.
        self.bytes +=
            (bytes.len() as u64).min(u64::from(pages.count_ones()) * protocol::PAGE as u64);
        if self.bytes > self.limits.bytes {
            return Err(Error::OverLimit(format!(
                "the files take more than `max_snapshot_bytes`, {}",
                self.limits.bytes
            )));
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
        let Some(Node::Leaf(Leaf {
            content: Content::File { size: old_size, blocks, .. }, ..
        })) = &file.old
        else {
            return Err(out_of_step());
        };
        let old = match &mut file.old_blocks {
            Some(old) => old,
            unread => unread.insert(self.reader.blocks(blocks)?),
        };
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
        let Some(OpenFile { name, meta, link, size, blocks, old, .. }) = self.file.take() else {
            return Ok(());
        };
        let content = self.writer.put_file(size, blocks)?;
        self.place(name, old, Node::Leaf(Leaf { meta, link, content }));
        Ok(())
    }
}

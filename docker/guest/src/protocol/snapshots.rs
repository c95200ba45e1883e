//! A tree of files, or the changes to one, as a flat stream of [`Item`]s.
//!
//! Items come depth first, and in order of name within a directory. The top level has the
//! directory [`WORKSPACE_ROOT`], and [`SYSTEM_ROOT`] before it when the whole filesystem is saved.

use std::io::{self, Read};
use std::ops::Range;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::wire::{wire_enum, wire_struct};

/// The top-level name of `/`, as a difference from the image.
pub const SYSTEM_ROOT: &[u8] = b"system";

/// The top-level name of `/workspace`.
pub const WORKSPACE_ROOT: &[u8] = b"workspace";

/// Files are cut at multiples of this.
pub const BLOCK: usize = 64 * 1024;

/// Holes are kept to this precision. A block's mask has a bit for each page that holds data.
pub const PAGE: usize = BLOCK / 16;

wire_enum! {
    /// One step through a tree.
    Item {
        /// A directory. Its entries follow, up to the matching `Leave`.
        0 => Enter { name: Vec<u8>, meta: Meta, listing: Listing },
        /// Ends a directory.
        1 => Leave,
        /// Anything but a directory. `link` is the absolute path of an earlier name of the same
        /// inode. A file's blocks follow it in order; those left out are holes. In a restore, a
        /// link has none.
        2 => Leaf { name: Vec<u8>, meta: Meta, leaf: Leaf, link: Option<Vec<u8>> },
        /// One block of the last file.
        3 => Block { index: u64, pages: u16, bytes: Vec<u8> },
        /// A run of the last file's blocks that are as in the base snapshot.
        4 => SameBlocks { index: u64, count: u64 },
        /// A name that is as the image supplied it, or that snapshots leave alone.
        5 => Inherited { name: Vec<u8> },
        /// A name that the base snapshot has, and that is gone or is to go.
        6 => Removed { name: Vec<u8> },
        /// The last file is an inode with several names. Its blocks follow only the first time that
        /// a capture gives this `id`.
        7 => SharedContent { id: u64 },
    }
}

wire_enum! {
    /// What a directory's entries stand for.
    #[derive(Copy)]
    Listing {
        /// All that it holds.
        0 => Complete,
        /// How it differs from the base snapshot, or in a restore from what is there.
        1 => Changes,
    }
}

wire_enum! {
    /// The kinds of entry that hold no others.
    Leaf {
        /// A regular file.
        0 => File { size: u64 },
        /// A symbolic link.
        1 => Symlink { target: Vec<u8> },
        /// A named pipe.
        2 => Fifo,
    }
}

wire_struct! {
    /// A moment, counted from the Unix epoch.
    #[derive(Copy, Default, PartialOrd, Ord, Hash)]
    Time {
        /// Whole seconds.
        seconds: i64,
        /// The fraction.
        nanos: u32,
    }
}

wire_struct! {
    /// What is kept of an entry besides its content.
    #[derive(Default)]
    Meta {
        /// Permission bits.
        mode: u32,
        /// Owner.
        uid: u32,
        /// Group.
        gid: u32,
        /// When its content last changed.
        modified: Time,
        /// The extended attributes that [`Meta::keeps_xattr`] accepts, in order of name.
        xattrs: Vec<(Vec<u8>, Vec<u8>)>,
    }
}

impl Meta {
    /// Setuid and setgid, which a file must lose when it becomes root's.
    pub const SET_ID_BITS: u32 = 0o6000;

    /// The extended attribute that holds a file's ACL.
    pub const ACCESS_ACL: &[u8] = b"system.posix_acl_access";

    /// The extended attribute that holds the ACL for what is made in a directory.
    pub const DEFAULT_ACL: &[u8] = b"system.posix_acl_default";

    /// Whether snapshots keep the extended attribute `name`.
    pub fn keeps_xattr(name: &[u8]) -> bool {
        (name.starts_with(b"user.") && !name.contains(&0))
            || name == Self::ACCESS_ACL
            || name == Self::DEFAULT_ACL
    }
}

wire_struct! {
    /// The bounds on a snapshot.
    #[derive(Copy, Default)]
    Limits {
        /// Bytes of file content, holes aside.
        bytes: u64,
        /// Files, directories and links.
        entries: u64,
        /// Directories within one another.
        depth: u32,
    }
}

wire_struct! {
    /// What else a capture found.
    Captured {
        /// Sockets, devices and extended attributes that are not saved, or could not be restored.
        skipped: u64,
        /// Whether anything was running, and so may write again.
        busy: bool,
        /// Whether it walked the workspace, and did not follow the journal.
        walked: bool,
        /// Services that ended without being told to.
        finished_services: Vec<String>,
    }
}

/// Whether `name` can be one component of a path.
pub fn is_valid_name(name: &[u8]) -> bool {
    !matches!(name, b"" | b"." | b"..")
        && name.len() <= 255
        && !name.iter().any(|byte| matches!(byte, b'/' | 0))
}

/// The stretches of a block of `length` bytes that `pages` marks as data.
pub fn data_runs(pages: u16, length: usize) -> impl Iterator<Item = Range<usize>> {
    let mut left = u32::from(pages);
    std::iter::from_fn(move || {
        let first = (left != 0).then(|| left.trailing_zeros())?;
        let end = first + (left >> first).trailing_ones();
        left &= u32::MAX << end;
        let run = first as usize * PAGE..length.min(end as usize * PAGE);
        (!run.is_empty()).then_some(run)
    })
}

/// The mask of the pages of a block that are not all zeros.
pub fn pages_with_data(block: &[u8]) -> u16 {
    let with_data =
        block.chunks(PAGE).enumerate().filter(|(_, page)| **page != [0; PAGE][..page.len()]);
    with_data.fold(0, |pages, (number, _)| pages | 1 << number)
}

/// Cuts `content` into blocks. The last is always short, and may be empty.
pub fn blocks_of(mut content: impl Read) -> impl Iterator<Item = io::Result<Item>> {
    let mut next = Some(0);
    std::iter::from_fn(move || {
        let (index, mut bytes) = (next.take()?, Vec::with_capacity(BLOCK));
        Some((&mut content).take(BLOCK as u64).read_to_end(&mut bytes).map(|length| {
            next = (length == BLOCK).then_some(index + 1);
            bytes.shrink_to_fit();
            Item::Block { index, pages: pages_with_data(&bytes), bytes }
        }))
    })
}

/// Gathers items into messages of a useful size.
#[derive(Debug, Default)]
pub struct Batch {
    items: Vec<Item>,
    bytes: usize,
}

impl Batch {
    /// Adds an item, and gives the batch back once it is full.
    pub fn push(&mut self, item: Item) -> Option<Vec<Item>> {
        let attributes =
            |meta: &Meta| -> usize { meta.xattrs.iter().map(|(k, v)| k.len() + v.len()).sum() };
        self.bytes += 128
            + match &item {
                Item::Block { bytes, .. } => bytes.len(),
                Item::Removed { name } => name.len(),
                Item::Enter { name, meta, .. } => name.len() + attributes(meta),
                Item::Leaf { name, meta, leaf, link } => {
                    let target = if let Leaf::Symlink { target } = leaf { target.len() } else { 0 };
                    name.len() + attributes(meta) + target + link.as_ref().map_or(0, Vec::len)
                }
                _ => 0,
            };
        self.items.push(item);
        (self.bytes >= BLOCK).then(|| self.finish())
    }

    /// Gives whatever has been gathered.
    pub fn finish(&mut self) -> Vec<Item> {
        std::mem::take(self).items
    }
}

impl Time {
    /// The same moment, or the epoch if the system cannot express it.
    pub fn to_system_time(self) -> SystemTime {
        let seconds = Duration::from_secs(self.seconds.unsigned_abs());
        let whole = if self.seconds < 0 {
            UNIX_EPOCH.checked_sub(seconds)
        } else {
            UNIX_EPOCH.checked_add(seconds)
        };
        whole
            .and_then(|whole| whole.checked_add(Duration::from_nanos(self.nanos.into())))
            .unwrap_or(UNIX_EPOCH)
    }

    /// The moment `nanos` after the epoch.
    pub fn from_nanos(nanos: i128) -> Self {
        const SECOND: i128 = 1_000_000_000;
        Self { seconds: nanos.div_euclid(SECOND) as i64, nanos: nanos.rem_euclid(SECOND) as u32 }
    }
}

impl From<SystemTime> for Time {
    fn from(time: SystemTime) -> Self {
        Self::from_nanos(match time.duration_since(UNIX_EPOCH) {
            Ok(after) => after.as_nanos() as i128,
            Err(before) => -(before.duration().as_nanos() as i128),
        })
    }
}

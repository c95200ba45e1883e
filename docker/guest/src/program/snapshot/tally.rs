//! Sums over a tree of stat data, which are kept up to date from its patches.

use std::iter::Sum;
use std::ops::Add;

use super::index::{self, Body, Node, over_limit};
use crate::program::fault::Result;
use crate::protocol::{FileKind, Limits};

#[derive(Clone, Copy, Default)]
pub struct Tally {
    entries: i64,
    /// Of content, in which a linked file counts once.
    bytes: i64,
    pub allocated: i64,
    /// The entries and attributes that a snapshot does not keep.
    pub skipped: i64,
    /// The entries that have other names too. Unlike the rest, those that go are added as well.
    pub linked: i64,
}

impl Add for Tally {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            entries: self.entries + other.entries,
            bytes: self.bytes.saturating_add(other.bytes),
            allocated: self.allocated.saturating_add(other.allocated),
            skipped: self.skipped + other.skipped,
            linked: self.linked + other.linked,
        }
    }
}

impl Sum for Tally {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), Self::add)
    }
}

impl Tally {
    fn of_entry(Node { stat, body, skipped_xattrs, .. }: &Node) -> Self {
        let linked = i64::from(stat.links > 1 && stat.kind() != FileKind::Directory);
        let (bytes, allocated, skipped) = match body {
            Body::Removed => return Self::default(),
            Body::Inherited => (0, 0, 0),
            Body::Skipped => (0, 0, 1),
            Body::Directory(_) | Body::Patch(_) => (0, stat.allocated, *skipped_xattrs),
            Body::Leaf { link, .. } => {
                let share = stat.allocated / u64::from(stat.links.max(1));
                let first = (stat.size.min(stat.allocated), share, *skipped_xattrs);
                if link.is_none() { first } else { (0, share, 0) }
            }
        };
        Self {
            entries: 1,
            bytes: bytes as i64,
            allocated: allocated as i64,
            skipped: skipped.into(),
            linked,
        }
    }

    pub fn of(node: &Node) -> Self {
        Self::of_entry(node) + node.children().iter().map(Self::of).sum()
    }

    fn taken_away(self) -> Self {
        let Self { entries, bytes, allocated, skipped, linked } = self;
        Self { entries: -entries, bytes: -bytes, allocated: -allocated, skipped: -skipped, linked }
    }

    /// What updating the entries `old` with the `new` ones adds.
    pub fn change(old: &[Node], new: &[Node]) -> Self {
        let change = |new: &Node| match index::find(old, &new.name) {
            Some(old) if new.is_patch() => {
                let own = Self::of_entry(new) + Self::of_entry(old).taken_away();
                own + Self::change(old.children(), new.children())
            }
            old => Self::of(new) + old.map(Self::of).unwrap_or_default().taken_away(),
        };
        new.iter().map(change).sum()
    }

    /// `roots` is how many of its entries are the tops of filesystems.
    pub fn check(self, roots: usize, limits: &Limits) -> Result<()> {
        if self.entries.unsigned_abs() > limits.entries + roots as u64 {
            Err(too_many_entries(limits))
        } else if self.bytes.unsigned_abs() > limits.bytes {
            Err(over_limit(format!(
                "the files take {} bytes, and `max_snapshot_bytes` is {}",
                self.bytes, limits.bytes
            )))
        } else {
            Ok(())
        }
    }
}

pub fn too_many_entries(limits: &Limits) -> crate::protocol::Fault {
    over_limit(format!("there are more files than `max_snapshot_entries`, {}", limits.entries))
}

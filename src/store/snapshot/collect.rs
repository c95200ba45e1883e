//! Works out which packs a scope's kept snapshots no longer need, and repacks what is sparse.

use super::pack::{self, PackRecord};
use super::{ObjectId, Reached, Reader, Writer};
use crate::model::{Error, Result};

/// Each turn leaves a small pack. Once there are this many, they are merged.
const MAX_SMALL_PACKS: usize = 32;
const SMALL_PACK: u64 = pack::TARGET_BYTES as u64 / 8;

pub fn has_many_small(packs: &[PackRecord]) -> bool {
    packs.iter().filter(|pack| pack.bytes < SMALL_PACK).count() > MAX_SMALL_PACKS
}

#[derive(Default)]
pub struct Plan {
    /// The packs of which nothing is needed.
    pub dead: Vec<PackRecord>,
    /// The packs that go once what is needed of them has been copied.
    pub sparse: Vec<PackRecord>,
    /// The objects in those that are still needed, in the order in which they are stored.
    moved: Vec<ObjectId>,
}

/// Plans to copy no more than `room` bytes.
///
/// There is no telling what a damaged snapshot needs. So this fails if the head is damaged, since
/// the snapshots before it are then the last good copies, or if the damage is in a trusted pack.
pub fn plan(
    reader: &mut Reader,
    head: Option<ObjectId>,
    kept_roots: impl IntoIterator<Item = ObjectId>,
    mut room: u64,
) -> Result<Plan> {
    let (index, mut reached, mut spare_distrusted) = (reader.index, Reached::default(), false);
    for root in head.into_iter().chain(kept_roots) {
        match reached.add(reader, root, &mut |_, id| index.place(id).map(drop)) {
            Err(Error::Corrupt(_)) if Some(root) != head && !index.can_rely_on(root) => {
                spare_distrusted = true
            }
            added => added?,
        }
    }
    let mut needed = vec![Vec::new(); index.packs.len()];
    for id in reached.objects() {
        let place = index.place(id)?;
        needed[place.pack as usize].push((place.offset, place.length, id));
    }

    let small = index
        .packs
        .iter()
        .zip(&needed)
        .filter(|(pack, objects)| pack.bytes < SMALL_PACK && !objects.is_empty())
        .count();
    let mut plan = Plan::default();
    for (pack, mut objects) in index.packs.iter().zip(needed) {
        let live: u64 = objects.iter().map(|(_, length, _)| pack::footprint(*length)).sum();
        if spare_distrusted && !pack.trusted {
            continue;
        } else if objects.is_empty() {
            plan.dead.push(pack.clone());
        } else if live <= room
            && (live * 2 < pack.bytes || (small > MAX_SMALL_PACKS && pack.bytes < SMALL_PACK))
        {
            room -= live;
            objects.sort_unstable_by_key(|(offset, ..)| *offset);
            plan.moved.extend(objects.into_iter().map(|(.., id)| id));
            plan.sparse.push(pack.clone());
        }
    }
    Ok(plan)
}

/// Writes what is still needed of the sparse packs.
pub fn compact(reader: &mut Reader, writer: &mut Writer, plan: &Plan) -> Result<()> {
    plan.moved.iter().try_for_each(|id| writer.put_stored(*id, &reader.stored_and_plain(*id)?.0))
}

//! Works out which packs a scope's kept snapshots no longer need, and repacks what is sparse.

use std::collections::HashMap;

use super::pack::{self, PackRecord, Part};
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
    /// Whether the scope has no more need of its base, once `moved` have been copied.
    pub leaves_base: bool,
    /// Whether it leaves bytes that an exact one should not, for want of room.
    pub lacks_room: bool,
    /// The objects to copy, in the order in which they are stored.
    moved: Vec<(ObjectId, Part)>,
}

impl Plan {
    pub fn copies_anything(&self) -> bool {
        !self.moved.is_empty()
    }
}

/// How much a collection may copy, and what for.
#[derive(Clone, Copy, Default)]
pub struct Aims {
    pub room: u64,
    /// That no byte is left which the kept snapshots do not need.
    pub is_exact: bool,
    /// That the scope gets its own copy of what it needs of its base.
    pub leaves_base: bool,
}

/// There is no telling what a damaged snapshot needs. So this fails if the head is damaged, since
/// the snapshots before it are then the last good copies, or if the damage is in a trusted pack.
pub fn plan(
    reader: &mut Reader,
    head: Option<ObjectId>,
    kept_roots: impl IntoIterator<Item = ObjectId>,
    Aims { mut room, is_exact, leaves_base }: Aims,
) -> Result<Plan> {
    let (index, mut spare_distrusted) = (reader.index, false);
    let mut reached = if leaves_base { Reached::default() } else { Reached::own() };
    for root in head.into_iter().chain(kept_roots) {
        match reached.add(reader, root, &mut |reader, id| reader.place(id).map(drop)) {
            Err(Error::Corrupt(_))
                if Some(root) != head && !reader.bridge.wait(index.is_trusted(root))? =>
            {
                spare_distrusted = true
            }
            added => added?,
        }
    }
    // By the id of their pack. Those of the base are under none.
    let mut needed: HashMap<Option<String>, Vec<_>> = HashMap::new();
    for (id, part) in reached.objects() {
        let place = reader.place(id)?;
        let pack = (!index.is_borrowed(place)).then(|| index.pack(place.pack).record.id.clone());
        needed.entry(pack).or_default().push((place, id, part));
    }
    for objects in needed.values_mut() {
        objects.sort_unstable_by_key(|(place, ..)| (place.pack, place.offset));
        objects.dedup_by_key(|(_, id, _)| *id);
    }

    let is_small = |pack: &PackRecord| pack.bytes < SMALL_PACK;
    let is_needed = |pack: &PackRecord| needed.contains_key(&Some(pack.id.clone()));
    let small = index.packs.iter().filter(|pack| is_small(pack) && is_needed(pack)).count();
    let mut plan = Plan::default();
    for pack in index.packs.iter().map(Some).chain([None]) {
        let objects = needed.remove(&pack.map(|pack| pack.id.clone())).unwrap_or_default();
        let live: u64 = objects.iter().map(|(place, ..)| pack::footprint(place.length)).sum();
        match pack {
            Some(pack) if spare_distrusted && !pack.trusted => continue,
            Some(pack) if objects.is_empty() => plan.dead.push(pack.clone()),
            _ if live > room => {
                plan.lacks_room |= is_exact;
                continue;
            }
            Some(pack)
                if live * 2 < pack.bytes
                    || (small > MAX_SMALL_PACKS && is_small(pack))
                    || (is_exact && objects.len() < pack.objects as usize) =>
            {
                plan.sparse.push(pack.clone())
            }
            None if index.base.is_some() && !reached.needs_base && !spare_distrusted => {
                plan.leaves_base = true
            }
            _ => continue,
        }
        room -= live;
        plan.moved.extend(objects.into_iter().map(|(_, id, part)| (id, part)));
    }
    Ok(plan)
}

/// Writes what is still needed of the sparse packs, and of a base that is left.
pub fn compact(reader: &mut Reader, writer: &mut Writer, plan: &Plan) -> Result<()> {
    let copy = |&(id, part)| writer.put_stored(part, id, &reader.stored_and_plain(id)?.0);
    plan.moved.iter().try_for_each(copy)
}

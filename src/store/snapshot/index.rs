//! Says which pack holds each object of a scope, which may be a pack of the scope that it was
//! forked from.
//!
//! A pack's table is read when an object is first missed, newest first. The pages on the way to a
//! file that changed lately are in the newest packs, so most work reads few tables.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use futures_util::future::{BoxFuture, join_all};

use super::pack::{self, PackRecord, TableEntry};
use super::{ObjectId, Space};
use crate::model::{Error, Result};
use crate::support::runtime::lock;

const PARALLEL_READS: usize = 8;
/// A pack this small costs no more to download than its table alone.
const SMALL_PACK: u64 = 256 << 10;
/// Tables are read before they are needed, up to this many objects. That is all of most scopes.
const READ_AT_ONCE: u64 = 4096;

/// Half of an id, which halves the index. Every read checks the whole id.
pub type Key = [u8; 16];

pub fn key(id: ObjectId) -> Key {
    std::array::from_fn(|index| id.0[index])
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Place {
    /// The number that [`Index::pack`] takes.
    pub pack: u32,
    pub offset: u32,
    pub length: u32,
}

#[derive(Clone)]
pub struct Pack {
    pub space: Space,
    pub record: PackRecord,
}

/// The snapshot of another scope that a fork rests on.
#[derive(Clone)]
pub struct Base {
    pub root: ObjectId,
    /// If not, only earlier snapshots rest on it, and its packs are given as distrusted.
    pub trusted: bool,
    /// The packs in which its objects are now, oldest first. Given `true`, a pack has just been
    /// missed, and the answer must be certain.
    pub packs: Arc<dyn Fn(bool) -> BoxFuture<'static, Result<Vec<Pack>>> + Send + Sync>,
}

/// What counts as a change to a base's packs. Its scope may be busy, and adding packs all the while.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Moved {
    Away,
    OrGrown,
}

pub struct Index {
    pub space: Space,
    /// The scope's own.
    pub packs: Vec<PackRecord>,
    pub base: Option<Base>,
    known: Mutex<Known>,
}

#[derive(Clone, Default)]
struct Known {
    /// It only grows, so that a pack keeps its number.
    packs: Vec<Arc<Pack>>,
    /// The base's packs, as they were last looked up.
    borrowed: Vec<u32>,
    /// How often those have changed.
    generation: u64,
    /// The packs whose tables are still to be read, the next one last.
    unread: Vec<u32>,
    places: HashMap<Key, Place>,
    /// What is wrong with each pack whose table could not be read. Only the snapshots that need
    /// such a pack fail.
    damage: Vec<(u32, String)>,
    has_new_damage: bool,
    /// All that the base reaches. The rest of its scope's packs may be collected at any time.
    pinned: HashSet<Key>,
}

impl Known {
    fn number(&mut self, pack: Pack) -> u32 {
        self.packs.push(Arc::new(pack));
        self.packs.len() as u32 - 1
    }

    fn borrow(&mut self, packs: Vec<Pack>) {
        let former = HashSet::<u32>::from_iter(std::mem::take(&mut self.borrowed));
        if !former.is_empty() {
            self.places.retain(|_, place| !former.contains(&place.pack));
            self.unread.retain(|pack| !former.contains(pack));
            self.damage.retain(|(pack, _)| !former.contains(pack));
        }
        self.borrowed = packs.into_iter().map(|pack| self.number(pack)).collect();
        self.generation += 1;
        self.unread.splice(..0, self.borrowed.iter().copied());
    }

    fn objects_in(&self, pack: u32) -> u64 {
        self.packs[pack as usize].record.objects.into()
    }
}

fn places(pack: u32, table: &[TableEntry]) -> impl Iterator<Item = (Key, Place)> {
    table
        .iter()
        .map(move |&TableEntry { id, offset, length }| (key(id), Place { pack, offset, length }))
}

impl Clone for Index {
    fn clone(&self) -> Self {
        let known = Mutex::new(lock(&self.known).clone());
        Self {
            space: self.space.clone(),
            packs: self.packs.clone(),
            base: self.base.clone(),
            known,
        }
    }
}

impl Index {
    /// One that knows of nothing, so that all is written afresh.
    pub fn empty(space: Space) -> Self {
        Self { space, packs: Vec::new(), base: None, known: Mutex::default() }
    }

    pub async fn load(space: Space, packs: Vec<PackRecord>, base: Option<Base>) -> Result<Self> {
        let mut known = Known::default();
        for record in packs.clone() {
            let number = known.number(Pack { space: space.clone(), record });
            known.unread.push(number);
        }
        let mut objects = 0;
        let is_early = |pack: &&u32| {
            objects += known.objects_in(**pack);
            objects <= READ_AT_ONCE
        };
        let mut early = known.unread.iter().rev().take_while(is_early).count();
        if let Some(base) = &base {
            known.borrow((base.packs)(false).await?);
        }
        let index = Self { space, packs, base, known: known.into() };
        while early > 0 {
            index.read_tables(early.min(PARALLEL_READS)).await?;
            early = early.saturating_sub(PARALLEL_READS);
        }
        Ok(index)
    }

    /// Reads the next `count` tables, and says whether there were any.
    async fn read_tables(&self, count: usize) -> Result<bool> {
        let next = Vec::from_iter(lock(&self.known).unread.iter().rev().take(count).copied());
        let tables = join_all(next.iter().map(|number| read_table(self.pack(*number)))).await;
        let known = &mut *lock(&self.known);
        for (number, table) in next.iter().copied().zip(tables) {
            // Another reader may have been quicker.
            if known.unread.last() != Some(&number) {
                break;
            }
            match table {
                // Where two packs hold one object, the later is read.
                Ok(table) => places(number, &table).for_each(|(key, place)| {
                    known.places.entry(key).or_insert(place);
                }),
                Err(Error::Corrupt(damage)) => {
                    known.has_new_damage |= known.packs[number as usize].record.trusted
                        && !known.borrowed.contains(&number);
                    known.damage.push((number, damage));
                }
                Err(other) => return Err(other),
            }
            known.unread.pop();
        }
        Ok(!next.is_empty())
    }

    pub async fn read_all_tables(&self) -> Result<()> {
        while self.read_tables(PARALLEL_READS).await? {}
        Ok(())
    }

    /// Adds a pack that has just been written.
    pub fn add(&mut self, record: PackRecord, table: &[TableEntry]) {
        self.packs.push(record.clone());
        let known = &mut *lock(&self.known);
        let number = known.number(Pack { space: self.space.clone(), record });
        known.places.extend(places(number, table));
    }

    pub fn pack(&self, number: u32) -> Arc<Pack> {
        lock(&self.known).packs[number as usize].clone()
    }

    /// That pack, and those of the same scope that were written next.
    pub fn packs_from(&self, first: u32, count: usize) -> Vec<(u32, Arc<Pack>)> {
        let (known, scope_id) = (lock(&self.known), |pack: &Pack| pack.space.scope_id.clone());
        let wanted = scope_id(&known.packs[first as usize]);
        let following = (first..).zip(known.packs[first as usize..].iter().cloned());
        following.take(count).filter(|(_, pack)| scope_id(pack) == wanted).collect()
    }

    pub fn is_borrowed(&self, place: Place) -> bool {
        self.pack(place.pack).space.scope_id != self.space.scope_id
    }

    /// Whether a new snapshot may refer to an object without writing it, as far as is known yet.
    pub fn can_rely_on(&self, id: ObjectId) -> bool {
        self.known_place(id).is_some_and(|place| {
            self.pack(place.pack).record.trusted
                && (!self.is_borrowed(place) || lock(&self.known).pinned.contains(&key(id)))
        })
    }

    /// Whether the object is in a pack that is trusted.
    pub async fn is_trusted(&self, id: ObjectId) -> Result<bool> {
        match self.place(id).await {
            Err(Error::Corrupt(_)) => Ok(false),
            place => Ok(self.pack(place?.pack).record.trusted),
        }
    }

    /// The size of the tables that are still to be read.
    pub fn unread_bytes(&self) -> u64 {
        let known = lock(&self.known);
        known.unread.iter().map(|pack| known.objects_in(*pack) * pack::footprint(0)).sum()
    }

    /// The base's root, until [`Self::set_pinned`] has been told what that reaches.
    pub fn unexplored_base(&self) -> Option<ObjectId> {
        self.base.as_ref().map(|base| base.root).filter(|_| lock(&self.known).pinned.is_empty())
    }

    pub fn set_pinned(&self, objects: impl IntoIterator<Item = ObjectId>) {
        lock(&self.known).pinned = objects.into_iter().map(key).collect();
    }

    /// Whether a trusted pack of the scope's own has been found to have no sound table, since this
    /// was last asked.
    pub fn take_new_damage(&self) -> bool {
        std::mem::take(&mut lock(&self.known).has_new_damage)
    }

    pub fn known_place(&self, id: ObjectId) -> Option<Place> {
        lock(&self.known).places.get(&key(id)).copied()
    }

    pub async fn place(&self, id: ObjectId) -> Result<Place> {
        let (mut count, mut moved) = (1, Moved::OrGrown);
        loop {
            let seen = self.generation();
            if let Some(place) = self.known_place(id) {
                return Ok(place);
            } else if self.read_tables(count).await? {
                count = PARALLEL_READS.min(count * 2);
            } else if self.known_place(id).is_none()
                && !self
                    .look_up_base_again(seen, std::mem::replace(&mut moved, Moved::Away))
                    .await?
            {
                let damage = lock(&self.known).damage.first().map(|(_, damage)| damage.clone());
                let unknown = || format!("no pack holds the object {id}");
                return Err(Error::Corrupt(damage.unwrap_or_else(unknown)));
            }
        }
    }

    pub fn generation(&self) -> u64 {
        lock(&self.known).generation
    }

    /// The base's packs, as they were last looked up.
    pub fn borrowed(&self) -> Vec<Arc<Pack>> {
        let known = lock(&self.known);
        known.borrowed.iter().map(|number| known.packs[*number as usize].clone()).collect()
    }

    /// Says whether the base's objects are in other packs than in the generation that was `seen`, as
    /// after a collection of its scope.
    pub async fn look_up_base_again(&self, seen: u64, moved: Moved) -> Result<bool> {
        let Some(base) = &self.base else { return Ok(false) };
        let (now, before) = ((base.packs)(true).await?, self.borrowed());
        let listed = HashSet::<&PackRecord>::from_iter(now.iter().map(|pack| &pack.record));
        let has_moved = before.iter().any(|pack| !listed.contains(&pack.record))
            || (moved == Moved::OrGrown && listed.len() > before.len());
        let known = &mut *lock(&self.known);
        if has_moved && known.generation == seen {
            known.borrow(now);
        }
        Ok(known.generation != seen)
    }

    /// Says what is wrong with a base that is relied on: it has lost a pack, or its own scope has
    /// stopped trusting it.
    pub async fn base_damage(&self) -> Result<Option<String>> {
        let Some(base) = self.base.as_ref().filter(|base| base.trusted) else { return Ok(None) };
        loop {
            let (mut damage, seen, borrowed) = (None, self.generation(), self.borrowed());
            for packs in borrowed.chunk_by(|one, next| one.space.scope_id == next.space.scope_id) {
                let (space, records) = (&packs[0].space, packs.iter().map(|pack| &pack.record));
                damage = damage.or(space.lost_pack(&space.files().await?, records));
            }
            let is_doubtful =
                borrowed.is_empty() || borrowed.iter().any(|pack| !pack.record.trusted);
            if is_doubtful && !self.is_trusted(base.root).await? {
                damage = damage.or(Some("the snapshot that it was forked from is damaged".into()));
            }
            if damage.is_none() || !self.look_up_base_again(seen, Moved::Away).await? {
                return Ok(damage);
            }
        }
    }
}

async fn read_table(pack: Arc<Pack>) -> Result<Vec<TableEntry>> {
    let Pack { space, record: pack } = &*pack;
    let damaged = || {
        Error::Corrupt(format!("the table of the pack {} fails its checksum", space.path(&pack.id)))
    };
    let read = async || {
        let range = pack.table_range().ok_or_else(damaged)?;
        pack::parse_table(&space.get(&pack.id, range.clone()).await?, range.start)
            .ok_or_else(damaged)
    };
    if pack.bytes <= SMALL_PACK {
        space.download(pack).await?;
    }
    match read().await {
        Err(Error::Corrupt(_)) if space.forget_cached(&pack.id).await => read().await,
        table => table,
    }
}

//! The index that says which pack holds each of a scope's objects.

use std::collections::HashMap;

use futures_util::{StreamExt, stream};

use super::pack::{self, PackRecord, TableEntry};
use super::{ObjectId, Space};
use crate::model::{Error, Result};

const PARALLEL_READS: usize = 8;
/// A pack this small costs no more to download than its table alone.
const SMALL_PACK: u64 = 256 << 10;

/// Half of an id, which halves the index. Every read checks the whole id.
pub type Key = [u8; 16];

pub fn key(id: ObjectId) -> Key {
    std::array::from_fn(|index| id.0[index])
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Place {
    /// The pack's position in [`Index::packs`].
    pub pack: u32,
    pub offset: u32,
    pub length: u32,
}

#[derive(Debug, Clone, Default)]
pub struct Index {
    pub packs: Vec<PackRecord>,
    places: HashMap<Key, Place>,
    /// What is wrong with each pack whose table could not be read. Only the snapshots that need
    /// such a pack fail.
    damage: Vec<String>,
    /// Whether such a pack is one that is still trusted.
    pub has_new_damage: bool,
}

impl Index {
    /// Reads the table of each pack.
    pub async fn load(space: &Space, packs: Vec<PackRecord>) -> Result<Self> {
        let mut index = Self::default();
        let mut tables = stream::iter(packs)
            .map(|pack| read_table(space.clone(), pack))
            .buffered(PARALLEL_READS);
        while let Some((pack, table)) = tables.next().await {
            match table {
                Ok(table) => index.add(pack, &table),
                Err(Error::Corrupt(damage)) => {
                    index.damage.push(damage);
                    index.has_new_damage |= pack.trusted;
                    index.add(pack, &[]);
                }
                Err(other) => return Err(other),
            }
        }
        Ok(index)
    }

    pub fn add(&mut self, record: PackRecord, table: &[TableEntry]) {
        let pack = self.packs.len() as u32;
        self.packs.push(record);
        self.places.extend(table.iter().map(|entry| {
            (key(entry.id), Place { pack, offset: entry.offset, length: entry.length })
        }));
    }

    pub fn can_rely_on(&self, id: ObjectId) -> bool {
        self.places.get(&key(id)).is_some_and(|place| self.packs[place.pack as usize].trusted)
    }

    pub fn place(&self, id: ObjectId) -> Result<Place> {
        self.places.get(&key(id)).copied().ok_or_else(|| {
            let damage = self.damage.first().cloned();
            Error::Corrupt(damage.unwrap_or_else(|| format!("no pack holds the object {id}")))
        })
    }
}

async fn read_table(space: Space, pack: PackRecord) -> (PackRecord, Result<Vec<TableEntry>>) {
    let damaged = || {
        Error::Corrupt(format!("the table of the pack {} fails its checksum", space.path(&pack.id)))
    };
    let read = async || {
        let range = pack.table_range().ok_or_else(damaged)?;
        pack::parse_table(&space.get(&pack.id, range.clone()).await?, range.start)
            .ok_or_else(damaged)
    };
    let table = async {
        if pack.bytes <= SMALL_PACK {
            space.download(&pack).await?;
        }
        match read().await {
            Err(Error::Corrupt(_)) if space.forget_cached(&pack.id).await => read().await,
            table => table,
        }
    };
    let table = table.await;
    (pack, table)
}

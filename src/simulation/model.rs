//! What must be true of one scope, given all that its callers have been told.
//!
//! Each write appends a new number to one of a few files, so a set of numbers describes the files.

use std::collections::BTreeSet;
use std::path::Path;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use bytes::Bytes;
use futures_util::FutureExt;
use holdover_actors::Scope;

use super::process::Session;
use super::world::World;
use crate::api::{Lease, Release};
use crate::model::{Error, Result};
use crate::store::catalog::Record;
use crate::store::records;
use crate::store::snapshot::{self, Access, Base, Index, Pack, Reader, Space};
use crate::support::runtime::Io;

/// The last is outside the workspace, and so is lost with a container's root.
pub const FILES: [&str; 3] = ["transcript", "memory", "/profile"];

pub type Writes = BTreeSet<u64>;

pub fn parse(content: &[u8]) -> Vec<u64> {
    str::from_utf8(content).unwrap().lines().map(|line| line.parse().unwrap()).collect()
}

#[derive(Default)]
pub struct Model {
    /// Every write that was ever tried.
    pub tried: Writes,
    /// Each of these must be somewhere, unless an accident has destroyed it.
    pub acknowledged: Writes,
    /// Each of these had a receipt, and must be in every later lease.
    pub durable: Writes,
    /// Refused, rolled back or deleted.
    pub forbidden: Writes,
    /// The last receipts' snapshots.
    pub receipts: Vec<(u64, Writes)>,
    /// The latest lease, with the session that it was granted in.
    pub latest: Option<(Weak<Lease>, Release, Arc<Session>)>,
    pub upheavals_before_lease: u64,
    pub lost_packs: Vec<(object_store::path::Path, Bytes)>,
    pub losses: u64,
    /// Whether it has ever been forked. No pack of it is lost from then on, since no container could
    /// mend that for its forks.
    pub was_forked: bool,
    /// From a pack's loss until the next receipt: how many upheavals there had been before it.
    pub unmended_since: Option<u64>,
    /// Turns share this. A rollback or a delete has it alone, so that its outcome has one meaning.
    pub gate: Rc<tokio::sync::RwLock<()>>,
}

impl Model {
    /// Checks the writes that were `found` in a lease or a snapshot.
    pub fn check(&self, found: &[u64], expected: &Writes, place: &str) -> Writes {
        let set: Writes = found.iter().copied().collect();
        assert_eq!(set.len(), found.len(), "{place} has a write twice");
        let (missing, foreign) = (expected - &set, &set - &self.tried);
        assert!(missing.is_empty(), "{place} has lost the writes {missing:?}");
        assert!(foreign.is_empty(), "{place} has another scope's writes {foreign:?}");
        assert!(
            set.is_disjoint(&self.forbidden),
            "{place} has {:?}, which were refused or undone",
            &set & &self.forbidden
        );
        set
    }

    /// Only a container could have mended a lost pack, so an error is right if something befell that.
    pub fn excuses_damage(&self, world: &World) -> bool {
        self.unmended_since.is_some_and(|before| {
            before != world.upheavals.load(SeqCst) || world.machines.len() > 1
        })
    }

    /// The scope's files are now `kept`, or if that is not `is_certain`, perhaps as they were.
    pub fn reset_to(&mut self, kept: &Writes, is_certain: bool) {
        self.acknowledged.clear();
        self.durable = if is_certain { kept.clone() } else { &self.durable & kept };
        self.forbidden = if is_certain { &self.tried - kept } else { &self.forbidden - kept };
    }
}

/// A scope as the store alone describes it. Reading it changes nothing, and meets no fault.
pub struct Stored {
    pub space: Space,
    pub record: Record,
}

impl Stored {
    pub async fn read(world: &World, store_id: &str, scope: &Scope) -> Result<Self> {
        let store = world.store();
        let scope_id = store.read(&records::name_path(store_id, scope)).await?;
        let space = store.space(
            str::from_utf8(&scope_id.ok_or(Error::ScopeNotFound(scope.to_string()))?).unwrap(),
        );
        Self::at(space).await
    }

    pub async fn at(space: Space) -> Result<Self> {
        let record = records::read(&space, records::newest(&space.files().await?)).await?;
        Ok(Self { space, record })
    }

    async fn base(&self) -> Result<Option<Base>> {
        let (mut next, mut packs) = (self.record.source.clone(), Vec::new());
        while let Some(source) = next {
            let Self { space, record } = Self::at(self.space.sibling(&source.scope_id)).await?;
            packs.splice(
                ..0,
                record.packs.into_iter().map(|record| Pack { space: space.clone(), record }),
            );
            next = record.source;
        }
        let packs = Arc::new(move |_| std::future::ready(Ok(packs.clone())).boxed());
        Ok(self.record.source.as_ref().map(|source| Base {
            root: source.root,
            trusted: true,
            packs,
        }))
    }

    pub async fn writes(&self, number: u64) -> Result<Vec<u64>> {
        let found = self.record.snapshots.iter().find(|snapshot| snapshot.number == number);
        let root = found.ok_or(Error::SnapshotNotFound(number.to_string()))?.content.root;
        let index =
            Index::load(self.space.clone(), self.record.packs.clone(), self.base().await?).await?;
        let read = move |bridge: &_| {
            let (mut reader, mut content) =
                (Reader::new(&index, bridge, Access::Sparse), Vec::new());
            let root = reader.root(root)?;
            for file in FILES {
                match snapshot::find(&mut reader, &root, Path::new(file)) {
                    Err(error) if error.is_not_found() => {}
                    found => snapshot::read_file(&mut reader, &found?.1, &mut content)?,
                }
            }
            Ok(parse(&content))
        };
        Io::new(tokio::runtime::Handle::current()).blocking(read).await
    }
}

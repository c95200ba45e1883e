//! Copies a scope's packs to another store, for a backup or a migration.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};

use crate::model::{Error, Result};
use crate::scope::{Core, forks};
use crate::store::catalog::{Catalog, Record, ScopeSummary, Source};
use crate::store::snapshot::{self, Access, Aims, Base, Index, Reached, Reader, Space, Writer};
use crate::support::runtime::lock;

const PARALLEL_COPIES: usize = 4;

/// Goes through the scopes that a fork rests on, so that each is copied once, and before the fork.
#[derive(Default)]
pub(super) struct Sources {
    seen: HashSet<String>,
    pub sound: Sound,
}

/// The snapshots that forks rest on, and that have been read back from their copies.
pub(super) type Sound = Arc<Mutex<HashSet<Source>>>;

impl Sources {
    /// Those of the scope's lineage that have not come up yet, the scope itself last.
    pub async fn then(&mut self, core: &Core, scope: ScopeSummary) -> Result<Vec<ScopeSummary>> {
        let (catalog, mut all) = (&core.catalog, Vec::new());
        for source in catalog.lineage(catalog.source_of(&scope.id).await?).await?.iter().rev() {
            if self.seen.insert(source.scope_id.clone()) {
                all.extend(catalog.scope_with_id(&source.scope_id).await?);
            }
        }
        all.extend(self.seen.insert(scope.id.clone()).then_some(scope));
        Ok(all)
    }
}

/// Copies a scope's packs, and reads its head back from the copies. A fork whose source's snapshot is
/// not in `catalog` gets its own copy of that. Gives the record for the new place.
pub(super) async fn copy_packs(
    from: &Arc<Core>,
    catalog: &Catalog,
    to: Space,
    mut record: Record,
    sound: &Sound,
) -> Result<Record> {
    let (here, to) = (from.store.space(&to.scope_id).uncached(), to.uncached());
    let copies = stream::iter(record.packs.clone()).map(|pack| {
        let (here, to) = (here.clone(), to.clone());
        async move {
            match here.get(&pack.id, 0..pack.bytes).await {
                // A pack that is known to be damaged matters only if the head needs it, which is checked below.
                Err(Error::Corrupt(_)) if !pack.trusted => Ok(()),
                bytes => to.put(&pack.id, bytes?).await,
            }
        }
    });
    copies.buffer_unordered(PARALLEL_COPIES).try_collect::<()>().await?;
    let mut base = None;
    if let Some(source) = record.source.clone() {
        let Source { root, trusted, number, .. } = source;
        let history = catalog.snapshots(&source.scope_id).await?;
        if history.iter().any(|there| (there.number, there.content.root) == (number, root)) {
            forks::mark(&to.store, &source.scope_id, &to.scope_id).await?;
            let packs =
                forks::borrowed_packs(catalog, |scope_id| to.sibling(scope_id), source).await?;
            let packs = Arc::new(move |_| std::future::ready(Ok(packs.clone())).boxed());
            base = Some(Base { root, trusted, packs });
        } else {
            record = from.io.run(copy_source(from.clone(), here, to.clone(), record)).await?;
        }
    }
    let Some(root) = record.head_snapshot().map(|head| head.content.root) else {
        return Ok(record);
    };
    let index = Index::load(to, record.packs.clone(), base).await?;
    let mut is_sound = record.source.as_ref().is_some_and(|source| lock(sound).contains(source));
    let verify = move |bridge: &_| {
        let mut reader = Reader::new(&index, bridge, Access::Bulk);
        let mut reached = Reached::for_verifying(&mut reader, &mut is_sound)?;
        snapshot::verify(&mut reader, &mut reached, root).map(|()| is_sound)
    };
    let is_sound = from.io.blocking(verify).await?;
    lock(sound).extend(record.source.clone().filter(|_| is_sound));
    Ok(record)
}

async fn copy_source(
    from: Arc<Core>,
    here: Space,
    to: Space,
    mut record: Record,
) -> Result<Record> {
    let index = forks::index_of(&from, here).await?;
    let head = record.head_snapshot().map(|head| head.content.root);
    let roots = Vec::from_iter(record.snapshots.iter().map(|snapshot| snapshot.content.root));
    let copy = move |bridge: &_| {
        let aims = Aims { room: u64::MAX, is_exact: false, leaves_base: true };
        let plan =
            snapshot::plan(&mut Reader::new(&index, bridge, Access::Sparse), head, roots, aims)?;
        Writer::with(&Index::empty(to), bridge, |writer| {
            snapshot::compact(&mut Reader::new(&index, bridge, Access::Bulk), writer, &plan)
        })
    };
    record.packs.extend(from.io.blocking(copy).await?.1.packs);
    Ok(Record { source: None, ..record })
}

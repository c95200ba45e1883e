//! Ties a catalog to one store. With a wrong bucket or an unmounted disk, every pack would seem
//! lost. With a wrong catalog, every scope would seem new.

use bytes::Bytes;

use crate::model::{Error, Result};
use crate::store::catalog::Catalog;
use crate::store::snapshot::Store;
use crate::support::runtime::random_id;

/// A marker: the store has been used with the catalog in its own data directory.
const BESIDE: &str = "beside-its-catalog";

/// What a catalog does with a store that has scopes, and is not marked as its own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unpaired {
    Refuse,
    /// The two are in one data directory. If the store was used like that before, its catalog was
    /// lost, and the new one replaces it. The old file still works if it is put back.
    StandIn,
    /// It takes the store over, and no other catalog can use it after that.
    TakeOver,
}

/// Each attempt at pairing has its own marker, so that of two at once only one store is accepted.
fn marker(store_id: &str, pairing: &str) -> String {
    match pairing {
        // Format 1 had a single marker, with no suffix.
        "1" => format!("catalog-{store_id}"),
        _ => format!("catalog-{store_id}-{pairing}"),
    }
}

pub async fn is_paired(store: &Store, catalog: &Catalog) -> Result<bool> {
    let Some(pairing) = catalog.meta("has_store").await? else { return Ok(false) };
    store.has(&marker(&catalog.store_id, &pairing).into()).await
}

/// Marks the store as the catalog's, the first time, and afterwards refuses any other. Says whether
/// the catalog has taken the place of a lost one, and so has all its scopes still to find.
pub async fn pair(store: &mut Store, catalog: &mut Catalog, unpaired: Unpaired) -> Result<bool> {
    let mut is_recovered = false;
    let is_new = catalog.meta("has_store").await?.is_none();
    if is_new || (unpaired == Unpaired::TakeOver && !is_paired(store, catalog).await?) {
        let mut found = markers(store).await?;
        if is_new && super::scope_ids(store).await?.is_empty() {
            found.clear();
        }
        // A new catalog looks for other catalogs' markers, since any with its own id are from
        // replicas that start with it. An old one looks for its own.
        found.retain(|(store_id, _)| (*store_id == catalog.store_id) != is_new);
        match found.first() {
            Some(first) => {
                adopt(store, catalog, first, &found, unpaired).await?;
                is_recovered = true;
            }
            None if is_new => mark(store, catalog).await?,
            None => {}
        }
    }
    let marker = marker(&catalog.store_id, &catalog.meta("has_store").await?.unwrap_or_default());
    if !store.has(&marker.as_str().into()).await? {
        return Err(Error::settings(format!(
            "the snapshot store is not this catalog's, since {}{marker} is missing; check `store_url`, and that its disk is mounted; if another catalog has taken it over, `holdover recover` takes it back",
            store.place
        )));
    }
    store.marker = Some(marker);
    if unpaired == Unpaired::StandIn && !store.has(&BESIDE.into()).await? {
        store.put(&BESIDE.into(), Bytes::new()).await?;
    }
    Ok(is_recovered)
}

/// The store id and the pairing of each marker in the store.
async fn markers(store: &Store) -> Result<Vec<(String, String)>> {
    let parse = |name: String| {
        let ids = name.strip_prefix("catalog-")?;
        let (store_id, pairing) = ids.split_once('-').unwrap_or((ids, "1"));
        Some((store_id.to_owned(), pairing.to_owned()))
    };
    let files = store.list(None).await?.into_iter().flat_map(|top| top.objects);
    Ok(files.filter_map(|file| parse(file.location.into())).collect())
}

async fn mark(store: &Store, catalog: &Catalog) -> Result<()> {
    let ours = random_id();
    let path = marker(&catalog.store_id, &ours).into();
    store.put(&path, Bytes::new()).await?;
    if catalog.set_meta_once("has_store", &ours).await? != ours {
        store.delete(&path).await?;
    }
    Ok(())
}

async fn adopt(
    store: &Store,
    catalog: &mut Catalog,
    (store_id, pairing): &(String, String),
    all: &[(String, String)],
    unpaired: Unpaired,
) -> Result<()> {
    let refuse = |advice| {
        Err(Error::settings(format!(
            "the catalog is new, and the snapshot store has another catalog's scopes; {advice}"
        )))
    };
    let pairing = match unpaired {
        _ if all.iter().any(|(other, _)| other != store_id) => {
            return refuse("it has been shared by several, so restore the catalog from a backup");
        }
        Unpaired::StandIn if store.has(&BESIDE.into()).await? => pairing.clone(),
        Unpaired::TakeOver => random_id(),
        Unpaired::Refuse | Unpaired::StandIn => {
            return refuse(
                "check `catalog_url` and `store_url`, or, if that catalog is lost, rebuild it with `holdover recover`",
            );
        }
    };
    store.put(&marker(store_id, &pairing).into(), Bytes::new()).await?;
    catalog.set_store(store_id, &pairing).await?;
    for (_, former) in all.iter().filter(|_| unpaired == Unpaired::TakeOver) {
        store.delete(&marker(store_id, former).into()).await?;
    }
    Ok(())
}

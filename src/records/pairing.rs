//! Ties a catalog to one store. With a wrong bucket or an unmounted disk, every pack would seem
//! lost. With a wrong catalog, every scope would seem new.

use bytes::Bytes;

use crate::catalog::Catalog;
use crate::runtime::random_id;
use crate::snapshot::Store;
use crate::{Error, Result};

/// What a new catalog does with a store that has another catalog's scopes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unpaired {
    Refuse,
    /// It takes the other's place, which has been lost.
    Recover,
}

/// Each try at pairing has a marker of its own, so that of two at once only one store is right.
fn marker(store_id: &str, pairing: &str) -> String {
    match pairing {
        // Format 1 has no other.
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
    let (mut pairing, mut is_recovered) = (catalog.meta("has_store").await?, false);
    if pairing.is_none() {
        let lost = other_catalog(store, catalog, unpaired).await?;
        if let Some((store_id, _)) = &lost {
            catalog.set_meta("store_id", store_id).await?;
            (catalog.store_id, is_recovered) = (store_id.clone(), true);
        }
        let ours = random_id();
        let path = marker(&catalog.store_id, &ours);
        store.put(&path.as_str().into(), Bytes::new()).await?;
        let first = catalog.set_meta_once("has_store", &ours).await?;
        // Should the lost catalog turn up again, it no longer has a store.
        let unwanted = if first == ours { lost.map(|(_, marker)| marker) } else { Some(path) };
        if let Some(unwanted) = unwanted {
            store.delete(&unwanted.into()).await?;
        }
        pairing = Some(first);
    }
    let marker = marker(&catalog.store_id, &pairing.unwrap_or_default());
    if !store.has(&marker.as_str().into()).await? {
        return Err(Error::Settings(format!(
            "the snapshot store is not this catalog's, since {}{marker} is missing; check `store_url`, and that its disk is mounted",
            store.place
        )));
    }
    store.marker = Some(marker);
    Ok(is_recovered)
}

/// The id and the marker of the catalog whose place a new one is to take.
async fn other_catalog(
    store: &Store,
    catalog: &Catalog,
    unpaired: Unpaired,
) -> Result<Option<(String, String)>> {
    let files = store.list(None).await?.into_iter().flat_map(|top| top.objects);
    let with_id = |name: String| Some((name.strip_prefix("catalog-")?.get(..32)?.to_owned(), name));
    let mut others: Vec<_> = files.filter_map(|file| with_id(file.location.into())).collect();
    others.retain(|(store_id, _)| *store_id != catalog.store_id);
    if others.is_empty() || super::scope_ids(store).await?.is_empty() {
        return Ok(None);
    } else if unpaired == Unpaired::Recover && others.len() == 1 {
        return Ok(others.pop());
    }
    Err(Error::Settings(format!(
        "the catalog is new, and the snapshot store {}has another catalog's scopes; check `catalog_url` and `store_url`, or, if that catalog is lost, rebuild it with `holdover recover`",
        if store.place.is_empty() { String::new() } else { format!("{} ", store.place) }
    )))
}

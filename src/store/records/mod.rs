//! Mirrors the catalog in the store, so that a catalog that goes back in time loses nothing.
//!
//! Each change to a scope raises its revision in the catalog, and only *then* is a [`Record`] of
//! that revision written beside its packs. So the store is never ahead of a sound catalog, and a
//! record that the catalog lacks proves that it was restored, or has failed over to a standby that
//! lagged. A commit's record has only what it added. Any other is whole, and replaces those before.

mod pairing;

use std::io::{Read, Write};

use bytes::Bytes;
use holdover_actors::Scope;
use object_store::path::Path;

use crate::model::{Error, Result};
use crate::store::catalog::{Catalog, Record, is_hidden};
use crate::store::snapshot::{Space, Store};
pub use pairing::{Unpaired, is_paired, pair};

/// Enough for a scope with a million snapshots.
const MAX_RECORD: u64 = 1 << 30;

fn file_name(revision: u64) -> String {
    format!("{revision:012}.record")
}

fn path(space: &Space, revision: u64) -> Path {
    Path::from_iter([space.scope_id.clone(), file_name(revision)])
}

/// The revision of the record that has this file name.
pub fn revision_of(file_name: &str) -> Option<u64> {
    file_name.strip_suffix(".record")?.parse().ok()
}

/// The latest revision that has a record among a scope's files, or 0.
pub fn newest(files: &[(String, u64)]) -> u64 {
    files.iter().filter_map(|(name, _)| revision_of(name)).max().unwrap_or(0)
}

pub async fn exists(space: &Space, revision: u64) -> Result<bool> {
    space.store.has(&path(space, revision)).await
}

/// The object that maps a scope's name to its id, for a catalog that has no row for it.
pub fn name_path(store_id: &str, scope: &Scope) -> Path {
    let key = blake3::hash(format!("{store_id}\n{}\n{}", scope.tenant(), scope.name()).as_bytes());
    Path::from_iter(["names", &key.to_hex()[..32]])
}

fn encode(record: &Record) -> std::io::Result<Bytes> {
    let json = serde_json::to_vec(record)?;
    let mut encoder = zstd::Encoder::new(Vec::new(), 1)?;
    encoder.include_checksum(true)?;
    encoder.set_pledged_src_size(Some(json.len() as u64))?;
    encoder.write_all(&json)?;
    encoder.finish().map(Bytes::from)
}

fn decode(bytes: &[u8]) -> std::io::Result<Record> {
    let json = std::io::BufReader::new(zstd::Decoder::new(bytes)?.take(MAX_RECORD));
    Ok(serde_json::from_reader(json)?)
}

/// Returns once the record is durable.
pub async fn write(space: &Space, record: Record) -> Result<()> {
    let (store, path) = (&space.store, path(space, record.revision));
    let has_name = record.is_whole && !is_hidden(&record.scope());
    let name = has_name.then(|| name_path(&record.store_id, &record.scope()));
    let bytes = match record.is_whole {
        true => tokio::task::spawn_blocking(move || encode(&record)).await?,
        false => encode(&record),
    };
    let bytes = bytes.map_err(|error| Error::Internal(format!("encoding a record: {error}")))?;
    if let Some(name) = name {
        store.put(&name, space.scope_id.clone().into()).await?;
    }
    store.put(&path, bytes).await
}

/// Writes a whole record of what the catalog has now, for a caller that does not own the scope.
pub async fn publish(catalog: &Catalog, space: &Space) -> Result<()> {
    let published = newest(&space.files().await?);
    let Some(record) = catalog.describe_anew(&space.scope_id, published).await? else {
        return Ok(());
    };
    // A later record has all of this one, unless the catalog has gone back and must catch up with it.
    if newest(&space.files().await?) < record.revision {
        replace_all(space, record).await
    } else {
        Ok(())
    }
}

/// Writes a whole record, and deletes the older ones.
pub async fn replace_all(space: &Space, record: Record) -> Result<()> {
    let revision = record.revision;
    write(space, record).await?;
    for (name, _) in space.files().await? {
        if revision_of(&name).is_some_and(|older| older < revision) {
            space.delete_file(&name).await?;
        }
    }
    Ok(())
}

/// The whole scope at a revision, from its record and from those before it.
pub async fn read(space: &Space, revision: u64) -> Result<Record> {
    let read_one = async |revision| {
        let path = path(space, revision);
        let damaged =
            |cause: &dyn std::fmt::Display| Error::Corrupt(format!("the record {path}: {cause}"));
        let Some(bytes) = space.store.read(&path).await? else {
            return space.store.require_marker().await.and(Err(damaged(&"it is missing")));
        };
        tokio::task::spawn_blocking(move || decode(&bytes)).await?.map_err(|error| damaged(&error))
    };
    let (mut record, mut earlier) = (read_one(revision).await?, revision);
    record.packs.reverse();
    while !record.is_whole {
        earlier = earlier.saturating_sub(1);
        let Record { is_whole, snapshots, packs, services, source, .. } = read_one(earlier).await?;
        record.snapshots.extend(snapshots);
        record.packs.extend(packs.into_iter().rev());
        (record.is_whole, record.services, record.source) =
            (is_whole || earlier == 0, services, source);
    }
    record.packs.reverse();
    Ok(record)
}

/// The names of the folders that hold scopes.
pub async fn scope_ids(store: &Store) -> Result<Vec<String>> {
    let folders = store.list(None).await?.into_iter().flat_map(|top| top.common_prefixes);
    Ok(folders.map(String::from).filter(|name| is_scope_id(name)).collect())
}

pub fn is_scope_id(name: &str) -> bool {
    name.len() == 32 && name.bytes().all(|byte| byte.is_ascii_hexdigit())
}

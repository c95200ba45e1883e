//! What has been learnt of each image by walking it. All of it can be made again.
//!
//! It can be trusted, because no user's code had run in the container that it came from.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::model::Result;
use crate::scope::Core;
use crate::support::data_dir;

fn name(key: &str, extension: &str) -> String {
    format!("images/{}.{extension}", &blake3::hash(key.as_bytes()).to_hex()[..32])
}

/// The paths of an image that this replica or another has run, or else nothing.
pub async fn read_paths(core: &Core, image_id: &str) -> Result<Vec<u8>> {
    let own = Cached::paths(&core.settings.get().data_dir, image_id).read().await?;
    if !own.is_empty() || !core.catalog.is_shared() {
        return Ok(own);
    }
    Ok(core.store.read(&name(image_id, "paths").into()).await?.unwrap_or_default().into())
}

pub async fn write_paths(core: &Core, image_id: &str, paths: Vec<u8>) -> Result<()> {
    if core.catalog.is_shared() {
        core.store.put(&name(image_id, "paths").into(), paths.clone().into()).await?;
    }
    Cached::paths(&core.settings.get().data_dir, image_id).write(paths).await
}

pub struct Cached(PathBuf);

impl Cached {
    fn named(data_dir: &Path, key: &str, extension: &str) -> Self {
        Self(data_dir.join(name(key, extension)))
    }

    /// The fingerprints by which a guest knows the image's own files. They hold inode numbers, and
    /// so differ between engines.
    pub fn fingerprints(data_dir: &Path, engine_id: &str, image_id: &str) -> Self {
        Self::named(data_dir, &format!("{engine_id} {image_id}"), "fingerprints")
    }

    /// The image's paths, by which a diff tells an edit from an addition.
    pub fn paths(data_dir: &Path, image_id: &str) -> Self {
        Self::named(data_dir, image_id, "paths")
    }

    pub fn exists(&self) -> bool {
        self.0.exists()
    }

    /// Empty if there is none.
    pub async fn read(&self) -> Result<Vec<u8>> {
        match tokio::fs::read(&self.0).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            read => read.map_err(|error| data_dir::unusable(&self.0, error)),
        }
    }

    pub async fn write(self, bytes: Vec<u8>) -> Result<()> {
        let write = move || {
            self.0
                .parent()
                .map_or(Ok(()), data_dir::private_dir)
                .and_then(|()| data_dir::replace_file(&self.0, &bytes))
        };
        if let Err(error) = tokio::task::spawn_blocking(write).await? {
            tracing::warn!(%error, "could not remember an image's listing, so its containers start more slowly");
        }
        Ok(())
    }
}

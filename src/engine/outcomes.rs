//! Remembers in the data directory what trials of the engine have shown, so that a short command
//! needs none.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::model::Result;
use crate::settings::Settings;
use crate::support::data_dir;

pub struct Outcomes(PathBuf);

impl Outcomes {
    pub fn new(settings: &Settings) -> Self {
        Self(settings.data_dir.join("trials"))
    }

    fn path(&self, key: &str) -> PathBuf {
        self.0.join(&blake3::hash(key.as_bytes()).to_hex()[..32])
    }

    /// `None` if there is none that is younger than `max_age`.
    pub async fn recall<T: DeserializeOwned>(&self, key: &str, max_age: Duration) -> Option<T> {
        let path = self.path(key);
        let age = tokio::fs::metadata(&path).await.ok()?.modified().ok()?.elapsed().ok()?;
        serde_json::from_slice(&tokio::fs::read(&path).await.ok().filter(|_| age < max_age)?).ok()
    }

    pub fn remember<T: Serialize>(
        &self,
        key: &str,
        outcome: &T,
    ) -> impl Future<Output = Result<()>> + use<T> {
        let (folder, path, json) = (self.0.clone(), self.path(key), serde_json::to_vec(outcome));
        let write = move || {
            data_dir::private_dir(&folder).and_then(|()| data_dir::replace_file(&path, &json?))
        };
        async move {
            if let Err(error) = tokio::task::spawn_blocking(write).await? {
                tracing::warn!(%error, "could not remember a trial of the engine, so it will be repeated");
            }
            Ok(())
        }
    }

    pub async fn forget_all(&self) -> Result<()> {
        match tokio::fs::remove_dir_all(&self.0).await {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                Err(data_dir::unusable(&self.0, error))
            }
            _ => Ok(()),
        }
    }
}

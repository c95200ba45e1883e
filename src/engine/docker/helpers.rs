//! Short-lived containers that serve no scope. The catalog lists none of them.

use bollard::models::{ContainerCreateBody, HostConfig};
use bollard::query_parameters::DownloadFromContainerOptions;
use futures_util::TryStreamExt;
use tokio::time::Instant;

use super::DockerEngine;
use crate::engine::{Engine, HELPER_SUFFIX};
use crate::model::{Error, Result};
use crate::store::catalog::Owned;

/// Held for as long as a helper exists.
pub const HELPER_LOCK: &str = "guest volume";

impl DockerEngine {
    pub(super) async fn lock_helpers(&self) -> Result<Box<dyn Owned>> {
        let (doing, after) =
            ("waiting for another process to prepare the engine", self.timeout * 4);
        self.locks
            .claim(HELPER_LOCK, Instant::now() + after)
            .await?
            .ok_or(Error::TimedOut { doing, after })
    }

    pub(super) fn new_helper_name(&self) -> String {
        self.new_container_name() + HELPER_SUFFIX
    }

    /// It has no capability, and no network unless `host` names one.
    pub(super) async fn create_helper(
        &self,
        name: &str,
        image: &str,
        arguments: &[&str],
        mut host: HostConfig,
    ) -> Result<()> {
        host.network_mode.get_or_insert("none".into());
        let body = ContainerCreateBody {
            cmd: Some(arguments.iter().copied().map(String::from).collect()),
            labels: Some(self.labels()),
            ..super::containers::running_the_guest(image, host)
        };
        self.create_from(name, body).await
    }

    /// A file or folder of a helper, as a tar.
    pub(super) async fn download(&self, helper: &str, path: &str) -> Result<Vec<u8>> {
        let options = DownloadFromContainerOptions { path: path.into() };
        let chunks = self.docker().await?.download_from_container(helper, Some(options));
        self.ask("reading from a container", chunks.map_ok(Vec::from).try_concat()).await
    }
}

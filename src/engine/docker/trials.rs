//! Finds out what the engine enforces by trying it, since engines accept settings that they ignore.

use std::time::Duration;

use bollard::errors::Error as DockerError;
use bollard::models::{HostConfig, Mount};
use futures_util::StreamExt;
use holdover_guest::protocol::TRY;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::DockerEngine;
use crate::engine::{Engine, Limit};
use crate::model::{EngineInfo, Error, Image, Result};

/// How long an outcome is remembered in the data directory, so that short commands need no trial.
pub const REMEMBERED: Duration = Duration::from_secs(24 * 60 * 60);

/// The limits that are tried. They leave room for a runtime that has a kernel of its own.
const MEMORY: i64 = 96 << 20;
const PROCESSES: i64 = 128;

impl DockerEngine {
    pub(super) async fn try_limit(
        &self,
        limit: Limit,
        runtime: Option<&str>,
        image: &Image,
    ) -> Result<bool> {
        let mut host = HostConfig { runtime: runtime.map(String::from), ..Default::default() };
        let (what, amount) = match limit {
            Limit::Memory => {
                (host.memory, host.memory_swap) = (Some(MEMORY), Some(MEMORY));
                ("memory", MEMORY + MEMORY / 4)
            }
            Limit::Network => return Ok(false),
            Limit::Processes => {
                host.pids_limit = Some(PROCESSES);
                ("processes", PROCESSES + 1)
            }
        };
        let trial = async {
            match self.run_trial(image, &[what, &amount.to_string()], host).await? {
                // The guest's own failure, and the runtime's to run it.
                status @ (1 | 126 | 127 | 255) => Err(Error::Engine {
                    doing: "trying a limit",
                    cause: format!("the trial ended with status {status}").into(),
                }),
                // A runtime may end the whole container at a limit, with a status of its own.
                status => Ok(status != 0),
            }
        };
        self.remembered(&format!("{what} {runtime:?}"), REMEMBERED, image, trial).await
    }

    /// The outcome of the trial called `name`, which is run unless that is younger than `max_age`.
    pub(super) async fn remembered<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        max_age: Duration,
        image: &Image,
        trial: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let EngineInfo { id, version, runtime, .. } = &self.connection().await?.info;
        let key = &format!("{id} {version} {runtime} {name}");
        let recall = || self.outcomes.recall(key, max_age);
        if let Some(outcome) = recall().await {
            return Ok(outcome);
        }
        let _lock = self.lock_helpers().await?;
        if let Some(outcome) = recall().await {
            return Ok(outcome);
        }
        // A damaged guest would look like one that was hindered.
        self.fill_volume(&image.reference.id, self.guest_mount()).await?;
        let outcome = trial.await?;
        self.outcomes.remember(key, &outcome).await?;
        Ok(outcome)
    }

    pub(super) async fn forget_outcomes(&self) -> Result<()> {
        let _lock = self.lock_helpers().await?;
        self.outcomes.forget_all().await
    }

    pub(super) async fn start_trial(
        &self,
        helper: &str,
        image: &Image,
        trial: &[&str],
        host: HostConfig,
    ) -> Result<()> {
        let mounts = Some(vec![Mount { read_only: Some(true), ..self.guest_mount() }]);
        let arguments = [&[TRY], trial].concat();
        self.create_helper(helper, &image.reference.id, &arguments, HostConfig { mounts, ..host })
            .await?;
        self.start(helper).await
    }

    /// Gives its exit status.
    pub(super) async fn run_trial(
        &self,
        image: &Image,
        trial: &[&str],
        host: HostConfig,
    ) -> Result<i64> {
        let helper = &self.new_helper_name();
        let run = async {
            self.start_trial(helper, image, trial, host).await?;
            let mut ends = self.docker().await?.wait_container(helper, None);
            let wait = async {
                match ends.next().await.transpose() {
                    Err(DockerError::DockerContainerWaitError { code, .. }) => Ok(Some(code)),
                    ended => ended.map(|end| end.map(|end| end.status_code)),
                }
            };
            let status = self.ask("trying the engine", wait).await?;
            status.ok_or_else(|| {
                Error::ConnectionLost("the engine did not say how a trial ended".into())
            })
        };
        let status = run.await;
        self.remove(helper).await.and(status)
    }
}

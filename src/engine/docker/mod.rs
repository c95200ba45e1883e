//! Docker, and any engine that has its API. Nothing outside this module knows of bollard.

mod borrowed;
mod client;
mod containers;
mod exec;
mod guest_volume;
mod helpers;
mod images;
mod networks;
mod starter;
mod trials;

use std::time::SystemTime;

use holdover_guest::protocol::{CONNECT, GUEST_PATH};
use tokio::time::Instant;

use super::{
    Blueprint, Borrowed, Engine, HELPER_SUFFIX, Leftover, Limit, STORE_LABEL, Status, Stop, Tell,
};
use crate::guest::Streams;
use crate::model::{EngineInfo, Error, Image, ImageRef, Result};
use crate::settings::Template;
pub use client::DockerEngine;
use containers::status_of;
use helpers::HELPER_LOCK;

/// On a volume or a network: the container that it was made for.
const CONTAINER_LABEL: &str = "holdover.container";

/// Splits each `NAME=VALUE` of an image or a container.
fn variables(env: Option<Vec<String>>) -> Vec<(String, String)> {
    let split =
        |line: String| line.split_once('=').map(|(name, value)| (name.into(), value.into()));
    env.into_iter().flatten().filter_map(split).collect()
}

/// Podman gives times in the machine's own zone.
fn time(text: Option<&str>) -> Option<SystemTime> {
    chrono::DateTime::parse_from_rfc3339(text?).ok().map(SystemTime::from)
}

#[async_trait::async_trait]
impl Engine for DockerEngine {
    async fn info(&self) -> Result<EngineInfo> {
        Ok(self.connection().await?.info.clone())
    }

    async fn ping(&self) -> Result<()> {
        self.ask("checking on the engine", self.docker().await?.ping()).await.map(drop)
    }

    async fn template_image(&self, template: &Template, tell: Tell<'_>) -> Result<Image> {
        let Some(name) = &template.image else { return self.default_image(tell).await };
        self.find_or_pull(name, tell).await.map_err(|error| error.explain(name))
    }

    async fn exact_image(
        &self,
        reference: &ImageRef,
        _: &Template,
        tell: Tell<'_>,
    ) -> Result<Image> {
        self.saved_image(reference, tell).await
    }

    fn new_container_name(&self) -> String {
        super::new_container_name(&self.store_id)
    }

    async fn create(&self, blueprint: Blueprint<'_>) -> Result<()> {
        // gVisor never starts a container that has once failed to start for want of its guest.
        self.ensure_guest_volume(blueprint.image).await?;
        let keep = self.keep_image(&blueprint.image.reference.id);
        let (created, kept) = tokio::join!(self.create_sandbox(blueprint), keep);
        created.and(kept)
    }

    async fn enforces(&self, limit: Limit, template: &Template, image: &Image) -> Result<bool> {
        self.try_limit(limit, template.runtime.as_deref(), image).await
    }

    async fn forget_trials(&self) -> Result<()> {
        self.forget_outcomes().await
    }

    async fn start(&self, name: &str) -> Result<()> {
        self.ask("starting the container", self.docker().await?.start_container(name, None))
            .await
            .map(drop)
    }

    async fn connect(&self, name: &str) -> Result<(Streams, Option<SystemTime>)> {
        let (container, streams) =
            tokio::join!(self.inspect(name), self.exec(name, [GUEST_PATH, CONNECT], None));
        let container = container?;
        status_of(container.as_ref()).require_running()?;
        let created = container.and_then(|found| time(found.created.as_deref()));
        Ok((streams?, created))
    }

    async fn status(&self, name: &str) -> Result<Status> {
        match self.inspect(name).await {
            // A power cut can empty the files in which Podman describes a new container. It has
            // no status code for that.
            Err(Error::Engine { cause, .. })
                if cause.to_string().starts_with("getting graph driver info") =>
            {
                Ok(Status::Stopped { how: Stop::PowerLost, reason: cause.to_string() })
            }
            found => Ok(status_of(found?.as_ref())),
        }
    }

    async fn has_stayed_up(&self, name: &str) -> Result<bool> {
        let (started, container) = tokio::try_join!(self.started_at(), self.inspect(name))?;
        let created = container.and_then(|found| time(found.created.as_deref()));
        Ok(started.zip(created).is_some_and(|(started, created)| started < created))
    }

    async fn stop(&self, name: &str) -> Result<()> {
        self.stop_within(name, 0).await
    }

    async fn park(&self, name: &str) -> Result<()> {
        self.stop_as_parked(name).await
    }

    async fn free_space(&self) -> Result<Option<u64>> {
        let Some(folder) = self.connection().await?.folder.clone() else { return Ok(None) };
        Ok(Some(
            tokio::task::spawn_blocking(move || crate::support::reserve::free_space(&folder))
                .await?,
        ))
    }

    async fn reinstall_guest(&self, name: &str) -> Result<()> {
        self.replace_guest(name).await
    }

    async fn remove(&self, name: &str) -> Result<()> {
        self.remove_with_volumes(name).await
    }

    async fn containers(&self) -> Result<Vec<(String, bool)>> {
        let (mut all, is_helper) = (self.list().await?, |name: &str| name.ends_with(HELPER_SUFFIX));
        // A helper holds no work, and is left over only if nobody is using one.
        all.iter_mut().for_each(|(name, has_run)| *has_run &= !is_helper(name));
        if all.iter().any(|(name, _)| is_helper(name))
            && self.locks.claim(HELPER_LOCK, Instant::now()).await?.is_none()
        {
            all.retain(|(name, _)| !is_helper(name));
        }
        Ok(all)
    }

    async fn leftovers(&self) -> Result<Vec<Leftover>> {
        let (volumes, networks, tags) =
            tokio::try_join!(self.unused_volumes(), self.unused_networks(), self.kept_images())?;
        Ok(volumes.into_iter().chain(networks).chain(tags).collect())
    }

    async fn remove_leftover(&self, leftover: &Leftover) -> Result<()> {
        match leftover {
            Leftover::Volume { name, .. } => self.remove_volume(name).await,
            Leftover::Network { container } => self.remove_network(container).await,
            Leftover::ImageTag { name, .. } => self.release_image(name).await,
        }
    }

    async fn find_borrowed(&self, name: &str) -> Result<Borrowed> {
        self.describe_borrowed(name).await
    }

    async fn connect_borrowed(&self, id: &str) -> Result<Streams> {
        self.run_guest_in(id).await
    }
}

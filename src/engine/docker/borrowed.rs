//! Runs the guest in a container that the caller manages.

use bollard::query_parameters::UploadToContainerOptions;
use futures_util::StreamExt;
use holdover_guest::protocol::{VANISH, VISIT};

use super::{DockerEngine, STORE_LABEL, guest_volume};
use crate::engine::Borrowed;
use crate::guest::Streams;
use crate::model::{Error, Result};
use crate::support::runtime::{random_id, within};

fn unusable(name: &str, why: &str) -> Error {
    Error::ContainerUnusable(format!("the container {name:.100?} {why}"))
}

impl DockerEngine {
    pub async fn describe_borrowed(&self, name: &str) -> Result<Borrowed> {
        let missing = || unusable(name, "does not exist; `docker ps` lists the running ones");
        // It becomes part of a URL.
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte);
        if !name.starts_with(|first: char| first.is_ascii_alphanumeric())
            || name.len() > 240
            || !name.bytes().all(is_plain)
        {
            return Err(missing());
        }
        let container = self.inspect(name).await?.ok_or_else(missing)?;
        let (state, config) =
            (container.state.unwrap_or_default(), container.config.unwrap_or_default());
        if config.labels.is_some_and(|labels| labels.contains_key(STORE_LABEL)) {
            return Err(unusable(
                name,
                "is one of Holdover's sandboxes; acquire its scope instead",
            ));
        } else if state.running != Some(true)
            || state.paused == Some(true)
            || state.restarting == Some(true)
        {
            return Err(unusable(name, "is not running; start it first"));
        }
        Ok(Borrowed {
            id: container.id.ok_or_else(missing)?,
            name: container.name.unwrap_or_default().trim_start_matches('/').to_owned(),
            user: config.user.unwrap_or_default(),
            env: super::variables(config.env),
        })
    }

    /// Copies the guest in, runs it, and removes its file again. It must not be cancelled.
    pub async fn run_guest_in(&self, id: &str) -> Result<Streams> {
        self.describe_borrowed(id).await?;
        let name = format!(".holdover-guest-{}", random_id());
        let (archive, path) = (guest_volume::archive(&name, None)?, format!("/{name}"));
        let options = UploadToContainerOptions { path: "/".into(), ..Default::default() };
        let upload = self.docker().await?.upload_to_container(
            id,
            Some(options),
            bollard::body_full(archive.into()),
        );
        if let Err(Error::Engine { cause, .. }) =
            self.ask("copying the guest into the container", upload).await
        {
            let why = format!(
                "cannot take Holdover's guest: {cause}; it needs a writable root filesystem"
            );
            return Err(unusable(&id[..id.len().min(12)], &why));
        }
        // The guest writes one byte as soon as it runs, and the other command nothing.
        let until_it_writes = async |mode, user| {
            let mut streams = self.exec(id, [&path, mode], user).await?;
            let first = async { streams.output.next().await.transpose() };
            within(self.timeout, "waiting for the sandbox's guest", first).await.map(|_| streams)
        };
        let guest = until_it_writes(VISIT, None).await;
        let removed = until_it_writes(VANISH, Some("0")).await;
        guest.and_then(|guest| removed.map(|_| guest))
    }
}

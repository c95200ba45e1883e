//! Gives sandboxes an open network on which they cannot reach each other.

use std::collections::HashMap;
use std::io::{self, Read};
use std::time::{Duration, SystemTime};

use bollard::models::{HostConfig, Network, NetworkCreateRequest};
use bollard::query_parameters::ListNetworksOptions;
use holdover_guest::protocol::HINDERED;
use serde::{Deserialize, Serialize};

use super::trials::REMEMBERED;
use super::{CONTAINER_LABEL, DockerEngine, time};
use crate::engine::{Engine, Leftover, Status};
use crate::model::{Cause, Error, Image, Result};

/// A machine's name servers change when it joins another network.
const RESOLVERS_REMEMBERED: Duration = Duration::from_secs(5 * 60);

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Layout {
    /// One bridge, which passes nothing between its containers. Docker has that.
    Shared,
    /// A bridge for each container. Podman keeps only those apart.
    Separate,
}

fn on(network: String) -> HostConfig {
    HostConfig { network_mode: Some(network), ..Default::default() }
}

impl DockerEngine {
    /// The network for the container called `name`.
    pub(super) async fn open_network(&self, name: &str, image: &Image) -> Result<String> {
        let trial = async {
            for layout in [Layout::Shared, Layout::Separate] {
                if self.keeps_apart(layout, image).await? {
                    return Ok(layout);
                }
            }
            Err(Error::IsolationUnavailable(
                "with `network = \"open\"`, one container reached another; let the engine manage its firewall rules, or use `network = \"allowlist\"`".into(),
            ))
        };
        self.network(self.remembered("network", REMEMBERED, image, trial).await?, name).await
    }

    /// Tries to connect from one helper to another.
    async fn keeps_apart(&self, layout: Layout, image: &Image) -> Result<bool> {
        let (listener, caller) = (&self.new_helper_name(), &self.new_helper_name());
        let failed = |cause: String| Error::Engine {
            doing: "trying the sandboxes' network",
            cause: cause.into(),
        };
        let trial = async {
            self.start_trial(
                listener,
                image,
                &["listen"],
                on(self.network(layout, listener).await?),
            )
            .await?;
            let networks =
                self.inspect(listener).await?.and_then(|found| found.network_settings?.networks);
            let address =
                networks.into_iter().flatten().find_map(|(_, endpoint)| endpoint.ip_address);
            let address = address.ok_or_else(|| failed("a container got no address".into()))?;
            match self
                .run_trial(image, &["reach", &address], on(self.network(layout, caller).await?))
                .await?
            {
                0 => Ok(false),
                // Only if there was somebody to reach.
                status
                    if status == i64::from(HINDERED)
                        && self.status(listener).await? == Status::Running =>
                {
                    Ok(true)
                }
                status => Err(failed(format!("the trial ended with status {status}"))),
            }
        };
        let outcome = trial.await;
        tokio::try_join!(self.remove(listener), self.remove_network(caller)).and(outcome)
    }

    async fn network(&self, layout: Layout, container: &str) -> Result<String> {
        let (mut labels, _one_at_a_time) = (self.labels(), self.network_creation.lock().await);
        let name = match layout {
            Layout::Shared => self.prefix(),
            Layout::Separate => {
                labels.entry(CONTAINER_LABEL.into()).or_insert(container.into()).clone()
            }
        };
        // By id, since an old engine lets two processes each make a network of the same name.
        let existing =
            self.networks().await?.into_iter().find(|network| network.name.as_ref() == Some(&name));
        if let Some(id) = existing.and_then(|network| network.id) {
            return Ok(id);
        }
        let options =
            HashMap::from([("com.docker.network.bridge.enable_icc".into(), "false".into())]);
        let request = NetworkCreateRequest {
            name: name.clone(),
            options: Some(options),
            labels: Some(labels),
            ..Default::default()
        };
        let create = self.docker().await?.create_network(request);
        let created = self.ask_unless(&[409], "making the sandboxes' network", create).await?;
        Ok(created.map_or(name, |created| created.id))
    }

    async fn networks(&self) -> Result<Vec<Network>> {
        let options = ListNetworksOptions { filters: Some(self.filter()) };
        self.ask("listing networks", self.docker().await?.list_networks(Some(options))).await
    }

    /// The networks whose container does not exist.
    pub(super) async fn unused_networks(&self) -> Result<Vec<Leftover>> {
        let (networks, containers) = (self.networks().await?, self.list().await?);
        let owners =
            networks.into_iter().filter_map(|network| network.labels?.remove(CONTAINER_LABEL));
        let unused = owners.filter(|owner| containers.iter().all(|(name, _)| name != owner));
        Ok(unused.map(|container| Leftover::Network { container }).collect())
    }

    /// Removes a container's own network, if it has one.
    pub(super) async fn remove_network(&self, container: &str) -> Result<()> {
        let remove = self.docker().await?.remove_network(container);
        self.ask_unless(&[404], "removing a network", remove).await.map(drop)
    }

    /// When the engine started, if that can be known. Docker makes its default bridge anew each time.
    pub(super) async fn started_at(&self) -> Result<Option<SystemTime>> {
        if self.connection().await?.info.name != "Docker" {
            return Ok(None);
        }
        let inspect = self.docker().await?.inspect_network("bridge", None);
        let bridge = self.ask_unless(&[404], "inspecting the default network", inspect).await?;
        Ok(bridge.and_then(|bridge| time(bridge.created.as_deref())))
    }

    /// The `/etc/resolv.conf` of the default bridge. On any other, Docker's own DNS server is on the
    /// loopback, which a runtime with its own network stack cannot reach.
    pub(super) async fn outside_resolvers(&self, image: &Image) -> Result<String> {
        let trial = async {
            let helper = &self.new_helper_name();
            let read = async {
                self.start_trial(helper, image, &["wait"], on("bridge".into())).await?;
                only_file(&self.download(helper, "/etc/resolv.conf").await?)
            };
            let text = read.await;
            self.remove(helper).await.and(text)
        };
        self.remembered("resolvers", RESOLVERS_REMEMBERED, image, trial).await
    }
}

fn only_file(archive: &[u8]) -> Result<String> {
    let read = || {
        let (mut archive, mut text) = (tar::Archive::new(archive), String::new());
        archive
            .entries()?
            .next()
            .ok_or(io::ErrorKind::UnexpectedEof)??
            .read_to_string(&mut text)?;
        Ok(text)
    };
    read().map_err(|error: io::Error| Error::Engine {
        doing: "finding the name servers",
        cause: Cause::of(error),
    })
}

//! Makes, starts and removes containers.

use std::collections::HashMap;
use std::time::Duration;

use bollard::models::{
    ContainerCreateBody, ContainerInspectResponse, ContainerStateStatusEnum, ContainerSummary,
    ContainerSummaryStateEnum, HealthConfig, HostConfig, HostConfigLogConfig, Mount, MountType,
    MountVolumeOptions, NetworkCreateRequest, Volume,
};
use bollard::query_parameters::{
    CreateContainerOptions, ListContainersOptions, ListVolumesOptions, RemoveContainerOptions,
    RemoveVolumeOptions, StopContainerOptions,
};
use holdover_guest::protocol::{Capabilities, GUEST_PATH, STATE_DIR, WORKSPACE};

use super::{CONTAINER_LABEL, DockerEngine};
use crate::engine::{Blueprint, Leftover, Status, Stop};
use crate::model::{Image, Result};
use crate::settings::{Network, Template};
use crate::support::runtime::within;

const HOSTNAME: &str = "sandbox";

/// Shared memory outlives the processes that filled it. This much of the sandbox's memory is kept
/// from it, for the guest and for the command that clears it.
const NEVER_SHARED: u64 = 32 << 20;

const NOT_FOUND: u16 = 404;
const CONFLICT: u16 = 409;

pub fn status_of(container: Option<&ContainerInspectResponse>) -> Status {
    use ContainerStateStatusEnum::{DEAD, REMOVING};
    let state = match container.and_then(|container| container.state.as_ref()) {
        Some(state) if !matches!(state.status, Some(REMOVING | DEAD)) => state,
        _ => return Status::Gone,
    };
    let code = state.exit_code.unwrap_or_default();
    let reason = match code {
        _ if state.running == Some(true) => return Status::Running,
        137 if state.oom_killed == Some(true) => {
            "its container was killed, or ran out of memory".into()
        }
        137 => "its container was killed".into(),
        code => format!("its container stopped with status {code}"),
    };
    let how = match code {
        0 => Stop::Flushed,
        // What Docker gives the containers that it finds dead when it starts.
        255 => Stop::PowerLost,
        _ => Stop::Killed,
    };
    Status::Stopped { how, reason }
}

impl DockerEngine {
    pub async fn create_sandbox(&self, blueprint: Blueprint<'_>) -> Result<()> {
        let Blueprint { name, image, template, scope } = blueprint;
        let mut labels = self.labels();
        if let Some(scope) = scope {
            labels.insert("holdover.scope".into(), scope.name().into());
            labels.insert("holdover.tenant".into(), scope.tenant().into());
        }
        let capabilities = Capabilities::of_container(template.sudo, &template.capabilities);
        let host_config = HostConfig {
            mounts: Some(self.mounts(name, image, template)),
            network_mode: Some(self.network(template.network).await?),
            runtime: template.runtime.clone(),
            cap_drop: Some(vec!["ALL".into()]),
            cap_add: Some(capabilities.names().map(String::from).collect()),
            security_opt: Some(vec![format!("no-new-privileges={}", !template.sudo)]),
            extra_hosts: Some(vec![format!("{HOSTNAME}:127.0.0.1")]),
            shm_size: Some((template.memory - NEVER_SHARED.min(template.memory / 2)) as i64),
            memory: Some(template.memory as i64),
            memory_swap: Some(template.memory as i64),
            nano_cpus: template.cpus.map(|cpus| (cpus * 1e9) as i64),
            pids_limit: Some(template.pids.into()),
            // The guest writes nothing there, and nothing else should be able to.
            log_config: Some(HostConfigLogConfig { typ: Some("none".into()), config: None }),
            init: Some(false),
            ..HostConfig::default()
        };
        let body = ContainerCreateBody {
            image: Some(image.reference.id.clone()),
            entrypoint: Some(vec![GUEST_PATH.into()]),
            cmd: Some(Vec::new()),
            user: Some("0:0".into()),
            working_dir: Some("/".into()),
            hostname: Some(HOSTNAME.into()),

            tty: Some(false),
            healthcheck: Some(HealthConfig {
                test: Some(vec!["NONE".into()]),
                ..HealthConfig::default()
            }),
            stop_signal: Some("SIGTERM".into()),
            labels: Some(labels),
            host_config: Some(host_config),
            ..ContainerCreateBody::default()
        };
        self.create_from(name, body).await
    }

    pub(super) async fn create_from(&self, name: &str, body: ContainerCreateBody) -> Result<()> {
        let options = CreateContainerOptions { name: Some(name.into()), ..Default::default() };
        let create = self.docker().await?.create_container(Some(options), body);
        self.ask("creating the container", create).await.map(drop)
    }

    /// The workspace is a volume, so that it is a plain directory of the host's filesystem whatever
    /// the storage driver. It and the image's own volumes are labelled, so that they can be found
    /// after somebody removes the container without them.
    fn mounts(&self, name: &str, image: &Image, template: &Template) -> Vec<Mount> {
        let mut labels = self.labels();
        labels.insert(CONTAINER_LABEL.into(), name.into());
        // Another runtime may give the container a new root at each start.
        let own = [WORKSPACE].into_iter().chain(template.runtime.as_ref().map(|_| STATE_DIR));
        let volumes =
            template.saved_volumes(image).into_iter().chain(own.map(String::from)).map(|target| {
                Mount {
                    typ: Some(MountType::VOLUME),
                    target: Some(target),
                    volume_options: Some(MountVolumeOptions {
                        labels: Some(labels.clone()),
                        ..Default::default()
                    }),
                    ..Mount::default()
                }
            });
        let binds = template.mounts.iter().map(|mount| Mount {
            typ: Some(MountType::BIND),
            source: Some(mount.from.to_string_lossy().into_owned()),
            target: Some(mount.to.clone()),
            read_only: Some(!mount.writable),
            ..Mount::default()
        });
        volumes
            .chain(binds)
            .chain([Mount { read_only: Some(true), ..self.guest_mount() }])
            .collect()
    }

    /// An open network is a bridge of this store's own, on which containers cannot reach each other.
    async fn network(&self, network: Network) -> Result<String> {
        if network != Network::Open {
            return Ok("none".into());
        }
        let (docker, name, doing) =
            (self.docker().await?, self.prefix(), "making the sandboxes' network");
        let _one_at_a_time = self.network_creation.lock().await;
        // By id, since an old engine lets two processes each make a network of the same name.
        let options =
            bollard::query_parameters::ListNetworksOptions { filters: Some(self.filter()) };
        let networks = self.ask(doing, docker.list_networks(Some(options))).await?;
        if let Some(id) = networks.into_iter().find_map(|network| network.id) {
            return Ok(id);
        }
        let isolated = HashMap::from([(
            "com.docker.network.bridge.enable_icc".to_owned(),
            "false".to_owned(),
        )]);
        let request = NetworkCreateRequest {
            name: name.clone(),
            options: Some(isolated),
            labels: Some(self.labels()),
            ..Default::default()
        };
        Ok(self
            .ask_unless(&[CONFLICT], doing, docker.create_network(request))
            .await?
            .map_or(name, |created| created.id))
    }

    /// Gives the guest `seconds` to end by itself.
    pub async fn stop_within(&self, name: &str, seconds: i32) -> Result<()> {
        let options = StopContainerOptions { t: Some(seconds), signal: None };
        let stop = self.docker().await?.stop_container(name, Some(options));
        self.ask_unless(&[NOT_FOUND], "stopping the container", stop).await.map(drop)
    }

    pub async fn inspect(&self, name: &str) -> Result<Option<ContainerInspectResponse>> {
        let inspect = self.docker().await?.inspect_container(name, None);
        self.ask_unless(&[NOT_FOUND], "inspecting the container", inspect).await
    }

    /// Removes the container and its volumes, or what is left of them.
    pub async fn remove_with_volumes(&self, name: &str) -> Result<()> {
        let (docker, doing) = (self.docker().await?, "removing the container");
        let options = RemoveContainerOptions { v: true, force: true, link: false };
        // Deleting a large workspace takes the engine a while.
        let removal = within(self.timeout * 4, doing, async {
            match docker.remove_container(name, Some(options)).await {
                Err(bollard::errors::Error::DockerResponseServerError {
                    status_code: NOT_FOUND | CONFLICT,
                    ..
                }) => {}
                removed => {
                    return removed.map(|()| true).map_err(|error| self.explain(doing, error));
                }
            }
            // Somebody else has removed it, or is doing so, and perhaps not its volumes.
            while self.inspect(name).await?.is_some() {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
            Ok(false)
        });
        if !removal.await? {
            for volume in self.volumes("label", format!("{CONTAINER_LABEL}={name}")).await? {
                self.remove_volume(&volume.name).await?;
            }
        }
        Ok(())
    }

    /// This store's volumes that pass one more filter.
    async fn volumes(&self, key: &str, value: String) -> Result<Vec<Volume>> {
        let mut filters = self.filter();
        filters.entry(key.into()).or_default().push(value);
        let list =
            self.docker().await?.list_volumes(Some(ListVolumesOptions { filters: Some(filters) }));
        Ok(self.ask("listing volumes", list).await?.volumes.unwrap_or_default())
    }

    pub async fn remove_volume(&self, name: &str) -> Result<()> {
        let remove = self.docker().await?.remove_volume(name, None::<RemoveVolumeOptions>);
        self.ask_unless(&[NOT_FOUND], "removing a volume", remove).await.map(drop)
    }

    pub async fn list(&self) -> Result<Vec<(String, bool)>> {
        let options =
            ListContainersOptions { all: true, filters: Some(self.filter()), ..Default::default() };
        let list = self.docker().await?.list_containers(Some(options));
        let describe = |container: ContainerSummary| {
            let name = container.names?.first()?.trim_start_matches('/').to_owned();
            Some((name, container.state != Some(ContainerSummaryStateEnum::CREATED)))
        };
        Ok(self.ask("listing containers", list).await?.into_iter().filter_map(describe).collect())
    }

    /// This store's volumes that no container uses. The current guest's is left out.
    pub async fn unused_volumes(&self) -> Result<Vec<Leftover>> {
        let unused = self.volumes("dangling", "true".into()).await?.into_iter();
        let leftover = |mut volume: Volume| Leftover::Volume {
            container: volume.labels.remove(CONTAINER_LABEL),
            name: volume.name,
        };
        Ok(unused.filter(|volume| volume.name != self.guest_volume()).map(leftover).collect())
    }
}

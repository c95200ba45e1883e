//! Makes, starts and removes containers.

use std::time::Duration;

use bollard::models::{
    ContainerCreateBody, ContainerInspectResponse, ContainerStateStatusEnum, ContainerSummary,
    ContainerSummaryStateEnum, HealthConfig, HostConfig, HostConfigLogConfig, Mount, MountType,
    MountVolumeOptions, Volume,
};
use bollard::query_parameters::{
    CreateContainerOptions, ListContainersOptions, ListVolumesOptions, RemoveContainerOptions,
    RemoveVolumeOptions, StopContainerOptions,
};
use holdover_guest::protocol::{
    Capabilities, GUEST_PATH, PARKED, RESOLVERS_VARIABLE, STATE_DIR, WORKSPACE,
};

use super::client::Connection;
use super::{CONTAINER_LABEL, DockerEngine, STORE_LABEL, time};
use crate::engine::{Blueprint, HOSTNAME, Leftover, Status, Stop};
use crate::model::{Error, Image, Result};
use crate::settings::{Network, Template};
use crate::support::runtime::within;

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
        // Podman leaves those that it finds dead after a reboot with no time of ending.
        0 if time(state.finished_at.as_deref()) < time(state.started_at.as_deref()) => {
            Stop::PowerLost
        }
        0 => Stop::Flushed,
        code if code == i64::from(PARKED) => Stop::Parked,
        // What Docker gives the containers that it finds dead when it starts.
        255 => Stop::PowerLost,
        _ => Stop::Killed,
    };
    Status::Stopped { how, reason }
}

/// A container whose PID 1 is the guest's program, whatever its image says.
pub(super) fn running_the_guest(image: &str, host: HostConfig) -> ContainerCreateBody {
    ContainerCreateBody {
        image: Some(image.into()),
        entrypoint: Some(vec![GUEST_PATH.into()]),
        cmd: Some(Vec::new()),
        user: Some("0:0".into()),
        working_dir: Some("/".into()),
        tty: Some(false),
        healthcheck: Some(HealthConfig {
            test: Some(vec!["NONE".into()]),
            ..HealthConfig::default()
        }),
        stop_signal: Some("SIGTERM".into()),
        host_config: Some(HostConfig {
            cap_drop: Some(vec!["ALL".into()]),
            // The guest writes nothing there, and nothing else should be able to.
            log_config: Some(HostConfigLogConfig { typ: Some("none".into()), config: None }),
            init: Some(false),
            ..host
        }),
        ..ContainerCreateBody::default()
    }
}

impl DockerEngine {
    pub async fn create_sandbox(&self, blueprint: Blueprint<'_>) -> Result<()> {
        let (Blueprint { name, image, template, scope }, Connection { info, is_snap, .. }) =
            (blueprint, self.connection().await?);
        let mut labels = self.labels();
        if let Some(scope) = scope {
            labels.insert("holdover.scope".into(), scope.name().into());
            labels.insert("holdover.tenant".into(), scope.tenant().into());
        }
        let runtime = template.runtime.as_ref().unwrap_or(&info.runtime);
        // Any other may have its own network stack, and give the container a new root at each start.
        let shares_kernel = matches!(runtime.as_str(), "runc" | "crun");
        let (mut network, mut env) = ("none".to_owned(), Vec::new());
        if template.network == Network::Open {
            network = self.open_network(name, image).await?;
            if !shares_kernel {
                env.push(format!("{RESOLVERS_VARIABLE}={}", self.outside_resolvers(image).await?));
            }
        }
        let capabilities = Capabilities::of_container(template.sudo, &template.capabilities);
        let host = HostConfig {
            mounts: Some(self.mounts(name, image, template, shares_kernel)),
            network_mode: Some(network),
            runtime: template.runtime.clone(),
            cap_add: Some(capabilities.names().map(String::from).collect()),
            // The snap can start no container with this. The guest sets it for each command anyway.
            security_opt: (!is_snap).then(|| vec![format!("no-new-privileges={}", !template.sudo)]),
            // Any user may listen on any port, as under Docker.
            sysctls: (info.name == "Podman")
                .then(|| [("net.ipv4.ip_unprivileged_port_start".into(), "0".into())].into()),
            extra_hosts: Some(vec![format!("{HOSTNAME}:127.0.0.1")]),
            shm_size: Some(template.shared_memory() as i64),
            memory: Some(template.memory as i64),
            memory_swap: Some(template.memory as i64),
            nano_cpus: template.cpus.map(|cpus| (cpus * 1e9) as i64),
            pids_limit: Some(template.pids.into()),
            ..HostConfig::default()
        };
        let body = ContainerCreateBody {
            hostname: Some(HOSTNAME.into()),
            env: Some(env),
            labels: Some(labels),
            ..running_the_guest(&image.reference.id, host)
        };
        self.create_from(name, body).await?;
        if *runtime == info.runtime { Ok(()) } else { self.require_runtime(name, runtime).await }
    }

    /// Podman takes any runtime's name, and uses its default one.
    async fn require_runtime(&self, name: &str, wanted: &str) -> Result<()> {
        let given = self.inspect(name).await?.and_then(|found| found.host_config?.runtime);
        given.filter(|given| given == wanted).map(drop).ok_or_else(|| {
            Error::IsolationUnavailable(format!(
                "it ignores `runtime = {wanted:?}`; make that the engine's default runtime, or take the setting out"
            ))
        })
    }

    pub(super) async fn create_from(&self, name: &str, body: ContainerCreateBody) -> Result<()> {
        let options = CreateContainerOptions { name: Some(name.into()), ..Default::default() };
        let create = self.docker().await?.create_container(Some(options), body);
        self.ask("creating the container", create).await.map(drop)
    }

    /// The workspace is a volume, so that it is a plain directory of the host's filesystem whatever
    /// the storage driver. It and the image's own volumes are labelled, so that they can be found
    /// after somebody removes the container without them.
    fn mounts(
        &self,
        name: &str,
        image: &Image,
        template: &Template,
        keeps_root: bool,
    ) -> Vec<Mount> {
        let mut labels = self.labels();
        labels.insert(CONTAINER_LABEL.into(), name.into());
        let own = [WORKSPACE].into_iter().chain((!keeps_root).then_some(STATE_DIR));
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

    /// Gives the guest `seconds` to end by itself.
    pub async fn stop_within(&self, name: &str, seconds: i32) -> Result<()> {
        let options = StopContainerOptions { t: Some(seconds), signal: None };
        let stop = self.docker().await?.stop_container(name, Some(options));
        self.ask_unless(&[NOT_FOUND], "stopping the container", stop).await.map(drop)
    }

    pub async fn stop_as_parked(&self, name: &str) -> Result<()> {
        let unfit = |why: &str| Err(Error::ContainerUnusable(why.into()));
        self.stop_within(name, (self.timeout.as_secs() / 2).min(600) as i32).await?;
        let found = self.inspect(name).await?;
        let network =
            found.as_ref().and_then(|it| it.host_config.as_ref()?.network_mode.as_deref());
        if !status_of(found.as_ref()).is_parked() {
            unfit("it did not stop in good order")
        } else if network == Some(name) && self.connection().await?.info.name != "Podman" {
            unfit("it has a network of its own, and Docker has few of those")
        } else {
            Ok(())
        }
    }

    pub async fn inspect(&self, name: &str) -> Result<Option<ContainerInspectResponse>> {
        let inspect = self.docker().await?.inspect_container(name, None);
        self.ask_unless(&[NOT_FOUND], "inspecting the container", inspect).await
    }

    /// Removes the container with its volumes and its network, or what is left of them.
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
            self.remove_volumes_of(name).await?;
        }
        self.remove_network(name).await
    }

    /// The engine lets go of a container's volumes a moment after the container has gone.
    async fn remove_volumes_of(&self, container: &str) -> Result<()> {
        for volume in self.volumes("label", format!("{CONTAINER_LABEL}={container}")).await? {
            let mut retries = 0..20;
            while let Err(error) = self.remove_volume(&volume.name).await {
                retries.next().filter(|_| matches!(error, Error::Engine { .. })).ok_or(error)?;
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        }
        Ok(())
    }

    /// This store's volumes that pass a filter. Given two, Podman lists whatever passes either.
    async fn volumes(&self, key: &str, value: String) -> Result<Vec<Volume>> {
        let filters = Some([(key.to_owned(), vec![value])].into());
        let list = self.docker().await?.list_volumes(Some(ListVolumesOptions { filters }));
        let mut volumes = self.ask("listing volumes", list).await?.volumes.unwrap_or_default();
        volumes.retain(|volume| volume.labels.get(STORE_LABEL) == Some(&self.store_id));
        Ok(volumes)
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

//! Finds the engine, agrees on an API version, and explains its errors.

mod endpoint;

use std::collections::HashMap;
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use bollard::Docker;
use bollard::errors::Error as DockerError;
use tokio::sync::{Mutex, OnceCell};

use super::STORE_LABEL;
use crate::engine::outcomes::Outcomes;
use crate::model::{Cause, EngineInfo, Error, Result, printable, root_cause};
use crate::settings::Settings;
use crate::store::catalog::Ownership;
use crate::support::runtime::within;
use endpoint::Endpoint;
pub(super) use endpoint::config_dir;

/// One engine, as one store sees it. It connects on first use, and again after a failure.
pub struct DockerEngine {
    configured_host: Option<String>,
    pub(super) store_id: String,
    pub(super) timeout: Duration,
    /// Shared with the other processes that use this store.
    pub(super) locks: Arc<dyn Ownership>,
    pub(super) outcomes: Outcomes,
    connected: OnceCell<Connection>,
    /// Set once the default image's registry has proved unreachable.
    pub(super) starter: Mutex<Option<String>>,
    pub(super) network_creation: Mutex<()>,
    /// Held for writing while the guest's volume may exist and be empty.
    pub(super) guest_volume_creation: tokio::sync::RwLock<()>,
}

pub(super) struct Connection {
    docker: Docker,
    pub info: EngineInfo,
    /// Whether it is Ubuntu's snap.
    pub is_snap: bool,
    /// Where it keeps its containers, if it runs on this machine.
    pub folder: Option<std::path::PathBuf>,
}

impl DockerEngine {
    pub fn new(settings: &Settings, store_id: String, locks: Arc<dyn Ownership>) -> Self {
        Self {
            configured_host: settings.docker_host.clone(),
            store_id,
            locks,
            timeout: settings.engine_timeout,
            outcomes: Outcomes::new(settings),
            connected: OnceCell::new(),
            starter: Mutex::default(),
            network_creation: Mutex::default(),
            guest_volume_creation: Default::default(),
        }
    }

    pub(super) async fn docker(&self) -> Result<&Docker> {
        Ok(&self.connection().await?.docker)
    }

    pub(super) async fn connection(&self) -> Result<&Connection> {
        // Around the whole wait, so that callers do not queue up behind each other's timeouts.
        let connected = self.connected.get_or_try_init(|| self.open());
        within(self.timeout, "connecting to Docker", connected).await
    }

    fn endpoint(&self) -> Result<Endpoint> {
        Endpoint::find(self.configured_host.as_deref())
    }

    async fn open(&self) -> Result<Connection> {
        let endpoint = self.endpoint()?;
        if endpoint.certificates.is_some() && !cfg!(feature = "tls") {
            return Err(Error::EngineUnavailable(
                format!(
                    "the engine at {:?} needs TLS; build Holdover with `--features tls`",
                    endpoint.host
                )
                .into(),
            ));
        }
        let connecting = "connecting";
        let docker = endpoint.client().map_err(|error| self.explain(connecting, error))?;
        let docker = self.ask(connecting, docker.negotiate_version()).await?;
        let (info, version) = tokio::try_join!(
            self.ask(connecting, docker.info()),
            self.ask(connecting, docker.version())
        )?;

        let (system, architecture) =
            (info.os_type.unwrap_or_default(), info.architecture.unwrap_or_default());
        if system != "linux" {
            return Err(Error::EngineUnavailable(
                format!("the engine runs {system:?} containers; switch it to Linux containers")
                    .into(),
            ));
        } else if !is_guests_architecture(&architecture) {
            return Err(Error::EngineUnavailable(format!(
                "the engine runs on {architecture:?} and this build's guest on {}; build Holdover again with HOLDOVER_GUEST_ARCH={}",
                holdover_guest::ARCH,
                printable(&architecture)
            ).into()));
        }
        let is_podman =
            version.components.iter().flatten().any(|part| part.name.starts_with("Podman"));
        let root = info.docker_root_dir.unwrap_or_default();
        let (name, id) = match is_podman {
            // It makes up an id for each request.
            true => ("Podman", format!("{}:{root}", info.name.unwrap_or_default())),
            false => ("Docker", info.id.unwrap_or_default()),
        };
        let info = EngineInfo {
            host: endpoint.host,
            id,
            name: name.into(),
            runtime: info.default_runtime.unwrap_or_default(),
            version: info.server_version.unwrap_or_default(),
            storage_driver: info.driver.unwrap_or_default(),
            enforces_limits: info.memory_limit == Some(true) && info.pids_limit == Some(true),
        };
        let folder = info.host.starts_with("unix://").then(|| root.clone().into());
        Ok(Connection { docker, info, is_snap: root.starts_with("/var/snap/docker/"), folder })
    }

    pub(super) async fn ask<T>(
        &self,
        doing: &'static str,
        request: impl Future<Output = Result<T, DockerError>>,
    ) -> Result<T> {
        within(self.timeout, doing, async {
            request.await.map_err(|error| self.explain(doing, error))
        })
        .await
    }

    /// Like [`Self::ask`], with `None` for an answer that has one of the `expected` statuses.
    pub(super) async fn ask_unless<T>(
        &self,
        expected: &[u16],
        doing: &'static str,
        request: impl Future<Output = Result<T, DockerError>>,
    ) -> Result<Option<T>> {
        let request = async {
            match request.await {
                Err(DockerError::DockerResponseServerError { status_code, .. })
                    if expected.contains(&status_code) =>
                {
                    Ok(None)
                }
                other => other.map(Some),
            }
        };
        self.ask(doing, request).await
    }

    pub(super) fn explain(&self, doing: &'static str, error: DockerError) -> Error {
        let Endpoint { host, certificates } = self.endpoint().unwrap_or_default();
        let mut causes =
            std::iter::successors(Some(&error as &(dyn std::error::Error + 'static)), |error| {
                error.source()
            });
        let denied = causes.any(|cause| {
            cause
                .downcast_ref::<std::io::Error>()
                .is_some_and(|io| io.kind() == ErrorKind::PermissionDenied)
        });
        let unreachable = |cause: &str| {
            let advice = match &certificates {
                Some(folder) => {
                    format!("check that it is up, and ca.pem, cert.pem and key.pem in {folder:?}")
                }
                None => "start Docker, or set DOCKER_HOST; for Podman, run `systemctl --user enable --now podman.socket`".into(),
            };
            format!("cannot reach Docker at {host:?}: {cause}; {advice}")
        };
        let text = match &error {
            DockerError::DockerResponseServerError { message, .. }
            | DockerError::DockerStreamError { error: message } => {
                return Error::Engine {
                    doing,
                    cause: Cause::new(printable(message.trim()), error),
                };
            }
            // Without the original, which quotes the whole answer and so a container's environment.
            DockerError::JsonDataError { .. } | DockerError::JsonSerdeError { .. } => {
                return Error::Engine { doing, cause: root_cause(&error).into() };
            }
            _ if denied => format!(
                "no permission to use Docker at {host:?}; add your user to the `docker` group and log in again, or use rootless Docker"
            ),
            DockerError::SocketNotFoundError(_) => unreachable("there is no such socket"),
            DockerError::UnsupportedURISchemeError { .. } => {
                unreachable("only unix://, tcp:// and https:// are supported")
            }
            _ => unreachable(&root_cause(&error)),
        };
        Error::EngineUnavailable(Cause::new(text, error))
    }

    pub(super) fn labels(&self) -> HashMap<String, String> {
        HashMap::from([(STORE_LABEL.to_owned(), self.store_id.clone())])
    }

    /// Selects what carries this store's label.
    pub(super) fn filter(&self) -> HashMap<String, Vec<String>> {
        HashMap::from([("label".to_owned(), vec![format!("{STORE_LABEL}={}", self.store_id)])])
    }

    /// How the names of this store's containers, volumes and tags begin.
    pub(super) fn prefix(&self) -> String {
        crate::engine::prefix(&self.store_id)
    }
}

/// Engines say `x86_64` and images say `amd64`.
pub(super) fn is_guests_architecture(name: &str) -> bool {
    matches!(
        (holdover_guest::ARCH, name),
        ("x86_64", "x86_64" | "amd64") | ("aarch64", "aarch64" | "arm64")
    )
}

//! Decides which engine to use and how to reach it, as the `docker` command does.

use std::path::{Path, PathBuf};

use bollard::errors::Error as DockerError;
use bollard::{API_DEFAULT_VERSION, Docker, context};

use crate::model::{Error, Result, root_cause};
use crate::settings::LONGEST;
use crate::support::environment::variable;

/// The first socket that exists under `root`: Docker's, this user's Podman's, or root's Podman's.
fn default_host(root: &Path, runtime_dir: PathBuf) -> String {
    let docker = root.join("var/run/docker.sock");
    let podman = [runtime_dir, root.join("run")].map(|run| run.join("podman/podman.sock"));
    let found = [docker.clone()].into_iter().chain(podman).find(|socket| socket.exists());
    format!("unix://{}", found.unwrap_or(docker).display())
}

#[derive(Default)]
pub struct Endpoint {
    pub host: String,
    /// The folder of `ca.pem`, `cert.pem` and `key.pem`, if the engine speaks TLS.
    pub certificates: Option<PathBuf>,
}

impl Endpoint {
    pub fn find(configured: Option<&str>) -> Result<Self> {
        // A system service is not told its user's runtime directory.
        let own = || PathBuf::from(format!("/run/user/{}", rustix::process::getuid().as_raw()));
        let default = default_host(Path::new("/"), dirs::runtime_dir().unwrap_or_else(own));
        let host = configured.map_or_else(|| context::resolve_host(&default), |host| Ok(host.into())).map_err(|error| {
            Error::EngineUnavailable(format!("cannot tell which Docker engine to use: {}; check `docker context ls`, or set DOCKER_HOST", root_cause(&error)).into())
        })?;
        if !["tcp://", "http://", "https://"].iter().any(|scheme| host.starts_with(scheme)) {
            return Ok(Self { host, certificates: None });
        }
        let follows_context = configured.is_none() && variable("DOCKER_HOST").is_none();
        // The server is always verified, also where DOCKER_TLS alone would let `docker` skip that.
        let wants_tls = host.starts_with("https://")
            || variable("DOCKER_TLS_VERIFY").or_else(|| variable("DOCKER_TLS")).is_some();
        let certificates = follows_context.then(context_certificates).flatten().or_else(|| {
            wants_tls.then(|| variable("DOCKER_CERT_PATH").map_or_else(config_dir, PathBuf::from))
        });
        Ok(Self { host, certificates })
    }

    /// Every request has a timeout of ours, which says what was being done, so the client has none.
    pub fn client(&self) -> Result<Docker, DockerError> {
        let timeout = LONGEST.as_secs();
        match (&self.certificates, self.host.split_once("://")) {
            #[cfg(feature = "tls")]
            (Some(folder), _) => {
                crate::support::tls::prepare();
                let [key, certificate, root] =
                    ["key.pem", "cert.pem", "ca.pem"].map(|name| folder.join(name));
                let address = self.address(2376);
                Docker::connect_with_ssl(
                    &address,
                    &key,
                    &certificate,
                    &root,
                    timeout,
                    API_DEFAULT_VERSION,
                )
            }
            (None, Some(("tcp" | "http", _))) => {
                Docker::connect_with_http(&self.address(2375), timeout, API_DEFAULT_VERSION)
            }
            (None, Some(("unix", _))) => {
                Docker::connect_with_unix(&self.host, timeout, API_DEFAULT_VERSION)
            }
            _ => Err(DockerError::UnsupportedURISchemeError { uri: self.host.clone() }),
        }
    }

    /// The host without its scheme. Under `tcp://`, a port may be left out.
    fn address(&self, default_port: u16) -> String {
        let (scheme, address) = self.host.split_once("://").unwrap_or_default();
        let address = address.trim_end_matches('/');
        if scheme == "tcp" && (address.ends_with(']') || !address.contains([':', '/'])) {
            format!("{address}:{default_port}")
        } else {
            address.to_owned()
        }
    }
}

/// Where the `docker` command keeps its settings.
pub fn config_dir() -> PathBuf {
    variable("DOCKER_CONFIG").map_or_else(
        || dirs::home_dir().unwrap_or_else(|| "/".into()).join(".docker"),
        PathBuf::from,
    )
}

/// The files that `docker context create` stored for the current context, if it has any.
fn context_certificates() -> Option<PathBuf> {
    let (name, contexts) = (context::current_context_name()?, config_dir().join("contexts"));
    let is_current = |folder: &Path| {
        let meta = std::fs::read(folder.join("meta.json")).unwrap_or_default();
        serde_json::from_slice::<serde_json::Value>(&meta).is_ok_and(|meta| meta["Name"] == name)
    };
    let entry = std::fs::read_dir(contexts.join("meta"))
        .ok()?
        .flatten()
        .find(|entry| is_current(&entry.path()))?;
    Some(contexts.join("tls").join(entry.file_name()).join("docker"))
        .filter(|folder| folder.is_dir())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn podman_is_used_only_where_there_is_no_docker() {
        let root = tempfile::tempdir().unwrap();
        let found = || default_host(root.path(), root.path().join("user"));
        assert!(found().ends_with("/var/run/docker.sock"));
        for socket in ["run/podman/podman.sock", "user/podman/podman.sock", "var/run/docker.sock"] {
            let socket = root.path().join(socket);
            std::fs::create_dir_all(&socket).unwrap();
            assert_eq!(found(), format!("unix://{}", socket.display()));
        }
    }
}

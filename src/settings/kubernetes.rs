//! The settings that only Kubernetes has, and the check that each setting fits the engine.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{LONGEST, Settings, Template, require, units};
use crate::model::{Error, Result};

/// What runs the sandboxes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum EngineKind {
    /// Docker, or any engine that has its API, such as Podman.
    Docker,
    /// Kubernetes, found through `KUBECONFIG` or the pod's own account.
    Kubernetes,
}

/// Where and how pods are made.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Kubernetes {
    /// Where pods go, if not to the context's namespace.
    pub namespace: Option<String>,
    /// Holdover's own image, whose entrypoint is `holdover`.
    pub guest_image: Option<String>,
    /// How long a pod that fits on no node waits for one.
    #[serde(deserialize_with = "units::duration")]
    pub schedule_timeout: Duration,
    /// How long a pod that somebody deletes or evicts stays up to be saved.
    #[serde(deserialize_with = "units::duration")]
    pub grace_period: Duration,
}

/// What a template's pods have besides its other settings.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct PodOptions {
    /// The memory that the scheduler sets aside, in bytes. Without it, all of `memory`.
    #[serde(deserialize_with = "units::some_size")]
    pub memory_request: Option<u64>,
    /// The share of processors that it sets aside. Without it, 0.05.
    pub cpu_request: Option<f64>,
    /// The labels that its node must have.
    pub node_selector: BTreeMap<String, String>,
    /// The taints that its node may have.
    pub tolerations: Vec<Toleration>,
    /// Its own labels.
    pub labels: BTreeMap<String, String>,
    /// The names of the secrets with which images are pulled.
    #[serde(deserialize_with = "units::list")]
    pub pull_secrets: Vec<String>,
    /// Persistent volumes, which are never snapshotted.
    pub volume_claims: Vec<VolumeClaim>,
}

/// A taint that a pod's node may have.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Toleration {
    /// The taint's key.
    pub key: Option<String>,
    /// `Equal`, the default, or `Exists`.
    pub operator: Option<String>,
    /// The taint's value.
    pub value: Option<String>,
    /// The taint's effect. Without it, any.
    pub effect: Option<String>,
}

/// A PersistentVolumeClaim, mounted in the sandbox.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct VolumeClaim {
    /// Its name.
    pub claim: String,
    /// The absolute path in the sandbox.
    pub to: String,
    /// Whether the sandbox may change it.
    #[serde(default)]
    pub writable: bool,
}

impl Settings {
    pub(super) fn validate_engine(&self) -> Result<()> {
        let Kubernetes { namespace, guest_image, schedule_timeout, grace_period } =
            &self.kubernetes;
        if self.engine == EngineKind::Docker {
            require! {
                "kubernetes.namespace": namespace.is_none() => "needs `engine = \"kubernetes\"`";
                "kubernetes.guest_image": guest_image.is_none() => "needs `engine = \"kubernetes\"`";
            }
            return Ok(());
        }
        let is_label = |name: &String| {
            (1..=63).contains(&name.len())
                && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
        };
        require! {
            "engine": cfg!(feature = "kubernetes") => "needs a build with `--features kubernetes`";
            "docker_host": self.docker_host.is_none() => "does not apply to Kubernetes; set KUBECONFIG";
            "kubernetes.guest_image": guest_image.as_ref().is_some_and(|image| !image.is_empty())
                => "must name Holdover's own image, which docker/Dockerfile builds";
            "kubernetes.namespace": namespace.iter().all(is_label)
                => "needs 1 to 63 lower-case letters, digits or hyphens";
            "kubernetes.schedule_timeout": *schedule_timeout <= Duration::from_secs(3600)
                => "must be at most 1h";
            "kubernetes.grace_period": (Duration::from_secs(5)..=LONGEST).contains(grace_period)
                => "must be between 5s and 10 years";
        }
        Ok(())
    }
}

impl Template {
    pub(super) fn validate_engine(&self, table: &str, engine: EngineKind) -> Result<()> {
        let (pod, is_pod) = (&self.pod, engine == EngineKind::Kubernetes);
        require! {
            "{table}.pod": is_pod || *pod == PodOptions::default() => "needs `engine = \"kubernetes\"`";
            "{table}.mounts": !is_pod || self.mounts.is_empty()
                => "does not apply to Kubernetes; use `pod.volume_claims` or `sync`";
            "{table}.pod.memory_request": pod.memory_request.is_none_or(|bytes| bytes <= self.memory)
                => "must be at most `memory`";
            "{table}.pod.cpu_request":
                pod.cpu_request.is_none_or(|cpus| (0.0..=self.cpus.unwrap_or(4096.0)).contains(&cpus))
                => "must be between 0 and `cpus`";
            "{table}.pod.labels": pod.labels.keys().all(|name| !name.starts_with("holdover."))
                => "cannot begin with `holdover.`, as Holdover's own do";
        }
        Ok(())
    }
}

//! The few fields of a pod that are read, and what they mean for its sandbox.

use std::time::{Duration, SystemTime};

use k8s_openapi::api::core::v1::{ContainerState, ContainerStateTerminated};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::ObjectMeta;
use serde::Deserialize;

use super::manifest::{REMOVAL_GRACE, SANDBOX, STOPPED_ANNOTATION};
use crate::engine::{Status, Stop};
use crate::model::{Error, Result, brief};

#[derive(Deserialize)]
pub struct Pod {
    pub metadata: ObjectMeta,
    pub spec: Spec,
    #[serde(default)]
    pub status: PodStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    pub scheduling_gates: Vec<Named>,
    pub containers: Vec<Container>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    pub name: String,
    pub env: Vec<Named>,
    pub volume_mounts: Vec<VolumeMount>,
}

#[derive(Deserialize)]
pub struct Named {
    pub name: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct VolumeMount {
    pub mount_path: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodStatus {
    phase: String,
    message: String,
    #[serde(rename = "podIP")]
    pub address: String,
    conditions: Vec<Condition>,
    init_container_statuses: Vec<ContainerStatus>,
    container_statuses: Vec<ContainerStatus>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Condition {
    r#type: String,
    status: String,
    reason: String,
    message: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerStatus {
    name: String,
    #[serde(rename = "imageID")]
    pub image_id: String,
    pub restart_count: u32,
    state: ContainerState,
    last_state: ContainerState,
}

/// What keeps a pod from running.
pub enum Obstacle {
    Unschedulable(String),
    /// Its node has not given it its volumes and its network. Only its events say why.
    NotSetUp,
    Image(String),
    /// An init container has ended with this status.
    Init(i32, String),
    Other(String),
}

pub fn deleted() -> Error {
    Error::sandbox_removed("its pod was deleted")
}

fn system_time(time: &Time) -> SystemTime {
    time.0.into()
}

fn explain(reason: Option<&String>, message: Option<&String>) -> String {
    let parts = Vec::from_iter(reason.into_iter().chain(message).map(|part| part.trim()));
    brief(&parts.join(": "))
}

impl ContainerStatus {
    fn last_end(&self) -> Option<&ContainerStateTerminated> {
        self.state.terminated.as_ref().or(self.last_state.terminated.as_ref())
    }

    fn obstacle(&self) -> Option<Obstacle> {
        let waiting = self.state.waiting.as_ref()?;
        let text = explain(waiting.reason.as_ref(), waiting.message.as_ref());
        match waiting.reason.as_deref()? {
            "ErrImagePull"
            | "ImagePullBackOff"
            | "ErrImageNeverPull"
            | "InvalidImageName"
            | "ImageInspectError"
            | "RegistryUnavailable"
            | "SignatureValidationFailed" => Some(Obstacle::Image(text)),
            "CreateContainerConfigError" | "CreateContainerError" | "RunContainerError" => {
                Some(Obstacle::Other(text))
            }
            _ => None,
        }
    }
}

impl Pod {
    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    pub fn annotation(&self, name: &str) -> Option<&String> {
        self.metadata.annotations.as_ref()?.get(name)
    }

    pub fn age(&self) -> Duration {
        let made = self.metadata.creation_timestamp.as_ref().map(system_time);
        made.and_then(|made| made.elapsed().ok()).unwrap_or_default()
    }

    /// An admission webhook may have added other containers.
    pub fn sandbox(&self) -> Option<&ContainerStatus> {
        self.status.container_statuses.iter().find(|container| container.name == SANDBOX)
    }

    /// When its present root was made, rounded down, on its node's clock.
    pub fn started_at(&self) -> Option<SystemTime> {
        self.sandbox()?.state.running.as_ref()?.started_at.as_ref().map(system_time)
    }

    pub fn is_running(&self) -> bool {
        self.sandbox().is_some_and(|sandbox| sandbox.state.running.is_some())
    }

    pub fn has_finished(&self) -> bool {
        matches!(self.status.phase.as_str(), "Failed" | "Succeeded")
    }

    /// Whether it was deleted with no time for a save.
    pub fn is_removed(&self) -> bool {
        self.metadata
            .deletion_grace_period_seconds
            .is_some_and(|grace| grace <= REMOVAL_GRACE.into())
    }

    /// Why its files are beyond reach for good, if they are.
    pub fn loss(&self) -> Option<Error> {
        let is_deleted = self.metadata.deletion_timestamp.is_some();
        if self.is_removed() || (is_deleted && !self.is_running()) {
            return Some(deleted());
        }
        let reason = || format!("its pod was ended: {}", brief(self.status.message.trim()));
        self.has_finished().then(|| Error::sandbox_removed(reason()))
    }

    fn condition(&self, kind: &str, status: &str) -> Option<&Condition> {
        self.status.conditions.iter().find(|one| one.r#type == kind && one.status == status)
    }

    /// The control plane marks such a pod as not ready, and leaves what its kubelet last said.
    pub fn is_out_of_reach(&self) -> bool {
        self.condition("Ready", "False")
            .is_some_and(|ready| ready.reason != "ReadinessGatesNotReady")
            && self.condition("ContainersReady", "True").is_some()
    }

    fn stopped(&self) -> Option<Status> {
        if self.is_running() && self.annotation(STOPPED_ANNOTATION).is_none() {
            return None;
        }
        let end = self.sandbox().and_then(ContainerStatus::last_end);
        let (how, reason) = match end.map(|end| (end.exit_code, end.reason.as_deref())) {
            None => (Stop::Killed, "its pod has not started".into()),
            Some((0, _)) => (Stop::Flushed, "its container stopped with status 0".into()),
            Some((_, Some("OOMKilled"))) => {
                (Stop::Killed, "its container ran out of memory".into())
            }
            // What a runtime gives the containers that it finds dead when it starts.
            Some((255, _) | (_, Some("Unknown" | "ContainerStatusUnknown"))) => {
                (Stop::PowerLost, "its node went down".into())
            }
            Some((137, _)) => (Stop::Killed, "its container was killed".into()),
            Some((code, _)) => (Stop::Killed, format!("its container stopped with status {code}")),
        };
        Some(Status::Stopped { how, reason })
    }

    /// One on a node that cannot be reached may have lost power, and is treated so.
    pub fn status(&self) -> Status {
        if self.loss().is_some() {
            Status::Gone
        } else if self.is_out_of_reach() {
            Status::Stopped { how: Stop::PowerLost, reason: "its node cannot be reached".into() }
        } else {
            self.stopped().unwrap_or(Status::Running)
        }
    }

    /// It passes a pod that is out of reach, since its node may be back.
    pub fn require_running(&self) -> Result<()> {
        self.loss().map_or_else(|| self.stopped().map_or(Ok(()), Status::require_running), Err)
    }

    pub fn obstacle(&self) -> Option<Obstacle> {
        let PodStatus { init_container_statuses: inits, container_statuses: containers, .. } =
            &self.status;
        if let Some(unscheduled) =
            self.condition("PodScheduled", "False").filter(|one| one.reason != "SchedulingGated")
        {
            return Some(Obstacle::Unschedulable(explain(None, Some(&unscheduled.message))));
        } else if let Some(obstacle) =
            inits.iter().chain(containers).find_map(ContainerStatus::obstacle)
        {
            return Some(obstacle);
        }
        if let Some(end) = inits
            .iter()
            .filter_map(ContainerStatus::last_end)
            .find(|end| !matches!(end.exit_code, 0 | 255))
        {
            return Some(Obstacle::Init(
                end.exit_code,
                explain(end.reason.as_ref(), end.message.as_ref()),
            ));
        }
        let end = self.sandbox().and_then(ContainerStatus::last_end);
        if let Some(end) = end.filter(|end| end.reason.as_deref() == Some("StartError")) {
            return Some(Obstacle::Other(explain(None, end.message.as_ref())));
        }
        self.condition("PodReadyToStartContainers", "True").is_none().then_some(Obstacle::NotSetUp)
    }
}

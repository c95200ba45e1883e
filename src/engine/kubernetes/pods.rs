//! Makes, starts, stops and removes pods.

use std::time::Duration;

use futures_util::future::OptionFuture;
use holdover_guest::protocol::SHUT_DOWN;
use kube::api::{DeleteParams, GetParams, ListParams, Patch, PatchParams, PostParams};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::CANNOT_ISOLATE;
use super::changes::Listener;
use super::cluster::{Answer, CONFLICT, Cluster, Connection, FORBIDDEN, List, NOT_FOUND, unless};
use super::manifest::{IMAGE_ANNOTATION, REMOVAL_GRACE, STOPPED_ANNOTATION};
use super::pod::{Obstacle, Pod};
use super::survey::image_id;
use crate::engine::HELPER_SUFFIX;
use crate::model::{Error, Result, brief};
use crate::support::runtime::within;

/// Time for a large image's pull, or for the kubelet's longest wait between restarts.
const LONGEST_START: Duration = Duration::from_secs(15 * 60);

/// A quota goes on counting a pod for a moment after it has gone.
const QUOTA_LAG: Duration = Duration::from_secs(2);

/// After this, a node that does not confirm a removal is left to Kubernetes.
const REMOVAL: Duration = Duration::from_secs(10);

const STARTING: &str = "starting the pod";

#[derive(Deserialize)]
struct Event {
    #[serde(default)]
    message: String,
}

fn cannot_start(cause: impl Into<String>) -> Error {
    Error::Engine { doing: STARTING, cause: cause.into().into() }
}

impl Cluster {
    pub async fn pod(&self, name: &str) -> Result<Option<Pod>> {
        let get = |api: &Connection| api.pods().get(name, &GetParams::default());
        unless(NOT_FOUND, self.ask("reading the pod", get).await?)
    }

    pub async fn create(&self, manifest: &Value) -> Answer<()> {
        let create = |api: &Connection| {
            api.pods().create(&PostParams::default(), manifest.to_string().into())
        };
        let patience = Instant::now() + QUOTA_LAG;
        loop {
            let Err(refusal) = self.ask::<IgnoredAny>("creating the pod", create).await? else {
                return Ok(Ok(()));
            };
            // The kind of refusal is only in its text.
            let is_quota = matches!(refusal.status.code, FORBIDDEN | CONFLICT)
                && refusal.status.message.contains("quota");
            if refusal.status.reason == "AlreadyExists" {
                // Names are never used twice, so the answer to an earlier try was lost.
                return Ok(Ok(()));
            } else if !is_quota {
                return Ok(Err(refusal));
            } else if Instant::now() >= patience {
                return Err(refusal.into());
            }
            sleep(QUOTA_LAG / 8).await;
        }
    }

    async fn patch(&self, doing: &'static str, name: &str, patch: Value) -> Answer<Pod> {
        let patch = Patch::Merge(patch);
        self.ask(doing, |api| api.pods().patch(name, &PatchParams::default(), &patch)).await
    }

    pub async fn start(&self, name: &str) -> Result<()> {
        let patch = json!({"metadata": {"annotations": {STOPPED_ANNOTATION: null}}, "spec": {"schedulingGates": null}});
        self.patch(STARTING, name, patch).await??;
        let pod = self.until_running(name).await?;
        let found = pod.sandbox().map(|sandbox| image_id(&sandbox.image_id));
        if pod.annotation(IMAGE_ANNOTATION).is_some_and(|wanted| Some(wanted.as_str()) != found) {
            self.outcomes.forget_all().await?;
            return Err(Error::Image(
                "the image's name stands for another image on the pod's node; try again, and push the image to a registry so that it has a digest".into(),
            ));
        }
        Ok(())
    }

    /// Fails with Kubernetes' own reason as soon as it is clear that the pod will not run.
    pub async fn until_running(&self, name: &str) -> Result<Pod> {
        let (mut changes, began) = (self.connection().await?.changes.of(name), Instant::now());
        loop {
            let pod = self.pod(name).await?.ok_or_else(|| cannot_start("it was deleted"))?;
            let (patience, failure) = match pod.obstacle() {
                _ if pod.is_out_of_reach() => {
                    return Err(cannot_start("its node cannot be reached"));
                }
                _ if pod.is_running() && pod.loss().is_none() => return Ok(pod),
                Some(Obstacle::Image(text)) => {
                    return Err(Error::Image(format!("Kubernetes cannot pull an image: {text}")));
                }
                Some(Obstacle::Init(CANNOT_ISOLATE, text)) => {
                    return Err(Error::IsolationUnavailable(text));
                }
                Some(Obstacle::Init(_, text) | Obstacle::Other(text)) => {
                    (Duration::ZERO, Some(text))
                }
                _ if pod.loss().is_some() => {
                    return Err(cannot_start(
                        pod.loss().map(|loss| loss.to_string()).unwrap_or_default(),
                    ));
                }
                Some(Obstacle::Unschedulable(text)) => (self.settings.schedule_timeout, Some(text)),
                Some(Obstacle::NotSetUp) => (self.settings.schedule_timeout + self.timeout, None),
                None => (LONGEST_START, None),
            };
            // A node that has no warning for the pod is only slow, or pulling an image.
            let mut deadline = began + patience;
            while timeout_at(deadline, changes.next()).await.is_err() {
                let cause = match failure.clone() {
                    Some(cause) => Some(cause),
                    None => self.last_warning(&pod).await?,
                };
                if let Some(cause) = cause {
                    return Err(Error::EngineUnavailable(
                        format!("the pod cannot start: {cause}").into(),
                    ));
                } else if began.elapsed() >= LONGEST_START {
                    return Err(Error::TimedOut { doing: STARTING, after: LONGEST_START });
                }
                deadline = Instant::now() + self.timeout;
            }
        }
    }

    async fn last_warning(&self, pod: &Pod) -> Result<Option<String>> {
        let fields =
            format!("involvedObject.name={},type=Warning,reason!=FailedScheduling", pod.name());
        let list = |api: &Connection| {
            api.objects("api/v1", "events").list(&ListParams::default().fields(&fields))
        };
        let events: List<Event> = self.ask("reading the pod's events", list).await??;
        Ok(events.items.last().map(|event| brief(&event.message)))
    }

    async fn until(
        &self,
        name: &str,
        mut changes: Listener,
        holds: impl Fn(&Pod) -> bool,
    ) -> Result<()> {
        while self.pod(name).await?.is_some_and(|pod| !holds(&pod)) {
            changes.next().await;
        }
        Ok(())
    }

    /// A container can outlive a pod that was deleted by force, and must not be used any more.
    pub async fn until_gone(&self, name: &str, mut changes: Listener) {
        loop {
            changes.next().await;
            match self.pod(name).await {
                Ok(pod) if pod.as_ref().is_none_or(|pod| pod.loss().is_some()) => return,
                Ok(_) => {}
                Err(error) => tracing::debug!(%error, "could not see what has become of a pod"),
            }
        }
    }

    pub async fn stop(&self, name: &str) -> Result<()> {
        let (changes, doing) = (self.connection().await?.changes.of(name), "stopping the pod");
        // A stop costs the pod its root, which must still be there when its node is back.
        if self.pod(name).await?.is_some_and(|pod| pod.is_out_of_reach()) {
            return Err(Error::Engine { doing, cause: "its node cannot be reached".into() });
        }
        let patch = json!({"metadata": {"annotations": {STOPPED_ANNOTATION: "true"}}});
        let pod = unless(NOT_FOUND, self.patch(doing, name, patch).await?)?;
        let Some(pod) = pod.filter(|pod| pod.is_running() && pod.loss().is_none()) else {
            return Ok(());
        };
        let _asking = self.exec(name, &[SHUT_DOWN]).await?;
        let restarts = |pod: &Pod| pod.sandbox().map(|sandbox| sandbox.restart_count);
        let has_stopped = |now: &Pod| !now.is_running() || restarts(now) != restarts(&pod);
        within(self.timeout, doing, self.until(name, changes, has_stopped)).await
    }

    pub async fn remove(&self, name: &str) -> Result<()> {
        let changes = self.connection().await?.changes.of(name);
        let grace = if name.ends_with(HELPER_SUFFIX) { 0 } else { REMOVAL_GRACE };
        let delete = |api: &Connection| {
            api.pods().delete(name, &DeleteParams::default().grace_period(grace))
        };
        let pod: Option<Pod> = unless(NOT_FOUND, self.ask("removing the pod", delete).await?)?;
        let gone = async {
            // The guest would wait to be saved. If this fails, the kubelet kills it two seconds later.
            let is_waiting = grace > 0 && pod.is_some_and(|pod| pod.is_running());
            let _asking =
                OptionFuture::from(is_waiting.then(|| self.exec(name, &[SHUT_DOWN]))).await;
            self.until(name, changes, Pod::is_out_of_reach).await
        };
        timeout(REMOVAL, gone).await.unwrap_or(Ok(()))
    }

    /// A helper holds no work, and is listed only once nobody can be using it.
    pub async fn list(&self) -> Result<Vec<(String, bool)>> {
        let list =
            |api: &Connection| api.pods().list(&ListParams::default().labels(&self.selector()));
        let pods: List<Pod> = self.ask("listing pods", list).await??;
        let describe = |pod: &Pod| match pod.name().ends_with(HELPER_SUFFIX) {
            _ if pod.is_removed() => None,
            true => (pod.age() > if pod.has_finished() { self.timeout } else { LONGEST_START * 2 })
                .then_some(false),
            false => Some(pod.spec.scheduling_gates.is_empty()),
        };
        Ok(pods
            .items
            .iter()
            .filter_map(|pod| Some((pod.name().to_owned(), describe(pod)?)))
            .collect())
    }
}

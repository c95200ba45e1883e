//! Kubernetes, on which a sandbox is a pod. Nothing outside this module knows of kube.
//!
//! Kubernetes cannot stop a container, or describe an image. So a pod is *made* behind a scheduling
//! gate, is *stopped* while it has an annotation, and its image is *surveyed* from a helper pod.

mod changes;
mod cluster;
mod exec;
#[cfg(feature = "cli")]
mod init;
mod manifest;
mod pod;
mod pods;
mod policy;
mod survey;

use std::sync::Arc;
use std::time::SystemTime;

use holdover_guest::protocol::CONNECT;

use super::{Blueprint, Borrowed, DEFAULT_IMAGE, Engine, Leftover, Limit, Nature, Status, Tell};
use crate::guest::Streams;
use crate::model::{EngineInfo, Error, Image, ImageRef, Result};
use crate::settings::{Settings, Template};
use cluster::Cluster;
#[cfg(feature = "cli")]
pub use init::{Isolation, init_pod};
use manifest::Profile;

/// The status of an init container that could not isolate its pod's network.
const CANNOT_ISOLATE: i32 = 3;

pub struct KubernetesEngine(Arc<Cluster>);

impl KubernetesEngine {
    pub fn new(settings: &Settings, store_id: String) -> Self {
        Self(Arc::new(Cluster::new(settings, store_id)))
    }
}

fn cannot_borrow() -> Error {
    Error::InvalidRequest(
        "a lease on a container of your own needs `engine = \"docker\"`; acquire a scope instead"
            .into(),
    )
}

#[async_trait::async_trait]
impl Engine for KubernetesEngine {
    async fn info(&self) -> Result<EngineInfo> {
        Ok(self.0.connection().await?.info.clone())
    }

    fn nature(&self) -> Nature {
        Nature { is_shared: true, restarts_by_itself: true }
    }

    async fn ping(&self) -> Result<()> {
        self.0.ping().await
    }

    async fn template_image(&self, template: &Template, _: Tell<'_>) -> Result<Image> {
        let name = template.image.as_deref().unwrap_or(DEFAULT_IMAGE);
        Ok(self.0.survey(name, template).await?.image)
    }

    async fn exact_image(
        &self,
        reference: &ImageRef,
        template: &Template,
        _: Tell<'_>,
    ) -> Result<Image> {
        let image = self.0.survey_exactly(reference, template).await?.image;
        Ok(Image { reference: ImageRef { id: image.reference.id, ..reference.clone() }, ..image })
    }

    fn new_container_name(&self) -> String {
        super::new_container_name(&self.0.store_id)
    }

    async fn create(&self, blueprint: Blueprint<'_>) -> Result<()> {
        let survey = self.0.survey_exactly(&blueprint.image.reference, blueprint.template).await?;
        Ok(self.0.create(&self.0.sandbox_manifest(&blueprint, &survey)).await??)
    }

    async fn enforces(&self, limit: Limit, template: &Template, image: &Image) -> Result<bool> {
        Ok(match limit {
            // The kubelet limits the whole pod's memory, whatever its runtime, and the guest its processes.
            Limit::Memory | Limit::Processes => true,
            Limit::Network => {
                self.0.survey_exactly(&image.reference, template).await?.profile
                    != Profile::SelfIsolating
            }
        })
    }

    async fn forget_trials(&self) -> Result<()> {
        self.0.outcomes.forget_all().await
    }

    async fn start(&self, name: &str) -> Result<()> {
        self.0.start(name).await
    }

    async fn connect(&self, name: &str) -> Result<(Streams, Option<SystemTime>)> {
        let changes = self.0.connection().await?.changes.of(name);
        let (pod, exec) = tokio::join!(self.0.pod(name), self.0.exec(name, &[CONNECT]));
        let pod = pod?.ok_or_else(pod::deleted)?;
        match (pod.require_running(), exec) {
            (Ok(()), Ok(exec)) => {
                let (cluster, name) = (self.0.clone(), name.to_owned());
                let gone = async move { cluster.until_gone(&name, changes).await };
                Ok((exec.into_streams(gone), pod.started_at()))
            }
            (Ok(()), Err(error)) => pod.status().require_running().and(Err(error)),
            (Err(error), _) => Err(error),
        }
    }

    async fn status(&self, name: &str) -> Result<Status> {
        Ok(self.0.pod(name).await?.map_or(Status::Gone, |pod| pod.status()))
    }

    async fn has_stayed_up(&self, _: &str) -> Result<bool> {
        Ok(false)
    }

    async fn stop(&self, name: &str) -> Result<()> {
        self.0.stop(name).await
    }

    /// A pod keeps the guest that it was made with, which no command can damage.
    async fn reinstall_guest(&self, name: &str) -> Result<()> {
        self.0.stop(name).await
    }

    async fn remove(&self, name: &str) -> Result<()> {
        self.0.remove(name).await
    }

    async fn containers(&self) -> Result<Vec<(String, bool)>> {
        self.0.list().await
    }

    async fn leftovers(&self) -> Result<Vec<Leftover>> {
        Ok(Vec::new())
    }

    async fn remove_leftover(&self, _: &Leftover) -> Result<()> {
        Ok(())
    }

    async fn find_borrowed(&self, _: &str) -> Result<Borrowed> {
        Err(cannot_borrow())
    }

    async fn connect_borrowed(&self, _: &str) -> Result<Streams> {
        Err(cannot_borrow())
    }
}

//! Finds out from a helper pod what an image is, and how a template's pods can be isolated.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use holdover_guest::protocol::{DESCRIBE, ImageFacts, Wire};
use serde::{Deserialize, Serialize};

use super::cluster::Cluster;
use super::manifest::{Profile, SANDBOX, network_class};
use super::pod::Pod;
use crate::engine::{HELPER_SUFFIX, new_container_name};
use crate::model::{Error, Image, ImageRef, Result};
use crate::settings::Template;
use crate::support::runtime::lock;

/// Tags move, and so do a namespace's rules.
const REMEMBERED: Duration = Duration::from_secs(60 * 60);

#[derive(Clone, Serialize, Deserialize)]
pub struct Survey {
    pub image: Image,
    /// What a pod's spec says to get that image.
    pub source: String,
    pub has_workspace: bool,
    pub profile: Profile,
}

/// Those that are under way, which all their callers share.
#[derive(Default)]
pub struct Surveys(Mutex<HashMap<String, Shared<BoxFuture<'static, Result<Survey>>>>>);

/// The hash in what a runtime calls an image.
pub fn image_id(reported: &str) -> &str {
    reported.rfind("sha256:").map_or(reported, |start| &reported[start..])
}

/// containerd makes up a repository for an image that it imports, from which nothing can be pulled.
fn digest(reported: &str) -> Option<String> {
    let name = reported.rsplit("://").next()?;
    let (repository, _) = name.split_once('@')?;
    (!repository.starts_with("docker.io/library/import-")).then(|| name.to_owned())
}

impl Cluster {
    async fn key(&self, source: &str, template: &Template) -> Result<String> {
        let Template { runtime, sudo, capabilities, pod, .. } = template;
        let cluster = (&self.connection().await?.info.id, &self.settings.guest_image);
        Ok(format!(
            "{:?}",
            (cluster, source, network_class(template), runtime, sudo, capabilities, pod)
        ))
    }

    pub async fn survey(self: &Arc<Self>, source: &str, template: &Template) -> Result<Survey> {
        let key = self.key(source, template).await?;
        if let Some(survey) = self.outcomes.recall(&key, REMEMBERED).await {
            return Ok(survey);
        }
        // In a task, so that the helper is removed even if every caller has gone.
        let begin = |key: &String| {
            let (cluster, key, source, template) =
                (self.clone(), key.clone(), source.to_owned(), template.clone());
            let task = tokio::spawn(async move {
                let survey = cluster.take_survey(&source, &template).await;
                lock(&cluster.surveys.0).remove(&key);
                survey
            });
            async { task.await? }.boxed().shared()
        };
        let survey = lock(&self.surveys.0).entry(key).or_insert_with_key(begin).clone();
        survey.await
    }

    /// Of the very image that a snapshot was taken on.
    pub async fn survey_exactly(
        self: &Arc<Self>,
        reference: &ImageRef,
        template: &Template,
    ) -> Result<Survey> {
        let mut cause = String::new();
        // The last two find it only on a node that has it.
        for source in reference.digest.iter().chain([&reference.name, &reference.id]) {
            match self.survey(source, template).await {
                Ok(survey)
                    if Some(source) == reference.digest.as_ref()
                        || survey.image.reference.id == reference.id =>
                {
                    return Ok(survey);
                }
                Err(Error::Image(error)) if cause.is_empty() => cause = error,
                Ok(_) | Err(Error::Image(_)) => {}
                Err(error) => return Err(error),
            }
        }
        Err(Error::Image(format!(
            "the scope was saved on an image that the cluster cannot get ({}, {}: {cause}); make it available again, or, if it is gone for good, run `holdover upgrade SCOPE`, which keeps the workspace and moves it to the template's image",
            reference.name, reference.id
        )))
    }

    /// Takes the first profile that the namespace admits, and that works.
    async fn take_survey(&self, source: &str, template: &Template) -> Result<Survey> {
        let mut obstacles = Vec::new();
        for profile in [Profile::SelfIsolating, Profile::UnderPolicy, Profile::Baseline] {
            let name = self.new_helper_name();
            match self.create(&self.helper_manifest(&name, source, template, profile)).await? {
                Err(refusal) if profile == Profile::Baseline => return Err(refusal.into()),
                Err(refusal) => {
                    obstacles.push(Error::from(refusal).to_string());
                    continue;
                }
                Ok(()) => {}
            }
            let survey = self.survey_from(&name, source, template, profile).await;
            match (self.remove(&name).await.and(survey), obstacles.first()) {
                (Err(Error::IsolationUnavailable(why)), None) => obstacles.push(why),
                (Err(Error::IsolationUnavailable(why)), Some(first)) => {
                    return Err(Error::IsolationUnavailable(format!(
                        "a pod cannot cut off its own network ({first}), and {why}; allow NET_ADMIN in the namespace, or use a network plugin that enforces NetworkPolicy"
                    )));
                }
                (Err(error), _) => return Err(error),
                (Ok(survey), _) => {
                    for source in [source, &survey.source] {
                        self.outcomes.remember(&self.key(source, template).await?, &survey).await?;
                    }
                    return Ok(survey);
                }
            }
        }
        Err(Error::IsolationUnavailable(obstacles.join("; ")))
    }

    pub fn new_helper_name(&self) -> String {
        new_container_name(&self.store_id) + HELPER_SUFFIX
    }

    async fn survey_from(
        &self,
        helper: &str,
        source: &str,
        template: &Template,
        profile: Profile,
    ) -> Result<Survey> {
        let pod = self.until_running(helper).await?;
        if profile != Profile::SelfIsolating {
            self.prove_policy(&pod, source, template, profile).await?;
        }
        let (_, described) = self.run(helper, &[DESCRIBE]).await?;
        let facts = ImageFacts::decode(&described).map_err(|_| Error::unexpected_answer())?;
        let (has_workspace, image) = (facts.has_workspace, image_of(&pod, source, facts));
        let source = image.reference.digest.as_deref().unwrap_or(source).to_owned();
        Ok(Survey { image, source, has_workspace, profile })
    }
}

/// Leaves out what Kubernetes and its admission webhooks have added.
fn image_of(
    pod: &Pod,
    name: &str,
    ImageFacts { user, mut env, mounts: mut volumes, .. }: ImageFacts,
) -> Image {
    env.retain(|(name, _)| {
        name != "HOSTNAME"
            && !name.starts_with("KUBERNETES_PORT")
            && !name.starts_with("KUBERNETES_SERVICE_")
    });
    for container in pod.spec.containers.iter().filter(|container| container.name == SANDBOX) {
        env.retain(|(name, _)| container.env.iter().all(|added| added.name != *name));
        volumes.retain(|path| {
            container
                .volume_mounts
                .iter()
                .all(|added| !Path::new(path).starts_with(&added.mount_path))
        });
    }
    volumes.sort();
    let reported = pod.sandbox().map_or("", |sandbox| &sandbox.image_id);
    let reference = ImageRef {
        id: image_id(reported).into(),
        name: name.into(),
        digest: digest(reported),
        content: None,
    };
    Image { reference, user, env, volumes }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_registrys_digest_is_kept() {
        for (reported, digest) in [
            ("sha256:ab", None),
            ("docker.io/library/import-2026-01-01@sha256:ab", None),
            ("docker.io/library/python@sha256:ab", Some("docker.io/library/python@sha256:ab")),
            ("docker-pullable://python@sha256:ab", Some("python@sha256:ab")),
        ] {
            assert_eq!(
                (super::image_id(reported), super::digest(reported).as_deref()),
                ("sha256:ab", digest)
            );
        }
    }
}

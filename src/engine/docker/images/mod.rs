//! Finds, pulls and keeps the images that scopes need.

mod credentials;
mod failure;
mod pull;

use std::collections::HashMap;

use bollard::query_parameters::{
    InspectImageOptions, ListImagesOptions, RemoveImageOptions, TagImageOptions,
};

use super::DockerEngine;
use super::client::is_guests_architecture;
use crate::engine::{DEFAULT_IMAGE, Leftover, Tell};
use crate::model::{Error, EventKind, Image, ImageRef, Result};
use failure::Failure;
use pull::PullError;

/// An image's name without its tag, its digest, and what engines add to a short name.
fn repository(name: &str) -> &str {
    let name = name.split_once('@').map_or(name, |(name, _)| name);
    let name =
        name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).map_or(name, |(name, _)| name);
    let implied = ["localhost/", "index.docker.io/", "docker.io/", "library/"];
    implied.iter().fold(name, |name, implied| name.strip_prefix(implied).unwrap_or(name))
}

impl DockerEngine {
    /// The exact image that a snapshot was taken on.
    pub async fn saved_image(&self, reference: &ImageRef, tell: Tell<'_>) -> Result<Image> {
        let lost = |cause: &str| {
            Error::Image(format!(
                "the scope was saved on an image that the engine no longer has and cannot pull ({}, {}: {cause}); load that image again, or run `holdover upgrade SCOPE`, which keeps the workspace and moves it to the template's image",
                reference.name, reference.id
            ))
        };
        let found = match self.find(&reference.id).await? {
            // Another engine, or another build, may have it under another id.
            None => self
                .find(&reference.name)
                .await?
                .filter(|named| named.reference.is_same_as(reference)),
            found => found,
        };
        let image = match (found, &reference.digest) {
            (Some(image), _) => image,
            (None, None) => return Err(lost("it came from no registry")),
            (None, Some(digest)) => {
                self.find_or_pull(digest, tell).await.map_err(|error| match error {
                    PullError::Registry {
                        failure: Failure::Refused | Failure::Unreachable,
                        cause,
                    } => lost(&cause),
                    PullError::Other(Error::Image(cause)) => lost(&cause),
                    // An upgrade drops files, so it is no advice for what will pass.
                    passing => passing.explain(digest),
                })?
            }
        };
        let ImageRef { id, content, .. } = image.reference;
        Ok(Image { reference: ImageRef { id, content, ..reference.clone() }, ..image })
    }

    pub async fn default_image(&self, tell: Tell<'_>) -> Result<Image> {
        let mut starter = self.starter.lock().await;
        for name in [DEFAULT_IMAGE].into_iter().chain(starter.as_deref()) {
            if let Some(image) = self.find(name).await? {
                return Ok(image);
            }
        }
        match self.find_or_pull(DEFAULT_IMAGE, tell).await {
            // A scope stays on its first image, so a passing failure must not choose that.
            Err(PullError::Registry { failure: Failure::Unreachable, cause })
                if cfg!(target_os = "linux") =>
            {
                let name = starter.insert(self.build_starter().await?);
                tracing::info!(
                    image = name.as_str(),
                    cause,
                    "{DEFAULT_IMAGE} cannot be pulled, so an image was made from this host's tools"
                );
                tell(EventKind::StarterImage {
                    image: name.clone(),
                    instead_of: DEFAULT_IMAGE.into(),
                });
                self.find(name).await?.ok_or_else(|| {
                    Error::Image(format!("the starter image {name} has vanished; try again"))
                })
            }
            other => other.map_err(|error| error.explain(DEFAULT_IMAGE)),
        }
    }

    pub(super) async fn find(&self, name: &str) -> Result<Option<Image>> {
        let docker = self.docker().await?;
        let inspect = docker.inspect_image(name, None::<InspectImageOptions>);
        let Some(image) = self.ask_unless(&[400, 404], "inspecting the image", inspect).await?
        else {
            return Ok(None);
        };
        let (system, architecture) =
            (image.os.unwrap_or_default(), image.architecture.unwrap_or_default());
        if system != "linux" || !is_guests_architecture(&architecture) {
            return Err(Error::Image(format!(
                "the image {name:?} is for the architecture {system}/{architecture}, and the engine runs linux/{}; pull or build it for that platform",
                holdover_guest::ARCH
            )));
        }
        let config = image.config.unwrap_or_default();
        let (user, env) = (config.user.unwrap_or_default(), super::variables(config.env));
        let mut volumes = config.volumes.unwrap_or_default();
        volumes.sort();
        let content = image.root_fs.and_then(|root| root.layers).map(|layers| {
            let all = serde_json::json!([layers, holdover_guest::ARCH, user, env, volumes]);
            blake3::hash(all.to_string().as_bytes()).to_hex()[..32].to_owned()
        });
        // Some engines also give a digest for each local tag, Holdover's own included.
        let mut digests = image.repo_digests.unwrap_or_default();
        digests.sort_by_key(|digest| repository(digest) != repository(name));
        let digest = digests.into_iter().find(|digest| {
            repository(digest) == repository(name) || !repository(digest).starts_with("holdover-")
        });
        let reference =
            ImageRef { id: image.id.unwrap_or_default(), name: name.to_owned(), digest, content };
        Ok(Some(Image { reference, user, env, volumes }))
    }

    pub async fn find_or_pull(&self, name: &str, tell: Tell<'_>) -> Result<Image, PullError> {
        if let Some(image) = self.find(name).await? {
            return Ok(image);
        }
        self.pull(name, tell).await?;
        self.find(name).await?.ok_or_else(|| PullError::Registry {
            failure: Failure::Refused,
            cause: "the pull gave another image".into(),
        })
    }

    /// Tags an image, so that a moved tag or `docker image prune` cannot strand a scope.
    pub async fn keep_image(&self, id: &str) -> Result<()> {
        let options = TagImageOptions {
            repo: Some(self.prefix()),
            tag: Some(id.trim_start_matches("sha256:").chars().take(32).collect()),
        };
        self.ask("tagging the image", self.docker().await?.tag_image(id, Some(options))).await
    }

    /// The tags that [`Self::keep_image`] made.
    pub async fn kept_images(&self) -> Result<Vec<Leftover>> {
        let filters = Some(HashMap::from([("reference".to_owned(), vec![self.prefix()])]));
        let options = Some(ListImagesOptions { filters, ..Default::default() });
        let images = self.ask("listing images", self.docker().await?.list_images(options)).await?;
        let tags = images
            .into_iter()
            .flat_map(|image| image.repo_tags.into_iter().map(move |tag| (tag, image.id.clone())));
        let ours = tags.filter(|(tag, _)| repository(tag) == self.prefix());
        Ok(ours.map(|(name, image)| Leftover::ImageTag { name, image }).collect())
    }

    /// Removes a tag. An image that somebody's container uses is left as it is.
    pub async fn release_image(&self, tag: &str) -> Result<()> {
        let options = RemoveImageOptions { noprune: true, ..Default::default() };
        let remove = self.docker().await?.remove_image(tag, Some(options), None);
        self.ask_unless(&[404, 409], "removing an image's tag", remove).await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_repository_has_one_name_on_every_engine() {
        for (name, repository) in [
            ("python:3.13", "python"),
            ("docker.io/library/python@sha256:ab", "python"),
            ("docker.io/team/app:1@sha256:ab", "team/app"),
            ("localhost/app", "app"),
            ("registry.test:5000/app", "registry.test:5000/app"),
            ("registry.test:5000/app:1", "registry.test:5000/app"),
        ] {
            assert_eq!(super::repository(name), repository);
        }
    }
}

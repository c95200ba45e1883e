//! Pulls an image with the user's credentials, and tries again where that may help.

use std::collections::HashMap;
use std::time::Duration;

use bollard::auth::DockerCredentials;
use bollard::query_parameters::CreateImageOptions;
use futures_util::StreamExt;
use tokio::time::{Instant, sleep, timeout};

use super::credentials;
use super::failure::Failure;
use crate::engine::Tell;
use crate::engine::docker::DockerEngine;
use crate::model::{Error, EventKind, Result, Work};

/// The pause before each further attempt.
const PAUSES: [Duration; 3] =
    [Duration::from_millis(250), Duration::from_secs(1), Duration::from_secs(3)];

pub enum PullError {
    Registry {
        failure: Failure,
        cause: String,
    },
    /// The engine itself has failed.
    Other(Error),
}

impl From<Error> for PullError {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

impl PullError {
    pub fn explain(self, image: &str) -> Error {
        let (failure, cause) = match self {
            Self::Registry { failure, cause } => (failure, cause),
            Self::Other(error) => return error,
        };
        let advice = match failure {
            Failure::Transient => {
                "try again later; against a rate limit, `docker login` or a registry mirror helps"
            }
            Failure::Refused => {
                "check `sandbox.image`, run `docker login` as Holdover's user, or get the image with `docker pull` or `docker build`"
            }
            Failure::Unreachable => {
                "check `sandbox.image`, or get the image with `docker pull` or `docker build`"
            }
        };
        Error::Image(format!(
            "the engine has no image {image:?} and cannot pull it ({cause}); {advice}"
        ))
    }
}

impl DockerEngine {
    /// A public image needs no credentials, so missing or outdated ones do not stop its pull.
    pub(super) async fn pull(&self, name: &str, tell: Tell<'_>) -> Result<(), PullError> {
        match credentials::find(name, self.timeout).await {
            Ok(None) => self.pull_with_retries(name, None, tell).await,
            Ok(Some(login)) => match self.pull_with_retries(name, Some(login), tell).await {
                Err(refusal @ PullError::Registry { failure: Failure::Refused, .. }) => {
                    self.pull_with_retries(name, None, tell).await.map_err(|_| refusal)?;
                    tracing::warn!(
                        image = name,
                        "the registry refused the credentials of `docker login`, so the image was pulled without them"
                    );
                    Ok(())
                }
                pulled => pulled,
            },
            Err(error) => {
                tracing::warn!(%error, image = name, "pulling without the credentials of `docker login`");
                let mut pulled = self.pull_with_retries(name, None, tell).await;
                if let Err(PullError::Registry { cause, .. }) = &mut pulled {
                    *cause = format!("{cause}; no credentials were sent: {error}");
                }
                pulled
            }
        }
    }

    async fn pull_with_retries(
        &self,
        name: &str,
        login: Option<DockerCredentials>,
        tell: Tell<'_>,
    ) -> Result<(), PullError> {
        let (started, mut pauses) = (Instant::now(), PAUSES.into_iter());
        let mut previous = None;
        loop {
            let (failure, cause) = match self.pull_once(name, login.clone(), tell).await {
                Err(PullError::Registry { failure, cause }) => (failure, cause),
                // A stall has taken long enough already.
                Err(PullError::Other(Error::TimedOut { .. })) => {
                    let cause = "the pull made no progress".into();
                    return Err(PullError::Registry { failure: Failure::Transient, cause });
                }
                ended => return ended,
            };
            // A registry that has answered once is not out of reach.
            let failure = match (previous, failure) {
                (Some(Failure::Transient), Failure::Unreachable) => Failure::Transient,
                _ => failure,
            };
            let may_help = match failure {
                Failure::Transient => true,
                // Once, for a lost packet, and not after the engine has waited for a silent network.
                Failure::Unreachable => previous.is_none() && started.elapsed() < self.timeout / 3,
                Failure::Refused => false,
            };
            let Some(pause) = pauses.next().filter(|_| may_help) else {
                return Err(PullError::Registry { failure, cause });
            };
            tracing::info!(image = name, cause, "a pull failed, and will be tried again");
            previous = Some(failure);
            sleep(pause).await;
        }
    }

    async fn pull_once(
        &self,
        name: &str,
        login: Option<DockerCredentials>,
        tell: Tell<'_>,
    ) -> Result<(), PullError> {
        // With no tag, the engine would pull every tag of the repository.
        let has_version = name.rsplit('/').next().is_some_and(|last| last.contains([':', '@']));
        let options = CreateImageOptions {
            from_image: Some(name.into()),
            tag: (!has_version).then(|| "latest".into()),
            ..Default::default()
        };
        let mut updates = self.docker().await?.create_image(Some(options), None, login);
        let (doing, after) = ("pulling the image", self.timeout * 4);
        let (mut layers, mut has_begun) = (HashMap::new(), false);
        while let Some(update) =
            timeout(after, updates.next()).await.map_err(|_| Error::TimedOut { doing, after })?
        {
            let update = update.map_err(|error| {
                let failure = Failure::of(&error, has_begun);
                match self.explain(doing, error) {
                    Error::Engine { cause, .. } => {
                        PullError::Registry { failure, cause: cause.to_string() }
                    }
                    other => PullError::Other(other),
                }
            })?;
            // An update names a tag or a layer only once the registry has told of it.
            has_begun |= update.id.is_some();
            if let (Some(layer), Some("Downloading"), Some(detail)) =
                (update.id, update.status.as_deref(), update.progress_detail)
            {
                let bytes = |count: Option<i64>| count.unwrap_or(0).unsigned_abs();
                layers.insert(layer, (bytes(detail.current), bytes(detail.total)));
                let (done, total) =
                    layers.values().fold((0, 0), |sum, layer| (sum.0 + layer.0, sum.1 + layer.1));
                tell(EventKind::Progress { work: Work::Pull, done, total: Some(total) });
            }
        }
        Ok(())
    }
}

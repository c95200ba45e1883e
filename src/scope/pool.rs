//! Containers that are made ahead of need. Each serves one scope, once.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::container::{Container, discard_container};
use crate::model::{Image, Result};
use crate::scope::Core;
use crate::settings::Template;
use crate::support::runtime::{lock, random_id};

/// Making a container takes processor time that the turn which has just begun needs more.
const REFILL_DELAY: Duration = Duration::from_millis(100);

/// How often the pool is checked for dead containers and moved tags, and retried after a failure.
const CHECK_INTERVAL: Duration = Duration::from_secs(30);

pub struct Pool {
    /// Names this instance in the catalog.
    holder: String,
    /// By template.
    ready: Mutex<HashMap<String, Vec<Container>>>,
    /// Containers to remove. Collection leaves them alone for as long as this pool is kept.
    unwanted: Mutex<Vec<String>>,
    taken: Notify,
}

/// An instance owns this key for as long as it keeps a pool.
pub fn pool_key(holder: &str) -> String {
    format!("pool\n{holder}")
}

fn can_serve(container: &Container, image: &Image) -> bool {
    container.facts.image.reference.id == image.reference.id && container.link.is_attached()
}

impl Pool {
    pub fn new() -> Self {
        Self {
            holder: random_id(),
            ready: Mutex::default(),
            unwanted: Mutex::default(),
            taken: Notify::new(),
        }
    }

    pub(super) fn take(&self, template: &str, image: &Image) -> Option<Container> {
        let mut ready = lock(&self.ready);
        let containers = ready.get_mut(template)?;
        self.taken.notify_one();
        let mut container = containers
            .swap_remove(containers.iter().position(|container| can_serve(container, image))?);
        // The scope may know the same image by another name.
        container.facts.image = image.clone();
        Some(container)
    }

    /// How many containers are ready.
    pub fn size(&self) -> usize {
        lock(&self.ready).values().map(Vec::len).sum()
    }

    /// Keeps every template's pool full until `closing`, and then empties it.
    pub async fn keep(core: Arc<Core>, closing: CancellationToken) -> Result<()> {
        let pooled: Vec<_> = core
            .settings
            .all_templates()
            .filter(|(_, template)| template.pool.unwrap_or(0) > 0)
            .collect();
        if pooled.is_empty() {
            return Ok(());
        }
        let pool = &core.pool;
        let _holding =
            core.catalog.ownership.claim(&pool_key(&pool.holder), Instant::now()).await?;
        while !closing.is_cancelled() {
            for (name, template) in &pooled {
                if let Err(error) = pool.fill(&core, name, template, &closing).await {
                    core.metrics.failed("pool", &error);
                    tracing::warn!(template = name, %error, "the pool could not be filled");
                }
            }
            let pause = async {
                drop(tokio::time::timeout(CHECK_INTERVAL, pool.taken.notified()).await);
                sleep(REFILL_DELAY).await;
            };
            closing.run_until_cancelled(pause).await;
        }
        let left: Vec<Container> =
            lock(&pool.ready).drain().flat_map(|(_, containers)| containers).collect();
        pool.discard(&core, left).await
    }

    /// Removes these, and any whose removal has failed before.
    async fn discard(&self, core: &Core, containers: Vec<Container>) -> Result<()> {
        let mut names = std::mem::take(&mut *lock(&self.unwanted));
        names.extend(containers.into_iter().map(|container| container.link.name.clone()));
        let remove = async |name: String| {
            discard_container(core, &name).await.inspect_err(|_| lock(&self.unwanted).push(name))
        };
        futures_util::future::join_all(names.into_iter().map(remove)).await.into_iter().collect()
    }

    async fn fill(
        &self,
        core: &Arc<Core>,
        name: &str,
        template: &Template,
        closing: &CancellationToken,
    ) -> Result<()> {
        let Some(image) = closing
            .run_until_cancelled(core.engine.template_image(template, &|_| {}))
            .await
            .transpose()?
        else {
            return Ok(());
        };
        let stale: Vec<Container> = lock(&self.ready)
            .entry(name.to_owned())
            .or_default()
            .extract_if(.., |container| !can_serve(container, &image))
            .collect();
        self.discard(core, stale).await?;
        while !closing.is_cancelled()
            && lock(&self.ready).get(name).map_or(0, Vec::len) < template.pool.unwrap_or(0)
        {
            let container = Container::planned(core, image.clone(), template).await?;
            core.catalog
                .add_pooled_container(&self.holder, &container.link.name, &container.facts)
                .await?;
            let made = async {
                container.create(core, template, None).await?;
                container.boot(core).await
            };
            if let Err(error) = made.await {
                return self.discard(core, vec![container]).await.and(Err(error));
            }
            lock(&self.ready).entry(name.to_owned()).or_default().push(container);
        }
        Ok(())
    }
}

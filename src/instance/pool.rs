//! Keeps each template's pool of ready containers full.

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::guest::Link;
use crate::model::Result;
use crate::scope::{Container, Core, discard_container, discard_unused};
use crate::settings::Template;
use crate::store::catalog::ContainerState;
use crate::support::runtime::random_id;

/// Making a container takes processor time that the turn which has just begun needs more.
const REFILL_DELAY: Duration = Duration::from_millis(100);

/// How often the pool is checked for dead containers and moved tags, and retried after a failure.
const CHECK_INTERVAL: Duration = Duration::from_secs(30);

/// An instance owns this key for as long as it keeps a pool.
pub fn pool_key(holder: &str) -> String {
    format!("pool\n{holder}")
}

struct Keeper {
    core: Arc<Core>,
    closing: CancellationToken,
    /// Names this instance in the catalog.
    holder: String,
    /// To each container that it has made, for as long as the pool or a scope has that.
    links: Vec<Weak<Link>>,
}

/// Runs until `closing`, and then empties the pool.
pub async fn keep_full(core: Arc<Core>, closing: CancellationToken) -> Result<()> {
    let (holder, mut held) = (random_id(), None);
    let mut keeper =
        Keeper { core: core.clone(), closing: closing.clone(), holder, links: Vec::new() };
    while !closing.is_cancelled() {
        let settings = core.settings.get();
        for (name, template) in
            settings.all_templates().filter(|(_, template)| template.pool > Some(0))
        {
            if held.is_none() {
                held =
                    core.catalog.ownership.claim(&pool_key(&keeper.holder), Instant::now()).await?;
            }
            if let Err(error) = keeper.fill(name, template).await {
                core.metrics.failed("pool", &error);
                tracing::warn!(template = name, %error, "the pool could not be filled");
            }
        }
        let pause = async {
            drop(timeout(CHECK_INTERVAL, core.pool.taken.notified()).await);
            sleep(REFILL_DELAY).await;
        };
        closing.run_until_cancelled(pause).await;
    }
    let left = core.pool.with(std::mem::take).into_values().flatten().collect();
    if held.is_some() { keeper.discard(left).await } else { Ok(()) }
}

impl Keeper {
    /// Removes these. It also removes any that are still recorded as this pool's and that nobody has,
    /// after a failed removal or a failed start, since collection leaves a live pool's alone.
    async fn discard(&mut self, containers: Vec<Container>) -> Result<()> {
        let names =
            Vec::from_iter(containers.into_iter().map(|container| container.link.name.clone()));
        let removals = names.iter().map(|name| discard_container(&self.core, name));
        futures_util::future::join_all(removals).await.into_iter().collect::<Result<()>>()?;
        self.links.retain(|link| link.strong_count() > 0);
        let held =
            Vec::from_iter(self.links.iter().filter_map(|link| Some(link.upgrade()?.name.clone())));
        let pooled = ContainerState::Pooled { holder: self.holder.clone() };
        for record in self.core.catalog.containers().await? {
            if record.state == pooled && !held.contains(&record.name) {
                discard_unused(&self.core, record).await?;
            }
        }
        Ok(())
    }

    async fn fill(&mut self, name: &str, template: &Template) -> Result<()> {
        let (core, fingerprint) = (self.core.clone(), template.fingerprint());
        let image = self.closing.run_until_cancelled(core.engine.template_image(template, &|_| {}));
        let Some(image) = image.await.transpose()? else { return Ok(()) };
        let is_stale = |container: &mut Container| !container.can_serve(&image, &fingerprint);
        let stale = core.pool.with(|ready| {
            ready.entry(name.to_owned()).or_default().extract_if(.., is_stale).collect()
        });
        self.discard(stale).await?;
        while !self.closing.is_cancelled()
            && core.pool.with(|ready| ready.get(name).map(Vec::len)) < template.pool
        {
            let mut container = Container::planned(&core, image.clone(), template).await?;
            container.state = ContainerState::Pooled { holder: self.holder.clone() };
            self.links.push(Arc::downgrade(&container.link));
            let made = async {
                core.catalog.add_pooled_container(&container.record(&core)).await?;
                container.create(template, None).await?;
                container.launch(&core, template).await
            };
            if let Err(error) = made.await {
                return self.discard(vec![container]).await.and(Err(error));
            }
            core.pool.with(|ready| ready.entry(name.to_owned()).or_default().push(container));
        }
        Ok(())
    }
}

//! Keeps each template's pool of ready containers full.

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::guest::Link;
use crate::model::{Error, Image, Result};
use crate::scope::{
    Container, Core, Fill, Seeded, System, discard_container, discard_unused, forks,
};
use crate::settings::Template;
use crate::store::catalog::{ContainerState, NewSnapshot, SnapshotRecord};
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
        // A reload may have made a pool smaller, or taken its template away.
        let surplus: Vec<_> = core.pool.with(|ready| {
            let size =
                |name| settings.template(name).ok().and_then(|template| template.pool).unwrap_or(0);
            ready
                .iter_mut()
                .flat_map(|(name, all)| all.split_off(all.len().min(size(name))))
                .collect()
        });
        if !surplus.is_empty()
            && let Err(error) = keeper.discard(surplus).await
        {
            tracing::warn!(%error, "the pool could not be made smaller");
        }
        for (name, template) in
            settings.all_templates().filter(|(_, template)| template.pool > Some(0))
        {
            if held.is_none() {
                held =
                    core.catalog.ownership.claim(&pool_key(&keeper.holder), Instant::now()).await?;
            }
            if let Err(error) = keeper.fill(name, template).await
                && !closing.is_cancelled()
            {
                core.metrics.failed("pool", &error);
                tracing::warn!(template = name, %error, "the pool could not be filled");
            }
        }
        let pause = async {
            drop(timeout(CHECK_INTERVAL, core.pool.is_outdated.notified()).await);
            sleep(REFILL_DELAY).await;
        };
        closing.run_until_cancelled(pause).await;
    }
    let left = core.pool.with(std::mem::take).into_values().flatten().collect();
    if held.is_some() { keeper.discard(left).await } else { Ok(()) }
}

type Seed = (Seeded, NewSnapshot);

/// What a template's containers are filled with ahead of time. One tenant's files must not reach
/// another, so that is nothing if several tenants have a seed of this name.
async fn seed_for(core: &Core, template: &Template, image: &Image) -> Result<Option<Seed>> {
    let Some(seed) = &template.seed_scope else { return Ok(None) };
    let Ok([scope_id]) = <[_; 1]>::try_from(core.catalog.scope_ids_named(&seed.scope).await?)
    else {
        return Ok(None);
    };
    let snapshot = SnapshotRecord::pick(core.catalog.snapshots(&scope_id).await?, &seed.wanted()?);
    let fits =
        |it: &NewSnapshot| it.image.as_ref().is_none_or(|it| it.is_same_as(&image.reference));
    let snapshot = snapshot.ok().map(|snapshot| snapshot.content).filter(fits);
    Ok(snapshot.map(|snapshot| (Seeded { scope_id, root: snapshot.root }, snapshot)))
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

    /// Brings a container from the seed's snapshot that it holds, if any, to the one that is wanted.
    async fn seed(&self, container: &mut Container, seed: Option<&Seed>) -> Result<()> {
        let held = container.seeded.take();
        let is_same_scope =
            |wanted: &&Seed| held.iter().all(|held| held.scope_id == wanted.0.scope_id);
        let Some((seeded, snapshot)) = seed.filter(is_same_scope) else {
            let gone = Error::ContainerUnusable("the seed that it holds has gone".into());
            return held.map_or(Ok(()), |_| Err(gone));
        };
        // Without a pin, which would hold up the seed's collection. Every read is checked.
        let index =
            forks::index_of(&self.core, self.core.store.space(&seeded.scope_id)).await?.into();
        let (held, wanted) = (held.map(|held| held.root), snapshot.clone());
        let fill = Fill { index, held, wanted, system: System::Snapshot };
        let filled = self.closing.run_until_cancelled(container.fill(&self.core, fill, None)).await;
        filled.unwrap_or(Err(Error::Closed)).map(|()| container.seeded = Some(seeded.clone()))
    }

    async fn fill(&mut self, name: &str, template: &Template) -> Result<()> {
        let core = self.core.clone();
        let image = self.closing.run_until_cancelled(core.engine.template_image(template, &|_| {}));
        let Some(image) = image.await.transpose()? else { return Ok(()) };
        let is_stale = |container: &mut Container| !container.can_serve(&image, template);
        let stale = core.pool.with(|ready| {
            ready.entry(name.to_owned()).or_default().extract_if(.., is_stale).collect()
        });
        self.discard(stale).await?;
        let seed = seed_for(&core, template, &image).await?;
        let wanted = seed.as_ref().map(|(seeded, _)| seeded);
        let is_outdated = |container: &Container| container.seeded.as_ref() != wanted;
        while !self.closing.is_cancelled()
            && let Some(mut container) = core.pool.with(|ready| {
                let ready = ready.get_mut(name)?;
                Some(ready.swap_remove(ready.iter().position(is_outdated)?))
            })
        {
            match self.seed(&mut container, seed.as_ref()).await {
                Ok(()) => core
                    .pool
                    .with(|ready| ready.entry(name.to_owned()).or_default().push(container)),
                Err(error) => {
                    tracing::debug!(%error, "a container of the pool cannot follow its seed");
                    self.discard(vec![container]).await?;
                }
            }
        }
        while !self.closing.is_cancelled()
            && core.pool.with(|ready| ready.get(name).map(Vec::len)) < template.pool
        {
            let mut container = Container::planned(&core, image.clone(), template).await?;
            container.state = ContainerState::Pooled { holder: self.holder.clone() };
            self.links.push(Arc::downgrade(&container.link));
            let made = async {
                core.catalog.add_pooled_container(&container.record(&core)).await?;
                container.create(template, None).await?;
                container.launch(&core, template).await?;
                self.seed(&mut container, seed.as_ref()).await
            };
            if let Err(error) = made.await {
                return self.discard(vec![container]).await.and(Err(error));
            }
            core.pool.with(|ready| ready.entry(name.to_owned()).or_default().push(container));
        }
        Ok(())
    }
}

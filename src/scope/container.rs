//! Brings up a container in which nothing has run.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use holdover_actors::Scope;
use holdover_guest::protocol::{Identity, Output, Reply, Request, Setup};
use tokio::time::Instant;

use crate::engine::docker::Blueprint;
use crate::guest::{Entrance, Incoming, Link};
use crate::model::{Error, Image, Result};
use crate::scope::Core;
use crate::scope::image_cache::{self, Cached};
use crate::settings::{Coverage, Network, Template};
use crate::store::catalog::{Boot, ContainerFacts, ContainerRecord};

/// Held while the guest's volume is filled, which takes a container that the catalog does not list.
pub const GUEST_LOCK: &str = "guest volume";

/// Enough for the paths of an image with several million entries.
const MAX_LISTING: usize = 512 << 20;

pub struct Container {
    pub link: Arc<Link>,
    pub facts: ContainerFacts,
    /// Whether the catalog says that it holds the scope's files.
    pub in_use: bool,
    /// Whether the catalog says that its last save failed.
    pub marked_unsaved: bool,
    /// Whether the catalog says that a lease or a service has run in it since its last save. `None`
    /// after a change to that which may or may not have arrived.
    pub dirty: Option<bool>,
    /// The boot in which its files were last known to be whole.
    pub boot: Option<Boot>,
    /// Its exit status, if it was found stopped since then.
    pub stopped_with: Option<i64>,
    /// Whether this owner has seen it whole, and so knows that its machine has been up since.
    pub was_watched: bool,
    /// How often the link has attached, and how often it had when the boot was last checked.
    pub attachments: Arc<AtomicU64>,
    pub checked_attachments: u64,
}

fn user_of(template: &Template, image: &Image) -> String {
    template.user.clone().unwrap_or_else(|| image.user.clone())
}

impl Drop for Container {
    fn drop(&mut self) {
        self.link.detach();
    }
}

impl Container {
    /// What it saves is as it was when it was made, since writes were acknowledged on those terms.
    pub fn new(core: &Core, name: String, facts: ContainerFacts, template: &Template) -> Self {
        let own =
            template.env.iter().map(|(name, value)| (name.clone(), value.expose().to_owned()));
        let proxy = template.network == Network::Allowlist;
        let proxied = crate::network::proxy_variables(&template.allow).filter(|_| proxy);
        let setup = Setup {
            token: name.rsplit('-').next().unwrap_or_default().to_owned(),
            user: user_of(template, &facts.image),
            env: facts.image.env.iter().cloned().chain(proxied).chain(own).collect(),
            shell: template.shell.clone(),
            whole_filesystem: facts.coverage == Coverage::Filesystem,
            excluded: facts.excluded.clone(),
            volumes: facts.volumes.clone(),
            prune_before: None,
            limits: template.limits(),
            disk: template.disk,
            proxy,
            sudo: template.sudo,
            capabilities: template.capabilities.clone(),
        };
        let link = Link::new(
            name,
            core.engine.clone(),
            core.io.clone(),
            setup,
            Entrance::Attach { may_prune: !template.full_scan },
        );
        Self {
            link,
            facts,
            in_use: false,
            marked_unsaved: false,
            dirty: Some(true),
            was_watched: false,
            boot: None,
            stopped_with: None,
            attachments: Arc::default(),
            checked_attachments: 0,
        }
    }

    /// One that the catalog knows.
    pub fn recorded(core: &Core, record: &ContainerRecord, template: &Template) -> Self {
        let mut container = Self::new(core, record.name.clone(), record.facts.clone(), template);
        (container.in_use, container.marked_unsaved) = (record.in_use, record.save_error.is_some());
        (container.dirty, container.boot) = (Some(record.dirty), record.boot.clone());
        container
    }

    /// Whether it is known to have nothing that was not saved.
    pub fn is_clean(&self) -> bool {
        self.dirty == Some(false) && !self.marked_unsaved
    }

    /// Asks the guest who it is. With `mark`, it first marks its filesystems as filled.
    pub async fn identify(&self, mark: bool) -> Result<Boot> {
        match self.link.open(Request::Identify { mark }).await?.reply().await? {
            Reply::Identity { identity: Identity { boot, machine_boot, filled } } => Ok(Boot {
                id: boot,
                machine: machine_boot,
                filled: filled.iter().map(|name| String::from_utf8_lossy(name).into()).collect(),
            }),
            _ => Err(Error::unexpected_answer()),
        }
    }

    /// A container that has a name and does not exist yet.
    pub async fn planned(core: &Core, image: Image, template: &Template) -> Result<Self> {
        let facts = ContainerFacts {
            engine_id: core.engine.info().await?.id.clone(),
            fingerprint: template.fingerprint(),
            coverage: template.snapshot,
            excluded: template.exclude.clone(),
            volumes: template.saved_volumes(&image),
            user: Some(user_of(template, &image)),
            image,
        };
        Ok(Self::new(core, core.engine.new_container_name(), facts, template))
    }

    pub fn create(
        &self,
        core: &Arc<Core>,
        template: &Template,
        scope: Option<&Scope>,
    ) -> impl Future<Output = Result<()>> + use<> {
        let (core, name, image) = (core.clone(), self.link.name.clone(), self.facts.image.clone());
        let (template, scope) = (template.clone(), scope.cloned());
        async move {
            let engine = &core.engine;
            // gVisor never starts a container that has once failed to start for want of its guest.
            engine
                .unless_guest_volume_exists(fill_guest_volume(core.clone(), image.clone()))
                .await?;
            let blueprint = Blueprint {
                name: &name,
                image: &image,
                template: &template,
                scope: scope.as_ref(),
            };
            let (created, kept) =
                tokio::join!(engine.create(blueprint), engine.keep_image(&image.reference.id));
            created.and(kept)
        }
    }

    /// Starts a container that has just been made, and has its guest list the image.
    pub async fn boot(&self, core: &Arc<Core>) -> Result<()> {
        match core.engine.start(&self.link.name).await {
            // Another process may have made the guest's volume, and not filled it.
            Err(Error::Engine { .. }) => {
                core.io
                    .run_to_end(fill_guest_volume(core.clone(), self.facts.image.clone()))
                    .await?;
                core.engine.start(&self.link.name).await?;
            }
            started => started?,
        }
        self.link.revive().await?;
        self.prepare(core).await
    }

    /// The listing is remembered, because making it means walking the whole image.
    async fn prepare(&self, core: &Core) -> Result<()> {
        let (folder, image) = (&core.settings.data_dir, &self.facts.image.reference.id);
        let fingerprints = Cached::fingerprints(folder, &self.facts.engine_id, image);
        let has_paths = Cached::paths(folder, image).exists();
        let known = if has_paths { fingerprints.read().await? } else { Vec::new() };
        let mut call = self.link.open(Request::Prepare).await?;
        let known_length = known.len();
        call.input().send_all(futures_util::stream::iter([Ok(known.into())])).await?;
        let (mut missing, mut listed) = (Vec::new(), Vec::new());
        while let Incoming::Output(output) = call.next().await? {
            match output {
                Output::Data { bytes } if missing.len() < MAX_LISTING => missing.extend(bytes),
                Output::Paths { bytes } if listed.len() < MAX_LISTING => listed.extend(bytes),
                _ => return Err(Error::unexpected_answer()),
            }
        }
        if !has_paths && !listed.is_empty() {
            image_cache::write_paths(core, image, listed).await?;
        }
        // Much is missing when the image is new, or has been pulled again.
        if missing.len() > known_length / 2 { fingerprints.write(missing).await } else { Ok(()) }
    }
}

async fn fill_guest_volume(core: Arc<Core>, image: Image) -> Result<()> {
    let after = core.engine.timeout * 4;
    let lock = core.catalog.ownership.claim(GUEST_LOCK, Instant::now() + after).await?;
    let _lock = lock.ok_or(Error::TimedOut {
        doing: "waiting for another process to install the guest",
        after,
    })?;
    core.engine.fill_guest_volume(&image).await
}

/// Removes a container that holds nothing to save, and then its record.
pub async fn discard_container(core: &Core, name: &str) -> Result<()> {
    core.engine.remove(name).await?;
    core.catalog.forget_container(name).await
}

/// Removes a container that the catalog says holds no work, unless the container knows better.
pub async fn discard_unused(core: &Core, record: &ContainerRecord) -> Result<()> {
    let was_awaiting_use =
        record.boot.is_none() && (record.scope.is_some() || record.holder.is_some());
    if was_awaiting_use && core.engine.containers().await?.contains(&(record.name.clone(), true)) {
        let container = Container::recorded(core, record, &core.settings.sandbox);
        match container.link.revive().await {
            Err(Error::SandboxLost { removed: true, .. }) => {}
            Err(error) => return Err(error),
            Ok(()) if container.identify(false).await?.filled.is_empty() => {}
            Ok(()) => {
                core.catalog.forget_container(&record.name).await?;
                return Err(unknown_container(&record.name));
            }
        }
    }
    discard_container(core, &record.name).await
}

/// After a catalog is restored from a backup, such a container may have the only copy of later work.
pub fn unknown_container(name: &str) -> Error {
    Error::ContainerUnusable(format!(
        "the container {name} is this store's, but the catalog does not know it, so it may be newer than a restored backup; `docker cp` what you need from it, and then `docker rm -fv` it"
    ))
}

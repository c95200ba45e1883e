//! One container: how it is made, started and reached, and what is known of its files.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use futures_util::future::OptionFuture;
use holdover_actors::Scope;
use holdover_guest::protocol::{Limits, Output, Reply, Request, Setup};
use tokio::sync::watch;

use super::claim::Claim;
use super::image_cache::{self, Cached};
use super::{Core, Seeded, isolation, reconcile};
use crate::engine::{Blueprint, Engine, Stop};
use crate::guest::{Incoming, Link, NotConnected};
use crate::model::{Error, Image, Result};
use crate::network::Narrowing;
use crate::settings::{Coverage, Injection, Network, Template};
use crate::store::catalog::{Boot, ContainerFacts, ContainerRecord, ContainerState};

/// Enough for the paths of an image with several million entries.
const MAX_LISTING: usize = 512 << 20;

/// File times come from a clock that lags by up to a tick.
const CLOCK_TICK: Duration = Duration::from_millis(20);

const START_ATTEMPTS: u32 = 6;

pub struct Container {
    pub link: Arc<Link>,
    pub engine: Arc<dyn Engine>,
    pub facts: ContainerFacts,
    /// As the catalog has it.
    pub state: ContainerState,
    /// Whether the catalog says that a lease or a service has run in it since its last save. `None`
    /// after a change to that which may or may not have arrived.
    pub dirty: Option<bool>,
    /// The boot in which its files were last known to be whole.
    pub boot: Option<Boot>,
    /// The boot in which this owner last saw them whole. Its machine has been up since.
    pub seen_boot: Option<String>,
    /// How it stopped, if it was found stopped since then.
    pub last_stop: Option<Stop>,
    /// Whether it has been started again, and its services have not.
    pub was_restarted: bool,
    /// Whether a rollback has changed its files since its last lease.
    pub is_restored: bool,
    /// What it was filled with while it was in the pool.
    pub seeded: Option<Seeded>,
    /// It lasts until the lease's processes have been stopped.
    pub narrowing: watch::Sender<Narrowing>,
    /// The credentials of its lease.
    pub lent: watch::Sender<Arc<[Injection]>>,
    /// What its guest has been told of its template.
    guest_terms: blake3::Hash,
    limits: Limits,
}

impl Drop for Container {
    fn drop(&mut self) {
        self.link.close();
    }
}

fn user_of(template: &Template, image: &Image) -> String {
    template.user.clone().unwrap_or_else(|| image.user.clone())
}

/// What a container saves is as it was when it was made, since writes were acknowledged on those terms.
fn setup(name: &str, facts: &ContainerFacts, template: &Template) -> Setup {
    let own = template.env.iter().map(|(name, value)| (name.clone(), value.expose().to_owned()));
    let proxy = template.network == Network::Allowlist;
    let proxied = crate::network::proxy_variables(&template.allow).filter(|_| proxy);
    Setup {
        token: name.rsplit('-').next().unwrap_or_default().to_owned(),
        user: user_of(template, &facts.image),
        env: facts.image.env.iter().cloned().chain(proxied).chain(own).collect(),
        shell: template.shell.clone(),
        whole_filesystem: facts.coverage == Coverage::Filesystem,
        excluded: facts.excluded.clone(),
        volumes: facts.volumes.clone(),
        mounts: (template.mounts.iter().map(|mount| mount.to.clone()))
            .chain(template.pod.volume_claims.iter().map(|claim| claim.to.clone()))
            .collect(),
        prune_before: None,
        limits: template.limits(),
        disk: template.disk,
        proxy,
        sudo: template.sudo,
        capabilities: template.capabilities.clone(),
        ..Setup::default()
    }
}

impl Container {
    pub fn recorded(core: &Core, record: ContainerRecord, template: &Template) -> Self {
        let ContainerRecord { name, facts, state, dirty, boot, .. } = record;
        let (engine, setup, may_prune) =
            (core.engine.clone(), setup(&name, &facts, template), !template.full_scan);
        let authority = core.authority.clone();
        let link = Link::new(
            name.clone(),
            core.io.clone(),
            core.settings.get().engine_timeout,
            move || {
                let (engine, name, mut setup) = (engine.clone(), name.clone(), setup.clone());
                if let Some(it) = authority.get().filter(|_| setup.proxy) {
                    (setup.authority, setup.spare_roots) =
                        (it.certificate.clone(), it.spare_roots.clone());
                }
                async move {
                    let (streams, created) = engine.connect(&name).await?;
                    let made = created
                        .filter(|_| may_prune)
                        .and_then(|time| (time - CLOCK_TICK).duration_since(UNIX_EPOCH).ok());
                    Ok((
                        streams,
                        Setup { prune_before: made.map(|made| made.as_nanos() as i64), ..setup },
                    ))
                }
            },
        );
        let (engine, dirty) = (core.engine.clone(), Some(dirty));
        Self {
            link,
            engine,
            facts,
            state,
            dirty,
            boot,
            seen_boot: None,
            last_stop: None,
            was_restarted: false,
            is_restored: false,
            seeded: None,
            narrowing: watch::Sender::default(),
            lent: watch::Sender::default(),
            guest_terms: template.guest_terms(),
            limits: template.limits(),
        }
    }

    /// The limits for a save of it. A reload that lowers them must not fail a turn that has begun.
    pub fn limits(&self, now: Limits) -> Limits {
        let Limits { bytes, entries, depth } = self.limits;
        Limits {
            bytes: bytes.max(now.bytes),
            entries: entries.max(now.entries),
            depth: depth.max(now.depth),
        }
    }

    /// Whether it is as one that was made for this template now would be.
    pub fn fits(&self, template: &Template) -> bool {
        self.facts.fingerprint == template.fingerprint()
            && self.guest_terms == template.guest_terms()
    }

    /// A container that has a name and does not exist yet.
    pub async fn planned(core: &Core, image: Image, template: &Template) -> Result<Self> {
        let facts = ContainerFacts {
            engine_id: core.engine.info().await?.id,
            fingerprint: template.fingerprint(),
            coverage: template.snapshot,
            excluded: template.exclude.clone(),
            volumes: template.saved_volumes(&image),
            user: Some(user_of(template, &image)),
            image,
        };
        let (name, replica, state) =
            (core.engine.new_container_name(), String::new(), ContainerState::Empty);
        Ok(Self::recorded(
            core,
            ContainerRecord { name, replica, scope: None, state, facts, dirty: true, boot: None },
            template,
        ))
    }

    pub fn record(&self, core: &Core) -> ContainerRecord {
        ContainerRecord {
            name: self.link.name.clone(),
            replica: core.catalog.replica.clone(),
            scope: None,
            state: self.state.clone(),
            facts: self.facts.clone(),
            dirty: self.dirty != Some(false),
            boot: self.boot.clone(),
        }
    }

    /// Whether it is known to have nothing that was not saved.
    pub fn is_clean(&self) -> bool {
        self.dirty == Some(false) && !self.state.has_failed()
    }

    pub fn create(
        &self,
        template: &Template,
        scope: Option<&Scope>,
    ) -> impl Future<Output = Result<()>> + use<> {
        let (engine, name, image) =
            (self.engine.clone(), self.link.name.clone(), self.facts.image.clone());
        let (template, scope) = (template.clone(), scope.cloned());
        async move {
            engine
                .create(Blueprint {
                    name: &name,
                    image: &image,
                    template: &template,
                    scope: scope.as_ref(),
                })
                .await
        }
    }

    /// Starts a container that has just been made, checks its isolation, and has its guest list the image.
    pub async fn launch(&mut self, core: &Arc<Core>, template: &Template) -> Result<()> {
        match self.engine.start(&self.link.name).await {
            // It is tried again below, which also mends a guest that was still being installed.
            Err(Error::Engine { .. }) => {}
            started => started?,
        }
        self.seen_boot = Some(self.revive(None).await?.id);
        self.was_restarted = false;
        isolation::check(core, &self.link, template, &self.facts.image).await?;
        self.prepare(core).await
    }

    /// Connects to the guest, and gives its boot. On the way it starts a container that has stopped,
    /// and replaces a guest that does not answer. It overrules a later epoch in the guest unless
    /// that is really a later owner's than `claim`, since a command can write any number there.
    pub async fn revive(&mut self, claim: Option<&Claim>) -> Result<Boot> {
        let (name, mut starts, mut has_reinstalled) = (self.link.name.clone(), 0, false);
        let mut failure = Error::Guest("its container stops as soon as it is started".into());
        for attempt in 0..START_ATTEMPTS {
            let is_broken = match self.link.connect().await {
                Ok(connection) => return Ok(Boot::from(&connection.identity)),
                Err(NotConnected::Superseded(epoch)) => {
                    OptionFuture::from(claim.map(Claim::require_latest)).await.transpose()?;
                    self.link.set_epoch(epoch);
                    continue;
                }
                Err(NotConnected::Unresponsive(_)) if !has_reinstalled => true,
                // It would not start or stay up. A power cut can leave its program empty.
                Err(NotConnected::Failed(Error::SandboxLost { removed: false, .. })) => starts == 1,
                Err(other) => return Err(other.into()),
            };
            // A restart ends the processes of whoever has the container now.
            claim.map_or(Ok(()), |claim| claim.tenure().check())?;
            if is_broken && !std::mem::replace(&mut has_reinstalled, true) {
                tracing::warn!(
                    container = name,
                    "the guest does not answer, so it is installed again"
                );
                self.engine.reinstall_guest(&name).await?;
            }
            (starts, self.was_restarted) = (starts + 1, true);
            match self.engine.start(&name).await {
                // It may be on its way out, which the next try shows.
                Err(refused @ Error::Engine { .. }) => {
                    failure = refused;
                    tokio::time::sleep(Duration::from_millis(20 << attempt)).await;
                }
                started => started?,
            }
        }
        Err(failure)
    }

    /// Has the guest mark its filesystems as holding the scope's files, if it is still in the boot
    /// that was `checked`.
    pub async fn mark(&self, checked: &str) -> Result<Boot> {
        let connection = self.link.connection().await?;
        require_same_boot(Some(checked), &connection.identity.boot)?;
        match connection.open(Request::Mark, None)?.reply().await? {
            Reply::Identity { identity } => Ok(Boot::from(&identity)),
            _ => Err(Error::unexpected_answer()),
        }
    }

    /// Has the guest walk the files, unless it has since it last relied on its journal. A guest that
    /// cannot must not keep its container from going.
    pub async fn finds_unsaved_change(&self) -> bool {
        let check = async { self.link.open(Request::Check).await?.reply().await };
        let failed = |error: &Error| tracing::debug!(%error, "could not check a sandbox's files");
        self.link.is_connected()
            && check.await.inspect_err(failed).is_ok_and(|it| it == Reply::Changed)
    }

    /// Ends the sandbox's processes. With a `service_grace`, its services end too.
    pub async fn stop_processes(&self, service_grace: Option<Duration>) -> Result<()> {
        let service_grace_ms = service_grace.map(|grace| grace.as_millis() as u64);
        self.link.open(Request::Stop { service_grace_ms }).await?.done().await?;
        self.narrow(Narrowing::None);
        Ok(())
    }

    /// Gives what applies if the lease does not begin after all.
    pub async fn narrow_for_lease(&self, lease: &super::Request, unsaved: bool) -> Narrowing {
        // An earlier lease's stop may have failed, and its processes must not get this lease's rights.
        let would_gain = *self.narrowing.borrow() != Narrowing::None
            || (unsaved && !lease.credentials.is_empty());
        if would_gain && let Err(error) = self.stop_processes(None).await {
            tracing::warn!(%error, "an earlier lease's processes may still run, so the sandbox can reach nothing");
            self.narrow(Narrowing::Barred);
            return Narrowing::Barred;
        }
        self.narrow(lease.allow.clone().map_or(Narrowing::None, Narrowing::To));
        Narrowing::None
    }

    pub fn narrow(&self, new: Narrowing) {
        self.narrowing.send_if_modified(|now| std::mem::replace(now, new.clone()) != new);
    }

    /// Stops the container. Where that would lose its root, only its processes end.
    pub async fn halt(self) -> Result<()> {
        match self.link.connection().await {
            Ok(guest) if guest.identity.loses_root => {
                self.stop_processes(Some(Duration::ZERO)).await
            }
            Ok(_) | Err(Error::SandboxLost { .. }) => {
                self.link.close();
                self.engine.stop(&self.link.name).await
            }
            Err(error) => Err(error),
        }
    }

    /// The listing is remembered, because making it means walking the whole image.
    async fn prepare(&self, core: &Core) -> Result<()> {
        let (folder, image) = (&core.settings.get().data_dir, &self.facts.image.reference.id);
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

/// Fails if a guest's answer came from another boot than the one whose files were `checked`.
pub fn require_same_boot(checked: Option<&str>, answered: &str) -> Result<()> {
    let restarted = || Error::ConnectionLost("the container was restarted meanwhile".into());
    checked.filter(|checked| *checked == answered).map(drop).ok_or_else(restarted)
}

/// Removes a container that holds nothing to save, and then its record.
pub async fn discard_container(core: &Core, name: &str) -> Result<()> {
    core.engine.remove(name).await?;
    core.catalog.forget_container(name).await
}

/// Removes a container that the catalog says holds no work, unless it is marked as filled. The
/// catalog has then gone back to before the container was put to use.
pub async fn discard_unused(core: &Core, record: ContainerRecord) -> Result<()> {
    let name = record.name.clone();
    // A rescue may have got as far as the catalog, and not the store.
    if let (Some(scope), Some(_)) = (&record.scope, &record.boot)
        && let Some(scope_id) = core.catalog.scope_id(scope).await?
    {
        reconcile::reconcile_and_publish(core, scope_id).await?;
    }
    let was_awaiting_use =
        record.boot.is_none() && (record.scope.is_some() || record.state != ContainerState::Empty);
    if was_awaiting_use && core.engine.containers().await?.contains(&(name.clone(), true)) {
        match Container::recorded(core, record, &core.settings.get().sandbox).revive(None).await {
            Err(Error::SandboxLost { removed: true, .. }) => {}
            Err(error) => return Err(error),
            Ok(boot) if boot.filled.is_empty() => {}
            Ok(_) => {
                let records = core.catalog.containers().await?;
                // Otherwise it has only been put to use since `record` was read.
                if records.iter().any(|now| now.name == name && now.boot.is_none()) {
                    core.catalog.forget_container(&name).await?;
                    return Err(unknown_container(&name));
                }
                return Ok(());
            }
        }
    }
    discard_container(core, &name).await
}

/// After a catalog is restored from a backup, such a container may have the only copy of later work.
pub fn unknown_container(name: &str) -> Error {
    Error::ContainerUnusable(format!(
        "the container {name} is this store's, but the catalog does not know it, so it may be newer than a restored backup; `docker cp` what you need from it, and then `docker rm -fv` it"
    ))
}

//! The handle to one running instance.

use std::sync::Arc;

use holdover_actors::Scope;
use holdover_actors::machine::Needs;
use object_store::ObjectStore;
use tracing::Instrument;

use crate::instance::Instance;
use crate::instance::life::{Launch, Life};
use crate::instance::tasks::Tasks;
use crate::model::{CloseReport, Error, Result};
use crate::scope::Core;
use crate::settings::Settings;
use crate::store::records::Unpaired;
use crate::support::events::Events;
use crate::support::runtime::Io;

/// A running Holdover. Clones share it, and work from any tokio runtime or actix-web worker.
///
/// It runs on threads of its own, keeps no process-wide state and installs no signal handler. Call
/// [`Self::close`] before your program ends. Dropping the last handle closes it too, but without
/// waiting; whatever the end of the process cuts short is saved by the next start.
#[derive(Clone)]
pub struct Holdover {
    pub(crate) instance: Arc<Instance>,
    started_with: Arc<Settings>,
    tasks: Tasks,
    life: Arc<Life>,
    /// Where a fake's sandboxes are.
    #[cfg(feature = "testing")]
    pub(super) machine: Option<Arc<crate::instance::fake::Machine>>,
}

/// Starts a [`Holdover`] in an unusual way.
#[must_use]
pub struct Builder(Launch);

impl Builder {
    /// Keeps snapshots in this store, instead of the one that the settings name. It must not
    /// acknowledge a write before that is durable.
    pub fn store(mut self, objects: Arc<dyn ObjectStore>) -> Self {
        self.0.objects = Some(objects);
        self
    }

    /// Does nothing unasked: no check of the engine, no recovery of other scopes, no pool and no
    /// periodic collection. For short-lived tools, which can then read history without Docker.
    pub fn on_demand(mut self) -> Self {
        self.0.in_full = false;
        self
    }

    /// Lets a new catalog take the place of a lost one, and find its scopes again in the store. No
    /// other catalog can use that store afterwards.
    pub fn recover_catalog(mut self) -> Self {
        self.0.unpaired = Unpaired::TakeOver;
        self
    }

    /// Starts it.
    pub async fn start(self) -> Result<Holdover> {
        self.0.settings.validate()?;
        Life::begin(self.0).await.map(Holdover::new)
    }
}

impl Holdover {
    pub(crate) fn new((life, instance, tasks): (Life, Arc<Instance>, Tasks)) -> Self {
        Self {
            started_with: instance.core.settings.get(),
            instance,
            tasks,
            life: Arc::new(life),
            #[cfg(feature = "testing")]
            machine: None,
        }
    }

    /// Opens the data directory, checks the engine, and begins to recover any containers that an
    /// earlier process left. Such a scope is served once its files are saved; others at once.
    pub async fn start(settings: Settings) -> Result<Self> {
        Self::builder(settings).start().await
    }

    /// Like [`Self::start`], with choices.
    pub fn builder(settings: Settings) -> Builder {
        Builder(Launch::new(settings))
    }

    /// The settings that it was started with.
    pub fn settings(&self) -> &Settings {
        &self.started_with
    }

    /// The settings in force now. Read them anew for each request, since they can be replaced.
    pub(crate) fn current_settings(&self) -> Arc<Settings> {
        self.instance.core.settings.get()
    }

    /// The value of the `holdover.store` label on its containers, volumes and networks.
    #[expect(
        clippy::misnamed_getters,
        reason = "a copy shares the catalog's id, but not its label"
    )]
    pub fn store_id(&self) -> &str {
        &self.instance.core.catalog.label
    }

    /// Releases the scope's lease for its holder, and says whether there was one in this process.
    /// The lease's own commands end at once, and its holds keep their time.
    pub async fn release(&self, scope: &Scope) -> Result<bool> {
        scope.validate()?;
        Ok(self.instance.registry.release(scope.clone()).await?)
    }

    /// Waits for the scope's turn, saves it, and removes its container. Its services get SIGTERM,
    /// and start again at the next acquire.
    pub async fn stop(&self, scope: &Scope) -> Result<()> {
        self.maintain(scope, Needs::Removed, async |mut owner| owner.remove_container().await).await
    }

    /// Waits for the scope's turn, and removes its container *without* saving it. The scope goes
    /// back to its last snapshot. This is the way out for one that cannot be saved.
    ///
    /// Like [`Self::delete`], it ends a save that takes more than two seconds.
    pub async fn discard(&self, scope: &Scope) -> Result<()> {
        self.maintain(scope, Needs::Nothing, async |mut owner| owner.discard().await).await
    }

    /// Waits for the scope's turn, saves it, and gives it another template. It keeps its files and
    /// its history, and stays on its image until it is [upgraded](Self::upgrade). A template that
    /// would not save some of those files is refused.
    pub async fn set_template(&self, scope: &Scope, template: &str) -> Result<()> {
        let name = self
            .current_settings()
            .choose_template(scope.tenant(), None, Some(template))?
            .0
            .to_owned();
        self.maintain(scope, Needs::Removed, async move |mut owner| owner.set_template(name).await)
            .await
    }

    /// Waits for the scope's turn, and deletes its container and all its snapshots. Its forks keep
    /// the snapshots that they began from, and the next collection erases the rest.
    pub async fn delete(&self, scope: &Scope) -> Result<()> {
        self.maintain(scope, Needs::Nothing, async |mut owner| owner.delete().await).await
    }

    /// What happens to every tenant's scopes from now on.
    pub fn events(&self) -> Events {
        self.instance.core.events.subscribe(None)
    }

    /// What happens to one tenant's scopes from now on.
    pub fn tenant_events(&self, tenant: &str) -> Events {
        self.instance.core.events.subscribe(Some(tenant))
    }

    /// Refuses new acquires, fails those that wait, and gives open leases and holds their time.
    /// Then it saves every sandbox, and cancels and joins all that it runs.
    ///
    /// It takes at most `shutdown_timeout`. If anything could not be saved the error is
    /// [`Error::NotAllSaved`], and those containers are kept. Every call gives the same answer. A
    /// task from [`Sandbox::spawn`](crate::Sandbox::spawn) may call it, which ends that task's hold.
    pub async fn close(&self) -> Result<CloseReport> {
        self.tasks.excuse_caller().await;
        self.life.close().await
    }

    /// Ends when closing begins.
    pub async fn closing(&self) {
        self.life.closing.cancelled().await;
    }

    pub(crate) fn io(&self) -> &Io {
        &self.instance.core.io
    }

    pub(crate) fn tasks(&self) -> &Tasks {
        &self.tasks
    }

    pub(crate) fn check_open(&self) -> Result<()> {
        if self.life.closing.is_cancelled() { Err(Error::Closed) } else { Ok(()) }
    }

    /// Runs `work` on Holdover's own threads.
    pub(crate) async fn with_core<
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    >(
        &self,
        work: impl FnOnce(Arc<Core>) -> F,
    ) -> Result<T> {
        self.io().run(work(self.instance.core.clone())).await
    }

    /// The same for work on one scope, which its log lines then name.
    pub(crate) async fn with_scope<
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    >(
        &self,
        scope: &Scope,
        work: impl FnOnce(Arc<Core>, Scope) -> F,
    ) -> Result<T> {
        self.with_core(|core| work(core, scope.clone())).instrument(scope.span()).await
    }

    pub(crate) async fn maintain<
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    >(
        &self,
        scope: &Scope,
        needs: Needs,
        work: impl FnOnce(tokio::sync::OwnedMutexGuard<crate::scope::Owner>) -> F + Send + 'static,
    ) -> Result<T> {
        self.check_open()?;
        self.instance.maintain(scope, needs, self.current_settings().acquire_timeout, work).await
    }
}

impl std::fmt::Debug for Holdover {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter
            .debug_struct("Holdover")
            .field("data_dir", &self.settings().data_dir)
            .finish_non_exhaustive()
    }
}

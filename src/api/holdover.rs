//! The handle to one running instance.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use holdover_actors::Scope;
use holdover_actors::machine::Needs;
use object_store::ObjectStore;
use tracing::Instrument;

use crate::api::sandbox::Leased;
use crate::api::{Lease, Sandbox};
use crate::instance::Instance;
use crate::instance::life::{Launch, Life};
use crate::instance::tasks::Tasks;
use crate::model::{CloseReport, Error, Result, is_valid_variable};
use crate::scope::{Core, Request};
use crate::settings::{LONGEST, Settings};
use crate::store::records::Unpaired;
use crate::support::events::Events;
use crate::support::runtime::{Io, random_id};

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
        Self { started_with: instance.core.settings.get(), instance, tasks, life: Arc::new(life) }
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

    /// Takes the scope's sandbox, once every earlier caller's lease has been saved.
    ///
    /// Await the result, or set options on it first. Dropping it leaves the queue.
    pub fn acquire(&self, scope: Scope) -> Acquire {
        Acquire {
            holdover: self.clone(),
            scope,
            request: Request::default(),
            wait: self.current_settings().acquire_timeout,
            env: Vec::new(),
            container: None,
        }
    }

    /// Takes a lease on a running container that you manage, by its name or id.
    ///
    /// Commands, files, terminals and holds work as they do in a sandbox, as the container's own
    /// user and from its working directory. Holdover never stops, saves or removes the container.
    /// The release ends the processes that the lease started and no others, and its receipt names
    /// snapshot 0.
    pub fn acquire_container(&self, container: impl Into<String>) -> Acquire {
        Acquire { container: Some(container.into()), ..self.acquire(Scope::new("container")) }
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

    /// Waits for the scope's turn, and deletes its container and all its snapshots.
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
    /// task from [`Sandbox::spawn`] may call it, which ends that task's hold.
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

/// A request for a lease. Await it.
#[must_use = "it does nothing until it is awaited"]
pub struct Acquire {
    holdover: Holdover,
    scope: Scope,
    request: Request,
    wait: Duration,
    env: Vec<(String, String)>,
    container: Option<String>,
}

impl Acquire {
    /// The template of a new scope. A scope that has another is refused.
    pub fn template(mut self, name: impl Into<String>) -> Self {
        self.request.template = Some(name.into());
        self
    }

    /// How long to wait for the scope's turn, instead of `acquire_timeout`. Starting the sandbox
    /// does not count.
    pub fn wait(self, wait: Duration) -> Self {
        Self { wait, ..self }
    }

    /// How long the lease may go unused, instead of `lease_ttl`.
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.request.ttl = Some(ttl.min(LONGEST));
        self
    }

    /// Sets a variable for this lease's commands. Holdover never stores or logs it, and gives it
    /// to no service and no later lease.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    async fn lease(self) -> Result<Lease> {
        let Self { holdover, mut scope, mut request, wait, env, container } = self;
        scope.validate()?;
        holdover.check_open()?;
        if let Some((name, _)) = env.iter().find(|(name, value)| !is_valid_variable(name, value)) {
            return Err(Error::InvalidRequest(format!(
                "the variable {name:.64?} needs a name without `=`, and no NUL bytes"
            )));
        } else if request.template.is_some() {
            holdover.current_settings().choose_template(
                scope.tenant(),
                None,
                request.template.as_deref(),
            )?;
        }
        let mut queue = scope.clone();
        if let Some(name) = container {
            if request.template.is_some() {
                return Err(Error::InvalidRequest(
                    "a container of your own takes no template".into(),
                ));
            }
            let borrowed = holdover
                .with_core(async move |core| core.engine.find_borrowed(&name).await)
                .await?;
            queue = crate::scope::queue_of(&borrowed.name);
            (scope, request.borrowed) = (Scope::new(queue.name()), Some(borrowed));
        }
        let (id, is_borrowed) = (random_id(), request.borrowed.is_some());
        let span = tracing::info_span!("lease", %scope, tenant = scope.tenant(), lease = id);
        let acquire = holdover.instance.registry.acquire(queue, request, wait);
        let (guard, ready) = acquire.instrument(span.clone()).await?;
        let lease = Leased {
            holdover,
            id,
            scope,
            template: ready.template_name,
            terms: ready.template,
            is_borrowed,
            env,
            link: guard.link.clone(),

            tenure: ready.tenure,
            span,
        };
        Ok(Lease {
            sandbox: Sandbox { lease: Arc::new(lease), client: ready.client, via: None },
            guard,
            start: ready.start,
            snapshot: ready.snapshot,
            took_over: ready.took_over,
        })
    }
}

impl IntoFuture for Acquire {
    type Output = Result<Lease>;
    type IntoFuture = BoxFuture<'static, Result<Lease>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.lease())
    }
}

//! The thread that runs one instance's actors, from its start to its close.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use futures_util::future::BoxFuture;
use holdover_actors::{Bounds, Left, Registry};
use object_store::ObjectStore;
use tokio::runtime::{self, Runtime};
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

use crate::engine::{self, Engine};
use crate::instance::tasks::Tasks;
use crate::instance::{Instance, maintenance};
use crate::model::{CloseReport, Error, Result};
use crate::scope::{Core, Sandboxes};
use crate::settings::Settings;
use crate::store::catalog::Catalog;
use crate::store::records::Unpaired;
use crate::support::data_dir;
use crate::support::runtime::{Io, lock};

/// Enough for recursion to the deepest tree that a snapshot may have, in a debug build too.
const STACK: usize = 16 << 20;

/// Blocking work goes to idle threads in rotation. With a longer life, a steady trickle of work
/// would keep every thread that any burst has made.
const SPARE_THREAD_LIFE: Duration = Duration::from_millis(20);

/// What cancelled work gets, past `shutdown_timeout`, to notice and end.
const LAST_MOMENT: Duration = Duration::from_secs(1);

/// How an instance starts.
pub(crate) struct Launch {
    pub settings: Settings,
    pub objects: Option<Arc<dyn ObjectStore>>,
    /// Whether it checks the engine, recovers containers, keeps pools and collects garbage.
    pub in_full: bool,
    pub unpaired: Unpaired,
    pub engine: MakeEngine,
    pub catalog: OpenCatalog,
}

type OpenCatalog = for<'a> fn(&'a Settings, &'a Io) -> BoxFuture<'a, Result<Catalog>>;

type MakeEngine = Box<dyn FnOnce(&Settings, &mut Catalog) -> Arc<dyn Engine> + Send + Sync>;

impl Launch {
    pub fn new(settings: Settings) -> Self {
        let engine: MakeEngine = Box::new(|settings, catalog| {
            engine::configured(settings, catalog.label.clone(), catalog.ownership.clone())
        });
        let catalog: OpenCatalog = |settings, io| {
            Box::pin(async {
                data_dir::prepare(&settings.data_dir)?;
                Catalog::open(settings, io).await
            })
        };
        Self { settings, objects: None, in_full: true, unpaired: Unpaired::Refuse, engine, catalog }
    }
}

#[derive(Clone)]
struct Closed {
    report: CloseReport,
    /// `false` while a task that closed Holdover is still running on its threads.
    thread_is_ending: bool,
}

/// Keeps the instance running. Dropping it closes the instance without waiting.
pub(crate) struct Life {
    pub closing: CancellationToken,
    closed: watch::Receiver<Option<Closed>>,
    thread: Mutex<Option<thread::JoinHandle<()>>>,
}

impl Drop for Life {
    fn drop(&mut self) {
        self.closing.cancel();
    }
}

type Started = Result<(Arc<Instance>, Tasks)>;

impl Life {
    pub async fn begin(launch: Launch) -> Result<(Self, Arc<Instance>, Tasks)> {
        let (closing, (publish, closed), (report, started)) =
            (CancellationToken::new(), watch::channel(None), oneshot::channel());
        let token = closing.clone();
        let thread = thread::Builder::new()
            .name("holdover-actors".into())
            .spawn(move || run(launch, &token, report, &publish));
        let life = Self { closing, closed, thread: Mutex::new(Some(thread.map_err(no_threads)?)) };
        match started.await.unwrap_or_else(|_| Err(crashed())) {
            Ok((instance, tasks)) => Ok((life, instance, tasks)),
            Err(error) => {
                life.join().await;
                Err(error)
            }
        }
    }

    pub async fn close(&self) -> Result<CloseReport> {
        self.closing.cancel();
        let mut watch = self.closed.clone();
        let closed = watch.wait_for(Option::is_some).await.ok().and_then(|closed| closed.clone());
        let Closed { report, thread_is_ending } = closed.ok_or_else(crashed)?;
        if thread_is_ending {
            self.join().await;
        }
        if report.unsaved.is_empty() {
            Ok(report)
        } else {
            Err(Error::NotAllSaved(Box::new(report)))
        }
    }

    /// Waits for the thread, which has reported and is about to end, without blocking.
    async fn join(&self) {
        while lock(&self.thread).as_ref().is_some_and(|thread| !thread.is_finished()) {
            tokio::task::yield_now().await;
        }
        if let Some(Err(_)) = lock(&self.thread).take().map(thread::JoinHandle::join) {
            tracing::error!("Holdover's thread panicked");
        }
    }
}

fn crashed() -> Error {
    Error::Internal("Holdover's thread crashed".into())
}

fn no_threads(error: std::io::Error) -> Error {
    Error::Exhausted(format!(
        "cannot start Holdover's threads: {error}; raise this process's limits"
    ))
}

fn runtimes() -> std::io::Result<(Runtime, Runtime, Runtime)> {
    let threads = |name, most: usize| {
        let count = thread::available_parallelism().map_or(1, usize::from).min(most);
        runtime::Builder::new_multi_thread()
            .worker_threads(count)
            .thread_name(name)
            .thread_stack_size(STACK)
            .max_blocking_threads(2048)
            .thread_keep_alive(SPARE_THREAD_LIFE)
            .enable_all()
            .build()
    };
    // Callers' tasks have their own runtime, so that one that blocks cannot stall a save.
    Ok((
        runtime::Builder::new_current_thread().enable_time().build()?,
        threads("holdover-io", 8)?,
        threads("holdover-task", 4)?,
    ))
}

fn run(
    launch: Launch,
    closing: &CancellationToken,
    started: oneshot::Sender<Started>,
    publish: &watch::Sender<Option<Closed>>,
) {
    let (actors, io_runtime, task_runtime) = match runtimes() {
        Ok(runtimes) => runtimes,
        Err(error) => return drop(started.send(Err(no_threads(error)))),
    };
    let (io, tasks) =
        (Io::new(io_runtime.handle().clone()), Tasks::new(Io::new(task_runtime.handle().clone())));
    let ended = actors.handle().clone();
    let actors = Mutex::new(Some(actors));
    let system = actix::System::with_tokio_rt(move || {
        lock(&actors).take().expect("the factory is called once")
    });
    let mut started = Some(started);
    let outcome = system.block_on(live(launch, io.clone(), &tasks, closing, &mut started));
    drop(system);
    io.close(ended.clone());
    io_runtime.shutdown_timeout(LAST_MOMENT);

    let closers_remain = !tasks.all.is_empty();
    if let (Ok(report), true) = (&outcome, closers_remain) {
        publish.send_replace(Some(Closed { report: report.clone(), thread_is_ending: false }));
        task_runtime.block_on(tasks.all.wait());
    }
    tasks.runtime.close(ended);
    task_runtime.shutdown_timeout(LAST_MOMENT);
    match outcome {
        Ok(report) => drop(publish.send_replace(Some(Closed { report, thread_is_ending: true }))),
        Err(error) => drop(started.map(|started| started.send(Err(error)))),
    }
}

async fn live(
    launch: Launch,
    io: Io,
    tasks: &Tasks,
    closing: &CancellationToken,
    started: &mut Option<oneshot::Sender<Started>>,
) -> Result<CloseReport> {
    let in_full = launch.in_full;
    let core = Arc::new(io.run(Core::open(launch, io.clone())).await?);
    let instance = Arc::new(Instance {
        core: core.clone(),
        registry: Registry::start(Arc::new(Sandboxes(core.clone())), bounds(&core.settings.get())),
        collecting: Mutex::default(),
    });

    let (mut helpers, trail) = (Vec::new(), io.spawn(core.clone().keep_trail_written()));
    let agreeing =
        core.catalog.is_shared().then(|| io.spawn(super::membership::watch(core.clone())));
    if in_full {
        if let Err(error) = io.run(maintenance::recover_at_start(instance.clone())).await {
            close_catalog(&core).await;
            return Err(error);
        }
        helpers.push(io.spawn(maintenance::keep_tidy(instance.clone(), closing.clone())));
        helpers.push(io.spawn(maintenance::watch_for_stranded(instance.clone(), closing.clone())));
        helpers.push(io.spawn(maintenance::keep_current(core.clone(), closing.clone())));
        helpers.push(io.spawn(super::pool::keep_full(core.clone(), closing.clone())));
        helpers.push(io.spawn(super::parked::keep_within_bounds(core.clone(), closing.clone())));
    }
    // If the caller has gone, so has its `Life`, and closing has begun.
    drop(started.take().map(|started| started.send(Ok((instance.clone(), tasks.clone())))));
    closing.cancelled().await;

    let (now, allowed) = (Instant::now(), core.settings.get().shutdown_timeout);
    let deadline = now + allowed;
    let announcer = core.clone();
    let _announcing = io.spawn(async move {
        announcer.catalog.announce_closing().await.inspect_err(
            |error| tracing::warn!(%error, "other replicas do not know that this one is closing"),
        )
    });
    let mut report = CloseReport::default();
    let mut left = instance.registry.close(now + allowed / 2, deadline).await?;
    if !left.is_empty() {
        // Another process may have dealt with a container since this one gave it up.
        let reader = core.clone();
        let read = io.spawn(async move { reader.catalog.containers().await });
        let patience = deadline.duration_since(Instant::now()).clamp(LAST_MOMENT, 10 * LAST_MOMENT);
        match tokio::time::timeout(patience, read).await {
            Ok(Ok(Ok(records))) => left.retain(|(scope, _)| {
                records
                    .iter()
                    .any(|record| record.state.holds_work() && record.scope.as_ref() == Some(scope))
            }),
            unread => {
                let cause = unread.map(|read| read.map(Result::err));
                tracing::warn!(?cause, "could not ask the catalog what has been saved meanwhile")
            }
        }
    }
    for (scope, left) in left {
        match left {
            Left::Unsaved(error) => report.unsaved.push((scope, error)),
            Left::Serving => report.serving.push(scope),
        }
    }
    if timeout_at(deadline + LAST_MOMENT, tasks.cancel_and_join()).await.is_err() {
        tracing::error!("a background task blocks its thread, and could not be cancelled");
    }
    if in_full && core.settings.get().all_templates().any(|(_, it)| it.park_timeout.is_some()) {
        // Closing may have parked more than there is room for.
        let core = core.clone();
        helpers.push(io.spawn(async move { super::parked::prune(&core).await.map(drop) }));
    }
    for helper in helpers {
        // What these leave undone is in the catalog, and the next start does it.
        match timeout_at(deadline, helper).await {
            Ok(Ok(Ok(()))) => {}
            unfinished => tracing::warn!(?unfinished, "cleaning up did not finish"),
        }
    }
    drop((agreeing, trail));
    core.events.close();
    close_catalog(&core).await;
    // This thread has nothing else left to do.
    core.tracer.close();
    Ok(report)
}

pub(crate) fn bounds(settings: &Settings) -> Bounds {
    Bounds {
        sandboxes: settings.max_sandboxes,
        waiters_per_scope: settings.max_waiters_per_scope,
        waiters: settings.max_waiters,
    }
}

async fn close_catalog(core: &Arc<Core>) {
    let closer = core.clone();
    let close = core.io.spawn(async move { closer.close().await });
    if tokio::time::timeout(LAST_MOMENT * 3, close).await.is_err() {
        tracing::warn!("the catalog was still busy when Holdover closed");
    }
}

#[cfg(test)]
mod testing {
    use super::*;

    impl Life {
        /// Runs the instance on the current thread's runtime, and so on its clock.
        pub async fn begin_here(launch: Launch) -> Result<(Self, Arc<Instance>, Tasks)> {
            let (closing, (publish, closed), (report, started)) =
                (CancellationToken::new(), watch::channel(None), oneshot::channel());
            let (token, here) = (closing.clone(), || Io::new(runtime::Handle::current()));
            tokio::task::spawn_local(async move {
                let mut started = Some(report);
                match live(launch, here(), &Tasks::new(here()), &token, &mut started).await {
                    Ok(report) => {
                        drop(publish.send(Some(Closed { report, thread_is_ending: false })))
                    }
                    Err(error) => drop(started.map(|started| started.send(Err(error)))),
                }
            });
            let (instance, tasks) = started.await.unwrap()?;
            Ok((Self { closing, closed, thread: Mutex::default() }, instance, tasks))
        }
    }
}

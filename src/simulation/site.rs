//! One machine, store and catalog, whose faults a test scripts.

use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use holdover_actors::Scope;
use object_store::memory::InMemory;
use tokio::time::{Instant, sleep};

use super::backup::Backup;
use super::stage::folder;
use crate::api::Holdover;
use crate::engine::simulated::{Machine, SimulatedEngine};
use crate::instance::life::{Launch, Life};
use crate::model::Result;
use crate::settings::Settings;
use crate::store::catalog::{Catalog, Owned, Ownership};
use crate::support::faults::{Boundary, Faults, Outcome};
use crate::support::runtime::Io;
use crate::support::tenure::Tenure;
use crate::support::testing;

pub const FIRST: Backup = Backup("first");

/// Holds one call up until the whole catalog has been compared with the store, and fails others.
#[derive(Default)]
pub struct Script {
    pub calls_to_go: AtomicI64,
    pub store_failures_to_go: AtomicI64,
}

#[async_trait::async_trait]
impl Faults for Script {
    async fn delay(&self, _: Boundary) {
        if self.calls_to_go.fetch_sub(1, SeqCst) == 1 {
            sleep(Duration::from_secs(3)).await;
        }
    }

    fn outcome(&self, boundary: Boundary) -> Outcome {
        let fails =
            boundary == Boundary::Store && self.store_failures_to_go.fetch_sub(1, SeqCst) > 0;
        if fails { Outcome::Fails } else { Outcome::Works }
    }
}

#[derive(Default)]
pub struct Guests {
    pub refuse_calls: AtomicBool,
}

#[async_trait::async_trait]
impl Faults for Guests {
    async fn delay(&self, _: Boundary) {}

    fn outcome(&self, boundary: Boundary) -> Outcome {
        let fails = boundary == Boundary::Guest && self.refuse_calls.load(SeqCst);
        if fails { Outcome::Fails } else { Outcome::Works }
    }
}

/// A replica's locks, which are never refused. It does not hear when they have lapsed.
#[derive(Clone)]
pub struct Session(pub Arc<Mutex<Instant>>);

impl Session {
    pub fn new() -> Arc<Self> {
        Arc::new(Self(Arc::new(Mutex::new(Instant::now() + Duration::from_hours(1)))))
    }
}

impl Ownership for Session {
    fn claim<'a>(
        &'a self,
        _: &'a str,
        _: Instant,
    ) -> BoxFuture<'a, Result<Option<Box<dyn Owned>>>> {
        std::future::ready(self.tenure().check().map(|()| Some(Box::new(self.clone()) as _)))
            .boxed()
    }
}

impl Owned for Session {
    fn wanted(&self) -> BoxFuture<'static, ()> {
        std::future::pending().boxed()
    }

    fn tenure(&self) -> Tenure {
        Tenure { until: Some(self.0.clone()) }
    }
}

pub struct Site {
    pub settings: Settings,
    pub catalog: Catalog,
    bucket: Arc<InMemory>,
    pub machine: Arc<Machine>,
    pub script: Arc<Script>,
    pub guests: Arc<Guests>,
    _folder: tempfile::TempDir,
}

impl Site {
    /// Its scope has had one turn that wrote `text`, and then its catalog was backed up as [`FIRST`].
    pub async fn with(text: &'static str) -> Self {
        let folder = folder();
        let settings = Settings { data_dir: folder.path().into(), ..Settings::default() };
        let io = Io::new(tokio::runtime::Handle::current());
        let site = Self {
            catalog: Catalog::open(&settings, &io).await.unwrap(),
            settings,
            bucket: Arc::default(),
            machine: Arc::new(Machine::with_endless_commands(false)),
            script: Arc::default(),
            guests: Arc::default(),
            _folder: folder,
        };
        site.turn(text).await;
        FIRST.take(&site.catalog).await;
        site
    }

    pub async fn start(&self, ownership: Option<Arc<dyn Ownership>>) -> Holdover {
        let mut launch = Launch::new(self.settings.clone());
        let (machine, faults) = (self.machine.clone(), self.guests.clone());
        launch.objects = Some(self.bucket.clone());
        launch.engine = Box::new(move |settings, catalog| {
            ownership.into_iter().for_each(|ownership| catalog.ownership = ownership);
            let (label, timeout) = ("races".into(), settings.engine_timeout);
            testing::STARTING.take();
            Arc::new(SimulatedEngine { machine, label, timeout, faults: Some(faults) })
        });
        testing::STARTING.set(Some(self.script.clone()));
        Holdover::new(Life::begin_here(launch).await.unwrap())
    }

    /// One run of the process, which begins before it compares the whole catalog with the store.
    pub async fn run<T>(&self, work: impl AsyncFnOnce(&Holdover) -> T) -> T {
        let holdover = self.start(None).await;
        sleep(Duration::from_secs(1)).await;
        let done = work(&holdover).await;
        self.script.store_failures_to_go.store(0, SeqCst);
        holdover.close().await.unwrap();
        done
    }

    pub async fn turn(&self, text: &'static str) -> String {
        self.run(async |holdover| turn(holdover, text).await.unwrap()).await
    }
}

pub fn scope() -> Scope {
    Scope::new("a")
}

/// Appends to the scope's one file, and gives all that it has then.
pub async fn turn(holdover: &Holdover, text: &'static str) -> Result<String> {
    let lease = holdover.acquire(scope()).await?;
    lease.append("file", text).await?;
    let content = String::from_utf8_lossy(&lease.read("file").await?).into();
    lease.release().await?;
    holdover.stop(&scope()).await.map(|()| content)
}

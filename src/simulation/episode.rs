//! One episode: starts the processes and the clients, lets the faults happen, and then checks that
//! everything recovers and that nothing is missing or left behind.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use holdover_actors::Scope;
use tokio::sync::{Notify, mpsc};
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use super::Tally;
use super::backup::Backup;
use super::clients::Client;
use super::model::{Model, Stored, Writes, parse};
use super::plan::{Deployment, Fault, Plan};
use super::process::Process;
use super::stage::{folder, simulate};
use super::world::{LABEL, World};
use crate::api::Holdover;
use crate::engine::simulated::SimulatedEngine;
use crate::instance::life::{Launch, Life};
use crate::model::{Error, EventKind, Result};
use crate::settings::Settings;
use crate::store::catalog::{Catalog, is_hidden};
use crate::store::records;
use crate::support::runtime::{Io, lock};
use crate::support::testing;

pub const SCOPES: [&str; 3] = ["a", "b", "c"];
pub const MAX_DEFER: Duration = Duration::from_secs(2);
const CLIENTS: u64 = 3;
const BACKUP: Backup = Backup("past");

const SETTINGS: &str = "
    max_sandboxes = 2
    max_parked = 2
    acquire_timeout = '20s'
    engine_timeout = '6s'
    store_timeout = '6s'
    shutdown_timeout = '20s'
    gc_interval = '30s'
    sandbox.max_defer = '2s'
    sandbox.idle_timeout = '4s'
    sandbox.lease_ttl = '30s'
    sandbox.service_timeout = '20s'
    sandbox.service_save_interval = '5s'
    sandbox.keep_snapshots = 3
    sandbox.keep_within = 0
    sandbox.keep_daily = 0";

/// The place of one process, which is started again whenever it ends.
#[derive(Default)]
struct Slot {
    running: RefCell<Option<(Holdover, Arc<Process>)>>,
    close: Notify,
}

pub struct Episode {
    pub world: Arc<World>,
    pub store_id: String,
    pub models: [RefCell<Model>; 3],
    /// By process and scope: the place in the queue of the last caller that was served.
    pub served: RefCell<HashMap<(String, usize), u64>>,
    settings: Settings,
    /// The operator's own connection, which no fault hits.
    catalog: Catalog,
    slots: Vec<Slot>,
    /// Held while a process starts, and while the catalog is restored from its backup.
    starting: tokio::sync::Mutex<()>,
    numbers: Cell<u64>,
    is_over: Cell<bool>,
}

/// Gives what happened, or a report of the promise that was broken.
pub fn run(plan: Plan) -> std::result::Result<Tally, String> {
    let log = Arc::new(Mutex::new(Vec::new()));
    let folder = folder();
    let episode = async {
        let (world, slow_faults) =
            World::new(plan.clone(), folder.path().join("data"), log.clone());
        let played =
            timeout(Duration::from_secs(4 * 3600), play(world.clone(), slow_faults, folder.path()))
                .await;
        played.expect("something has hung");
        lock(&world.tally).clone()
    };
    simulate(episode).map_err(|panic| {
        let broken = panic
            .downcast_ref::<String>()
            .map(String::as_str)
            .or(panic.downcast_ref::<&str>().copied());
        format!("{}\n{plan}\nBroken: {}", lock(&log).join("\n"), broken.unwrap_or_default())
    })
}

async fn start(
    world: &World,
    settings: Settings,
    process: Option<&Arc<Process>>,
) -> Result<Holdover> {
    let machine = process.map_or(0, |process| process.machine);
    let (label, faults) = (
        if process.is_some() { LABEL } else { "bystander" },
        process.map(|process| process.clone() as _),
    );
    let engine = SimulatedEngine {
        machine: world.machines[machine].clone(),
        label: label.into(),
        timeout: settings.engine_timeout,
        faults: faults.clone(),
    };
    let (mut launch, locks) = (Launch::new(settings), process.cloned());
    launch.objects = world.bucket.clone().filter(|_| process.is_some()).map(|bucket| bucket as _);
    launch.engine = Box::new(move |_, catalog| {
        catalog.replica = format!("machine-{machine}");
        locks.into_iter().for_each(|locks| catalog.ownership = locks);
        testing::STARTING.take();
        Arc::new(engine)
    });
    testing::STARTING.set(faults);
    let started = Life::begin_here(launch).await;
    testing::STARTING.take();
    started.map(Holdover::new)
}

async fn play(world: Arc<World>, slow_faults: mpsc::UnboundedReceiver<Fault>, folder: &Path) {
    let mut settings =
        Settings { data_dir: world.data_dir.clone(), ..Settings::from_toml(SETTINGS).unwrap() };
    // Promise 8: another instance, with a scope of the same name, has a lease open all the while.
    let mut own = Settings {
        data_dir: folder.join("bystander"),
        gc_interval: Duration::ZERO,
        ..settings.clone()
    };
    own.sandbox.lease_ttl = Duration::from_secs(5 * 3600);
    own.engine_timeout = own.sandbox.lease_ttl;
    let bystander = start(&world, own, None).await.unwrap();
    let untouched = bystander.acquire(Scope::new(SCOPES[0])).await.unwrap();
    untouched.write("transcript", "its own").await.unwrap();

    settings.sandbox.pool = Some(world.plan.has_pool.into());
    settings.sandbox.park_timeout = world.plan.parks.then_some(Duration::from_hours(1));
    crate::support::data_dir::prepare(&settings.data_dir).unwrap();
    let catalog =
        Catalog::open(&settings, &Io::new(tokio::runtime::Handle::current())).await.unwrap();
    BACKUP.take(&catalog).await;
    let processes = if world.plan.deployment == Deployment::OneProcess { 1 } else { 2 };
    let episode = Episode {
        store_id: catalog.store_id.clone(),
        slots: (0..processes).map(|_| Slot::default()).collect(),
        models: Default::default(),
        served: Default::default(),
        starting: Default::default(),
        numbers: Cell::new(0),
        is_over: Cell::new(false),
        world: world.clone(),
        settings,
        catalog,
    };
    let story = async {
        episode.any_process(&mut fastrand::Rng::with_seed(0)).await;
        lock(&world.schedule).extend(world.plan.schedule.iter().copied());
        let clients = join_all(
            (0..CLIENTS).map(|number| episode.keep_busy(world.plan.seed * CLIENTS + number)),
        );
        tokio::select! {
            _ = clients => {}
            () = episode.cause_slow_faults(slow_faults) => {}
        }
        episode.calm_down().await;
    };
    tokio::join!(story, join_all((0..processes).map(|slot| episode.keep_running(slot))));
    episode.check_what_is_left().await;
    episode.catalog.close().await;

    assert_eq!(untouched.read("transcript").await.unwrap(), b"its own");
    assert_eq!(untouched.release().await.unwrap().snapshot, 1);
    bystander.close().await.unwrap();
    let wakes = world.machines.iter().map(|machine| machine.wakes.load(SeqCst));
    (0..wakes.sum::<u64>()).for_each(|_| world.count("wakes"));
    world.count("episodes");
}

impl Episode {
    pub fn next_number(&self) -> u64 {
        self.numbers.replace(self.numbers.get() + 1)
    }

    async fn keep_running(&self, number: usize) {
        let (world, slot) = (&self.world, &self.slots[number]);
        while !self.is_over.get() {
            let starting = self.starting.lock().await;
            let process = Process::start(
                world,
                format!("process-{}", self.next_number()),
                number % world.machines.len(),
            );
            lock(&world.processes).push(Arc::downgrade(&process));
            let started = start(world, self.settings.clone(), Some(&process)).await;
            drop(starting);
            world.log(format!(
                "{} starts on machine {}: {:?}",
                process.name,
                process.machine,
                started.as_ref().err()
            ));
            if let Ok(holdover) = started {
                *slot.running.borrow_mut() = Some((holdover.clone(), process.clone()));
                process.dead.run_until_cancelled(self.serve(slot, &holdover, &process)).await;
                slot.running.take();
                spawn_local(async move { holdover.close().await });
            }
            process.crash();
            sleep(Duration::from_millis(300)).await;
        }
    }

    /// Logs a process's events until it is asked to close, and closes it.
    async fn serve(&self, slot: &Slot, holdover: &Holdover, process: &Process) {
        let events = holdover.events().for_each(async |event| {
            let Ok(event) = event else { return };
            self.world.log(format!(
                "  {} {}: {:.200}",
                process.name,
                event.scope.map(|scope| scope.to_string()).unwrap_or_default(),
                format!("{:?}", event.kind)
            ));
            match event.kind {
                EventKind::SaveFailed(Error::Internal(fault))
                | EventKind::StartFailed(Error::Internal(fault)) => panic!("{fault}"),
                EventKind::TookOver => self.world.count("takeovers"),
                EventKind::Rescued { .. } => self.world.count("rescues"),
                EventKind::CaughtUp { .. } => self.world.count("catch-ups"),
                _ => {}
            }
        });
        let close = async {
            slot.close.notified().await;
            self.world.log(format!("{} closes", process.name));
            holdover.close().await
        };
        let ((), closed) = tokio::join!(events, close);
        // Promise 7.
        assert_eq!(process.tasks.load(SeqCst), 0, "a task has outlived the close");
        assert!(
            !self.is_over.get() || closed.is_ok(),
            "with no fault, the close failed: {closed:?}"
        );
        self.world.count("closes");
    }

    pub fn restart(&self, process: &Arc<Process>) {
        let is_its = |slot: &&Slot| {
            slot.running.borrow().as_ref().is_some_and(|(_, running)| Arc::ptr_eq(running, process))
        };
        self.slots.iter().filter(is_its).for_each(|slot| slot.close.notify_waiters());
    }

    async fn any_process(&self, random: &mut fastrand::Rng) -> (Holdover, Arc<Process>) {
        loop {
            let running = self.slots[random.usize(..self.slots.len())].running.borrow().clone();
            match running.filter(|(holdover, process)| {
                holdover.check_open().is_ok() && !process.dead.is_cancelled()
            }) {
                Some(running) => return running,
                None => sleep(Duration::from_millis(100)).await,
            }
        }
    }

    async fn keep_busy(&self, seed: u64) {
        let random = &mut fastrand::Rng::with_seed(seed);
        while !lock(&self.world.schedule).is_empty() {
            let ((holdover, process), index) =
                (self.any_process(random).await, random.usize(..SCOPES.len()));
            Client { episode: self, holdover, process, index, random }.do_something().await;
            let longest = if random.u8(..8) == 0 { 6000 } else { 300 };
            sleep(Duration::from_millis(random.u64(1..longest))).await;
        }
    }

    pub async fn back_up_catalog(&self) {
        BACKUP.take(&self.catalog).await;
        self.world.log("the catalog is backed up".into());
    }

    async fn cause_slow_faults(&self, faults: mpsc::UnboundedReceiver<Fault>) {
        let faults = futures_util::stream::unfold(faults, async |mut faults| {
            Some((faults.recv().await?, faults))
        });
        let cause = async |fault| match fault {
            Fault::StoreSwapped(millis) if self.swap_store(true) => {
                self.world.count_fault(fault, "");
                sleep(Duration::from_millis(millis)).await;
                self.swap_store(false);
            }
            Fault::PackLost => drop(self.lose_pack().await),
            Fault::CatalogGoesBack => self.restore_catalog().await,
            _ => {}
        };
        faults.for_each_concurrent(None, cause).await;
    }

    /// Says whether that changed anything.
    fn swap_store(&self, away: bool) -> bool {
        let [here, there] = ["store", "store-away"].map(|name| self.world.data_dir.join(name));
        if there.exists() == away {
            return false;
        }
        // A write that is under way may still make the folder again.
        while away && std::fs::rename(&here, &there).is_err()
            || !away && std::fs::rename(&there, &here).is_err()
        {
            drop(std::fs::remove_dir_all(&here));
        }
        self.world.log(format!("the store is away: {away}"));
        std::fs::create_dir_all(&here).is_ok()
    }

    /// Only under an open lease, since a save must then follow, and so can mend it.
    async fn lose_pack(&self) -> Option<()> {
        let is_leased = |index: &usize| {
            let latest = &self.models[*index].borrow().latest;
            latest.as_ref().is_some_and(|(lease, _, session)| {
                !session.expired.is_cancelled()
                    && lease.upgrade().is_some_and(|lease| !lease.is_released())
            })
        };
        let index = self.world.pick((0..SCOPES.len()).filter(is_leased).collect())?;
        // The lease may not have noticed yet what has befallen its container.
        let upheavals = self.models[index].borrow().upheavals_before_lease;
        let Stored { space, record } =
            Stored::read(&self.world, &self.store_id, &Scope::new(SCOPES[index])).await.ok()?;
        // With more packs, not every save looks for them all.
        let path = space
            .path(&self.world.pick(record.packs.clone()).filter(|_| record.packs.len() < 24)?.id);
        let bytes = space.store.read(&path).await.ok()??;
        if !is_leased(&index) || self.models[index].borrow().was_forked {
            return None;
        }
        match &self.world.bucket {
            Some(_) => futures_util::FutureExt::now_or_never(space.store.delete(&path))?.ok()?,
            None => {
                std::fs::remove_file(self.world.data_dir.join("store").join(path.as_ref())).ok()?
            }
        }
        self.world.count_fault(Fault::PackLost, &format!("{} {path}", SCOPES[index]));
        let mut model = self.models[index].borrow_mut();
        model.losses += 1;
        model.unmended_since.get_or_insert(upheavals);
        model.lost_packs.push((path, bytes));
        Some(())
    }

    /// As an operator would, from a backup of the store.
    pub async fn return_lost_packs(&self, index: usize) {
        let packs = self.models[index].borrow().lost_packs.clone();
        for (path, bytes) in packs {
            drop(self.world.store().put(&path, bytes).await);
        }
    }

    /// A cluster's catalog fails over under its replicas. A file is restored while nothing runs.
    async fn restore_catalog(&self) {
        let is_cluster = matches!(self.world.plan.deployment, Deployment::Cluster(_));
        let _nothing_starts = if is_cluster { None } else { Some(self.starting.lock().await) };
        if !is_cluster {
            self.world.crash_all(None);
        }
        self.world.upheavals.fetch_add(1, SeqCst);
        self.world.count_fault(Fault::CatalogGoesBack, "");
        BACKUP.restore(&self.catalog).await;
        self.world.machines.iter().for_each(|machine| machine.note_catalog_went_back());
    }

    /// Without faults, every scope must work again, and every process close cleanly.
    async fn calm_down(&self) {
        self.world.log("no more faults".into());
        self.swap_store(false);
        sleep(Duration::from_secs(15)).await;
        let random = &mut fastrand::Rng::with_seed(self.world.plan.seed);
        for (index, name) in SCOPES.into_iter().enumerate() {
            for tries in 0.. {
                let (holdover, process) = self.any_process(random).await;
                let mut client =
                    Client { episode: self, holdover: holdover.clone(), process, index, random };
                let turn =
                    async { client.turn(false).await.and(holdover.stop(&Scope::new(name)).await) };
                let Err(error) = turn.await else { break };
                assert!(tries < 4, "{name} has not recovered: {error}");
            }
        }
        // Long enough for each process to rescue and collect.
        sleep(self.settings.gc_interval * 2).await;
        self.check_deleted_sources(&self.any_process(random).await.0).await;
        self.is_over.set(true);
        self.slots.iter().for_each(|slot| slot.close.notify_one());
    }

    /// After a collection, a deleted scope has only the snapshots on which its forks rest.
    async fn check_deleted_sources(&self, holdover: &Holdover) {
        // A pin that a crash has left lasts on the real clock.
        self.catalog.run_script("DELETE FROM pins".into()).await.unwrap();
        let report = holdover.gc().await.unwrap();
        let (store, mut all) = (self.world.store(), Vec::new());
        for scope_id in records::scope_ids(&store).await.unwrap() {
            all.extend(Stored::at(store.space(&scope_id)).await);
        }
        for Stored { space, record } in all.iter().filter(|it| is_hidden(&it.record.scope())) {
            let sources = all.iter().filter_map(|fork| fork.record.source.as_ref());
            let pinned = Writes::from_iter(
                sources.filter(|it| it.scope_id == space.scope_id).map(|it| it.number),
            );
            let kept = Writes::from_iter(record.snapshots.iter().map(|snapshot| snapshot.number));
            assert!(
                kept == pinned && !kept.is_empty(),
                "{} keeps {kept:?} for {pinned:?}: {report:?}",
                space.scope_id
            );
            self.world.count("deleted sources");
        }
    }

    /// Promises 5 to 7: no acknowledged write is gone without cause, and no container is left without one.
    async fn check_what_is_left(&self) {
        let machines = &self.world.machines;
        let contents = machines
            .iter()
            .flat_map(|machine| machine.all_contents())
            .filter(|content| content != b"its own");
        let elsewhere: Writes = contents.flat_map(|content| parse(&content)).collect();
        for (index, name) in SCOPES.into_iter().enumerate() {
            let stored =
                Stored::read(&self.world, &self.store_id, &Scope::new(name)).await.unwrap();
            let head = stored.writes(stored.record.head).await.unwrap();
            let model = self.models[index].take();
            let mut missing =
                &(&model.acknowledged - &model.check(&head, &model.durable, name)) - &elsewhere;
            for side in stored.record.snapshots.iter().filter(|snapshot| snapshot.is_side()) {
                match stored.writes(side.number).await {
                    Err(Error::Corrupt(_)) if model.losses > 0 => missing.clear(),
                    writes => missing = &missing - &Writes::from_iter(writes.unwrap()),
                }
            }
            assert!(
                missing.is_empty(),
                "{name} has lost the acknowledged writes {missing:?}, though no accident took them"
            );
        }
        // A catalog that has gone back leaves the containers that it does not know to the operator.
        let (recorded, has_gone_back) = (
            self.catalog.all_containers().await.unwrap(),
            lock(&self.world.tally).contains_key("CatalogGoesBack"),
        );
        let left = machines.iter().flat_map(|machine| machine.containers(LABEL));
        let left: Vec<_> = left
            .filter(|(name, _)| {
                !has_gone_back || recorded.iter().any(|record| record.name == *name)
            })
            .collect();
        assert!(left.is_empty(), "these containers are left: {left:?}, of {recorded:?}");
    }
}

//! The machines, the store and the processes of one episode, and the faults that happen to them.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use object_store::memory::InMemory;
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::Tally;
use super::plan::{Deployment, Fault, Plan, Scheduled};
use super::process::{Locks, Process};
use crate::engine::Stop;
use crate::engine::simulated::Machine;
use crate::store::snapshot::Store;
use crate::support::faults::Boundary;
use crate::support::runtime::lock;
use crate::support::testing::STARTING;

/// Marks the containers that faults can hit.
pub const LABEL: &str = "simulated";

pub struct World {
    pub plan: Plan,
    pub data_dir: PathBuf,
    pub bucket: Option<Arc<InMemory>>,
    pub machines: Vec<Arc<Machine>>,
    pub locks: Locks,
    pub processes: Mutex<Vec<Weak<Process>>>,
    /// The faults that are still to come.
    pub schedule: Mutex<VecDeque<Scheduled>>,
    /// How many faults have hit a container or a machine, or moved a scope by force.
    pub upheavals: AtomicU64,
    /// Takes the faults that cannot be made to happen within a call.
    slow_faults: mpsc::UnboundedSender<Fault>,
    random: Mutex<fastrand::Rng>,
    pub began: Instant,
    runtime: tokio::runtime::Handle,
    pub log: Arc<Mutex<Vec<String>>>,
    pub tally: Mutex<Tally>,
}

impl World {
    pub fn new(
        plan: Plan,
        data_dir: PathBuf,
        log: Arc<Mutex<Vec<String>>>,
    ) -> (Arc<Self>, mpsc::UnboundedReceiver<Fault>) {
        let (slow_faults, receiver) = mpsc::unbounded_channel();
        let machines =
            if let Deployment::Cluster(machines) = plan.deployment { machines } else { 1 };
        let world = Self {
            bucket: (!plan.store_is_folder).then(Arc::default),
            machines: (0..machines)
                .map(|_| Arc::new(Machine::with_endless_commands(plan.has_guest_kernels)))
                .collect(),
            random: fastrand::Rng::with_seed(!plan.seed).into(),
            locks: Locks::default(),
            processes: Mutex::default(),
            schedule: Mutex::default(),
            upheavals: 0.into(),
            began: Instant::now(),
            runtime: tokio::runtime::Handle::current(),
            tally: Mutex::default(),
            plan,
            data_dir,
            slow_faults,
            log,
        };
        (Arc::new(world), receiver)
    }

    pub fn log(&self, line: String) {
        let _on_its_clock = self.runtime.enter();
        lock(&self.log).push(format!("{:8.3} {line}", self.began.elapsed().as_secs_f64()));
    }

    pub fn count(&self, what: &str) {
        *lock(&self.tally).entry(what.into()).or_default() += 1;
    }

    pub fn count_fault(&self, fault: Fault, detail: &str) {
        let name = format!("{fault:?}");
        self.log(format!("FAULT {name} {detail}"));
        self.count(name.split(['(', ' ']).next().unwrap());
        self.count("faults");
    }

    pub fn pick<T>(&self, mut all: Vec<T>) -> Option<T> {
        (!all.is_empty()).then(|| all.swap_remove(lock(&self.random).usize(..all.len())))
    }

    /// The store as it really is, wherever a fault has put it.
    pub fn store(&self) -> Arc<Store> {
        let (timeout, away) = (Duration::from_secs(60), self.data_dir.join("store-away"));
        // Or it would share the faults of a process that is starting just now.
        let starting = STARTING.take();
        let store = match &self.bucket {
            Some(bucket) => Store::custom(bucket.clone(), timeout),
            None => Store::local(
                if away.exists() { away } else { self.data_dir.join("store") },
                timeout,
            )
            .unwrap(),
        };
        STARTING.set(starting);
        Arc::new(store)
    }

    pub fn crash_all(&self, machine: Option<usize>) {
        let all = lock(&self.processes).clone();
        let on_it = all
            .iter()
            .filter_map(Weak::upgrade)
            .filter(|process| machine.is_none_or(|machine| machine == process.machine));
        on_it.for_each(|process| process.crash());
    }

    /// Counts a call, and makes the next fault happen if that is due. A hang can happen only where
    /// the caller `can_wait`, and any other fault only where it cannot.
    pub fn fault_for(
        &self,
        process: &Process,
        boundary: Boundary,
        can_wait: bool,
    ) -> Option<Fault> {
        let mut schedule = lock(&self.schedule);
        let Scheduled(gap, _, fault) = schedule.front_mut().filter(|next| next.1 == boundary)?;
        if *gap > 0 || can_wait != matches!(fault, Fault::Hang(_)) {
            *gap = gap.saturating_sub(u32::from(!can_wait));
            return None;
        }
        let fault = *fault;
        schedule.pop_front();
        drop(schedule);
        let detail = self.cause(fault, process)?;
        self.count_fault(
            fault,
            &format!("at a call of {} to the {boundary:?} {detail}", process.name),
        );
        Some(fault)
    }

    /// `None` if there is nothing for it to happen to, or if it happens later.
    fn cause(&self, fault: Fault, process: &Process) -> Option<String> {
        let machine = &self.machines[process.machine];
        let container = || {
            self.pick(
                machine
                    .containers(LABEL)
                    .into_iter()
                    .filter_map(|(name, has_run)| has_run.then_some(name))
                    .collect(),
            )
        };
        let mut name = String::new();
        match fault {
            Fault::Error | Fault::LostAnswer | Fault::Hang(_) => return Some(name),
            Fault::StoreSwapped(_) | Fault::PackLost | Fault::CatalogGoesBack => {
                return self.slow_faults.send(fault).ok().and(None);
            }
            Fault::Crash => {
                process.crash();
                return Some(name);
            }
            Fault::TakeOver { outage, is_paused } => {
                process.lose_touch(Duration::from_millis(outage), is_paused).then_some(())?
            }
            Fault::PowerCut => {
                self.crash_all(Some(process.machine));
                machine.cut_power(LABEL, &mut lock(&self.random));
            }
            Fault::ContainerVanishes => {
                name = container()?;
                machine.destroy(&name);
            }
            Fault::ContainerDies | Fault::ContainerRestarts | Fault::FreshRoot { .. } => {
                name = container()?;
                machine.stop(&name, Stop::Killed).ok()?;
                if let Fault::FreshRoot { .. } = fault {
                    machine.doom_root(&name);
                }
                if let Fault::ContainerRestarts | Fault::FreshRoot { at_once: true } = fault {
                    machine.start(&name).ok()?;
                }
            }
        }
        self.upheavals.fetch_add(1, SeqCst);
        Some(name)
    }
}

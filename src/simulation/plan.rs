//! What a seed decides: the deployment, and the schedule of faults.

use std::fmt;

use crate::support::faults::Boundary;

const FAULTS_PER_EPISODE: usize = 100;

pub const KINDS: [&str; 13] = [
    "Error",
    "LostAnswer",
    "Hang",
    "Crash",
    "ContainerDies",
    "ContainerRestarts",
    "ContainerVanishes",
    "FreshRoot",
    "PowerCut",
    "StoreSwapped",
    "PackLost",
    "CatalogGoesBack",
    "TakeOver",
];

/// Times are in milliseconds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    Error,
    LostAnswer,
    Hang(u64),
    /// Of the process that makes the call.
    Crash,
    ContainerDies,
    /// Somebody else restarts it.
    ContainerRestarts,
    ContainerVanishes,
    /// It dies, and comes back with a new root: at once, or when Holdover starts it.
    FreshRoot {
        at_once: bool,
    },
    PowerCut,
    /// The store's folder is an empty one for so long, as when its disk is unmounted.
    StoreSwapped(u64),
    PackLost,
    CatalogGoesBack,
    /// The process cannot renew its locks for so long, and so loses its scopes to the other.
    TakeOver {
        outage: u64,
        is_paused: bool,
    },
}

/// A fault, and how many calls across a boundary come between it and the one before.
#[derive(Debug, Clone, Copy)]
pub struct Scheduled(pub u32, pub Boundary, pub Fault);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Deployment {
    OneProcess,
    /// Two processes on one data directory.
    SharedDirectory,
    /// Two replicas whose ownership can lapse, on this many machines.
    Cluster(usize),
}

#[derive(Debug, Clone)]
pub struct Plan {
    pub seed: u64,
    pub deployment: Deployment,
    /// Or else it is a bucket.
    pub store_is_folder: bool,
    pub has_guest_kernels: bool,
    pub has_pool: bool,
    pub parks: bool,
    pub schedule: Vec<Scheduled>,
}

impl Plan {
    pub fn draw(seed: u64) -> Self {
        use Boundary::*;
        use Deployment::*;
        let mut random = fastrand::Rng::with_seed(seed);
        let deployment = random
            .choice([OneProcess, OneProcess, SharedDirectory, Cluster(1), Cluster(2)])
            .unwrap();
        let (store_is_folder, has_guest_kernels, has_pool) =
            (random.bool(), random.u8(..6) == 0, random.u8(..4) == 0);
        let mut schedule = Vec::new();
        // Each episode leaves some kinds out, so that the others meet more often.
        let left_out = random.u16(..) & random.u16(..) & !1;
        while schedule.len() < FAULTS_PER_EPISODE {
            let kinds = [
                (10, Fault::Error),
                (10, Fault::LostAnswer),
                (6, Fault::Hang(random.u64(1..9000))),
                (2, Fault::Crash),
                (3, Fault::ContainerDies),
                (2, Fault::ContainerRestarts),
                (2, Fault::ContainerVanishes),
                (3, Fault::FreshRoot { at_once: random.bool() }),
                (1, Fault::PowerCut),
                (if store_is_folder { 2 } else { 0 }, Fault::StoreSwapped(random.u64(1..5000))),
                (2, Fault::PackLost),
                (2, Fault::CatalogGoesBack),
                (
                    if let Cluster(_) = deployment { 3 } else { 0 },
                    Fault::TakeOver { outage: random.u64(3500..12000), is_paused: random.bool() },
                ),
            ];
            let kind = random.usize(..kinds.len());
            if random.u8(..10) < kinds[kind].0 && left_out & 1 << kind == 0 {
                let (boundary, calls_per_turn) =
                    random.choice([(Catalog, 24), (Store, 8), (Engine, 3), (Guest, 10)]).unwrap();
                // Some come in bursts, so that they hit the recovery from the one before.
                let gap = if random.bool() {
                    random.u32(..=calls_per_turn / 3)
                } else {
                    random.u32(..2 * calls_per_turn)
                };
                schedule.push(Scheduled(gap, boundary, kinds[kind].1));
            }
        }
        let parks = random.u8(..3) > 0;
        Self { seed, deployment, store_is_folder, has_guest_kernels, has_pool, parks, schedule }
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            seed,
            deployment,
            store_is_folder,
            has_guest_kernels,
            has_pool,
            parks,
            schedule,
        } = self;
        write!(
            formatter,
            "SIMULATION_SEED={seed}: {deployment:?}, folder {store_is_folder}, guest kernels {has_guest_kernels}, pool {has_pool}, parking {parks}\nSchedule:"
        )?;
        schedule.iter().try_for_each(|Scheduled(gap, boundary, fault)| {
            write!(formatter, " +{gap} {boundary:?} {fault:?};")
        })
    }
}

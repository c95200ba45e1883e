//! Runs the real actors, scopes, catalog and store against simulated engines, on simulated time,
//! while faults are injected, and checks the promises of docs/reliability.md after each step.
//!
//! A seed gives one episode: a [`Plan`] of processes, machines and faults. `SIMULATION_FAULTS` says how
//! many faults to inject in all, and `SIMULATION_FIRST_SEED` where to begin. `SIMULATION_SEED` replays
//! one episode, again and again, since threads may interleave differently each time.

mod backup;
mod clients;
mod episode;
mod model;
mod plan;
mod process;
mod races;
mod rights;
mod site;
mod stage;
mod world;

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Instant;

use crate::support::runtime::lock;
use plan::Plan;

const FAULTS: u64 = 10_000;

/// A long run goes on after a failure, so that it shows each rare one.
const MAX_FAILURES: usize = 10;

fn variable(name: &str) -> Option<u64> {
    std::env::var(name)
        .ok()
        .map(|value| value.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

/// How often each kind of fault was injected, and each kind of check made.
type Tally = BTreeMap<String, u64>;

#[test]
fn the_promises_hold_under_faults() {
    let (wanted, replayed) =
        (variable("SIMULATION_FAULTS").unwrap_or(FAULTS), variable("SIMULATION_SEED"));
    let (seeds, began) =
        (AtomicU64::new(variable("SIMULATION_FIRST_SEED").unwrap_or(1)), Instant::now());
    let (total, failures) = (Mutex::new(Tally::new()), Mutex::new(Vec::new()));
    let injected = || lock(&total).get("faults").copied().unwrap_or(0);
    let work = || {
        while injected() < wanted && lock(&failures).len() < MAX_FAILURES {
            let seed = replayed.unwrap_or_else(|| seeds.fetch_add(1, SeqCst));
            match episode::run(Plan::draw(seed)) {
                Ok(tally) => tally
                    .into_iter()
                    .for_each(|(name, count)| *lock(&total).entry(name).or_default() += count),
                Err(report) => {
                    lock(&failures).push(seed);
                    eprintln!("{report}");
                }
            }
        }
    };
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(8);
    std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
    let total = total.into_inner().unwrap();
    println!("In {:.0?}: {total:#?}", began.elapsed());
    let failures = failures.into_inner().unwrap();
    assert!(failures.is_empty(), "the seeds {failures:?} broke promises; their stories are above");
    if replayed.is_none() && wanted >= FAULTS {
        // A run in which nothing gets done would break no promise either.
        assert!(
            total["receipts"] > wanted / 10
                && ["wakes", "rollbacks in place", "forks", "deleted sources"]
                    .iter()
                    .all(|it| total.contains_key(*it))
                && plan::KINDS.iter().all(|kind| total.contains_key(*kind))
        );
    }
}

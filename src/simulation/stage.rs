//! Where a simulation runs: one thread on simulated time, and a folder in memory.

use std::panic::{AssertUnwindSafe, catch_unwind};

use tempfile::TempDir;
use tokio::task::LocalSet;

use crate::support::testing;

/// Syncing to a real disk would take most of the time.
pub fn folder() -> TempDir {
    tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap()
}

/// Gives the result, or the panic.
pub fn simulate<T>(work: impl Future<Output = T>) -> std::thread::Result<T> {
    let (runtime, local) = (testing::runtime(), LocalSet::new());
    let outcome = catch_unwind(AssertUnwindSafe(|| local.block_on(&runtime, work)));
    testing::release_clock();
    let _in_runtime = runtime.enter();
    drop(local);
    outcome
}

//! Keeps a new container's process ids away from those in its files.
//!
//! A daemon's pid file outlives its container. Every container counts from 1, so that id would most
//! likely belong to the guest or to the daemon's own shell, and the daemon would think that it was
//! running already. A sandbox may not set the counter, so the guest runs it on by a random amount.

use std::hash::{BuildHasher, RandomState};
use std::sync::Once;
use std::time::{Duration, Instant};

use crate::program::{borrowed, sys};

/// Each takes about ten microseconds.
const SKIPPED: std::ops::Range<u64> = 256..256 + 4096;

/// For runtimes on which it takes far longer.
const TIME_LIMIT: Duration = Duration::from_millis(500);

/// Advances the counter, once. The guest begins this at its start, and the first command waits.
pub fn skip_used_ids() {
    static DONE: Once = Once::new();
    if borrowed::is_borrowed() {
        return;
    }
    DONE.call_once(|| {
        let random = RandomState::new().hash_one("ids") % (SKIPPED.end - SKIPPED.start);
        let began = Instant::now();
        let mut in_time = (0..SKIPPED.start + random).take_while(|_| began.elapsed() < TIME_LIMIT);
        if let Err(error) = in_time.try_for_each(|_| sys::skip_process_id()) {
            crate::program::warn(format_args!("skipping process ids: {error}"));
        }
    });
}

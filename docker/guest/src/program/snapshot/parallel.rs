//! Shares out a recursive job among a few threads, and manages with one if no more can be had.

use std::sync::atomic::{AtomicIsize, Ordering::SeqCst};
use std::thread;

use crate::program::DEEP_STACK;
use crate::program::fault::Result;

const MAX_THREADS: usize = 4;

/// The least work, in directory entries, for which a new thread is worth its cost.
const WORTH_A_THREAD: usize = 192;

pub struct Helpers {
    idle: AtomicIsize,
}

impl Helpers {
    pub fn new() -> Self {
        let threads = thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
        Self { idle: AtomicIsize::new(threads as isize - 1) }
    }

    /// Applies `work` to each item, in order. `weight` guesses how much work an item is.
    pub fn map<T: Sync, R: Send>(
        &self,
        mut items: &[T],
        weight: &(impl Fn(&T) -> usize + Sync),
        work: &(impl Fn(&T) -> Result<Option<R>> + Sync),
    ) -> Result<Vec<R>> {
        let mut results = Vec::with_capacity(items.len());
        let mut left: usize = items.iter().map(weight).sum();
        while let Some((item, rest)) = items.split_first() {
            if !rest.is_empty() && left >= 2 * WORTH_A_THREAD && self.take_idle() {
                let mut first_half = 0;
                let middle = items.iter().position(|item| {
                    first_half += weight(item);
                    first_half * 2 >= left
                });
                let (ours, theirs) =
                    items.split_at(middle.map_or(1, |middle| middle + 1).min(items.len() - 1));
                results.extend(self.split(ours, theirs, weight, work)?);
                break;
            }
            results.extend(work(item)?);
            left -= weight(item);
            items = rest;
        }
        Ok(results)
    }

    fn take_idle(&self) -> bool {
        self.idle.fetch_update(SeqCst, SeqCst, |idle| (idle > 0).then_some(idle - 1)).is_ok()
    }

    fn split<T: Sync, R: Send>(
        &self,
        ours: &[T],
        theirs: &[T],
        weight: &(impl Fn(&T) -> usize + Sync),
        work: &(impl Fn(&T) -> Result<Option<R>> + Sync),
    ) -> Result<Vec<R>> {
        // Whichever half ends first frees a processor. The other carries on as the caller.
        let unfinished = AtomicIsize::new(2);
        let half = |items| {
            let results = self.map(items, weight, work);
            if unfinished.fetch_sub(1, SeqCst) == 2 {
                self.idle.fetch_add(1, SeqCst);
            }
            results
        };
        thread::scope(|scope| {
            let (first, second) = match thread::Builder::new()
                .stack_size(DEEP_STACK)
                .spawn_scoped(scope, || half(theirs))
            {
                Ok(helper) => (
                    half(ours),
                    helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
                ),
                // The sandbox is out of processes. Its slot is not freed, so this is tried once.
                Err(_) => (self.map(ours, weight, work), self.map(theirs, weight, work)),
            };
            let mut results = first?;
            results.extend(second?);
            Ok(results)
        })
    }
}

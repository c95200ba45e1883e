//! Gathers the audit trail's entries, and writes them in batches, so that no command waits for the disk.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, UNIX_EPOCH};

use tokio::sync::Notify;

use super::Core;
use crate::model::{CommandRecord, Result};
use crate::support::runtime::lock;

const DELAY: Duration = Duration::from_millis(250);
/// With this many unwritten, a command does not begin until they are written.
const MAX_PENDING: usize = 4096;

#[derive(Default)]
pub struct Trail {
    /// By their ids, each with its scope's.
    pending: Mutex<BTreeMap<u64, (String, CommandRecord)>>,
    latest_id: AtomicU64,
    is_due: Notify,
    /// Keeps an entry's beginning from being written over its end.
    writing: tokio::sync::Mutex<()>,
}

impl Trail {
    pub fn next_id(&self) -> u64 {
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
        self.latest_id.fetch_max(now, SeqCst);
        self.latest_id.fetch_add(1, SeqCst)
    }

    pub fn put(&self, scope_id: &str, record: CommandRecord) {
        lock(&self.pending).insert(record.id, (scope_id.to_owned(), record));
        self.is_due.notify_one();
    }

    pub fn is_full(&self) -> bool {
        lock(&self.pending).len() >= MAX_PENDING
    }
}

impl Core {
    pub async fn write_trail(&self) -> Result<()> {
        let _one_at_a_time = self.trail.writing.lock().await;
        // They stay pending until they are written, in case this fails or is dropped.
        let entries = Vec::from_iter(lock(&self.trail.pending).values().cloned());
        if !entries.is_empty() {
            self.catalog.record_commands(&entries).await?;
            let mut pending = lock(&self.trail.pending);
            for entry in &entries {
                if pending.get(&entry.1.id) == Some(entry) {
                    pending.remove(&entry.1.id);
                }
            }
        }
        Ok(())
    }

    pub async fn keep_trail_written(self: Arc<Self>) {
        loop {
            self.trail.is_due.notified().await;
            tokio::time::sleep(DELAY).await;
            if let Err(error) = self.write_trail().await {
                self.metrics.failed("audit", &error);
                tracing::warn!(%error, "the audit trail could not be written, and will be tried again");
                tokio::time::sleep(20 * DELAY).await;
                self.trail.is_due.notify_one();
            }
        }
    }
}

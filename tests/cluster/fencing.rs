//! A replica that is out of touch runs nothing.

use std::path::{Path, PathBuf};

use holdover::{EventKind, Lifetime};
use serde_json::json;

use crate::services::Cluster;
use crate::support::*;

/// Writes its name to the mount for as long as it runs, and once more when it is told to end.
const WRITER: &str = "me=$(cat /proc/sys/kernel/random/uuid); trap 'echo $me >> /shared/log; exit' TERM; while :; do echo $me >> /shared/log; sleep 0.02; done";

/// A file in a folder that every replica's sandboxes mount.
struct SharedLog {
    folder: tempfile::TempDir,
}

impl SharedLog {
    fn new() -> Self {
        let log = Self { folder: tempfile::tempdir().unwrap() };
        std::fs::write(log.path(), "").unwrap();
        log
    }

    fn path(&self) -> PathBuf {
        self.folder.path().join("log")
    }

    fn settings(&self) -> String {
        let from: &Path = self.folder.path();
        format!(
            "ownership_ttl = '6s'\nsandbox.mounts = [{{ from = {from:?}, to = '/shared', writable = true }}]"
        )
    }

    fn lines(&self) -> Vec<String> {
        std::fs::read_to_string(self.path()).unwrap().lines().map(String::from).collect()
    }

    async fn until_writers(&self, count: usize) -> Vec<String> {
        let writers = || self.lines().into_iter().collect::<std::collections::BTreeSet<_>>();
        until("they all write", async || writers().len() >= count).await;
        writers().into_iter().collect()
    }

    async fn until_it_grows(&self) {
        let before = self.lines().len();
        until("the log grows", async || self.lines().len() > before + 20).await;
    }

    #[track_caller]
    fn assert_silent_since(&self, line: usize, writers: &[String]) {
        let late = self.lines().split_off(line).into_iter().filter(|line| writers.contains(line));
        assert_eq!(late.count(), 0, "the former owner's processes wrote during the new one's turn");
    }
}

#[tokio::test]
async fn a_replica_that_is_cut_off_is_frozen_until_it_is_back_and_for_good_once_it_is_replaced() {
    let (cluster, log) = (Cluster::new().await, SharedLog::new());
    let (one, wire) = cluster.replica_on_a_wire(&log.settings()).await;
    let two = cluster.replica(&log.settings()).await;
    let (first, second) = (one.start().await, two.start().await);
    let (mut events, lease) = (first.events(), acquire(&first, "a").await);
    lease.start_process("writer", WRITER, Lifetime::Workspace).await.unwrap();
    lease.checkpoint().await.unwrap();
    lease.write("unsaved", "work").await.unwrap();
    let command = lease.stream(WRITER).await.unwrap();
    let old = log.until_writers(2).await;
    let container = container_of(&first, "a").await;

    wire.set(Weather::Silent);
    until("both are frozen", async || {
        let processes = docker(&["top", &container, "-o", "pid,stat,comm"]).await;
        let shells: Vec<_> = processes.lines().filter(|line| line.ends_with("sh")).collect();
        shells.len() >= 2 && shells.iter().all(|line| line.contains(" T"))
    })
    .await;
    wire.set(Weather::Fine);
    log.until_it_grows().await;
    until("it goes on", async || lease.exec("true").await.is_ok()).await;

    wire.set(Weather::Silent);
    let taken = acquire(&second, "a").await;
    let takeover = log.lines().len();
    log.until_writers(3).await;
    log.until_it_grows().await;
    wire.set(Weather::Fine);
    drop(command);
    next_event(&mut events, |kind| matches!(kind, EventKind::Rescued { .. }).then_some(())).await;
    log.assert_silent_since(takeover, &old);

    drop((lease, taken));
    second.close().await.unwrap();
    one.close(first).await;
}

#[tokio::test]
async fn the_services_of_a_replica_that_is_paused_or_dead_are_frozen() {
    for fate in ["STOP", "KILL"] {
        let (cluster, log) = (Cluster::new().await, SharedLog::new());
        let (one, two) =
            (cluster.replica(&log.settings()).await, cluster.replica(&log.settings()).await);
        let doomed = Server::start(&one).await;
        let lease = doomed.acquire("a").await;
        let service = json!({"name": "writer", "command": WRITER, "lifetime": "workspace"});
        doomed.post(&format!("{lease}/processes"), service).await.expect(201);
        doomed.release(&lease).await;
        let old = log.until_writers(1).await;

        let survivor = two.start().await;
        signal(&doomed.process, fate).await;
        let taken = acquire(&survivor, "a").await;
        let takeover = log.lines().len();
        log.until_writers(2).await;
        log.until_it_grows().await;
        log.assert_silent_since(takeover, &old);
        drop(taken);
        survivor.close().await.unwrap();
    }
}

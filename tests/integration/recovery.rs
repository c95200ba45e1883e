//! Crashes of Holdover itself.

use std::path::Path;

use holdover::{Holdover, Settings, SnapshotRef, WriteOptions};
use holdover_guest::protocol::{FileRequest, Input, Request, ToGuest, ToHost, frame};
use serde_json::json;

use crate::support::*;

/// A connection to a guest that claims a later epoch than any owner has, and stays open.
struct Intruder(std::process::Child);

impl Intruder {
    fn connect(container: &str, then: &[u8]) -> Self {
        let mut connection = docker::connect(container, i64::MAX, then);
        assert!(matches!(docker::first_answer(&mut connection), ToHost::Welcome { .. }));
        Self(connection)
    }
}

impl Drop for Intruder {
    fn drop(&mut self) {
        drop(self.0.kill().and(self.0.wait()));
    }
}

/// Starts a server, writes a file, and kills the server in mid-turn. Gives the lease's path.
async fn crash_in_mid_turn(rig: &Rig) -> String {
    let server = Server::start(rig).await;
    let lease = server.acquire("a").await;
    server
        .sh(&lease, "echo unsaved > file; head -c 20000000 /dev/urandom > large; sleep 600 &")
        .await;
    server.kill().await;
    lease
}

#[tokio::test]
async fn a_restart_saves_its_own_crashed_turn_and_leaves_another_stores_alone() {
    let (rig, bystanders_rig) = (Rig::new("").await, Rig::new("").await);
    let bystander = bystanders_rig.start().await;
    let untouched = acquire(&bystander, "a").await;
    sh(&untouched, "echo theirs > file; sleep 600 &").await;
    let old_lease = crash_in_mid_turn(&rig).await;

    let server = Server::start(&rig).await;
    server.until_status("a", "snapshot", 1).await;
    assert_eq!(
        server.get("/v1/scopes/a/snapshots/1/files?path=file").await.expect(200),
        "unsaved\n"
    );
    server
        .post(&format!("{old_lease}/exec"), json!({"command": "true"}))
        .await
        .refused(410, "lease_ended");
    assert_eq!(server.sh("/v1/scopes/a", "pidof sleep || echo none").await, "none");
    server.stop(&rig).await;
    assert_eq!(sh(&untouched, "pidof sleep > /dev/null; cat file").await, "theirs");
    drop(untouched);
    bystanders_rig.close(bystander).await;
}

#[tokio::test]
async fn a_container_that_a_reboot_stopped_is_saved_while_other_scopes_are_served() {
    let rig = Rig::new("").await;
    crash_in_mid_turn(&rig).await;
    let container = rig.containers().await.remove(0);
    docker(&["stop", &container]).await;
    assert_eq!(
        docker(&["inspect", "-f", "{{.State.ExitCode}}", &container]).await,
        "0",
        "the guest obeys the engine's SIGTERM"
    );

    let store = FaultyStore::at(&rig.path("data/store"));
    store.gate(&[Op::Put]);
    let holdover = Holdover::builder(rig.settings())
        .store(std::sync::Arc::new(store.clone()))
        .start()
        .await
        .unwrap();
    store.until_gated().await;
    let recovered = tokio::spawn(holdover.acquire(scope("a")).into_future());
    let other = acquire(&holdover, "other").await;
    assert!(!recovered.is_finished());
    store.heal();
    let lease = recovered.await.unwrap().unwrap();
    assert_eq!(
        (lease.snapshot(), lease.unsaved(), sh(&lease, "cat file").await.as_str()),
        (Some(1), false, "unsaved")
    );
    drop((lease, other));
    rig.close(holdover).await;
}

#[tokio::test]
async fn the_next_owner_gets_past_half_a_frame() {
    let rig = Rig::new("").await;
    crash_in_mid_turn(&rig).await;
    let container = rig.containers().await.remove(0);
    let started = docker(&["inspect", "-f", "{{.State.StartedAt}}", &container]).await;
    let long =
        frame::encode(&ToGuest::Input { call: 1, input: Input::Data { bytes: vec![1; 900_000] } });
    let _halfway = Intruder::connect(&container, &long.unwrap()[..1000]);

    let holdover = rig.start().await;
    assert_eq!(turn(&holdover, "a", "cat file").await, "unsaved");
    assert_eq!(
        docker(&["inspect", "-f", "{{.State.StartedAt}}", &container]).await,
        started,
        "it took no restart"
    );
    rig.close(holdover).await;
}

#[tokio::test]
async fn the_next_owner_gets_past_a_connection_that_never_reads() {
    let mut rig = Rig::new("").await;
    crash_in_mid_turn(&rig).await;
    let read = FileRequest::Read { path: "large".into(), offset: 0, length: None };
    let request = Request::File { request: read, ephemeral: false, user: None };
    let reads = (1..9)
        .map(|call| frame::encode(&ToGuest::Open { call, request: request.clone() }).unwrap());
    let deaf = Intruder::connect(&rig.containers().await[0], &reads.collect::<Vec<_>>().concat());
    rig.configure("engine_timeout = '8s'");
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    assert_eq!(
        (lease.unsaved(), sh(&lease, "cat file; wc -c < large").await.as_str()),
        (false, "unsaved\n20000000"),
        "{:?}",
        holdover.status(&scope("a")).await
    );
    assert_eq!(sh(&lease, "pidof sleep || echo none; echo more >> file").await, "none");
    lease.release().await.unwrap();
    assert_eq!(turn(&holdover, "a", "cat file").await, "unsaved\nmore");
    drop(deaf);
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_container_that_was_only_half_restored_is_never_saved() {
    let mut rig = Rig::new("").await;
    rig.cli(&["run", "a", "--", "sh", "-c", "echo whole > file"]).await;
    let proxy = rig.behind_proxy();
    proxy.stall("/exec");
    let mut run = rig.command(&["run", "a", "--", "true"]).spawn().unwrap();
    proxy.until_stalled().await;
    run.kill().await.unwrap();
    proxy.heal();
    assert_eq!(rig.containers().await.len(), 1);
    assert_eq!(rig.cli(&["run", "a", "--", "cat", "file"]).await, "whole\n");
    rig.assert_nothing_left().await;
}

/// Opens a copy of the data directory, as a crash at this moment would leave it, and gives the
/// number of its head. Every snapshot in it must be whole, before and after collection.
async fn head_after_a_crash_now(data: &Path, seed_of_head: impl Fn(u64) -> u64) -> u64 {
    let copy = tempfile::tempdir().unwrap();
    assert!(
        tokio::process::Command::new("cp")
            .arg("-a")
            .arg(data.join("."))
            .arg(copy.path())
            .status()
            .await
            .unwrap()
            .success()
    );
    let settings = Settings::from_toml(&format!(
        "data_dir = {:?}\ndocker_host = 'unix:///nonexistent'\nsandbox.keep_snapshots = 1\nsandbox.keep_within = 0\nsandbox.keep_daily = 0",
        copy.path()
    ))
    .unwrap();
    let holdover = Holdover::builder(settings).on_demand().start().await.unwrap();
    let head = holdover.snapshots(&scope("a")).await.unwrap()[0].number;
    for _ in 0..2 {
        let content =
            holdover.read_snapshot(&scope("a"), SnapshotRef::Latest, "file").await.unwrap();
        assert_eq!(hash(content).await, hash(noise(seed_of_head(head), 20 << 20)).await);
        let report = holdover.verify(None).await.unwrap();
        assert!(
            report.damaged.is_empty() && report.skipped.is_empty() && report.snapshots > 0,
            "{report:?}"
        );
        holdover.gc().await.unwrap();
    }
    drop(holdover.close().await);
    head
}

/// Lets `work` take one step in the store at a time, and gives the head after a crash at each.
async fn crash_at_each_step(rig: &Rig, store: &FaultyStore, work: impl Future) -> Vec<u64> {
    store.gate(&[Op::Put, Op::AfterPut, Op::Delete]);
    let (mut work, mut heads) = (std::pin::pin!(work), Vec::new());
    loop {
        let ended = tokio::select! {
            _ = &mut work => true,
            () = store.until_gated() => false,
        };
        heads.push(head_after_a_crash_now(&rig.path("data"), |head| head).await);
        if ended {
            store.heal();
            return heads;
        }
        store.let_one_pass();
    }
}

#[tokio::test]
async fn a_crash_at_any_step_of_a_save_or_a_compaction_leaves_the_head_whole() {
    let rig = Rig::new("sandbox.keep_snapshots = 1").await;
    let (holdover, store) = rig.start_with_faulty_store().await;
    let write = async |seed| {
        let lease = acquire(&holdover, "a").await;
        lease.write_stream("file", noise(seed, 20 << 20), WriteOptions::default()).await.unwrap();
        // It keeps a little of the first pack in use, which compaction must then move.
        sh(&lease, "[ -e constant ] || echo constant > constant").await;
        lease
    };
    write(1).await.release().await.unwrap();
    let lease = write(2).await;
    let heads = crash_at_each_step(&rig, &store, async { lease.release().await.unwrap() }).await;
    assert_eq!(
        heads,
        [1, 1, 1, 1, 1, 1, 2, 2, 2],
        "before and after each of three packs, the commit, and before and after its record"
    );

    let heads = crash_at_each_step(&rig, &store, async { holdover.gc().await.unwrap() }).await;
    assert_eq!(
        heads, [2; 17],
        "two dead packs go, a new one is written, and the sparse one goes, each after a record"
    );
    holdover.stop(&scope("a")).await.unwrap();
    assert_eq!(turn(&holdover, "a", "cat constant").await, "constant");
    rig.close(holdover).await;
}

#[tokio::test]
async fn data_of_a_newer_format_is_refused_untouched() {
    let rig = Rig::new("").await;
    std::fs::write(rig.path("data/store/format"), "99\n").unwrap();
    assert_eq!(code(Holdover::start(rig.settings()).await), "newer_format");
    std::fs::write(rig.path("data/store/format"), "1\n").unwrap();

    let catalog = rig.path("data/catalog.db");
    run_sql(&rig, "UPDATE meta SET value = '99' WHERE key = 'format'".into()).await;
    let before = std::fs::read(&catalog).unwrap();
    assert_eq!(code(Holdover::start(rig.settings()).await), "newer_format");
    assert!(std::fs::read(&catalog).unwrap() == before);
}

#[tokio::test]
async fn connecting_again_ends_no_service_and_killing_the_connector_ends_no_call() {
    let mut rig = Rig::new("").await;
    let proxy = rig.behind_proxy();
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    // An engine closes the streams of a process within two seconds of its end.
    let outlives =
        "kill -9 -1; (true &); sleep 3; echo alive $(ps -o stat,comm | grep -c '^Z.* sh')";
    assert_eq!(sh(&lease, outlives).await, "alive 0");

    let service = lease.start_process("web", "exec sleep 600", holdover::Lifetime::Workspace).await;
    let pid = service.unwrap().pid.to_string();
    proxy.cut();
    until("it has connected again", async || lease.exec("true").await.is_ok()).await;
    assert_eq!(sh(&lease, "pidof sleep").await, pid);
    assert_eq!(sh(&lease, "ps -o args | grep -c 'guest [c]onnect'").await, "1");
    lease.process("web").stop().await.unwrap();
    drop(lease);
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_command_cannot_connect_to_its_own_guest() {
    let rig = Rig::new("").await;
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    let hello = ToGuest::Hello { version: holdover_guest::protocol::VERSION, epoch: i64::MAX };
    lease.write("hello", frame::encode(&hello).unwrap()).await.unwrap();
    let attempt =
        "timeout -s KILL 1 /.holdover/guest connect < hello > answer || true; wc -c < answer";
    assert_eq!(sh(&lease, attempt).await, "0");
    drop(lease);
    rig.close(holdover).await;
}

//! A parked container is a cache: it spares a restore, and nothing depends on it.

use holdover::{Holdover, ScopeState, SnapshotRef, Start};

use crate::support::*;

const PARKING: &str = "sandbox.idle_timeout = '50ms'\nsandbox.park_timeout = '1h'\n";

/// Gives the container's name.
async fn park(holdover: &Holdover, name: &str, script: &str) -> String {
    turn(holdover, name, script).await;
    until_state(holdover, name, ScopeState::Parked).await;
    container_of(holdover, name).await
}

/// Gives the output, and whether it came from the `parked` container.
async fn wake(holdover: &Holdover, name: &str, parked: &str, script: &str) -> (String, bool) {
    let lease = acquire(holdover, name).await;
    assert_eq!(lease.start(), Start::Restored);
    let seen = (sh(&lease, script).await, container_of(holdover, name).await == parked);
    lease.release().await.unwrap();
    until_state(holdover, name, ScopeState::Parked).await;
    seen
}

#[tokio::test]
async fn a_parked_container_outlives_its_process_and_wakes_without_reading_a_file() {
    let rig = Rig::new(&format!("{PARKING}max_sandboxes = 1")).await;
    let holdover = rig.start().await;
    let parked = park(
        &holdover,
        "a",
        "head -c 20000000 /dev/urandom > large; ln large link; echo mine > /etc/mine",
    )
    .await;
    assert_eq!(docker(&["inspect", "-f", "{{.State.Running}}", &parked]).await, "false");
    // It has no place among the sandboxes, and closing parks too.
    let other = acquire(&holdover, "b").await;
    drop(other);
    holdover.close().await.unwrap();
    assert_eq!(rig.containers().await.len(), 2);

    let holdover = rig.start().await;
    assert_eq!(holdover.status(&scope("b")).await.unwrap().state, ScopeState::Parked);
    let lease = acquire(&holdover, "a").await;
    assert_eq!(
        (lease.start(), container_of(&holdover, "a").await),
        (Start::Restored, parked.clone())
    );
    assert_eq!(lease.checkpoint().await.unwrap().snapshot, 1, "parking has changed no file");
    let pid = docker(&["inspect", "-f", "{{.State.Pid}}", &parked]).await;
    let counts = std::fs::read_to_string(format!("/proc/{pid}/io")).unwrap();
    let read: u64 = counts.split_whitespace().nth(1).unwrap().parse().unwrap();
    assert!(read < 5_000_000, "the guest has read {read} bytes");
    assert_eq!(
        sh(&lease, "echo more >> /etc/mine; stat -c %h link; ls -A / | grep -c index || true")
            .await,
        "2\n0"
    );
    assert_eq!(lease.release().await.unwrap().changed_files, 1);

    until_state(&holdover, "a", ScopeState::Parked).await;
    holdover.stop(&scope("a")).await.unwrap();
    until_state(&holdover, "a", ScopeState::Gone).await;
    holdover.delete(&scope("b")).await.unwrap();
    assert_eq!(metric(&holdover, "missed_changes_total").await, 0);
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_parked_container_that_others_have_touched_is_replaced() {
    let rig = Rig::new(PARKING).await;
    let holdover = rig.start().await;
    let mut parked = park(&holdover, "a", "echo mine > f").await;
    let spoil = ["exec", "NAME", "sh", "-c", "echo theirs > /workspace/f"];
    let (start, stop, prune) = (["start", "NAME"], ["stop", "NAME"], ["rm", "NAME"]);
    for commands in [&[&start[..], &spoil][..], &[&start, &spoil, &stop], &[&prune]] {
        for command in commands {
            docker(&Vec::from_iter(
                command.iter().map(|word| if *word == "NAME" { &parked } else { *word }),
            ))
            .await;
        }
        assert_eq!(
            wake(&holdover, "a", &parked, "cat f").await,
            ("mine".into(), false),
            "{commands:?}"
        );
        parked = container_of(&holdover, "a").await;
    }
    assert_eq!(numbers(&holdover, "a").await, [1]);
    docker(&["rm", &parked]).await;
    holdover.gc().await.unwrap();
    until_state(&holdover, "a", ScopeState::Gone).await;
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_parked_container_without_its_record_is_removed() {
    let rig = Rig::new(PARKING).await;
    let holdover = rig.start().await;
    park(&holdover, "a", "echo mine > f").await;
    holdover.close().await.unwrap();
    let catalog = entries(rig.path("data"))
        .into_iter()
        .filter(|it| it.to_string_lossy().contains("catalog.db"));
    catalog.for_each(|file| std::fs::remove_file(file).unwrap());
    let holdover = rig.start().await;
    let report = holdover.gc().await.unwrap();
    assert!(report.skipped.is_empty(), "{report:?}");
    assert_eq!(saved(&holdover, "a", "latest", "f").await, "mine\n");
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_catalog_that_goes_back_to_a_parked_moment_keeps_the_work_since() {
    let mut rig = Rig::new(PARKING).await;
    let holdover = rig.start().await;
    park(&holdover, "a", "echo one > f").await;
    holdover.close().await.unwrap();
    let earlier = std::fs::read(rig.path("data/catalog.db")).unwrap();
    rig.configure("");
    let server = Server::start(&rig).await;
    server.sh("/v1/scopes/a", "echo two > f").await;
    server.sh(&server.acquire("a").await, "echo three > f").await;
    server.kill().await;
    std::fs::write(rig.path("data/catalog.db"), earlier).unwrap();
    for end in ["wal", "shm"] {
        std::fs::remove_file(rig.path(&format!("data/catalog.db-{end}"))).unwrap();
    }
    let holdover = rig.start().await;
    holdover.gc().await.unwrap();
    assert_eq!(turn(&holdover, "a", "cat f").await, "three");
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_parked_container_follows_its_scope() {
    let mut rig = Rig::new(&format!("{PARKING}sandbox.exclude = ['/workspace/cache']")).await;
    let holdover = rig.start().await;
    park(&holdover, "a", "echo one > f").await;
    let parked = park(&holdover, "a", "echo two > f; touch g cache").await;
    holdover.rollback(&scope("a"), 1).await.unwrap();
    assert_eq!(wake(&holdover, "a", &parked, "ls; cat f").await, ("f\none".into(), true));

    let tar = bytes_of(holdover.export(&scope("a"), SnapshotRef::Number(2), "").await).await;
    holdover.import(&scope("a"), None, once(tar)).await.unwrap();
    assert_eq!(wake(&holdover, "a", &parked, "cat f").await.0, "two");

    let parked = container_of(&holdover, "a").await;
    holdover.close().await.unwrap();
    rig.configure(&format!("{PARKING}sandbox.pids = 99"));
    let holdover = rig.start().await;
    assert_eq!(wake(&holdover, "a", &parked, "cat f").await, ("two".into(), false));
    holdover.discard(&scope("a")).await.unwrap();
    rig.close(holdover).await;
}

#[tokio::test]
async fn the_oldest_parked_container_goes_first_and_each_when_its_time_is_up() {
    let others = "templates.brief.park_timeout = '300ms'\ntemplates.cold.idle_timeout = 0";
    let rig = Rig::new(&format!("{PARKING}max_parked = 2\n{others}")).await;
    let holdover = rig.start().await;
    for template in ["brief", "cold"] {
        acquire_as(&holdover, template).await.release().await.unwrap();
    }
    until("neither has a container", async || rig.containers().await.is_empty()).await;
    let mut parked = Vec::new();
    for name in ["oldest", "older", "newest"] {
        parked.push(park(&holdover, name, "true").await);
    }
    until("the oldest has gone", async || !rig.containers().await.contains(&parked[0])).await;
    assert_eq!(rig.containers().await.len(), 2);
    for name in ["older", "newest"] {
        holdover.stop(&scope(name)).await.unwrap();
    }
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_server_parks_unless_it_is_told_not_to() {
    let rig = Rig::new("# sandbox.park_timeout is not set\n").await;
    let server = Server::start(&rig).await;
    server.sh("/v1/scopes/a", "echo mine > f").await;
    assert!(server.terminate().await.success());
    assert!(rig.cli(&["ls"]).await.contains("parked"));
    // The command line wakes it, and leaves none of its own.
    assert_eq!(rig.cli(&["run", "a", "--", "cat", "f"]).await, "mine\n");
    rig.assert_nothing_left().await;
}

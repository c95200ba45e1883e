//! A failing store, a failing engine, and containers that die.

use std::time::Duration;

use holdover::{Ending, Error, EventKind, ScopeState, SnapshotRef, Start, WriteOptions};

use crate::support::*;

#[tokio::test]
async fn a_container_killed_during_a_capture_is_started_again_and_saved() {
    let rig = Rig::new("").await;
    let (holdover, store) = rig.start_with_faulty_store().await;
    turn(&holdover, "a", "echo first > file").await;
    let lease = acquire(&holdover, "a").await;
    lease.write_stream("large", noise(1, 60 << 20), WriteOptions::default()).await.unwrap();
    sh(&lease, "echo second > /etc/outside").await;
    store.gate(&[Op::Put]);
    let release = lease.release();
    store.until_gated().await;
    docker(&["kill", &container_of(&holdover, "a").await]).await;
    assert_eq!(holdover.status(&scope("a")).await.unwrap().snapshot, Some(1));
    store.heal();

    let receipt = release.await.unwrap();
    assert_eq!((receipt.snapshot, receipt.changed_files), (2, 2));
    let lease = cycle(&holdover, lease).await;
    assert_eq!(hash(lease.open("large").await.unwrap()).await, hash(noise(1, 60 << 20)).await);
    assert_eq!(sh(&lease, "cat file /etc/outside").await, "first\nsecond");
    drop(lease);
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_store_that_refuses_writes_costs_nothing_once_it_recovers() {
    let rig = Rig::new("sandbox.idle_timeout = 0\nmax_sandboxes = 1").await;
    let (holdover, store) = rig.start_with_faulty_store().await;
    let lease = acquire(&holdover, "a").await;
    lease.write("file", "precious").await.unwrap();
    store.fail(Op::Put);
    assert!(lease.release().await.unwrap_err().to_string().contains("no space left in the test"));
    let status = holdover.status(&scope("a")).await.unwrap();
    assert!(status.save_error.is_some() && status.container.is_some());
    assert_eq!(code(holdover.stop(&scope("a")).await), "store_failed");
    assert!(!holdover.health(PATIENCE).await.is_ok());

    // To free its slot it is stopped, and not removed.
    let other = acquire(&holdover, "other").await;
    assert_eq!(
        docker(&["inspect", "-f", "{{.State.Running}}", &status.container.unwrap()]).await,
        "false"
    );
    assert_eq!(holdover.status(&scope("a")).await.unwrap().state, ScopeState::Unsaved);
    drop(other);
    let lease = acquire(&holdover, "a").await;
    assert_eq!((lease.unsaved(), lease.read("file").await.unwrap()), (true, b"precious".to_vec()));
    assert_eq!(code(lease.release().await), "store_failed");

    store.heal();
    until_state(&holdover, "a", ScopeState::Gone).await;
    assert_eq!(
        bytes_of(holdover.read_snapshot(&scope("a"), SnapshotRef::Latest, "file").await).await,
        b"precious"
    );
    holdover.discard(&scope("other")).await.unwrap();
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_killed_container_is_noticed_at_once_and_its_files_are_saved() {
    let rig = Rig::new("").await;
    let holdover = rig.start().await;
    let (mut events, lease) = (holdover.events(), acquire(&holdover, "a").await);
    lease.write("file", "kept").await.unwrap();
    docker(&["kill", &container_of(&holdover, "a").await]).await;
    let death = next_event(&mut events, |kind| {
        if let EventKind::ContainerDied(error) = kind { Some(error) } else { None }
    })
    .await;
    assert!(death.to_string().contains("was killed"), "{death}");
    next_event(&mut events, |kind| {
        matches!(kind, EventKind::LeaseEnded { reason: Ending::Lost, .. }).then_some(())
    })
    .await;
    assert_eq!(code(lease.exec("true").await), "sandbox_lost");
    assert_eq!(lease.release().await.unwrap().changed_files, 1);
    assert_eq!(turn(&holdover, "a", "cat file").await, "kept");
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_container_removed_from_outside_gives_way_to_the_last_snapshot() {
    let rig = Rig::new("").await;
    let holdover = rig.start().await;
    turn(&holdover, "a", "echo saved > file").await;
    let lease = acquire(&holdover, "a").await;
    lease.write("file", "unsaved").await.unwrap();
    docker(&["rm", "-f", &container_of(&holdover, "a").await]).await;
    assert_eq!(code(lease.exec("true").await), "sandbox_lost");
    assert!(matches!(lease.release().await, Err(Error::SandboxLost { removed: true, .. })));
    assert_eq!(turn(&holdover, "a", "cat file").await, "saved");

    let mut events = holdover.events();
    docker(&["rm", "-f", &container_of(&holdover, "a").await]).await;
    next_event(&mut events, |kind| matches!(kind, EventKind::ContainerDied(_)).then_some(())).await;
    assert_eq!(
        acquire(&holdover, "a").await.start(),
        Start::Restored,
        "nobody need hear of an idle one's loss"
    );
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_dropped_stream_fails_the_calls_in_flight_and_never_repeats_them() {
    let mut rig = Rig::new("").await;
    let proxy = rig.behind_proxy();
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    let cut = async {
        until_exists(&lease, "runs").await;
        proxy.cut();
    };
    assert_eq!(
        code(tokio::join!(lease.exec("echo once >> runs; sleep 600"), cut).0),
        "connection_lost"
    );
    assert_eq!(sh(&lease, "cat runs").await, "once");

    proxy.go_down();
    assert_eq!(code(lease.release().await), "engine_unavailable");
    proxy.heal();
    until_state(&holdover, "a", ScopeState::Idle).await;
    assert_eq!(
        bytes_of(holdover.read_snapshot(&scope("a"), SnapshotRef::Latest, "runs").await).await,
        b"once\n"
    );
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_silent_engine_or_guest_is_a_timed_error_and_status_still_answers() {
    let mut rig = Rig::new("engine_timeout = '10s'").await;
    let proxy = rig.behind_proxy();
    let holdover = rig.start().await;
    for name in ["a", "doomed"] {
        turn(&holdover, name, "echo kept > file").await;
        holdover.stop(&scope(name)).await.unwrap();
    }
    proxy.stall("HTTP");
    let meanwhile = async {
        proxy.until_stalled().await;
        assert_eq!(holdover.status(&scope("a")).await.unwrap().state, ScopeState::Starting);
        holdover.delete(&scope("doomed")).await.unwrap();
        assert_eq!(code(holdover.health(Duration::from_millis(100)).await.engine), "timed_out");
    };
    assert_eq!(
        code(tokio::join!(holdover.acquire(scope("a")).into_future(), meanwhile).0),
        "timed_out"
    );
    proxy.heal();

    proxy.deafen_guests();
    assert!(
        holdover.acquire(scope("a")).await.unwrap_err().to_string().contains("guest timed out")
    );
    rig.assert_nothing_left().await;
    proxy.heal();
    assert_eq!(turn(&holdover, "a", "cat file").await, "kept");
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_sandbox_past_a_limit_stays_until_it_is_cleaned_up_or_discarded() {
    let rig = Rig::new("sandbox.max_snapshot_bytes = '1MiB'\nsandbox.max_snapshot_entries = 1000\nsandbox.max_snapshot_depth = 8").await;
    let holdover = rig.start().await;
    let excesses = [
        ("head -c 2000000 /dev/zero > x/big", "bytes"),
        ("cd x; seq 1001 | xargs touch", "entries"),
        ("mkdir -p x/2/3/4/5/6/7/8/9", "depth"),
    ];
    for (excess, limit) in excesses {
        let lease = acquire(&holdover, "a").await;
        sh(&lease, &format!("echo {limit} >> kept; mkdir x; {excess}")).await;
        let error = lease.release().await.unwrap_err();
        assert!(
            matches!(&error, Error::OverLimit(why) if why.contains(&format!("max_snapshot_{limit}"))),
            "{error}"
        );
        assert!(acquire(&holdover, "a").await.unsaved());
        turn(&holdover, "a", "rm -r x").await;
    }
    let lease = acquire(&holdover, "a").await;
    sh(&lease, "echo dropped > kept; head -c 2000000 /dev/zero > big").await;
    assert_eq!(code(lease.release().await), "snapshot_too_large");
    holdover.discard(&scope("a")).await.unwrap();
    assert_eq!(turn(&holdover, "a", "cat *").await, "bytes\nentries\ndepth");

    let lease = acquire(&holdover, "a").await;
    sh(&lease, "head -c 2000000 /dev/zero > big").await;
    assert_eq!(code(lease.release().await), "snapshot_too_large");
    let failures = r#"holdover_failures_total{"#;
    assert!(holdover.metrics().await.unwrap().contains(failures));
    holdover.delete(&scope("a")).await.unwrap();
    rig.assert_nothing_left().await;
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_sandbox_that_keeps_filling_the_disk_is_stopped_and_can_be_cleaned_up() {
    let rig = Rig::new("sandbox.disk = '16MiB'").await;
    let holdover = rig.start().await;
    let (mut events, lease) = (holdover.events(), acquire(&holdover, "a").await);
    // Bounded, in case the guard does not work.
    let fill = "for n in $(seq 2000); do head -c 1000000 /dev/zero >&3; sleep 0.02; done";
    for open in ["exec 3>filler", "exec 3>hidden; rm hidden"] {
        assert_eq!(
            lease.exec(format!("{open}; {fill}")).await.unwrap().status.signal,
            Some(9),
            "{open}"
        );
        assert!(
            next_event(&mut events, |kind| if let EventKind::DiskFilled { used } = kind {
                Some(used)
            } else {
                None
            })
            .await
                > 16 << 20
        );
    }
    sh(&lease, "sleep 1; rm filler").await;
    lease.release().await.unwrap();
    rig.close(holdover).await;
}

//! Leases, holds and queues.

use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use holdover::{Ending, Error, EventKind, ScopeState, SnapshotRef, Start, WriteOptions};
use tokio::sync::oneshot;

use crate::support::*;

async fn a_write_through_a_hold_is_in_the_receipts_snapshot_and_the_next_turn(image: &str) {
    let rig = Rig::on(image, "").await;
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    assert_eq!((lease.start(), lease.snapshot()), (Start::New, None));
    let hold = lease.hold("memory").await.unwrap();
    let release = lease.release();
    let next = tokio::spawn(holdover.acquire(scope("a")).into_future());
    until_waiting(&holdover, "a", 1).await;
    let status = holdover.status(&scope("a")).await.unwrap();
    assert_eq!((status.state, status.holds), (ScopeState::Draining, vec!["memory".into()]));

    assert!(matches!(lease.write("late", "x").await, Err(Error::LeaseEnded(Ending::Released))));
    assert_eq!(code(lease.exec("touch late").await), "lease_ended");
    hold.write("memory", "kept").await.unwrap();
    assert!(!next.is_finished());
    let outlived = holdover::Sandbox::clone(&hold);
    drop(hold);

    let receipt = release.await.unwrap();
    assert_eq!((receipt.forced, receipt.changed_files), (false, 1));
    assert_eq!(
        bytes_of(holdover.read_snapshot(&scope("a"), receipt.snapshot, "memory").await).await,
        b"kept"
    );
    let next = next.await.unwrap().unwrap();
    assert_eq!(code(outlived.write("late", "x").await), "lease_ended");
    assert_eq!(
        (next.start(), sh(&next, "ls; cat memory").await.as_str()),
        (Start::Warm, "memory\nkept")
    );
    drop(next);
    rig.close(holdover).await;
}

async fn a_write_in_flight_at_release_completes_and_is_saved(image: &str) {
    let rig = Rig::on(image, "").await;
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    let release_halfway =
        stream::once(async { drop(lease.release()) }).flat_map(|()| noise(2, 20 << 20));
    lease
        .write_stream("large", noise(1, 20 << 20).chain(release_halfway), WriteOptions::default())
        .await
        .unwrap();
    let receipt = lease.release().await.unwrap();
    assert!(!receipt.forced);
    let saved = holdover.read_snapshot(&scope("a"), receipt.snapshot, "large").await.unwrap();
    assert_eq!(hash(saved).await, hash(noise(1, 20 << 20).chain(noise(2, 20 << 20))).await);
    rig.close(holdover).await;
}

async fn a_hold_that_never_ends_delays_only_its_own_scope_and_is_named(image: &str) {
    let rig = Rig::on(image, "sandbox.max_defer = '1h'\ntemplates.short.max_defer = '500ms'").await;
    let holdover = rig.start().await;
    let slow = acquire(&holdover, "slow").await;
    let slow_hold = slow.hold("slow").await.unwrap();
    slow.release();

    let lease = acquire_as(&holdover, "short").await;
    let hold = lease.hold("stuck").await.unwrap();
    hold.write("early", "kept").await.unwrap();
    let release = lease.release();
    assert_eq!(turn(&holdover, "short", "cat early").await, "kept");
    let receipt = release.await.unwrap();
    assert_eq!((receipt.forced, &receipt.abandoned_holds), (true, &vec!["stuck".to_owned()]));
    assert_eq!(lease.release().await.unwrap(), receipt);
    assert!(matches!(hold.write("late", "x").await, Err(Error::LeaseEnded(Ending::Forced))));
    assert_eq!(code(hold.done().await), "lease_ended");

    assert_eq!(holdover.status(&scope("slow")).await.unwrap().state, ScopeState::Draining);
    drop(slow_hold);
    rig.close(holdover).await;
}

async fn the_deadline_in_mid_upload_leaves_the_old_file_whole(image: &str) {
    let rig = Rig::on(image, "sandbox.max_defer = '200ms'").await;
    let holdover = rig.start().await;
    for options in [WriteOptions::default(), WriteOptions::default().append()] {
        let lease = acquire(&holdover, "a").await;
        lease.write("file", "old").await.unwrap();
        let release_and_stall =
            stream::once(async { drop(lease.release()) }).flat_map(|()| stream::pending());
        let written =
            lease.write_stream("file", noise(1, 8 << 20).chain(release_and_stall), options).await;
        assert!(matches!(written, Err(Error::LeaseEnded(Ending::Forced))), "{written:?}");
        assert!(lease.release().await.unwrap().forced);
        assert_eq!(
            holdover.list_snapshot(&scope("a"), SnapshotRef::Latest, "").await.unwrap().len(),
            1
        );
        assert_eq!(turn(&holdover, "a", "ls -A; cat file").await, "file\nold");
    }
    rig.close(holdover).await;
}

#[tokio::test]
async fn releasing_again_saves_once_and_gives_the_same_receipt() {
    let rig = Rig::new("").await;
    let (holdover, store) = rig.start_with_faulty_store().await;
    let lease = acquire(&holdover, "a").await;
    let hold = lease.hold("h").await.unwrap();
    hold.write("file", "x").await.unwrap();
    store.gate(&[Op::Put]);
    let mut releases = vec![lease.release(), lease.release()];
    drop(hold);
    store.until_gated().await;
    releases.push(lease.release());
    let next = tokio::spawn(holdover.acquire(scope("a")).into_future());
    until_waiting(&holdover, "a", 1).await;
    store.heal();
    let next = next.await.unwrap().unwrap();
    assert_eq!(next.snapshot(), Some(1), "it was served after the save");

    releases.push(lease.release());
    let receipts: Vec<_> = join_all(releases.into_iter().map(IntoFuture::into_future))
        .await
        .into_iter()
        .map(Result::unwrap)
        .collect();
    assert!(receipts.iter().all(|receipt| *receipt == receipts[0]));
    assert!(holdover.metrics().await.unwrap().contains("holdover_save_seconds_count 1\n"));
    next.renew().await.expect("an old lease's release is not the new one's");
    assert_eq!(
        next.release().await.unwrap().snapshot,
        1,
        "a turn that changed nothing adds no snapshot"
    );
    rig.close(holdover).await;
}

async fn a_task_that_panics_or_is_aborted_gives_back_what_it_had(image: &str) {
    let rig = Rig::on(image, "sandbox.max_defer = '1h'").await;
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    let (outcome, hold) = (lease.outcome(), lease.hold("aborted").await.unwrap());
    let (go, told) = oneshot::channel::<()>();
    let panics = lease
        .spawn("panics", async move |_hold| told.await.map(|()| panic!("on purpose")))
        .await
        .unwrap();
    let aborted = [tokio::spawn(keep(lease)), tokio::spawn(keep(hold))];
    go.send(()).unwrap();
    assert_eq!(code(panics.await), "task_panicked");
    aborted.iter().for_each(tokio::task::JoinHandle::abort);
    assert!(!outcome.await.unwrap().forced);
    rig.close(holdover).await;
}

async fn keep<T>(_guard: T) {
    std::future::pending().await
}

async fn concurrent_turns_on_one_scope_never_overlap_and_come_in_order(image: &str) {
    let rig = Rig::on(image, "").await;
    let holdover = rig.start().await;
    let first = acquire(&holdover, "a").await;
    first.write("counter", "0").await.unwrap();
    let mut turns = Vec::new();
    for place in 0..20 {
        let acquire = holdover.acquire(scope("a"));
        turns.push(tokio::spawn(async move {
            let lease = acquire.await.unwrap();
            let count: usize = lease.read_to_string("counter").await.unwrap().parse().unwrap();
            lease
                .spawn("add", async move |hold| {
                    hold.write("counter", (count + 1).to_string()).await
                })
                .await
                .unwrap();
            count
        }));
        until_waiting(&holdover, "a", place + 1).await;
    }
    assert_eq!(code(holdover.acquire(scope("a")).wait(Duration::ZERO).await), "scope_busy");
    drop(first);
    assert_eq!(
        join_all(turns).await.into_iter().map(Result::unwrap).collect::<Vec<_>>(),
        (0..20).collect::<Vec<_>>()
    );
    assert_eq!(turn(&holdover, "a", "cat counter").await, "20");
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_dropped_acquire_leaves_no_stray_container_and_no_stuck_scope() {
    let mut rig = Rig::new("sandbox.idle_timeout = 0").await;
    let proxy = rig.behind_proxy();
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    let queued = tokio::spawn(holdover.acquire(scope("a")).into_future());
    until_waiting(&holdover, "a", 1).await;
    queued.abort();
    until_waiting(&holdover, "a", 0).await;
    drop(lease);
    until_state(&holdover, "a", ScopeState::Gone).await;

    proxy.stall("/start");
    let starting = tokio::spawn(holdover.acquire(scope("a")).into_future());
    proxy.until_stalled().await;
    assert_eq!(rig.containers().await.len(), 1);
    starting.abort();
    proxy.heal();
    until_state(&holdover, "a", ScopeState::Gone).await;
    rig.assert_nothing_left().await;
    assert_eq!(turn(&holdover, "a", "echo free").await, "free");
    rig.close(holdover).await;
}

async fn five_cycles_keep_five_lines_though_one_ends_by_expiry(image: &str) {
    let rig = Rig::on(image, "sandbox.idle_timeout = 0").await;
    let holdover = rig.start().await;
    let mut events = holdover.events();
    for line in 1..=5 {
        let ttl = if line == 3 { Duration::from_secs(4) } else { PATIENCE };
        let lease = holdover.acquire(scope("a")).ttl(ttl).await.unwrap();
        assert_eq!(lease.start(), if line == 1 { Start::New } else { Start::Restored });
        lease.append("lines", format!("{line}\n")).await.unwrap();
        let release = if line == 3 { lease.outcome() } else { lease.release() };
        assert_eq!(release.await.unwrap().snapshot, line);
        let reason = next_event(&mut events, |kind| {
            if let EventKind::LeaseEnded { reason, .. } = kind { Some(reason) } else { None }
        })
        .await;
        assert_eq!(reason, if line == 3 { Ending::Expired } else { Ending::Released });
    }
    assert_eq!(turn(&holdover, "a", "cat lines").await, "1\n2\n3\n4\n5");
    rig.close(holdover).await;
}

#[tokio::test]
async fn the_idle_timer_spares_a_silent_lease_and_ignores_polling() {
    let rig = Rig::new("sandbox.idle_timeout = '300ms'").await;
    let holdover = rig.start().await;
    let silent = acquire(&holdover, "silent").await;
    // Another scope's removal proves that the timer's time has passed.
    turn(&holdover, "clock", "true").await;
    until_state(&holdover, "clock", ScopeState::Gone).await;
    assert_eq!(sh(&silent, "echo alive").await, "alive");
    drop(silent);
    until_state(&holdover, "silent", ScopeState::Gone).await;
    rig.assert_nothing_left().await;
    rig.close(holdover).await;
}

#[tokio::test]
async fn at_the_bound_the_longest_idle_sandbox_is_saved_and_makes_room() {
    let rig = Rig::new("max_sandboxes = 2").await;
    let holdover = rig.start().await;
    for name in ["a", "b"] {
        turn(&holdover, name, &format!("echo {name} > name")).await;
    }
    let mut events = holdover.events();
    let leases = (acquire(&holdover, "c").await, acquire(&holdover, "b").await);
    next_event(&mut events, |kind| {
        matches!(kind, EventKind::SandboxEnded { reason: Ending::Evicted }).then_some(())
    })
    .await;
    assert_eq!((leases.1.start(), rig.containers().await.len()), (Start::Warm, 2));
    assert_eq!(
        code(holdover.acquire(scope("a")).wait(Duration::from_millis(50)).await),
        "scope_busy"
    );
    drop(leases);
    assert_eq!(turn(&holdover, "a", "cat name").await, "a");
    rig.close(holdover).await;
}

#[tokio::test]
async fn two_instances_in_one_process_share_nothing() {
    let (first_rig, second_rig) = (Rig::new("").await, Rig::new("").await);
    let (first, second) = (first_rig.start().await, second_rig.start().await);
    let (one, two) = (acquire(&first, "a").await, acquire(&second, "a").await);
    one.write("file", "first").await.unwrap();
    assert!(two.read("file").await.unwrap_err().is_not_found());
    drop(one);
    first_rig.close(first).await;
    assert_eq!(sh(&two, "echo still here").await, "still here");
    assert!(second.metrics().await.unwrap().contains("holdover_save_seconds_count 0\n"));
    drop(two);
    second_rig.close(second).await;
}

#[tokio::test]
async fn two_owners_of_one_data_directory_take_turns_with_a_scope() {
    let rig = Rig::new("").await;
    let (first, second) = (rig.start().await, rig.start().await);
    let lease = acquire(&first, "a").await;
    lease.write("file", "1").await.unwrap();
    assert_eq!(code(second.acquire(scope("a")).wait(Duration::ZERO).await), "scope_busy");
    until_state(&second, "a", ScopeState::Detached).await;
    lease.release().await.unwrap();
    assert_eq!(turn(&second, "a", "printf 2 >> file; cat file").await, "12");
    assert_eq!(turn(&first, "a", "cat file").await, "12");
    first.close().await.unwrap();
    rig.close(second).await;
}

on_both!(
    a_write_through_a_hold_is_in_the_receipts_snapshot_and_the_next_turn,
    a_write_in_flight_at_release_completes_and_is_saved,
    a_hold_that_never_ends_delays_only_its_own_scope_and_is_named,
    the_deadline_in_mid_upload_leaves_the_old_file_whole,
    a_task_that_panics_or_is_aborted_gives_back_what_it_had,
    concurrent_turns_on_one_scope_never_overlap_and_come_in_order,
    five_cycles_keep_five_lines_though_one_ends_by_expiry,
);

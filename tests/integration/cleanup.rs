//! Retention, collection and deletion.

use futures_util::StreamExt;
use holdover::{GarbageKind, ScopeState};

use crate::support::*;

#[tokio::test]
async fn fifty_cycles_on_an_image_with_a_volume_and_a_delete_leave_nothing() {
    let image = docker::TestImage::named();
    image.build("RUN mkdir -p /var/lib/db && echo supplied > /var/lib/db/a && echo doomed > /var/lib/db/b\nVOLUME /var/lib/db\nENTRYPOINT [\"false\"]\nHEALTHCHECK --interval=1s CMD touch /workspace/checked").await;
    let rig = Rig::on(&image.0, "sandbox.idle_timeout = 0").await;
    let holdover = rig.start().await;
    for cycle in 1..=50 {
        assert_eq!(
            turn(
                &holdover,
                "a",
                "cd /var/lib/db; rm -f b; echo >> a; wc -l < a; ls; ls /workspace"
            )
            .await,
            format!("{}\na", cycle + 1)
        );
    }
    holdover.delete(&scope("a")).await.unwrap();
    rig.assert_nothing_left().await;
    let store = rig.path("data/store");
    let contents = run("find", &[&store, &"-type", &"f", &"-size", &"+0"]).await;
    assert_eq!(
        contents.trim(),
        store.join("format").to_str().unwrap(),
        "the rest are empty markers"
    );
    assert!(rig.stored_scopes().is_empty());
    assert_eq!(
        (code(holdover.status(&scope("a")).await), code(holdover.delete(&scope("a")).await)),
        ("scope_not_found", "scope_not_found")
    );
    assert_eq!(turn(&holdover, "a", "cat /var/lib/db/*").await, "supplied\ndoomed");
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_dry_run_lists_exactly_what_collection_then_removes() {
    let (rig, bystander) = (Rig::new("sandbox.keep_snapshots = 2").await, Rig::new("").await);
    let holdover = rig.start().await;
    for _ in 0..6 {
        turn(
            &holdover,
            "a",
            "[ -e constant ] || echo constant > constant; head -c 500000 /dev/urandom > file",
        )
        .await;
    }
    holdover.name_snapshot(&scope("a"), 2, "keep").await.unwrap();
    std::fs::write(rig.packs()[0].with_file_name("half-written.pack#1"), "junk").unwrap();
    for owner in [&rig, &bystander] {
        let label = format!("holdover.store={}", owner.store_id);
        docker(&["create", "--label", &label, BUSYBOX, "true"]).await;
        docker(&[
            "volume",
            "create",
            "--label",
            &label,
            &format!("holdover-{}-guest-old", owner.store_id),
        ])
        .await;
    }

    let (files, listed) = (rig.packs(), holdover.gc_dry_run().await.unwrap());
    assert_eq!((rig.packs(), rig.containers().await.len()), (files, 2));
    let report = holdover.gc().await.unwrap();
    assert!(
        report.removed == listed.removed && report.skipped.is_empty(),
        "{listed:?}\n{report:?}"
    );
    let count = |kind| report.removed.iter().filter(|garbage| garbage.kind == kind).count();
    assert_eq!(
        [
            GarbageKind::Snapshot,
            GarbageKind::Pack,
            GarbageKind::StrayFile,
            GarbageKind::Container,
            GarbageKind::Volume
        ]
        .map(count),
        [3, 3, 1, 1, 1]
    );
    assert_eq!(holdover.gc_dry_run().await.unwrap().removed, []);
    assert_eq!(numbers(&holdover, "a").await, [6, 5, 2]);
    assert!(holdover.status(&scope("a")).await.unwrap().stored_bytes < 1_600_000);
    assert_eq!((bystander.containers().await.len(), bystander.volumes().await.len()), (1, 1));

    // What was collected can be written again.
    assert_eq!(turn(&holdover, "a", "cp constant copy; cat constant").await, "constant");
    assert_eq!(holdover.verify(None).await.unwrap().damaged, []);
    holdover.delete(&scope("a")).await.unwrap();
    assert_eq!(
        holdover.gc().await.unwrap().removed.iter().map(|garbage| garbage.kind).collect::<Vec<_>>(),
        [GarbageKind::ImageTag]
    );
    rig.close(holdover).await;
}

#[tokio::test]
async fn collection_runs_by_itself_merges_small_packs_and_expires_unused_scopes() {
    let rig = Rig::new(
        "gc_interval = '100ms'\nsandbox.keep_snapshots = 2\ntemplates.brief.expire_after = '1s'",
    )
    .await;
    let holdover = rig.start().await;
    drop(acquire_as(&holdover, "brief").await);
    for number in 0..80 {
        turn(&holdover, "a", &format!("head -c 20000 /dev/urandom > {number}")).await;
    }
    until("only two are kept", async || numbers(&holdover, "a").await == [80, 79]).await;
    until("the packs are merged", async || {
        let folders = rig.stored_scopes();
        folders.len() == 1 && rig.packs().len() <= 35 && entries(folders[0].clone()).len() <= 70
    })
    .await;
    assert_eq!(code(holdover.status(&scope("brief")).await), "scope_not_found");
    until_state(&holdover, "a", ScopeState::Idle).await;
    assert_eq!(holdover.verify(None).await.unwrap().damaged, []);
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_scope_that_only_short_runs_touch_stays_bounded() {
    let rig = Rig::new("sandbox.keep_snapshots = 2").await;
    for _ in 0..5 {
        rig.cli(&["run", "a", "--", "sh", "-c", "head -c 100000 /dev/urandom > file"]).await;
    }
    assert_eq!(rig.cli(&["log", "a"]).await.lines().skip(1).count(), 2);
    assert!(rig.packs().iter().map(|pack| pack.metadata().unwrap().len()).sum::<u64>() < 210_000);
}

#[tokio::test]
async fn nothing_is_collected_from_under_a_reader() {
    let rig = Rig::new("sandbox.keep_snapshots = 1").await;
    let holdover = rig.start().await;
    let rewrite = "head -c 40000000 /dev/urandom > file";
    turn(&holdover, "a", rewrite).await;
    let reader = holdover.read_snapshot(&scope("a"), 1, "file").await.unwrap();
    turn(&holdover, "a", rewrite).await;
    assert_eq!(holdover.gc().await.unwrap().removed, []);
    assert_eq!(reader.fold(0, async |count, chunk| count + chunk.unwrap().len()).await, 40_000_000);
    holdover.gc().await.unwrap();
    assert_eq!(numbers(&holdover, "a").await, [2]);
    rig.close(holdover).await;
}

#[tokio::test]
async fn an_acquire_does_not_wait_for_the_last_containers_removal() {
    let mut rig = Rig::new("sandbox.idle_timeout = 0").await;
    let proxy = rig.behind_proxy();
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    lease.write("file", "kept").await.unwrap();
    proxy.stall("DELETE ");
    lease.release().await.unwrap();
    proxy.until_stalled().await;

    let next = tokio::time::timeout(PATIENCE / 2, acquire(&holdover, "a")).await.unwrap();
    assert_eq!((sh(&next, "cat file").await.as_str(), rig.containers().await.len()), ("kept", 2));
    proxy.heal();
    drop(next);
    rig.close(holdover).await;
}

#[tokio::test]
async fn what_cannot_be_removed_holds_up_nothing_else() {
    let mut rig = Rig::new("").await;
    let proxy = rig.behind_proxy();
    let holdover = rig.start().await;
    holdover.gc().await.unwrap();
    proxy.refuse("/containers/stuck-");
    let (label, stuck) =
        (format!("holdover.store={}", rig.store_id), format!("stuck-{}", rig.store_id));
    docker(&["create", "--name", &stuck, "--label", &label, BUSYBOX, "true"]).await;
    docker(&["volume", "create", "--label", &label]).await;
    until("the failure is reported", async || holdover.gc().await.unwrap().skipped.len() == 1)
        .await;
    assert_eq!((rig.containers().await, rig.volumes().await), (vec![stuck], vec![]));
    proxy.heal();
    holdover.gc().await.unwrap();
    rig.close(holdover).await;
}

#[tokio::test]
async fn one_long_conversation_pushes_out_neither_the_last_hour_nor_yesterday() {
    let rig =
        Rig::new("sandbox.keep_snapshots = 2\nsandbox.keep_within = '1h'\nsandbox.keep_daily = 7")
            .await;
    let holdover = rig.start().await;
    for number in 1..=8 {
        turn(&holdover, "a", &format!("echo {number} > file")).await;
    }
    let at = |minutes: u64| 20_000 * 24 * 3_600_000 + minutes * 60_000;
    for (number, minute) in (1..).zip([100, 200, 1500, 1600, 1660, 1661, 1700, 1701]) {
        let text =
            format!("UPDATE snapshots SET created_at = {} WHERE number = {number}", at(minute));
        run_sql(&rig, text).await;
    }
    holdover.gc().await.unwrap();
    assert_eq!(numbers(&holdover, "a").await, [8, 7, 6, 5, 2]);
    rig.close(holdover).await;
}

#[tokio::test]
async fn collection_gets_its_turn_in_a_queue_that_never_empties() {
    let rig = Rig::new("sandbox.keep_snapshots = 1\nmax_waiters_per_scope = 14").await;
    let holdover = rig.start().await;
    for number in 1..=3 {
        turn(&holdover, "a", &format!("echo {number} > file")).await;
    }
    let lease = acquire(&holdover, "a").await;
    let callers: Vec<_> =
        (0..14).map(|_| tokio::spawn(holdover.acquire(scope("a")).into_future())).collect();
    until_waiting(&holdover, "a", 14).await;
    let skipped = holdover.gc().await.unwrap().skipped;
    assert_eq!(
        skipped.iter().map(|skipped| skipped.error.code()).collect::<Vec<_>>(),
        ["scope_busy"]
    );
    drop(lease);
    // The next caller gets the scope and keeps it, so collection must have gone before.
    until("it is collected", async || numbers(&holdover, "a").await == [3]).await;
    callers.iter().for_each(|caller| caller.abort());
    drop(callers);
    rig.close(holdover).await;
}

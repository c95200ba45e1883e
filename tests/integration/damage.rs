//! Stored data that is damaged or out of reach, and a catalog that fails.

use holdover::{Error, Holdover, ScopeState, SnapshotRef};
use serde_json::json;

use crate::support::*;

/// Flips a bit in the content of the newest pack.
fn damage_a_block(rig: &Rig) {
    let pack = rig.packs().pop().unwrap();
    let mut bytes = std::fs::read(&pack).unwrap();
    bytes[100_000] ^= 1;
    std::fs::write(pack, bytes).unwrap();
}

async fn write_noise(holdover: &Holdover) {
    let lease = acquire(holdover, "a").await;
    lease.write_stream("file", noise(1, 300_000), Default::default()).await.unwrap();
    lease.release().await.unwrap();
}

async fn assert_noise_is_restored(holdover: &Holdover) {
    holdover.stop(&scope("a")).await.unwrap();
    let lease = acquire(holdover, "a").await;
    assert_eq!(hash(lease.open("file").await.unwrap()).await, hash(noise(1, 300_000)).await);
}

#[tokio::test]
async fn a_snapshot_that_cannot_be_read_is_an_error_and_never_an_empty_sandbox() {
    let rig = Rig::new("sandbox.idle_timeout = 0").await;
    let (holdover, store) = rig.start_with_faulty_store().await;
    turn(&holdover, "a", "head -c 3000000 /dev/urandom > file").await;
    holdover.stop(&scope("a")).await.unwrap();
    store.fail(Op::Get);
    assert_eq!(code(holdover.acquire(scope("a")).await), "store_failed");
    store.heal();

    let pack = rig.packs().pop().unwrap();
    let whole = std::fs::read(&pack).unwrap();
    let flipped = |at: usize| [&whole[..at], &[!whole[at]], &whole[at + 1..]].concat();
    for damaged in [
        Some(flipped(2_000_000)),
        Some(flipped(whole.len() - 50)),
        Some(whole[..1000].to_vec()),
        None,
    ] {
        damaged
            .map_or_else(|| std::fs::remove_file(&pack), |bytes| std::fs::write(&pack, bytes))
            .unwrap();
        let error = holdover.acquire(scope("a")).await.unwrap_err();
        assert!(
            matches!(&error, Error::Corrupt(what) if what.contains(pack.file_name().unwrap().to_str().unwrap())),
            "{error}"
        );
        rig.assert_nothing_left().await;
        assert_eq!(holdover.verify(None).await.unwrap().damaged.len(), 1);
    }
    std::fs::write(&pack, whole).unwrap();
    assert_eq!(turn(&holdover, "a", "wc -c < file").await, "3000000");
    assert_eq!(holdover.verify(None).await.unwrap().damaged, []);
    rig.close(holdover).await;
}

#[tokio::test]
async fn damage_under_a_live_container_is_mended_from_it() {
    let rig = Rig::new("").await;
    let holdover = rig.start().await;
    let sum = turn(&holdover, "a", "head -c 300000 /dev/urandom > file; md5sum file").await;
    rig.packs().into_iter().for_each(|pack| std::fs::remove_file(pack).unwrap());
    turn(&holdover, "a", "touch another").await;

    damage_a_block(&rig);
    assert_eq!(holdover.verify(None).await.unwrap().repaired, [scope("a")]);
    holdover.stop(&scope("a")).await.unwrap();
    assert_eq!(turn(&holdover, "a", "md5sum file").await, sum);
    rig.close(holdover).await;
}

#[tokio::test]
async fn an_owner_mends_what_another_process_finds_before_it_gives_way() {
    let rig = Rig::new("").await;
    let holdover = rig.start().await;
    write_noise(&holdover).await;
    damage_a_block(&rig);
    let checker = rig.start().await;
    assert_eq!(checker.verify(None).await.unwrap().repaired, [scope("a")]);
    checker.close().await.unwrap();
    assert_noise_is_restored(&holdover).await;
    rig.close(holdover).await;
}

#[tokio::test]
async fn the_only_good_copy_is_kept_until_it_is_saved() {
    let rig = Rig::new("").await;
    let (holdover, store) = rig.start_with_faulty_store().await;
    write_noise(&holdover).await;
    damage_a_block(&rig);
    store.fail(Op::Put);
    assert_eq!(holdover.verify(None).await.unwrap().skipped.len(), 1);
    assert_eq!(code(holdover.stop(&scope("a")).await), "store_failed");
    assert_eq!(rig.containers().await.len(), 1);
    store.heal();
    assert_noise_is_restored(&holdover).await;
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_new_snapshot_shares_no_block_with_a_damaged_old_one() {
    let rig = Rig::new("").await;
    let holdover = rig.start().await;
    write_noise(&holdover).await;
    damage_a_block(&rig);
    turn(&holdover, "a", "rm file").await;
    assert_eq!(holdover.verify(None).await.unwrap().damaged.len(), 1);
    write_noise(&holdover).await;
    let saved = holdover.read_snapshot(&scope("a"), 3, "file").await.unwrap();
    assert_eq!(hash(saved).await, hash(noise(1, 300_000)).await);
    rig.close(holdover).await;
}

#[tokio::test]
async fn commits_that_keep_failing_do_not_fill_the_store() {
    let rig = Rig::new("").await;
    let holdover = rig.start().await;
    let refuse =
        "CREATE TRIGGER full BEFORE INSERT ON snapshots BEGIN SELECT RAISE(FAIL, 'full'); END";
    run_sql(&rig, refuse.into()).await;
    for _ in 0..4 {
        let lease = acquire(&holdover, "a").await;
        lease.write_stream("file", noise(1, 300_000), Default::default()).await.unwrap();
        assert_eq!(code(lease.release().await), "catalog_failed");
    }
    run_sql(&rig, "DROP TRIGGER full".into()).await;
    until_state(&holdover, "a", ScopeState::Idle).await;
    assert_eq!(rig.packs().len(), 1);
    assert_noise_is_restored(&holdover).await;
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_lost_pack_is_noticed_by_the_next_turn_by_collection_and_before_a_removal() {
    let rig = Rig::new("").await;
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    // The pack that goes has nothing but file data, which no later save reads.
    lease.write_stream("file", noise(1, 20 << 20), Default::default()).await.unwrap();
    lease.release().await.unwrap();
    for noticer in ["turn", "gc", "stop"] {
        let packs = rig.packs();
        std::fs::remove_file(&packs[packs.len() - 2]).unwrap();
        match noticer {
            "turn" => drop(turn(&holdover, "a", "true").await),
            "gc" => assert!(holdover.gc().await.unwrap().skipped.is_empty()),
            _ => holdover.stop(&scope("a")).await.unwrap(),
        }
        let file = holdover.read_snapshot(&scope("a"), SnapshotRef::Latest, "file").await.unwrap();
        assert_eq!(hash(file).await, hash(noise(1, 20 << 20)).await, "{noticer}");
    }
    rig.close(holdover).await;
}

#[tokio::test]
async fn collection_keeps_the_snapshots_before_a_damaged_head() {
    let rig = Rig::new("sandbox.keep_snapshots = 1\ngc_interval = 0").await;
    let holdover = rig.start().await;
    turn(&holdover, "a", "echo good > file").await;
    write_noise(&holdover).await;
    holdover.stop(&scope("a")).await.unwrap();
    std::fs::remove_file(rig.packs().pop().unwrap()).unwrap();
    assert_eq!(holdover.gc().await.unwrap().skipped[0].error.code(), "snapshot_corrupt");
    holdover.rollback(&scope("a"), 1).await.unwrap();
    assert_eq!(turn(&holdover, "a", "cat file").await, "good");
    assert!(holdover.gc().await.unwrap().skipped.is_empty());
    rig.close(holdover).await;
}

#[tokio::test]
async fn an_unmounted_store_gives_no_receipt_and_costs_no_container() {
    let rig = Rig::new("").await;
    let server = Server::start(&rig).await;
    for name in ["changed", "unchanged", "idle"] {
        server.sh(&format!("/v1/scopes/{name}"), "echo one > file").await;
    }
    let (store, away) = (rig.path("data/store"), rig.path("away"));
    std::fs::rename(&store, &away).and_then(|()| std::fs::create_dir(&store)).unwrap();

    server.get("/healthz").await.expect(503);
    for (name, text) in [("changed", "echo two >> file"), ("unchanged", "true")] {
        let lease = server.acquire(name).await;
        server.sh(&lease, text).await;
        server
            .post(&format!("{lease}/release?wait=true"), json!({}))
            .await
            .refused(503, "store_failed");
    }
    for name in ["changed", "unchanged", "idle"] {
        server
            .post(&format!("/v1/scopes/{name}/stop"), json!({}))
            .await
            .refused(503, "store_failed");
    }
    server.post("/v1/verify", json!({})).await.refused(503, "store_failed");
    server.get("/v1/scopes/idle/snapshots/1/files?path=file").await.refused(503, "store_failed");
    assert_eq!((rig.containers().await.len(), entries(store.clone()).len()), (3, 0));

    std::fs::rename(&away, &store).unwrap();
    server.until_status("changed", "snapshot", 2).await;
    server.stop(&rig).await;
    assert_eq!(rig.cli(&["cat", "changed:/workspace/file"]).await, "one\ntwo\n");
    rig.cli(&["verify"]).await;
}

#[tokio::test]
async fn closing_reports_a_container_that_it_keeps_for_want_of_a_store() {
    let rig = Rig::new("").await;
    let holdover = rig.start().await;
    write_noise(&holdover).await;
    std::fs::rename(rig.path("data/store"), rig.path("away")).unwrap();
    assert_eq!(code(holdover.close().await), "not_all_saved");
    std::fs::rename(rig.path("away"), rig.path("data/store")).unwrap();
    let holdover = rig.start().await;
    assert_noise_is_restored(&holdover).await;
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_catalog_file_that_was_replaced_gives_no_receipt() {
    let rig = Rig::new("").await;
    let holdover = rig.start().await;
    let (lease, catalog) = (acquire(&holdover, "a").await, rig.path("data/catalog.db"));
    std::fs::rename(&catalog, rig.path("away"))
        .and_then(|()| std::fs::write(&catalog, ""))
        .unwrap();
    assert_eq!(code(lease.release().await), "catalog_failed");
    assert!(holdover.health(PATIENCE).await.catalog.is_err());
    std::fs::rename(rig.path("away"), &catalog).unwrap();
    until_state(&holdover, "a", ScopeState::Idle).await;
    rig.close(holdover).await;
}

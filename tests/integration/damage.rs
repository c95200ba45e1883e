//! Stored data that is damaged, and a catalog that fails or goes back in time.

use holdover::{Error, Holdover, ScopeState};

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

async fn run_sql(rig: &Rig, text: String) {
    let url = format!("sqlite://{}", rig.path("data/catalog.db").display());
    let catalog = sqlx::SqlitePool::connect(&url).await.unwrap();
    sqlx::raw_sql(sqlx::AssertSqlSafe(text)).execute(&catalog).await.unwrap();
    catalog.close().await;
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
async fn a_backup_stays_whole_and_restoring_it_removes_no_later_container() {
    let rig = Rig::new("gc_interval = 0\nsandbox.keep_snapshots = 1").await;
    let holdover = rig.start().await;
    write_noise(&holdover).await;
    holdover.stop(&scope("a")).await.unwrap();
    run_sql(&rig, format!("VACUUM INTO '{}'", rig.path("backup.db").display())).await;
    turn(&holdover, "a", "rm file").await;
    rig.close(holdover).await;
    let server = Server::start(&rig).await;
    server.sh(&server.acquire("later").await, "echo unsaved > file").await;
    server.kill().await;

    for part in ["data/catalog.db-wal", "data/catalog.db-shm"] {
        std::fs::remove_file(rig.path(part)).unwrap();
    }
    std::fs::rename(rig.path("backup.db"), rig.path("data/catalog.db")).unwrap();
    let later = rig.containers().await.remove(0);
    let holdover = rig.start().await;
    let skipped = holdover.gc().await.unwrap().skipped;
    assert!(
        skipped.iter().all(|skipped| skipped.error.to_string().contains(&later)),
        "{skipped:?}"
    );
    assert_eq!(docker(&["exec", &later, "cat", "/workspace/file"]).await, "unsaved");
    until("it is reported", async || holdover.gc().await.unwrap().skipped.len() == 1).await;
    assert_noise_is_restored(&holdover).await;
    docker(&["rm", "-fv", &later]).await;
    rig.close(holdover).await;
}

#[tokio::test]
async fn the_snapshot_from_before_each_power_cut_is_kept() {
    let mut rig = Rig::new("sandbox.keep_snapshots = 1").await;
    let proxy = rig.behind_proxy();
    proxy.pretend_to_have_crashed();
    let holdover = rig.start().await;
    turn(&holdover, "a", "echo whole > file").await;
    for cut_short in ["who", "wh"] {
        let lease = acquire(&holdover, "a").await;
        lease.write("file", cut_short).await.unwrap();
        docker(&["kill", &container_of(&holdover, "a").await]).await;
        lease.release().await.unwrap();
    }
    holdover.gc().await.unwrap();
    let snapshots = holdover.snapshots(&scope("a")).await.unwrap();
    let names: Vec<String> = snapshots.iter().map(|snapshot| snapshot.names.concat()).collect();
    assert_eq!(names, ["", "before-crash-2", "before-crash-1"]);
    rig.close(holdover).await;
}

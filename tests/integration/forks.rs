//! A fork copies nothing, and is whole whatever becomes of its source.

use std::path::Path;

use futures_util::StreamExt;
use holdover::{Holdover, SnapshotRef, Start};

use crate::support::*;

const LATEST: SnapshotRef = SnapshotRef::Latest;
const KEEP_ONE: &str = "sandbox.keep_snapshots = 1\n";

fn files_under(folder: &Path) -> Vec<Vec<u8>> {
    let read = |path: std::path::PathBuf| match path.is_dir() {
        true => files_under(&path),
        false => vec![std::fs::read(path).unwrap()],
    };
    entries(folder.to_owned()).into_iter().flat_map(read).collect()
}

fn stored_bytes(rig: &Rig) -> usize {
    files_under(&rig.path("data/store")).iter().map(Vec::len).sum()
}

async fn content(seed: u64) -> Vec<u8> {
    noise(seed, 700_000).map(|chunk| chunk.unwrap().to_vec()).concat().await
}

/// Noise is stored as it is.
async fn store_has(rig: &Rig, seed: u64) -> bool {
    let (files, content) = (files_under(&rig.path("data/store")), content(seed).await);
    content
        .chunks(1 << 16)
        .any(|block| files.iter().any(|file| memchr::memmem::find(file, &block[..32]).is_some()))
}

/// One turn that leaves exactly these files, each named after the seed of its content.
async fn keep_only(holdover: &Holdover, name: &str, seeds: &[u64]) {
    let lease = acquire(holdover, name).await;
    let present = Vec::from_iter(
        lease
            .list("")
            .await
            .unwrap()
            .into_iter()
            .map(|it| it.name.to_str().unwrap().parse::<u64>().unwrap()),
    );
    for seed in present.iter().filter(|seed| !seeds.contains(seed)) {
        sh(&lease, &format!("rm {seed}")).await;
    }
    for seed in seeds.iter().filter(|seed| !present.contains(seed)) {
        lease.write(seed.to_string(), &content(*seed).await).await.unwrap();
    }
    lease.release().await.unwrap();
}

async fn assert_whole(holdover: &Holdover, name: &str, seeds: &[u64]) {
    for seed in seeds {
        let stored =
            bytes_of(holdover.read_snapshot(&scope(name), LATEST, seed.to_string()).await).await;
        assert!(stored == content(*seed).await, "{name} has lost {seed}");
    }
    assert_eq!(holdover.verify(None).await.unwrap().damaged, []);
}

#[tokio::test]
async fn a_fork_stores_only_its_own_changes_and_outlives_its_sources_collection() {
    let rig = Rig::new(KEEP_ONE).await;
    let holdover = rig.start().await;
    keep_only(&holdover, "source", &[1, 2, 3, 4]).await;
    keep_only(&holdover, "source", &[1]).await;
    let before = stored_bytes(&rig);
    holdover.fork(&scope("source"), LATEST, "fork").await.unwrap();
    turn(&holdover, "fork", "mv 1 moved; cp moved 1").await;
    assert!(stored_bytes(&rig) - before < 16 << 10, "{}", stored_bytes(&rig) - before);

    // The source has this too, in a snapshot that is about to go.
    let lease = acquire(&holdover, "fork").await;
    lease.write("2", &content(2).await).await.unwrap();
    keep_only(&holdover, "source", &[5]).await;
    assert!(!holdover.gc().await.unwrap().removed.is_empty());
    assert_eq!(numbers(&holdover, "source").await, [3, 2], "the pinned one is kept");
    assert!(!store_has(&rig, 3).await, "the rest of its pack is not");
    // Its owner still knows the source's old packs.
    assert!(lease.release().await.unwrap().bytes_written < 800_000);
    holdover.stop(&scope("fork")).await.unwrap();
    assert_eq!(turn(&holdover, "fork", "cmp 1 moved; ls").await, "1\n2\nmoved");
    assert_whole(&holdover, "fork", &[1, 2]).await;

    holdover.delete(&scope("fork")).await.unwrap();
    holdover.gc().await.unwrap();
    assert!(numbers(&holdover, "source").await == [3] && !store_has(&rig, 1).await);
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_deleted_source_keeps_only_what_its_forks_need_and_goes_with_the_last() {
    let rig = Rig::new("").await;
    let holdover = rig.start().await;
    keep_only(&holdover, "source", &[1, 2, 3, 4, 5]).await;
    keep_only(&holdover, "source", &[1, 2, 3, 4]).await;
    for name in ["one", "two"] {
        holdover.fork(&scope("source"), LATEST, name).await.unwrap();
    }
    keep_only(&holdover, "source", &[6]).await;
    holdover.delete(&scope("source")).await.unwrap();
    assert_eq!(code(holdover.status(&scope("source")).await), "scope_not_found");
    assert_eq!(holdover.scopes("default", "", 9).await.unwrap().len(), 2);
    assert_eq!(turn(&holdover, "source", "ls").await, "", "its name is free");
    holdover.delete(&scope("source")).await.unwrap();
    assert!(holdover.gc().await.unwrap().skipped.is_empty());
    assert!(!store_has(&rig, 5).await && !store_has(&rig, 6).await);
    assert_whole(&holdover, "one", &[1, 2, 3, 4]).await;

    // A file that only deleted scopes have had does not live on through a chain of them.
    keep_only(&holdover, "one", &[1, 7]).await;
    holdover.fork(&scope("one"), LATEST, "grandchild").await.unwrap();
    for name in ["one", "two"] {
        holdover.delete(&scope(name)).await.unwrap();
    }
    assert!(holdover.gc().await.unwrap().skipped.is_empty());
    assert!(!store_has(&rig, 2).await);
    assert_whole(&holdover, "grandchild", &[1, 7]).await;
    holdover.delete(&scope("grandchild")).await.unwrap();
    assert!(rig.stored_scopes().is_empty());
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_long_chain_of_forks_is_shortened() {
    let rig = Rig::new("").await;
    let holdover = rig.start().await;
    keep_only(&holdover, "0", &[1]).await;
    for number in 1..8 {
        holdover
            .fork(&scope(&(number - 1).to_string()), LATEST, &number.to_string())
            .await
            .unwrap();
    }
    holdover.gc().await.unwrap();
    let all = holdover.scopes("default", "", 9).await.unwrap();
    let with_a_copy = all.iter().filter(|it| it.stored_bytes > 0).map(|it| it.scope.name());
    assert_eq!(Vec::from_iter(with_a_copy), ["0", "5"]);
    for number in 0..5 {
        holdover.delete(&scope(&number.to_string())).await.unwrap();
    }
    holdover.gc().await.unwrap();
    assert_eq!(rig.stored_scopes().len(), 3);
    assert_whole(&holdover, "7", &[1]).await;
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_fork_that_the_catalog_has_forgotten_keeps_its_source() {
    let rig = Rig::new(KEEP_ONE).await;
    let holdover = rig.start().await;
    keep_only(&holdover, "source", &[1]).await;
    rig.close(holdover).await;
    let earlier = std::fs::read(rig.path("data/catalog.db")).unwrap();
    rig.cli(&["fork", "source", "fork"]).await;
    for undo in [&["rm", "source"], &["ls", "--json"]] {
        std::fs::write(rig.path("data/catalog.db"), &earlier).unwrap();
        rig.cli(undo).await;
    }
    let holdover = rig.start().await;
    assert_whole(&holdover, "fork", &[1]).await;
    assert_eq!(code(holdover.snapshots(&scope("source")).await), "scope_not_found");
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_fork_whose_source_has_lost_a_pack_is_saved_afresh_and_no_other_is_made() {
    let rig = Rig::new("").await;
    let holdover = rig.start().await;
    keep_only(&holdover, "source", &[1]).await;
    holdover.stop(&scope("source")).await.unwrap();
    holdover.fork(&scope("source"), LATEST, "fork").await.unwrap();
    let lease = acquire(&holdover, "fork").await;
    std::fs::remove_file(&rig.packs()[0]).unwrap();
    assert!(lease.release().await.unwrap().bytes_written > 700_000);
    assert!(
        bytes_of(holdover.read_snapshot(&scope("fork"), LATEST, "1").await).await
            == content(1).await
    );
    assert_eq!(code(holdover.fork(&scope("source"), LATEST, "late").await), "snapshot_corrupt");
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_backup_shares_what_its_forks_share() {
    let rig = Rig::new("").await;
    let holdover = rig.start().await;
    keep_only(&holdover, "z-source", &[1]).await;
    for name in ["a", "b", "c"] {
        holdover.fork(&scope("z-source"), LATEST, name).await.unwrap();
    }
    holdover.delete(&scope("z-source")).await.unwrap();
    let report = holdover.backup(rig.path("backup")).await.unwrap();
    assert!(
        report.scopes == 3 && report.bytes < 800_000 && report.skipped.is_empty(),
        "{report:?}"
    );
    // It reads back what the forks rest on, though that is no scope's head.
    let mut pack = std::fs::read(&rig.packs()[0]).unwrap();
    pack[1000] ^= 1;
    std::fs::write(&rig.packs()[0], pack).unwrap();
    assert_eq!(holdover.backup(rig.path("damaged")).await.unwrap().skipped.len(), 3);
    rig.close(holdover).await;
    std::fs::remove_dir_all(rig.path("data")).unwrap();
    std::fs::rename(rig.path("backup"), rig.path("data")).unwrap();
    let holdover = rig.start().await;
    holdover.gc().await.unwrap();
    assert_whole(&holdover, "b", &[1]).await;
    rig.close(holdover).await;
}

#[tokio::test]
async fn the_pool_holds_its_seed_and_gives_it_to_no_other_tenant() {
    let settings = "templates.seeded.seed_scope = { scope = 'seed' }\ntemplates.seeded.pool = 1";
    let rig = Rig::new(settings).await;
    let holdover = rig.start().await;
    let holding = async |file: &str| {
        let mut found = None;
        until("the pool holds the seed", async || {
            let taken = Vec::from_iter(
                holdover
                    .scopes("default", "", 9)
                    .await
                    .unwrap()
                    .into_iter()
                    .filter_map(|it| it.container),
            );
            found = rig.containers().await.into_iter().find(|name| !taken.contains(name));
            let Some(name) = &found else { return false };
            let look =
                tokio::process::Command::new("docker").args(["exec", name, "ls", file]).output();
            look.await.unwrap().status.success()
                && metric(&holdover, "pooled_containers").await == 1
        })
        .await;
        found.unwrap()
    };
    let take = async |name: &str| {
        let lease = holdover.acquire(scope(name)).template("seeded").await.unwrap();
        let seen =
            (lease.start(), sh(&lease, "echo $(ls)").await, container_of(&holdover, name).await);
        assert!(lease.release().await.unwrap().bytes_written < 4096);
        seen
    };
    keep_only(&holdover, "seed", &[1]).await;
    let pooled = holding("/workspace/1").await;
    assert_eq!(take("first").await, (Start::New, "1".into(), pooled));

    // It follows the seed, and a scope that began with an earlier snapshot can still use it.
    holdover.stop(&scope("first")).await.unwrap();
    keep_only(&holdover, "seed", &[2]).await;
    let pooled = holding("/workspace/2").await;
    assert_eq!(take("first").await, (Start::Restored, "1".into(), pooled));

    holding("/workspace/2").await;
    let theirs = |name| scope(name).in_tenant("other");
    holdover.import(&theirs("seed"), None, once(vec![0; 1024])).await.unwrap();
    let lease = holdover.acquire(theirs("new")).template("seeded").await.unwrap();
    assert_eq!(sh(&lease, "ls").await, "");
    drop(lease);
    rig.close(holdover).await;
}

//! A rollback keeps its container wherever that gives what a new one would have.

use holdover::{Holdover, Lifetime, Start};

use crate::filesystem::{as_docker_sees_it, assert_same, image_with_trees, random_operation};
use crate::support::*;

on_both!(a_rollback_keeps_its_container);

/// Says whether it kept the container.
async fn roll_back(holdover: &Holdover, name: &str, number: u64) -> bool {
    let before = container_of(holdover, name).await;
    holdover.rollback(&scope(name), number).await.unwrap();
    holdover.status(&scope(name)).await.unwrap().container == Some(before)
}

async fn a_rollback_keeps_its_container(image: &str) {
    let rig = Rig::on(image, "").await;
    let holdover = rig.start().await;
    for files in [["kept", "folder/one"], ["folder/one", "folder/two"], ["new/three", "/outside"]] {
        let lease = acquire(&holdover, "a").await;
        for file in files {
            lease.append(file, "line\n").await.unwrap();
        }
        lease.release().await.unwrap();
    }
    assert!(roll_back(&holdover, "a", 1).await);
    let lease = acquire(&holdover, "a").await;
    assert_eq!(
        (lease.start(), lease.read("folder/one").await.unwrap()),
        (Start::Restored, b"line\n".into())
    );
    for gone in ["folder/two", "new", "/outside"] {
        assert!(lease.stat(gone).await.unwrap_err().is_not_found(), "{gone}");
    }
    assert_eq!(lease.release().await.unwrap().snapshot, 4, "it holds exactly that snapshot");
    assert!(roll_back(&holdover, "a", 3).await);
    assert_eq!(acquire(&holdover, "a").await.read("folder/one").await.unwrap(), b"line\nline\n");
    rig.close(holdover).await;
}

#[tokio::test]
async fn random_rollbacks_give_what_a_new_container_has() {
    let image = image_with_trees().await;
    let rig = Rig::on(&image.0, "").await;
    let holdover = rig.start().await;
    let (mut random, mut seen, mut history, mut kept) =
        (fastrand::Rng::with_seed(5), Vec::new(), String::new(), 0);
    // Once the image's own files have been replaced, no rollback needs them.
    turn(&holdover, "a", "find /opt /etc/deep -exec touch {} +").await;
    for _ in 0..6 {
        for _ in 0..2 {
            let script: String = (0..10).map(|_| random_operation(&mut random) + "\n").collect();
            let lease = acquire(&holdover, "a").await;
            lease.exec(&script).await.unwrap();
            let number = lease.release().await.unwrap().snapshot;
            seen.push((number, as_docker_sees_it(&holdover, "a").await));
            history += &script;
        }
        let (number, expected) = random.choice(&seen).unwrap();
        kept += u32::from(roll_back(&holdover, "a", *number).await);
        let lease = acquire(&holdover, "a").await;
        assert_eq!(lease.checkpoint().await.unwrap().changed_files, 0);
        assert_same(expected, &as_docker_sees_it(&holdover, "a").await, &history);
    }
    assert!(kept >= 5, "only {kept} kept their container");
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_rollback_leaves_nothing_that_a_new_container_would_lack() {
    let rig =
        Rig::on(DEBIAN, "sandbox.exclude = ['/workspace/cache', '/tmp', '/usr/share/doc']").await;
    let holdover = rig.start().await;
    let look = "ls -A /dev /dev/shm /tmp /usr/share/doc /workspace; cat /etc/hosts /etc/debian_version; tail -n +2 /proc/sysvipc/shm; ! grep -sl sleep /proc/*/comm";
    let fresh = turn(&holdover, "a", look).await;
    let socket = "python3 -Bc \"import socket; socket.socket(socket.AF_UNIX).bind('socket')\"";
    let (kept, replaced) = (true, false);
    for (script, is_kept) in [
        ("touch /dev/shm/left /tmp/left; mkdir -p cache/deep", kept),
        ("echo changed > /etc/debian_version", replaced),
        ("touch /usr/share/doc/left", replaced),
        ("echo 127.0.0.2 other >> /etc/hosts", replaced),
        ("touch /dev/left", replaced),
        ("python3 -Bc 'import ctypes; ctypes.CDLL(None).shmget(7, 4096, 0o1600)'", replaced),
        (socket, replaced),
    ] {
        turn(&holdover, "a", &format!("touch file; {script}")).await;
        assert_eq!(roll_back(&holdover, "a", 1).await, is_kept, "{script}");
        assert_eq!(turn(&holdover, "a", look).await, fresh, "{script}");
    }

    // Somebody else has changed it since its last save.
    docker(&["exec", &container_of(&holdover, "a").await, "touch", "/workspace/intruder"]).await;
    assert_eq!(roll_back(&holdover, "a", 1).await, replaced);
    let lease = acquire(&holdover, "a").await;
    assert_eq!(sh(&lease, look).await, fresh);

    // A service ends, and starts again on the old files.
    lease
        .start_process("web", "ls > /dev/shm/saw; exec sleep 600", Lifetime::Workspace)
        .await
        .unwrap();
    until_exists(&lease, "/dev/shm/saw").await;
    let service = sh(&lease, "touch later; until grep -sl sleep /proc/*/comm; do :; done").await;
    lease.release().await.unwrap();
    assert_eq!(roll_back(&holdover, "a", 1).await, kept);
    assert_ne!(
        turn(
            &holdover,
            "a",
            "until grep -sl sleep /proc/*/comm; do :; done; [ ! -s /dev/shm/saw ]"
        )
        .await,
        service
    );
    holdover.stop(&scope("a")).await.unwrap();
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_rollback_spares_the_hosts_files_and_no_folder_of_its_own() {
    let mut rig = Rig::new("").await;
    std::fs::create_dir(rig.path("host")).unwrap();
    rig.configure(&format!(
        "sandbox.mounts = [{{ from = {:?}, to = '/dev/shm', writable = true }}]\nsandbox.exclude = ['/workspace/project/cache']",
        rig.path("host")
    ));
    let holdover = rig.start().await;
    turn(&holdover, "a", "true").await;
    turn(&holdover, "a", "mkdir -p project/cache; touch project/file /dev/shm/theirs").await;
    assert!(roll_back(&holdover, "a", 1).await);
    assert_eq!(turn(&holdover, "a", "ls /dev/shm; ls").await, "theirs");
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_rollback_reads_only_what_it_does_not_share_with_the_head() {
    let rig = Rig::new("").await;
    let holdover = rig.start().await;
    turn(&holdover, "a", "head -c 300000 /dev/urandom > large").await;
    for text in ["one", "two"] {
        turn(&holdover, "a", &format!("head -c 3000 /dev/urandom > small; echo {text} > name"))
            .await;
    }
    let spoil = |pack: usize| {
        let path = &rig.packs()[pack];
        let mut bytes = std::fs::read(path).unwrap();
        bytes[1000] ^= 1;
        let modified = path.metadata().unwrap().modified().unwrap();
        std::fs::write(path, bytes).unwrap();
        std::fs::File::open(path).unwrap().set_modified(modified).unwrap();
    };
    spoil(0);
    assert!(roll_back(&holdover, "a", 2).await);
    spoil(0);
    spoil(2);
    assert_eq!(code(holdover.rollback(&scope("a"), 3).await), "snapshot_corrupt");
    assert_eq!(turn(&holdover, "a", "cat name").await, "one");
    rig.close(holdover).await;
}

//! A real power cut, and a disk that is really full.

use std::path::PathBuf;

use holdover::{EventKind, Origin};
use serde_json::json;

use crate::support::*;
use crate::{cut_power, sync_engine};

const WRITE: &str = "tee -a MEMORY.md /etc/outside";
const READ: &str = "cat MEMORY.md /etc/outside";

/// One whose image is safely on the engine's disk.
async fn rig() -> Rig {
    let rig = Rig::new("").await;
    sync_engine().await;
    rig
}

#[tokio::test]
async fn power_cut_leaves_each_scope_with_exactly_what_had_a_receipt() {
    for lose_journal in [false, true] {
        let rig = rig().await;
        let server = Server::start(&rig).await;
        for name in ["idle", "leased"] {
            server.sh(&format!("/v1/scopes/{name}"), &format!("echo receipt | {WRITE}")).await;
        }
        let lease = server.acquire("leased").await;
        server
            .sh(&lease, "echo flushed > flushed; sync flushed .; echo acknowledged >> MEMORY.md")
            .await;
        server.kill().await;
        cut_power(lose_journal).await;

        let holdover = rig.start().await;
        for name in ["idle", "leased"] {
            assert_eq!(
                turn(&holdover, name, &format!("{READ}; ls")).await,
                "receipt\nreceipt\nMEMORY.md"
            );
        }
        assert_eq!(numbers(&holdover, "idle").await, [1]);
        assert_eq!(saved(&holdover, "leased", "rescued-2", "flushed").await, "flushed\n");
        holdover.gc().await.unwrap();
        rig.close(holdover).await;
    }
}

#[tokio::test]
async fn power_cut_under_a_lease_gives_no_receipt() {
    let rig = rig().await;
    let holdover = rig.start().await;
    let mut events = holdover.events();
    for name in ["idle", "leased"] {
        turn(&holdover, name, &format!("echo receipt | {WRITE}")).await;
    }
    let lease = acquire(&holdover, "leased").await;
    sh(&lease, &format!("echo acknowledged | {WRITE}; touch new")).await;
    cut_power(false).await;

    assert_eq!(code(lease.release().await), "sandbox_lost");
    next_event(&mut events, |kind| matches!(kind, EventKind::Rescued { .. }).then_some(())).await;
    for name in ["idle", "leased"] {
        assert_eq!(turn(&holdover, name, READ).await, "receipt\nreceipt");
    }
    assert_eq!(holdover.snapshots(&scope("leased")).await.unwrap()[0].origin, Origin::Rescue);
    rig.close(holdover).await;
}

#[tokio::test]
async fn power_cut_spares_a_container_that_was_stopped_in_good_order() {
    let rig = rig().await;
    let server = Server::start(&rig).await;
    server.sh(&server.acquire("a").await, &format!("echo unsaved | {WRITE}")).await;
    server.kill().await;
    docker(&["stop", &rig.containers().await[0]]).await;
    cut_power(false).await;
    assert_eq!(rig.cli(&["run", "a", "--", "sh", "-c", READ]).await, "unsaved\nunsaved\n");
    rig.assert_nothing_left().await;
}

/// A filesystem of 4 MiB, until it is dropped.
struct SmallDisk(PathBuf);

impl Drop for SmallDisk {
    fn drop(&mut self) {
        drop(std::process::Command::new("umount").arg("-l").arg(&self.0).status());
    }
}

#[tokio::test]
async fn a_full_data_directory_can_be_collected_deleted_from_and_started_on() {
    for (bytes, is_rewritten) in [(20_000, true), (150_000, false)] {
        let mut rig = Rig::unopened(BUSYBOX, "");
        let disk = SmallDisk(rig.path("data"));
        std::fs::create_dir(&disk.0).unwrap();
        run("mount", &[&"-t", &"tmpfs", &"-o", &"size=4m", &"small", &disk.0]).await;
        let holdover = rig.start().await;
        rig.store_id = holdover.store_id().to_owned();
        turn(&holdover, "kept", "echo kept > file").await;
        rig.close(holdover).await;

        let server = Server::start(&rig).await;
        let name = if is_rewritten { "file" } else { "$(mktemp -p .)" };
        let grow = json!({"command": format!("head -c {bytes} /dev/urandom > {name}")});
        let fill = async {
            while server.post("/v1/scopes/full/exec", grow.clone()).await.status == 200 {}
        };
        tokio::time::timeout(PATIENCE, fill).await.unwrap();
        // Something else takes the rest.
        drop(std::fs::write(disk.0.join("other"), vec![1; 4 << 20]));
        server.kill().await;

        rig.cli(&["gc"]).await;
        let server = Server::start(&rig).await;
        if is_rewritten {
            server.sh("/v1/scopes/full", "echo saved > file").await;
        }
        rig.cli(&["rm", "full"]).await;
        assert_eq!(server.sh("/v1/scopes/kept", "echo more >> file; cat file").await, "kept\nmore");
        rig.cli(&["verify"]).await;
        server.stop(&rig).await;
    }
}

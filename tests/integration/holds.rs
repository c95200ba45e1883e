//! A background write is never lost in silence.

use holdover::{Error, Hold};
use tokio::sync::oneshot;

use crate::support::*;

#[tokio::test]
async fn the_receipt_names_every_hold_that_did_not_finish() {
    let rig = Rig::new("").await;
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    lease.hold("done").await.unwrap().done().await.unwrap();
    drop(lease.hold("dropped").await.unwrap());

    let hold = lease.hold("died with its runtime").await.unwrap();
    let worker = std::thread::spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime.spawn(async move {
            std::future::pending::<()>().await;
            hold.done().await
        });
    });
    worker.join().unwrap();

    let succeeds = lease.spawn("succeeded", async |hold| hold.write("file", "kept").await);
    succeeds.await.unwrap().await.unwrap().unwrap();
    let needs_no_hold = lease.spawn("unused", |_| async { Ok::<_, Error>(()) });
    needs_no_hold.await.unwrap().await.unwrap().unwrap();
    let fails = lease.spawn("failed", async |hold| hold.read("missing").await);
    fails.await.unwrap().await.unwrap().unwrap_err();
    let panics = lease
        .spawn("panicked", async |hold| hold.read("missing").await.map(Ok::<_, Error>).unwrap());
    assert_eq!(code(panics.await.unwrap().await), "task_panicked");
    let wait = async |hold: Hold| {
        std::future::pending::<()>().await;
        hold.done().await
    };
    let aborted = lease.spawn("aborted", wait).await.unwrap();
    aborted.abort();
    aborted.await.unwrap_err();
    // A task that gives its hold up does not keep the scope while it runs on.
    let (finish, finished) = oneshot::channel::<()>();
    let runs_on = async |hold| {
        drop(hold);
        finished.await
    };
    lease.spawn("dropped early", runs_on).await.unwrap();

    let mut receipt = lease.release().await.unwrap();
    receipt.unfinished_holds.sort();
    assert_eq!(
        receipt.unfinished_holds,
        ["aborted", "died with its runtime", "dropped", "dropped early", "failed", "panicked"]
    );
    assert!(!receipt.forced && finish.send(()).is_ok());
    assert!(holdover.metrics().await.unwrap().contains("holdover_unfinished_holds_total 6"));
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_release_for_the_holder_ends_its_commands_and_leaves_its_holds_their_time() {
    let rig = Rig::new("sandbox.max_defer = '1h'").await;
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    let hold = lease.hold("flush").await.unwrap();
    let stuck = lease.exec("touch stuck; exec sleep 500");
    let held = hold.exec("touch held; until [ -e go ]; do sleep 0.01; done; echo flushed > file");
    let release = async {
        until_exists(&hold, "stuck").await;
        until_exists(&hold, "held").await;
        assert!(holdover.release(&scope("a")).await.unwrap());
        until("the command has ended", async || {
            sh(&hold, "ps | grep -c '[s]leep 500' || true").await == "0"
        })
        .await;
        hold.write("go", "").await.unwrap();
    };
    let (stuck, held, ()) = tokio::join!(stuck, held, release);
    assert!(code(stuck) == "lease_ended" && held.unwrap().status.success());
    hold.done().await.unwrap();
    let receipt = lease.outcome().await.unwrap();
    assert!(receipt.forced && receipt.abandoned_holds.is_empty());
    assert_eq!(turn(&holdover, "a", "cat file").await, "flushed");
    rig.close(holdover).await;
}

#[tokio::test]
async fn discard_and_delete_end_a_save_that_does_not_end() {
    let rig = Rig::new("store_timeout = '1h'").await;
    let (holdover, store) = rig.start_with_faulty_store().await;
    turn(&holdover, "a", "echo saved > file").await;
    for way_out in ["discard", "delete"] {
        let lease = acquire(&holdover, "a").await;
        assert_eq!(sh(&lease, "cat file; echo unsaved > file").await, "saved");
        store.gate(&[Op::Put]);
        let release = lease.release();
        store.until_gated().await;
        store.gate(&[]);
        match way_out {
            "discard" => holdover.discard(&scope("a")).await.unwrap(),
            _ => {
                let (name, open) = (scope("a"), async {
                    drop(release.clone().await);
                    store.heal()
                });
                tokio::join!(holdover.delete(&name), open).0.unwrap()
            }
        }
        assert_eq!(code(release.await), "save_cancelled");
        store.heal();
    }
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_clone_of_a_hold_keeps_it() {
    let rig = Rig::new("").await;
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    let clone = lease.hold("flush").await.unwrap().clone();
    let release = lease.release();
    clone.write("file", "kept").await.unwrap();
    clone.done().await.unwrap();
    assert!(release.await.unwrap().unfinished_holds.is_empty());
    assert_eq!(turn(&holdover, "a", "cat file").await, "kept");
    rig.close(holdover).await;
}

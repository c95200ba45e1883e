//! A background write is never lost in silence.

use std::time::{Duration, Instant, SystemTime};

use futures_util::FutureExt;
use holdover::{Error, Hold};
use serde_json::json;
use tokio::sync::oneshot;

use crate::support::*;

async fn the_receipt_names_every_hold_that_did_not_finish(image: &str) {
    let rig = Rig::on(image, "").await;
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

async fn a_clone_of_a_hold_keeps_it(image: &str) {
    let rig = Rig::on(image, "").await;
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

async fn a_hold_hears_when_it_is_wanted_and_when_it_ends(image: &str) {
    let rig = Rig::on(image, "sandbox.max_defer = '1h'").await;
    let (holdover, hour) = (rig.start().await, Duration::from_secs(3600));
    let lease = acquire(&holdover, "a").await;
    let hold = lease.hold("flush").await.unwrap();
    assert_eq!(hold.deadline(), None);
    let before = Instant::now();
    lease.release();
    assert!((before + hour..=Instant::now() + hour).contains(&hold.deadline().unwrap()));
    // A caller who does not wait is no reason to hurry.
    assert_eq!(code(holdover.acquire(scope("a")).wait(Duration::ZERO).await), "scope_busy");
    hold.renew().await.unwrap();
    assert!(hold.wanted().now_or_never().is_none() && hold.ended().now_or_never().is_none());

    let flush = async {
        hold.wanted().await;
        hold.write("memory", "flushed").await.unwrap();
        hold.clone().done().await.unwrap();
        hold.ended().await;
    };
    let (next, ()) =
        tokio::join!(holdover.acquire(scope("a")).max_defer(Duration::from_millis(50)), flush);
    let next = next.unwrap();
    assert_eq!(next.read("memory").await.unwrap(), b"flushed");

    let abandoned = next.hold("abandoned").await.unwrap();
    assert!(!abandoned.is_wanted());
    let release = next.release();
    abandoned.ended().await;
    assert!(abandoned.deadline().unwrap() <= Instant::now());
    assert_eq!(release.await.unwrap().abandoned_holds, ["abandoned"]);

    // A lease cannot have more time than its template gives, and closing wants the scope too.
    let last = holdover.acquire(scope("a")).max_defer(hour * 9).await.unwrap();
    let hold = last.hold("at close").await.unwrap();
    let release = last.release();
    assert!(hold.deadline().unwrap() <= Instant::now() + hour);
    let flush = async {
        hold.wanted().await;
        assert!(hold.deadline().unwrap() <= Instant::now() + holdover.settings().shutdown_timeout);
        hold.done().await.unwrap();
    };
    tokio::join!(rig.close(holdover.clone()), flush);
    assert!(!release.await.unwrap().forced);
}

async fn a_timed_out_acquire_says_who_has_the_scope_and_since_when(image: &str) {
    let rig = Rig::on(image, "sandbox.max_defer = '1h'").await;
    let (holdover, before) = (rig.start().await, SystemTime::now());
    let lease = holdover.acquire(scope("a")).label("parent").await.unwrap();
    let refusal =
        async || holdover.acquire(scope("a")).wait(Duration::from_millis(1)).await.unwrap_err();
    let error = refusal().await;
    let Error::ScopeBusy(Some(holder)) = &error else { panic!("{error}") };
    let since = holder.since.unwrap();
    assert!((before..SystemTime::now()).contains(&since));
    let expected = format!(
        "by the lease \"parent\" ({:.8}) since {}",
        lease.id(),
        humantime::format_rfc3339_seconds(since)
    );
    assert!(
        error.to_string().contains(&expected) && error.to_string().contains("`child`"),
        "{error}"
    );

    let hold = lease.hold("memory-flush").await.unwrap();
    lease.release();
    until_state(&holdover, "a", holdover::ScopeState::Draining).await;
    assert!(refusal().await.to_string().contains(r#"waits for its holds ["memory-flush"]"#));
    assert_eq!(code(holdover.acquire(scope("b")).label("two\nlines").await), "invalid_request");
    drop(hold);
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_hold_is_wanted_by_another_process_which_is_told_who_has_the_scope() {
    let rig = Rig::new("sandbox.max_defer = '1h'").await;
    let (first, second) = (rig.start().await, rig.start().await);
    let hold = acquire(&first, "a").await.hold("flush").await.unwrap();
    let refusal = second.acquire(scope("a")).wait(Duration::ZERO).await.unwrap_err().to_string();
    assert!(
        refusal.contains(&format!("by the process {} since 20", std::process::id())),
        "{refusal}"
    );
    let flush = async {
        hold.wanted().await;
        hold.write("memory", "flushed").await.unwrap();
        hold.done().await.unwrap();
    };
    assert_eq!(tokio::join!(turn(&second, "a", "cat memory"), flush).0, "flushed");
    first.close().await.unwrap();
    rig.close(second).await;
}

#[tokio::test]
async fn over_http_a_hold_can_wait_until_it_is_wanted() {
    let rig = Rig::new("").await;
    let server = Server::start(&rig).await;
    let asked = json!({"scope": "a", "label": "chat", "max_defer_ms": 20_000});
    let lease = format!(
        "/v1/leases/{}",
        server.post("/v1/leases", asked).await.expect(201)["id"].as_str().unwrap()
    );
    let hold = server.hold(&lease, "flush").await;
    let calm = json!({"label": "flush", "wanted": false, "remaining_ms": null});
    assert_eq!(server.get(&format!("{hold}?until=wanted&wait_ms=1")).await.expect(200), calm);
    let busy = server.post("/v1/leases", json!({"scope": "a", "wait_ms": 0})).await;
    assert!(busy.refused(409, "scope_busy").contains("the lease \"chat\""));

    server.post(&format!("{lease}/release"), json!({})).await.expect(202);
    let flush = async {
        let status = server.get(&format!("{hold}?until=wanted")).await.expect(200);
        assert!(status["wanted"] == true && status["remaining_ms"].as_u64().unwrap() <= 20_000);
        let ended = format!("{hold}?until=ended");
        let (ended, done) = tokio::join!(server.get(&ended), server.delete(&hold));
        ended.refused(410, "lease_ended");
        done.expect(204);
    };
    tokio::join!(server.sh("/v1/scopes/a", "true"), flush);
    server.stop(&rig).await;
}

on_both!(
    the_receipt_names_every_hold_that_did_not_finish,
    a_clone_of_a_hold_keeps_it,
    a_hold_hears_when_it_is_wanted_and_when_it_ends,
    a_timed_out_acquire_says_who_has_the_scope_and_since_when,
);

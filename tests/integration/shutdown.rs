//! Closing.

use futures_util::StreamExt;
use holdover::{Error, ScopeState, SnapshotRef};
use serde_json::json;
use tokio::sync::oneshot;

use crate::support::*;

#[tokio::test]
async fn closing_fails_waiters_lets_leases_and_holds_finish_and_saves() {
    let rig = Rig::new("").await;
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    let hold = lease.hold("flush").await.unwrap();
    let waiter = tokio::spawn(holdover.acquire(scope("a")).into_future());
    until_waiting(&holdover, "a", 1).await;

    let meanwhile = async {
        assert_eq!(code(waiter.await.unwrap()), "closed");
        assert_eq!(code(holdover.acquire(scope("b")).await), "closed");
        let late_events = holdover.events();
        lease.write("file", "lease ").await.unwrap();
        lease.release();
        hold.append("file", "and hold").await.unwrap();
        drop(hold);
        late_events.collect::<Vec<_>>().await.pop().unwrap()
    };
    let (first, second, last_event) = tokio::join!(holdover.close(), holdover.close(), meanwhile);
    assert!(first.is_ok() && second.is_ok() && holdover.close().await.is_ok());
    assert_eq!(
        (
            code(last_event),
            code(lease.exec("true").await),
            code(holdover.status(&scope("a")).await)
        ),
        ("closed", "lease_ended", "closed")
    );
    assert_eq!(code(holdover.export(&scope("a"), SnapshotRef::Latest, "").await), "closed");
    assert_eq!(lease.release().await.unwrap().snapshot, 1);
    rig.assert_nothing_left().await;
    assert_eq!(rig.cli(&["cat", "a:/workspace/file"]).await, "lease and hold");
}

#[tokio::test]
async fn closing_cancels_and_joins_what_outlasts_its_budget_but_not_the_callers_own_tasks() {
    let rig = Rig::new("sandbox.max_defer = '200ms'").await;
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    let (guard, mut dropped) = oneshot::channel::<()>();
    let stuck = async move |_hold| {
        let _guard = guard;
        std::future::pending::<holdover::Result<()>>().await
    };
    let task = lease.spawn("stuck", stuck).await.unwrap();
    let execution = lease.stream("echo kept > file; sleep 600").await.unwrap();
    let own = tokio::spawn(std::future::pending::<()>());
    until_exists(&lease, "file").await;

    holdover.close().await.unwrap();
    assert_eq!(
        dropped.try_recv(),
        Err(oneshot::error::TryRecvError::Closed),
        "the task was joined"
    );
    assert_eq!((code(task.await), own.is_finished()), ("closed", false));
    assert_eq!(code(execution.collect::<Vec<_>>().await.pop().unwrap()), "lease_ended");
    assert_eq!(lease.release().await.unwrap().abandoned_holds, ["stuck"]);
    assert_eq!(rig.cli(&["cat", "a:/workspace/file"]).await, "kept\n");
}

#[tokio::test]
async fn a_task_that_holdover_runs_can_close_it() {
    let rig = Rig::new("sandbox.max_defer = '1h'\nshutdown_timeout = '2h'").await;
    let holdover = rig.start().await;
    let (lease, closer) = (acquire(&holdover, "a").await, holdover.clone());
    let write_and_close = async move |hold: holdover::Hold| {
        hold.write("file", "last words").await?;
        closer.close().await
    };
    let task = lease.spawn("closer", write_and_close).await.unwrap();
    assert!(!lease.release().await.unwrap().forced);
    task.await.unwrap().unwrap();
    rig.close(holdover).await;
    assert_eq!(rig.cli(&["cat", "a:/workspace/file"]).await, "last words");
}

#[tokio::test]
async fn what_misses_the_cap_is_reported_and_saved_by_the_next_start() {
    let rig = Rig::new("shutdown_timeout = '500ms'").await;
    let (holdover, store) = rig.start_with_faulty_store().await;
    let lease = acquire(&holdover, "a").await;
    lease.write("file", "kept").await.unwrap();
    store.gate(&[Op::Put]);
    let release = lease.release();
    let Err(Error::NotAllSaved(report)) = holdover.close().await else {
        panic!("the unsaved scope was not reported")
    };
    assert!(
        matches!(&report.unsaved[..], [(name, Error::ShutdownTimedOut)] if *name == scope("a"))
    );
    assert_eq!((code(release.await), rig.containers().await.len()), ("shutdown_timed_out", 1));

    let mut settings = rig.settings();
    settings.shutdown_timeout = PATIENCE;
    rig.close(holdover::Holdover::start(settings).await.unwrap()).await;
    assert_eq!(rig.cli(&["cat", "a:/workspace/file"]).await, "kept");
}

#[tokio::test]
async fn closing_in_mid_start_leaves_nothing() {
    let mut rig = Rig::new("").await;
    let proxy = rig.behind_proxy();
    let holdover = rig.start().await;
    proxy.stall("/containers/create");
    let starting = tokio::spawn(holdover.acquire(scope("a")).into_future());
    proxy.until_stalled().await;
    let let_the_create_land_late = async {
        until_state(&holdover, "a", ScopeState::ShuttingDown).await;
        proxy.heal();
    };
    tokio::join!(rig.close(holdover.clone()), let_the_create_land_late);
    assert_eq!(code(starting.await.unwrap()), "closed");
    assert_eq!(rig.cli(&["ls", "--json"]).await.trim(), "[]");
}

#[tokio::test]
async fn the_server_saves_on_sigterm_and_exits_with_failure_if_it_cannot() {
    let rig = Rig::new("sandbox.max_snapshot_bytes = '1MiB'").await;
    for (size, saved) in [(10, true), (2_000_000, false)] {
        let mut server = Server::start(&rig).await;
        let lease = server.acquire("a").await;
        signal(&server.process, "TERM").await;
        until("it is closing", async || server.get("/healthz").await.body["status"] == "closing")
            .await;
        server.post("/v1/leases", json!({"scope": "b"})).await.refused(503, "closed");
        server.put(&format!("{lease}/files?path=file"), vec![b'x'; size]).await.expect(204);
        server.post(&format!("{lease}/release"), json!({})).await.expect(202);
        assert_eq!(server.process.wait().await.unwrap().success(), saved, "{}", server.log());
        assert_eq!(rig.containers().await.len(), usize::from(!saved));
    }
    assert!(rig.cli(&["ls"]).await.contains("unsaved"));
    rig.cli(&["discard", "a"]).await;
    assert_eq!(rig.cli(&["run", "a", "--", "cat", "file"]).await, "xxxxxxxxxx");
    rig.assert_nothing_left().await;
}

/// It counts the whole process's threads and descriptors, so it runs again in a process of its own.
#[cfg(target_os = "linux")]
#[tokio::test]
async fn closing_leaves_no_thread_descriptor_or_signal_handler() {
    const ALONE: &str = "TEST_RUNS_ALONE";
    if std::env::var_os(ALONE).is_none() {
        let mut again = tokio::process::Command::new(std::env::current_exe().unwrap());
        let output = again
            .args(["--exact", "shutdown::closing_leaves_no_thread_descriptor_or_signal_handler"])
            .env(ALONE, "1")
            .output()
            .await
            .unwrap();
        let stdout = String::from_utf8_lossy(&output.stdout);
        return assert!(stdout.contains("1 passed"), "{stdout}");
    }
    let handlers = || {
        std::fs::read_to_string("/proc/self/status")
            .unwrap()
            .lines()
            .find(|line| line.starts_with("SigCgt"))
            .unwrap()
            .to_owned()
    };
    let count = |folder| std::fs::read_dir(folder).unwrap().count();
    let census = || (count("/proc/self/task"), count("/proc/self/fd"), handlers());
    let before = census();
    let rig = Rig::new("sandbox.pool = 1").await;
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    lease.spawn("task", async |hold| hold.exec("sleep 600 &").await).await.unwrap();
    assert_eq!(handlers(), before.2);
    lease.release();
    holdover.close().await.unwrap();
    // SQLite's thread ends just after its last answer, whose waker keeps a runtime's descriptors.
    until("every thread and descriptor is gone", async || census() == before).await;
    rig.assert_nothing_left().await;
}

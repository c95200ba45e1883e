//! Holds for subagents.

use holdover::{Lifetime, Sandbox};
use serde_json::json;

use crate::own_container::Own;
use crate::support::*;

async fn runs(sandbox: &Sandbox, name: &str) -> bool {
    sandbox.process(name).info().await.unwrap().running
}

async fn a_child_has_the_same_files_and_only_its_own_variables(image: &str) {
    let rig = Rig::on(image, "sandbox.env.SHARED = 'template'").await;
    let holdover = rig.start().await;
    let lease = holdover.acquire(scope("a")).env("SECRET", "parent").await.unwrap();
    let (child, show) =
        (lease.child("sub").env("OWN", "child").await.unwrap(), "echo $SECRET $OWN $SHARED");
    assert_eq!(sh(&lease, show).await, "parent template");
    assert_eq!(sh(&child, show).await, "child template");
    let (through, grandchild) =
        (child.hold("through").await.unwrap(), child.child("below").await.unwrap());
    assert_eq!(sh(&through, show).await, "child template");
    assert_eq!(sh(&grandchild, show).await, "template");
    assert_eq!(code(lease.child("bad").env("A=B", "").await), "invalid_request");

    let release = lease.release();
    sh(&child, "echo $OWN > file").await;
    drop(grandchild);
    tokio::try_join!(child.done(), through.done()).unwrap();
    assert_eq!(release.await.unwrap().unfinished_holds, ["below"]);
    assert_eq!(turn(&holdover, "a", "cat file").await, "child");
    rig.close(holdover).await;
}

async fn a_childs_processes_end_with_it_however_it_ends(image: &str) {
    let rig = Rig::on(image, "").await;
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    let start = async |sandbox: &Sandbox, name| {
        sandbox.start_process(name, "sleep 600", Lifetime::Lease).await
    };
    let [done, dropped] =
        [lease.child("done").await.unwrap(), lease.child("dropped").await.unwrap()];
    for (sandbox, name) in [(&*lease, "parent"), (&done, "done"), (&dropped, "dropped")] {
        start(sandbox, name).await.unwrap();
    }
    let mut streamed = done.stream("echo begun; sleep 600").await.unwrap();
    futures_util::StreamExt::next(&mut streamed).await.unwrap().unwrap();
    done.done().await.unwrap();
    let ended = futures_util::StreamExt::next(&mut streamed).await.unwrap().unwrap();
    assert!(matches!(ended, holdover::ExecEvent::Exit(status) if status.signal == Some(9)));
    assert_eq!(lease.process("done").wait(PATIENCE).await.unwrap().status.unwrap().signal, Some(9));
    assert!(runs(&lease, "dropped").await);
    assert_eq!(code(done.exec("true").await), "lease_ended");

    drop(dropped);
    assert!(!lease.process("dropped").wait(PATIENCE).await.unwrap().running);
    let task = lease
        .child("task")
        .spawn(async move |child| child.start_process("task", "sleep 600", Lifetime::Lease).await);
    task.await.unwrap().await.unwrap().unwrap();
    assert!(!lease.process("task").wait(PATIENCE).await.unwrap().running);
    assert!(runs(&lease, "parent").await);
    drop(streamed);
    assert_eq!(lease.release().await.unwrap().unfinished_holds, ["dropped"]);
    rig.close(holdover).await;
}

on_both!(
    a_child_has_the_same_files_and_only_its_own_variables,
    a_childs_processes_end_with_it_however_it_ends,
);

#[tokio::test]
async fn daemons_that_a_child_left_are_gone_when_it_is_done() {
    let rig = Rig::new("").await;
    let (holdover, own) = (rig.start().await, Own::run(&[]).await);
    for lease in [
        acquire(&holdover, "root").await,
        acquire_as(&holdover, "agent").await,
        holdover.acquire_container(&own.0).await.unwrap(),
    ] {
        let (child, sleepers) =
            (lease.child("sub").await.unwrap(), "ps -o args | grep '^sleep 60' | sort");
        sh(&lease, "(setsid sleep 601 &)").await;
        sh(&child, "(setsid sleep 602 &); env -i sleep 603 &").await;
        sh(&child, "sleep 604 & kill -9 $PPID || true").await;
        until("they have all started", async || sh(&lease, sleepers).await.lines().count() == 4)
            .await;
        child.done().await.unwrap();
        assert_eq!(sh(&lease, sleepers).await, "sleep 601");
        lease.release().await.unwrap();
    }
    rig.close(holdover).await;
}

#[tokio::test]
async fn over_http_a_child_is_a_hold() {
    let rig = Rig::new("").await;
    let server = Server::start(&rig).await;
    let path =
        |kind, answer: Answer| format!("/v1/{kind}/{}", answer.expect(201)["id"].as_str().unwrap());
    let lease = path(
        "leases",
        server.post("/v1/leases", json!({"scope": "a", "env": {"SECRET": "parent"}})).await,
    );
    let asked = json!({"label": "sub", "env": {"OWN": "child"}});
    let child = path("holds", server.post(&format!("{lease}/children"), asked).await);
    assert_eq!(server.sh(&child, "sleep 600 & echo $SECRET $OWN").await, "child");
    server.delete(&child).await.expect(204);
    assert_eq!(server.sh(&lease, "ps -o args | grep -c '^sleep' || true").await, "0");
    assert_eq!(server.release(&lease).await["unfinished_holds"], json!([]));
    server.stop(&rig).await;
}

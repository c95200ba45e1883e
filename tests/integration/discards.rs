//! Throwing a turn away.

use holdover::{Ending, Error, Lifetime, Start};
use serde_json::json;

use crate::own_container::Own;
use crate::support::*;

async fn the_lease_after_a_discard_sees_the_last_snapshot(image: &str) {
    let rig = Rig::on(image, "sandbox.max_defer = '1h'").await;
    let holdover = rig.start().await;
    let first = acquire(&holdover, "a").await;
    first.write("file", "never saved").await.unwrap();
    first.discard().await.unwrap();
    let lease = acquire(&holdover, "a").await;
    assert_eq!((lease.start(), sh(&lease, "ls").await.as_str()), (Start::New, ""));

    sh(&lease, "echo good > file").await;
    let checkpoint = lease.checkpoint().await.unwrap().snapshot;
    sh(&lease, "echo bad > file; echo bad > /tmp/outside").await;
    let (hold, stored) = (
        lease.hold("flush").await.unwrap(),
        holdover.status(&scope("a")).await.unwrap().stored_bytes,
    );
    let (release, next) =
        (lease.release(), tokio::spawn(holdover.acquire(scope("a")).into_future()));
    until_waiting(&holdover, "a", 1).await;
    // It is not too late while holds remain.
    lease.discard().await.unwrap();
    lease.discard().await.unwrap();
    hold.ended().await;
    assert!(matches!(hold.write("late", "").await, Err(Error::LeaseEnded(Ending::Discarded))));
    assert!(matches!(release.await, Err(Error::LeaseEnded(Ending::Discarded))));

    let next = next.await.unwrap().unwrap();
    assert_eq!((next.snapshot(), sh(&next, "cat file").await.as_str()), (Some(checkpoint), "good"));
    assert!(next.stat("/tmp/outside").await.unwrap_err().is_not_found());
    assert_eq!(holdover.status(&scope("a")).await.unwrap().stored_bytes, stored);
    next.release().await.unwrap();
    assert!(matches!(next.discard().await, Err(Error::LeaseEnded(Ending::Released))));
    assert_eq!(numbers(&holdover, "a").await, [checkpoint]);
    rig.close(holdover).await;
}

async fn a_discard_undoes_its_leases_changes_to_services(image: &str) {
    let rig = Rig::on(image, "sandbox.service_grace = 0").await;
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    lease.start_process("old", "sleep 600", Lifetime::Workspace).await.unwrap();
    lease.release().await.unwrap();
    let lease = acquire(&holdover, "a").await;
    lease.process("old").stop().await.unwrap();
    lease.start_process("new", "sleep 600", Lifetime::Workspace).await.unwrap();
    lease.discard().await.unwrap();
    let running = acquire(&holdover, "a").await.processes().await.unwrap();
    assert_eq!(Vec::from_iter(running.iter().map(|process| &process.name)), ["old"]);
    holdover.stop(&scope("a")).await.unwrap();
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_discard_leaves_the_services_of_an_earlier_lease_that_was_not_saved() {
    let holdover = Rig::on(FAKE, "").await.start().await;
    let (fake, lease) =
        (holdover::testing::Fake::of(&holdover).unwrap(), acquire(&holdover, "a").await);
    lease.checkpoint().await.unwrap();
    lease.start_process("earlier", "sleep 600", Lifetime::Workspace).await.unwrap();
    fake.fail_saves(&scope("a"));
    lease.release().await.unwrap_err();
    acquire(&holdover, "a").await.discard().await.unwrap();
    assert!(acquire(&holdover, "a").await.process("earlier").info().await.unwrap().running);
}

on_both!(
    the_lease_after_a_discard_sees_the_last_snapshot,
    a_discard_undoes_its_leases_changes_to_services,
);

#[tokio::test]
async fn earlier_work_that_only_the_container_has_outlives_a_discard() {
    let rig = Rig::new("").await;
    let (holdover, store) = rig.start_with_faulty_store().await;
    turn(&holdover, "unsaved", "echo saved > file").await;
    let lease = acquire(&holdover, "unsaved").await;
    sh(&lease, "echo earlier > file").await;
    store.fail(Op::Put);
    lease.release().await.unwrap_err();
    let lease = acquire(&holdover, "unsaved").await;
    store.heal();
    lease.discard().await.unwrap();
    assert_eq!(turn(&holdover, "unsaved", "cat file").await, "saved");
    assert_eq!(saved(&holdover, "unsaved", "rescued-2", "file").await, "earlier\n");

    turn(&holdover, "damaged", "echo only copy > file").await;
    let lease = acquire(&holdover, "damaged").await;
    std::fs::remove_file(rig.packs().pop().unwrap()).unwrap();
    lease.discard().await.unwrap();
    assert_eq!(saved(&holdover, "damaged", "rescued-2", "file").await, "only copy\n");

    let own = Own::run(&[]).await;
    let borrowed = holdover.acquire_container(&own.0).await.unwrap();
    assert_eq!(code(borrowed.discard().await), "invalid_request");
    borrowed.release().await.unwrap();
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_discard_over_http_or_the_command_line_outlasts_a_crash() {
    let rig = Rig::new("").await;
    let server = Server::start(&rig).await;
    server.sh("/v1/scopes/a", "echo good > file").await;
    assert_eq!(
        rig.cli(&["run", "--discard", "a", "--", "sh", "-c", "echo bad | tee file"]).await,
        "bad\n"
    );
    let lease = server.acquire("a").await;
    assert_eq!(server.sh(&lease, "cat file; echo bad > file").await, "good");
    for _ in 0..2 {
        server.post(&format!("{lease}/discard"), json!({})).await.expect(204);
    }
    let release = server.post(&format!("{lease}/release?wait=true"), json!({})).await;
    assert!(release.refused(410, "lease_ended").contains("discarded"));
    server.kill().await;

    let server = Server::start(&rig).await;
    let lease = server.acquire("a").await;
    assert_eq!(server.sh(&lease, "cat file").await, "good");
    server.release(&lease).await;
    server.post(&format!("{lease}/discard"), json!({})).await.refused(410, "lease_ended");
    server.stop(&rig).await;
}

#[tokio::test]
async fn the_lease_after_a_discard_whose_answer_was_lost_outlasts_a_crash() {
    let rig = Rig::new("").await;
    let server = Server::start(&rig).await;
    server.sh("/v1/scopes/a", "true").await;
    // The catalog reports a failure, and has given the container up by the time that is noted.
    let lose_answer = "
        CREATE TRIGGER refuse BEFORE UPDATE OF replica ON containers WHEN NEW.state = 'empty'
            BEGIN SELECT RAISE(FAIL, 'lost'); END;
        CREATE TRIGGER arrive AFTER UPDATE OF save_error ON containers WHEN NEW.save_error IS NOT NULL
            BEGIN UPDATE containers SET state = 'empty'; END";
    run_sql(&rig, lose_answer.into()).await;
    let discard = format!("{}/discard", server.acquire("a").await);
    assert_eq!(server.post(&discard, json!({})).await.body["code"], "catalog_failed");
    server.sh(&server.acquire("a").await, "echo acknowledged > file").await;
    server.kill().await;

    run_sql(&rig, "DROP TRIGGER refuse; DROP TRIGGER arrive".into()).await;
    let server = Server::start(&rig).await;
    assert_eq!(server.sh("/v1/scopes/a", "cat file").await, "acknowledged");
    server.stop(&rig).await;
}

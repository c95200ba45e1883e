//! Replicas that die, are paused, or lose their database.

use std::sync::Arc;

use holdover::{EventKind, Holdover, Origin, SnapshotRef};
use serde_json::json;

use crate::services::Cluster;
use crate::support::*;

const QUICK: &str = "ownership_ttl = '4s'";

#[tokio::test]
async fn a_dead_replicas_scope_is_taken_over_and_its_unsaved_work_kept_beside() {
    let cluster = Cluster::new().await;
    let (one, two) = (cluster.replica(QUICK).await, cluster.replica(QUICK).await);
    let (doomed, survivor) = (Server::start(&one).await, Server::start(&two).await);
    for name in ["a", "idle", "untouched"] {
        doomed.sh(&format!("/v1/scopes/{name}"), "echo saved > f").await;
    }
    let lease = doomed.acquire("a").await;
    doomed.sh(&lease, "echo unsaved >> f").await;
    doomed.sh(&doomed.acquire("untouched").await, "echo unsaved >> f").await;
    doomed.kill().await;

    let taken = survivor.post("/v1/leases", json!({"scope": "a"})).await.expect(201);
    assert_eq!(
        (&taken["took_over"], &taken["start"], &taken["snapshot"]),
        (&json!(true), &json!("restored"), &json!(1))
    );
    survivor.post(&format!("{lease}/renew"), json!({})).await.refused(410, "lease_ended");
    let lease = format!("/v1/leases/{}", taken["id"].as_str().unwrap());
    survivor.sh(&lease, "echo newer >> f").await;
    survivor.release(&lease).await;
    survivor.sh("/v1/scopes/idle", "true").await;
    // Collection is no takeover, and removes nothing that holds work.
    survivor.post("/v1/gc", json!({})).await.expect(200);
    assert_eq!(two.containers().await.len(), 5);

    let returned = Server::start(&one).await;
    returned.until_logged("side snapshot").await;
    assert_eq!(
        two.cli(&["cat", "a:/workspace/f", "--snapshot", "rescued-3"]).await,
        "saved\nunsaved\n"
    );
    assert_eq!(two.cli(&["cat", "a:/workspace/f"]).await, "saved\nnewer\n");
    assert_eq!(survivor.sh("/v1/scopes/a", "cat f").await, "saved\nnewer");
    assert_eq!(survivor.sh("/v1/scopes/untouched", "cat f").await, "saved\nunsaved");
    until("the stranded containers are gone", async || two.containers().await.len() == 3).await;
    assert_eq!(
        survivor.get("/v1/scopes/idle/snapshots").await.expect(200).as_array().unwrap().len(),
        1
    );
    assert!(returned.terminate().await.success());
    survivor.stop(&two).await;
}

#[tokio::test]
async fn an_owner_that_is_cut_off_refuses_writes_first_and_goes_on_if_nobody_took_over() {
    let cluster = Cluster::new().await;
    let ((one, wire), two) = (cluster.replica_on_a_wire(QUICK).await, cluster.replica(QUICK).await);
    let (first, second) = (one.start().await, two.start().await);
    let (mut events, lease) = (first.events(), acquire(&first, "a").await);
    lease.write("f", "saved").await.and(lease.checkpoint().await).unwrap();
    let is_refused =
        async || lease.renew().await.is_err_and(|error| error.code() == "ownership_lost");

    wire.set(Weather::Silent);
    until("it refuses", is_refused).await;
    wire.set(Weather::Fine);
    until("it goes on", async || lease.append("f", ", unsaved").await.is_ok()).await;

    wire.set(Weather::Silent);
    let taken = acquire(&second, "a").await;
    assert_eq!(code(lease.append("f", ", too late").await), "ownership_lost");
    assert!(taken.took_over());
    taken.append("f", ", newer").await.unwrap();
    let head = taken.release().await.unwrap().snapshot;

    wire.set(Weather::Fine);
    assert_eq!(code(lease.outcome().await), "ownership_lost");
    let side = next_event(&mut events, |kind| {
        if let EventKind::Rescued { snapshot } = kind { Some(snapshot) } else { None }
    })
    .await;
    let read = async |snapshot| {
        String::from_utf8(bytes_of(second.read_snapshot(&scope("a"), snapshot, "f").await).await)
            .unwrap()
    };
    assert_eq!(
        (read(SnapshotRef::Latest).await.as_str(), read(side.into()).await.as_str()),
        ("saved, newer", "saved, unsaved")
    );
    assert_eq!(second.status(&scope("a")).await.unwrap().snapshot, Some(head));
    assert_eq!(second.snapshots(&scope("a")).await.unwrap()[0].origin, Origin::Rescue);
    second.rollback(&scope("a"), side).await.unwrap();
    assert_eq!(turn(&first, "a", "cat f").await, "saved, unsaved");
    second.close().await.unwrap();
    one.close(first).await;
}

#[tokio::test]
async fn a_former_owners_late_commit_and_late_collection_do_no_harm() {
    let folder = tempfile::tempdir().unwrap();
    let cluster = Cluster {
        store_url: format!("file://{}", folder.path().display()),
        ..Cluster::new().await
    };
    let ((one, wire), two) = (cluster.replica_on_a_wire(QUICK).await, cluster.replica(QUICK).await);
    let store = FaultyStore::at(folder.path());
    let (first, second) = (
        Holdover::builder(one.settings())
            .store(Arc::new(store.clone()))
            .on_demand()
            .start()
            .await
            .unwrap(),
        two.start().await,
    );
    turn(&first, "a", "echo saved > f").await;

    let overtake = async |text| {
        store.until_gated().await;
        wire.set(Weather::Silent);
        turn(&second, "a", text).await;
        second.stop(&scope("a")).await.unwrap();
        wire.set(Weather::Fine);
        store.heal();
    };
    // Overtaken at each of its listings in turn.
    let mut depositions = 0;
    for passed in 0.. {
        store.gate(&[Op::List]);
        let mut collection = std::pin::pin!(first.gc());
        let reach_the_listing = async {
            for _ in 0..passed {
                store.until_gated().await;
                store.let_one_pass();
            }
            store.until_gated().await;
        };
        tokio::select! {
            _ = &mut collection => break,
            () = reach_the_listing => {}
        }
        let (report, ()) = tokio::join!(collection, overtake("echo second >> log"));
        let skipped = report.unwrap().skipped;
        depositions += skipped.iter().filter(|one| one.error.code() == "ownership_lost").count();
        assert_eq!(second.verify(None).await.unwrap().damaged, []);
        until("it is back", async || first.stop(&scope("a")).await.is_ok()).await;
    }
    store.heal();
    assert!(depositions > 0);

    let lease = acquire(&first, "a").await;
    sh(&lease, "echo late >> f").await;
    store.gate(&[Op::AfterPut]);
    let (receipt, ()) = tokio::join!(lease.release().into_future(), overtake("echo third >> f"));
    assert_eq!(code(receipt), "ownership_lost");
    assert_eq!(turn(&second, "a", "cat f").await, "saved\nthird");
    drop(first.close().await);
    second.delete(&scope("a")).await.unwrap();
    second.close().await.unwrap();
}

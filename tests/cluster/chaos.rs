//! Three servers take increments in turn, while one is killed, one paused and one cut off.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use futures_util::{StreamExt, stream};
use serde_json::json;
use tokio::sync::watch;

use crate::services::Cluster;
use crate::support::*;

const INCREMENTS: usize = 300;
const SCOPES: usize = 6;
const SETTINGS: &str = "ownership_ttl = '4s'\nstore_timeout = '10s'";

#[tokio::test(flavor = "multi_thread")]
async fn every_increment_with_a_receipt_survives_and_no_scope_has_two_heads() {
    let cluster = Cluster::new().await;
    let (rigs, (wired, wire)) = (
        [cluster.replica(SETTINGS).await, cluster.replica(SETTINGS).await],
        cluster.replica_on_a_wire(SETTINGS).await,
    );
    let (killed, paused, cut) =
        (Server::start(&rigs[0]).await, Server::start(&rigs[1]).await, Server::start(&wired).await);
    let (urls, token, client) = (
        Mutex::new([&killed, &paused, &cut].map(|server| server.url.clone())),
        cut.token.clone(),
        client(),
    );
    // By scope and snapshot: the ids of every increment that the turn saw, its own last.
    let (receipts, sent) = (Mutex::new(BTreeMap::new()), AtomicUsize::new(0));
    let allowed = watch::Sender::new(INCREMENTS / 5);
    let receipted = || receipts.lock().unwrap().len();

    let increment = async |number: usize| {
        allowed.subscribe().wait_for(|allowed| number < *allowed).await.unwrap();
        // As a client would, it tries again at the next server until it has a receipt.
        loop {
            let id = sent.fetch_add(1, SeqCst);
            let url =
                format!("{}/v1/scopes/{}/exec", urls.lock().unwrap()[id % 3], number % SCOPES);
            let command = format!(
                "n=$(cat counter 2>/dev/null); echo $((n + 1)) > next; echo {id} >> log; mv next counter; cat log"
            );
            let request = client
                .post(url)
                .bearer_auth(&token)
                .timeout(std::time::Duration::from_secs(8))
                .json(&json!({"command": command}));
            if let Ok(Answer { status: 200, body }) = Answer::try_to(request).await
                && body["exit_code"] == 0
            {
                let key = (number % SCOPES, body["receipt"]["snapshot"].as_u64().unwrap());
                let earlier = receipts
                    .lock()
                    .unwrap()
                    .insert(key, body["stdout"].as_str().unwrap().to_owned());
                return assert_eq!(earlier, None, "two turns were given snapshot {key:?}");
            }
        }
    };
    let load = stream::iter(0..INCREMENTS).for_each_concurrent(9, increment);

    // Each fault begins under load, on a server that owns a scope, and lasts until another has
    // taken that scope over.
    let own_a_scope = async |server: &Server, name: &str| {
        let fifth = *allowed.borrow();
        until("the load has caught up", async || receipted() == fifth).await;
        let lease = server.acquire(name).await;
        server.sh(&lease, "touch unsaved").await;
        allowed.send_replace(fifth + INCREMENTS / 5);
        until("the load is under way", async || receipted() > fifth + 10).await;
    };
    let take_over = async |server: &Server, name: &str| {
        let lease = server.post("/v1/leases", json!({"scope": name})).await.expect(201);
        assert_eq!(lease["took_over"], true);
        server.release(&format!("/v1/leases/{}", lease["id"].as_str().unwrap())).await;
    };
    let faults = async {
        own_a_scope(&killed, "killed").await;
        killed.kill().await;
        take_over(&paused, "killed").await;
        let restarted = Server::start(&rigs[0]).await;
        urls.lock().unwrap()[0] = restarted.url.clone();

        own_a_scope(&paused, "paused").await;
        signal(&paused.process, "STOP").await;
        take_over(&cut, "paused").await;
        signal(&paused.process, "CONT").await;

        own_a_scope(&cut, "cut").await;
        wire.set(Weather::Silent);
        let lease = restarted.post("/v1/leases", json!({"scope": "cut"})).await;
        assert_eq!(lease.expect(201)["took_over"], true);
        restarted.post("/v1/scopes/cut/release", json!({})).await.expect(200);
        wire.set(Weather::Fine);
        allowed.send_replace(INCREMENTS);
        restarted
    };
    let ((), restarted) = tokio::join!(load, faults);

    let receipts = receipts.into_inner().unwrap();
    for number in 0..SCOPES {
        let last = restarted.sh(&format!("/v1/scopes/{number}"), "cat log").await + "\n";
        let logs: Vec<&String> = receipts
            .range((number, 0)..(number + 1, 0))
            .map(|(_, log)| log)
            .chain([&last])
            .collect();
        assert!(
            logs.windows(2).all(|pair| pair[1].starts_with(pair[0])),
            "scope {number} forked: {logs:?}"
        );
        let counter: usize =
            cut.sh(&format!("/v1/scopes/{number}"), "cat counter").await.parse().unwrap();
        assert!((INCREMENTS / SCOPES..=last.lines().count()).contains(&counter));
    }
    for name in ["killed", "paused", "cut"] {
        let rescued = async || {
            cut.get(&format!("/v1/scopes/{name}/snapshots/rescued-2/files?path=unsaved"))
                .await
                .status
                == 200
        };
        until("unsaved work is kept beside", rescued).await;
    }
    assert_eq!(cut.post("/v1/verify", json!({})).await.expect(200)["damaged"], json!([]));
    until("nothing is stranded", async || wired.containers().await.len() <= SCOPES + 3).await;
    println!("{INCREMENTS} receipts took {} requests", sent.into_inner());
    for server in [restarted, paused, cut] {
        assert!(server.terminate().await.success());
    }
}

//! Giving up a request that has an idempotency key, or a hold, over HTTP.

use reqwest::Method;
use serde_json::{Value, json};

use crate::support::*;

async fn keyed(server: &Server, path: &str, key: &str, body: Value) -> Answer {
    Answer::to(server.request(Method::POST, path).header("idempotency-key", key).json(&body)).await
}

#[tokio::test]
async fn a_request_with_a_key_is_stopped_wherever_it_has_got_to() {
    let rig = Rig::new("").await;
    let server = Server::start(&rig).await;
    let cancel = async |at: &str, key: &str| {
        keyed(&server, &format!("{at}/cancel"), key, json!({})).await.expect(204);
    };
    let (scope, acquire) = ("/v1/scopes/a", json!({"scope": "a"}));
    let granted = keyed(&server, "/v1/leases", "granted", acquire.clone()).await.expect(201);
    let lease = format!("/v1/leases/{}", granted["id"].as_str().unwrap());
    let (exec, sleep) =
        (format!("{lease}/exec"), json!({"command": "touch begun; exec sleep 600"}));

    let (running, ()) = tokio::join!(keyed(&server, &exec, "running", sleep.clone()), async {
        server.sh(&lease, "until [ -e begun ]; do sleep 0.01; done; rm begun").await;
        cancel(&lease, "running").await;
    });
    running.refused(409, "already_executed");
    server.sh(&lease, "while pidof sleep; do :; done").await;

    let request = server.request(Method::POST, &exec).header("idempotency-key", "streamed");
    let mut streamed = Sse::open(request.json(&json!({"command": "sleep 600"}))).await;
    streamed.until("started").await;
    cancel(&lease, "streamed").await;
    assert_eq!(streamed.next().await, None);

    cancel(&lease, "overtaken").await;
    keyed(&server, &exec, "overtaken", sleep.clone()).await.refused(409, "already_executed");
    assert_eq!(server.sh(&lease, "ls").await, "");

    let (queued, ()) = tokio::join!(keyed(&server, "/v1/leases", "queued", acquire), async {
        server.until_status("a", "waiting", 1).await;
        cancel(scope, "queued").await;
    });
    queued.refused(409, "already_executed");

    // The lease is released for a client that never read its id, and so the turn gets in.
    cancel(scope, "granted").await;
    let turn = format!("{scope}/exec");
    let (turn, ()) = tokio::join!(keyed(&server, &turn, "turn", sleep), async {
        until("the turn runs", async || {
            let container = rig.containers().await.remove(0);
            !docker(&["exec", &container, "ls", "/workspace"]).await.is_empty()
        })
        .await;
        cancel(scope, "turn").await;
    });
    turn.refused(409, "already_executed");
    let lease = server.acquire("a").await;
    assert_eq!(server.sh(&lease, "ls; pidof sleep || true").await.trim(), "begun");
    server.post(&format!("{lease}/cancel"), json!({})).await.refused(400, "invalid_request");
    server.release(&lease).await;
    server.stop(&rig).await;
}

#[tokio::test]
async fn a_hold_that_is_given_up_is_named_in_the_receipt_even_while_it_is_watched() {
    let rig = Rig::new("").await;
    let server = Server::start(&rig).await;
    let lease = server.acquire("a").await;
    let hold = server.hold(&lease, "memory").await;
    let (watch, give_up) = (format!("{hold}?until=ended"), format!("{hold}?unfinished=true"));
    let (watched, receipt) = tokio::join!(server.get(&watch), async {
        server.sh(&hold, "true").await;
        server.delete(&give_up).await.expect(204);
        server.release(&lease).await
    });
    watched.refused(410, "lease_ended");
    assert_eq!(
        (&receipt["unfinished_holds"], &receipt["forced"]),
        (&json!(["memory"]), &json!(false))
    );
    server.stop(&rig).await;
}

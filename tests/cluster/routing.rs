//! Any replica serves any request.

#[path = "../integration/access/mounted.rs"]
mod mounted;

use futures_util::{SinkExt, StreamExt};
use holdover::http::Access;
use holdover::{Lifetime, Start};
use reqwest::Method;
use serde_json::json;
use tokio_tungstenite::tungstenite::Message;

use crate::services::Cluster;
use crate::support::*;
use mounted::Mounted;

#[tokio::test]
async fn embedded_replicas_hand_a_scope_over_behind_its_lease_holds_and_save() {
    let cluster = Cluster::new().await;
    // So long that only a notification can wake the waiter.
    let (one, two) = (
        cluster.replica("ownership_ttl = '1h'").await,
        cluster.replica("ownership_ttl = '1h'").await,
    );
    let (first, second) = (one.start().await, two.start().await);
    let lease = acquire(&first, "a").await;
    lease
        .start_process("web", "echo started >> starts; exec sleep 600", Lifetime::Workspace)
        .await
        .unwrap();
    until_exists(&lease, "starts").await;
    let hold = lease.hold("flush").await.unwrap();
    let waiting = tokio::spawn(second.acquire(scope("a")).into_future());
    until("the owner knows of its rival", async || hold.is_wanted()).await;
    let release = lease.release();
    assert_eq!(
        code(second.acquire(scope("a")).wait(std::time::Duration::from_millis(300)).await),
        "scope_busy"
    );
    // The owner's own next caller came later, and so goes after.
    let later = tokio::spawn(first.acquire(scope("a")).into_future());
    hold.write("late", "held").await.unwrap();
    drop(hold);

    let lease = waiting.await.unwrap().unwrap();
    assert_eq!(
        (lease.start(), lease.took_over(), lease.snapshot()),
        (Start::Restored, false, Some(release.await.unwrap().snapshot))
    );
    assert_eq!(lease.read_to_string("late").await.unwrap(), "held");
    until("the service runs here", async || sh(&lease, "wc -l < starts").await == "2").await;
    assert!(one.containers().await.len() == 1 && !later.is_finished());
    drop(lease);
    drop(later.await.unwrap().unwrap());
    second.close().await.unwrap();
    one.close(first).await;
}

#[tokio::test]
async fn servers_forward_every_request_to_the_warm_sandbox() {
    let cluster = Cluster::new().await;
    let tenant = "tenants.other.token = 'other'";
    let rigs = [
        cluster.replica(tenant).await,
        cluster.replica(tenant).await,
        cluster.replica(tenant).await,
    ];
    let (a, b, c) = (
        Server::start(&rigs[0]).await,
        Server::start(&rigs[1]).await,
        Server::start(&rigs[2]).await,
    );
    assert!(a.token == b.token && b.token == c.token);

    let lease = a.acquire("x/y").await;
    let hold = b.hold(&lease, "flush").await;
    c.put(&format!("{lease}/files?path=big"), reqwest::Body::wrap_stream(noise(1, 5 << 20)))
        .await
        .expect(204);
    let download = b.request(Method::GET, &format!("{lease}/files?path=big")).send().await.unwrap();
    assert_eq!(hash(download.bytes_stream()).await, hash(noise(1, 5 << 20)).await);
    let mut cat = Sse::open(
        b.request(Method::POST, &format!("{lease}/exec"))
            .json(&json!({"command": "cat", "stdin_open": true})),
    )
    .await;
    let stdin = format!(
        "/v1/commands/{}/stdin?close=true",
        cat.until("started").await["id"].as_str().unwrap()
    );
    Answer::to(c.request(Method::POST, &stdin).body("typed")).await.expect(204);
    assert_eq!(
        (cat.until("stdout").await["data"].clone(), cat.until("exit").await["exit_code"].clone()),
        (json!("typed"), json!(0))
    );
    b.post(&format!("{lease}/processes"), json!({"name": "t", "command": "cat"})).await.expect(201);
    let mut socket = c.socket(&format!("{lease}/processes/t/attach")).await;
    socket.send(Message::binary("echo")).await.unwrap();
    assert_eq!(socket.next().await.unwrap().unwrap(), Message::binary("echo"));

    Answer::to(b.request_as("other", Method::POST, &format!("{lease}/renew")))
        .await
        .refused(404, "lease_not_found");
    let forged = a.request_as("none", Method::GET, "/v1/scopes").header(
        "holdover-forwarded",
        format!(
            "{} {} default",
            "0".repeat(64),
            std::time::UNIX_EPOCH.elapsed().unwrap().as_secs()
        ),
    );
    Answer::to(forged).await.refused(401, "unauthorized");

    c.post(&format!("{lease}/release"), json!({})).await.expect(202);
    assert_eq!(b.get("/v1/scopes/x%2Fy").await.expect(200)["holds"], json!(["flush"]));
    b.put(&format!("{hold}/files?path=late"), "held").await.expect(204);
    c.delete(&hold).await.expect(204);
    assert_eq!(b.release(&lease).await, c.release(&lease).await);
    let again = c.post("/v1/leases", json!({"scope": "x/y"})).await.expect(201);
    assert_eq!(again["start"], "warm");
    b.release(&format!("/v1/leases/{}", again["id"].as_str().unwrap())).await;
    assert_eq!(rigs[1].cli(&["run", "x/y", "--", "cat", "late"]).await, "held");
    assert_eq!(rigs[0].containers().await.len(), 1);

    let once = async |server: &Server| {
        let request =
            server.request(Method::POST, "/v1/scopes/x%2Fy/exec").header("idempotency-key", "k");
        Answer::to(request.json(&json!({"command": "echo ran >> runs"}))).await
    };
    let answer = once(&b).await.expect(200);
    c.post("/v1/scopes/x%2Fy/stop", json!({})).await.expect(204);
    assert_eq!(once(&c).await.expect(200), answer);
    assert!(a.terminate().await.success());
    once(&c).await.refused(409, "already_executed");
    b.post(&format!("{lease}/renew"), json!({})).await.refused(410, "lease_ended");
    assert_eq!(b.sh("/v1/scopes/x%2Fy", "cat runs").await, "ran");
    assert!(b.terminate().await.success());
    c.stop(&rigs[2]).await;
}

#[tokio::test]
async fn a_replica_that_is_stopped_saves_its_scopes_and_hands_them_over() {
    let cluster = Cluster::new().await;
    let (one, two) = (
        cluster.replica("ownership_ttl = '1h'").await,
        cluster.replica("ownership_ttl = '1h'").await,
    );
    let (old, new) = (Server::start(&one).await, Server::start(&two).await);
    let lease = old.acquire("a").await;
    old.post(
        &format!("{lease}/processes"),
        json!({"name": "web", "command": "exec sleep 600", "lifetime": "workspace"}),
    )
    .await
    .expect(201);
    let queued = new.sh("/v1/scopes/a", "cat late; until pidof sleep >/dev/null; do :; done");
    let restart = async {
        old.until_status("a", "waiting", 1).await;
        signal(&old.process, "TERM").await;
        old.until_logged("closing").await;
        new.put(&format!("{lease}/files?path=late"), "written while closing").await.expect(204);
        new.release(&lease).await;
    };
    assert_eq!(tokio::join!(queued, restart).0, "written while closing");
    assert!({ old }.process.wait().await.unwrap().success());
    assert!(!new.log().contains("taking the scope over"));
    new.stop(&two).await;
}

#[tokio::test]
async fn a_sandbox_that_cannot_be_saved_stays_with_its_replica_even_when_it_is_stopped() {
    let cluster = Cluster::new().await;
    let settings = "max_sandboxes = 1\nsandbox.max_snapshot_entries = 300";
    let (one, two) = (cluster.replica(settings).await, cluster.replica(settings).await);
    let (first, second) = (Server::start(&one).await, Server::start(&two).await);
    first
        .post("/v1/scopes/a/exec", json!({"command": "touch kept $(seq 400)"}))
        .await
        .refused(507, "snapshot_too_large");
    first.sh("/v1/scopes/b", "true").await;

    let embedded = two.start().await;
    until("the owner has let go", async || {
        code(embedded.acquire(scope("a")).await) == "unsaved_elsewhere"
    })
    .await;
    assert_eq!(
        code(embedded.fork(&scope("a"), holdover::SnapshotRef::Latest, "copy").await),
        "unsaved_elsewhere"
    );
    embedded.close().await.unwrap();
    assert_eq!(second.sh("/v1/scopes/a", "rm [0-9]*; ls").await, "kept");
    assert!(first.terminate().await.success());
    second.stop(&two).await;
}

#[tokio::test]
async fn a_forwarded_request_has_the_access_that_the_first_replica_gave_it() {
    let (cluster, listener) = (Cluster::new().await, Mounted::listener());
    let one = cluster.replica(&format!("advertise_url = '{}'", listener.1)).await;
    let two = cluster.replica("").await;
    let (owner, forwarder) = (one.start().await, two.start().await);
    let direct = Mounted::start(&owner, listener, |who| (who == "operator").then(Access::operator));
    let api = Mounted::start(&forwarder, Mounted::listener(), |who| {
        Some(Access::tenant("default").scopes([who]))
    });

    let lease = direct.post("operator", "/v1/leases", json!({"scope": "alice"})).await.expect(201);
    let lease = format!("/v1/leases/{}", lease["id"].as_str().unwrap());
    api.get("bob", &format!("{lease}/files/list")).await.refused(404, "lease_not_found");
    api.get("bob", "/v1/scopes/alice").await.refused(403, "permission_denied");
    api.post("alice", &format!("{lease}/release?wait=true"), json!({})).await.expect(200);
    api.post("alice", "/v1/scopes/alice/fork", json!({"to": "bob"}))
        .await
        .refused(403, "permission_denied");
    api.post("alice", "/v1/scopes/alice/exec", json!({"command": "true", "template": "agent"}))
        .await
        .refused(400, "unknown_template");
    tokio::join!(api.stop(), direct.stop());
    forwarder.close().await.unwrap();
    one.close(owner).await;
}

#[tokio::test]
async fn a_replica_that_is_stopped_finishes_the_requests_that_it_forwards() {
    const GATED: &str = "touch begun; until [ -e go ]; do sleep 0.05; done; echo whole";
    let cluster = Cluster::new().await;
    let (one, two) = (cluster.replica("").await, cluster.replica("").await);
    let (owner, mut forwarder) = (Server::start(&one).await, Server::start(&two).await);
    owner.sh("/v1/scopes/a", "true").await;
    let lease = owner.acquire("b").await;
    let streamed =
        forwarder.request(Method::POST, &format!("{lease}/exec")).json(&json!({"command": GATED}));
    let mut streamed = Sse::open(streamed).await;
    let turn = forwarder.sh("/v1/scopes/a", GATED);
    let restart = async {
        owner.until_status("a", "state", "leased").await;
        signal(&forwarder.process, "TERM").await;
        forwarder.until_logged("closing").await;
        // Longer than a server gives the answers that are merely on their way out.
        tokio::time::sleep(std::time::Duration::from_secs(3)).await;
        assert_eq!(forwarder.get("/healthz").await.expect(503)["status"], "closing");
        forwarder.put(&format!("{lease}/files?path=go"), "").await.expect(204);
        assert_eq!(streamed.until("stdout").await["data"], "whole\n");
        assert_eq!(streamed.until("exit").await["exit_code"], 0);
        forwarder.release(&lease).await;
        let status = owner.get("/v1/scopes/a").await.expect(200);
        docker(&["exec", status["container"].as_str().unwrap(), "touch", "/workspace/go"]).await;
    };
    assert_eq!(tokio::join!(turn, restart).0, "whole");
    assert!(forwarder.process.wait().await.unwrap().success());
    owner.stop(&one).await;
}

#[tokio::test]
async fn a_request_goes_to_the_parked_container_which_catches_up_with_its_scope() {
    let cluster = Cluster::new().await;
    let parking = "sandbox.idle_timeout = '50ms'\nsandbox.park_timeout = '1h'";
    let rigs =
        [cluster.replica(parking).await, cluster.replica(parking).await, cluster.replica("").await];
    let (one, two) = (Server::start(&rigs[0]).await, Server::start(&rigs[1]).await);
    one.sh("/v1/scopes/a", "echo one > f; echo one > gone").await;
    one.until_status("a", "state", "parked").await;
    let parked = one.get("/v1/scopes/a").await.expect(200)["container"].clone();

    let embedded = rigs[2].start().await;
    turn(&embedded, "a", "echo two >> f; rm gone").await;
    embedded.fork(&scope("a"), holdover::SnapshotRef::Latest, "b").await.unwrap();
    embedded.close().await.unwrap();

    let lease = two.acquire("a").await;
    assert_eq!(two.sh(&lease, "cat *").await, "one\ntwo");
    assert_eq!(one.get("/v1/scopes/a").await.expect(200)["container"], parked);
    two.release(&lease).await;
    two.delete("/v1/scopes/a").await.expect(204);
    two.post("/v1/gc", json!({})).await.expect(200);
    assert_eq!(one.sh("/v1/scopes/b", "cat *").await, "one\ntwo");
    two.delete("/v1/scopes/b").await.expect(204);
    one.stop(&rigs[0]).await;
    two.stop(&rigs[1]).await;
}

#[tokio::test]
async fn any_replica_serves_a_preview_and_shows_the_audit_trail_and_the_quota() {
    let cluster = Cluster::new().await;
    let settings = format!(
        "sandbox.image = '{DEBIAN}'\nsandbox.audit = true\ntenants.one = {{ token = 'one', max_scopes = 1 }}"
    );
    let rigs = [cluster.replica(&settings).await, cluster.replica(&settings).await];
    let (mut owner, mut other) = (Server::start(&rigs[0]).await, Server::start(&rigs[1]).await);
    (owner.token, other.token) = ("one".into(), "one".into());
    owner.start_app("a").await;
    let container = owner.get("/v1/scopes/a").await.expect(200)["container"].clone();
    let made = other.post("/v1/scopes/a/previews", json!({"port": 8000})).await.expect(201);
    let link = made["url"].as_str().unwrap();
    for server in [&owner, &other] {
        let visitor = Visitor::of(server, link);
        visitor.assert_no_path_reaches_the_api().await;
        let mut socket = upgrade(visitor.request(Method::GET, "/socket")).await;
        socket.send(Message::text("either")).await.unwrap();
        assert_eq!(socket.next().await.unwrap().unwrap(), Message::text("EITHER"));
    }
    assert_eq!(owner.get("/v1/scopes/a").await.expect(200)["container"], container);
    let revoke = format!("/v1/scopes/a/previews/{}", made["id"].as_str().unwrap());
    other.delete(&revoke).await.expect(204);
    let visit = Visitor::of(&owner, link).request(Method::GET, "/");
    Answer::to(visit).await.refused(404, "preview_not_found");

    assert_eq!(other.get("/v1/scopes/a/commands").await.expect(200)[0]["kind"], "process");
    assert_eq!(other.get("/v1/scopes/a/processes").await.expect(200)[0]["name"], "app");
    assert_eq!(other.get("/v1/usage").await.expect(200)[0]["sandboxes"], 1);
    other.post("/v1/leases", json!({"scope": "b"})).await.refused(403, "quota_exceeded");
    other.delete("/v1/scopes/a").await.expect(204);
    assert!(other.terminate().await.success());
    owner.stop(&rigs[0]).await;
}

#[tokio::test]
async fn any_replica_takes_any_call_of_e2bs_and_a_dead_ones_sandbox_goes_on() {
    let cluster = Cluster::new().await;
    let rigs = [
        cluster.replica("ownership_ttl = '4s'").await,
        cluster.replica("ownership_ttl = '4s'").await,
    ];
    let (owner, other) = (Server::start(&rigs[0]).await, Server::start(&rigs[1]).await);
    let sandbox = owner.create_e2b(json!({"metadata": {"a": "b"}})).await;
    sandbox.sh(&other, "printf text > file; sleep 600 >/dev/null 2>&1 &").await;
    sandbox.tell(&other, "/pause", json!({})).await.expect(204);
    Answer::to(sandbox.inside(&owner, Method::GET, "/health")).await.expect(502);
    sandbox.tell(&other, "/connect", json!({})).await.expect(201);
    assert_eq!(sandbox.sh(&owner, "pidof sleep | wc -w").await, "1");
    let by_host = other.client.get(format!("{}/files?path=file", other.url));
    let by_host = by_host.header("host", format!("49983-{}.localhost", sandbox.text("sandboxID")));
    assert_eq!(
        Answer::to(by_host.header("x-access-token", sandbox.text("envdAccessToken")))
            .await
            .expect(200),
        "text"
    );
    let fork =
        e2b::E2b(sandbox.tell(&other, "/fork", json!({})).await.expect(201)[0]["sandbox"].take());
    let listed = other
        .e2b(Method::GET, "/v2/sandboxes?metadata=a%3Db&order=asc", json!({}))
        .await
        .expect(200);
    assert_eq!(listed[1]["sandboxID"], fork.text("sandboxID"));
    fork.tell(&other, "/timeout", json!({"timeout": 0})).await.expect(204);
    until("the fork is deleted", async || {
        other.get(&format!("/v1/scopes/{}", fork.scope())).await.status == 404
    })
    .await;

    sandbox.sh(&other, "printf later > file").await;
    sandbox.until_saved(&other, "/root/file", "later").await;
    owner.kill().await;
    until("it is taken over", async || {
        sandbox.tell(&other, "/connect", json!({})).await.status == 200
    })
    .await;
    assert_eq!(sandbox.sh(&other, "cat file").await, "later");
    sandbox.kill(&other).await;
    assert!(other.terminate().await.success());
}

//! What the last release stored, and the containers that it left running, on SQLite and PostgreSQL.

use holdover::{Holdover, Start};

use crate::services::{Cluster, variable};
use crate::support::*;

/// A rig in which nothing of this version has run, and the released version's server on it.
async fn released_server(extra: &str) -> (Rig, Server) {
    let mut rig =
        Rig::unopened(BUSYBOX, &format!("# sandbox.park_timeout is unknown to it\n{extra}"));
    let mut command = rig.program(variable("TEST_RELEASED_BINARY"));
    command.args(["serve", "--log-format", "json"]);
    let server = Server::spawn(command).await.with_token_of(&rig);
    server
        .sh("/v1/scopes/stored", "echo one > f; ln f link; echo mine > /etc/mine; rm /bin/vi")
        .await;
    let container = server.get("/v1/scopes/stored").await.expect(200)["container"].clone();
    let label = r#"{{index .Config.Labels "holdover.store"}}"#;
    rig.store_id = docker(&["inspect", "-f", label, container.as_str().unwrap()]).await;
    (rig, server)
}

async fn assert_everything_opens(rig: Rig, old: Server) {
    let released = async |args: &[&str]| {
        let status = rig.program(variable("TEST_RELEASED_BINARY")).args(args).status().await;
        status.unwrap().success()
    };
    assert!(released(&["tag", "stored", "first"]).await);
    old.sh("/v1/scopes/stored", "echo two >> f").await;
    assert!(released(&["stop", "stored"]).await);
    assert!(released(&["service", "start", "running", "web", "--", "sleep", "600"]).await);
    for name in ["running", "stopped"] {
        old.sh(&old.acquire(name).await, "echo unsaved | tee f /etc/f").await;
    }
    let stopped = old.get("/v1/scopes/stopped").await.expect(200)["container"].clone();
    if rig.settings().catalog_url.is_some() {
        let refusal = Holdover::start(rig.settings()).await.unwrap_err().to_string();
        assert!(refusal.contains("stop every replica"), "{refusal}");
    }
    old.kill().await;
    docker(&["stop", stopped.as_str().unwrap()]).await;

    // A migration that ends at its last statement has changed nothing, so it can begin again.
    run_sql(&rig, "CREATE TABLE e2b_by_deadline (in_the_way TEXT)".into()).await;
    until("the old session has run out", async || {
        Holdover::start(rig.settings()).await.unwrap_err().to_string().contains("e2b_by_deadline")
    })
    .await;
    run_sql(&rig, "DROP TABLE e2b_by_deadline".into()).await;

    let holdover = Holdover::start(rig.settings()).await.unwrap();
    for name in ["running", "stopped"] {
        assert_eq!(turn(&holdover, name, "cat f /etc/f").await, "unsaved\nunsaved");
    }
    until("the service runs", async || {
        turn(&holdover, "running", "pidof sleep | wc -w").await == "1"
    })
    .await;
    let lease = acquire(&holdover, "stored").await;
    assert_eq!(lease.start(), Start::Restored);
    assert_eq!(
        sh(&lease, "[ ! -e /bin/vi ]; echo three >> f; cat link /etc/mine").await,
        "one\ntwo\nthree\nmine"
    );
    lease.release().await.unwrap();
    assert_eq!(saved(&holdover, "stored", "first", "f").await, "one\n");
    // A fork rests on its packs, and outlives it.
    holdover.fork(&scope("stored"), 1, "fork").await.unwrap();
    holdover.delete(&scope("stored")).await.unwrap();
    assert!(holdover.gc().await.unwrap().removed.len() > 1);
    assert_eq!(turn(&holdover, "fork", "cat link /etc/mine").await, "one\nmine");
    assert_eq!(holdover.verify(None).await.unwrap().damaged, []);
    holdover.stop(&scope("running")).await.unwrap();
    rig.close(holdover).await;
    assert!(!released(&["ls"]).await, "the earlier version must refuse the newer format");
}

#[tokio::test]
async fn a_released_data_directory_opens_whole() {
    let (rig, old) = released_server("").await;
    assert_everything_opens(rig, old).await;
}

#[tokio::test]
async fn a_released_cluster_opens_whole_once_its_replicas_have_stopped() {
    let (rig, old) = released_server(&Cluster::new().await.settings("ownership_ttl = '6s'")).await;
    assert_everything_opens(rig, old).await;
}

//! New settings for a server that goes on running.

use futures_util::StreamExt;
use reqwest::Method;
use serde_json::json;

use crate::outside::origin::Origin;
use crate::outside::tls::Authority;
use crate::support::*;

async fn status_as(server: &Server, token: &str) -> u16 {
    Answer::to(server.request_as(token, Method::GET, "/v1/scopes")).await.status
}

#[tokio::test]
async fn a_token_is_rotated_with_no_lease_lost_and_the_old_ones_streams_end() {
    let mut rig = Rig::new("tenants.acme.token = 'old'").await;
    let mut server = Server::start(&rig).await;
    server.token = "old".into();
    let lease = server.acquire("a").await;
    server.sh(&lease, "echo before > file").await;
    let cat = json!({"name": "cat", "command": "cat"});
    server.post(&format!("{lease}/processes"), cat).await.expect(201);
    let mut socket = server.socket(&format!("{lease}/processes/cat/attach")).await;
    let mut events = server.request(Method::GET, "/v1/events").send().await.unwrap();
    server.post("/v1/reload", json!({})).await.refused(403, "operator_only");

    rig.configure("tenants.acme.tokens = ['old', 'new']\ntenants.beta.token = 'beta'");
    signal(&server.process, "HUP").await;
    server.until_logged("reloaded").await;
    assert_eq!([status_as(&server, "new").await, status_as(&server, "beta").await], [200; 2]);
    let stdin = server.request(Method::POST, &format!("{lease}/processes/cat/stdin"));
    Answer::to(stdin.body("open")).await.expect(204);
    assert_eq!(socket.next().await.unwrap().unwrap().into_data(), "open");

    let sleep = json!({"command": "touch asleep; sleep 600"});
    let sleep = server.request(Method::POST, &format!("{lease}/exec")).json(&sleep);
    let sleep = tokio::spawn(Answer::to(sleep));
    server.sh(&lease, "until test -e asleep; do sleep 0.01; done").await;
    rig.configure("tenants.acme.token = 'new'");
    assert_eq!(rig.cli(&["reload"]).await, "reloaded\n");
    assert_eq!([status_as(&server, "old").await, status_as(&server, "beta").await], [401; 2]);
    let ended = async {
        while let Ok(Some(_)) = events.chunk().await {}
        while let Some(Ok(_)) = socket.next().await {}
        sleep.await.unwrap().refused(401, "unauthorized");
    };
    tokio::time::timeout(PATIENCE, ended).await.expect("a revoked token's stream stayed open");
    server.token = "new".into();
    assert_eq!(server.sh(&lease, "cat file").await, "before");
    server.release(&lease).await;
    server.stop(&rig).await;
}

#[tokio::test]
async fn a_bad_file_changes_nothing_and_a_key_that_needs_a_restart_is_named() {
    let mut rig = Rig::new("tenants.acme.token = 'old'").await;
    let server = Server::start(&rig).await;
    for (bad, why) in [
        ("sandbox.memry = '1GiB'", "memry"),
        ("tenants.acme.templates = ['missing']", "missing"),
        ("= not TOML", "holdover.toml"),
    ] {
        rig.configure(&format!("tenants.acme.token = 'new'\n{bad}"));
        let detail = server.post("/v1/reload", json!({})).await.refused(422, "invalid_settings");
        assert!(detail.contains(why) && detail.contains("nothing has changed"), "{detail}");
        assert_eq!([status_as(&server, "old").await, status_as(&server, "new").await], [200, 401]);
    }
    rig.configure("tenants.acme.tokens = 'a-secret'");
    let detail = server.post("/v1/reload", json!({})).await.refused(422, "invalid_settings");
    assert!(detail.contains("tokens") && !detail.contains("a-secret"), "{detail}");
    signal(&server.process, "HUP").await;
    rig.configure("tenants.acme.token = 'new'\nlisten = '127.0.0.1:1'\nstore_timeout = '9s'");
    let mut named = server.post("/v1/reload", json!({})).await.expect(200)["needs_restart"].clone();
    assert_eq!(named.take(), json!(["listen", "store_timeout"]));
    assert_eq!(status_as(&server, "new").await, 200);
    rig.configure("token = 'replaced'");
    rig.cli(&["reload"]).await;
    assert_eq!(
        [status_as(&server, &server.token).await, status_as(&server, "replaced").await],
        [401, 200]
    );
    server.stop(&rig).await;
}

#[tokio::test]
async fn allowlists_and_bounds_change_at_once_and_templates_at_the_next_lease() {
    let (authority, mut rig) = (Authority::new(), Rig::on(DEBIAN, "").await);
    let start = async || Origin::start(&authority, rig.path("site")).await;
    let (old, new) = (start().await, start().await);
    let settings = |origin: &Origin, word: &str, most: u32| {
        format!(
            "sandbox.network = 'allowlist'\nsandbox.allow = ['{}']\nsandbox.env.WORD = '{word}'\nmax_sandboxes = {most}",
            origin.plain
        )
    };
    rig.configure(&settings(&old, "old", 1));
    let server = Server::start(&rig).await;
    let lease = server.acquire("a").await;
    let download = format!("curl -sN http://{}/endless > got; touch cut", old.plain);
    let download = json!({"name": "get", "command": download});
    server.post(&format!("{lease}/processes"), download).await.expect(201);
    server.sh(&lease, "until grep -qs begun got; do sleep 0.01; done").await;
    let turn = json!({"command": "echo $WORD"});
    let waiting = server.request(Method::POST, "/v1/scopes/b/exec").json(&turn);
    let waiting = tokio::spawn(Answer::to(waiting));
    server.until_status("b", "waiting", 1).await;

    // The lease has more files than this already.
    let added = "templates.added.env.WORD = 'added'\nsandbox.max_snapshot_entries = 400";
    server.sh(&lease, "seq 500 | xargs touch").await;
    rig.configure(&format!("{}\n{added}", settings(&new, "new", 4)));
    server.post("/v1/reload", json!({})).await.expect(200);
    assert_eq!(waiting.await.unwrap().expect(200)["stdout"], "new\n");
    server.sh(&lease, "until test -e cut; do sleep 0.01; done").await;
    let both = format!("curl -s http://{}/; curl -s http://{}/", new.plain, old.plain);
    let answers = server.sh(&lease, &both).await;
    assert!(answers.starts_with("ok") && answers.contains("not on this sandbox's"), "{answers}");
    assert_eq!(server.sh(&lease, "echo $WORD").await, "old");
    server.post(&format!("{lease}/checkpoint"), json!({})).await.expect(200);
    server.sh(&lease, "seq 500 | xargs rm").await;
    server.release(&lease).await;
    assert_eq!(server.sh("/v1/scopes/a", "echo $WORD; cat got").await, "new\nbegun");
    let turn = json!({"command": "echo $WORD", "template": "added"});
    assert_eq!(server.post("/v1/scopes/c/exec", turn).await.expect(200)["stdout"], "added\n");
    server.stop(&rig).await;
}

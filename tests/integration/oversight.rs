//! What an operator sees: labels, processes, turns, the audit trail, usage and quotas.

use std::time::Duration;

use holdover::{Command, Lifetime};
use reqwest::Method;
use serde_json::{Value, json};

use crate::support::*;

fn column(list: &Value, field: &str) -> Value {
    list.as_array().unwrap().iter().map(|item| item[field].clone()).collect()
}

#[tokio::test]
async fn a_stuck_turn_shows_its_label_its_processes_and_its_time_without_a_lease() {
    let rig = Rig::new("sandbox.audit = true\ntenants.other.token = 'other'").await;
    let server = Server::start(&rig).await;
    rig.cli(&["run", "--label", "first", "a", "--", "touch", "file"]).await;
    let lease =
        server.post("/v1/leases", json!({"scope": "a", "label": "stuck"})).await.expect(201);
    let lease = format!("/v1/leases/{}", lease["id"].as_str().unwrap());
    let text = "touch begun; sleep 600 # \u{1b}[2J\nsecond line";
    let exec = server.request(Method::POST, &format!("{lease}/exec"));
    let stuck = tokio::spawn(Answer::try_to(exec.json(&json!({"command": text}))));
    let service = json!({"name": "web", "argv": ["sleep", "700"], "lifetime": "workspace"});
    server.post(&format!("{lease}/processes"), service).await.expect(201);
    until("it sleeps", async || rig.cli(&["ps", "a"]).await.contains("  sleep 600\n")).await;

    let all = server.get("/v1/scopes/a/processes").await.expect(200);
    let service = all.as_array().unwrap().iter().find(|it| it["command"] == "sleep 700").unwrap();
    assert_eq!(service["name"], "web", "{all}");
    for listing in [rig.cli(&["ps", "a"]).await, rig.cli(&["log", "--commands", "a"]).await] {
        assert!(listing.contains("second line"), "{listing}");
        assert!(!listing.contains('\u{1b}') && !listing.contains("\nsecond"), "{listing:?}");
    }
    assert_eq!(server.get("/v1/scopes/a").await.expect(200)["label"], "stuck");
    let turns = server.get("/v1/scopes/a/turns").await.expect(200);
    assert_eq!(column(&turns, "label"), json!(["stuck", "first"]));
    assert_eq!(column(&turns, "ended"), json!([false, true]));
    assert!(turns[0]["lease_us"] != 0 && turns[0]["save_us"] == 0 && turns[1]["save_us"] != 0);
    for route in ["processes", "turns", "commands", "previews"] {
        let other = server.request_as("other", Method::GET, &format!("/v1/scopes/a/{route}"));
        Answer::to(other).await.refused(404, "scope_not_found");
    }

    stuck.abort();
    server.release(&lease).await;
    let snapshots = server.get("/v1/scopes/a/snapshots").await.expect(200);
    assert_eq!(column(&snapshots, "label"), json!(["stuck", "first"]));
    assert_eq!(server.get("/v1/scopes/a").await.expect(200)["label"], Value::Null);
    server.post("/v1/scopes/a/stop", json!({})).await.expect(204);
    assert_eq!(server.get("/v1/scopes/a/processes").await.expect(200), json!([]));
    rig.assert_nothing_left().await;
    server.stop(&rig).await;
}

#[tokio::test]
async fn the_audit_trail_outlives_a_restart_and_goes_with_its_scope() {
    let rig = Rig::new("sandbox.audit = true\ntemplates.agent.audit = false").await;
    let holdover = rig.start().await;
    let lease = holdover.acquire(scope("a")).label("turn 1").env("KEY", "hidden").await.unwrap();
    lease.exec("exit 3").await.unwrap();
    lease.exec(Command::argv(["sleep", "600"]).timeout(Duration::from_millis(1))).await.unwrap();
    lease.start_process("web", "sleep 600", Lifetime::Lease).await.unwrap();
    lease.exec(format!(": {}", "é".repeat(5000))).await.unwrap();
    lease.release().await.unwrap();
    sh(&*acquire_as(&holdover, "agent").await, "true").await;
    rig.close(holdover).await;

    let holdover = rig.start().await;
    let trail = async |name, before| holdover.commands(&scope(name), before, 10).await.unwrap();
    let all = trail("a", None).await;
    let seen = all.iter().map(|it| (&*it.kind, it.command.len(), it.exit_code));
    let expected = [
        ("command", 4096, Some(0)),
        ("process", 9, None),
        ("command", 9, None),
        ("command", 6, Some(3)),
    ];
    assert_eq!(Vec::from_iter(seen), expected);
    assert!(all[2].result.as_ref().unwrap().contains("time"), "{all:?}");
    assert!(all.iter().all(|it| it.label.as_deref() == Some("turn 1")));
    assert!(!format!("{all:?}").contains("hidden"));
    assert_eq!(trail("a", Some(all[1].id)).await, all[2..]);
    assert_eq!(trail("agent", None).await, []);
    holdover.delete(&scope("a")).await.unwrap();
    drop(acquire(&holdover, "a").await);
    assert_eq!(trail("a", None).await, []);
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_tenant_over_its_quota_gets_no_new_scope_and_loses_no_turn() {
    let rig = Rig::new(
        "tenants.few = { token = 'few', max_scopes = 2 }\ntenants.small = { token = 'small', max_stored_bytes = '1MiB' }",
    )
    .await;
    let mut server = Server::start(&rig).await;
    let operator = std::mem::replace(&mut server.token, "few".into());
    let turn = async |server: &Server, name: &str| {
        server.post(&format!("/v1/scopes/{name}/exec"), json!({"command": "touch file"})).await
    };
    let race = ["a", "b", "c", "d"].map(|name| turn(&server, name));
    let mut statuses =
        Vec::from_iter(futures_util::future::join_all(race).await.iter().map(|it| it.status));
    statuses.sort_unstable();
    assert_eq!(statuses, [200, 200, 403, 403]);
    let made = server.get("/v1/scopes").await.expect(200)[0]["scope"].as_str().unwrap().to_owned();
    let fork = server.post(&format!("/v1/scopes/{made}/fork"), json!({"to": "e"})).await;
    assert!(fork.refused(403, "quota_exceeded").contains("`max_scopes` of 2"));
    let import = server.request(Method::POST, "/v1/scopes/e/import").body(vec![0; 1024]);
    Answer::to(import).await.refused(403, "quota_exceeded");
    server.delete(&format!("/v1/scopes/{made}")).await.expect(204);
    turn(&server, "e").await.expect(200);

    server.token = "small".into();
    for name in ["one", "two"] {
        server.sh("/v1/scopes/a", &format!("head -c 2000000 /dev/urandom > {name}")).await;
    }
    turn(&server, "b").await.refused(403, "quota_exceeded");
    let saved = server.get("/v1/scopes/a/snapshots/latest/files/list").await.expect(200);
    assert_eq!(column(&saved, "name"), json!(["one", "two"]));
    let usage = server.get("/v1/usage").await.expect(200);
    assert_eq!(column(&usage, "max_stored_bytes"), json!([1 << 20]));
    assert!(usage[0]["stored_bytes"].as_u64().unwrap() > 4_000_000, "{usage}");

    server.token = operator;
    let usage = server.get("/v1/usage").await.expect(200);
    assert_eq!(column(&usage, "scopes"), json!([2, 1]));
    assert!(rig.cli(&["usage"]).await.contains("\nfew "));
    server.stop(&rig).await;
}

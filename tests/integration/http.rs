//! The HTTP API, on a real server process.

use futures_util::{StreamExt, TryStreamExt};
use reqwest::Method;
use serde_json::{Value, json};

use crate::support::*;

#[tokio::test]
async fn a_turn_with_a_hold_over_http() {
    let rig = Rig::new("").await;
    let server = Server::start(&rig).await;
    let mut events = Sse::open(server.request(Method::GET, "/v1/events")).await;
    let (name, path) = ("user:al/ice %2F+é", "/v1/scopes/user%3Aal%2Fice%20%252F%2B%C3%A9");
    let created = server
        .post("/v1/leases", json!({"scope": name, "env": {"SECRET": "hunter2"}}))
        .await
        .expect(201);
    assert_eq!(
        [&created["scope"], &created["start"], &created["snapshot"], &created["unsaved"]],
        [&json!(name), &json!("new"), &Value::Null, &json!(false)]
    );
    let lease = format!("/v1/leases/{}", created["id"].as_str().unwrap());
    assert_eq!(server.sh(&lease, "echo $SECRET").await, "hunter2");
    server.post(&format!("{lease}/renew"), json!({})).await.expect(200);

    let hold = server.hold(&lease, "memory").await;
    server.post(&format!("{lease}/release"), json!({})).await.expect(202);
    server.put(&format!("{lease}/files?path=late"), "x").await.refused(410, "lease_ended");
    let status = server.get(path).await.expect(200);
    assert_eq!(
        [&status["scope"], &status["state"], &status["holds"]],
        [&json!(name), &json!("draining"), &json!(["memory"])]
    );
    server
        .post("/v1/leases", json!({"scope": name, "wait_ms": 0}))
        .await
        .refused(409, "scope_busy");
    server.put(&format!("{hold}/files?path=a/memory"), "one ").await.expect(204);
    server.put(&format!("{hold}/files?path=a/memory&append=true"), "two").await.expect(204);
    server.delete(&hold).await.expect(204);

    let receipt = server.release(&lease).await;
    assert_eq!(
        [&receipt["snapshot"], &receipt["forced"], &receipt["changed_files"]],
        [&json!(1), &json!(false), &json!(1)]
    );
    assert_eq!(server.release(&lease).await, receipt);
    server.get(&format!("{hold}/files?path=a/memory")).await.refused(410, "lease_ended");
    assert_eq!(server.sh(path, "cat a/memory").await, "one two");
    server.post(&format!("{path}/stop"), json!({})).await.expect(204);
    assert_eq!(events.until("lease_ended").await["reason"], "released");
    assert_eq!(events.until("sandbox_ended").await["reason"], "stopped");

    let metrics = server.get("/metrics").await.expect(200).to_string();
    for series in [
        "queue_wait_seconds_count 2",
        "deferral_seconds_count 2",
        "save_seconds_count 2",
        "forced_releases_total 0",
        "saved_bytes_total",
    ] {
        assert!(metrics.contains(series), "{series}: {metrics}");
    }
    assert!(
        !metrics.contains("user:al")
            && !server.log().contains("hunter2")
            && !server.log().contains("echo")
    );
    assert!(
        server.log().lines().all(|line| serde_json::from_str::<Value>(line).is_ok()),
        "{}",
        server.log()
    );
    server.delete(path).await.expect(204);
    assert_eq!(server.get("/v1/scopes").await.expect(200), json!([]));
    server.stop(&rig).await;
}

#[tokio::test]
async fn leases_expire_and_holds_are_abandoned() {
    let rig = Rig::new("sandbox.max_defer = '100ms'").await;
    let server = Server::start(&rig).await;
    let mut events = Sse::open(server.request(Method::GET, "/v1/events?scope=a")).await;
    server.sh("/v1/scopes/other", "true").await;
    let id =
        server.post("/v1/leases", json!({"scope": "a", "ttl_ms": 3000})).await.expect(201)["id"]
            .clone();
    let lease = format!("/v1/leases/{}", id.as_str().unwrap());
    assert_eq!(server.sh(&lease, "sleep 4; echo outlasted").await, "outlasted");
    assert_eq!(events.until("lease_ended").await["reason"], "expired");
    server.post(&format!("{lease}/renew"), json!({})).await.refused(410, "lease_ended");

    let lease = server.acquire("a").await;
    let hold = server.hold(&lease, "stuck").await;
    assert_eq!(server.post("/v1/scopes/a/release", json!({})).await.expect(200)["released"], true);
    assert_eq!(server.release(&lease).await["abandoned_holds"], json!(["stuck"]));
    assert_eq!(events.until("lease_ended").await["reason"], "forced");
    server.delete(&hold).await.refused(410, "lease_ended");
    server.stop(&rig).await;
}

#[tokio::test]
async fn commands_are_buffered_or_streamed_as_text_or_bytes() {
    let rig = Rig::new("").await;
    let server = Server::start(&rig).await;
    let lease = server.acquire("a").await;
    let exec = format!("{lease}/exec");
    let exact = server
        .post(&exec, json!({"argv": ["cat"], "stdin": "/wDD", "encoding": "base64"}))
        .await
        .expect(200);
    assert_eq!(
        exact,
        json!({"exit_code": 0, "signal": null, "timed_out": false, "oom_killed": false, "disk_killed": false, "truncated": false, "stdout": "/wDD", "stderr": ""})
    );
    assert_eq!(
        server.post(&exec, json!({"command": "sleep 600", "timeout_ms": 50})).await.expect(200)["timed_out"],
        true
    );

    let script =
        r"printf 'a\303'; read line; printf '\251\n\nevent: exit'; echo $line >&2; exec sleep 600";
    let mut stream = Sse::open(
        server.request(Method::POST, &exec).json(&json!({"command": script, "stdin_open": true})),
    )
    .await;
    let command = format!("/v1/commands/{}", stream.until("started").await["id"].as_str().unwrap());
    assert_eq!(stream.until("stdout").await["data"], "a");
    Answer::to(server.request(Method::POST, &format!("{command}/stdin")).body("typed\n"))
        .await
        .expect(204);
    assert_eq!(stream.until("stdout").await["data"], "é\n\nevent: exit");
    assert_eq!(stream.until("stderr").await["data"], "typed\n");
    server.post(&format!("{command}/signal"), json!({"signal": 15})).await.expect(204);
    assert_eq!(stream.until("exit").await["signal"], 15);
    server.release(&lease).await;

    let mut turn = Sse::open(
        server.request(Method::POST, "/v1/scopes/a/exec").json(&json!({"command": "touch new"})),
    )
    .await;
    assert_eq!(turn.until("receipt").await["changed_files"], 1);
    server.stop(&rig).await;
}

#[tokio::test]
async fn files_folders_processes_and_history_have_routes() {
    let rig = Rig::new("").await;
    let server = Server::start(&rig).await;
    let lease = server.acquire("a").await;
    let at = |rest: &str| format!("{lease}/{rest}");
    server.put(&at("files?path=d/a%20b&mode=750"), "0123456789").await.expect(204);
    server.post(&at("files/mkdir?path=d/empty"), json!({})).await.expect(204);
    server.post(&at("files/rename"), json!({"from": "d/a b", "to": "d/file"})).await.expect(204);
    assert_eq!(server.get(&at("files/stat?path=d/file")).await.expect(200)["mode"], "0750");
    assert_eq!(server.get(&at("files?path=d/file&offset=3&length=2")).await.expect(200), 34);
    let tar =
        server.request(Method::GET, &at("tar?path=d")).send().await.unwrap().bytes().await.unwrap();
    server.put(&at("tar?path=copy"), tar.clone()).await.expect(204);
    assert_eq!(
        server.get(&at("files/list?path=copy")).await.expect(200).as_array().unwrap().len(),
        2
    );
    assert_eq!(server.post(&at("checkpoint"), json!({})).await.expect(200)["snapshot"], 1);
    server.delete(&at("files?path=d")).await.refused(409, "file_exists");
    server.delete(&at("files?path=d&recursive=true")).await.expect(204);
    server.put(&at("files?path=/dev/shm/x"), "").await.refused(422, "path_not_saved");
    server.put(&at("files?path=/dev/shm/x&ephemeral=true"), "").await.expect(204);

    server
        .post(&at("processes"), json!({"name": "cat", "command": "cat", "lifetime": "lease"}))
        .await
        .expect(201);
    let mut output = Sse::open(server.request(Method::GET, &at("processes/cat/output"))).await;
    Answer::to(server.request(Method::POST, &at("processes/cat/stdin?close=true")).body("echo"))
        .await
        .expect(204);
    assert_eq!(
        (&output.until("output").await["data"], &output.until("exit").await["exit_code"]),
        (&json!("echo"), &json!(0))
    );
    assert_eq!(server.get(&at("processes")).await.expect(200)[0]["running"], false);
    server.delete(&at("processes/cat")).await.expect(204);
    server.get(&at("processes/cat")).await.refused(404, "process_not_found");
    server.release(&lease).await;

    server.put("/v1/scopes/a/names/first", json!({"snapshot": 1}).to_string()).await.expect(200);
    assert_eq!(
        server.get("/v1/scopes/a/diff?from=first").await.expect(200)[0],
        json!({"path": "/workspace/d", "change": "removed", "directory": true})
    );
    server.post("/v1/scopes/a/fork", json!({"to": "b", "snapshot": "first"})).await.expect(201);
    assert_eq!(
        server.post("/v1/scopes/a/rollback", json!({"snapshot": 1})).await.expect(200)["snapshot"],
        3
    );
    Answer::to(server.request(Method::POST, "/v1/scopes/c/import").body(tar)).await.expect(201);
    for (scope, file) in [("a", "d/file"), ("b", "d/file"), ("c", "file")] {
        assert_eq!(
            server.sh(&format!("/v1/scopes/{scope}"), &format!("cat {file}")).await,
            "0123456789"
        );
    }
    assert_eq!(server.get("/v1/scopes?after=a&limit=1").await.expect(200)[0]["scope"], "b");
    server.stop(&rig).await;
}

#[tokio::test]
async fn a_client_that_goes_leaves_the_queue_and_takes_its_command_and_its_upload() {
    let rig = Rig::new("").await;
    let server = Server::start(&rig).await;
    let lease = server.acquire("a").await;
    let waiting = tokio::spawn(
        server.request(Method::POST, "/v1/leases").json(&json!({"scope": "a"})).send(),
    );
    server.until_status("a", "waiting", 1).await;
    waiting.abort();
    server.until_status("a", "waiting", 0).await;

    let sleeping = async |wanted| {
        until("the count is right", async || {
            server.sh(&lease, "pidof sleep | wc -w").await == wanted
        })
        .await
    };
    let sleep = || {
        server
            .request(Method::POST, &format!("{lease}/exec"))
            .json(&json!({"command": "sleep 600"}))
    };
    let (buffered, streamed) = (tokio::spawn(sleep().send()), Sse::open(sleep()).await);
    sleeping("2").await;
    buffered.abort();
    drop(streamed);
    sleeping("0").await;

    server.put(&format!("{lease}/files?path=file"), "whole").await.expect(204);
    let endless =
        reqwest::Body::wrap_stream(noise(1, 4 << 20).chain(futures_util::stream::pending()));
    let upload = tokio::spawn(
        server.request(Method::PUT, &format!("{lease}/files?path=file")).body(endless).send(),
    );
    let entries = async |wanted| {
        until("the count is right", async || server.sh(&lease, "ls -A | wc -l").await == wanted)
            .await
    };
    entries("2").await;
    upload.abort();
    entries("1").await;
    assert_eq!(
        (server.sh(&lease, "cat file").await.as_str(), &server.release(&lease).await["forced"]),
        ("whole", &json!(false))
    );
    server.stop(&rig).await;
}

#[tokio::test]
async fn a_retry_with_an_idempotency_key_never_runs_twice() {
    let rig = Rig::new("").await;
    let server = Server::start(&rig).await;
    let keyed = |key: &str, path: &str, body: Value| {
        server.request(Method::POST, path).header("idempotency-key", key).json(&body)
    };
    let acquire = || Answer::to(keyed("acquire", "/v1/leases", json!({"scope": "a"})));
    let (first, second) = tokio::join!(acquire(), acquire());
    let created = first.expect(201);
    assert_eq!(second.expect(201), created);
    Answer::to(keyed("acquire", "/v1/leases", json!({"scope": "b"})))
        .await
        .refused(422, "idempotency_key_reused");
    let lease = format!("/v1/leases/{}", created["id"].as_str().unwrap());

    let exec = || {
        keyed(
            "exec",
            &format!("{lease}/exec"),
            json!({"command": "echo ran >> runs; until [ -e go ]; do sleep 0.01; done; wc -l < runs"}),
        )
    };
    let broken_off = tokio::spawn(exec().send());
    server.sh(&lease, "until [ -e runs ]; do sleep 0.01; done").await;
    broken_off.abort();
    let (retried, _) = tokio::join!(Answer::to(exec()), server.sh(&lease, "touch go"));
    assert_eq!(retried.expect(200)["stdout"], "1\n");

    let streamed =
        || keyed("stream", &format!("{lease}/exec"), json!({"command": "echo ran >> runs"}));
    Sse::open(streamed()).await.until("exit").await;
    Answer::to(streamed()).await.refused(409, "already_executed");

    let turn = |wait_ms: u64| {
        Answer::to(keyed(
            &format!("turn {wait_ms}"),
            "/v1/scopes/a/exec",
            json!({"command": "echo ran >> runs; wc -l < runs", "wait_ms": wait_ms}),
        ))
    };
    turn(0).await.refused(409, "scope_busy");
    server.release(&lease).await;
    assert_eq!(Answer::to(exec()).await.expect(200)["stdout"], "1\n");
    for _ in 0..2 {
        assert_eq!(turn(0).await.expect(200)["stdout"], "3\n", "a refusal does not spend the key");
    }

    server.kill().await;
    let server = Server::start(&rig).await;
    let retry =
        server.request(Method::POST, "/v1/scopes/a/exec").header("idempotency-key", "turn 0");
    let body = json!({"command": "echo ran >> runs; wc -l < runs", "wait_ms": 0});
    server.until_status("a", "state", "idle").await;
    Answer::to(retry.json(&body)).await.refused(409, "already_executed");
    assert_eq!(server.sh("/v1/scopes/a", "wc -l < runs").await, "3");
    server.stop(&rig).await;
}

#[tokio::test]
async fn a_key_that_was_spent_in_format_1_stays_spent() {
    use sqlx::{ConnectOptions, Connection};
    let (path, body) = ("/v1/scopes/a/exec", r#"{"command": "echo ran >> runs; wc -l < runs"}"#);
    // As the released version computes it.
    let hash = |text: String| blake3::hash(text.as_bytes());
    let spent =
        hash(format!("default\n{}\n{}", hash("old".into()), hash(format!("{path}\n{body}"))));
    let mut rig = Rig::unopened(BUSYBOX, "");
    rig.store_id = uuid::Uuid::new_v4().simple().to_string();
    std::fs::create_dir_all(rig.path("data")).unwrap();
    let file = sqlx::sqlite::SqliteConnectOptions::new().filename(rig.path("data/catalog.db"));
    let mut catalog = file.create_if_missing(true).connect().await.unwrap();
    let script = format!(
        "{} INSERT INTO meta VALUES ('format', '1'), ('store_id', '{}'); INSERT INTO spent_keys VALUES ('{spent}', {});",
        include_str!("../../src/store/catalog/format-1.sql"),
        rig.store_id,
        i64::MAX
    );
    sqlx::raw_sql(sqlx::AssertSqlSafe(script)).execute(&mut catalog).await.unwrap();
    catalog.close().await.unwrap();

    let server = Server::start(&rig).await;
    let turn = |key| {
        Answer::to(server.request(Method::POST, path).header("idempotency-key", key).body(body))
    };
    server.post("/v1/gc", json!({})).await.expect(200);
    turn("old").await.refused(409, "already_executed");
    assert_eq!(turn("new").await.expect(200)["stdout"], "1\n");
    server.stop(&rig).await;
}

#[tokio::test]
async fn health_tells_the_truth_about_the_engine_and_the_store() {
    let mut rig = Rig::new("").await;
    let proxy = rig.behind_proxy();
    let server = Server::start(&rig).await;
    let health = || Answer::to(server.client.get(format!("{}/healthz", server.url)));
    until("it is healthy", async || health().await.status == 200).await;
    proxy.go_down();
    assert_eq!(health().await.expect(503)["engine"], "engine_unavailable");
    proxy.heal();

    std::fs::rename(rig.path("data/store"), rig.path("away")).unwrap();
    std::fs::write(rig.path("data/store"), "").unwrap();
    let failing =
        json!({"status": "failing", "engine": "ok", "store": "store_failed", "catalog": "ok"});
    // On a busy machine another probe may time out.
    until("only the store fails", async || health().await.expect(503) == failing).await;
    std::fs::remove_file(rig.path("data/store")).unwrap();
    std::fs::rename(rig.path("away"), rig.path("data/store")).unwrap();
    until("it is healthy", async || health().await.status == 200).await;
    server.stop(&rig).await;
}

#[cfg(target_os = "linux")]
#[tokio::test(flavor = "multi_thread")]
async fn a_gibibyte_goes_in_is_saved_is_restored_and_comes_out_in_flat_memory() {
    let rig = Rig::new("sandbox.idle_timeout = 0").await;
    let server = Server::start(&rig).await;
    let lease = server.acquire("a").await;
    server
        .put(&format!("{lease}/files?path=large"), reqwest::Body::wrap_stream(noise(1, 1 << 30)))
        .await
        .expect(204);
    server.release(&lease).await;

    let lease = server.acquire("a").await;
    let download =
        server.request(Method::GET, &format!("{lease}/files?path=large")).send().await.unwrap();
    assert_eq!(hash(download.bytes_stream().into_stream()).await, hash(noise(1, 1 << 30)).await);
    server
        .put(&format!("{lease}/files?path=large&append=true"), vec![b'x'; 1024])
        .await
        .expect(204);
    assert!(proc_status(&server.sh(&lease, "cat /proc/1/status").await, "VmHWM") < 20 << 10);
    assert!(server.release(&lease).await["bytes_written"].as_u64().unwrap() < 64 << 10);
    let peak = proc_status(
        &std::fs::read_to_string(format!("/proc/{}/status", server.process.id().unwrap())).unwrap(),
        "VmHWM",
    );
    assert!(peak < 150 << 10, "the peak was {peak} KiB");
    server.stop(&rig).await;
}

#[tokio::test]
async fn a_turn_that_cannot_be_saved_still_tells_what_its_command_did() {
    const TOO_MUCH: &str = "touch $(seq 400); echo out; echo err >&2; exit 3";
    let rig = Rig::new("sandbox.max_snapshot_entries = 300").await;
    let server = Server::start(&rig).await;
    let turn = || {
        let request =
            server.request(Method::POST, "/v1/scopes/a/exec").header("idempotency-key", "k");
        Answer::to(request.json(&json!({"command": TOO_MUCH})))
    };
    let problem = turn().await.expect(507);
    let result = &problem["result"];
    assert_eq!(
        json!([problem["code"], result["exit_code"], result["stdout"], result["stderr"]]),
        json!(["snapshot_too_large", 3, "out\n", "err\n"])
    );
    assert_eq!(turn().await.expect(507), problem);

    let run = rig.command(&["run", "a", "--", "sh", "-c", TOO_MUCH]).output().await.unwrap();
    let said = String::from_utf8_lossy(&run.stderr);
    assert_eq!((run.status.code(), &run.stdout[..]), (Some(125), &b"out\n"[..]));
    assert!(said.contains("status was 3") && said.contains("too large"), "{said}");

    for (tool, arguments, own) in [
        ("run", json!({"command": TOO_MUCH}), "exited with 3"),
        ("read", json!({"path": "missing"}), "missing"),
    ] {
        let answer =
            server.post(&format!("/v1/scopes/a/tools/{tool}"), arguments).await.expect(200);
        let text = answer["text"].as_str().unwrap();
        assert!(
            answer["is_error"] == true && text.contains(own) && text.contains("too large"),
            "{answer}"
        );
    }
    server.sh("/v1/scopes/a", "rm [0-9]*").await;
    server.stop(&rig).await;
}

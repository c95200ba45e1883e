//! E2B's protocol: what it keeps, and whom it lets in. tests/clients drives it with the SDKs.

use reqwest::Method;
use serde_json::{Value, json};

use crate::outside::origin::Origin;
use crate::outside::tls::Authority;
use crate::support::e2b::{E2b, frame};
use crate::support::*;

async fn health(sandbox: &E2b, server: &Server) -> u16 {
    Answer::to(sandbox.inside(server, Method::GET, "/health")).await.status
}

async fn scopes(server: &Server) -> Vec<Value> {
    server
        .get("/v1/scopes")
        .await
        .expect(200)
        .as_array()
        .unwrap()
        .iter()
        .map(|it| it["scope"].clone())
        .collect()
}

#[tokio::test]
async fn files_deadlines_metadata_and_a_narrowed_network_outlive_a_crash_that_takes_the_container()
{
    let (authority, mut rig) = (Authority::new(), Rig::on(DEBIAN, "").await);
    let origin = Origin::start(&authority, rig.path("site")).await;
    rig.configure(&format!("sandbox.network = 'allowlist'\nsandbox.allow = ['{}']", origin.plain));
    let server = Server::start(&rig).await;
    let options = json!({"timeout": 600, "metadata": {"user": "alice"}, "envVars": {"WORD": "kept"}, "allow_internet_access": false});
    let (sandbox, doomed) = (server.create_e2b(options).await, server.create_e2b(json!({})).await);
    Answer::to(sandbox.inside(&server, Method::POST, "/files?path=notes").body("written"))
        .await
        .expect(200);
    sandbox.until_saved(&server, "/root/notes", "written").await;
    let before = sandbox.info(&server).await.expect(200);
    doomed.tell(&server, "/timeout", json!({"timeout": 3})).await.expect(204);
    server.kill().await;
    for container in rig.containers().await {
        docker(&["rm", "-fv", &container]).await;
    }

    let server = Server::start(&rig).await;
    sandbox.tell(&server, "/connect", json!({"timeout": 10})).await.expect(200);
    let fetch = format!("curl -s http://{}/", origin.plain);
    assert_eq!(sandbox.sh(&server, "cat notes; echo \" $WORD\"").await, "written kept");
    assert!(sandbox.sh(&server, &fetch).await.contains("not in the `allow` of the lease"));
    let after = sandbox.info(&server).await.expect(200);
    assert_eq!([&after["endAt"], &after["metadata"]], [&before["endAt"], &before["metadata"]]);
    until("the other has timed out", async || scopes(&server).await == [sandbox.scope()]).await;

    let set =
        async |rules| server.e2b(Method::PUT, &sandbox.path("/network"), rules).await.expect(204);
    set(json!({"allowOut": ["127.0.0.1"], "denyOut": ["0.0.0.0/0"]})).await;
    assert_eq!(sandbox.sh(&server, &fetch).await, "ok");
    set(json!({"allowOut": ["0.0.0.0/0"]})).await;
    assert!(
        sandbox
            .sh(&server, "curl -s http://unlisted.invalid/")
            .await
            .contains("not on this sandbox's allowlist")
    );
    sandbox.kill(&server).await;
    assert!(scopes(&server).await.is_empty());
    server.stop(&rig).await;
}

#[tokio::test]
async fn a_key_reaches_only_its_tenants_sandboxes_and_a_token_only_its_own() {
    let rig = Rig::new("tenants.other.token = 'other'\ntemplates.private.pids = 99").await;
    let server = Server::start(&rig).await;
    let variables = rig.cli(&["--tenant", "other", "e2b", "env"]).await;
    let key = "e2b_6f74686572";
    assert!(
        variables.contains(&format!("export E2B_API_KEY='{key}'\n"))
            && variables.contains("DOMAIN='localhost'")
    );
    let (ours, second) = (server.create_e2b(json!({})).await, server.create_e2b(json!({})).await);
    assert_eq!(ours.text("domain"), server.url.replace("http://127.0.0.1", "localhost"));
    let snapshot =
        ours.tell(&server, "/snapshots", json!({"name": "golden"})).await.expect(201)["snapshotID"]
            .take();

    let other = async |method, path: &str, body| server.e2b_as(key, method, path, body).await;
    for action in ["/connect", "/pause", "/timeout", "/fork", "/snapshots"] {
        other(Method::POST, &ours.path(action), json!({"timeout": 1})).await.expect(404);
    }
    let deleted_snapshot = format!("/templates/{}", snapshot.as_str().unwrap());
    for (method, path) in [
        (Method::GET, ours.path("")),
        (Method::GET, ours.path("/metrics")),
        (Method::DELETE, ours.path("")),
        (Method::DELETE, deleted_snapshot),
    ] {
        other(method, &path, json!({})).await.expect(404);
    }
    for list in ["/v2/sandboxes", "/sandboxes", "/snapshots"] {
        assert_eq!(other(Method::GET, list, json!({})).await.expect(200), json!([]));
    }
    for template in [snapshot, json!("golden"), json!("private")] {
        other(Method::POST, "/sandboxes", json!({"templateID": template})).await.expect(400);
    }
    for wrong in ["", "e2b_00", ours.text("envdAccessToken")] {
        server.e2b_as(wrong, Method::GET, "/v2/sandboxes", json!({})).await.expect(401);
    }
    Answer::to(server.request_as(ours.text("envdAccessToken"), Method::GET, "/v1/scopes"))
        .await
        .expect(401);

    for token in
        ["", &server.token, second.text("envdAccessToken"), ours.text("trafficAccessToken")]
    {
        let forged = E2b(json!({"sandboxID": ours.text("sandboxID"), "envdAccessToken": token}));
        for path in ["/health", "/files?path=/etc/passwd", "/files?path=/etc/passwd&signature=v1_x"]
        {
            let request =
                forged.inside(&server, Method::GET, path).header("e2b-traffic-access-token", token);
            Answer::to(request).await.expect(401);
        }
    }
    let host = format!("49983-{}.localhost", ours.text("sandboxID"));
    let by_host = |sandbox: &E2b, path| {
        Answer::to(sandbox.inside(&server, Method::GET, path).header("host", &host))
    };
    by_host(&ours, "/files?path=/etc/passwd").await.expect(200);
    by_host(&second, "/files?path=/etc/passwd").await.expect(401);
    by_host(&ours, "/v1/scopes").await.expect(501);
    server.stop(&rig).await;
}

#[tokio::test]
async fn bad_frames_and_what_is_not_built_are_refused_and_a_retried_create_makes_one_sandbox() {
    let rig =
        Rig::new("templates.broken.setup = ['exit 1']\ntemplates.open.network = 'open'").await;
    let server = Server::start(&rig).await;
    let create = |is_online: bool| {
        let request = server
            .client
            .post(format!("{}/v2/sandboxes", server.url))
            .header("x-api-key", &server.token);
        Answer::to(
            request
                .header("idempotency-key", "once")
                .json(&json!({"templateID": "base", "allow_internet_access": is_online})),
        )
    };
    let (first, second) = tokio::join!(create(true), create(true));
    let sandbox = E2b(first.expect(201));
    assert_eq!(second.expect(201), sandbox.0);
    create(false).await.expect(409);

    let touch = frame(&json!({"process": {"cmd": "touch", "args": ["ran"]}}));
    for (body, status) in [
        (Vec::new(), 400),
        (touch[..3].to_vec(), 400),
        (touch[..touch.len() - 1].to_vec(), 400),
        ([&[1], &touch[1..]].concat(), 400),
        (touch.repeat(2), 400),
        (frame(&json!({"process": {"cmd": 7}})), 400),
        (b"\0\0\0\0\x01{".to_vec(), 400),
        (b"\0\0\x40\0\x01{}".to_vec(), 413),
        (b"\0\xff\xff\xff\xff{}".to_vec(), 413),
    ] {
        Answer::to(sandbox.start(&server, body)).await.expect(status);
    }
    let upload = |kind: &str, value: &str, body: &'static str| {
        Answer::to(
            sandbox.inside(&server, Method::POST, "/files?path=ran").header(kind, value).body(body),
        )
    };
    upload("content-encoding", "gzip", "not gzip").await.expect(400);
    let cut_short = "--x\r\nContent-Disposition: form-data; name=\"file\"\r\n\r\nhalf";
    upload("content-type", "multipart/form-data; boundary=x", cut_short).await.expect(400);
    Answer::to(sandbox.inside(&server, Method::POST, "/process.Process/List").body("{}"))
        .await
        .expect(415);
    sandbox.sh(&server, "test ! -e ran").await;

    for (path, body, status) in [
        ("/v3/templates", json!({}), 501),
        ("/volumes", json!({"name": "v"}), 501),
        (
            "/sandboxes",
            json!({"templateID": "base", "volumeMounts": [{"name": "v", "path": "/v"}]}),
            501,
        ),
        ("/sandboxes", json!({"templateID": "base", "memoryMB": 64}), 501),
        ("/sandboxes", json!({"templateID": "base", "timeout": -1}), 400),
        ("/sandboxes", json!({"templateID": "open", "allow_internet_access": false}), 400),
        (
            "/sandboxes",
            json!({"templateID": "base", "metadata": {"holdover.scope": sandbox.scope()}}),
            400,
        ),
        ("/sandboxes", json!({"templateID": "broken"}), 500),
    ] {
        let answer = server.e2b(Method::POST, path, body).await.expect(status);
        assert!(answer["code"] == status && answer["message"].is_string(), "{answer}");
    }
    let listed = server.e2b(Method::GET, "/v2/sandboxes", json!({})).await.expect(200);
    assert_eq!((listed.as_array().unwrap().len(), scopes(&server).await.len()), (1, 1));
    server.stop(&rig).await;
}

#[tokio::test]
async fn a_paused_sandbox_keeps_its_processes_until_its_room_is_needed_and_its_files_after() {
    let rig = Rig::new("max_sandboxes = 1").await;
    let server = Server::start(&rig).await;
    let sandbox = server.create_e2b(json!({"autoPause": true})).await;
    sandbox.sh(&server, "echo text > file; sleep 600 >/dev/null 2>&1 &").await;
    sandbox.tell(&server, "/timeout", json!({"timeout": 0})).await.expect(204);
    server.until_status(&sandbox.scope(), "state", "paused").await;
    let processes =
        server.get(&format!("/v1/scopes/{}/processes", sandbox.scope())).await.expect(200);
    assert_eq!((&processes[0]["state"], health(&sandbox, &server).await), (&json!("T"), 502));
    sandbox.tell(&server, "/pause", json!({})).await.expect(409);
    sandbox.tell(&server, "/connect", json!({})).await.expect(201);
    assert_eq!(sandbox.sh(&server, "pidof sleep | wc -w").await, "1");

    sandbox.tell(&server, "/pause", json!({})).await.expect(204);
    let other = server.create_e2b(json!({"autoResume": {"enabled": true}})).await;
    other.tell(&server, "/pause", json!({"memory": false})).await.expect(204);
    other.sh(&server, "true").await;
    other.kill(&server).await;
    sandbox.tell(&server, "/connect", json!({})).await.expect(201);
    assert_eq!(sandbox.sh(&server, "pidof sleep | wc -w; cat file").await, "0\ntext");

    sandbox.tell(&server, "/pause", json!({})).await.expect(204);
    rig.cli(&["backup", rig.path("backup").to_str().unwrap()]).await;
    server.delete(&format!("/v1/scopes/{}", sandbox.scope())).await.expect(204);
    sandbox.tell(&server, "/connect", json!({})).await.expect(404);
    server.stop(&rig).await;
    std::fs::remove_dir_all(rig.path("data"))
        .and(std::fs::rename(rig.path("backup"), rig.path("data")))
        .unwrap();
    let server = Server::start(&rig).await;
    let sandbox = E2b(sandbox.tell(&server, "/connect", json!({})).await.expect(201));
    assert_eq!(sandbox.sh(&server, "cat file").await, "text");
    server.stop(&rig).await;
}

#[tokio::test]
async fn a_pause_fails_for_as_long_as_the_files_cannot_be_saved() {
    let rig = Rig::new("sandbox.max_snapshot_entries = 300").await;
    let server = Server::start(&rig).await;
    let sandbox = server.create_e2b(json!({})).await;
    sandbox.sh(&server, "mkdir many; cd many; touch $(seq 400)").await;
    let pause = async || sandbox.tell(&server, "/pause", json!({"memory": false})).await;
    // The first ends the lease, so the second has none to save.
    for _ in 0..2 {
        let refusal = pause().await.body;
        assert!(
            refusal["message"].as_str().is_some_and(|it| it.contains("too large")),
            "{refusal}"
        );
        assert_eq!(sandbox.info(&server).await.expect(200)["state"], "running");
    }
    sandbox.sh(&server, "rm -r many").await;
    pause().await.expect(204);
    server.stop(&rig).await;
}

#[tokio::test]
async fn a_sandbox_on_a_lasting_scope_is_a_turn_and_its_ports_are_previews() {
    let rig = Rig::on(DEBIAN, "").await;
    let server = Server::start(&rig).await;
    server.start_app("alice").await;
    let options =
        json!({"metadata": {"holdover.scope": "alice"}, "network": {"allowPublicTraffic": false}});
    let sandbox = server.create_e2b(options).await;
    let next = server
        .request(Method::POST, "/v1/scopes/alice/exec")
        .json(&json!({"command": "cat ~/notes"}));
    let next = tokio::spawn(Answer::to(next));
    server.until_status("alice", "waiting", 1).await;
    sandbox.sh(&server, "echo mine > notes").await;

    let visitor = Visitor::of(
        &server,
        &format!("http://8000-{}.{}/", sandbox.text("sandboxID"), sandbox.text("domain")),
    );
    let visit = |token: &str| {
        Answer::to(
            visitor
                .request(Method::POST, "/files")
                .header("e2b-traffic-access-token", token)
                .body("x"),
        )
    };
    visit(sandbox.text("envdAccessToken")).await.expect(403);
    let seen = visit(sandbox.text("trafficAccessToken")).await.expect(201);
    assert!(
        seen["path"] == "/files" && seen["headers"]["e2b-traffic-access-token"].is_null(),
        "{seen}"
    );
    sandbox.kill(&server).await;
    assert_eq!(next.await.unwrap().expect(200)["stdout"], "mine\n");
    visit(sandbox.text("trafficAccessToken")).await.expect(502);

    let public = server.create_e2b(json!({"metadata": {"holdover.scope": "alice"}})).await;
    let link = format!("http://8000-{}.localhost/", public.text("sandboxID"));
    Visitor::of(&server, &link).assert_no_path_reaches_the_api().await;
    public.kill(&server).await;
    server.post("/v1/scopes/alice/stop", json!({})).await.expect(204);
    server.stop(&rig).await;
}

#[tokio::test]
async fn a_snapshot_or_a_fork_that_is_cut_short_at_any_step_leaves_no_scope_for_good() {
    let rig = Rig::new("").await;
    let server = Server::start(&rig).await;
    let sandbox = server.create_e2b(json!({})).await;
    let snapshot = async |text: &str| {
        sandbox.sh(&server, &format!("echo {text} > file")).await;
        sandbox.tell(&server, "/snapshots", json!({"name": "golden"})).await.status
    };
    assert_eq!([snapshot("first").await, snapshot("second").await], [201, 201]);
    assert_eq!(scopes(&server).await.len(), 2, "the first went when its name moved");

    // The catalog refuses the steps from one on, which leaves what a crash there would.
    let refuse = |name: &str, what: &str| {
        let text =
            format!("CREATE TRIGGER {name} BEFORE {what} BEGIN SELECT RAISE(FAIL, 'no'); END");
        run_sql(&rig, text)
    };
    refuse("to_kill", r#"UPDATE ON e2b WHEN NEW.terms LIKE '%"killed"%'"#).await;
    assert_eq!(snapshot("third").await, 201);
    refuse("to_change", "UPDATE ON e2b").await;
    assert!(snapshot("fourth").await >= 500);
    let forks = sandbox.tell(&server, "/fork", json!({})).await.expect(201);
    assert!(forks[0]["error"].is_object(), "{forks}");
    assert_eq!(scopes(&server).await.len(), 5);
    server.kill().await;

    let time_passes = "DROP TRIGGER to_kill; DROP TRIGGER to_change;
        UPDATE e2b SET due_at = 0, terms = json_set(terms, '$.ends_at', 0) WHERE due_at < 1e18";
    run_sql(&rig, time_passes.into()).await;
    let server = Server::start(&rig).await;
    until("only the snapshot is left", async || scopes(&server).await.len() == 1).await;
    let copy = server.create_e2b(json!({"templateID": "golden"})).await;
    assert_eq!(copy.sh(&server, "cat file").await, "third");
    server.stop(&rig).await;
}

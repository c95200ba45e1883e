//! What callers of a mounted API may and may not do.

mod mounted;

use holdover::Scope;
use holdover::http::Access;
use reqwest::Method;
use serde_json::{Value, json};

use crate::http_refusals::operations;
use crate::support::*;
use mounted::Mounted;

fn access_of(who: &str) -> Option<Access> {
    let gateways = Access::tenant(Scope::DEFAULT_TENANT);
    Some(match who {
        "operator" => Access::operator(),
        "alice" | "bob" => gateways.scopes([who, &format!("{who}-copy")]),
        "alice-on-default" => gateways.scopes(["alice"]).templates(["default"]),
        "agents" => Access::tenant("t").templates(["agent"]),
        name => Access::tenant(name),
    })
}

fn id(answer: Answer) -> String {
    answer.expect(201)["id"].as_str().unwrap().to_owned()
}

#[tokio::test]
async fn no_name_makes_an_operator() {
    let rig = Rig::new("").await;
    let holdover = rig.start().await;
    let api = Mounted::start(&holdover, Mounted::listener(), access_of);
    turn(&holdover, "a", "true").await;
    let container = json!({"container": container_of(&holdover, "a").await});
    for (path, body) in [
        ("/v1/gc", &json!({})),
        ("/v1/doctor", &json!({})),
        ("/v1/verify", &json!({})),
        ("/v1/leases", &container),
    ] {
        api.post("default", path, body.clone()).await.refused(403, "operator_only");
    }
    for path in ["/v1/doctor", "/metrics"] {
        api.get("default", path).await.refused(403, "operator_only");
        api.get("operator", path).await.expect(200);
    }
    api.get("default", "/v1/scopes/a").await.refused(404, "scope_not_found");
    assert_eq!(api.get("default", "/v1/scopes").await.expect(200), json!([]));
    api.get("", "/v1/scopes").await.refused(403, "permission_denied");
    api.stop().await;
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_template_is_only_for_those_who_were_given_it() {
    let rig = Rig::new("").await;
    let holdover = rig.start().await;
    let api = Mounted::start(&holdover, Mounted::listener(), access_of);
    let whoami = json!({"command": "id -u"});
    for (path, body) in [
        ("/v1/leases", json!({"scope": "a", "template": "agent"})),
        ("/v1/scopes/a/exec", json!({"command": "true", "template": "agent"})),
        ("/v1/scopes/a/import?template=agent", json!({})),
        ("/v1/scopes/a/tools/run?template=agent", whoami.clone()),
        ("/mcp?scope=a&template=agent", json!({})),
    ] {
        api.post("t", path, body).await.refused(400, "unknown_template");
    }
    let uid = async |who, scope| {
        api.post(who, &format!("/v1/scopes/{scope}/exec"), whoami.clone()).await.expect(200)["stdout"].take()
    };
    assert_eq!(uid("t", "plain").await, "0\n");
    assert_eq!(uid("agents", "a").await, "1000\n");

    // Nor through a scope that has it already.
    let lease = id(api.post("agents", "/v1/leases", json!({"scope": "a"})).await);
    api.post("t", &format!("/v1/leases/{lease}/exec"), whoami.clone())
        .await
        .refused(404, "lease_not_found");
    api.post("agents", &format!("/v1/leases/{lease}/release"), json!({})).await.expect(202);
    for (path, body) in [
        ("/v1/leases", json!({"scope": "a"})),
        ("/v1/scopes/a/exec", whoami.clone()),
        ("/v1/scopes/a/fork", json!({"to": "b"})),
        ("/v1/scopes/a/import", json!({})),
        ("/v1/scopes/a/upgrade", json!({})),
        ("/v1/scopes/a/ports/80", json!({})),
        ("/v1/scopes/a/tools/run", whoami.clone()),
    ] {
        api.post("t", path, body).await.refused(403, "permission_denied");
    }

    // A scope that is granted by name comes with its template, which it cannot pass on.
    holdover.acquire(scope("alice")).template("agent").await.unwrap().release().await.unwrap();
    assert_eq!(uid("alice", "alice").await, "1000\n");
    api.post("alice", "/v1/scopes/alice/fork", json!({"to": "alice-copy"}))
        .await
        .refused(403, "permission_denied");
    let loosen = api.request("alice", Method::PUT, "/v1/scopes/alice/template");
    Answer::to(loosen.json(&json!({"template": "default"})))
        .await
        .refused(403, "permission_denied");
    api.post("alice-on-default", "/v1/scopes/alice/exec", whoami.clone())
        .await
        .refused(403, "permission_denied");
    api.stop().await;
    rig.close(holdover).await;
}

#[tokio::test]
async fn access_to_some_scopes_binds_every_route() {
    let rig = Rig::new("").await;
    let holdover = rig.start().await;
    let api = Mounted::start(&holdover, Mounted::listener(), access_of);
    let keyed = |who, path: &str, key, body: Value| {
        Answer::to(api.request(who, Method::POST, path).header("idempotency-key", key).json(&body))
    };
    let mut bobs_events = Sse::open(api.request("bob", Method::GET, "/v1/events")).await;
    turn(&holdover, "alice", "echo secret > file").await;
    let lease = id(keyed("alice", "/v1/leases", "1", json!({"scope": "alice"})).await);
    let hold =
        id(api.post("alice", &format!("/v1/leases/{lease}/holds"), json!({"label": "h"})).await);
    let (exec, cat) = (format!("/v1/leases/{lease}/exec"), json!({"command": "cat file"}));
    assert_eq!(keyed("alice", &exec, "2", cat.clone()).await.expect(200)["stdout"], "secret\n");
    let waits = json!({"command": "cat", "stdin_open": true});
    let mut stream = Sse::open(api.request("alice", Method::POST, &exec).json(&waits)).await;
    let command = stream.until("started").await["id"].as_str().unwrap().to_owned();

    let alices = [
        ("{lease}", lease.as_str()),
        ("{hold}", &hold),
        ("{command}", &command),
        ("{scope}", "alice"),
        ("{snapshot}", "1"),
        ("{name}", "n"),
        ("{tool}", "history"),
    ];
    let undescribed = [
        "/v1/scopes/alice/ports/80/",
        "/v1/scopes/alice/tunnels/80",
        "/mcp?scope=alice",
        "/v1/events?scope=alice",
    ];
    let routes = operations(&alices)
        .into_iter()
        .filter(|(_, path)| alices[..4].iter().any(|(_, id)| path.contains(id)))
        .chain(undescribed.map(|path| (Method::GET, path.to_owned())));
    let requests = [
        ("", json!({})),
        ("?path=file", json!({})),
        ("?pattern=p", json!({})),
        ("", json!({"command": "true"})),
        ("", json!({"code": "1"})),
        ("", json!({"port": 80})),
        ("", json!({"label": "l"})),
        ("", json!({"signal": 9})),
        ("", json!({"snapshot": 1})),
        ("", json!({"template": "default"})),
        ("", json!({"to": "bob-copy"})),
        ("", json!({"from": "a", "to": "b"})),
        ("", json!({"name": "n", "command": "true"})),
        ("", json!({"pattern": "p"})),
        ("", json!({"path": "p", "old": "a", "new": "b"})),
    ];
    for (method, path) in routes {
        // Some well-formed request must get as far as the check, and none past it.
        let mut statuses = std::collections::BTreeSet::new();
        for (query, body) in &requests {
            let request = api.request("bob", method.clone(), &format!("{path}{query}"));
            statuses.insert(Answer::to(request.json(body)).await.status);
        }
        statuses.remove(&400);
        assert_eq!(
            statuses,
            [if path.contains("alice") { 403 } else { 404 }].into(),
            "{method} {path}"
        );
    }
    for path in ["/v1/leases", "/v1/verify"] {
        keyed("bob", path, "1", json!({"scope": "alice"})).await.refused(403, "permission_denied");
    }

    // Nor once the lease has ended, when only its answers are left.
    drop(stream);
    Answer::to(api.request("alice", Method::DELETE, &format!("/v1/holds/{hold}")))
        .await
        .expect(204);
    let release = format!("/v1/leases/{lease}/release?wait=true");
    assert_eq!(
        api.post("alice", &release, json!({})).await.expect(200)["unfinished_holds"],
        json!([])
    );
    api.post("bob", &release, json!({})).await.refused(404, "lease_not_found");
    keyed("bob", &exec, "2", cat.clone()).await.refused(403, "permission_denied");
    assert_eq!(keyed("alice", &exec, "2", cat).await.expect(200)["stdout"], "secret\n");

    keyed("bob", "/v1/scopes/bob/exec", "1", json!({"command": "true"})).await.expect(200);
    assert_eq!(bobs_events.next().await.unwrap().1["scope"], "bob");
    api.post("bob", "/v1/scopes/bob/fork", json!({"to": "alice-copy"}))
        .await
        .refused(403, "permission_denied");
    api.post("bob", "/v1/scopes/bob/fork", json!({"to": "bob-copy"})).await.expect(201);
    for (query, names) in
        [("", &["bob", "bob-copy"][..]), ("?limit=1", &["bob"]), ("?after=bob", &["bob-copy"])]
    {
        let listed = api.get("bob", &format!("/v1/scopes{query}")).await.expect(200);
        assert_eq!(
            listed
                .as_array()
                .unwrap()
                .iter()
                .map(|found| found["scope"].as_str().unwrap())
                .collect::<Vec<_>>(),
            names
        );
    }
    api.stop().await;
    rig.close(holdover).await;
}

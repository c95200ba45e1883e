//! Holdover inside somebody else's actix-web app.

use actix_web::{App, HttpRequest, HttpResponse, HttpServer, error, web};
use futures_util::StreamExt;
use holdover::http::{Access, Api};
use holdover::web::{LazyLease, Sandboxes};
use holdover::{Holdover, Scope, ScopeState};
use serde_json::json;

use crate::support::*;

async fn gateway(rig: &Rig) -> Server {
    let example =
        std::path::Path::new(env!("CARGO_BIN_EXE_holdover")).with_file_name("examples/gateway");
    assert!(
        example.exists(),
        "build it first, with `cargo build --example gateway` or a plain `cargo test`"
    );
    Server::spawn(rig.program(example)).await
}

async fn chat(gateway: &Server, message: &'static str) -> String {
    let request = gateway
        .client
        .post(format!("{}/chat", gateway.url))
        .header("x-user", "alice")
        .body(message);
    Answer::to(request).await.expect(200).as_str().unwrap().to_owned()
}

#[tokio::test]
async fn the_gateways_background_writes_are_there_in_the_very_next_call() {
    let rig = Rig::new("").await;
    let gateway = gateway(&rig).await;
    assert_eq!(
        chat(&gateway, "$(first)").await,
        "You said: $(first)\nTranscript lines: 0\nMemory: none\n"
    );
    assert_eq!(
        chat(&gateway, "second").await,
        "You said: second\nTranscript lines: 1\nMemory: the user last said \"$(first)\"\n"
    );
    gateway.stop(&rig).await;
    let transcript =
        rig.cli(&["cat", "agent:assistant/user:alice:/workspace/transcript.jsonl"]).await;
    assert!(
        transcript.lines().count() == 2 && transcript.contains("You said: second"),
        "{transcript}"
    );
    // This one is written by the handler's own task, which ends with its worker.
    let memory = rig.cli(&["cat", "agent:assistant/user:alice:/workspace/MEMORY.md"]).await;
    assert_eq!(memory, "the user last said \"second\"");
}

#[tokio::test]
async fn without_deferral_the_gateways_writes_are_refused_and_not_lost_in_silence() {
    let rig = Rig::new("sandbox.max_defer = 0").await;
    let gateway = gateway(&rig).await;
    chat(&gateway, "first").await;
    for hold in ["transcript", "memory-flush"] {
        gateway.until_logged(&format!("hold=\"{hold}\" error=the lease has ended (forced)")).await;
    }
    assert_eq!(
        chat(&gateway, "second").await,
        "You said: second\nTranscript lines: 0\nMemory: none\n"
    );
    gateway.stop(&rig).await;
}

/// Streams a line, and another once the file `go` exists.
async fn stream(lease: LazyLease) -> HttpResponse {
    let lines =
        futures_util::stream::iter(["echo one", "until [ -e go ]; do sleep 0.01; done; echo two"])
            .then(move |line| {
                let lease = lease.clone();
                async move {
                    Ok::<_, holdover::Error>(web::Bytes::from(
                        lease.get().await?.exec(line).await?.stdout,
                    ))
                }
            });
    HttpResponse::Ok().streaming(lines)
}

fn host(holdover: &Holdover) -> (String, actix_web::dev::ServerHandle) {
    let sandboxes = Sandboxes::new(holdover.clone(), |request| {
        Ok(Scope::new(request.match_info().query("scope")))
    });
    let own_authentication = |request: &HttpRequest| match request.headers().get("x-session") {
        Some(session) => Ok(Access::tenant(format!("tenant-of-{}", session.to_str().unwrap()))),
        None => Err(error::ErrorImATeapot("the host's own refusal")),
    };
    let api = Api::new(holdover.clone(), own_authentication);
    let app = move || {
        App::new()
            .wrap(sandboxes.clone())
            .service(api.mount("/mounted"))
            .route("/{scope}/unused", web::get().to(async |_: LazyLease| "no sandbox"))
            .route("/{scope}/stream", web::get().to(stream))
            .route(
                "/{scope}/missing",
                web::get().to(async |lease: LazyLease| lease.get().await?.read("missing").await),
            )
    };
    let server = HttpServer::new(app)
        .workers(2)
        .disable_signals()
        .h1_allow_half_closed(false)
        .bind("127.0.0.1:0")
        .unwrap();
    let (url, server) = (format!("http://{}", server.addrs()[0]), server.run());
    let handle = server.handle();
    tokio::spawn(server);
    (url, handle)
}

#[tokio::test]
async fn the_lease_is_taken_on_first_use_and_kept_until_the_body_ends() {
    let rig = Rig::new("").await;
    let holdover = rig.start().await;
    let ((url, server), client) = (host(&holdover), client());
    let get = |path: &str| client.get(format!("{url}{path}"));
    Answer::to(get("/a/unused")).await.expect(200);
    assert_eq!(rig.containers().await.len(), 0);
    Answer::to(get("/a/missing")).await.refused(404, "file_not_found");

    for client_stays in [false, true] {
        let mut response = get("/a/stream").send().await.unwrap();
        assert_eq!(response.chunk().await.unwrap().unwrap(), "one\n");
        let status = holdover.status(&scope("a")).await.unwrap();
        assert_eq!(status.state, ScopeState::Leased);
        if client_stays {
            docker(&["exec", &status.container.unwrap(), "touch", "/workspace/go"]).await;
            assert_eq!(response.text().await.unwrap(), "two\n");
        } else {
            drop(response);
        }
        until_state(&holdover, "a", ScopeState::Idle).await;
    }

    assert_eq!(Answer::to(get("/mounted/v1/scopes")).await.expect(418), "the host's own refusal");
    let turn = client
        .post(format!("{url}/mounted/v1/scopes/a/exec"))
        .header("x-session", "s")
        .json(&json!({"command": "ls; echo mounted"}));
    assert_eq!(Answer::to(turn).await.expect(200)["stdout"], "mounted\n");
    holdover.status(&scope("a").in_tenant("tenant-of-s")).await.unwrap();
    assert_eq!(
        Answer::to(get("/mounted/openapi.json").header("x-session", "s")).await.expect(200)["servers"]
            [0]["url"],
        "/mounted"
    );
    server.stop(false).await;
    rig.close(holdover).await;
}

//! Holdover inside somebody else's actix-web app.

use std::time::Duration;

use actix_web::{App, HttpRequest, HttpResponse, HttpServer, error, web};
use futures_util::StreamExt;
use holdover::http::{Access, Api};
use holdover::prometheus_client::{encoding, registry::Registry};
use holdover::testing::Fake;
use holdover::web::{LazyLease, Sandboxes};
use holdover::{Holdover, Scope, ScopeState, Start};
use serde_json::json;

use crate::support::*;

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

/// Gives a handler's `LazyLease` to `case`, while its response is under way.
fn within_a_request(case: impl AsyncFnOnce(&Holdover, LazyLease)) {
    actix_web::rt::System::new().block_on(async {
        let holdover = Holdover::fake().await.unwrap();
        let (give, mut given) = tokio::sync::mpsc::channel(1);
        let handler = move |lease: LazyLease| {
            give.try_send(lease).unwrap();
            async {
                HttpResponse::Ok().streaming(futures_util::stream::pending::<holdover::Result<_>>())
            }
        };
        let app = App::new().wrap(Sandboxes::new(holdover.clone(), |_| Ok(scope("a"))));
        let app = actix_web::test::init_service(app.route("/", web::get().to(handler))).await;
        let _response =
            actix_web::test::call_service(&app, actix_web::test::TestRequest::get().to_request())
                .await;
        case(&holdover, given.recv().await.unwrap()).await;
    });
}

#[test]
fn get_never_gives_a_dead_lease_and_tells_of_a_lost_one() {
    within_a_request(async |holdover, lazy| {
        let fake = Fake::of(holdover).unwrap();
        fake.script("env", async |run| i32::from(run.env("KEY").is_none()));
        let first = lazy
            .get_with(|acquire| acquire.env("KEY", "kept").ttl(Duration::from_secs(2)))
            .await
            .unwrap();
        first.write("file", "saved").await.unwrap();
        first.outcome().await.unwrap();
        let (second, same) = tokio::try_join!(lazy.get(), lazy.get()).unwrap();
        assert!(second.id() != first.id() && second.id() == same.id());
        assert!(
            second.exec("env").await.unwrap().status.success(),
            "its options are the first lease's"
        );

        second.write("file", "lost").await.unwrap();
        fake.lose_sandbox(lazy.scope()).await.unwrap();
        assert_eq!(code(lazy.get().await), "sandbox_lost");
        lazy.get().await.unwrap().discard();
        assert_eq!(lazy.get().await.unwrap().read("file").await.unwrap(), b"saved");
        let mut leases = 4;
        while lazy.get().await.map(|lease| lease.release()).is_ok() {
            leases += 1;
        }
        assert_eq!((leases, code(lazy.get().await)), (257, "invalid_request"));
    });
}

#[test]
fn each_turn_is_saved_and_lets_other_requests_in() {
    within_a_request(async |holdover, lazy| {
        Fake::of(holdover).unwrap().script("env", async |run| i32::from(run.env("KEY").is_none()));
        let own = lazy.get_with(|acquire| acquire.env("KEY", "kept")).await.unwrap();
        own.write("file", "0").await.unwrap();
        for number in 1..3 {
            let turn = lazy.turn().await.unwrap();
            assert_eq!(
                (turn.start(), turn.snapshot(), own.is_released()),
                (Start::Warm, Some(number), true)
            );
            turn.append("file", number.to_string()).await.unwrap();
            assert!(turn.exec("env").await.unwrap().status.success());
            drop(turn);
            assert_eq!(acquire(holdover, "a").await.snapshot(), Some(number + 1));
        }
        assert_eq!(saved(holdover, "a", "latest", "file").await, "012");
    });
}

#[tokio::test]
async fn metrics_stay_up_to_date_in_a_gateways_own_registry() {
    let (holdover, mut registry) = (Holdover::fake().await.unwrap(), Registry::default());
    holdover.register_metrics(registry.sub_registry_with_label(("app".into(), "chat".into())));
    let shows = async |metric: &str, value: u32| {
        let line = format!("holdover_{metric}{{app=\"chat\"}} {value}\n");
        until(&line, async || {
            let mut page = String::new();
            encoding::text::encode(&mut page, &registry).is_ok() && page.contains(&line)
        })
        .await;
    };
    let (fake, lease) = (Fake::of(&holdover).unwrap(), acquire(&holdover, "a").await);
    let waiter = tokio::spawn(holdover.acquire(scope("a")).into_future());
    tokio::join!(shows("sandboxes", 1), shows("waiting", 1));
    waiter.abort();
    fake.fail_saves(&scope("a"));
    drop(lease);
    tokio::join!(shows("unsaved_scopes", 1), shows("waiting", 0));
    fake.mend_saves(&scope("a"));
    holdover.stop(&scope("a")).await.unwrap();
    tokio::join!(shows("unsaved_scopes", 0), shows("sandboxes", 0), shows("save_seconds_count", 1));
}

#[tokio::test]
async fn every_log_line_about_a_scope_names_it() {
    let rig = Rig::new("sandbox.idle_timeout = '200ms'").await;
    let server = Server::spawn(rig.command(&["serve", "--log", "debug", "--log-format", "json"]))
        .await
        .with_token_of(&rig);
    let lease = server.acquire("named").await;
    server.hold(&lease, "dropped").await;
    docker(&["kill", &rig.containers().await[0]]).await;
    server.until_status("named", "state", "gone").await;
    server.sh("/v1/scopes/named", "touch file").await;
    server.post("/v1/scopes/named/rollback", json!({"snapshot": 1})).await.expect(200);
    let log = server.log.clone();
    server.stop(&rig).await;

    let log = log.borrow().clone();
    let of_the_server = ["listening", "collected", "closing: saving every sandbox", "closed"];
    let lines = log.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    // On a busy machine, sqlx warns of slow statements.
    let lines = lines.filter(|line| !line["target"].as_str().unwrap().starts_with("sqlx"));
    for line in lines.filter(|line| !of_the_server.contains(&line["message"].as_str().unwrap())) {
        assert!(line.to_string().contains(r#""scope":"named""#), "{line}");
    }
    // This one comes from a task that is part of no turn.
    assert!(log.contains("the connection to a guest ended"), "{log}");
}

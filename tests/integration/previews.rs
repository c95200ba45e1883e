//! Links to a sandbox's port, which need no token.

use futures_util::{SinkExt, StreamExt};
use reqwest::Method;
use serde_json::json;
use tokio_tungstenite::tungstenite::Message;

use crate::support::*;

#[tokio::test]
async fn a_preview_is_an_origin_of_its_own_that_wakes_its_sandbox_and_never_reaches_the_api() {
    let rig = Rig::on(DEBIAN, "").await;
    let server = Server::start(&rig).await;
    server.start_app("a").await;
    let url = rig.cli(&["preview", "a", "8000"]).await;
    let visitor = Visitor::of(&server, url.trim());
    assert_eq!(url.trim(), format!("http://{}/", visitor.host));
    assert!(visitor.host.ends_with(&server.url.replace("http://127.0.0.1", ".localhost")));
    server.post("/v1/scopes/a/stop", json!({})).await.expect(204);

    let mut socket = upgrade(visitor.request(Method::GET, "/socket")).await;
    socket.send(Message::text("woken")).await.unwrap();
    assert_eq!(socket.next().await.unwrap().unwrap(), Message::text("WOKEN"));
    let request = visitor.request(Method::POST, "/x%2Fy?q=1").header("cookie", "s=1").body("x");
    let response =
        request.header("x-cookie", "a=b; DOMAIN = localhost; Path=/").send().await.unwrap();
    assert_eq!(response.headers()["set-cookie"], "a=b; Path=/");
    let seen: serde_json::Value = response.json().await.unwrap();
    assert_eq!([&seen["path"], &seen["headers"]["cookie"]], ["/x%2Fy?q=1", "s=1"]);
    assert_eq!(seen["headers"]["host"], visitor.host);
    visitor.assert_no_path_reaches_the_api().await;

    let by_header =
        server.request(Method::GET, "/healthz").header("holdover-preview", &visitor.host[..32]);
    Answer::to(by_header).await.expect(200);
    let unknown = Visitor::of(&server, &format!("http://{}.localhost/", "0".repeat(32)));
    let with_token = unknown.request(Method::GET, "/v1/scopes").bearer_auth(&server.token);
    Answer::to(with_token).await.refused(404, "preview_not_found");
    let listed = server.get("/v1/scopes/a/previews").await.expect(200).to_string();
    let catalog =
        ["db", "db-wal"].map(|end| std::fs::read(rig.path(&format!("data/catalog.{end}"))));
    for text in [listed.into_bytes(), server.log().into_bytes()]
        .into_iter()
        .chain(catalog.map(Result::unwrap))
    {
        assert_eq!(memchr::memmem::find(&text, &visitor.host.as_bytes()[..32]), None);
    }
    server.post("/v1/scopes/a/stop", json!({})).await.expect(204);
    server.stop(&rig).await;
}

#[tokio::test]
async fn a_preview_outlives_a_restart_and_ends_when_revoked_expired_or_its_scope_is_deleted() {
    let rig = Rig::on(DEBIAN, "preview_domain = 'https://view.example.test'").await;
    let server = Server::start(&rig).await;
    server.start_app("a").await;
    let mut made = Vec::new();
    for ttl_ms in [600_000, 600_000, 1] {
        let request = json!({"port": 8000, "ttl_ms": ttl_ms});
        made.push(server.post("/v1/scopes/a/previews", request).await.expect(201));
    }
    assert!(made[0]["url"].as_str().unwrap().ends_with(".view.example.test/"), "{made:?}");
    assert!(server.terminate().await.success());

    let server = Server::start(&rig).await;
    let [revoked, kept, expired] =
        [0, 1, 2].map(|at| Visitor::of(&server, made[at]["url"].as_str().unwrap()));
    let visit = async |visitor: &Visitor<'_>| Answer::to(visitor.request(Method::GET, "/")).await;
    visit(&expired).await.refused(404, "preview_not_found");
    let mut stream = revoked.request(Method::GET, "/stream").send().await.unwrap();
    assert_eq!(stream.chunk().await.unwrap().unwrap(), "first");
    let id = made[0]["id"].as_str().unwrap();
    server.sh("/v1/scopes/b", "true").await;
    server.delete(&format!("/v1/scopes/b/previews/{id}")).await.refused(404, "preview_not_found");
    rig.cli(&["preview", "a", "--revoke", id]).await;
    visit(&revoked).await.refused(404, "preview_not_found");
    assert!(tokio::time::timeout(PATIENCE, stream.chunk()).await.unwrap().is_err());

    visit(&kept).await.expect(204);
    server.delete("/v1/scopes/a").await.expect(204);
    server.sh("/v1/scopes/a", "true").await;
    visit(&kept).await.refused(404, "preview_not_found");
    server
        .post("/v1/scopes/none/previews", json!({"port": 1}))
        .await
        .refused(404, "scope_not_found");
    server.stop(&rig).await;
}

//! Ports and egress. Every server here is a test's own, on loopback or in its own container.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use futures_util::{SinkExt, StreamExt};
use holdover::{EventKind, Holdover, Lifetime, ScopeState};
use reqwest::Method;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio_tungstenite::tungstenite::Message;

use crate::support::*;

/// Echoes each connection until its end, and then says goodbye.
const ECHO: &str = "exec nc -ll -p 7000 -e sh -c 'cat; echo bye'";

async fn exchange(
    stream: impl tokio::io::AsyncRead + tokio::io::AsyncWrite,
    sent: &[u8],
) -> Vec<u8> {
    let (mut reader, mut writer) = tokio::io::split(stream);
    let mut received = Vec::new();
    let send = async {
        writer.write_all(sent).await?;
        writer.shutdown().await
    };
    tokio::try_join!(send, reader.read_to_end(&mut received)).unwrap();
    received
}

async fn until_open(holdover: &Holdover, name: &str, port: u16) {
    until("the port is open", async || holdover.connect(&scope(name), port).await.is_ok()).await;
}

#[tokio::test]
async fn a_port_is_a_byte_stream_with_or_without_a_lease() {
    let rig = Rig::new("").await;
    let holdover = rig.start().await;
    assert_eq!(code(holdover.connect(&scope("a"), 7000).await), "scope_not_found");
    let lease = acquire(&holdover, "a").await;
    assert_eq!(code(lease.connect(7000).await), "port_closed");
    assert_eq!(code(lease.connect(0).await), "invalid_request");
    lease.start_process("echo", ECHO, Lifetime::Workspace).await.unwrap();
    until_open(&holdover, "a", 7000).await;

    let sent: Vec<u8> = noise(1, 8 << 20).map(|chunk| chunk.unwrap().to_vec()).concat().await;
    assert!(
        exchange(lease.connect(7000).await.unwrap(), &sent).await == [&sent[..], b"bye\n"].concat()
    );

    let slow = "exec nc -l -p 7001 -e sh -c 'until [ -e go ]; do sleep 0.05; done; wc -c > partial; mv partial count'";
    lease.start_process("slow", slow, Lifetime::Lease).await.unwrap();
    let mut written = 0;
    until("the port is open", async || {
        let Ok(mut tunnel) = lease.connect(7001).await else { return false };
        // Until every buffer on the way is full.
        while let Ok(length) =
            tokio::time::timeout(std::time::Duration::from_millis(300), tunnel.write(&sent)).await
        {
            written += length.unwrap();
        }
        true
    })
    .await;
    sh(&lease, "sleep 2.5; touch go").await;
    until_exists(&lease, "count").await;
    assert_eq!(
        sh(&lease, "cat count").await,
        written.to_string(),
        "what was written before the drop arrives"
    );

    let (mut leased, visiting) =
        (lease.connect(7000).await.unwrap(), holdover.connect(&scope("a"), 7000).await.unwrap());
    assert!(!lease.release().await.unwrap().forced, "a connection is no hold");
    let cut = leased.read(&mut [0]).await.expect_err("a cut connection is no clean end");
    assert_eq!(leased.write(b"late").await.unwrap_err().to_string(), cut.to_string());
    assert_eq!(exchange(visiting, b"still ").await, b"still bye\n");

    holdover.stop(&scope("a")).await.unwrap();
    assert_eq!(
        exchange(holdover.connect(&scope("a"), 7000).await.unwrap(), b"woken ").await,
        b"woken bye\n"
    );
    holdover.stop(&scope("a")).await.unwrap();
    rig.close(holdover).await;
}

#[tokio::test]
async fn traffic_keeps_a_sandbox_up_and_a_stalled_reader_stalls_nothing() {
    let rig = Rig::new("sandbox.service_timeout = '3s'").await;
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    lease.start_process("echo", ECHO, Lifetime::Workspace).await.unwrap();
    lease
        .start_process("flood", "exec nc -ll -p 7001 -e cat /dev/zero", Lifetime::Workspace)
        .await
        .unwrap();
    until_open(&holdover, "a", 7000).await;
    until_open(&holdover, "a", 7001).await;
    let mut stalled = holdover.connect(&scope("a"), 7001).await.unwrap();
    stalled.read_u8().await.unwrap();
    assert_eq!(sh(&lease, "echo answered").await, "answered");
    lease.release().await.unwrap();

    let (mut chat, started) =
        (holdover.connect(&scope("a"), 7000).await.unwrap(), std::time::Instant::now());
    until("twice the timeout has passed", async || {
        chat.write_u8(7).await.unwrap();
        assert_eq!(chat.read_u8().await.unwrap(), 7);
        started.elapsed().as_secs() >= 6
    })
    .await;
    until_state(&holdover, "a", ScopeState::Gone).await;
    rig.close(holdover).await;
}

#[tokio::test]
async fn the_proxy_streams_and_keeps_a_sandboxs_page_off_the_origin() {
    let rig = Rig::on(DEBIAN, "tenants.other.token = 'other'").await;
    let server = Server::start(&rig).await;
    let (lease, app) = (server.acquire("a/b").await, "/v1/scopes/a%2Fb/ports/8000");
    server.get(app).await.refused(502, "port_closed");
    server.get("/v1/scopes/a%2Fb/ports/70000/").await.refused(400, "invalid_request");
    let process = json!({"name": "app", "argv": ["python3", "-c", APP], "lifetime": "workspace"});
    server.post(&format!("{lease}/processes"), process).await.expect(201);
    until("the app listens", async || server.get(app).await.status == 204).await;
    Answer::to(server.request_as("wrong", Method::GET, app)).await.refused(401, "unauthorized");
    Answer::to(server.request_as("other", Method::GET, app)).await.refused(404, "scope_not_found");

    let request = server
        .request(Method::POST, &format!("{app}/x%2Fy/%41/?q=%20"))
        .header("cookie", "s=1")
        .header("x-api-key", "k");
    let response = request.header("x-mine", "1").body(vec![0; 3 << 20]).send().await.unwrap();
    let headers = response.headers().clone();
    assert!(
        !headers.contains_key("set-cookie")
            && headers["x-app"] == "yes"
            && response.status() == 201
    );
    let policies: Vec<&str> = headers
        .get_all("content-security-policy")
        .iter()
        .map(|value| value.to_str().unwrap())
        .collect();
    assert!(
        policies
            .iter()
            .any(|policy| policy.starts_with("sandbox") && !policy.contains("same-origin")),
        "{policies:?}"
    );
    let seen: serde_json::Value = response.json().await.unwrap();
    assert_eq!(
        (&seen["path"], &seen["length"], &seen["headers"]["x-mine"]),
        (&json!("/x%2Fy/%41/?q=%20"), &json!(3 << 20), &json!("1"))
    );
    assert!(
        ["authorization", "cookie", "x-api-key"].iter().all(|name| seen["headers"][name].is_null()),
        "{seen}"
    );
    let redirect =
        |to: &str| server.request(Method::GET, &format!("{app}/old?1")).header("x-to", to);
    for to in [
        "/new",
        "new",
        "http://localhost:8000/new",
        "/../../../new",
        "%2e%2e/..\\../new",
        &format!("{app}/new"),
    ] {
        assert_eq!(redirect(to).send().await.unwrap().url().path(), format!("{app}/new"), "{to}");
    }
    Answer::to(redirect(&format!("{}/v1/scopes", server.url))).await.refused(502, "port_failed");
    let from_a_page =
        |path: &str| Answer::to(server.request(Method::GET, path).header("origin", "null"));
    from_a_page("/v1/scopes").await.refused(403, "permission_denied");
    from_a_page(app).await.expect(204);

    let mut stream = server.request(Method::GET, &format!("{app}/stream")).send().await.unwrap();
    assert_eq!(stream.chunk().await.unwrap().unwrap(), "first");
    server.sh(&lease, "touch go").await;
    assert_eq!(stream.text().await.unwrap(), "second");

    server.release(&lease).await;
    server.post("/v1/scopes/a%2Fb/stop", json!({})).await.expect(204);
    let mut socket = server.socket(&format!("{app}/socket")).await;
    socket.send(Message::text("woken")).await.unwrap();
    assert_eq!(socket.next().await.unwrap().unwrap(), Message::text("WOKEN"));
    server.post("/v1/scopes/a%2Fb/stop", json!({})).await.expect(204);
    server.stop(&rig).await;
}

#[tokio::test]
async fn a_mounted_api_has_no_proxy_unless_it_is_asked_for() {
    use actix_web::{App, test};
    let rig = Rig::new("").await;
    let holdover = rig.start().await;
    let api =
        holdover::http::Api::new(holdover.clone(), |_| Ok(holdover::http::Access::operator()));
    let app = test::init_service(
        App::new().service(api.mount("/plain")).service(api.clone().with_ports().mount("/asked")),
    )
    .await;
    for (mount, expected) in [("plain", "route_not_found"), ("asked", "scope_not_found")] {
        let request =
            test::TestRequest::get().uri(&format!("/{mount}/v1/scopes/a/ports/80/")).to_request();
        assert_eq!(
            test::call_and_read_body_json::<_, _, serde_json::Value>(&app, request).await["code"],
            expected
        );
    }
    rig.close(holdover).await;
}

#[tokio::test]
async fn forward_brings_a_port_to_loopback() {
    let rig = Rig::new("").await;
    rig.cli(&["service", "start", "a", "echo", "--", "sh", "-c", ECHO]).await;
    rig.cli(&["stop", "a"]).await;
    let mut forward = rig.command(&["forward", "a", "7000", "--local-port", "0"]).spawn().unwrap();
    let mut said = BufReader::new(forward.stderr.take().unwrap()).lines();
    let line = said.next_line().await.unwrap().unwrap();
    let address = line.split("http://").nth(1).unwrap().split(' ').next().unwrap();
    assert!(address.starts_with("127.0.0.1:"), "{line}");
    let sent = vec![b'x'; 5 << 20];
    let visit = async || exchange(TcpStream::connect(address).await.unwrap(), &sent).await;
    for received in futures_util::future::join_all([visit(), visit(), visit()]).await {
        assert!(received == [&sent[..], b"bye\n"].concat());
    }
    rig.cli(&["service", "stop", "a", "echo"]).await;
    assert!(
        TcpStream::connect(address)
            .await
            .unwrap()
            .read(&mut [0])
            .await
            .is_ok_and(|length| length == 0)
    );
    assert!(said.next_line().await.unwrap().unwrap().contains("nothing listens on port 7000"));
    signal(&forward, "INT").await;
    assert!(forward.wait().await.unwrap().success());
    rig.assert_nothing_left().await;
}

pub const PUBLISH: &str = r#"
mkdir -p site/simple/tiny tiny-1.dist-info; echo 'ANSWER = 42' > tiny.py; echo page > site/page
printf 'Metadata-Version: 2.1\nName: tiny\nVersion: 1\n' > tiny-1.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' > tiny-1.dist-info/WHEEL; touch tiny-1.dist-info/RECORD
python3 -m zipfile -c site/simple/tiny/tiny-1-py3-none-any.whl tiny.py tiny-1.dist-info
git init -q project; cp tiny.py project; git -C project add .; git -C project -c user.name=t -c user.email=t@example.test commit -qm one
git clone -q --bare project site/project.git; git -C site/project.git update-server-info
"#;

#[tokio::test]
async fn pip_git_and_curl_reach_what_the_allowlist_names_and_nothing_else() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    let settings = format!(
        "sandbox.network = 'allowlist'\nsandbox.allow = ['localhost:{port}', '127.0.0.1:{port}']\ntemplates.agent.allow = ['localhost:{port}']"
    );
    let rig = Rig::on(DEBIAN, &settings).await;
    let holdover = rig.start().await;
    let origin = acquire(&holdover, "origin").await;
    sh(&origin, PUBLISH).await;
    origin
        .start_process(
            "site",
            "exec python3 -m http.server -d site -b 127.0.0.1 8000",
            Lifetime::Lease,
        )
        .await
        .unwrap();
    until_open(&holdover, "origin", 8000).await;
    let (dialled, site) = (Arc::new(AtomicUsize::new(0)), holdover.clone());
    let counter = dialled.clone();
    let _serving = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(async move {
        while let Ok((mut outside, _)) = listener.accept().await {
            counter.fetch_add(1, SeqCst);
            let mut inside = site.connect(&scope("origin"), 8000).await.unwrap();
            tokio::spawn(
                async move { tokio::io::copy_bidirectional(&mut outside, &mut inside).await },
            );
        }
    }));

    let (mut events, agent) = (holdover.events(), acquire_as(&holdover, "agent").await);
    let refusals = [
        ("curl -s http://unlisted.invalid/".to_owned(), "not on this sandbox's allowlist"),
        ("python3 -c 'import urllib.request as u; u.urlopen(\"https://unlisted.invalid/\")' 2>&1 || true".to_owned(), "not on this sandbox's allowlist"),
        (format!("curl -s --noproxy '' http://127.0.0.1:{port}/page"), "not on this sandbox's allowlist"),
        (format!("curl -s http://localhost:{port}/page"), "private, loopback or link-local"),
    ];
    for (command, why) in refusals {
        assert!(sh(&agent, &command).await.contains(why), "{command}");
        let told = next_event(&mut events, |kind| {
            if let EventKind::EgressRefused { reason, .. } = kind { Some(reason) } else { None }
        });
        assert!(told.await.contains(why));
    }
    assert_eq!(dialled.load(SeqCst), 0);

    let (lease, url) = (acquire(&holdover, "a").await, format!("http://localhost:{port}"));
    assert_eq!(sh(&lease, "ls -d /sys/class/net/*/ | grep -c eth || true").await, "0");
    sh(&lease, &format!("python3 -m venv v; v/bin/pip -q install -i {url}/simple tiny; git clone -q {url}/project.git")).await;
    let lease = cycle(&holdover, lease).await;
    let fetched = format!(
        "v/bin/python -c 'import tiny; print(tiny.ANSWER)'; cat project/tiny.py; curl -sf {url}/page; curl -sfp {url}/page"
    );
    assert_eq!(sh(&lease, &fetched).await, "42\nANSWER = 42\npage\npage");
    drop((origin, agent, lease));
    rig.close(holdover).await;
}

#[tokio::test]
async fn open_sandboxes_cannot_reach_each_other() {
    let rig = Rig::new("sandbox.network = 'open'").await;
    let holdover = rig.start().await;
    let (a, b) = (acquire(&holdover, "a").await, acquire(&holdover, "b").await);
    a.start_process("hello", "exec nc -ll -p 7000 -e echo hello", Lifetime::Lease).await.unwrap();
    until_open(&holdover, "a", 7000).await;
    let format = "{{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}";
    let address =
        docker(&["inspect", "--format", format, &container_of(&holdover, "a").await]).await;
    let call = format!("sleep 1 | nc -w 1 {address} 7000 || true");
    until("it reaches itself", async || sh(&a, &call).await == "hello").await;
    assert_eq!(sh(&b, &call).await, "");
    drop((a, b));
    rig.close(holdover).await;
}

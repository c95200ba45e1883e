//! A lease's own allowlist. Every server here is a test's own, on loopback.

use holdover::{Credential, EventKind, Lifetime, Sandbox};
use holdover_guest::protocol::PROXY_PORT;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use crate::support::*;

/// Answers `ok`. The connection of a request for `/endless` is then handed over, and that of one
/// for `/endless?silent` is handed over unanswered.
struct Site {
    address: String,
    endless: mpsc::Receiver<BufReader<TcpStream>>,
    _serving: AbortOnDropHandle<()>,
}

impl Site {
    async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, (hand_over, endless)) =
            (listener.local_addr().unwrap().to_string(), mpsc::channel(8));
        let serve = async move {
            while let Ok((socket, _)) = listener.accept().await {
                let (mut socket, mut head) = (BufReader::new(socket), String::new());
                while socket.read_line(&mut head).await.unwrap() > 2 {}
                if !head.contains("?silent") {
                    socket.write_all(b"HTTP/1.0 200 OK\r\n\r\nok").await.unwrap();
                }
                if head.contains("/endless") {
                    hand_over.send(socket).await.unwrap();
                }
            }
        };
        Self { address, endless, _serving: AbortOnDropHandle::new(tokio::spawn(serve)) }
    }

    async fn next_request(&mut self) -> BufReader<TcpStream> {
        tokio::time::timeout(PATIENCE, self.endless.recv()).await.unwrap().unwrap()
    }

    fn fetch(&self) -> String {
        format!("curl -s http://{}/", self.address)
    }

    async fn answer(&self, sandbox: &Sandbox) -> String {
        sh(sandbox, &self.fetch()).await
    }
}

async fn rig_allowing(sites: [&Site; 2]) -> Rig {
    let allow = sites.map(|site| &site.address);
    let open = "templates.open.network = 'open'\ntemplates.open.allow = []";
    Rig::on(DEBIAN, &format!("sandbox.network = 'allowlist'\nsandbox.allow = {allow:?}\nsandbox.service_grace = 0\n{open}")).await
}

/// Bash text that opens a connection to the proxy, and keeps it in `$proxy`.
fn dial_proxy() -> String {
    format!("exec {{proxy}}<>/dev/tcp/127.0.0.1/{PROXY_PORT}")
}

/// Bash text that sends the proxy a request for each of `sites`, in one piece. Until it comes to the
/// last one, the proxy cannot see that the sender has hung up.
fn pipeline(sites: &[&Site]) -> String {
    let request =
        |site: &&Site| format!(r"GET http://{}/endless?silent HTTP/1.1\r\n\r\n", site.address);
    let requests: String = sites.iter().map(request).collect();
    format!(r#"{}; printf "{requests}" >/tmp/$$; cat /tmp/$$ >&$proxy"#, dial_proxy())
}

fn in_bash(text: &str) -> String {
    format!("bash -ec '{text}'")
}

const NARROWED: &str = "not in the `allow` of the lease";

#[tokio::test]
async fn it_narrows_and_never_widens_and_binds_services_while_it_lasts() {
    let (mut kept, mut cut, unlisted) =
        (Site::start().await, Site::start().await, Site::start().await);
    let rig = rig_allowing([&kept, &cut]).await;
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    let downloads = format!(
        "curl -s http://{0}/endless & curl -sp http://{0}/endless & curl -s http://{1}/endless & sleep 600",
        cut.address, kept.address
    );
    lease.start_process("downloads", downloads, Lifetime::Workspace).await.unwrap();
    let asker = format!("while read -r line; do {}; echo; done", cut.fetch());
    lease.start_process("asker", asker, Lifetime::Workspace).await.unwrap();
    let open = [cut.next_request().await, cut.next_request().await];
    let still_open = kept.next_request().await;
    lease.release().await.unwrap();
    let service_is_told = async |sandbox: &Sandbox, text| {
        let asker = sandbox.process("asker");
        let offset = asker.info().await.unwrap().output_bytes;
        asker.write_stdin("go\n").await.unwrap();
        until(text, async || {
            String::from_utf8_lossy(&asker.output(offset).await.unwrap().bytes).contains(text)
        })
        .await;
    };

    let lease =
        holdover.acquire(scope("a")).allow([&kept.address, &unlisted.address]).await.unwrap();
    for mut connection in open {
        let ended = tokio::time::timeout(PATIENCE, connection.read(&mut [0])).await.unwrap();
        assert!(matches!(ended, Ok(0) | Err(_)), "a service's connection is cut");
    }
    assert_eq!(kept.answer(&lease).await, "ok");
    assert!(unlisted.answer(&lease).await.contains("not on this sandbox's allowlist"));
    service_is_told(&lease, NARROWED).await;
    let hold = lease.hold("flush").await.unwrap();
    lease.release();
    assert!(cut.answer(&hold).await.contains(NARROWED));
    assert!(
        still_open
            .get_ref()
            .try_read(&mut [0])
            .is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
    );
    hold.done().await.unwrap();

    let lease = acquire(&holdover, "a").await;
    service_is_told(&lease, "ok").await;
    drop(lease);
    let lease = holdover.acquire(scope("a")).allow([""; 0]).await.unwrap();
    assert!(kept.answer(&lease).await.contains(NARROWED));
    // With no later lease, the service is free again all the same.
    let retry = format!("until curl -sf http://{}/endless; do sleep 0.05; done", cut.address);
    lease.start_process("retry", retry, Lifetime::Workspace).await.unwrap();
    assert!(cut.endless.is_empty());
    drop(lease);
    cut.next_request().await;

    assert_eq!(
        code(holdover.acquire(scope("a")).allow(["https://a.test"]).await),
        "invalid_request"
    );
    let refusal =
        holdover.acquire(scope("b")).template("open").allow(["a.test"]).await.unwrap_err();
    assert!(refusal.to_string().contains("network is `open`"), "{refusal}");
    assert_eq!(code(holdover.status(&scope("b")).await), "scope_not_found");
    holdover.stop(&scope("a")).await.unwrap();
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_request_that_waits_behind_another_is_not_made_once_its_process_has_been_stopped() {
    let (mut kept, mut cut) = (Site::start().await, Site::start().await);
    let rig = rig_allowing([&kept, &cut]).await;
    let holdover = rig.start().await;
    let client = in_bash(&format!("{}; sleep 600", pipeline(&[&kept, &cut, &cut])));
    for (lifetime, lives_on) in [(Lifetime::Lease, false), (Lifetime::Workspace, true)] {
        let lease = holdover.acquire(scope("a")).allow([&kept.address]).await.unwrap();
        lease.start_process("client", client.clone(), lifetime).await.unwrap();
        let mut events = holdover.events();
        let mut first = kept.next_request().await;
        lease.release().await.unwrap();
        first.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").await.unwrap();
        let is_refusal = |kind| matches!(kind, EventKind::EgressRefused { .. }).then_some(());
        let is_made = tokio::select! {
            () = next_event(&mut events, is_refusal) => false,
            _ = cut.endless.recv() => true,
        };
        assert_eq!(is_made, lives_on);
    }
    holdover.stop(&scope("a")).await.unwrap();
    rig.close(holdover).await;
}

#[tokio::test]
async fn of_the_connections_that_wait_for_a_full_proxy_only_a_services_outlast_the_lease() {
    let (mut kept, cut) = (Site::start().await, Site::start().await);
    let rig = rig_allowing([&kept, &cut]).await;
    let holdover = rig.start().await;
    let lease = holdover.acquire(scope("a")).allow([&kept.address]).await.unwrap();
    let start_service = async |name: &str, text: &str| {
        let text = in_bash(&format!("{text}; touch /tmp/{name}; sleep 600"));
        lease.start_process(name, text, Lifetime::Workspace).await.unwrap();
        until_exists(&lease, &format!("/tmp/{name}")).await;
    };
    start_service("hog", &format!("for _ in {{1..128}}; do {}; done", dial_proxy())).await;
    sh(&lease, &in_bash(&pipeline(&[&cut, &cut]))).await;
    start_service("client", &pipeline(&[&kept])).await;
    lease.release().await.unwrap();
    assert!(kept.endless.is_empty(), "the proxy is full");

    let lease = acquire(&holdover, "a").await;
    lease.process("hog").stop().await.unwrap();
    kept.next_request().await;
    assert_eq!(cut.answer(&lease).await, "ok");
    assert!(cut.endless.is_empty(), "the narrowed lease's request got out");
    drop(lease);
    holdover.stop(&scope("a")).await.unwrap();
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_discarded_leases_service_never_outlasts_its_narrowing() {
    let (kept, cut) = (Site::start().await, Site::start().await);
    let rig = rig_allowing([&kept, &cut]).await;
    let (holdover, store) = rig.start_with_faulty_store().await;
    turn(&holdover, "a", "touch file").await;
    let lease = holdover.acquire(scope("a")).allow([&kept.address]).await.unwrap();
    lease.start_process("service", "sleep 600", Lifetime::Workspace).await.unwrap();
    // The discard asks the store once it has stopped the lease, and before the container goes.
    store.gate(&[Op::List]);
    let discarded = lease.discard();
    store.until_gated().await;
    let running = holdover.processes(&scope("a")).await.unwrap();
    assert!(running.is_empty(), "{running:?}");
    store.heal();
    discarded.await.unwrap();
    rig.close(holdover).await;
}

#[tokio::test]
async fn processes_that_a_failed_stop_left_get_neither_the_next_leases_network_nor_its_credentials()
{
    let (kept, cut) = (Site::start().await, Site::start().await);
    let mut rig = rig_allowing([&kept, &cut]).await;
    let (proxy, holdover) = (rig.behind_proxy(), rig.start().await);
    let (plain, key) = (|| holdover.acquire(scope("a")), "Bearer key");
    let narrowed = || plain().allow([&kept.address]);
    let lent = || {
        plain().credential(Credential::new(
            format!("http://{}", kept.address),
            "Authorization",
            key,
        ))
    };
    let pairs: [[&dyn Fn() -> holdover::Acquire; 2]; 2] = [[&narrowed, &plain], [&plain, &lent]];
    for [earlier, later] in pairs {
        // The save's own retry may come first, and would stop them.
        let lease = loop {
            let lease = earlier().await.unwrap();
            sh(&lease, "sleep 600 >/dev/null 2>&1 & echo $! >left").await;
            proxy.go_down();
            lease.release().await.unwrap_err();
            proxy.heal();
            match later().await.unwrap() {
                lease if lease.unsaved() => break lease,
                lease => lease.release().await.unwrap(),
            };
        };
        sh(&lease, "test ! -e /proc/$(cat left)").await;
        assert_eq!(cut.answer(&lease).await, "ok");
        lease.release().await.unwrap();
    }
    rig.close(holdover).await;
}

#[tokio::test]
async fn it_works_over_http_and_the_command_line_and_a_crash_does_not_lift_it() {
    let (mut kept, mut cut) = (Site::start().await, Site::start().await);
    let rig = rig_allowing([&kept, &cut]).await;
    let server = Server::start(&rig).await;
    let both = format!("{}; {}", kept.fetch(), cut.fetch());
    let turn = server
        .post("/v1/scopes/a/exec", json!({"command": both, "allow": [kept.address]}))
        .await
        .expect(200);
    let run = rig.cli(&["run", "--allow", &kept.address, "a", "--", "sh", "-c", &both]).await;
    for output in [turn["stdout"].as_str().unwrap(), &run] {
        assert!(output.starts_with("ok") && output.contains(NARROWED), "{output}");
    }

    let lease = json!({"scope": "a", "allow": [kept.address]});
    let lease = server.post("/v1/leases", lease).await.expect(201);
    let lease = format!("/v1/leases/{}", lease["id"].as_str().unwrap());
    let download = |site: &Site| format!("curl -s http://{}/endless || :", site.address);
    // The first download ends with the server.
    let client = format!(
        "{}; {}; while :; do {}; done",
        download(&kept),
        pipeline(&[&cut, &cut]),
        download(&cut)
    );
    server.sh(&lease, &format!("{} >/dev/null 2>&1 &", in_bash(&client))).await;
    let _download = kept.next_request().await;
    server.kill().await;
    let server = Server::start(&rig).await;
    assert_eq!(server.sh("/v1/scopes/a", &cut.fetch()).await, "ok");
    assert!(
        cut.endless.try_recv().is_err(),
        "the lease's processes got out while the next owner took over"
    );
    server.stop(&rig).await;
}

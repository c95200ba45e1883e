//! Tunnels, what they cost the commands that share their channel, and the proxy's credentials.

use futures_util::TryStreamExt;
use holdover::{Command, Lifetime};
use tokio::io::{AsyncReadExt, BufReader};

use crate::origin::Origin;
use crate::support::*;
use crate::tls::Authority;
use crate::{report_within, typical};

const BYTES: u64 = 512 << 20;
const SERVE: &str = r#"
import socket, threading
def send(peer):
    while True: peer.sendfile(open("large", "rb"))
listener = socket.create_server(("127.0.0.1", 7000))
while True: threading.Thread(target=send, args=listener.accept()[:1]).start()
"#;

pub async fn tunnel() {
    let rig = Rig::on(DEBIAN, "sandbox.exclude = ['/workspace/large']").await;
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    sh(&lease, &format!("head -c {BYTES} /dev/urandom > large; sync")).await;
    lease
        .start_process("server", Command::argv(["python3", "-c", SERVE]), Lifetime::Lease)
        .await
        .unwrap();
    until("it listens", async || lease.connect(7000).await.is_ok()).await;
    let download = |tunnel: holdover::Tunnel, limit| async move {
        let mut tunnel = BufReader::with_capacity(64 << 10, tunnel.take(limit));
        assert_eq!(tokio::io::copy_buf(&mut tunnel, &mut tokio::io::sink()).await.unwrap(), limit)
    };

    let bulk = typical(3, async || {
        lease.open("large").await.unwrap().try_for_each(async |_| Ok(())).await.unwrap()
    })
    .await;
    let tunnelled =
        typical(3, async || download(lease.connect(7000).await.unwrap(), BYTES).await).await;
    report_within("512 MiB through a tunnel", tunnelled, ("read as a file", bulk), 2.0);

    let exec =
        async || assert!(lease.exec(Command::argv(["true"])).await.unwrap().status.success());
    let idle = ("idle", typical(500, exec).await);
    let downloading = tokio::spawn(download(lease.connect(7000).await.unwrap(), u64::MAX));
    report_within("exec of `true` during that download", typical(500, exec).await, idle, 10.0);
    assert!(!downloading.is_finished());
    downloading.abort();
    let _stalled = lease.connect(7000).await.unwrap();
    report_within("the same, while its reader is stalled", typical(500, exec).await, idle, 10.0);
    drop(lease);
    rig.close(holdover).await;
}

pub async fn credentials() {
    let (authority, mut rig) = (Authority::new(), Rig::on(DEBIAN, "").await);
    let start = async || Origin::start(&authority, rig.path("site")).await;
    let (with, without) = (start().await, start().await);
    rig.configure(&format!(
        "sandbox.network = 'allowlist'\nsandbox.allow = {:?}\nsandbox.credentials = [{{ origin = '{}', header = 'Authorization', value = 'key' }}]",
        [&with.secure.address, &without.secure.address],
        with.url()
    ));
    let mut command = rig.command(&["serve", "--log-format", "json"]);
    command.env("SSL_CERT_FILE", authority.root());
    let server = Server::spawn(command).await.with_token_of(&rig);
    let lease = server.acquire("a").await;
    let download = async |origin: &Origin| {
        let text = format!("curl -sSf -o /dev/null {}/zeros/{}", origin.url(), BYTES >> 20);
        typical(3, async || server.sh(&lease, &text).await).await
    };
    let plain = ("with none", download(&without).await);
    report_within("512 MiB over TLS, with a credential", download(&with).await, plain, 2.0);
    assert!(with.take_seen() == ["key"; 4] && without.take_seen() == [""; 4]);
    server.release(&lease).await;
    server.stop(&rig).await;
}

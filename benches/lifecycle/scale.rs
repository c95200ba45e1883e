//! Large files, many files and many sandboxes, on a server whose memory is its own.

use futures_util::{StreamExt, TryStreamExt, stream};
use reqwest::Method;
use serde_json::json;

use crate::latency::settle;
use crate::support::*;
use crate::workspace::{self, TRANSCRIPT};
use crate::{report_faster, report_size, report_within, time, typical};

fn memory(server: &Server, field: &str) -> u64 {
    proc_status(
        &std::fs::read_to_string(format!("/proc/{}/status", server.process.id().unwrap())).unwrap(),
        field,
    ) << 10
}

async fn length(request: reqwest::RequestBuilder) -> usize {
    request
        .send()
        .await
        .unwrap()
        .bytes_stream()
        .try_fold(0, async |length, chunk| Ok(length + chunk.len()))
        .await
        .unwrap()
}

pub async fn large_file() {
    let rig = Rig::on(DEBIAN, "").await;
    let server = Server::start(&rig).await;
    let lease = server.acquire("a").await;
    server
        .put(&format!("{lease}/files?path=large"), reqwest::Body::wrap_stream(noise(1, 1 << 30)))
        .await
        .expect(204);
    settle();
    let first_save = time(server.release(&lease)).await;
    let mut written = 0;
    let append = async || {
        let lease = server.acquire("a").await;
        server
            .put(&format!("{lease}/files?path=large&append=true"), vec![b'x'; 1024])
            .await
            .expect(204);
        written = written.max(server.release(&lease).await["bytes_written"].as_u64().unwrap());
    };
    report_faster(
        "turn that appends 1 KiB to a 1 GiB file",
        typical(3, append).await,
        ("its first save", first_save),
        4.0,
    );
    report_size("bytes stored for that turn", written, 2 << 20);

    server.post("/v1/scopes/a/stop", json!({})).await.expect(204);
    let lease = server.acquire("a").await;
    assert!(
        length(server.request(Method::GET, &format!("{lease}/files?path=large"))).await > 1 << 30
    );
    let flood = || {
        server
            .request(Method::POST, &format!("{lease}/exec"))
            .json(&json!({"command": "head -c 2000000000 /dev/zero", "encoding": "base64"}))
    };
    assert!(length(flood().header("accept", "text/event-stream")).await > 2_000_000_000);
    assert_eq!(Answer::to(flood()).await.expect(200)["truncated"], true);
    server.release(&lease).await;
    report_size(
        "server's peak: 1 GiB in, saved, restored and out; 2 GB of output",
        memory(&server, "VmHWM"),
        150 << 20,
    );
    server.stop(&rig).await;
}

pub async fn many_files() {
    let rig = Rig::on(DEBIAN, "").await;
    let (server, mut times) = (Server::start(&rig).await, Vec::new());
    for copies in [1, 10] {
        workspace::write_tar(std::fs::File::create(rig.path("m.tar")).unwrap(), copies);
        let tar = tokio_util::io::ReaderStream::with_capacity(
            tokio::fs::File::open(rig.path("m.tar")).await.unwrap(),
            1 << 20,
        );
        let lease = server.acquire(&copies.to_string()).await;
        let unpack = server
            .request(Method::POST, &format!("{lease}/exec"))
            .json(&json!({"command": "tar -x", "stdin_open": true}));
        let mut unpacking = Sse::open(unpack).await;
        let stdin = format!(
            "/v1/commands/{}/stdin?close=true",
            unpacking.until("started").await["id"].as_str().unwrap()
        );
        // It may end before it has read the archive's padding.
        Answer::to(server.request(Method::POST, &stdin).body(reqwest::Body::wrap_stream(tar)))
            .await;
        assert_eq!(unpacking.until("exit").await["exit_code"], 0);
        server.release(&lease).await;
        settle();
        let turn = async || {
            let lease = server.acquire(&copies.to_string()).await;
            server
                .put(&format!("{lease}/files?path={TRANSCRIPT}&append=true"), "one more line\n")
                .await
                .expect(204);
            server.sh(&lease, "true").await;
            server.release(&lease).await;
        };
        times.push(typical(20, turn).await);
    }
    report_within("warm turn on 10× M, over HTTP", times[1], ("on M", times[0]), 12.0);
    report_size("server's peak, with the first save of 10× M", memory(&server, "VmHWM"), 300 << 20);
    server.stop(&rig).await;
}

pub async fn many_sandboxes() {
    const COUNT: u64 = 100;
    let rig = Rig::on(DEBIAN, "max_sandboxes = 128\nshutdown_timeout = '5m'").await;
    let server = Server::start(&rig).await;
    let turn = async |number: u64| {
        server.sh(&format!("/v1/scopes/{number}"), "echo line >> log; wc -l < log").await
    };
    turn(COUNT).await;
    let before = memory(&server, "VmRSS");
    for round in 1..=5 {
        let at_once = if round == 1 { 8 } else { COUNT as usize };
        let counts: Vec<String> =
            stream::iter(0..COUNT).map(turn).buffer_unordered(at_once).collect().await;
        assert!(counts.iter().all(|count| *count == round.to_string()));
    }
    // Long enough for the threads that did the saving to end.
    tokio::time::sleep(std::time::Duration::from_secs(2)).await;
    report_size(
        "server's memory for each of 100 idle sandboxes, after 500 turns with no error",
        memory(&server, "VmRSS").saturating_sub(before) / COUNT,
        1 << 20,
    );
    server.stop(&rig).await;
}

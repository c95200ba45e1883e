//! The costs that should not depend on the workspace's size: L against S, over HTTP.

use std::path::Path;
use std::time::Duration;

use reqwest::Method;
use serde_json::json;

use crate::support::*;
use crate::workspace::{TRANSCRIPT, write_even_tar};
use crate::{median, report, report_size, report_within, time};

const APPEND: &str = "echo one more line >> transcript.jsonl";

/// A server as `holdover serve` makes it, whose template `brief` soon parks its containers.
const SETTINGS: &str = "# sandbox.park_timeout and sandbox.pool are left alone
templates.brief.idle_timeout = '100ms'\ntemplates.brief.pool = 0\ntemplates.agent.pool = 0\n";

pub async fn chunks_of(file: &Path) -> tokio_util::io::ReaderStream<tokio::fs::File> {
    tokio_util::io::ReaderStream::with_capacity(tokio::fs::File::open(file).await.unwrap(), 1 << 20)
}

/// Unpacks a tar in a new scope.
async fn fill(server: &Server, name: &str, template: &str, tar: &Path) {
    let lease =
        server.post("/v1/leases", json!({"scope": name, "template": template})).await.expect(201);
    let lease = format!("/v1/leases/{}", lease["id"].as_str().unwrap());
    server
        .put(&format!("{lease}/tar"), reqwest::Body::wrap_stream(chunks_of(tar).await))
        .await
        .expect(204);
    server.release(&lease).await;
    rustix::fs::sync();
}

/// The medians of `work` on S and on L, which take turns.
async fn on_both(rounds: usize, mut work: impl AsyncFnMut(&str) -> Duration) -> [Duration; 2] {
    let mut times = [Vec::new(), Vec::new()];
    for round in 0..=rounds {
        for (name, times) in ["s", "l"].into_iter().zip(&mut times) {
            times.extend(Some(work(name).await).filter(|_| round > 0));
        }
    }
    times.map(median)
}

fn stored_bytes(rig: &Rig) -> u64 {
    rig.stored_scopes()
        .into_iter()
        .flat_map(entries)
        .map(|file| file.metadata().unwrap().len())
        .sum()
}

fn peak_memory(pid: &str) -> u64 {
    proc_status(&std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap(), "VmHWM") << 10
}

pub async fn size() {
    let rig = Rig::on(DEBIAN, SETTINGS).await;
    let server = Server::start(&rig).await;
    for (name, count) in [("s", 10), ("l", 100_000)] {
        write_even_tar(std::fs::File::create(rig.path(name)).unwrap(), count);
        fill(&server, name, "default", &rig.path(name)).await;
    }
    let turn =
        async |name: &str, script: &str| server.sh(&format!("/v1/scopes/{name}"), script).await;
    let status = async |name: &str| server.get(&format!("/v1/scopes/{name}")).await.expect(200);

    let [s, l] = on_both(100, async |name| time(turn(name, APPEND)).await).await;
    report_within("warm turn that appends a line, on L", l, ("on S", s), 1.5);
    let [s, l] = on_both(10, async |name| time(turn(name, "mktemp -dp .")).await).await;
    report("warm turn that makes a folder, and so walks, on L", l, ("on S", s));

    let [s, l] = on_both(20, async |name| {
        let before = status(name).await;
        let took = time(async {
            for _ in 0..3 {
                turn(name, APPEND).await;
            }
            let back = json!({"snapshot": before["snapshot"]});
            server.post(&format!("/v1/scopes/{name}/rollback"), back).await.expect(200);
        });
        let took = took.await;
        assert_eq!(status(name).await["container"], before["container"]);
        took
    })
    .await;
    report_within("three turns and a rollback, in the same container, on L", l, ("on S", s), 2.0);

    let (mut forks, mut most) = (0, 0);
    let [s, l] = on_both(20, async |name| {
        forks += 1;
        let (before, path) = (stored_bytes(&rig), format!("/v1/scopes/{name}/fork"));
        let took = time(async {
            server.post(&path, json!({"to": format!("fork-{forks}")})).await.expect(201)
        })
        .await;
        most = most.max(stored_bytes(&rig).saturating_sub(before));
        took
    })
    .await;
    report_within("fork of L", l, ("of S", s), 3.0);
    report_size("bytes stored for it", most, 64 << 10);

    let container = status("l").await["container"].as_str().unwrap().to_owned();
    turn("l", "mktemp -dp .").await;
    let guest = peak_memory(&docker(&["inspect", "-f", "{{.State.Pid}}", &container]).await);
    report_size("guest's peak on L", guest, 50_000_000);

    for name in ["s", "l"] {
        let brief = server.request(Method::PUT, &format!("/v1/scopes/{name}/template"));
        Answer::to(brief.json(&json!({"template": "brief"}))).await.expect(200);
        turn(name, APPEND).await;
    }
    let mut saves = Vec::new();
    let [s, l] = on_both(7, async |name| {
        for each in ["s", "l"] {
            server.until_status(each, "state", "parked").await;
        }
        let mut lease = String::new();
        let took = time(async {
            lease = server.acquire(name).await;
            server.sh(&lease, APPEND).await
        });
        let took = took.await;
        saves.push((name == "l", time(server.release(&lease)).await));
        took
    })
    .await;
    report_within("acquire and first command after the idle timeout, on L", l, ("on S", s), 1.5);
    let [s, l] = [false, true]
        .map(|is_l| median(saves.iter().filter(|it| it.0 == is_l).map(|it| it.1).collect()));
    report("the save after that, which walks", l, ("on S", s));
    report_size(
        "server's peak on L",
        peak_memory(&server.process.id().unwrap().to_string()),
        100_000_000,
    );
    for name in ["s", "l"] {
        server.post(&format!("/v1/scopes/{name}/stop"), json!({})).await.expect(204);
    }
    server.stop(&rig).await;
}

pub async fn seeds() {
    let settings = "templates.seeded.seed_scope = { scope = 'seed' }\ntemplates.seeded.pool = 1\ntemplates.empty.pool = 1";
    let rig = Rig::on(DEBIAN, settings).await;
    let server = Server::start(&rig).await;
    // 265 MiB.
    write_even_tar(std::fs::File::create(rig.path("seed")).unwrap(), 69_468);
    fill(&server, "seed", "default", &rig.path("seed")).await;
    let (before, mut count) = (stored_bytes(&rig), 0);
    let [empty, seeded] = on_both(9, async |name| {
        // The pool follows its seed a moment later.
        tokio::time::sleep(Duration::from_millis(500)).await;
        until("the pool is ready", async || {
            server
                .get("/metrics")
                .await
                .expect(200)
                .as_str()
                .unwrap()
                .contains("pooled_containers 2")
        })
        .await;
        rustix::fs::sync();
        count += 1;
        let template = if name == "s" { "empty" } else { "seeded" };
        let mut lease = String::new();
        let took = time(async {
            let asked = json!({"scope": count.to_string(), "template": template});
            lease = format!(
                "/v1/leases/{}",
                server.post("/v1/leases", asked).await.expect(201)["id"].as_str().unwrap()
            );
            server.sh(&lease, &format!("echo line >> {TRANSCRIPT}; echo done")).await
        });
        let took = took.await;
        server.release(&lease).await;
        server.post(&format!("/v1/scopes/{count}/stop"), json!({})).await.expect(204);
        took
    })
    .await;
    report_within(
        "new scope from a seed of 265 MiB to first output, from the pool",
        seeded,
        ("an empty one", empty),
        2.0,
    );
    report_size(
        "bytes stored for each, with its first turn",
        (stored_bytes(&rig) - before) / 10,
        1 << 20,
    );
    server.stop(&rig).await;
}

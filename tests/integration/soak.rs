//! Resources stay flat under a long run of mixed operations.

use reqwest::Method;
use serde_json::json;

use crate::support::*;

/// Resident KiB, threads and open descriptors.
fn census(pid: &str) -> [u64; 3] {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    // Another user's descriptors cannot be listed, but the size of their table can be read.
    let descriptors = std::fs::read_dir(format!("/proc/{pid}/fd"))
        .map_or_else(|_| proc_status(&status, "FDSize"), |listed| listed.count() as u64);
    [proc_status(&status, "RssAnon"), proc_status(&status, "Threads"), descriptors]
}

/// Twenty operations, good and bad.
async fn turn(server: &Server, number: usize) {
    let lease = server.acquire("a").await;
    let hold = server.hold(&lease, "hold").await;
    let at = |rest: &str| format!("{lease}/{rest}");
    server.sh(&lease, "sleep 600 & seq 20000").await;
    server.post(&at("exec"), json!({"command": "sleep 600", "timeout_ms": 1})).await.expect(200);
    server.post(&at("exec"), json!({"argv": ["nonesuch"], "stdin": "ignored"})).await.expect(200);
    Sse::open(
        server.request(Method::POST, &at("exec")).json(&json!({"command": "echo up; sleep 600"})),
    )
    .await
    .until("stdout")
    .await;
    server
        .put(&at(&format!("files?path=d/{}", number % 7)), number.to_string().repeat(30_000))
        .await
        .expect(204);
    server.put(&at("files?path=log&append=true"), "line\n").await.expect(204);
    server.get(&at("files?path=log")).await.expect(200);
    server.get(&at("files?path=missing")).await.expect(404);
    server.get(&at("files/list?path=d")).await.expect(200);
    server.get(&at("tar?path=d")).await.expect(200);
    server
        .post(&at("processes"), json!({"name": "p", "command": "echo up; cat"}))
        .await
        .expect(201);
    Sse::open(server.request(Method::GET, &at("processes/p/output"))).await.until("output").await;
    server.post(&at("checkpoint"), json!({})).await.expect(200);
    server.get("/v1/scopes/a/snapshots/latest/files?path=log").await.expect(200);
    server.post(&at("release"), json!({})).await.expect(202);
    server.sh(&hold, "date > stamp").await;
    server.delete(&hold).await.expect(204);
    server.release(&lease).await;
}

#[tokio::test]
async fn memory_threads_and_descriptors_are_flat_after_five_thousand_operations() {
    // A history of a fixed length, since the index of its packs is in memory.
    let rig = Rig::new("gc_interval = '2s'\nsandbox.keep_within = 0").await;
    let server = Server::start(&rig).await;
    for number in 0..50 {
        turn(&server, number).await;
    }
    let guest = docker(&["inspect", "-f", "{{.State.Pid}}", &rig.containers().await[0]]).await;
    let pids = [server.process.id().unwrap().to_string(), guest];
    let warm = pids.each_ref().map(|pid| census(pid));
    for number in 50..300 {
        turn(&server, number).await;
    }
    // What one leak in each turn would take is far above this slack.
    let slack = [[8 << 10, 8, 10], [1 << 10, 1, 2]];
    for (process, name) in ["host", "guest"].into_iter().enumerate() {
        let is_flat = |now: [u64; 3]| {
            (0..3).all(|measure| now[measure] <= warm[process][measure] + slack[process][measure])
        };
        until(
            &format!("the {name} is flat: {:?}, then {:?}", warm[process], census(&pids[process])),
            async || is_flat(census(&pids[process])),
        )
        .await;
        println!(
            "{name}: KiB, threads and descriptors went from {:?} to {:?}",
            warm[process],
            census(&pids[process])
        );
    }
    server.stop(&rig).await;
}

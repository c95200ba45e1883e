//! Commands, turns and starts.

use std::time::Duration;

use futures_util::StreamExt;
use holdover::{Command, Holdover, Receipt};
use reqwest::Method;
use serde_json::json;

use crate::baseline::{self, Container};
use crate::support::*;
use crate::workspace::{self, TRANSCRIPT};
use crate::{median, report, report_faster, report_size, report_within, time, typical};

/// What running `true` costs with nothing around it, which depends much on the storage driver.
const SPAWN_ALONE: &str = r#"
import os, statistics, timeit
run = lambda: os.waitpid(os.posix_spawn("/usr/bin/true", ["true"], {}), 0)
print(statistics.median(timeit.repeat(run, number=1, repeat=1000)))
"#;

pub async fn exec() {
    let (rig, docker) = (Rig::on(DEBIAN, "").await, baseline::connect().await);
    let container = Container::start(&docker, &rig).await;
    let dockers = ("Docker's exec", typical(30, async || container.exec(&["true"]).await).await);
    container.remove().await;

    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    let ours = typical(1000, async || {
        assert!(lease.exec(Command::argv(["true"])).await.unwrap().status.success())
    })
    .await;
    report_faster("exec of `true`", ours, dockers, 25.0);
    let bare = lease.exec(Command::argv(["python3", "-c", SPAWN_ALONE])).await.unwrap();
    let bare = Duration::from_secs_f64(bare.stdout_text().trim().parse().unwrap());
    report("the same", ours, ("`posix_spawn` and `wait` inside the sandbox", bare));
    drop(lease);
    rig.close(holdover).await;

    let server = Server::start(&rig).await;
    let (lease, busy) = (server.acquire("a").await, server.acquire("busy").await);
    let exec = async || {
        assert_eq!(
            server.post(&format!("{lease}/exec"), json!({"argv": ["true"]})).await.expect(200)["exit_code"],
            0
        )
    };
    let alone = typical(1000, exec).await;
    report_faster("exec of `true` over HTTP", alone, dockers, 15.0);
    let queued: Vec<_> = (0..1000)
        .map(|_| {
            tokio::spawn(
                server.request(Method::POST, "/v1/leases").json(&json!({"scope": "busy"})).send(),
            )
        })
        .collect();
    server.until_status("busy", "waiting", 1000).await;
    report_within(
        "the same, with 1,000 acquires queued on another scope",
        typical(1000, exec).await,
        ("none queued", alone),
        2.0,
    );
    queued.iter().for_each(tokio::task::JoinHandle::abort);
    server.until_status("busy", "waiting", 0).await;
    for lease in [lease, busy] {
        server.release(&lease).await;
    }
    server.stop(&rig).await;
}

pub async fn one_line_turn(holdover: &Holdover) -> Receipt {
    let lease = acquire(holdover, "m").await;
    lease.append(TRANSCRIPT, "one more line\n").await.unwrap();
    assert!(lease.exec("true").await.unwrap().status.success());
    let receipt = lease.release().await.unwrap();
    assert_eq!(receipt.changed_files, 1);
    receipt
}

pub async fn turns() {
    let (rig, docker) = (Rig::on(DEBIAN, "").await, baseline::connect().await);
    let tar = rig.path("m.tar");
    workspace::write_tar(std::fs::File::create(&tar).unwrap(), 1);
    tar::Archive::new(std::fs::File::open(&tar).unwrap()).unpack(rig.path("m")).unwrap();

    let usual_turn = async |container: &Container| {
        container.exec(&["sh", "-c", &format!("echo one more line >> {TRANSCRIPT}")]).await;
        container.exec(&["sh", "-c", "true"]).await;
        container.archive(&rig.path("saved.tar")).await;
    };
    let (mut usual_cold, mut usual_warm) = (Vec::new(), Duration::ZERO);
    for round in 0..3 {
        let started = std::time::Instant::now();
        let container = Container::start(&docker, &rig).await;
        container.unpack(&tar).await;
        usual_turn(&container).await;
        usual_cold.push(started.elapsed());
        if round == 0 {
            usual_warm = typical(3, async || usual_turn(&container).await).await;
        }
        container.remove().await;
    }

    let holdover = rig.start().await;
    let lease = acquire(&holdover, "m").await;
    lease
        .put_tar("", tokio_util::io::ReaderStream::new(tokio::fs::File::open(&tar).await.unwrap()))
        .await
        .unwrap();
    let first_save = time(async { lease.release().await.unwrap() }).await;
    settle();
    let mut most_written = 0;
    let warm = typical(50, async || {
        most_written = most_written.max(one_line_turn(&holdover).await.bytes_written)
    })
    .await;
    let floor = typical(50, async || {
        baseline::stat_walk_and_three_fsyncs(&rig.path("m"), &rig.path("synced"))
    })
    .await;
    report_faster("warm turn on M", warm, ("the baseline, container kept", usual_warm), 10.0);
    report_within("the same", warm, ("a stat walk and three fsyncs", floor), 1.5);
    report_size("bytes stored for that turn", most_written, 64 << 10);
    let status = format!("/proc/{}/status", docker_pid(&holdover).await);
    // The guest gives freed memory back after a quiet moment.
    tokio::time::sleep(Duration::from_secs(1)).await;
    report_size(
        "idle guest on M",
        proc_status(&std::fs::read_to_string(status).unwrap(), "VmRSS") << 10,
        10 << 20,
    );

    let (mut cold, mut most_written) = (Vec::new(), 0);
    for _ in 0..5 {
        holdover.stop(&scope("m")).await.unwrap();
        settle();
        cold.push(
            time(async {
                most_written = most_written.max(one_line_turn(&holdover).await.bytes_written)
            })
            .await,
        );
    }
    report("turn on M in a new container", median(cold), ("the baseline", median(usual_cold)));
    report_size("bytes stored for the first turn after a restore", most_written, 64 << 10);
    report("first save of M", first_save, ("the baseline's warm turn", usual_warm));
    rig.close(holdover).await;
}

async fn docker_pid(holdover: &Holdover) -> String {
    docker(&["inspect", "-f", "{{.State.Pid}}", &container_of(holdover, "m").await]).await
}

/// Writes out what setting up has left in the page cache, so that it is not in the next measure.
pub fn settle() {
    assert!(std::process::Command::new("sync").status().unwrap().success());
}

pub async fn pool() {
    let (rig, docker) = (
        Rig::on(DEBIAN, "sandbox.pool = 1\ntemplates.agent.pool = 0").await,
        baseline::connect().await,
    );
    let mut usual = Vec::new();
    for _ in 0..9 {
        let started = std::time::Instant::now();
        let container = Container::start(&docker, &rig).await;
        container.exec(&["echo", "hi"]).await;
        usual.push(started.elapsed());
        container.remove().await;
    }
    let (holdover, mut ours) = (rig.start().await, Vec::new());
    for number in 0..15 {
        until("the pool is full", async || {
            holdover.metrics().await.unwrap().contains("pooled_containers 1")
        })
        .await;
        let started = std::time::Instant::now();
        let lease = acquire(&holdover, &number.to_string()).await;
        let mut output = lease.stream("echo hi").await.unwrap();
        output.next().await.unwrap().unwrap();
        ours.push(started.elapsed());
    }
    report_faster(
        "new scope to first output, from the pool",
        median(ours),
        ("Docker's create, start and exec", median(usual)),
        15.0,
    );
    rig.close(holdover).await;
}

/// What it costs to save more than the workspace. `TEST_RUNTIME` names a runtime.
pub async fn coverage() {
    let rig = Rig::on(DEBIAN, "templates.narrow.snapshot = 'workspace'").await;
    let (holdover, mut times) = (rig.start().await, [Vec::new(), Vec::new()]);
    for _ in 0..200 {
        for (template, times) in ["default", "narrow"].into_iter().zip(&mut times) {
            let turn = async {
                let lease = acquire_as(&holdover, template).await;
                sh(&lease, "echo line >> log").await;
                lease.release().await.unwrap()
            };
            times.push(time(turn).await);
        }
    }
    let [whole, narrow] = times.map(median);
    report_within(
        "warm turn that saves the whole filesystem",
        whole,
        ("only the workspace", narrow),
        2.0,
    );
    rig.close(holdover).await;
}

/// The two scopes alternate, so that both meet the same noise. A round includes writing its trail.
pub async fn audit() {
    let rig = Rig::on(DEBIAN, "templates.audited.audit = true").await;
    let holdover = rig.start().await;
    let mut times = [Vec::new(), Vec::new()];
    for round in 0..20 {
        let name = ["default", "audited"][round % 2];
        let turns = async {
            for _ in 0..100 {
                let lease = acquire_as(&holdover, name).await;
                sh(&lease, "echo one more line >> file").await;
                lease.release().await.unwrap();
            }
            holdover.commands(&scope(name), None, 1).await.unwrap()
        };
        times[round % 2].push(time(turns).await / 100);
    }
    let [off, on] = times.map(median);
    report_within("warm turn with `audit`", on, ("without", off), 1.1);
    rig.close(holdover).await;
}

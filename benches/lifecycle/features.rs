//! Times every feature through every interface that has it: on S, on L, and on a real tree, which is
//! the folder `REAL_TREE`, or else the sources that Cargo has downloaded.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use holdover::{ByteStream, Search, SnapshotRef};
use reqwest::Method;
use serde_json::{Value, json};

use crate::size::chunks_of;
use crate::support::*;
use crate::workspace::{TRANSCRIPT, write_even_tar};
use crate::{median, millis, time};

const LATEST: SnapshotRef = SnapshotRef::Latest;
const APPEND: &str = "echo one more line >> transcript.jsonl";
const ABSENT: &str = "qzqzq[0-9]+zqz";

const FEATURES: [&str; 13] = [
    "log", "diff", "cat", "ls", "search", "glob", "cp out", "cp in", "export", "import", "sync",
    "gc", "verify",
];
const INTERFACES: [&str; 4] = ["library", "HTTP", "command line", "MCP"];

/// By feature and interface, a time for each workspace.
#[derive(Default)]
struct Table(BTreeMap<(&'static str, &'static str), Vec<Duration>>);

impl Table {
    /// The median of up to five runs, and of fewer once they have taken two seconds.
    async fn add<T>(
        &mut self,
        feature: &'static str,
        interface: &'static str,
        mut work: impl AsyncFnMut() -> T,
    ) {
        let mut times = Vec::new();
        while times.len() < 5 && times.iter().sum::<Duration>() < Duration::from_secs(2) {
            times.push(time(work()).await);
        }
        let time = median(times);
        eprintln!("{feature} through {interface}: {}", millis(time));
        self.0.entry((feature, interface)).or_default().push(time);
    }
}

async fn drain(chunks: holdover::Result<ByteStream>) {
    chunks.unwrap().try_for_each(async |_| Ok(())).await.unwrap();
}

fn real_tree() -> PathBuf {
    let cargo = std::env::var_os("CARGO_HOME")
        .map_or_else(|| dirs::home_dir().unwrap().join(".cargo"), PathBuf::from);
    std::env::var_os("REAL_TREE").map_or_else(|| cargo.join("registry/src"), PathBuf::from)
}

pub async fn features() {
    let (scratch, mut table) = (tempfile::tempdir().unwrap(), Table::default());
    let (tar, tree) = (scratch.path().join("tar"), scratch.path().join("tree"));
    for count in [Some(10), Some(100_000), None] {
        match count {
            Some(count) => write_even_tar(std::fs::File::create(&tar).unwrap(), count),
            None => drop(run("tar", &[&"-cf", &tar, &"-C", &real_tree(), &"."]).await),
        }
        std::fs::create_dir(&tree).unwrap();
        run("tar", &[&"-xf", &tar, &"-C", &tree]).await;
        let rig = Rig::on(
            DEBIAN,
            &format!("templates.synced.sync = [{{ from = {tree:?}, to = '/workspace/synced' }}]"),
        )
        .await;
        through_the_library(&rig, &tar, &mut table).await;
        through_a_server(&rig, &tar, &tree, &mut table).await;
        std::fs::remove_dir_all(&tree).unwrap();
    }
    println!("\n| S / L / real tree | {} |\n{}|", INTERFACES.join(" | "), "| --- ".repeat(5));
    for feature in FEATURES {
        let cell = |interface| {
            let times = table.0.get(&(feature, interface)).into_iter().flatten();
            Vec::from_iter(times.map(|time| millis(*time).replace(" ms", ""))).join(" / ")
        };
        println!("| {feature} | {} |", INTERFACES.map(cell).join(" | "));
    }
}

async fn through_the_library(rig: &Rig, tar: &Path, table: &mut Table) {
    let (holdover, a, via) = (rig.start().await, &scope("a"), "library");
    let import =
        async |name: &str| holdover.import(&scope(name), None, chunks_of(tar).await).await.unwrap();
    import("a").await;
    for _ in 0..20 {
        turn(&holdover, "a", APPEND).await;
    }
    rustix::fs::sync();
    table.add("log", via, async || holdover.snapshots(a).await.unwrap()).await;
    table.add("diff", via, async || holdover.diff(a, None, LATEST).await.unwrap()).await;
    table
        .add("cat", via, async || drain(holdover.read_snapshot(a, LATEST, TRANSCRIPT).await).await)
        .await;
    table.add("ls", via, async || holdover.list_snapshot(a, LATEST, "").await.unwrap()).await;
    table.add("export", via, async || drain(holdover.export(a, LATEST, "").await).await).await;
    table.add("gc", via, async || holdover.gc().await.unwrap()).await;
    table.add("verify", via, async || holdover.verify(Some(a)).await.unwrap()).await;
    table
        .add("import", via, async || {
            (import("copy").await, holdover.delete(&scope("copy")).await.unwrap())
        })
        .await;

    let lease = acquire(&holdover, "a").await;
    table.add("search", via, async || lease.search(Search::regex(ABSENT)).await.unwrap()).await;
    table.add("glob", via, async || lease.glob("**/*.absent", 100).await.unwrap()).await;
    table.add("cp out", via, async || drain(lease.get_tar("").await).await).await;
    lease.release().await.unwrap();
    let (lease, mut copies) = (acquire(&holdover, "copy").await, 0..);
    let copy_in = async || {
        lease.put_tar(copies.next().unwrap().to_string(), chunks_of(tar).await).await.unwrap()
    };
    table.add("cp in", via, copy_in).await;
    lease.discard().await.unwrap();

    acquire_as(&holdover, "synced").await.release().await.unwrap();
    table.add("sync", via, async || turn(&holdover, "synced", "true").await).await;
    // An engine can take longer over these than a shutdown waits.
    for name in ["a", "synced"] {
        holdover.stop(&scope(name)).await.unwrap();
    }
    rig.close(holdover).await;
}

async fn through_a_server(rig: &Rig, tar: &Path, tree: &Path, table: &mut Table) {
    let server = Server::start(rig).await;
    let ask = async |request: reqwest::RequestBuilder| {
        let answer = request.send().await.unwrap().error_for_status().unwrap();
        answer.bytes_stream().for_each(async |chunk| drop(chunk.unwrap())).await;
    };
    let get = async |path: &str| ask(server.request(Method::GET, path)).await;
    let post =
        async |path: &str, body: Value| ask(server.request(Method::POST, path).json(&body)).await;
    let upload = async |method, path: &str| {
        ask(server.request(method, path).body(reqwest::Body::wrap_stream(chunks_of(tar).await)))
            .await
    };
    let cli = async |args: &[&str]| {
        assert!(
            rig.command(args).stdout(Stdio::null()).status().await.unwrap().success(),
            "{args:?}"
        )
    };
    let forget = async || server.delete("/v1/scopes/copy").await.expect(204);
    server.sh("/v1/scopes/a", "true").await;
    rustix::fs::sync();

    let (file, latest) = (format!("a:/workspace/{TRANSCRIPT}"), "/v1/scopes/a/snapshots/latest");
    for (feature, path, args) in [
        ("log", "/v1/scopes/a/snapshots".into(), &["log", "a"][..]),
        ("diff", "/v1/scopes/a/diff".into(), &["diff", "a"]),
        ("cat", format!("{latest}/files?path={TRANSCRIPT}"), &["cat", &file]),
        ("ls", format!("{latest}/files/list"), &["ls", "a:/workspace"]),
        ("export", format!("{latest}/tar"), &["export", "a", "-"]),
    ] {
        table.add(feature, "HTTP", async || get(&path).await).await;
        table.add(feature, "command line", async || cli(args).await).await;
    }
    table.add("gc", "HTTP", async || post("/v1/gc", json!({})).await).await;
    table.add("gc", "command line", async || cli(&["gc"]).await).await;
    table.add("verify", "HTTP", async || post("/v1/verify", json!({"scope": "a"})).await).await;
    table.add("verify", "command line", async || cli(&["verify", "a"]).await).await;
    table
        .add("import", "HTTP", async || {
            (upload(Method::POST, "/v1/scopes/copy/import").await, forget().await)
        })
        .await;
    table
        .add("import", "command line", async || {
            (cli(&["import", "copy", tar.to_str().unwrap()]).await, forget().await)
        })
        .await;

    for (feature, tool, arguments) in [
        ("log", "history", json!({})),
        ("diff", "history", json!({"snapshot": 21})),
        ("cat", "read", json!({"path": TRANSCRIPT})),
        ("search", "search", json!({"pattern": ABSENT})),
        ("glob", "search", json!({"glob": "**/*.absent"})),
    ] {
        table
            .add(feature, "MCP", async || {
                post(&format!("/v1/scopes/a/tools/{tool}"), arguments.clone()).await
            })
            .await;
    }

    let (lease, mut copies) =
        (server.acquire("a").await, (0..).map(|number| format!("copy-{number}")));
    table
        .add("search", "HTTP", async || {
            post(&format!("{lease}/files/search"), json!({"pattern": ABSENT})).await
        })
        .await;
    table
        .add("glob", "HTTP", async || get(&format!("{lease}/files/glob?pattern=**/*.absent")).await)
        .await;
    table.add("cp out", "HTTP", async || get(&format!("{lease}/tar")).await).await;
    server.release(&lease).await;
    table
        .add("cp out", "command line", async || {
            cli(&["cp", "a:/workspace", &copies.next().unwrap()]).await
        })
        .await;
    let lease = server.acquire("copy").await;
    table
        .add("cp in", "HTTP", async || {
            upload(Method::PUT, &format!("{lease}/tar?path={}", copies.next().unwrap())).await
        })
        .await;
    post(&format!("{lease}/discard"), json!({})).await;
    server.sh("/v1/scopes/copy", "true").await;
    let copy_in = async || {
        cli(&["cp", tree.to_str().unwrap(), &format!("copy:/workspace/{}", copies.next().unwrap())])
            .await
    };
    table.add("cp in", "command line", copy_in).await;

    server.sh("/v1/scopes/synced", "true").await;
    table.add("sync", "HTTP", async || server.sh("/v1/scopes/synced", "true").await).await;
    table.add("sync", "command line", async || cli(&["run", "synced", "--", "true"]).await).await;
    table
        .add("sync", "MCP", async || {
            post("/v1/scopes/synced/tools/run", json!({"command": "true"})).await
        })
        .await;
    for name in ["a", "copy", "synced"] {
        server.post(&format!("/v1/scopes/{name}/stop"), json!({})).await.expect(204);
    }
    server.stop(rig).await;
}

//! A catalog that goes back in time, and replicas that disagree.

use holdover::{ChangeKind, EventKind, Holdover};
use serde_json::json;

use crate::services::{Cluster, variable};
use crate::support::*;

const QUICK: &str = "ownership_ttl = '4s'";

/// The rows of every table, as statements that put them back in one transaction.
async fn dump(cluster: &Cluster) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    let program = variable("TEST_PSQL").replace("psql", "pg_dump");
    run(&program, &[&"--data-only", &"--file", &file.path(), &cluster.catalog_url]).await;
    file
}

async fn restore(cluster: &Cluster, dump: &tempfile::NamedTempFile) {
    let empty = "SET lock_timeout = '500ms'; DO $$ BEGIN EXECUTE (SELECT 'TRUNCATE ' || string_agg(tablename, ', ') FROM pg_tables WHERE schemaname = 'public'); END $$";
    // It can lose a deadlock against a running replica.
    until("the dump is restored", async || {
        let mut psql = tokio::process::Command::new(variable("TEST_PSQL"));
        psql.args(["-1", "-v", "ON_ERROR_STOP=1", "-c", empty, "-f"])
            .arg(dump.path())
            .arg(&cluster.catalog_url);
        psql.output().await.unwrap().status.success()
    })
    .await;
}

#[tokio::test]
async fn a_running_owner_notices_a_restore_and_keeps_the_turns_since() {
    let cluster = Cluster::new().await;
    let rig = cluster.replica("ownership_ttl = '1h'").await;
    let holdover = rig.start().await;
    for name in ["turn", "stop", "lease"] {
        turn(&holdover, name, "echo 1 > f").await;
    }
    let backup = dump(&cluster).await;
    holdover.stop(&scope("lease")).await.unwrap();
    for name in ["turn", "stop", "lease", "later"] {
        turn(&holdover, name, "echo 2 >> f").await;
        turn(&holdover, name, "echo 3 >> f").await;
    }
    let (open, new) = (acquire(&holdover, "lease").await, acquire(&holdover, "new").await);
    let mut events = holdover.events();
    restore(&cluster, &backup).await;

    assert_eq!(acquire(&holdover, "turn").await.release().await.unwrap().snapshot, 3);
    next_event(&mut events, |kind| matches!(kind, EventKind::CaughtUp { .. }).then_some(())).await;
    for lease in [open, new] {
        sh(&lease, "echo 4 >> f").await;
        lease.release().await.unwrap();
    }
    let expected =
        [("turn", "123"), ("stop", "123"), ("lease", "1234"), ("later", "23"), ("new", "4")];
    for (name, lines) in expected {
        holdover.stop(&scope(name)).await.unwrap();
        assert_eq!(saved(&holdover, name, "latest", "f").await.replace('\n', ""), lines, "{name}");
    }
    assert_eq!(holdover.verify(None).await.unwrap().damaged, []);
    rig.close(holdover).await;
}

#[tokio::test]
async fn collection_after_a_restore_finds_later_turns_and_deletes_none() {
    let cluster = Cluster::new().await;
    let rig = cluster.replica("sandbox.keep_snapshots = 1").await;
    let rewrite = "[ -e constant ] || echo constant > constant; head -c 200000 /dev/urandom > f; cat constant f | md5sum";
    let holdover = rig.start().await;
    for name in ["compacted", "grown"] {
        turn(&holdover, name, rewrite).await;
    }
    let backup = dump(&cluster).await;
    let compacted = turn(&holdover, "compacted", rewrite).await;
    holdover.gc().await.unwrap();
    let grown = turn(&holdover, "grown", rewrite).await;
    rig.close(holdover).await;

    restore(&cluster, &backup).await;
    let restarted = cluster.replica("sandbox.keep_snapshots = 1\nacquire_timeout = '1m'").await;
    restarted.cli(&["gc"]).await;
    for (name, sum) in [("compacted", compacted), ("grown", grown)] {
        let args = ["run", name, "--", "sh", "-c", "cat constant f | md5sum"];
        assert_eq!(restarted.cli(&args).await.trim(), sum);
    }
    restarted.cli(&["verify"]).await;
}

#[tokio::test]
async fn a_clusters_backup_restores_into_a_new_cluster_and_a_lost_database_is_rebuilt() {
    let (cluster, next) = (Cluster::new().await, Cluster::new().await);
    let (rig, restored) = (cluster.replica("").await, next.replica("").await);
    let server = Server::start(&rig).await;
    server.sh("/v1/scopes/a", "echo kept > f").await;
    let backup = rig.path("backup").display().to_string();
    rig.cli(&["backup", &backup]).await;
    restored.cli(&["migrate", "--from", &backup]).await;
    assert_eq!(restored.cli(&["run", "a", "--", "cat", "f"]).await, "kept\n");
    server.stop(&rig).await;

    let empty = Cluster::new().await.catalog_url;
    let on_empty = async |args: &[&str]| {
        rig.command(args).env("HOLDOVER_CATALOG_URL", &empty).output().await.unwrap()
    };
    assert!(String::from_utf8_lossy(&on_empty(&["ls"]).await.stderr).contains("holdover recover"));
    assert!(on_empty(&["recover"]).await.status.success());
    assert_eq!(on_empty(&["cat", "a:/workspace/f"]).await.stdout, b"kept\n");
    assert!(
        Holdover::start(rig.settings())
            .await
            .unwrap_err()
            .to_string()
            .contains("not this catalog's")
    );
    rig.cli(&["recover"]).await;
    assert_eq!(rig.cli(&["cat", "a:/workspace/f"]).await, "kept\n");
}

#[tokio::test]
async fn of_two_new_replicas_with_different_stores_one_is_refused() {
    let (cluster, other, wire) = (Cluster::new().await, Cluster::new().await, Wire::to_s3().await);
    let rigs = [Rig::new("").await, Rig::new("").await];
    let list = |rig: &Rig, store_url: &str| {
        let mut command = rig.command(&["ls"]);
        command
            .env("HOLDOVER_CATALOG_URL", &cluster.catalog_url)
            .env("HOLDOVER_STORE_URL", store_url);
        command
    };
    // The slow one has found the catalog unpaired, and is held as it marks its own store.
    wire.hold_at("PUT /holdover/");
    let slow = list(&rigs[0], &other.store_url)
        .env("AWS_ENDPOINT_URL", format!("http://{}", wire.address))
        .spawn()
        .unwrap();
    until("it is marking", async || {
        wire.take_requests().iter().any(|request| request.starts_with("PUT"))
    })
    .await;
    assert!(list(&rigs[1], &cluster.store_url).output().await.unwrap().status.success());
    wire.set(Weather::Fine);
    for refused in [slow.wait_with_output().await, list(&rigs[0], &other.store_url).output().await]
    {
        assert!(String::from_utf8_lossy(&refused.unwrap().stderr).contains("not this catalog's"));
    }
}

#[tokio::test]
async fn a_replica_with_a_copy_of_the_store_is_refused() {
    let (mut cluster, stores) = (Cluster::new().await, tempfile::tempdir().unwrap());
    let [real, copy] = ["real", "copy"].map(|name| stores.path().join(name));
    cluster.store_url = format!("file://{}", real.display());
    let (one, two) = (cluster.replica("").await, cluster.replica("").await);
    run("cp", &[&"-a", &real, &copy]).await;
    let (holdover, mut settings) = (one.start().await, two.settings());
    settings.store_url = Some(format!("file://{}", copy.display()));
    assert!(
        Holdover::start(settings).await.unwrap_err().to_string().contains("the same `store_url`")
    );
    one.close(holdover).await;
}

#[tokio::test]
async fn a_replica_whose_template_differs_is_named_and_drops_nothing() {
    let cluster = Cluster::new().await;
    let odd = "sandbox.snapshot = 'workspace'\nsandbox.keep_snapshots = 1";
    let (one, two) = (cluster.replica(QUICK).await, cluster.replica(odd).await);
    let (usual, odd) = (Server::start(&one).await, Server::start(&two).await);
    usual.sh("/v1/scopes/a", "mkdir /opt; echo tool > /opt/tool").await;
    usual.post("/v1/scopes/a/stop", json!({})).await.expect(204);
    assert_eq!(odd.sh("/v1/scopes/a", "echo more > f; cat /opt/tool").await, "tool");
    odd.post("/v1/gc", json!({})).await.expect(200);
    assert_eq!(odd.get("/v1/scopes/a/snapshots").await.expect(200).as_array().unwrap().len(), 2);
    assert_eq!(two.cli(&["cat", "a:/opt/tool"]).await, "tool\n");
    for (server, rig) in [(&usual, &one), (&odd, &two)] {
        server.until_logged("sandbox.keep_snapshots, sandbox.keep_within, sandbox.snapshot").await;
        let doctor = rig.command(&["doctor"]).output().await.unwrap();
        assert!(
            !doctor.status.success()
                && String::from_utf8_lossy(&doctor.stdout).contains("sandbox.snapshot")
        );
    }

    assert!(usual.terminate().await.success());
    odd.post("/v1/gc", json!({})).await.expect(200);
    assert_eq!(odd.get("/v1/scopes/a/snapshots").await.expect(200).as_array().unwrap().len(), 1);
    odd.stop(&two).await;
}

#[tokio::test]
async fn a_rescue_leaves_the_new_owners_service_running() {
    let cluster = Cluster::new().await;
    let (one, two) = (cluster.replica(QUICK).await, cluster.replica(QUICK).await);
    let (paused, survivor) = (Server::start(&one).await, Server::start(&two).await);
    one.cli(&["service", "start", "a", "web", "--", "sleep", "600"]).await;
    paused.sh(&paused.acquire("a").await, "echo unsaved > f").await;
    signal(&paused.process, "STOP").await;
    until("its session has run out", async || {
        let live = "SELECT COUNT(*) FROM sessions WHERE expires_at > now_ms()";
        run(&variable("TEST_PSQL"), &[&"-Atc", &live, &cluster.catalog_url]).await.trim() == "1"
    })
    .await;
    let look = "cat /proc/$(pidof sleep)/stat | cut -d ' ' -f 1,22";
    let service = survivor.sh("/v1/scopes/a", look).await;
    signal(&paused.process, "CONT").await;
    paused.until_logged("side snapshot").await;
    until("only the live container is left", async || one.containers().await.len() == 1).await;
    assert_eq!(survivor.get("/v1/scopes/a").await.expect(200)["state"], "idle");
    assert_eq!(survivor.sh("/v1/scopes/a", look).await, service);
    // The owner knows nothing yet of the rescue's packs, and must not take them for strays.
    survivor.post("/v1/gc", json!({})).await.expect(200);
    two.cli(&["verify"]).await;
    let log = paused.log.clone();
    assert!(paused.terminate().await.success(), "{}", *log.borrow());
    survivor.stop(&two).await;
}

#[tokio::test]
async fn what_was_migrated_once_counts_as_migrated_whatever_becomes_of_it() {
    let (cluster, single) = (Cluster::new().await, Rig::new("").await);
    for name in ["deleted", "outgrown"] {
        single.cli(&["run", name, "--", "touch", "f"]).await;
    }
    let (rig, old) = (cluster.replica("sandbox.keep_snapshots = 1").await, single.path("data"));
    rig.cli(&["migrate", "--from", old.to_str().unwrap()]).await;
    rig.cli(&["rm", "deleted"]).await;
    rig.cli(&["run", "outgrown", "--", "touch", "g"]).await;
    rig.cli(&["gc"]).await;
    let again = rig.command(&["migrate", "--from", old.to_str().unwrap()]).output().await.unwrap();
    assert!(
        String::from_utf8_lossy(&again.stderr)
            .contains("copied 0 scope(s), and 2 were there already")
    );
    assert!(again.status.success() && !rig.cli(&["ls"]).await.contains("deleted"));
}

#[tokio::test]
async fn a_replica_that_has_never_run_an_image_tells_an_edit_from_an_addition() {
    let cluster = Cluster::new().await;
    let (one, two) = (cluster.replica(QUICK).await, cluster.replica(QUICK).await);
    let (first, second) = (one.start().await, two.start().await);
    turn(&first, "a", "echo >> /etc/passwd").await;
    let changes = second.diff(&scope("a"), None, 1).await.unwrap();
    assert_eq!(Vec::from_iter(changes.iter().map(|change| change.kind)), [ChangeKind::Modified]);
    first.delete(&scope("a")).await.unwrap();
    first.close().await.unwrap();
    second.close().await.unwrap();
}

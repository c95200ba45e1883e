//! The bucket, its cache, errors that name their cause, and moving in from one machine.

use object_store::ObjectStoreExt;
use serde_json::json;

use crate::services::{Cluster, variable};
use crate::support::*;

async fn serve_through(rig: &Rig, wire: &Wire) -> Server {
    let mut command = rig.command(&["serve", "--log-format", "json"]);
    command.env("AWS_ENDPOINT_URL", format!("http://{}", wire.address));
    Server::spawn(command).await.with_token_of(rig)
}

#[tokio::test]
async fn a_turn_and_a_restore_make_few_requests_and_the_cache_stays_bounded() {
    let (cluster, wire) = (Cluster::new().await, Wire::to_s3().await);
    let (one, two) = (cluster.replica("").await, cluster.replica("cache_size = '80MiB'").await);
    let (writer, reader) = (serve_through(&one, &wire).await, serve_through(&two, &wire).await);
    // Each compares the catalog with the store once, soon after its start.
    let mut listings = 0;
    until("both have listed the store", async || {
        listings += wire.take_requests().iter().filter(|it| it.contains("delimiter=")).count();
        listings == 2
    })
    .await;
    let fill =
        "for i in $(seq 400); do head -c 100000 /dev/urandom > $i; done; cat [0-9]* | md5sum";
    let sum = writer.sh("/v1/scopes/a", fill).await;
    let packs = wire.take_requests().iter().filter(|request| request.ends_with(".pack")).count();
    let one_line_turn = async |server: &Server| {
        server.sh("/v1/scopes/a", "echo line >> log").await;
        assert_eq!(wire.take_requests().len(), 3, "a pack, its record, and a listing");
    };
    one_line_turn(&writer).await;

    let restore = async || {
        reader.post("/v1/scopes/a/stop", json!({})).await.expect(204);
        assert_eq!(reader.sh("/v1/scopes/a", "cat [0-9]* | md5sum").await, sum);
        wire.take_requests().iter().filter(|request| request.ends_with(".pack")).count()
    };
    assert!(writer.terminate().await.success());
    assert!((packs..=2 * packs + 1).contains(&restore().await));
    one_line_turn(&reader).await;
    assert_eq!(restore().await, 0);

    let cached =
        || std::fs::read_dir(two.path("data/cache")).unwrap().map(|entry| entry.unwrap().path());
    cached().for_each(|path| {
        std::fs::write(&path, vec![7; path.metadata().unwrap().len() as usize]).unwrap()
    });
    assert!(restore().await > 0);
    reader.sh("/v1/scopes/b", "head -c 100000000 /dev/urandom > large").await;
    assert!(cached().map(|path| path.metadata().unwrap().len()).sum::<u64>() <= 80 << 20);
    for name in ["a", "b"] {
        reader.delete(&format!("/v1/scopes/{name}")).await.expect(204);
    }
    assert_eq!(cached().count(), 0);
    reader.stop(&two).await;
}

#[tokio::test]
async fn an_outage_is_named_and_removes_no_sandbox() {
    let (cluster, bucket) = (Cluster::new().await, Wire::to_s3().await);
    let (rig, database) =
        cluster.replica_on_a_wire("store_timeout = '4s'\nownership_ttl = '1h'").await;
    let (server, password) =
        (serve_through(&rig, &bucket).await, variable("AWS_SECRET_ACCESS_KEY"));
    for (wire, part, name) in
        [(&bucket, "store", "s3://holdover"), (&database, "catalog", "PostgreSQL at 127.0.0.1")]
    {
        let lease = server.acquire("a").await;
        server.sh(&lease, &format!("echo {part} >> f")).await;
        wire.set(Weather::Down);
        let detail = server
            .post(&format!("{lease}/release?wait=true"), json!({}))
            .await
            .refused(503, &format!("{part}_failed"));
        assert!(detail.contains(name) && !detail.contains(&password), "{detail}");
        assert_ne!(server.get("/healthz").await.expect(503)[part], "ok");
        assert_eq!(server.post("/v1/scopes/a/stop", json!({})).await.status, 503);
        assert_eq!(rig.containers().await.len(), 1);
        wire.set(Weather::Fine);
        server.until_status("a", "state", "idle").await;
    }
    assert_eq!(rig.cli(&["cat", "a:/workspace/f"]).await, "store\ncatalog\n");
    assert!(!server.log().contains(&password));
    server.stop(&rig).await;
}

#[tokio::test]
async fn a_wrong_setting_is_named_without_its_password() {
    let cluster = Cluster::new().await;
    let (rig, password) = (cluster.replica("").await, variable("AWS_SECRET_ACCESS_KEY"));
    let server = Server::start(&rig).await;
    server.sh(&server.acquire("a").await, "echo unsaved > f").await;
    server.kill().await;

    // It stays bound, so that no other test gets the port.
    let unheard = tokio::net::TcpSocket::new_v4().unwrap();
    unheard.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let closed = unheard.local_addr().unwrap();
    let s3 = object_store::aws::AmazonS3Builder::from_env()
        .with_bucket_name("holdover")
        .with_allow_http(true)
        .build()
        .unwrap();
    let newer = format!("newer{}", fastrand::u64(..));
    s3.put(&format!("{newer}/format").into(), "99\n".into()).await.unwrap();
    let cases = [
        (
            "HOLDOVER_CATALOG_URL",
            cluster.catalog_url.replace(&password, "hunter2"),
            "password authentication failed",
        ),
        (
            "HOLDOVER_CATALOG_URL",
            format!("postgres://holdover:hunter2@{closed}/x"),
            "Connection refused",
        ),
        ("HOLDOVER_CATALOG_URL", format!("{}x", cluster.catalog_url), "does not exist"),
        (
            "HOLDOVER_CATALOG_URL",
            "postgres://holdover:hunter2@127.0.0.1:port/x".into(),
            "`catalog_url` must look like",
        ),
        (
            "HOLDOVER_CATALOG_URL",
            format!("{}?sslpassword=hunter2", cluster.catalog_url),
            "sslpassword",
        ),
        ("HOLDOVER_STORE_URL", "s3://no-such-bucket".into(), "NoSuchBucket"),
        ("HOLDOVER_STORE_URL", "s3://holdover/elsewhere".into(), "not this catalog's"),
        ("HOLDOVER_STORE_URL", format!("s3://holdover/{newer}"), "upgrade Holdover"),
        ("HOLDOVER_STORE_URL", "s3://key:hunter2@holdover".into(), "`store_url` must look like"),
        ("AWS_SECRET_ACCESS_KEY", "hunter2".into(), "SignatureDoesNotMatch"),
        ("AWS_ENDPOINT_URL", format!("http://{closed}"), "s3://holdover"),
    ];
    for (name, value, cause) in cases {
        let output =
            rig.command(&["run", "a", "--", "true"]).env(name, &value).output().await.unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert_eq!((output.status.code(), said.lines().count()), (Some(125), 1), "{said}");
        assert!(
            said.contains(cause) && !said.contains("hunter2") && !said.contains(&password),
            "{said}"
        );
    }
    assert_eq!(
        s3.get(&format!("{newer}/format").into()).await.unwrap().bytes().await.unwrap(),
        "99\n"
    );
    assert_eq!(rig.cli(&["run", "a", "--", "cat", "f"]).await, "unsaved\n");
    rig.assert_nothing_left().await;
}

#[tokio::test]
async fn one_machines_data_moves_to_the_cluster_whole() {
    let (cluster, single) = (Cluster::new().await, Rig::new("tenants.other.token = 'other'").await);
    single.cli(&["run", "a", "--", "sh", "-c", "echo one > f; echo mine > /etc/mine"]).await;
    single.cli(&["tag", "a", "first"]).await;
    single.cli(&["run", "--tenant", "other", "a", "--", "sh", "-c", "echo theirs > f"]).await;
    single.cli(&["run", "taken", "--", "touch", "old"]).await;
    single
        .cli(&[
            "service",
            "start",
            "a",
            "web",
            "--",
            "sh",
            "-c",
            "trap 'echo last >> f; exit' TERM; sleep 600 & wait",
        ])
        .await;
    let rig = cluster.replica("tenants.other.token = 'other'").await;
    rig.cli(&["run", "taken", "--", "touch", "new"]).await;

    let old = single.path("data");
    let migrate = async || {
        String::from_utf8(
            rig.command(&["migrate", "--from", old.to_str().unwrap()])
                .output()
                .await
                .unwrap()
                .stderr,
        )
        .unwrap()
    };
    let mut onto_itself = single.command(&["migrate"]);
    onto_itself
        .env("HOLDOVER_CATALOG_URL", Cluster::new().await.catalog_url)
        .env("HOLDOVER_STORE_URL", format!("file://{}/store", old.display()));
    assert!(
        String::from_utf8(onto_itself.output().await.unwrap().stderr)
            .unwrap()
            .contains("has another catalog's scopes")
    );
    let said = migrate().await;
    assert!(said.contains("taken was not copied") && said.contains("copied 2 scope(s)"), "{said}");
    assert_eq!(rig.cli(&["run", "taken", "--", "ls"]).await, "new\n");
    rig.cli(&["rm", "taken"]).await;
    assert!(migrate().await.contains("copied 1 scope(s), and 2 were there already"));
    single.assert_nothing_left().await;

    assert_eq!(rig.cli(&["log", "a", "--json"]).await, single.cli(&["log", "a", "--json"]).await);
    std::fs::remove_dir_all(old).unwrap();
    assert_eq!(rig.cli(&["run", "a", "--", "cat", "f", "/etc/mine"]).await, "one\nlast\nmine\n");
    assert_eq!(rig.cli(&["cat", "a:/workspace/f", "--snapshot", "first"]).await, "one\n");
    assert_eq!(rig.cli(&["run", "--tenant", "other", "a", "--", "cat", "f"]).await, "theirs\n");
    assert!(rig.cli(&["service", "ls", "a"]).await.contains("web"));
    rig.cli(&["verify"]).await;
}

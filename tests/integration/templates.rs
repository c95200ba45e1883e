//! What templates give a sandbox.

use std::fs;

use holdover::{Lifetime, Start};

use crate::support::*;

#[tokio::test]
async fn a_scope_remembers_its_template() {
    let rig = Rig::new("").await;
    let holdover = rig.start().await;
    drop(acquire_as(&holdover, "agent").await);
    assert_eq!(
        code(holdover.acquire(scope("agent")).template("default").await),
        "template_mismatch"
    );
    assert_eq!(code(holdover.acquire(scope("other")).template("gpu").await), "unknown_template");
    assert_eq!(code(holdover.acquire(scope("..")).await), "invalid_scope");
    let lease = acquire(&holdover, "agent").await;
    assert_eq!((lease.start(), sh(&lease, "id -u").await.as_str()), (Start::Warm, "1000"));
    drop(lease);
    rig.close(holdover).await;
}

#[tokio::test]
async fn seeds_and_set_up_happen_once() {
    let mut rig = Rig::new("").await;
    fs::create_dir_all(rig.path("starter/src")).unwrap();
    fs::write(rig.path("starter/src/main"), "seeded\n").unwrap();
    let seed = format!("seed = [{{ from = {:?}, to = '/workspace' }}]", rig.path("starter"));
    rig.configure(&format!("[templates.app]\nseed_scope = {{ scope = 'base' }}\n{seed}\nsetup = ['cat from-base src/main >> log']\n[templates.broken]\nsetup = ['true', 'exit 3']"));
    let holdover = rig.start().await;
    assert_eq!(code(holdover.acquire(scope("app")).template("app").await), "setup_failed");
    turn(&holdover, "base", "echo base > from-base; echo tool > /etc/tool").await;

    let lease = acquire_as(&holdover, "app").await;
    assert_eq!(
        (lease.start(), sh(&lease, "rm -r src; cat log /etc/tool").await.as_str()),
        (Start::New, "base\nseeded\ntool")
    );
    assert_eq!(
        sh(&*cycle(&holdover, lease).await, "ls; cat log").await,
        "from-base\nlog\nbase\nseeded"
    );
    assert!(
        holdover
            .acquire(scope("broken"))
            .template("broken")
            .await
            .unwrap_err()
            .to_string()
            .contains("command 2 of `setup` exited with 3")
    );
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_synced_folder_follows_the_host_and_only_changes_are_sent() {
    let mut rig = Rig::new("").await;
    fs::create_dir_all(rig.path("skills/old")).unwrap();
    for name in ["same", "edited", "tampered", "old/removed"] {
        fs::write(rig.path("skills").join(name), "1").unwrap();
    }
    rig.configure(&format!(
        "sandbox.user = '1000'\nsandbox.sync = [{{ from = {:?}, to = '/workspace/skills' }}]",
        rig.path("skills")
    ));
    let holdover = rig.start().await;
    let written_at =
        turn(&holdover, "a", "cd skills; echo 9 > tampered; touch extra; stat -c '%i %z' same")
            .await;
    fs::write(rig.path("skills/edited"), "22").unwrap();
    fs::remove_dir_all(rig.path("skills/old")).unwrap();
    assert_eq!(
        turn(&holdover, "a", "cd skills; stat -c '%i %z' same; grep '' *").await,
        format!("{written_at}\nedited:22\nsame:1\ntampered:1")
    );
    assert_eq!(acquire(&holdover, "a").await.release().await.unwrap().bytes_written, 0);
    rig.close(holdover).await;
}

#[tokio::test]
async fn bind_mounts_are_read_only_by_default_and_never_snapshotted() {
    let mut rig = Rig::new("").await;
    fs::create_dir_all(rig.path("shared")).unwrap();
    fs::write(rig.path("shared/file"), "host").unwrap();
    rig.cli(&["run", "a", "--", "sh", "-c", "mkdir out; echo from-before > out/file"]).await;
    rig.configure(&format!("sandbox.mounts = [{{ from = {0:?}, to = '/data/in' }}, {{ from = {0:?}, to = '/workspace/out', writable = true }}]", rig.path("shared")));
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    assert_eq!(sh(&lease, "touch /data/in/x 2>/dev/null || cat /data/in/file; head -c 1000000 /dev/urandom > out/big").await, "host");
    assert_eq!(code(lease.write("out/y", "").await), "path_not_saved");
    assert!(lease.release().await.unwrap().bytes_written < 10_000);
    assert_eq!(
        sh(&*cycle(&holdover, lease).await, "ls out; cat out/file").await,
        "big\nfile\nhost"
    );
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_container_whose_template_has_changed_is_saved_and_replaced() {
    let mut rig = Rig::new("").await;
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    lease
        .start_process(
            "service",
            "trap 'echo last > file; exit' TERM; touch up; sleep 600 & wait",
            Lifetime::Workspace,
        )
        .await
        .unwrap();
    until_exists(&lease, "up").await;
    drop(lease);
    holdover.close().await.unwrap();

    rig.configure("sandbox.memory = '256MiB'\nsandbox.runtime = 'runc'\ntemplates.odd.runtime = 'no-such-runtime'");
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    assert_eq!((lease.start(), sh(&lease, "cat file").await.as_str()), (Start::Restored, "last"));
    assert_eq!(
        docker(&["inspect", "-f", "{{.HostConfig.Memory}}", &container_of(&holdover, "a").await])
            .await,
        (256 << 20).to_string()
    );
    assert!(
        holdover
            .acquire(scope("odd"))
            .template("odd")
            .await
            .unwrap_err()
            .to_string()
            .contains("no-such-runtime")
    );
    lease.process("service").stop().await.unwrap();
    drop(lease);
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_pooled_container_serves_one_scope_once_whether_new_or_restored() {
    let rig = Rig::new("sandbox.pool = 1\ntemplates.agent.pool = 0").await;
    let holdover = rig.start().await;
    let mut used = Vec::new();
    for (name, expected) in [("a", "a"), ("b", "b"), ("a", "aa")] {
        until("the pool is full", async || {
            holdover.metrics().await.unwrap().contains("pooled_containers 1")
        })
        .await;
        let pooled = rig.containers().await;
        assert_eq!(
            turn(&holdover, name, &format!("printf {name} >> /etc/file; cat /etc/file")).await,
            expected
        );
        assert!(pooled == [container_of(&holdover, name).await] && !used.contains(&pooled));
        used.push(pooled);
        holdover.stop(&scope(name)).await.unwrap();
    }
    rig.close(holdover).await;

    let server = Server::start(&rig).await;
    until("the pool is full", async || {
        server.get("/metrics").await.body.to_string().contains("pooled_containers 1")
    })
    .await;
    let beside = holdover::Holdover::builder(rig.settings()).on_demand().start().await.unwrap();
    assert_eq!(beside.gc().await.unwrap().removed, [], "a live pool is left alone");
    server.kill().await;
    assert_eq!(beside.gc().await.unwrap().removed.len(), 1);
    rig.close(beside).await;
}

#[tokio::test]
async fn on_an_open_network_sandboxes_cannot_reach_each_other() {
    let rig = Rig::new("sandbox.network = 'open'").await;
    let holdover = rig.start().await;
    let (server, client) = (acquire(&holdover, "server").await, acquire(&holdover, "client").await);
    let address = sh(&server, "echo hello > index.html; httpd -p 8000; ip -4 -o address show eth0 | awk '{print $4}' | cut -d/ -f1").await;
    let fetch = format!("wget -qO- http://{address}:8000/");
    assert_eq!(sh(&server, &fetch).await, "hello");
    assert_eq!(sh(&client, &format!("timeout 1 {fetch} || echo unreachable")).await, "unreachable");
    drop((server, client));
    rig.close(holdover).await;
}

#[tokio::test]
async fn sync_never_replaces_the_folder_that_holds_a_mount() {
    let mut rig = Rig::new("").await;
    for (folder, name) in [("skills", "holder"), ("shared", "file")] {
        fs::create_dir_all(rig.path(folder)).unwrap();
        fs::write(rig.path(folder).join(name), "host").unwrap();
    }
    rig.configure(&format!(
        "sandbox.sync = [{{ from = {:?}, to = '/workspace/skills' }}]
        sandbox.mounts = [{{ from = {:?}, to = '/workspace/skills/holder/data', writable = true }}]",
        rig.path("skills"),
        rig.path("shared"),
    ));
    let holdover = rig.start().await;
    assert_eq!(turn(&holdover, "a", "cat skills/holder/data/file").await, "host");
    rig.close(holdover).await;
}

//! What engines differ in, and users must not notice. scripts/test-engines runs these on each.

use holdover::{Lifetime, Start};
use serde_json::{Value, json};

use crate::support::docker::TestImage;
use crate::support::*;

const FILES: &str = "file /etc/file /tmp/file";

#[tokio::test]
async fn no_file_with_a_receipt_is_lost_whatever_becomes_of_its_container() {
    let rig = Rig::new("").await;
    let mut server = Server::start(&rig).await;
    let ways: [(&[&str], bool, bool); 6] = [
        (&["kill"], true, true),
        (&["stop"], false, true),
        (&["kill"], true, false),
        (&["stop"], false, false),
        (&["rm", "--force", "--volumes"], false, false),
        (&["rm", "--force"], true, false),
    ];
    for (round, (how, in_lease, server_is_up)) in ways.into_iter().enumerate() {
        server.sh("/v1/scopes/a", &format!("echo {round} | tee {FILES}")).await;
        let container = server.get("/v1/scopes/a").await.expect(200)["container"].clone();
        if in_lease {
            server.sh(&server.acquire("a").await, "touch unsaved /etc/unsaved").await;
        }
        if !server_is_up {
            server.process.kill().await.unwrap();
        }
        docker(&[how, &[container.as_str().unwrap()]].concat()).await;
        if server_is_up {
            let is_noticed = async || server.get("/v1/scopes/a").await.body["state"] != "leased";
            until("the lease ends", is_noticed).await;
        } else {
            server = Server::start(&rig).await;
        }
        let found = server.sh("/v1/scopes/a", &format!("cat {FILES}")).await;
        assert_eq!(found, format!("{round}\n{round}\n{round}"), "after {how:?}");
    }
    server.stop(&rig).await;
}

#[tokio::test]
async fn a_service_outlives_the_server() {
    let rig = Rig::new("").await;
    let mut server = Server::start(&rig).await;
    let lease = server.acquire("a").await;
    let service = json!({"name": "web", "command": "echo started >> starts; sleep 600", "lifetime": "workspace"});
    server.post(&format!("{lease}/processes"), service).await.expect(201);
    server.sh(&lease, "until [ -s starts ]; do sleep 0.01; done").await;
    server.release(&lease).await;
    for how in ["KILL", "TERM"] {
        signal(&server.process, how).await;
        server.process.wait().await.unwrap();
        server = Server::start(&rig).await;
        assert_eq!(
            server.sh("/v1/scopes/a", "cat starts; pidof sleep | wc -w").await,
            "started\n1"
        );
    }
    server.delete("/v1/scopes/a").await.expect(204);
    server.stop(&rig).await;
}

#[tokio::test]
async fn links_to_the_images_files_and_writes_through_mappings_are_saved() {
    let rig = Rig::on(DEBIAN, "").await;
    let holdover = rig.start().await;
    let map = |letter: char| {
        format!(
            "for f in {FILES}; do python3 -c \"import mmap; f = open('$f', 'r+b'); mmap.mmap(f.fileno(), 0)[:1] = b'{letter}'\"; done"
        )
    };
    turn(
        &holdover,
        "a",
        &format!("ln /usr/bin/make /made; ln /usr/bin/jq /usr/jq; echo a | tee {FILES}"),
    )
    .await;
    // A file that has only just changed is read again anyway.
    let settle = async || {
        for _ in 0..3 {
            turn(&holdover, "a", "sleep 0.02").await;
        }
    };
    for letter in ['b', 'c'] {
        settle().await;
        turn(&holdover, "a", &map(letter)).await;
        for file in FILES.split(' ') {
            assert_eq!(
                saved(&holdover, "a", "latest", file).await,
                format!("{letter}\n"),
                "{file}"
            );
        }
        holdover.stop(&scope("a")).await.unwrap();
    }

    // This one never closes its file.
    let lease = acquire(&holdover, "a").await;
    assert_eq!(
        sh(&lease, "echo >> /made; cmp /made /usr/bin/make; stat -c %h /usr/jq /usr/bin/jq").await,
        "2\n2"
    );
    let writer = "mkfifo go; exec python3 -c \"import mmap, time; f = open('/etc/file', 'r+b'); open('go').read(); m = mmap.mmap(f.fileno(), 0); m[:1] = b'd'; m.close(); open('done', 'w'); time.sleep(600)\"";
    lease.start_process("writer", writer, Lifetime::Workspace).await.unwrap();
    until_exists(&lease, "go").await;
    lease.release().await.unwrap();
    settle().await;
    turn(&holdover, "a", "echo > go; until [ -e done ]; do sleep 0.01; done").await;
    assert_eq!(saved(&holdover, "a", "latest", "/etc/file").await, "d\n");
    holdover.delete(&scope("a")).await.unwrap();
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_new_container_saves_nothing_anew_and_commands_get_every_descriptor() {
    let rig = Rig::on(DEBIAN, "").await;
    let holdover = rig.start().await;
    for name in ["first", "second"] {
        let lease = acquire(&holdover, name).await;
        sh(&lease, "echo mine > /usr/share/doc/mine; [ $(ulimit -Sn) -ge $(ulimit -Hn) -o $(ulimit -Sn) -ge 1048576 ]").await;
        let lease = cycle(&holdover, lease).await;
        assert_eq!(lease.checkpoint().await.unwrap().snapshot, 1);
        sh(&lease, "touch /usr/bin/mine").await;
        assert_eq!(lease.release().await.unwrap().changed_files, 1);
    }
    rig.close(holdover).await;
}

#[tokio::test]
async fn an_image_with_a_new_id_and_the_same_content_is_the_same_image() {
    let image = TestImage::named();
    image.build("LABEL build=1").await;
    let rig = Rig::on(
        &image.0,
        "sandbox.on_image_change = 'move'\ntemplates.agent.on_image_change = 'stay'",
    )
    .await;
    let holdover = rig.start().await;
    for template in USERS {
        let lease = acquire_as(&holdover, template).await;
        sh(&lease, "echo mine > /tmp/file").await;
        lease.release().await.unwrap();
        holdover.stop(lease.scope()).await.unwrap();
    }
    let old = docker(&["image", "inspect", "--format", "{{.Id}}", &image.0]).await;
    image.build("LABEL build=2").await;
    docker(&["image", "rm", "--force", &old]).await;
    for template in USERS {
        let lease = acquire_as(&holdover, template).await;
        assert_eq!((lease.start(), &*sh(&lease, "cat /tmp/file").await), (Start::Restored, "mine"));
        assert_eq!(lease.release().await.unwrap().changed_files, 0);
    }
    rig.close(holdover).await;
}

#[tokio::test]
async fn the_doctor_tries_a_sandbox_and_says_truly_whether_limits_hold() {
    let rig = Rig::on(DEBIAN, "sandbox.memory = '128MiB'").await;
    let output = rig.command(&["doctor", "--json"]).output().await.unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let checks = report["checks"].as_array().unwrap();
    let names = checks.iter().map(|check| check["name"].as_str().unwrap()).collect::<Vec<_>>();
    assert_eq!(
        names.join(" "),
        "engine store catalog runtime turn limits files save restart restore"
    );
    let default = docker(&["info", "--format", "{{.DefaultRuntime}}"]).await;
    assert!(
        checks[3]["detail"]
            .as_str()
            .unwrap()
            .starts_with(&std::env::var("TEST_RUNTIME").unwrap_or(default))
    );
    assert_eq!(rig.stored_scopes().len(), 0);
    rig.assert_nothing_left().await;

    let greedy =
        rig.command(&["run", "a", "--", "python3", "-c", "b'x' * (256 << 20)"]).output().await;
    let limits_hold = !greedy.unwrap().status.success();
    assert!(
        checks.iter().all(|check| check["ok"] == (check["name"] != "limits" || limits_hold)),
        "{report}"
    );
    assert_eq!(output.status.success(), limits_hold);
}

#[tokio::test]
async fn on_a_bridge_that_does_not_isolate_each_sandbox_gets_its_own() {
    let rig = Rig::new("sandbox.network = 'open'").await;
    docker(&[
        "network",
        "create",
        "--label",
        &rig.label()["label=".len()..],
        &format!("holdover-{:.12}", rig.store_id),
    ])
    .await;
    let holdover = rig.start().await;
    let network_of = async |name| {
        turn(&holdover, name, "true").await;
        let format = "{{range .NetworkSettings.Networks}}{{.Gateway}}{{end}}";
        docker(&["inspect", "--format", format, &container_of(&holdover, name).await]).await
    };
    assert_ne!(network_of("a").await, network_of("b").await);
    let stray = format!("holdover-{:.12}-stray", rig.store_id);
    docker(&[
        "network",
        "create",
        "--label",
        &rig.label()["label=".len()..],
        "--label",
        &format!("holdover.container={stray}"),
        &stray,
    ])
    .await;
    let removed = holdover.gc().await.unwrap().removed;
    assert_eq!(
        removed.iter().map(|garbage| (garbage.kind.as_str(), &garbage.name)).collect::<Vec<_>>(),
        [("network", &stray)]
    );
    rig.close(holdover).await;
}

#[tokio::test]
async fn under_the_snap_it_is_the_guest_that_forbids_new_privileges() {
    let mut rig = Rig::on(DEBIAN, "").await;
    let proxy = rig.behind_proxy();
    // A longer field takes the place of the engine's own.
    proxy.replace("DockerRootDir", "Ignored-Field");
    proxy.replace(r#""IndexServerAddress":"https://inde"#, r#""DockerRootDir":"/var/snap/docker/"#);
    let holdover = rig.start().await;
    let is_forbidden = "python3 -c 'import ctypes; print(ctypes.CDLL(None).prctl(39, 0, 0, 0, 0))'";
    assert_eq!(turn(&holdover, "a", is_forbidden).await, "1");
    let options = docker(&[
        "inspect",
        "--format",
        "{{.HostConfig.SecurityOpt}}",
        &container_of(&holdover, "a").await,
    ])
    .await;
    assert!(!options.contains("no-new-privileges"), "{options}");
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_service_runs_on_through_saves_and_what_it_writes_between_leases_is_saved() {
    let rig = Rig::new("sandbox.service_save_interval = '100ms'").await;
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    let counter = "echo start >> log; while :; do echo line >> log; sleep 0.1; done";
    lease.start_process("counter", counter, Lifetime::Workspace).await.unwrap();
    until_exists(&lease, "log").await;
    let released = lease.release().await.unwrap().snapshot;
    until("it is saved with no lease", async || numbers(&holdover, "a").await[0] > released + 2)
        .await;
    assert_eq!(saved(&holdover, "a", "latest", "log").await.matches("start").count(), 1);
    holdover.delete(&scope("a")).await.unwrap();
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_container_is_kept_through_a_rollback_and_a_shutdown_wherever_that_is_safe() {
    let rig = Rig::new("sandbox.park_timeout = '1h'").await;
    let (holdover, is_gvisor) = (rig.start().await, std::env::var("TEST_RUNTIME").is_ok());
    let append = format!("echo line | tee -a {FILES} > /dev/null; sleep 0.02; cat {FILES} | wc -l");
    for lines in ["3", "6", "9"] {
        assert_eq!(turn(&holdover, "a", &append).await, lines);
    }
    assert_eq!(journaled_saves(&holdover).await == 0, is_gvisor);
    let first = container_of(&holdover, "a").await;
    holdover.rollback(&scope("a"), 1).await.unwrap();
    assert_eq!(turn(&holdover, "a", &append).await, "6");
    assert!(is_gvisor || container_of(&holdover, "a").await == first);
    holdover.close().await.unwrap();

    let holdover = rig.start().await;
    assert_eq!(turn(&holdover, "a", &append).await, "9");
    assert_eq!(container_of(&holdover, "a").await == first, !is_gvisor);
    holdover.stop(&scope("a")).await.unwrap();
    assert_eq!(turn(&holdover, "a", &append).await, "12");
    holdover.delete(&scope("a")).await.unwrap();
    assert_eq!(metric(&holdover, "missed_changes_total").await, 0);
    rig.close(holdover).await;
}

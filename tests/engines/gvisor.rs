//! gVisor gives a container a new root filesystem at every start. `runsc-direct` is gVisor without
//! its overlay.

use crate::support::*;

#[tokio::test]
async fn a_restart_loses_nothing_that_had_a_receipt_and_saves_none_of_the_image() {
    for runtime in ["runsc", "runsc-direct"] {
        let rig = Rig::new(&format!("sandbox.runtime = '{runtime}'")).await;
        let holdover = rig.start().await;
        turn(&holdover, "a", "echo one | tee file /etc/file /tmp/file").await;
        let lease = acquire(&holdover, "a").await;
        sh(&lease, "echo two | tee -a file /etc/file /tmp/file").await;
        docker(&["kill", &container_of(&holdover, "a").await]).await;
        until("the lease ends", async || lease.is_released()).await;
        assert_eq!(code(lease.release().await), "sandbox_lost");
        assert_eq!(
            turn(&holdover, "a", "cat file /etc/file /tmp/file").await,
            "one\ntwo\none\none"
        );
        assert!(holdover.snapshots(&scope("a")).await.unwrap()[0].files < 10);
        rig.close(holdover).await;
    }
}

#[tokio::test]
async fn an_open_network_has_the_name_servers_that_the_engine_forwards_to() {
    let rig = Rig::new("sandbox.network = 'open'").await;
    let resolvers = rig.cli(&["run", "a", "--", "grep", "^nameserver", "/etc/resolv.conf"]).await;
    assert_eq!(resolvers, "nameserver 192.0.2.53\n");
}

#[tokio::test]
async fn an_unsaved_sandbox_that_makes_room_keeps_its_root() {
    let rig = Rig::new("max_sandboxes = 1").await;
    let (holdover, store) = rig.start_with_faulty_store().await;
    let lease = acquire(&holdover, "a").await;
    lease.write("/etc/file", "precious").await.unwrap();
    store.fail(Op::Put);
    assert_eq!(code(lease.release().await), "store_failed");
    let other = acquire(&holdover, "other").await;
    store.heal();
    other.release().await.unwrap();
    assert_eq!(turn(&holdover, "a", "cat /etc/file").await, "precious");
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_killed_containers_workspace_is_saved_unless_the_engine_has_been_down_too() {
    let rig = Rig::new("").await;
    for engine_restarts in [false, true] {
        let server = Server::start(&rig).await;
        server.sh(&server.acquire("a").await, &format!("echo {engine_restarts} > file")).await;
        server.kill().await;
        docker(&["kill", &rig.containers().await[0]]).await;
        let [script, folder] = crate::engine();
        for action in ["down", "up"].into_iter().filter(|_| engine_restarts) {
            run(&script, &[&action, &folder]).await;
        }
        assert_eq!(rig.cli(&["run", "a", "--", "cat", "file"]).await, "false\n");
    }
    let log = rig.cli(&["log", "a"]).await;
    let rescued = log.split_whitespace().find(|word| word.starts_with("rescued-")).unwrap();
    assert_eq!(rig.cli(&["cat", "a:/workspace/file", "--snapshot", rescued]).await, "true\n");
}

#[tokio::test]
async fn links_fifos_owners_and_deletions_come_back_and_a_rename_can_drop_attributes() {
    as_each_user(DEBIAN, "", async |holdover, lease| {
        let make = "mkdir -p tree/empty /tmp/tree; for top in tree /tmp/tree; do (cd $top; echo x > f; ln f g; ln -s ../nowhere s
            mkfifo q; chmod 4750 f; touch -d @1.5 f; truncate -s 9M holes); done
            [ $(id -u) != 0 ] || { rm -r /usr/share/doc /usr/bin/make; mv /usr/share/git-core /usr/moved; chown 7:8 tree/g; }";
        let look = "find tree /tmp/tree /usr -path /usr/lib -prune -o ! -type d -printf '%p %y %m %U:%G %s %T@ %n %l\\n' | sort | cksum";
        sh(&lease, make).await;
        let before = sh(&lease, look).await;
        let lease = cycle(holdover, lease).await;
        assert_eq!(sh(&lease, look).await, before);
        sh(&lease, "setfattr -n user.a -v b /tmp/tree/holes").await;
        lease.rename("/tmp/tree/holes", "moved").await.unwrap();
    })
    .await;
}

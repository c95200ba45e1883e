//! Containers that come back with other files than they had. scripts/test-engines has a real power
//! cut and a real gVisor.

use holdover::EventKind;

use crate::support::*;

#[tokio::test]
async fn after_a_power_cut_the_head_stands_and_work_is_kept_beside_it() {
    let mut rig = Rig::new("sandbox.keep_snapshots = 1").await;
    let proxy = rig.behind_proxy();
    proxy.pretend_to_have_crashed();
    let holdover = rig.start().await;
    let mut events = holdover.events();
    turn(&holdover, "a", "echo whole > file").await;
    for cut_short in ["who", "wh"] {
        let lease = acquire(&holdover, "a").await;
        assert_eq!(lease.read("file").await.unwrap(), b"whole\n"[..]);
        lease.write("file", cut_short).await.unwrap();
        docker(&["kill", &container_of(&holdover, "a").await]).await;
        assert_eq!(code(lease.release().await), "sandbox_lost");
        let rescued =
            |kind| if let EventKind::Rescued { snapshot } = kind { Some(snapshot) } else { None };
        let name = format!("rescued-{}", next_event(&mut events, rescued).await);
        assert_eq!(saved(&holdover, "a", &name, "file").await, cut_short);
    }
    holdover.gc().await.unwrap();
    assert_eq!(numbers(&holdover, "a").await, [3, 2, 1]);
    rig.close(holdover).await;
}

#[tokio::test]
async fn an_idle_container_that_was_stopped_or_restarted_is_never_saved_over_the_head() {
    let rig = Rig::new("").await;
    for how in [&["kill"][..], &["restart", "-t", "0"]] {
        let server = Server::start(&rig).await;
        server.sh("/v1/scopes/a", "echo whole > file").await;
        let head = server.get("/v1/scopes/a").await.expect(200)["snapshot"].clone();
        server.kill().await;
        let container = rig.containers().await.remove(0);
        docker(&["exec", &container, "sh", "-c", ": > /workspace/file"]).await;
        docker(&[how, &[&container]].concat()).await;
        let holdover = rig.start().await;
        assert_eq!(turn(&holdover, "a", "cat file").await, "whole");
        assert_eq!(numbers(&holdover, "a").await[0], head);
        rig.close(holdover).await;
    }
}

#[tokio::test]
async fn a_filesystem_that_comes_back_new_is_taken_from_the_head() {
    let rig = Rig::on(DEBIAN, "").await;
    let holdover = rig.start().await;
    for (top, file, expected) in
        [("/", "/etc/file", "one\ntwo\none"), ("/workspace", "file", "one\none\ntwo")]
    {
        turn(&holdover, top, "echo one | tee file /etc/file").await;
        let lease = acquire(&holdover, top).await;
        sh(&lease, &format!("echo two | tee -a file /etc/file; rm {file}; setfattr -x user.holdover.filled {top}")).await;
        docker(&["kill", &container_of(&holdover, top).await]).await;
        until("the lease ends", async || lease.is_released()).await;
        assert_eq!(code(lease.release().await), "sandbox_lost");
        assert_eq!(turn(&holdover, top, "cat file /etc/file").await, expected);
    }
    rig.close(holdover).await;
}

#[tokio::test]
async fn deleting_everything_does_not_look_like_a_new_filesystem() {
    let rig = Rig::new("").await;
    let holdover = rig.start().await;
    turn(&holdover, "a", "mkdir /opt; touch file .hidden /opt/file /.hidden").await;
    let lease = acquire(&holdover, "a").await;
    sh(&lease, "cd /; rm -rf /opt /workspace/* /workspace/.[!.]* /.[!.]* 2> /dev/null || true")
        .await;
    docker(&["kill", &container_of(&holdover, "a").await]).await;
    lease.release().await.unwrap();
    holdover.stop(&scope("a")).await.unwrap();
    assert_eq!(turn(&holdover, "a", "ls -A; ls -d /opt /.hidden 2> /dev/null || true").await, "");
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_container_that_lost_power_still_mends_a_head_that_the_store_has_lost() {
    let mut rig = Rig::new("").await;
    let proxy = rig.behind_proxy();
    proxy.pretend_to_have_crashed();
    let server = Server::start(&rig).await;
    let sum = server.sh("/v1/scopes/a", "head -c 300000 /dev/urandom > file; md5sum file").await;
    server.kill().await;
    std::fs::remove_file(rig.packs().pop().unwrap()).unwrap();
    docker(&["kill", &rig.containers().await[0]]).await;
    let holdover = rig.start().await;
    assert_eq!(turn(&holdover, "a", "md5sum file").await, sum);
    rig.close(holdover).await;
}

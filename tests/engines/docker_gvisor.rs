//! gVisor gives a container a new root filesystem at every start.

use crate::support::*;

#[tokio::test]
async fn a_restart_loses_nothing_that_had_a_receipt() {
    let rig = Rig::new("sandbox.runtime = 'runsc'").await;
    let holdover = rig.start().await;
    turn(&holdover, "a", "echo one | tee file /etc/file").await;
    let lease = acquire(&holdover, "a").await;
    sh(&lease, "echo two | tee -a file /etc/file").await;
    docker(&["kill", &container_of(&holdover, "a").await]).await;
    until("the lease ends", async || lease.is_released()).await;
    assert_eq!(code(lease.release().await), "sandbox_lost");
    assert_eq!(turn(&holdover, "a", "cat file /etc/file").await, "one\ntwo\none");
    rig.close(holdover).await;

    for how in ["kill", "stop"] {
        let server = Server::start(&rig).await;
        server.sh("/v1/scopes/a", &format!("echo {how} > /etc/file")).await;
        server.kill().await;
        docker(&[how, &rig.containers().await[0]]).await;
        assert_eq!(rig.cli(&["run", "a", "--", "cat", "/etc/file"]).await, format!("{how}\n"));
    }
    rig.assert_nothing_left().await;
}

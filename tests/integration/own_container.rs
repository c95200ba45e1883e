//! Leases on a container that the caller manages.

use holdover::{Lifetime, Search};
use reqwest::Method;
use serde_json::json;

use crate::support::*;

/// It is removed when this is dropped.
pub struct Own(pub String);

impl Own {
    pub async fn run(options: &[&str]) -> Self {
        let name = format!("holdover-test-own-{}", fastrand::u64(..));
        let program = "trap 'echo signalled >> /tmp/signals' TERM CONT HUP USR1; setsid sleep 900 & while :; do wait; done";
        docker(
            &[
                &["run", "-d", "--network=none", "-e", "MINE=yes", "--name", &name],
                options,
                &[BUSYBOX, "sh", "-c", program],
            ]
            .concat(),
        )
        .await;
        Self(name)
    }

    async fn sh(&self, text: &str) -> String {
        docker(&["exec", &self.0, "sh", "-c", text]).await
    }
}

impl Drop for Own {
    fn drop(&mut self) {
        drop(std::process::Command::new("docker").args(["rm", "-f", &self.0]).output());
    }
}

#[tokio::test]
async fn a_lease_ends_only_its_own_processes_and_leaves_nothing() {
    let rig = Rig::new("").await;
    let holdover = rig.start().await;
    for (options, who) in [
        (&["-w", "/root"][..], "0 /root yes"),
        (&["-w", "/home/agent", "-u", "agent", "--cap-drop=ALL"], "1000 /home/agent yes"),
    ] {
        let own = Own::run(options).await;
        let look =
            "ls -A /; ps -o pid,stat,args | grep '[s]leep 9'; cat /tmp/signals 2>/dev/null; true";
        let before = own.sh(look).await;
        let lease = holdover.acquire_container(&own.0).await.unwrap();
        assert_eq!(
            sh(&lease, "echo $(id -u) $PWD $MINE; (setsid sleep 601 &); sleep 602 &").await,
            who
        );
        lease.start_process("mine", "exec sleep 603", Lifetime::Lease).await.unwrap();
        lease.write("notes/a", "one\n").await.unwrap();
        lease.edit("notes/a", "one", "two").await.unwrap();
        assert_eq!(lease.search(Search::literal("two")).await.unwrap().items.len(), 1);
        assert!(
            lease
                .exec(
                    holdover::Command::shell("sleep 604")
                        .timeout(std::time::Duration::from_millis(50))
                )
                .await
                .unwrap()
                .status
                .timed_out
        );
        assert_eq!(code(lease.checkpoint().await), "invalid_request");
        assert_eq!(
            code(lease.start_process("service", "true", Lifetime::Workspace).await),
            "invalid_request"
        );

        let (hold, release) = (lease.hold("flush").await.unwrap(), lease.release());
        assert_eq!(code(lease.append("notes/a", "late").await), "lease_ended");
        hold.append("notes/a", "held").await.unwrap();
        drop(hold);
        assert_eq!(release.await.unwrap().snapshot, 0);
        assert_eq!(own.sh("cat notes/a; ps -o args | grep '^sleep 6'; true").await, "two\nheld");
        until("the guest has left", async || !own.sh("ps -o args").await.contains("visit")).await;
        assert_eq!(own.sh(look).await, before);
    }
    assert!(holdover.scopes("default", "", 9).await.unwrap().is_empty());
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_container_that_cannot_be_used_is_refused_and_never_started() {
    let rig = Rig::new("tenants.other.token = 'other'").await;
    let server = Server::start(&rig).await;
    let (own, read_only) = (Own::run(&[]).await, Own::run(&["--read-only"]).await);
    let lease = async |name: &str| server.post("/v1/leases", json!({"container": name})).await;
    let tenants =
        server.request_as("other", Method::POST, "/v1/leases").json(&json!({"container": own.0}));
    Answer::to(tenants).await.refused(403, "operator_only");
    assert_eq!(
        rig.cli(&["run", "--container", &own.0, "--", "sh", "-c", "echo $MINE"]).await,
        "yes\n"
    );

    let path = format!("/v1/leases/{}", lease(&own.0).await.expect(201)["id"].as_str().unwrap());
    docker(&["kill", &own.0]).await;
    until("the lease has ended", async || {
        server.post(&format!("{path}/renew"), json!({})).await.status != 200
    })
    .await;
    server.sh("/v1/scopes/a", "true").await;
    let sandbox = rig.containers().await.remove(0);
    for (name, why) in [
        (&*own.0, "is not running"),
        ("holdover-test-none", "does not exist"),
        ("../info", "does not exist"),
        (&read_only.0, "writable root"),
        (&sandbox, "acquire its scope"),
    ] {
        assert!(lease(name).await.refused(409, "container_unusable").contains(why), "{name}");
    }
    assert_eq!(docker(&["inspect", "-f", "{{.State.Status}}", &own.0]).await, "exited");
    server.stop(&rig).await;
}

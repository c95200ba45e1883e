//! Two replicas on one cluster, either of which can have any pod.

use holdover::{Lifetime, Start};
use serde_json::json;

use crate::services::Cluster;
use crate::support::kubernetes::kubectl;
use crate::support::*;

const QUICK: &str = "ownership_ttl = '4s'\nsandbox.service_grace = 0";

const SERVICE: &str = "pidof sleep";

#[tokio::test]
async fn the_pods_of_a_replica_that_is_killed_are_adopted_with_their_work() {
    let cluster = Cluster::new().await;
    let (one, two) = (cluster.replica(QUICK).await, cluster.replica(QUICK).await);
    let (doomed, survivor) = (Server::start(&one).await, two.start().await);
    let (lease, unasked, deleted) =
        tokio::join!(doomed.acquire("a"), doomed.acquire("unasked"), doomed.acquire("deleted"));
    let service = json!({"name": "service", "argv": ["sleep", "600"], "lifetime": "workspace"});
    doomed.post(&format!("{lease}/processes"), service).await.expect(201);
    for lease in [&lease, &unasked, &deleted] {
        doomed.sh(lease, "echo unsaved > /etc/f").await;
    }
    let (name, pid) = (container_of(&survivor, "a").await, doomed.sh(&lease, SERVICE).await);
    let going = container_of(&survivor, "deleted").await;
    doomed.kill().await;
    kubectl(&format!("delete pod {going} --wait=false")).await;

    let taken = acquire(&survivor, "a").await;
    assert_eq!(
        (taken.start(), taken.took_over(), container_of(&survivor, "a").await),
        (Start::Warm, false, name)
    );
    assert_eq!(sh(&taken, &format!("cat /etc/f; {SERVICE}")).await, format!("unsaved\n{pid}"));
    until("the service runs again", async || {
        sh(&taken, &format!("cut -d' ' -f3 /proc/{pid}/stat")).await == "S"
    })
    .await;
    for name in ["unasked", "deleted"] {
        until("it is saved", async || !numbers(&survivor, name).await.is_empty()).await;
        assert_eq!(saved(&survivor, name, "latest", "/etc/f").await, "unsaved\n");
    }
    until("the deleted pod has gone", async || !two.containers().await.contains(&going)).await;
    drop(taken);
    survivor.stop(&scope("a")).await.unwrap();
    two.close(survivor).await;
}

#[tokio::test]
async fn a_replica_that_was_paused_or_cut_off_cannot_disturb_the_pods_new_owner() {
    let cluster = Cluster::new().await;
    let ((one, wire), two) = (cluster.replica_on_a_wire(QUICK).await, cluster.replica(QUICK).await);
    let (former, holdover) = (Server::start(&one).await, two.start().await);
    for how in ["paused", "cut-off"] {
        let lease = former.acquire(how).await;
        former.sh(&lease, "echo unsaved > f").await;
        match how {
            "paused" => signal(&former.process, "STOP").await,
            _ => wire.set(Weather::Silent),
        }
        let taken = acquire(&holdover, how).await;
        taken.start_process("job", "sleep 600", Lifetime::Lease).await.unwrap();
        let (name, long) = (container_of(&holdover, how).await, taken.process("job"));
        let waiting = taken.exec("until [ -e go ]; do sleep 0.1; done; cat f");
        let meddle = async {
            signal(&former.process, "CONT").await;
            wire.set(Weather::Fine);
            let late =
                former.post(&format!("{lease}/exec"), json!({"command": "echo late >> f"})).await;
            assert!(late.status >= 400, "{late:?}");
            let released = former.post(&format!("{lease}/release?wait=true"), json!({})).await;
            assert!(released.status >= 400, "{released:?}");
            until("it is back", async || former.post("/v1/gc", json!({})).await.status == 200)
                .await;
            taken.write("go", "").await.unwrap();
        };
        let (output, ()) = tokio::join!(waiting.into_future(), meddle);
        assert_eq!(output.unwrap().stdout_text(), "unsaved\n");
        assert_eq!(long.info().await.unwrap().state, holdover::ProcessState::Running);
        taken.release().await.unwrap();
        let status = holdover.status(&scope(how)).await.unwrap();
        assert_eq!((status.container, status.save_error), (Some(name), None));
    }
    assert!(former.terminate().await.success());
    two.close(holdover).await;
}

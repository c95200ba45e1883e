//! Pods that are deleted, evicted or restarted.

use holdover::{Holdover, Lease, Lifetime};
use serde_json::json;

use super::pod;
use crate::beside_engine;
use crate::support::kubernetes::{kubectl, kubectl_with};
use crate::support::*;

/// A lease with a line that has a receipt and one that has none, in each filesystem. And its pod.
pub async fn in_mid_lease(holdover: &Holdover, name: &str) -> (Lease, String) {
    turn(holdover, name, "echo saved | tee f > /etc/f").await;
    let lease = acquire(holdover, name).await;
    sh(&lease, "echo unsaved | tee -a f >> /etc/f").await;
    (lease, container_of(holdover, name).await)
}

pub async fn files(holdover: &Holdover, name: &str) -> String {
    turn(holdover, name, "echo $(cat f) / $(cat /etc/f)").await
}

#[tokio::test]
async fn a_pod_that_is_deleted_or_evicted_is_saved_first_unless_by_force() {
    let rig = Rig::new("").await;
    let holdover = rig.start().await;
    let graceful = async |how| {
        let (lease, name) = in_mid_lease(&holdover, how).await;
        let service =
            "trap 'echo stopped > /tmp/last; exit' TERM; touch /tmp/last; sleep 600 & wait";
        lease.start_process("service", service, Lifetime::Workspace).await.unwrap();
        until_exists(&lease, "/tmp/last").await;
        let _hold = lease.hold("flush").await.unwrap();
        let eviction =
            json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}});
        match how {
            "deleted" => kubectl(&format!("delete pod {name} --wait=false")).await,
            _ => {
                kubectl_with(
                    &format!("create --raw /api/v1/namespaces/default/pods/{name}/eviction -f -"),
                    &eviction.to_string(),
                )
                .await
            }
        };
        assert_eq!(lease.outcome().await.unwrap().abandoned_holds, ["flush"]);
        until("the pod has gone", async || !rig.containers().await.contains(&name)).await;
        assert_eq!(saved(&holdover, how, "latest", "/tmp/last").await, "stopped\n");
        assert_eq!(files(&holdover, how).await, "saved unsaved / saved unsaved");
        holdover.stop(&scope(how)).await.unwrap();
    };
    let forced = async {
        let (lease, name) = in_mid_lease(&holdover, "forced").await;
        kubectl(&format!("delete pod {name} --force --grace-period=0")).await;
        let error = lease.outcome().await.unwrap_err();
        assert!(
            error.code() == "sandbox_lost" && error.to_string().contains("its pod was deleted"),
            "{error}"
        );
        assert_eq!(files(&holdover, "forced").await, "saved / saved");
    };
    tokio::join!(graceful("deleted"), graceful("evicted"), forced);
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_deleted_pod_whose_save_fails_gets_no_lease_and_is_saved_once_the_store_is_back() {
    let rig = Rig::new("").await;
    let (holdover, store) = rig.start_with_faulty_store().await;
    let (lease, name) = in_mid_lease(&holdover, "a").await;
    store.fail(Op::Put);
    kubectl(&format!("delete pod {name} --wait=false")).await;
    assert_eq!(code(lease.outcome().await), "store_failed");
    assert_eq!(code(holdover.acquire(scope("a")).await), "engine_unavailable");
    store.heal();
    until("it is saved", async || numbers(&holdover, "a").await.len() == 2).await;
    assert_eq!(files(&holdover, "a").await, "saved unsaved / saved unsaved");
    assert_ne!(container_of(&holdover, "a").await, name);
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_container_that_is_killed_keeps_its_workspace_and_gets_its_root_from_the_head() {
    let rig = Rig::new("").await;
    let holdover = rig.start().await;
    let (lease, name) = in_mid_lease(&holdover, "a").await;
    let id = pod(&name).await["status"]["containerStatuses"][0]["containerID"].clone();
    let id = id.as_str().unwrap().trim_start_matches("containerd://");
    beside_engine(&format!("ctr -n k8s.io tasks kill -s KILL {id}")).await;
    assert_eq!(code(lease.outcome().await), "sandbox_lost");
    assert_eq!(files(&holdover, "a").await, "saved unsaved / saved");
    rig.close(holdover).await;
}

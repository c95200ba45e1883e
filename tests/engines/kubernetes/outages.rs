//! An API server that restarts, and a node that is out of reach. These run alone.

use holdover::{EventKind, Lifetime, Start};
use serde_json::json;

use super::disruption::{files, in_mid_lease};
use super::{kill, mend_cluster};
use crate::support::kubernetes::kubectl;
use crate::support::*;

#[tokio::test]
async fn a_lease_rides_out_a_restart_of_the_api_server() {
    let rig = Rig::new("engine_timeout = '2m'").await;
    let holdover = rig.start().await;
    let (lease, _) = in_mid_lease(&holdover, "a").await;
    lease.start_process("job", "sleep 600", Lifetime::Lease).await.unwrap();
    kill("apiserver").await;
    let (new, ()) = tokio::join!(acquire(&holdover, "b"), mend_cluster());
    assert_eq!(
        (new.start(), sh(&lease, "ps | grep -c '[s]leep 600'").await.as_str()),
        (Start::New, "1")
    );
    lease.release().await.unwrap();
    assert_eq!(saved(&holdover, "a", "latest", "/etc/f").await, "saved\nunsaved\n");
    drop(new);
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_pod_on_a_node_that_is_out_of_reach_is_stranded_and_later_rescued() {
    let rig = Rig::new("gc_interval = '2s'").await;
    let holdover = rig.start().await;
    let mut events = holdover.events();
    let (lease, name) = in_mid_lease(&holdover, "a").await;
    kill("kubelet").await;
    // What the control plane does after fifty seconds.
    let patch = json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}});
    kubectl(&format!("patch pod {name} --subresource status -p {patch}")).await;
    let error = lease.release().await.unwrap_err();
    assert!(error.code() == "sandbox_lost" && error.to_string().contains(&name), "{error}");

    mend_cluster().await;
    assert_eq!(files(&holdover, "a").await, "saved / saved");
    let side = next_event(&mut events, |kind| {
        if let EventKind::Rescued { snapshot } = kind { Some(snapshot) } else { None }
    });
    assert_eq!(saved(&holdover, "a", &side.await.to_string(), "/etc/f").await, "saved\nunsaved\n");
    rig.close(holdover).await;
}

//! Sandboxes as pods, on a cluster of one node in which nothing enforces NetworkPolicy.

mod chart;
mod disruption;
mod isolation;
mod outages;
mod pods;
mod replicas;

use serde_json::{Value, json};

use crate::support::kubernetes::{apply, kubectl};
use crate::support::*;

async fn pod(name: &str) -> Value {
    serde_json::from_str(&kubectl(&format!("get pod {name} -o json")).await).unwrap()
}

/// A new one, which goes with the cluster.
async fn namespace(labels: Value) -> String {
    let name = format!("test-{}", fastrand::u32(..));
    apply(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})).await;
    until("the namespace has its account", async || {
        !kubectl(&format!("get serviceaccounts -n {name} -o name")).await.is_empty()
    })
    .await;
    name
}

/// Ends one of the cluster's own programs.
async fn kill(program: &str) {
    let pid = std::fs::read_to_string(format!("{}/pids/{program}", crate::engine()[1])).unwrap();
    let pid = pid.split(' ').next().unwrap();
    run("sh", &[&"-c", &format!("kill -KILL {pid}")]).await;
    until("it has ended", async || !std::fs::exists(format!("/proc/{pid}/exe")).unwrap()).await;
}

/// Starts those that do not run.
async fn mend_cluster() {
    let [script, folder] = crate::engine();
    run(&script, &[&"up", &folder]).await;
}

/// A volume on the node's disk, which only this claim can have.
async fn volume_for(namespace: &str, claim: &str) {
    let (name, folder) = (format!("{namespace}-{claim}"), &crate::engine()[1]);
    run("install", &[&"-d", &"-m", &"777", &format!("{folder}/volumes/{name}")]).await;
    apply(
        json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": {
            "accessModes": ["ReadWriteOnce"],
            "capacity": {"storage": "100Gi"},
            "claimRef": {"namespace": namespace, "name": claim},
            "hostPath": {"path": format!("{folder}/volumes/{name}")},
        }}),
    )
    .await;
}

//! The Helm chart, installed as docs/kubernetes.md says.

use serde_json::{Value, json};

use super::{namespace, volume_for};
use crate::beside_engine;
use crate::support::kubernetes::{guest_image, kubectl};
use crate::support::*;

async fn helm(args: &str) -> std::process::Output {
    let mut command = tokio::process::Command::new("helm");
    command.args(args.split(' ')).current_dir(env!("CARGO_MANIFEST_DIR")).output().await.unwrap()
}

#[tokio::test]
async fn a_turn_runs_through_the_charts_service_and_outlives_its_replica() {
    let (home, sandboxes) = tokio::join!(
        namespace(json!({"pod-security.kubernetes.io/enforce": "restricted"})),
        namespace(json!({}))
    );
    volume_for(&home, "holdover").await;
    kubectl(&format!("create secret generic holdover-token -n {home} --from-literal=token=t"))
        .await;
    let values = format!(
        "holdover docker/chart -n {home} --set image={},token.secret=holdover-token,sandboxNamespace={sandboxes} --set-string config=sandbox.image='{BUSYBOX}'",
        guest_image().unwrap()
    );
    let installed = helm(&format!("install {values} --wait --timeout 100s")).await;
    assert!(
        installed.status.success(),
        "{installed:?} {}",
        kubectl(&format!("logs -n {home} deployment/holdover")).await
    );

    let address =
        kubectl(&format!("get service holdover -n {home} -o jsonpath={{.spec.clusterIP}}")).await;
    let turn = async || {
        let body = json!({"command": "echo turn >> notes; cat notes"});
        let curl =
            "curl -sS --retry 20 --retry-delay 1 --retry-connrefused -H 'Authorization: Bearer t'";
        let answer =
            beside_engine(&format!("{curl} -d '{body}' http://{address}:7878/v1/scopes/a/exec"))
                .await;
        serde_json::from_str::<Value>(&answer)
            .ok()
            .and_then(|turn| Some(turn["stdout"].as_str()?.to_owned()))
            .unwrap_or(answer)
    };
    assert_eq!(turn().await, "turn\n");
    kubectl(&format!("rollout restart -n {home} deployment/holdover")).await;
    kubectl(&format!("rollout status -n {home} deployment/holdover --timeout 100s")).await;
    assert_eq!(turn().await, "turn\nturn\n");

    let refused = helm(&format!("template {values} --set replicas=2")).await;
    assert!(String::from_utf8_lossy(&refused.stderr).contains("needs catalog.secret"));
    let cluster = format!(
        "upgrade {values} --set replicas=2,catalog.secret=db,store.url=s3://b,store.secret=s3 --dry-run=server"
    );
    assert!(helm(&cluster).await.status.success());
    assert!(helm(&format!("uninstall holdover -n {home} --wait")).await.status.success());
    until("no sandbox is left", async || {
        kubectl(&format!("get pods -n {sandboxes} -o name")).await.is_empty()
    })
    .await;
    assert_eq!(
        kubectl(&format!("get pvc -n {home} -o name")).await,
        "persistentvolumeclaim/holdover"
    );
}

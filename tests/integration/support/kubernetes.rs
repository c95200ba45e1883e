//! `kubectl`, which sees the cluster independently of the code under test.

use std::process::Stdio;

use serde_json::Value;
use tokio::io::AsyncWriteExt;

use super::{Rig, Wire};

/// Set if sandboxes are to be pods, as by `scripts/test-engines kubernetes`.
pub fn guest_image() -> Option<String> {
    std::env::var("TEST_GUEST_IMAGE").ok()
}

/// `args` are parted by spaces.
pub async fn kubectl(args: &str) -> String {
    kubectl_with(args, "").await
}

pub async fn kubectl_with(args: &str, input: &str) -> String {
    let mut command = tokio::process::Command::new("kubectl");
    command
        .args(args.split(' '))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).await.unwrap();
    let output = child.wait_with_output().await.unwrap();
    assert!(output.status.success(), "kubectl {args}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim().to_owned()
}

pub async fn apply(object: Value) {
    kubectl_with("apply -f -", &object.to_string()).await;
}

pub(super) async fn pods_of(store_id: &str) -> Vec<String> {
    let names = kubectl(&format!(
        "get pods -A -l holdover.store={store_id} -o jsonpath={{.items[*].metadata.name}}"
    ))
    .await;
    names.split_whitespace().map(String::from).collect()
}

/// It does not panic, since a test may be panicking already.
pub(super) fn remove_all_of(store_id: &str) {
    let delete =
        format!("delete pods -A -l holdover.store={store_id} --grace-period=1 --wait=false");
    drop(std::process::Command::new("kubectl").args(delete.split(' ')).output());
}

impl Rig {
    /// Routes the requests of this rig's programs to the API server through a wire.
    pub async fn on_a_wire(&self) -> Wire {
        let config = kubectl("config view --raw --minify -o json").await;
        let server = config.split("https://").nth(1).unwrap().split('"').next().unwrap();
        let wire = Wire::to(server).await;
        std::fs::write(self.path("kubeconfig"), config.replace(server, &wire.address)).unwrap();
        wire
    }
}

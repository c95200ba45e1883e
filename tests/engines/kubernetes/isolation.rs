//! What a pod can reach. The only other end is a pod of the test's own.

use holdover::{Holdover, Lease, Lifetime, Sandbox};
use serde_json::json;

use super::{namespace, pod};
use crate::beside_engine;
use crate::support::kubernetes::{apply, kubectl};
use crate::support::*;

const SERVE: &str = "echo hello > /tmp/index.html; exec httpd -f -p 8080 -h /tmp";

/// Gives its address.
async fn plain_server(name: &str) -> String {
    apply(json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": {
        "terminationGracePeriodSeconds": 0,
        "containers": [{"name": "server", "image": BUSYBOX, "imagePullPolicy": "Never", "command": ["sh", "-c", SERVE]}],
    }}))
    .await;
    kubectl(&format!("wait --for condition=Ready pod/{name} --timeout 100s")).await;
    pod(name).await["status"]["podIP"].as_str().unwrap().into()
}

async fn reaches(sandbox: &Sandbox, address: &str) -> bool {
    let output = sandbox.exec(format!("timeout 2 wget -qO- http://{address}:8080/")).await.unwrap();
    output.stdout_text() == "hello\n"
}

async fn open(holdover: &Holdover, name: &str) -> Lease {
    holdover.acquire(scope(name)).template("open").await.unwrap()
}

#[tokio::test]
async fn with_no_policy_enforced_a_pod_reaches_only_what_its_template_allows() {
    let rig =
        Rig::new("templates.open.network = 'open'\nsandbox.capabilities = ['NET_ADMIN']").await;
    let holdover = rig.start().await;
    let (server, closed, one, two) = tokio::join!(
        plain_server("neighbour"),
        acquire(&holdover, "closed"),
        open(&holdover, "one"),
        open(&holdover, "two")
    );
    until("an open sandbox reaches the server", async || reaches(&one, &server).await).await;
    sh(&closed, "ip link set eth0 up || true").await;
    assert!(!reaches(&closed, &server).await);

    two.start_process("server", SERVE, Lifetime::Lease).await.unwrap();
    let address = pod(&container_of(&holdover, "two").await).await["status"]["podIP"].clone();
    until("it reaches itself", async || reaches(&two, address.as_str().unwrap()).await).await;
    assert!(!reaches(&one, address.as_str().unwrap()).await);
    kubectl("delete pod neighbour").await;
    drop((closed, one, two));
    rig.close(holdover).await;
}

/// Rewrites a file through a mapping, which leaves its times alone from the second write on.
const MAPPER: &str = "
import ctypes, mmap, os, sys
if sys.argv[1] == 'hidden': ctypes.CDLL(None).prctl(4, 0)
file = open(sys.argv[1], 'w+b'); file.truncate(3); memory = mmap.mmap(file.fileno(), 3)
for line in sys.stdin: memory[:] = line.strip().encode()
";

#[tokio::test]
async fn without_net_admin_a_policy_must_be_proved_and_saves_stay_exact() {
    let name = namespace(json!({"pod-security.kubernetes.io/enforce": "baseline"})).await;
    let rig = Rig::on(
        DEBIAN,
        &format!(
            "kubernetes.namespace = '{name}'\nsandbox.user = 'agent'\nsandbox.service_grace = 0"
        ),
    )
    .await;
    let holdover = rig.start().await;
    let refusal = async || {
        let error = holdover.acquire(scope("a")).await.unwrap_err();
        assert_eq!(
            (error.code(), rig.containers().await),
            ("isolation_unavailable", vec![]),
            "{error}"
        );
        error.to_string()
    };
    assert!(refusal().await.contains("in spite of a NetworkPolicy"));

    // It stands in for a network plugin that enforces them, and spares the other test's port.
    let rule =
        "FORWARD -m physdev --physdev-is-bridged -p tcp ! --dport 8080 ! --sport 8080 -j DROP";
    beside_engine(&format!("iptables -I {rule}")).await;
    apply(json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "all-out", "namespace": name},
        "spec": {"podSelector": {}, "egress": [{}], "policyTypes": ["Egress"]}})).await;
    assert!(refusal().await.contains("\"all-out\" lets sandboxes' traffic through"));
    kubectl(&format!("delete networkpolicy all-out -n {name}")).await;
    let lease = acquire(&holdover, "a").await;
    beside_engine(&format!("iptables -D {rule}")).await;

    for file in ["shown", "hidden"] {
        let mapper = holdover::Command::argv(["python3", "-c", MAPPER, file]);
        lease.start_process(file, mapper, Lifetime::Lease).await.unwrap();
        // Many, since after any `sync` on the machine a write does change the times.
        for text in (100..112).map(|number| number.to_string()) {
            lease.process(file).write_stdin(format!("{text}\n")).await.unwrap();
            until("it is written", async || {
                lease.read(file).await.is_ok_and(|bytes| bytes == text.as_bytes())
            })
            .await;
            // Until the file is too old to be read again for its age alone.
            sh(&lease, &format!("until touch now && [ now -nt {file} ]; do :; done")).await;
            lease.checkpoint().await.unwrap();
            assert_eq!(saved(&holdover, "a", "latest", file).await, text);
        }
    }
    drop(lease);
    rig.close(holdover).await;
}

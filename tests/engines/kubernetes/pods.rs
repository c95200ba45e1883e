//! What a pod is made of, and why one does not start.

use holdover::{Holdover, Start};
use serde_json::json;

use super::{namespace, pod, volume_for};
use crate::support::docker::TestImage;
use crate::support::kubernetes::{apply, kubectl};
use crate::support::*;

#[tokio::test]
async fn a_pod_is_confined_as_a_container_is_and_shows_nothing_of_its_channel() {
    let rig = Rig::new("sandbox.env.KEY = 'template-secret'\nsandbox.pids = 64").await;
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    let name = container_of(&holdover, "a").await;
    let status = sh(&lease, "echo $KEY call-secret | tee /etc/f > f; grep -E '^(CapEff|Seccomp|NoNewPrivs):' /proc/self/status").await;
    assert_eq!(status, "CapEff:\t00000000000004fb\nNoNewPrivs:\t1\nSeccomp:\t2");
    let around = "env | grep -c KUBERNETES || true; ls /var/run/secrets /run/secrets 2>/dev/null || true; stat -c %a .; hostname -i";
    assert_eq!(sh(&lease, around).await, "0\n755\n127.0.0.1");
    assert_eq!(kubectl(&format!("logs {name} --all-containers")).await, "");
    assert!(!pod(&name).await.to_string().contains("-secret"));

    lease.start_process("bystander", "sleep 600", holdover::Lifetime::Workspace).await.unwrap();
    let many = lease.exec("for n in $(seq 100); do sleep 600 & done; wait").await.unwrap();
    assert_eq!(many.status.signal, Some(9));
    // The command's own end is reported while its children are still dying.
    let count = "ps | grep -c '[s]leep 600'";
    until("only the bystander is left", async || sh(&lease, count).await == "1").await;
    lease.process("bystander").stop().await.unwrap();

    let lease = cycle(&holdover, lease).await;
    assert_eq!(
        sh(&lease, "uniq /etc/f; uniq f").await,
        ["template-secret call-secret"; 2].join("\n")
    );
    drop(lease);
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_template_and_its_image_make_the_pod() {
    let image = TestImage::named();
    image.build("RUN mkdir -p /workspace/src /data; echo seed > /workspace/src/f; chown agent /data\nVOLUME /data\nENV MODE=image\nSTOPSIGNAL SIGQUIT\nUSER agent").await;
    let [script, folder] = crate::engine();
    run(
        "sh",
        &[
            &"-c",
            &format!(
                "docker save {} | {script} exec {folder} ctr -n k8s.io images import -",
                image.0
            ),
        ],
    )
    .await;
    apply(json!({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "usual"}, "handler": "runc"})).await;
    volume_for("default", "shared").await;
    apply(
        json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "shared"},
        "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}}),
    )
    .await;
    let settings = r#"
        [sandbox.pod.node_selector]
        "kubernetes.io/hostname" = "node"
    "#;
    let settings = format!(
        "sandbox.memory = '256MiB'\nsandbox.cpus = 1.5\nsandbox.runtime = 'usual'\nsandbox.pod.cpu_request = 0.1
        sandbox.pod.labels = {{ 'example.org/Team' = 'a' }}\nsandbox.pod.pull_secrets = ['registry']
        sandbox.pod.tolerations = [{{ key = 'agents', operator = 'Exists' }}]
        sandbox.pod.volume_claims = [{{ claim = 'shared', to = '/shared', writable = true }}]\n{settings}"
    );
    let rig = Rig::on(&image.0, &settings).await;
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    let pod = pod(&container_of(&holdover, "a").await).await;
    let (spec, limits) = (&pod["spec"], json!({"cpu": "1500m", "memory": "268435456"}));
    assert_eq!(
        spec["containers"][0]["resources"],
        json!({"limits": limits, "requests": {"cpu": "100m", "memory": "16777216"}})
    );
    let chosen = [
        &spec["runtimeClassName"],
        &spec["nodeSelector"]["kubernetes.io/hostname"],
        &spec["tolerations"][0]["key"],
        &spec["imagePullSecrets"][0]["name"],
        &pod["metadata"]["labels"]["example.org/Team"],
    ];
    assert_eq!(json!(chosen), json!(["usual", "node", "agents", "registry", "a"]));
    let text = "echo kept | tee /data/f /shared/f >> src/f; echo $MODE $HOME $(whoami)";
    assert_eq!(sh(&lease, text).await, "image /home/agent agent");

    let lease = cycle(&holdover, lease).await;
    assert_eq!(
        (lease.start(), sh(&lease, "cat src/f /data/f /shared/f").await.as_str()),
        (Start::Restored, "seed\nkept\nkept\nkept")
    );
    assert!(
        holdover
            .read_snapshot(&scope("a"), holdover::SnapshotRef::Latest, "/shared/f")
            .await
            .is_err()
    );

    kubectl(&format!("delete --wait=false pod {}", container_of(&holdover, "a").await)).await;
    lease.outcome().await.unwrap();
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_pod_that_cannot_run_gives_kubernetes_own_reason_and_leaves_nothing() {
    let full = namespace(json!({})).await;
    kubectl(&format!("create quota none -n {full} --hard=pods=0")).await;
    until("the quota counts", async || {
        kubectl(&format!("get quota none -n {full} -o jsonpath={{.status.used.pods}}")).await == "0"
    })
    .await;
    let strict = namespace(json!({"pod-security.kubernetes.io/enforce": "restricted"})).await;
    let cases = [
        (
            "sandbox.pod.node_selector.disk = 'none'".into(),
            "engine_unavailable",
            "didn't match Pod's node affinity/selector",
        ),
        (
            "sandbox.pod.volume_claims = [{ claim = 'absent', to = '/v' }]".into(),
            "engine_unavailable",
            "\"absent\" not found",
        ),
        ("sandbox.image = 'localhost:1/absent'".into(), "image_unavailable", "localhost:1/absent"),
        (
            "kubernetes.guest_image = 'localhost:1/guest'".into(),
            "image_unavailable",
            "localhost:1/guest",
        ),
        ("sandbox.runtime = 'absent'".into(), "engine_failed", "RuntimeClass \"absent\" not found"),
        (format!("kubernetes.namespace = '{full}'"), "engine_failed", "exceeded quota"),
        (format!("kubernetes.namespace = '{strict}'"), "engine_failed", "violates PodSecurity"),
    ];
    let check = async |(settings, code, reason): (String, &str, &str)| {
        let rig = Rig::new(&format!("kubernetes.schedule_timeout = '1s'\n{settings}")).await;
        let holdover = rig.start().await;
        let error = holdover.acquire(scope("a")).await.unwrap_err();
        assert!(
            error.code() == code && error.to_string().contains(reason),
            "{settings}: {error:?}"
        );
        rig.close(holdover).await;
    };
    futures_util::future::join_all(cases.map(check)).await;

    let rig = Rig::unopened(BUSYBOX, "kubernetes.namespace = 'absent'");
    let error = Holdover::start(rig.settings()).await.err().unwrap();
    assert!(error.to_string().contains("\"absent\" not found"), "{error}");
}

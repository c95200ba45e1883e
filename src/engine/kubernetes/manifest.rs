//! The pods that are made. Nothing in them comes from a caller, or from a template's `env`.

use holdover_guest::protocol::{
    Capabilities, FILL, GUEST_DIR, GUEST_PATH, NEW_WORKSPACE, POD_PIDS_VARIABLE, STATE_DIR, TRY,
    VERSION, WORKSPACE,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::cluster::Cluster;
use super::survey::Survey;
use crate::engine::{Blueprint, HOSTNAME, STORE_LABEL};
use crate::settings::{Network, Template};

/// The name of the container whose PID 1 is the guest.
pub const SANDBOX: &str = "sandbox";

/// On a pod whose container is to count as stopped, though the kubelet starts it again.
pub const STOPPED_ANNOTATION: &str = "holdover.stopped";

/// The id that the image must have on the pod's node, where only its name could be given.
pub const IMAGE_ANNOTATION: &str = "holdover.image";

/// By which a NetworkPolicy selects sandboxes: `open` or `none`.
pub const NETWORK_LABEL: &str = "holdover.network";

/// The seconds that a pod gets when Holdover removes it. With none, the kubelet might not be told.
pub const REMOVAL_GRACE: u32 = 1;

const DEFAULT_CPU_REQUEST: f64 = 0.05;

/// What a namespace lets a pod have, from the most to the least.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Profile {
    /// An init container with NET_ADMIN cuts the pod off.
    SelfIsolating,
    /// A NetworkPolicy does.
    UnderPolicy,
    /// The same, and without the capabilities that the `baseline` Pod Security Standard forbids.
    Baseline,
}

/// A sandbox with an allowlist has no network of its own either.
pub fn network_class(template: &Template) -> &'static str {
    if template.network == Network::Open { "open" } else { "none" }
}

fn mount(volume: &str, path: &str, is_writable: bool) -> Value {
    json!({"name": volume, "mountPath": path, "readOnly": !is_writable})
}

fn push(list: &mut Value, item: Value) {
    list.as_array_mut().into_iter().zip([item]).for_each(|(list, item)| list.push(item));
}

/// A container that runs as root, with the template's limits and only these capabilities.
fn container(name: &str, image: &str, template: &Template, capabilities: &[&str]) -> Value {
    let millis = |cpus: f64| format!("{}m", (cpus * 1000.0).round());
    let cpu =
        template.pod.cpu_request.unwrap_or(DEFAULT_CPU_REQUEST.min(template.cpus.unwrap_or(1.0)));
    let memory = template.pod.memory_request.unwrap_or(template.memory);
    let mut limits = json!({"memory": template.memory.to_string()});
    if let Some(cpus) = template.cpus {
        limits["cpu"] = millis(cpus).into();
    }
    json!({
        "name": name,
        "image": image,
        // No registry knows an image by its id.
        "imagePullPolicy": if image.starts_with("sha256:") { "Never" } else { "IfNotPresent" },
        "workingDir": "/",
        "resources": {"requests": {"memory": memory.to_string(), "cpu": millis(cpu)}, "limits": limits},
        "securityContext": {
            "runAsUser": 0,
            "runAsGroup": 0,
            "allowPrivilegeEscalation": false,
            "capabilities": {"drop": ["ALL"], "add": capabilities},
        },
        "volumeMounts": [mount("guest", GUEST_DIR, false)],
    })
}

impl Cluster {
    /// What sandboxes and helpers share, so that a helper is admitted and placed as a sandbox is.
    fn manifest(&self, name: &str, image: &str, template: &Template, profile: Profile) -> Value {
        let (options, class) = (&template.pod, network_class(template));
        let mut arguments = vec!["init-pod".to_owned(), format!("--protocol={VERSION}")];
        let isolates = profile == Profile::SelfIsolating;
        if isolates {
            arguments
                .push(format!("--isolate={}", if class == "open" { "inbound" } else { "all" }));
        }
        let guest_image = self.settings.guest_image.as_deref().unwrap_or_default();
        let mut init =
            container("init", guest_image, template, if isolates { &["NET_ADMIN"] } else { &[] });
        init["args"] = arguments.into();
        init["terminationMessagePolicy"] = "FallbackToLogsOnError".into();
        init["volumeMounts"] =
            json!([mount("guest", GUEST_DIR, true), mount("workspace", NEW_WORKSPACE, true)]);

        let mut capabilities = Capabilities::of_container(template.sudo, &template.capabilities);
        if profile == Profile::Baseline {
            let spared = Capabilities::named(&["NET_RAW", "SYS_PTRACE"]).0;
            capabilities.0 &= !spared | Capabilities::named(&template.capabilities).0;
        }
        let mut sandbox =
            container(SANDBOX, image, template, &Vec::from_iter(capabilities.names()));
        sandbox["securityContext"]["allowPrivilegeEscalation"] = template.sudo.into();

        let (mut labels, mut nodes) = (options.labels.clone(), options.node_selector.clone());
        labels.extend([
            (STORE_LABEL.into(), self.store_id.clone()),
            (NETWORK_LABEL.into(), class.into()),
        ]);
        let architecture = if holdover_guest::ARCH == "x86_64" { "amd64" } else { "arm64" };
        nodes.insert("kubernetes.io/os".into(), "linux".into());
        nodes.insert("kubernetes.io/arch".into(), architecture.into());
        let mut tolerations = json!(options.tolerations);
        // Otherwise a pod whose node is away for five minutes is deleted, with its unsaved work.
        for taint in ["node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"] {
            push(
                &mut tolerations,
                json!({"key": taint, "operator": "Exists", "effect": "NoExecute"}),
            );
        }
        // As under Docker. A runtime with a kernel of its own may refuse them.
        let sysctls = template.runtime.is_none().then(|| {
            json!([
                {"name": "net.ipv4.ip_unprivileged_port_start", "value": "0"},
                {"name": "net.ipv4.ping_group_range", "value": "0 2147483647"},
            ])
        });
        json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": name, "labels": labels, "annotations": {}},
            "spec": {
                "automountServiceAccountToken": false,
                "enableServiceLinks": false,
                "hostname": HOSTNAME,
                "runtimeClassName": template.runtime,
                "nodeSelector": nodes,
                "tolerations": tolerations,
                "imagePullSecrets": Vec::from_iter(options.pull_secrets.iter().map(|name| json!({"name": name}))),
                "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}, "sysctls": sysctls},
                "initContainers": [init],
                "containers": [sandbox],
                "volumes": [{"name": "guest", "emptyDir": {}}, {"name": "workspace", "emptyDir": {}}],
            },
        })
    }

    /// A pod that runs as the image's own user, waits to be reached, and ends by itself.
    pub fn helper_manifest(
        &self,
        name: &str,
        image: &str,
        template: &Template,
        profile: Profile,
    ) -> Value {
        let mut pod = self.manifest(name, image, template, profile);
        let spec = &mut pod["spec"];
        spec["restartPolicy"] = "Never".into();
        spec["terminationGracePeriodSeconds"] = 0.into();
        let helper = &mut spec["containers"][0];
        helper["command"] = json!([GUEST_PATH, TRY, "listen"]);
        helper["securityContext"]["runAsUser"] = Value::Null;
        helper["securityContext"]["runAsGroup"] = Value::Null;
        pod
    }

    pub fn sandbox_manifest(&self, blueprint: &Blueprint, survey: &Survey) -> Value {
        let Blueprint { name, template, scope, .. } = blueprint;
        let mut pod = self.manifest(name, &survey.source, template, survey.profile);
        let annotations = &mut pod["metadata"]["annotations"];
        if let Some(scope) = scope {
            *annotations =
                json!({"holdover.scope": scope.name(), "holdover.tenant": scope.tenant()});
        }
        if survey.image.reference.digest.is_none() {
            annotations[IMAGE_ANNOTATION] = survey.image.reference.id.as_str().into();
        }
        let spec = &mut pod["spec"];
        // With any other, the workspace is deleted when the container ends.
        spec["restartPolicy"] = "Always".into();
        spec["terminationGracePeriodSeconds"] = self.settings.grace_period.as_secs().into();
        spec["schedulingGates"] = json!([{"name": "holdover.created"}]);
        if survey.has_workspace {
            let capabilities = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID"];
            let mut fill = container("fill", &survey.source, template, &capabilities);
            fill["command"] = json!([GUEST_PATH, FILL]);
            fill["terminationMessagePolicy"] = "FallbackToLogsOnError".into();
            push(&mut fill["volumeMounts"], mount("workspace", NEW_WORKSPACE, true));
            push(&mut spec["initContainers"], fill);
        }
        let sandbox = &mut spec["containers"][0];
        sandbox["command"] = json!([GUEST_PATH]);
        sandbox["env"] = json!([{"name": POD_PIDS_VARIABLE, "value": template.pids.to_string()}]);
        push(&mut sandbox["volumeMounts"], mount("workspace", WORKSPACE, true));

        let mut add_volume = |name: &str, path: &str, is_writable, mut volume: Value| {
            volume["name"] = name.into();
            push(&mut spec["volumes"], volume);
            push(&mut spec["containers"][0]["volumeMounts"], mount(name, path, is_writable));
        };
        add_volume("state", STATE_DIR, true, json!({"emptyDir": {}}));
        let shared = json!({"emptyDir": {"medium": "Memory", "sizeLimit": template.shared_memory().to_string()}});
        add_volume("shared-memory", "/dev/shm", true, shared);
        for (number, claim) in template.pod.volume_claims.iter().enumerate() {
            let volume = json!({"persistentVolumeClaim": {"claimName": claim.claim}});
            add_volume(&format!("claim-{number}"), &claim.to, claim.writable, volume);
        }
        pod
    }
}

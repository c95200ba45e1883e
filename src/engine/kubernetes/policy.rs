//! Isolates pods with a NetworkPolicy, where they may not do that themselves.
//!
//! A cluster can accept a policy and not enforce it, and any other policy can undo it. So the others
//! are read, and one pod tries to reach another.

use holdover_guest::protocol::{HINDERED, TRY};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::api::{ListParams, ObjectMeta, PostParams};
use kube::core::{Selector, SelectorExt};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;

use super::cluster::{CONFLICT, Cluster, Connection, List, unless};
use super::manifest::{NETWORK_LABEL, Profile, network_class};
use super::pod::Pod;
use crate::model::{Error, Result};
use crate::settings::{Network, Template};

#[derive(Deserialize)]
struct Policy {
    metadata: ObjectMeta,
    spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    pod_selector: LabelSelector,
    policy_types: Vec<String>,
    ingress: Vec<IgnoredAny>,
    egress: Vec<IgnoredAny>,
}

fn policies(api: &Connection) -> kube::core::Request {
    api.objects("apis/networking.k8s.io/v1", "networkpolicies")
}

/// Those in which a template's pods are to have no traffic.
fn directions(template: &Template) -> &'static [&'static str] {
    if template.network == Network::Open { &["Ingress"] } else { &["Ingress", "Egress"] }
}

impl Cluster {
    /// `caller` is a helper of this template and profile.
    pub async fn prove_policy(
        &self,
        caller: &Pod,
        image: &str,
        template: &Template,
        profile: Profile,
    ) -> Result<()> {
        self.make_policy(template).await?;
        self.check_policies(caller, template).await?;
        let listener = &self.new_helper_name();
        let mut manifest = self.helper_manifest(listener, image, template, profile);
        if template.network != Network::Open {
            // Under no policy of its own, so that it is the caller's way out that is tried.
            manifest["metadata"]["labels"][NETWORK_LABEL] = "trial".into();
        }
        let trial = async {
            self.create(&manifest).await??;
            let address = &self.until_running(listener).await?.status.address;
            let reach = async |from| {
                self.run(from, &[TRY, "reach", address]).await.map(|(status, _)| status)
            };
            // The first shows that there is somebody to reach.
            Ok((reach(listener).await?, reach(caller.name()).await?))
        };
        let outcome = trial.await;
        match self.remove(listener).await.and(outcome)? {
            (0, HINDERED) => Ok(()),
            (0, 0) => Err(Error::IsolationUnavailable(
                "one pod reached another in spite of a NetworkPolicy".into(),
            )),
            statuses => Err(Error::Engine {
                doing: "trying the sandboxes' network",
                cause: format!("the trial ended with the statuses {statuses:?}").into(),
            }),
        }
    }

    /// All the namespace's stores share it, so it is never removed.
    async fn make_policy(&self, template: &Template) -> Result<()> {
        let class = network_class(template);
        let policy = json!({
            "apiVersion": "networking.k8s.io/v1",
            "kind": "NetworkPolicy",
            "metadata": {"name": format!("holdover-network-{class}")},
            "spec": {"podSelector": {"matchLabels": {NETWORK_LABEL: class}}, "policyTypes": directions(template)},
        });
        let create = |api: &Connection| {
            policies(api).create(&PostParams::default(), policy.to_string().into())
        };
        unless(CONFLICT, self.ask::<IgnoredAny>("making a NetworkPolicy", create).await?).map(drop)
    }

    /// The one that was made may have been changed since.
    async fn check_policies(&self, pod: &Pod, template: &Template) -> Result<()> {
        let list = |api: &Connection| policies(api).list(&ListParams::default());
        let mut applying = self.ask::<List<Policy>>("listing NetworkPolicies", list).await??.items;
        let labels = pod.metadata.labels.clone().unwrap_or_default();
        applying.retain(|policy| {
            Selector::try_from(policy.spec.pod_selector.clone())
                .ok()
                .is_none_or(|pods| pods.matches(&labels))
        });
        for direction in directions(template) {
            let rules = |spec: &Spec| {
                if *direction == "Ingress" { spec.ingress.len() } else { spec.egress.len() }
            };
            if let Some(policy) = applying.iter().find(|policy| rules(&policy.spec) > 0) {
                return Err(Error::IsolationUnavailable(format!(
                    "the NetworkPolicy {:?} lets sandboxes' traffic through, so it must leave out pods with the label {NETWORK_LABEL}",
                    policy.metadata.name.as_deref().unwrap_or_default()
                )));
            } else if !applying
                .iter()
                .flat_map(|policy| &policy.spec.policy_types)
                .any(|kind| kind == direction)
            {
                return Err(Error::IsolationUnavailable(format!(
                    "the NetworkPolicy holdover-network-{} does not cover {direction}, so it must be deleted",
                    network_class(template)
                )));
            }
        }
        Ok(())
    }
}

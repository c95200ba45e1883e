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
    ingress: Vec<IgnoredAny>,
    egress: Vec<IgnoredAny>,
}

fn policies(api: &Connection) -> kube::core::Request {
    api.objects("apis/networking.k8s.io/v1", "networkpolicies")
}

impl Cluster {
    /// `listener` is a helper of this template and profile.
    pub async fn prove_policy(
        &self,
        listener: &Pod,
        image: &str,
        template: &Template,
        profile: Profile,
    ) -> Result<()> {
        self.make_policy(template).await?;
        self.refuse_exceptions(listener, template).await?;
        let caller = &self.new_helper_name();
        let trial = async {
            self.create(&self.helper_manifest(caller, image, template, profile)).await??;
            self.until_running(caller).await?;
            let reach = async |from, address| {
                self.run(from, &[TRY, "reach", address]).await.map(|(status, _)| status)
            };
            // The second shows that there was somebody to reach.
            Ok((
                reach(caller, &listener.status.address).await?,
                reach(listener.name(), "127.0.0.1").await?,
            ))
        };
        let outcome = trial.await;
        match self.remove(caller).await.and(outcome)? {
            (HINDERED, 0) => Ok(()),
            (0, _) => Err(Error::IsolationUnavailable(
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
        let directions: &[_] =
            if template.network == Network::Open { &["Ingress"] } else { &["Ingress", "Egress"] };
        let policy = json!({
            "apiVersion": "networking.k8s.io/v1",
            "kind": "NetworkPolicy",
            "metadata": {"name": format!("holdover-network-{class}")},
            "spec": {"podSelector": {"matchLabels": {NETWORK_LABEL: class}}, "policyTypes": directions},
        });
        let create = |api: &Connection| {
            policies(api).create(&PostParams::default(), policy.to_string().into())
        };
        unless(CONFLICT, self.ask::<IgnoredAny>("making a NetworkPolicy", create).await?).map(drop)
    }

    async fn refuse_exceptions(&self, pod: &Pod, template: &Template) -> Result<()> {
        let list = |api: &Connection| policies(api).list(&ListParams::default());
        let all: List<Policy> = self.ask("listing NetworkPolicies", list).await??;
        let labels = pod.metadata.labels.clone().unwrap_or_default();
        for Policy { metadata, spec } in all.items {
            let allows = !spec.ingress.is_empty()
                || (!spec.egress.is_empty() && template.network != Network::Open);
            if allows
                && Selector::try_from(spec.pod_selector)
                    .ok()
                    .is_none_or(|pods| pods.matches(&labels))
            {
                return Err(Error::IsolationUnavailable(format!(
                    "the NetworkPolicy {:?} lets sandboxes' traffic through, so it must leave out pods with the label {NETWORK_LABEL}",
                    metadata.name.unwrap_or_default()
                )));
            }
        }
        Ok(())
    }
}

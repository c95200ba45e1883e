//! Keeps the replicas of a cluster on one store, and keeps a replica whose templates differ from
//! dropping what the others would keep.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use object_store::path::Path;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::model::{Error, Result};
use crate::scope::Core;
use crate::settings::{Coverage, ImageChange, Settings, Template};

/// The keys that say what collection drops.
const RETENTION: [&str; 4] = ["keep_snapshots", "keep_within", "keep_daily", "expire_after"];

/// A process writes its witness again this often. One that has ended leaves it, since a catalog that
/// goes back in time may take that process for live.
const WITNESS_RENEWAL: Duration = Duration::from_secs(600);

/// By template, the keys that must not depend on which replica has a scope.
type Terms = BTreeMap<String, BTreeMap<String, Value>>;

fn terms(settings: &Settings) -> Terms {
    let of = |template: &Template| {
        macro_rules! keys {
            ($($key:ident),*; $($hashed:ident),*) => {
                BTreeMap::from([
                    $((stringify!($key).to_owned(), json!(template.$key)),)*
                    $((stringify!($hashed).to_owned(), json!(blake3::hash(format!("{:?}", template.$hashed).as_bytes()).to_string())),)*
                ])
            };
        }
        keys!(
            image, user, runtime, network, sudo, capabilities, snapshot, exclude, on_image_change,
            max_snapshot_bytes, max_snapshot_entries, max_snapshot_depth, keep_snapshots,
            keep_within, keep_daily, expire_after;
            allow, seed_scope, setup
        )
    };
    settings.all_templates().map(|(name, template)| (name.to_owned(), of(template))).collect()
}

/// An object that only the processes with the same store can see.
fn witness(process: &str) -> Path {
    Path::from_iter(["replicas", process])
}

/// The templates of the cluster's other processes, each with its replica's name.
pub struct Peers(Vec<(String, Terms)>);

impl Peers {
    pub async fn read(core: &Core) -> Result<Self> {
        let members = core.catalog.other_members().await?.into_iter();
        let parse = |text: &str| {
            serde_json::from_str(text)
                .map_err(|error| Error::Catalog(format!("a replica's templates: {error}").into()))
        };
        members
            .map(|member| Ok((member.replica, parse(&member.templates)?)))
            .collect::<Result<_>>()
            .map(Self)
    }

    fn values<'a>(&'a self, template: &'a str, key: &'a str) -> impl Iterator<Item = &'a Value> {
        self.0.iter().filter_map(move |(_, terms)| terms.get(template)?.get(key))
    }

    /// For each replica that differs from `settings`, a sentence that names the keys.
    pub fn disagreements(&self, settings: &Settings) -> BTreeSet<String> {
        let ours = terms(settings);
        let describe = |(replica, theirs): &(String, Terms)| {
            let mut keys = Vec::new();
            for name in ours.keys().chain(theirs.keys()).collect::<BTreeSet<_>>() {
                let table = if name == crate::settings::DEFAULT_TEMPLATE {
                    "sandbox".into()
                } else {
                    format!("templates.{name}")
                };
                let (Some(ours), Some(theirs)) = (ours.get(name), theirs.get(name)) else {
                    keys.push(table);
                    continue;
                };
                let differing = ours
                    .iter()
                    .filter(|(key, ours)| theirs.get(*key).is_some_and(|theirs| theirs != *ours));
                keys.extend(differing.map(|(key, _)| format!("{table}.{key}")));
            }
            (!keys.is_empty()).then(|| {
                format!(
                    "the replica {replica:?} differs in {}; give every replica the same templates",
                    keys.join(", ")
                )
            })
        };
        self.0.iter().filter_map(describe).collect()
    }

    /// Whether every replica would drop the same snapshots and scopes of this template.
    pub fn agree_on_retention(&self, settings: &Settings, template: &str) -> bool {
        let Some(ours) = (!self.0.is_empty()).then(|| terms(settings).remove(template)).flatten()
        else {
            return true;
        };
        RETENTION
            .iter()
            .all(|key| self.values(template, key).all(|theirs| ours.get(*key) == Some(theirs)))
    }

    /// The template, changed so that it saves all that any replica's would.
    pub fn widen(&self, name: &str, template: &Template) -> Template {
        let mut widest = template.clone();
        if self.values(name, "snapshot").any(|theirs| *theirs == json!(Coverage::Filesystem)) {
            widest.snapshot = Coverage::Filesystem;
        }
        if self.values(name, "on_image_change").any(|theirs| *theirs == json!(ImageChange::Stay)) {
            widest.on_image_change = ImageChange::Stay;
        }
        for theirs in self.values(name, "exclude").filter_map(Value::as_array) {
            widest.exclude.retain(|path| theirs.contains(&json!(path)));
        }
        widest
    }
}

async fn renew(core: &Core) -> Result<()> {
    core.catalog.renew_member(&json!(terms(&core.settings)).to_string()).await?;
    core.catalog.remove_former_members().await
}

async fn renew_witness(core: &Core) -> Result<()> {
    core.store.put(&witness(core.catalog.process()), Default::default()).await
}

#[cfg(feature = "postgres")]
pub async fn forget_old_witnesses(core: &Core) -> Result<()> {
    core.store.delete_older(&"replicas".into(), 6 * WITNESS_RENEWAL).await
}

/// Tells the cluster of this process, and refuses a store that is only a copy of the others'.
pub async fn join(core: &Core) -> Result<()> {
    renew_witness(core).await?;
    renew(core).await?;
    for member in core.catalog.other_members().await?.iter().filter(|member| member.is_live) {
        if !core.store.has(&witness(&member.process)).await? {
            return Err(Error::Settings(format!(
                "the snapshot store is not the one that the replica {:?} uses; give every replica the same `store_url`",
                member.replica
            ).into()));
        }
    }
    Ok(())
}

/// Stays a member, and logs each disagreement as it appears.
pub async fn watch(core: Arc<Core>) {
    let (mut logged, mut witnessed) = (BTreeSet::new(), Instant::now());
    loop {
        if witnessed.elapsed() >= WITNESS_RENEWAL && renew_witness(&core).await.is_ok() {
            witnessed = Instant::now();
        }
        match async { renew(&core).await.and(Peers::read(&core).await) }.await {
            Ok(peers) => {
                let found = peers.disagreements(&core.settings);
                found.difference(&logged).for_each(|new| {
                    tracing::warn!("{new}; until then nothing is dropped that either would keep")
                });
                logged = found;
            }
            Err(error) => {
                tracing::debug!(%error, "could not compare templates with the other replicas")
            }
        }
        tokio::time::sleep(core.settings.ownership_ttl / 2).await;
    }
}

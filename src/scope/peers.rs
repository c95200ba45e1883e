//! Compares this replica's templates with the others', so that none drops what another would keep.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::model::{Error, Result};
use crate::scope::Core;
use crate::settings::{Coverage, ImageChange, Settings, Template};

/// The keys that say what collection drops.
const RETENTION: [&str; 4] = ["keep_snapshots", "keep_within", "keep_daily", "expire_after"];

/// By template, the keys that must not depend on which replica has a scope.
type Terms = BTreeMap<String, BTreeMap<String, Value>>;

pub fn terms(settings: &Settings) -> Terms {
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

//! Prometheus metrics. No label holds a scope's name.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::model::{Error, Result};

type Labelled<const N: usize> = Family<[(&'static str, String); N], Counter>;

/// Declares [`Metrics`] from rows of a field, its first value, its name and its help text.
macro_rules! metrics {
    ($($field:ident: $type:ty = $new:expr, $name:literal, $help:literal;)*) => {
        pub struct Metrics {
            $(pub $field: $type,)*
        }

        impl Metrics {
            pub fn new() -> Self {
                Self { $($field: $new,)* }
            }

            pub fn register(&self, registry: &mut Registry) {
                let registry = registry.sub_registry_with_prefix("holdover");
                $(registry.register($name, $help, self.$field.clone());)*
            }
        }
    };
}

metrics! {
    queue_wait: Histogram = seconds(), "queue_wait_seconds",
        "How long acquires waited for their turn";
    deferral: Histogram = seconds(), "deferral_seconds",
        "How long holds kept a sandbox after its release";
    save: Histogram = seconds(), "save_seconds", "How long stopping and saving took";
    saved_bytes: Counter = Counter::default(), "saved_bytes", "Bytes that saves added to the store";
    scans: Labelled<1> = Family::default(), "scans",
        "Saves, by whether the guest walked the workspace or followed its journal";
    missed_changes: Counter = Counter::default(), "missed_changes",
        "Changes that a walk found, and the journal had not";
    forced_releases: Counter = Counter::default(), "forced_releases",
        "Releases that cut off holds or calls";
    unfinished_holds: Counter = Counter::default(), "unfinished_holds",
        "Holds that were dropped, or whose task failed, before they were done";
    leases_started: Labelled<1> = Family::default(), "leases_started",
        "Leases, by how their sandbox came to be";
    leases_ended: Labelled<1> = Family::default(), "leases_ended", "Leases, by why they ended";
    sandboxes_ended: Labelled<1> = Family::default(), "sandboxes_ended",
        "Sandboxes, by why they ended";
    failures: Labelled<2> = Family::default(), "failures", "Failures, by stage and error code";
    sandboxes: Gauge = Gauge::default(), "sandboxes", "Live sandboxes";
    unsaved: Gauge = Gauge::default(), "unsaved_scopes", "Scopes whose last save failed";
    waiting: Gauge = Gauge::default(), "waiting", "Callers in queues";
    parked: Gauge = Gauge::default(), "parked_containers", "Stopped containers that are kept as a cache";
    pooled: Gauge = Gauge::default(), "pooled_containers", "Containers that are ready for a scope";
}

fn seconds() -> Histogram {
    Histogram::new(exponential_buckets(0.001, 2.0, 18))
}

impl Metrics {
    pub fn failed(&self, stage: &str, error: &Error) {
        self.failed_as(stage, error.code());
    }

    pub fn failed_as(&self, stage: &str, code: &str) {
        self.failures
            .get_or_create(&[("stage", stage.to_owned()), ("code", code.to_owned())])
            .inc();
    }

    pub fn scanned(&self, walked: bool) {
        let by = if walked { "walk" } else { "journal" };
        self.scans.get_or_create(&[("by", by.to_owned())]).inc();
    }

    pub fn encode(&self) -> Result<String> {
        let (mut text, mut registry) = (String::new(), Registry::default());
        self.register(&mut registry);
        prometheus_client::encoding::text::encode(&mut text, &registry)
            .map_err(|error| Error::Internal(error.to_string()))?;
        Ok(text)
    }
}

//! Prometheus metrics. No label holds a scope's name.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::model::{Error, Result};

type Labelled<const N: usize> = Family<[(&'static str, String); N], Counter>;

pub struct Metrics {
    registry: Registry,
    pub queue_wait: Histogram,
    pub deferral: Histogram,
    pub save: Histogram,
    pub saved_bytes: Counter,
    pub forced_releases: Counter,
    pub unfinished_holds: Counter,
    pub leases_started: Labelled<1>,
    pub leases_ended: Labelled<1>,
    pub sandboxes_ended: Labelled<1>,
    failures: Labelled<2>,
    pub sandboxes: Gauge,
    pub unsaved: Gauge,
    pub waiting: Gauge,
    pub pooled: Gauge,
}

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::with_prefix("holdover");
        macro_rules! register {
            ($name:literal, $help:literal, $metric:expr) => {{
                let metric = $metric;
                registry.register($name, $help, Clone::clone(&metric));
                metric
            }};
        }
        let seconds = || Histogram::new(exponential_buckets(0.001, 2.0, 18));
        Self {
            queue_wait: register!(
                "queue_wait_seconds",
                "How long acquires waited for their turn",
                seconds()
            ),
            deferral: register!(
                "deferral_seconds",
                "How long holds kept a sandbox after its release",
                seconds()
            ),
            save: register!("save_seconds", "How long stopping and saving took", seconds()),
            saved_bytes: register!(
                "saved_bytes",
                "Bytes that saves added to the store",
                <Counter>::default()
            ),
            forced_releases: register!(
                "forced_releases",
                "Releases that cut off holds or calls",
                <Counter>::default()
            ),
            unfinished_holds: register!(
                "unfinished_holds",
                "Holds that were dropped, or whose task failed, before they were done",
                <Counter>::default()
            ),
            leases_started: register!(
                "leases_started",
                "Leases, by how their sandbox came to be",
                Labelled::default()
            ),
            leases_ended: register!(
                "leases_ended",
                "Leases, by why they ended",
                Labelled::default()
            ),
            sandboxes_ended: register!(
                "sandboxes_ended",
                "Sandboxes, by why they ended",
                Labelled::default()
            ),
            failures: register!(
                "failures",
                "Failures, by stage and error code",
                Labelled::default()
            ),
            sandboxes: register!("sandboxes", "Live sandboxes", <Gauge>::default()),
            unsaved: register!(
                "unsaved_scopes",
                "Scopes whose last save failed",
                <Gauge>::default()
            ),
            waiting: register!("waiting", "Callers in queues", <Gauge>::default()),
            pooled: register!(
                "pooled_containers",
                "Containers that are ready for a scope",
                <Gauge>::default()
            ),
            registry,
        }
    }

    pub fn failed(&self, stage: &str, error: &Error) {
        self.failures
            .get_or_create(&[("stage", stage.to_owned()), ("code", error.code().to_owned())])
            .inc();
    }

    pub fn encode(&self) -> Result<String> {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry)
            .map_err(|error| Error::Internal(error.to_string()))?;
        Ok(text)
    }
}

//! Plumbing for the layers below: threads, the data directory, TLS, metrics and event delivery.

pub mod data_dir;
pub mod environment;
pub mod events;
#[cfg(any(test, feature = "testing"))]
pub mod faults;
pub mod in_use;
pub mod metrics;
pub mod reserve;
pub mod runtime;
pub mod tenure;
#[cfg(test)]
pub mod testing;
#[cfg(any(
    feature = "s3",
    feature = "tls",
    feature = "kubernetes",
    feature = "otlp",
    feature = "credentials"
))]
pub mod tls;
pub mod trace;

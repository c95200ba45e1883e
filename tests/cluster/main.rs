//! Several replicas on a real PostgreSQL and a real S3 server. scripts/test-cluster runs these.

mod chaos;
mod failover;
mod fencing;
mod outside;
mod released;
mod routing;
mod services;
mod storage;
#[path = "../integration/support/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the other tests use the rest")]
mod support;
mod truth;

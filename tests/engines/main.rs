//! Tests that break an engine of their own. scripts/test-engines runs each module on its engine.

mod docker_gvisor;
mod docker_overlay2;
#[path = "../integration/support/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the other tests use the rest")]
mod support;

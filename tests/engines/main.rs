//! Tests that need one particular engine, or that break theirs. scripts/test-engines runs each
//! module on the engines that it applies to.

mod containerd;
mod docker;
mod gvisor;
mod kubernetes;
mod own_disk;
mod podman;
mod registry;
mod rootless;
#[path = "../cluster/services.rs"]
#[allow(dead_code, reason = "the cluster's tests use the rest")]
mod services;
#[path = "../integration/support/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the other tests use the rest")]
mod support;

/// The engine's script, and its folder.
fn engine() -> [String; 2] {
    ["TEST_ENGINE", "TEST_ENGINE_DIR"]
        .map(|name| std::env::var(name).expect("run this through scripts/test-engines"))
}

/// Runs shell text in the engine's own namespaces.
async fn beside_engine(text: &str) -> String {
    let [script, folder] = engine();
    let host = std::env::var("DOCKER_HOST").unwrap_or_default();
    let text = format!("export DOCKER_HOST={host}; {text}");
    support::run(&script, &[&"exec", &folder, &"sh", &"-ec", &text]).await
}

async fn sync_engine() {
    support::run("sync", &[&"-f", &format!("{}/data", engine()[1])]).await;
}

/// Cuts the engine's power, and starts it again.
async fn cut_power(lose_journal: bool) {
    let ([script, folder], journal) =
        (engine(), format!("LOSE_JOURNAL={}", u8::from(lose_journal)));
    for action in ["cut", "up"] {
        support::run("env", &[&journal, &script, &action, &folder]).await;
    }
}

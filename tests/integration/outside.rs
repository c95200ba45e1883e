//! Registries, and an engine behind TLS.

pub mod origin;
mod registry;
#[allow(dead_code, reason = "the tests of a cluster use the rest")]
pub mod tls;

use std::fs;
use std::os::unix::fs::PermissionsExt;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};
use tokio::process::Command;

use crate::support::*;
use registry::{Pull, Registry};
use tls::{Authority, Backend, Clients, TlsProxy};

const DEFAULT_IMAGE: &str = "debian:stable-slim";
const RATE_LIMIT: Pull = Pull::Fails(500, "toomanyrequests: You have reached your pull rate limit");
const NO_ROUTE: Pull = Pull::Fails(500, r#"Get "https://r.test/v2/": dial tcp: no such host"#);
const NO_LOGIN: Pull = Pull::Fails(500, "unauthorized: authentication required");

/// A turn that sees none of the user's own Docker settings.
fn run(rig: &Rig, scope: &str) -> Command {
    let mut command = rig.command(&["run", scope, "--", "true"]);
    for name in ["HOST", "CONTEXT", "TLS", "TLS_VERIFY", "CERT_PATH"] {
        command.env_remove(format!("DOCKER_{name}"));
    }
    command.env("DOCKER_CONFIG", rig.path("docker"));
    command
}

/// Whether it succeeded, and what it said.
async fn outcome(command: &mut Command) -> (bool, String) {
    let output = command.output().await.unwrap();
    (output.status.success(), String::from_utf8_lossy(&output.stderr).into_owned())
}

async fn on_the_default_image() -> (Rig, Registry) {
    let mut rig = Rig::new("").await;
    let registry = Registry::in_front_of(&mut rig);
    let settings = fs::read_to_string(rig.path("holdover.toml")).unwrap();
    fs::write(rig.path("holdover.toml"), settings.replace("sandbox.image", "# ")).unwrap();
    (rig, registry)
}

// A failed case cleans up by blocking, which must not stop the others' proxies.
#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_registry_that_answers_never_leads_to_the_starter_image() {
    let check = async |script: &[Pull], cause: &str, attempts: usize| {
        let (rig, registry) = on_the_default_image().await;
        registry.expect(DEFAULT_IMAGE, script);
        let (succeeded, said) = outcome(&mut run(&rig, "a")).await;
        assert!(!succeeded && said.contains(cause) && !said.contains("starter"), "{said}");
        assert_eq!(registry.pulls().len(), attempts, "{said}");
        rig.assert_nothing_left().await;
    };
    tokio::join!(
        check(&[RATE_LIMIT], "toomanyrequests", 4),
        check(&[Pull::Fails(429, "slow down")], "try again later", 4),
        check(&[Pull::Fails(500, "received unexpected HTTP status: 503")], "503", 4),
        check(&[Pull::Breaks("dial tcp: connection refused")], "connection refused", 4),
        check(&[RATE_LIMIT, NO_ROUTE], "no such host", 4),
        check(&[NO_LOGIN], "docker login", 1),
    );
}

#[tokio::test]
async fn a_pull_outlasts_a_passing_failure() {
    let (rig, registry) = on_the_default_image().await;
    for (scope, script) in [
        ("a", &[RATE_LIMIT, Pull::Breaks("unexpected EOF"), Pull::Succeeds][..]),
        ("b", &[NO_ROUTE, Pull::Succeeds]),
    ] {
        registry.expect(DEFAULT_IMAGE, script);
        let (succeeded, said) = outcome(&mut run(&rig, scope)).await;
        assert!(succeeded && !said.contains("starter"), "{said}");
        assert_eq!(registry.pulls().len(), script.len());
    }
}

const HELPER: &str = r#"#!/bin/sh
registry=$(cat)
echo hunter2 >&2
case $1:$registry in
get:token.test) echo '{"Username": "<token>", "Secret": "hunter2"}' ;;
get:none.test) echo 'credentials not found in native keychain'; exit 1 ;;
get:broken.test) echo hunter2; exit 1 ;;
get:*) echo "{\"Username\": \"for $registry\", \"Secret\": \"hunter2\"}" ;;
esac
"#;

/// A turn on this image with this `config.json`, which must keep its secret out of the fullest log.
async fn run_logged_in(rig: &Rig, image: &str, config: &Value) -> (bool, String) {
    let helper = rig.path("docker/docker-credential-test");
    if !helper.exists() {
        fs::create_dir(rig.path("docker")).unwrap();
        fs::write(&helper, HELPER).unwrap();
        fs::set_permissions(&helper, fs::Permissions::from_mode(0o755)).unwrap();
    }
    fs::write(rig.path("docker/config.json"), config.to_string()).unwrap();
    let path = format!("{}:{}", rig.path("docker").display(), std::env::var("PATH").unwrap());
    let mut command = run(rig, "a");
    command.env("HOLDOVER_SANDBOX__IMAGE", image).env("PATH", path).env("HOLDOVER_LOG", "trace");
    let (succeeded, said) = outcome(&mut command).await;
    // Anything in base64 that holds JSON begins with the last.
    for secret in ["hunter2", &STANDARD.encode("me:hunter2:?"), "eyJ"] {
        assert!(!said.contains(secret), "{said}");
    }
    (succeeded, said)
}

#[tokio::test]
async fn a_pull_has_the_credentials_of_docker_login_for_its_registry_alone() {
    let mut rig = Rig::new("").await;
    let registry = Registry::in_front_of(&mut rig);
    let (hub, entry) =
        ("https://index.docker.io/v1/", json!({"auth": STANDARD.encode("me:hunter2:?")}));
    let file = json!({"auths": {hub: entry, "https://r.test:5000/v2/": entry, "empty.test": {}}});
    let store = json!({"auths": {"r.test": entry}, "credsStore": "test"});
    let helpers = json!({"credsStore": "absent", "credHelpers": {"r.test": "test"}});
    let cases = [
        (&file, "team/app", json!(["me", "hunter2:?", null, hub])),
        (&file, "r.test:5000/team/app:1", json!(["me", "hunter2:?", null, "r.test:5000"])),
        (&file, "r.test/app", Value::Null),
        (&file, "empty.test/app", Value::Null),
        (&store, "app:1.0", json!([format!("for {hub}"), "hunter2", null, hub])),
        (&store, "token.test/app", json!([null, null, "hunter2", "token.test"])),
        (&store, "none.test/app", Value::Null),
        (&helpers, "r.test/app", json!(["for r.test", "hunter2", null, "r.test"])),
    ];
    for (config, image, expected) in cases {
        registry.expect(image, &[NO_LOGIN]);
        let (succeeded, said) = run_logged_in(&rig, image, config).await;
        assert!(
            !succeeded && said.contains("docker login") && !said.contains("no credentials"),
            "{said}"
        );
        let login = &registry.pulls()[0];
        let fields = ["username", "password", "identitytoken", "serveraddress"];
        let sent = (!login.is_null()).then(|| fields.map(|field| &login[field]));
        assert_eq!(json!(sent), expected, "{image}");
    }
}

#[tokio::test]
async fn unusable_credentials_are_named_and_do_not_stop_a_public_pull() {
    let mut rig = Rig::new("").await;
    let (registry, image) = (Registry::in_front_of(&mut rig), "broken.test/app");
    for (config, cause) in [
        (json!({"credsStore": "test"}), "\"docker-credential-test\" failed"),
        (json!({"credsStore": "absent"}), "cannot run \"docker-credential-absent\""),
        (json!({"auths": "hunter2"}), "config.json\" is malformed"),
    ] {
        registry.expect(image, &[NO_LOGIN]);
        let (succeeded, said) = run_logged_in(&rig, image, &config).await;
        assert!(
            !succeeded
                && said.lines().any(|line| line.contains("cannot pull") && line.contains(cause)),
            "{said}"
        );
    }
    registry.expect(image, &[NO_LOGIN, Pull::Succeeds]);
    let outdated = json!({"auths": {"broken.test": {"username": "me", "password": "hunter2"}}});
    let (succeeded, said) = run_logged_in(&rig, image, &outdated).await;
    assert!(succeeded && said.contains("refused the credentials"), "{said}");
    assert_eq!(registry.pulls().iter().map(Value::is_null).collect::<Vec<_>>(), [false, true]);
}

async fn engine_behind_tls(authority: &Authority, name: &str) -> TlsProxy {
    TlsProxy::start(authority.server(name, Clients::Certified), Backend::Socket(docker::socket()))
        .await
}

#[tokio::test]
async fn an_engine_behind_tls_is_verified_and_shown_the_clients_certificate() {
    let (rig, ours, theirs) = (Rig::new("").await, Authority::new(), Authority::new());
    let through = |engine: &TlsProxy, switch: &str| {
        let mut command = run(&rig, "a");
        command.env("DOCKER_HOST", format!("tcp://{}", engine.address)).env(switch, "1");
        command.env("DOCKER_CERT_PATH", ours.path("")).env("SSL_CERT_FILE", theirs.root());
        command
    };
    let engine = engine_behind_tls(&ours, "IP:127.0.0.1").await;
    for switch in ["DOCKER_TLS_VERIFY", "DOCKER_TLS"] {
        assert_eq!(outcome(&mut through(&engine, switch)).await, (true, String::new()));
    }
    for (authority, name) in [(&theirs, "IP:127.0.0.1"), (&ours, "DNS:other.test")] {
        let engine = engine_behind_tls(authority, name).await;
        let (succeeded, said) = outcome(&mut through(&engine, "DOCKER_TLS_VERIFY")).await;
        assert!(
            !succeeded && said.contains("invalid peer certificate") && said.contains("ca.pem"),
            "{said}"
        );
        assert!(!engine.take_reached());
    }
    fs::remove_file(ours.path("key.pem")).unwrap();
    let (succeeded, said) = outcome(&mut through(&engine, "DOCKER_TLS_VERIFY")).await;
    assert!(!succeeded && said.contains("key.pem"), "{said}");
    rig.assert_nothing_left().await;
}

#[tokio::test]
async fn a_docker_context_brings_its_certificates() {
    let (rig, authority) = (Rig::new("").await, Authority::new());
    let engine = engine_behind_tls(&authority, "IP:127.0.0.1").await;
    let files =
        ["ca", "cert", "key"].map(|name| format!("{name}={}.pem", authority.path(name).display()));
    let endpoint = format!("host=tcp://{},{}", engine.address, files.join(","));
    let config = rig.path("docker").display().to_string();
    docker(&["--config", &config, "context", "create", "remote", "--docker", &endpoint]).await;
    assert_eq!(
        outcome(run(&rig, "a").env("DOCKER_CONTEXT", "remote")).await,
        (true, String::new())
    );
    assert!(engine.take_reached());
}

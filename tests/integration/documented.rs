//! The examples in the docs, the settings files, and the Dockerfile, run as they are written.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::support::docker::{TestImage, docker_with};
use crate::support::*;

fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn blocks(page: &Path, language: &str) -> Vec<String> {
    let text = std::fs::read_to_string(page).unwrap();
    let starts =
        text.split(&format!("```{language}\n")).skip(1).map(str::to_owned).collect::<Vec<_>>();
    starts.iter().map(|rest| rest.split("```").next().unwrap().to_owned()).collect()
}

#[tokio::test]
async fn the_curl_walk_through_and_the_python_client_work() {
    let rig = Rig::new("").await;
    let server = Server::start(&rig).await;
    let (url, token) =
        (format!("HOLDOVER_URL={}", server.url), format!("HOLDOVER_TOKEN={}", server.token));
    // The image has curl, jq and Python, which the host may lack.
    let run = async |argv: &[&str], input: &[u8]| {
        let args =
            [&["run", "--rm", "-i", "--network=host", "-e", &url, "-e", &token, DEBIAN], argv]
                .concat();
        String::from_utf8(docker_with(&args, input).await).unwrap()
    };
    let said = run(
        &["bash", "-eo", "pipefail", "-c", &blocks(&source("docs/http.md"), "sh").concat()],
        b"",
    )
    .await;
    assert!(
        said.contains(r#""stdout":"5\n""#)
            && said.contains("event: exit")
            && said.ends_with("{\"said\": \"hello\"}\n"),
        "{said}"
    );
    let client = std::fs::read(source("examples/client.py")).unwrap();
    assert_eq!(run(&["python3", "-"], &client).await, "nothing yet\n");
    assert_eq!(run(&["python3", "-"], &client).await, "Bob prefers tabs.\n");
    server.stop(&rig).await;
}

#[tokio::test]
async fn the_command_line_examples_work() {
    let rig = Rig::new("").await;
    let binaries = Path::new(env!("CARGO_BIN_EXE_holdover")).parent().unwrap();
    let path = format!("{}:{}", binaries.display(), std::env::var("PATH").unwrap());
    for (page, expected) in [("docs/cli.md", "hello\nworld\n"), ("docs/history.md", "\none\ntwo\n")]
    {
        let output = rig
            .program("sh")
            .args(["-ec", &blocks(&source(page), "sh").concat()])
            .env("PATH", &path)
            .output()
            .await
            .unwrap();
        let (stdout, stderr) =
            (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
        assert!(output.status.success() && stdout.contains(expected), "{page}: {stdout}{stderr}");
    }
    rig.assert_nothing_left().await;
}

#[test]
fn every_example_of_settings_is_valid() {
    let files =
        |folder| std::fs::read_dir(source(folder)).unwrap().map(|entry| entry.unwrap().path());
    let pages = files("docs").filter(|file| file.extension() == Some("md".as_ref()));
    let pages = pages.flat_map(|page| blocks(&page, "toml"));
    let examples: Vec<String> =
        pages.chain(files("config").map(|file| std::fs::read_to_string(file).unwrap())).collect();
    assert!(examples.len() >= 6);
    for example in examples {
        let settings = holdover::Settings::from_toml(
            &example.replace("token = \"\"", "token = \"from-the-environment\""),
        );
        settings
            .and_then(|settings| settings.validate())
            .unwrap_or_else(|error| panic!("{error}: {example}"));
    }
}

#[tokio::test]
async fn the_server_works_from_inside_a_container() {
    let (builder, image, rig) = (TestImage::named(), TestImage::named(), Rig::new("").await);
    // With no registry there is no Rust image, so a stand-in "compiles" the binary under test.
    let cargo = "printf '#!/bin/sh\\nmkdir -p /installed/bin; mv holdover /installed/bin' > /bin/cargo; chmod +x /bin/cargo";
    builder
        .build(&format!(
            "RUN {cargo}; mkdir -p /etc/ssl/certs; touch /etc/ssl/certs/ca-certificates.crt"
        ))
        .await;
    let context = tempfile::tempdir().unwrap();
    std::fs::copy(env!("CARGO_BIN_EXE_holdover"), context.path().join("holdover")).unwrap();
    let (dockerfile, stage) = (source("docker/Dockerfile"), TestImage::named());
    let (from, on) = (format!("BUILDER={}", builder.0), format!("RUNTIME={DEBIAN}"));
    let build = [
        "build",
        "-q",
        "--force-rm",
        "--network=none",
        "-f",
        dockerfile.to_str().unwrap(),
        "--build-arg",
        &from,
        "--build-arg",
        &on,
        context.path().to_str().unwrap(),
    ];
    docker(&[&build[..], &["--target", "build", "-t", &stage.0]].concat()).await;
    docker(&[&build[..], &["-t", &image.0]].concat()).await;

    let socket = format!("{}:/var/run/docker.sock", crate::support::docker::socket().display());
    let data = format!("{}:/var/lib/holdover", rig.path("data").display());
    let (sandbox, name) = (
        format!("HOLDOVER_SANDBOX__IMAGE={BUSYBOX}"),
        format!("holdover-test-server-{}", rig.store_id),
    );
    let mut run = rig.program("docker");
    run.args([
        "run",
        "--rm",
        "--name",
        &name,
        "-e",
        "HOLDOVER_SANDBOX__PARK_TIMEOUT=0",
        "-p",
        "127.0.0.1::7878",
        "-v",
        &socket,
        "-v",
        &data,
        "-e",
        &sandbox,
        "-e",
        "HOLDOVER_TOKEN=t",
        &image.0,
    ]);
    let _removed_on_failure = crate::own_container::Own(name.clone());
    let mut server = Server::spawn(run).await;
    (server.url, server.token) =
        (format!("http://{}", docker(&["port", &name, "7878"]).await), "t".into());
    server.sh("/v1/scopes/a", "echo inside > f").await;
    server.post("/v1/scopes/a/stop", json!({})).await.expect(204);
    assert_eq!(docker(&["exec", &name, "holdover", "run", "a", "--", "cat", "f"]).await, "inside");
    server.stop(&rig).await;
    // Root owns what it wrote, which the test may not be able to remove.
    docker(&[
        "run",
        "--rm",
        "--network=none",
        "-v",
        &data,
        BUSYBOX,
        "sh",
        "-c",
        "rm -rf /var/lib/holdover/*",
    ])
    .await;
}

/// The parts of an OpenAPI document that a client depends on, each under its JSON pointer.
fn promises(value: &Value, at: String, found: &mut BTreeSet<String>) {
    match value {
        Value::Object(fields) if !fields.is_empty() => {
            let is_prose = |name: &str, value: &Value| {
                name == "info" || (matches!(name, "description" | "summary") && value.is_string())
            };
            found.insert(at.clone());
            for (name, value) in fields.iter().filter(|(name, value)| !is_prose(name, value)) {
                promises(value, format!("{at}/{name}"), found);
            }
        }
        // Lists of names, such as `required`, are sets.
        Value::Array(items) if !items.is_empty() => {
            for (index, item) in items.iter().enumerate() {
                let at = if item.is_string() { at.clone() } else { format!("{at}/{index}") };
                promises(item, at, found);
            }
        }
        leaf => drop(found.insert(format!("{at} = {leaf}"))),
    }
}

#[test]
fn the_api_is_as_the_stored_openapi_document_says() {
    let stored = std::fs::read(source("docs/openapi.json")).unwrap();
    let [stored, served] =
        [serde_json::from_slice(&stored).unwrap(), holdover::http::Api::openapi()].map(
            |document| {
                let mut found = BTreeSet::new();
                promises(&document, String::new(), &mut found);
                found
            },
        );
    assert!(
        stored == served,
        "if this is meant, store the server's /openapi.json as docs/openapi.json\ngone: {:#?}\nnew: {:#?}",
        Vec::from_iter(stored.difference(&served)),
        Vec::from_iter(served.difference(&stored))
    );
}

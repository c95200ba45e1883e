//! A real registry with a password, which only the engine can reach.

use std::path::Path;

use base64::Engine;
use serde_json::json;

use crate::support::*;

const IMAGE: &str = "127.0.0.1:5000/private/busybox:1";

#[tokio::test]
async fn every_scope_can_pull_its_image_again_with_the_credentials_of_docker_login() {
    let [script, folder] = crate::engine();
    run(Path::new(&script).with_file_name("registry").to_str().unwrap(), &[&"up", &folder]).await;
    let rig = Rig::on(IMAGE, "").await;
    let (logged_in, login) =
        (rig.path("docker"), base64::engine::general_purpose::STANDARD.encode("test:test"));
    std::fs::create_dir(&logged_in).unwrap();
    std::fs::write(
        logged_in.join("config.json"),
        json!({"auths": {"127.0.0.1:5000": {"auth": login}}}).to_string(),
    )
    .unwrap();
    // A layer of its own, so that removing the image's names removes the image.
    let root = tokio::process::Command::new("sh")
        .args([
            "-ec",
            &format!("c=$(docker create {BUSYBOX} sh); docker export $c; docker rm $c >&2"),
        ])
        .output()
        .await
        .unwrap();
    docker::docker_with(&["import", "-", IMAGE], &root.stdout).await;
    docker(&["--config", logged_in.to_str().unwrap(), "push", IMAGE]).await;
    docker(&["image", "rm", IMAGE]).await;

    let turn = async |config: &Path, name: &str| {
        let mut command =
            rig.command(&["run", name, "--", "sh", "-c", "echo turn >> /etc/file; cat /etc/file"]);
        let output = command
            .env("DOCKER_CONFIG", config)
            .env("HOLDOVER_LOG", "trace")
            .output()
            .await
            .unwrap();
        let said = String::from_utf8_lossy(&output.stderr).into_owned();
        assert!(!said.contains(&login) && !said.contains("eyJ"), "{said}");
        if output.status.success() {
            Ok(String::from_utf8(output.stdout).unwrap())
        } else {
            Err(said)
        }
    };
    assert!(turn(&rig.path("nobody"), "first").await.unwrap_err().contains("docker login"));
    for name in ["first", "second"] {
        assert_eq!(turn(&logged_in, name).await.unwrap(), "turn\n");
    }
    let id = docker(&["image", "inspect", "--format", "{{.Id}}", IMAGE]).await;
    docker(&["image", "rm", "--force", &id]).await;
    assert_eq!(turn(&logged_in, "second").await.unwrap(), "turn\nturn\n");
}

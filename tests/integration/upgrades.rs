//! Moving a scope to another image, or to another template.

use holdover::{Error, Origin};
use serde_json::json;

use crate::support::docker::TestImage;
use crate::support::*;

#[tokio::test]
async fn an_upgrade_whose_set_up_fails_says_why_and_changes_nothing() {
    let image = TestImage::named();
    image.build("RUN echo one > /version").await;
    let rig = Rig::on(&image.0, "sandbox.setup = ['mkdir project']").await;
    let holdover = rig.start().await;
    turn(&holdover, "a", "echo mine > project/file").await;
    image.build("RUN echo two > /version").await;
    let error = holdover.upgrade(&scope("a")).await.unwrap_err();
    assert!(error.code() == "setup_failed" && error.to_string().contains("File exists"), "{error}");
    assert_eq!(numbers(&holdover, "a").await, [1]);
    assert_eq!(turn(&holdover, "a", "cat /version project/file").await, "one\nmine");
    rig.close(holdover).await;
}

#[tokio::test]
async fn an_upgrade_seeds_again_and_drops_nothing_unasked() {
    let image = TestImage::named();
    image.build("RUN echo one > /version").await;
    let mut rig = Rig::on(&image.0, "").await;
    for (folder, name) in [("root/etc", "motd"), ("root/workspace", "file")] {
        std::fs::create_dir_all(rig.path(folder)).unwrap();
        std::fs::write(rig.path(folder).join(name), "from the host\n").unwrap();
    }
    let seeded = "templates.seeded.seed_scope = { scope = 'base' }\ntemplates.seeded.setup = ['echo set up > /etc/set-up']";
    rig.configure(&format!(
        "{seeded}\ntemplates.seeded.seed = [{{ from = {:?}, to = '/' }}]",
        rig.path("root")
    ));
    let server = Server::start(&rig).await;
    server.sh("/v1/scopes/base", "mkdir /opt; echo tool > /opt/tool; echo seed > file").await;
    for (name, text) in
        [("plain", "echo mine > file"), ("custom", "echo mine > file; touch /opt/mine")]
    {
        server
            .post(
                &format!("/v1/scopes/{name}/exec"),
                json!({"command": text, "template": "seeded"}),
            )
            .await
            .expect(200);
    }
    image.build("RUN echo two > /version; mkdir /opt; echo new > /opt/new").await;
    let look = "cat /version /opt/* /etc/motd /etc/set-up file";
    let upgraded = "two\nnew\ntool\nfrom the host\nset up\nmine";

    rig.cli(&["upgrade", "plain"]).await;
    assert_eq!(server.sh("/v1/scopes/plain", look).await, upgraded);
    let refusal =
        server.post("/v1/scopes/custom/upgrade", json!({})).await.refused(409, "would_drop_files");
    assert!(refusal.contains("/opt/mine") && !refusal.contains("/opt/tool"), "{refusal}");
    assert_eq!(server.sh("/v1/scopes/custom", "cat /version /opt/mine").await, "one");
    rig.cli(&["upgrade", "custom", "--yes"]).await;
    assert_eq!(server.sh("/v1/scopes/custom", look).await, upgraded);
    server.stop(&rig).await;
}

#[tokio::test]
async fn upgrading_all_moves_only_outdated_scopes_and_goes_on_past_a_refusal() {
    let image = TestImage::named();
    image.build("RUN echo one > /version").await;
    let rig = Rig::on(&image.0, "").await;
    let server = Server::start(&rig).await;
    server.sh("/v1/scopes/custom", "touch /etc/mine").await;
    server.sh("/v1/scopes/plain", "echo mine > file").await;
    image.build("RUN echo two > /version").await;
    server.sh("/v1/scopes/new", "touch /etc/mine").await;

    let output = rig.command(&["upgrade", "--all"]).output().await.unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && said.contains("1 moved, 1 up to date, 1 failed"), "{said}");
    assert_eq!(server.sh("/v1/scopes/plain", "cat /version file").await, "two\nmine");
    assert_eq!(rig.cli(&["upgrade", "--all", "--yes"]).await, "1 moved, 2 up to date, 0 failed\n");
    assert_eq!(server.sh("/v1/scopes/new", "ls /etc/mine").await, "/etc/mine");
    server.stop(&rig).await;
}

#[tokio::test]
async fn a_scope_whose_template_is_gone_can_be_moved_to_another() {
    let mut rig = Rig::new("templates.old.pids = 100").await;
    rig.cli(&[
        "run",
        "-t",
        "old",
        "a",
        "--",
        "sh",
        "-c",
        "echo one > file; echo outside > /etc/mine",
    ])
    .await;
    rig.configure("tenants.other.token = 'other'");
    let holdover = rig.start().await;
    for acquire in [holdover.acquire(scope("a")), holdover.acquire(scope("a")).template("default")]
    {
        assert!(acquire.await.unwrap_err().to_string().contains("holdover set-template"));
    }
    assert!(matches!(
        holdover.set_template(&scope("a"), "old").await,
        Err(Error::UnknownTemplate(_))
    ));
    assert_eq!(
        code(holdover.set_template(&scope("a").in_tenant("other"), "agent").await),
        "unknown_template"
    );
    assert_eq!(code(holdover.set_template(&scope("none"), "agent").await), "scope_not_found");
    rig.close(holdover).await;

    rig.cli(&["set-template", "a", "agent"]).await;
    let holdover = rig.start().await;
    assert_eq!(
        turn(&holdover, "a", "id -u; echo two >> file; cat file /etc/mine").await,
        "1000\none\ntwo\noutside"
    );
    let history = holdover.snapshots(&scope("a")).await.unwrap();
    assert_eq!(
        history.iter().map(|snapshot| snapshot.origin).collect::<Vec<_>>(),
        [Origin::Turn; 2]
    );
    // The snapshot that root saved is the new user's too.
    holdover.rollback(&scope("a"), 1).await.unwrap();
    assert_eq!(turn(&holdover, "a", "echo again >> file; cat file").await, "one\nagain");
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_template_that_would_not_save_a_scopes_files_is_refused() {
    let rig = Rig::new(
        "templates.bare.snapshot = 'workspace'\ntemplates.lean.exclude = ['/var/cache', '/opt']",
    )
    .await;
    let holdover = rig.start().await;
    turn(&holdover, "a", "mkdir -p /opt/deep; echo mine | tee file > /opt/deep/tool").await;
    for template in ["bare", "lean"] {
        let error = holdover.set_template(&scope("a"), template).await.unwrap_err();
        assert!(error.to_string().contains("/opt/deep/tool"), "{error}");
    }
    assert_eq!(turn(&holdover, "a", "cat /opt/deep/tool; rm /opt/deep/tool").await, "mine");
    for template in ["lean", "bare"] {
        holdover.set_template(&scope("a"), template).await.unwrap();
        assert_eq!(turn(&holdover, "a", "cat file").await, "mine");
    }
    rig.close(holdover).await;
}

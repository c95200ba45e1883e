//! The command line.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};

use crate::support::docker::{TestImage, docker_with};
use crate::support::*;

/// Starts a turn that prints a line, and returns once it has.
async fn running(rig: &Rig, scope: &str, script: &str) -> Child {
    let mut run = rig
        .command(&["run", scope, "--", "sh", "-c", script])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    BufReader::new(run.stdout.as_mut().unwrap()).read_line(&mut String::new()).await.unwrap();
    run
}

async fn assert_one_clear_line(command: &mut Command, names: &[&str]) {
    let output = command.output().await.unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!(
        (output.status.code(), message.lines().count(), output.stdout.len()),
        (Some(125), 1, 0),
        "{message}"
    );
    assert!(names.iter().all(|name| message.contains(name)), "{names:?}: {message}");
}

/// The same session, by itself and through a server.
#[tokio::test]
async fn every_command_works_embedded_and_remote() {
    for remote in [false, true] {
        let rig = Rig::new("").await;
        let server = if remote { Some(Server::start(&rig).await) } else { None };
        run_passes_streams_and_statuses(&rig).await;
        cp_copies_like_cp(&rig).await;

        assert!(rig.cli(&["diff", "user:a"]).await.contains("added  /workspace/from-stdin"));
        rig.cli(&["tag", "user:a", "good"]).await;
        rig.cli(&["run", "user:a", "--", "rm", "-r", "tree"]).await;
        rig.cli(&["fork", "user:a", "b", "--snapshot", "good"]).await;
        rig.cli(&["rollback", "user:a", "good"]).await;
        rig.cli(&["export", "b", "out.tar"]).await;
        rig.cli(&["import", "c", "out.tar"]).await;
        assert_eq!(rig.cli(&["cat", "c:/workspace/tree/sub/script"]).await, "echo hi");
        assert!(rig.cli(&["log", "user:a"]).await.contains("rollback"));
        for command in [
            &["stop", "user:a"][..],
            &["release", "b"],
            &["rm", "c"],
            &["gc"],
            &["verify"],
            &["doctor"],
        ] {
            rig.cli(command).await;
        }
        let listed: serde_json::Value =
            serde_json::from_str(&rig.cli(&["ls", "--json"]).await).unwrap();
        assert_eq!(
            listed
                .as_array()
                .unwrap()
                .iter()
                .map(|scope| scope["scope"].as_str().unwrap())
                .collect::<Vec<_>>(),
            ["b", "user:a"]
        );
        assert_one_clear_line(&mut rig.command(&["rm", "typo"]), &["no scope \"typo\""]).await;
        match server {
            Some(server) => {
                assert!(server.log().contains("user:a"), "the commands found the server");
                server.stop(&rig).await;
            }
            None => rig.assert_nothing_left().await,
        }
    }
}

async fn run_passes_streams_and_statuses(rig: &Rig) {
    let mut run = rig
        .command(&["run", "-e", "X=y", "user:a", "--", "sh", "-c", "cat; echo $X >&2; exit 3"])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    let (mut stdin, input) = (
        run.stdin.take().unwrap(),
        (0..3_000_000u32).map(|number| number as u8).collect::<Vec<u8>>(),
    );
    let (_, output) = tokio::join!(
        async { stdin.write_all(&input).await.map(|()| drop(stdin)) },
        run.wait_with_output()
    );
    let output = output.unwrap();
    assert_eq!(
        (output.status.code(), output.stderr.as_slice(), output.stdout == input),
        (Some(3), &b"y\n"[..], true)
    );

    let endless = || fs::File::open("/dev/zero").unwrap();
    for (args, status) in [
        (&["user:a", "--", "true"][..], 0),
        (&["user:a", "--", "nonesuch"], 127),
        (&["--timeout", "50ms", "user:a", "sleep", "600"], 124),
    ] {
        assert_eq!(
            rig.command(&[&["run"], args].concat())
                .stdin(endless())
                .output()
                .await
                .unwrap()
                .status
                .code(),
            Some(status),
            "{args:?}"
        );
    }
    let mut unread = running(rig, "user:a", "touch unread; yes").await;
    unread.stdout = None;
    assert_eq!(unread.wait().await.unwrap().code(), Some(141));
    rig.cli(&["cat", "user:a:/workspace/unread"]).await;
}

async fn cp_copies_like_cp(rig: &Rig) {
    fs::create_dir_all(rig.path("tree/sub")).unwrap();
    fs::write(rig.path("tree/sub/script"), "echo hi").unwrap();
    fs::set_permissions(rig.path("tree/sub/script"), PermissionsExt::from_mode(0o755)).unwrap();
    std::os::unix::fs::symlink("/etc", rig.path("tree/link")).unwrap();
    rig.cli(&["cp", "tree", "user:a:/workspace"]).await;
    rig.cli(&["cp", "tree/sub/script", "user:a:/workspace/renamed"]).await;
    assert_eq!(
        rig.cli(&[
            "run",
            "user:a",
            "--",
            "sh",
            "-c",
            "tree/sub/script; ./renamed; readlink tree/link"
        ])
        .await,
        "hi\nhi\n/etc\n"
    );
    rig.cli(&["cp", "user:a:/workspace/tree", "back"]).await;
    rig.cli(&["cp", "user:a:/workspace/renamed", "back"]).await;
    for copy in ["back/sub/script", "back/renamed"] {
        assert_eq!(
            (
                fs::read(rig.path(copy)).unwrap(),
                rig.path(copy).metadata().unwrap().permissions().mode() & 0o777
            ),
            (b"echo hi".to_vec(), 0o755)
        );
    }
    assert_one_clear_line(
        &mut rig.command(&["cp", "user:a:/workspace/missing", "nowhere"]),
        &["missing"],
    )
    .await;
    assert!(rig.path("back/link").is_symlink() && !rig.path("nowhere").exists());
    rig.cli(&["cp", "-", "user:a:/workspace/from-stdin"]).await;
}

#[tokio::test]
async fn two_runs_share_a_data_directory() {
    let rig = Rig::new("").await;
    let mut first = running(&rig, "a", "echo up; cat > file").await;
    assert_eq!(rig.cli(&["run", "b", "--", "echo", "beside"]).await, "beside\n");
    assert_one_clear_line(
        &mut rig.command(&["run", "--wait", "10ms", "a", "--", "true"]),
        &["in use"],
    )
    .await;
    let mut second = rig.command(&["run", "a", "--", "cat", "file"]).spawn().unwrap();
    let mut notice = String::new();
    BufReader::new(second.stderr.as_mut().unwrap()).read_line(&mut notice).await.unwrap();
    assert!(notice.contains("waiting for a"), "{notice}");
    first.stdin.take().unwrap().write_all(b"from the first").await.unwrap();
    assert_eq!(second.wait_with_output().await.unwrap().stdout, b"from the first");
    assert!(first.wait().await.unwrap().success());
    rig.assert_nothing_left().await;
}

#[tokio::test]
async fn an_interrupt_stops_the_command_and_still_saves() {
    let rig = Rig::new("").await;
    for (name, script, status) in
        [("INT", "", 130), ("INT", "trap '' INT;", 130), ("TERM", "", 143), ("HUP", "", 129)]
    {
        let run =
            running(&rig, "a", &format!("{script} echo {name} >> file; echo up; exec sleep 600"))
                .await;
        signal(&run, name).await;
        assert_eq!(run.wait_with_output().await.unwrap().status.code(), Some(status));
        rig.assert_nothing_left().await;
    }
    assert_eq!(rig.cli(&["cat", "a:/workspace/file"]).await, "INT\nINT\nTERM\nHUP\n");
}

#[tokio::test]
async fn what_keeps_a_turn_from_running_gets_one_clear_line() {
    let foreign = TestImage::named();
    let other = if cfg!(target_arch = "aarch64") { "amd64" } else { "arm64" };
    let (config, manifest) = (
        format!(
            r#"{{"architecture":"{other}","os":"linux","config":{{}},"rootfs":{{"type":"layers","diff_ids":[]}}}}"#
        ),
        format!(r#"[{{"Config":"c.json","RepoTags":["{}"],"Layers":[]}}]"#, foreign.0),
    );
    let mut archive = tar::Builder::new(Vec::new());
    for (name, text) in [("c.json", config), ("manifest.json", manifest)] {
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(0o644);
        archive.append_data(&mut header, name, text.as_bytes()).unwrap();
    }
    docker_with(&["load"], &archive.into_inner().unwrap()).await;

    let rig = Rig::new("").await;
    let cases: [(&str, &str, &[&str]); 7] = [
        (
            "HOLDOVER_DOCKER_HOST",
            "unix:///nonexistent.sock",
            &["/nonexistent.sock", "start Docker"],
        ),
        ("DOCKER_CONTEXT", "nonesuch", &["nonesuch", "docker context ls"]),
        (
            "HOLDOVER_SANDBOX__IMAGE",
            "127.0.0.1:1/nonesuch",
            &["127.0.0.1:1/nonesuch", "docker pull"],
        ),
        ("HOLDOVER_SANDBOX__IMAGE", &foreign.0, &[other, "platform"]),
        ("HOLDOVER_SANDBOX__USER", "nobody", &["no user \"nobody\""]),
        ("HOLDOVER_SANDBOX__MEMORY", "lots", &["memory", "2GiB"]),
        ("HOLDOVER_DATA_DIR", "/dev/null/data", &["/dev/null/data", "HOLDOVER_DATA_DIR"]),
    ];
    for (variable, value, names) in cases {
        let mut run = rig.command(&["run", "a", "--", "true"]);
        if variable == "DOCKER_CONTEXT" {
            run.env_remove("DOCKER_HOST");
        }
        assert_one_clear_line(run.env(variable, value), names).await;
    }
    assert_one_clear_line(
        &mut rig.command(&["run", "a\x1b[2Jb", "--", "true"]),
        &["control character"],
    )
    .await;
    assert_one_clear_line(&mut rig.command(&["events"]), &["holdover serve"]).await;
    assert_eq!(rig.cli(&["ls", "--json"]).await.trim(), "[]");
    rig.assert_nothing_left().await;
}

#[tokio::test]
async fn no_permission_on_the_socket_says_how_to_get_it() {
    use std::os::unix::fs::MetadataExt;
    let folder = tempfile::tempdir().unwrap();
    let at = |name| folder.path().join(name);
    let _listener = std::os::unix::net::UnixListener::bind(at("docker.sock")).unwrap();
    fs::set_permissions(at("docker.sock"), PermissionsExt::from_mode(0o000)).unwrap();
    fs::set_permissions(folder.path(), PermissionsExt::from_mode(0o777)).unwrap();
    // By `cp`, since a descriptor of ours that a child inherits would make the copy busy.
    assert!(
        Command::new("cp")
            .arg(env!("CARGO_BIN_EXE_holdover"))
            .arg(at("holdover"))
            .status()
            .await
            .unwrap()
            .success()
    );
    let mut run = Command::new(at("holdover"));
    run.args(["run", "a", "--", "true"])
        .env_clear()
        .env("DOCKER_HOST", format!("unix://{}", at("docker.sock").display()))
        .env("HOLDOVER_DATA_DIR", at("data"));
    // Root may use any socket.
    if at("holdover").metadata().unwrap().uid() == 0 {
        run.uid(65534).current_dir(folder.path());
    }
    assert_one_clear_line(&mut run, &["no permission", "`docker` group"]).await;
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn with_no_registry_the_first_turn_runs_on_a_starter_image() {
    let mut rig = Rig::new("").await;
    let proxy = rig.behind_proxy();
    proxy.refuse("fromImage=");
    // The engine may have the default image already, which would take no pull.
    proxy.hide("/images/debian");
    let settings = fs::read_to_string(rig.path("holdover.toml")).unwrap();
    fs::write(
        rig.path("holdover.toml"),
        settings
            .lines()
            .filter(|line| !line.starts_with("sandbox.image"))
            .collect::<Vec<_>>()
            .join("\n"),
    )
    .unwrap();
    let starters =
        || docker(&["images", "--format", "{{.Repository}}:{{.Tag}}", "holdover-starter"]);
    let before = starters().await;
    for lines in 1..=2 {
        let output = rig
            .command(&["run", "user:alice", "--", "sh", "-c", "date >> notes; cat notes"])
            .output()
            .await
            .unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert_eq!(
            (
                String::from_utf8_lossy(&output.stdout).lines().count(),
                said.contains("starter image")
            ),
            (lines, lines == 1),
            "{said}"
        );
    }
    let _made: Vec<TestImage> = starters()
        .await
        .lines()
        .filter(|name| !before.contains(name))
        .map(|name| TestImage(name.into()))
        .collect();
}

#[tokio::test]
async fn events_and_completions_and_listings_keep_text_as_text() {
    let rig = Rig::new("").await;
    let server = Server::start(&rig).await;
    let mut events = rig
        .command(&["events", "--json"])
        .env("HOLDOVER_URL", &server.url)
        .env("HOLDOVER_TOKEN", &server.token)
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(events.stdout.take().unwrap()).lines();
    let turns = until("the listener hears of a turn", async || {
        server.sh("/v1/scopes/a", r"touch $(printf 'x\033[2Jy')").await == "never"
    });
    tokio::select! {
        line = lines.next_line() => assert!(line.unwrap().unwrap().contains(r#""scope":"a""#)),
        () = turns => {}
    }
    server.sh("/v1/scopes/a", r"touch $(printf 'x\033[2Jy')").await;
    assert!(rig.cli(&["ls", "a:/workspace"]).await.contains(r"x\u{1b}[2Jy"));
    assert!(rig.cli(&["completions", "bash"]).await.contains("rollback"));
    assert_one_clear_line(
        rig.command(&["ls"]).env("HOLDOVER_URL", &server.url).env("HOLDOVER_TOKEN", "wrong"),
        &["HOLDOVER_TOKEN"],
    )
    .await;
    server.stop(&rig).await;
    assert!(events.wait().await.unwrap().success());
}

#[tokio::test]
async fn a_run_says_what_its_save_left_out() {
    let rig = Rig::on(DEBIAN, "").await;
    let bind = "import socket; socket.socket(socket.AF_UNIX).bind('socket')";
    let output = rig.command(&["run", "a", "--", "python3", "-c", bind]).output().await.unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && said.contains("without 1 socket"), "{said}");
}

//! File tools, secrets, and MCP as the wire has it. tests/clients has the official client.

use holdover::{Command, Lifetime, Search};
use reqwest::Method;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use crate::support::*;

const TREE: &str = r"mkdir -p src/deep .git; printf 'one\r\nNeedle two\r\nthree' > src/a.rs; echo needle > src/deep/b.rs
    echo needle > .git/config; printf 'needle\0' > binary; echo needle > top.txt; ln -s . loop; mkfifo pipe
    (head -c 3000000 /dev/zero | tr '\0' x; echo needle) > wide; seq 1 100000 > numbers";

#[tokio::test]
async fn glob_search_and_ranged_reads_are_right_and_bounded_on_busybox() {
    as_each_user(BUSYBOX, "", async |_, lease| {
        sh(&lease, TREE).await;
        let glob = async |pattern, limit| {
            let found = lease.glob(pattern, limit).await.unwrap();
            (
                found.items.iter().map(|path| path.to_str().unwrap()).collect::<Vec<_>>().join(" "),
                found.truncated,
            )
        };
        assert_eq!(
            glob("**/*.{rs,txt}", 3).await,
            ("src/a.rs src/deep/b.rs top.txt".into(), false)
        );
        assert_eq!(glob("**/*.{rs,txt}", 2).await, ("src/a.rs src/deep/b.rs".into(), true));
        assert_eq!(glob("/workspace/src/*", 9).await.0, "/workspace/src/a.rs /workspace/src/deep");
        assert_eq!(glob("missing/*", 9).await.0, "");
        assert_eq!(code(lease.glob("a[", 9).await), "invalid_pattern");

        let search = async |search| {
            let found = lease.search(search).await.unwrap();
            (
                found
                    .items
                    .iter()
                    .map(|found| {
                        format!("{}:{}:{}", found.path.display(), found.line, found.text.len())
                    })
                    .collect::<Vec<_>>()
                    .join(" "),
                found.truncated,
            )
        };
        assert_eq!(
            search(Search::regex("needle")).await.0,
            "src/deep/b.rs:1:6 top.txt:1:6 wide:1:400"
        );
        assert_eq!(
            search(Search::regex(r"^needle t\w+$").ignore_case(true).glob("*.rs")).await.0,
            "src/a.rs:2:10"
        );
        assert_eq!(search(Search::literal("three").path("src/a.rs")).await.0, "src/a.rs:3:5");
        assert_eq!(
            search(Search::regex("^9999.").limit(2)).await,
            ("numbers:99990:5 numbers:99991:5".into(), true)
        );
        // The guest looks for a pattern's text in pieces of 64 KiB.
        for before in [65_530, 65_535, 131_070] {
            lease.write("split", ".".repeat(before) + "straddles").await.unwrap();
            for pattern in ["straddles", "absent|straddles", r"\w+dles$"] {
                assert_eq!(search(Search::regex(pattern)).await.0, "split:1:400", "{pattern}");
            }
        }
        assert_eq!(code(lease.search(Search::regex("(")).await), "invalid_pattern");
        assert_eq!(code(lease.search(Search::regex("a").path("missing")).await), "file_not_found");

        let lines = lease.read_lines("numbers", 50_000, 2).await.unwrap();
        assert_eq!((lines.text.as_str(), lines.more), ("50000\n50001\n", true));
        assert!(!lease.read_lines("numbers", 99_999, 2).await.unwrap().more);
        let wide = lease.read_lines("wide", 1, 1).await.unwrap();
        assert_eq!((wide.text.len(), wide.truncated), (1 << 20, true));
    })
    .await;
}

#[tokio::test]
async fn a_glob_finds_the_same_lines_however_its_folder_is_spelt() {
    as_each_user(BUSYBOX, "", async |_, lease| {
        sh(&lease, "mkdir -p lib/deep; ln -s lib link; for f in top.py lib/a.py lib/deep/b.py ~/home.py; do echo x > $f; done").await;
        for (path, glob, expected) in [
            ("", "lib/*.py", "lib/a.py"),
            ("", "./lib/*.py", "lib/a.py"),
            ("", "/workspace/lib/*.py", "lib/a.py"),
            ("", "lib//deep/../a.py", "lib/a.py"),
            ("", "./*.py", "top.py"),
            ("", "lib/", "lib/a.py lib/deep/b.py"),
            ("", "link/*.py", "link/a.py"),
            ("", "~/*.py", "~/home.py"),
            ("", "/missing/*.py", ""),
            ("lib", "./deep/*", "lib/deep/b.py"),
            ("lib", "../*.py", "top.py"),
            ("lib", "/workspace/**/*.py", "lib/a.py lib/deep/b.py"),
            ("/workspace", "./lib/*.py", "/workspace/lib/a.py"),
        ] {
            let found = lease.search(Search::regex("x").path(path).glob(glob)).await.unwrap();
            let paths: Vec<_> = found.items.iter().map(|found| found.path.to_str().unwrap()).collect();
            assert_eq!(paths.join(" ").replace("lib/../", ""), expected, "{glob} in {path}");
        }
        for pattern in ["./lib/*.py", "lib/../*.py", "l*/./a.py", "lib/..", "/workspace/l?b/*"] {
            let found = lease.glob(pattern, 9).await.unwrap().items;
            let paths: Vec<_> = found.iter().map(|path| path.to_str().unwrap()).collect();
            let shell = sh(&lease, &format!("rm -f link; echo {pattern}")).await;
            assert_eq!(paths.join(" "), shell.replace("/./", "/"));
        }
        assert_eq!(lease.glob("*/", 9).await.unwrap().items, [std::path::Path::new("lib")]);
        sh(&lease, "mkfifo pipe").await;
        assert_eq!(code(lease.search(Search::regex("x").path("pipe")).await), "wrong_file_kind");
    })
    .await;
}

#[tokio::test]
async fn an_edit_keeps_a_files_line_endings() {
    as_each_user(BUSYBOX, "", async |_, lease| {
        lease.write("f", "one\r\ntwo\r\nthree\r\n").await.unwrap();
        lease.edit("f", "one\ntwo\n", "1\n2\n").await.unwrap();
        lease.edit("f", "three", "3\n4").await.unwrap();
        assert_eq!(lease.read_to_string("f").await.unwrap(), "1\r\n2\r\n3\r\n4\r\n");
    })
    .await;
}

#[tokio::test]
async fn an_edit_needs_exactly_one_match_and_loses_no_other_change() {
    as_each_user(BUSYBOX, "", async |_, lease| {
        sh(&lease, r"printf 'aaa \377 b\r\n' > f; chmod 750 f; ln -s f link; seq -s '>' 0 20 | sed 's/>/></g' > many").await;
        for old in ["aa", "missing"] {
            assert_eq!(code(lease.edit("f", old, "x").await), "edit_mismatch");
        }
        assert_eq!(code(lease.edit("f", "", "x").await), "invalid_request");
        assert_eq!(code(lease.edit("none", "a", "x").await), "file_not_found");
        lease.edit("link", "b", "$0 c").await.unwrap();
        assert_eq!((lease.read("f").await.unwrap(), lease.stat("f").await.unwrap().mode), (b"aaa \xff $0 c\r\n".to_vec(), 0o750));

        let sandbox = &lease;
        let change = |number| async move { tokio::try_join!(sandbox.edit("many", format!("<{number}>"), "E"), sandbox.append("many", "A")) };
        futures_util::future::try_join_all((1..20).map(change)).await.unwrap();
        assert_eq!(lease.read_to_string("many").await.unwrap(), format!("0>{}<20\n{}", "E".repeat(19), "A".repeat(19)));
    })
    .await;
}

#[tokio::test]
async fn a_secret_is_never_stored_logged_or_passed_on() {
    const SECRET: &str = "hunter2-7c1f";
    let rig = Rig::new("").await;
    let holdover = rig.start().await;
    let lease = holdover.acquire(scope("a")).env("KEY", SECRET).await.unwrap();
    assert_eq!(
        lease
            .exec(Command::shell("echo $KEY $OWN").env("OWN", SECRET))
            .await
            .unwrap()
            .stdout_text(),
        format!("{SECRET} {SECRET}\n")
    );
    lease.start_process("service", "exec sleep 600", Lifetime::Workspace).await.unwrap();
    lease.start_process("leased", "exec sleep 600", Lifetime::Lease).await.unwrap();
    lease.release().await.unwrap();
    assert!(
        !turn(&holdover, "a", "env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline || true")
            .await
            .contains(SECRET)
    );
    holdover.close().await.unwrap();

    let server = Server::spawn(rig.command(&["serve", "--log", "trace", "--log-format", "json"]))
        .await
        .with_token_of(&rig);
    let lease =
        server.post("/v1/leases", json!({"scope": "a", "env": {"KEY": SECRET}})).await.expect(201);
    let lease = format!("/v1/leases/{}", lease["id"].as_str().unwrap());
    assert_eq!(server.sh(&lease, "echo $KEY").await, SECRET);
    assert!(!docker(&["inspect", &rig.containers().await[0]]).await.contains(SECRET));
    server.release(&lease).await;
    server.post("/v1/scopes/a/stop", json!({})).await.expect(204);
    assert!(!server.until_logged("the sandbox ended").await.contains(SECRET));
    assert!(!rig.cli(&["export", "a", "--path", "/"]).await.contains(SECRET));
    let grep = std::process::Command::new("grep")
        .args(["-rq", SECRET])
        .arg(rig.path("data"))
        .status()
        .unwrap();
    assert_eq!(grep.code(), Some(1));
    server.stop(&rig).await;
}

#[tokio::test]
async fn each_tool_call_is_saved_and_cut_to_size() {
    let rig = Rig::new("").await;
    let server = Server::start(&rig).await;
    let call = async |name: &str, arguments: Value| {
        let request = server
            .request(Method::POST, "/mcp?scope=m")
            .header("accept", "application/json, text/event-stream");
        let message = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": name, "arguments": arguments}});
        let result = Answer::to(request.json(&message)).await.expect(200)["result"].take();
        (result["content"][0]["text"].as_str().unwrap().to_owned(), result["isError"] == true)
    };
    assert_eq!(call("history", json!({})).await.0, "There are no snapshots yet.");
    call("write", json!({"path": "app/a.py", "content": "x = 1\ny = 2\n"})).await;
    assert_eq!(rig.cli(&["cat", "m:/workspace/app/a.py"]).await, "x = 1\ny = 2\n");
    assert!(!call("edit", json!({"path": "app/a.py", "old": "y = 2", "new": "y = 3"})).await.1);
    assert!(call("edit", json!({"path": "app/a.py", "old": " = ", "new": ""})).await.1);
    assert_eq!(call("read", json!({"path": "app/a.py", "first_line": 2})).await.0, "2\ty = 3\n");
    assert_eq!(call("search", json!({"pattern": "y ="})).await.0, "app/a.py:2:y = 3\n");
    assert_eq!(call("search", json!({"glob": "*.py"})).await.0, "app/a.py\n");
    assert!(call("history", json!({"snapshot": 2})).await.0.contains("/workspace/app/a.py"));
    call("rollback", json!({"snapshot": 1})).await;
    assert_eq!(
        call("run", json!({"command": "tail -n 1 a.py; exit 4", "cwd": "app"})).await.0,
        "y = 2\n[the command exited with 4]"
    );
    assert!(
        call("run", json!({"command": "true", "scope": "other"}))
            .await
            .0
            .contains("unknown field `scope`")
    );

    for (tool, arguments) in [
        ("run", json!({"command": "seq 1 900000 | tee long"})),
        ("read", json!({"path": "long"})),
        ("search", json!({"pattern": "."})),
    ] {
        let (text, _) = call(tool, arguments).await;
        assert!(text.len() < 25_000 && text.contains("truncated"), "{tool}: {}", text.len());
    }
    let (text, failed) = call(
        "run",
        json!({"command": "echo begun; setsid sleep 601 & sleep 602", "timeout_seconds": 4}),
    )
    .await;
    assert!(failed && text.starts_with("begun\n[the command timed out"), "{text}");
    let cut_off = async {
        until("it runs", async || {
            docker(&["top", &rig.containers().await[0]]).await.contains("sleep 605")
        })
        .await;
        server.post("/v1/scopes/m/release", json!({})).await.expect(200);
    };
    assert!(tokio::join!(call("run", json!({"command": "sleep 605"})), cut_off).0.1);
    assert!(call("run", json!({"command": "sleep 603 &"})).await.0.contains("left running"));
    assert!(
        call(
            "services",
            json!({"action": "start", "name": "web", "command": "echo up; exec sleep 604"})
        )
        .await
        .0
        .contains("running")
    );
    assert_eq!(
        call("run", json!({"command": "ps -o args | grep ^sleep"})).await.0,
        "sleep 603\nsleep 604\n[the command exited with 0]"
    );
    assert_eq!(call("services", json!({"action": "list"})).await.0.lines().count(), 2);
    assert!(call("services", json!({"action": "logs", "name": "web"})).await.0.ends_with("up\n"));
    server.post("/v1/scopes/m/stop", json!({})).await.expect(204);
    server.stop(&rig).await;
}

#[tokio::test]
async fn over_stdio_a_cancelled_command_is_killed_and_its_work_saved() {
    let rig = Rig::new("").await;
    let mut mcp =
        rig.command(&["mcp", "--scope", "m"]).stdin(std::process::Stdio::piped()).spawn().unwrap();
    let (mut input, mut output) =
        (mcp.stdin.take().unwrap(), BufReader::new(mcp.stdout.take().unwrap()).lines());
    let mut send = async |id: Option<u32>, method: &str, params: Value| {
        let mut message = json!({"jsonrpc": "2.0", "method": method, "params": params});
        id.into_iter().for_each(|id| message["id"] = id.into());
        input.write_all(format!("{message}\n").as_bytes()).await.unwrap();
    };
    let run = |command: &str| json!({"name": "run", "arguments": {"command": command}});
    send(Some(1), "initialize", json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}})).await;
    send(None, "notifications/initialized", json!({})).await;
    send(Some(2), "tools/call", run("touch begun; exec sleep 600")).await;
    until("it runs", async || match rig.containers().await.pop() {
        Some(name) => tokio::process::Command::new("docker")
            .args(["top", &name])
            .output()
            .await
            .is_ok_and(|top| String::from_utf8_lossy(&top.stdout).contains("sleep 600")),
        None => false,
    })
    .await;
    send(None, "notifications/cancelled", json!({"requestId": 2})).await;
    send(Some(3), "tools/call", run("ls; pidof sleep")).await;
    let answer = loop {
        let message: Value =
            serde_json::from_str(&output.next_line().await.unwrap().unwrap()).unwrap();
        if message["id"] == 3 {
            break message;
        }
    };
    assert_eq!(answer["result"]["content"][0]["text"], "begun\n[the command exited with 1]");
    drop(input);
    assert!(mcp.wait().await.unwrap().success());
    rig.assert_nothing_left().await;
}

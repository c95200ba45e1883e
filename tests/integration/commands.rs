//! Commands, as root and as uid 1000.

use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use holdover::{Command, ExecEvent};

use crate::support::*;

const SLEEPERS: &str = "cat /proc/[0-9]*/comm | grep -c sleep || true";

#[tokio::test]
async fn a_timeout_reaches_every_descendant_and_no_other_command() {
    as_each_user(DEBIAN, "", async |_, lease| {
        sh(&lease, "sleep 600 &").await;
        let stubborn = "echo hi; trap '' TERM; (setsid sleep 603 &); setsid sleep 601 & sleep 602";
        let output =
            lease.exec(Command::shell(stubborn).timeout(Duration::from_secs(1))).await.unwrap();
        assert_eq!(
            (output.stdout_text().as_ref(), output.status.timed_out, output.status.code),
            ("hi\n", true, None)
        );
        assert_eq!(sh(&lease, "pgrep -a sleep | cut -d' ' -f2-").await, "sleep 600");
    })
    .await;
}

#[tokio::test]
async fn what_a_command_leaves_running_lives_until_the_release_and_no_longer() {
    as_each_user(BUSYBOX, "", async |holdover, lease| {
        assert_eq!(sh(&lease, "sleep 600 & echo up").await, "up");
        // It writes for as long as it lives, to its output as well.
        sh(&lease, "(setsid sh -c 'while :; do echo . | tee -a ticks; done' &)").await;
        until_exists(&lease, "ticks").await;
        until("the sleep has started", async || sh(&lease, SLEEPERS).await == "1").await;
        let (scope, receipt) = (lease.scope().clone(), lease.release().await.unwrap());
        let saved = bytes_of(holdover.read_snapshot(&scope, receipt.snapshot, "ticks").await).await;
        let next = holdover.acquire(scope).await.unwrap();
        assert_eq!(
            (sh(&next, SLEEPERS).await.as_str(), next.read("ticks").await.unwrap()),
            ("0", saved)
        );
    })
    .await;
}

#[tokio::test]
async fn killing_everything_leaves_the_sandbox_working() {
    as_each_user(DEBIAN, "", async |holdover, lease| {
        lease.write("file", "kept").await.unwrap();
        assert_eq!(
            sh(&lease, "pkill -f MARMALADE || echo survived MARMALADE").await,
            "survived MARMALADE"
        );
        for massacre in [
            "kill -9 -1",
            "pkill -9 guest",
            "pkill -f holdover",
            "kill -TERM 1; kill -USR1 1; kill -SEGV 1; kill -STOP 1",
        ] {
            let output = lease.exec(format!("{massacre}; exit 7")).await.unwrap();
            assert_eq!(output.status.code, Some(7), "{massacre}");
        }
        assert_eq!(sh(&*cycle(holdover, lease).await, "cat file").await, "kept");
    })
    .await;
}

#[tokio::test]
async fn output_is_exact_capped_when_buffered_and_whole_when_streamed() {
    as_each_user(DEBIAN, "sandbox.max_output = '1MiB'", async |_, lease| {
        let output = lease
            .exec(r"printf '\377\000\303'; sleep 0.1; printf '\251'; echo hi >/dev/stderr")
            .await
            .unwrap();
        assert_eq!(
            (output.stdout.as_slice(), output.stdout_text().as_ref()),
            (&b"\xff\0\xc3\xa9"[..], "\u{fffd}\0é")
        );
        assert_eq!(output.stderr, b"hi\n");

        let flood = "head -c 2000000000 /dev/zero";
        let output = lease.exec(flood).await.unwrap();
        assert_eq!(
            (output.stdout.len(), output.status.truncated, output.status.code),
            (1 << 20, true, Some(0))
        );

        let mut execution =
            lease.stream("head -c 100000000 /dev/zero; touch finished").await.unwrap();
        let Some(Ok(ExecEvent::Stdout(first))) = execution.next().await else {
            panic!("no output")
        };
        assert!(
            lease.stat("finished").await.unwrap_err().is_not_found(),
            "a stalled reader slows its own command, and no other"
        );
        let count = async |count, event| {
            Ok(if let ExecEvent::Stdout(bytes) = event { count + bytes.len() } else { count })
        };
        assert_eq!(execution.try_fold(first.len(), count).await.unwrap(), 100_000_000);
    })
    .await;
}

#[tokio::test]
async fn standard_input_is_empty_exact_or_ignored() {
    as_each_user(BUSYBOX, "", async |_, lease| {
        assert_eq!(sh(&lease, "cat").await, "");
        let large = || vec![b'x'; 10_000_000];
        assert_eq!(
            lease.exec(Command::argv(["wc", "-c"]).stdin(large())).await.unwrap().stdout,
            b"10000000\n"
        );
        assert!(lease.exec(Command::argv(["true"]).stdin(large())).await.unwrap().status.success());

        let mut cat = lease.stream(Command::shell("cat /dev/stdin").piped_stdin()).await.unwrap();
        let mut stdin = cat.stdin().unwrap();
        stdin.write("ping").await.unwrap();
        assert_eq!(cat.next().await.unwrap().unwrap(), ExecEvent::Stdout("ping".into()));
        drop(stdin);
        assert!(matches!(cat.next().await, Some(Ok(ExecEvent::Exit(status))) if status.success()));
    })
    .await;
}

#[tokio::test]
async fn an_exit_a_signal_and_a_lost_container_are_three_results() {
    as_each_user(BUSYBOX, "", async |holdover, lease| {
        let status = async |command: Command| {
            lease.exec(command).await.map(|output| (output.status.code, output.status.signal))
        };
        assert_eq!(status("exit 137".into()).await.unwrap(), (Some(137), None));
        assert_eq!(status("kill -9 $$".into()).await.unwrap(), (None, Some(9)));
        assert_eq!(status(Command::argv(["no-such-program"])).await.unwrap(), (Some(127), None));
        assert_eq!(status(Command::argv(["/etc/passwd"])).await.unwrap(), (Some(126), None));
        let remove = async {
            until_exists(&lease, "running").await;
            docker(&["rm", "-f", &container_of(holdover, lease.scope().name()).await]).await;
        };
        assert_eq!(
            code(tokio::join!(status("touch running; sleep 600".into()), remove).0),
            "sandbox_lost"
        );
    })
    .await;
}

#[tokio::test]
async fn commands_run_at_once() {
    as_each_user(BUSYBOX, "", async |_, lease| {
        let after = |needed: &str, made: &str| {
            lease.exec(format!("until [ -e {needed} ]; do sleep 0.01; done; touch {made}"))
        };
        let (a, b, c) =
            tokio::try_join!(after("b", "a"), after("c", "b"), after(".", "c")).unwrap();
        assert!([a, b, c].iter().all(|output| output.status.success()));
    })
    .await;
}

#[tokio::test]
async fn running_out_of_memory_or_processes_loses_nothing() {
    as_each_user(DEBIAN, "sandbox.memory = '128MiB'\nsandbox.pids = 128", async |holdover, lease| {
        lease.write("file", "kept").await.unwrap();
        assert!(lease.exec("tail /dev/zero").await.unwrap().status.oom_killed);
        assert!(!lease.exec("false").await.unwrap().status.oom_killed);

        let bomb = "import os\nwhile True:\n  try: os.fork()\n  except OSError: pass";
        let output = lease.exec(Command::argv(["python3", "-c", bomb]).timeout(Duration::from_secs(1))).await.unwrap();
        assert!(output.status.timed_out);
        assert_eq!(sh(&lease, "pgrep -c python || true").await, "0");
        // This one is still going off when the save must begin.
        lease.exec("bash -c 'while :; do sleep 600 & done' 2>/dev/null & until [ $(set -- /proc/[0-9]*; echo $#) -gt 115 ]; do :; done").await.unwrap();
        assert_eq!(sh(&*cycle(holdover, lease).await, "cat file").await, "kept");
    })
    .await;
}

#[tokio::test]
async fn a_command_gets_its_folder_variables_and_user() {
    let rig = Rig::new("sandbox.env.FROM_TEMPLATE = 't'").await;
    let holdover = rig.start().await;
    let lease = holdover.acquire(scope("a")).env("SECRET", "hunter2").await.unwrap();
    lease.mkdir("sub/folder").await.unwrap();
    let command = Command::shell("echo $PWD $FROM_TEMPLATE $SECRET $OWN $HOME $(id -u)")
        .cwd("sub/folder")
        .env("OWN", "$(o w n)")
        .user("agent");
    assert_eq!(
        lease.exec(command).await.unwrap().stdout_text(),
        "/workspace/sub/folder t hunter2 $(o w n) /home/agent 1000\n"
    );
    assert_eq!(sh(&lease, &format!("# {}\necho long", "x".repeat(500_000))).await, "long");

    assert_eq!(code(lease.exec(Command::shell("true").cwd("missing")).await), "file_not_found");
    for bad in [
        Command::shell("true").user("nobody"),
        Command::shell("true").env("A=B", ""),
        Command::argv([""; 0]),
        Command::shell("a\0b"),
        Command::shell(vec![b'#'; 2 << 20]),
    ] {
        assert_eq!(code(lease.exec(bad).await), "invalid_request");
    }
    // In place, and with the same size.
    for name in ["other", "third"] {
        sh(&lease, &format!("sed '2s/^...../{name}/' /etc/passwd > new; cat new > /etc/passwd"))
            .await;
        assert_eq!(
            lease.exec(Command::shell("id -u").user(name)).await.unwrap().stdout_text(),
            "1000\n"
        );
    }
    assert!(
        !docker(&["inspect", &container_of(&holdover, "a").await]).await.contains("FROM_TEMPLATE")
    );
    drop(lease);
    assert_eq!(turn(&holdover, "a", "echo \"[$SECRET]\"").await, "[]");
    rig.close(holdover).await;
}

#[tokio::test]
async fn dropping_a_call_kills_its_command() {
    as_each_user(BUSYBOX, "", async |_, lease| {
        let execution = lease.stream("setsid sleep 601 & sleep 602").await.unwrap();
        until("both sleep", async || sh(&lease, SLEEPERS).await == "2").await;
        drop(execution);
        until("neither sleeps", async || sh(&lease, SLEEPERS).await == "0").await;
    })
    .await;
}

#[tokio::test]
async fn the_defaults_are_safe() {
    let rig = Rig::new("").await;
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    // CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETUID and NET_BIND_SERVICE. NET_RAW is only
    // in the bounding set.
    let privileges = sh(
        &lease,
        "grep -E '^(CapPrm|CapEff|CapBnd|CapInh|NoNewPrivs)' /proc/self/status | cut -f2",
    )
    .await;
    assert_eq!(
        privileges,
        "0000000000000000\n00000000000004fb\n00000000000004fb\n00000000000024fb\n1"
    );
    assert_eq!(
        sh(&lease, "ip -o link | grep -w UP | cut -d' ' -f2; cat /proc/self/oom_score_adj").await,
        "lo:\n1000"
    );
    for forbidden in [
        "echo x > /proc/1/fd/1",
        "cat /proc/1/environ",
        "touch /.holdover/x",
        "head -c1 /proc/$PPID/maps",
    ] {
        assert!(!lease.exec(forbidden).await.unwrap().status.success(), "{forbidden}");
    }
    assert_eq!(code(lease.read("/proc/self/environ").await), "permission_denied");
    let limits = "{{.HostConfig.Memory}} {{.HostConfig.PidsLimit}} {{.HostConfig.LogConfig.Type}}";
    assert_eq!(
        docker(&["inspect", "-f", limits, &container_of(&holdover, "a").await]).await,
        "2147483648 512 none"
    );
    assert_eq!(
        std::os::unix::fs::MetadataExt::mode(&rig.path("data").metadata().unwrap()) & 0o777,
        0o700
    );
    drop(lease);
    rig.close(holdover).await;
}

#[tokio::test]
async fn whatever_becomes_of_the_accounts_a_number_still_runs_commands() {
    let wrecks = [
        "mkdir $f",
        "mkfifo $f",
        "ln -s $f $f",
        "ln -s /dev/zero $f",
        "truncate -s 100M $f",
        r"printf '0:x:7:7::/:\nroot:x:0:0::/\0:\n' > $f",
    ];
    as_each_user(BUSYBOX, "", async |_, lease| {
        // The engine hangs if it opens such a FIFO, so a failure must end the test and the container.
        let as_root = |text| Command::shell(text).user("0:0").timeout(Duration::from_secs(20));
        for wreck in wrecks {
            for text in [wreck, r"[ $(grep -cE '^[UG]id:\s0\s' /proc/self/status) = 2 ]"] {
                let both =
                    format!("set -e; for f in /etc/passwd /etc/group; do rm -rf $f; {text}; done");
                let output = lease.exec(as_root(both)).await.unwrap();
                assert!(output.status.success(), "{wreck}: {}", output.stderr_text());
                lease.write("file", wreck).await.unwrap();
            }
        }
    })
    .await;
}

#[tokio::test]
async fn a_broken_sandbox_is_an_error_that_names_a_way_out() {
    as_each_user(BUSYBOX, "", async |_, lease| {
        let as_root = async |argv: &[&str]| {
            let output = lease.exec(Command::argv(argv).user("0:0").cwd("/")).await.unwrap();
            assert!(output.status.success() && output.stderr.is_empty(), "{argv:?}: {output:?}");
        };
        as_root(&["rm", "/dev/null"]).await;
        as_root(&["cat"]).await;

        as_root(&["chmod", "0", "/workspace"]).await;
        let locked_out = lease.exec(Command::shell("true").user("1000")).await.unwrap_err();
        assert!(locked_out.to_string().contains("`cwd`"), "{locked_out}");
        as_root(&["chmod", "755", "/workspace"]).await;

        as_root(&["rm", "/bin/sh"]).await;
        let no_shell = lease.exec("true").await.unwrap_err();
        assert!(no_shell.to_string().contains("`argv`"), "{no_shell}");
        as_root(&["ln", "-s", "busybox", "/bin/sh"]).await;
        sh(&lease, "true").await;
    })
    .await;
}

#[tokio::test]
async fn a_container_that_is_stopped_is_an_error_and_no_signal() {
    as_each_user(BUSYBOX, "", async |holdover, lease| {
        // It keeps the guest up for a while after the command has ended.
        sh(&lease, "(trap 'sleep 1; exit' TERM; touch trapped; sleep 600 & wait) &").await;
        let stop = async {
            until_exists(&lease, "trapped").await;
            until_exists(&lease, "running").await;
            docker(&["stop", &container_of(holdover, lease.scope().name()).await]).await;
        };
        let (cut_off, ()) = tokio::join!(lease.exec("touch running; exec sleep 600"), stop);
        assert_eq!(code(cut_off), "sandbox_lost");
    })
    .await;
}

#[tokio::test]
async fn commands_that_a_forced_release_cuts_off_all_hear_that_the_lease_has_ended() {
    let rig = Rig::new("sandbox.max_defer = 0").await;
    let holdover = rig.start().await;
    for round in 0..40 {
        let lease = acquire(&holdover, "a").await;
        let commands = futures_util::future::join_all((0..8).map(|_| lease.exec("sleep 600")));
        // Each round catches the commands at another point of their start.
        let release = async {
            tokio::time::sleep(Duration::from_micros(250 * round)).await;
            lease.release().await.unwrap();
        };
        for cut_off in tokio::join!(commands, release).0 {
            assert_eq!(code(cut_off), "lease_ended");
        }
    }
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_command_that_is_killed_for_filling_the_disk_is_told_so() {
    let rig = Rig::new("sandbox.disk = '16MiB'").await;
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    let fill = "for n in $(seq 2000); do head -c 1000000 /dev/zero > f$n; sleep 0.02; done";
    let status = lease.exec(fill).await.unwrap().status;
    assert!(status.disk_killed && status.to_string().contains("disk"), "{status:?}");
    assert!(!lease.exec("rm f*; kill -9 $$").await.unwrap().status.disk_killed);
    drop(lease);
    rig.close(holdover).await;
}

#[tokio::test]
async fn releasing_a_scope_ends_its_leases_commands_at_once_and_leaves_its_holds() {
    let rig = Rig::new("sandbox.max_defer = '1h'").await;
    let server = Server::start(&rig).await;
    let lease = server.acquire("a").await;
    let hold = server.hold(&lease, "flush").await;
    let exec = format!("{lease}/exec");
    let own = async {
        let sleep = serde_json::json!({"command": "touch own; sleep 500"});
        server.post(&exec, sleep).await.refused(410, "lease_ended");
        server.sh(&hold, "touch ended").await;
    };
    let held = server.sh(&hold, "touch held; until [ -e ended ]; do sleep 0.02; done");
    let release = async {
        server.sh(&hold, "until [ -e own -a -e held ]; do sleep 0.02; done").await;
        server.post("/v1/scopes/a/release", serde_json::json!({})).await.expect(200);
    };
    let done = async {
        tokio::join!(own, held);
        server.delete(&hold).await.expect(204);
    };
    tokio::time::timeout(PATIENCE, async { tokio::join!(done, release) }).await.unwrap();
    server.stop(&rig).await;
}

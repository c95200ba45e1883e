//! Background processes and services.

use std::time::Duration;

use futures_util::StreamExt;
use holdover::{
    Command, EventKind, Events, Lifetime, ProcessState, Sandbox, ScopeState, SnapshotRef,
};
use serde_json::json;

use crate::support::*;

/// Notes each start and each SIGTERM, and once each word that arrives on a FIFO.
const SCRIBE: &str = "trap 'echo term >> log; exit' TERM; echo start$SECRET >> log; echo ready; rm -f /dev/shm/in; mkfifo /dev/shm/in; while read word; do grep -qx $word log || echo $word >> log; done <> /dev/shm/in & wait";

/// Makes the service write, with no lease. It tries again, since a save kills all but services.
async fn dictate(container: &str, word: &str) {
    let say = format!(
        "[ -p /dev/shm/in ] && echo {word} > /dev/shm/in && grep -qx {word} /workspace/log"
    );
    until("the service has written", async || {
        let mut docker = tokio::process::Command::new("docker");
        docker.args(["exec", container, "sh", "-c", &say]).output().await.unwrap().status.success()
    })
    .await;
}

#[tokio::test]
async fn a_background_process_can_be_read_fed_signalled_and_awaited() {
    as_each_user(BUSYBOX, "", async |holdover, lease| {
        lease
            .start_process(
                "echo",
                "while read line; do echo got $line; done; echo bye >&2; exit 3",
                Lifetime::Lease,
            )
            .await
            .unwrap();
        assert_eq!(
            code(lease.start_process("echo", "true", Lifetime::Lease).await),
            "process_exists"
        );
        let (echo, sleeper) = (lease.process("echo"), lease.process("sleeper"));
        let mut followed = echo.follow(0).await.unwrap();
        echo.write_stdin("one\n").await.unwrap();
        assert_eq!(followed.next().await.unwrap().unwrap().bytes, "got one\n");
        assert!(echo.wait(Duration::from_millis(10)).await.unwrap().running);
        echo.close_stdin().await.unwrap();
        assert_eq!(echo.wait(None).await.unwrap().status.unwrap().code, Some(3));
        assert_eq!(
            (echo.output(4).await.unwrap().bytes, followed.count().await),
            ("one\nbye\n".into(), 1)
        );

        assert_eq!(code(sleeper.info().await), "process_not_found");
        lease
            .start_process("sleeper", Command::argv(["sleep", "600"]), Lifetime::Lease)
            .await
            .unwrap();
        sleeper.signal(15).await.unwrap();
        assert_eq!(sleeper.wait(None).await.unwrap().status.unwrap().signal, Some(15));

        lease
            .start_process("chatty", "head -c 5000000 /dev/zero; sleep 600", Lifetime::Lease)
            .await
            .unwrap();
        until("it has said it all", async || {
            lease.process("chatty").info().await.unwrap().output_bytes == 5_000_000
        })
        .await;
        let tail = lease.process("chatty").output(0).await.unwrap();
        assert_eq!((tail.bytes.len(), tail.end()), (1 << 20, 5_000_000));

        let following = lease.process("chatty").follow(tail.end()).await.unwrap();
        assert!(!lease.release().await.unwrap().forced, "following is no hold");
        assert_eq!(code(following.into_future().await.0.unwrap()), "lease_ended");
        assert_eq!(
            holdover.acquire(lease.scope().clone()).await.unwrap().processes().await.unwrap(),
            []
        );
    })
    .await;
}

#[tokio::test]
async fn a_process_that_has_ended_is_not_called_running_while_its_supervisor_is_held_up() {
    let rig = Rig::new("").await;
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    let text = "read go; echo $PPID >supervisor; echo $$ >own; kill -STOP $PPID; exit 3";
    lease.start_process("brief", text, Lifetime::Lease).await.unwrap();
    let process = lease.process("brief");
    process.write_stdin("go\n").await.unwrap();
    sh(&lease, "until grep -qs '^State:.Z' /proc/$(cat own)/status; do sleep 0.01; done").await;
    let go_on = async {
        // A later timeout than the wait's, so that one has passed.
        lease.exec(Command::shell("sleep 600").timeout(Duration::from_millis(100))).await.unwrap();
        sh(&lease, "kill -CONT $(cat supervisor)").await
    };
    let (ended, _) = tokio::join!(process.wait(Duration::from_millis(1)), go_on);
    assert_eq!(ended.unwrap().status.and_then(|status| status.code), Some(3));
    drop(lease);
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_service_outlives_leases_is_saved_meanwhile_and_returns_after_a_restore() {
    let rig = Rig::new("sandbox.idle_timeout = 0\nsandbox.service_save_interval = '100ms'").await;
    let holdover = rig.start().await;
    let lease = holdover.acquire(scope("a")).env("SECRET", "leaked").await.unwrap();
    let pid = lease.start_process("scribe", SCRIBE, Lifetime::Workspace).await.unwrap().pid;
    lease.start_process("job", "echo ran >> job", Lifetime::Workspace).await.unwrap();
    lease.process("job").wait(None).await.unwrap();
    sh(&lease, "sleep 600 &").await;
    lease.release().await.unwrap();

    dictate(&container_of(&holdover, "a").await, "between").await;
    let saved_log = async || {
        String::from_utf8(
            bytes_of(holdover.read_snapshot(&scope("a"), SnapshotRef::Latest, "log").await).await,
        )
        .unwrap()
    };
    until("it is saved with no lease", async || saved_log().await == "start\nbetween\n").await;
    let lease = acquire(&holdover, "a").await;
    assert_eq!(
        (
            lease.process("scribe").info().await.unwrap().pid,
            sh(&lease, "pidof sleep || echo none").await.as_str()
        ),
        (pid, "none")
    );

    let lease = cycle(&holdover, lease).await;
    assert_eq!(saved_log().await, "start\nbetween\nterm\n");
    dictate(&container_of(&holdover, "a").await, "again").await;
    assert!(!lease.process("scribe").stop().await.unwrap().running);
    let lease = cycle(&holdover, lease).await;
    assert_eq!(lease.processes().await.unwrap(), []);
    assert_eq!(sh(&lease, "cat log job").await, "start\nbetween\nterm\nstart\nagain\nterm\nran");
    drop(lease);
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_service_that_ignores_sigterm_is_killed_when_its_timeout_ends_the_sandbox() {
    let rig = Rig::new("sandbox.service_timeout = '300ms'\nsandbox.service_grace = '200ms'").await;
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    lease
        .start_process("stubborn", "trap '' TERM; touch up; sleep 600", Lifetime::Workspace)
        .await
        .unwrap();
    until_exists(&lease, "up").await;
    drop(lease);
    until_state(&holdover, "a", ScopeState::Gone).await;
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_capture_freezes_writers_and_thaws_only_what_it_froze() {
    let rig = Rig::new("").await;
    let (holdover, store) = rig.start_with_faulty_store().await;
    let lease = acquire(&holdover, "a").await;
    // `z` is never behind `a`, nor more than a line ahead, and a capture reads 30 MB between them.
    lease
        .start_process("pair", "while :; do echo >> z; echo >> a; done", Lifetime::Workspace)
        .await
        .unwrap();
    let paused = lease
        .start_process("paused", Command::argv(["sleep", "600"]), Lifetime::Lease)
        .await
        .unwrap()
        .pid;
    sh(&lease, &format!("kill -STOP {paused}; head -c 30000000 /dev/urandom > m")).await;
    store.fail(Op::Put);
    assert_eq!(code(lease.checkpoint().await), "store_failed");
    store.heal();
    let snapshot = lease.checkpoint().await.unwrap().snapshot;

    let files = holdover.list_snapshot(&scope("a"), snapshot, "").await.unwrap();
    assert!(files[2].size - files[0].size <= 1, "{files:?}");
    until("the writer runs on", async || lease.stat("a").await.unwrap().size > files[0].size).await;
    assert_eq!(sh(&lease, &format!("cut -d' ' -f3 /proc/{paused}/stat")).await, "T");
    lease.process("pair").stop().await.unwrap();
    drop(lease);
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_service_runs_on_through_the_end_of_a_command_and_a_crash() {
    let rig = Rig::new("").await;
    rig.cli(&["service", "start", "a", "scribe", "--", "sh", "-c", SCRIBE]).await;
    let container = rig.containers().await.remove(0);
    dictate(&container, "alone").await;
    assert!(rig.cli(&["service", "ls", "a"]).await.contains("scribe  running"));

    let server = Server::start(&rig).await;
    server.acquire("a").await;
    server.kill().await;
    dictate(&container, "orphaned").await;
    let server = Server::start(&rig).await;
    let lease = server.acquire("a").await;
    assert_eq!(
        server.get("/v1/scopes/a/snapshots/latest/files?path=log").await.expect(200),
        "start\nalone\norphaned\n"
    );
    assert_eq!(
        server.get(&format!("{lease}/processes/scribe/output")).await.expect(200),
        json!({"offset": 0, "next_offset": 6, "data": "ready\n"})
    );
    server.release(&lease).await;
    assert!(server.terminate().await.success());

    let holdover = rig.start().await;
    assert_eq!(holdover.close().await.unwrap().serving, [scope("a")]);
    assert_eq!(rig.cli(&["service", "logs", "a", "scribe"]).await, "ready\n");
    rig.cli(&["service", "stop", "a", "scribe"]).await;
    rig.assert_nothing_left().await;
}

#[tokio::test]
async fn a_service_that_cannot_start_again_locks_nobody_out() {
    let rig = Rig::new("").await;
    let holdover = rig.start().await;
    let (mut events, lease) = (holdover.events(), acquire(&holdover, "a").await);
    lease.mkdir("app").await.unwrap();
    lease
        .start_process("web", Command::argv(["sleep", "600"]).cwd("app"), Lifetime::Workspace)
        .await
        .unwrap();
    lease.remove("app").await.unwrap();
    let lease = cycle(&holdover, lease).await;
    next_event(&mut events, |kind| matches!(kind, EventKind::ServiceFailed { .. }).then_some(()))
        .await;
    drop(lease);
    rig.close(holdover).await;
}

/// The name of the next service to fail, and why it did.
async fn next_failure(events: &mut Events) -> (String, String) {
    next_event(events, |kind| match kind {
        EventKind::ServiceFailed { name, error } => Some((name, error.to_string())),
        _ => None,
    })
    .await
}

async fn until_said(sandbox: &Sandbox, name: &str, text: &str) {
    until(&format!("{name} has said {text:?}"), async || {
        let output = sandbox.process(name).output(0).await.unwrap();
        String::from_utf8_lossy(&output.bytes).contains(text)
    })
    .await;
}

#[tokio::test]
async fn a_service_that_fails_is_restarted_stays_visible_and_runs_after_a_rollback() {
    const WEB: &str =
        "sleep 601 & echo up; until [ -e bad ]; do sleep 0.02; done; echo broken; exit 1";
    as_each_user(BUSYBOX, "", async |holdover, lease| {
        let (mut events, scope) = (holdover.events(), lease.scope().clone());
        lease.start_process("web", WEB, Lifetime::Workspace).await.unwrap();
        let good = lease.checkpoint().await.unwrap().snapshot;
        lease.write("bad", "").await.unwrap();
        let (name, why) = next_failure(&mut events).await;
        assert!(name == "web" && why.contains("exited with 1"), "{name}: {why}");
        lease.release().await.unwrap();
        next_failure(&mut events).await;

        let lease = holdover.acquire(scope.clone()).await.unwrap();
        until("it waits for its next try", async || {
            let web = lease.process("web").info().await.unwrap();
            web.state == ProcessState::Restarting
                && web.restarts > 0
                && web.status.unwrap().code == Some(1)
        })
        .await;
        until_said(&lease, "web", "up\nbroken\nup\nbroken\n").await;
        lease.release().await.unwrap();

        holdover.rollback(&scope, good).await.unwrap();
        let lease = holdover.acquire(scope).await.unwrap();
        until_said(&lease, "web", "up\n").await;
        assert_eq!(lease.process("web").output(0).await.unwrap().bytes, "up\n", "the old log");
        lease.process("web").signal(9).await.unwrap();
        until_said(&lease, "web", "up\nup\n").await;
        lease.process("web").stop().await.unwrap();
        assert_eq!(sh(&lease, "pidof sleep || echo none").await, "none");
    })
    .await;
}

#[tokio::test]
async fn a_failing_service_backs_off_and_can_be_stopped_meanwhile() {
    // It must keep its sandbox up even while it has no process.
    let rig = Rig::new("sandbox.idle_timeout = 0").await;
    let server = Server::start(&rig).await;
    let mut events = Sse::open(server.request(reqwest::Method::GET, "/v1/events")).await;
    let began = std::time::Instant::now();
    rig.cli(&["service", "start", "a", "web", "--", "sh", "-c", "echo no; exit 3"]).await;
    for _ in 0..4 {
        assert_eq!(events.until("service_failed").await["code"], "service_failed");
    }
    assert!(began.elapsed() >= Duration::from_millis(500 + 1000 + 2000));
    until("the list says so", async || {
        rig.cli(&["service", "ls", "a"]).await.contains("restarting  3")
    })
    .await;
    assert!(rig.cli(&["service", "logs", "a", "web"]).await.starts_with("no\nno\nno\nno\n"));
    rig.cli(&["service", "stop", "a", "web"]).await;

    let mistyped = ["service", "start", "a", "typo", "--", "nonesuch"];
    assert!(!rig.command(&mistyped).output().await.unwrap().status.success());
    drop(events);
    server.stop(&rig).await;
}

#[tokio::test]
async fn a_daemon_that_is_killed_or_has_lost_its_folder_comes_back() {
    as_each_user(BUSYBOX, "", async |holdover, lease| {
        let mut events = holdover.events();
        lease.mkdir("app").await.unwrap();
        let daemon = Command::shell("setsid sh -c 'sleep 2; echo up; exec sleep 600' &").cwd("app");
        lease.start_process("db", daemon, Lifetime::Workspace).await.unwrap();
        until_said(&lease, "db", "up\n").await;
        sh(&lease, "rmdir app; until killall -9 sleep; do :; done").await;
        assert!(next_failure(&mut events).await.1.contains("signal 9"));
        until_said(&lease, "db", "the working directory").await;

        let lease = cycle(holdover, lease).await;
        until_said(&lease, "db", "the working directory").await;
        lease.mkdir("app").await.unwrap();
        until_said(&lease, "db", "up\n").await;
        lease.process("db").stop().await.unwrap();
    })
    .await;
}

#[tokio::test]
async fn a_daemon_that_fails_at_once_or_dies_with_its_supervisor_is_not_forgotten() {
    let rig = Rig::new("").await;
    let holdover = rig.start().await;
    let (mut events, lease) = (holdover.events(), acquire(&holdover, "a").await);
    let daemon = "sh -c 'while [ $(cut -d\" \" -f4 /proc/$$/stat) = $1 ]; do :; done; [ -e ok ] || exit 3; echo up; exec sleep 600' - $$ &";
    lease.start_process("db", daemon, Lifetime::Workspace).await.unwrap();
    assert!(next_failure(&mut events).await.1.contains('3'));
    lease.write("ok", "").await.unwrap();
    until_said(&lease, "db", "up\n").await;
    lease.exec("kill -9 -1").await.unwrap();
    until_said(&lease, "db", "up\nup\n").await;
    lease.process("db").stop().await.unwrap();
    drop(lease);
    rig.close(holdover).await;
}

#[tokio::test]
async fn no_process_of_a_new_container_has_an_id_that_the_first_ones_would_have_had() {
    as_each_user(BUSYBOX, "", async |holdover, lease| {
        let first: u32 = sh(&lease, "echo $$").await.parse().unwrap();
        let lasting = sh(&lease, "ls /proc/1/task | sort -n | head -n 8 | tail -n 1").await;
        assert!(first > 256 && lasting.parse::<u32>().unwrap() < 256, "{first} {lasting}");

        let daemon = "kill -0 $(cat db.pid) && exit 1; echo $$ > db.pid; echo up; exec sleep 600";
        lease.start_process("db", daemon, Lifetime::Workspace).await.unwrap();
        until_said(&lease, "db", "up\n").await;
        let lease = cycle(holdover, lease).await;
        until_said(&lease, "db", "up\n").await;
        lease.process("db").stop().await.unwrap();
    })
    .await;
}

#[tokio::test]
async fn a_service_that_takes_every_process_can_be_read_and_stopped() {
    const HOG: &str = "import threading, time
while True:
    try: threading.Thread(target=time.sleep, args=[600]).start()
    except RuntimeError: print('full', flush=True); time.sleep(0.001)";
    as_each_user(DEBIAN, "sandbox.pids = 48", async |holdover, lease| {
        let hog = Command::argv(["python3", "-c", HOG]);
        lease.start_process("hog", hog, Lifetime::Workspace).await.unwrap();
        until_said(&lease, "hog", "full").await;
        until("no command can start", async || {
            lease.exec("true").await.is_err_and(|error| error.code() == "exhausted")
        })
        .await;
        lease.write("file", "kept").await.unwrap();
        lease.release().await.unwrap();

        let lease = holdover.acquire(lease.scope().clone()).await.unwrap();
        for read in futures_util::future::join_all((0..20).map(|_| lease.read("file"))).await {
            assert_eq!(read.unwrap(), b"kept");
        }
        assert!(lease.processes().await.unwrap()[0].running);
        lease.process("hog").stop().await.unwrap();
        assert_eq!(sh(&lease, "stat -c %u file").await, sh(&lease, "id -u").await);
    })
    .await;
}

#[tokio::test]
async fn a_service_gets_sigterm_before_the_child_that_it_waits_for() {
    let rig = Rig::new("").await;
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    for number in 0..12 {
        let script = format!(
            "trap 'touch ended/{number}; exit' TERM; mkdir -p ended; sleep 600 & first=$!; for _ in $(seq 10); do sleep 600 & done; touch up-{number}; wait $first"
        );
        lease.start_process(number.to_string(), script, Lifetime::Workspace).await.unwrap();
        until_exists(&lease, &format!("up-{number}")).await;
    }
    drop(lease);
    holdover.stop(&scope("a")).await.unwrap();
    let ended = holdover.list_snapshot(&scope("a"), holdover::SnapshotRef::Latest, "ended").await;
    assert_eq!(ended.unwrap().len(), 12);
    rig.close(holdover).await;
}

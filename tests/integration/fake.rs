//! The fake: its controls, and its likeness to a real sandbox.

use std::time::{Duration, UNIX_EPOCH};

use futures_util::{StreamExt, TryStreamExt};
use holdover::testing::Fake;
use holdover::{
    Command, FileInfo, FileKind, Holdover, Lease, Lifetime, Search, Start, WriteOptions,
};

use crate::support::*;

async fn fake() -> (Holdover, Fake) {
    let holdover = Holdover::fake().await.unwrap();
    let fake = Fake::of(&holdover).unwrap();
    (holdover, fake)
}

#[tokio::test]
async fn scripts_stand_in_for_programs() {
    let (holdover, fake) = fake().await;
    fake.reply("pytest", "older");
    fake.script("pytest", async |run| {
        run.write("report", run.stdin().await).unwrap();
        run.stdout(format!("{} {} {}", run.scope(), run.cwd().display(), run.env("KEY").unwrap()));
        run.stderr("1 failed");
        1
    });
    fake.script("assert", async |run| run.text().parse().expect("on purpose"));
    let lease = holdover.acquire(scope("a")).env("KEY", "value").await.unwrap();
    lease.mkdir("app").await.unwrap();
    let output =
        lease.exec(Command::argv(["pytest", "-q"]).cwd("app").stdin("input")).await.unwrap();
    assert_eq!(
        (output.status.code, &*output.stdout_text(), &*output.stderr_text()),
        (Some(1), "a /workspace/app value", "1 failed")
    );
    let unscripted = lease.exec("make").await.unwrap();
    assert!(
        unscripted.status.code == Some(127)
            && unscripted.stderr_text().contains("no script for \"make\"")
    );
    assert_eq!(lease.exec("assert").await.unwrap().status.code, Some(101));
    assert_eq!(fake.commands(&scope("a")), ["pytest -q", "make", "assert"]);

    let files = [("app/report".into(), b"input".into())].into();
    assert_eq!(fake.files(&scope("a")).await.unwrap(), files);
    assert!(fake.saved_files(&scope("a")).await.unwrap().is_empty());
    drop(lease);
    holdover.stop(&scope("a")).await.unwrap();
    assert_eq!(fake.files(&scope("a")).await.unwrap(), files);
    assert_eq!(holdover.gc().await.unwrap().skipped.len(), 0);
    assert!(holdover.verify(None).await.unwrap().damaged.is_empty());
    holdover.close().await.unwrap();
}

#[tokio::test]
async fn it_injects_a_failed_save_a_forced_release_and_a_lost_sandbox() {
    let ((holdover, fake), a) = (fake().await, scope("a"));
    let lease = acquire(&holdover, "a").await;
    lease.write("file", "kept").await.unwrap();
    fake.fail_saves(&a);
    acquire(&holdover, "other").await.release().await.unwrap();
    lease.release().await.unwrap_err();
    assert!(holdover.fork(&a, holdover::SnapshotRef::Latest, "stale").await.is_err());

    let lease = acquire(&holdover, "a").await;
    assert!(lease.unsaved());
    assert_eq!(code(holdover.fork(&a, holdover::SnapshotRef::Latest, "stale").await), "unsaved");
    fake.mend_saves(&a);
    let hold = lease.hold("flush").await.unwrap();
    fake.force_release(&a).await.unwrap();
    assert_eq!(code(hold.write("late", "").await), "lease_ended");
    let receipt = lease.release().await.unwrap();
    assert!(receipt.forced && receipt.abandoned_holds == ["flush"]);
    assert_eq!(code(fake.force_release(&a).await), "invalid_request");

    let lease = acquire(&holdover, "a").await;
    lease.write("file", "lost").await.unwrap();
    fake.lose_sandbox(&a).await.unwrap();
    assert_eq!(
        (code(lease.read("file").await), code(lease.release().await)),
        ("sandbox_lost", "sandbox_lost")
    );
    let lease = acquire(&holdover, "a").await;
    assert_eq!(
        (lease.start(), lease.read("file").await.unwrap()),
        (Start::Restored, b"kept".into())
    );
    lease.release().await.unwrap();
    fake.lose_sandbox(&a).await.unwrap();
    assert_eq!(acquire(&holdover, "a").await.start(), Start::Restored);
}

async fn commands_and_processes_have_input_limits_and_signals(image: &str) {
    let rig = Rig::on(image, "").await;
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    let large = vec![b'x'; 3 << 20];
    let cut = lease.exec(Command::shell("cat").stdin(large.clone()).max_output(5)).await.unwrap();
    assert_eq!((cut.stdout.as_slice(), cut.status.truncated), (&b"xxxxx"[..], true));
    assert!(
        lease
            .exec(Command::shell("cat").stdin(large.clone()).max_output(u64::MAX))
            .await
            .unwrap()
            .stdout
            == large
    );
    let slow =
        lease.exec(Command::shell("sleep 600").timeout(Duration::from_millis(20))).await.unwrap();
    assert!(slow.status.timed_out && slow.status.signal == Some(9));
    assert_eq!(code(lease.exec(Command::shell("true").cwd("missing")).await), "file_not_found");

    lease.start_process("copy", "cat", Lifetime::Lease).await.unwrap();
    assert_eq!(code(lease.start_process("copy", "cat", Lifetime::Lease).await), "process_exists");
    let copy = lease.process("copy");
    copy.write_stdin("hello").await.unwrap();
    copy.close_stdin().await.unwrap();
    assert!(copy.wait(None).await.unwrap().status.unwrap().success());
    assert_eq!(copy.output(2).await.unwrap().bytes, "llo");
    lease.start_process("idle", Command::argv(["sleep", "600"]), Lifetime::Lease).await.unwrap();
    lease.process("idle").signal(15).await.unwrap();
    assert_eq!(lease.process("idle").wait(None).await.unwrap().status.unwrap().signal, Some(15));
    assert_eq!(code(lease.process("none").info().await), "process_not_found");
    assert_eq!(code(lease.connect(80).await), "port_closed");
    assert_eq!(cycle(&holdover, lease).await.processes().await.unwrap(), []);
    rig.close(holdover).await;
}

async fn seeds_synced_folders_set_up_and_imports_reach_the_sandbox(image: &str) {
    let host = tempfile::tempdir().unwrap();
    let put = |name: &str| std::fs::write(host.path().join(name), name).unwrap();
    put("first");
    let copies = |to| format!("[{{ from = {:?}, to = '/workspace/{to}' }}]", host.path());
    let settings = format!(
        "sandbox.seed = {}\nsandbox.sync = {}\nsandbox.setup = ['cat seeded/first > made']",
        copies("seeded"),
        copies("synced")
    );
    let rig = Rig::on(image, &settings).await;
    let holdover = rig.start().await;
    turn(&holdover, "a", "echo x > synced/stray").await;
    put("second");
    let lease = acquire(&holdover, "a").await;
    assert_eq!(everything(&lease, "").await.len(), 6);
    lease.release().await.unwrap();
    let tar = bytes_of(holdover.export(&scope("a"), 2, "/workspace").await).await;
    holdover.import(&scope("b"), None, once(tar)).await.unwrap();
    assert_eq!(
        turn(&holdover, "b", "cat made; cat synced/second; echo x > new").await,
        "firstsecond"
    );
    assert_eq!(saved(&holdover, "b", "latest", "new").await, "x\n");
    rig.close(holdover).await;
}

on_both!(
    commands_and_processes_have_input_limits_and_signals,
    seeds_synced_folders_set_up_and_imports_reach_the_sandbox,
);

/// What is the same on every filesystem.
fn essence(file: FileInfo) -> String {
    let size = if file.kind == FileKind::Directory { 0 } else { file.size };
    let is_set = file.kind == FileKind::File && file.modified == UNIX_EPOCH;
    format!("{:?} {:?} {size} {:o} {:?} {is_set}", file.name, file.kind, file.mode, file.target)
}

async fn everything(lease: &Lease, folder: &str) -> Vec<String> {
    let mut all = Vec::new();
    for path in lease.glob(&format!("{folder}**"), 10_000).await.unwrap().items {
        let content =
            lease.read(&path).await.map(|bytes| blake3::hash(&bytes)).map_err(|error| error.code());
        all.push(format!("{path:?} {} {content:?}", essence(lease.stat(&path).await.unwrap())));
    }
    all
}

fn tar_with_symlink(name: &str, target: &str) -> Vec<u8> {
    let (mut tar, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
    header.set_entry_type(tar::EntryType::Symlink);
    header.set_size(0);
    header.set_mode(0o777);
    header.set_uid(0);
    header.set_gid(0);
    tar.append_link(&mut header, name, target).unwrap();
    tar.into_inner().unwrap()
}

/// Makes the file call that `seed` decides, and describes its outcome.
async fn random_call(lease: &Lease, seed: u64) -> String {
    let random = &mut fastrand::Rng::with_seed(seed);
    let mut path = || {
        let start =
            ["", "", "", "", "./", "/workspace/", "/tmp/x/", "~/x/", "cache/"][random.usize(..9)];
        let names =
            Vec::from_iter((0..random.u8(1..4)).map(|_| ["a", "b", "c"][random.usize(..3)]));
        format!("{start}{}{}", names.join("/"), if random.u8(..12) == 0 { "/" } else { "" })
    };
    let (one, other) = (path(), path());
    let text = format!("line {seed}\r\nline\r\n").repeat([0, 1, 1, 1, 1, 9000][random.usize(..6)]);
    let done = |()| String::new();
    let (call, outcome) = match random.u8(..20) {
        0..3 => ("write", lease.write(&one, text).await.map(done)),
        3 => ("append", lease.append(&one, text).await.map(done)),
        4 => {
            let options = WriteOptions::default().mode(0o700).modified(UNIX_EPOCH);
            ("write_stream", lease.write_stream(&one, once(text), options).await.map(done))
        }
        5 => ("read_lines", lease.read_lines(&one, 2, 3).await.map(|lines| format!("{lines:?}"))),
        6 => {
            let read = async {
                lease.open_range(&one, 3, Some(9)).await?.map_ok(Vec::from).try_concat().await
            };
            ("open_range", read.await.map(|bytes| format!("{bytes:?}")))
        }
        7 => ("edit", lease.edit(&one, "\nline\n", "\nedited\n").await.map(done)),
        8 => ("stat", lease.stat(&one).await.map(essence)),
        9 => ("list", lease.list(&one).await.map(|files| files.into_iter().map(essence).collect())),
        10 | 11 => ("mkdir", lease.mkdir(&one).await.map(done)),
        12 | 13 => ("rename", lease.rename(&one, &other).await.map(done)),
        14 => ("remove", lease.remove(&one).await.map(done)),
        15 => ("remove_all", lease.remove_all(&one).await.map(done)),
        16 => {
            let search = Search::literal("line").path(&one).limit(5);
            ("search", lease.search(search).await.map(|found| format!("{found:?}")))
        }
        17 => {
            let tar = tar_with_symlink(
                ["a", "b"][random.usize(..2)],
                ["c", "b/a", "/workspace/c"][random.usize(..3)],
            );
            ("link", lease.put_tar(&one, once(tar)).await.map(done))
        }
        _ => {
            let copy = async {
                let tar =
                    lease.get_tar(&one).await?.map(|chunk| chunk.unwrap().to_vec()).concat().await;
                lease.put_tar(&other, once(tar)).await
            };
            ("copy", copy.await.map(done))
        }
    };
    format!("{call} {one} {other}: {:?}", outcome.map_err(|error| error.code()))
}

#[tokio::test]
async fn random_file_calls_do_the_same_on_the_fake_as_on_docker() {
    let settings = "sandbox.exclude = ['/workspace/cache']";
    let rigs = [Rig::new(settings).await, Rig::on(FAKE, settings).await];
    let (real, fake) = (rigs[0].start().await, rigs[1].start().await);
    let mut leases = (acquire(&real, "a").await, acquire(&fake, "a").await);
    let mut worked = 0;
    for seed in 0..3000 {
        let outcome = random_call(&leases.0, seed).await;
        assert_eq!(outcome, random_call(&leases.1, seed).await, "call {seed}");
        worked += u64::from(outcome.contains("Ok("));
        if seed % 100 == 99 {
            let changed = async |lease: &Lease| lease.checkpoint().await.unwrap().snapshot;
            assert_eq!(changed(&leases.0).await, changed(&leases.1).await);
        }
        if seed % 1000 == 999 {
            leases = tokio::join!(cycle(&real, leases.0), cycle(&fake, leases.1));
        }
        for folder in ["", "/tmp/x/", "/root/x/"].into_iter().filter(|_| seed % 50 == 49) {
            assert_eq!(
                everything(&leases.0, folder).await,
                everything(&leases.1, folder).await,
                "after call {seed}"
            );
        }
    }
    assert!(worked > 600, "only {worked} calls worked");
    assert_eq!(code(Fake::of(&real)), "invalid_request");
    drop(leases);
    tokio::join!(rigs[0].close(real), rigs[1].close(fake));
}

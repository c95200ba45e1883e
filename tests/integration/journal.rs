//! A save follows the guest's journal wherever that is exact, and walks wherever it is not.

use std::collections::BTreeMap;
use std::io::Read;

use holdover::{EventKind, Holdover, Lease, Lifetime, SnapshotRef};

use crate::support::*;

/// By path: the mode, and the content or the target.
fn entries_of(tar: &[u8]) -> BTreeMap<String, (u32, Vec<u8>)> {
    let describe = |entry: std::io::Result<tar::Entry<_>>| {
        let mut entry = entry.unwrap();
        let clean = |path: &[u8]| String::from_utf8_lossy(path).trim_matches(['.', '/']).to_owned();
        let mut content =
            entry.link_name_bytes().map(|it| clean(&it).into_bytes()).unwrap_or_default();
        entry.read_to_end(&mut content).unwrap();
        (clean(&entry.path_bytes()), (entry.header().mode().unwrap(), content))
    };
    tar::Archive::new(tar).entries().unwrap().map(describe).collect()
}

/// Saves, checks that the snapshot has `folder` as it is, and says whether the journal was followed.
async fn save(holdover: &Holdover, lease: &Lease, folder: &str, context: &str) -> bool {
    let before = journaled_saves(holdover).await;
    let snapshot = lease.checkpoint().await.unwrap().snapshot;
    let saved = bytes_of(holdover.export(lease.scope(), snapshot, folder).await).await;
    let pack = format!("tar -c --sort=name --exclude=./cache -C {folder} .");
    let (mut saved, live) =
        (entries_of(&saved), entries_of(&lease.exec(pack).await.unwrap().stdout));
    saved.retain(|path, _| !path.starts_with("cache"));
    let differing = Vec::from_iter(
        saved.keys().chain(live.keys()).filter(|it| saved.get(*it) != live.get(*it)),
    );
    assert!(differing.is_empty(), "{differing:?} in {folder} after {context}");
    journaled_saves(holdover).await > before
}

/// Saves until no file is too new for its times to be trusted, which would hide a gap in the journal.
async fn settle(lease: &Lease) {
    for _ in 0..2 {
        sh(lease, "sleep 0.02").await;
        lease.checkpoint().await.unwrap();
    }
}

const FILES: &str = "rm -rf f d x y cache; mkdir -p d/e cache/deep; echo one > f; echo one > d/e/f; echo two > x; ln x y";

const PYTHON: &str = "import array, mmap, os, socket, sys
def mapped(name):
    file = open(name, 'r+b'); return file, mmap.mmap(file.fileno(), 0)";

fn python(script: &str) -> String {
    format!("python3 -Bu -c \"{PYTHON}\n{script}\"")
}

#[tokio::test]
async fn no_kind_of_write_escapes_a_save() {
    let unnamed = "fd = os.open('.', os.O_TMPFILE | os.O_WRONLY, 0o644); here = os.open('.', os.O_RDONLY)
os.link(f'/proc/self/fd/{fd}', 'named', dst_dir_fd=here, follow_symlinks=True); os.write(fd, b'late')";
    let (follows, walks) = (true, false);
    let cases = [
        ("echo more >> d/e/f".into(), follows),
        ("echo ONE | dd of=f conv=notrunc status=none; touch -r x f".into(), follows),
        ("echo new > draft; mv draft f".into(), follows),
        ("mv f d/e/moved; chmod 700 d; ln -s nowhere f; mkfifo d/pipe".into(), follows),
        ("rm -r d".into(), follows),
        ("truncate -s 2 f; fallocate -l 9 d/e/f; touch -a x.absent".into(), follows),
        (python("os.truncate('f', 1)"), follows),
        (python("file, memory = mapped('f'); file.close(); memory[0] = 33"), follows),
        // fuse-overlayfs has no such files.
        (format!("[ $top = /tmp ] || {}", python(unnamed)), follows),
        ("echo more >> y".into(), walks),
        ("rm x".into(), walks),
        (
            format!(
                "ln f g; {}; echo more >> d/e/f; rm d/e/f",
                python(
                    "import ctypes; assert ctypes.CDLL(None).renameat2(-100, b'g', -100, b'd/e/f', 2) == 0"
                )
            ),
            walks,
        ),
        ("ln f brief; echo more >> brief; rm brief".into(), walks),
        ("ln f brief; echo more >> brief; mv brief other; mv d/e/f other".into(), walks),
        ("mkdir new; ln f new/link; echo more >> new/link; rm -r new".into(), walks),
        ("ln f cache/deep/link; echo more >> cache/deep/link; rm cache/deep/link".into(), walks),
        ("mv d renamed; echo more >> renamed/e/f; mv renamed d".into(), walks),
        (
            python(
                "a, b = open('f', 'ab', 0), open('d/e/f', 'ab', 0)\nfor _ in range(9000): a.write(b'a'); b.write(b'b')\nopen('last', 'w')",
            ),
            walks,
        ),
    ];
    let rig = Rig::on(DEBIAN, "sandbox.exclude = ['/workspace/cache', '/tmp/cache']").await;
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    for (script, is_followed) in cases {
        let both = |script: &str| format!("for top in /tmp /workspace; do cd $top; {script}\ndone");
        sh(&lease, &both(&format!("rm -f named other last; {FILES}"))).await;
        settle(&lease).await;
        sh(&lease, &both(&script)).await;
        assert_eq!(save(&holdover, &lease, "/workspace", &script).await, is_followed, "{script}");
        save(&holdover, &lease, "/tmp", &script).await;
    }
    // Through folders that a first look would take for watched.
    let brief =
        |folder| format!("ln f {folder}/link; echo more >> {folder}/link; rm {folder}/link");
    for (top, steps) in [
        ("/tmp", vec![format!("{}; rm -r /usr/share/doc", brief("/usr/share/doc"))]),
        (
            "/workspace",
            vec![
                "rm -r cache; mv d cache".into(),
                "mkdir cache/e/new".into(),
                brief("cache/e/new"),
            ],
        ),
    ] {
        for script in steps {
            settle(&lease).await;
            sh(&lease, &format!("cd {top}; {script}")).await;
            save(&holdover, &lease, top, &script).await;
        }
    }
    lease.release().await.unwrap();
    holdover.stop(&scope("a")).await.unwrap();
    assert_eq!(metric(&holdover, "missed_changes_total").await, 0);
    rig.close(holdover).await;
}

#[tokio::test]
async fn what_a_service_writes_in_silence_is_saved() {
    // Each has a way to write `f` that gives no event, and whether the journal can follow it.
    let services = [
        ("file, memory = mapped('f')", "memory[0] = count", true),
        (
            "os.link('f', 'gone'); file, memory = mapped('gone'); os.remove('gone')",
            "memory[0] = count",
            false,
        ),
        (
            "ours, theirs = socket.socketpair(); socket.send_fds(ours, [b'x'], [fd := os.open('f', os.O_RDWR)]); os.close(fd)",
            "_, [fd], *_ = socket.recv_fds(theirs, 1, 1); socket.send_fds(ours, [b'x'], [fd])
    memory = mmap.mmap(fd, 0); memory[0] = count; memory.close(); os.close(fd)",
            false,
        ),
    ];
    let rig = Rig::on(DEBIAN, "").await;
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    for (set_up, write, is_followed) in services {
        sh(&lease, FILES).await;
        let script = format!(
            "{set_up}\nfor count in range(65, 91):\n    print(end='.'); input()\n    {write}"
        );
        lease.start_process("writer", python(&script), Lifetime::Workspace).await.unwrap();
        let writer = lease.process("writer");
        let until_waiting = async |times: usize| {
            until("it waits", async || {
                writer.output(0).await.unwrap().bytes.ends_with(".".repeat(times).as_bytes())
            })
            .await
        };
        until_waiting(1).await;
        for round in 2..5 {
            settle(&lease).await;
            writer.write_stdin("\n").await.unwrap();
            until_waiting(round).await;
            assert_eq!(
                save(&holdover, &lease, "/workspace", &script).await,
                is_followed,
                "{script}"
            );
        }
        writer.stop().await.unwrap();
    }
    drop(lease);
    rig.close(holdover).await;
}

/// The guest trusts its own temporary files to be no links, so this change gets past the journal.
async fn change_in_silence(holdover: &Holdover, name: &str) {
    let lease = acquire(holdover, name).await;
    sh(&lease, "echo one > f").await;
    settle(&lease).await;
    let container = container_of(holdover, name).await;
    let link = format!(".holdover-{}-link", container.rsplit('-').next().unwrap());
    sh(&lease, &format!("ln f {link}; echo two >> {link}; rm {link}")).await;
    let receipt = lease.release().await.unwrap();
    assert_eq!(saved(holdover, name, &receipt.snapshot.to_string(), "f").await, "one\n");
}

#[tokio::test]
async fn a_walk_finds_what_the_journal_missed_before_a_container_goes_and_once_it_is_idle() {
    let rig = Rig::new("").await;
    let holdover = rig.start().await;
    let mut events = holdover.events();
    for name in ["idle", "stopped"] {
        change_in_silence(&holdover, name).await;
    }
    holdover.stop(&scope("stopped")).await.unwrap();
    for (name, total) in [("stopped", 1), ("idle", 2)] {
        let missed = |kind| {
            if let EventKind::ChangesMissed { paths, .. } = kind { Some(paths) } else { None }
        };
        assert_eq!(next_event(&mut events, missed).await, ["/workspace/f"]);
        next_event(&mut events, |kind| {
            matches!(kind, EventKind::Saved(_) | EventKind::SandboxEnded { .. }).then_some(())
        })
        .await;
        let latest =
            bytes_of(holdover.read_snapshot(&scope(name), SnapshotRef::Latest, "f").await).await;
        assert_eq!(
            (latest.as_slice(), metric(&holdover, "missed_changes_total").await),
            (&b"one\ntwo\n"[..], total)
        );
    }
    rig.close(holdover).await;
}

#[tokio::test]
async fn with_no_inotify_quota_left_every_save_walks() {
    let rig = Rig::on(DEBIAN, "").await;
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    let container = container_of(&holdover, "a").await;
    // The user under which this sandbox's guest has its watches counted.
    let token = u64::from_str_radix(container.rsplit('-').next().unwrap(), 16).unwrap();
    let hog = format!(
        "import ctypes, resource, time; resource.setrlimit(7, (resource.getrlimit(7)[1],) * 2)
os.setuid({}); make = ctypes.CDLL(None).inotify_init
while make() >= 0: pass
print('full'); time.sleep(600)",
        0x7000_0000 + token % 0x0f00_0000
    );
    lease.start_process("hog", python(&hog), Lifetime::Lease).await.unwrap();
    until("the quota is used up", async || {
        !lease.process("hog").output(0).await.unwrap().bytes.is_empty()
    })
    .await;
    for script in [FILES, "echo more >> d/e/f", "rm f"] {
        sh(&lease, script).await;
        assert!(!save(&holdover, &lease, "/workspace", script).await);
    }
    assert_eq!(code(lease.watch("").await), "exhausted");
    // Another sandbox has a quota of its own.
    for _ in 0..2 {
        turn(&holdover, "b", "date >> f").await;
    }
    assert_eq!(journaled_saves(&holdover).await, 1);
    drop(lease);
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_large_folder_that_changes_a_little_is_stored_as_if_it_were_saved_whole() {
    let rig = Rig::new("").await;
    let holdover = rig.start().await;
    let mut lease = acquire(&holdover, "a").await;
    sh(&lease, "seq 4000 | xargs touch").await;
    let whole = lease.checkpoint().await.unwrap().bytes_written;
    let steps = [
        "echo > 2000; rm 1 999; touch 0 zebra",
        "rm 1* 3*",
        "seq 700 900 | xargs -I N touch N.new",
        "rm [2-8]* 9??",
        "seq 90 | xargs touch",
    ];
    for (number, script) in steps.into_iter().enumerate() {
        sh(&lease, script).await;
        let receipt = lease.checkpoint().await.unwrap();
        assert!(number > 0 || receipt.bytes_written < whole / 2, "{receipt:?} of {whole}");
        let files = holdover.snapshots(&scope("a")).await.unwrap()[0].files;
        assert_eq!(sh(&lease, "ls | wc -l").await, files.to_string());
        // A guest that has started again sends everything.
        docker(&["restart", &container_of(&holdover, "a").await]).await;
        drop(lease.release().await);
        lease = acquire(&holdover, "a").await;
        assert_eq!(lease.checkpoint().await.unwrap().snapshot, receipt.snapshot, "{script}");
    }
    drop(lease);
    rig.close(holdover).await;
}

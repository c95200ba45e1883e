//! Leases that last: saving by themselves, and pausing.

use std::time::Duration;

use futures_util::StreamExt;
use holdover::{Ending, Error, EventKind, Holdover, Lifetime, Origin, ScopeState, SnapshotRef};

use crate::support::*;

async fn until_saved(holdover: &Holdover, path: &str, content: &str) {
    until(&format!("{path} is saved"), async || {
        let Ok(chunks) = holdover.read_snapshot(&scope("a"), SnapshotRef::Latest, path).await
        else {
            return false;
        };
        // It may be collected under the reader.
        chunks.map(|chunk| chunk.unwrap_or_default().to_vec()).concat().await == content.as_bytes()
    })
    .await;
}

async fn origins(holdover: &Holdover) -> Vec<Origin> {
    holdover.snapshots(&scope("a")).await.unwrap().iter().map(|snapshot| snapshot.origin).collect()
}

/// Changes a file in a way that moves no time of it, after the first.
const MAPPER: &str = r#"
import mmap, sys
file = open("mapped", "w+b"); file.truncate(1)
page = mmap.mmap(file.fileno(), 1)
for line in sys.stdin: page[0] = ord(line[0])
"#;

#[tokio::test]
async fn every_kind_of_write_is_saved_unasked_and_each_save_replaces_the_last() {
    let rig = Rig::on(DEBIAN, "").await;
    let holdover = rig.start().await;
    let lease = holdover.acquire(scope("a")).autosave().await.unwrap();
    let mapper = holdover::Command::argv(["python3", "-Bc", MAPPER]);
    lease.start_process("mapper", mapper, Lifetime::Lease).await.unwrap();
    for letter in ["a", "b"] {
        lease.process("mapper").write_stdin(format!("{letter}\n")).await.unwrap();
        until_saved(&holdover, "mapped", letter).await;
    }
    lease.process("mapper").stop().await.unwrap();
    sh(&lease, "head -c 3000000 /dev/urandom > large; printf done > mark").await;
    until_saved(&holdover, "mark", "done").await;
    // A folder of the image that nothing has touched has no watch.
    sh(&lease, "rm large; (sleep 0.1; printf late > /usr/share/doc/new) >/dev/null 2>&1 &").await;
    until_saved(&holdover, "/usr/share/doc/new", "late").await;
    until("the earlier ones are collected", async || {
        let stored = holdover.status(&scope("a")).await.unwrap().stored_bytes;
        origins(&holdover).await == [Origin::Autosave] && stored < 1_000_000
    })
    .await;

    let receipt = lease.release().await.unwrap();
    assert!(!receipt.forced);
    turn(&holdover, "a", "rm mark").await;
    holdover.gc().await.unwrap();
    assert_eq!(origins(&holdover).await, [Origin::Turn; 2]);
    assert_eq!(saved(&holdover, "a", &receipt.snapshot.to_string(), "mark").await, "done");
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_collection_that_is_cut_short_in_a_lease_is_finished_without_another_save() {
    let rig = Rig::new("").await;
    let (holdover, store) = rig.start_with_faulty_store().await;
    let lease = holdover.acquire(scope("a")).autosave().await.unwrap();
    let status = async || holdover.status(&scope("a")).await.unwrap();
    lease.write_stream("large", noise(1, 8 << 20), Default::default()).await.unwrap();
    until("it is saved", async || status().await.stored_bytes > 8 << 20).await;
    let next = status().await.snapshot.unwrap() + 1;

    store.gate(&[Op::Put]);
    sh(&lease, "truncate -s 1M large").await;
    store.until_gated().await;
    // Up to where the earlier save is dropped, and its pack is still to be compacted.
    while numbers(&holdover, "a").await != [next] {
        store.let_one_pass();
        store.until_gated().await;
    }
    store.fail(Op::Put);
    store.let_one_pass();
    until("that fails", async || holdover.metrics().await.unwrap().contains(r#"stage="gc""#)).await;
    store.heal();
    until("the pack is compacted", async || status().await.stored_bytes < 4 << 20).await;
    drop(lease);
    rig.close(holdover).await;
}

#[tokio::test]
async fn an_idle_lease_is_not_saved_again_and_saving_keeps_no_lease_from_expiring() {
    let rig = Rig::new("").await;
    let holdover = rig.start().await;
    let (mut events, ttl) = (holdover.events(), Duration::from_secs(3));
    let idle = holdover.acquire(scope("a")).autosave().await.unwrap();
    sh(&idle, "printf text > file; sleep 600 >>log 2>&1 &").await;
    until_saved(&holdover, "file", "text").await;
    idle.checkpoint().await.unwrap();
    let scans = async || {
        journaled_saves(&holdover).await + metric(&holdover, r#"scans_total{by="walk"}"#).await
    };
    let before = scans().await;
    // Its expiry is the clock.
    let clock = holdover.acquire(scope("clock")).ttl(ttl).await.unwrap();
    clock.outcome().await.unwrap();
    assert_eq!(scans().await, before + 1, "only the other lease was saved");

    let busy = holdover.acquire(scope("b")).ttl(ttl).autosave().await.unwrap();
    sh(&busy, "while :; do echo >> file; sleep 0.1; done >/dev/null 2>&1 &").await;
    for _ in [&clock, &busy] {
        let reason = next_event(&mut events, |kind| {
            if let EventKind::LeaseEnded { reason, .. } = kind { Some(reason) } else { None }
        });
        assert_eq!(reason.await, Ending::Expired);
    }
    drop(idle);
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_sandbox_that_has_fallen_still_is_saved_after_whatever_stirs_it() {
    let rig = Rig::new("").await;
    let holdover = rig.start().await;
    let lease = holdover.acquire(scope("a")).autosave().await.unwrap();
    // It writes only at its restart, and no call comes in between.
    let service = "test -e tried || { touch tried; exit 1; }; printf service > file";
    for cause in ["call", "command", "spare", "service"] {
        // Its expiry is the clock: the guest looks once a second.
        let clock = holdover.acquire(scope("clock")).ttl(Duration::from_secs(2)).await.unwrap();
        clock.outcome().await.unwrap();
        match cause {
            "call" => lease.write("file", cause).await.unwrap(),
            "command" => {
                drop([sh(&lease, "true").await, sh(&lease, "printf command > file").await])
            }
            "spare" => drop(sh(&lease, "printf spare > file").await),
            _ => drop(lease.start_process("again", service, Lifetime::Workspace).await.unwrap()),
        }
        until_saved(&holdover, "file", cause).await;
    }
    drop(lease);
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_paused_lease_is_frozen_and_gives_way_to_its_scopes_next_caller_or_to_time() {
    let rig = Rig::new("templates.brief.idle_timeout = '10ms'\nsandbox.service_grace = 0").await;
    let holdover = rig.start().await;
    let states = async || {
        let all = holdover.processes(&scope("a")).await.unwrap();
        String::from_iter(
            all.iter().filter(|it| it.command == "sleep 600").map(|it| it.state.as_str()),
        )
    };
    let lease = acquire(&holdover, "a").await;
    let sleep = || holdover::Command::argv(["sleep", "600"]);
    lease.start_process("service", sleep(), Lifetime::Workspace).await.unwrap();
    let mut command = lease.stream(sleep()).await.unwrap();
    let pid = command.pid().await.unwrap();
    until("both sleep", async || states().await == "SS").await;
    assert_eq!(sh(&lease, &format!("printf text > file; cat /proc/{pid}/comm")).await, "sleep");

    let receipt = lease.pause().await.unwrap();
    assert_eq!(saved(&holdover, "a", &receipt.snapshot.to_string(), "file").await, "text");
    until_state(&holdover, "a", ScopeState::Paused).await;
    assert_eq!(states().await, "TT");
    lease.resume().await.unwrap();
    until("they run", async || states().await == "SS").await;

    lease.pause().await.unwrap();
    let next = acquire(&holdover, "a").await;
    assert!(matches!(lease.resume().await, Err(Error::LeaseEnded(Ending::Evicted))));
    assert!(!lease.outcome().await.unwrap().forced && command.next().await.unwrap().is_err());
    until("only the service runs", async || states().await == "S").await;
    next.process("service").stop().await.unwrap();
    drop(next);

    let brief = holdover.acquire(scope("b")).template("brief").await.unwrap();
    brief.pause().await.unwrap();
    brief.outcome().await.unwrap();
    rig.close(holdover).await;
}

#[tokio::test]
async fn work_that_begins_during_a_pause_is_waited_for() {
    let rig = Rig::new("").await;
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    let mut frozen = lease.stream("sleep 600").await.unwrap();
    frozen.pid().await.unwrap();
    lease.pause().await.unwrap();
    let (sender, chunks) = tokio::sync::mpsc::channel::<std::io::Result<bytes::Bytes>>(1);
    let chunks = futures_util::stream::unfold(chunks, async |mut chunks| {
        chunks.recv().await.map(|it| (it, chunks))
    });
    let interfere = async {
        // The second has room only once the write has begun.
        for _ in 0..2 {
            sender.send(Ok("x".into())).await.unwrap();
        }
        let next = tokio::spawn(holdover.acquire(scope("a")).into_future());
        until_state(&holdover, "a", ScopeState::Draining).await;
        drop(sender);
        next.await.unwrap().unwrap()
    };
    let (written, next) =
        tokio::join!(lease.write_stream("late", Box::pin(chunks), Default::default()), interfere);
    written.unwrap();
    assert!(!lease.outcome().await.unwrap().forced);
    assert_eq!(sh(&next, "cat late").await, "xx");
    drop(next);
    rig.close(holdover).await;
}

//! Following a folder's changes.

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use holdover::FileEventKind::{self, Attributes, Created, Modified, Moved, Overflow, Removed};
use holdover::{FileEvent, Result};
use reqwest::Method;
use serde_json::json;

use crate::support::*;

on_both!(a_watch_follows_file_calls_and_does_not_delay_a_release);

type Changes = BoxStream<'static, Result<FileEvent>>;

/// All that comes up to and with this change.
async fn until_change(
    changes: &mut Changes,
    kind: FileEventKind,
    path: &str,
) -> Vec<(FileEventKind, String)> {
    let mut seen = Vec::new();
    while seen.last() != Some(&(kind, path.to_owned())) {
        let event = tokio::time::timeout(PATIENCE, changes.next()).await.unwrap().unwrap().unwrap();
        seen.push((event.kind, event.path.to_str().unwrap().to_owned()));
    }
    seen
}

async fn a_watch_follows_file_calls_and_does_not_delay_a_release(image: &str) {
    let rig = Rig::on(image, "").await;
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    lease.write("top/deep/old", "text").await.unwrap();
    assert!(lease.watch("missing").await.err().unwrap().is_not_found());
    assert_eq!(code(lease.watch("top/deep/old").await), code(lease.list("top/deep/old").await));
    let mut all = lease.watch("top").await.unwrap();
    let mut own = lease.watch("top").shallow().await.unwrap();
    lease.append("top/deep/old", "more").await.unwrap();
    until_change(&mut all, Modified, "deep/old").await;
    lease.write("top/new", "text").await.unwrap();
    assert_eq!(until_change(&mut own, Created, "new").await.len(), 1, "no temporary file shows");
    assert!(!lease.release().await.unwrap().forced);
    assert_eq!(
        code(own.filter(|event| std::future::ready(event.is_err())).next().await.unwrap()),
        "lease_ended"
    );
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_watch_follows_folders_as_they_come_move_and_go() {
    as_each_user(BUSYBOX, "", async |_, lease| {
        sh(&lease, "mkdir top").await;
        let mut changes = lease.watch("top").await.unwrap();
        for (script, kind, path) in [
            ("mkdir -p top/a/b; echo > top/a/b/early", Created, "a/b/early"),
            ("chmod 600 top/a/b/early", Attributes, "a/b/early"),
            ("mv top/a top/c", Moved, "a"),
            ("echo >> top/c/b/early", Modified, "c/b/early"),
            ("mv top/c outside", Moved, "c"),
        ] {
            sh(&lease, script).await;
            until_change(&mut changes, kind, path).await;
        }
        sh(&lease, "echo >> outside/b/early; rmdir top").await;
        assert_eq!(until_change(&mut changes, Removed, "").await.len(), 1);
        assert!(changes.next().await.is_none());
    })
    .await;
}

/// Shell text that makes more changes in `folder` than can wait for a listener.
fn flood(folder: &str) -> String {
    let files = format!("a, b = (open('{folder}/' + name * 200, 'wb', 0) for name in 'ab')");
    format!("python3 -c \"{files}\nfor _ in range(30000): a.write(b'a'); b.write(b'b')\"")
}

#[tokio::test]
async fn a_listener_that_falls_behind_is_told_so_and_follows_the_folders_as_they_are_then() {
    let rig = Rig::on(DEBIAN, "").await;
    let holdover = rig.start().await;
    let (lease, in_top) = (acquire(&holdover, "a").await, flood("top"));
    sh(&lease, "mkdir -p top/early").await;
    let mut changes = lease.watch("top").await.unwrap();
    sh(&lease, &format!("{in_top}; mv top/early outside; mkdir top/late; {in_top}")).await;
    until_change(&mut changes, Overflow, "").await;
    sh(&lease, "touch outside/file top/late/file").await;
    let seen = until_change(&mut changes, Created, "late/file").await;
    assert!(seen.iter().all(|(_, path)| path != "early/file"), "it has left the folder");

    sh(&lease, &format!("{in_top}; mv top elsewhere; {}", flood("elsewhere"))).await;
    until_change(&mut changes, Removed, "").await;
    assert!(changes.next().await.is_none());
    drop(lease);
    rig.close(holdover).await;
}

#[tokio::test]
async fn changes_come_as_server_sent_events() {
    let rig = Rig::new("").await;
    let server = Server::start(&rig).await;
    let lease = server.acquire("a").await;
    server.get(&format!("{lease}/files/watch?path=missing")).await.expect(404);
    let mut events =
        Sse::open(server.request(Method::GET, &format!("{lease}/files/watch?path="))).await;
    server.sh(&lease, "mkdir 'new\nline'").await;
    assert_eq!(
        events.until("change").await,
        json!({"path": "new\nline", "change": "created", "directory": true, "filled": false})
    );
    server.release(&lease).await;
    assert_eq!(events.until("error").await["code"], "lease_ended");
    server.stop(&rig).await;
}

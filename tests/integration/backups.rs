//! Backups, copies, and a catalog that goes back in time.

use std::path::Path;

use holdover::{EventKind, Holdover, Lifetime, Settings};

use crate::support::*;

async fn copy_catalog(rig: &Rig) {
    run_sql(rig, format!("VACUUM INTO '{}'", rig.path("old.db").display())).await;
}

fn remove_catalog(rig: &Rig) {
    let mut files = entries(rig.path("data"));
    files.retain(|file| file.to_string_lossy().contains("catalog.db"));
    files.iter().for_each(|file| std::fs::remove_file(file).unwrap());
}

fn restore_catalog(rig: &Rig) {
    remove_catalog(rig);
    std::fs::rename(rig.path("old.db"), rig.path("data/catalog.db")).unwrap();
}

/// The steps of docs/backups.md.
async fn restore(rig: &Rig, backup: &Path) {
    run("mv", &[&rig.path("data"), &rig.path("data.old")]).await;
    run("cp", &[&"-a", &backup, &rig.path("data")]).await;
}

async fn start_in(rig: &Rig, folder: &Path) -> Holdover {
    let mut settings: Settings = rig.settings();
    settings.data_dir = folder.into();
    Holdover::start(settings).await.unwrap()
}

#[tokio::test]
async fn the_store_brings_an_old_catalog_up_to_date() {
    let rig = Rig::new("sandbox.keep_snapshots = 2").await;
    let holdover = rig.start().await;
    let rewrite = "[ -e constant ] || echo constant > constant; head -c 200000 /dev/urandom > file";
    for name in ["compacted", "deleted", "remade"] {
        turn(&holdover, name, rewrite).await;
    }
    copy_catalog(&rig).await;
    for _ in 0..3 {
        turn(&holdover, "compacted", rewrite).await;
    }
    holdover.name_snapshot(&scope("compacted"), 3, "named").await.unwrap();
    holdover.gc().await.unwrap();
    let sum = turn(&holdover, "compacted", "echo last > log; cat constant file log | md5sum").await;
    for name in ["deleted", "remade"] {
        holdover.delete(&scope(name)).await.unwrap();
    }
    for name in ["remade", "later", "unasked"] {
        turn(&holdover, name, "echo new > new").await;
    }
    holdover.set_template(&scope("unasked"), "agent").await.unwrap();
    let history = holdover.snapshots(&scope("compacted")).await.unwrap();
    rig.close(holdover).await;

    restore_catalog(&rig);
    let holdover = Holdover::builder(rig.settings()).on_demand().start().await.unwrap();
    let mut events = holdover.events();
    assert_eq!(turn(&holdover, "compacted", "cat constant file log | md5sum").await, sum);
    let caught_up =
        |kind| if let EventKind::CaughtUp { snapshot } = kind { Some(snapshot) } else { None };
    assert_eq!(next_event(&mut events, caught_up).await, 5);
    assert_eq!(holdover.snapshots(&scope("compacted")).await.unwrap(), history);
    for name in ["remade", "later"] {
        assert_eq!(turn(&holdover, name, "ls").await, "new");
    }
    assert!(holdover.gc().await.unwrap().skipped.is_empty());
    let scopes = holdover.scopes("default", "", 10).await.unwrap();
    let names: Vec<_> = scopes.iter().map(|status| status.scope.name()).collect();
    assert_eq!(names, ["compacted", "later", "remade", "unasked"]);
    assert_eq!(scopes[3].template.as_deref(), Some("agent"));
    assert_eq!(holdover.verify(None).await.unwrap().damaged, []);
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_catalog_that_may_be_old_gives_no_lease_while_the_store_is_away() {
    let rig = Rig::new("").await;
    let server = Server::start(&rig).await;
    server.sh("/v1/scopes/a", "echo one > f").await;
    copy_catalog(&rig).await;
    server.sh("/v1/scopes/a", "echo two > f").await;
    server.kill().await;
    restore_catalog(&rig);

    let holdover = Holdover::builder(rig.settings()).on_demand().start().await.unwrap();
    std::fs::rename(rig.path("data/store"), rig.path("away")).unwrap();
    assert_eq!(code(holdover.acquire(scope("a")).await), "store_failed");
    std::fs::rename(rig.path("away"), rig.path("data/store")).unwrap();
    assert_eq!(turn(&holdover, "a", "cat f").await, "two");
    assert_eq!(saved(&holdover, "a", "2", "f").await, "two\n");
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_lost_catalog_is_rebuilt_from_its_store() {
    let mut rig = Rig::new("").await;
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    lease.start_process("web", "sleep 600", Lifetime::Workspace).await.unwrap();
    sh(&lease, "echo mine > /etc/mine").await;
    drop(lease);
    holdover.stop(&scope("a")).await.unwrap();
    rig.close(holdover).await;
    let assert_whole = async |rig: &Rig| {
        assert_eq!(rig.cli(&["cat", "a:/etc/mine"]).await, "mine\n");
        assert!(rig.cli(&["service", "ls", "a"]).await.contains("web"));
        rig.cli(&["stop", "a"]).await;
    };
    copy_catalog(&rig).await;
    remove_catalog(&rig);
    assert_whole(&rig).await;
    // It was only mislaid.
    restore_catalog(&rig);
    assert_whole(&rig).await;

    // A store that is named could be anybody's.
    rig.configure(&format!("store_url = 'file://{}'", rig.path("data/store").display()));
    remove_catalog(&rig);
    assert!(
        Holdover::start(rig.settings()).await.unwrap_err().to_string().contains("holdover recover")
    );
    rig.cli(&["recover"]).await;
    assert_whole(&rig).await;
    rig.assert_nothing_left().await;
}

#[tokio::test]
async fn restoring_a_catalog_removes_no_later_container() {
    let mut rig = Rig::new("sandbox.pool = 1").await;
    let server = Server::start(&rig).await;
    until("both templates' pools are full", async || {
        server.get("/metrics").await.expect(200).as_str().unwrap().contains("pooled_containers 2")
    })
    .await;
    let pooled = rig.containers().await;
    copy_catalog(&rig).await;
    let mut later = Vec::new();
    for name in ["pooled", "unknown"] {
        server.sh(&server.acquire(name).await, "echo unsaved > file").await;
        let status = server.get(&format!("/v1/scopes/{name}")).await.expect(200);
        later.push(status["container"].as_str().unwrap().to_owned());
    }
    assert!(pooled.contains(&later[0]) && !pooled.contains(&later[1]));
    server.kill().await;

    restore_catalog(&rig);
    rig.configure("");
    let server = Server::start(&rig).await;
    for container in &later {
        server.until_logged(container).await;
        until("collection names it", async || {
            let report = server.post("/v1/gc", serde_json::json!({})).await.expect(200);
            report["skipped"].to_string().contains(container)
        })
        .await;
        assert_eq!(docker(&["exec", container, "cat", "/workspace/file"]).await, "unsaved");
    }
    assert!(server.terminate().await.success());
}

#[tokio::test]
async fn a_backup_is_whole_beside_turns_and_collection_and_can_be_put_back() {
    let rig = Rig::new("gc_interval = '20ms'\nsandbox.keep_snapshots = 1").await;
    let server = Server::start(&rig).await;
    let rewrite = "head -c 3000000 /dev/urandom > file; md5sum file > sum";
    server.sh("/v1/scopes/busy", rewrite).await;
    server.sh("/v1/scopes/quiet", "echo before > file; echo >> /etc/passwd").await;
    rig.cli(&["tag", "quiet", "first"]).await;
    let backups = ["one", "two", "three"].map(|name| rig.path(name));
    let back_up = async {
        for backup in &backups {
            rig.cli(&["backup", backup.to_str().unwrap()]).await;
        }
    };
    let churn = async {
        loop {
            server.sh("/v1/scopes/busy", rewrite).await;
        }
    };
    tokio::select! {
        () = back_up => {}
        () = churn => {}
    }
    for backup in &backups {
        rig.cli(&["--data-dir", backup.to_str().unwrap(), "verify"]).await;
    }
    let diff = rig.cli(&["--data-dir", backups[0].to_str().unwrap(), "diff", "quiet"]).await;
    assert_eq!(diff, rig.cli(&["diff", "quiet"]).await);
    let again = rig.command(&["backup", backups[0].to_str().unwrap()]).output().await.unwrap();
    assert!(String::from_utf8_lossy(&again.stderr).contains("new or empty"));

    server.sh(&server.acquire("quiet").await, "echo after >> file").await;
    server.post("/v1/scopes/busy/stop", serde_json::json!({})).await.expect(204);
    let token = server.token.clone();
    server.kill().await;
    restore(&rig, &backups[2]).await;
    let server = Server::start(&rig).await;
    assert_eq!(server.token, token);
    assert_eq!(server.sh("/v1/scopes/busy", "md5sum -c sum").await, "file: OK");
    assert_eq!(server.sh("/v1/scopes/quiet", "cat file").await, "before\nafter");
    assert_eq!(rig.cli(&["cat", "quiet:/workspace/file", "--snapshot", "first"]).await, "before\n");
    let replaced = start_in(&rig, &rig.path("data.old")).await;
    assert_ne!(replaced.store_id(), rig.store_id, "both would take the containers");
    replaced.close().await.unwrap();
    server.stop(&rig).await;
}

#[tokio::test]
async fn a_copy_of_the_data_directory_leaves_the_originals_containers_alone() {
    let (rig, mut copys_rig) = (Rig::new("").await, Rig::new("").await);
    let original = rig.start().await;
    turn(&original, "a", "echo saved > file").await;
    let lease = acquire(&original, "a").await;
    sh(&lease, "echo original >> file; sleep 600 &").await;
    run("cp", &[&"-a", &rig.path("data"), &rig.path("copy")]).await;

    let copy = start_in(&rig, &rig.path("copy")).await;
    copys_rig.store_id = copy.store_id().to_owned();
    assert_eq!(turn(&copy, "a", "echo copy >> file; cat file").await, "saved\ncopy");
    assert!(copy.gc().await.unwrap().skipped.is_empty() && original.store_id() != copy.store_id());
    copys_rig.close(copy).await;
    assert_eq!(sh(&lease, "pidof sleep > /dev/null; cat file").await, "saved\noriginal");
    lease.release().await.unwrap();

    let mut sharing = rig.settings();
    run("cp", &[&"-a", &rig.path("data"), &rig.path("sharing")]).await;
    sharing.data_dir = rig.path("sharing");
    sharing.store_url = Some(format!("file://{}", rig.path("data/store").display()));
    assert!(Holdover::start(sharing).await.unwrap_err().to_string().contains("is a copy"));
    rig.close(original).await;
}

#[tokio::test]
async fn a_data_directory_that_was_moved_keeps_its_containers() {
    let rig = Rig::new("").await;
    let server = Server::start(&rig).await;
    server.sh(&server.acquire("a").await, "echo unsaved > file").await;
    server.kill().await;
    // As a move to another disk does.
    run("cp", &[&"-a", &rig.path("data"), &rig.path("moved")]).await;
    std::fs::remove_dir_all(rig.path("data")).unwrap();
    // A command that was not told of the move starts afresh in the old place.
    rig.cli(&["ls"]).await;
    let holdover = start_in(&rig, &rig.path("moved")).await;
    assert_eq!(turn(&holdover, "a", "cat file").await, "unsaved");
    rig.close(holdover).await;
}

#[tokio::test]
async fn forgetting_the_catalog_url_once_harms_nothing() {
    let mut rig = Rig::unopened(BUSYBOX, "");
    let elsewhere = format!("catalog_url = 'sqlite://{}'", rig.path("elsewhere.db").display());
    rig.configure(&elsewhere);
    let holdover = rig.start().await;
    rig.store_id = holdover.store_id().to_owned();
    turn(&holdover, "a", "echo one > file").await;
    rig.configure("");
    for _ in 0..2 {
        assert!(
            Holdover::start(rig.settings())
                .await
                .unwrap_err()
                .to_string()
                .contains("`catalog_url`")
        );
    }
    assert_eq!(turn(&holdover, "a", "echo two >> file; cat file").await, "one\ntwo");
    rig.close(holdover).await;
}

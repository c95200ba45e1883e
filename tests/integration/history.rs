//! Looking at snapshots, going back to them, and moving them in and out.

use holdover::{ChangeKind, Origin, SnapshotRef};

use crate::support::*;

const LATEST: SnapshotRef = SnapshotRef::Latest;

#[tokio::test]
async fn a_rollback_is_a_new_snapshot_and_can_be_undone() {
    let rig = Rig::new("").await;
    let (holdover, a) = (rig.start().await, scope("a"));
    turn(&holdover, "a", "echo 1 > file; mkdir old; touch old/inner; echo 1 > /etc/setting").await;
    holdover.name_snapshot(&a, LATEST, "good").await.unwrap();
    let lease = acquire(&holdover, "a").await;
    sh(&lease, "echo 2 > file; rm -r old; touch new; echo 2 > /etc/setting; rm /bin/tac; echo >> /etc/group; mkdir /home/agent/new").await;
    let finish_the_turn = async {
        until_waiting(&holdover, "a", 1).await;
        drop(lease);
    };
    let (rolled_back, ()) = tokio::join!(
        holdover.rollback(&a, "good".parse::<SnapshotRef>().unwrap()),
        finish_the_turn
    );
    assert_eq!(rolled_back.unwrap().number, 3);
    assert_eq!(turn(&holdover, "a", "tac file /etc/setting; ls").await, "1\n1\nfile\nold");

    let changes = holdover.diff(&a, Some(1.into()), 2).await.unwrap();
    let changes: Vec<_> =
        changes.iter().map(|change| (change.path.to_str().unwrap(), change.kind)).collect();
    use ChangeKind::*;
    let expected = [
        ("/etc/group", Modified),
        ("/etc/setting", Modified),
        ("/home/agent/new", Added),
        ("/usr/bin/tac", Removed),
        ("/workspace/file", Modified),
        ("/workspace/new", Added),
        ("/workspace/old", Removed),
        ("/workspace/old/inner", Removed),
    ];
    assert_eq!(changes, expected);

    holdover.rollback(&a, 2).await.unwrap();
    assert_eq!(turn(&holdover, "a", "cat file").await, "2");
    let log: Vec<_> = holdover
        .snapshots(&a)
        .await
        .unwrap()
        .into_iter()
        .map(|snapshot| (snapshot.origin, snapshot.names))
        .collect();
    assert_eq!(
        log,
        [
            (Origin::Rollback, vec![]),
            (Origin::Rollback, vec![]),
            (Origin::Turn, vec![]),
            (Origin::Turn, vec!["good".to_owned()])
        ]
    );
    assert_eq!(
        (code(holdover.rollback(&a, 9).await), code(holdover.rollback(&scope("b"), 1).await)),
        ("snapshot_not_found", "scope_not_found")
    );
    assert_eq!(code(holdover.name_snapshot(&a, 1, "12").await), "invalid_request");
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_fork_outlives_its_source_and_stays_in_its_tenant() {
    let rig = Rig::new("").await;
    let holdover = rig.start().await;
    let (source, copy) = (scope("source").in_tenant("acme"), scope("copy").in_tenant("acme"));
    let lease = holdover.acquire(source.clone()).template("agent").await.unwrap();
    let sum = sh(&lease, "seq 300000 > file; echo x > ~/dotfile; md5sum file").await;
    drop(lease);
    holdover.fork(&source, LATEST, "copy").await.unwrap();
    for taken in ["copy", "source"] {
        assert_eq!(code(holdover.fork(&source, LATEST, taken).await), "scope_exists");
    }
    holdover.delete(&source).await.unwrap();
    holdover.gc().await.unwrap();
    assert_eq!(
        sh(&holdover.acquire(copy).await.unwrap(), "md5sum file; id -u; cat ~/dotfile").await,
        format!("{sum}\n1000\nx")
    );
    assert_eq!(code(holdover.status(&scope("copy")).await), "scope_not_found");
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_snapshot_is_read_with_no_engine() {
    let mut rig = Rig::new("").await;
    rig.cli(&[
        "run",
        "a",
        "--",
        "sh",
        "-c",
        "mkdir sub; echo inside > sub/file; ln -s ../workspace/sub link; echo outside > /etc/mine",
    ])
    .await;
    rig.configure("docker_host = 'unix:///nonexistent'");
    assert_eq!(rig.cli(&["cat", "a:/workspace/link/file"]).await, "inside\n");
    assert!(rig.cli(&["ls", "a:/workspace"]).await.contains("link -> ../workspace/sub"));
    let everything = rig.command(&["export", "a", "--path", "/"]).output().await.unwrap().stdout;
    let paths: Vec<_> = tar::Archive::new(everything.as_slice())
        .entries()
        .unwrap()
        .map(|entry| entry.unwrap().path().unwrap().display().to_string())
        .collect();
    assert_eq!(
        paths,
        [
            "./",
            "./etc/",
            "./etc/mine",
            "./workspace/",
            "./workspace/link",
            "./workspace/sub/",
            "./workspace/sub/file"
        ]
    );
}

const AWKWARD: &str = r#"mkdir tree; cd tree; long=$(printf 'n%.0s' $(seq 120)); mkdir -p $long/$long empty; echo deep > $long/$long/$long
    echo x > z; ln z a; ln -s $long/$long/$long link; mkfifo pipe; echo x > "$(printf 'new\nline')$long"; echo x > é; chmod 4750 z; chown 3000000:7 é
    truncate -s 50M sparse; echo data >> sparse; seq 50000 > numbers; find . -exec touch -h -d @1500000000 {} +"#;

const LOOK: &str =
    r"find . -mindepth 1 -printf '%p %y %m %U:%G %T@ %n %l\n' -type f -exec cksum {} + | sort";

#[tokio::test]
async fn what_gnu_tar_bsdtar_and_python_write_is_imported_and_what_is_exported_they_read() {
    let rig =
        Rig::on(DEBIAN, "sandbox.env.LC_ALL = 'C.UTF-8'\nsandbox.max_output = '100MiB'").await;
    let holdover = rig.start().await;
    let workshop = acquire(&holdover, "workshop").await;
    let expected = sh(&workshop, &format!("{AWKWARD}; {LOOK}")).await;
    let python = |format| {
        format!(
            "python3 -c \"import sys, tarfile\nwith tarfile.open(fileobj=sys.stdout.buffer, mode='w|gz', format=tarfile.{format}) as t: t.add('.')\""
        )
    };
    let writers = [
        "tar -c .",
        "tar -cS *",
        "tar -czS --format=posix .",
        "bsdtar -cf - .",
        &python("PAX_FORMAT"),
        &python("GNU_FORMAT"),
    ];
    for writer in writers {
        let tar = workshop.exec(format!("cd tree; {writer}")).await.unwrap().stdout;
        holdover.import(&scope("imported"), None, once(tar)).await.unwrap();
        assert_eq!(turn(&holdover, "imported", LOOK).await, expected, "{writer}");
    }

    let exact = turn(
        &holdover,
        "imported",
        &format!(
            "touch -d @1.000000001 numbers; setfattr -n user.a -v 0x0a00 z; {LOOK}; getfattr -d z"
        ),
    )
    .await;
    let exported = bytes_of(holdover.export(&scope("imported"), LATEST, "").await).await;
    workshop.write("exported.tar", &exported).await.unwrap();
    for reader in ["tar --xattrs -xpf", "bsdtar -xpf"] {
        assert_eq!(
            sh(
                &workshop,
                &format!(
                    "rm -rf out; mkdir out; cd out; {reader} ../exported.tar; {LOOK}; getfattr -d z"
                )
            )
            .await,
            exact,
            "{reader}"
        );
    }
    sh(&workshop, "python3 -m tarfile -t exported.tar").await;
    holdover.import(&scope("again"), None, once(exported.clone())).await.unwrap();
    assert_eq!(turn(&holdover, "again", &format!("{LOOK}; getfattr -d z")).await, exact);

    holdover.import(&scope("agent"), Some("agent"), once(exported)).await.unwrap();
    let lease = cycle(&holdover, acquire(&holdover, "agent").await).await;
    assert_eq!(
        sh(&lease, "touch mine; find . ! -uid 1000").await,
        "",
        "the files are the sandbox's user's"
    );
    drop((lease, workshop));
    rig.close(holdover).await;
}

#[tokio::test]
async fn an_archive_that_escapes_or_is_damaged_is_refused_and_changes_nothing() {
    let rig = Rig::new("").await;
    let holdover = rig.start().await;
    let archive = |entries: &[(tar::EntryType, &str, &str)]| {
        let mut tar = tar::Builder::new(Vec::new());
        for (kind, name, target) in entries {
            let mut header = tar::Header::new_gnu();
            header.set_metadata(&rig.folder.path().metadata().unwrap());
            header.set_entry_type(*kind);
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_link_name_literal(target).unwrap();
            header.set_cksum();
            tar.append(&header, std::io::empty()).unwrap();
        }
        tar.into_inner().unwrap()
    };
    use tar::EntryType::{Link, Regular, Symlink};
    let good = archive(&[(Regular, "file", "")]);
    holdover.import(&scope("a"), None, once(good.clone())).await.unwrap();
    let bad = [
        (archive(&[(Regular, "a/../../evil", "")]), "a/../../evil"),
        (archive(&[(Regular, "/etc/evil", "")]), "/etc/evil"),
        (archive(&[(Symlink, "door", "/etc"), (Regular, "door/evil", "")]), "door/evil"),
        (archive(&[(Link, "evil", "../etc/passwd")]), "evil"),
        (good[..512].to_vec(), "ends too early"),
        (vec![b'x'; 4096], "checksum"),
        (Vec::new(), "ends too early"),
    ];
    let lease = acquire(&holdover, "unpacked").await;
    for (tar, named) in bad {
        let errors = [
            holdover.import(&scope("a"), None, once(tar.clone())).await.err(),
            holdover.import(&scope("new"), None, once(tar.clone())).await.err(),
            lease.put_tar("", once(tar)).await.err(),
        ];
        assert!(
            errors.iter().all(|error| error.as_ref().is_some_and(|error| error.code()
                == "invalid_request"
                && error.to_string().contains(named))),
            "{errors:?}"
        );
    }
    assert_eq!(holdover.snapshots(&scope("a")).await.unwrap().len(), 1);
    drop(lease);
    rig.close(holdover).await;
    assert!(!rig.cli(&["ls"]).await.contains("new"));
}

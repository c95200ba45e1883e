//! File calls, and what a snapshot keeps.

use futures_util::{StreamExt, stream};
use holdover::{Command, FileKind, WriteOptions};

use crate::support::*;

/// Everything that must survive a cycle, of every entry.
const DESCRIBE: &str = r"find . -printf '%p %y %m %U:%G %T@ %n %l\n' -type f -printf '%s\n' -exec sha256sum {} + | sort | sha256sum; getfattr -Rhd . | sort";

#[tokio::test]
async fn a_real_project_comes_back_as_it_was() {
    as_each_user(DEBIAN, "", async |holdover, lease| {
        let project = r"
            python3 -m venv --without-pip v; echo x > f; ln f g; mkdir -p sub empty; ln f sub/h; mkfifo q; ln -s /bin/sh s; ln -s ../nowhere// dangling
            printf 'out: f\n\tcp f out\n' > Makefile; make -s; printf 'v\nq\n' > .gitignore
            touch $(printf 'not-\377-utf8') 'a
newline'; touch -d '1969-07-20 20:17:40.123456789' moon; setfattr -n user.note -v 0x00ff0a f; setfattr -n user.dir -v yes sub
            mkdir locked; touch locked/in; git init -q; git add -A; git -c user.name=n -c user.email=e@example.org commit -qm first; chmod 500 locked";
        sh(&lease, project).await;
        let before = sh(&lease, DESCRIBE).await;
        let lease = cycle(holdover, lease).await;
        assert_eq!(sh(&lease, DESCRIBE).await, before);
        assert_eq!(sh(&lease, "v/bin/python -c 'print(6 * 7)'; git status --porcelain; make -q; echo y >> g; cat sub/h").await, "42\nx\ny");
    })
    .await;
}

#[tokio::test]
async fn modes_owners_and_holes_are_kept_and_sockets_are_counted() {
    as_each_user(DEBIAN, "", async |holdover, lease| {
        let make = "touch a b c d; chmod 666 a; chmod 775 b; chown 1000:50 c; chmod 4755 c d
            truncate -s 1G sparse; printf x | dd of=sparse bs=1 seek=500000000 conv=notrunc; head -c 200000 /dev/zero > zeros
            python3 -Bc 'import socket; socket.socket(socket.AF_UNIX).bind(\"socket\")'";
        assert!(lease.exec(Command::shell(make).user("root")).await.unwrap().status.success());
        let look = "sync; stat -c '%n %a %u:%g %s %b' a b c d sparse zeros; dd if=sparse bs=1 skip=499999999 count=3 2>/dev/null | od -c";
        let before = sh(&lease, look).await;
        let receipt = lease.release().await.unwrap();
        assert!(receipt.bytes_written < 4096 && receipt.skipped == 1, "{receipt:?}");
        assert_eq!(sh(&*cycle(holdover, lease).await, look).await, before);
        assert!(before.contains("c 4755 1000:50") && before.contains("1073741824 8\n"), "{before}");
    })
    .await;
}

#[tokio::test]
async fn a_rewrite_that_keeps_size_and_mtime_is_saved() {
    as_each_user(DEBIAN, "", async |holdover, lease| {
        sh(&lease, "printf old > small; head -c 1000000 /dev/urandom > large; touch -d @1000 small large").await;
        lease.checkpoint().await.unwrap();
        let rewritten = sh(&lease, "printf new > small; printf new | dd of=large bs=1 seek=500000 conv=notrunc; touch -d @1000 small large; cksum small large").await;
        assert!(lease.release().await.unwrap().bytes_written < 70_000, "only the block that changed is stored");
        assert_eq!(sh(&*cycle(holdover, lease).await, "cksum small large").await, rewritten);
    })
    .await;
}

#[tokio::test]
async fn a_second_write_to_a_mapped_page_is_saved() {
    as_each_user(DEBIAN, "", async |holdover, lease| {
        sh(&lease, "head -c 4096 /dev/zero > mapped; chmod 666 mapped").await;
        let script = "import mmap, sys, time\nm = mmap.mmap((f := open('mapped', 'r+b')).fileno(), 0)\nm[:3] = b'one'; time.sleep(0.1); print(flush=True); sys.stdin.read(); m[:3] = b'two'";
        let mut writer = lease.stream(Command::argv(["python3", "-c", script]).user("2000").piped_stdin()).await.unwrap();
        writer.next().await.unwrap().unwrap();
        let checkpoint = lease.checkpoint().await.unwrap();
        drop(writer.stdin());
        writer.count().await;
        assert_eq!(bytes_of(holdover.read_snapshot(lease.scope(), checkpoint.snapshot, "mapped").await).await[..3], *b"one");
        assert_eq!(sh(&*cycle(holdover, lease).await, "head -c 3 mapped").await, "two");
    })
    .await;
}

#[tokio::test]
async fn deletions_and_changes_of_kind_are_kept() {
    let image = docker::TestImage::named();
    image.build("RUN mkdir -m 777 /workspace /opt && for d in /workspace /opt; do echo x > $d/supplied; echo x > $d/swapped; done").await;
    as_each_user(&image.0, "", async |holdover, lease| {
        sh(&lease, "mkdir -p folder/inner; touch folder/inner/file").await;
        lease.checkpoint().await.unwrap();
        sh(&lease, "for d in /workspace /opt; do rm -f $d/supplied $d/swapped; mkdir $d/swapped; done; rm -r folder; touch folder").await;
        assert_eq!(sh(&*cycle(holdover, lease).await, "ls -Fd * /opt/*").await, "/opt/swapped/\nfolder\nswapped/");
    })
    .await;
}

#[tokio::test]
async fn files_go_in_and_out_whole() {
    as_each_user(BUSYBOX, "", async |holdover, lease| {
        let sizes = [0, 1, 65_536, 200_000, 30_000_000];
        for size in sizes {
            lease
                .write_stream(format!("deep/{size}"), noise(size, size), WriteOptions::default())
                .await
                .unwrap();
        }
        let lease = cycle(holdover, lease).await;
        for size in sizes {
            assert_eq!(
                hash(lease.open(format!("deep/{size}")).await.unwrap()).await,
                hash(noise(size, size)).await,
                "{size}"
            );
        }
        lease.append("deep/30000000", "one more line\n").await.unwrap();
        sh(&lease, "cp deep/200000 copy").await;
        let receipt = lease.release().await.unwrap();
        assert!(
            receipt.bytes_written <= 64 << 10 && receipt.changed_files == 2,
            "the first turn after a restore is incremental: {receipt:?}"
        );
    })
    .await;
}

#[tokio::test]
async fn a_write_keeps_mode_and_owner_and_follows_a_final_symlink() {
    as_each_user(BUSYBOX, "", async |_, lease| {
        let make = "echo old > script; chown 7:8 script; chmod 757 script; ln -s script link; ln -s made/later dangling";
        assert!(lease.exec(Command::shell(make).user("root")).await.unwrap().status.success());
        lease.write("link", "echo new").await.unwrap();
        lease.write("dangling", "there").await.unwrap();
        assert_eq!(sh(&lease, "./script; stat -c '%a %u:%g' script; readlink link; cat made/later").await, "new\n757 7:8\nscript\nthere");
        assert_eq!(lease.stat("made/later").await.unwrap().uid.to_string(), sh(&lease, "id -u").await);

        let failing = noise(1, 1 << 20).chain(stream::iter([Err(std::io::Error::other("the source broke"))]));
        assert_eq!(code(lease.write_stream("script", failing, WriteOptions::default().append()).await), "source_failed");
        assert_eq!(lease.read("script").await.unwrap(), b"echo new");
    })
    .await;
}

#[tokio::test]
async fn the_other_file_calls_work_and_name_what_is_wrong() {
    let rig = Rig::new("").await;
    let holdover = rig.start().await;
    let lease = acquire_as(&holdover, "agent").await;
    lease.write("a/file", "0123456789").await.unwrap();
    lease.rename("a/file", "b/moved").await.unwrap();
    sh(&lease, "mkfifo b/pipe; ln -s loop b/loop; touch b/sealed; chmod 444 b/sealed").await;
    let listed: Vec<_> = lease
        .list("b")
        .await
        .unwrap()
        .into_iter()
        .map(|file| (file.name.into_string().unwrap(), file.kind))
        .collect();
    let expected = [
        ("loop", FileKind::Symlink),
        ("moved", FileKind::File),
        ("pipe", FileKind::Other),
        ("sealed", FileKind::File),
    ];
    assert_eq!(listed, expected.map(|(name, kind)| (name.to_owned(), kind)));
    assert_eq!(
        hash(lease.open_range("b/moved", 7, Some(99)).await.unwrap()).await,
        blake3::hash(b"789")
    );

    assert_eq!(code(lease.read("missing").await), "file_not_found");
    assert_eq!(code(lease.read("b").await), "wrong_file_kind");
    assert_eq!(code(lease.read("b/pipe").await), "wrong_file_kind");
    assert_eq!(code(lease.write("b/moved/under", "").await), "wrong_file_kind");
    assert_eq!(code(lease.write("b/loop", "").await), "invalid_request");
    assert_eq!(code(lease.write("b/sealed", "").await), "permission_denied");
    assert_eq!(code(lease.write("/etc/passwd", "").await), "permission_denied");
    assert_eq!(code(lease.remove("b").await), "file_exists");
    assert_eq!(code(lease.remove_all("").await), "invalid_request");
    lease.remove_all("b").await.unwrap();
    lease.remove("a").await.unwrap();
    assert_eq!(lease.list("").await.unwrap(), []);
    drop(lease);
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_write_that_no_snapshot_would_cover_is_refused() {
    let rig =
        Rig::new("sandbox.exclude = ['/workspace/cache']\ntemplates.lean.snapshot = 'workspace'")
            .await;
    let holdover = rig.start().await;
    for (template, paths) in [
        ("default", ["/dev/shm/x", "cache/x", "/etc/hosts", "out/x"]),
        ("lean", ["/tmp/x", "../x", "/new/x", "out/x"]),
    ] {
        let lease = acquire_as(&holdover, template).await;
        sh(&lease, "ln -s /dev/shm out; touch here").await;
        for path in paths {
            assert_eq!(code(lease.write(path, "lost").await), "path_not_saved", "{path}");
            assert_eq!(code(lease.rename("here", path).await), "path_not_saved", "{path}");
        }
        lease.ephemeral().write(paths[1], "scratch").await.unwrap();
        assert!(cycle(&holdover, lease).await.stat(paths[1]).await.unwrap_err().is_not_found());
    }
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_change_in_a_huge_or_deep_folder_stores_little() {
    let rig = Rig::on(DEBIAN, "").await;
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    let make = "import os\nfor n in range(12000): open(f'file-{n}', 'w').write(str(n))\nfor n in range(300): os.mkdir('d' * 40); os.chdir('d' * 40)\nopen('end', 'w').write('deep'); os.link('end', 'also')";
    assert!(lease.exec(Command::argv(["python3", "-c", make])).await.unwrap().status.success());
    let lease = cycle(&holdover, lease).await;
    assert_eq!(
        sh(&lease, "echo x >> file-7; rm file-9; find . -name also -links 2 -execdir cat {} +")
            .await,
        "deep"
    );
    let receipt = lease.release().await.unwrap();
    assert!(receipt.bytes_written < 32 << 10 && receipt.changed_files == 2, "{receipt:?}");
    rig.close(holdover).await;
}

#[tokio::test]
async fn folders_go_in_and_out_as_tar() {
    as_each_user(DEBIAN, "", async |_, lease| {
        sh(&lease, "mkdir -p from/sub/empty; cd from; echo x > sub/f; chmod 750 sub/f; ln -s sub/f s; seq 100000 > big; chmod 555 sub").await;
        let tar = bytes_of(lease.get_tar("from").await).await;
        lease.put_tar("to", once(tar.clone())).await.unwrap();
        let look = |folder| format!(r"cd {folder}; find . -mindepth 1 -printf '%p %y %m %l\n' -type f -printf '%T@\n' -exec cksum {{}} + | sort");
        assert_eq!(sh(&lease, &look("to")).await, sh(&lease, &look("from")).await);

        assert_eq!(code(lease.put_tar("cut", once(tar[..100_000].to_vec())).await), "invalid_request");
        assert!(lease.stat("cut/big").await.unwrap_err().is_not_found(), "half a file is never written");
        assert_eq!(code(lease.get_tar("from/big").await), "wrong_file_kind");
    })
    .await;
}

#[tokio::test]
async fn a_tar_unpacks_in_any_order_and_a_broken_one_keeps_what_was_whole() {
    as_each_user(DEBIAN, "", async |_, lease| {
        let make = "mkdir -p from/sub; cd from; for n in 0 1 65535 65536 65537 131072; do head -c $n /dev/urandom > sub/$n; done
            for page in 1 3 40; do echo x | dd of=sub/sparse bs=4096 seek=$page conv=notrunc 2>&1; done
            truncate -s 9000001 sub/sparse; ln sub/1 same; chmod 555 sub
            tar -S --no-recursion -cf ../order.tar sub/0 sub/1 same sub/6* sub/sparse sub sub/131072";
        sh(&lease, make).await;
        let tar = lease.read("order.tar").await.unwrap();
        let look = |folder| format!(r"cd {folder}; find sub same -printf '%p %m %n %Ts\n' -type f -exec cksum {{}} + | sort");
        let expected = sh(&lease, &look("from")).await;
        lease.put_tar("to", once(tar.clone())).await.unwrap();
        assert_eq!(sh(&lease, &look("to")).await, expected);
        assert_eq!(sh(&lease, "stat -c %b to/sub/sparse").await, "24");
        let packed = bytes_of(lease.get_tar("to").await).await;
        lease.put_tar("again", once(packed)).await.unwrap();
        assert_eq!(sh(&lease, &look("again")).await, expected);

        let cut = tar[..tar.len() - 50_000].to_vec();
        assert_eq!(code(lease.put_tar("cut", once(cut)).await), "invalid_request");
        assert_eq!(
            sh(&lease, "cd cut/sub; echo $(stat -c %a .; ls -A)").await,
            "555 0 1 65535 65536 65537 sparse"
        );
    })
    .await;
}

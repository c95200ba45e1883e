//! Snapshots of everything outside the workspace, the images that they rest on, and the disk limit.

use std::collections::BTreeMap;
use std::io::Read;

use holdover::{Holdover, Lease, SnapshotRef};

use crate::support::docker::{TestImage, docker_with};
use crate::support::*;

/// Every entry of a container, as Docker itself reads it.
pub async fn as_docker_sees_it(holdover: &Holdover, name: &str) -> BTreeMap<String, String> {
    let container = container_of(holdover, name).await;
    let mut entries = BTreeMap::new();
    // An export leaves volumes out.
    for tar in [
        docker_with(&["export", &container], b"").await,
        docker_with(&["cp", &format!("{container}:/workspace"), "-"], b"").await,
    ] {
        for entry in tar::Archive::new(tar.as_slice()).entries().unwrap() {
            let (mut entry, mut content) = (entry.unwrap(), Vec::new());
            entry.read_to_end(&mut content).unwrap();
            let (header, path) =
                (entry.header(), String::from_utf8_lossy(&entry.path_bytes()).into_owned());
            let owner = (header.mode().unwrap(), header.uid().unwrap(), header.gid().unwrap());
            let description = format!(
                "{:?} {owner:?} {} {:?} {}",
                header.entry_type(),
                header.mtime().unwrap(),
                entry.link_name().unwrap(),
                blake3::hash(&content)
            );
            // Podman's `cp` names its top folder without the slash.
            entries.insert(if path == "workspace" { path + "/" } else { path }, description);
        }
    }
    // The engine and the guest make these anew in each container.
    let managed = [
        ".dockerenv",
        ".holdover",
        "dev/",
        "proc/",
        "run/",
        "sys/",
        "etc/hosts",
        "etc/hostname",
        "etc/resolv.conf",
        "etc/mtab",
    ];
    entries.retain(|path, _| !managed.iter().any(|prefix| path.starts_with(prefix)));
    entries
}

#[track_caller]
pub fn assert_same(
    before: &BTreeMap<String, String>,
    after: &BTreeMap<String, String>,
    context: &str,
) {
    let differing: Vec<_> = before
        .keys()
        .chain(after.keys())
        .filter(|path| before.get(*path) != after.get(*path))
        .map(|path| (path, before.get(path), after.get(path)))
        .collect();
    assert!(differing.is_empty(), "{differing:#?}\nafter: {context}");
}

#[tokio::test]
async fn installed_packages_dotfiles_and_deletions_survive() {
    let rig = Rig::on(DEBIAN, "").await;
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    let work = r#"cd /tmp; mkdir -p wheel/hello-1.dist-info deb/DEBIAN deb/usr/bin
        echo 'print("from the wheel")' > wheel/hello.py; cd wheel/hello-1.dist-info; : > RECORD
        printf 'Metadata-Version: 2.1\nName: hello\nVersion: 1\n' > METADATA
        printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' > WHEEL
        cd ..; python3 -m zipfile -c ../hello-1-py3-none-any.whl *; cd ..
        PIP_BREAK_SYSTEM_PACKAGES=1 python3 $(echo /usr/share/python-wheels/pip-*.whl)/pip install -q --no-index hello-1-py3-none-any.whl
        printf 'Package: greet\nVersion: 1\nArchitecture: all\nMaintainer: nobody\nDescription: greets\n' > deb/DEBIAN/control
        printf '#!/bin/sh\necho from the deb\n' > deb/usr/bin/greet; chmod +x deb/usr/bin/greet; dpkg-deb -b deb greet.deb; dpkg -i greet.deb
        git config --global user.name agent; rm /usr/bin/tac; rm -r /usr/share/doc; echo '# mine' >> /etc/bash.bashrc; truncate -s 30M /var/sparse"#;
    sh(&lease, work).await;
    let before = as_docker_sees_it(&holdover, "a").await;
    let receipt = lease.release().await.unwrap();
    assert!(receipt.bytes_written < 5 << 20, "the image itself is not stored: {receipt:?}");

    let lease = cycle(&holdover, lease).await;
    // First, since an export from the containerd image store changes the time of `/`.
    assert_eq!(
        lease.checkpoint().await.unwrap().snapshot,
        receipt.snapshot,
        "a restore changes nothing"
    );
    assert_same(&before, &as_docker_sees_it(&holdover, "a").await, "installing");
    assert_eq!(
        sh(
            &lease,
            "python3 -m hello; greet; git config user.name; command -v tac || du -k /var/sparse"
        )
        .await,
        "from the wheel\nfrom the deb\nagent\n0\t/var/sparse"
    );
    drop(lease);
    rig.close(holdover).await;
}

pub fn random_operation(random: &mut fastrand::Rng) -> String {
    let mut path = || {
        let steps: Vec<_> = (0..random.usize(1..=4))
            .map(|_| *random.choice(&["a", "b", "c", "f", "g"]).unwrap())
            .collect();
        format!(
            "{}/{}",
            random.choice(["/workspace", "/opt", "/opt", "/etc/deep"]).unwrap(),
            steps.join("/")
        )
    };
    let (one, other, number) = (path(), path(), random.u32(..200_000));
    match random.u8(..14) {
        0 => format!("[ -p {one} ] || echo {number} > {one}"),
        1 => format!("[ -f {one} ] && seq {number} >> {one}"),
        2 => format!("[ -f {one} ] && truncate -s {number} {one}"),
        3 => format!("mkdir -p {one}"),
        4 => format!("rm -rf {one}"),
        5 | 6 => format!("mv -fT {one} {other}"),
        7 => format!("ln -f {one} {other}"),
        8 => format!("ln -sfn {number} {one}"),
        9 => format!("chmod {:o} {one}", number % 0o7777),
        10 => format!("chown -h {}:{} {one}", number % 3, number % 5),
        11 => format!("touch -hc -d @{number} {one}"),
        12 => format!("rm -rf {one} && mkdir {one}"),
        _ => format!("mkfifo {one}"),
    }
}

pub async fn image_with_trees() -> TestImage {
    let image = TestImage::named();
    let tree = "for r in /workspace /opt /etc/deep; do for p in a b a/a a/b b/a a/a/a a/b/c b/a/b; do mkdir -p $r/$p; echo $p > $r/$p/f; echo > $r/$p/g; done; done";
    image.build(&format!("RUN {tree}")).await;
    image
}

#[tokio::test]
async fn random_changes_come_back_as_docker_exported_them() {
    let image = image_with_trees().await;
    let rig = Rig::on(&image.0, "templates.full.full_scan = true").await;
    let holdover = rig.start().await;
    for (seed, template) in [(1, "default"), (2, "default"), (3, "full"), (4, "full")] {
        let (mut random, name, mut history) =
            (fastrand::Rng::with_seed(seed), seed.to_string(), String::new());
        let mut lease = holdover.acquire(scope(&name)).template(template).await.unwrap();
        for _ in 0..3 {
            // Several saves of one container, so that each rests on the one before.
            // A long script nearly always has something that only a walk can follow.
            for length in [12, 1, 2, 1, 3, 12, 2, 1, 1, 2, 3, 1, 2] {
                let script: String =
                    (0..length).map(|_| random_operation(&mut random) + "\n").collect();
                lease.exec(&script).await.unwrap();
                lease.checkpoint().await.unwrap();
                history += &script;
            }
            let before = as_docker_sees_it(&holdover, &name).await;
            lease = cycle(&holdover, lease).await;
            assert_same(&before, &as_docker_sees_it(&holdover, &name).await, &history);
        }
    }
    assert_eq!(metric(&holdover, "missed_changes_total").await, 0);
    let is_gvisor = std::env::var("TEST_RUNTIME").is_ok();
    assert_eq!(journaled_saves(&holdover).await > 80, !is_gvisor);
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_scope_stays_on_its_image_until_it_is_moved() {
    let image = TestImage::named();
    image.build("RUN echo one > /version").await;
    let mut rig = Rig::on(&image.0, "").await;
    let holdover = rig.start().await;
    let names = ["upgraded", "moved", "stranded"];
    for name in names {
        turn(&holdover, name, "echo mine > file; echo outside > /etc/outside").await;
    }
    rig.close(holdover).await;
    let old = docker(&["inspect", "-f", "{{.Id}}", &image.0]).await;
    image.build("RUN echo two > /version").await;
    assert!(
        !docker(&["images", "-q", "--no-trunc", "--filter", "dangling=true"]).await.contains(&old),
        "a prune would remove it"
    );

    let look = "cat /version file; cat /etc/outside 2>/dev/null || true";
    let holdover = rig.start().await;
    assert_eq!(turn(&holdover, "upgraded", look).await, "one\nmine\noutside");
    assert_eq!(code(holdover.upgrade(&scope("upgraded")).await), "would_drop_files");
    holdover.upgrade(&scope("upgraded")).drop_changes().await.unwrap();
    assert_eq!(turn(&holdover, "upgraded", look).await, "two\nmine");
    holdover.rollback(&scope("upgraded"), 1).await.unwrap();
    assert_eq!(turn(&holdover, "upgraded", look).await, "one\nmine\noutside");
    rig.close(holdover).await;

    docker(&["image", "rm", &old]).await;
    let holdover = rig.start().await;
    assert!(
        holdover
            .acquire(scope("stranded"))
            .await
            .unwrap_err()
            .to_string()
            .contains("holdover upgrade")
    );
    assert_eq!(
        bytes_of(
            holdover.read_snapshot(&scope("stranded"), SnapshotRef::Latest, "/etc/outside").await
        )
        .await,
        b"outside\n"
    );
    holdover.upgrade(&scope("stranded")).drop_changes().await.unwrap();
    assert_eq!(turn(&holdover, "stranded", look).await, "two\nmine");
    rig.close(holdover).await;

    rig.configure("sandbox.on_image_change = 'move'");
    assert_eq!(rig.cli(&["run", "moved", "--", "sh", "-c", look]).await, "two\nmine\n");
}

async fn mebibytes_used(lease: &Lease) -> u64 {
    sh(lease, "du -smc /workspace /tmp | tail -1 | cut -f1").await.parse().unwrap()
}

#[tokio::test]
async fn short_commands_cannot_outrun_the_disk_limit() {
    as_each_user(BUSYBOX, "sandbox.disk = '100MiB'", async |_, lease| {
        for number in 0..40 {
            let write = format!("dd if=/dev/zero of=file-{number} bs=1000000 count=30");
            let status = lease.exec(write).await.unwrap().status;
            assert!(number > 2 || status.success(), "{number}: {status}");
            assert!(status.success() || status.to_string().contains("disk"), "{status}");
        }
        let used = mebibytes_used(&lease).await;
        assert!((100..100 + 128).contains(&used), "{used}");
        sh(&lease, "rm file-*; echo cleaned > note").await;
        sh(&lease, "dd if=/dev/zero of=again bs=1000000 count=30; rm again").await;
    })
    .await;
}

#[tokio::test]
async fn file_calls_are_held_to_the_disk_limit_after_a_restore_too() {
    as_each_user(BUSYBOX, "sandbox.disk = '8MiB'", async |holdover, mut lease| {
        let content = vec![1; 3 << 20];
        for numbers in [0..20, 20..40] {
            for number in numbers {
                if let Err(error) = lease.write(format!("file-{number}"), &content).await {
                    assert!(error.to_string().contains("disk limit"), "{error}");
                }
            }
            let used = mebibytes_used(&lease).await;
            assert!((6..40).contains(&used), "{used}");
            lease = cycle(holdover, lease).await;
        }
        sh(&lease, "rm file-*").await;
        lease.write("again", &content).await.unwrap();
    })
    .await;
}

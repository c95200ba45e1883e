//! A rollout's start and its result: forks, filtered diffs, and patches that git judges.

use holdover::{Command, Holdover, Lease, SnapshotRef};

use crate::support::*;

const LATEST: SnapshotRef = SnapshotRef::Latest;

async fn a_fork_waits_for_no_lease_or_hold_of_its_source(image: &str) {
    let rig = Rig::on(image, "sandbox.max_defer = '1h'").await;
    let (holdover, source) = (rig.start().await, scope("source"));
    turn(&holdover, "source", "echo first > file").await;
    let lease = acquire(&holdover, "source").await;
    sh(&lease, "echo checkpoint > file").await;
    lease.checkpoint().await.unwrap();
    sh(&lease, "echo last > file").await;
    holdover.fork(&source, 1, "first").await.unwrap();
    holdover.fork(&source, LATEST, "checkpoint").await.unwrap();
    let hold = lease.hold("flush").await.unwrap();
    lease.release();
    holdover.fork(&source, LATEST, "draining").await.unwrap();
    assert!(!hold.is_wanted());
    // A save that has begun is waited for.
    hold.done().await.unwrap();
    holdover.fork(&source, LATEST, "last").await.unwrap();
    for (name, content) in [
        ("first", "first"),
        ("checkpoint", "checkpoint"),
        ("draining", "checkpoint"),
        ("last", "last"),
    ] {
        assert_eq!(saved(&holdover, name, "latest", "file").await.trim_end(), content);
    }
    rig.close(holdover).await;
}

async fn globs_narrow_a_diff(image: &str) {
    let rig = Rig::on(image, "").await;
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    for content in ["old\n", "new\n"] {
        for path in [".git/index", "a.py", "lib/.git/HEAD", "lib/b.py", "lib/b.pyc", "/tmp/c.py"] {
            lease.write(path, content).await.unwrap();
        }
        lease.checkpoint().await.unwrap();
    }
    let diff = || holdover.diff(lease.scope(), None, LATEST);
    for (diff, expected) in [
        (
            diff().exclude(".git").exclude("/tmp"),
            "/workspace/a.py /workspace/lib/b.py /workspace/lib/b.pyc",
        ),
        (diff().include("*.py"), "/tmp/c.py /workspace/a.py /workspace/lib/b.py"),
        (
            diff().include("lib/**").include("./a.*").exclude("*.{py,pyc}"),
            "/workspace/lib/.git/HEAD",
        ),
        (
            diff().folder("lib").exclude("./.git").exclude("lib"),
            "/workspace/lib/b.py /workspace/lib/b.pyc",
        ),
    ] {
        let paths = diff.await.unwrap().into_iter().map(|change| change.path.display().to_string());
        assert_eq!(Vec::from_iter(paths).join(" "), expected);
    }
    let patch =
        String::from_utf8(diff().folder("lib/").exclude("*.pyc").patch().await.unwrap()).unwrap();
    let ids = "3367afdbbf91e638efe983616377c60477cc6612..3e757656cf36eca53338e520d134963a44f793f8";
    assert_eq!(
        patch,
        format!(
            "diff --git a/b.py b/b.py\nindex {ids} 100644\n--- a/b.py\n+++ b/b.py\n@@ -1,1 +1,1 @@\n-old\n+new\n"
        )
    );
    assert_eq!(code(diff().include("[").await), "invalid_pattern");
    assert_eq!(code(diff().exclude("../x").await), "invalid_pattern");
    assert_eq!(code(diff().folder("missing").patch().await), "file_not_found");
    drop(lease);
    rig.close(holdover).await;
}

on_both!(a_fork_waits_for_no_lease_or_hold_of_its_source, globs_narrow_a_diff);

/// Changes the tree at random, from the seed in its first argument.
const MUTATE: &str = r#"
import os, random, shutil, sys
random.seed(sys.argv[1])
NAMES = [b"a", b"b", b"with space", b"tab\there", b'quo"te', b"back\\slash", b"new\nline", "é".encode(), b"\xff", b"-dash", b"end "]
LINES = [b"same\n", b"\n", b"crlf\r\n", b"bare\rcr\n", b"\xe9 latin\n", b"-- a/x\n", b"++ b/x\n", b"@@ -1 +1 @@\n", b"\\ No newline\n"]
def lines(count): return [random.choice(LINES + [b"%d\n" % random.randrange(99)] * 9) for _ in range(count)]
def clear(path):
    if os.path.isdir(path) and not os.path.islink(path): shutil.rmtree(path)
    elif os.path.lexists(path): os.remove(path)
for _ in range(25):
    folder = random.choice([b"."] * 3 + NAMES[:3])
    if os.path.islink(folder) or not os.path.isdir(folder): clear(folder); os.mkdir(folder)
    path, kind = folder + b"/" + random.choice(NAMES), random.randrange(12)
    if kind < 6 and os.path.isfile(path) and not os.path.islink(path):
        old = open(path, "rb").read().splitlines(True)
        for _ in range(random.randrange(4)):
            at = random.randrange(len(old) + 1)
            old[at:at + random.randrange(3)] = lines(random.randrange(3))
        open(path, "wb").write(b"".join(old)[:random.choice([None, None, -1])])
        os.chmod(path, random.choice([0o644, 0o644, 0o755]))
        continue
    clear(path)
    if kind == 6: os.symlink(random.choice(NAMES), path)
    elif kind == 7: open(path, "wb").write(b"\0" + random.randbytes(random.choice([0, 50, 51, 200_000])))
    elif kind != 8: open(path, "wb").write(b"".join(lines(random.choice([0, 1, 60]))))
"#;

/// All that git keeps of a tree.
const DESCRIBE: &str = r"find . -path ./.git -prune -o -type l -printf '%p -> %l\n' -o -type f -printf '%p %m ' -exec cksum {} \; | sort | cksum";

async fn change(holdover: &Holdover, lease: &Lease, command: Command) {
    let output = lease.exec(command.cwd("repo")).await.unwrap();
    assert!(output.status.success(), "{}", output.stderr_text());
    lease.checkpoint().await.unwrap();
    let patch = holdover.diff(lease.scope(), None, LATEST).folder("repo").patch().await.unwrap();
    lease.ephemeral().write("/dev/shm/patch", &patch).await.unwrap();
    let before = sh(lease, &format!("cd copy; {DESCRIBE}")).await;
    let after = sh(lease, &format!("cd repo; {DESCRIBE}")).await;
    for (direction, expected) in [("", &after), ("--reverse", &before), ("", &after)] {
        let apply = format!(
            "cd copy; git apply --whitespace=nowarn {direction} /dev/shm/patch; {DESCRIBE}"
        );
        assert_eq!(&sh(lease, &apply).await, expected, "{direction}");
    }
}

#[tokio::test]
async fn git_applies_and_reverses_the_patch_of_any_change() {
    let rig = Rig::on(DEBIAN, "").await;
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    sh(&lease, "git init -q repo; mkdir copy").await;
    lease.checkpoint().await.unwrap();
    for seed in 0..12 {
        change(&holdover, &lease, Command::argv(["python3", "-c", MUTATE, &seed.to_string()]))
            .await;
    }
    change(&holdover, &lease, "seq 1300000 > large; echo x > one; ln one two; git add -A".into())
        .await;
    change(&holdover, &lease, "echo more >> large; echo y >> one; touch -d @5 -- *".into()).await;

    lease.checkpoint().await.unwrap();
    sh(&lease, "truncate -s 1G huge; echo edited >> /etc/group").await;
    lease.checkpoint().await.unwrap();
    let diff = || holdover.diff(lease.scope(), None, LATEST);
    for (diff, why) in [(diff(), "1 GiB"), (diff().folder("/etc"), "in the image")] {
        assert!(diff.stream_patch().await.err().unwrap().to_string().contains(why));
    }
    assert_eq!(diff().exclude("huge").patch().await.unwrap(), b"");
    drop(lease);
    rig.close(holdover).await;
}

#[tokio::test]
async fn the_command_line_gives_a_patch_with_no_engine() {
    let rig = Rig::new("").await;
    rig.cli(&["run", "a", "--", "sh", "-c", "mkdir .git; echo 1 | tee a b c .git/index"]).await;
    rig.cli(&["run", "a", "--", "sh", "-c", "echo 2 | tee a b c .git/index"]).await;
    rig.assert_nothing_left().await;
    let diff = async |args: &[&str]| {
        let mut command =
            rig.command(&[&["diff", "a", "--exclude", "b", "--exclude", "c"], args].concat());
        let output = command.env("DOCKER_HOST", "unix:///nowhere").output().await.unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    };
    assert_eq!(diff(&["--include", "?"]).await, "modified  /workspace/a\n");
    let patch = diff(&["1", "2", "--patch"]).await;
    assert!(
        patch.starts_with("diff --git a/a b/a\n")
            && patch.ends_with("-1\n+2\n")
            && patch.lines().count() == 7,
        "{patch}"
    );
}

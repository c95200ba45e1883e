//! What is saved is whole and can be restored, at a cost that follows the space that it takes.

use holdover::{Command, Error, Holdover, Lease, SnapshotRef};

use crate::support::docker::TestImage;
use crate::support::*;

const LATEST: SnapshotRef = SnapshotRef::Latest;

/// Python that the scripts below share. `describe` prints all that a snapshot promises to keep.
const PRELUDE: &str = r#"
import hashlib, io, os, random, shutil, stat, struct, sys, tarfile
ACCESS, DEFAULT = 'system.posix_acl_access', 'system.posix_acl_default'
def acl(uid, permissions=6):
    rules = [(1, 7, -1), (2, permissions, uid), (4, 4, -1), (16, 7, -1), (32, 0, -1)]
    return struct.pack('<I', 2) + b''.join(struct.pack('<HHi', *rule) for rule in rules)
def tree(top):
    yield top
    if os.path.isdir(top) and not os.path.islink(top):
        for name in sorted(os.listdir(top)):
            yield from tree(f'{top}/{name}')
def describe(*tops):
    first = {}
    for path in (path for top in tops for path in tree(top)):
        s, content = os.lstat(path), hashlib.md5()
        if stat.S_ISREG(s.st_mode):
            with open(path, 'rb') as file:
                for offset in (0, s.st_size // 2, max(0, s.st_size - 200000)):
                    content.update(os.pread(file.fileno(), 200000, offset))
            content.update(b'%d %d %d' % (s.st_size, s.st_nlink, s.st_blocks < 4000))
        names = set(os.listxattr(path, follow_symlinks=False)) - {'user.holdover.filled'}
        xattrs = [(name, os.getxattr(path, name).hex()) for name in sorted(names)]
        same_as = first.setdefault((s.st_dev, s.st_ino), path)
        print(ascii((path, oct(s.st_mode), s.st_uid, s.st_mtime_ns, same_as, content.hexdigest(), xattrs)))
"#;

async fn python_bytes(lease: &Lease, script: &str) -> Vec<u8> {
    let script = format!("python3 -B - <<'END'\n{PRELUDE}\n{script}\nEND");
    let output = lease.exec(script).await.unwrap();
    assert!(output.status.success(), "{}: {}", output.status, output.stderr_text());
    output.stdout.to_vec()
}

async fn python(lease: &Lease, script: &str) -> String {
    String::from_utf8(python_bytes(lease, script).await).unwrap()
}

#[track_caller]
fn assert_same_lines(before: &str, after: &str, context: &str) {
    let differing = before.lines().zip(after.lines()).find(|(before, after)| before != after);
    assert_eq!(differing, None, "{context}");
    assert_eq!(before.lines().count(), after.lines().count(), "{context}");
}

async fn exported(holdover: &Holdover, lease: &Lease, path: &str) -> Vec<u8> {
    lease.checkpoint().await.unwrap();
    bytes_of(holdover.export(lease.scope(), LATEST, path).await).await
}

/// Outside the workspace a filesystem may hide holes, so the sparse files there are small.
const RANDOM_CHANGES: &str = r#"
def change(top):
    paths = list(tree(top))
    old, number = random.choice(paths), random.randrange(1, 5000)
    new = f'{random.choice([path for path in paths if os.path.isdir(path)])}/{number}'
    is_file, kind = os.path.isfile(old), random.randrange(13)
    if os.path.lexists(new): return
    elif kind == 0: os.mkdir(new)
    elif kind == 1: open(new, 'wb').write(random.randbytes(number * 30))
    # fuse-overlayfs cannot make a FIFO under a default ACL.
    elif kind == 2 and DEFAULT not in os.listxattr(os.path.dirname(new)): os.mkfifo(new)
    elif kind == 3: os.setxattr(old, ACCESS, acl(number, number % 8))
    elif kind == 4 and os.path.isdir(old): os.setxattr(old, DEFAULT, acl(number))
    elif kind == 5 and (is_file or os.path.isdir(old)):
        name = random.choice([b'a=b', b'%3D', b'100%', b'new\nline', b'\xff', b' ', b'n' * 250])
        os.setxattr(old, b'user.' + name, random.choice([b'', b'\0', b'=\n\xff', b'v' * 200]))
    elif kind == 6 and is_file:
        for link in range(random.choice([1, 40])): os.link(old, f'{new}-{random.random()}')
    elif kind == 7:
        with open(new, 'wb') as file:
            size = file.truncate(1 << 40 if top == '/workspace' else 4 << 20)
            for offset in random.sample([0, size // 2, size - 1], number % 3):
                os.pwrite(file.fileno(), b'x', offset)
    elif kind == 8 and is_file: open(old, 'r+b').write(b'%d' % number)
    elif kind == 9 and old != top and not new.startswith(old + '/'): os.rename(old, new)
    elif kind == 10 and is_file: os.remove(old)
    elif kind == 11: os.chmod(old, 0o700 | number & 0o77)
    elif kind == 12:
        for name in os.listxattr(old)[:1]: os.removexattr(old, name)
for _ in range(60): change('/workspace')
for _ in range(60): change('/tmp/tree')
"#;

#[tokio::test]
async fn random_acls_attributes_links_and_holes_survive_a_cycle_and_an_export() {
    as_each_user(DEBIAN, "", async |holdover, mut lease| {
        let user = lease.scope().to_string();
        sh(&lease, "mkdir /tmp/tree").await;
        for round in 0..2 {
            // Several saves of one container, so that each rests on the one before.
            for step in 0..2 {
                python(&lease, &format!("random.seed('{user} {round} {step}')\n{RANDOM_CHANGES}"))
                    .await;
                assert_eq!(lease.checkpoint().await.unwrap().skipped, 0);
            }
            let look = "describe('/workspace', '/tmp/tree')";
            let before = python(&lease, look).await;
            let saved = lease.checkpoint().await.unwrap().snapshot;
            lease = cycle(holdover, lease).await;
            assert_same_lines(&before, &python(&lease, look).await, &format!("{user} {round}"));
            assert_eq!(lease.checkpoint().await.unwrap().snapshot, saved);
        }

        let before = python(&lease, "describe('/workspace')").await;
        let template = holdover.status(lease.scope()).await.unwrap().template.unwrap();
        let (copy, tar) = (format!("copy-{template}"), exported(holdover, &lease, "").await);
        assert!(tar.len() < 20 << 20, "neither holes nor links are written out");
        holdover.import(&scope(&copy), Some(&template), once(tar)).await.unwrap();
        let copy = acquire(holdover, &copy).await;
        assert_same_lines(&before, &python(&copy, "describe('/workspace')").await, &user);
    })
    .await;
}

#[tokio::test]
async fn an_acl_still_grants_access_and_what_cannot_be_kept_is_counted() {
    let rig = Rig::on(DEBIAN, "sandbox.capabilities = ['SETFCAP']").await;
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    let make = "open('shared', 'w').write('secret'); os.chmod('shared', 0o600)
os.setxattr('shared', ACCESS, acl(1000))
os.mkdir('team'); open('team/older', 'w'); os.setxattr('team', DEFAULT, acl(1000))
open('program', 'w')
os.setxattr('program', 'security.capability', struct.pack('<5I', 0x2000001, 1024, 0, 0, 0))";
    python(&lease, make).await;
    for _ in 0..3 {
        assert_eq!(lease.checkpoint().await.unwrap().skipped, 1, "in every receipt");
    }
    let lease = cycle(&holdover, lease).await;
    let read = lease.exec(Command::shell("cat shared").user("1000")).await.unwrap();
    assert_eq!(read.stdout_text(), "secret");
    let look =
        "open('team/newer', 'w'); print(os.listxattr('team/older'), os.listxattr('team/newer'))";
    assert_eq!(python(&lease, look).await, "[] ['system.posix_acl_access']\n");
    drop(lease);
    rig.close(holdover).await;
}

#[tokio::test]
async fn acls_odd_attributes_and_holes_pass_through_gnu_tar_and_bsdtar() {
    let rig = Rig::on(DEBIAN, "").await;
    let holdover = rig.start().await;
    let lease = acquire(&holdover, "a").await;
    let make = "os.makedirs('tree/team'); os.setxattr('tree/team', DEFAULT, acl(4321))
open('tree/file', 'w'); os.setxattr('tree/file', ACCESS, acl(4321))
with open('tree/sparse', 'wb') as file:
    file.truncate(1 << 40)
    for n in range(40): os.pwrite(file.fileno(), b'x', (1 << 39) + n * 8192)
for name in ('user.a=b', 'user.%3D', 'user.a b'): os.setxattr('tree/file', name, b'c=d')
for path in tree('tree'): os.utime(path, (1, 1))";
    python(&lease, make).await;
    let look = |folder: &str| format!("os.chdir('{folder}'); describe('file', 'sparse', 'team')");
    let expected = python(&lease, &look("tree")).await;

    lease.write("exported.tar", &exported(&holdover, &lease, "tree").await).await.unwrap();
    sh(&lease, "mkdir gnu bsd; tar --acls --xattrs -xpf exported.tar -C gnu").await;
    assert_same_lines(&expected, &python(&lease, &look("gnu")).await, "GNU tar's copy");
    // bsdtar does not undo GNU tar's escapes, so only the rest is compared.
    sh(&lease, "bsdtar -xpf exported.tar -C bsd; python3 -Bm tarfile -t exported.tar").await;
    let copy = python(&lease, &look("bsd")).await;
    assert_eq!(Vec::from_iter(copy.lines().skip(1)), Vec::from_iter(expected.lines().skip(1)));

    for writer in ["tar --acls --xattrs -cS .", "bsdtar --format pax -cf - ."] {
        let tar = lease.exec(format!("cd tree; {writer}")).await.unwrap().stdout;
        holdover.import(&scope("imported"), None, once(tar)).await.unwrap();
        let imported = acquire(&holdover, "imported").await;
        assert_same_lines(&expected, &python(&imported, &look(".")).await, writer);
    }
    drop(lease);
    rig.close(holdover).await;
}

#[tokio::test]
async fn an_archive_with_blank_fields_is_imported() {
    let rig = Rig::new("").await;
    let holdover = rig.start().await;
    let (mut tar, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
    header.set_size(2);
    header.as_old_mut().mtime.fill(0);
    tar.append_data(&mut header, "crate/file", &b"hi"[..]).unwrap();
    holdover.import(&scope("a"), None, once(tar.into_inner().unwrap())).await.unwrap();
    assert_eq!(turn(&holdover, "a", "stat -c '%u:%g %a %s' crate/file").await, "0:0 644 2");
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_repository_that_another_user_packed_is_the_sandboxs_own() {
    let rig = Rig::on(DEBIAN, "").await;
    let holdover = rig.start().await;
    let packer = acquire_as(&holdover, "agent").await;
    sh(&packer, "git init -q repo; touch repo/tool; chmod 4755 repo/tool; mkdir -m 555 locked")
        .await;
    let archives = [
        ("tar -c -C repo .", "."),
        ("tar -c repo", "repo"),
        (
            "tar -c --owner=0 --no-recursion -f /tmp/t locked; tar -rf /tmp/t repo; cat /tmp/t",
            "repo",
        ),
        ("tar -c -C locked . -C .. repo", "repo"),
    ];
    for (pack, folder) in archives {
        let tar = packer.exec(pack).await.unwrap().stdout;
        holdover.import(&scope("root"), None, once(tar)).await.unwrap();
        let look =
            format!("stat -c %a .; cd {folder}; git status --porcelain; stat -c '%u %a' tool");
        assert_eq!(turn(&holdover, "root", &look).await, "755\n?? tool\n0 755", "{pack}");
    }
    drop(packer);
    rig.close(holdover).await;
}

#[tokio::test]
async fn whatever_an_import_accepts_is_restored() {
    let rig = Rig::on(DEBIAN, "").await;
    let holdover = rig.start().await;
    let workshop = acquire(&holdover, "workshop").await;
    let archive = async |headers: &str| {
        let script = format!(
            "with tarfile.open(fileobj=sys.stdout.buffer, mode='w|') as tar:
    entry = tarfile.TarInfo('file'); entry.pax_headers = {headers}; tar.addfile(entry)"
        );
        once(python_bytes(&workshop, &script).await)
    };
    let impossible =
        ["{'SCHILY.xattr.user.' + 'n' * 300: 'v'}", "{'SCHILY.xattr.user.a': 'v' * 70000}"];
    for headers in impossible {
        let error = holdover.import(&scope("a"), None, archive(headers).await).await.unwrap_err();
        assert!(error.code() == "invalid_request" && error.to_string().contains("\"file\""));
    }

    let (mut tar, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
    header.set_entry_type(tar::EntryType::GNUSparse);
    header.set_size(0);
    header.as_gnu_mut().unwrap().set_real_size(1 << 60);
    tar.append_data(&mut header, "huge", std::io::empty()).unwrap();
    let huge = holdover.import(&scope("a"), None, once(tar.into_inner().unwrap())).await;
    assert_eq!(code(huge), "invalid_request");

    // No filesystem takes the first two, and ext4 has no room for the third.
    let awkward = "{'SCHILY.xattr.user.': 'v', 'SCHILY.xattr.' + ACCESS: 'nonsense',
        'SCHILY.xattr.user.large': 'v' * 60000, 'SCHILY.xattr.user.small': 'v'}";
    holdover.import(&scope("a"), None, archive(awkward).await).await.unwrap();
    let lease = acquire(&holdover, "a").await;
    let restored: u64 =
        python(&lease, "print(len(os.listxattr('file')), end='')").await.parse().unwrap();
    assert!(restored > 0);
    assert_eq!(lease.release().await.unwrap().skipped, 4 - restored);
    drop(workshop);
    rig.close(holdover).await;
}

#[tokio::test]
async fn the_images_files_count_when_they_are_removed() {
    let image = TestImage::named();
    let files = "/etc/issue /opt/a/1 /opt/a/2 /opt/a/deep/3 /opt/b/1 /opt/b/2";
    image.build(&format!("RUN mkdir -p /opt/a/deep /opt/b && touch {files}")).await;
    let rig = Rig::on(&image.0, "").await;
    let holdover = rig.start().await;
    let steps =
        [("rm /etc/issue", 1), ("rm -r /opt/a", 3), ("touch /opt/b/3", 1), ("rm -r /opt/b", 3)];
    for (script, changed) in steps {
        let lease = acquire(&holdover, "a").await;
        sh(&lease, script).await;
        assert_eq!(lease.release().await.unwrap().changed_files, changed, "{script}");
    }
    rig.close(holdover).await;
}

#[tokio::test]
async fn the_mark_on_a_filled_filesystem_is_no_part_of_a_snapshot() {
    as_each_user(DEBIAN, "", async |holdover, lease| {
        let unmark = "setfattr -x user.holdover.filled / /workspace; true";
        lease.exec(Command::shell(unmark).user("root")).await.unwrap();
        let first = lease.checkpoint().await.unwrap().snapshot;
        let mark = Command::shell("setfattr -n user.holdover.filled -v 1 / /workspace");
        assert!(lease.exec(mark.user("root")).await.unwrap().status.success());
        let receipt = lease.checkpoint().await.unwrap();
        assert_eq!((receipt.snapshot, receipt.changed_files, receipt.skipped), (first, 0, 0));
        let tar = exported(holdover, &lease, "/").await;
        assert!(!String::from_utf8_lossy(&tar).contains("holdover.filled"));
    })
    .await;
}

#[tokio::test]
async fn a_file_with_many_names_costs_what_one_does() {
    as_each_user(DEBIAN, "sandbox.max_snapshot_bytes = '8MiB'", async |holdover, lease| {
        let make = "open('0', 'wb').write(os.urandom(5 << 20))
for n in range(1, 2000): os.link('0', str(n))";
        python(&lease, make).await;
        lease.checkpoint().await.unwrap();
        let before = sh(&lease, "rm 0; echo more >> 7; cksum < 999").await;
        let lease = cycle(holdover, lease).await;
        assert_eq!(sh(&lease, "cksum < 1; stat -c %h 1").await, format!("{before}\n1999"));
    })
    .await;
}

#[tokio::test]
async fn a_link_outlives_a_mount_over_its_files_first_name() {
    let mut rig = Rig::new("").await;
    let holdover = rig.start().await;
    let make = "mkdir a; echo 1 > a/file; echo 2 > b; ln a/file x; ln a/file y; ln b z";
    turn(&holdover, "a", make).await;
    let tar = bytes_of(holdover.export(&scope("a"), LATEST, "").await).await;
    rig.close(holdover).await;
    std::fs::create_dir(rig.path("host")).unwrap();
    std::fs::write(rig.path("host/file"), "host\n").unwrap();
    rig.configure(&format!(
        "sandbox.mounts = [{{ from = {:?}, to = '/workspace/a' }}, {{ from = {:?}, to = '/workspace/b' }}]",
        rig.path("host"),
        rig.path("host/file")
    ));
    let holdover = rig.start().await;
    holdover.import(&scope("imported"), None, once(tar)).await.unwrap();
    for name in ["a", "imported"] {
        let seen = turn(&holdover, name, "echo $(cat b x y z; stat -c %h x; ls -A)").await;
        assert_eq!(seen, "host 1 1 2 2 a b x y z");
    }
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_terabyte_of_holes_is_saved_or_refused_by_name() {
    as_each_user(DEBIAN, "", async |holdover, lease| {
        sh(&lease, "cd /tmp; echo a > ends; truncate -s 1T disk.img ends; echo z >> ends").await;
        let lease = cycle(holdover, lease).await;
        assert_eq!(sh(&lease, "head -c 2 /tmp/ends; tail -c 2 /tmp/ends").await, "a\nz");
        assert_eq!(sh(&lease, "stat -c '%s %b' /tmp/disk.img").await, "1099511627776 0");

        sh(&lease, "printf x | dd of=/tmp/disk.img bs=1 seek=500G conv=notrunc").await;
        let mut path = "/tmp/disk.img";
        if let Err(error) = lease.checkpoint().await {
            assert!(matches!(&error, Error::OverLimit(why) if why.contains(path)), "{error}");
            sh(&lease, "rm /tmp/disk.img; printf x | dd of=disk.img bs=1 seek=500G").await;
            path = "disk.img";
        }
        let look = format!("dd if={path} bs=1 skip=500G count=1 status=none");
        assert_eq!(sh(&*cycle(holdover, lease).await, &look).await, "x");
    })
    .await;
}

#[tokio::test]
async fn an_ordinary_user_can_write_what_the_image_put_in_the_workspace() {
    let image = TestImage::named();
    image.build("RUN mkdir -p /workspace/src && touch /workspace/src/main").await;
    as_each_user(&image.0, "", async |_, lease| {
        sh(&lease, "echo 1 >> src/main; touch src/new").await;
    })
    .await;
}

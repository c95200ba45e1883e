//! File calls do what the shell would.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use holdover::{Command, Sandbox, WriteOptions};

use crate::support::*;

/// What `cp -a` keeps, of the current folder.
const DESCRIBE: &str = r"find . ! -type s \( -printf '%p %y %m %T@ %l\n' -type f -printf '%p %n\n' -exec cksum {} + \) | LC_ALL=C sort";

/// A folder with all that makes copying awkward.
const PROJECT: &str = r"mkdir -p private shared group sealed/inner '~'; echo x > private/f; ln private/f group/same
    echo x > sealed/inner/object; echo x > '~/f'; echo x > open; ln -s open link; mkfifo pipe; truncate -s 9M sparse
    chmod 444 sealed/inner/object; chmod 664 open; chmod 700 private; chmod 1777 shared; chmod 2775 group; chmod 555 sealed/inner sealed; chmod 750 .";

async fn as_root(sandbox: &Sandbox, text: &str) {
    let output = sandbox.exec(Command::shell(format!("set -e; {text}")).user("0:0")).await.unwrap();
    assert!(output.status.success(), "{text}: {}", output.stderr_text());
}

fn on_host(folder: &Path, text: &str) -> String {
    fs::create_dir_all(folder).unwrap();
    let mut shell = std::process::Command::new("sh");
    let output = shell.args(["-ec", text]).current_dir(folder).output().unwrap();
    assert!(output.status.success(), "{text}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim_end().to_owned()
}

/// The kind, mode, time and number of names of everything in a host's folder, but for sockets.
fn describe(folder: &Path) -> Vec<String> {
    let (mut pending, mut lines) = (vec![folder.to_owned()], Vec::new());
    while let Some(path) = pending.pop() {
        let file = path.symlink_metadata().unwrap();
        if file.is_dir() {
            pending.extend(fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()));
        }
        let content =
            file.is_file().then(|| (file.nlink(), blake3::hash(&fs::read(&path).unwrap())));
        let (name, time) = (path.strip_prefix(folder).unwrap(), file.modified().unwrap());
        if !name.ends_with("socket") {
            lines.push(format!("{name:?} {:o} {time:?} {content:?}", file.mode()));
        }
    }
    lines.sort();
    lines
}

#[tokio::test]
async fn no_write_gives_a_user_a_privileged_program() {
    let rig = Rig::on(DEBIAN, "").await;
    let holdover = rig.start().await;
    let lease = acquire_as(&holdover, "agent").await;
    let mode = |mode| WriteOptions::default().mode(mode);
    for folder in ["/workspace", "/etc"] {
        let at = |name| format!("{folder}/{name}");
        as_root(
            &lease,
            &format!(
                "cd {folder}; for f in plain put edit append empty own; do echo old > $f; done
            chown 1000:1000 own; chmod 666 plain; chmod 6777 put edit append empty own"
            ),
        )
        .await;
        for options in [mode(0o4755), mode(0o2777), mode(0o600), mode(0o4755).append()] {
            let written = lease.write_stream(at("plain"), once("new"), options).await;
            assert_eq!(code(written), "permission_denied");
        }
        let kept = lease.write_stream(at("put"), once("new"), mode(0o6777)).await;
        assert_eq!(code(kept), "permission_denied");
        assert_eq!(lease.read(at("plain")).await.unwrap(), b"old\n");
        lease.write_stream(at("plain"), once("new"), mode(0o666)).await.unwrap();
        lease.write(at("put"), "new").await.unwrap();
        lease.write(at("own"), "new").await.unwrap();
        lease.write(at("empty"), "").await.unwrap();
        lease.edit(at("edit"), "old", "new").await.unwrap();
        lease.append(at("append"), "new").await.unwrap();
        assert_eq!(
            sh(
                &lease,
                &format!("cd {folder}; echo $(stat -c %a:%u plain put edit append empty own)")
            )
            .await,
            "666:0 777:0 777:0 777:0 777:0 777:1000"
        );
    }

    sh(&lease, "mkdir from; echo new > from/plain; chmod 6755 from/plain").await;
    let tar = bytes_of(lease.get_tar("from").await).await;
    lease.put_tar("", once(tar.clone())).await.unwrap();
    assert_eq!(sh(&lease, "stat -c %a:%u plain").await, "6755:1000");
    assert_eq!(code(lease.put_tar("/etc", once(tar.clone())).await), "permission_denied");
    let root = acquire(&holdover, "root").await;
    root.put_tar("", once(tar)).await.unwrap();
    sh(&root, "touch own; chmod 4755 own").await;
    root.write("own", "new").await.unwrap();
    assert_eq!(sh(&root, "stat -c %a:%u plain own").await, "755:0\n4755:0");
    drop((lease, root));
    rig.close(holdover).await;
}

#[tokio::test]
async fn whatever_the_shell_can_write_a_call_can() {
    let mut rig = Rig::new("").await;
    fs::write(rig.path("mounted"), "old").unwrap();
    fs::set_permissions(rig.path("mounted"), PermissionsExt::from_mode(0o666)).unwrap();
    let mount = format!(
        "{{ from = {:?}, to = '/workspace/mounted', writable = true }}",
        rig.path("mounted")
    );
    rig.configure(&format!("sandbox.mounts = [{mount}]"));
    let holdover = rig.start().await;
    for user in USERS {
        let lease = acquire_as(&holdover, user).await;
        as_root(&lease, "mkdir roots; mkdir -m 1777 sticky; touch roots/own /etc/own sticky/open /tmp/open linked; ln linked other
            chown 1000:1000 roots/own /etc/own linked; chmod 666 sticky/open /tmp/open").await;
        let (files, long) = (lease.ephemeral(), "x".repeat(200_000));
        for path in ["roots/own", "/etc/own", "sticky/open", "/tmp/open", "mounted", "linked"] {
            let look = format!("stat -c '%a %u:%g %h' {path}");
            let before = sh(&lease, &look).await;
            files.write(path, &long).await.unwrap();
            files.write(path, "one two").await.unwrap();
            files.edit(path, "two", "three").await.unwrap();
            files.append(path, &long).await.unwrap();
            assert!(
                lease.read_to_string(path).await.unwrap() == format!("one three{long}"),
                "{path}"
            );
            assert_eq!(sh(&lease, &look).await, before, "{path}");
        }
        assert_eq!(sh(&lease, "cmp linked other; find . /etc /tmp -name '.holdover*'").await, "");
        assert_eq!(rig.path("mounted").metadata().unwrap().len(), 200_009);
    }
    let lease = acquire_as(&holdover, "agent").await;
    assert_eq!(code(lease.write("roots/new", "").await), "permission_denied");
    drop(lease);
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_replaced_file_keeps_its_acl_and_attributes() {
    // The owner and uid 7 may read and write.
    let acl = "0x0200000001000600ffffffff020006000700000004000400ffffffff10000600ffffffff20000400ffffffff";
    as_each_user(DEBIAN, "", async |_, lease| {
        sh(&lease, &format!("mkdir d; echo a > d/with; echo a > d/without; setfattr -n user.note -v yes d/with
            setfattr -n system.posix_acl_access -v {acl} d/with; setfattr -n system.posix_acl_default -v {acl} d")).await;
        let look = "getfattr -d -m - -e hex d/with d/without; stat -c %a d/with d/without";
        let before = sh(&lease, look).await;
        assert!(before.contains(acl), "{before}");
        for path in ["d/with", "d/without"] {
            lease.write(path, "b").await.unwrap();
            lease.edit(path, "b", "c").await.unwrap();
        }
        assert_eq!(sh(&lease, look).await, before);
    })
    .await;
}

#[tokio::test]
async fn paths_mean_what_they_mean_in_the_shell() {
    as_each_user(BUSYBOX, "", async |_, lease| {
        lease.write("~/note", "home").await.unwrap();
        lease.write("./~/note", "literal").await.unwrap();
        lease.write("~$lock", "").await.unwrap();
        assert_eq!(sh(&lease, "cat ~/note ./~/note ./~?lock").await, "homeliteral");
        assert!(lease.stat("~agent").await.is_ok_and(|home| home.uid == 1000));

        sh(&lease, "mkdir -p a/b; touch a/file").await;
        for path in ["a/b/..", "a/.", "~"] {
            assert_eq!(code(lease.remove_all(path).await), "invalid_request", "{path}");
        }
        assert_eq!(code(lease.remove("a/file/").await), "wrong_file_kind");
        assert_eq!(code(lease.rename("a/file", "new/").await), "wrong_file_kind");
        assert_eq!(code(lease.write("new/.", "").await), "wrong_file_kind");
        assert_eq!(sh(&lease, "ls a; test ! -e new").await, "b\nfile");
    })
    .await;
}

#[tokio::test]
async fn a_tar_unpacks_over_what_it_unpacked_before() {
    as_each_user(DEBIAN, "", async |_, lease| {
        sh(&lease, &format!("mkdir from; cd from; {PROJECT}; chmod 550 .")).await;
        let tar = bytes_of(lease.get_tar("from").await).await;
        let expected = sh(&lease, &format!("cd from; {DESCRIBE}")).await;
        lease.put_tar("to", once(tar.clone())).await.unwrap();
        assert_eq!(sh(&lease, &format!("cd to; {DESCRIBE}")).await, expected);

        sh(&lease, "echo mine > victim; chmod u+w to; ln -sf ../victim to/open; chmod u-w to")
            .await;
        lease.put_tar("to", once(tar.clone())).await.unwrap();
        assert_eq!(sh(&lease, &format!("cd to; touch -r ../from .; {DESCRIBE}")).await, expected);
        lease.put_tar("", once(tar)).await.unwrap();
        assert_eq!(
            sh(&lease, "cat victim ./~/f; stat -c %a .; stat -c %b sparse").await,
            "mine\nx\n755\n0"
        );
    })
    .await;
}

#[tokio::test]
async fn a_rename_crosses_filesystems_as_mv_does() {
    as_each_user(DEBIAN, "", async |_, lease| {
        sh(&lease, &format!("mkdir /tmp/from; cd /tmp/from; {PROJECT}; chmod -R u+w .; setfattr -n user.a -v b open")).await;
        let look = |folder| format!("cd {folder}; {DESCRIBE}; getfattr -d open");
        let expected = sh(&lease, &look("/tmp/from")).await;
        lease.rename("/tmp/from", "to").await.unwrap();
        assert_eq!(sh(&lease, &look("to")).await, expected);

        sh(&lease, "mkdir -p /tmp/taken/full").await;
        assert_eq!(code(lease.rename("to", "/tmp/taken").await), "file_exists");
        assert_eq!(code(lease.rename("/workspace", "/tmp/all").await), "permission_denied");
        lease.rename("to/open", "/tmp/open").await.unwrap();
        assert_eq!(sh(&lease, "test ! -e to/open; stat -c %b to/sparse; ls -A /tmp").await, "0\nopen\ntaken");
    })
    .await;
}

#[tokio::test]
async fn cp_takes_a_project_in_and_out_every_time() {
    let rig = Rig::new("sandbox.user = '1000'").await;
    let server = Server::start(&rig).await;
    on_host(&rig.path("project"), PROJECT);
    std::os::unix::net::UnixListener::bind(rig.path("project/private/socket")).unwrap();
    fs::create_dir(rig.path("back")).unwrap();
    for _ in 0..2 {
        let output = rig.command(&["cp", "project", "a:/workspace"]).output().await.unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.success() && said.contains("skipped \"project/private/socket\""),
            "{said}"
        );
        rig.cli(&["cp", "a:/workspace/project", "back"]).await;
        let [copy, original] = ["back/project", "project"].map(|name| describe(&rig.path(name)));
        // A folder that is already there keeps its own time.
        assert_eq!(copy[1..], original[1..]);
        assert_eq!(rig.path("back/project").metadata().unwrap().mode() & 0o7777, 0o750);
    }

    rig.cli(&[
        "run",
        "a",
        "--",
        "sh",
        "-c",
        "cd project; chmod 0 open private; echo x > later; chmod 4755 later",
    ])
    .await;
    let output = rig.command(&["cp", "a:/workspace/project", "part"]).output().await.unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(125));
    assert!(said.contains(r#""/workspace/project/open", "/workspace/project/private""#), "{said}");
    assert!(rig.path("part/sparse").exists() && !rig.path("part/open").exists());
    assert_eq!(rig.path("part/later").metadata().unwrap().mode() & 0o7777, 0o755);
    let lease = server.acquire("a").await;
    let refusal = server.get(&format!("{lease}/tar?path=project")).await;
    assert!(refusal.refused(403, "permission_denied").contains("project/open"));
    server.release(&lease).await;
    server.stop(&rig).await;
    on_host(rig.folder.path(), "chmod -R u+rwx project back part");
}

#[tokio::test]
async fn seeds_and_synced_folders_keep_their_modes() {
    let mut rig = Rig::new("").await;
    on_host(&rig.path("project"), PROJECT);
    on_host(&rig.path("tools"), "echo tool > tool; chmod 500 .");
    let copied = |from, to| format!("{{ from = {:?}, to = '{to}' }}", rig.path(from));
    rig.configure(&format!(
        "sandbox.seed = [{}, {}]\nsandbox.sync = [{}]\ntemplates.system.seed = [{}, {}]",
        copied("project", "/workspace/seeded"),
        copied("tools", "/workspace"),
        copied("project", "/workspace/synced"),
        copied("tools", "/bin"),
        copied("tools/tool", "/etc"),
    ));
    let holdover = rig.start().await;
    let modes =
        "echo $(stat -c %a . private shared group sealed sealed/inner/object; stat -c %F pipe)";
    let expected = "750 700 1777 2775 555 444 fifo";
    for user in USERS {
        let lease = acquire_as(&holdover, user).await;
        assert_eq!(sh(&lease, "stat -c %a .; cat tool").await, "755\ntool");
        assert_eq!(sh(&lease, &format!("cd seeded; {modes}")).await, expected);
        assert_eq!(sh(&lease, &format!("cd synced; {modes}; chmod 755 . private")).await, expected);
        let untouched = sh(&lease, "stat -c '%i %z' synced/open").await;
        lease.release().await.unwrap();
        on_host(
            &rig.path("project/sealed/inner"),
            &format!("chmod u+w .; touch {user}; chmod u-w ."),
        );
        let look = format!("cd synced; {modes}; ls sealed/inner/{user}; stat -c '%i %z' open");
        assert_eq!(
            turn(&holdover, user, &look).await,
            format!("{expected}\nsealed/inner/{user}\n{untouched}")
        );
    }
    let lease = acquire_as(&holdover, "system").await;
    assert_eq!(
        sh(&lease, "cat /usr/bin/tool /etc/tool; stat -c %a /usr/bin /etc").await,
        "tool\ntool\n755\n755"
    );
    drop(lease);
    rig.close(holdover).await;
    on_host(rig.folder.path(), "chmod -R u+rwx project tools");
}

#[tokio::test]
async fn nothing_left_in_a_synced_folder_locks_its_scope_out() {
    let mut rig = Rig::new("").await;
    on_host(&rig.path("skills"), "mkdir sub; echo 1 > sub/skill");
    on_host(&rig.path("shared"), "echo host > file; chmod 777 .");
    rig.configure(&format!(
        "sandbox.user = '1000'\nsandbox.sync = [{{ from = {0:?}, to = '/workspace/in/skills' }}]
        templates.system.user = '0'
        templates.system.sync = [{{ from = {0:?}, to = '/opt/skills' }}]
        templates.mounting.sync = [{{ from = {0:?}, to = '/workspace/skills' }}]
        templates.mounting.mounts = [{{ from = {1:?}, to = '/workspace/skills/data', writable = true }}]",
        rig.path("skills"),
        rig.path("shared"),
    ));
    let holdover = rig.start().await;
    let look = "cd in/skills; echo $(find . -user 1000 | sort) $(find . ! -user 1000) $(cat sub/skill /etc/kept)";
    for (user, mess) in [
        (
            "0",
            "echo kept > /etc/kept; mkdir -p roots/deep; touch roots/deep/f; ln -s /etc roots/door; chmod 700 roots",
        ),
        ("1000", "mkdir -p sealed/deep; touch sealed/deep/f; chmod 555 sealed/deep sealed"),
        ("1000", "rm sub/skill; chmod 0 sub ."),
        ("1000", "echo 22 > sub/skill; chmod 0 .."),
        ("0", "echo 22 > sub/skill; chown -R 0:0 ."),
        ("1000", "cd ..; rm -r skills; ln -s /etc skills"),
    ] {
        let lease = acquire(&holdover, "a").await;
        let command = Command::shell(format!("set -e; cd in/skills; {mess}")).user(user);
        assert!(lease.exec(command).await.unwrap().status.success(), "{mess}");
        lease.release().await.unwrap();
        assert_eq!(turn(&holdover, "a", look).await, ". ./sub ./sub/skill 1 kept", "{mess}");
    }
    turn(&holdover, "a", "rm -r in; echo mine > in").await;
    assert_eq!(turn(&holdover, "a", "cat in; rm in").await, "mine");
    assert_eq!(turn(&holdover, "a", look).await, ". ./sub ./sub/skill 1 kept");

    let lease = acquire_as(&holdover, "system").await;
    sh(&lease, "rm -r /opt; echo mine > /opt").await;
    lease.release().await.unwrap();
    assert_eq!(turn(&holdover, "system", "cat /opt; rm /opt").await, "mine");
    assert_eq!(turn(&holdover, "system", "cat /opt/skills/sub/skill").await, "1");

    let lease = acquire_as(&holdover, "mounting").await;
    as_root(&lease, "mkdir skills/roots; touch skills/roots/f; chown 0:0 skills").await;
    lease.release().await.unwrap();
    assert_eq!(
        turn(&holdover, "mounting", "ls skills; cat skills/data/file").await,
        "data\nsub\nhost"
    );
    rig.close(holdover).await;
}

#[tokio::test]
async fn a_file_call_can_be_made_as_another_user() {
    as_each_user(BUSYBOX, "", async |_, lease| {
        let (root, other) = (lease.as_user("root"), lease.as_user("1234:56"));
        let private = holdover::WriteOptions::default().mode(0o600);
        root.write_stream("/tmp/private", once("secret"), private).await.unwrap();
        assert_eq!(code(other.read("/tmp/private").await), "permission_denied");
        assert_eq!(code(other.write("/tmp/private", "mine").await), "permission_denied");
        other.write("/tmp/theirs", "text").await.unwrap();
        assert_eq!(sh(&lease, "stat -c %u:%g /tmp/private /tmp/theirs").await, "0:0\n1234:56");
        assert_eq!(code(lease.as_user("nobody-here").stat("/").await), "invalid_request");
    })
    .await;
}

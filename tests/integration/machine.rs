//! A sandbox runs programs as an ordinary machine does.

use holdover::{Command, Sandbox};

use crate::support::docker::TestImage;
use crate::support::*;

const RAW_SOCKET: &str =
    "python3 -c 'from socket import *; socket(AF_INET, SOCK_RAW, IPPROTO_ICMP)'";

async fn succeeds(sandbox: &Sandbox, text: &str) -> bool {
    sandbox.exec(text).await.unwrap().status.success()
}

#[tokio::test]
async fn its_own_name_is_loopback_and_shared_memory_is_as_large_as_memory_allows() {
    as_each_user(DEBIAN, "templates.agent.network = 'open'", async |_, lease| {
        let own_address = "python3 -c 'from socket import *; print(gethostbyname(gethostname()))'";
        assert_eq!(sh(&lease, own_address).await, "127.0.0.1");
        sh(&lease, "head -c 128M /dev/zero > /dev/shm/large").await;
    })
    .await;
}

#[tokio::test]
async fn shared_memory_that_is_full_can_be_cleared() {
    as_each_user(BUSYBOX, "sandbox.memory = '128MiB'", async |_, lease| {
        assert!(!succeeds(&lease, "cat /dev/zero > /dev/shm/all").await);
        assert!(lease.stat("/dev/shm/all").await.unwrap().size >= 96 << 20);
        sh(&lease, "rm /dev/shm/all").await;
    })
    .await;
}

#[tokio::test]
async fn a_program_with_a_file_capability_runs_and_gains_no_raw_sockets() {
    let image = TestImage::named();
    let grant = |name: &str, set: &str| {
        format!(
            "cp -L /usr/bin/python3 /usr/bin/{name} && setfattr -n security.capability -v 0x01000002{set}{} /usr/bin/{name}",
            "0".repeat(24)
        )
    };
    let (binder, pinger) = (grant("binder", "00040000"), grant("pinger", "00200000"));
    image.build(&format!("FROM {DEBIAN}\nRUN {binder} && {pinger}")).await;
    as_each_user(&image.0, "", async |_, lease| {
        sh(&lease, "getfattr -n security.capability /usr/bin/binder /usr/bin/pinger").await;
        sh(&lease, r#"binder -c 'from socket import *; socket().bind(("", 80))'"#).await;
        sh(&lease, "pinger -c pass").await;
        assert!(!succeeds(&lease, &RAW_SOCKET.replace("python3", "pinger")).await);
        assert!(!succeeds(&lease, RAW_SOCKET).await);
    })
    .await;
}

#[tokio::test]
async fn every_user_gets_the_capabilities_that_the_template_adds() {
    as_each_user(DEBIAN, "sandbox.capabilities = ['cap_net_raw']", async |_, lease| {
        sh(&lease, RAW_SOCKET).await;
        assert!(!succeeds(&lease, "cat /proc/1/environ").await);
    })
    .await;
}

#[tokio::test]
async fn a_setuid_program_gains_root_only_with_sudo_and_never_reaches_the_guest() {
    let rig = Rig::on(DEBIAN, "templates.admin.user = '1000'\ntemplates.admin.sudo = true").await;
    let holdover = rig.start().await;
    for (template, gains_root) in [("agent", false), ("admin", true)] {
        let lease = acquire_as(&holdover, template).await;
        let install = "install -m 4755 /usr/bin/setpriv /usr/bin/elevate";
        assert!(lease.exec(Command::shell(install).user("0")).await.unwrap().status.success());
        let as_root = async |text| succeeds(&lease, &format!("elevate --reuid 0 {text}")).await;
        assert_eq!(as_root("touch /etc/made-by-root").await, gains_root, "{template}");
        assert!(!as_root("cat /proc/1/environ").await);
        assert!(!as_root(RAW_SOCKET).await);
    }
    rig.close(holdover).await;
}

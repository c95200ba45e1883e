//! Docker's own command line, which sees the engine independently of the code under test.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Once;

use tokio::io::AsyncWriteExt;

/// Static busybox alone: no `CMD`, bash or python.
pub const BUSYBOX: &str = "holdover-test-busybox";

/// Debian's shell tools, python, git, make, dpkg and curl.
pub const DEBIAN: &str = "holdover-test-debian";

/// The same, with ipykernel and `adduser`.
pub const PYTHON: &str = "holdover-test-python";

pub fn ensure_images() {
    static BUILT: Once = Once::new();
    BUILT.call_once(|| build_images(&[]));
}

pub fn ensure_python_image() {
    static BUILT: Once = Once::new();
    ensure_images();
    BUILT.call_once(|| build_images(&["python"]));
}

fn build_images(more: &[&str]) {
    let answers =
        Command::new("docker").arg("info").output().is_ok_and(|output| output.status.success());
    assert!(
        answers,
        "these tests need a running Docker engine and its `docker` command; `docker info` says what is wrong"
    );
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("scripts/test-images");
    let cache = Path::new(env!("CARGO_TARGET_TMPDIR")).join("images");
    let built = Command::new(script).arg(cache).args(more).status().unwrap();
    assert!(built.success(), "scripts/test-images could not build the test images");
}

pub async fn docker(args: &[&str]) -> String {
    String::from_utf8_lossy(&docker_with(args, b"").await).trim().to_owned()
}

pub async fn docker_with(args: &[&str], input: &[u8]) -> Vec<u8> {
    let mut command = tokio::process::Command::new("docker");
    let mut child = command
        .args(args)
        .env("DOCKER_BUILDKIT", "0")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut stdin = child.stdin.take().unwrap();
    let (_, output) =
        tokio::join!(async move { stdin.write_all(input).await }, child.wait_with_output());
    let output = output.unwrap();
    assert!(
        output.status.success(),
        "docker {args:?}: {}{}",
        String::from_utf8_lossy(&output.stderr),
        String::from_utf8_lossy(&output.stdout)
    );
    output.stdout
}

/// Cleans up, and does not panic, since a test may be panicking already.
fn quietly(args: &[&str]) -> Vec<String> {
    let output =
        Command::new("docker").args(args).output().map(|output| output.stdout).unwrap_or_default();
    String::from_utf8_lossy(&output).lines().map(String::from).collect()
}

pub fn remove_all_of(store_id: &str) {
    let (label, tags) =
        (format!("label=holdover.store={store_id}"), format!("holdover-{:.12}", store_id));
    let kinds: [(&[&str], &[&str]); 4] = [
        (&["ps", "-aq", "--filter", &label], &["rm", "-fv"]),
        (&["volume", "ls", "-q", "--filter", &label], &["volume", "rm"]),
        (&["network", "ls", "-q", "--filter", &label], &["network", "rm"]),
        (&["images", "--format", "{{.Repository}}:{{.Tag}}", &tags], &["image", "rm"]),
    ];
    for (list, remove) in kinds.into_iter().filter(|_| !store_id.is_empty()) {
        let mut found = quietly(list);
        // Podman lists an image's other tags too.
        found.retain(|name| list[0] != "images" || name.contains(&tags));
        if !found.is_empty() {
            quietly(&[remove, &found.iter().map(String::as_str).collect::<Vec<_>>()].concat());
        }
    }
}

/// A tag that a test makes, and that is removed with it. Declare it before the rig that uses it.
pub struct TestImage(pub String);

impl TestImage {
    pub fn named() -> Self {
        ensure_images();
        Self(format!("holdover-test-scratch:{}", fastrand::u64(..)))
    }

    /// Builds it on the busybox image, or builds it again.
    pub async fn build(&self, steps: &str) {
        let dockerfile = format!("FROM {BUSYBOX}\n{steps}\n");
        docker_with(
            &[
                "build",
                "--quiet",
                "--no-cache",
                "--force-rm",
                "--network=none",
                "--tag",
                &self.0,
                "-",
            ],
            dockerfile.as_bytes(),
        )
        .await;
    }
}

impl Drop for TestImage {
    fn drop(&mut self) {
        quietly(&["image", "rm", &self.0]);
    }
}

pub fn socket() -> PathBuf {
    let host = std::env::var("DOCKER_HOST").ok().or_else(|| {
        quietly(&["context", "inspect", "--format", "{{.Endpoints.docker.Host}}"]).pop()
    });
    host.as_deref()
        .unwrap_or("unix:///var/run/docker.sock")
        .strip_prefix("unix://")
        .expect("these tests need an engine on a local socket")
        .into()
}

/// A connection of the test's own to a container's guest, as an owner with this epoch makes it.
pub fn connect(container: &str, epoch: i64, then: &[u8]) -> std::process::Child {
    use std::io::Write;
    use std::process::Stdio;

    use holdover_guest::protocol::{CONNECT, GUEST_PATH, ToGuest, VERSION, frame};

    let mut exec = std::process::Command::new("docker");
    let exec = exec.args(["exec", "-i", container, GUEST_PATH, CONNECT]);
    let mut child = exec.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let hello = frame::encode(&ToGuest::Hello { version: VERSION, epoch }).unwrap();
    child.stdin.as_mut().unwrap().write_all(&[&hello, then].concat()).unwrap();
    child
}

/// The guest's first answer on such a connection.
pub fn first_answer(connection: &mut std::process::Child) -> holdover_guest::protocol::ToHost {
    let (mut decoder, mut byte) = (holdover_guest::protocol::frame::Decoder::default(), [0]);
    loop {
        std::io::Read::read_exact(connection.stdout.as_mut().unwrap(), &mut byte).unwrap();
        decoder.push(&byte);
        if let Some((answer, _)) = decoder.take().unwrap() {
            return answer;
        }
    }
}

//! PostgreSQL and S3, reached in the ways that their own manuals describe.

mod aws;
mod postgres;
#[path = "../integration/outside/tls.rs"]
#[allow(dead_code, reason = "the tests of the engine use the rest")]
mod tls;

use tokio::process::Command;

use crate::services::variable;
use crate::support::Rig;

/// A command that opens the catalog and the store, with a home and a `TMPDIR` of its own.
fn list(rig: &Rig) -> Command {
    let mut command = rig.command(&["ls"]);
    for name in ["HOME", "TMPDIR"] {
        std::fs::create_dir_all(rig.path(name)).unwrap();
        command.env(name, rig.path(name));
    }
    command.env("DOCKER_HOST", format!("unix://{}", crate::support::docker::socket().display()));
    command
}

fn write_in_home(rig: &Rig, name: &str, text: impl AsRef<[u8]>) {
    let path = rig.path("HOME").join(name);
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path, text).unwrap();
}

/// It must succeed, or fail in one line that has this text and no password.
async fn check(command: &mut Command, expected: Result<(), &str>) {
    let output = command.output().await.unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.success(), expected.is_ok(), "{expected:?}: {said}");
    if let Err(cause) = expected {
        assert!(said.contains(cause) && said.lines().count() == 1, "{cause}: {said}");
    }
    assert!(!said.contains(&variable("AWS_SECRET_ACCESS_KEY")), "{said}");
}

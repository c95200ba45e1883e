//! Podman, through Docker's API.

use crate::support::*;

#[tokio::test]
async fn a_runtime_that_it_would_ignore_is_refused() {
    let rig = Rig::new("sandbox.runtime = 'runsc'\ntemplates.agent.runtime = 'crun'").await;
    let holdover = rig.start().await;
    let error = holdover.acquire(scope("a")).await.unwrap_err();
    assert!(
        error.code() == "isolation_unavailable" && error.to_string().contains("runsc"),
        "{error}"
    );
    sh(&*acquire_as(&holdover, "agent").await, "true").await;
    rig.close(holdover).await;
}

#[tokio::test]
async fn its_socket_is_found_where_there_is_no_docker() {
    let rig = Rig::new("").await;
    let (socket, config) = (docker::socket(), rig.path("holdover.toml"));
    // Beside the engine, there is no socket of Docker's.
    let said = crate::beside_engine(&format!(
        "unset DOCKER_HOST; mkdir -p /run/me/podman; ln -sf {socket:?} /run/me/podman/podman.sock
        XDG_RUNTIME_DIR=/run/me {} --config {config:?} doctor || true",
        env!("CARGO_BIN_EXE_holdover")
    ))
    .await;
    assert!(
        said.contains("Podman")
            && said.contains("/run/me/podman/podman.sock")
            && said.contains("crun"),
        "{said}"
    );
}

#[tokio::test]
async fn after_a_power_cut_the_head_stands_even_if_the_container_is_beyond_reading() {
    for is_synced in [true, false] {
        let rig = Rig::new("").await;
        crate::sync_engine().await;
        let server = Server::start(&rig).await;
        for name in ["idle", "leased"] {
            server.sh(&format!("/v1/scopes/{name}"), "echo receipt | tee file /etc/file").await;
        }
        if is_synced {
            crate::sync_engine().await;
        }
        server
            .sh(&server.acquire("leased").await, "echo flushed > new; sync new .; echo lost > file")
            .await;
        server.kill().await;
        crate::cut_power(false).await;

        let holdover = rig.start().await;
        for name in ["idle", "leased"] {
            assert_eq!(
                turn(&holdover, name, "cat file /etc/file; ls").await,
                "receipt\nreceipt\nfile"
            );
        }
        if is_synced {
            assert_eq!(saved(&holdover, "leased", "rescued-2", "new").await, "flushed\n");
        }
        holdover.delete(&scope("leased")).await.unwrap();
        rig.close(holdover).await;
    }
}

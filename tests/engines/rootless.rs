//! A rootless engine, which has cgroups only under version 2.

use crate::support::*;

#[tokio::test]
async fn limits_that_do_not_hold_are_logged_once_and_a_share_of_processors_is_refused() {
    let rig = Rig::new("templates.agent.cpus = 0.5").await;
    let server = Server::start(&rig).await;
    for name in ["a", "b"] {
        server.sh(&format!("/v1/scopes/{name}"), "true").await;
    }
    let shared =
        server.post("/v1/leases", serde_json::json!({"scope": "c", "template": "agent"})).await;
    let has_cgroups =
        std::fs::exists("/sys/fs/cgroup/cgroup.controllers").unwrap() && shared.status == 201;
    if !has_cgroups {
        assert!(shared.refused(502, "isolation_unavailable").contains("`cpus`"));
        server.until_logged("`cpus`").await;
    }
    assert_eq!(
        server.log().matches("does not enforce `memory` or `pids`").count(),
        usize::from(!has_cgroups)
    );
    server.stop(&rig).await;
}

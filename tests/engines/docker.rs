//! A Docker whose firewall lets everything through.

use crate::beside_engine;
use crate::support::*;

#[tokio::test]
async fn an_open_network_that_cannot_be_isolated_is_refused_until_it_can() {
    let rig = Rig::new("sandbox.network = 'open'").await;
    let holdover = rig.start().await;
    beside_engine("iptables-nft -I DOCKER-USER -j ACCEPT").await;
    let refused = holdover.acquire(scope("a")).await;
    beside_engine("iptables-nft -D DOCKER-USER -j ACCEPT").await;
    let error = refused.unwrap_err();
    assert!(
        error.code() == "isolation_unavailable" && error.to_string().contains("reached another"),
        "{error}"
    );
    turn(&holdover, "a", "true").await;
    rig.close(holdover).await;
}

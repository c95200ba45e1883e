//! A lease's network and credentials, when its start or the stop before it goes wrong.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use holdover_actors::Backend;
use tokio::time::Instant;

use super::site::{Site, scope};
use super::stage::simulate;
use crate::api::Holdover;
use crate::scope::{Request, Sandboxes, job};
use crate::settings::{Credential, Network};

fn credential() -> Credential {
    Credential::new("http://api.test", "Authorization", "key")
}

async fn with_a_proxy() -> (Site, Holdover) {
    let mut site = Site::with("1").await;
    site.settings.sandbox.network = Network::Allowlist;
    let holdover = site.start(None).await;
    (site, holdover)
}

#[test]
fn a_start_that_ends_too_late_for_its_lease_lends_no_credential() {
    simulate(async {
        let (_site, holdover) = with_a_proxy().await;
        let driver = Sandboxes(holdover.instance.core.clone()).driver(&scope(), Arc::new(drop));
        let credentials = [credential().check().unwrap()].into();
        let lent = async || {
            let (count, counted) = job(async |owner| Ok(owner.container()?.lent.borrow().len()));
            driver.maintain(count).await.unwrap();
            counted.await.unwrap()
        };
        driver.claim(Instant::now() + Duration::from_secs(1)).await.unwrap();
        driver.start(&Request { credentials, ..Request::default() }, false).await.unwrap();
        assert_eq!(lent().await, 0, "no seal follows a start that is not granted");
        driver.grant();
        assert_eq!(lent().await, 1);
        driver.seal();
        assert_eq!(lent().await, 0);
    })
    .unwrap();
}

#[test]
fn a_sandbox_reaches_nothing_while_an_earlier_leases_processes_cannot_be_stopped() {
    simulate(async {
        let (site, holdover) = with_a_proxy().await;
        let earlier = holdover.acquire(scope()).await.unwrap();
        site.guests.refuse_calls.store(true, SeqCst);
        earlier.release().await.unwrap_err();
        let lease = holdover.acquire(scope()).credential(credential()).await.unwrap();
        site.guests.refuse_calls.store(false, SeqCst);

        let refusal = lease.set_allow(None).await.unwrap_err();
        assert!(refusal.to_string().contains("could not be stopped"), "{refusal}");
        lease.release().await.unwrap();

        let next = holdover.acquire(scope()).await.unwrap();
        next.set_allow(None).await.unwrap();
        drop(next);
        holdover.close().await.unwrap();
    })
    .unwrap();
}

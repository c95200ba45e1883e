//! Orders of events that are too rare to leave to chance: a restored catalog, and a fault at one step.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use holdover_actors::Scope;
use tokio::time::{Instant, sleep};

use super::backup::Backup;
use super::site::{FIRST, Session, Site, scope, turn};
use super::stage::simulate;
use crate::api::Holdover;
use crate::model::{Error, Start};
use crate::scope::reconcile::reconcile_all;
use crate::support::runtime::lock;

async fn acquire_a_deleted_scope(was_forked: bool, store_failures: i64, paused_call: i64) {
    let site = Site::with("deleted ").await;
    let delete = async |holdover: &Holdover| {
        if was_forked {
            holdover.fork(&scope(), 1, "fork").await.unwrap();
        }
        holdover.delete(&scope()).await.unwrap();
    };
    site.run(delete).await;
    FIRST.restore(&site.catalog).await;

    let two_turns = async |holdover: &Holdover| {
        site.script.calls_to_go.store(paused_call, SeqCst);
        site.script.store_failures_to_go.store(store_failures, SeqCst);
        let first = match turn(holdover, "1").await {
            Err(Error::OwnershipLost) if store_failures > 0 => turn(holdover, "1").await,
            first => first,
        };
        holdover.gc().await.unwrap();
        [first, turn(holdover, "2").await].map(|it| it.unwrap_or_else(|error| error.to_string()))
    };
    let case = format!("fork {was_forked}, {store_failures} failures, pause at call {paused_call}");
    assert_eq!(site.run(two_turns).await, ["1", "12"], "{case}");
}

#[test]
fn a_claim_that_races_a_restored_catalogs_catch_up_never_uses_a_deleted_scope() {
    simulate(async {
        for (was_forked, store_failures) in [(false, 0), (false, 1), (true, 0), (true, 1)] {
            for paused_call in 1..=12 {
                acquire_a_deleted_scope(was_forked, store_failures, paused_call).await;
            }
        }
    })
    .unwrap();
}

#[test]
fn a_delete_in_a_restored_catalog_takes_the_scope_that_has_the_name_now() {
    simulate(async {
        let site = Site::with("earlier ").await;
        site.run(async |holdover| holdover.delete(&scope()).await.unwrap()).await;
        site.turn("later ").await;
        FIRST.restore(&site.catalog).await;

        let delete_and_look = async |holdover: &Holdover| {
            site.script.store_failures_to_go.store(1, SeqCst);
            if holdover.delete(&scope()).await.is_err() {
                holdover.delete(&scope()).await.unwrap();
            }
            turn(holdover, "new").await.unwrap()
        };
        assert_eq!(site.run(delete_and_look).await, "new");
    })
    .unwrap();
}

#[test]
fn a_failed_delete_that_only_a_backup_remembers_erases_no_later_work() {
    simulate(async {
        let site = Site::with("1").await;
        let fail_to_delete = async |holdover: &Holdover| {
            holdover.gc().await.unwrap();
            site.script.store_failures_to_go.store(i64::MAX, SeqCst);
            holdover.delete(&scope()).await.unwrap_err();
        };
        site.run(fail_to_delete).await;
        let after_delete = Backup("second");
        after_delete.take(&site.catalog).await;
        FIRST.restore(&site.catalog).await;
        site.turn("2").await;
        after_delete.restore(&site.catalog).await;

        assert_eq!(site.turn("3").await, "123");
    })
    .unwrap();
}

/// An acquire waits at two of its calls. In the first wait the catalog catches up with a scope that it
/// had forgotten, and in the second it forgets it again.
async fn acquire_while_the_catalog_goes_back_twice(
    has_head: bool,
    store_failures: i64,
    paused_calls: [i64; 2],
) {
    let (site, forgotten) = (Site::with("1").await, Scope::new("b"));
    site.run(async |holdover| {
        if has_head {
            return drop(holdover.fork(&scope(), 1, "b").await.unwrap());
        }
        // What is rescued from its first turn is its only snapshot.
        let lease = holdover.acquire(forgotten.clone()).await.unwrap();
        for name in 0..8 {
            lease.append(name.to_string(), "1").await.unwrap();
        }
        site.machine.cut_power("races", &mut fastrand::Rng::with_seed(1));
        lease.release().await.unwrap_err();
    })
    .await;
    let holdover = site.start(Some(Session::new())).await;
    sleep(Duration::from_secs(10)).await;
    FIRST.restore(&site.catalog).await;

    site.script.calls_to_go.store(paused_calls[0], SeqCst);
    site.script.store_failures_to_go.store(store_failures, SeqCst);
    let meddle = async {
        sleep(Duration::from_secs(1)).await;
        site.script.store_failures_to_go.store(0, SeqCst);
        reconcile_all(&holdover.instance.core).await.unwrap();
        sleep(Duration::from_millis(1900)).await;
        site.script.calls_to_go.store(paused_calls[1], SeqCst);
        sleep(Duration::from_secs(1)).await;
        FIRST.restore(&site.catalog).await;
    };
    let (raced, ()) = tokio::join!(holdover.acquire(forgotten.clone()).into_future(), meddle);
    let lease = match raced {
        Err(Error::OwnershipLost) => holdover.acquire(forgotten.clone()).await,
        raced => raced,
    };
    let case = format!("head: {has_head}, {store_failures} failures, pauses at {paused_calls:?}");
    let lease = lease.expect(&case);
    assert_eq!(lease.start() == Start::Restored, has_head, "{case}");
    lease.append("file", "2").await.expect(&case);
    assert_eq!(lease.release().await.expect(&case).snapshot, 2, "{case}");
    drop(holdover.close().await);
}

#[test]
fn a_scope_that_the_catalog_forgets_twice_during_a_claim_is_not_taken_for_a_new_one() {
    simulate(async {
        // After a failure of the store, the claim is compared with it when the lease starts.
        for (store_failures, firsts) in [(0, 1..=4), (1, 4..=7)] {
            for first in firsts {
                for second in 1..=7 {
                    for has_head in [true, false] {
                        let pauses = [first, second];
                        acquire_while_the_catalog_goes_back_twice(has_head, store_failures, pauses)
                            .await;
                    }
                }
            }
        }
    })
    .unwrap();
}

/// While the former owner waits in `action`, its session lapses, the next owner adopts its container,
/// and the catalog goes back to before that.
async fn take_over_in_a_pause(action: &str, paused_call: i64) {
    let (site, session) = (Site::with("1").await, Session::new());
    let former = site.start(Some(session.clone())).await;
    let next = site.start(Some(Session::new())).await;
    sleep(Duration::from_secs(1)).await;
    let lease = former.acquire(scope()).await.unwrap();
    lease.append("file", "2").await.unwrap();
    lease.release().await.unwrap();
    sleep(Duration::from_secs(10)).await;

    site.script.calls_to_go.store(paused_call, SeqCst);
    let act = async {
        drop(match action {
            "stop" => former.stop(&scope()).await,
            "discard" => former.discard(&scope()).await,
            "rollback" => former.rollback(&scope(), 1).await.map(drop),
            "delete" => former.delete(&scope()).await,
            _ => Ok(()),
        });
        drop(former.close().await);
    };
    let take_over = async {
        sleep(Duration::from_secs(1)).await;
        site.script.calls_to_go.store(0, SeqCst);
        let before_takeover = Backup("second");
        before_takeover.take(&site.catalog).await;
        *lock(&session.0) = Instant::now();
        let lease = next.acquire(scope()).await.unwrap();
        lease.append("file", "3").await.unwrap();
        before_takeover.restore(&site.catalog).await;
        lease
    };
    let ((), lease) = tokio::join!(act, take_over);

    let case = format!("{action}, paused at call {paused_call}");
    assert!(lease.read("file").await.expect(&case).ends_with(b"3"), "{case}");
    drop(lease.release().await);
    drop(next.close().await);
}

#[test]
fn a_former_owner_that_a_restored_catalog_believes_spares_the_container_of_the_next() {
    simulate(async {
        for action in ["stop", "discard", "rollback", "delete", "close"] {
            for paused_call in 1..=8 {
                take_over_in_a_pause(action, paused_call).await;
            }
        }
    })
    .unwrap();
}

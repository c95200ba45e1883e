//! The two actors together, on simulated time.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{Instant, sleep};

use crate::machine::{Needs, Permit};
use crate::testing::{FakeBackend, Script, TIMERS, TestError};
use crate::{Bounds, Ending, LeaseGuard, Left, Notice, Refusal, Registry, Scope, ScopeState};

const WAIT: Duration = Duration::from_secs(120);

type Acquired = Result<LeaseGuard<FakeBackend>, TestError>;

struct Rig {
    script: Arc<Script>,
    registry: Rc<Registry<FakeBackend>>,
}

fn with_room_for(sandboxes: usize, test: impl AsyncFnOnce(Rig)) {
    actix::System::new().block_on(async {
        tokio::time::pause();
        let script = Arc::new(Script::default());
        let bounds = Bounds { sandboxes, waiters_per_scope: 3, waiters: 5 };
        let registry = Rc::new(Registry::start(Arc::new(FakeBackend(script.clone())), bounds));
        test(Rig { script, registry }).await;
    });
}

/// Simulated time moves only once every task is idle.
async fn settle() {
    sleep(Duration::from_millis(1)).await;
}

impl Rig {
    async fn queue_for(&self, scope: Scope) -> JoinHandle<Acquired> {
        let registry = self.registry.clone();
        let task =
            spawn_local(
                async move { registry.acquire(scope, (), WAIT).await.map(|(guard, ())| guard) },
            );
        settle().await;
        task
    }

    async fn queue(&self, scope: &str) -> JoinHandle<Acquired> {
        self.queue_for(Scope::new(scope)).await
    }

    async fn acquire(&self, scope: &str) -> LeaseGuard<FakeBackend> {
        self.queue(scope).await.await.unwrap().unwrap()
    }

    async fn turn(&self, scope: &str) {
        drop(self.acquire(scope).await);
        settle().await;
    }

    async fn gate(&self, step: &str, shut: bool) {
        self.script.gated.send_if_modified(|gated| {
            if shut { gated.insert(step.into()) } else { gated.remove(step) }
        });
        settle().await;
    }

    fn count(&self, step: &str) -> usize {
        self.script.log.lock().unwrap().iter().filter(|logged| *logged == step).count()
    }

    async fn phases(&self) -> Vec<(String, ScopeState)> {
        let views = self.registry.inspect(None).await.unwrap();
        views.into_iter().map(|view| (view.scope.to_string(), view.status.phase)).collect()
    }
}

#[test]
fn waiters_are_served_in_order_and_only_after_the_save() {
    with_room_for(4, async |rig| {
        let first = rig.acquire("a").await;
        let (second, third) = (rig.queue("a").await, rig.queue("a").await);
        rig.gate("save a", true).await;
        drop(first);
        rig.turn("b").await;
        assert!(!second.is_finished(), "served during the save");
        rig.gate("save a", false).await;
        assert!(second.is_finished() && !third.is_finished());
        drop(second.await);
        assert!(third.await.unwrap().is_ok());
    });
}

#[test]
fn queues_are_bounded_and_waits_run_out() {
    with_room_for(1, async |rig| {
        let _lease = rig.acquire("a").await;
        let queued = [rig.queue("a").await, rig.queue("a").await, rig.queue("a").await];
        assert_eq!(rig.queue("a").await.await.unwrap().err(), Some(Refusal::QueueFull.into()));
        let starved = [rig.queue("b").await, rig.queue("c").await];
        assert_eq!(rig.queue("d").await.await.unwrap().err(), Some(Refusal::QueueFull.into()));
        for waiter in queued {
            assert_eq!(waiter.await.unwrap().err(), Some(Refusal::ScopeBusy(None).into()));
        }
        for waiter in starved {
            assert_eq!(waiter.await.unwrap().err(), Some(Refusal::NoRoom.into()));
        }
        assert_eq!(rig.phases().await, [("a".into(), ScopeState::Leased)]);
    });
}

#[test]
fn a_dropped_waiter_leaves_its_queue_and_its_claim() {
    with_room_for(4, async |rig| {
        rig.gate("claim a", true).await;
        let waiters = [rig.queue("a").await, rig.queue("a").await];
        waiters.iter().rev().for_each(JoinHandle::abort);
        settle().await;
        assert_eq!((rig.phases().await, rig.count("start a")), (vec![], 0));
    });
}

#[test]
fn a_job_that_waits_or_claims_is_not_taken_for_a_lease() {
    with_room_for(4, async |rig| {
        let pending = async || {
            let views = rig.registry.inspect(None).await.unwrap();
            Vec::from_iter(views.iter().map(|view| (view.waiting, view.is_lease_pending)))
        };
        rig.gate("claim a", true).await;
        rig.gate("claim b", true).await;
        for _ in 0..2 {
            let registry = rig.registry.clone();
            spawn_local(async move {
                registry.maintain(Scope::new("a"), Needs::Nothing, (), WAIT).await
            });
        }
        let _claiming = rig.queue("b").await;
        assert_eq!(pending().await, [(1, false), (0, true)]);
        let _queued = rig.queue("a").await;
        assert_eq!(pending().await, [(2, true), (0, true)]);
    });
}

#[test]
fn the_longest_idle_sandbox_makes_room() {
    with_room_for(2, async |rig| {
        for scope in ["a", "b", "a"] {
            rig.turn(scope).await;
        }
        rig.gate("remove b", true).await;
        let waiter = rig.queue("c").await;
        assert_eq!(rig.count("start c"), 0, "started before there was room");
        rig.gate("remove b", false).await;
        let _lease = waiter.await.unwrap().unwrap();
        assert_eq!(
            rig.phases().await,
            [("a".into(), ScopeState::Idle), ("c".into(), ScopeState::Leased)]
        );
    });
}

#[test]
fn a_scope_that_is_never_idle_gives_way_to_an_older_waiter() {
    with_room_for(1, async |rig| {
        let lease = rig.acquire("a").await;
        let (other, same) = (rig.queue("b").await, rig.queue("a").await);
        drop(lease);
        settle().await;
        assert!(other.is_finished() && !same.is_finished());
        drop(other.await);
        assert!(same.await.unwrap().is_ok());
    });
}

#[test]
fn a_tenant_at_its_cap_delays_and_evicts_only_itself() {
    with_room_for(3, async |rig| {
        let small = |name: &str| Scope::new(name).in_tenant("small");
        rig.turn("idle").await;
        let first = rig.queue_for(small("x")).await.await;
        let second = rig.queue_for(small("y")).await;
        rig.turn("other").await;
        assert!(!second.is_finished());
        drop(first);
        assert!(second.await.unwrap().is_ok());
        assert_eq!((rig.count("remove x"), rig.count("remove idle")), (1, 0));
    });
}

#[test]
fn an_unsaved_sandbox_is_retried_and_parked_but_never_removed() {
    with_room_for(1, async |rig| {
        rig.script.failing.lock().unwrap().insert("save a".into());
        rig.turn("a").await;
        sleep(Duration::from_millis(7500)).await;
        assert_eq!(rig.count("save a"), 4, "the first try, and retries after 1, 2 and 4 seconds");
        assert!(rig.acquire("a").await.unsaved);
        rig.turn("b").await;
        assert_eq!((rig.count("park a"), rig.count("remove a")), (1, 0));
        let left = rig.registry.close(Instant::now(), Instant::now() + WAIT).await.unwrap();
        assert_eq!(left, [(Scope::new("a"), Left::Unsaved(TestError::Broken))]);
    });
}

#[test]
fn a_late_hold_does_not_move_the_deadline() {
    with_room_for(1, async |rig| {
        let lease = rig.acquire("a").await;
        let first = lease.link.permit(None, Permit::Hold("first".into())).await.unwrap();
        lease.link.release();
        let released = Instant::now();
        sleep(TIMERS.max_defer / 2).await;
        let late = lease.link.permit(Some(first.id()), Permit::Hold("late".into())).await.unwrap();
        first.finish().await.unwrap();
        let receipt = lease.link.receipt().await.unwrap();
        assert_eq!(released.elapsed().as_secs(), TIMERS.max_defer.as_secs());
        assert_eq!((receipt.forced, receipt.abandoned_holds), (true, vec!["late".into()]));
        assert_eq!(late.finish().await, Err(Refusal::LeaseEnded(Ending::Forced)));
    });
}

#[test]
fn a_lease_does_not_expire_under_a_call() {
    with_room_for(1, async |rig| {
        let lease = rig.acquire("a").await;
        let call = lease.link.permit(None, Permit::Call).await.unwrap();
        sleep(TIMERS.lease_ttl * 3).await;
        drop(call);
        let ended = Instant::now();
        assert_eq!(lease.link.ended().await, Refusal::LeaseEnded(Ending::Expired));
        assert_eq!(ended.elapsed().as_secs(), TIMERS.lease_ttl.as_secs());
    });
}

#[test]
fn an_idle_scope_leaves_no_entry_and_maintenance_does_not_keep_it() {
    with_room_for(1, async |rig| {
        rig.turn("a").await;
        sleep(TIMERS.idle_timeout - Duration::from_secs(1)).await;
        rig.registry.maintain(Scope::new("a"), Needs::Saved, (), WAIT).await.unwrap();
        sleep(Duration::from_secs(2)).await;
        assert_eq!((rig.phases().await, rig.count("remove a")), (vec![], 1));
    });
}

#[test]
fn a_busy_owner_gives_way_between_turns() {
    with_room_for(1, async |rig| {
        let lease = rig.acquire("a").await;
        let next = rig.queue("a").await;
        rig.script.notices.lock().unwrap()["a"](Notice::Wanted);
        drop(lease);
        assert!(next.await.unwrap().is_ok());
        assert_eq!((rig.count("disown a"), rig.count("claim a")), (1, 2));
    });
}

#[test]
fn a_crashed_actor_fails_its_caller_and_frees_its_scope() {
    with_room_for(1, async |rig| {
        let lease = rig.acquire("a").await;
        let next = rig.queue("a").await;
        rig.script.panicking.lock().unwrap().insert("save a".into());
        lease.link.release();
        assert_eq!(lease.link.receipt().await, Err(Refusal::Crashed.into()));
        assert!(next.await.unwrap().is_ok());
    });
}

#[test]
fn closing_fails_waiters_and_stops_waiting_at_its_deadline() {
    with_room_for(2, async |rig| {
        let (stuck, _open) = (rig.acquire("a").await, rig.acquire("b").await);
        let waiter = rig.queue("a").await;
        rig.gate("save a", true).await;
        let began = Instant::now();
        let left = rig.registry.close(began + WAIT / 2, began + WAIT).await.unwrap();
        assert_eq!(began.elapsed().as_secs(), WAIT.as_secs());
        assert_eq!(left, [(Scope::new("a"), Left::Unsaved(Refusal::ShutdownTimedOut.into()))]);
        assert_eq!(waiter.await.unwrap().err(), Some(Refusal::Closed.into()));
        assert_eq!(stuck.link.receipt().await, Err(Refusal::ShutdownTimedOut.into()));
        assert_eq!((rig.count("remove a"), rig.count("remove b")), (0, 1));
    });
}

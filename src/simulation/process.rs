//! One run of one Holdover process: its calls, which faults can hit, and its locks.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout_at};
use tokio_util::sync::CancellationToken;

use super::plan::{Deployment, Fault};
use super::world::World;
use crate::model::{Error, Result};
use crate::store::catalog::{Owned, Ownership};
use crate::support::faults::{Boundary, Faults, Outcome};
use crate::support::runtime::lock;
use crate::support::tenure::Tenure;

const OWNERSHIP_TTL: Duration = Duration::from_secs(3);

/// By key: the lock, and how many wait for it.
pub type Locks = Mutex<HashMap<String, (Arc<Semaphore>, watch::Sender<usize>)>>;

type Held = Arc<Mutex<Option<OwnedSemaphorePermit>>>;

/// The locks that a process has taken since it was last out of touch.
#[derive(Default)]
pub struct Session {
    tenure: Tenure,
    held: Mutex<Vec<Weak<Mutex<Option<OwnedSemaphorePermit>>>>>,
    /// Others can have its locks.
    pub expired: CancellationToken,
    /// The process has heard of that.
    lost: CancellationToken,
}

impl Session {
    fn new(can_lapse: bool) -> Arc<Self> {
        let until = can_lapse.then(|| Arc::new(Mutex::new(Instant::now() + OWNERSHIP_TTL)));
        Arc::new(Self { tenure: Tenure { until }, ..Self::default() })
    }

    fn expire(&self) {
        self.expired.cancel();
        lock(&self.held).iter().filter_map(Weak::upgrade).for_each(|held| drop(lock(&held).take()));
    }
}

pub struct Process {
    pub name: String,
    pub machine: usize,
    world: Arc<World>,
    /// After a crash its code runs on, but none of its calls has any effect.
    pub dead: CancellationToken,
    session: Mutex<Arc<Session>>,
    /// Until when it cannot renew its locks, and whether it can make no other call either.
    outage: Mutex<(Instant, bool)>,
    /// How many of the tasks that were spawned under its holds have not ended.
    pub tasks: AtomicUsize,
}

impl Process {
    pub fn start(world: &Arc<World>, name: String, machine: usize) -> Arc<Self> {
        let can_lapse = matches!(world.plan.deployment, Deployment::Cluster(_));
        let (session, outage) = (Session::new(can_lapse).into(), (Instant::now(), false).into());
        let process = Arc::new(Self {
            name,
            machine,
            world: world.clone(),
            dead: CancellationToken::new(),
            session,
            outage,
            tasks: 0.into(),
        });
        if can_lapse {
            tokio::spawn(
                process.dead.clone().run_until_cancelled_owned(process.clone().keep_renewing()),
            );
        }
        process
    }

    async fn keep_renewing(self: Arc<Self>) {
        loop {
            let (session, (back_at, _)) = (self.session(), *lock(&self.outage));
            let Some(until) = &session.tenure.until else { return };
            if back_at <= Instant::now() {
                *lock(until) = Instant::now() + OWNERSHIP_TTL;
                sleep(OWNERSHIP_TTL / 3).await;
                continue;
            }
            let ends = *lock(until);
            sleep_until(ends + Duration::from_millis(1)).await;
            self.world.log(format!("{} has lost its locks", self.name));
            session.expire();
            sleep_until(back_at).await;
            *lock(&self.session) = Session::new(true);
            session.lost.cancel();
        }
    }

    pub fn session(&self) -> Arc<Session> {
        lock(&self.session).clone()
    }

    pub fn crash(&self) {
        self.dead.cancel();
        self.session().expire();
    }

    /// Says whether it was in touch.
    pub fn lose_touch(&self, outage: Duration, is_paused: bool) -> bool {
        let (now, mut current) = (Instant::now(), lock(&self.outage));
        let was_in_touch = current.0 < now;
        if was_in_touch {
            *current = (now + outage, is_paused);
        }
        was_in_touch
    }

    /// Counts a task until the guard is dropped.
    pub fn count_task(self: &Arc<Self>) -> impl Send + use<> {
        struct Counted(Arc<Process>);

        impl Drop for Counted {
            fn drop(&mut self) {
                self.0.tasks.fetch_sub(1, SeqCst);
            }
        }

        self.tasks.fetch_add(1, SeqCst);
        Counted(self.clone())
    }
}

#[async_trait::async_trait]
impl Faults for Process {
    async fn delay(&self, boundary: Boundary) {
        let held_up = async {
            if let Some(Fault::Hang(millis)) = self.world.fault_for(self, boundary, true) {
                sleep(Duration::from_millis(millis)).await;
            }
            let (back_at, is_paused) = *lock(&self.outage);
            if is_paused && back_at > Instant::now() {
                sleep_until(back_at).await;
            }
        };
        self.dead.run_until_cancelled(held_up).await;
    }

    fn outcome(&self, boundary: Boundary) -> Outcome {
        if self.dead.is_cancelled() {
            return Outcome::Fails;
        }
        match self.world.fault_for(self, boundary, false) {
            Some(Fault::LostAnswer) => Outcome::LosesAnswer,
            fault if fault == Some(Fault::Error) || self.dead.is_cancelled() => Outcome::Fails,
            _ => Outcome::Works,
        }
    }
}

struct Lock {
    _held: Held,
    waiting: watch::Receiver<usize>,
    session: Arc<Session>,
}

impl Owned for Lock {
    fn wanted(&self) -> BoxFuture<'static, ()> {
        let mut waiting = self.waiting.clone();
        async move { drop(waiting.wait_for(|waiting| *waiting > 0).await) }.boxed()
    }

    fn lost(&self) -> BoxFuture<'static, ()> {
        self.session.lost.clone().cancelled_owned().boxed()
    }

    fn tenure(&self) -> Tenure {
        self.session.tenure.clone()
    }
}

/// Counts a waiter until it is dropped.
struct Waiter(watch::Sender<usize>);

impl Drop for Waiter {
    fn drop(&mut self) {
        self.0.send_modify(|waiting| *waiting -= 1);
    }
}

impl Ownership for Process {
    fn claim<'a>(
        &'a self,
        key: &'a str,
        deadline: Instant,
    ) -> BoxFuture<'a, Result<Option<Box<dyn Owned>>>> {
        Box::pin(async move {
            let new = || (Arc::new(Semaphore::new(1)), watch::Sender::new(0));
            let (semaphore, waiting) =
                lock(&self.world.locks).entry(key.into()).or_insert_with(new).clone();
            let session = self.session();
            let take = async {
                if let Ok(permit) = semaphore.clone().try_acquire_owned() {
                    return Some(permit);
                } else if deadline <= Instant::now() {
                    return None;
                }
                waiting.send_modify(|waiting| *waiting += 1);
                let _waiter = Waiter(waiting.clone());
                timeout_at(deadline, semaphore.acquire_owned()).await.ok()?.ok()
            };
            let taken = session
                .expired
                .run_until_cancelled(take)
                .await
                .filter(|_| !session.expired.is_cancelled());
            let Some(permit) = taken.ok_or(Error::OwnershipLost)? else { return Ok(None) };
            let held = Arc::new(Mutex::new(Some(permit)));
            lock(&session.held).push(Arc::downgrade(&held));
            Ok(Some(Box::new(Lock { _held: held, waiting: waiting.subscribe(), session }) as _))
        })
    }
}

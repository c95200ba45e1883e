//! The gateway's side: turns and other requests, each checked against the model.

use std::cell::RefMut;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_util::FutureExt;
use holdover_actors::{Receipt, Scope};
use tokio::time::{Instant, sleep};

use super::episode::{Episode, MAX_DEFER, SCOPES};
use super::model::{FILES, Model, Stored, Writes, parse};
use super::plan::Fault;
use super::process::Process;
use crate::api::{Holdover, Lease, Lifetime, Sandbox};
use crate::model::{Error, Result};
use crate::settings::Settings;

/// One caller's dealings with one scope, through one process.
pub struct Client<'a> {
    pub episode: &'a Episode,
    pub holdover: Holdover,
    pub process: Arc<Process>,
    pub index: usize,
    pub random: &'a mut fastrand::Rng,
}

/// How a hold ends.
#[derive(Clone, Copy, PartialEq)]
enum Plan {
    Done,
    Dropped,
    Overstays,
}

impl Client<'_> {
    fn scope(&self) -> Scope {
        Scope::new(SCOPES[self.index])
    }

    fn model(&self) -> RefMut<'_, Model> {
        self.episode.models[self.index].borrow_mut()
    }

    fn log(&self, line: String) {
        self.episode.world.log(format!("{} {}: {line}", self.process.name, SCOPES[self.index]));
    }

    fn note<T>(&self, what: &str, result: &Result<T>) {
        self.log(format!(
            "{what}: {}",
            result.as_ref().map_or_else(Error::to_string, |_| "ok".into())
        ));
        assert!(!matches!(result, Err(Error::Internal(_))), "{what} met an internal error");
    }

    pub async fn do_something(&mut self) {
        let (holdover, scope, gate) =
            (self.holdover.clone(), self.scope(), self.model().gate.clone());
        match self.random.u8(..100) {
            ..3 => self.note("stop", &holdover.stop(&scope).await),
            3..5 => self.note("gc", &holdover.gc().await),
            5 => self.note("verify", &holdover.verify(Some(&scope)).await),
            6..12 => self.episode.back_up_catalog().await,
            12 => self.episode.restart(&self.process),
            13 => {
                let mut settings = Settings::clone(&holdover.current_settings());
                settings.sandbox.pids = self.random.u32(100..102);
                holdover.instance.core.settings.replace(settings);
            }
            14..21 => {
                let _alone = gate.write().await;
                self.undo().await;
            }
            _ => {
                let _shared = gate.read().await;
                drop(self.turn(true).await);
            }
        }
    }

    /// Makes the scope, which has just been deleted, a fork of another's snapshot.
    async fn fork(&mut self) -> Option<()> {
        let (world, from) =
            (&self.episode.world, (self.index + self.random.usize(1..3)) % SCOPES.len());
        let source = &self.episode.models[from];
        // So that the number goes on meaning that snapshot.
        let gate = source.borrow().gate.clone();
        let _shared = gate.try_read().ok().filter(|_| source.borrow().losses == 0)?;
        let (number, writes) = world.pick(source.borrow().receipts.clone())?;
        source.borrow_mut().was_forked = true;
        self.model().tried.extend(&writes);
        let forked =
            self.holdover.fork(&Scope::new(SCOPES[from]), number, SCOPES[self.index]).await;
        self.note(&format!("fork of {} {number}", SCOPES[from]), &forked);
        self.model().reset_to(&writes, forked.is_ok());
        self.model().receipts.push((forked.ok()?.number, writes));
        world.count("forks");
        Some(())
    }

    /// Rolls back, discards, or deletes and perhaps forks.
    async fn undo(&mut self) {
        let (scope, target) =
            (self.scope(), self.episode.world.pick(self.model().receipts.clone()));
        // Each of them gives up a container that could have mended a lost pack.
        self.episode.world.upheavals.fetch_add(1, SeqCst);
        match (self.random.u8(..6), target) {
            (0, _) => {
                self.note("discard", &self.holdover.discard(&scope).await);
                self.model().acknowledged.clear();
            }
            (kind @ 1..4, _) => {
                let deleted = self.holdover.delete(&scope).await;
                self.note("delete", &deleted);
                self.model().reset_to(&Writes::new(), deleted.is_ok());
                self.model().receipts.clear();
                if deleted.is_ok() && kind > 1 {
                    self.fork().await;
                }
            }
            (_, Some((number, writes))) => {
                let rolled_back = self.holdover.rollback(&scope, number).await;
                if self.holdover.instance.has_container(&scope).await.unwrap_or(false)
                    && rolled_back.is_ok()
                {
                    self.episode.world.count("rollbacks in place");
                }
                self.note(&format!("rollback to {number}"), &rolled_back);
                self.model().reset_to(&writes, rolled_back.is_ok());
                if rolled_back.is_ok() {
                    self.episode.world.count("rollbacks");
                }
            }
            (_, None) => {}
        }
    }

    /// Promise 5: what cannot be read is an error, and only if nothing could have saved it.
    async fn check_damage<T>(&self, result: &Result<T>) {
        if let Err(Error::Corrupt(_)) = result {
            assert!(
                self.model().excuses_damage(&self.episode.world),
                "{} is damaged, though its container could have mended it",
                SCOPES[self.index]
            );
            self.episode.return_lost_packs(self.index).await;
        }
    }

    /// Promise 2: one lease at a time, in order, after the save before.
    async fn acquire(&mut self) -> Result<Rc<Lease>> {
        let (place, session) = (self.episode.next_number(), self.process.session());
        let lease = self.holdover.acquire(self.scope()).await;
        self.note("acquire", &lease);
        self.check_damage(&lease).await;
        let lease = Rc::new(lease?);
        if session.expired.is_cancelled() {
            return Err(Error::OwnershipLost);
        }
        self.model().upheavals_before_lease = self.episode.world.upheavals.load(SeqCst);
        let before = self.model().latest.replace((Rc::downgrade(&lease), lease.outcome(), session));
        if let Some((_, outcome, session)) =
            before.filter(|(.., session)| !session.expired.is_cancelled())
        {
            let is_settled =
                tokio::task::unconstrained(outcome.into_future()).now_or_never().is_some();
            assert!(
                is_settled || session.expired.is_cancelled(),
                "two leases on {} overlap",
                SCOPES[self.index]
            );
        }
        let served =
            self.episode.served.borrow_mut().insert((self.process.name.clone(), self.index), place);
        assert!(served < Some(place), "a caller has jumped the queue");
        Ok(lease)
    }

    async fn write(&mut self, sandbox: &Sandbox, written: &mut Writes) -> Result<()> {
        let (number, file) = (self.episode.next_number(), FILES[self.random.usize(..FILES.len())]);
        self.model().tried.insert(number);
        let appended = sandbox.append(file, format!("{number}\n")).await;
        self.note(&format!("write {number} to {file}"), &appended);
        appended?;
        written.insert(number);
        self.model().acknowledged.insert(number);
        self.episode.world.count("acknowledged writes");
        Ok(())
    }

    /// Promises 5 and 6: a lease has all that ever had a receipt.
    async fn read_everything(&self, lease: &Lease) -> Result<Writes> {
        let (durable, mut content) = (self.model().durable.clone(), Vec::new());
        for file in FILES {
            match lease.read(file).await {
                Err(error) if error.is_not_found() => {}
                read => content.extend(read?),
            }
        }
        self.episode.world.count("leases");
        Ok(self.model().check(
            &parse(&content),
            &durable,
            &format!("a lease on {}", SCOPES[self.index]),
        ))
    }

    /// Promise 1: the receipt's snapshot can be read from the store alone, and has every write.
    async fn check_receipt(&self, receipt: &Receipt, written: &Writes, losses_before: u64) {
        let (episode, place) =
            (self.episode, format!("snapshot {} of {}", receipt.snapshot, SCOPES[self.index]));
        self.model().durable.extend(written);
        let mut tries = 0;
        let found = loop {
            let (mut head, scope) = (0, self.scope());
            let read = async {
                let stored = Stored::read(&episode.world, &episode.store_id, &scope).await?;
                head = stored.record.head;
                stored.writes(receipt.snapshot).await
            };
            match read.await {
                Ok(found) => break found,
                Err(_) if self.model().losses != losses_before => return,
                // Collection has been quicker.
                Err(Error::SnapshotNotFound(_)) if head > receipt.snapshot + 1 => return,
                // It may be moving the packs, or a fault the store.
                Err(error) => {
                    assert!(tries < 8, "{place} has a receipt, and cannot be read: {error}")
                }
            }
            tries += 1;
        };
        let mut model = self.model();
        let found = model.check(&found, written, &place);
        model.durable.extend(&found);
        model.unmended_since = model.unmended_since.filter(|_| model.losses != losses_before);
        model.receipts.push((receipt.snapshot, found));
        let old = model.receipts.len().saturating_sub(3);
        model.receipts.drain(..old);
        episode.world.count("receipts");
    }

    /// Succeeds only if every step of it does.
    pub async fn turn(&mut self, may_discard: bool) -> Result<()> {
        let lease = self.acquire().await?;
        let (mut written, job) = (Writes::new(), format!("job-{}", self.episode.next_number()));
        let worked = self.work(&lease, &job, &mut written).await;
        if may_discard && worked.is_ok() && self.random.u8(..12) == 0 {
            return self.discard(&lease, &written).await;
        }
        let plan = [
            None,
            None,
            Some(Plan::Done),
            Some(Plan::Done),
            Some(Plan::Dropped),
            Some(Plan::Overstays),
        ][self.random.usize(..6)];
        let hold = match plan {
            Some(_) => lease.hold("flush").await.ok(),
            None => None,
        };

        // Promise 3: a release returns at once, and holds get their time.
        // A lease that has ended by itself may have been saved before a later one lost a pack.
        let losses = if lease.is_released() { u64::MAX } else { self.model().losses };
        let (released_at, release) = (Instant::now(), lease.release());
        let (mut abandoned, mut unfinished) = (Vec::new(), Vec::new());
        if let Some(hold) = hold {
            sleep(MAX_DEFER.mul_f64(self.random.f64() * 0.9)).await;
            let flushed = self.write(&hold, &mut written).await;
            if matches!(
                flushed,
                Err(Error::LeaseEnded(
                    holdover_actors::Ending::Forced | holdover_actors::Ending::Released
                ))
            ) {
                let was_closing = self.holdover.check_open().is_err();
                assert!(
                    was_closing || released_at.elapsed() >= MAX_DEFER,
                    "a hold was cut off early"
                );
            }
            if plan == Some(Plan::Overstays) {
                drop(release.clone().await);
                let number = self.episode.next_number();
                self.model().forbidden.insert(number);
                assert!(
                    hold.append(FILES[0], format!("{number}\n")).await.is_err(),
                    "a late write was acknowledged"
                );
            }
            match plan {
                Some(Plan::Dropped) => unfinished.push("flush"),
                _ if hold.done().await.is_err() => abandoned.push("flush"),
                _ => {}
            }
        }
        let receipt = release.await;
        self.note(
            &format!("release {:?}", receipt.as_ref().map(|receipt| receipt.snapshot).ok()),
            &receipt,
        );
        self.check_damage(&receipt).await;
        assert_eq!(
            receipt.as_ref().ok(),
            lease.release().await.as_ref().ok(),
            "releasing again gave another receipt"
        );
        let receipt = receipt?;
        let named: Vec<_> = receipt
            .abandoned_holds
            .iter()
            .chain(&receipt.unfinished_holds)
            .filter(|label| *label == "flush")
            .collect();
        assert_eq!(named, [abandoned, unfinished].concat(), "the receipt names the wrong holds");
        // Promise 4.
        assert!(
            !self.episode.world.machines.iter().any(|machine| machine.runs(&job)),
            "a lease's process has outlived its save"
        );
        self.check_receipt(&receipt, &written, losses).await;
        worked
    }

    /// What the lease wrote is in no later one, and all that came before it is kept.
    async fn discard(&mut self, lease: &Lease, written: &Writes) -> Result<()> {
        let world = &self.episode.world;
        // It gives up a container that could have mended a lost pack.
        world.upheavals.fetch_add(1, SeqCst);
        let own = written - &self.model().durable;
        self.model().acknowledged.retain(|number| !own.contains(number));
        let discarded = lease.discard().await;
        self.note("discard of the lease", &discarded);
        // A catalog that goes back may remember a container whose removal has failed.
        if discarded.is_ok()
            && !world.plan.schedule.iter().any(|next| next.2 == Fault::CatalogGoesBack)
        {
            self.model().forbidden.extend(own);
            world.count("discards");
        }
        discarded
    }

    async fn work(&mut self, lease: &Lease, job: &str, written: &mut Writes) -> Result<()> {
        written.extend(self.read_everything(lease).await?);
        // What an earlier lease left unsaved may be in a filesystem that an accident takes.
        written.retain(|number| self.episode.models[self.index].borrow().durable.contains(number));
        for _ in 0..self.random.u8(..4) {
            match self.random.u8(..20) {
                ..2 => drop(lease.start_process(job, "work", Lifetime::Lease).await),
                2 => drop(lease.start_process("service", "serve", Lifetime::Workspace).await),
                3..5 => drop(lease.process("service").stop().await),
                5 => {
                    let (counted, time) = (
                        self.process.count_task(),
                        Duration::from_millis(self.random.u64(..60_000)),
                    );
                    let task = async move |_| {
                        let _counted = counted;
                        sleep(time).await;
                        Ok::<_, Error>(())
                    };
                    lease.spawn("task", task).await?;
                }
                6 => {
                    let losses = self.model().losses;
                    let receipt = lease.checkpoint().await;
                    self.note("checkpoint", &receipt);
                    self.check_receipt(&receipt?, written, losses).await;
                }
                7 => sleep(Duration::from_millis(self.random.u64(..2000))).await,
                8 => {
                    let (child, name) = (lease.child("subagent").await?, format!("child-{job}"));
                    drop(child.start_process(&name, "work", Lifetime::Lease).await);
                    self.write(&child, written).await?;
                    child.done().await?;
                    let machines = &self.episode.world.machines;
                    assert!(
                        !machines.iter().any(|machine| machine.runs(&name)),
                        "a child's process has outlived it"
                    );
                }
                _ => self.write(lease, written).await?,
            }
        }
        Ok(())
    }
}

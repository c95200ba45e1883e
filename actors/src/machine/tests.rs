//! Drives the machine through random orders of every event, against a model of the world.

use std::time::Duration;

use proptest::test_runner::{Config, RngSeed};
use tokio::time::Instant;

use crate::testing::TestError;
use crate::{Left, Notice, Receipt, ScopeState};

use proptest::prelude::*;

use super::*;

#[derive(Debug, Clone, Copy)]
enum Action {
    Admit(Turn),
    Withdraw,
    Hold {
        via_hold: bool,
        call: bool,
        pick: usize,
    },
    WriteDone(usize, Completion),
    Revoke,
    Queued(Queue),
    CutOff(usize, Changes),
    Release(usize),
    Succeed {
        flag: bool,
    },
    Fail(TestError),
    StaleResult(usize),
    Wait(u64),
    /// Time passes, and the alarm has not rung yet.
    Drift(u64),
    Wanted,
    Deposed,
    Traffic,
    Died,
    Terminating,
    Close,
}

fn action() -> impl Strategy<Value = Action> {
    let turn = prop_oneof![
        6 => Just(Turn::Lease),
        1 => Just(Turn::Evict),
        1 => Just(Turn::Job(Needs::Saved)),
        1 => Just(Turn::Job(Needs::SaveTried)),
        1 => Just(Turn::Job(Needs::Stopped)),
        1 => Just(Turn::Job(Needs::Removed)),
        1 => Just(Turn::Job(Needs::Nothing)),
    ];
    let error = prop_oneof![3 => Just(TestError::Broken), 1 => Just(TestError::Lost), 1 => Just(TestError::Declined)];
    prop_oneof![
        30 => turn.prop_map(Action::Admit),
        3 => Just(Action::Withdraw),
        30 => any::<(bool, bool, usize)>().prop_map(|(via_hold, call, pick)| Action::Hold { via_hold, call, pick }),
        10 => any::<usize>().prop_map(|pick| Action::WriteDone(pick, Completion::Finished)),
        10 => any::<usize>().prop_map(|pick| Action::WriteDone(pick, Completion::Dropped)),
        3 => Just(Action::Revoke),
        3 => prop::sample::select(&[Queue::Empty, Queue::Caller, Queue::Disposal]).prop_map(Action::Queued),
        5 => (any::<usize>(), prop::sample::select(&[Changes::Save, Changes::Discard])).prop_map(|(pick, changes)| Action::CutOff(pick, changes)),
        20 => any::<usize>().prop_map(Action::Release),
        90 => prop::bool::weighted(0.25).prop_map(|flag| Action::Succeed { flag }),
        15 => error.prop_map(Action::Fail),
        6 => any::<usize>().prop_map(Action::StaleResult),
        20 => prop_oneof![9 => 0..40u64, 1 => 0..20_000u64].prop_map(Action::Wait),
        4 => (0..40u64).prop_map(Action::Drift),
        3 => Just(Action::Wanted),
        1 => Just(Action::Deposed),
        3 => Just(Action::Traffic),
        3 => Just(Action::Died),
        2 => Just(Action::Terminating),
        1 => Just(Action::Close),
    ]
}

struct LeaseModel {
    id: LeaseId,
    released_at: Option<Instant>,
    holds: Vec<(PermitId, Option<String>)>,
    own_calls: Vec<PermitId>,
    unfinished: Vec<String>,
    sealed: bool,
    cut_off: Option<Changes>,
    stops: u32,
}

/// What is really so, kept apart from what the machine believes.
struct World {
    machine: Machine<TestError>,
    now: Instant,
    timers: Timers,
    cluster: bool,
    /// How many leases have begun since another process asked for the scope.
    wanted: Option<u32>,
    owned: bool,
    container: bool,
    /// Whether the container has, or is getting, changes that are in no snapshot.
    dirty: bool,
    /// Whether the lease's processes are verifiably gone, and whether services are too.
    stopped: Option<Services>,
    turn: Option<Turn>,
    lease: Option<LeaseModel>,
    step: Option<(StepId, Step)>,
    old_steps: Vec<StepId>,
    old_leases: Vec<LeaseId>,
    old_permits: Vec<PermitId>,
    snapshots: u64,
    left: Option<Left<TestError>>,
}

impl World {
    fn new(timers: Timers, cluster: bool) -> Self {
        Self {
            machine: Machine::default(),
            now: Instant::now(),
            timers,
            cluster,
            wanted: None,
            owned: false,
            container: false,
            dirty: false,
            stopped: None,
            turn: None,
            lease: None,
            step: None,
            old_steps: Vec::new(),
            old_leases: Vec::new(),
            old_permits: Vec::new(),
            snapshots: 0,
            left: None,
        }
    }

    fn act(&mut self, action: Action) {
        fn pick<T: Copy>(from: &[T], index: usize) -> Option<T> {
            // Mostly the latest, sometimes one that is long over.
            let back = if index.is_multiple_of(4) { index / 4 % from.len().max(1) } else { 0 };
            from.iter().rev().nth(back).copied()
        }
        match action {
            Action::Admit(turn) if self.turn.is_none() => {
                self.turn = Some(turn);
                self.feed(Event::Admit { turn, deadline: self.now + Duration::from_secs(60) });
            }
            Action::Admit(_) => {}
            Action::Withdraw => self.feed(Event::Withdraw),
            Action::Hold { via_hold, call, pick: index } => {
                let Some(lease) = pick(&self.old_leases, index) else { return };
                self.hold(lease, pick(&self.old_permits, index / 3).filter(|_| via_hold), call);
            }
            Action::WriteDone(index, completion) => {
                let Some(permit) = pick(&self.old_permits, index % 4 * 4) else { return };
                if let Some(lease) = self.lease.as_mut().filter(|lease| !lease.sealed) {
                    let ended = lease.holds.extract_if(.., |(id, _)| *id == permit);
                    let labels = ended.filter_map(|(_, label)| label);
                    lease.unfinished.extend(labels.filter(|_| completion == Completion::Dropped));
                }
                self.feed(Event::WriteDone(permit, completion));
            }
            Action::Revoke => {
                if let Some(lease) = self.lease.as_mut().filter(|lease| !lease.sealed) {
                    lease.holds.retain(|(id, _)| !lease.own_calls.contains(id));
                }
                self.feed(Event::Revoke);
                assert!(
                    self.lease.as_ref().is_none_or(|lease| lease.sealed || !lease.holds.is_empty()),
                    "a revoked lease waits for its own calls"
                );
            }
            Action::Queued(queue) => {
                self.feed(Event::Queued(queue));
                assert!(
                    self.machine
                        .outlook()
                        .is_none_or(|outlook| outlook.is_wanted || queue == Queue::Empty)
                );
            }
            Action::CutOff(index, changes) => {
                let Some(id) = pick(&self.old_leases, index) else { return };
                if let Some(lease) =
                    self.lease.as_mut().filter(|lease| lease.id == id && !lease.sealed)
                {
                    lease.cut_off = Some(changes);
                }
                self.feed(Event::CutOff(id, changes));
                assert!(self.lease.as_ref().is_none_or(|lease| lease.id != id || lease.sealed));
            }
            Action::Release(index) => pick(&self.old_leases, index)
                .into_iter()
                .for_each(|id| self.feed(Event::Release(id))),
            Action::Succeed { flag } => self.succeed(flag),
            Action::Fail(error) => self.fail(error),
            Action::StaleResult(index) => {
                let Some(id) = pick(&self.old_steps, index) else { return };
                self.feed(Event::Tick);
                assert_eq!(
                    self.machine.handle(Event::StepEnded(id, Ok(Done::Finished)), self.now),
                    []
                );
            }
            Action::Wait(seconds) => self.wait(Duration::from_secs(seconds)),
            Action::Drift(seconds) => self.now += Duration::from_secs(seconds),
            Action::Wanted => {
                self.wanted = self.wanted.or(self.owned.then_some(0));
                self.feed(Event::Noticed(Notice::Wanted))
            }
            Action::Deposed => {
                self.feed(Event::Noticed(Notice::Deposed));
                assert!(
                    self.lease.as_ref().is_none_or(|lease| lease.sealed),
                    "a deposed owner takes writes"
                );
            }
            Action::Traffic => self.feed(Event::Noticed(Notice::Traffic)),
            Action::Terminating => self.feed(Event::Noticed(Notice::Terminating)),
            Action::Died => self.feed(Event::Noticed(Notice::Died)),
            Action::Close => self.feed(Event::Close(self.now + Duration::from_secs(20))),
        }
    }

    /// Lets time pass, waking the machine only when it asks to be woken.
    fn wait(&mut self, time: Duration) {
        let until = self.now + time;
        while let Some(at) = self.machine.deadline().filter(|at| *at <= until) {
            self.now = self.now.max(at);
            self.feed(Event::Tick);
            assert!(
                self.machine.deadline().is_none_or(|next| next > self.now),
                "a deadline was not acted on"
            );
        }
        self.now = until;
        if let Some(LeaseModel { released_at: Some(at), sealed: false, .. }) = &self.lease {
            assert!(self.now < *at + self.timers.max_defer, "deferral outlasted max_defer");
        }
    }

    fn hold(&mut self, lease: LeaseId, via: Option<PermitId>, call: bool) {
        let label = (!call).then(|| format!("hold {}", self.old_permits.len()));
        let granted = self.machine.hold(
            lease,
            via,
            label.clone().map_or(Permit::Call, Permit::Hold),
            self.now,
        );
        let model = self.lease.as_mut().filter(|model| model.id == lease && !model.sealed);
        let allowed = model.as_ref().is_some_and(|model| match via {
            Some(hold) => model.holds.iter().any(|(id, _)| *id == hold),
            None => !call || model.released_at.is_none(),
        });
        assert_eq!(granted.is_ok(), allowed, "only a live lease or hold may write");
        if let (Ok(id), Some(model)) = (granted, model) {
            model.own_calls.extend((call && via.is_none()).then_some(id));
            model.holds.push((id, label));
            self.old_permits.push(id);
        }
    }

    fn succeed(&mut self, flag: bool) {
        let Some((id, step)) = self.step.take() else { return };
        let done = match step {
            Step::Claim(_) => {
                self.owned = true;
                (self.container, self.dirty) = (self.container || flag, self.dirty || flag);
                Done::Claimed(Claimed {
                    leftover: self.container,
                    timers: self.timers,
                    moves_between_machines: self.cluster,
                })
            }
            Step::Start { unsaved } if flag && self.container && !unsaved => {
                Done::Started(Started::Outdated)
            }
            Step::Start { .. } => {
                self.container = true;
                Done::Started(Started::Ready(self.timers))
            }
            Step::Stop(services) => {
                self.stopped = Some(services);
                Done::Finished
            }
            Step::Save => {
                // A start that failed may have made a container, and saving it proves that it did.
                self.container = true;
                self.snapshots += 1;
                self.dirty = flag && self.stopped == Some(Services::Keep);
                Done::Saved(Saved {
                    receipt: Receipt { snapshot: self.snapshots, ..Receipt::default() },
                    serving: self.dirty,
                    has_services: self.snapshots.is_multiple_of(2),
                })
            }
            Step::Remove => {
                self.container = false;
                Done::Finished
            }
            Step::Discard { .. } => {
                (self.container, self.dirty) = (false, false);
                Done::Finished
            }
            Step::Maintain if self.turn == Some(Turn::Job(Needs::Nothing)) => {
                (self.container, self.dirty) = (false, false);
                Done::Finished
            }
            Step::Maintain if self.turn == Some(Turn::Job(Needs::Stopped)) => {
                self.container &= flag;
                Done::Maintained(Maintained { has_container: self.container })
            }
            Step::Confirm | Step::Maintain | Step::Halt | Step::Disown => Done::Finished,
        };
        self.old_steps.push(id);
        self.feed(Event::StepEnded(id, Ok(done)));
    }

    fn fail(&mut self, error: TestError) {
        let Some((id, step)) = self.step.take() else { return };
        if error == TestError::Lost
            && matches!(
                step,
                Step::Start { .. }
                    | Step::Stop(_)
                    | Step::Save
                    | Step::Discard { .. }
                    | Step::Confirm
            )
        {
            (self.container, self.dirty) = (false, false);
        }
        self.old_steps.push(id);
        self.feed(Event::StepEnded(id, Err(error)));
    }

    fn feed(&mut self, event: Event<TestError>) {
        for effect in self.machine.handle(event, self.now) {
            self.check(effect);
        }
        if !matches!(self.machine.activity, Activity::Step(_)) {
            self.old_steps.extend(self.step.take().map(|(id, _)| id));
        }
        let waits_on_the_world = self.step.is_some();
        assert!(!waits_on_the_world || self.machine.deadline().is_some(), "a step has no deadline");
        assert!(
            self.turn.is_none() || waits_on_the_world || self.lease.is_some(),
            "a turn is stuck"
        );
    }

    fn check(&mut self, effect: Effect<TestError>) {
        match effect {
            Effect::Run(id, step) => {
                self.check_step(step);
                self.old_steps.extend(self.step.replace((id, step)).map(|(id, _)| id));
            }
            Effect::Grant { lease, unsaved } => {
                assert!(
                    self.lease.is_none(),
                    "two leases at once, or one before the last save ended"
                );
                assert!(self.owned && self.turn == Some(Turn::Lease));
                assert!(
                    !self.dirty || unsaved || self.stopped == Some(Services::Keep),
                    "unsaved work was not mentioned"
                );
                self.wanted =
                    self.wanted.map(|leases| leases + u32::from(!(self.cluster && unsaved)));
                assert!(self.wanted.is_none_or(|leases| leases <= 2), "another process is starved");
                (self.dirty, self.stopped) = (true, None);
                self.old_leases.push(lease);
                self.lease = Some(LeaseModel {
                    id: lease,
                    released_at: None,
                    holds: Vec::new(),
                    own_calls: Vec::new(),
                    unfinished: Vec::new(),
                    sealed: false,
                    cut_off: None,
                    stops: 0,
                });
            }
            Effect::Released => {
                assert_eq!(self.lease.as_mut().unwrap().released_at.replace(self.now), None)
            }
            Effect::Seal(reason) => {
                let lease = self.lease.as_mut().unwrap();
                assert!(!std::mem::replace(&mut lease.sealed, true), "a lease ended twice");
                let had_its_time =
                    lease.released_at.is_some_and(|at| self.now >= at + self.timers.max_defer);
                let excused = reason == Ending::Lost
                    || self.machine.closing.is_some()
                    || lease.cut_off.is_some();
                assert!(
                    lease.holds.is_empty() || had_its_time || excused,
                    "a hold was cut off early"
                );
                assert!(lease.released_at.is_some() || reason == Ending::Lost);
            }
            Effect::Settle(result) => {
                let lease = self.lease.take().expect("a receipt for no lease");
                if lease.cut_off == Some(Changes::Discard) {
                    assert!(lease.stops == 0 && result.is_err(), "a discarded lease was saved");
                } else {
                    assert_eq!(lease.stops, 1, "a release stops and saves exactly once");
                }
                if let Ok(receipt) = result {
                    assert_eq!(receipt.snapshot, self.snapshots);
                    assert_eq!(receipt.unfinished_holds, lease.unfinished);
                    assert!(receipt.forced || lease.holds.is_empty());
                    assert_eq!(
                        receipt.abandoned_holds,
                        lease.holds.into_iter().filter_map(|(_, label)| label).collect::<Vec<_>>()
                    );
                }
            }
            Effect::EndTurn(_) => assert!(self.turn.take().is_some() && self.lease.is_none()),
            Effect::Disowned(left) => {
                assert!(!self.dirty || left.is_some(), "unsaved work was left in silence");
                assert!(
                    !self.cluster || left != Some(Left::Serving),
                    "a service was left out of reach"
                );
                self.left = left;
            }
            Effect::Revoked | Effect::Observe(_) => {}
        }
    }

    fn check_step(&mut self, step: Step) {
        assert!(
            self.owned || matches!(step, Step::Claim(_) | Step::Disown),
            "{step:?} without owning the scope"
        );
        assert!(
            self.lease.as_ref().is_none_or(|lease| lease.sealed),
            "{step:?} under a live lease"
        );
        match step {
            Step::Stop(_) => {
                self.stopped = None;
                self.lease.iter_mut().for_each(|lease| lease.stops += 1);
            }
            Step::Save => {
                assert!(self.stopped.is_some(), "saving before the processes were stopped")
            }
            Step::Discard { .. } => {
                assert_eq!(self.lease.as_ref().unwrap().cut_off, Some(Changes::Discard))
            }
            Step::Confirm | Step::Remove => {
                assert!(!self.dirty, "removing a container with unsaved changes")
            }
            Step::Maintain => match self.turn {
                Some(Turn::Job(Needs::Saved)) => assert!(!self.dirty || self.stopped.is_some()),
                Some(Turn::Job(Needs::Stopped | Needs::Removed)) => assert!(!self.dirty),
                turn => assert!(matches!(turn, Some(Turn::Job(_)))),
            },
            Step::Disown => (self.owned, self.wanted) = (false, None),
            Step::Claim(_) | Step::Start { .. } | Step::Halt => {}
        }
    }

    /// Closes with a world that works, which must end with everything saved and given up.
    fn close(&mut self) {
        self.feed(Event::Close(self.now + Duration::from_secs(20)));
        for _ in 0..30 {
            match self.step {
                Some(_) => self.succeed(false),
                None => self.wait(Duration::from_secs(20)),
            }
        }
        assert_eq!((self.machine.phase(), self.machine.deadline()), (ScopeState::Gone, None));
        assert!(!self.owned && self.turn.is_none() && self.lease.is_none());
        assert!(!self.dirty || self.left.is_some());
    }
}

proptest! {
    #![proptest_config(Config { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn the_promises_hold_in_every_order(
        actions in prop::collection::vec(action(), 1..150),
        max_defer in prop_oneof![Just(0), Just(30)],
        idle_timeout in prop_oneof![Just(0), Just(35)],
        cluster: bool,
    ) {
        let seconds = Duration::from_secs;
        let mut world = World::new(Timers {
            max_defer: seconds(max_defer),
            lease_ttl: seconds(60),
            idle_timeout: seconds(idle_timeout),
            service_timeout: seconds(100),
            service_save_interval: seconds(25),
        }, cluster);
        actions.into_iter().for_each(|action| world.act(action));
        world.close();
    }
}

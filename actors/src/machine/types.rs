//! The machine's inputs and outputs: events, steps and effects.

use std::time::Duration;

use tokio::time::Instant;

use crate::{Ending, Happening, Left, Notice, Receipt};

/// A template's timers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub struct Timers {
    /// How long holds may outlast a release.
    pub max_defer: Duration,
    /// How long a lease may go unused.
    pub lease_ttl: Duration,
    /// How long a container stays warm.
    pub idle_timeout: Duration,
    /// How long it stays if it runs a service.
    pub service_timeout: Duration,
    /// How often what a service writes is saved between leases.
    pub service_save_interval: Duration,
}

/// One place in a scope's queue.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Turn {
    /// A caller's exclusive use of the sandbox.
    Lease,
    /// Maintenance.
    Job(Needs),
    /// Making room for another scope.
    Evict,
}

/// What a maintenance turn needs done before its own work.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Needs {
    /// Everything is saved. The container may stay.
    Saved,
    /// A save has been tried. The job may be what makes room for one that works.
    SaveTried,
    /// Everything is saved, and no process runs. The job may change the container, or remove it.
    Stopped,
    /// Everything is saved, and the container is gone.
    Removed,
    /// Nothing: the job itself disposes of the container, saved or not.
    Nothing,
}

/// Whether services are ended along with everything else.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Services {
    /// They run on.
    Keep,
    /// They get SIGTERM and a grace period.
    End,
}

/// What a new owner finds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Claimed {
    /// Whether an earlier owner left a container, which may hold unsaved work.
    pub leftover: bool,
    /// The timers of the scope's template.
    pub timers: Timers,
    /// Whether the next owner may be on another machine, and so unable to reach the container.
    pub moves_between_machines: bool,
}

/// How readying a container went.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Started {
    /// It is ready, and these timers apply.
    Ready(Timers),
    /// There is one, but it must be replaced first.
    Outdated,
}

/// A durable save.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Saved {
    /// What was saved. The machine fills in how the lease ended.
    pub receipt: Receipt,
    /// Whether services were running, and so may write more.
    pub serving: bool,
    /// Whether the scope has a service, and not only processes that a command left running.
    pub has_services: bool,
}

/// A job that has worked.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Maintained {
    /// Whether the scope has a container afterwards.
    pub has_container: bool,
}

/// A piece of work for the driver.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Step {
    /// See [`Driver::claim`](crate::Driver::claim).
    Claim(Instant),
    /// See [`Driver::start`](crate::Driver::start).
    Start {
        /// Whether the container has changes that could not be saved.
        unsaved: bool,
    },
    /// See [`Driver::stop`](crate::Driver::stop).
    Stop(Services),
    /// See [`Driver::save`](crate::Driver::save).
    Save,
    /// See [`Driver::discard`](crate::Driver::discard).
    Discard {
        /// Whether the container has changes from before the lease that could not be saved.
        unsaved: bool,
    },
    /// See [`Driver::confirm`](crate::Driver::confirm).
    Confirm,
    /// See [`Driver::remove`](crate::Driver::remove).
    Remove,
    /// See [`Driver::halt`](crate::Driver::halt).
    Halt,
    /// See [`Driver::maintain`](crate::Driver::maintain).
    Maintain,
    /// See [`Driver::disown`](crate::Driver::disown).
    Disown,
}

/// What a step gave.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Done {
    /// From [`Step::Claim`].
    Claimed(Claimed),
    /// From [`Step::Start`].
    Started(Started),
    /// From [`Step::Save`].
    Saved(Saved),
    /// From [`Step::Maintain`].
    Maintained(Maintained),
    /// From the other steps.
    Finished,
}

/// Identifies one run of a step, so that a late result is ignored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct StepId(pub(super) u64);

/// Names a lease within its scope's actor.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LeaseId(pub(super) u64);

/// Names a hold, or a call in flight.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct PermitId(pub(super) u64);

impl PermitId {
    /// A number that no other permit of the same lease has.
    pub fn number(self) -> u32 {
        self.0 as u32
    }
}

/// A reason to keep the sandbox writable.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Permit {
    /// A hold, with its label.
    Hold(String),
    /// A command or file call in flight.
    Call,
    /// Work that nobody asked for, and that is no use of the lease.
    Upkeep,
}

/// How a hold or a call ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Completion {
    /// Its holder said that it was done.
    Finished,
    /// It was dropped.
    Dropped,
}

/// What becomes of the changes of a lease that is cut off.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Changes {
    /// They are saved, as if `max_defer` had passed.
    Save,
    /// They go with the container.
    Discard,
}

/// The most pressing kind of turn that waits in a scope's queue.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Queue {
    /// None that a hold should hurry for.
    Empty,
    /// A lease, or a job that somebody has asked for.
    Caller,
    /// A discard or a delete.
    Disposal,
}

/// What a lease's holds may want to know.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Outlook {
    /// Whether a caller, another process or a shutdown waits for the scope.
    pub is_wanted: bool,
    /// When they are abandoned, once that is known.
    pub deadline: Option<Instant>,
}

/// Something that happened to a scope.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Event<E> {
    /// The next turn begins. It waits for another process until `deadline`.
    Admit {
        /// What it is.
        turn: Turn,
        /// When its caller stops waiting.
        deadline: Instant,
    },
    /// The current turn's caller has gone.
    Withdraw,
    /// A lease was released.
    Release(LeaseId),
    /// The lease was released for its holder, so its own calls get no time to finish.
    Revoke,
    /// A lease is to end now, without waiting for its holds and calls.
    CutOff(LeaseId, Changes),
    /// A lease's processes are frozen and its files saved, so it may be ended for whoever needs it.
    Pause(LeaseId),
    /// It is in use again.
    Resume(LeaseId),
    /// Another scope needs the room of a lease that is paused.
    Preempt,
    /// A hold or a call ended.
    WriteDone(PermitId, Completion),
    /// The scope's queue has changed.
    Queued(Queue),
    /// A step ended.
    StepEnded(StepId, Result<Done, E>),
    /// Time has passed.
    Tick,
    /// The driver has reported something.
    Noticed(Notice),
    /// Holdover is closing, and leases and holds must end by this time.
    Close(Instant),
}

/// Something for the actor to do.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Effect<E> {
    /// Run this step, and drop any that is still running.
    Run(StepId, Step),
    /// Give the current turn's caller its lease.
    Grant {
        /// The new lease.
        lease: LeaseId,
        /// Whether the container has changes that could not be saved.
        unsaved: bool,
    },
    /// The lease was released or has expired.
    Released,
    /// The lease's own calls are to end now. Its holds' calls go on.
    Revoked,
    /// The lease and its holds are over. No further call may start.
    Seal(Ending),
    /// The lease's save has ended.
    Settle(Result<Receipt, E>),
    /// The current turn is over. An error is for a caller that is still waiting.
    EndTurn(Result<(), E>),
    /// The scope was given up, with or without a container.
    Disowned(Option<Left<E>>),
    /// Tell the observer.
    Observe(Happening<E>),
}

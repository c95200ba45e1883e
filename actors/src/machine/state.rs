//! The facts that the machine keeps. Each can change independently of the others.

use tokio::time::Instant;

use super::lease::Lease;
use super::{Step, StepId, Turn};
use crate::{Ending, Receipt};

/// Whether this process owns the scope.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ownership {
    None,
    /// A claim failed, but may have got as far as the lock, so the scope must be disowned.
    Uncertain,
    /// No turn has ended yet. Every owner gets one, so that two processes both make progress.
    New(NextOwner),
    /// A turn has ended, so a waiting process goes before the next one.
    Served(NextOwner),
    Disowning(NextOwner),
}

/// Where the next owner may be. From another machine it cannot reach the container.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NextOwner {
    ThisMachine,
    AnyMachine,
}

/// What another process wants of the scope. News of it may come before the claim's own result.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rival {
    None,
    Waiting,
    TookOver,
}

#[derive(Debug)]
pub struct Container<E> {
    pub contents: Contents<E>,
    /// When it was last used. `None` until it has served a lease, unless it was adopted.
    pub idle_since: Option<Instant>,
    /// Why it is to be removed, if it is.
    pub retiring: Option<Ending>,
    pub save: Attempt,
}

#[derive(Debug)]
pub enum Contents<E> {
    /// Nothing that would be missed. Only such a container is ever removed.
    Saved,
    /// Processes that outlived their lease, and may have written since the last save.
    Serving { next_save: Instant, has_services: bool },
    /// Changes that are not saved.
    Unsaved(Option<FailedSave<E>>),
}

/// The last of `count` failed saves in a row.
#[derive(Debug, Clone)]
pub struct FailedSave<E> {
    pub error: E,
    pub count: u32,
    pub retry_at: Instant,
}

/// Each turn, retirement or disowning tries one save, so that a failing store cannot block it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Attempt {
    Due,
    Made,
}

/// What is going on now.
#[derive(Debug)]
pub enum Activity {
    Nothing,
    Step(Running),
    Lease(Lease),
}

#[derive(Debug, Clone, Copy)]
pub struct Running {
    pub id: StepId,
    pub step: Step,
    /// When it began. A save counts from the stop before it.
    pub began: Instant,
    pub deadline: Instant,
}

#[derive(Debug)]
pub struct CurrentTurn<E> {
    pub kind: Turn,
    pub deadline: Instant,
    pub stage: Stage<E>,
}

/// How far a lease's turn has got. Other turns stay at the first stage.
#[derive(Debug)]
pub enum Stage<E> {
    FirstTry,
    /// A warm container failed to start, and a new one is being tried.
    SecondTry,
    /// The start failed. The caller is told once the container has been removed.
    Failed(E),
    /// The lease is over. The running save will complete this receipt.
    Settling(Receipt),
    /// The lease is over, and its container is being given up.
    Discarding,
}

//! The hook through which the simulation injects faults into calls that cross a boundary.
#![cfg_attr(not(test), expect(dead_code, reason = "the fake leaves the hook empty"))]

use std::io;
use std::sync::Arc;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Boundary {
    Catalog,
    Store,
    Engine,
    Guest,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Works,
    /// The call has no effect.
    Fails,
    /// The call has its effect, and then reports a failure.
    LosesAnswer,
}

/// Decides what becomes of one process's calls.
#[async_trait::async_trait]
pub trait Faults: Send + Sync {
    /// Holds a call up, perhaps for longer than its caller waits.
    async fn delay(&self, boundary: Boundary);

    fn outcome(&self, boundary: Boundary) -> Outcome;
}

pub type Hook = Option<Arc<dyn Faults>>;

pub async fn delay(hook: &Hook, boundary: Boundary) {
    if let Some(faults) = hook {
        faults.delay(boundary).await;
    }
}

/// Makes a call, unless a fault says otherwise.
pub async fn apply<T, E>(
    hook: &Hook,
    boundary: Boundary,
    call: impl Future<Output = Result<T, E>>,
    failure: impl FnOnce(io::Error) -> E,
) -> Result<T, E> {
    match hook.as_ref().map_or(Outcome::Works, |faults| faults.outcome(boundary)) {
        Outcome::Works => return call.await,
        Outcome::LosesAnswer => drop(call.await),
        Outcome::Fails => {}
    }
    Err(failure(io::Error::other("a simulated fault")))
}

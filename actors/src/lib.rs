//! The lifecycle of Holdover's sandboxes. It knows nothing of Docker, HTTP or storage.
//!
//! - [`machine`] decides what happens to one scope, as a pure function of state, event and time.
//! - [`SandboxActor`] feeds that machine and runs its steps through a [`Driver`].
//! - [`ScopeRegistry`] queues the callers of each scope and bounds the live sandboxes.
//!
//! This crate is a part of [`holdover`](https://docs.rs/holdover) and has no stable interface of
//! its own.

mod alarm;
mod driver;
mod handles;
mod lease;
pub mod machine;
mod outcome;
mod registry;
mod sandbox;
mod scope;
#[cfg(test)]
mod testing;

pub use driver::{Backend, Driver, Notice, Notices, Pending};
pub use handles::Registry;
pub use lease::{LeaseGuard, LeaseRef, LeaseStatus, PermitGuard};
pub use outcome::{
    Ending, Failure, FailureKind, Happening, Holder, Left, Receipt, Refusal, ScopeState,
};
pub use registry::{Bounds, Load, ScopeRegistry, ScopeView, TENANT_SHARES};
pub use sandbox::SandboxActor;
pub use scope::{CallIds, InvalidScope, Isolation, Scope};

/// Declares messages that have no reply of actix's. Those that need one carry their own channel,
/// because actix skips the handler of a request that was dropped.
macro_rules! messages {
    ($($plain:ident),*; $($generic:ident),*) => {
        $(impl actix::Message for $plain {
            type Result = ();
        })*
        $(impl<B: crate::Backend> actix::Message for $generic<B> {
            type Result = ();
        })*
    };
}
use messages;

//! What the owner of one scope does, with the engine, the guest, the store and the catalog. It knows
//! nothing of queues or timers: the scope's actor decides which step comes next.
//!
//! An [`Owner`] has four parts, each with its own state: its `Claim` on the scope, what is `Stored`,
//! the `Slot` for its container, and its `Services`. The steps that use several of them are in
//! `start`, `save`, `discard`, `restart`, `park`, `audit`, `commit`, `forks` and `history`. Only the actor reaches an owner,
//! through the [`driver`].

mod audit;
mod borrowed;
mod capture;
mod claim;
pub mod collect;
mod commit;
mod container;
mod core;
mod discard;
mod driver;
pub mod forks;
mod history;
pub mod image_cache;
pub mod isolation;
mod owner;
mod park;
pub mod peers;
pub mod pinned;
mod pool;
pub mod reconcile;
mod rescue;
mod restart;
mod restore;
mod retention;
mod save;
mod seed;
mod services;
mod setup;
mod slot;
mod start;
mod stored;
mod trail;
mod turns;
mod upgrade;

pub use borrowed::queue_of;
pub use claim::ownership_key;
pub use container::{Container, discard_container, discard_unused, unknown_container};
pub use core::Core;
pub use driver::{Ready, Request, Sandboxes, job};
pub use owner::Owner;
pub use pool::{Pool, Seeded};
pub use rescue::rescue;
pub use restore::{Fill, System};
pub use trail::Trail;
pub use turns::{TurnLog, Turns};

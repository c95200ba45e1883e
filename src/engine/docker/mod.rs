//! The Docker engine. Nothing outside this module knows of bollard.

mod attach;
mod containers;
mod engine;
mod guest_volume;
mod images;
mod starter;
mod visit;

pub use attach::Attachment;
pub use containers::{Blueprint, ContainerState};
pub use engine::Engine;
pub use guest_volume::HELPER_SUFFIX;

pub use visit::{Borrowed, Visitor};

/// Marks everything that one store has made. Holdover touches nothing without it.
const STORE_LABEL: &str = "holdover.store";

/// On a volume: the container that it was made for.
const CONTAINER_LABEL: &str = "holdover.container";

//! How long a process can rely on owning a scope.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::Instant;

use crate::model::{Error, Result};
use crate::support::runtime::lock;

/// Says whether ownership can be relied on just now.
#[derive(Debug, Clone, Default)]
pub struct Tenure {
    /// `None` if it lasts as long as the process.
    pub until: Option<Arc<Mutex<Instant>>>,
}

impl Tenure {
    /// For how much longer, unless it is renewed. `None` is for as long as the process lives.
    pub fn remaining(&self) -> Option<Duration> {
        self.until.as_ref().map(|until| lock(until).saturating_duration_since(Instant::now()))
    }

    pub fn check(&self) -> Result<()> {
        if self.remaining() == Some(Duration::ZERO) { Err(Error::OwnershipLost) } else { Ok(()) }
    }
}

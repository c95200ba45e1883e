//! What the catalog keeps of a sandbox or of a snapshot. A restart forgets none of it.

use std::collections::BTreeMap;
use std::time::{Duration, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use super::network::Network;
use crate::store::catalog::{E2bRow, NEVER};

pub type Entry = E2bRow<Terms>;

/// It is stored as JSON, and so is a part of the catalog's format.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Terms {
    pub state: State,
    /// When it times out, or when it was paused.
    pub ends_at: i64,
    pub template: String,
    /// As the caller named it.
    pub template_id: String,
    /// Whether the scope is the caller's own, and outlives the sandbox.
    pub is_lasting: bool,
    /// The scope and the snapshot that it is to be a fork of, until it is one.
    pub source: Option<(String, Option<u64>)>,
    pub metadata: BTreeMap<String, String>,
    pub env: BTreeMap<String, String>,
    pub network: Network,
    /// How it is paused when it times out. `None` kills it.
    pub auto_pause: Option<Pause>,
    pub auto_resume: bool,
    /// How long it may stay paused.
    pub retention_seconds: Option<u32>,
    pub contexts: Vec<Context>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    #[default]
    Running,
    Paused,
    /// Its scope has yet to be deleted or released.
    Killed,
    Snapshot {
        source: String,
        name: Option<String>,
    },
    /// The scope of a snapshot that is being made, or of one that has lost its name. It goes at `ends_at`.
    Draft,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Pause {
    Freeze,
    EndProcesses,
}

impl Pause {
    pub fn keeping(memory: Option<bool>) -> Self {
        if memory == Some(false) { Self::EndProcesses } else { Self::Freeze }
    }
}

/// One of the code interpreter's.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Context {
    pub id: String,
    pub language: String,
    pub cwd: String,
    pub user: Option<String>,
}

/// Milliseconds since the Unix epoch, like every time here.
pub fn now() -> i64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as i64
}

pub fn timestamp(millis: i64) -> String {
    humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_millis(millis.max(0) as u64))
        .to_string()
}

impl Terms {
    pub fn expires_at(&self) -> Option<i64> {
        self.retention_seconds.map(|seconds| self.ends_at + i64::from(seconds) * 1000)
    }

    /// When something has to be done about it.
    pub fn due_at(&self) -> i64 {
        match self.state {
            State::Running | State::Draft => self.ends_at,
            State::Paused => self.expires_at().unwrap_or(NEVER),
            State::Killed => 0,
            State::Snapshot { .. } => NEVER,
        }
    }

    /// What it is by the clock, whether or not that has been carried out yet.
    pub fn state_at(&self, time: i64) -> &State {
        let is_kept = self.expires_at().is_none_or(|expiry| time < expiry);
        match &self.state {
            state if time < self.due_at() => state,
            State::Running if self.auto_pause.is_some() && is_kept => &State::Paused,
            _ => &State::Killed,
        }
    }

    /// Whether both could have come from one request.
    pub fn is_like(&self, other: &Self) -> bool {
        (&self.template_id, &self.network, &self.env, &self.metadata)
            == (&other.template_id, &other.network, &other.env, &other.metadata)
    }

    pub fn is_running(&self) -> bool {
        *self.state_at(now()) == State::Running
    }

    /// Whether it is a sandbox that is running or paused.
    pub fn is_alive(&self) -> bool {
        matches!(self.state_at(now()), State::Running | State::Paused)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_clock_pauses_and_then_kills_whenever_it_is_first_read() {
        let killed = Terms { ends_at: 1000, retention_seconds: Some(1), ..Terms::default() };
        let paused = Terms { auto_pause: Some(Pause::Freeze), ..killed.clone() };
        let states =
            |terms: &Terms| [999, 1000, 1999, 2000].map(|time| terms.state_at(time).clone());
        assert!(states(&killed) == [State::Running, State::Killed, State::Killed, State::Killed]);
        assert!(states(&paused) == [State::Running, State::Paused, State::Paused, State::Killed]);
        let kept = Terms { state: State::Paused, retention_seconds: None, ..paused };
        assert!(*kept.state_at(NEVER - 1) == State::Paused);
    }
}

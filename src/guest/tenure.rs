//! Tells the guest until when the scope is surely ours. Past that, it freezes every process.

use std::convert::Infallible;
use std::sync::Mutex;
use std::time::Duration;

use holdover_guest::protocol::ToGuest;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::connection::Connection;
use crate::support::runtime::lock;
use crate::support::tenure::Tenure;

/// How often to look whether the tenure has been renewed, which costs the guest nothing.
const POLL: Duration = Duration::from_millis(200);

/// A smaller change comes from reading the clock, and is no renewal.
const PRECISION: Duration = Duration::from_millis(100);

/// What one connection knows of the guest's clock, and has told it.
#[derive(Default)]
pub struct Assurance {
    state: Mutex<State>,
    bound: Notify,
}

#[derive(Default)]
struct State {
    tenure: Tenure,
    /// The guest's clock, and when that reading arrived. It was taken earlier, so the guest's
    /// deadline can only fall before ours.
    reading: Option<(Duration, Instant)>,
    /// The deadline that the guest has, on its clock.
    told: Option<Duration>,
    /// The end of the tenure when the clock was last asked for.
    asked_for: Option<Instant>,
}

impl Assurance {
    pub fn bind_to(&self, tenure: Tenure) {
        lock(&self.state).tenure = tenure;
        self.bound.notify_one();
    }

    pub fn note_clock(&self, clock_ms: u64) {
        lock(&self.state).reading = Some((Duration::from_millis(clock_ms), Instant::now()));
    }

    /// Passes on a renewal, if there has been one.
    pub fn renew(&self, connection: &Connection) {
        let mut state = lock(&self.state);
        // In this order, so that a pause in between shortens the time.
        let (now, remaining) = (Instant::now(), state.tenure.remaining());
        let (Some((clock, read_at)), Some(remaining)) = (state.reading, remaining) else { return };
        let end = now + remaining;
        let until = if remaining.is_zero() { Duration::ZERO } else { clock + (end - read_at) };
        // A reading that was slow to arrive gives an earlier time, and takes nothing back.
        let is_news = |told| until >= told + PRECISION || (until.is_zero() && until != told);
        if state.told.is_none_or(is_news) {
            state.told = Some(until);
            let until_ms = u64::try_from(until.as_millis()).unwrap_or(u64::MAX);
            connection.tell(&ToGuest::Owned { until_ms });
        }
        // Two machines' clocks drift apart, so each renewal takes a new reading.
        if !remaining.is_zero() && state.asked_for.is_none_or(|asked| end >= asked + PRECISION) {
            state.asked_for = Some(end);
            connection.tell(&ToGuest::Ping);
        }
    }

    /// Runs for as long as the connection does. Outside a cluster it never wakes.
    pub async fn keep_renewing(&self, connection: &Connection) -> Infallible {
        while lock(&self.state).tenure.remaining().is_none() {
            self.bound.notified().await;
        }
        loop {
            self.renew(connection);
            tokio::time::sleep(POLL).await;
        }
    }
}

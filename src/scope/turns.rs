//! Notes when each turn passes from one phase to the next, for its timeline and its trace.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use holdover_actors::{Ending, Happening, Scope};

use crate::model::{Error, Start, TurnRecord};
use crate::support::runtime::lock;
use crate::support::trace::Span;

const PHASES: [&str; 5] = ["wait", "start", "lease", "drain", "save"];
/// Over all scopes.
const MAX_KEPT: usize = 10_000;
const MAX_LISTED: usize = 100;

pub struct TurnLog {
    scope: Scope,
    pub label: Option<String>,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    /// When each phase began. Once it has ended, that time follows.
    marks: Vec<SystemTime>,
    ended: bool,
    snapshot: Option<u64>,
    error: Option<&'static str>,
    span: Span,
}

impl Progress {
    /// Ends the present phase, if it is the one with this index.
    fn pass(&mut self, phase: usize, at: SystemTime) {
        if !self.ended && self.marks.len() == phase + 1 {
            let at = at.max(self.marks[phase]);
            self.span.child(PHASES[phase], self.marks[phase]).end(at);
            self.marks.push(at);
        }
    }
}

impl TurnLog {
    pub fn new(scope: Scope, label: Option<String>, span: Span) -> Arc<Self> {
        span.set("holdover.scope", &scope);
        span.set("holdover.tenant", scope.tenant());
        label.iter().for_each(|label| span.set("holdover.label", label));
        let progress = Progress { marks: vec![SystemTime::now()], span, ..Progress::default() };
        Arc::new(Self { scope, label, progress: progress.into() })
    }

    /// A span within the turn, from now.
    pub fn span(&self, name: &'static str) -> Span {
        lock(&self.progress).span.child(name, SystemTime::now())
    }

    pub(super) fn note_leased(&self, start: Start) {
        let mut progress = lock(&self.progress);
        progress.span.set("holdover.start", start);
        progress.pass(1, SystemTime::now());
    }

    /// Only the first call counts.
    pub fn end(&self, snapshot: Option<u64>, error: Option<&'static str>) {
        let (mut progress, now) = (lock(&self.progress), SystemTime::now());
        if !progress.ended {
            let phase = progress.marks.len() - 1;
            progress.pass(phase, now);
            let span = std::mem::take(&mut progress.span);
            snapshot.iter().for_each(|number| span.set("holdover.snapshot", number));
            error.iter().for_each(|code| span.fail(code));
            span.end(now);
            (progress.ended, progress.snapshot, progress.error) = (true, snapshot, error);
        }
    }

    fn record(&self) -> TurnRecord {
        let Progress { marks, ended, snapshot, error, .. } = &*lock(&self.progress);
        let micros = |phase: usize| {
            let end = marks.get(phase + 1).copied().or((!ended).then(SystemTime::now));
            let time =
                marks.get(phase).zip(end).and_then(|(began, end)| end.duration_since(*began).ok());
            time.unwrap_or_default().as_micros() as u64
        };
        let [wait_us, start_us, lease_us, drain_us, save_us] = [0, 1, 2, 3, 4].map(micros);
        let (label, at, error) = (self.label.clone(), marks[0], error.map(str::to_owned));
        TurnRecord {
            label,
            at,
            wait_us,
            start_us,
            lease_us,
            drain_us,
            save_us,
            ended: *ended,
            snapshot: *snapshot,
            error,
        }
    }
}

/// The turns that this process has lately served.
#[derive(Default)]
pub struct Turns {
    current: Mutex<HashMap<Scope, Arc<TurnLog>>>,
    past: Mutex<VecDeque<Arc<TurnLog>>>,
}

impl Turns {
    /// The turn has reached the front of its queue. Its start may be tried more than once.
    pub(super) fn admit(&self, log: &Arc<TurnLog>) {
        lock(&log.progress).pass(0, SystemTime::now());
        let earlier = lock(&self.current).insert(log.scope.clone(), log.clone());
        if let Some(earlier) = earlier.filter(|earlier| !Arc::ptr_eq(earlier, log)) {
            earlier.end(None, None);
            self.keep(earlier);
        }
    }

    pub(super) fn observe(&self, scope: &Scope, happening: &Happening<Error>) {
        let Some(log) = lock(&self.current).get(scope).cloned() else { return };
        match happening {
            Happening::LeaseEnded { reason, deferred, .. } => {
                let (mut progress, now) = (lock(&log.progress), SystemTime::now());
                progress.pass(2, now.checked_sub(*deferred).unwrap_or(now));
                progress.pass(3, now);
                progress.span.set("holdover.ending", reason);
                drop(progress);
                match reason {
                    Ending::Discarded => log.end(None, None),
                    Ending::Lost => log.end(None, Some("sandbox_lost")),
                    _ => return,
                }
            }
            // Before its lease, a save is of what an earlier turn left.
            Happening::Saved { .. } | Happening::SaveFailed(_)
                if lock(&log.progress).marks.len() < PHASES.len() =>
            {
                return;
            }
            Happening::Saved { receipt, .. } => log.end(Some(receipt.snapshot), None),
            Happening::SaveFailed(error) | Happening::StartFailed(error) => {
                log.end(None, Some(error.code()))
            }
            _ => return,
        }
        lock(&self.current).remove(scope);
        self.keep(log);
    }

    fn keep(&self, log: Arc<TurnLog>) {
        let mut past = lock(&self.past);
        past.push_front(log);
        past.truncate(MAX_KEPT);
    }

    pub(super) fn forget(&self, scope: &Scope) {
        lock(&self.current).remove(scope);
        lock(&self.past).retain(|log| log.scope != *scope);
    }

    pub fn label_of(&self, scope: &Scope) -> Option<String> {
        lock(&self.current).get(scope)?.label.clone()
    }

    /// Newest first.
    pub fn of(&self, scope: &Scope) -> Vec<TurnRecord> {
        let current = lock(&self.current).get(scope).cloned();
        let past = lock(&self.past);
        let all = current.iter().chain(past.iter().filter(|log| log.scope == *scope));
        all.take(MAX_LISTED).map(|log| log.record()).collect()
    }
}

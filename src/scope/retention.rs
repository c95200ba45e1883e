//! Which of a scope's snapshots are kept.

use std::collections::HashSet;
use std::time::{Duration, UNIX_EPOCH};

use crate::model::Origin;
use crate::settings::Template;
use crate::store::catalog::SnapshotRecord;

const DAY: u64 = 24 * 60 * 60;

#[derive(Debug, Clone, Copy)]
pub struct Retention {
    pub latest: usize,
    within: Duration,
    days: usize,
}

impl Retention {
    pub const EVERYTHING: Self = Self { latest: usize::MAX, within: Duration::ZERO, days: 0 };

    pub const NOTHING: Self = Self { latest: 0, ..Self::EVERYTHING };

    pub fn of(template: &Template) -> Self {
        Self {
            latest: template.keep_snapshots as usize,
            within: template.keep_within,
            days: template.keep_daily as usize,
        }
    }

    pub fn by_count_only(self) -> Self {
        Self { within: Duration::ZERO, days: 0, ..self }
    }

    /// Splits a history, newest first, into what is kept and what is not. Ages are counted from the
    /// head and not from now, so that an unused scope loses nothing.
    pub fn split(self, history: Vec<SnapshotRecord>) -> (Vec<SnapshotRecord>, Vec<SnapshotRecord>) {
        let is_autosave = |snapshot: &SnapshotRecord| snapshot.content.origin == Origin::Autosave;
        let mut heads = history.iter().filter(|snapshot| !snapshot.is_side()).peekable();
        let latest = heads.peek().map(|head| head.number).filter(|_| self.latest > 0);
        let head = heads.find(|snapshot| !is_autosave(snapshot)).map(|head| head.created_at);
        let (mut count, mut days) = (0, HashSet::new());
        history.into_iter().partition(|snapshot| {
            // It takes no other snapshot's place, and makes none older.
            if is_autosave(snapshot) && self.latest != usize::MAX {
                return latest == Some(snapshot.number) || !snapshot.names.is_empty();
            }
            let age = head
                .and_then(|head| head.duration_since(snapshot.created_at).ok())
                .unwrap_or_default();
            let day =
                snapshot.created_at.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs() / DAY;
            let is_latest = count < self.latest;
            // A side snapshot must not push out one that was the head.
            count += usize::from(!snapshot.is_side());
            let is_daily = !snapshot.is_side() && days.len() < self.days && days.insert(day);
            is_latest
                || is_daily
                || (!self.within.is_zero() && age <= self.within)
                || !snapshot.names.is_empty()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::catalog::NewSnapshot;

    /// The snapshots are given newest first, by the minute at which they were made.
    fn kept(retention: Retention, minutes: &[u64]) -> Vec<u64> {
        let snapshot = |minute: &u64| SnapshotRecord {
            number: *minute,
            created_at: UNIX_EPOCH + Duration::from_secs(minute * 60),
            names: Vec::from_iter((*minute == 1).then(|| "first".into())),
            content: NewSnapshot::blank(match minute {
                9999 => Origin::Rescue,
                9000..9999 => Origin::Autosave,
                _ => Origin::Turn,
            }),
        };
        let (kept, _) = retention.split(minutes.iter().map(snapshot).collect());
        kept.iter().map(|snapshot| snapshot.number).collect()
    }

    #[test]
    fn each_rule_keeps_its_own_and_a_side_snapshot_pushes_out_none() {
        let history = [9999, 7300, 7290, 7240, 7239, 7201, 4400, 4390, 1500, 1450, 20, 1];
        let by_count = Retention { latest: 2, within: Duration::ZERO, days: 0 };
        assert_eq!(kept(by_count, &history), [9999, 7300, 7290, 1]);
        let by_age = Retention { within: Duration::from_secs(3600), ..by_count };
        assert_eq!(kept(by_age, &history), [9999, 7300, 7290, 7240, 1]);
        let by_day = Retention { days: 3, ..by_count };
        assert_eq!(kept(by_day, &history), [9999, 7300, 7290, 4400, 1500, 1]);
        assert_eq!(kept(Retention::EVERYTHING, &history), history);
    }

    #[test]
    fn an_autosave_is_kept_while_it_is_the_head_and_pushes_out_none() {
        let turns = [7300, 7290, 7240, 7239, 4400, 1500, 20];
        let history = [&[9999, 9002, 9001], &turns[..]].concat();
        for (latest, within, days) in [(1, 0, 0), (1, 3600, 0), (1, 0, 3)] {
            let retention = Retention { latest, within: Duration::from_secs(within), days };
            let expected = [vec![9999, 9002], kept(retention, &turns)].concat();
            assert_eq!(kept(retention, &history), expected);
        }
    }
}

//! The kernel counts inotify's instances and watches for each user, across the whole host. So each
//! sandbox has them counted under a user of its own, or a hundred sandboxes would use up root's.

use std::{fs, io};

use super::sys::Inotify;
use crate::protocol::Setup;

/// Above the ids of real users, and of the ranges that are delegated to them.
const FIRST_SPARE_UID: u64 = 0x7000_0000;
const SPARE_UIDS: u64 = 0x0f00_0000;

pub fn new_inotify(setup: &Setup) -> io::Result<Inotify> {
    let map = fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    Inotify::new(own_uid(&setup.token, &map))
}

/// `map` has the ranges of ids that the sandbox has, which are few in a rootless one.
fn own_uid(token: &str, map: &str) -> u32 {
    let range = |line: &str| {
        let mut numbers = line.split_whitespace().map(str::parse::<u64>);
        Some((numbers.next()?.ok()?, numbers.nth(1)?.ok()?))
    };
    let (first, count) = match map.lines().filter_map(range).max_by_key(|(_, count)| *count) {
        Some((first, count)) if first + count < FIRST_SPARE_UID + SPARE_UIDS => (first, count),
        _ => (FIRST_SPARE_UID, SPARE_UIDS),
    };
    (first + u64::from_str_radix(token, 16).unwrap_or(0) % count.max(1)) as u32
}

#[cfg(test)]
mod tests {
    use super::own_uid;

    #[test]
    fn a_sandboxs_own_user_is_one_that_it_has() {
        assert_eq!(own_uid("1f", "0 0 4294967295"), 0x7000_001f);
        assert_eq!(own_uid("1000f", "0 1000 1\n1 100000 65536"), 16);
    }
}

//! Describes the sandbox's processes for an operator.

use std::collections::HashMap;
use std::fs;

use super::peek::peek;
use super::table::{self, Process};
use crate::program::borrowed;
use crate::program::fault::Result;
use crate::protocol::ProcessRow;

/// With these, the reply fits in one frame.
const MAX_ROWS: usize = 1024;
const MAX_COMMAND: usize = 600;

const MILLIS_PER_TICK: u64 = 10;

/// `supervisors` has that of each background process, with its name.
pub fn rows(supervisors: Vec<(i32, String)>) -> Result<Vec<ProcessRow>> {
    let (all, mut names) = (table::processes()?, HashMap::new());
    for (supervisor, name) in &supervisors {
        let family = table::families(&all, |process| process.pid == *supervisor);
        names.extend(family.into_iter().map(|pid| (pid, name)));
    }
    let uptime = head("/proc/uptime").split(' ').next().and_then(|it| it.parse::<f64>().ok());
    let uptime_ms = (uptime.unwrap_or_default() * 1000.0) as u64;
    let rows = all.iter().filter_map(|process| {
        row(process, uptime_ms)
            .map(|row| ProcessRow { name: names.get(&process.pid).copied().cloned(), ..row })
    });
    Ok(rows.take(MAX_ROWS).collect())
}

fn head(path: &str) -> String {
    peek(path, 4096)
}

/// `None` for one of the guest's own, or one that has gone.
fn row(&Process { pid, parent, .. }: &Process, uptime_ms: u64) -> Option<ProcessRow> {
    let read = |name: &str| head(&format!("/proc/{pid}/{name}"));
    let (arguments, stat, status) = (read("cmdline"), read("stat"), read("status"));
    let words = Vec::from_iter(arguments.split_terminator('\0'));
    if words.first().is_some_and(|program| borrowed::own_program() == *program) {
        return None;
    }
    // Shell text is in a file that its supervisor keeps open.
    let script =
        words.get(1).and_then(|word| word.strip_prefix("/proc/self/fd/")?.parse::<u8>().ok());
    let script = script.and_then(|fd| {
        let path = format!("/proc/{parent}/fd/{fd}");
        fs::read_link(&path).ok().filter(|to| to.to_string_lossy().contains("memfd:"))?;
        Some(head(&path).replacen(&format!("exec {fd}<&-; "), "", 1))
    });
    let mut command = script.unwrap_or_else(|| words.join(" "));
    command.truncate(command.floor_char_boundary(MAX_COMMAND));

    let fields = Vec::from_iter(stat.rsplit_once(')')?.1.split_whitespace());
    let millis = |index: usize| Some(fields.get(index)?.parse::<u64>().ok()? * MILLIS_PER_TICK);
    let number = |key| {
        status
            .lines()
            .find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse::<u64>().ok())
    };
    Some(ProcessRow {
        pid: pid as u32,
        parent: parent as u32,
        uid: number("Uid:")? as u32,
        state: fields.first()?.to_string(),
        elapsed_ms: uptime_ms.saturating_sub(millis(19)?),
        cpu_ms: millis(11)? + millis(12)?,
        memory_bytes: number("VmRSS:").unwrap_or(0) * 1024,
        command,
        name: None,
    })
}

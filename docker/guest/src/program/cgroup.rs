//! Reads the sandbox's own cgroup, under version 1 or 2.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use crate::protocol::{Confinement, Used};

/// The cgroup's folder for each controller.
struct Cgroup {
    memory: PathBuf,
    pids: PathBuf,
    cpu: PathBuf,
    cpu_time: PathBuf,
}

static OWN: LazyLock<Cgroup> = LazyLock::new(|| {
    let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    Cgroup::find(Path::new("/sys/fs/cgroup"), &membership)
});

/// How many processes the kernel has killed here for memory.
pub fn oom_kills() -> u64 {
    OWN.oom_kills()
}

/// How many processes and threads there are, if the kernel counts them.
pub fn process_count() -> Option<u64> {
    read(&OWN.pids, &["pids.current"]).trim().parse().ok()
}

/// All but the disk.
pub fn used() -> Used {
    let cpus = std::thread::available_parallelism().map_or(1, |count| count.get() as u32);
    Used { cpus, ..OWN.used() }
}

pub fn confinement() -> Confinement {
    // The first line has only the headings.
    let routes = fs::read_to_string("/proc/net/route").unwrap_or_default();
    let mut interfaces = routes.lines().skip(1).filter_map(|line| line.split_whitespace().next());
    let limits = OWN.limits();
    let pids = limits.pids.into_iter().chain(super::pod::process_limit()).min();
    Confinement { has_network: interfaces.any(|name| name != "lo"), pids, ..limits }
}

/// The first of the files that exists.
fn read(folder: &Path, files: &[&str]) -> String {
    files.iter().find_map(|file| fs::read_to_string(folder.join(file)).ok()).unwrap_or_default()
}

/// The number that follows one of the `keys` on a line of those files, or 0.
fn counter(folder: &Path, files: &[&str], keys: &[&str]) -> u64 {
    let number = |line: &str| keys.iter().find_map(|key| line.strip_prefix(key)?.parse().ok());
    read(folder, files).lines().find_map(number).unwrap_or(0)
}

impl Cgroup {
    /// `membership` has a line of `ID:CONTROLLERS:PATH` for each hierarchy. Version 2's names no
    /// controller, and has all those that no other line names.
    fn find(mount: &Path, membership: &str) -> Self {
        let path_of = |controller: &str| {
            let mut lines =
                membership.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
            let found = lines.find(|(names, _)| names.split(',').any(|name| name == controller));
            Some((mount.join(controller), found?.1))
        };
        let folder = |controller| {
            let (top, path) =
                path_of(controller).or_else(|| path_of("")).unwrap_or((mount.into(), ""));
            // What is mounted may be the whole hierarchy, the cgroup itself, or any folder between.
            let parts: Vec<&str> =
                path.split('/').filter(|part| !matches!(*part, "" | "..")).collect();
            let mut candidates = (0..parts.len()).map(|first| top.join(parts[first..].join("/")));
            candidates.find(|folder| folder.is_dir()).unwrap_or(top)
        };
        Self {
            memory: folder("memory"),
            pids: folder("pids"),
            cpu: folder("cpu"),
            cpu_time: folder("cpuacct"),
        }
    }

    fn oom_kills(&self) -> u64 {
        counter(&self.memory, &["memory.events", "memory.oom_control"], &["oom_kill "])
    }

    fn used(&self) -> Used {
        let nanos = counter(&self.cpu_time, &["cpuacct.usage"], &[""]);
        Used {
            cpu_ms: nanos / 1_000_000 + counter(&self.cpu, &["cpu.stat"], &["usage_usec "]) / 1000,
            memory: counter(&self.memory, &["memory.current", "memory.usage_in_bytes"], &[""]),
            cache: counter(&self.memory, &["memory.stat"], &["file ", "cache "]),
            ..Used::default()
        }
    }

    /// No limit is written `max` or `-1`, neither of which parses.
    fn limits(&self) -> Confinement {
        let number = |text: &str| text.trim().parse::<u64>().ok();
        // Version 2 has the quota and the period in one file.
        let cpu = read(&self.cpu, &["cpu.max", "cpu.cfs_quota_us"])
            + &read(&self.cpu, &["cpu.cfs_period_us"]);
        let mut cpu = cpu.split_whitespace().map(number);
        let share = cpu.next().flatten().zip(cpu.next().flatten());
        Confinement {
            memory: number(&read(&self.memory, &["memory.max", "memory.limit_in_bytes"])),
            pids: number(&read(&self.pids, &["pids.max"])),
            millicpus: share
                .and_then(|(quota, period)| quota.saturating_mul(1000).checked_div(period)),
            has_network: false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As Documentation/admin-guide/cgroup-v2.rst gives them.
    const VERSION_2: [(&str, &str); 4] = [
        ("memory.max", "268435456\n"),
        ("memory.events", "low 0\nhigh 0\nmax 41\noom 5\noom_kill 3\noom_group_kill 1\n"),
        ("pids.max", "64\n"),
        ("cpu.max", "150000 100000\n"),
    ];

    const VERSION_1: [(&str, &str); 5] = [
        ("memory.limit_in_bytes", "268435456\n"),
        ("memory.oom_control", "oom_kill_disable 0\nunder_oom 0\noom_kill 3\n"),
        ("pids.max", "64\n"),
        ("cpu.cfs_quota_us", "150000\n"),
        ("cpu.cfs_period_us", "100000\n"),
    ];

    /// `folder` is where the files are, with `*` for each one's controller.
    fn seen(membership: &str, folder: &str, files: &[(&str, &str)]) -> ([Option<u64>; 3], u64) {
        let name =
            format!("holdover-cgroup-{}-{:?}", std::process::id(), std::thread::current().id());
        let mount = std::env::temp_dir().join(name);
        for (name, content) in files {
            let folder = mount.join(folder.replace('*', name.split('.').next().unwrap()));
            fs::create_dir_all(&folder)
                .and_then(|()| fs::write(folder.join(name), content))
                .unwrap();
        }
        let cgroup = Cgroup::find(&mount, membership);
        let (limits, kills) = (cgroup.limits(), cgroup.oom_kills());
        fs::remove_dir_all(mount).unwrap();
        ([limits.memory, limits.pids, limits.millicpus], kills)
    }

    #[test]
    fn limits_and_kills_are_found_in_every_layout() {
        let hybrid =
            "8:pids:/docker/a\n4:memory:/docker/a\n2:cpu,cpuacct:/docker/a\n0::/docker/a\n";
        for (membership, folder, files) in [
            ("0::/\n", "", &VERSION_2[..]),
            ("0::/system.slice/docker-a.scope\n", "system.slice/docker-a.scope", &VERSION_2),
            ("0::/system.slice/docker-a.scope\n", "", &VERSION_2),
            (
                "0::/user.slice/libpod-a:b.scope/container\n",
                "libpod-a:b.scope/container",
                &VERSION_2,
            ),
            (hybrid, "*", &VERSION_1),
            (hybrid, "*/docker/a", &VERSION_1),
        ] {
            let expected = ([Some(256 << 20), Some(64), Some(1500)], 3);
            assert_eq!(seen(membership, folder, files), expected, "{membership} in {folder:?}");
        }
    }

    #[test]
    fn no_limit_and_no_controller_read_as_none() {
        let unlimited =
            [("memory.max", "max\n"), ("pids.max", "max\n"), ("cpu.max", "max 100000\n")];
        let no_quota = [("cpu.cfs_quota_us", "-1\n"), ("cpu.cfs_period_us", "100000\n")];
        assert_eq!(seen("0::/\n", "", &unlimited), ([None; 3], 0));
        assert_eq!(seen("1:cpu:/\n", "*", &no_quota), ([None; 3], 0));
        assert_eq!(seen("", "", &[("cgroup.procs", "1\n")]), ([None; 3], 0));
    }
}

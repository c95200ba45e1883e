//! Measures Holdover beside Docker's own API, in one run. docs/performance.md has the method.
//!
//! `cargo bench` runs every group, and `cargo bench -- turns pool` only those named.
//! `scripts/test-cluster cargo bench -- cluster` runs the one that needs PostgreSQL and S3.
//! `cargo bench -- features` times every feature through every interface.
//! `cargo bench -- --workspace-tar FILE` writes workspace M instead.

mod baseline;
mod cluster;
mod features;
mod latency;
mod network;
#[path = "../../tests/integration/outside/origin.rs"]
#[allow(dead_code, reason = "the tests use the rest")]
mod origin;
mod scale;
mod size;
#[path = "../../tests/integration/support/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
mod support;
#[path = "../../tests/integration/outside/tls.rs"]
#[allow(dead_code, reason = "the tests use the rest")]
mod tls;
mod workspace;

use std::time::{Duration, Instant};

#[tokio::main]
async fn main() {
    let args: Vec<String> = std::env::args().skip(1).filter(|arg| arg != "--bench").collect();
    if let [flag, path] = &args[..]
        && flag == "--workspace-tar"
    {
        return workspace::write_tar(std::fs::File::create(path).unwrap(), 1);
    }
    let wanted = |group: &str| args.is_empty() || args.iter().any(|arg| arg == group);
    println!(
        "| Measure | Holdover | Beside it | Ratio | Target | Met |\n| --- | --- | --- | --- | --- | --- |"
    );
    macro_rules! groups {
        ($($module:ident::$group:ident),*) => {$(
            if wanted(stringify!($group)) {
                $module::$group().await;
            }
        )*};
    }
    groups!(
        latency::exec,
        latency::turns,
        latency::pool,
        latency::coverage,
        latency::audit,
        network::tunnel,
        network::credentials,
        scale::large_file,
        scale::many_files,
        scale::many_sandboxes,
        size::size,
        size::seeds
    );
    if args.iter().any(|arg| arg == "features") {
        features::features().await;
    }
    if args.iter().any(|arg| arg == "cluster") {
        cluster::cluster().await;
    }
}

async fn time<T>(work: impl Future<Output = T>) -> Duration {
    let started = Instant::now();
    work.await;
    started.elapsed()
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}

/// The median of `count` runs, after one that is not counted.
async fn typical<T>(count: usize, mut work: impl AsyncFnMut() -> T) -> Duration {
    work().await;
    let mut times = Vec::new();
    for _ in 0..count {
        times.push(time(work()).await);
    }
    median(times)
}

fn millis(time: Duration) -> String {
    let millis = time.as_secs_f64() * 1000.0;
    format!("{millis:.*} ms", if millis < 10.0 { 2 } else { usize::from(millis < 100.0) })
}

fn verdict(met: bool) -> &'static str {
    if met { "yes" } else { "NO" }
}

fn report_faster(measure: &str, ours: Duration, (other, theirs): (&str, Duration), target: f64) {
    let ratio = theirs.div_duration_f64(ours);
    println!(
        "| {measure} | {} | {other}: {} | {ratio:.1}× faster | {target}× | {} |",
        millis(ours),
        millis(theirs),
        verdict(ratio >= target)
    );
}

fn report_within(measure: &str, ours: Duration, (other, theirs): (&str, Duration), target: f64) {
    let ratio = ours.div_duration_f64(theirs);
    println!(
        "| {measure} | {} | {other}: {} | {ratio:.2}× | at most {target}× | {} |",
        millis(ours),
        millis(theirs),
        verdict(ratio <= target)
    );
}

fn report(measure: &str, ours: Duration, (other, theirs): (&str, Duration)) {
    println!(
        "| {measure} | {} | {other}: {} | {:.2}× | | |",
        millis(ours),
        millis(theirs),
        ours.div_duration_f64(theirs)
    );
}

fn report_size(measure: &str, bytes: u64, limit: u64) {
    println!(
        "| {measure} | {} | | | at most {} | {} |",
        bytesize::ByteSize(bytes),
        bytesize::ByteSize(limit),
        verdict(bytes <= limit)
    );
}

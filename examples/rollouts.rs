//! An evaluation. It prepares one repository, runs 16 rollouts on forks of it, and prints each one's
//! verdict and patch.
//!
//! ```sh
//! cargo run --example rollouts
//! ```

use futures_util::{StreamExt, stream};
use holdover::{Command, Holdover, Scope, Settings};

const ROLLOUTS: u32 = 16;
const AT_ONCE: usize = 4;

/// Stands in for a clone and an install. The answer should be 7.
const PREPARE: &str = r#"
mkdir repo && cd repo
printf '#!/bin/sh\necho 0\n' > answer.sh
if command -v git; then git init -q && git add .; fi
"#;

/// Stands in for a model with tools, which leaves some litter too.
const AGENT: &str = r#"sed -i "s/echo 0/echo $GUESS/" answer.sh && date > agent.log"#;

const CHECK: &str = r#"test "$(sh answer.sh)" = 7"#;

async fn rollout(
    holdover: &Holdover,
    base: &Scope,
    prepared: u64,
    guess: u32,
) -> holdover::Result<String> {
    let scope = Scope::new(format!("{base}/{guess}"));
    let start = holdover.fork(base, prepared, scope.name()).await?.number;
    let report = async {
        let lease = holdover.acquire(scope.clone()).env("GUESS", guess.to_string()).await?;
        lease.exec(Command::shell(AGENT).cwd("repo")).await?;
        let end = lease.checkpoint().await?.snapshot;
        // The check is no part of the agent's work, so whatever it changes is thrown away.
        let passed = lease.exec(Command::shell(CHECK).cwd("repo")).await?.status.success();
        lease.discard().await?;

        let diff = holdover.diff(&scope, Some(start.into()), end).folder("repo").exclude("*.log");
        let verdict = if passed { "passed" } else { "failed" };
        Ok(format!(
            "# rollout {guess} {verdict}\n{}",
            String::from_utf8_lossy(&diff.patch().await?)
        ))
    };
    let report = report.await;
    holdover.delete(&scope).await.and(report)
}

async fn evaluate(holdover: &Holdover, base: &Scope) -> Result<(), Box<dyn std::error::Error>> {
    let lease = holdover.acquire(base.clone()).await?;
    let output = lease.exec(PREPARE).await?;
    if !output.status.success() {
        return Err(output.stderr_text().into());
    }
    let prepared = lease.release().await?.snapshot;
    let rollouts = stream::iter(1..=ROLLOUTS).map(|guess| rollout(holdover, base, prepared, guess));
    let reports: Vec<_> = rollouts.buffered(AT_ONCE).collect().await;
    Ok(reports.into_iter().try_for_each(|report| report.map(|report| print!("{report}")))?)
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let holdover = Holdover::start(Settings::load()?).await?;
    let base = Scope::new(format!("evaluation:{}", uuid::Uuid::new_v4()));
    let evaluated = evaluate(&holdover, &base).await;
    let deleted = holdover.delete(&base).await;
    holdover.close().await?;
    evaluated.and(Ok(deleted?))
}

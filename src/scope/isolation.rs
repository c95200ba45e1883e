//! Checks that a new sandbox is confined as its template asks.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::Core;
use crate::engine::Limit;
use crate::guest::Link;
use crate::model::{Error, Image, Result};
use crate::settings::{Network, Template};

const ADVICE: &str = "a rootless engine needs cgroup v2, with the memory, pids and cpu controllers delegated to its user";

/// Fails if the sandbox has a network or processor time that its template denies it. For the limits
/// that every sandbox has by default, it only logs once, and gives, a warning.
pub async fn check(
    core: &Arc<Core>,
    link: &Arc<Link>,
    template: &Template,
    image: &Image,
) -> Result<Option<String>> {
    let seen = link.connection().await?.identity.confinement;
    if seen.has_network
        && template.network != Network::Open
        && !core.engine.enforces(Limit::Network, template, image).await?
    {
        return Err(Error::IsolationUnavailable("the container has a network, and should have none; check the engine's and the runtime's settings".into()));
    }
    let shows = |seen: Option<u64>, wanted: u64| seen.is_some_and(|limit| limit <= wanted);
    let (mut missing, mut failure) = (Vec::new(), None);
    for (limit, key, is_shown) in [
        (Limit::Memory, "`memory`", shows(seen.memory, template.memory)),
        (Limit::Processes, "`pids`", shows(seen.pids, template.pids.into())),
    ] {
        // A runtime with a kernel of its own is limited from outside, where its cgroups do not show it.
        if !is_shown {
            let (engine, template, image) = (core.engine.clone(), template.clone(), image.clone());
            match core
                .io
                .run_to_end(async move { engine.enforces(limit, &template, &image).await })
                .await
            {
                Ok(is_enforced) => missing.extend((!is_enforced).then_some(key)),
                Err(error) => {
                    failure = Some(format!("trying whether it enforces {key} failed: {error}"))
                }
            }
        }
    }
    let doubt = match failure {
        _ if !missing.is_empty() => {
            format!("it does not enforce {}; {ADVICE}", missing.join(" or "))
        }
        Some(failure) => failure,
        None => return Ok(None),
    };
    // An engine that applies cgroups at all refuses a share that it cannot give.
    if template.cpus.is_some_and(|cpus| !shows(seen.millicpus, (cpus * 1000.0).ceil() as u64)) {
        let cause = if missing.is_empty() { &doubt } else { ADVICE };
        return Err(Error::IsolationUnavailable(format!("`cpus` does not hold; {cause}")));
    }
    let warning = format!("on this engine, one sandbox may starve the machine: {doubt}");
    if !core.lacks_limits.swap(true, SeqCst) {
        tracing::warn!("{warning}");
    }
    Ok(Some(warning))
}

//! Checks what Holdover depends on, and tries a sandbox from its start to its restore.

use std::collections::HashSet;
use std::time::Duration;

use actix_web::web;
use holdover_actors::Scope;

use super::{HealthCheck, ok};
use crate::api::{Holdover, Lease};
use crate::model::{Error, Result};
use crate::scope::isolation;
use crate::server::rest::wire::{Check, Diagnosis};
use crate::server::sessions::{Answer, Request};
use crate::settings::Network;
use crate::support::runtime::random_id;

/// Has the scopes that are tried, so that no user sees them.
const TENANT: &str = "holdover doctor";

/// A scope of that tenant that has gone unused this long is from a trial that was cut short.
const ABANDONED: Duration = Duration::from_secs(60 * 60);

/// In the workspace, and outside it.
const FILES: [&str; 2] = ["holdover-doctor", "/tmp/holdover-doctor"];

fn check(name: &str, outcome: Result<String>) -> Check {
    Check {
        name: name.into(),
        ok: outcome.is_ok(),
        detail: outcome.unwrap_or_else(|error| error.to_string()),
    }
}

fn answer(checks: Vec<Check>) -> Answer {
    ok(Diagnosis { version: env!("CARGO_PKG_VERSION").into(), checks })
}

pub async fn doctor(request: Request, probe: web::Data<HealthCheck>) -> Answer {
    request.require_operator()?;
    answer(dependencies(request.holdover(), &probe).await)
}

pub async fn try_sandboxes(request: Request, probe: web::Data<HealthCheck>) -> Answer {
    request.require_operator()?;
    let holdover = request.holdover().clone();
    let mut checks = dependencies(&holdover, &probe).await;
    if checks.iter().all(|check| check.ok) {
        // To its end, so that a caller who goes away leaves no scope.
        checks.extend(request.holdover().io().run_to_end(try_templates(holdover)).await?);
    }
    answer(checks)
}

async fn dependencies(holdover: &Holdover, probe: &HealthCheck) -> Vec<Check> {
    let health = probe.run(holdover).await;
    let engine = health.engine.map(|engine| {
        format!(
            "{} {} at {}, on {}",
            engine.name, engine.version, engine.host, engine.storage_driver
        )
    });
    let mut checks = vec![
        check("engine", engine),
        check("store", health.store.map(|()| "takes writes".into())),
        check("catalog", health.catalog.map(|()| "takes writes".into())),
    ];
    // If the catalog does not answer, its own check has said so.
    for difference in holdover.disagreements().await.unwrap_or_default() {
        checks.push(check("templates", Err(Error::Settings(difference.into()))));
    }
    checks
}

/// Tries the default template, and the first of each that asks something else of the engine.
async fn try_templates(holdover: Holdover) -> Result<Vec<Check>> {
    for left in holdover.scopes(TENANT, "", 100).await? {
        if left.used_at.is_some_and(|time| time.elapsed().is_ok_and(|age| age > ABANDONED)) {
            holdover.delete(&left.scope).await?;
        }
    }
    let (engine, settings) = (&holdover.instance.core.engine, holdover.current_settings());
    engine.forget_trials().await?;
    let (default_runtime, mut tried, mut checks) =
        (engine.info().await?.runtime, HashSet::new(), Vec::new());
    for (name, template) in settings.all_templates() {
        let runtime = template.runtime.as_ref().unwrap_or(&default_runtime);
        if tried.insert((runtime, template.network == Network::Open, template.cpus.is_some())) {
            checks.push(check("runtime", Ok(format!("{runtime}, for the template {name:?}"))));
            let scope = Scope::new(random_id()).in_tenant(TENANT);
            Trial { holdover: &holdover, scope: &scope, template: name, checks: &mut checks }
                .run()
                .await;
            match holdover.delete(&scope).await {
                Ok(()) | Err(Error::ScopeNotFound(_)) => {}
                Err(error) => checks.push(check("delete", Err(error))),
            }
        }
    }
    Ok(checks)
}

struct Trial<'a> {
    holdover: &'a Holdover,
    scope: &'a Scope,
    template: &'a str,
    checks: &'a mut Vec<Check>,
}

impl Trial<'_> {
    /// Ends at the first step that fails, unless that is only the limits.
    async fn run(&mut self) -> Option<()> {
        let (holdover, scope) = (self.holdover, self.scope);
        let lease = self.start().await;
        let lease = self.note("turn", "a sandbox starts and runs a command", lease)?;
        let limits = limits(holdover, &lease).await;
        self.note("limits", "memory and processes are limited", limits);
        let files = self.note("files", "file calls work", write_files(&lease).await)?;
        self.note("save", "the files are saved", lease.checkpoint().await)?;

        let restart = async {
            let container = &lease.client.link().name;
            holdover.instance.core.engine.stop(container).await?;
            match lease.release().await {
                Ok(_) | Err(Error::SandboxLost { .. }) => self.find_again(&files).await,
                Err(error) => Err(error),
            }
        };
        let restarted = restart.await;
        self.note("restart", "they outlive a container that is killed", restarted)?;
        let restore = async { holdover.stop(scope).await.and(self.find_again(&files).await) };
        let restored = restore.await;
        self.note("restore", "a new container gets them", restored)
    }

    fn note<T>(&mut self, name: &str, success: &str, outcome: Result<T>) -> Option<T> {
        self.checks
            .push(check(name, outcome.as_ref().map(|_| success.into()).map_err(Error::clone)));
        outcome.ok()
    }

    async fn start(&self) -> Result<Lease> {
        let lease = self.holdover.acquire(self.scope.clone()).template(self.template).await?;
        let output = lease.exec("true").await?;
        let failure =
            || Error::Setup(format!("its shell does not run: {}", output.stderr_text().trim()));
        output.status.success().then_some(lease).ok_or_else(failure)
    }

    async fn find_again(&self, files: &[&str]) -> Result<()> {
        let lease = self.holdover.acquire(self.scope.clone()).await?;
        require_files(&lease, files).await?;
        lease.release().await.map(drop)
    }
}

async fn limits(holdover: &Holdover, lease: &Lease) -> Result<()> {
    let (core, template) = (&holdover.instance.core, &lease.lease.terms);
    let image = core.engine.template_image(template, &|_| {}).await?;
    let warning = isolation::check(core, lease.client.link(), template, &image).await?;
    warning.map_or(Ok(()), |warning| Err(Error::EngineUnavailable(warning.into())))
}

/// Gives those that the template saves, and that its user may write.
async fn write_files(lease: &Lease) -> Result<Vec<&'static str>> {
    let [inside, outside] = FILES;
    lease.write(inside, lease.scope().name()).await?;
    let count = if lease.write(outside, lease.scope().name()).await.is_ok() { 2 } else { 1 };
    require_files(lease, &FILES[..count]).await.map(|()| FILES[..count].to_vec())
}

async fn require_files(lease: &Lease, files: &[&str]) -> Result<()> {
    for file in files {
        if lease.read(file).await? != lease.scope().name().as_bytes() {
            return Err(Error::Guest(format!("{file} does not have what was written to it")));
        }
    }
    Ok(())
}

//! Remembers a scope's services, and starts them again in a new or restarted container.

use std::collections::BTreeMap;
use std::sync::Arc;

use holdover_guest::protocol::{
    Command, Launch, ProcessRequest, ProcessState, Program, TerminalSize,
};
use serde::{Deserialize, Serialize};

use super::claim::Claim;
use crate::guest::{Client, Link};
use crate::model::{Error, EventKind, Result};

/// A service's definition, as the catalog stores it.
#[derive(Clone, Serialize, Deserialize)]
struct Service {
    shell: Option<Vec<u8>>,
    /// What runs `shell`, if not the template's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    interpreter: Option<String>,
    argv: Vec<Vec<u8>>,
    cwd: Vec<u8>,
    env: Vec<(String, String)>,
    user: Option<String>,
    /// Its columns and rows.
    terminal: Option<(u16, u16)>,
}

impl From<Launch> for Service {
    fn from(Launch { command: Command { program, cwd, env, user }, terminal, .. }: Launch) -> Self {
        let (shell, interpreter, argv) = match program {
            Program::Shell { text, shell } => (Some(text), shell, Vec::new()),
            Program::Argv { argv } => (None, None, argv),
        };
        Self {
            shell,
            interpreter,
            argv,
            cwd,
            env,
            user,
            terminal: terminal.map(|size| (size.columns, size.rows)),
        }
    }
}

impl From<Service> for Launch {
    fn from(Service { shell, interpreter, argv, cwd, env, user, terminal }: Service) -> Self {
        let program = shell
            .map_or(Program::Argv { argv }, |text| Program::Shell { text, shell: interpreter });
        let terminal = terminal.map(|(columns, rows)| TerminalSize { columns, rows });
        Self { command: Command { program, cwd, env, user }, stdin: true, terminal, child: None }
    }
}

#[derive(Default)]
pub struct Services {
    recorded: BTreeMap<String, Service>,
    /// What each service that the lease has changed since its start, or its last checkpoint, was then.
    before: BTreeMap<String, Option<Service>>,
    /// Whether the last stop ended them too.
    pub were_ended: bool,
}

impl Services {
    pub async fn load(claim: &Claim) -> Result<Self> {
        let recorded = claim.core.catalog.services(claim.scope_id()?).await?.into_iter().collect();
        Ok(Self { recorded, ..Self::default() })
    }

    pub fn is_empty(&self) -> bool {
        self.recorded.is_empty()
    }

    fn has(&self, name: &str) -> bool {
        self.recorded.contains_key(name)
    }

    /// Records a service, or with `None` forgets it.
    pub async fn set(&mut self, claim: &Claim, name: &str, launch: Option<Launch>) -> Result<()> {
        if launch.is_some() || self.has(name) {
            self.before.entry(name.to_owned()).or_insert_with(|| self.recorded.get(name).cloned());
            self.record(claim, name, launch.map(Service::from)).await?;
        }
        Ok(())
    }

    async fn record(&mut self, claim: &Claim, name: &str, service: Option<Service>) -> Result<()> {
        claim.core.catalog.set_service(claim.fence()?, name, service.as_ref()).await?;
        self.recorded.remove(name);
        self.recorded.extend(service.map(|service| (name.to_owned(), service)));
        Ok(())
    }

    /// From now on, a discard leaves the changes so far alone.
    pub fn keep_changes(&mut self) {
        self.before.clear();
    }

    /// Undoes the lease's changes.
    pub async fn revert(&mut self, claim: &Claim) -> Result<()> {
        for (name, service) in std::mem::take(&mut self.before) {
            self.record(claim, &name, service).await?;
        }
        Ok(())
    }

    /// Starts each service that the guest does not know of, or has suspended. From then on the guest
    /// restarts it, and reports its failures.
    pub async fn start(&self, claim: &Claim, link: Arc<Link>) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        let client = Client::new(link);
        let mut supervised = client.processes(ProcessRequest::List).await?;
        supervised.retain(|process| process.state != ProcessState::Suspended);
        for (name, service) in &self.recorded {
            if supervised.iter().any(|process| process.name == *name) {
                continue;
            }
            client.link().note_services_restarted();
            let resume =
                ProcessRequest::Resume { name: name.clone(), launch: service.clone().into() };
            match client.processes(resume).await {
                // Another service may have used up the processes, which must not lock the owner out.
                Err(error @ Error::Exhausted(_)) => claim
                    .core
                    .report(&claim.scope, EventKind::ServiceFailed { name: name.clone(), error }),
                started => drop(started?),
            }
        }
        Ok(())
    }
}

//! Remembers a scope's services, and starts them again in a new or restarted container.

use holdover_guest::protocol::{Command, Launch, ProcessRequest, Program, TerminalSize};
use serde::{Deserialize, Serialize};

use super::Owner;
use crate::sandbox::Port;
use crate::{Error, Result};

/// A service's definition, as the catalog stores it.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Service {
    shell: Option<Vec<u8>>,
    argv: Vec<Vec<u8>>,
    cwd: Vec<u8>,
    env: Vec<(String, String)>,
    user: Option<String>,
    /// Its columns and rows.
    terminal: Option<(u16, u16)>,
}

impl From<Launch> for Service {
    fn from(Launch { command: Command { program, cwd, env, user }, terminal, .. }: Launch) -> Self {
        let (shell, argv) = match program {
            Program::Shell { text } => (Some(text), Vec::new()),
            Program::Argv { argv } => (None, argv),
        };
        Self {
            shell,
            argv,
            cwd,
            env,
            user,
            terminal: terminal.map(|size| (size.columns, size.rows)),
        }
    }
}

impl From<Service> for Launch {
    fn from(Service { shell, argv, cwd, env, user, terminal }: Service) -> Self {
        let program = shell.map_or(Program::Argv { argv }, |text| Program::Shell { text });
        let terminal = terminal.map(|(columns, rows)| TerminalSize { columns, rows });
        Self { command: Command { program, cwd, env, user }, stdin: true, terminal }
    }
}

impl Owner {
    /// Records a service, or with `None` forgets it.
    pub async fn set_service(&mut self, name: &str, launch: Option<Launch>) -> Result<()> {
        let service = launch.map(Service::from);
        if service.is_some() || self.held.services.contains_key(name) {
            self.core.catalog.set_service(&self.fence()?, name, service.as_ref()).await?;
            match service {
                Some(service) => self.held.services.insert(name.to_owned(), service),
                None => self.held.services.remove(name),
            };
        }
        Ok(())
    }

    /// Starts each service that the guest does not know of.
    pub(super) async fn start_services(&mut self) -> Result<()> {
        if self.held.services.is_empty() {
            return Ok(());
        }
        let port = Port::new(self.link()?);
        let known = port.processes(ProcessRequest::List).await?;
        for (name, service) in self
            .held
            .services
            .iter()
            .filter(|(name, _)| known.iter().all(|process| process.name != **name))
        {
            let launch = service.clone().into();
            port.link().note_services_restarted();
            match port
                .processes(ProcessRequest::Start { name: name.clone(), launch, service: true })
                .await
            {
                // Its folder or its user may be gone, which must not lock the scope's owner out.
                Err(
                    error @ (Error::File { .. } | Error::InvalidRequest(_) | Error::Exhausted(_)),
                ) => {
                    tracing::warn!(
                        service = name,
                        code = error.code(),
                        "a service could not be started again"
                    );
                    self.core.events.publish(
                        &self.scope,
                        crate::EventKind::ServiceFailed { name: name.clone(), error },
                    );
                }
                started => drop(started?),
            }
        }
        Ok(())
    }
}

//! Remembers a scope's services, and starts them again in a new or restarted container.

use holdover_guest::protocol::{Command, Launch, ProcessRequest, Program};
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
}

impl From<Command> for Service {
    fn from(Command { program, cwd, env, user }: Command) -> Self {
        match program {
            Program::Shell { text } => Self { shell: Some(text), argv: Vec::new(), cwd, env, user },
            Program::Argv { argv } => Self { shell: None, argv, cwd, env, user },
        }
    }
}

impl From<Service> for Command {
    fn from(Service { shell, argv, cwd, env, user }: Service) -> Self {
        Self {
            program: shell.map_or(Program::Argv { argv }, |text| Program::Shell { text }),
            cwd,
            env,
            user,
        }
    }
}

impl Owner {
    /// Records a service, or with `None` forgets it.
    pub async fn set_service(&mut self, name: &str, command: Option<Command>) -> Result<()> {
        let service = command.map(Service::from);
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
            let launch = Launch { command: service.clone().into(), stdin: true };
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

//! An engine whose containers are in memory, for the simulation and the fake. Its guests speak the
//! real protocol.
//!
//! A container has a tree of files, and scripts in the place of programs. It has no users, limits or
//! network. The conformance suite and the tests that also run on the fake keep it from drifting.

#[cfg(test)]
mod accidents;
mod call;
mod files;
mod guest;
mod machine;
mod processes;
mod script;
mod snapshots;
mod tree;
mod watch;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::{StreamExt, TryStreamExt};
use tokio_util::io::ReaderStream;

use super::{Blueprint, Borrowed, Engine, Leftover, Limit, Status, Stop, Tell};
use crate::guest::Streams;
use crate::model::{Cause, EngineInfo, Error, Image, ImageRef, Result};
use crate::settings::Template;
use crate::support::faults::{self, Boundary, Hook};
use crate::support::runtime::{random_id, within};
pub use machine::Machine;
pub use script::Run;

pub struct SimulatedEngine {
    pub machine: Arc<Machine>,
    /// The store whose containers it sees.
    pub label: String,
    pub timeout: Duration,
    pub faults: Hook,
}

impl SimulatedEngine {
    async fn ask<T>(&self, request: impl FnOnce(&Machine) -> Result<T>) -> Result<T> {
        let failure = |error| Error::EngineUnavailable(Cause::of(error));
        within(self.timeout, "asking the engine", async {
            faults::delay(&self.faults, Boundary::Engine).await;
            faults::apply(&self.faults, Boundary::Engine, async { request(&self.machine) }, failure)
                .await
        })
        .await
    }

    async fn image(&self, name: &str) -> Result<Image> {
        let reference = ImageRef {
            id: format!("id of {name}"),
            name: name.into(),
            digest: None,
            content: None,
        };
        self.ask(|_| {
            Ok(Image { reference, user: String::new(), env: Vec::new(), volumes: Vec::new() })
        })
        .await
    }
}

fn no_borrowing<T>() -> Result<T> {
    Err(Error::ContainerUnusable("the simulated engine has only its own containers".into()))
}

#[async_trait::async_trait]
impl Engine for SimulatedEngine {
    async fn info(&self) -> Result<EngineInfo> {
        let [host, name, version, storage_driver, runtime] = ["simulated"; 5].map(String::from);
        Ok(EngineInfo {
            id: self.machine.id.clone(),
            host,
            name,
            version,
            storage_driver,
            runtime,
            enforces_limits: false,
        })
    }

    async fn ping(&self) -> Result<()> {
        self.ask(|_| Ok(())).await
    }

    async fn template_image(&self, template: &Template, _: Tell<'_>) -> Result<Image> {
        self.image(template.image.as_deref().unwrap_or("default")).await
    }

    async fn exact_image(&self, reference: &ImageRef, _: &Template, _: Tell<'_>) -> Result<Image> {
        self.image(&reference.name).await
    }

    fn new_container_name(&self) -> String {
        format!("simulated-{}", &random_id()[26..])
    }

    async fn create(&self, blueprint: Blueprint<'_>) -> Result<()> {
        self.ask(|machine| machine.create(blueprint, &self.label)).await
    }

    async fn enforces(&self, _: Limit, _: &Template, _: &Image) -> Result<bool> {
        self.ask(|_| Ok(true)).await
    }

    async fn forget_trials(&self) -> Result<()> {
        Ok(())
    }

    async fn start(&self, name: &str) -> Result<()> {
        self.ask(|machine| machine.start(name)).await
    }

    async fn connect(&self, name: &str) -> Result<(Streams, Option<SystemTime>)> {
        self.ask(|machine| machine.status(name).require_running()).await?;
        let (ours, theirs) = tokio::io::duplex(1 << 16);
        tokio::spawn(guest::serve(
            self.machine.clone(),
            name.to_owned(),
            theirs,
            self.faults.clone(),
        ));
        let (output, input) = tokio::io::split(ours);
        let output =
            ReaderStream::new(output).map_err(|error| Error::ConnectionLost(Cause::of(error)));
        Ok((Streams { output: output.boxed(), input: Box::pin(input) }, None))
    }

    async fn status(&self, name: &str) -> Result<Status> {
        self.ask(|machine| Ok(machine.status(name))).await
    }

    async fn has_stayed_up(&self, name: &str) -> Result<bool> {
        self.ask(|machine| Ok(machine.has_stayed_up(name))).await
    }

    async fn stop(&self, name: &str) -> Result<()> {
        self.ask(|machine| machine.stop(name, Stop::Killed)).await
    }

    async fn park(&self, name: &str) -> Result<()> {
        let park = |machine: &Machine| {
            machine.stop(name, Stop::Flushed)?;
            let unfit = || Error::ContainerUnusable("it did not stop in good order".into());
            machine.status(name).is_parked().then_some(()).ok_or_else(unfit)
        };
        self.ask(park).await
    }

    async fn reinstall_guest(&self, name: &str) -> Result<()> {
        self.ask(|machine| machine.stop(name, Stop::Flushed)).await
    }

    async fn remove(&self, name: &str) -> Result<()> {
        self.ask(|machine| machine.remove(name)).await
    }

    async fn containers(&self) -> Result<Vec<(String, bool)>> {
        self.ask(|machine| Ok(machine.containers(&self.label))).await
    }

    async fn leftovers(&self) -> Result<Vec<Leftover>> {
        self.ask(|_| Ok(Vec::new())).await
    }

    async fn remove_leftover(&self, _: &Leftover) -> Result<()> {
        self.ping().await
    }

    async fn find_borrowed(&self, _: &str) -> Result<Borrowed> {
        no_borrowing()
    }

    async fn connect_borrowed(&self, _: &str) -> Result<Streams> {
        no_borrowing()
    }
}

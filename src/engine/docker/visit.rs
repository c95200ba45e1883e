//! Runs the guest in a container that is somebody else's.

use bollard::exec::{CreateExecOptions, StartExecResults};
use bollard::query_parameters::UploadToContainerOptions;
use futures_util::TryStreamExt;
use holdover_guest::protocol::{VANISH, VISIT};

use super::{Attachment, Engine, STORE_LABEL, guest_volume};
use crate::model::{Error, Result};
use crate::support::runtime::random_id;

/// A running container that the caller manages.
#[derive(Clone)]
pub struct Borrowed {
    pub id: String,
    pub name: String,
    pub user: String,
    pub env: Vec<(String, String)>,
}

fn unusable(name: &str, why: &str) -> Error {
    Error::ContainerUnusable(format!("the container {name:.100?} {why}"))
}

impl Engine {
    pub async fn find_borrowed(&self, name: &str) -> Result<Borrowed> {
        let missing = || unusable(name, "does not exist; `docker ps` lists the running ones");
        // It becomes part of a URL.
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte);
        if !name.starts_with(|first: char| first.is_ascii_alphanumeric())
            || name.len() > 240
            || !name.bytes().all(is_plain)
        {
            return Err(missing());
        }
        let inspect = self.docker().await?.inspect_container(name, None);
        let container = self
            .ask_unless(&[404], "inspecting the container", inspect)
            .await?
            .ok_or_else(missing)?;
        let (state, config) =
            (container.state.unwrap_or_default(), container.config.unwrap_or_default());
        if config.labels.is_some_and(|labels| labels.contains_key(STORE_LABEL)) {
            return Err(unusable(
                name,
                "is one of Holdover's sandboxes; acquire its scope instead",
            ));
        } else if state.running != Some(true)
            || state.paused == Some(true)
            || state.restarting == Some(true)
        {
            return Err(unusable(name, "is not running; start it first"));
        }
        let variable = |text: String| {
            text.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned()))
        };
        Ok(Borrowed {
            id: container.id.ok_or_else(missing)?,
            name: container.name.unwrap_or_default().trim_start_matches('/').to_owned(),
            user: config.user.unwrap_or_default(),
            env: config.env.into_iter().flatten().filter_map(variable).collect(),
        })
    }

    /// Copies the guest in and runs it. [`Self::remove_visitor`] must follow, whatever comes of it.
    pub async fn visit(&self, id: &str, visitor: &Visitor) -> Result<Attachment> {
        let archive = guest_volume::archive(&visitor.0, None)?;
        let options = UploadToContainerOptions { path: "/".into(), ..Default::default() };
        let upload = self.docker().await?.upload_to_container(
            id,
            Some(options),
            bollard::body_full(archive.into()),
        );
        match self.ask("copying the guest into the container", upload).await {
            Err(Error::Engine { cause, .. }) => Err(unusable(
                &id[..id.len().min(12)],
                &format!(
                    "cannot take Holdover's guest: {cause}; it needs a writable root filesystem"
                ),
            )),
            uploaded => uploaded,
        }?;
        self.exec_attached(id, [&visitor.path(), VISIT], "starting the guest in the container")
            .await
    }

    /// Removes the guest's file. A guest that runs goes on without it.
    pub async fn remove_visitor(&self, id: &str, visitor: &Visitor) -> Result<()> {
        let (docker, doing, path) =
            (self.docker().await?, "removing the guest's file", visitor.path());
        let options = CreateExecOptions {
            cmd: Some(vec![path.as_str(), VANISH]),
            user: Some("0"),
            attach_stdout: Some(true),
            ..Default::default()
        };
        let exec = self.ask(doing, docker.create_exec(id, options)).await?;
        if let StartExecResults::Attached { output, .. } =
            self.ask(doing, docker.start_exec(&exec.id, None)).await?
        {
            self.ask(doing, output.try_for_each(async |_| Ok(()))).await?;
        }
        Ok(())
    }
}

/// The name of one copy of the guest.
pub struct Visitor(String);

impl Visitor {
    pub fn new() -> Self {
        Self(format!(".holdover-guest-{}", random_id()))
    }

    fn path(&self) -> String {
        format!("/{}", self.0)
    }
}

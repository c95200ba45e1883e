//! Finds the server that a command is to use, or starts one for it.

use std::fs::{File, TryLockError};
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};

use holdover_actors::Scope;
use serde::{Deserialize, Serialize};
use tokio::task::JoinHandle;

use super::args::Global;
use super::{Client, Failure, Outcome, Signals, say};
use crate::api::Holdover;
use crate::model::Error;
use crate::server::rest::{Access, Api, Tokens};
use crate::settings::{Secret, Settings};
use crate::support::data_dir;
use crate::support::runtime::random_id;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Needs {
    /// The engine, and recovery of what earlier processes left.
    Sandboxes,
    /// The same, for many turns, so that a pool pays.
    ManySandboxes,
    /// Only what it asks for.
    Data,
    /// Another process's server, since one of its own would have nothing to show.
    RunningServer,
}

pub struct Connection {
    pub client: Client,
    pub server: Advertisement,
    /// The server, if it runs in this process.
    pub own: Option<(Api, JoinHandle<crate::model::Result<crate::model::CloseReport>>)>,
}

pub fn settings(global: &Global) -> Outcome<Settings> {
    let mut settings = match global.config.as_deref().filter(|path| !path.is_empty()) {
        Some(path) => Settings::load_from(path)?,
        None => Settings::load()?,
    };
    if let Some(folder) = &global.data_dir {
        settings.data_dir = std::path::absolute(folder).map_err(Failure::at(folder))?;
    }
    Ok(settings)
}

fn tenants_token(global: &Global, settings: &Settings) -> Outcome<Option<Secret>> {
    let Some(name) = global.tenant.as_ref().filter(|name| *name != Scope::DEFAULT_TENANT) else {
        return Ok(None);
    };
    let tenant = settings.tenants.get(name).ok_or_else(|| {
        failure!("the settings have no [tenants.{name}]; pass the server's --config")
    })?;
    Ok(tenant.all_tokens().next().cloned())
}

/// The token for the server at `url` that the settings or the data directory have.
pub fn lasting_token(global: &Global, settings: &Settings, url: &str) -> Outcome<Secret> {
    // The token of a server on this machine is not for one anywhere else.
    let is_ours = Client::is_local(url) || global.url.as_deref().is_none_or(str::is_empty);
    let kept = || {
        let token = std::fs::read_to_string(settings.data_dir.join("token")).ok();
        token.filter(|_| is_ours).map(|token| Secret::new(token.trim()))
    };
    let token = tenants_token(global, settings)?.or_else(|| settings.token.clone()).or_else(kept);
    token.ok_or_else(|| failure!("set HOLDOVER_TOKEN to the server's token"))
}

pub async fn connect(global: &Global, needs: Needs) -> Outcome<Connection> {
    let mut settings = settings(global)?;
    let tenant = tenants_token(global, &settings)?;
    if let Some(url) = global.url.as_deref().filter(|url| !url.is_empty()) {
        return Connection::to(url, &lasting_token(global, &settings, url)?);
    }
    if let Some(server) = Advertisement::find(&settings.data_dir) {
        // The settings' own token may be one that only a reload will make good.
        let token = tenant.unwrap_or(Secret::new(server.token));
        return Connection::to(&server.url, &token);
    } else if needs == Needs::RunningServer {
        return Err(failure!(
            "no server is running on this data directory; start `holdover serve`, or set HOLDOVER_URL"
        ));
    }

    let failed = |error| failure!("cannot listen on loopback: {error}");
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).map_err(failed)?;
    let own_token = Secret::new(random_id());
    let url = format!("http://{}", listener.local_addr().map_err(failed)?);
    let connection = Connection::to(&url, tenant.as_ref().unwrap_or(&own_token))?;
    let tokens = Tokens::of_tenants(&settings).with(&own_token, Access::operator());
    // No other replica can reach this process.
    settings.advertise_url = None;
    // One command would end before it had used a pool.
    for template in settings.templates.values_mut().chain([&mut settings.sandbox]) {
        template.pool = template.pool.filter(|_| needs == Needs::ManySandboxes);
    }
    let builder = Holdover::builder(settings);
    let holdover = if needs == Needs::Data { builder.on_demand() } else { builder }.start().await?;
    let api = Api::with_tokens(holdover, tokens).with_ports();
    let server =
        tokio::spawn(crate::server::rest::serve(api.clone(), listener, std::future::pending()));
    Ok(Connection { own: Some((api, server)), ..connection })
}

impl Connection {
    fn to(url: &str, token: &Secret) -> Outcome<Self> {
        let server = Advertisement { url: url.into(), token: token.expose().into() };
        Ok(Self { client: Client::new(url, token)?, server, own: None })
    }

    pub async fn close(self, quietly: bool, signals: &mut Signals) -> Outcome {
        let Some((api, _server)) = self.own else { return Ok(()) };
        match signals.insist(api.sessions.holdover.close()).await {
            // These are other scopes: had the command's own save failed, it would have said so.
            Err(unsaved @ Error::NotAllSaved(_)) if !quietly => say(unsaved),
            Err(Error::NotAllSaved(_)) => {}
            other => drop(other?),
        }
        Ok(())
    }
}

/// How commands find the server of their data directory. The file counts only while it is locked.
#[derive(Serialize, Deserialize)]
pub struct Advertisement {
    pub url: String,
    /// An operator's token that lasts as long as the server does.
    pub token: String,
}

impl Advertisement {
    fn path(data_dir: &Path) -> PathBuf {
        data_dir.join("server.json")
    }

    /// Lasts until the file is dropped. If another server has the directory, that one stays known.
    pub fn publish(&self, data_dir: &Path) -> Outcome<Option<File>> {
        let path = Self::path(data_dir);
        let publish = || {
            let mut file = data_dir::private_file(&path)?;
            // A command that looks for a server holds the lock for a moment.
            let locked = (0..10).any(|_| {
                file.try_lock()
                    .inspect_err(|_| std::thread::sleep(std::time::Duration::from_millis(5)))
                    .is_ok()
            });
            if !locked {
                return Ok(None);
            }
            file.set_len(0)?;
            file.write_all(&serde_json::to_vec(self)?).map(|()| Some(file))
        };
        publish().map_err(Failure::at(&path))
    }

    /// Without one, a command runs by itself, which is safe beside a server too.
    pub fn find(data_dir: &Path) -> Option<Self> {
        let mut file = File::open(Self::path(data_dir)).ok()?;
        let mut text = String::new();
        matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock))
            .then(|| file.read_to_string(&mut text))?
            .ok()?;
        serde_json::from_str(&text).ok()
    }
}

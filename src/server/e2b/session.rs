//! A sandbox while this process has its lease.

use std::collections::{HashMap, VecDeque};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::entry::Entry;
use super::failure::{Failure, Reply, gone};
use super::{listing, processes, watches};
use crate::api::{Lease, Sandbox};
use crate::model::{Error, FileErrorKind};
use crate::settings::Coverage;
use crate::support::runtime::lock;

const WORKSPACE: &str = "/workspace";
const MAX_HOMES: usize = 64;

pub struct Session {
    pub lease: Lease,
    /// As it was last stored.
    pub entry: watch::Sender<Arc<Entry>>,
    /// Cancelled as the lease ends, so that no command or stream delays that.
    pub closed: CancellationToken,
    pub processes: processes::Table,
    pub watchers: watches::Table,
    pub samples: Mutex<VecDeque<listing::Sample>>,
    homes: Mutex<HashMap<Option<String>, PathBuf>>,
}

/// The sandbox as one of its users sees it.
#[derive(Clone)]
pub struct User {
    pub name: Option<String>,
    pub sandbox: Sandbox,
    home: PathBuf,
}

impl Session {
    pub fn new(lease: Lease, entry: Entry) -> Self {
        Self {
            lease,
            entry: watch::Sender::new(entry.into()),
            closed: CancellationToken::new(),
            processes: Default::default(),
            watchers: Default::default(),
            samples: Default::default(),
            homes: Default::default(),
        }
    }

    pub fn entry(&self) -> Arc<Entry> {
        self.entry.borrow().clone()
    }

    /// Why a call was cut off. A sandbox that is still alive gets a new lease at its next call.
    pub fn explain(&self, failure: Failure) -> Failure {
        if self.entry().terms.is_running() { failure } else { gone() }
    }

    /// Ends when the lease does, and says why.
    pub async fn ended(&self) -> Failure {
        self.closed.cancelled().await;
        self.explain(Error::LeaseEnded(holdover_actors::Ending::Released).into())
    }

    pub async fn user(&self, name: Option<String>) -> Reply<User> {
        // A command may write wherever the template excludes, and E2B's file calls are no different.
        let sandbox =
            name.iter().fold(self.lease.ephemeral(), |sandbox, name| sandbox.as_user(name));
        let known = lock(&self.homes).get(&name).cloned();
        let home = match known {
            Some(home) => home,
            // Any other home would not be saved.
            None if self.lease.lease.terms.snapshot == Coverage::Workspace => WORKSPACE.into(),
            None => match sandbox.describe("~", 0).await {
                Err(Error::File { kind: FileErrorKind::NotFound, .. }) => WORKSPACE.into(),
                found => {
                    let home = found?.pop().ok_or_else(Error::unexpected_answer)?.path;
                    let mut homes = lock(&self.homes);
                    if homes.len() < MAX_HOMES {
                        homes.insert(name.clone(), home.clone());
                    }
                    home
                }
            },
        };
        Ok(User { name, sandbox, home })
    }
}

impl User {
    /// A relative path starts at the home folder.
    pub fn path(&self, given: &str) -> PathBuf {
        let under_home =
            given.strip_prefix('~').filter(|rest| rest.is_empty() || rest.starts_with('/'));
        self.home
            .join(under_home.map_or(given, |rest| rest.trim_start_matches('/')))
            .components()
            .collect()
    }
}

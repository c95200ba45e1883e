//! The index from ids to leases, holds and streamed commands.
//!
//! An id is a random part, and a tag over that part, its kind, its tenant and the store. So one
//! tenant's id means nothing to another, and an id that was once good is known to have ended
//! without anything being remembered, even after a restart. Within a tenant, each lookup checks the
//! caller's access to the sandbox that the id belongs to.

use std::sync::Arc;

use actix_web::http::StatusCode;
use dashmap::DashMap;
use holdover_actors::{Ending, Receipt};
use subtle::ConstantTimeEq;

use super::access::Target;
use super::tables::Recent;
use super::{Answer, Caller, Sessions};
use crate::api::{Execution, Hold, Holdover, Lease, Sandbox, Signaller, Stdin};
use crate::model::{Error, Result};
use crate::server::problem::Problem;
use crate::support::runtime::random_id;

/// For each tenant.
const MAX_RECEIPTS: usize = 65_536;
const TAG_LENGTH: usize = 16;

type Index<T> = DashMap<String, (Target, Arc<T>)>;

#[derive(Default)]
pub(super) struct Ids {
    key: [u8; 32],
    /// In a cluster, ids begin with this process's, so that any replica can find it.
    process: String,
    leases: Index<Lease>,
    holds: Index<Hold>,
    commands: Index<Running>,
    receipts: Recent<(Target, Result<Receipt>), MAX_RECEIPTS>,
}

/// A streamed command, as other requests reach it.
pub struct Running {
    pub stdin: tokio::sync::Mutex<Option<Stdin>>,
    pub signaller: Signaller,
}

impl Ids {
    pub fn new(holdover: &Holdover) -> Self {
        let key = blake3::derive_key("holdover http ids 1", holdover.store_id().as_bytes());
        Self { key, process: holdover.instance.core.catalog.process().into(), ..Self::default() }
    }

    fn tagged(&self, kind: &str, tenant: &str, random: &str) -> String {
        let tag = blake3::keyed_hash(&self.key, format!("{kind}\n{random}\n{tenant}").as_bytes());
        format!("{random}{}", &tag.to_hex()[..TAG_LENGTH])
    }

    fn issue(&self, kind: &str, sandbox: &Sandbox, random: &str) -> String {
        self.tagged(kind, sandbox.scope().tenant(), &format!("{}{random}", self.process))
    }
}

impl Sessions {
    /// For when every client has gone for good: ends all that they began, so that it is saved at once.
    #[cfg(feature = "cli")]
    pub fn abandon_all(&self) {
        self.keys.cancel_all.cancel();
        self.ids.holds.clear();
        self.ids.leases.iter().for_each(|lease| drop(lease.1.release()));
    }
}

impl Caller {
    /// What an id names, or `None` if that has ended. An id outside the caller's access is refused
    /// just as another tenant's is.
    fn find<T>(&self, kind: &str, id: &str, found: Option<(Target, T)>) -> Answer<Option<T>> {
        let random = id.get(..id.len().saturating_sub(TAG_LENGTH)).unwrap_or_default();
        let expected = self.sessions.ids.tagged(kind, &self.grant.tenant, random);
        let is_genuine: bool = expected.as_bytes().ct_eq(id.as_bytes()).into();
        if is_genuine && found.as_ref().is_none_or(|(target, _)| self.may_reach(target)) {
            return Ok(found.map(|(_, value)| value));
        }
        let detail = format!("there is no such {kind}; use the `id` that it was made with");
        Err(Problem::new(StatusCode::NOT_FOUND, &format!("{kind}_not_found"), detail))
    }

    /// Keeps a lease until it has been saved, and its receipt for a while after.
    pub fn add_lease(&self, lease: Lease) -> String {
        let (ids, sessions) = (&self.sessions.ids, Arc::downgrade(&self.sessions));
        let (id, target) = (ids.issue("lease", &lease, lease.id()), Target::of(&lease));
        let (key, own_id, outcome) = (id.clone(), lease.id().to_owned(), lease.outcome());
        let tenant = lease.scope().tenant().to_owned();
        ids.leases.insert(id.clone(), (target.clone(), Arc::new(lease)));
        self.holdover().io().detach(async move {
            let receipt = outcome.await;
            if let Some(Sessions { ids, .. }) = sessions.upgrade().as_deref() {
                ids.receipts.insert(&tenant, &key, (target, receipt), 1);
                ids.leases.remove(&key);
                ids.holds.retain(|_, (_, hold)| hold.lease.id != own_id);
            }
        });
        id
    }

    pub fn lease(&self, id: &str) -> Answer<Arc<Lease>> {
        match self.find("lease", id, self.sessions.ids.leases.get(id).as_deref().cloned())? {
            Some(lease) => Ok(lease),
            None => match self.receipt(id)? {
                Err(lost @ Error::SandboxLost { .. }) => Err(lost.into()),
                _ => Err(ended()),
            },
        }
    }

    /// The outcome of a lease that has ended.
    pub fn receipt(&self, id: &str) -> Answer<Result<Receipt>> {
        let found = self.sessions.ids.receipts.get(&self.grant.tenant, id);
        self.find("lease", id, found)?.ok_or_else(ended)
    }

    pub fn add_hold(&self, hold: Hold) -> Answer<String> {
        let ids = &self.sessions.ids;
        let (id, lease) =
            (ids.issue("hold", &hold, &random_id()), ids.issue("lease", &hold, &hold.lease.id));
        ids.holds.insert(id.clone(), (Target::of(&hold), Arc::new(hold)));
        // Checked afterwards, since a lease that ends from now on takes the hold with it.
        if !ids.leases.contains_key(&lease) {
            ids.holds.remove(&id);
            return Err(ended());
        }
        Ok(id)
    }

    pub fn hold(&self, id: &str) -> Answer<Arc<Hold>> {
        let found = self.sessions.ids.holds.get(id).as_deref().cloned();
        self.find("hold", id, found)?.ok_or_else(ended)
    }

    pub fn remove_hold(&self, id: &str) -> Answer<Arc<Hold>> {
        self.hold(id).inspect(|_| drop(self.sessions.ids.holds.remove(id)))
    }

    pub fn add_command(&self, sandbox: &Sandbox, execution: &mut Execution) -> CommandId {
        let id = self.sessions.ids.issue("command", sandbox, &random_id());
        let running = Running { stdin: execution.stdin().into(), signaller: execution.signaller() };
        self.sessions.ids.commands.insert(id.clone(), (Target::of(sandbox), Arc::new(running)));
        CommandId { sessions: self.sessions.clone(), id }
    }

    pub fn command(&self, id: &str) -> Answer<Arc<Running>> {
        let found = self.sessions.ids.commands.get(id).as_deref().cloned();
        self.find("command", id, found)?.ok_or_else(command_ended)
    }
}

/// A command can be reached by its id until this is dropped.
pub struct CommandId {
    sessions: Arc<Sessions>,
    pub id: String,
}

impl Drop for CommandId {
    fn drop(&mut self) {
        self.sessions.ids.commands.remove(&self.id);
    }
}

pub fn command_ended() -> Problem {
    Problem::new(StatusCode::GONE, "command_ended", "the command has ended")
}

fn ended() -> Problem {
    let detail = "the lease or hold has ended; acquire the scope again, and take a hold for work that outlives a release";
    Problem { detail: detail.into(), ..Error::LeaseEnded(Ending::Released).into() }
}

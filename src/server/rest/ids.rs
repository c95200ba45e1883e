//! The index from ids to leases, holds and streamed commands.
//!
//! An id is a random part, and a tag over that part, its kind, its tenant and the store. So one
//! tenant's id means nothing to another, and an id that was once good is known to have ended
//! without anything being remembered, even after a restart. Within a tenant, each lookup checks the
//! caller's access to the sandbox that the id belongs to.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use actix_web::http::StatusCode;
use dashmap::DashMap;
use holdover_actors::{Ending, Receipt};

use super::State;
use super::access::Target;
use super::extract::{Answer, Caller};
use crate::api::{Hold, Lease, Sandbox, Signaller, Stdin};
use crate::model::{Error, Result};
use crate::server::problem::Problem;
use crate::support::runtime::{lock, random_id};

const RECEIPT_LIFETIME: Duration = Duration::from_secs(600);
const MAX_RECEIPTS: usize = 65_536;
const TAG_LENGTH: usize = 16;

pub struct Ids {
    key: [u8; 32],
    /// In a cluster, ids begin with this process's, so that any replica can find it.
    process: String,
    leases: DashMap<String, Arc<Lease>>,
    holds: DashMap<String, Arc<Hold>>,
    executions: DashMap<String, Arc<Running>>,
    /// The ids of each live lease's holds, by the lease's own id.
    holds_of: DashMap<String, Vec<String>>,
    receipts: Mutex<Receipts>,
}

/// A streamed command, as other requests reach it.
pub struct Running {
    pub stdin: tokio::sync::Mutex<Option<Stdin>>,
    pub signaller: Signaller,
    pub target: Target,
}

#[derive(Default)]
struct Receipts {
    by_id: HashMap<String, (Target, Result<Receipt>)>,
    oldest_first: VecDeque<(Instant, String)>,
}

impl Receipts {
    fn forget_old(&mut self) {
        let mut excess = self.oldest_first.len().saturating_sub(MAX_RECEIPTS);
        while let Some((_, id)) =
            self.oldest_first.pop_front_if(|(at, _)| excess > 0 || at.elapsed() > RECEIPT_LIFETIME)
        {
            self.by_id.remove(&id);
            excess = excess.saturating_sub(1);
        }
    }
}

impl Ids {
    pub fn new(holdover: &crate::api::Holdover) -> Self {
        Self {
            key: blake3::derive_key("holdover http ids 1", holdover.store_id().as_bytes()),
            process: holdover.instance.core.catalog.process().to_owned(),
            leases: DashMap::new(),
            holds: DashMap::new(),
            executions: DashMap::new(),
            holds_of: DashMap::new(),
            receipts: Mutex::default(),
        }
    }

    fn tagged(&self, kind: &str, tenant: &str, random: &str) -> String {
        format!(
            "{random}{}",
            &blake3::keyed_hash(&self.key, format!("{kind}\n{random}\n{tenant}").as_bytes())
                .to_hex()[..TAG_LENGTH]
        )
    }

    fn issue(&self, kind: &str, tenant: &str, random: &str) -> String {
        self.tagged(kind, tenant, &format!("{}{random}", self.process))
    }

    fn check(&self, kind: &str, caller: &Caller, id: &str) -> Answer<()> {
        if id.get(..id.len().saturating_sub(TAG_LENGTH)).is_some_and(|random| {
            subtle::ConstantTimeEq::ct_eq(
                self.tagged(kind, &caller.grant.tenant, random).as_bytes(),
                id.as_bytes(),
            )
            .into()
        }) {
            return Ok(());
        }
        Err(not_found(kind))
    }

    /// Keeps a lease until it has been saved, and its receipt for a while after.
    pub fn add_lease(state: &Arc<State>, lease: Lease) -> String {
        let (own_id, outcome, target) =
            (lease.id().to_owned(), lease.outcome(), Target::of(&lease));
        let id = state.ids.issue("lease", lease.scope().tenant(), &own_id);
        state.ids.holds_of.insert(own_id.clone(), Vec::new());
        state.ids.leases.insert(id.clone(), Arc::new(lease));
        let (weak, lease_id) = (Arc::downgrade(state), id.clone());
        state.holdover.io().detach(async move {
            let receipt = outcome.await;
            weak.upgrade().inspect(|state| state.ids.retire(lease_id, &own_id, target, receipt));
        });
        id
    }

    fn retire(&self, id: String, own_id: &str, target: Target, receipt: Result<Receipt>) {
        let mut receipts = lock(&self.receipts);
        receipts.by_id.insert(id.clone(), (target, receipt));
        receipts.oldest_first.push_back((Instant::now(), id.clone()));
        receipts.forget_old();
        drop(receipts);
        self.leases.remove(&id);
        for hold in self.holds_of.remove(own_id).into_iter().flat_map(|(_, holds)| holds) {
            self.holds.remove(&hold);
        }
    }

    pub fn lease(&self, caller: &Caller, id: &str) -> Answer<Arc<Lease>> {
        self.check("lease", caller, id)?;
        match self.leases.get(id).map(|lease| lease.clone()) {
            Some(lease) => check_reach("lease", caller, &Target::of(&lease)).map(|()| lease),
            None => match self.receipt(caller, id)? {
                Err(lost @ Error::SandboxLost { .. }) => Err(lost.into()),
                _ => Err(ended()),
            },
        }
    }

    /// The outcome of a lease that has been saved.
    pub fn receipt(&self, caller: &Caller, id: &str) -> Answer<Result<Receipt>> {
        self.check("lease", caller, id)?;
        let mut receipts = lock(&self.receipts);
        receipts.forget_old();
        let (target, receipt) = receipts.by_id.get(id).ok_or_else(ended)?;
        check_reach("lease", caller, target).map(|()| receipt.clone())
    }

    pub fn add_hold(&self, hold: Hold) -> Answer<String> {
        let id = self.issue("hold", hold.scope().tenant(), &random_id());
        // Under the lease's entry, so that it cannot be added just after the lease was retired.
        let mut holds = self.holds_of.get_mut(&hold.lease.id).ok_or_else(ended)?;
        holds.push(id.clone());
        self.holds.insert(id.clone(), Arc::new(hold));
        Ok(id)
    }

    pub fn hold(&self, caller: &Caller, id: &str) -> Answer<Arc<Hold>> {
        self.check("hold", caller, id)?;
        let hold = self.holds.get(id).map(|hold| hold.clone()).ok_or_else(ended)?;
        check_reach("hold", caller, &Target::of(&hold)).map(|()| hold)
    }

    pub fn remove_hold(&self, id: &str) {
        if let Some((_, hold)) = self.holds.remove(id) {
            self.holds_of.alter(&hold.lease.id, |_, mut holds| {
                holds.retain(|other| other != id);
                holds
            });
        }
    }

    /// The command can be reached by its id until the guard is dropped.
    pub fn add_execution(state: &Arc<State>, sandbox: &Sandbox, running: Running) -> Registered {
        let id = state.ids.issue("command", sandbox.scope().tenant(), &random_id());
        state.ids.executions.insert(id.clone(), Arc::new(running));
        Registered { state: state.clone(), id }
    }

    pub fn execution(&self, caller: &Caller, id: &str) -> Answer<Arc<Running>> {
        self.check("command", caller, id)?;
        let running =
            self.executions.get(id).map(|running| running.clone()).ok_or_else(command_ended)?;
        check_reach("command", caller, &running.target).map(|()| running)
    }
}

/// An id outside the caller's access is refused as another tenant's is.
fn check_reach(kind: &str, caller: &Caller, target: &Target) -> Answer<()> {
    if caller.may_reach(target) { Ok(()) } else { Err(not_found(kind)) }
}

fn not_found(kind: &str) -> Problem {
    Problem::new(
        StatusCode::NOT_FOUND,
        &format!("{kind}_not_found"),
        format!("there is no such {kind}; use the `id` that it was made with"),
    )
}

pub struct Registered {
    state: Arc<State>,
    pub id: String,
}

impl Drop for Registered {
    fn drop(&mut self) {
        self.state.ids.executions.remove(&self.id);
    }
}

pub fn command_ended() -> Problem {
    Problem::new(StatusCode::GONE, "command_ended", "the command has ended")
}

fn ended() -> Problem {
    let detail = "the lease or hold has ended; acquire the scope again, and take a hold for work that outlives a release";
    Problem { detail: detail.into(), ..Error::LeaseEnded(Ending::Released).into() }
}

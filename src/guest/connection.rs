//! One connection to a guest: its table of open calls, and the window of each.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use holdover_guest::protocol::{Identity, Input, Reply, Request, ToGuest, WINDOW, cost, frame};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, watch};

use super::call::{Call, Incoming, Intake};
use super::tenure::Assurance;
use crate::model::{Error, Result};
use crate::support::runtime::lock;

/// Each kind of caller has its own allowance of open calls, so that none starves another. Stopping
/// and saving need none.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Share {
    Lease,
    /// The calls of a lease's holds, which draw on the lease's allowance.
    Hold,
    /// Connections to the sandbox's ports that no lease made.
    Inbound,
    /// Connections from the sandbox to the proxy.
    Egress,
}

impl Share {
    fn allowance(self) -> usize {
        match self {
            Self::Lease | Self::Hold => 0,
            Self::Inbound => 1,
            Self::Egress => 2,
        }
    }
}

/// By [`Share::allowance`].
const ALLOWANCES: [usize; 3] = [248, 128, 128];

pub struct Room {
    share: Share,
    _permit: OwnedSemaphorePermit,
}

pub struct Connection {
    /// Who the guest was when it was greeted.
    pub identity: Identity,
    pub(super) assurance: Assurance,
    /// Bounded by the calls that may be open, and by the window of each.
    outgoing: mpsc::UnboundedSender<Vec<u8>>,
    room: [Arc<Semaphore>; 3],
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    last_id: u32,
    calls: HashMap<u32, Slot>,
    /// No call can be opened once the stream has ended.
    broken: bool,
}

struct Slot {
    incoming: mpsc::UnboundedSender<Result<(Incoming, i64)>>,
    /// What the guest has sent and has not been credited for.
    unread: i64,
    intake: watch::Sender<Intake>,
    room: Option<Room>,
    is_abandoned: bool,
}

fn too_large(_: frame::TooLarge) -> Error {
    Error::InvalidRequest(
        "the request is larger than 1 MiB; pass large text as input or as a file".into(),
    )
}

fn broken() -> Error {
    Error::ConnectionLost("the stream ended".into())
}

impl Connection {
    pub fn new(identity: Identity, outgoing: mpsc::UnboundedSender<Vec<u8>>) -> Self {
        Self {
            identity,
            assurance: Assurance::default(),
            outgoing,
            room: ALLOWANCES.map(|calls| Arc::new(Semaphore::new(calls))),
            table: Mutex::default(),
        }
    }

    pub fn is_open(&self) -> bool {
        !lock(&self.table).broken
    }

    pub fn has_calls(&self) -> bool {
        !lock(&self.table).calls.is_empty()
    }

    /// Waits until another call may be opened.
    pub async fn room(&self, share: Share) -> Result<Room> {
        let permit = self.room[share.allowance()].clone().acquire_owned().await;
        Ok(Room { share, _permit: permit.map_err(|_| broken())? })
    }

    pub fn open(self: &Arc<Self>, request: Request, room: Option<Room>) -> Result<Call> {
        // Or the call could overtake the news that the scope is ours again.
        self.assurance.renew(self);
        let mut table = lock(&self.table);
        if table.broken {
            return Err(broken());
        }
        let mut id = table.last_id.wrapping_add(1);
        while table.calls.contains_key(&id) {
            id = id.wrapping_add(1);
        }
        table.last_id = id;
        self.write(frame::encode(&ToGuest::Open { call: id, request }).map_err(too_large)?);
        let (incoming, receiver) = mpsc::unbounded_channel();
        let (intake, window) = watch::channel(Intake::default());
        table.calls.insert(id, Slot { incoming, unread: 0, intake, room, is_abandoned: false });
        Ok(Call::new(self.clone(), id, window, receiver))
    }

    /// If the stream has ended, its calls are about to be failed with the reason.
    fn write(&self, frame: Vec<u8>) {
        drop(self.outgoing.send(frame));
    }

    /// Sends a message that is too small to be refused.
    pub fn tell(&self, message: &ToGuest) {
        frame::encode(message).into_iter().for_each(|frame| self.write(frame));
    }

    /// Says whether the call is still open.
    pub fn feed(&self, call: u32, input: Input) -> Result<bool> {
        let frame = frame::encode(&ToGuest::Input { call, input }).map_err(too_large)?;
        let table = lock(&self.table);
        let Some(slot) = table.calls.get(&call) else { return Ok(false) };
        slot.intake.send_modify(|intake| intake.spent += cost(frame.len()));
        self.write(frame);
        Ok(true)
    }

    pub fn grant(&self, call: u32, bytes: u32) {
        if let Some(slot) = lock(&self.table).calls.get_mut(&call) {
            slot.unread -= i64::from(bytes);
            self.tell(&ToGuest::Credit { call, bytes });
        }
    }

    pub fn credited(&self, call: u32, bytes: u32) {
        if let Some(slot) = lock(&self.table).calls.get(&call) {
            slot.intake.send_modify(|it| it.spent = (it.spent - i64::from(bytes)).max(0));
        }
    }

    pub fn note_abandoned(&self, call: u32) {
        if let Some(slot) = lock(&self.table).calls.get_mut(&call) {
            slot.is_abandoned = true;
        }
    }

    pub fn is_abandoned(&self, call: u32) -> bool {
        let table = lock(&self.table);
        table.broken || table.calls.get(&call).is_none_or(|slot| slot.is_abandoned)
    }

    /// Hands what the guest said to its call. A caller that has gone has cancelled the call.
    pub fn deliver(&self, call: u32, incoming: Incoming, cost: i64) -> Result<()> {
        let mut table = lock(&self.table);
        let slot = table
            .calls
            .get_mut(&call)
            .ok_or_else(|| Error::ConnectionLost("the guest answered an unknown call".into()))?;
        let is_reply = matches!(incoming, Incoming::Reply(_));
        if slot.unread >= WINDOW && !is_reply {
            return Err(Error::ConnectionLost("the guest overran its window".into()));
        }
        slot.unread += cost;
        if let Incoming::Reply(Reply::Failed { fault }) = &incoming {
            slot.intake.send_modify(|intake| intake.failure = Some(fault.clone().into()));
        }
        drop(slot.incoming.send(Ok((incoming, cost))));
        if is_reply {
            table.calls.remove(&call);
        }
        Ok(())
    }

    pub fn cancel_calls_of(&self, shares: &[Share]) {
        for (call, _) in lock(&self.table)
            .calls
            .iter()
            .filter(|(_, slot)| slot.room.as_ref().is_some_and(|room| shares.contains(&room.share)))
        {
            self.tell(&ToGuest::Cancel { call: *call });
        }
    }

    /// Refuses new calls. Those in flight wait for [`Self::fail`], which knows the reason.
    pub fn mark_broken(&self) {
        lock(&self.table).broken = true;
    }

    pub fn fail(&self, error: &Error) {
        self.mark_broken();
        self.room.iter().for_each(|room| room.close());
        for (_, slot) in lock(&self.table).calls.drain() {
            slot.intake.send_modify(|intake| intake.failure = Some(error.clone()));
            drop(slot.incoming.send(Err(error.clone())));
        }
    }
}

//! A simulated guest's end of one call, with the protocol's flow control.

use std::sync::Arc;

use holdover_guest::protocol::{Batch, Consumed, Input, Item, Output, ToHost, WINDOW};
use tokio::sync::{mpsc, watch};

use super::guest::Guest;

pub enum Incoming {
    Input(Input),
    Signal(i32),
}

pub struct Call {
    pub guest: Arc<Guest>,
    id: u32,
    /// Each with its cost. The call's window bounds them.
    incoming: mpsc::UnboundedReceiver<(Incoming, i64)>,
    consumed: Consumed,
    spent: watch::Sender<i64>,
}

/// How the connection reaches a call.
pub struct Mailbox {
    incoming: mpsc::UnboundedSender<(Incoming, i64)>,
    spent: watch::Sender<i64>,
}

impl Mailbox {
    pub fn deliver(&self, incoming: Incoming, cost: i64) {
        // The call may be about to reply.
        drop(self.incoming.send((incoming, cost)));
    }

    pub fn credit(&self, bytes: u32) {
        self.spent.send_modify(|spent| *spent -= i64::from(bytes));
    }
}

impl Call {
    pub fn open(guest: Arc<Guest>, id: u32) -> (Self, Mailbox) {
        let ((sender, incoming), spent) = (mpsc::unbounded_channel(), watch::Sender::new(0));
        let mailbox = Mailbox { incoming: sender, spent: spent.clone() };
        (Self { guest, id, incoming, consumed: Consumed::default(), spent }, mailbox)
    }

    pub async fn send(&self, output: Output) {
        drop(self.spent.subscribe().wait_for(|spent| *spent < WINDOW).await);
        let cost = self.guest.tell(&ToHost::Output { call: self.id, output });
        self.spent.send_modify(|spent| *spent += cost);
    }

    pub async fn send_items(&self, items: Vec<Item>) {
        let mut batch = Batch::default();
        for item in items {
            if let Some(items) = batch.push(item) {
                self.send(Output::Items { items }).await;
            }
        }
        self.send(Output::Items { items: batch.finish() }).await;
    }

    pub async fn next(&mut self) -> Incoming {
        // Without its mailbox, the call is about to be dropped.
        let Some((incoming, cost)) = self.incoming.recv().await else {
            return std::future::pending().await;
        };
        if let Some(bytes) = self.consumed.add(cost) {
            self.guest.tell(&ToHost::Credit { call: self.id, bytes });
        }
        incoming
    }

    pub async fn receive(&mut self) -> Input {
        loop {
            if let Incoming::Input(input) = self.next().await {
                return input;
            }
        }
    }

    /// The next piece of a stream of bytes, or `None` at its end.
    pub async fn receive_data(&mut self) -> Option<Vec<u8>> {
        if let Input::Data { bytes } = self.receive().await { Some(bytes) } else { None }
    }

    pub async fn receive_items(&mut self) -> Vec<Item> {
        let mut all = Vec::new();
        while let Input::Items { items } = self.receive().await {
            all.extend(items);
        }
        all
    }
}

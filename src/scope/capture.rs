//! Turns what a guest says of its files into durable packs.

use std::sync::Arc;

use holdover_actors::Scope;
use holdover_guest::protocol::{Captured, Limits, Output, Request};

use super::container::{Container, require_same_boot};
use crate::guest::{Call, Incoming, Pass};
use crate::model::{Error, EventKind, Origin, Result, Work};
use crate::scope::Core;
use crate::scope::image_cache::Cached;
use crate::store::catalog::NewSnapshot;
use crate::store::snapshot::{Access, Builder, Index, ObjectId, Reader, Root, Writer, Written};
use crate::support::runtime::Bridge;

/// Where a capture goes.
pub(super) struct Destination {
    pub scope: Scope,
    /// What need not be stored again.
    pub index: Arc<Index>,
    /// The snapshot from which the guest may send only the difference.
    pub base: Option<ObjectId>,
    pub limits: Limits,
    pub origin: Origin,
}

/// A capture whose packs are durable.
pub(super) struct Capture {
    /// Still open, since the guest waits to be told of the commit.
    pub call: Call,
    pub content: NewSnapshot,
    pub summary: Captured,
    pub written: Written,
}

/// Fails unless the guest is still in `boot`. With a `pass`, the capture is one of that lease's calls.
pub(super) async fn capture(
    core: &Arc<Core>,
    Container { link, facts, .. }: &Container,
    boot: Option<&str>,
    pass: Option<Pass>,
    Destination { scope, index, base, limits, origin }: Destination,
) -> Result<Capture> {
    let request = Request::Capture { base: base.map(|root| root.0.to_vec()) };
    let mut call = match pass {
        Some(pass) => link.open_in(pass, request).await?,
        None => link.open(request).await?,
    };
    require_same_boot(boot, call.boot())?;
    let image_paths = Cached::paths(&core.settings.get().data_dir, &facts.image.reference.id);
    let blank = NewSnapshot {
        image: Some(facts.image.reference.clone()),
        user: facts.user.clone(),
        ..NewSnapshot::blank(origin)
    };
    let publisher = core.clone();
    let receive = move |bridge: &Bridge| {
        let ((content, summary), written) = Writer::with(&index, bridge, |writer| {
            let mut reader = Reader::new(&index, bridge, Access::Sparse);
            match base {
                Some(root) => writer.keep([root]),
                None => writer.check_everything()?,
            }
            let base = base.map_or(Ok(Root::default()), |root| reader.root(root))?;
            let mut builder = Builder::new(reader, writer, base, limits)
                .with_image_paths(|| bridge.wait(image_paths.read()));
            let tell = publisher.events.throttled(&scope);
            let summary = loop {
                match bridge.wait(call.next())? {
                    Incoming::Output(Output::Items { items }) => {
                        items.into_iter().try_for_each(|item| builder.apply(item))?
                    }
                    Incoming::Output(Output::Captured { summary }) => break summary,
                    _ => return Err(Error::unexpected_answer()),
                }
                tell(EventKind::Progress { work: Work::Save, done: builder.bytes, total: None });
            };
            publisher.metrics.scanned(summary.walked);
            let (root, changed_files) = builder.finish()?;
            let (totals, root) = (root.totals(), writer.put_root(&root)?);
            Ok((NewSnapshot { root, totals, changed_files, ..blank }, summary))
        })?;
        Ok(Capture { call, content, summary, written })
    };
    core.io.blocking(receive).await
}

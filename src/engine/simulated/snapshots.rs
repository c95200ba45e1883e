//! Captures and restores a simulated container's files.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use holdover_guest::protocol::{
    BLOCK, Captured, Fault, FaultKind, Input, Item, Leaf, Listing, Output, Reply, SYSTEM_ROOT,
    Setup, WORKSPACE, WORKSPACE_ROOT, pages_with_data,
};

use super::call::Call;
use super::files::left_out;
use super::guest::Guest;
use super::machine::Boot;
use super::tree::{Content, Entries, IMAGE_FOLDERS, Node, Result, path_of, write_block};

/// The top level of a snapshot of these files.
fn saved_roots(root: &Node, setup: &Setup) -> Result<Entries> {
    let (mut system, image) = (root.clone(), Node::image());
    let untouched = IMAGE_FOLDERS.map(|name| Path::new("/").join(name));
    let untouched =
        untouched.iter().map(PathBuf::as_path).filter(|path| root.get(path) == image.get(path));
    for path in left_out(setup).chain(untouched) {
        if system.get(path).is_ok() {
            system.remove(path)?;
        }
    }
    let mut roots =
        Entries::from([(WORKSPACE_ROOT.into(), system.get(WORKSPACE.as_ref())?.clone())]);
    system.remove(WORKSPACE.as_ref())?;
    roots.extend(setup.whole_filesystem.then(|| (SYSTEM_ROOT.into(), system)));
    Ok(roots)
}

/// Adds the items for `node`, or for how it differs from `old`.
fn add_changes(items: &mut Vec<Item>, name: &[u8], old: Option<&Node>, node: &Node) {
    let (name, meta) = (name.to_vec(), node.meta.clone());
    let leaf = match &node.content {
        Content::File(bytes) => Leaf::File { size: bytes.len() as u64 },
        Content::Symlink(target) => Leaf::Symlink { target: target.clone() },
        Content::Fifo => Leaf::Fifo,
        Content::Directory(entries) => {
            let old = old.and_then(Node::entries);
            let listing = if old.is_some() { Listing::Changes } else { Listing::Complete };
            items.push(Item::Enter { name, meta, listing });
            for name in
                BTreeSet::from_iter(entries.keys().chain(old.into_iter().flat_map(Entries::keys)))
            {
                match (old.and_then(|old| old.get(name)), entries.get(name)) {
                    (old, new) if old == new => {}
                    (old, Some(new)) => add_changes(items, name, old, new),
                    (_, None) => items.push(Item::Removed { name: name.clone() }),
                }
            }
            return items.push(Item::Leave);
        }
    };
    items.push(Item::Leaf { name, meta, leaf, link: None });
    if let Content::File(bytes) = &node.content {
        let blocks = (0..)
            .zip(bytes.chunks(BLOCK))
            .map(|(index, bytes)| (index, pages_with_data(bytes), bytes));
        let blocks = blocks.filter(|(_, pages, _)| *pages != 0);
        items.extend(blocks.map(|(index, pages, bytes)| Item::Block {
            index,
            pages,
            bytes: bytes.into(),
        }));
    }
}

pub async fn capture(call: &mut Call, base: Option<Vec<u8>>) -> Result<Reply> {
    let (guest, mut items) = (call.guest.clone(), Vec::new());
    let (roots, summary) = guest.with(|container, boot| {
        if guest.machine.saves_fail(container.scope.as_ref()) {
            return Err(Fault::new(FaultKind::Other, "the test has made this scope's saves fail"));
        }
        let roots = saved_roots(&container.files, &guest.setup())?;
        let old = boot.base.as_ref().filter(|(tag, _)| Some(tag) == base.as_ref());
        for (name, node) in &roots {
            add_changes(&mut items, name, old.and_then(|(_, old)| old.get(name)), node);
        }
        let (busy, finished_services) =
            (boot.processes.any_runs(), boot.processes.finished_services());
        Ok((roots, Captured { skipped: 0, busy, walked: true, finished_services }))
    })?;
    call.send_items(items).await;
    call.send(Output::Captured { summary }).await;
    if let Input::Commit { tag } = call.receive().await {
        guest.with(|_, boot| Ok(boot.base.replace((tag, roots))))?;
    }
    Ok(Reply::Done)
}

/// Fails unless the guest's base is the snapshot `tag`, and nothing runs.
fn require_base<'b>(boot: &'b Boot, tag: &[u8]) -> Result<&'b Entries> {
    let base = boot.base.as_ref().filter(|(held, _)| held == tag && !boot.processes.any_runs());
    base.map(|(_, roots)| roots).ok_or_else(another_snapshot)
}

fn another_snapshot() -> Fault {
    Fault::new(FaultKind::Other, "the container does not hold that snapshot alone")
}

pub fn park(guest: &Guest, tag: &[u8]) -> Result<Reply> {
    guest.with(|container, boot| {
        require_base(boot, tag)?;
        (container.parked_base, boot.is_parked) = (boot.base.clone(), true);
        Ok(Reply::Done)
    })
}

pub fn wake(guest: &Guest, tag: &[u8]) -> Result<Reply> {
    guest.with(|_, boot| require_base(boot, tag).map(drop))?;
    guest.machine.wakes.fetch_add(1, SeqCst);
    Ok(Reply::Done)
}

pub async fn restore(call: &mut Call, held: Option<Vec<u8>>, tag: Vec<u8>) -> Result<Reply> {
    let (items, setup) = (call.receive_items().await, call.guest.setup());
    call.guest.with(|container, boot| {
        if let Some(held) = held {
            let now = saved_roots(&container.files, &setup)?;
            if require_base(boot, &held)?.iter().any(|(name, root)| now.get(name) != Some(root)) {
                return Err(another_snapshot());
            }
            left_out(&setup).for_each(|path| drop(container.files.remove(path)));
            container.is_reused = true;
        }
        let (root, mut open, mut restored) =
            (&mut container.files, Vec::<PathBuf>::new(), Vec::new());
        let mut items = items.into_iter().peekable();
        while let Some(item) = items.next() {
            let path = |name: &[u8]| match open.last() {
                Some(folder) => folder.join(path_of(name)),
                None => if name == SYSTEM_ROOT { "/" } else { WORKSPACE }.into(),
            };
            match item {
                Item::Enter { name, meta, .. } => {
                    let path = path(&name);
                    restored.extend(open.is_empty().then_some(name));
                    if root.get(&path).is_ok_and(|old| old.entries().is_none()) {
                        root.remove(&path)?;
                    }
                    let content = Content::Directory(root.make_folder(&path)?.clone().into());
                    root.put(&path, Node { meta, content })?;
                    open.push(path);
                }
                Item::Leave => drop(open.pop()),
                // The image's own folders are in no snapshot for as long as they are untouched.
                Item::Removed { name } => match Node::image().get(&path(&name)) {
                    Ok(untouched) => root.put(&path(&name), untouched.clone())?,
                    Err(_) => root.remove(&path(&name))?,
                },
                Item::Leaf { name, link: Some(first), .. } => {
                    root.put(&path(&name), root.get(path_of(&first))?.clone())?
                }
                Item::Leaf { name, meta, leaf, .. } => {
                    let mut node = Node::of_leaf(meta, leaf)?;
                    while let Content::File(content) = &mut node.content
                        && let Some(Item::Block { index, bytes, .. }) =
                            items.next_if(|item| matches!(item, Item::Block { .. }))
                    {
                        write_block(Arc::make_mut(content), index, &bytes)?;
                    }
                    root.put(&path(&name), node)?;
                }
                _ => {}
            }
        }
        let mut roots = saved_roots(root, &setup)?;
        // An imported snapshot has only a workspace.
        roots.retain(|name, _| restored.contains(name));
        boot.base = Some((tag, roots));
        Ok(Reply::Done)
    })
}

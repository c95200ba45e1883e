//! File calls, as the real guest serves them for root.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use holdover_guest::protocol::{
    BLOCK, CHUNK, Fault, FaultKind, FileDetails, FileInfo, FileRequest, Item, Leaf, Meta, Output,
    Reply, Setup, TreeSource, WORKSPACE, WriteMode, blocks_of, edit, names_directory, require_name,
};

use super::call::Call;
use super::tree::{Content, Follow, Node, Result, check_size, fault, path_of, write_block};

/// What an engine mounts in every container.
const MOUNTS: [&str; 6] =
    ["/dev", "/proc", "/sys", "/etc/hostname", "/etc/hosts", "/etc/resolv.conf"];

const ENTRIES_PER_MESSAGE: usize = 200;

/// The paths under `/` that no snapshot covers.
pub fn left_out(setup: &Setup) -> impl Iterator<Item = &Path> {
    setup.excluded.iter().map(String::as_str).chain(MOUNTS).map(Path::new)
}

pub fn absolute(path: &[u8]) -> PathBuf {
    match path.strip_prefix(b"~").filter(|rest| matches!(rest, [] | [b'/', ..])) {
        Some(rest) => path_of(&[b"/root", rest].concat()).into(),
        None => Path::new(WORKSPACE).join(path_of(path)),
    }
}

pub async fn serve(call: &mut Call, request: FileRequest, ephemeral: bool) -> Result<Reply> {
    let changer = Changer { setup: call.guest.setup(), ephemeral };
    let (guest, find) = (call.guest.clone(), |call: &Call, path: &Path, follow| {
        call.guest.files(|root| root.find(path, follow).map(|(real, node)| (real, node.clone())))
    });
    let name_of = |path: &Path| path.file_name().unwrap_or_default().as_bytes().to_vec();
    match request {
        FileRequest::Read { path, offset, length } => {
            let path = absolute(&path);
            let (_, node) = find(call, &path, Follow::Yes)?;
            let rest = node.bytes(&path)?.get(offset as usize..).unwrap_or_default();
            let length = rest.len().min(length.map_or(usize::MAX, |length| length as usize));
            send_file(call, node.describe(&name_of(&path)), &rest[..length]).await;
        }
        FileRequest::Stat { path } => {
            let path = absolute(&path);
            return Ok(Reply::File {
                file: find(call, &path, Follow::No)?.1.describe(&name_of(&path)),
            });
        }
        FileRequest::Resolve { path } => {
            let (real, node) = find(call, &absolute(&path), Follow::Yes)?;
            return Ok(Reply::File { file: node.describe(real.as_os_str().as_bytes()) });
        }
        FileRequest::Describe { path, depth } => {
            let (path, follow) =
                (absolute(&path), if depth == 0 { Follow::No } else { Follow::Yes });
            let (_, top) = find(call, &path, follow)?;
            let levels = |under: &Path| under.components().count() as u32;
            for (under, node) in top.walk(|under| levels(under) < depth) {
                let path = PathBuf::from_iter(path.join(&under).components());
                let (file, [owner, group]) =
                    (node.describe(path.as_os_str().as_bytes()), ["root"; 2].map(String::from));
                let files =
                    vec![FileDetails { file, owner, group, real: None, attributes: Vec::new() }];
                if (levels(&under) == 0) == (depth == 0) {
                    call.send(Output::Details { files }).await;
                }
            }
        }
        FileRequest::Watch { path, recursive } => {
            let (real, node) = find(call, &absolute(&path).join(""), Follow::Yes)?;
            super::watch::serve(call, &real, node, recursive).await?
        }
        FileRequest::List { path } => {
            send_walk(call, &find(call, &absolute(&path).join(""), Follow::Yes)?, 1, &[]).await
        }
        FileRequest::Walk { path, depth, skip } => {
            send_walk(call, &find(call, &absolute(&path).join(""), Follow::Yes)?, depth, &skip)
                .await
        }
        FileRequest::ReadTexts { paths, .. } => {
            for name in paths {
                if let Ok((path, node)) = find(call, &absolute(&name), Follow::Yes)
                    && let Ok(bytes) = node.bytes(&path)
                    && !bytes[..bytes.len().min(CHUNK)].contains(&0)
                {
                    send_file(call, node.describe(&name), bytes).await;
                }
            }
        }
        FileRequest::Pack { path, .. } => {
            let (_, folder) = find(call, &absolute(&path).join(""), Follow::Yes)?;
            let mut items = Vec::new();
            for (path, node) in folder.walk(|_| true) {
                items.extend(node.describe(path.as_os_str().as_bytes()).into_item(None));
                items.extend(
                    node.bytes(&path).into_iter().flat_map(|bytes| blocks_of(&bytes[..]).flatten()),
                );
            }
            call.send_items(items).await;
        }
        FileRequest::Write { path, .. } if names_directory(&path) => {
            return Err(not_a_file(&absolute(&path)));
        }
        FileRequest::Write { path, how, mode, modified, .. } => {
            let target = |root: &Node| changer.target(root, &absolute(&path), Follow::Yes);
            // Refused before the content arrives, if it can be.
            guest.files(|root| root.clone().write(&target(root)?, |_| Ok(Vec::new())))?;
            let mut content = Vec::new();
            while let Some(bytes) = call.receive_data().await {
                check_size((content.len() + bytes.len()) as u64)?;
                content.extend(bytes);
            }
            guest.files(|root| {
                let path = target(root)?;
                root.write(&path, |old| {
                    Ok(if how == WriteMode::Append { [old, &content].concat() } else { content })
                })?;
                let mut file = root.get(&path)?.clone();
                (file.meta.mode, file.meta.modified) =
                    (mode.unwrap_or(file.meta.mode), modified.unwrap_or(file.meta.modified));
                root.put(&path, file)
            })?;
        }
        FileRequest::Edit { path, old, new } => guest.files(|root| {
            let path = changer.target(root, &absolute(&path), Follow::Yes)?;
            root.get(&path)?;
            root.write(&path, |text| {
                edit::edited(&path, text.into(), &old, &new, memchr::memmem::find)
            })
        })?,
        FileRequest::MakeDir { path } => guest.files(|root| {
            root.make_folder(&changer.target(root, &absolute(&path), Follow::Yes)?).map(drop)
        })?,
        FileRequest::Rename { from, to } => guest.files(|root| changer.rename(root, &from, &to))?,
        FileRequest::Remove { path, recursive } => guest.files(|root| {
            let path = changer.entry(root, &path)?;
            if !recursive && root.get(&path)?.entries().is_some_and(|entries| !entries.is_empty()) {
                return Err(not_empty(&path));
            }
            root.remove(&path)
        })?,
        FileRequest::Clear { path } => guest.files(|root| {
            let path = changer.target(root, &absolute(&path), Follow::No)?;
            root.put(&path, Node::new(0o755, Content::Directory(Default::default())))
        })?,
        FileRequest::Unpack { path, source } => {
            let items = call.receive_items().await;
            guest.files(|root| changer.unpack(root, &absolute(&path), source, items))?
        }
    }
    Ok(Reply::Done)
}

async fn send_file(call: &Call, file: FileInfo, bytes: &[u8]) {
    call.send(Output::Files { files: vec![file] }).await;
    for chunk in bytes.chunks(CHUNK) {
        call.send(Output::Data { bytes: chunk.into() }).await;
    }
}

async fn send_walk(call: &Call, (real, folder): &(PathBuf, Node), depth: u32, skip: &[Vec<u8>]) {
    let is_skipped =
        |path: &Path| skip.iter().any(|skipped| real.join(path).ends_with(path_of(skipped)));
    let enters = |path: &Path| match path.iter().count() {
        0 => true,
        level => level < depth as usize && !is_skipped(path),
    };
    for entries in folder.walk(enters)[1..].chunks(ENTRIES_PER_MESSAGE) {
        let files = entries.iter().map(|(path, node)| node.describe(path.as_os_str().as_bytes()));
        call.send(Output::Files { files: files.collect() }).await;
    }
}

fn not_a_file(path: &Path) -> Fault {
    fault(FaultKind::WrongKind, path, "names a directory")
}

fn not_empty(path: &Path) -> Fault {
    fault(FaultKind::AlreadyExists, path, "is a directory that is not empty")
}

/// Makes the changes of one call.
struct Changer {
    setup: Arc<Setup>,
    /// Whether it may change paths that no snapshot covers.
    ephemeral: bool,
}

impl Changer {
    /// The real path of something that is about to change.
    fn target(&self, root: &Node, path: &Path, follow: Follow) -> Result<PathBuf> {
        let real = root.resolve(path, follow)?;
        let is_covered = (self.setup.whole_filesystem || real.starts_with(WORKSPACE))
            && !left_out(&self.setup).any(|out| real.starts_with(out));
        match is_covered || self.ephemeral {
            true => Ok(real),
            false => Err(Fault::new(FaultKind::NotSaved, format!("{real:?}"))),
        }
    }

    /// The real path of something that is about to be removed or moved.
    fn entry(&self, root: &Node, path: &[u8]) -> Result<PathBuf> {
        require_name(path)?;
        let real = self.target(root, &absolute(path), Follow::No)?;
        if root.get(&real)?.entries().is_none() && path.ends_with(b"/") {
            return Err(fault(FaultKind::WrongKind, &real, "is not a directory"));
        } else if Path::new(WORKSPACE).starts_with(&real) {
            return Err(fault(
                FaultKind::Invalid,
                &real,
                "cannot be removed; remove what is in it",
            ));
        }
        Ok(real)
    }

    fn rename(&self, root: &mut Node, from: &[u8], to: &[u8]) -> Result<()> {
        let wants_directory = names_directory(to);
        let (from, to) = (self.entry(root, from)?, self.target(root, &absolute(to), Follow::No)?);
        let node = root.get(&from)?.clone();
        if wants_directory && node.entries().is_none() {
            return Err(not_a_file(&to));
        }
        root.make_folder(to.parent().unwrap_or(&to))?;
        match (node.entries(), root.get(&to).map(Node::entries)) {
            _ if from == to => Ok(()),
            _ if to.starts_with(&from) => {
                Err(fault(FaultKind::Invalid, &from, "cannot be moved into itself"))
            }
            _ if from.starts_with(&to) => Err(not_empty(&to)),
            (Some(_), Ok(Some(entries))) if !entries.is_empty() => Err(not_empty(&to)),
            (Some(_), Ok(None)) => Err(fault(FaultKind::WrongKind, &to, "is not a directory")),
            (None, Ok(Some(_))) => Err(not_a_file(&to)),
            _ => root.remove(&from).and_then(|()| root.put(&to, node)),
        }
    }

    fn unpack(
        &self,
        root: &mut Node,
        top: &Path,
        source: TreeSource,
        items: Vec<Item>,
    ) -> Result<()> {
        let had_top = root.find(top, Follow::Yes).is_ok();
        if source == TreeSource::Tar {
            root.make_folder(&self.target(root, top, Follow::Yes)?)?;
        }
        let place =
            |root: &Node, name: &[u8], follow| self.target(root, &top.join(path_of(name)), follow);
        let mut file = None;
        for item in items {
            match item {
                Item::Enter { name, .. }
                    if name.is_empty() && had_top && source == TreeSource::Tar => {}
                Item::Enter { name, meta, .. } => {
                    let path = place(
                        root,
                        &name,
                        if source == TreeSource::Sync { Follow::No } else { Follow::Yes },
                    )?;
                    if source != TreeSource::Tar
                        && root.get(&path).is_ok_and(|old| old.entries().is_none())
                    {
                        root.remove(&path)?;
                    }
                    let content = Content::Directory(root.make_folder(&path)?.clone().into());
                    root.put(&path, Node { meta: owned_by_root(meta), content })?;
                }
                Item::Leaf { name, meta, leaf, link } => {
                    let path = place(root, &name, Follow::No)?;
                    if source == TreeSource::Tar
                        && root.get(&path).is_ok_and(|old| old.entries().is_some())
                    {
                        return Err(not_a_file(&path));
                    }
                    match (link, leaf) {
                        (Some(first), _) => {
                            root.put(&path, root.get(&place(root, &first, Follow::No)?)?.clone())?
                        }
                        (None, Leaf::File { .. }) => {
                            file = Some((path, owned_by_root(meta), Vec::new()))
                        }
                        (None, leaf) => {
                            root.put(&path, Node::of_leaf(owned_by_root(meta), leaf)?)?
                        }
                    }
                }
                Item::Block { index, bytes, .. } => {
                    file.iter_mut()
                        .try_for_each(|(.., content)| write_block(content, index, &bytes))?;
                    if let Some((path, meta, content)) = file.take_if(|_| bytes.len() < BLOCK) {
                        root.put(&path, Node { meta, content: Content::File(content.into()) })?;
                    }
                }
                Item::Removed { name } => root.remove(&place(root, &name, Follow::No)?)?,
                _ => {}
            }
        }
        Ok(())
    }
}

fn owned_by_root(meta: Meta) -> Meta {
    Meta { uid: 0, gid: 0, ..meta }
}

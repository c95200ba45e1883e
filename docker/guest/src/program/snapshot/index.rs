//! The tree of stat data that a scan makes.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::blocks::BlockHashes;
use crate::program::fault::Result;
use crate::program::sys::Stat;
use crate::protocol::{Fault, FaultKind, FileKind, Limits, SYSTEM_ROOT, WORKSPACE};

pub struct Node {
    pub name: Box<CStr>,
    pub stat: Stat,
    /// Whether it could change without its stat data changing, so that the next capture must read it.
    pub suspect: bool,
    /// How many entries it stands for, itself included.
    pub weight: u32,
    /// How many of its extended attributes a snapshot cannot keep. A capture fills this in.
    pub skipped_xattrs: u16,
    pub body: Body,
}

pub enum Body {
    /// As the image has it, or left out of snapshots.
    Inherited,
    /// A socket or a device.
    Skipped,
    /// Its entries, in order of name.
    Directory(Vec<Node>),
    Leaf {
        /// The first path to the same inode, if this is not it.
        link: Option<Arc<PathBuf>>,
        blocks: Option<BlockHashes>,
    },
}

impl Node {
    pub fn children(&self) -> &[Node] {
        if let Body::Directory(children) = &self.body { children } else { &[] }
    }

    /// Whether this entry is surely as it was when `old` was scanned.
    pub fn is_same_as(&self, old: &Node) -> bool {
        !old.suspect && self.stat.same_state(&old.stat)
    }
}

impl Stat {
    /// The space taken is left out, as it changes when the kernel writes a file back.
    pub fn same_state(&self, other: &Stat) -> bool {
        Stat { allocated: 0, ..*self } == Stat { allocated: 0, ..*other }
    }
}

pub fn find<'a>(nodes: &'a [Node], name: &CStr) -> Option<&'a Node> {
    nodes.binary_search_by(|node| node.name.as_ref().cmp(name)).ok().map(|index| &nodes[index])
}

pub fn component(name: &CStr) -> &Path {
    Path::new(OsStr::from_bytes(name.to_bytes()))
}

/// Where a top-level entry is in the sandbox.
pub fn root_path(name: &CStr) -> (&'static CStr, &'static Path) {
    if name.to_bytes() == SYSTEM_ROOT {
        (c"/", Path::new("/"))
    } else {
        (c"/workspace", Path::new(WORKSPACE))
    }
}

fn visit(nodes: &mut [Node], action: &mut impl FnMut(&mut Node)) {
    for node in nodes {
        action(node);
        if let Body::Directory(children) = &mut node.body {
            visit(children, action);
        }
    }
}

/// Gives `action` each saved file outside the workspace, with its directory.
pub fn visit_system_files(roots: &mut [Node], action: &mut impl FnMut(&Path, &mut Node)) {
    fn walk(node: &mut Node, path: &mut PathBuf, action: &mut impl FnMut(&Path, &mut Node)) {
        let Body::Directory(children) = &mut node.body else { return };
        for child in children {
            if let Body::Directory(_) = child.body {
                path.push(component(&child.name));
                walk(child, path, action);
                path.pop();
            } else if matches!(child.body, Body::Leaf { .. }) && child.stat.kind() == FileKind::File
            {
                action(path, child);
            }
        }
    }
    for root in roots.iter_mut().filter(|root| root.name.to_bytes() == SYSTEM_ROOT) {
        walk(root, &mut "/".into(), action);
    }
}

/// Names a scanned tree's hard links and checks its size, in which a linked file counts once.
pub fn finish(roots: &mut [Node], limits: &Limits) -> Result<()> {
    name_hard_links(roots);
    let mut bytes = 0u64;
    visit(roots, &mut |node| {
        if let Body::Leaf { link: None, .. } = node.body {
            bytes = bytes.saturating_add(node.stat.size.min(node.stat.allocated));
        }
    });
    if bytes > limits.bytes {
        return Err(over_limit(format!(
            "the files take {bytes} bytes, and `max_snapshot_bytes` is {}",
            limits.bytes
        )));
    }
    Ok(())
}

/// Counts the entries and attributes of a captured tree that were not saved.
pub fn skipped(nodes: &[Node]) -> u64 {
    let own = |node: &Node| match &node.body {
        Body::Skipped => 1,
        Body::Inherited | Body::Leaf { link: Some(_), .. } => 0,
        _ => u64::from(node.skipped_xattrs) + skipped(node.children()),
    };
    nodes.iter().map(own).sum()
}

pub fn over_limit(message: String) -> Fault {
    Fault::new(FaultKind::OverLimit, message)
}

/// Points each further name of an inode at its first. Unlike an inode number, that is the same in
/// every container.
pub fn name_hard_links(roots: &mut [Node]) {
    fn walk(nodes: &mut [Node], path: &mut PathBuf, first: &mut HashMap<(u32, u64), Arc<PathBuf>>) {
        for node in nodes {
            match &mut node.body {
                Body::Directory(children) => {
                    path.push(component(&node.name));
                    walk(children, path, first);
                    path.pop();
                }
                Body::Leaf { link, .. } if node.stat.links > 1 => {
                    match first.entry((node.stat.device, node.stat.inode)) {
                        Entry::Occupied(earlier) => *link = Some(earlier.get().clone()),
                        Entry::Vacant(vacant) => {
                            vacant.insert(Arc::new(path.join(component(&node.name))));
                        }
                    }
                }
                _ => {}
            }
        }
    }
    for root in roots {
        if let Body::Directory(children) = &mut root.body {
            walk(children, &mut root_path(&root.name).1.to_owned(), &mut HashMap::new());
        }
    }
}

pub fn attach_block_hashes(roots: &mut [Node], by_inode: &HashMap<(u32, u64), BlockHashes>) {
    visit(roots, &mut |node| {
        if let (Body::Leaf { blocks, .. }, FileKind::File) = (&mut node.body, node.stat.kind()) {
            *blocks = by_inode.get(&(node.stat.device, node.stat.inode)).cloned();
        }
    });
}

pub fn allocated(nodes: &[Node]) -> u64 {
    let own = |node: &Node| match &node.body {
        Body::Directory(children) => node.stat.allocated + allocated(children),
        Body::Leaf { .. } => node.stat.allocated / u64::from(node.stat.links.max(1)),
        Body::Inherited | Body::Skipped => 0,
    };
    nodes.iter().map(own).sum()
}

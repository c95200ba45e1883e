//! The tree of stat data that a scan makes. One that follows the journal makes only a patch for the
//! tree before.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::blocks::BlockHashes;
use crate::program::sys::Stat;
use crate::protocol::{Fault, FaultKind, FileKind, SYSTEM_ROOT, WORKSPACE};

pub struct Node {
    pub name: Box<CStr>,
    pub stat: Stat,
    /// Whether it could change without its stat data changing, so that the next capture must read it.
    pub suspect: bool,
    /// How many entries it stands for, itself included.
    pub weight: u32,
    /// How many of its extended attributes a snapshot cannot keep. A capture fills this in.
    pub skipped_xattrs: u16,
    /// The journal's number for a directory, or 0.
    pub watch: i32,
    pub body: Body,
}

pub enum Body {
    /// As the image has it, or left out of snapshots.
    Inherited,
    /// A socket or a device.
    Skipped,
    /// Its entries, in order of name.
    Directory(Vec<Node>),
    /// A directory that is as it was, but for these entries.
    Patch(Vec<Node>),
    /// In a patch, an entry that has gone.
    Removed,
    Leaf {
        /// The first path to the same inode, if this is not it.
        link: Option<Arc<PathBuf>>,
        blocks: Option<BlockHashes>,
    },
}

impl Node {
    pub fn children(&self) -> &[Node] {
        match &self.body {
            Body::Directory(children) | Body::Patch(children) => children,
            _ => &[],
        }
    }

    pub fn is_patch(&self) -> bool {
        matches!(self.body, Body::Patch(_))
    }

    /// Makes this the result of a later scan.
    pub fn update(&mut self, new: Node) {
        let (old, patch) = match std::mem::replace(self, new) {
            Node { body: Body::Directory(old), .. } if let Body::Patch(patch) = &mut self.body => {
                (old, std::mem::take(patch))
            }
            _ => return,
        };
        let (mut children, mut added, mut has_removed) = (old, Vec::new(), false);
        for node in patch {
            has_removed |= matches!(node.body, Body::Removed);
            match children.binary_search_by(|child| child.name.cmp(&node.name)) {
                Ok(position) => children[position].update(node),
                Err(_) => added.push(node),
            }
        }
        if !added.is_empty() {
            children.append(&mut added);
            children.sort_by(|one, other| one.name.cmp(&other.name));
        }
        if has_removed {
            children.retain(|child| !matches!(child.body, Body::Removed));
        }
        self.body = Body::Directory(children);
    }

    /// Whether this entry is surely as it was when `old` was scanned.
    pub fn is_same_as(&self, old: &Node) -> bool {
        !old.suspect && self.stat.same_state(&old.stat)
    }
}

impl Stat {
    /// The space taken is left out, as it changes when the kernel writes a file back, and so is the
    /// device, which changes when a container is started again.
    pub fn same_state(&self, other: &Stat) -> bool {
        Stat { allocated: other.allocated, device: other.device, ..*self } == *other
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
        if let Body::Directory(children) | Body::Patch(children) = &mut node.body {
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
        if let Body::Leaf { blocks, .. } = &mut node.body
            && let Some(hashes) = by_inode.get(&(node.stat.device, node.stat.inode))
        {
            *blocks = Some(hashes.clone());
        }
    });
}

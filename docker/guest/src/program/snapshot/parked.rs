//! Keeps the index in a file while the container is parked, so that no file has to be read again.

use std::ffi::{CString, OsString};
use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, ErrorKind, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};
use std::time::SystemTime;

use super::index::{self, Body, Node, component};
use crate::program::coverage::PARKED_INDEX;
use crate::program::sys::{self, Dir, Stat};
use crate::protocol::wire::{wire_enum, wire_struct};
use crate::protocol::{Time, Wire};

wire_struct! {
    Header {
        tag: Vec<u8>,
        allocated: u64,
        roots: u32,
        /// When it was written, if the root is fuse-overlayfs.
        fuse_parked_at: Option<Time>,
    }
}

wire_enum! {
    Kind {
        0 => Inherited,
        1 => Skipped,
        2 => Directory { entries: u32 },
        3 => Leaf { link: Option<Vec<u8>> },
    }
}

wire_struct! {
    Entry {
        name: Vec<u8>,
        sizes: (u64, u64),
        times: (Time, Time),
        inode: (u64, u32),
        owner: (u32, u32),
        mode: u32,
        skipped_xattrs: u16,
        kind: Kind,
    }
}

/// Changes `/` and leaves its mtime, which snapshots keep.
fn in_top<T>(change: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let top = Dir::open(c"/")?;
    let modified = top.stat(c".")?.modified;
    let changed = change();
    top.set_modified(c".", modified).and(changed)
}

fn put(out: &mut impl Write, value: &impl Wire) -> io::Result<()> {
    let mut bytes = Vec::with_capacity(128);
    value.put(&mut bytes);
    out.write_all(&(bytes.len() as u32).to_le_bytes()).and_then(|()| out.write_all(&bytes))
}

fn take<T: Wire>(input: &mut impl Read) -> io::Result<T> {
    let (mut length, mut bytes) = ([0; 4], Vec::with_capacity(128));
    input.read_exact(&mut length)?;
    input.take(u32::from_le_bytes(length).into()).read_to_end(&mut bytes)?;
    T::decode(&bytes).map_err(|_| ErrorKind::InvalidData.into())
}

/// Nothing may have run since the index was made, so none of its entries is suspect any more.
pub fn write(tag: Vec<u8>, allocated: u64, roots: &mut [Node], is_fuse: bool) -> io::Result<()> {
    fn put_node(out: &mut impl Write, node: &Node) -> io::Result<()> {
        let Stat { inode, size, allocated, modified, changed, links, mode, uid, gid, .. } =
            node.stat;
        let kind = match &node.body {
            Body::Directory(children) => Kind::Directory { entries: children.len() as u32 },
            Body::Leaf { link, .. } => {
                Kind::Leaf { link: link.as_ref().map(|it| it.as_os_str().as_bytes().into()) }
            }
            Body::Skipped => Kind::Skipped,
            _ => Kind::Inherited,
        };
        let entry = Entry {
            name: node.name.to_bytes().into(),
            sizes: (size, allocated),
            times: (modified, changed),
            inode: (inode, links),
            owner: (uid, gid),
            mode,
            skipped_xattrs: node.skipped_xattrs,
            kind,
        };
        put(out, &entry)?;
        node.children().iter().try_for_each(|child| put_node(out, child))
    }
    let fuse_parked_at = is_fuse.then(|| write_times_through(roots));
    let mut out = BufWriter::with_capacity(1 << 20, in_top(|| File::create_new(PARKED_INDEX))?);
    put(&mut out, &Header { tag, allocated, roots: roots.len() as u32, fuse_parked_at })?;
    roots.iter().try_for_each(|root| put_node(&mut out, root))?;
    out.flush()
}

/// With FUSE, a file that was written in this boot has its times from the kernel's cache, and the next
/// boot would see slightly later ones. So its mtime is set on the disk too. Its ctime cannot be, and is
/// taken as it is found, if it is no later than the time that this gives.
fn write_times_through(roots: &mut [Node]) -> Time {
    index::visit_system_files(roots, &mut |directory, node| {
        // If this fails, the file is read once more.
        if node.stat.changed >= *BOOTED_AT {
            drop(sys::set_modified(&directory.join(component(&node.name)), node.stat.modified));
        }
    });
    SystemTime::now().into()
}

static BOOTED_AT: LazyLock<Time> = LazyLock::new(|| sys::file_clock().unwrap_or_default());

/// What the boot before wrote down.
pub struct Parked {
    pub header: Header,
    input: BufReader<File>,
}

impl Parked {
    /// Opens the file and removes it, since it will be out of date once anything has run.
    pub fn take() -> io::Result<Option<Self>> {
        LazyLock::force(&BOOTED_AT);
        if !fs::symlink_metadata(PARKED_INDEX).is_ok_and(|file| file.is_file()) {
            return Ok(None);
        }
        let mut input = BufReader::with_capacity(1 << 17, File::open(PARKED_INDEX)?);
        in_top(|| fs::remove_file(PARKED_INDEX))?;
        Ok(Some(Self { header: take(&mut input)?, input }))
    }

    pub fn roots(mut self) -> io::Result<Vec<Node>> {
        let mut roots = take_nodes(&mut self.input, self.header.roots)?;
        if let Some(parked_at) = self.header.fuse_parked_at {
            index::visit_system_files(&mut roots, &mut |directory, node| {
                let file = fs::symlink_metadata(directory.join(component(&node.name)));
                let changed = file
                    .map(|file| Time { seconds: file.ctime(), nanos: file.ctime_nsec() as u32 });
                node.stat.changed =
                    changed.ok().filter(|it| *it <= parked_at).unwrap_or(node.stat.changed);
            });
        }
        Ok(roots)
    }
}

fn take_nodes(input: &mut impl Read, count: u32) -> io::Result<Vec<Node>> {
    let mut nodes = Vec::with_capacity(count as usize);
    for _ in 0..count {
        let Entry { name, sizes, times, inode, owner, mode, skipped_xattrs, kind } = take(input)?;
        let ((size, allocated), (modified, changed), (inode, links), (uid, gid)) =
            (sizes, times, inode, owner);
        let stat =
            Stat { inode, size, allocated, modified, changed, device: 0, links, mode, uid, gid };
        let body = match kind {
            Kind::Inherited => Body::Inherited,
            Kind::Skipped => Body::Skipped,
            Kind::Directory { entries } => Body::Directory(take_nodes(input, entries)?),
            Kind::Leaf { link } => {
                let link = link.map(|path| Arc::new(PathBuf::from(OsString::from_vec(path))));
                Body::Leaf { link, blocks: None }
            }
        };
        let name = CString::new(name)?.into();
        let mut node =
            Node { name, stat, suspect: false, weight: 1, skipped_xattrs, watch: 0, body };
        node.weight += node.children().iter().map(|child| child.weight).sum::<u32>();
        nodes.push(node);
    }
    Ok(nodes)
}

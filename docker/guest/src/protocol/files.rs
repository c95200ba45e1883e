//! File calls. Paths are bytes, absolute, or relative to the workspace or to `~`.

use std::ffi::OsStr;
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::wire::{wire_enum, wire_struct};
use super::{Fault, FaultKind, Item, Leaf, Listing, Meta, Time};

wire_enum! {
    /// One operation on the sandbox's files, done as its user.
    FileRequest {
        /// Sends the file's description, then its bytes.
        0 => Read { path: Vec<u8>, offset: u64, length: Option<u64> },
        /// Takes the input as the file's content. Nothing changes unless all of it arrives.
        1 => Write { path: Vec<u8>, how: WriteMode, mode: Option<u32>, modified: Option<Time>, attributes: Option<Attributes> },
        /// Describes a path, without following a final symlink.
        2 => Stat { path: Vec<u8> },
        /// Describes a directory's entries, in order of name.
        3 => List { path: Vec<u8> },
        /// Makes a directory and its parents.
        4 => MakeDir { path: Vec<u8> },
        /// Moves a path.
        5 => Rename { from: Vec<u8>, to: Vec<u8> },
        /// Removes a path.
        6 => Remove { path: Vec<u8>, recursive: bool },
        /// Describes all that is under a directory, each named by its relative path. It follows no
        /// symlink, and enters no directory whose name or absolute path is in `skip`.
        8 => Walk { path: Vec<u8>, depth: u32, skip: Vec<Vec<u8>> },
        /// Sends the description and the bytes of each path that is a readable text file. With
        /// `needles`, it may leave out those that have none of them.
        9 => ReadTexts { paths: Vec<Vec<u8>>, needles: Vec<Vec<u8>> },
        /// Replaces the one place where a file has `old`, keeping the file's line endings.
        10 => Edit { path: Vec<u8>, old: Vec<u8>, new: Vec<u8> },
        /// Describes what a path leads to, and gives its real, absolute path as its name.
        11 => Resolve { path: Vec<u8> },
        /// Leaves an empty directory that the user can reach and fill, whatever the modes and
        /// owners of what was in it. Mounts stay.
        14 => Clear { path: Vec<u8> },
        /// Writes the tree of [`Item`]s that is the input. Unlike in a snapshot, names and links
        /// are paths relative to `path`, so entries come in any order and there is no `Leave`.
        /// A file ends with its first block that is short, and is not written without one.
        17 => Unpack { path: Vec<u8>, source: TreeSource },
        /// Sends a directory in the form that `Unpack` takes, with every block. Unless told to skip
        /// them, it first looks for files that the user cannot read, and fails with their names.
        18 => Pack { path: Vec<u8>, skip_unreadable: bool },
        /// Sends what changes in a directory, or anywhere under it, until that is gone. It answers
        /// any input with `Connected`, once it has sent all that came before.
        19 => Watch { path: Vec<u8>, recursive: bool },
        /// Describes a path in full, or with a `depth` above 0 what is under it.
        20 => Describe { path: Vec<u8>, depth: u32 },
    }
}

wire_struct! {
    /// The extended attributes that replace a file's own under `user.` and `prefix`.
    Attributes {
        /// What their names begin with.
        prefix: String,
        /// The rest of each name, and its value.
        values: Vec<(String, String)>,
    }
}

wire_struct! {
    /// The full description of a path.
    FileDetails {
        /// Its name is its absolute path.
        file: FileInfo,
        /// Its owner's name, or else number.
        owner: String,
        /// The same for its group.
        group: String,
        /// What a symlink leads to in the end, and where that is.
        real: Option<(FileKind, Vec<u8>)>,
        /// Its extended attributes under `user.`, without that.
        attributes: Vec<(Vec<u8>, Vec<u8>)>,
    }
}

impl FileDetails {
    /// The bytes of its texts.
    pub fn weight(&self) -> usize {
        let Self { file, owner, group, real, attributes } = self;
        let links = file.target.iter().chain(real.iter().map(|(_, path)| path)).map(Vec::len);
        let attributes = attributes.iter().map(|(name, value)| name.len() + value.len() + 64);
        links.chain(attributes).sum::<usize>() + file.name.len() + owner.len() + group.len()
    }
}

wire_enum! {
    /// Where a tree comes from, which decides what happens to the files that are in its way.
    #[derive(Copy)]
    TreeSource {
        /// An upload. As with `tar -x`, files replace files and symlinks, but no directory.
        0 => Tar,
        /// A template's seed. It replaces anything, except that it follows symlinks to directories.
        1 => Seed,
        /// A template's synced folder. It replaces anything.
        2 => Sync,
    }
}

wire_enum! {
    /// What a write does with the file's old content.
    #[derive(Copy)]
    WriteMode {
        /// Replaces it, as `>` does, and atomically where that makes no other difference.
        0 => Replace,
        /// Adds to it.
        1 => Append,
    }
}

wire_enum! {
    /// What a path is.
    #[derive(Copy, Default)]
    FileKind {
        /// A regular file.
        #[default]
        0 => File,
        /// A directory.
        1 => Directory,
        /// A symbolic link.
        2 => Symlink,
        /// A socket or a device.
        3 => Other,
        /// A named pipe.
        4 => Fifo,
    }
}

wire_enum! {
    /// What has happened to a path.
    #[derive(Copy)]
    ChangeKind {
        /// It was made, or moved there, perhaps in the place of another.
        0 => Created,
        /// It was written to.
        1 => Modified,
        /// Its mode, owner, times or attributes were set.
        2 => Attributes,
        /// It was moved away.
        3 => Moved,
        /// It was removed.
        4 => Removed,
        /// Changes under it have been lost.
        5 => Overflow,
    }
}

wire_struct! {
    /// One change under a watched directory.
    Change {
        /// Relative to that directory.
        path: Vec<u8>,
        /// What has happened.
        kind: ChangeKind,
        /// Whether it is a directory.
        is_directory: bool,
        /// Whether it was created with its content, which then has no change of its own.
        is_filled: bool,
    }
}

wire_struct! {
    /// The description of a path.
    #[derive(Default)]
    FileInfo {
        /// Its last component, unless the request says otherwise.
        name: Vec<u8>,
        /// What it is.
        kind: FileKind,
        /// Its length in bytes.
        size: u64,
        /// Its permission bits.
        mode: u32,
        /// Its owner.
        uid: u32,
        /// Its group.
        gid: u32,
        /// When its content last changed.
        modified: Time,
        /// Where a symlink points.
        target: Option<Vec<u8>>,
        /// The device and the inode of an entry that has several names.
        shared_inode: Option<(u64, u64)>,
    }
}

impl FileKind {
    /// The kind that the type bits of a `stat` mode give.
    pub fn of_mode(mode: u32) -> Self {
        match mode & 0o170_000 {
            0o100_000 => Self::File,
            0o040_000 => Self::Directory,
            0o120_000 => Self::Symlink,
            0o010_000 => Self::Fifo,
            _ => Self::Other,
        }
    }
}

impl FileInfo {
    /// Describes `path`, whose metadata this is.
    pub fn of(path: &Path, metadata: &Metadata) -> io::Result<Self> {
        let target = metadata.is_symlink().then(|| fs::read_link(path)).transpose()?;
        Ok(Self {
            name: path.file_name().unwrap_or_default().as_bytes().to_vec(),
            kind: FileKind::of_mode(metadata.mode()),
            size: metadata.len(),
            mode: metadata.mode() & 0o7777,
            uid: metadata.uid(),
            gid: metadata.gid(),
            modified: Time { seconds: metadata.mtime(), nanos: metadata.mtime_nsec() as u32 },
            target: target.map(|target| target.into_os_string().into_vec()),
            shared_inode: (!metadata.is_dir() && metadata.nlink() > 1)
                .then(|| (metadata.dev(), metadata.ino())),
        })
    }

    /// The item that stands for this entry. Sockets and devices have none.
    pub fn into_item(self, link: Option<Vec<u8>>) -> Option<Item> {
        let Self { name, size, mode, uid, gid, modified, .. } = self;
        let meta = Meta { mode, uid, gid, modified, xattrs: Vec::new() };
        let leaf = match self.kind {
            FileKind::Directory => {
                return Some(Item::Enter { name, meta, listing: Listing::Changes });
            }
            FileKind::File => Leaf::File { size },
            FileKind::Symlink => Leaf::Symlink { target: self.target? },
            FileKind::Fifo => Leaf::Fifo,
            FileKind::Other => return None,
        };
        Some(Item::Leaf { name, meta, leaf, link })
    }

    /// Whether this entry is a copy of `item`, judged by kind, size, target, mode and time.
    pub fn matches(&self, item: &Item) -> bool {
        let (meta, is_alike) = match item {
            Item::Enter { meta, .. } => (meta, self.kind == FileKind::Directory),
            Item::Leaf { meta, leaf, .. } => match leaf {
                Leaf::File { size } => (meta, (self.kind, self.size) == (FileKind::File, *size)),
                Leaf::Fifo => (meta, self.kind == FileKind::Fifo),
                Leaf::Symlink { target } => return self.target.as_ref() == Some(target),
            },
            _ => return false,
        };
        is_alike && (self.mode, self.modified) == (meta.mode, meta.modified)
    }
}

/// Whether a path's spelling says that it is a directory. `Path` drops these endings.
pub fn names_directory(path: &[u8]) -> bool {
    matches!(path.rsplit(|byte| *byte == b'/').next(), Some(b"" | b"." | b".."))
}

/// Refuses `.` and `..`, as `rm` and `mv` do, and a `~` that may have been meant as a name.
pub fn require_name(path: &[u8]) -> Result<(), Fault> {
    let last = path.rsplit(|byte| *byte == b'/').find(|part| !part.is_empty());
    let advice = match (path, last) {
        (b"~" | b"~/", _) => "write out the home directory's path, or ./~ for a file of that name",
        (_, Some(b"." | b"..")) => "give the directory's own name",
        _ => return Ok(()),
    };
    let path = OsStr::from_bytes(path);
    Err(Fault::new(FaultKind::Invalid, format!("{path:?} cannot be removed or moved; {advice}")))
}

//! File calls. Paths are bytes, absolute, or relative to the workspace or to `~`.

use super::Time;
use super::wire::{wire_enum, wire_struct};

wire_enum! {
    /// One operation on the sandbox's files, done as its user.
    FileRequest {
        /// Sends the file's description, then its bytes.
        0 => Read { path: Vec<u8>, offset: u64, length: Option<u64> },
        /// Takes the input as the file's content. Nothing changes unless all of it arrives.
        1 => Write { path: Vec<u8>, how: WriteMode, mode: Option<u32>, modified: Option<Time> },
        /// Describes a path, without following a final symlink.
        2 => Stat { path: Vec<u8> },
        /// Describes a directory's entries, in order of name.
        3 => List { path: Vec<u8> },
        /// Makes a directory and its parents.
        4 => MakeDir { path: Vec<u8>, mode: Option<u32>, modified: Option<Time> },
        /// Moves a path.
        5 => Rename { from: Vec<u8>, to: Vec<u8> },
        /// Removes a path.
        6 => Remove { path: Vec<u8>, recursive: bool },
        /// Makes `path` a symlink to `target`, replacing any file there.
        7 => Symlink { path: Vec<u8>, target: Vec<u8>, modified: Time },
        /// Describes all that is under a directory, each named by its relative path. It follows no
        /// symlink, and enters no directory whose name is in `skip`.
        8 => Walk { path: Vec<u8>, depth: u32, skip: Vec<Vec<u8>> },
        /// Sends the description and the bytes of each path that is a readable text file.
        9 => ReadTexts { paths: Vec<Vec<u8>> },
        /// Replaces the one place where a file has `old`, keeping the file's line endings.
        10 => Edit { path: Vec<u8>, old: Vec<u8>, new: Vec<u8> },
        /// Describes what a path leads to, and gives its real, absolute path as its name.
        11 => Resolve { path: Vec<u8> },
        /// Fails, and names them, if a directory has files that the user cannot read.
        12 => CheckReadable { path: Vec<u8> },
        /// Makes a directory, or lets the user fill one that is theirs and read-only. It describes
        /// the directory as it was, if it was there.
        13 => OpenUp { path: Vec<u8> },
        /// Empties a directory that is the user's, or removes an entry of one, whatever the modes
        /// and owners further down. Mounts stay.
        14 => Clear { path: Vec<u8> },
        /// Makes `path` another name for `existing`, replacing any file there.
        15 => HardLink { path: Vec<u8>, existing: Vec<u8> },
        /// Makes a named pipe, replacing any file there.
        16 => Fifo { path: Vec<u8>, mode: u32, modified: Time },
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
        /// Puts a new file in the place of any file or symlink, as `tar -x` does. The setuid and
        /// setgid bits are kept only if the new file has this owner and this group.
        2 => Unpack { uid: u32, gid: u32 },
        /// The same for a template's file, which a sandbox that is past its disk limit gets too.
        3 => Provision,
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

wire_struct! {
    /// The description of a path.
    #[derive(Default)]
    FileInfo {
        /// Its last component.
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
        /// The device and the inode of a file that has several names.
        shared_inode: Option<(u64, u64)>,
    }
}

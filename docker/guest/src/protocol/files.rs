//! File calls. Paths are bytes, absolute or relative to the workspace.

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
        /// Makes `path` a link to `target`, replacing any file there.
        7 => Link { path: Vec<u8>, target: Vec<u8>, hard: bool },
        /// Describes all that is under a directory, each named by its relative path. It follows no
        /// symlink, and enters no directory whose name is in `skip`.
        8 => Walk { path: Vec<u8>, depth: u32, skip: Vec<Vec<u8>> },
        /// Sends the description and the bytes of each path that is a readable text file.
        9 => ReadTexts { paths: Vec<Vec<u8>> },
        /// Replaces the one place where a file has `old`.
        10 => Edit { path: Vec<u8>, old: Vec<u8>, new: Vec<u8> },
    }
}

wire_enum! {
    /// What a write does with the file's old content.
    #[derive(Copy)]
    WriteMode {
        /// Replaces it atomically.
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
        /// A FIFO, socket or device.
        3 => Other,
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
    }
}

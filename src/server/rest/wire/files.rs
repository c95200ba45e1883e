use super::{answer, query, request, timestamp};
use crate::model::{FileInfo, FileKind};

query! {
    pub struct PathQuery {
        /// Absolute, or relative to `/workspace`.
        #[param(example = "notes.txt")]
        pub path: String,
    }

    pub struct FolderQuery {
        /// Absolute, or relative to `/workspace`, which is the default.
        #[serde(default)]
        pub path: String,
    }

    pub struct TarQuery {
        /// Absolute, or relative to `/workspace`, which is the default.
        #[serde(default)]
        pub path: String,
        /// Leave out the files that the sandbox's user may not read, instead of failing.
        #[serde(default)]
        pub skip_unreadable: bool,
    }

    pub struct ReadQuery {
        /// Absolute, or relative to `/workspace`.
        #[param(example = "notes.txt")]
        pub path: String,
        #[serde(default)]
        pub offset: u64,
        pub length: Option<u64>,
    }

    pub struct WriteQuery {
        /// Absolute, or relative to `/workspace`. Parent folders are made.
        #[param(example = "notes.txt")]
        pub path: String,
        #[serde(default)]
        pub append: bool,
        /// Permission bits, in octal. Without them, a file keeps those that it has. Only its owner
        /// and root may change them.
        #[param(pattern = "^[0-7]{1,4}$")]
        pub mode: Option<String>,
        /// Allow a path that no snapshot covers.
        #[serde(default)]
        pub ephemeral: bool,
    }

    pub struct RemoveQuery {
        /// Absolute, or relative to `/workspace`.
        pub path: String,
        /// Remove a folder with all that it holds.
        #[serde(default)]
        pub recursive: bool,
        /// Allow a path that no snapshot covers.
        #[serde(default)]
        pub ephemeral: bool,
    }

    pub struct ChangeFolderQuery {
        /// Absolute, or relative to `/workspace`, which is the default.
        #[serde(default)]
        pub path: String,
        /// Allow a path that no snapshot covers.
        #[serde(default)]
        pub ephemeral: bool,
    }
}

request! {
    pub struct RenameRequest {
        pub from: String,
        pub to: String,
        /// Allow paths that no snapshot covers.
        pub ephemeral: Option<bool>,
    }
}

answer! {
    pub struct File {
        pub name: String,
        /// `file`, `directory`, `symlink` or `other`.
        pub kind: String,
        pub size: u64,
        /// Permission bits, in octal.
        pub mode: String,
        pub uid: u32,
        pub gid: u32,
        #[schema(format = DateTime)]
        pub modified: String,
        /// Where a symlink points.
        pub target: Option<String>,
    }
}

impl From<FileInfo> for File {
    fn from(FileInfo { name, kind, size, mode, uid, gid, modified, target }: FileInfo) -> Self {
        let kind = match kind {
            FileKind::File => "file",
            FileKind::Directory => "directory",
            FileKind::Symlink => "symlink",
            FileKind::Other => "other",
        };
        let (name, target) = (
            name.to_string_lossy().into_owned(),
            target.map(|target| target.to_string_lossy().into_owned()),
        );
        Self {
            name,
            kind: kind.into(),
            size,
            mode: format!("{mode:04o}"),
            uid,
            gid,
            modified: timestamp(modified),
            target,
        }
    }
}

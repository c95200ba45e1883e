//! File calls and searches.

use super::{answer, query, request};
use crate::api::Match;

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

    pub struct DescribeQuery {
        /// Absolute, or relative to `/workspace`, which is the default.
        #[serde(default)]
        pub path: String,
        /// Above 0, describe instead what is in the folder, down to this many levels.
        #[param(maximum = 255)]
        pub depth: Option<u8>,
    }

    pub struct WatchQuery {
        /// Absolute, or relative to `/workspace`, which is the default.
        #[serde(default)]
        pub path: String,
        /// Whether subfolders are watched too, as they are by default.
        pub recursive: Option<bool>,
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
        /// Who reads it, if not the template's user: a name, `uid` or `uid:gid`.
        pub user: Option<String>,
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
        /// A JSON object of texts, which replace the file's extended attributes under `user.`.
        pub attributes: Option<String>,
        /// Who writes it, if not the template's user: a name, `uid` or `uid:gid`.
        pub user: Option<String>,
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

    pub struct GlobQuery {
        /// `*` stays within one folder, and `**` crosses them.
        #[param(example = "src/**/*.py")]
        pub pattern: String,
        /// The most paths to give. The default is 1,000.
        #[param(minimum = 1, maximum = 10_000)]
        pub limit: Option<usize>,
    }

    pub struct LinesQuery {
        #[param(example = "notes.txt")]
        pub path: String,
        /// The number of the first line to give. The default is 1.
        #[param(minimum = 1)]
        pub first: Option<u64>,
        /// The most lines to give. The default is 2,000.
        #[param(minimum = 1)]
        pub count: Option<u64>,
    }
}

request! {
    pub struct SearchRequest {
        /// A regular expression, which is matched against each line.
        #[schema(min_length = 1, example = "fn \\w+")]
        pub pattern: String,
        /// Take the pattern as plain text.
        pub literal: Option<bool>,
        pub ignore_case: Option<bool>,
        /// The folder or the file, if not `/workspace`.
        pub path: Option<String>,
        /// Only files that match. A glob with no `/` is matched against names.
        pub glob: Option<String>,
        /// The most lines to give. The default is 200.
        #[schema(minimum = 1, maximum = 10_000)]
        pub limit: Option<usize>,
    }

    pub struct EditRequest {
        pub path: String,
        /// Text that the file must have exactly once.
        #[schema(min_length = 1)]
        pub old: String,
        pub new: String,
        /// Allow a path that no snapshot covers.
        pub ephemeral: Option<bool>,
    }

    pub struct RenameRequest {
        pub from: String,
        pub to: String,
        /// Allow paths that no snapshot covers.
        pub ephemeral: Option<bool>,
    }
}

answer! {
    pub struct Paths {
        pub paths: Vec<String>,
        /// Whether there are more.
        pub truncated: bool,
    }

    pub struct Matches {
        pub matches: Vec<Match>,
        /// Whether there are more.
        pub truncated: bool,
    }
}

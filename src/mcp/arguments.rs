//! What each tool takes. The comments here are what the model reads.

use rmcp::handler::server::common::schema_for_type;
use rmcp::model::{Tool, ToolAnnotations};
use rmcp::schemars::JsonSchema;
use serde::Deserialize;

macro_rules! arguments {
    ($($item:item)*) => {$(
        #[derive(Deserialize, JsonSchema)]
        #[schemars(crate = "rmcp::schemars", inline)]
        #[serde(deny_unknown_fields, rename_all = "snake_case")]
        $item
    )*};
}

arguments! {
    pub struct Run {
        /// Text for the shell.
        pub command: String,
        /// Where to start, if not in /workspace.
        pub cwd: Option<String>,
        /// Kill it after this many seconds. The default is 120.
        pub timeout_seconds: Option<u64>,
    }

    pub struct Read {
        /// The file.
        pub path: String,
        /// The number of the first line to read. The default is 1.
        pub first_line: Option<u64>,
        /// The most lines to read. The default is 2000.
        pub line_count: Option<u64>,
    }

    pub struct Write {
        /// The file. Its folders are made if need be.
        pub path: String,
        /// The text to write.
        pub content: String,
        /// Add to the end of the file, instead of replacing it.
        #[serde(default)]
        pub append: bool,
    }

    pub struct Edit {
        /// The file.
        pub path: String,
        /// The exact text to replace, white space included.
        pub old: String,
        /// What to put in its place.
        pub new: String,
    }

    pub struct Search {
        /// A regular expression to find in each line. Leave it out to list files by `glob` alone.
        pub pattern: Option<String>,
        /// Which files, such as `*.py` or `src/**/test_*.py`. With no `/`, it matches names in every folder.
        pub glob: Option<String>,
        /// The folder or file to look in, if not /workspace.
        pub path: Option<String>,
        /// Take capital and small letters in `pattern` as the same.
        #[serde(default)]
        pub ignore_case: bool,
    }

    pub struct Services {
        /// What to do.
        pub action: Action,
        /// The service's name. Only `list` needs none.
        pub name: Option<String>,
        /// For `start`: shell text that stays in the foreground.
        pub command: Option<String>,
        /// For `start`: where to start, if not in /workspace.
        pub cwd: Option<String>,
    }

    pub enum Action {
        List,
        Start,
        Logs,
        Stop,
    }

    pub struct History {
        /// A snapshot's number, to see which files it changed.
        pub snapshot: Option<u64>,
    }

    pub struct Rollback {
        /// The number of the snapshot to go back to, from `history`.
        pub snapshot: u64,
    }
}

pub fn described() -> Vec<Tool> {
    fn tool<T: JsonSchema + 'static>(
        name: &'static str,
        read_only: bool,
        description: &'static str,
    ) -> Tool {
        Tool::new(name, description, schema_for_type::<T>())
            .annotate(ToolAnnotations::new().read_only(read_only))
    }
    vec![
        tool::<Run>(
            "run",
            false,
            "Runs a shell command, and gives its exit status and its output, with stderr merged in. Each call has a new shell and no input. What it starts with `&` keeps running, and shows in `services`.",
        ),
        tool::<Read>(
            "read",
            true,
            "Reads a text file, or a range of its lines. Each line is shown after its number and a tab, which are not part of the file.",
        ),
        tool::<Write>(
            "write",
            false,
            "Creates or replaces a file, or adds to its end. To change part of a file, use `edit`.",
        ),
        tool::<Edit>(
            "edit",
            false,
            "Replaces one piece of text in a file. It fails, and changes nothing, unless `old` is in the file exactly once.",
        ),
        tool::<Search>(
            "search",
            true,
            "Finds the lines that match a regular expression, as path:line:text, or with only a glob finds files by name. Binary files and .git are not searched.",
        ),
        tool::<Services>(
            "services",
            false,
            "Lists, starts and stops long-running processes such as web servers, and shows their output. A service outlives this session, and is started again whenever the sandbox is.",
        ),
        tool::<History>(
            "history",
            true,
            "Lists the saved snapshots of the sandbox's files, newest first, or the files that one of them changed.",
        ),
        tool::<Rollback>(
            "rollback",
            false,
            "Puts all files back as they were in an earlier snapshot, and restarts the sandbox. This makes a new snapshot, so it can itself be undone.",
        ),
    ]
}

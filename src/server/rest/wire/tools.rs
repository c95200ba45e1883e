use super::{answer, query, request};

query! {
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

    #[cfg(feature = "mcp")]
    pub struct ToolQuery {
        /// The template of a new scope.
        pub template: Option<String>,
    }

    #[cfg(feature = "mcp")]
    pub struct McpQuery {
        #[serde(default = "default_mcp_scope")]
        pub scope: String,
        pub template: Option<String>,
    }
}

#[cfg(feature = "mcp")]
fn default_mcp_scope() -> String {
    "mcp".into()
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

    pub struct Match {
        pub path: String,
        /// From 1.
        pub line: u64,
        /// The line, or of a long one 400 bytes around the match.
        pub text: String,
    }

    pub struct Lines {
        pub text: String,
        /// Whether the file goes on.
        pub more: bool,
        /// Whether the text was cut off at 1 MiB.
        pub truncated: bool,
    }

    #[cfg(feature = "mcp")]
    pub struct ToolAnswer {
        /// What to show the model.
        pub text: String,
        pub is_error: bool,
    }
}

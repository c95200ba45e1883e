//! What each tool takes. The comments here are what the model reads.

use rmcp::handler::server::common::schema_for_type;
use rmcp::model::{JsonObject, Tool, ToolAnnotations};
use rmcp::schemars::JsonSchema;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::model::{Error, Result, printable};

/// Reads a tool's arguments. Models often send a number or a boolean in another form than the
/// schema's, so those are converted where that loses nothing, and a null counts as left out.
pub fn parse<T: DeserializeOwned + JsonSchema + 'static>(mut arguments: JsonObject) -> Result<T> {
    let schema = schema_for_type::<T>();
    arguments.retain(|_, value| !value.is_null());
    for (name, value) in &mut arguments {
        let types =
            schema.get("properties").map_or(&Value::Null, |all| &all[name.as_str()]["type"]);
        let is = |wanted: &str| {
            types == wanted
                || types.as_array().is_some_and(|types| types.iter().any(|one| one == wanted))
        };
        if is("integer")
            && let Some(number) = as_integer(value)
        {
            *value = number.into();
        } else if is("boolean")
            && let Some(flag) = as_boolean(value)
        {
            *value = flag.into();
        }
    }
    serde_path_to_error::deserialize(Value::Object(arguments)).map_err(|error| {
        Error::InvalidRequest(format!("bad arguments: {:.500}", printable(&error.to_string())))
    })
}

fn as_integer(value: &Value) -> Option<u64> {
    /// Past this, a float no longer tells neighbouring integers apart.
    const EXACT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;
    let number = value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())?;
    ((0.0..EXACT).contains(&number) && number.fract() == 0.0).then_some(number as u64)
}

fn as_boolean(value: &Value) -> Option<bool> {
    value.as_str()?.trim().to_ascii_lowercase().parse().ok()
}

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

    pub struct RunCode {
        /// The cell's code.
        pub code: String,
        /// The language of one of the sandbox's Jupyter kernels. The default is python.
        pub language: Option<String>,
        /// Any name, for a kernel whose variables are separate from the default one's.
        pub context: Option<String>,
        /// Interrupt it after this many seconds. The default is 120.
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
        /// For `start`: shell text, as for `run`, that stays in the foreground.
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
            "Runs a command in bash, or in sh if the sandbox has no bash, and gives its exit status and its output, with stderr merged in. If a command fails to parse or is not found in a shell other than bash, the result names the shell. Each call has a new shell and no input. What it starts with `&` keeps running, and shows in `services`.",
        ),
        tool::<RunCode>(
            "run_code",
            false,
            "Runs a notebook cell in a Jupyter kernel, and gives what it printed, the value of its last expression, and any plots as images. Variables and imports last from call to call, until the answer says that the kernel is new.",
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
            "Lists, starts and stops long-running processes such as web servers, and shows their output. A service outlives this session, and is started again when it fails and whenever the sandbox is.",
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn parsed<T: DeserializeOwned + JsonSchema + 'static>(arguments: Value) -> Result<T> {
        parse(serde_json::from_value(arguments).unwrap())
    }

    #[test]
    fn numbers_and_booleans_are_taken_in_any_exact_form() {
        for two in [json!(2), json!(2.0), json!("2"), json!(" 2.0")] {
            assert_eq!(parsed::<Rollback>(json!({"snapshot": two})).unwrap().snapshot, 2);
            assert_eq!(parsed::<History>(json!({"snapshot": two})).unwrap().snapshot, Some(2));
        }
        for bad in [json!(2.5), json!(-1), json!("two"), json!("NaN"), json!(1e30), json!(true)] {
            assert!(parsed::<Rollback>(json!({"snapshot": bad})).is_err(), "{bad}");
        }
        for (append, meant) in
            [(json!("true"), true), (json!("False"), false), (Value::Null, false)]
        {
            let write: Write =
                parsed(json!({"path": "2.0", "content": "true", "append": append})).unwrap();
            assert_eq!((&*write.path, &*write.content, write.append), ("2.0", "true", meant));
        }
    }
}

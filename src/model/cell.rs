//! Notebook cells, and what they give.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Code for a Jupyter kernel. Text converts to a cell of Python.
///
/// ```
/// use std::time::Duration;
/// use holdover::Cell;
///
/// let plot = Cell::new("frame.plot()").context("analysis").timeout(Duration::from_secs(60));
/// let mean = Cell::new("mean(c(1, 2, 3))").language("r");
/// ```
#[derive(Clone)]
#[must_use]
pub struct Cell {
    pub(crate) code: String,
    pub(crate) language: Option<String>,
    pub(crate) context: Option<String>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) env: Vec<(String, String)>,
    pub(crate) cwd: PathBuf,
    pub(crate) user: Option<String>,
    pub(crate) ends_with_lease: bool,
}

impl Cell {
    /// A cell for the default context.
    pub fn new(code: impl Into<String>) -> Self {
        Self {
            code: code.into(),
            language: None,
            context: None,
            timeout: None,
            env: Vec::new(),
            cwd: PathBuf::new(),
            user: None,
            ends_with_lease: false,
        }
    }

    /// The language or the name of one of the image's kernels. Without this call, a context keeps
    /// the kernel that it has, and a new one gets Python's.
    pub fn language(self, language: impl Into<String>) -> Self {
        Self { language: Some(language.into()), ..self }
    }

    /// Runs it in a kernel of this name, which shares no variables with others. Without this call,
    /// the context is named after the language.
    pub fn context(self, context: impl Into<String>) -> Self {
        Self { context: Some(context.into()), ..self }
    }

    /// Interrupts it after this long, instead of after the template's `exec_timeout`.
    pub fn timeout(self, limit: Duration) -> Self {
        Self { timeout: Some(limit), ..self }
    }

    /// Sets a variable for this cell alone, in a kernel for Python.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// Where its kernel starts, if that is new.
    pub fn cwd(self, path: impl AsRef<Path>) -> Self {
        Self { cwd: path.as_ref().to_owned(), ..self }
    }

    /// Who runs its kernel, if that is new.
    pub fn user(self, user: impl Into<String>) -> Self {
        Self { user: Some(user.into()), ..self }
    }

    /// Has its kernel end with the lease, if that kernel is new.
    pub fn until_release(self) -> Self {
        Self { ends_with_lease: true, ..self }
    }
}

impl fmt::Debug for Cell {
    /// Shows nothing, since code must stay out of logs.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Cell").finish_non_exhaustive()
    }
}

impl From<&str> for Cell {
    fn from(code: &str) -> Self {
        Self::new(code)
    }
}

impl From<String> for Cell {
    fn from(code: String) -> Self {
        Self::new(code)
    }
}

/// One value in several forms, by MIME type, as Jupyter has it. Binary forms, such as `image/png`,
/// are in base64.
pub type MimeBundle = serde_json::Map<String, serde_json::Value>;

/// What a cell raised, or why it did not finish.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct CellError {
    /// The exception's name. Holdover's own are `TimeoutError` and `KernelDied`.
    pub name: String,
    /// Its message.
    pub value: String,
    /// Its traceback, as plain text.
    pub traceback: String,
}

/// How a cell ended.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct CellStatus {
    /// Why it failed, if it did.
    pub error: Option<CellError>,
    /// Its number among its kernel's cells, if the kernel gave it one.
    pub execution_count: Option<u64>,
    /// Whether it was its kernel's first, and so saw no earlier cell's variables.
    pub new_kernel: bool,
    /// Whether it was interrupted because its time ran out.
    pub timed_out: bool,
    /// Whether some of its output or results were dropped.
    pub truncated: bool,
}

/// All that a cell gave.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct CellOutput {
    /// What it displayed and the value of its last expression, each by MIME type.
    #[cfg_attr(feature = "server", schema(value_type = Vec<Object>))]
    pub results: Vec<MimeBundle>,
    /// What it printed.
    pub stdout: String,
    /// What it wrote to standard error.
    pub stderr: String,
    /// How it ended.
    #[serde(flatten)]
    pub status: CellStatus,
}

/// What a running cell gives.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum CellEvent {
    /// Text that it printed.
    Stdout(String),
    /// Text that it wrote to standard error.
    Stderr(String),
    /// Something that it displayed.
    Result(MimeBundle),
    /// The value of its last expression.
    Value(MimeBundle),
    /// The cell has ended. This is the last event.
    End(CellStatus),
}

//! The command line's grammar. Its comments are the help text.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, Subcommand, ValueEnum};
use tracing::level_filters::LevelFilter;

use super::connect::Needs;

/// Docker sandboxes for AI agents that remember everything and lose nothing.
///
/// Commands use the server at HOLDOVER_URL, else one that runs on the same data directory, else
/// they run by themselves. Holdover's own failures exit with 125.
#[derive(Parser)]
#[command(name = "holdover", version)]
pub struct Args {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub global: Global,
}

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Global options")]
pub struct Global {
    /// A TOML file of settings
    #[arg(long, global = true, env = "HOLDOVER_CONFIG", value_name = "FILE")]
    pub config: Option<String>,
    /// Where snapshots are kept [env: HOLDOVER_DATA_DIR]
    #[arg(long, global = true, value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
    /// A server to use, with the token in HOLDOVER_TOKEN
    #[arg(long, global = true, env = "HOLDOVER_URL")]
    pub url: Option<String>,
    /// Act as one of the tenants in the settings
    #[arg(long, global = true, value_name = "NAME")]
    pub tenant: Option<String>,
    /// off, error, warn, info or debug [default: info for `serve`, else off]
    #[arg(long, global = true, env = "HOLDOVER_LOG", value_name = "LEVEL")]
    pub log: Option<LevelFilter>,
    /// How logs are written
    #[arg(
        long,
        global = true,
        env = "HOLDOVER_LOG_FORMAT",
        default_value = "text",
        value_name = "FORMAT"
    )]
    pub log_format: LogFormat,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Clone, Copy, clap::Args)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum E2bCommand {
    /// Print their variables, for `eval "$(holdover e2b env)"`
    Env,
}

#[derive(Subcommand)]
pub enum Command {
    #[command(flatten)]
    Client(ClientCommand),
    /// Run the HTTP server
    Serve {
        /// The address and port [env: HOLDOVER_LISTEN] [default: 127.0.0.1:7878]
        #[arg(long, value_name = "ADDRESS")]
        listen: Option<String>,
    },
    /// Print the address of the running server's page, signed in
    Ui,
    /// Point E2B's SDKs at the running server
    #[command(subcommand)]
    E2b(E2bCommand),
    /// Find or run a server for the program that starts this, until standard input ends
    #[command(hide = true)]
    Companion,
    /// Prepare the pod that this runs in, as its init container
    #[command(hide = true)]
    InitPod {
        #[arg(long)]
        protocol: u32,
        #[arg(long)]
        isolate: Option<crate::engine::kubernetes::Isolation>,
    },
    /// Copy one machine's scopes into the catalog and the store that the settings name
    Migrate(MigrateArgs),
    /// Copy every scope into a new data directory; safe while a server runs
    Backup {
        /// A new or empty folder
        #[arg(value_name = "DIR")]
        folder: PathBuf,
    },
    /// Rebuild a lost catalog from the store, into the empty database that the settings name
    Recover,
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

#[derive(Subcommand)]
pub enum ClientCommand {
    /// Run a program in a scope's sandbox, and save what it changed
    Run(RunArgs),
    /// Open an interactive terminal in a scope's sandbox; Enter and then ~. leaves it
    Shell(ShellArgs),
    /// Make a sandbox's port reachable on this machine's loopback
    Forward {
        scope: String,
        #[arg(value_parser = clap::value_parser!(u16).range(1..))]
        port: u16,
        /// The port to listen on, or 0 for any free one [default: the same]
        #[arg(short, long, value_name = "PORT")]
        local_port: Option<u16>,
    },
    /// Serve a scope's sandbox to an MCP client, over standard input and output
    Mcp {
        /// Whose files the model gets
        #[arg(long, default_value = "mcp")]
        scope: String,
        /// The template of a new scope
        #[arg(short, long)]
        template: Option<String>,
    },
    /// Copy files and folders in or out; a sandbox's path is SCOPE:/PATH
    Cp {
        /// A path, SCOPE:/PATH, or - for standard input
        source: String,
        /// A path, SCOPE:/PATH, or - for standard output
        destination: String,
    },
    #[command(flatten)]
    Simple(SimpleCommand),
    /// Manage processes that outlive a turn
    #[command(subcommand)]
    Service(ServiceCommand),
    /// Check the settings, the engine and the store, and try a turn
    Doctor {
        #[command(flatten)]
        format: Format,
    },
}

/// The commands that take no lease.
#[derive(Subcommand)]
pub enum SimpleCommand {
    /// List scopes, or with SCOPE:/PATH the files of a snapshot
    Ls {
        #[arg(value_name = "SCOPE:/PATH")]
        path: Option<String>,
        /// A number or a name
        #[arg(long, default_value = "latest")]
        snapshot: String,
        #[command(flatten)]
        format: Format,
    },
    /// Print a file of a snapshot
    Cat {
        #[arg(value_name = "SCOPE:/PATH")]
        path: String,
        /// A number or a name
        #[arg(long, default_value = "latest")]
        snapshot: String,
    },
    /// Follow a running server's events
    Events {
        scope: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// End a stuck lease
    Release { scope: String },
    /// Save a scope and remove its container
    Stop { scope: String },
    /// Remove a scope's container WITHOUT saving it
    Discard { scope: String },
    /// Delete a scope's container and all its snapshots
    Rm { scope: String },
    /// List every process in a scope's sandbox, without waiting for its lease
    Ps {
        scope: String,
        #[command(flatten)]
        format: Format,
    },
    /// Show each tenant's scopes and stored bytes, beside its quotas
    Usage {
        #[command(flatten)]
        format: Format,
    },
    /// Have the server read its settings again
    Reload,
    /// Print a link to a sandbox's port that needs no token, or without a port list the scope's
    Preview {
        scope: String,
        #[arg(value_parser = clap::value_parser!(u16).range(1..))]
        port: Option<u16>,
        /// How long the link works, such as 10m [default: 24h]
        #[arg(long, requires = "port", value_parser = humantime::parse_duration)]
        ttl: Option<Duration>,
        /// End the link that has this id
        #[arg(long, conflicts_with = "port", value_name = "ID")]
        revoke: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// List a scope's snapshots
    Log {
        scope: String,
        /// List its audit trail instead
        #[arg(long)]
        commands: bool,
        #[command(flatten)]
        format: Format,
    },
    /// List what differs between two snapshots
    Diff(DiffArgs),
    /// Name a snapshot, which keeps it from being collected
    Tag {
        scope: String,
        name: String,
        #[arg(default_value = "latest")]
        snapshot: String,
    },
    /// Take a name off its snapshot
    Untag { scope: String, name: String },
    /// Make an old snapshot current again, as a new one
    Rollback {
        scope: String,
        /// A number or a name
        snapshot: String,
    },
    /// Start a new scope from a snapshot
    Fork {
        scope: String,
        to: String,
        /// A number or a name
        #[arg(long, default_value = "latest")]
        snapshot: String,
    },
    /// Move a scope to its template's image, keeping its workspace
    Upgrade {
        #[arg(required_unless_present = "all")]
        scope: Option<String>,
        /// Move each of the tenant's scopes that is on another image
        #[arg(long, conflicts_with = "scope")]
        all: bool,
        /// Go ahead even if files outside the workspace are dropped
        #[arg(short, long)]
        yes: bool,
    },
    /// Give a scope another template, keeping its files and history
    SetTemplate { scope: String, template: String },
    /// Write a snapshot's workspace as a tar
    Export {
        scope: String,
        /// Where to write it [default: standard output]
        file: Option<PathBuf>,
        /// The same as FILE
        #[arg(short, long, conflicts_with = "file", value_name = "FILE")]
        output: Option<PathBuf>,
        /// A number or a name
        #[arg(long, default_value = "latest")]
        snapshot: String,
        /// The folder to export; / adds all else that differs from the image
        #[arg(long, default_value = "/workspace")]
        path: String,
    },
    /// Replace a scope's workspace with a tar or tar.gz, as a new snapshot
    Import {
        scope: String,
        /// The archive [default: standard input]
        file: Option<PathBuf>,
        /// The template of a new scope
        #[arg(long)]
        template: Option<String>,
    },
    /// Remove old snapshots, and stray files, containers and volumes
    Gc {
        /// List what would be removed, and change nothing
        #[arg(long)]
        dry_run: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Check every stored block against its hash
    Verify {
        scope: Option<String>,
        #[command(flatten)]
        format: Format,
    },
}

#[derive(Subcommand)]
pub enum ServiceCommand {
    /// Start a service, which is started again after every restore
    Start {
        scope: String,
        name: String,
        #[command(flatten)]
        program: Program,
    },
    /// List a scope's services
    Ls {
        scope: String,
        #[command(flatten)]
        format: Format,
    },
    /// Print the last of a service's output
    Logs { scope: String, name: String },
    /// Stop a service and forget it
    Stop { scope: String, name: String },
}

#[derive(clap::Args)]
pub struct RunArgs {
    /// Whose files to use, such as user:alice
    pub scope: String,
    /// SCOPE names a running container of your own, which is not saved
    #[arg(long)]
    pub container: bool,
    /// Kill the program after this long, and exit with 124
    #[arg(long, value_parser = humantime::parse_duration, value_name = "DURATION")]
    pub timeout: Option<Duration>,
    /// Give up if the scope is still in use after this long
    #[arg(long, value_parser = humantime::parse_duration, value_name = "DURATION")]
    pub wait: Option<Duration>,
    /// Name the turn in logs, and to others who time out waiting for it
    #[arg(long, value_name = "TEXT")]
    pub label: Option<String>,
    /// Narrow the template's allowlist to this host; repeat it for more
    #[arg(long, value_name = "HOST[:PORT]", conflicts_with = "container")]
    pub allow: Option<Vec<String>>,
    /// Save nothing that the program does
    #[arg(long, conflicts_with = "container")]
    pub discard: bool,
    #[command(flatten)]
    pub program: Program,
}

#[derive(clap::Args)]
pub struct DiffArgs {
    pub scope: String,
    /// A number or a name [default: the one before the latest]
    pub from: Option<String>,
    /// A number or a name [default: the latest]
    pub to: Option<String>,
    /// Only the paths that match; a glob with no / matches names
    #[arg(long, value_name = "GLOB")]
    pub include: Vec<String>,
    /// None of the paths that match
    #[arg(long, value_name = "GLOB")]
    pub exclude: Vec<String>,
    /// Only this folder, which globs and a patch are then relative to
    #[arg(long, value_name = "PATH")]
    pub folder: Option<String>,
    /// Print a patch for `git apply`
    #[arg(short, long, conflicts_with = "json")]
    pub patch: bool,
    #[command(flatten)]
    pub format: Format,
}

#[derive(clap::Args)]
pub struct MigrateArgs {
    /// The old data directory [default: the data directory]
    #[arg(long, value_name = "DIR")]
    pub from: Option<PathBuf>,
    /// The old `catalog_url`, if there was one
    #[arg(long, value_name = "URL")]
    pub from_catalog: Option<String>,
    /// The old `store_url`, if there was one
    #[arg(long, value_name = "URL")]
    pub from_store: Option<String>,
}

#[derive(clap::Args)]
pub struct ShellArgs {
    /// Whose files to use, such as user:alice
    pub scope: String,
    /// Keep the terminal under this name when you leave it, or come back to it; it is stored, so it takes no --env
    #[arg(short, long, value_name = "NAME", conflicts_with = "env")]
    pub session: Option<String>,
    /// SCOPE names a running container of your own, which is not saved
    #[arg(long, conflicts_with = "session")]
    pub container: bool,
    #[command(flatten)]
    pub surroundings: Surroundings,
    /// The program and its arguments [default: bash, or else sh]
    #[arg(trailing_var_arg = true, value_name = "PROGRAM")]
    pub argv: Vec<String>,
}

#[derive(clap::Args)]
pub struct Surroundings {
    /// The template of a new scope
    #[arg(short, long)]
    pub template: Option<String>,
    /// Who runs it: a name, UID or UID:GID
    #[arg(short, long)]
    pub user: Option<String>,
    /// Where it starts [default: /workspace]
    #[arg(short = 'w', long, value_name = "DIR")]
    pub cwd: Option<String>,
    /// Set a variable; a name alone passes on your own
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    pub env: Vec<String>,
}

#[derive(clap::Args)]
pub struct Program {
    #[command(flatten)]
    pub surroundings: Surroundings,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    pub argv: Vec<String>,
}

impl ClientCommand {
    pub fn needs(&self) -> Needs {
        match self {
            Self::Run(_)
            | Self::Shell(_)
            | Self::Forward { .. }
            | Self::Mcp { .. }
            | Self::Cp { .. }
            | Self::Service(_) => Needs::Sandboxes,
            Self::Simple(
                SimpleCommand::Events { .. }
                | SimpleCommand::Ps { .. }
                | SimpleCommand::Reload
                | SimpleCommand::Preview { .. },
            ) => Needs::RunningServer,
            Self::Simple(_) | Self::Doctor { .. } => Needs::Data,
        }
    }
}

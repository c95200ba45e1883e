//! The envelope: connections, calls and their failures.

use super::wire::{wire_enum, wire_struct};
use super::{
    Captured, Change, Exit, Failure, FileDetails, FileInfo, FileRequest, Identity, Item, Launch,
    Limits, ProcessInfo, ProcessRequest, ProcessRow, TerminalSize, Used,
};

wire_enum! {
    /// A frame from the host.
    ToGuest {
        /// Opens a connection, and ends the one before with all its calls. `epoch` is that of the
        /// scope's owner, and must be no older than any that the guest has seen.
        0 => Hello { version: u32, epoch: i64 },
        /// Says how this sandbox runs commands and what it saves. Follows `Hello`.
        1 => Configure { setup: Setup },
        /// Starts a call.
        2 => Open { call: u32, request: Request },
        /// Feeds a call.
        3 => Input { call: u32, input: Input },
        /// Lets a call send more output.
        4 => Credit { call: u32, bytes: u32 },
        /// Ends a call early. It still gets its reply.
        5 => Cancel { call: u32 },
        /// Signals a call's command, ahead of any input that is waiting. To a connection, any
        /// signal says that the host has hung up.
        6 => Signal { call: u32, signal: i32 },
        /// Asks for a sign of life, and for the guest's clock.
        7 => Ping,
        /// Says until when the host is sure that it owns the scope. From then on, every process is
        /// frozen until the host says so again. The time is on the guest's clock, so that a message
        /// that was held up grants nothing more.
        8 => Owned { until_ms: u64 },
    }
}

wire_enum! {
    /// A frame from the guest.
    ToHost {
        /// Answers `Hello`.
        0 => Welcome { version: u32 },
        /// Part of a call's answer.
        1 => Output { call: u32, output: Output },
        /// Ends a call.
        2 => Reply { call: u32, reply: Reply },
        /// Lets the host send a call more input.
        3 => Credit { call: u32, bytes: u32 },
        /// Answers `Ping`.
        4 => Pong { clock_ms: u64 },
        /// Answers `Hello`, if a later owner has connected with this epoch.
        5 => Superseded { epoch: i64 },
        /// Every process was killed, because the sandbox went on filling the disk.
        6 => DiskFilled { used: u64 },
        /// A service has failed.
        7 => ServiceFailed { name: String, failure: Failure },
        /// Answers `Configure`.
        8 => Ready { identity: Identity, clock_ms: u64 },
        /// Something went wrong that no call can report.
        9 => Warning { text: String },
        /// The engine is about to remove the sandbox, and the guest stays up to be saved.
        10 => Terminating,
        /// A walk has found changes that the journal had missed. The next capture has them.
        11 => Missed { count: u64, paths: Vec<String> },
        /// No process has this connection to the proxy any more. A `Stop` says so before it replies.
        12 => Abandoned { call: u32 },
    }
}

wire_struct! {
    /// The settings of one sandbox.
    #[derive(Default)]
    Setup {
        /// Unique to the container. It marks temporary files, which no user's name can then match.
        token: String,
        /// The user of commands and file calls, as Docker writes it. Empty for root.
        user: String,
        /// The environment that every command starts from.
        env: Vec<(String, String)>,
        /// The program that runs shell text.
        shell: String,
        /// Whether snapshots cover more than the workspace.
        whole_filesystem: bool,
        /// Absolute paths that no snapshot covers.
        excluded: Vec<String>,
        /// The image's volumes: the only mounts besides the workspace that are saved.
        volumes: Vec<String>,
        /// Where the template has mounted what is not the sandbox's own.
        mounts: Vec<String>,
        /// When the container was made, in nanoseconds on the engine's clock. `None` forbids
        /// skipping the image's untouched directories.
        prune_before: Option<i64>,
        /// The bounds on a snapshot.
        limits: Limits,
        /// The disk space past which a sandbox that keeps growing has its processes killed.
        disk: u64,
        /// Whether to offer the proxy.
        proxy: bool,
        /// Whether setuid programs can gain root.
        sudo: bool,
        /// The capabilities that commands get besides the default ones.
        capabilities: Vec<String>,
        /// The certificate of the proxy's authority, which commands are to trust. It may be empty.
        authority: String,
        /// The certificates that they trust beside it if the sandbox has none of its own.
        spare_roots: String,
    }
}

wire_enum! {
    /// What a call is for.
    Request {
        /// Runs a command to its end. Output past `output_limit` bytes on a stream is dropped.
        /// With `announce`, the first output is [`Output::Started`].
        0 => Run { launch: Launch, timeout_ms: Option<u64>, output_limit: Option<u64>, announce: bool },
        /// A file call. Unless `ephemeral`, a change to a path that no snapshot covers is refused.
        /// It is made as `user`, or else as the sandbox's.
        1 => File { request: FileRequest, ephemeral: bool, user: Option<String> },
        /// A call about background processes.
        2 => Process { request: ProcessRequest },
        /// Waits for cancelled calls, kills every process but the services, and verifies it. With
        /// `service_grace_ms`, services get SIGTERM and that long, and are then killed too.
        3 => Stop { service_grace_ms: Option<u64> },
        /// Sends what differs from the snapshot tagged `base`, or everything if the guest knows
        /// another, and then waits for [`Input::Commit`].
        4 => Capture { base: Option<Vec<u8>> },
        /// Writes the snapshot that arrives as input, and remembers it as `tag`. With
        /// `give_to_user`, a sandbox whose user is not root makes the workspace's files that user's.
        /// With `held`, the input is the difference from that snapshot. It then fails unless the sandbox
        /// holds exactly that, and can be made as a new one would be.
        5 => Restore { held: Option<Vec<u8>>, tag: Vec<u8>, give_to_user: bool },
        /// Readies a container that nobody has used. The input is what is known of the image's
        /// listing, and the output is what was missing from it. If nothing was known, the image's
        /// paths follow.
        6 => Prepare,
        /// Connects to a port on the sandbox's loopback, and carries the bytes both ways.
        7 => Connect { port: u16 },
        /// Waits for a connection to the proxy, and carries the bytes both ways.
        8 => Accept,
        /// Marks the saved filesystems as filled, and says who the guest is.
        9 => Mark,
        /// Kills every process of a child hold, verifies it, and refuses more until the next `Stop`.
        10 => EndChild { child: u32 },
        /// Walks the files, if a capture has relied on the journal since the last walk.
        11 => Check,
        /// Writes down what the guest knows of the snapshot `tag`, which the sandbox holds. If it is
        /// stopped before anybody connects again, it then ends with [`PARKED`](super::PARKED).
        12 => Park { tag: Vec<u8> },
        /// Takes up what the boot before wrote down. Fails unless that was of `tag`.
        13 => Wake { tag: Vec<u8> },
        /// Waits until a capture is worth its while.
        14 => AwaitChange,
        /// Freezes every process, until `Resume` or `Stop`.
        15 => Pause,
        /// Lets them run again.
        16 => Resume,
        /// Says what the sandbox uses.
        17 => Measure,
    }
}

wire_enum! {
    /// What the host feeds a call.
    Input {
        /// Standard input, or a file's content.
        0 => Data { bytes: Vec<u8> },
        /// Part of a snapshot.
        1 => Items { items: Vec<Item> },
        /// There is no more.
        2 => End,
        /// The capture is durable, and `tag` names it.
        3 => Commit { tag: Vec<u8> },
        /// A terminal has a new size.
        4 => Resize { size: TerminalSize },
    }
}

wire_enum! {
    /// Part of a call's answer.
    Output {
        /// Standard output, or a file's content.
        0 => Data { bytes: Vec<u8> },
        /// Standard error.
        1 => Stderr { bytes: Vec<u8> },
        /// A file was opened, or these are entries of a directory.
        2 => Files { files: Vec<FileInfo> },
        /// Part of a snapshot.
        3 => Items { items: Vec<Item> },
        /// A capture is complete.
        4 => Captured { summary: Captured },
        /// A background process's output, and where in all of its output that begins.
        5 => Log { offset: u64, bytes: Vec<u8> },
        /// Part of the list of an image's paths. Each ends in NUL, and a directory's in `/` first.
        6 => Paths { bytes: Vec<u8> },
        /// The port is connected, the process attached, or the folder watched.
        7 => Connected,
        /// A connection will send no more, and may still receive.
        8 => End,
        /// What has happened under a watched folder.
        9 => Changes { changes: Vec<Change> },
        /// The command has this process id.
        10 => Started { pid: u32 },
        /// Files, in full.
        11 => Details { files: Vec<FileDetails> },
    }
}

wire_enum! {
    /// How a call ended.
    Reply {
        /// It worked.
        0 => Done,
        /// It did not.
        1 => Failed { fault: Fault },
        /// The command ended.
        2 => Exited { exit: Exit },
        /// What a path is.
        3 => File { file: FileInfo },
        /// The background processes that the call was about.
        4 => Processes { processes: Vec<ProcessInfo> },
        /// Who the guest is.
        5 => Identity { identity: Identity },
        /// The files differ from the last snapshot.
        6 => Changed,
        /// Every process that runs.
        7 => Table { rows: Vec<ProcessRow> },
        /// What the sandbox uses.
        8 => Used { used: Used },
    }
}

wire_struct! {
    /// Why a call failed.
    Fault {
        /// The class of failure.
        kind: FaultKind,
        /// The cause, for people.
        message: String,
    }
}

wire_enum! {
    /// The classes of failure that the host tells apart.
    #[derive(Copy)]
    FaultKind {
        /// None of the others.
        0 => Other,
        /// The host cancelled the call.
        1 => Cancelled,
        /// There is no such path.
        2 => NotFound,
        /// The sandbox's user may not do that.
        3 => PermissionDenied,
        /// The path is taken, or the directory is not empty.
        4 => AlreadyExists,
        /// A file where a directory is needed, or the reverse.
        5 => WrongKind,
        /// The disk is full.
        6 => NoSpace,
        /// No snapshot covers the path.
        7 => NotSaved,
        /// The request makes no sense, such as an unknown user.
        8 => Invalid,
        /// Too many calls, processes or threads.
        9 => Exhausted,
        /// The files exceed a snapshot's limits.
        10 => OverLimit,
        /// There is no background process of that name.
        11 => NoSuchProcess,
        /// A running process has that name.
        12 => ProcessExists,
        /// Nothing listens on the port, whose number is the message.
        13 => PortClosed,
        /// The sandbox's end of a connection failed.
        14 => ConnectionBroke,
        /// The text to replace is not in the file exactly once.
        15 => EditMismatch,
        /// The host has not confirmed in time that it still owns the scope.
        16 => NotOwned,
    }
}

impl Fault {
    /// A fault of the given class.
    pub fn new(kind: FaultKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }
}

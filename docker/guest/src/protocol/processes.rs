//! Commands and background processes.

use super::Fault;
use super::wire::{wire_enum, wire_struct};

wire_enum! {
    /// What to run.
    Program {
        /// Text for `shell`, or else for the sandbox's.
        0 => Shell { text: Vec<u8>, shell: Option<String> },
        /// A program and its arguments.
        1 => Argv { argv: Vec<Vec<u8>> },
    }
}

wire_struct! {
    /// A program and its surroundings.
    Command {
        /// What to run.
        program: Program,
        /// Where to start. Empty for the workspace.
        cwd: Vec<u8>,
        /// Additions to the sandbox's environment.
        env: Vec<(String, String)>,
        /// Who runs it, if not the sandbox's user.
        user: Option<String>,
    }
}

wire_struct! {
    /// A command to start.
    Launch {
        /// The command.
        command: Command,
        /// Whether input will follow. If not, standard input is empty.
        stdin: bool,
        /// The size of its terminal, if it is to have one. Only a background process can.
        terminal: Option<TerminalSize>,
        /// The child hold that it ends with, if any.
        child: Option<u32>,
    }
}

wire_struct! {
    /// The size of a terminal, in characters.
    #[derive(Copy)]
    TerminalSize {
        /// Its width.
        columns: u16,
        /// Its height.
        rows: u16,
    }
}

wire_struct! {
    /// How a command ended. With neither `code` nor `signal`, its status could not be learnt.
    #[derive(Copy, Default)]
    Exit {
        /// The status that it exited with.
        code: Option<i32>,
        /// The signal that killed it.
        signal: Option<i32>,
        /// Whether its time ran out.
        timed_out: bool,
        /// Whether it failed while the kernel was killing for memory.
        oom_killed: bool,
        /// Whether it was killed because the sandbox kept filling the disk.
        disk_killed: bool,
        /// Whether output was dropped.
        truncated: bool,
    }
}

wire_enum! {
    /// How long a background process lives.
    #[derive(Copy)]
    Lifetime {
        /// Until the lease is over.
        0 => Lease,
        /// Until it ends or its sandbox stops.
        1 => Sandbox,
        /// It outlives leases, and is restarted whenever it fails.
        2 => Service,
    }
}

wire_enum! {
    /// Where a background process is in its life.
    #[derive(Copy, Default)]
    ProcessState {
        /// It, or something that it started, runs.
        0 => Running,
        /// It is a service that has failed, and waits for its next try.
        1 => Restarting,
        /// The guest ended it, and only the host starts it again.
        2 => Suspended,
        /// It is over.
        #[default]
        3 => Ended,
    }
}

wire_enum! {
    /// How a service failed.
    Failure {
        /// It ran, and did not exit with 0.
        0 => Exited { exit: Exit },
        /// It could not be run.
        1 => NotStarted { fault: Fault },
    }
}

wire_enum! {
    /// One operation on background processes.
    ProcessRequest {
        /// Starts one.
        0 => Start { name: String, launch: Launch, lifetime: Lifetime },
        /// Describes them all.
        1 => List,
        /// Sends output from `offset`: what there is, or with `follow` until the process ends.
        2 => Read { name: String, offset: u64, follow: bool },
        /// Passes the input to its standard input, and with `close` then ends that.
        3 => Write { name: String, close: bool },
        /// Signals its process group.
        4 => Signal { name: String, signal: i32 },
        /// Waits for it to end, for at most `timeout_ms`.
        5 => Wait { name: String, timeout_ms: Option<u64> },
        /// Sends SIGTERM, kills whatever is left of it after `grace_ms`, and forgets it.
        6 => Stop { name: String, grace_ms: u64 },
        /// Passes input to it and sends its output from `offset`, until its first process ends.
        /// Meanwhile it runs no faster than the host reads.
        7 => Attach { name: String, offset: u64 },
        /// Starts a service that has run before. One that cannot start is listed and tried again.
        8 => Resume { name: String, launch: Launch },
        /// Describes every process in the sandbox, in the background or not.
        9 => Table,
    }
}

wire_struct! {
    /// One process, as `ps` would show it.
    ProcessRow {
        /// Its id.
        pid: u32,
        /// Its parent's.
        parent: u32,
        /// Its user's.
        uid: u32,
        /// The letter for its state.
        state: String,
        /// How long ago it began.
        elapsed_ms: u64,
        /// The processor time that it has used.
        cpu_ms: u64,
        /// Its resident memory.
        memory_bytes: u64,
        /// The start of its arguments, or of its shell text.
        command: String,
        /// The background process that it belongs to.
        name: Option<String>,
    }
}

wire_struct! {
    /// The state of a background process.
    ProcessInfo {
        /// Its name.
        name: String,
        /// Its process id in the sandbox.
        pid: u32,
        /// How long it lives.
        lifetime: Lifetime,
        /// Where it is in its life.
        state: ProcessState,
        /// How often it has been restarted after a failure.
        restarts: u32,
        /// How its first process ended.
        exit: Option<Exit>,
        /// How many bytes it has written in all.
        output_bytes: u64,
    }
}

wire_struct! {
    /// What a sandbox uses. What its runtime does not count is 0.
    #[derive(Copy, Default)]
    Used {
        /// How many processors it can run on.
        cpus: u32,
        /// Its processor time since it started.
        cpu_ms: u64,
        /// Its memory, with `cache`.
        memory: u64,
        /// The memory that holds files.
        cache: u64,
        /// The disk space of its own files.
        disk: u64,
    }
}

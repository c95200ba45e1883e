//! Commands and background processes.

use super::wire::{wire_enum, wire_struct};

wire_enum! {
    /// What to run.
    Program {
        /// Text for the sandbox's shell.
        0 => Shell { text: Vec<u8> },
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
        /// Whether output was dropped.
        truncated: bool,
    }
}

wire_enum! {
    /// One operation on background processes.
    ProcessRequest {
        /// Starts one. A service outlives the lease.
        0 => Start { name: String, launch: Launch, service: bool },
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
    }
}

wire_struct! {
    /// The state of a background process.
    ProcessInfo {
        /// Its name.
        name: String,
        /// Its process id in the sandbox.
        pid: u32,
        /// Whether it outlives the lease.
        service: bool,
        /// Whether it, or anything that it started, still runs.
        running: bool,
        /// How its first process ended.
        exit: Option<Exit>,
        /// How many bytes it has written in all.
        output_bytes: u64,
    }
}

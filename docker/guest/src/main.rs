//! Holdover's guest: PID 1 of a sandbox, which serves commands, files and snapshots over its
//! standard input and output.

#[cfg(target_os = "linux")]
mod program;
#[cfg(target_os = "linux")]
#[allow(dead_code, unused_imports, reason = "some of the protocol is for the host's end")]
mod protocol;

fn main() -> std::process::ExitCode {
    #[cfg(target_os = "linux")]
    let outcome = program::run();
    #[cfg(not(target_os = "linux"))]
    let outcome: std::io::Result<()> = Err(std::io::ErrorKind::Unsupported.into());
    match outcome {
        Ok(()) => std::process::ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("holdover guest: {error}");
            std::process::ExitCode::FAILURE
        }
    }
}

//! Compiles the guest program into a static Linux binary, which the library embeds.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

fn main() -> ExitCode {
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rerun-if-env-changed=HOLDOVER_GUEST_ARCH");
    match compile() {
        Ok(()) => ExitCode::SUCCESS,
        Err(problem) => {
            eprintln!("cannot build Holdover's guest program: {problem}");
            ExitCode::FAILURE
        }
    }
}

fn compile() -> Result<(), String> {
    let arch = variable("HOLDOVER_GUEST_ARCH").or_else(|_| variable("CARGO_CFG_TARGET_ARCH"))?;
    if !matches!(arch.as_str(), "x86_64" | "aarch64") {
        return Err(format!("it runs on x86_64 and aarch64, not on {arch}"));
    }
    println!("cargo::rustc-env=HOLDOVER_GUEST_ARCH={arch}");

    let rustc = variable("RUSTC")?;
    let output = PathBuf::from(variable("OUT_DIR")?).join("guest");
    let mut command = Command::new(&rustc);
    command.args(["src/main.rs", "--edition=2024", "--crate-name=guest", "--cap-lints=allow"]);
    command.args(["-Copt-level=3", "-Clto=fat", "-Ccodegen-units=1", "-Cstrip=symbols"]);
    // Without relocations to apply, the copy that supervises each command starts sooner.
    command.args(["-Ctarget-feature=+crt-static", "-Crelocation-model=static"]);

    let musl = format!("{arch}-unknown-linux-musl");
    let target = variable("TARGET")?;
    if is_installed(&rustc, &musl) {
        command.args(["--target", &musl, "-Clinker=rust-lld"]);
    } else if target == format!("{arch}-unknown-linux-gnu") {
        command.args(["--target", &target]);
        if let Ok(linker) = env::var("RUSTC_LINKER") {
            command.arg(format!("-Clinker={linker}"));
        }
    } else {
        return Err(format!("it needs a Linux target; run `rustup target add {musl}`"));
    }

    let status = command.arg("-o").arg(output).status();
    match status.map_err(|error| format!("{rustc}: {error}"))? {
        status if status.success() => Ok(()),
        status => Err(format!(
            "rustc failed ({status}); if the static C library is missing, run `rustup target add {musl}`"
        )),
    }
}

fn is_installed(rustc: &str, target: &str) -> bool {
    let query = Command::new(rustc).args(["--print=target-libdir", "--target", target]).output();
    query.is_ok_and(|answer| Path::new(String::from_utf8_lossy(&answer.stdout).trim()).is_dir())
}

fn variable(name: &str) -> Result<String, String> {
    env::var(name).map_err(|error| format!("{name}: {error}"))
}

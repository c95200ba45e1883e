//! The `holdover` command.

fn main() {
    holdover::cli::main()
}

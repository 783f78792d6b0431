//! The `celer` command, with the models and backends that come with it.

fn main() -> std::process::ExitCode {
    celer_cli::main()
}

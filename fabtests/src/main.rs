//! The `weft` command.

/// The built-in provider allocates as the loaded one does.
#[global_allocator]
static ALLOCATOR: weft_plugin::Allocator = weft_plugin::Allocator;

fn main() -> std::process::ExitCode {
    weft_fabtests::main()
}

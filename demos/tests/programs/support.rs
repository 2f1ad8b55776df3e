//! Starting the programs, and judging how they end.

use std::env;
use std::io::{self, PipeWriter, Write};
use std::process::Command;
use std::sync::LazyLock;

/// The values of `--device` to test. Where a GPU is required, the executor is left out.
pub static DEVICES: LazyLock<&[&str]> = LazyLock::new(|| {
    let is_required = env::var("WARPSMITH_REQUIRE_GPU").is_ok_and(|value| value == "1");
    match warpsmith::Device::cuda(0) {
        Ok(_) if is_required => &["cuda", "cuda-sm80"],
        Ok(_) => &["cpu", "cpu-sm80", "cuda", "cuda-sm80"],
        Err(error) => {
            assert!(!is_required, "these tests need a GPU: {error}");
            // `eprintln!` would be captured.
            _ = writeln!(io::stderr(), "\nSKIPPED on the GPU: {error}");
            &["cpu", "cpu-sm80"]
        }
    }
});

/// The path is read at run time, so that the tests can move to another machine.
pub fn program(name: &str) -> Command {
    let variable = format!("CARGO_BIN_EXE_{name}");
    Command::new(env::var_os(&variable).unwrap_or_else(|| panic!("{variable} is not set")))
}

/// An output whose reader has gone.
pub fn closed_pipe() -> PipeWriter {
    io::pipe().unwrap().1
}

/// `text` as editors save it: in UTF-8, and in UTF-16 of either order.
#[cfg(feature = "hub")]
pub fn with_byte_order_marks(text: &str) -> [Vec<u8>; 3] {
    let marked = format!("\u{feff}{text}");
    let wide = |bytes: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(bytes).collect();
    [marked.clone().into(), wide(u16::to_le_bytes), wide(u16::to_be_bytes)]
}

/// What a command printed.
pub struct Printed {
    pub stdout: String,
    pub stderr: String,
}

#[track_caller]
pub fn exits_with(code: i32, command: &mut Command) -> Printed {
    let output = command.output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(output.status.code(), Some(code), "{command:?}\n{stdout}\n{stderr}");
    Printed { stdout, stderr }
}

/// The command prints one line, an error with `words` in it, and nothing else.
#[track_caller]
pub fn fails_saying(words: &str, command: &mut Command) {
    let Printed { stdout, stderr } = exits_with(1, command);
    assert!(stdout.is_empty() && stderr.lines().count() == 1, "{stdout}\n{stderr}");
    assert!(stderr.starts_with("error: ") && stderr.contains(words), "no `{words}` in: {stderr}");
}

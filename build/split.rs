//! Cuts rustc's PTX into one module for each entry, since the driver compiles a whole module on load,
//! and adds what rustc cannot express.

use super::Result;

const ENTRY: &str = ".visible .entry ";
const BOUNDS_MARKER: &str = "// launch bounds ";
/// Stands for the entry's own parameter in a kernel that takes the address of a tensor map.
const PARAMETER_MARKER: &str = "entry_parameter";
/// See `simt`'s `wait_for_previous_kernel`.
const CHAIN: &str = "griddepcontrol.wait; griddepcontrol.launch_dependents;\n";
/// Starts a line of a portable module that the host enables on sm_90 and later.
const FROM_HOPPER: &str = "//sm_90 ";
const SHARED_MEMORY: &str = ".extern .shared .align 1024 .b8 shared_memory[];\n";

pub struct Module {
    pub entry: String,
    pub text: String,
}

pub fn modules(ptx: &str) -> Result<Vec<Module>> {
    let is_header =
        |line: &&str| [".version", ".target", ".address_size"].iter().any(|d| line.starts_with(d));
    let header: String = ptx.lines().filter(is_header).take(3).flat_map(|line| [line, "\n"]).collect();
    let mut modules = Vec::new();
    for piece in ptx.split(ENTRY).skip(1) {
        let malformed = || format!("unexpected PTX: {ENTRY}{}", piece.lines().next().unwrap_or_default());
        let (entry, _) = piece.split_once('(').ok_or_else(malformed)?;
        let (signature, rest) = piece.split_once("\n{\n").ok_or_else(malformed)?;
        let (body, _) = rest.split_once("\n\n}\n").ok_or_else(malformed)?;
        // An entry with no bounds belongs to the other target.
        let Some((_, bounds)) = body.split_once(BOUNDS_MARKER) else { continue };
        let mut bounds = bounds.split_whitespace();
        let (threads, blocks) = bounds.next().zip(bounds.next()).ok_or_else(malformed)?;

        let mut body = instructions(body);
        if let Some(line) = body.lines().find(|line| line.starts_with("call") || line.contains("anon_")) {
            return Err(format!(
                "{entry} needs a function or a table that was not inlined: {line}\n(Adapters over an array taken by value do this: iterate over a reference.)"
            ));
        }
        if !body.contains(CHAIN) {
            let prefix = if header.contains("sm_80") { FROM_HOPPER } else { "" };
            body.insert_str(0, &format!("{prefix}{CHAIN}"));
        }
        let mut signature = signature.to_owned();
        if body.contains(PARAMETER_MARKER) {
            body = body.replace(PARAMETER_MARKER, &format!("{entry}_param_0"));
            // A tensor map needs more alignment than rustc can give an argument.
            signature = signature.replace(".align 16", ".align 128");
        }
        let text = format!(
            "{header}{SHARED_MEMORY}{ENTRY}{signature}\n.maxntid {threads}, 1, 1\n.minnctapersm {blocks}\n{{\n{body}}}\n"
        );
        modules.push(Module { entry: entry.to_owned(), text });
    }
    Ok(modules)
}

/// The body without comments, indentation and blank lines, which are half of its bytes.
fn instructions(body: &str) -> String {
    let lines = body.lines().map(|line| line.split("//").next().unwrap_or_default().trim());
    lines.filter(|line| !line.is_empty()).flat_map(|line| [line, "\n"]).collect()
}

//! Cuts rustc's PTX into one module for each entry, since the driver compiles a whole module on load,
//! and adds what rustc cannot express.

use super::Result;

const ENTRY: &str = ".visible .entry ";
const BOUNDS_MARKER: &str = "// launch bounds ";
/// Stands for the entry's own parameter in a kernel that takes the address of a tensor map.
const PARAMETER_MARKER: &str = "entry_parameter";
/// See `simt`'s `wait_for_previous_kernel`.
const WAIT: &str = "griddepcontrol.wait; griddepcontrol.launch_dependents;\n";
/// How the lines start that need nothing of the previous kernel: they declare registers, read arguments or compute.
const SET_UP: &str =
    ".reg ld.param. mov. cvt. cvta. add. sub. mul. mad. min. max. shl. shr. and. or. setp. selp.";
const SHARED_MEMORY: &str = ".extern .shared .align 1024 .b8 shared_memory[];\n";
/// In the order of `simt`'s `Arch`.
const TARGETS: [&str; 3] = ["sm_80", "sm_90", "sm_90a"];

/// A module's text is one of its two heads, and then its body.
pub struct Module {
    pub entry: String,
    /// For the entry's own target.
    pub head: String,
    /// For a GPU whose launches overlap. sm_80 has no instruction for the wait, so this is at least sm_90.
    pub overlapping_head: String,
    pub body: String,
}

/// `simt`'s `Bounds`, from the comment that `entry!` leaves.
struct Bounds {
    arch: usize,
    threads: usize,
    blocks_per_sm: usize,
    waits_itself: bool,
    is_bit_stable: bool,
}

impl Bounds {
    fn parse(text: &str) -> Option<Self> {
        let numbers: Vec<usize> =
            text.lines().next()?.split_whitespace().map_while(|word| word.parse().ok()).collect();
        let [arch, threads, blocks_per_sm, waits, stable] = numbers[..] else { return None };
        Some(Self { arch, threads, blocks_per_sm, waits_itself: waits == 1, is_bit_stable: stable == 1 })
    }
}

pub fn modules(ptx: &str) -> Result<Vec<Module>> {
    let version = ptx.lines().find(|line| line.starts_with(".version")).ok_or("the PTX has no version")?;
    let mut modules = Vec::new();
    for piece in ptx.split(ENTRY).skip(1) {
        let malformed = || format!("unexpected PTX: {ENTRY}{}", piece.lines().next().unwrap_or_default());
        let (entry, _) = piece.split_once('(').ok_or_else(malformed)?;
        let (signature, rest) = piece.split_once("\n{\n").ok_or_else(malformed)?;
        let (body, _) = rest.split_once("\n\n}\n").ok_or_else(malformed)?;
        // An entry with no bounds belongs to the other target.
        let Some((_, bounds)) = body.split_once(BOUNDS_MARKER) else { continue };
        let bounds = Bounds::parse(bounds).ok_or_else(malformed)?;

        let (mut signature, mut body) = (signature.to_owned(), instructions(body));
        check(&body, &bounds).map_err(|fault| format!("{entry} {fault}"))?;
        if body.contains(PARAMETER_MARKER) {
            body = body.replace(PARAMETER_MARKER, &format!("{entry}_param_0"));
            // A tensor map needs more alignment than rustc can give an argument.
            signature = signature.replace(".align 16", ".align 128");
        }
        let (set_up, body) = body.split_at(set_up_len(&body));
        let head = |arch: usize| {
            let Bounds { threads, blocks_per_sm, waits_itself, .. } = bounds;
            let (target, wait) = (TARGETS[arch], if arch == 0 || waits_itself { "" } else { WAIT });
            format!(
                "{version}\n.target {target}\n.address_size 64\n{SHARED_MEMORY}{ENTRY}{signature}\n\
                 .maxntid {threads}, 1, 1\n.minnctapersm {blocks_per_sm}\n{{\n{set_up}{wait}"
            )
        };
        let (head, overlapping_head) = (head(bounds.arch), head(bounds.arch.max(1)));
        modules.push(Module { entry: entry.to_owned(), head, overlapping_head, body: format!("{body}}}\n") });
    }
    Ok(modules)
}

/// The body without comments, indentation and blank lines, which are half of its bytes.
fn instructions(body: &str) -> String {
    let lines = body.lines().map(|line| line.split("//").next().unwrap_or_default().trim());
    lines.filter(|line| !line.is_empty()).flat_map(|line| [line, "\n"]).collect()
}

/// How much of `body` can run ahead of the wait: the lines up to the first access, branch or label.
fn set_up_len(body: &str) -> usize {
    let is_set_up = |line: &&str| {
        line.matches(';').count() == 1 && SET_UP.split(' ').any(|start| line.starts_with(start))
    };
    body.split_inclusive('\n').take_while(is_set_up).map(str::len).sum()
}

/// Refuses a body that cannot be loaded alone, or that breaks a promise of its bounds.
fn check(body: &str, bounds: &Bounds) -> Result<()> {
    if let Some(line) = body.lines().find(|line| line.starts_with("call") || line.contains("anon_")) {
        return Err(format!(
            "needs a function or a table that was not inlined: {line}\n\
             (Adapters over an array taken by value do this: iterate over a reference.)"
        ));
    }
    if bounds.waits_itself && !body.contains(WAIT) {
        return Err("has `waits_itself` in its bounds, and never calls `wait_for_previous_kernel`".into());
    }
    for word in body.split_whitespace() {
        let (operation, qualifiers) = word.split_once('.').unwrap_or_default();
        let has = |wanted: fn(&str) -> bool| qualifiers.split('.').any(wanted);
        let is_float = |qualifier: &str| qualifier.starts_with("f") || qualifier.starts_with("bf");
        match operation {
            "ld" | "ldu" if operation == "ldu" || has(|qualifier| qualifier == "nc") => {
                return Err(format!("has `{word}`, which may move above the wait for the previous kernel"));
            }
            "atom" | "red" if bounds.is_bit_stable && has(is_float) => {
                return Err(format!("has `is_bit_stable` in its bounds, and `{word}`, whose order varies"));
            }
            _ => {}
        }
    }
    Ok(())
}

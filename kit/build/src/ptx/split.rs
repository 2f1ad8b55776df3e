//! Cuts rustc's PTX into one module for each entry, since the driver compiles a whole module on load,
//! and adds what rustc cannot express.
//!
//! From sm_90 on, a kernel starts before the previous one ends (programmatic dependent launch), and must wait for it
//! ahead of its first access. sm_80 has no such instruction. So each module has two heads, and a GPU loads one:
//!
//! ```text
//! head                       overlapping head
//!   .target sm_80              .target sm_90
//!   .entry, launch bounds      .entry, launch bounds
//!   arithmetic on arguments    arithmetic on arguments
//!                              griddepcontrol.wait
//!                  body
//!                    all from the first access, branch or label on
//! ```
//!
//! The heads of an entry that waits itself go on to its last wait.

use super::check::check;
use crate::Result;

pub const ENTRY: &str = ".visible .entry ";
const BOUNDS_MARKER: &str = "// launch bounds ";
/// Stands for the entry's own parameter in a kernel that takes its address, as for a tensor map.
const PARAMETER_MARKER: &str = "entry_parameter";
/// See `simt`'s `wait_for_previous_kernel`.
pub const WAIT: &str = "griddepcontrol.wait; griddepcontrol.launch_dependents;\n";
/// Both that and `start_next_kernel_if` have this, in lines of their own.
const OVERLAP: &str = "griddepcontrol.";
/// How the lines start that need nothing of the previous kernel: they declare registers, read arguments or compute.
const SET_UP: &str =
    ".reg ld.param. mov. cvt. cvta. add. sub. mul. mad. min. max. shl. shr. and. or. setp. selp.";
const SHARED_MEMORY: &str = ".extern .shared .align 1024 .b8 shared_memory[];\n";
/// In the order of `simt`'s `Arch`.
pub const TARGETS: [&str; 3] = ["sm_80", "sm_90", "sm_90a"];

/// A module's text is one of its two heads, and then its body.
pub struct Module {
    pub entry: String,
    /// The start of the entry's name, which it shares with the others of its pack.
    pub family: String,
    /// The size and the alignment of its arguments.
    pub layout: [u32; 2],
    /// For the entry's own target.
    pub head: String,
    /// For a GPU whose launches overlap. sm_80 has no instruction for the wait, so this is at least sm_90.
    pub overlapping_head: String,
    pub body: String,
}

/// `simt`'s `Bounds`, from the comment that `entry!` leaves.
pub struct Bounds {
    /// An index into [`TARGETS`].
    pub arch: usize,
    threads: usize,
    blocks_per_sm: usize,
    pub waits_itself: bool,
    pub is_bit_stable: bool,
}

/// The numbers of that comment: the bounds, the length of the family's name, and the arguments' layout.
fn parse_marker(text: &str) -> Option<(Bounds, usize, [u32; 2])> {
    let numbers: Vec<usize> =
        text.lines().next()?.split_whitespace().map_while(|word| word.parse().ok()).collect();
    let [arch, threads, blocks_per_sm, waits, stable, family_len, size, align] = numbers[..] else {
        return None;
    };
    let bounds =
        Bounds { arch, threads, blocks_per_sm, waits_itself: waits == 1, is_bit_stable: stable == 1 };
    Some((bounds, family_len, [size as u32, align as u32]))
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
        let Some((_, marker)) = body.split_once(BOUNDS_MARKER) else { continue };
        let (bounds, family_len, layout) = parse_marker(marker).ok_or_else(malformed)?;
        let family = entry.get(..family_len).ok_or_else(malformed)?.to_owned();

        let (mut signature, mut body) = (signature.to_owned(), instructions(body));
        check(&body, &bounds).map_err(|fault| format!("the kernel `{entry}` {fault}"))?;
        if body.contains(PARAMETER_MARKER) {
            body = body.replace(PARAMETER_MARKER, &format!("{entry}_param_0"));
            // A tensor map needs more alignment than rustc can give an argument.
            signature = signature.replace(".align 16", ".align 128");
        }
        if !bounds.waits_itself {
            body.insert_str(set_up_len(&body), WAIT);
        }
        let (start, body) = body.split_at(if bounds.arch == 0 { overlapping_len(&body) } else { 0 });
        let head = |arch: usize| {
            let (target, Bounds { threads, blocks_per_sm, .. }) = (TARGETS[arch], &bounds);
            let start: String =
                start.split_inclusive('\n').filter(|line| arch > 0 || !line.contains(OVERLAP)).collect();
            format!(
                "{version}\n.target {target}\n.address_size 64\n{SHARED_MEMORY}{ENTRY}{signature}\n\
                 .maxntid {threads}, 1, 1\n.minnctapersm {blocks_per_sm}\n{{\n{start}"
            )
        };
        let (head, overlapping_head) = (head(bounds.arch), head(bounds.arch.max(1)));
        modules.push(Module {
            entry: entry.to_owned(),
            family,
            layout,
            head,
            overlapping_head,
            body: format!("{body}}}\n"),
        });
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
        line.contains(OVERLAP)
            || line.matches(';').count() == 1 && SET_UP.split(' ').any(|start| line.starts_with(start))
    };
    body.split_inclusive('\n').take_while(is_set_up).map(str::len).sum()
}

/// How much of `body` differs where launches overlap.
fn overlapping_len(body: &str) -> usize {
    body.split_inclusive('\n').rev().skip_while(|line| !line.contains(OVERLAP)).map(str::len).sum()
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// The module of an entry with these `bounds` and one `instruction`, as rustc prints it.
    pub fn module(bounds: &str, instruction: &str) -> Result<Module> {
        let body = format!("\t// launch bounds {bounds} 1 16 8\n\t{instruction}\n\tret;");
        Ok(modules(&format!(".version 8.0\n.visible .entry k()\n{{\n{body}\n\n}}\n"))?.remove(0))
    }

    #[test]
    fn only_the_overlapping_head_of_a_portable_entry_has_the_wait() -> Result<()> {
        let Module { entry, head, overlapping_head, body, .. } =
            module("0 64 2 0 1", "ld.global.b32 %r1, [%rd1];")?;
        assert!(head.contains(".target sm_80\n") && head.ends_with(".minnctapersm 2\n{\n"), "{head}");
        assert!(
            overlapping_head.contains(".target sm_90\n")
                && overlapping_head.contains("{\ngriddepcontrol.wait;")
        );
        assert_eq!([entry, body], ["k", "ld.global.b32 %r1, [%rd1];\nret;\n}\n"]);
        Ok(())
    }

    #[test]
    fn a_portable_entry_that_waits_itself_does_so_in_its_overlapping_head() -> Result<()> {
        let early = "$L1:\nprefetch.global.L2 [%rd1];\n";
        let start = format!("{WAIT}{early}{WAIT}");
        let Module { head, overlapping_head, body, .. } = module("0 64 2 1 1", &start)?;
        assert!(head.ends_with(&format!("{{\n{early}")) && overlapping_head.ends_with(&start), "{head}");
        assert_eq!(body, "ret;\n}\n");
        Ok(())
    }

    #[test]
    fn the_next_kernel_may_be_started_before_the_wait() -> Result<()> {
        let start = "{ .reg .pred p; setp.ne.u32 p, %r1, 0; @p griddepcontrol.launch_dependents; }\n";
        let Module { head, overlapping_head, body, .. } = module("0 64 2 0 1", start)?;
        assert!(overlapping_head.ends_with(&format!("{start}{WAIT}")), "{overlapping_head}");
        assert!(!(head + &body).contains(OVERLAP));
        Ok(())
    }

    #[test]
    fn only_arithmetic_comes_before_the_wait() -> Result<()> {
        let set_up = "ld.param.b64 %rd1, [k_param_0];\nadd.s64 %rd2, %rd1, 4;\n";
        for next in [
            "ld.global.b32 %r1, [%rd2];",
            "ld.b32 %r1, [%rd2];",
            "mov.b32 %r1, 0; st.global.b32 [%rd2], %r1;",
            "@%p1 bra $L1;",
            "$L1:",
        ] {
            let module = module("0 64 2 0 1", &format!("{set_up}{next}\nmov.b32 %r2, 0;"))?;
            assert!(module.overlapping_head.contains(&format!("{{\n{set_up}griddepcontrol.wait;")), "{next}");
            assert!(module.body.starts_with(next), "{next}");
        }
        Ok(())
    }
}

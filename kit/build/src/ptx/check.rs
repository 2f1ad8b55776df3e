//! Refuses an entry that cannot be loaded alone, or that breaks a promise of its bounds.

use super::split::{Bounds, TARGETS, WAIT};
use crate::Result;

/// How the opcodes and registers start that the first of [`TARGETS`] lacks, and the first that has each.
const NEWER: [(&str, usize); 10] = [
    ("%cluster", 1),
    ("barrier.cluster", 1),
    ("cp.async.bulk", 1),
    ("elect.", 1),
    ("mapa.", 1),
    ("mbarrier.try_wait", 1),
    ("st.async", 1),
    ("stmatrix.", 1),
    ("setmaxnreg.", 2),
    ("wgmma.", 2),
];

/// The error goes on from the kernel's name.
pub fn check(body: &str, bounds: &Bounds) -> Result<()> {
    if let Some(call) = body.split(';').map(str::trim_start).find(|statement| statement.starts_with("call")) {
        return Err(describe_call(call));
    }
    match (bounds.waits_itself, body.contains(WAIT)) {
        (true, false) => Err("has `waits_itself` in its bounds, and never calls `wait_for_previous_kernel`"),
        (false, true) => Err("calls `wait_for_previous_kernel`, and its bounds do not have `waits_itself`"),
        _ => Ok(()),
    }?;
    body.split([' ', '\t', '\n', ',', ';', '[', ']', '+']).try_for_each(|word| check_word(word, bounds))
}

fn describe_call(call: &str) -> String {
    let mut operands = call.split([' ', '\t', '\n', ',']).skip(1).filter(|word| !word.is_empty());
    match operands.find(|word| !word.starts_with('(')).unwrap_or_default() {
        pointer if pointer.starts_with('%') => {
            "calls through a pointer or a `dyn`, which is not inlined".into()
        }
        function => format!(
            "calls `{:#}`, which is not inlined. A kernel has no recursion, no `#[inline(never)]`, and none of the \
             compiler's library, such as `memcmp` for `==` on slices. \
             Adapters over an array taken by value stay calls too: iterate over a reference",
            rustc_demangle::demangle(function)
        ),
    }
}

fn check_word(word: &str, bounds: &Bounds) -> Result<()> {
    let (operation, qualifiers) = word.split_once('.').unwrap_or_default();
    let has = |wanted: fn(&str) -> bool| qualifiers.split('.').any(wanted);
    let is_float = |qualifier: &str| qualifier.starts_with("f") || qualifier.starts_with("bf");
    if let Some(&(_, arch)) =
        NEWER.iter().find(|(start, arch)| *arch > bounds.arch && word.starts_with(start))
    {
        Err(format!(
            "has `{word}`, which needs {}, and its bounds say {}",
            TARGETS[arch], TARGETS[bounds.arch]
        ))
    } else if let Ok(name) = rustc_demangle::try_demangle(word) {
        Err(format!("takes the address of `{name:#}`. Pass data in a tensor or in the arguments"))
    } else if word.contains("anon_") || word.contains("switch_$_table") {
        Err("reads a constant table at an index that is not constant. Pass it in a tensor, or select".into())
    } else if operation == "ldu" || operation == "ld" && has(|qualifier| qualifier == "nc") {
        Err(format!("has `{word}`, which may move above the wait for the previous kernel"))
    } else if matches!(operation, "atom" | "red") && bounds.is_bit_stable && has(is_float) {
        Err(format!("has `is_bit_stable` in its bounds, and `{word}`, whose order varies"))
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use crate::ptx::split::tests::module;

    #[test]
    fn an_entry_that_breaks_a_promise_is_refused() {
        for (bounds, instruction, words) in [
            ("0 64 1 0 1", "{ @p ld.global.nc.v2.b32 {%r1, %r2}, [%rd1]; }", Some("may move above the wait")),
            ("2 64 1 1 1", "mov.u32 %r1, 0;", Some("never calls `wait_for_previous_kernel`")),
            ("0 64 1 0 1", super::WAIT, Some("do not have `waits_itself`")),
            ("0 64 1 0 1", "red.global.add.f32 [%rd1], %r1;", Some("`is_bit_stable`")),
            ("0 64 1 0 1", "atom.global.add.noftz.bf16x2 %r1, [%rd1], %r2;", Some("`is_bit_stable`")),
            ("0 64 1 0 1", "elect.sync _|p, 0xffffffff;", Some("needs sm_90, and its bounds say sm_80")),
            ("1 64 1 0 1", "wgmma.fence.sync.aligned;", Some("needs sm_90a, and its bounds say sm_90")),
            ("1 64 1 0 1", "elect.sync _|p, 0xffffffff;", None),
            ("0 64 1 0 0", "red.global.add.f32 [%rd1], %r1;", None),
            ("0 64 1 0 1", "atom.global.add.u32 %r1, [%rd1], 1;", None),
        ] {
            let refusal = module(bounds, instruction).err();
            assert_eq!(refusal.is_some(), words.is_some(), "{instruction}");
            assert!(refusal.unwrap_or_default().contains(words.unwrap_or_default()), "{instruction}");
        }
    }

    #[test]
    fn what_is_outside_the_entry_is_named() {
        for (instruction, words) in [
            (
                "call.uni (retval0), _ZN3own9factorial17h0123456789abcdefE, (param0);",
                "`k` calls `own::factorial`",
            ),
            ("call.uni\n\tmemcmp,\n\t(param0);", "`k` calls `memcmp`"),
            ("call (retval0), %rd3, (param0), prototype_0;", "through a pointer"),
            ("mov.b64 %rd1, _ZN3own5TABLE17h0123456789abcdefE;", "address of `own::TABLE`"),
            ("mov.b64 %rd1, anon_$_0a_$_1;", "a constant table"),
        ] {
            let refusal = module("0 64 1 0 1", instruction).err().expect(instruction);
            assert!(refusal.contains(words), "{refusal}");
        }
    }
}

//! Cases of random shapes, over the ranges that models use. A seed always gives the same ones.

use crate::cases::{Case, Method, ROW_BYTES, ROW_OPS, problem};
use crate::options::Peers;
use crate::protocol::Problem;
use crate::targets::{self, Baseline, Target};
use crate::workloads::conv::Layer;
use anyhow::{Result, ensure};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use std::ops::RangeInclusive;

/// The most multiplications in one call, which then takes about a millisecond.
const MOST_WORK: usize = 1 << 38;
/// The same, for f32.
const MOST_SINGLE_WORK: usize = 1 << 34;
/// So many draws of a family with no new case for the filters, and it has none.
const MOST_MISSES: usize = 2000;
/// 16-bit elements in a memory-bound op's main input.
const ELEMENTS: usize = ROW_BYTES / 2;

/// Some work that is held to one target.
pub struct Family {
    pub name: &'static str,
    target: &'static Target,
    /// `None` if the shape that it drew is not of the family.
    draw: fn(&mut Dice) -> Option<Problem>,
}

const fn family(
    name: &'static str,
    target: &'static Target,
    draw: fn(&mut Dice) -> Option<Problem>,
) -> Family {
    Family { name, target, draw }
}

pub const FAMILIES: [Family; 17] = [
    family("matmul-aligned", targets::ANY_ALIGNED_MATMUL, |dice| matmul(dice, true, "")),
    family("matmul-unaligned", targets::ANY_UNALIGNED_MATMUL, |dice| matmul(dice, false, "")),
    family("matmul-f32", targets::ANY_SINGLE_MATMUL, single_matmul),
    family("matmul-fused", targets::ANY_FUSED_MATMUL, fused_matmul),
    family("matmul-portable", targets::ANY_PORTABLE_MATMUL, |dice| matmul(dice, true, "_sm80")),
    family("fp8-blocks", targets::ANY_BLOCK_FP8, |dice| narrow(dice, "matmul_fp8", 16384)),
    family("fp8-scaled", targets::ANY_SCALED_FP8, |dice| {
        let op = dice.one_of(&["matmul_fp8_rowwise", "matmul_fp8_tensorwise"]);
        narrow(dice, op, 16384)
    }),
    family("int4-weights", targets::ANY_INT4, |dice| narrow(dice, "matmul_int4", 2048)),
    family("expert-groups", targets::ANY_GROUPED, grouped),
    family("conv-forward", targets::ANY_CONV, |dice| conv(dice, "conv")),
    family("conv-gradients", targets::ANY_CONV_BACKWARD, |dice| {
        let op = dice.one_of(&["conv_dx", "conv_dweight"]);
        conv(dice, op)
    }),
    family("attention-hopper", targets::ANY_ATTENTION, |dice| attention(dice, "")),
    family("attention-portable", targets::ANY_PORTABLE_ATTENTION, |dice| attention(dice, "_sm80")),
    family("rows-forward", targets::ANY_ROWS, |dice| rows(dice, 8..=131_072, "")),
    family("rows-backward", targets::ANY_ROWS_BACKWARD, |dice| rows(dice, 8..=131_072, "_backward")),
    family("rows-wide", targets::ANY_WIDE_ROWS, wide_rows),
    family("data-movement", targets::ANY_MOVEMENT, movement),
];

/// `count` different cases. The families take turns, and each has a sequence of its own, whatever the `filters`.
///
/// A filter is a family's name, or a part of a case's.
pub fn cases(count: usize, seed: u64, filters: &[String]) -> Result<Vec<Case>> {
    let is_chosen =
        |filter: &String, family: &Family, case: &Case| family.name == filter || case.name.contains(filter);
    for filter in filters {
        let has_one = |family| {
            family_cases(family, seed).take(MOST_MISSES).any(|case| is_chosen(filter, family, &case))
        };
        ensure!(
            FAMILIES.iter().any(has_one),
            "`{filter}` is not a family, nor in a random case's name: see --help"
        );
    }
    let mut sources = Vec::from_iter(FAMILIES.iter().map(|family| (family, family_cases(family, seed))));
    let mut cases: Vec<Case> = Vec::new();
    while cases.len() < count {
        ensure!(!sources.is_empty(), "the filters leave only {} different cases", cases.len());
        sources.retain_mut(|(family, source)| {
            let next = source.take(MOST_MISSES).find(|case| {
                (filters.is_empty() || filters.iter().any(|filter| is_chosen(filter, family, case)))
                    && cases.iter().all(|known| known.name != case.name)
            });
            next.map(|case| cases.push(case)).is_some()
        });
    }
    cases.truncate(count);
    Ok(cases)
}

/// Enough cases that every op, type and rank is among them.
pub fn specimens() -> impl Iterator<Item = Case> {
    FAMILIES.iter().flat_map(|family| family_cases(family, 0).take(MOST_MISSES))
}

fn family_cases(family: &Family, seed: u64) -> impl Iterator<Item = Case> {
    let mut dice = Dice(ChaCha8Rng::seed_from_u64(seed));
    dice.0.set_stream(family.name.bytes().fold(0, |hash: u64, byte| hash.rotate_left(7) ^ u64::from(byte)));
    let (method, peers) = match family.target.baseline {
        Baseline::Copy => (Method::Bandwidth, Peers::None),
        Baseline::Plain => (Method::Arithmetic, Peers::None),
        _ => (Method::Arithmetic, Peers::Eager),
    };
    std::iter::repeat_with(move || (family.draw)(&mut dice)).flatten().map(move |problem| Case {
        name: problem.to_string(),
        problem,
        method,
        peers,
        targets: vec![family.target],
    })
}

struct Dice(ChaCha8Rng);

impl Dice {
    fn one_of<T: Copy>(&mut self, choices: &[T]) -> T {
        *choices.choose(&mut self.0).expect("there is a choice")
    }

    fn half_type(&mut self) -> &'static str {
        self.one_of(&["bf16", "bf16", "f16"])
    }

    /// A multiple of `step`, with its logarithm spread evenly. Below `step`, any number.
    fn multiple(&mut self, step: usize, range: RangeInclusive<usize>) -> usize {
        let [least, most] = [*range.start(), range.end() + 1].map(|end| libm::log(end as f64));
        let size = libm::exp(self.0.random_range(least..most)) as usize;
        let rounded = if size < step { size } else { (size + step / 2) / step * step };
        rounded.clamp(*range.start(), *range.end())
    }

    /// Half are multiples of 64, a quarter of 8, and the rest any number.
    fn size(&mut self, range: RangeInclusive<usize>) -> usize {
        let step = self.one_of(&[64, 64, 8, 1]);
        self.multiple(step, range)
    }

    /// A layer's `[m, n, k]`, or one time in four a batch of smaller products.
    fn product(&mut self) -> Vec<usize> {
        match self.0.random_ratio(1, 4) {
            true => {
                vec![self.size(2..=512), self.size(16..=2048), self.size(16..=2048), self.size(16..=2048)]
            }
            false => vec![self.size(1..=32768), self.size(64..=32768), self.size(64..=16384)],
        }
    }

    /// A layer's forward pass is `nt`, and its backward passes are `nn` and `tn`.
    fn layout(&mut self) -> &'static str {
        self.one_of(&["nt", "nt", "nt", "nn", "nn", "tn", "tn", "tt"])
    }
}

/// Whether the rows of both factors and of the result start at multiples of 16 bytes, with 16-bit elements.
fn is_aligned(layout: &str, shape: &[usize]) -> bool {
    let [.., m, n, k] = *shape else { return false };
    let rows = [if layout.starts_with('t') { m } else { k }, if layout.ends_with('t') { k } else { n }, n];
    rows.iter().all(|row| row % 8 == 0)
}

fn work(shape: &[usize]) -> usize {
    shape.iter().product()
}

fn matmul(dice: &mut Dice, aligned: bool, suffix: &str) -> Option<Problem> {
    let (layout, dtype, shape) = (dice.layout(), dice.half_type(), dice.product());
    (is_aligned(layout, &shape) == aligned && work(&shape) <= MOST_WORK)
        .then(|| problem(&format!("matmul_{layout}{suffix}"), dtype, &shape))
}

fn single_matmul(dice: &mut Dice) -> Option<Problem> {
    let (layout, shape) = (dice.layout(), dice.product());
    (work(&shape) <= MOST_SINGLE_WORK).then(|| problem(&format!("matmul_{layout}"), "f32", &shape))
}

fn fused_matmul(dice: &mut Dice) -> Option<Problem> {
    let op = dice.one_of(&[
        "nt_bias",
        "nt_bias_relu",
        "nt_bias_gelu",
        "nt_bias_silu",
        "nt_residual",
        "nn_gelu_backward",
    ]);
    let (dtype, shape) =
        (dice.half_type(), [dice.size(1..=32768), dice.size(512..=16384), dice.size(512..=16384)]);
    (is_aligned(&op[..2], &shape) && work(&shape) <= MOST_WORK)
        .then(|| problem(&format!("matmul_{op}"), dtype, &shape))
}

/// The peers take only round widths.
fn narrow(dice: &mut Dice, op: &str, most_rows: usize) -> Option<Problem> {
    let shape = [dice.size(1..=most_rows), dice.multiple(256, 512..=32768), dice.multiple(128, 512..=16384)];
    (work(&shape) <= MOST_WORK).then(|| problem(op, "bf16", &shape))
}

fn grouped(dice: &mut Dice) -> Option<Problem> {
    let (op, experts) = (dice.one_of(&["grouped", "grouped_fp8"]), dice.one_of(&[8, 128]));
    let shape @ [_, m, n, k] =
        [experts, dice.size(512..=32768), dice.multiple(128, 512..=16384), dice.multiple(128, 512..=8192)];
    (m * n * k <= MOST_WORK && experts * n * k <= 4 * ELEMENTS).then(|| problem(op, "bf16", &shape))
}

fn conv(dice: &mut Dice, op: &str) -> Option<Problem> {
    let [channels, outputs] = [(); 2].map(|()| {
        let step = dice.one_of(&[64, 64, 32, 8]);
        dice.multiple(step, 16..=2048).next_multiple_of(8)
    });
    let (images, height) = (dice.multiple(1, 1..=256), dice.multiple(1, 7..=256));
    let width = dice.one_of(&[height, height, height * 4 / 3]);
    let shape =
        [images, channels, height, width, outputs, dice.one_of(&[1, 3, 3, 3, 5]), dice.one_of(&[1, 1, 1, 2])];
    let layer = Layer::new(&shape).ok()?;
    (layer.multiplications() <= MOST_WORK && layer.most_elements() <= 2 * ELEMENTS)
        .then(|| problem(op, "bf16", &shape))
}

fn attention(dice: &mut Dice, suffix: &str) -> Option<Problem> {
    let op = [
        "attention",
        dice.one_of(&["", "_causal"]),
        dice.one_of(&["", "_packed"]),
        dice.one_of(&["", "_backward"]),
    ];
    let (heads, positions, tokens) =
        (dice.multiple(2, 4..=64), dice.size(64..=16384), dice.size(2048..=65536));
    let any_size = dice.multiple(8, 32..=128);
    let shape = [tokens.div_ceil(positions), heads, positions, dice.one_of(&[64, 128, any_size, any_size])];
    (work(&shape) * positions <= MOST_WORK / 2)
        .then(|| problem(&(op.concat() + suffix), dice.half_type(), &shape))
}

fn rows(dice: &mut Dice, widths: RangeInclusive<usize>, pass: &str) -> Option<Problem> {
    let (op, width) = (dice.one_of(&ROW_OPS), dice.size(widths));
    Some(problem(&format!("{op}{pass}"), dice.half_type(), &[ELEMENTS / width, width]))
}

/// Rows beyond a cluster's registers, and GroupNorm on a few large images or with channels last.
fn wide_rows(dice: &mut Dice) -> Option<Problem> {
    let pass = dice.one_of(&["", "_backward"]);
    let (op, sides) = match dice.0.random_range(0..3) {
        0 => return rows(dice, 131_073..=1 << 21, pass),
        1 => ("group_norm", 128..=1024),
        _ => ("group_norm_nhwc", 8..=512),
    };
    let image = [dice.multiple(32, 64..=1280), dice.size(sides.clone()), dice.size(sides)];
    let shape = [&[ELEMENTS / work(&image)], &image[..]].concat();
    (shape[0] > 0).then(|| problem(&format!("{op}{pass}"), dice.half_type(), &shape))
}

fn movement(dice: &mut Dice) -> Option<Problem> {
    let ops = [
        "transpose",
        "transpose",
        "sum_axis0",
        "sum_axis1",
        "max_axis1",
        "argmax_axis1",
        "embedding",
        "embedding_backward",
    ];
    let (op, dtype) = (dice.one_of(&ops), dice.half_type());
    if op.starts_with("embedding") {
        let (rows, width) = (dice.size(8192..=262_144), dice.size(64..=8192));
        return (rows * width <= 4 * ELEMENTS).then(|| problem(op, dtype, &[ELEMENTS / width, rows, width]));
    }
    let width = dice.size(8..=1 << 21);
    Some(problem(op, dtype, &[ELEMENTS / width, width]))
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::HashSet;

    fn names(count: usize, seed: u64, filters: &[&str]) -> Vec<String> {
        let filters = Vec::from_iter(filters.iter().map(ToString::to_string));
        cases(count, seed, &filters).unwrap().into_iter().map(|case| case.name).collect()
    }

    #[test]
    fn a_seed_gives_a_family_the_same_cases_under_any_filter() {
        let (all, aligned) = (names(10 * FAMILIES.len(), 7, &[]), names(10, 7, &["matmul-aligned"]));
        assert_eq!(Vec::from_iter(all.into_iter().step_by(FAMILIES.len())), aligned);
        assert!(names(10, 8, &["matmul-aligned"]).iter().all(|name| !aligned.contains(name)));
    }

    #[test]
    fn a_filter_that_is_no_family_is_a_part_of_the_name() {
        let chosen = names(40, 1, &["softmax_backward/f16", "transpose"]);
        assert!(
            chosen.iter().all(|name| name.contains("softmax_backward/f16") || name.starts_with("transpose"))
        );
        assert_eq!(HashSet::<&String>::from_iter(&chosen).len(), 40);
    }

    #[test]
    fn sizes_span_their_range_and_are_round_or_odd_in_the_stated_shares() {
        let mut dice = Dice(ChaCha8Rng::seed_from_u64(0));
        let sizes = Vec::from_iter((0..4000).map(|_| dice.size(64..=16384)));
        let share = |test: fn(&&usize) -> bool| sizes.iter().filter(test).count() as f64 / 4000.0;
        assert_eq!(share(|size| (64..=16384).contains(*size)), 1.0);
        assert!((0.47..0.53).contains(&share(|size| **size < 1024)));
        assert!((0.5..0.58).contains(&share(|size| *size % 64 == 0)));
        assert!((0.1..0.15).contains(&share(|size| *size % 2 == 1)));
    }

    #[test]
    fn products_come_in_every_layout_with_and_without_batches() {
        for (name, aligned) in [("matmul-aligned", true), ("matmul-unaligned", false)] {
            let problems = cases(200, 3, &[name.into()]).unwrap().into_iter().map(|case| case.problem);
            let kinds = HashSet::<_>::from_iter(problems.map(|Problem { op, shape, .. }| {
                assert_eq!(is_aligned(&op["matmul_".len()..], &shape), aligned);
                (op, shape.len())
            }));
            assert_eq!(kinds.len(), 8, "{kinds:?}");
        }
    }
}

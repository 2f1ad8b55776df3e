//! What is measured, and which targets each case is held to.

mod vision;

use crate::options::Peers;
use crate::protocol::Problem;
use crate::targets::{self, Baseline, Target};
use crate::workloads::row_ops;
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Method {
    /// In a graph, as GB/s.
    Bandwidth,
    /// In a graph, as TFLOP/s.
    Arithmetic,
    /// In a graph, with the operands in L2.
    Latency,
    HostTime,
    FirstCall,
}

pub struct Case {
    pub name: String,
    pub problem: Problem,
    pub method: Method,
    /// The most of PyTorch that is worth its time here.
    pub peers: Peers,
    pub targets: Vec<&'static Target>,
}

/// 256 MiB of bf16.
const USUAL: &[usize] = &[32768, 4096];
const CUBE: &[usize] = &[4096, 4096, 4096];
const IMAGES: &[usize] = &[32, 320, 64, 64];
const CONVOLVED: &[usize] = &[64, 64, 56, 56];

pub const ROW_OPS: [&str; 4] = ["rms_norm", "layer_norm", "softmax", "log_softmax"];
pub const ROW_BYTES: usize = 256 << 20;
const WIDTHS: [usize; 15] =
    [128, 256, 512, 768, 1000, 1024, 2048, 4096, 5120, 8192, 16384, 32768, 50257, 65536, 131072];
/// The op that `plot.py` draws, for which the peer is compiled at every width.
const PLOTTED: &str = "layer_norm";

/// Ops, their type and their shape.
type Group = (&'static [&'static str], &'static str, &'static [usize]);

const THREE_WIDTHS: &[&str] = &["rms_norm", "layer_norm", "softmax", "layer_norm_backward"];
const AGAINST_PYTORCH: &[Group] = &[
    (THREE_WIDTHS, "bf16", &[131072, 768]),
    (THREE_WIDTHS, "bf16", USUAL),
    (THREE_WIDTHS, "bf16", &[2048, 65536]),
    (&["log_softmax"], "bf16", &[8192, 50257]),
    (&["group_norm"], "bf16", IMAGES),
    (&["im2col"], "f32", CONVOLVED),
    (&["softmax_backward", "dropout_mask", "gelu", "transpose", "sum_axis0"], "bf16", USUAL),
];

const RESIDUAL: &[&str] = &[
    "residual_rms_norm",
    "residual_layer_norm",
    "residual_dropout_norm",
    "residual_rms_norm_backward",
    "residual_layer_norm_backward",
    "residual_dropout_norm_backward",
];
const STREAMING: &[Group] = &[
    (RESIDUAL, "bf16", USUAL),
    (RESIDUAL, "bf16", &[131072, 768]),
    (&["masked_softmax"], "bf16", USUAL),
    (&["dropout", "dropout_backward", "dropout_mask", "dropout_mask_backward", "transpose"], "bf16", USUAL),
    (&["sqrt", "exp", "log", "relu", "sigmoid", "tanh", "gelu", "gelu_tanh", "silu"], "bf16", USUAL),
    (&["gelu_backward", "gelu_tanh_backward", "silu_backward", "cast_to_f32"], "bf16", USUAL),
    (&["add", "mul", "div", "mul_scalar", "pow_scalar", "add_bias", "tanh_bias"], "bf16", USUAL),
    (
        &["gated_gelu", "gated_gelu_tanh", "gated_silu", "gated_gelu_backward", "gated_silu_backward"],
        "bf16",
        USUAL,
    ),
    (&["sum_axis0", "sum_axis1", "sum_all", "max_axis1", "argmax_axis1"], "bf16", USUAL),
    (&["dropout", "gelu", "add", "cast_to_bf16", "sum_axis0", "transpose"], "f32", &[16384, 4096]),
];

const GATHERING: &[Group] = &[
    (&["group_norm", "group_norm_backward"], "bf16", IMAGES),
    (&["embedding", "embedding_backward", "write_rows"], "bf16", &[32768, 50257, 4096]),
    (&["embedding", "embedding_backward", "embedding_norm"], "bf16", &[131072, 50257, 768]),
    (&["im2col", "col2im"], "f32", CONVOLVED),
    (&["im2col", "col2im"], "bf16", CONVOLVED),
];

const LOSSES: &[&str] = &["cross_entropy", "cross_entropy_backward", "cross_entropy_fused"];
const ROPES: &[&str] = &["rope", "rope_interleaved", "rope_backward"];
/// GPT-2's padded vocabulary, Llama's heads, and a large layer. The peer is compiled for these.
const TRAINING_STEP: &[Group] = &[
    (&["cross_entropy_fused_padded"], "bf16", &[8192, 50257]),
    (&["rope"], "bf16", &[8, 4096, 32, 128]),
    (&["adamw_rounding"], "bf16", &[8192, 4096]),
];
const TRAINING: &[Group] = &[
    (LOSSES, "bf16", &[8192, 50257]),
    (LOSSES, "bf16", &[8192, 32000]),
    (&["cross_entropy_padded", "cross_entropy_backward_padded"], "bf16", &[8192, 50257]),
    (&["cross_entropy", "cross_entropy_fused"], "bf16", &[2048, 128256]),
    (&["cross_entropy", "cross_entropy_fused"], "bf16", USUAL),
    (&["cross_entropy_fused"], "f32", &[4096, 50257]),
    (&["cross_entropy_fused"], "f32", &[65536, 1000]),
    (ROPES, "bf16", &[8, 4096, 32, 128]),
    (ROPES, "bf16", &[128, 1024, 12, 64]),
    (&["rope"], "f32", &[16, 4096, 8, 128]),
    (&["adamw", "adamw_rounding"], "f32", &[8192, 4096]),
    (&["adamw_many"], "f32", &[256, 131072]),
    (&["cross_entropy_fused_smoothed"], "bf16", &[8192, 50257]),
    (&["global_norm"], "f32", &[16384, 4096]),
];

const SMALL_OPS: &[&str] = &["rms_norm", "layer_norm", "softmax"];
const SMALL: &[Group] =
    &[(SMALL_OPS, "bf16", &[1, 4096]), (SMALL_OPS, "bf16", &[8, 4096]), (SMALL_OPS, "bf16", &[64, 4096])];

const MATMUL_SHAPES: &[&[usize]] = &[
    &[1024, 1024, 1024],
    &[2048, 2048, 2048],
    CUBE,
    &[8192, 8192, 8192],
    &[8192, 3072, 768],
    &[4096, 14336, 4096],
    &[16, 14336, 4096],
    &[1, 14336, 4096],
    &[768, 768, 16384],
    &[192, 1024, 1024, 64],
];
/// With the cubes above, these make the plot.
const PLOTTED_CUBES: [usize; 5] = [512, 768, 1536, 3072, 6144];

const FUSED: &[&str] = &["matmul_nt_bias_relu", "matmul_nt_bias_gelu", "matmul_nt_bias_silu"];
const OTHER_MATMULS: &[(Group, &Target)] = &[
    ((&["matmul_nt"], "bf16", &[8192, 50257, 768]), targets::ODD_MATMUL),
    ((&["matmul_nn", "matmul_nt_tf32"], "f32", CUBE), targets::SINGLE_MATMUL),
    ((&["matmul_nn"], "f64", CUBE), targets::DOUBLE_MATMUL),
    ((&["matmul_nt_sm80"], "bf16", CUBE), targets::PORTABLE_MATMUL),
    ((FUSED, "bf16", CUBE), targets::FUSED_MATMUL),
    ((FUSED, "bf16", &[8192, 3072, 768]), targets::FUSED_MATMUL),
    ((&["matmul_nt_gated"], "bf16", &[2048, 16384, 2048]), targets::FUSED_MATMUL),
    ((&["matmul_nt_gelu_backward"], "bf16", &[16384, 3072, 768]), targets::FUSED_MATMUL),
];

/// Attention's shapes are those of its keys. The first three have 16384 tokens of width 2048; the last is GPT-2's.
const ATTENTION: [(&str, &[usize]); 4] = [
    ("attention_causal", &[16, 32, 1024, 64]),
    ("attention", &[4, 16, 4096, 128]),
    ("attention_causal", &[4, 16, 4096, 128]),
    ("attention_causal_packed", &[16, 12, 1024, 64]),
];
/// Tokens, width and classes.
const FUSED_LOSS: Group = (&["linear_cross_entropy"], "bf16", &[16384, 4096, 128256]);
const DECODING: Group = (&["attention_decode"], "bf16", &[32, 8, 8192, 128]);

/// A cache's shape is its sequences, key heads, keys and head size. Mixed lengths go down from that many keys.
const PAGED_DECODING: &[Group] = &[
    (&["paged_decode"], "bf16", &[1, 8, 1024, 128]),
    (&["paged_decode"], "bf16", &[1, 8, 32768, 128]),
    (&["paged_decode"], "bf16", &[8, 8, 4096, 64]),
    (&["paged_decode"], "bf16", &[32, 8, 1024, 128]),
    (&["paged_decode", "paged_decode_mixed"], "bf16", &[32, 8, 8192, 128]),
    (&["paged_decode"], "bf16", &[256, 8, 256, 128]),
    (&["paged_decode_mixed"], "bf16", &[256, 8, 32768, 128]),
];
const PREFILL: &[Group] = &[
    (&["paged_prefill", "packed_prefill"], "bf16", &[4, 8, 4096, 128]),
    (&["paged_prefill", "packed_prefill"], "bf16", &[16, 8, 1024, 64]),
];
const WIDE_ATTENTION: Group = (&["attention", "attention_causal"], "bf16", &[4, 8, 4096, 256]);
const SAMPLERS: &[&str] = &["sample_top_p", "sample_top_k_top_p"];
const SAMPLING: &[Group] = &[(SAMPLERS, "f32", &[1, 128256]), (SAMPLERS, "f32", &[64, 128256])];
/// A Llama 3.2 1B's. Their time is that of reading the weights.
const PROJECTIONS: &[Group] = &[
    (&["matmul_nt", "matmul_nt_invariant"], "bf16", &[1, 3072, 2048]),
    (&["matmul_nt", "matmul_nt_invariant"], "bf16", &[1, 2048, 8192]),
    (&["matmul_nt", "matmul_nt_invariant"], "bf16", &[32, 2048, 8192]),
    (&["matmul_nt_gated"], "bf16", &[1, 16384, 2048]),
    (&["matmul_nt_gated"], "bf16", &[32, 16384, 2048]),
];

const FP8_SHAPES: [&[usize]; 5] =
    [&[4096; 3], &[8192; 3], &[4096, 14336, 4096], &[128, 14336, 4096], &[16, 14336, 4096]];
const INT4_ROWS: [usize; 5] = [1, 16, 64, 256, 2048];
/// Their shapes are the experts, and then m, n and k.
const GROUPED: &[Group] = &[
    (&["grouped", "grouped_fp8"], "bf16", &[8, 8192, 14336, 4096]),
    (&["grouped", "grouped_fp8"], "bf16", &[8, 512, 14336, 4096]),
    (&["grouped", "grouped_fp8"], "bf16", &[128, 32768, 1536, 2048]),
    (&["grouped", "grouped_fp8"], "bf16", &[128, 512, 1536, 2048]),
];

const HOST_TIME: &[Group] = &[
    (&["copy", "add", "rms_norm", "layer_norm", "softmax", "dropout", "sum_axis1"], "bf16", &[8, 4096]),
    (&["matmul_nt"], "bf16", &[128, 128, 128]),
];

/// The case whose speed is the ceiling of all bandwidths.
pub fn ceiling() -> Case {
    Case::new(problem("copy", "bf16", USUAL), Method::Bandwidth, Peers::All, Some(targets::PYTORCH))
}

pub fn all() -> Vec<Case> {
    let mut cases = Cases(vec![ceiling()]);
    cases.add_groups(AGAINST_PYTORCH, Method::Bandwidth, Peers::All, targets::PYTORCH);
    cases.add_groups(STREAMING, Method::Bandwidth, Peers::Eager, targets::STREAMING);
    cases.add_groups(GATHERING, Method::Bandwidth, Peers::Eager, targets::GATHERING);
    cases.add_groups(TRAINING_STEP, Method::Bandwidth, Peers::All, targets::TRAINING);
    cases.add_groups(TRAINING, Method::Bandwidth, Peers::Eager, targets::TRAINING);
    cases.add_groups(&[FUSED_LOSS], Method::Arithmetic, Peers::All, targets::FUSED_LOSS);
    cases.add_groups(SMALL, Method::Latency, Peers::All, targets::SMALL);
    cases.add_groups(HOST_TIME, Method::HostTime, Peers::None, targets::HOST_TIME);
    cases.add_matmuls();
    cases.add_attention();
    cases.add_serving();
    cases.add_narrow();
    cases.add_vision();
    // The sweep is long, and a run that is cut short should have seen every op.
    cases.add_widths();
    cases.add_first_calls();
    cases.0
}

/// The case called `name`, if one of `known` differs from it in its sizes alone.
pub fn reshaped(mut known: impl Iterator<Item = Case>, name: &str) -> Option<Case> {
    let (stem, sizes) = name.rsplit_once('/')?;
    let shape: Vec<usize> = sizes.split('x').map(|size| size.parse().ok()).collect::<Option<_>>()?;
    let like = known.find(|case| {
        case.name.rsplit_once('/').is_some_and(|(own, _)| own == stem)
            && case.problem.shape.len() == shape.len()
    })?;
    // The plain product is timed only for a target that needs it.
    let target = like.targets.into_iter().find(|target| target.baseline == Baseline::Plain);
    let case = Case::new(Problem { shape, ..like.problem }, like.method, like.peers, target);
    (case.name == name && !case.problem.shape.contains(&0)).then_some(case)
}

pub fn problem(op: &str, dtype: &str, shape: &[usize]) -> Problem {
    Problem { op: op.into(), dtype: dtype.into(), shape: shape.into() }
}

impl Case {
    fn new(problem: Problem, method: Method, peers: Peers, target: Option<&'static Target>) -> Self {
        let prefix = match method {
            Method::Bandwidth | Method::Arithmetic => "",
            Method::Latency => "small/",
            Method::HostTime => "host/",
            Method::FirstCall => "first_call/",
        };
        let by_width = row_target(&problem).filter(|_| method == Method::Bandwidth);
        let targets = by_width.into_iter().chain(target).collect();
        Self { name: format!("{prefix}{problem}"), problem, method, peers, targets }
    }
}

/// The bandwidth that a norm or a softmax is held to, which depends on its width.
fn row_target(Problem { op, shape, .. }: &Problem) -> Option<&'static Target> {
    let forward = op.strip_suffix("_backward");
    ROW_OPS.contains(&forward.unwrap_or(op)).then(|| match (forward, shape[1]) {
        (None, ..=16384) => targets::ROWS,
        (None, _) => targets::WIDE_ROWS,
        (Some(_), ..=8192) => targets::ROWS_BACKWARD,
        (Some(_), _) => targets::WIDE_ROWS_BACKWARD,
    })
}

struct Cases(Vec<Case>);

impl Cases {
    /// A case that is listed twice runs once, and is held to all its targets.
    fn add(&mut self, case: Case) {
        let Some(known) = self.0.iter_mut().find(|known| known.name == case.name) else {
            return self.0.push(case);
        };
        known.peers = known.peers.max(case.peers);
        known.targets.retain(|target| !case.targets.contains(target));
        known.targets.extend(case.targets);
    }

    fn add_groups(&mut self, groups: &[Group], method: Method, peers: Peers, target: &'static Target) {
        for (ops, dtype, shape) in groups {
            for op in *ops {
                self.add(Case::new(problem(op, dtype, shape), method, peers, Some(target)));
            }
        }
    }

    fn add_widths(&mut self) {
        for (dtype, size) in [("bf16", 2), ("f16", 2), ("f32", 4)] {
            let both_passes = ROW_OPS.into_iter().flat_map(|op| [op.to_owned(), format!("{op}_backward")]);
            let listed = row_ops::table::all::<f32>().into_iter().map(|op| (op.name.to_owned(), false));
            for (op, has_peer) in both_passes.map(|op| (op, true)).chain(listed) {
                let peers = match (dtype, op.as_str()) {
                    ("bf16", PLOTTED) => Peers::All,
                    ("bf16", _) if has_peer => Peers::Eager,
                    _ => Peers::None,
                };
                for width in WIDTHS {
                    let shape = [ROW_BYTES / size / width, width];
                    self.add(Case::new(problem(&op, dtype, &shape), Method::Bandwidth, peers, None));
                }
            }
        }
    }

    fn add_matmuls(&mut self) {
        for dtype in ["bf16", "f16"] {
            for shape in MATMUL_SHAPES {
                let layouts: Group = (&["matmul_nt", "matmul_nn", "matmul_tn"], dtype, shape);
                self.add_groups(&[layouts], Method::Arithmetic, Peers::Eager, targets::MATMUL);
            }
        }
        for size in PLOTTED_CUBES {
            let cube = problem("matmul_nt", "bf16", &[size; 3]);
            self.add(Case::new(cube, Method::Arithmetic, Peers::Eager, Some(targets::MATMUL)));
        }
        for (group, target) in OTHER_MATMULS {
            self.add_groups(&[*group], Method::Arithmetic, Peers::Eager, target);
        }
    }

    fn add_attention(&mut self) {
        for (pass, target) in [("", targets::ATTENTION), ("_backward", targets::ATTENTION_BACKWARD)] {
            let case = |op: String, shape, target| {
                Case::new(problem(&op, "bf16", shape), Method::Arithmetic, Peers::Eager, target)
            };
            for (op, shape) in ATTENTION {
                self.add(case(format!("{op}{pass}"), shape, Some(target)));
                self.add(case(format!("{op}_dropout{pass}"), shape, Some(targets::DROPOUT_ATTENTION)));
            }
            let (op, shape) = ATTENTION[2];
            self.add(case(format!("{op}{pass}_sm80"), shape, Some(targets::PORTABLE_ATTENTION)));
        }
        self.add_groups(&[DECODING], Method::Bandwidth, Peers::Eager, targets::DECODING);
    }

    fn add_serving(&mut self) {
        self.add_groups(PAGED_DECODING, Method::Bandwidth, Peers::Eager, targets::PAGED_DECODING);
        self.add_groups(PREFILL, Method::Arithmetic, Peers::Eager, targets::PREFILL);
        self.add_groups(&[WIDE_ATTENTION], Method::Arithmetic, Peers::Eager, targets::WIDE_ATTENTION);
        self.add_groups(SAMPLING, Method::Latency, Peers::Eager, targets::SAMPLING);
        self.add_groups(PROJECTIONS, Method::Bandwidth, Peers::Eager, targets::PROJECTIONS);
        self.add_groups(
            &[(&["cache_write"], "bf16", &[8192, 8, 128])],
            Method::Bandwidth,
            Peers::None,
            targets::TRAINING,
        );
    }

    fn add_narrow(&mut self) {
        for shape in FP8_SHAPES {
            let scaled: Group = (&["matmul_fp8_rowwise", "matmul_fp8_tensorwise"], "bf16", shape);
            self.add_groups(
                &[(&["matmul_fp8"], "bf16", shape)],
                Method::Arithmetic,
                Peers::Eager,
                targets::BLOCK_FP8,
            );
            self.add_groups(&[scaled], Method::Arithmetic, Peers::Eager, targets::SCALED_FP8);
        }
        let int4 = |m, method, target| {
            Case::new(problem("matmul_int4", "bf16", &[m, 14336, 4096]), method, Peers::Eager, Some(target))
        };
        self.add(int4(1, Method::Bandwidth, targets::INT4_ROW));
        INT4_ROWS.into_iter().for_each(|m| self.add(int4(m, Method::Arithmetic, targets::INT4)));
        self.add_groups(GROUPED, Method::Arithmetic, Peers::Eager, targets::GROUPED);
        for (op, shape, target) in [
            ("grouped_int4", &[128, 512, 1536, 2048][..], targets::PROJECTIONS),
            ("paged_decode_fp8", &[32, 8, 8192, 128], targets::FP8_CACHE),
            ("quantize_fp8", USUAL, targets::STREAMING),
        ] {
            self.add(Case::new(problem(op, "bf16", shape), Method::Bandwidth, Peers::None, Some(target)));
        }
    }

    /// One for each op, on the first problem that it has above.
    fn add_first_calls(&mut self) {
        let mut problems: Vec<Problem> = Vec::new();
        for Case { problem, .. } in self.0.iter().filter(|case| case.method != Method::HostTime) {
            if problems.iter().all(|known| known.op != problem.op) {
                problems.push(problem.clone());
            }
        }
        for problem in problems {
            self.add(Case::new(problem, Method::FirstCall, Peers::None, Some(targets::FIRST_CALL)));
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_case_counts_in_the_summary() {
        let uncounted: Vec<_> =
            super::all().into_iter().filter(|case| case.targets.is_empty()).map(|case| case.name).collect();
        // An op from the tests' table has no target until it is given one.
        let is_listed =
            |name: &String| super::row_ops::table::all::<f32>().iter().any(|op| name.starts_with(op.name));
        assert!(uncounted.iter().all(is_listed), "{uncounted:?}");
    }
}

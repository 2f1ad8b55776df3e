//! Choosing experts. A warp has a token, and each of its first lanes ends up with one choice.

use warpsmith_blocks::activation::sigmoid;
use warpsmith_blocks::block::{self, over_warp};
use warpsmith_blocks::element::Float;
use warpsmith_blocks::octets::Octets;
use warpsmith_blocks::real::Real;
use warpsmith_simt::warp::{self, WARP_SIZE};
use warpsmith_simt::{Arch, Bounds, thread};

/// The launch bounds.
pub const BOUNDS: Bounds = Bounds::new(Arch::Sm80, 4 * WARP_SIZE, 4);
/// Keeps a sum of sigmoids above 0, as in the models that have them.
const LEAST_TOTAL: f32 = 1e-20;

/// The kernel's arguments. Each operand has a row for each token.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args {
    /// One for each expert.
    pub logits: Octets,
    /// Receives the u32 ids of the choices or, in the backward pass, the logits' gradient.
    pub out: Octets,
    /// Receives their f32 weights, or has the gradient of those. They are no more than a warp's lanes.
    pub weights: Octets,
    /// How many there are.
    pub tokens: usize,
    /// Whether scores are sigmoids, and not a softmax.
    pub is_sigmoid: bool,
    /// Whether a token's weights add up to 1.
    pub renormalizes: bool,
}

/// A number that is greater for a better expert, and never 0. A NaN is the greatest logit.
fn rank(logit: f32, expert: u32) -> u64 {
    let bits = if logit == 0.0 { 0 } else { logit.to_bits() };
    let key = if Real::is_nan(logit) { u32::MAX } else { bits ^ (((bits as i32) >> 31) as u32 | 1 << 31) };
    u64::from(key) << 32 | u64::from(!expert)
}

fn for_own_experts(args: &Args, mut visit: impl FnMut(u32)) {
    let mut expert = warp::lane_id_x();
    while expert < args.logits.width as u32 {
        visit(expert);
        expert += WARP_SIZE;
    }
}

pub(super) fn route<T: Float<Real = f32>, const BACKWARD: bool>(args: &Args) {
    block::make_way();
    let token = thread::block_idx_x() as usize * (BOUNDS.threads / WARP_SIZE) as usize
        + (thread::thread_idx_x() / WARP_SIZE) as usize;
    if token >= args.tokens {
        return;
    }
    let (lane, choices, at) =
        (warp::lane_id_x(), args.weights.width as u32, |column: u32| [0, token, column as usize]);
    let logit = |expert: u32| T::widen([args.logits.at::<T>(at(expert)).load()])[0];
    let (mut last, mut own) = (0, 0);
    for choice in 0..choices {
        let mut best = 0;
        for_own_experts(args, |expert| {
            let rank = rank(logit(expert), expert);
            best = best.max(if choice == 0 || rank < last { rank } else { 0 });
        });
        last = over_warp(best, u64::max);
        own = if lane == choice { !last as u32 } else { own };
    }

    let (has_choice, own_logit, sum) =
        (lane < choices, logit(own), |value: f32| over_warp(value, |a, b| a + b));
    let greatest = warp::shuffle(own_logit, 0);
    let score = if args.is_sigmoid { sigmoid(own_logit) } else { Real::exp(own_logit - greatest) };
    let total = match (args.renormalizes, args.is_sigmoid) {
        (true, _) => sum(if has_choice { score } else { 0.0 }) + LEAST_TOTAL,
        (false, true) => 1.0,
        (false, false) => {
            let mut part = 0.0;
            for_own_experts(args, |expert| part += Real::exp(logit(expert) - greatest));
            sum(part)
        }
    };
    let weight = score / total;
    if !BACKWARD {
        args.out.at(at(lane)).store_if(has_choice, own);
        return args.weights.at(at(lane)).store_if(has_choice, weight);
    }

    let dweight = args.weights.at(at(lane)).load_if(has_choice, 0.0);
    // What every score in the total costs the weights.
    let common =
        sum(if has_choice && (args.renormalizes || !args.is_sigmoid) { dweight * weight } else { 0.0 });
    let slope = if args.is_sigmoid { weight * sigmoid(-own_logit) } else { weight };
    args.out.at(at(own)).store_if(has_choice, T::round([slope * (dweight - common)])[0]);
    for_own_experts(args, |expert| {
        let (logit, is_in_total) = (logit(expert), !args.renormalizes && !args.is_sigmoid);
        let gradient = if is_in_total { -Real::exp(logit - greatest) / total * common } else { 0.0 };
        args.out.at(at(expert)).store_if(rank(logit, expert) < last, T::round([gradient])[0]);
    });
}

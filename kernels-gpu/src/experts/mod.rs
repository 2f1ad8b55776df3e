//! What a mixture of experts needs around its grouped products.

pub mod combine;
pub mod group;
pub mod route;

use warpsmith_blocks::kernels;

kernels! {
    #![list(FAMILIES)]

    /// Each token's experts and their weights or, if the variant says so, the gradient of its logits.
    ROUTE = "route": Family<route::Args, bool> {
        types: [f16, bf16, f32],
        variants: [forward = false, backward = true],
        bounds: route::BOUNDS,
        body: route::route::<T, VARIANT>,
    }

    /// Sorts the choices by expert.
    GROUP = "expert_groups": Family<group::Args, ()> {
        types: [u32],
        variants: [sort = ()],
        bounds: group::BOUNDS,
        body: group::sort,
    }

    /// The weighted sum of each token's rows.
    COMBINE = "combine_experts": Family<combine::Args, ()> {
        types: [f16, bf16, f32],
        variants: [tokens = ()],
        bounds: combine::BOUNDS,
        body: combine::forward::<T>,
    }

    /// Its gradients.
    COMBINE_BACKWARD = "combine_experts_backward": Family<combine::BackwardArgs, ()> {
        types: [f16, bf16, f32],
        variants: [rows = ()],
        bounds: combine::BOUNDS,
        body: combine::backward::<T>,
    }
}

//! Norms that read their input twice: those of groups that nothing on the chip can hold, and of images with their channels
//! last. The tensor is `[N, C, L]`, and each channel's `L` elements are cut into parts. For RMSNorm and LayerNorm, `C` is 1.
//!
//! | launch | forward | backward |
//! |---|---|---|
//! | sums each part | its mean and its spread | `dy * standard` and `dy` |
//! | [`merge`]s the parts of each group | the statistics | the two means that `dx` loses |
//! | goes over the elements | `y` | `dx` |
//!
//! The first and the last are in [`rows`] where a channel's elements are adjacent, and in [`columns`] where the channels are.

pub mod columns;
pub mod merge;
pub mod rows;

use warpsmith_blocks::activation::{Activation, silu_derivative};
use warpsmith_blocks::divisor::Divisor;
use warpsmith_blocks::element::Float;
use warpsmith_blocks::kernel::Listed;
use warpsmith_blocks::real::Real;
use warpsmith_blocks::row::Parameter;
use warpsmith_simt::compact::{Each, from_fn};
use warpsmith_simt::{Global, Plain};

/// This module's kernels.
pub static FAMILIES: &[&dyn Listed] = &[&rows::FAMILIES, &merge::FAMILIES, &columns::FAMILIES];

/// The numbers that a group has room for, once its parts are merged.
pub const MERGED: usize = 3;

/// How the tensor is cut, and what passes from launch to launch, in the type that the kernels compute in.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Split {
    /// Channels in a sample.
    pub channels: Divisor,
    /// Channels in a group.
    pub group_channels: Divisor,
    /// Elements in a channel.
    pub channel_len: Divisor,
    /// Parts of a channel.
    pub parts: Divisor,
    /// Elements in each but the last.
    pub part_len: usize,
    /// The weight and the bias, if they go by channel. If they go by column, the norm has them.
    pub by_channel: [Parameter; 2],
    /// The two sums of each part, as `[N, parts, C]`. Either may be null if nothing is merged.
    pub partials: [Global<u8>; 2],
    /// What the last launch needs of each group.
    pub merged: Global<u8>,
}

/// `y`, or its SiLU in a kernel that is `FUSED` with that.
fn activated<T: Float, const FUSED: bool>(y: T::Real) -> T::Real {
    if FUSED { Activation::Silu.apply([y], size_of::<T>() == 2)[0] } else { y }
}

/// The gradient of the norm's own result, which is worked out again in such a kernel.
fn before_activation<R: Real, const FUSED: bool>(dy: R, standard: R, [weight, bias]: [R; 2]) -> R {
    if FUSED { dy * silu_derivative(standard.fma(weight, bias)) } else { dy }
}

/// The arguments of a launch.
#[repr(C)]
pub struct Args<Pass, Cut> {
    /// Those of the norm's forward or backward pass.
    pub pass: Pass,
    /// The tensor.
    pub split: Split,
    /// What this kernel needs to find its share.
    pub cut: Cut,
}

impl Split {
    fn len_of(&self, part: usize) -> usize {
        self.part_len.min(self.channel_len.get() - part * self.part_len)
    }

    /// The group of a channel. Both count through all samples.
    fn group_of(&self, sample: usize, channel: usize) -> usize {
        self.group_channels.div_rem(sample * self.channels.get() + channel).0
    }

    fn partials_of<R: Plain>(&self, sample: usize, part: usize, channel: usize) -> [Global<R>; 2] {
        let index = (sample * self.parts.get() + part) * self.channels.get() + channel;
        from_fn(|i| self.partials[i].cast().offset(index))
    }

    fn store_partials<R: Plain>(&self, [sample, part, channel]: [usize; 3], sums: [R; 2], wanted: bool) {
        let at = self.partials_of(sample, part, channel);
        (0..2).for_each(|i| at[i].store_if(wanted & !self.partials[i].is_null(), sums[i]));
    }

    fn merged_at<R: Plain, const N: usize>(&self, group: usize) -> [Global<R>; N] {
        from_fn(|i| self.merged.cast().offset(group * MERGED + i))
    }

    /// What was merged for `group`.
    fn merged<R: Plain, const N: usize>(&self, group: usize) -> [R; N] {
        self.merged_at(group).each(Global::load)
    }

    fn weight<T: Float>(&self, channel: usize) -> T::Real {
        self.by_channel[0].get::<T>(channel, true, T::Real::ONE)
    }

    fn affine<T: Float>(&self, channel: usize) -> [T::Real; 2] {
        [self.weight::<T>(channel), self.bias::<T>(channel)]
    }

    fn bias<T: Float>(&self, channel: usize) -> T::Real {
        self.by_channel[1].get::<T>(channel, true, -T::Real::ZERO)
    }
}

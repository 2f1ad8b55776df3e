//! From the sums of the parts to what a whole group needs. A team takes a group, as a row that it streams.

use super::Split;
use crate::norm::{BackwardArgs, ForwardArgs};
use warpsmith_blocks::element::{Element, Float};
use warpsmith_blocks::kernels;
use warpsmith_blocks::real::Real;
use warpsmith_blocks::row::{Budget, Expression, Fragment, Mapping, Residence, Row, Share, ShareOf, Team};
use warpsmith_simt::Global;
use warpsmith_simt::compact::Each;

/// The arguments of these kernels. They end in the strides of `x` along `[N, C, L]`.
pub type Args<Pass> = super::Args<Pass, [usize; 3]>;

/// That of both kernels.
pub const MAPPING: Mapping = Mapping::new(false, Residence::Streamed, Budget::TWO_ROWS);

/// One part of one of a group's channels.
#[derive(Clone, Copy)]
struct Item<R> {
    part: usize,
    channel: usize,
    sums: [R; 2],
}

impl Split {
    /// Parts in a group.
    pub fn items(&self) -> usize {
        self.parts.get() * self.group_channels.get()
    }

    /// The sample of the group that is `row`, and its first channel there.
    fn start_of<S: Share>(&self, row: Row<S>) -> (usize, usize) {
        self.channels.div_rem(row.index() * self.group_channels.get())
    }

    /// `value` of each of the group's items, which stand in its first columns.
    fn by_item<S: Share>(
        &self,
        row: Row<S>,
        value: impl Fn(Item<S::Real>) -> S::Real + Copy,
    ) -> Fragment<S, impl Expression<S>> {
        let (sample, first) = self.start_of(row);
        row.by_pack(move |item, exists| {
            let (part, channel) = self.group_channels.div_rem(if exists { item } else { 0 });
            let sums =
                self.partials_of(sample, part, first + channel).each(|at| at.load_if(exists, S::Real::ZERO));
            value(Item { part, channel: first + channel, sums })
        })
    }

    fn store_merged<S: Share, const N: usize>(&self, row: Row<S>, values: [S::Real; N]) {
        let at: [Global<S::Real>; N] = self.merged_at(row.index());
        (0..N).for_each(|i| at[i].store_if(row.is_leader(), values[i]));
    }
}

fn forward<S: Share>(Args { pass, split, cut: strides }: &Args<ForwardArgs>) {
    let team = Team::<S>::new(&pass.teams);
    let (row, len) = (team.row(), |part| S::Real::of(split.len_of(part) as f64));
    let items = row.until(split.items());
    let mean = items.mean(split.by_item(row, move |Item { part, sums: [mean, _], .. }| len(part) * mean));
    let spread = items.sum(split.by_item(row, move |Item { part, sums: [own, spread], .. }| {
        (len(part) * (own - mean)).fma(own - mean, spread)
    }));

    // Only a group whose sums have failed is read again.
    let (sample, first) = split.start_of(row);
    let x = row.by_pack(move |column, inside| {
        let (channel, place) = split.channel_len.div_rem(column);
        let index = sample * strides[0] + (first + channel) * strides[1] + place * strides[2];
        let at = pass.x.base.cast::<S::Element>().offset(index);
        S::Element::widen([at.load_if(inside, warpsmith_simt::Plain::ZEROED)])[0]
    });
    split.store_merged(row, pass.norm.steps(row, x, [mean, row.per_column(spread)]));
}

fn backward<S: Share>(Args { pass, split, .. }: &Args<BackwardArgs>) {
    let team = Team::<S>::new(&pass.teams);
    let row = team.row();
    let total = |which: usize| {
        let weighted = move |item: Item<S::Real>| item.sums[which] * split.weight::<S::Element>(item.channel);
        row.until(split.items()).sum(split.by_item(row, weighted))
    };
    split.store_merged(row, pass.norm.means(row, [total(0), total(1)]));
}

kernels! {
    #![list(FAMILIES)]

    /// Saves each group's statistics, and leaves the scale, the shift and the factor that standardise it.
    FORWARD = "split_norm_merge": Family<Args<ForwardArgs>, ()> {
        types: [f16, bf16, f32, f64],
        variants: [groups = ()],
        bounds: MAPPING.bounds(),
        body: forward::<ShareOf<T, { T::TYPE.lanes() }, 0, false, false, false>>,
    }

    /// Leaves each group's means of `dy * weight * standard` and of `dy * weight`.
    BACKWARD = "split_norm_backward_merge": Family<Args<BackwardArgs>, ()> {
        types: [f16, bf16, f32, f64],
        variants: [groups = ()],
        bounds: MAPPING.bounds(),
        body: backward::<ShareOf<T, { T::TYPE.lanes() }, 0, false, false, false>>,
    }
}

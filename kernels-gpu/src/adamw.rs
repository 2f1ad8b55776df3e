//! AdamW: one pass over the weights, their gradient and both moments, which can also round the new weights.

use warpsmith_blocks::element::{Element, Float, Type, names};
use warpsmith_blocks::kernels;
use warpsmith_blocks::real::{Real, Scalar, select};
use warpsmith_blocks::walk::{BOUNDS, SLOTS, Share, Walk, Width};
use warpsmith_simt::compact::from_fn;
use warpsmith_simt::{Arch, Bounds, Global, Plain, thread};

// The walk's operands. The last is the gradient among the inputs, and the rounded weights among the outputs.
const WEIGHTS: usize = 0;
const M: usize = 1;
const V: usize = 2;
const GRADIENT: usize = 3;
const ROUNDED: usize = 3;

/// A number that the host gives, or that the device holds.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Setting {
    /// Its value, if `on_device` is null.
    pub given: Scalar,
    /// One element of the type that the kernel computes in.
    pub on_device: Global<u8>,
}

impl Setting {
    fn get<R: Real>(self) -> R {
        self.on_device.cast().load_if(!self.on_device.is_null(), self.given.get())
    }
}

/// The decay of a running mean, in forms that lose nothing where it is near 1.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Beta {
    /// `beta`.
    pub kept: Scalar,
    /// `1 - beta`.
    pub replaced: Scalar,
    /// `-log(beta) / 2`.
    pub half_rate: Scalar,
}

impl Beta {
    fn blend<R: Real>(self, mean: R, sample: R) -> R {
        sample.fma(self.replaced.get(), mean * self.kept.get())
    }

    /// [`blend`](Self::blend) of the sample's square, which alone could overflow.
    fn blend_square<R: Real>(self, mean: R, sample: R) -> R {
        (sample * self.replaced.get()).fma(sample, mean * self.kept.get())
    }

    /// `1 / (1 - beta^step)`. Through tanh, it does not cancel.
    fn correction<R: Real>(self, step: R) -> R {
        (step * self.half_rate.get()).tanh().recip().fma(R::of(0.5), R::of(0.5))
    }
}

/// What is the same for all elements.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Settings {
    /// The learning rate.
    pub rate: Setting,
    /// Which update this is, from 1.
    pub step: Setting,
    /// The decays of both moments.
    pub betas: [Beta; 2],
    /// Added to the root of the second moment.
    pub eps: Scalar,
    /// The weight decay.
    pub decay: Scalar,
    /// What gradients are multiplied by.
    pub gradient_scale: Scalar,
    /// The gradients' norm before that. One that is not finite leaves the weights and the moments as they are.
    pub norm: Setting,
    /// The norm that they are clipped to, which may be infinite.
    pub max_norm: Scalar,
}

/// The arguments of [`ADAMW`].
#[repr(C)]
pub struct Args {
    /// The operands.
    pub walk: Walk<4, 4>,
    /// The settings.
    pub settings: Settings,
    /// The type of the rounded weights, if they are there.
    pub rounded: Type,
}

impl Settings {
    /// The function from a weight, its moments and its gradient to the new weight and moments.
    fn update<R: Real>(self) -> impl Fn([R; 4]) -> [R; 3] {
        /// What PyTorch adds to a norm before it divides by it.
        const NORM_EPS: f64 = 1e-6;
        let (rate, step, norm) = (self.rate.get::<R>(), self.step.get::<R>(), self.norm.get::<R>());
        let (scale, step) = (self.gradient_scale.get::<R>(), select(step >= R::ONE, step, R::ONE));
        let (norm, max_norm) = (norm.fma(scale, R::of(NORM_EPS)), self.max_norm.get::<R>());
        let is_applied = norm.abs() < R::INFINITY;
        // Halved twice, the largest norm still has a normal reciprocal.
        let quarter = R::of(0.25);
        let scale = scale * (max_norm * quarter * (norm * quarter).recip()).min(R::ONE);
        let [first, second] = self.betas;
        let (stride, spread) = (rate * first.correction(step), second.correction(step).sqrt());
        let decay = rate * self.decay.get();
        move |[weight, m, v, gradient]| {
            let gradient = gradient * scale;
            let (new_m, new_v) = (first.blend(m, gradient), second.blend_square(v, gradient));
            let direction = new_m * new_v.sqrt().fma(spread, self.eps.get()).recip();
            let new_weight = direction.fma(-stride, weight.fma(-decay, weight));
            [
                select(is_applied, new_weight, weight),
                select(is_applied, new_m, m),
                select(is_applied, new_v, v),
            ]
        }
    }
}

/// The most tensors in a launch, whose arguments may have 32 KiB.
pub const MOST_TENSORS: usize = 512;
/// Those of a block of [`MANY`].
pub const THREADS: u32 = 64;

/// Operands with the same order of elements, and no gaps.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Flat {
    /// The weights, both moments and the gradient.
    pub inputs: [Global<u8>; 4],
    /// Null if they are not wanted.
    pub rounded: Global<u8>,
    /// The elements of each.
    pub len: usize,
    /// The type of `rounded`.
    pub narrow: Type,
    /// Whether all are aligned for packs.
    pub is_packed: bool,
}

/// The tensors of a launch.
#[repr(C)]
pub struct Table {
    /// Each one's first block. After the last tensor, they are `u32::MAX`.
    pub starts: [u32; MOST_TENSORS],
    /// Their operands.
    pub tensors: [Flat; MOST_TENSORS],
}

/// The arguments of [`MANY`].
#[repr(C)]
pub struct ManyArgs {
    /// The operands.
    pub table: Table,
    /// The settings.
    pub settings: Settings,
}

fn one<G: Float, const N: usize>(args: &Args) {
    adamw::<G, N>(&args.walk.share(), &args.settings, args.rounded);
}

fn many<G: Float, const N: usize>(ManyArgs { table, settings }: &ManyArgs) {
    // SAFETY: the table comes first.
    let (table, block) = (unsafe { thread::in_arguments(table) }, thread::block_idx_x());
    let last_started = |found: usize, bit: u32| {
        let next = (found | 1 << bit) % MOST_TENSORS;
        if table.starts[next] <= block { next } else { found }
    };
    let index = (0..MOST_TENSORS.ilog2()).rev().fold(0, last_started) % MOST_TENSORS;
    let Flat { inputs: inputs @ [weights, m, v, _], rounded, len, narrow, is_packed } = table.tensors[index];
    let (outputs, round) = ([weights, m, v, rounded], SLOTS * THREADS as usize);
    let first = (block - table.starts[index]) as usize * N * round;
    if is_packed && (first + N * round <= len || len.is_multiple_of(N)) {
        return adamw::<G, N>(&Share::of_flat(inputs, outputs, len, first, THREADS), settings, narrow);
    }
    for part in (0..thread::opaque(N as u32)).map(|part| first + part as usize * round) {
        adamw::<G, 1>(&Share::of_flat(inputs, outputs, len, part, THREADS), settings, narrow);
    }
}

fn adamw<G: Float, const N: usize>(share: &Share<N, 4, 4>, settings: &Settings, rounded: Type) {
    let state = [WEIGHTS, M, V].map(|input| share.load::<G::Real>(input));
    let gradients = share.load::<G>(GRADIENT);
    let update = settings.update();
    share.for_each(|slot| {
        let gradient = G::widen(gradients[slot]);
        let new: [_; N] =
            from_fn(|i| update([state[WEIGHTS][slot][i], state[M][slot][i], state[V][slot][i], gradient[i]]));
        let [weights, m, v]: [[G::Real; N]; 3] = from_fn(|output| from_fn(|i| new[i][output]));
        share.store_bits(WEIGHTS, slot, weights);
        share.store_bits(M, slot, m);
        share.store_bits(V, slot, v);
        match (G::Real::TYPE, rounded) {
            (Type::F32, Type::F16) => share.store_bits(ROUNDED, slot, names::f16::round(weights.cast())),
            (Type::F32, _) => share.store_bits(ROUNDED, slot, names::bf16::round(weights.cast())),
            _ => {}
        }
    });
}

kernels! {
    #![list(FAMILIES)]

    /// One update, from a gradient of the kernel's type.
    ADAMW = "adamw": Family<Args, Width> {
        types: [f16, bf16, f32, f64],
        variants: [packed = Width::Packed, single = Width::Single],
        bounds: BOUNDS,
        body: one::<T, { VARIANT.lanes(T::TYPE.real()) }>,
    }

    /// The same for many tensors. A block has [`SLOTS`] packs for each thread.
    MANY = "adamw_many": Family<ManyArgs, ()> {
        types: [f16, bf16, f32, f64],
        variants: [flat = ()],
        bounds: Bounds::new(Arch::Sm80, THREADS, 1),
        body: many::<T, { T::TYPE.real().lanes() }>,
    }
}

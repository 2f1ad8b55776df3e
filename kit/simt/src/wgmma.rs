//! Hopper's asynchronous tensor-core products, which the four warps of a warpgroup issue together.

#[cfg(not(target_arch = "nvptx64"))]
use crate::cpu::{self, wgmma::Left};
use crate::mma::Factor;
use crate::{Plain, Shared};
#[cfg(target_arch = "nvptx64")]
use {crate::mma::Format, core::arch::asm};

/// Threads in a warpgroup. The first one's index is a multiple of this.
pub const WARPGROUP_SIZE: u32 = 128;

/// Where a factor lies in shared memory: in rows of 128 bytes with the 128-byte swizzle, one after another.
#[derive(Clone, Copy, Debug)]
pub struct Descriptor(u64);

impl Descriptor {
    /// The factor at `start`, which is aligned to 1024 bytes.
    ///
    /// A transposed factor has a row for each k, and goes on `panel_bytes` later where its rows end.
    pub fn new<T: Plain>(start: Shared<T>, panel_bytes: u32) -> Self {
        const EIGHT_ROWS: u32 = 1024;
        const SWIZZLE_128: u64 = 1 << 62;
        let field = |bytes: u32| u64::from((bytes & 0x3ffff) >> 4);
        Self(field(start.address()) | field(panel_bytes) << 16 | field(EIGHT_ROWS) << 32 | SWIZZLE_128)
    }

    /// The factor that starts `bytes` later, before the swizzle: along the first row, or a multiple of 8 rows on.
    pub fn offset(self, bytes: u32) -> Self {
        // Adding to the low word alone spares a carry.
        Self(self.0 >> 32 << 32 | u64::from(self.0 as u32 + (bytes >> 4)))
    }
}

/// Starts `sums = A B^T`, or `sums += A B^T` to `accumulate`. Both factors are 32 bytes deep; `A` has 64 rows,
/// and `B` 64, 128, 192 or 256, twice as many as there are sums. Only 16-bit factors can be transposed. Sums of FP8
/// keep about 14 bits, on the executor too.
///
/// Warp `w` has rows `16 w` to `16 w + 15`, as 16 x 8 [matrices](crate::mma) from left to right. Nothing but
/// further products may touch `sums` until [`finish`].
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn multiply<T: Factor, const A_TRANSPOSED: bool, const B_TRANSPOSED: bool>(
    sums: &mut [f32],
    a: Descriptor,
    b: Descriptor,
    accumulate: bool,
) {
    forms! {
        ptx: {
            macro_rules! issue {
                ($shape:literal, $types:literal, $transposes:literal, $($i:literal)*) => {
                    asm!(
                        "{{ .reg .pred p; setp.ne.u32 p, {accumulate}, 0;",
                        concat!("wgmma.mma_async.sync.aligned", $shape, $types),
                        concat!("{{{0}", $(", {", $i, "}",)* "}}, {a}, {b}, p, 1, 1", $transposes),
                        "}}",
                        inout(reg32) sums[0], $(inout(reg32) sums[$i],)*
                        a = in(reg64) a.0, b = in(reg64) b.0, accumulate = in(reg32) u32::from(accumulate),
                        ta = const A_TRANSPOSED as u32, tb = const B_TRANSPOSED as u32, options(nostack),
                    )
                };
            }
            macro_rules! wgmma {
                ($shape:literal $($i:literal)*) => {
                    match T::FORMAT {
                        Format::F16 => issue!($shape, "k16.f32.f16.f16", ", {ta}, {tb};", $($i)*),
                        Format::Bf16 => issue!($shape, "k16.f32.bf16.bf16", ", {ta}, {tb};", $($i)*),
                        Format::Tf32 => issue!($shape, "k8.f32.tf32.tf32", "; // {ta} {tb}", $($i)*),
                        Format::E4m3 => issue!($shape, "k32.f32.e4m3.e4m3", "; // {ta} {tb}", $($i)*),
                    }
                };
            }
            match sums.len() {
                32 => wgmma!(".m64n64"
                    1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31),
                64 => wgmma!(".m64n128"
                    1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31 32
                    33 34 35 36 37 38 39 40 41 42 43 44 45 46 47 48 49 50 51 52 53 54 55 56 57 58 59 60 61
                    62 63),
                96 => wgmma!(".m64n192"
                    1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31 32
                    33 34 35 36 37 38 39 40 41 42 43 44 45 46 47 48 49 50 51 52 53 54 55 56 57 58 59 60 61
                    62 63 64 65 66 67 68 69 70 71 72 73 74 75 76 77 78 79 80 81 82 83 84 85 86 87 88 89 90
                    91 92 93 94 95),
                128 => wgmma!(".m64n256"
                    1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31 32
                    33 34 35 36 37 38 39 40 41 42 43 44 45 46 47 48 49 50 51 52 53 54 55 56 57 58 59 60 61
                    62 63 64 65 66 67 68 69 70 71 72 73 74 75 76 77 78 79 80 81 82 83 84 85 86 87 88 89 90
                    91 92 93 94 95 96 97 98 99 100 101 102 103 104 105 106 107 108 109 110 111 112 113 114
                    115 116 117 118 119 120 121 122 123 124 125 126 127),
                _ => panic!("a product is 64, 128, 192 or 256 columns wide"),
            }
        },
        cpu: cpu::wgmma::multiply(T::FORMAT, sums, Left::Shared(a.0, A_TRANSPOSED), (b.0, B_TRANSPOSED), accumulate),
    }
}

/// As [`multiply`], for 16-bit factors and 32, 48, 64, 80, 96, 128, 160, 192 or 256 columns, with the warp's rows of `A` in
/// registers as [`mma::multiply`](crate::mma::multiply) takes them. The product reads those until it is waited for.
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn multiply_held<T: Factor, const B_TRANSPOSED: bool>(
    sums: &mut [f32],
    a: [u32; 4],
    b: Descriptor,
    accumulate: bool,
) {
    const { assert!(size_of::<T>() == 2) };
    forms! {
        ptx: {
            macro_rules! issue {
                ($shape:literal, $type:literal, $($i:literal)*) => {
                    asm!(
                        "{{ .reg .pred p; setp.ne.u32 p, {accumulate}, 0;",
                        concat!("wgmma.mma_async.sync.aligned", $shape, "k16.f32", $type, $type),
                        concat!("{{{0}", $(", {", $i, "}",)* "}}, {{{a0}, {a1}, {a2}, {a3}}}, {b}, p, 1, 1, {tb};"),
                        "}}",
                        inout(reg32) sums[0], $(inout(reg32) sums[$i],)*
                        a0 = in(reg32) a[0], a1 = in(reg32) a[1], a2 = in(reg32) a[2], a3 = in(reg32) a[3],
                        b = in(reg64) b.0, accumulate = in(reg32) u32::from(accumulate),
                        tb = const B_TRANSPOSED as u32, options(nostack),
                    )
                };
            }
            macro_rules! wgmma {
                ($shape:literal $($i:literal)*) => {
                    match T::FORMAT {
                        Format::F16 => issue!($shape, ".f16", $($i)*),
                        _ => issue!($shape, ".bf16", $($i)*),
                    }
                };
            }
            match sums.len() {
                16 => wgmma!(".m64n32"
                    1 2 3 4 5 6 7 8 9 10 11 12 13 14 15),
                24 => wgmma!(".m64n48"
                    1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23),
                32 => wgmma!(".m64n64"
                    1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31),
                40 => wgmma!(".m64n80"
                    1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31 32
                    33 34 35 36 37 38 39),
                48 => wgmma!(".m64n96"
                    1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31 32
                    33 34 35 36 37 38 39 40 41 42 43 44 45 46 47),
                64 => wgmma!(".m64n128"
                    1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31 32
                    33 34 35 36 37 38 39 40 41 42 43 44 45 46 47 48 49 50 51 52 53 54 55 56 57 58 59 60 61
                    62 63),
                80 => wgmma!(".m64n160"
                    1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31 32
                    33 34 35 36 37 38 39 40 41 42 43 44 45 46 47 48 49 50 51 52 53 54 55 56 57 58 59 60 61
                    62 63 64 65 66 67 68 69 70 71 72 73 74 75 76 77 78 79),
                96 => wgmma!(".m64n192"
                    1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31 32
                    33 34 35 36 37 38 39 40 41 42 43 44 45 46 47 48 49 50 51 52 53 54 55 56 57 58 59 60 61
                    62 63 64 65 66 67 68 69 70 71 72 73 74 75 76 77 78 79 80 81 82 83 84 85 86 87 88 89 90
                    91 92 93 94 95),
                128 => wgmma!(".m64n256"
                    1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31 32
                    33 34 35 36 37 38 39 40 41 42 43 44 45 46 47 48 49 50 51 52 53 54 55 56 57 58 59 60 61
                    62 63 64 65 66 67 68 69 70 71 72 73 74 75 76 77 78 79 80 81 82 83 84 85 86 87 88 89 90
                    91 92 93 94 95 96 97 98 99 100 101 102 103 104 105 106 107 108 109 110 111 112 113 114
                    115 116 117 118 119 120 121 122 123 124 125 126 127),
                _ => panic!("a product of registers is 32, 48, 64, 80, 96, 128, 160, 192 or 256 columns wide"),
            }
        },
        cpu: cpu::wgmma::multiply(T::FORMAT, sums, Left::Held(a), (b.0, B_TRANSPOSED), accumulate),
    }
}

/// Opens a group of products, which come after all earlier accesses to their sums.
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn begin() {
    forms!(ptx: asm!("wgmma.fence.sync.aligned;", options(nostack)), cpu: cpu::wgmma::fence())
}

/// Closes the group.
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn commit() {
    forms!(ptx: asm!("wgmma.commit_group.sync.aligned;", options(nostack)), cpu: cpu::wgmma::commit())
}

/// Waits for all of this warp's groups but the newest `PENDING`, whose shared memory is then free.
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn wait<const PENDING: u32>() {
    forms! {
        ptx: asm!("wgmma.wait_group.sync.aligned {};", const PENDING, options(nostack)),
        cpu: cpu::wgmma::wait(PENDING),
    }
}

/// Waits for all of this warp's groups, and hands back their `sums`.
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn finish(sums: &mut [f32]) {
    wait::<0>();
    pin(sums);
}

/// Keeps the work that makes these 32-bit `values` above this point, and their uses below it.
///
/// LLVM takes a product to be done when it is issued, and would move such work across [`begin`] and [`wait`].
pub fn pin<T: Plain>(values: &mut [T]) {
    forms! {
        ptx: for value in values {
            let mut bits: f32 = value.cast();
            asm!("// {}", inout(reg32) bits, options(nostack));
            *value = bits.cast();
        },
        cpu: _ = values,
    }
}

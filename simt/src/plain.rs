//! Values that move as plain bits, and the accesses that move them.

use core::marker::PhantomData;

/// A type that may be loaded, stored and shuffled as bits.
///
/// # Safety
///
/// It has no padding, and every bit pattern is a value.
pub unsafe trait Plain: Copy + 'static {
    /// The value whose bits are all 0.
    // SAFETY: every bit pattern is a value.
    const ZEROED: Self = unsafe { core::mem::zeroed() };

    /// The same bits as another type of the same size.
    fn cast<U: Plain>(self) -> U {
        assert!(size_of::<U>() == size_of::<Self>());
        // SAFETY: the sizes are equal, and both types are plain bits.
        unsafe { core::mem::transmute_copy(&self) }
    }
}

macro_rules! plain {
    ($($type:ty),*) => {$(
        // SAFETY: a number has no padding and no invalid bits.
        unsafe impl Plain for $type {}
    )*};
}
plain!(u8, u16, u32, u64, usize, i32, i64, f32, f64, crate::float::F16, crate::float::Bf16);

// SAFETY: an array adds no padding to its elements.
unsafe impl<T: Plain, const N: usize> Plain for [T; N] {}

/// A value of at most 16 bytes, in the 32-bit registers that instructions take.
pub(crate) struct Words<T> {
    pub bits: [u32; 4],
    value: PhantomData<T>,
}

impl<T: Plain> Words<T> {
    pub fn new(bits: [u32; 4]) -> Self {
        assert!(size_of::<T>() <= 16);
        Self { bits, value: PhantomData }
    }

    pub fn of(value: T) -> Self {
        let mut words = Self::new([0; 4]);
        // SAFETY: `new` checked that the value fits.
        unsafe { words.bits.as_mut_ptr().cast::<T>().write_unaligned(value) };
        words
    }

    pub fn value(self) -> T {
        // SAFETY: the value fits, and any bits are a `T`.
        unsafe { self.bits.as_ptr().cast::<T>().read_unaligned() }
    }

    /// Applies `f` to the words that the value occupies.
    #[cfg(target_arch = "nvptx64")]
    pub fn map(self, f: impl Fn(u32) -> u32) -> Self {
        Self::new(core::array::from_fn(|i| if 4 * i < size_of::<T>() { f(self.bits[i]) } else { 0 }))
    }
}

/// One load instruction, as wide as `$type`.
#[cfg(target_arch = "nvptx64")]
macro_rules! ld {
    ($op:literal, $type:ty, $class:ident $address:expr) => {{
        use core::arch::asm;
        let (at, mut w) = ($address, [0u32; 4]);
        match size_of::<$type>() {
            1 => asm!(concat!($op, ".u8 {}, [{}];"), out(reg32) w[0], in($class) at, options(nostack)),
            2 => asm!(concat!($op, ".u16 {}, [{}];"), out(reg32) w[0], in($class) at, options(nostack)),
            4 => asm!(concat!($op, ".b32 {}, [{}];"), out(reg32) w[0], in($class) at, options(nostack)),
            8 => asm!(
                concat!($op, ".v2.b32 {{{}, {}}}, [{}];"),
                out(reg32) w[0], out(reg32) w[1], in($class) at, options(nostack),
            ),
            16 => asm!(
                concat!($op, ".v4.b32 {{{}, {}, {}, {}}}, [{}];"),
                out(reg32) w[0], out(reg32) w[1], out(reg32) w[2], out(reg32) w[3], in($class) at,
                options(nostack),
            ),
            _ => panic!("an access is 1, 2, 4, 8 or 16 bytes wide"),
        }
        $crate::plain::Words::<$type>::new(w).value()
    }};
}

/// One store instruction, as wide as `$type`.
#[cfg(target_arch = "nvptx64")]
macro_rules! st {
    ($op:literal, $type:ty, $class:ident $address:expr, $value:expr) => {{
        use core::arch::asm;
        let (at, w) = ($address, $crate::plain::Words::<$type>::of($value).bits);
        match size_of::<$type>() {
            1 => asm!(concat!($op, ".u8 [{}], {};"), in($class) at, in(reg32) w[0], options(nostack)),
            2 => asm!(concat!($op, ".u16 [{}], {};"), in($class) at, in(reg32) w[0], options(nostack)),
            4 => asm!(concat!($op, ".b32 [{}], {};"), in($class) at, in(reg32) w[0], options(nostack)),
            8 => asm!(
                concat!($op, ".v2.b32 [{}], {{{}, {}}};"),
                in($class) at, in(reg32) w[0], in(reg32) w[1], options(nostack),
            ),
            16 => asm!(
                concat!($op, ".v4.b32 [{}], {{{}, {}, {}, {}}};"),
                in($class) at, in(reg32) w[0], in(reg32) w[1], in(reg32) w[2], in(reg32) w[3],
                options(nostack),
            ),
            _ => panic!("an access is 1, 2, 4, 8 or 16 bytes wide"),
        }
    }};
}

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
plain!(crate::float8::E4m3, crate::float8::E5m2);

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

/// One load instruction, as wide as `$type`. With `if`, it is predicated, and otherwise gives `$otherwise`.
#[cfg(target_arch = "nvptx64")]
macro_rules! ld {
    ($op:literal, $type:ty, $class:ident $address:expr) => {
        ld!(@ "", $op, $type, $class $address, out, [0; 4],)
    };
    ($op:literal, $type:ty, $class:ident $address:expr, if $condition:expr, else $otherwise:expr) => {
        ld!(@ predicate!(), $op, $type, $class $address, inout, $crate::plain::Words::<$type>::of($otherwise).bits,
            condition = in(reg32) u32::from($condition),)
    };
    (@ $guard:expr, $op:literal, $type:ty, $class:ident $address:expr, $out:ident, $words:expr, $($more:tt)*) => {{
        let (at, mut w): (_, [u32; 4]) = ($address, $words);
        macro_rules! load {
            ($form:literal, $operands:tt) => { access!($guard, $op, $form, $operands, at = in($class) at, $($more)*) };
        }
        match size_of::<$type>() {
            1 => load!(".u8 {}, [{at}];", ($out(reg32) w[0])),
            2 => load!(".u16 {}, [{at}];", ($out(reg32) w[0])),
            4 => load!(".b32 {}, [{at}];", ($out(reg32) w[0])),
            8 => load!(".v2.b32 {{{}, {}}}, [{at}];", ($out(reg32) w[0], $out(reg32) w[1])),
            16 => load!(
                ".v4.b32 {{{}, {}, {}, {}}}, [{at}];",
                ($out(reg32) w[0], $out(reg32) w[1], $out(reg32) w[2], $out(reg32) w[3])
            ),
            _ => panic!("an access is 1, 2, 4, 8 or 16 bytes wide"),
        }
        $crate::plain::Words::<$type>::new(w).value()
    }};
}

/// One store instruction, as wide as `$type`. With `if`, it is predicated.
#[cfg(target_arch = "nvptx64")]
macro_rules! st {
    ($op:literal, $type:ty, $class:ident $address:expr, $value:expr) => {
        st!(@ "", $op, $type, $class $address, $value,)
    };
    ($op:literal, $type:ty, $class:ident $address:expr, $value:expr, if $condition:expr) => {
        st!(@ predicate!(), $op, $type, $class $address, $value, condition = in(reg32) u32::from($condition),)
    };
    (@ $guard:expr, $op:literal, $type:ty, $class:ident $address:expr, $value:expr, $($more:tt)*) => {{
        let (at, w) = ($address, $crate::plain::Words::<$type>::of($value).bits);
        macro_rules! store {
            ($form:literal, $operands:tt) => { access!($guard, $op, $form, $operands, at = in($class) at, $($more)*) };
        }
        match size_of::<$type>() {
            1 => store!(".u8 [{at}], {};", (in(reg32) w[0])),
            2 => store!(".u16 [{at}], {};", (in(reg16) w[0] as u16)),
            4 => store!(".b32 [{at}], {};", (in(reg32) w[0])),
            8 => store!(".v2.b32 [{at}], {{{}, {}}};", (in(reg32) w[0], in(reg32) w[1])),
            16 => store!(
                ".v4.b32 [{at}], {{{}, {}, {}, {}}};",
                (in(reg32) w[0], in(reg32) w[1], in(reg32) w[2], in(reg32) w[3])
            ),
            _ => panic!("an access is 1, 2, 4, 8 or 16 bytes wide"),
        }
    }};
}

/// Makes the next instruction depend on the operand `condition`.
#[cfg(target_arch = "nvptx64")]
macro_rules! predicate {
    () => {
        ".reg .pred p; setp.ne.u32 p, {condition}, 0; @p "
    };
}

#[cfg(target_arch = "nvptx64")]
macro_rules! access {
    ($guard:expr, $op:literal, $form:literal, ($($registers:tt)*), $($named:tt)*) => {
        core::arch::asm!(concat!("{{ ", $guard, $op, $form, " }}"), $($registers)*, $($named)* options(nostack))
    };
}

//! Forms that leave a GPU's code as it is, and make the CPU executor's quicker to compile.
//!
//! A kernel has dozens of entries, and each instantiates all that is generic over its closures. On a GPU that is the
//! point. For the CPU it is most of a build's time, and buys little: an access's checks cost more than a call.

/// `f`. On the CPU it goes through a pointer, so a function that takes it is compiled once for all such closures.
#[inline(always)]
pub fn outlined<A: 'static, R: 'static, F: Fn(A) -> R>(f: &F) -> impl Fn(A) -> R + Copy {
    forms! {
        ptx: f,
        // SAFETY: the address is that of `f`, which the result borrows.
        cpu: joined(&raw const *f as *mut (), |f, argument| unsafe { (*f.cast::<F>())(argument) }),
    }
}

/// [`outlined`], for a closure that changes what it captures.
#[inline(always)]
pub fn outlined_mut<A: 'static, R: 'static, F: FnMut(A) -> R>(f: &mut F) -> impl FnMut(A) -> R {
    forms! {
        ptx: f,
        // SAFETY: the address is that of `f`, which the result borrows. To its caller the result is neither `Fn` nor `Copy`.
        cpu: joined(&raw mut *f as *mut (), |f, argument| unsafe { (*f.cast::<F>())(argument) }),
    }
}

/// As a `dyn Fn`, whose table would have a second copy of each closure for `call_once`.
#[cfg(not(target_arch = "nvptx64"))]
fn joined<A, R>(captured: *mut (), code: fn(*mut (), A) -> R) -> impl Fn(A) -> R + Copy {
    move |argument| code(captured, argument)
}

/// `(0..count).for_each(visit)`. The CPU compiles its loop once.
#[inline(always)]
pub fn repeat(count: usize, mut visit: impl FnMut(usize)) {
    (0..count).for_each(outlined_mut(&mut visit));
}

/// For arrays.
pub trait Each<T, const N: usize> {
    /// As `map`, without its seven layers on the CPU.
    fn each<U>(self, f: impl FnMut(T) -> U) -> [U; N];
}

impl<T: Copy, const N: usize> Each<T, N> for [T; N] {
    #[inline(always)]
    fn each<U>(self, f: impl FnMut(T) -> U) -> [U; N] {
        forms! {
            ptx: self.map(f),
            cpu: {
                let mut f = f;
                from_fn(|index| f(self[index]))
            },
        }
    }
}

#[cfg(target_arch = "nvptx64")]
pub use core::array::from_fn;

/// As [`core::array::from_fn`], without its four layers of guards. A panic leaks the elements so far.
#[cfg(not(target_arch = "nvptx64"))]
#[inline(always)]
pub fn from_fn<T, const N: usize, F: FnMut(usize) -> T>(mut element: F) -> [T; N] {
    let (mut array, mut index) = (core::mem::MaybeUninit::<[T; N]>::uninit(), 0);
    while index < N {
        // SAFETY: the index is inside the array.
        unsafe { array.as_mut_ptr().cast::<T>().add(index).write(element(index)) };
        index += 1;
    }
    // SAFETY: every element was written.
    unsafe { array.assume_init() }
}

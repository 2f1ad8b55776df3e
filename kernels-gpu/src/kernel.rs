//! Declaring kernels. One declaration gives the entries, their names, bounds and argument type.

use crate::element::Type;
use core::marker::PhantomData;
use warpsmith_simt::Entry;

/// An entry that takes an `Args`.
pub struct Kernel<Args> {
    /// The compiled kernel.
    pub entry: &'static Entry,
    /// The element type that it was compiled for.
    pub element: Type,
    args: PhantomData<fn(&Args)>,
}

/// One kernel body, compiled for several element types and variants.
pub struct Family<Args, Variant: 'static = ()> {
    entries: &'static [(Type, &'static [(Variant, Entry)])],
    args: PhantomData<fn(&Args)>,
}

impl<Args, Variant: PartialEq> Family<Args, Variant> {
    /// For [`kernels!`](crate::kernels) alone.
    ///
    /// # Safety
    ///
    /// Every entry takes an `Args`.
    pub const unsafe fn new(entries: &'static [(Type, &'static [(Variant, Entry)])]) -> Self {
        Self { entries, args: PhantomData }
    }

    /// The variants that every element type has.
    pub fn variants(&self) -> impl Iterator<Item = &'static Variant> + use<Args, Variant> {
        self.entries[0].1.iter().map(|(variant, _)| variant)
    }

    /// The kernel for an element type and a variant.
    ///
    /// # Panics
    ///
    /// If the family does not declare them.
    pub fn get(&self, element: Type, variant: Variant) -> Kernel<Args> {
        let (_, variants) = self.entries.iter().find(|(t, _)| *t == element).expect("an undeclared type");
        let (_, entry) = variants.iter().find(|(v, _)| *v == variant).expect("an undeclared variant");
        Kernel { entry, element, args: PhantomData }
    }
}

/// A family with its types erased, for listing.
pub trait Listed: Sync {
    /// Its entries in order, and `None` after the last.
    fn entry(&self, index: usize) -> Option<&'static Entry>;
}

impl<Args, Variant: Sync> Listed for Family<Args, Variant> {
    fn entry(&self, index: usize) -> Option<&'static Entry> {
        self.entries.iter().flat_map(|(_, variants)| *variants).map(|(_, entry)| entry).nth(index)
    }
}

/// Declares a module's kernel families, and `FAMILIES`, their list.
///
/// A family has an entry called `NAME_type_variant` for each type and variant. Its `bounds` and `body` see
/// the element type as `T` and the variant as the constant `VARIANT`.
///
/// ```
/// # use warpsmith_kernels::kernels;
/// # use warpsmith_simt::{Arch, Bounds};
/// # #[repr(C)] pub struct Args { len: usize }
/// # fn scale<T, const UNROLL: u32>(_: &Args) {}
/// kernels! {
///     /// Declares `scale_f32_short`, `scale_f32_long`, `scale_f64_short` and `scale_f64_long`.
///     SCALE = "scale": Family<Args, u32> {
///         types: [f32, f64],
///         variants: [short = 1, long = 4],
///         bounds: Bounds::new(Arch::Sm80, 256, 1),
///         body: scale::<T, VARIANT>,
///     }
/// }
/// # assert_eq!(SCALE.get(warpsmith_kernels::element::Type::F64, 4).entry.name, "scale_f64_long");
/// ```
#[macro_export]
macro_rules! kernels {
    ($(
        $(#[$doc:meta])*
        $family:ident = $name:tt: Family<$args:ty, $variant:ty> {
            types: $types:tt,
            variants: $variants:tt,
            bounds: $bounds:expr,
            body: $body:expr $(,)?
        }
    )*) => {
        $(
            $(#[$doc])*
            pub static $family: $crate::kernel::Family<$args, $variant> = {
                static ENTRIES: &[($crate::element::Type, &[($variant, warpsmith_simt::Entry)])] =
                    $crate::kernels!(@types $types, $variants, $name, $args, $variant, $bounds, $body);
                // SAFETY: the entries were declared with this argument type.
                unsafe { $crate::kernel::Family::new(ENTRIES) }
            };
        )*

        /// This module's kernel families.
        pub static FAMILIES: &[&dyn $crate::kernel::Listed] = &[$(&$family),*];
    };
    (@types [$($type:ident),*], $variants:tt, $name:expr, $args:ty, $variant:ty, $bounds:expr, $body:expr) => {
        &[$({
            type T = $crate::element::names::$type;
            const VARIANTS: &[($variant, warpsmith_simt::Entry)] =
                $crate::kernels!(@variants $variants, $type, $name, $args, $variant, $bounds, $body);
            (<T as $crate::element::Element>::TYPE, VARIANTS)
        }),*]
    };
    (@variants [$($label:ident = $value:expr),* $(,)?], $type:ident, $name:expr, $args:ty, $variant:ty,
        $bounds:expr, $body:expr) => {
        &[$({
            const VARIANT: $variant = $value;
            // Compiling every kernel again for this crate's unit tests would take minutes.
            const BODY: fn(&$args) = match cfg!(test) {
                true => |_| unreachable!("unit tests have no kernels: launch them from the host crate's tests"),
                false => $body,
            };
            let entry = warpsmith_simt::entry!(
                concat!($name, "_", stringify!($type), "_", stringify!($label)), $args, $bounds, BODY
            );
            (VARIANT, entry)
        }),*]
    };
}

#[cfg(test)]
mod tests {
    use crate::element::Float;
    use core::sync::atomic::{AtomicU32, Ordering};
    use warpsmith_simt::{Arch, Bounds, Capabilities, Entry, Geometry, cpu, entry, thread};

    #[test]
    #[expect(clippy::dbg_macro)]
    fn a_generic_kernel_can_use_dbg() {
        fn printing<T: Float>(sum: &AtomicU32) {
            let (index, ..) = dbg!(thread::thread_idx_x(), T::ZEROED, T::widen([T::ZEROED]));
            sum.fetch_add(index, Ordering::Relaxed);
        }
        const BOUNDS: Bounds = Bounds::new(Arch::Sm80, 32, 1);
        static PRINTING: Entry = entry!("printing", AtomicU32, BOUNDS, printing::<f32>);

        let geometry = Geometry { blocks: 1, threads: 32, cluster: 1, shared_bytes: 0 };
        let sum = AtomicU32::new(0);
        // SAFETY: the entry takes this type, and touches no global memory.
        unsafe { cpu::launch(&PRINTING, geometry, Capabilities::PORTABLE, (&raw const sum).cast(), &[]) }
            .unwrap();
        assert_eq!(sum.into_inner(), (0..32).sum());
    }
}

//! Hopper's tensor memory accelerator, which copies tiles between device memory and shared memory.

/// A tensor of four axes, and the tile that one copy moves.
///
/// In shared memory a tile has the 128-byte swizzle. Outside the tensor a load reads zeros, and a store
/// writes nothing.
#[derive(Clone, Copy, Debug)]
pub struct TensorLayout {
    /// The first element.
    pub address: u64,
    /// Bytes in an element: 2, 4 or 8.
    pub element_bytes: u32,
    /// Elements along each axis, innermost first.
    pub sizes: [u64; 4],
    /// Bytes between neighbours along the three outer axes.
    pub strides: [u64; 3],
    /// The tile's elements along the two inner axes.
    pub tile: [u32; 2],
}

/// A [`TensorLayout`], encoded for the hardware. It comes first in a kernel's arguments.
#[derive(Clone, Copy, Debug)]
#[repr(C, align(16))]
pub struct TensorMap(pub [u64; 16]);

impl TensorMap {
    /// The encoding that the CPU executor reads.
    ///
    /// # Panics
    ///
    /// If `cuTensorMapEncodeTiled` would refuse the layout.
    #[cfg(not(target_arch = "nvptx64"))]
    pub fn modelled(layout: &TensorLayout) -> Self {
        let &TensorLayout { address, element_bytes, sizes, strides, tile } = layout;
        let row_bytes = tile[0] * element_bytes;
        let valid = address.is_multiple_of(16)
            && [2, 4, 8].contains(&element_bytes)
            && sizes.iter().all(|size| (1..=1 << 32).contains(size))
            && strides.iter().all(|stride| stride.is_multiple_of(16) && *stride < 1 << 40)
            && tile.iter().all(|size| (1..=256).contains(size))
            && row_bytes.is_multiple_of(16)
            && row_bytes <= 128;
        assert!(valid, "no tensor map describes {layout:?}");
        let mut words = [0; 16];
        words[..4].copy_from_slice(&[address, element_bytes.into(), tile[0].into(), tile[1].into()]);
        words[4..8].copy_from_slice(&sizes);
        words[8..11].copy_from_slice(&strides);
        Self(words)
    }
}

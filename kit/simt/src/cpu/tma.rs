//! The model of tensor maps and their copies.

use super::{FaultKind, Queue, raise, require_aligned, require_arch};
use crate::Arch;
use crate::tma::{TensorLayout, TensorMap};

const ROW_BYTES: usize = 128;
const CHUNK_BYTES: usize = 16;

/// The 128-byte swizzle: bits 7 to 9 of a shared address flip bits 4 to 6.
pub(super) fn swizzle(address: u32) -> u32 {
    address ^ (address >> 3 & 0x70)
}

/// Moves the chunks of the row at `address` to where the swizzle puts them, or back.
fn swizzle_row(address: u32, row: &mut [u8; ROW_BYTES]) {
    let before = *row;
    for (i, chunk) in before.as_chunks::<CHUNK_BYTES>().0.iter().enumerate() {
        let at = swizzle(address + (i * CHUNK_BYTES) as u32) - address;
        row[at as usize..][..CHUNK_BYTES].copy_from_slice(chunk);
    }
}

pub(crate) fn encode(layout: &TensorLayout) -> TensorMap {
    let &TensorLayout { address, element_bytes, sizes, strides, tile } = layout;
    let row_bytes = (tile[0] * element_bytes) as usize;
    let valid = address.is_multiple_of(16)
        && [1, 2, 4, 8].contains(&element_bytes)
        && sizes.iter().all(|size| (1..=1 << 32).contains(size))
        && strides.iter().all(|stride| stride.is_multiple_of(16) && *stride < 1 << 40)
        && tile.iter().all(|size| (1..=256).contains(size))
        && row_bytes.is_multiple_of(CHUNK_BYTES)
        && row_bytes <= ROW_BYTES;
    assert!(valid, "no tensor map describes {layout:?}");
    let mut words = [0; 16];
    words[..4].copy_from_slice(&[address, element_bytes.into(), tile[0].into(), tile[1].into()]);
    words[4..8].copy_from_slice(&sizes);
    words[8..11].copy_from_slice(&strides);
    words[11] = tile[2].into();
    TensorMap(words)
}

pub(crate) fn decode(map: &TensorMap) -> TensorLayout {
    require_arch(Arch::Sm90, "a tensor map");
    let [address, element_bytes, width, height, s0, s1, s2, s3, t1, t2, t3, depth, ..] = map.0;
    if width * element_bytes != ROW_BYTES as u64 {
        raise(FaultKind::Misuse, "a tensor map is blank, or its tile's rows do not fill the swizzle");
    }
    TensorLayout {
        address,
        element_bytes: element_bytes as u32,
        sizes: [s0, s1, s2, s3],
        strides: [t1, t2, t3],
        tile: [width, height, depth].map(|size| size as u32),
    }
}

/// For each row of a tile: its shared address, its global address, and how many of its bytes the tensor has.
fn rows(map: &TensorMap, at: [u32; 4], shared: u32) -> impl Iterator<Item = (u32, u64, usize)> {
    let TensorLayout { address, element_bytes, sizes, strides, tile } = decode(map);
    let ([x, _, z, w], element_bytes) = (at.map(u64::from), u64::from(element_bytes));
    // The map's address must be an operand's, whatever the tile.
    super::prefetch(address);
    require_aligned("a tile in shared memory", shared.into(), 128);
    require_aligned("a tile in global memory", x * element_bytes, 16);
    let row_bytes = sizes[0].saturating_sub(x).min(tile[0].into()) * element_bytes;
    (0..tile[1] * tile[2]).map(move |row| {
        let y = u64::try_from(i64::from(at[1].cast_signed()) + i64::from(row % tile[1]));
        let z = z + u64::from(row / tile[1]);
        let inside = y.is_ok_and(|y| y < sizes[1]) && z < sizes[2] && w < sizes[3];
        let y = y.unwrap_or(0);
        let offsets = [y, z, w].into_iter().zip(strides).map(|(index, stride)| index.wrapping_mul(stride));
        let global = offsets.fold(address + x * element_bytes, u64::wrapping_add);
        (shared + row * ROW_BYTES as u32, global, if inside { row_bytes as usize } else { 0 })
    })
}

fn require_positive(coordinates: &[u32]) {
    if coordinates.iter().any(|&coordinate| i32::try_from(coordinate).is_err()) {
        raise(FaultKind::Misuse, format!("the hardware reads the coordinates {coordinates:?} as negative"));
    }
}

pub(crate) fn load_bytes(from: u64, to: u32, len: u32, barrier: u32) {
    for (what, value) in
        [("a bulk copy's source", from), ("its target", to.into()), ("its length", len.into())]
    {
        require_aligned(what, value, CHUNK_BYTES as u64);
    }
    let mut bytes = vec![0; len as usize];
    super::read_global(from, &mut bytes);
    super::write_shared_async(super::place().rank, to, &bytes, barrier);
}

pub(crate) fn load(map: &TensorMap, at: [u32; 4], to: u32, barrier: u32, ranks: u16) {
    require_positive(&[at[0], at[2], at[3]]);
    let mut tile = Vec::new();
    for (shared, global, len) in rows(map, at, to) {
        let mut row = [0; ROW_BYTES];
        super::read_global(global, &mut row[..len]);
        swizzle_row(shared, &mut row);
        tile.push(row);
    }
    for rank in (0..u16::BITS).filter(|rank| ranks >> rank & 1 == 1) {
        super::write_shared_async(rank, to, tile.as_flattened(), barrier);
    }
}

pub(crate) fn store(map: &TensorMap, at: [u32; 4], from: u32) {
    require_positive(&at);
    for (shared, global, len) in rows(map, at, from) {
        let mut row = [0; ROW_BYTES];
        super::read_shared_async(Queue::Store, shared, &mut row);
        swizzle_row(shared, &mut row);
        super::write_global(global, &row[..len]);
    }
    super::commit_group(Queue::Store);
}

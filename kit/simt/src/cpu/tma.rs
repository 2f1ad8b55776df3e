//! The model of tensor maps and their copies.

use super::{FaultKind, Queue, raise, require_aligned, require_arch};
use crate::Arch;
use crate::tma::{TensorLayout, TensorMap, Windows};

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
    let &TensorLayout { address, element_bytes, sizes, strides, tile, windows } = layout;
    let row_bytes = (tile[0] * element_bytes) as usize;
    let valid = address.is_multiple_of(16)
        && [1, 2, 4, 8].contains(&element_bytes)
        && sizes.iter().all(|size| (1..=1 << 32).contains(size))
        && strides.iter().all(|stride| stride.is_multiple_of(16) && *stride < 1 << 40)
        && tile.iter().all(|size| (1..=256).contains(size))
        && row_bytes.is_multiple_of(CHUNK_BYTES)
        && row_bytes <= ROW_BYTES
        && windows.is_none_or(|Windows { first, last, strides }| {
            let has_windows =
                |axis: usize| i64::from(first[axis]) < sizes[1 + axis] as i64 + i64::from(last[axis]);
            (0..2).all(|axis| has_windows(axis) && (1..=Windows::MOST_STRIDE).contains(&strides[axis]))
        });
    assert!(valid, "no tensor map describes {layout:?}");
    let mut words = [0; 16];
    words[..4].copy_from_slice(&[address, element_bytes.into(), tile[0].into(), tile[1].into()]);
    words[4..8].copy_from_slice(&sizes);
    words[8..11].copy_from_slice(&strides);
    words[11] = tile[2].into();
    if let Some(Windows { first, last, strides }) = windows {
        let [[a, b], [c, d]] = [first, last].map(|pair| pair.map(i8::cast_unsigned));
        words[12] = u64::from_le_bytes([a, b, c, d, strides[0] as u8, strides[1] as u8, 0, 0]);
    }
    TensorMap(words)
}

pub(crate) fn decode(map: &TensorMap) -> TensorLayout {
    require_arch(Arch::Sm90, "a tensor map");
    let [address, element_bytes, width, height, s0, s1, s2, s3, t1, t2, t3, depth, windows, ..] = map.0;
    let [a, b, c, d, across, down, ..] = windows.to_le_bytes().map(u8::cast_signed);
    if width * element_bytes != ROW_BYTES as u64 {
        raise(FaultKind::Misuse, "a tensor map is blank, or its tile's rows do not fill the swizzle");
    }
    TensorLayout {
        address,
        element_bytes: element_bytes as u32,
        sizes: [s0, s1, s2, s3],
        strides: [t1, t2, t3],
        tile: [width, height, depth].map(|size| size as u32),
        windows: (windows != 0).then_some(Windows {
            first: [a, b],
            last: [c, d],
            strides: [across as u32, down as u32],
        }),
    }
}

/// For each row of a tile: its shared address, its global address, and how many of its bytes the tensor has.
fn rows(map: &TensorMap, at: [u32; 4], shared: u32) -> impl Iterator<Item = (u32, u64, usize)> {
    let TensorLayout { address, element_bytes, sizes, strides, tile, windows: None } = decode(map) else {
        raise(FaultKind::Misuse, "a copy of a tile has a map of windows")
    };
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

/// As [`rows`], for the pixel at an `offset` in each window.
fn pixels(
    map: &TensorMap,
    at: [i32; 4],
    offset: [u16; 2],
    shared: u32,
) -> impl Iterator<Item = (u32, u64, usize)> {
    let TensorLayout { address, element_bytes, sizes, strides, tile, windows: Some(windows) } = decode(map)
    else {
        raise(FaultKind::Misuse, "a copy of windows has a map of tiles")
    };
    let [channel, mut place @ ..] = at.map(i64::from);
    let starts =
        [0, 1].map(|axis| windows.first[axis].into()..sizes[1 + axis] as i64 + i64::from(windows.last[axis]));
    require_positive(&[at[0], at[3]].map(i32::cast_unsigned));
    if (0..2).any(|axis| !starts[axis].contains(&place[axis]) || offset[axis] > u8::MAX.into()) {
        raise(FaultKind::Misuse, format!("no window starts at {at:?}, or has the offset {offset:?}"));
    }
    let first_byte = channel as u64 * u64::from(element_bytes);
    require_aligned("a tile in shared memory", shared.into(), 128);
    require_aligned("a tile in global memory", first_byte, 16);
    let len =
        (sizes[0].saturating_sub(channel as u64).min(tile[0].into()) * u64::from(element_bytes)) as usize;
    (0..tile[1]).map(move |row| {
        let pixel = [place[0] + i64::from(offset[0]), place[1] + i64::from(offset[1]), place[2]]
            .map(i64::cast_unsigned);
        let moves = |axis: &usize| place[*axis] + i64::from(windows.strides[*axis]) < starts[*axis].end;
        let axis = (0..2).find(moves).unwrap_or(2);
        (0..axis).for_each(|inner| place[inner] = starts[inner].start);
        place[axis] += windows.strides.get(axis).map_or(1, |&stride| stride.into());

        let shared = shared + row * ROW_BYTES as u32;
        if (0..3).any(|axis| pixel[axis] >= sizes[1 + axis]) {
            return (shared, address, 0);
        }
        (shared, address + first_byte + (0..3).map(|axis| pixel[axis] * strides[axis]).sum::<u64>(), len)
    })
}

fn read_rows(rows: impl Iterator<Item = (u32, u64, usize)>) -> Vec<[u8; ROW_BYTES]> {
    Vec::from_iter(rows.map(|(shared, global, len)| {
        let mut row = [0; ROW_BYTES];
        super::read_global(global, &mut row[..len]);
        swizzle_row(shared, &mut row);
        row
    }))
}

fn write_rows(rows: impl Iterator<Item = (u32, u64, usize)>) {
    for (shared, global, len) in rows {
        let mut row = [0; ROW_BYTES];
        super::read_shared_async(Queue::Store, shared, &mut row);
        swizzle_row(shared, &mut row);
        super::write_global(global, &row[..len]);
    }
    super::commit_group(Queue::Store);
}

pub(crate) fn load(map: &TensorMap, at: [u32; 4], to: u32, barrier: u32, ranks: u16) {
    require_positive(&[at[0], at[2], at[3]]);
    let tile = read_rows(rows(map, at, to));
    for rank in (0..u16::BITS).filter(|rank| ranks >> rank & 1 == 1) {
        super::write_shared_async(rank, to, tile.as_flattened(), barrier);
    }
}

pub(crate) fn load_windows(map: &TensorMap, at: [i32; 4], offset: [u16; 2], to: u32, barrier: u32) {
    let tile = read_rows(pixels(map, at, offset, to));
    super::write_shared_async(super::place().rank, to, tile.as_flattened(), barrier);
}

pub(crate) fn store(map: &TensorMap, at: [u32; 4], from: u32) {
    require_positive(&at);
    write_rows(rows(map, at, from));
}

pub(crate) fn store_pixels(map: &TensorMap, at: [u32; 4], from: u32) {
    require_positive(&at);
    write_rows(pixels(map, at.map(u32::cast_signed), [0; 2], from));
}

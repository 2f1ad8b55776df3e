use super::Case;
use crate::support::{Coverage, Placed, assert_same_bits, random_bits, streams};
use warpsmith::*;

/// Checks `embedding` and `write_rows`.
pub fn check<T: Element>(coverage: &Coverage, case: &Case) {
    let (stream, [of_table, of_ids, of_rows], shape) = (coverage.stream, case.placements, case.rows_shape());
    let ids = Placed::holding(stream, &case.ids_shape, &case.ids, of_ids);
    let mut values = random_bits::<T>(&case.table, 1);
    let mut table = Placed::holding(stream, &case.table, &values, of_table);

    let mut y = Placed::output(stream, &shape, of_rows);
    coverage.run(|| embedding_into(stream, table.view(), ids.view(), y.view_mut()));
    let want: Vec<_> = case.sources().map(|source| values[source]).collect();
    assert_same_bits(&y.elements(stream), &want, &case.context("embedding", T::DTYPE));

    let new = random_bits::<T>(&shape, 2);
    let rows = Placed::holding(stream, &shape, &new, of_rows);
    coverage.run(|| write_rows(stream, rows.view(), ids.view(), table.view_mut()));
    case.sources().zip(new).for_each(|(at, value)| values[at] = value);
    assert_same_bits(&table.elements(stream), &values, &case.context("write_rows", T::DTYPE));
}

#[test]
fn a_decoding_step_writes_a_cache_in_one_packed_launch() {
    let [batch, heads, positions, features] = [2, 3, 5, 16];
    for stream in streams() {
        let packed = random_bits::<bf16>(&[batch, 3, heads, features], 3);
        let qkv = stream.upload(&packed, [batch, 3, heads, features]).unwrap();
        let (keys, position) = (qkv.select(1, 1).unwrap(), stream.upload(&[4i64], []).unwrap());
        let mut cache = stream.zeros::<bf16>([batch, heads, positions, features]).unwrap();
        let mut write = || write_rows(&stream, keys, &position, cache.view_mut().permute([2, 0, 1, 3])?);
        assert_eq!(stream.plan(&mut write).unwrap().kernels().collect::<Vec<_>>(), ["write_rows_u8_by16"]);
        write().unwrap();

        let keys = stream.download(keys).unwrap();
        let earlier = vec![bf16::ZERO; 4 * features];
        let want: Vec<_> = keys.chunks(features).flat_map(|key| [&earlier, key].concat()).collect();
        assert_same_bits(&stream.download(&cache).unwrap(), &want, "the cache");
    }
}

//! Arithmetic on ids.

use crate::support::{
    Coverage, Families, Placed, Placement, assert_refused, cover_on_each_device, random_bits,
};
use warpsmith::*;

pub const FAMILIES: &[&str] = &["add_ids"];

#[test]
fn every_kernel_wraps_and_broadcasts_in_any_layout() {
    fn check<I: Id>(coverage: &Coverage, add: fn(I, I) -> I) {
        let (stream, a, b) = (coverage.stream, random_bits::<I>(&[5, 12], 1), random_bits::<I>(&[12], 2));
        let want = Vec::from_iter(a.iter().zip(b.iter().cycle()).map(|(&a, &b)| add(a, b)));
        for placement in Placement::ALL {
            let (mut a, b) = (
                Placed::holding(stream, &[5, 12], &a, placement),
                Placed::holding(stream, &[12], &b, placement),
            );
            assert!(stream.download(&add_ids(stream, b.view(), a.view()).unwrap()).unwrap() == want);
            coverage.run(|| add_ids_into(stream, InPlace, b.view(), a.view_mut()));
            assert!(a.elements(stream) == want, "{placement:?} of {}", I::DTYPE);
        }
    }
    cover_on_each_device(&Families(FAMILIES), |coverage| {
        check(coverage, u32::wrapping_add);
        check(coverage, i32::wrapping_add);
        check(coverage, i64::wrapping_add);
    });
}

#[test]
fn shapes_that_do_not_fit_are_refused() -> Result<()> {
    let stream = Device::cpu().stream()?;
    let (two, mut three) = (stream.zeros::<u32>([2])?, stream.zeros::<u32>([3])?);
    assert_refused(add_ids(&stream, &two, &three), "add_ids", "b");
    assert_refused(add_ids_into(&stream, &two, &two, &mut three), "add_ids", "y");
    Ok(())
}

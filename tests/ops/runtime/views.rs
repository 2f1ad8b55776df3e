//! Views, against a model that lists the position in memory of every element.

use crate::support::{assert_refused, bits, for_each_float, streams};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};
use std::ops::Bound;
use warpsmith::*;

fn for_all<S: Strategy>(cases: u32, strategy: S, test: impl Fn(S::Value) -> Result<()>) {
    let config = Config { cases, failure_persistence: None, ..Config::default() };
    let mut runner = TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha));
    runner.run(&strategy, |value| Ok(test(value)?)).unwrap();
}

/// Each index of `shape`, in row-major order.
fn indices(shape: &[usize]) -> Vec<Vec<usize>> {
    shape.iter().fold(vec![vec![]], |outer, &size| {
        outer.iter().flat_map(|outer| (0..size).map(move |i| [outer, &[i][..]].concat())).collect()
    })
}

#[derive(Clone, Debug)]
enum Step {
    Slice { axis: usize, start: usize, end: usize },
    Select { axis: usize, index: usize },
    Split { axis: usize, index: usize, second: bool },
    Permute(Vec<usize>),
    Reshape(Vec<usize>),
    Broadcast(Vec<usize>),
}

impl Step {
    /// A step for `shape`, made of arbitrary numbers, and now and then out of range.
    fn new(shape: &[usize], [kind, a, b, c]: [usize; 4]) -> Self {
        let axis = if a % 16 == 0 { shape.len() } else { a % shape.len().max(1) };
        let size = shape.get(axis).copied().unwrap_or(1);
        match kind % 7 {
            0 => Self::Slice { axis, start: b % (size / 2 + 1), end: size + 1 - c % (size / 2 + 2) },
            1 => Self::Select { axis, index: b % (size + 1) },
            2 => Self::Split { axis, index: b % (size + 2), second: c % 2 == 0 },
            3 => {
                let mut axes: Vec<_> = (0..shape.len()).collect();
                axes.rotate_left(b % shape.len().max(1));
                axes[..c % (shape.len() + 1)].reverse();
                Self::Permute(axes.into_iter().map(|other| if c % 16 == 0 { axis } else { other }).collect())
            }
            4 | 5 => {
                let mut rest: usize = shape.iter().product();
                let mut new: Vec<_> = [a, b, c][..kind % 4]
                    .iter()
                    .map(|pick| {
                        let size = (1..=pick % 6 + 1).rfind(|size| rest.is_multiple_of(*size)).unwrap();
                        rest /= size;
                        size
                    })
                    .collect();
                new.push(rest + usize::from(c % 16 == 0));
                Self::Reshape(new)
            }
            _ => {
                let grown = shape.iter().map(|&size| if size == 1 || c % 16 == 0 { c % 4 } else { size });
                Self::Broadcast([2].repeat(b % 2).into_iter().chain(grown).collect())
            }
        }
    }
}

/// Takes a [`Step`] on either kind of view.
macro_rules! take {
    ($view:expr, $step:expr, $broadcast:expr) => {
        match $step.clone() {
            Step::Slice { axis, start, end } => $view.slice(axis, start..end),
            Step::Select { axis, index } => $view.select(axis, index),
            Step::Split { axis, index, second } => {
                $view.split_at(axis, index).map(|(a, b)| if second { b } else { a })
            }
            Step::Permute(axes) => $view.permute(axes),
            Step::Reshape(shape) => $view.reshape(shape),
            Step::Broadcast(shape) => $broadcast(shape),
        }
    };
}

#[derive(Clone, Debug)]
struct Model {
    shape: Vec<usize>,
    positions: Vec<u32>,
}

impl Model {
    fn at(&self, index: &[usize]) -> u32 {
        self.positions[index.iter().zip(&self.shape).fold(0, |flat, (i, size)| flat * size + i)]
    }

    /// The view whose element at each index is this one's at `source(index)`.
    fn gather(&self, shape: Vec<usize>, source: impl Fn(Vec<usize>) -> Vec<usize>) -> Self {
        Self { positions: indices(&shape).into_iter().map(|index| self.at(&source(index))).collect(), shape }
    }

    /// Whether some strides reach these positions.
    fn is_strided(&self) -> bool {
        indices(&self.shape).iter().all(|index| {
            let first = i64::from(self.positions[0]);
            let unit = |axis| (0..index.len()).map(|other| usize::from(other == axis)).collect::<Vec<_>>();
            let moves = index.iter().enumerate().filter(|(_, i)| **i > 0);
            let reach: i64 =
                moves.map(|(axis, &i)| i as i64 * (i64::from(self.at(&unit(axis))) - first)).sum();
            first + reach == self.at(index).into()
        })
    }

    /// `None` for a step that must be refused.
    fn take(&self, step: &Step) -> Option<Self> {
        let rank = self.shape.len();
        match *step {
            Step::Slice { axis, start, end } => {
                let mut shape = self.shape.clone();
                *shape.get_mut(axis).filter(|size| end <= **size)? = end.checked_sub(start)?;
                Some(self.gather(shape, |mut index| {
                    index[axis] += start;
                    index
                }))
            }
            Step::Select { axis, index } => {
                let mut model = self.take(&Step::Slice { axis, start: index, end: index + 1 })?;
                model.shape.remove(axis);
                Some(model)
            }
            Step::Split { axis, index, second } => {
                let (start, end) = if second { (index, *self.shape.get(axis)?) } else { (0, index) };
                self.take(&Step::Slice { axis, start, end })
            }
            Step::Permute(ref axes) => {
                let inverse: Vec<_> =
                    (0..rank).map(|axis| axes.iter().position(|&a| a == axis)).collect::<Option<_>>()?;
                let shape = axes.iter().map(|&axis| self.shape[axis]).collect();
                Some(self.gather(shape, |index| inverse.iter().map(|&axis| index[axis]).collect()))
            }
            Step::Reshape(ref shape) => {
                Some(Self { shape: shape.clone(), positions: self.positions.clone() })
                    .filter(|new| shape.iter().product::<usize>() == self.positions.len() && new.is_strided())
            }
            Step::Broadcast(ref shape) => {
                let added = shape.len() - rank;
                let fits = self.shape.iter().zip(&shape[added..]).all(|(old, new)| *old == 1 || old == new);
                let source = |index: Vec<usize>| {
                    index[added..].iter().zip(&self.shape).map(|(i, size)| i % size).collect()
                };
                (fits && shape.len() <= MAX_RANK).then(|| self.gather(shape.clone(), source))
            }
        }
    }
}

#[test]
fn any_chain_of_views_reads_and_writes_what_the_model_says() {
    for stream in streams() {
        let chains = (vec(1..6usize, 0..5), vec([0..1000usize, 0..1000, 0..1000, 0..1000], 1..7));
        for_all(400, chains, |(shape, numbers)| {
            let mut memory: Vec<u32> = (0..shape.iter().product::<usize>() as u32).collect();
            let mut tensor = stream.upload(&memory, &shape)?;
            let (mut view, mut model, mut steps) =
                (tensor.view(), Model { shape, positions: memory.clone() }, Vec::new());
            for numbers in numbers {
                let step = Step::new(&model.shape, numbers);
                match (take!(view, step, |shape| view.broadcast(shape)), model.take(&step)) {
                    (Ok(next_view), Some(next_model)) => (view, model) = (next_view, next_model),
                    (Err(Error::InvalidArgument { .. }), None) => continue,
                    (got, want) => panic!("{step:?} of {view:?} gives {got:?}, and not {want:?}"),
                }
                assert_eq!(
                    (view.shape(), &stream.download(view)?),
                    (&model.shape[..], &model.positions),
                    "{step:?}"
                );
                steps.push(step);
            }
            if !steps.iter().any(|step| matches!(step, Step::Broadcast(_))) {
                let view = steps
                    .iter()
                    .try_fold(tensor.view_mut(), |view, step| take!(view, step, |_| unreachable!()))?;
                stream.upload_into(
                    &model.positions.iter().map(|position| !position).collect::<Vec<_>>(),
                    view,
                )?;
                model.positions.iter().for_each(|&position| memory[position as usize] = !position);
                assert_eq!(stream.download(&tensor)?, memory);
            }
            Ok(())
        });
    }
}

const STORAGE: usize = 256;

/// A shape, strides and an offset, which may overlap and may leave the storage.
fn layouts() -> impl Strategy<Value = (Vec<usize>, Vec<usize>, usize)> {
    let (size, stride) = (prop_oneof![0..6usize, Just(8)], prop_oneof![0..3usize, 0..40usize, Just(8)]);
    (vec((size, stride), 1..4), prop_oneof![Just(0), 0..STORAGE]).prop_map(|(axes, offset)| {
        let (shape, strides) = axes.into_iter().unzip();
        (shape, strides, offset)
    })
}

#[test]
fn any_strides_stay_inside_the_storage_and_an_output_never_overlaps() {
    for stream in streams() {
        for_all(300, layouts(), |(shape, strides, offset)| {
            let mut tensor = stream.upload(&Vec::from_iter(0..STORAGE as u32), [STORAGE])?;
            let position = |index: &Vec<usize>| {
                index.iter().zip(&strides).fold(offset, |sum, (i, stride)| sum + i * stride) as u32
            };
            let mut positions: Vec<_> = indices(&shape).iter().map(position).collect();
            if positions.iter().any(|&position| position >= STORAGE as u32) {
                assert_refused(tensor.strided(&shape, &strides, offset), "strided", "view");
                assert_refused(tensor.strided_mut(&shape, &strides, offset), "strided", "view");
                return Ok(());
            }
            assert_eq!(stream.download(tensor.strided(&shape, &strides, offset)?)?, positions);
            positions.sort_unstable();
            if positions.windows(2).any(|pair| pair[0] == pair[1]) {
                assert_refused(tensor.strided_mut(&shape, &strides, offset), "strided_mut", "strides");
            }
            Ok(())
        });
    }
}

#[test]
fn ops_give_any_view_the_bits_of_its_dense_copy() {
    fn check<T: Float>(stream: &Stream) {
        let values = crate::support::Array::random::<T>(&[STORAGE], 1).elements::<T>();
        let tensor = stream.upload(&values, [STORAGE]).unwrap();
        let results = |x: View<T>| {
            let (y, statistics) = LayerNorm::new(1e-5).forward_saving(stream, x)?;
            let dx = LayerNorm::new(1e-5).backward(stream, x, x, &statistics)?.dx;
            let dropped = Dropout::new(0.5, Philox::new(1, 2)).forward(stream, x)?;
            Result::Ok([y, dx, dropped, softmax(stream, x, 0)?].map(|result| bits(stream, &result)))
        };
        for_all(60, layouts(), |(shape, strides, offset)| {
            if let Ok(x) = tensor.strided(shape, strides, offset) {
                assert_eq!(results(x)?, results(copy(stream, x)?.view())?);
            }
            Ok(())
        });
    }
    streams().iter().for_each(|stream| for_each_float!(check(stream)));
}

#[test]
fn sizes_that_overflow_and_a_ninth_axis_are_refused() -> Result<()> {
    const MAX: usize = usize::MAX;
    for stream in streams() {
        let x = stream.zeros::<f64>([1, 4])?;
        for shape in [&[1; 9][..], &[MAX], &[1 << 32, 1 << 32], &[1 << 61], &[MAX, 0, MAX], &[1 << 16; 8]] {
            assert_refused(stream.zeros::<f64>(shape), "zeros", "shape");
            assert_refused(stream.upload::<f64>(&[], shape), "upload", "shape");
            assert_refused(x.reshape(shape), "reshape", "shape");
            assert_refused(x.broadcast(shape), "broadcast", "shape");
            assert_refused(x.strided(shape, vec![0; shape.len()], 0), "strided", "shape");
        }
        for (size, stride, offset) in [(2, MAX, 1), (3, 1 << 63, 0), (1, 1, MAX), (0, 1, 5), (4, 1, 1)] {
            assert_refused(x.strided([size], [stride], offset), "strided", "view");
        }
        assert_refused(x.strided([2, 2], [1], 0), "strided", "strides");
        assert_refused(x.slice(1, ..=MAX), "slice", "range");
        assert_refused(x.slice(1, (Bound::Excluded(MAX), Bound::Unbounded)), "slice", "range");
        assert_refused(x.select(1, MAX), "select", "index");
        assert_refused(x.transpose(0, MAX), "transpose", "axis");
        assert_refused(x.permute([0, 1, 2]), "permute", "axes");
        assert_refused(x.broadcast([4]), "broadcast", "view");
        // A stride that is never taken does no harm.
        assert_eq!(stream.download(&softmax(&stream, x.strided([1, 2], [MAX, 1], 0)?, 1)?)?, [0.5; 2]);
    }
    Ok(())
}

#[test]
fn interleaved_parts_are_written_from_threads_of_their_own() -> Result<()> {
    for stream in streams() {
        let mut packed = stream.zeros::<i32>([50, 3])?;
        let (q, rest) = packed.view_mut().split_at(1, 1)?;
        let (k, v) = rest.split_at(1, 1)?;
        std::thread::scope(|scope| {
            for (value, part) in (1..).zip([q, k, v]) {
                let stream = stream.device().stream().unwrap();
                scope.spawn(move || {
                    super::keep_busy(&stream).and_then(|()| fill(&stream, value, part)).unwrap()
                });
            }
        });
        assert_eq!(stream.download(&packed)?, [1, 2, 3].repeat(50));
    }
    Ok(())
}

//! A case file, with its inputs on the device.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use warpsmith::{DType, Element, Float, Stream, Tensor, View};
use warpsmith_demos::{HostTensor, TensorFile};

/// A problem that is well-formed but has no answer, like those that the library refuses.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refusal(pub String);

/// A view over a flat tensor, in elements.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Layout {
    shape: Vec<usize>,
    strides: Vec<usize>,
    #[serde(default)]
    offset: usize,
}

/// One op's arguments and inputs, and the results so far. `T` is the type of its floating-point inputs.
pub struct Case<'a, T: Float> {
    pub op: &'a str,
    stream: &'a Stream,
    args: BTreeMap<String, Value>,
    views: BTreeMap<String, Layout>,
    floats: BTreeMap<&'a str, Tensor<T>>,
    indices: BTreeMap<&'a str, Tensor<u32>>,
    /// Signed, since the target that PyTorch ignores is -100.
    targets: Option<Tensor<i64>>,
    dloss: Option<Tensor<T::Accumulator>>,
    /// What the op has not asked for. A misspelt optional input would otherwise go unnoticed.
    unused: RefCell<BTreeSet<(&'static str, String)>>,
    results: RefCell<TensorFile>,
}

/// The type of the first floating-point input.
pub fn float_type(file: &TensorFile) -> Result<DType> {
    for (name, tensor) in inputs(file).filter(|(name, _)| !is_dloss(file, name)) {
        let dtype = tensor.dtype().with_context(|| format!("input `{name}`"))?;
        if matches!(dtype, DType::F16 | DType::Bf16 | DType::F32 | DType::F64) {
            return Ok(dtype);
        }
    }
    bail!("expected a floating-point tensor named `in.NAME`, found none")
}

impl<'a, T: Float> Case<'a, T> {
    pub fn upload(stream: &'a Stream, file: &'a TensorFile) -> Result<Self> {
        let op = file.metadata.get("op").context("the metadata has no `op`")?;
        let (args, views) = (json_object(file, "args")?, json_object(file, "views")?);
        let (mut floats, mut indices) = (BTreeMap::new(), BTreeMap::new());
        let (mut targets, mut dloss) = (None, None);
        for (name, tensor) in inputs(file) {
            let mut upload = || -> Result<()> {
                match tensor.dtype()? {
                    _ if is_dloss(file, name) => dloss = Some(tensor.upload(stream)?),
                    _ if name == "targets" => {
                        targets = Some(stream.upload(&signed(tensor)?, tensor.shape())?)
                    }
                    DType::U32 => _ = indices.insert(name, tensor.upload(stream)?),
                    DType::I32 | DType::I64 => _ = indices.insert(name, upload_signed(stream, tensor)?),
                    _ => _ = floats.insert(name, tensor.upload(stream)?),
                }
                Ok(())
            };
            upload().with_context(|| format!("input `{name}`"))?;
        }
        let mut unused: BTreeSet<_> = inputs(file).map(|(name, _)| ("input", name.to_owned())).collect();
        unused.extend(args.keys().map(|name| ("argument", name.clone())));
        unused.extend(views.keys().map(|name| ("view", name.clone())));
        Ok(Self {
            op,
            stream,
            args,
            views,
            floats,
            indices,
            targets,
            dloss,
            unused: unused.into(),
            results: RefCell::default(),
        })
    }

    /// An argument. One that is absent reads as null, so an `Option` makes it optional.
    pub fn arg<A: DeserializeOwned>(&self, name: &str) -> Result<A> {
        self.mark_used("argument", name);
        match self.args.get(name) {
            Some(value) => A::deserialize(value).with_context(|| format!("argument `{name}`")),
            None => A::deserialize(Value::Null).ok().with_context(|| format!("argument `{name}` is missing")),
        }
    }

    pub fn input(&self, name: &str) -> Result<View<'_, T>> {
        self.optional(name)?.with_context(|| format!("input `{name}` is missing"))
    }

    pub fn optional(&self, name: &str) -> Result<Option<View<'_, T>>> {
        ensure!(!self.indices.contains_key(name), "input `{name}`: expected {}, found integers", T::DTYPE);
        self.floats.get(name).map(|tensor| self.view(name, tensor)).transpose()
    }

    /// Ids or lengths.
    pub fn indices(&self, name: &str) -> Result<View<'_, u32>> {
        self.optional_indices(name)?.with_context(|| format!("input `{name}` is missing"))
    }

    pub fn optional_indices(&self, name: &str) -> Result<Option<View<'_, u32>>> {
        ensure!(!self.floats.contains_key(name), "input `{name}`: expected integers, found {}", T::DTYPE);
        self.indices.get(name).map(|tensor| self.view(name, tensor)).transpose()
    }

    pub fn targets(&self) -> Result<View<'_, i64>> {
        self.view("targets", self.targets.as_ref().context("input `targets` is missing")?)
    }

    /// The gradient of a loss, if the case asks for a backward pass.
    pub fn dloss(&self) -> Result<Option<View<'_, T::Accumulator>>> {
        self.dloss.as_ref().map(|dloss| self.view("dy", dloss)).transpose()
    }

    /// The gradient of `y`, if the case asks for a backward pass.
    pub fn dy(&self, y: &Tensor<T>) -> Result<Option<View<'_, T>>> {
        match self.optional("dy")? {
            Some(dy) if dy.shape() != y.shape() => {
                bail!(Refusal(format!("dy: expected shape {:?}, found {:?}", y.shape(), dy.shape())))
            }
            dy => Ok(dy),
        }
    }

    /// Replays an op from `x` to `y`. `backward` is given `dy`, `x` and `y`.
    pub fn with_gradient(
        &self,
        forward: impl FnOnce(View<T>) -> warpsmith::Result<Tensor<T>>,
        backward: impl for<'v> FnOnce(View<'v, T>, View<'v, T>, View<'v, T>) -> warpsmith::Result<Tensor<T>>,
    ) -> Result<()> {
        let x = self.input("x")?;
        let y = forward(x)?;
        self.output("y", &y)?;
        let Some(dy) = self.dy(&y)? else { return Ok(()) };
        self.output("dx", &backward(dy, x, y.view())?)
    }

    /// Waits for `tensor`, and keeps it as the result `out.NAME`.
    pub fn output<E: Element>(&self, name: &str, tensor: &Tensor<E>) -> Result<()> {
        let tensor = HostTensor::download(self.stream, tensor.view())?;
        self.results.borrow_mut().tensors.insert(format!("out.{name}"), tensor);
        Ok(())
    }

    /// The results, if the op took all that the case gave it.
    pub fn finish(self) -> Result<TensorFile> {
        match self.unused.into_inner().first() {
            Some((_, name)) if name == "dy" => bail!("`{}` has no backward pass: leave `dy` out", self.op),
            Some((kind, name)) => bail!("`{}` takes no {kind} `{name}`", self.op),
            None => Ok(self.results.into_inner()),
        }
    }

    fn view<'t, E: Element>(&self, name: &str, tensor: &'t Tensor<E>) -> Result<View<'t, E>> {
        self.mark_used("input", name);
        self.mark_used("view", name);
        let Some(Layout { shape, strides, offset }) = self.views.get(name) else { return Ok(tensor.view()) };
        tensor.strided(shape, strides, *offset).with_context(|| format!("the view of `{name}`"))
    }

    fn mark_used(&self, kind: &'static str, name: &str) {
        self.unused.borrow_mut().remove(&(kind, name.to_owned()));
    }
}

fn inputs(file: &TensorFile) -> impl Iterator<Item = (&str, &HostTensor)> {
    file.tensors.iter().filter_map(|(name, tensor)| Some((name.strip_prefix("in.")?, tensor)))
}

/// Whether the input is the gradient of a loss, which is f32 beside 16-bit logits.
fn is_dloss(file: &TensorFile, name: &str) -> bool {
    name == "dy" && file.metadata.get("op").is_some_and(|op| op == "cross_entropy")
}

fn json_object<V: DeserializeOwned>(file: &TensorFile, key: &str) -> Result<BTreeMap<String, V>> {
    let text = file.metadata.get(key).map_or("{}", String::as_str);
    serde_json::from_str(text).with_context(|| format!("the metadata `{key}`"))
}

/// PyTorch's ids and lengths are signed.
fn upload_signed(stream: &Stream, tensor: &HostTensor) -> Result<Tensor<u32>> {
    let narrow = |index: i64| u32::try_from(index).map_err(|_| Refusal(format!("{index} is out of range")));
    let indices = signed(tensor)?.into_iter().map(narrow);
    Ok(stream.upload(&indices.collect::<Result<Vec<_>, _>>()?, tensor.shape())?)
}

fn signed(tensor: &HostTensor) -> Result<Vec<i64>> {
    Ok(match tensor.dtype()? {
        DType::U32 => tensor.elements::<u32>()?.into_iter().map(i64::from).collect(),
        DType::I32 => tensor.elements::<i32>()?.into_iter().map(i64::from).collect(),
        _ => tensor.elements()?,
    })
}

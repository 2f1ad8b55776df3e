//! The adapter against candle's own composed ops, on every device that is present.

mod attention;
mod benchmark;
mod dropout;
mod edges;
mod layers;
mod loss;
mod memory;
mod norms;
mod optim;
mod quantized;
mod refusals;
mod softmax;
mod streams;
mod support;
mod vision;

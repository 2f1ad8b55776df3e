//! Runs the programs as a user does, on files that the tests write.

#[cfg(feature = "classify")]
mod classify;
mod demo;
#[cfg(feature = "embed")]
mod embed;
#[cfg(feature = "generate")]
mod generate;
mod replay;
mod support;
#[cfg(feature = "train")]
mod train;

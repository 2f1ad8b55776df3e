//! Prints the requests in their order. The first that is not done streams, and the others wait for it.

use crate::engine::Request;
use anyhow::{Context, Result};
use serde::Serialize;
use std::io::{self, Write};
use tokenizers::Tokenizer;
use warpsmith_demos::tokenizer_files::guarded;

pub struct Printer<'a> {
    /// With none, it prints ids.
    tokenizer: Option<&'a Tokenizer>,
    json: bool,
    /// The request that is being printed, and how much of its text is out.
    current: usize,
    printed: usize,
}

#[derive(Serialize)]
struct Line<'a> {
    tokens: &'a [u32],
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    logits: Option<&'a [Vec<f32>]>,
}

impl<'a> Printer<'a> {
    pub fn new(tokenizer: Option<&'a Tokenizer>, json: bool) -> Self {
        Self { tokenizer, json, current: 0, printed: 0 }
    }

    pub fn print(&mut self, requests: &[Request]) -> Result<()> {
        while let Some(request) = requests.get(self.current).filter(|request| request.is_done() || !self.json)
        {
            let tokens = &request.ids[request.prompt..];
            let text = match self.tokenizer {
                Some(tokenizer) => {
                    // SentencePiece's tokens for single bytes are decoded a run at a time, so an open run waits.
                    let is_byte =
                        |&&id: &&u32| tokenizer.id_to_token(id).is_some_and(|token| token.starts_with("<0x"));
                    let open =
                        if request.is_done() { 0 } else { tokens.iter().rev().take_while(is_byte).count() };
                    guarded(|| tokenizer.decode(&tokens[..tokens.len() - open], true))?
                }
                None => Vec::from_iter(tokens.iter().map(u32::to_string)).join(","),
            };
            let text = match self.json {
                true => serde_json::to_string(&Line {
                    tokens,
                    text: self.tokenizer.and(Some(&text)),
                    logits: request.logits.as_deref(),
                })?,
                false => text,
            };
            // A character whose bytes are in several tokens is held back until it is whole.
            let (ready, end) = if request.is_done() {
                (&*text, "\n")
            } else {
                (text.trim_end_matches(char::REPLACEMENT_CHARACTER), "")
            };
            let mut out = io::stdout().lock();
            write!(out, "{}{end}", &ready[ready.ceil_char_boundary(self.printed)..])
                .and_then(|()| out.flush())
                .context("cannot print")?;
            if !request.is_done() {
                self.printed = self.printed.max(ready.len());
                break;
            }
            (self.current, self.printed) = (self.current + 1, 0);
        }
        Ok(())
    }
}

//! From text to tokens, and back.

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};
use std::path::Path;
use std::{fs, iter};
use warpsmith_demos::model_files::{TOKENIZER, guarded};

/// The tokenizers crate needs about a hundred bytes for each token, so a long text goes in pieces, a few at a time.
const PIECE_BYTES: usize = 1 << 15;
const PIECES_AT_ONCE: usize = 256;

pub struct Tokenizer {
    /// The contents of `tokenizer.json`.
    pub json: String,
    /// `None` where each byte is its own token.
    trained: Option<tokenizers::Tokenizer>,
}

impl Tokenizer {
    /// The tokenizer that needs no training: a token for each byte.
    pub fn bytes() -> Self {
        // Byte-level vocabularies spell the bytes that do not print with the letters from U+0100 on.
        let mut spare_letters = '\u{100}'..;
        let mut spell = |byte: u8| match byte {
            b'!'..=b'~' | 0xA1..=0xAC | 0xAE.. => char::from(byte),
            _ => spare_letters.next().expect("there are enough"),
        };
        let vocabulary: Map<String, Value> =
            (0..=u8::MAX).map(|byte| (spell(byte).into(), byte.into())).collect();
        let byte_level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
        let json = json!({
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": byte_level,
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
        });
        Self { json: json.to_string(), trained: None }
    }

    pub fn read(folder: &Path) -> Result<Self> {
        let (json, bytes) = (fs::read_to_string(folder.join(TOKENIZER)).context(TOKENIZER)?, Self::bytes());
        if json == bytes.json {
            return Ok(bytes);
        }
        let mut trained: tokenizers::Tokenizer = guarded(|| json.parse())?;
        trained.with_padding(None).with_truncation(None).map_err(anyhow::Error::from_boxed)?;
        Ok(Self { json, trained: Some(trained) })
    }

    /// One more than the largest token.
    pub fn vocabulary(&self) -> usize {
        let Some(trained) = &self.trained else { return 256 };
        trained.get_vocab(true).into_values().max().map_or(0, |largest| largest as usize + 1)
    }

    pub fn end_of_text(&self) -> Option<u32> {
        self.trained.as_ref()?.token_to_id("<|endoftext|>")
    }

    pub fn encode(&self, text: &[u8]) -> Result<Vec<u32>> {
        let Some(trained) = &self.trained else { return Ok(text.iter().map(|&byte| byte.into()).collect()) };
        let pieces: Vec<&str> = pieces(str::from_utf8(text).context("it is not UTF-8")?).collect();
        let mut tokens = Vec::new();
        for group in pieces.chunks(PIECES_AT_ONCE) {
            let encodings = guarded(|| trained.encode_batch_fast(group.to_vec(), false))?;
            tokens.extend(encodings.iter().flat_map(|encoding| encoding.get_ids()));
        }
        Ok(tokens)
    }

    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        let Some(trained) = &self.trained else {
            let bytes: Vec<u8> = tokens.iter().filter_map(|&token| token.try_into().ok()).collect();
            return Ok(String::from_utf8_lossy(&bytes).into_owned());
        };
        guarded(|| trained.decode(tokens, false))
    }
}

/// Cuts `text` where white space begins, which no token of GPT-2's spans.
fn pieces(mut text: &str) -> impl Iterator<Item = &str> {
    iter::from_fn(move || {
        let least = text.ceil_char_boundary(PIECE_BYTES);
        let mut rest = text[least..].char_indices().skip_while(|(_, letter)| letter.is_whitespace());
        let end = rest.find(|(_, letter)| letter.is_whitespace()).map_or(text.len(), |(at, _)| least + at);
        let piece;
        (piece, text) = text.split_at(end);
        Some(piece).filter(|piece| !piece.is_empty())
    })
}

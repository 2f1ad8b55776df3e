//! From text to tokens, and back.

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};
use std::iter;
use std::path::Path;
use tokenizers::{ModelWrapper, PostProcessor, PostProcessorWrapper, PreTokenizerWrapper};
use warpsmith_demos::model_files::{TOKENIZER, decode, read_text};
use warpsmith_demos::tokenizer_files::{TokenizerFiles, guarded, parse};

/// The tokenizers crate needs about a hundred bytes for each token, so a long text goes in pieces, a few at a time.
const PIECE_BYTES: usize = 1 << 15;
const PIECES_AT_ONCE: usize = 256;

pub struct Tokenizer {
    /// The contents of a `tokenizer.json` that needs no other file.
    pub json: String,
    steps: tokenizers::Tokenizer,
    /// Whether each byte is its own token, so that a file need not be text.
    is_bytes: bool,
}

impl Tokenizer {
    /// The tokenizer that needs no training: a token for each byte.
    pub fn bytes() -> Result<Self> {
        Self::from_json(bytes_json().to_string())
    }

    /// `config` is that of the folder's model, or null.
    pub fn read(folder: &Path, config: &Value) -> Result<Self> {
        match TokenizerFiles::read(folder, config, Map::new())? {
            TokenizerFiles { tokenizer, unamended: Some(json), .. } => Self::new(json, tokenizer),
            TokenizerFiles { tokenizer, .. } => Self::new(serde_json::to_string(&tokenizer)?, tokenizer),
        }
    }

    /// That of a run, which has saved all of it in one file.
    pub fn saved(folder: &Path) -> Result<Self> {
        Self::from_json(read_text(folder, TOKENIZER)?.with_context(|| format!("{TOKENIZER} is missing"))?)
    }

    /// Without the tokens that it puts around a prompt, which a new model never learns.
    pub fn without_template(mut self) -> Result<Self> {
        if self.steps.get_post_processor().is_some_and(|processor| processor.added_tokens(false) > 0) {
            self.steps.with_post_processor(None::<PostProcessorWrapper>);
            self.json = serde_json::to_string(&self.steps)?;
        }
        Ok(self)
    }

    /// One more than the largest token.
    pub fn vocabulary(&self) -> usize {
        self.steps.get_vocab(true).into_values().max().map_or(0, |largest| largest as usize + 1)
    }

    pub fn end_of_text(&self) -> Option<u32> {
        self.steps.token_to_id("<|endoftext|>")
    }

    /// The CRC-32 of what each token stands for.
    pub fn fingerprint(&self) -> String {
        let mut words: Vec<_> =
            self.steps.get_vocab(true).into_iter().map(|(word, token)| (token, word)).collect();
        words.sort_unstable();
        format!("{:08x}", crc32fast::hash(json!(words).to_string().as_bytes()))
    }

    pub fn has_gpt2s_steps(&self) -> bool {
        let split = self.steps.get_pre_tokenizer();
        matches!(split, Some(PreTokenizerWrapper::ByteLevel(bytes)) if !bytes.add_prefix_space && bytes.use_regex)
            && matches!(self.steps.get_model(), ModelWrapper::BPE(_))
            && self.steps.get_normalizer().is_none()
    }

    /// With the tokens that the tokenizer puts around a text.
    pub fn encode_prompt(&self, prompt: &str) -> Result<Vec<u32>> {
        Ok(guarded(|| self.steps.encode_fast(prompt, true))?.get_ids().to_vec())
    }

    /// With no such tokens, since it is learnt in windows.
    pub fn encode_file(&self, contents: &[u8]) -> Result<Vec<u32>> {
        if self.is_bytes {
            return self.encode_verbatim(decode(contents).as_ref().map_or(contents, |text| text.as_bytes()));
        }
        let mut cuts = Vec::new();
        for space in [' ', '\n'] {
            // Some tokenizers put a space before each text, or join a line's end to the mark before it.
            let tokens = |pieces: &[&str]| self.encode_pieces(pieces.iter().copied()).ok();
            let next = format!("{space}0");
            if ["0", "."].iter().all(|last| tokens(&[last, &next]) == tokens(&[&format!("{last}{next}")])) {
                cuts.push(space);
            }
        }
        self.encode_pieces(pieces(&decode(contents)?, |space| cuts.contains(&space)))
    }

    /// As a checkpoint's run may have read its text: with a byte-order mark as part of it, and cut at any space.
    pub fn encode_verbatim(&self, contents: &[u8]) -> Result<Vec<u32>> {
        if self.is_bytes {
            return Ok(contents.iter().map(|&byte| byte.into()).collect());
        }
        self.encode_pieces(pieces(str::from_utf8(contents)?, |_| true))
    }

    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        guarded(|| self.steps.decode(tokens, false))
    }

    fn from_json(json: String) -> Result<Self> {
        let steps = parse(&serde_json::from_str(&json).context(TOKENIZER)?)?;
        Self::new(json, steps)
    }

    fn new(json: String, mut steps: tokenizers::Tokenizer) -> Result<Self> {
        steps.with_padding(None).with_truncation(None).map_err(anyhow::Error::from_boxed)?;
        let is_bytes =
            steps.get_vocab_size(false) == 256 && serde_json::from_str::<Value>(&json)? == bytes_json();
        Ok(Self { json, steps, is_bytes })
    }

    fn encode_pieces<'a>(&self, pieces: impl Iterator<Item = &'a str>) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        for group in pieces.collect::<Vec<_>>().chunks(PIECES_AT_ONCE) {
            let encodings = guarded(|| self.steps.encode_batch_fast(group.to_vec(), false))?;
            tokens.extend(encodings.iter().flat_map(|encoding| encoding.get_ids()));
        }
        Ok(tokens)
    }
}

fn bytes_json() -> Value {
    // Byte-level vocabularies spell the bytes that do not print with the letters from U+0100 on.
    let mut spare_letters = '\u{100}'..;
    let mut spell = |byte: u8| match byte {
        b'!'..=b'~' | 0xA1..=0xAC | 0xAE.. => char::from(byte),
        _ => spare_letters.next().expect("there are enough"),
    };
    let vocabulary: Map<String, Value> =
        (0..=u8::MAX).map(|byte| (spell(byte).into(), byte.into())).collect();
    let byte_level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
    json!({
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    })
}

/// Cuts `text` where white space begins with a letter that `may_cut`.
fn pieces(mut text: &str, may_cut: impl Fn(char) -> bool) -> impl Iterator<Item = &str> {
    iter::from_fn(move || {
        let least = text.ceil_char_boundary(PIECE_BYTES);
        let mut pairs = text[least..].chars().zip(text[least..].char_indices().skip(1));
        let cut =
            pairs.find(|&(last, (_, next))| !last.is_whitespace() && next.is_whitespace() && may_cut(next));
        let piece;
        (piece, text) = text.split_at(cut.map_or(text.len(), |(_, (at, _))| least + at));
        Some(piece).filter(|piece| !piece.is_empty())
    })
}

//! Between text and tokens: the tokenizer, and the chat template.

use anyhow::{Context, Result, bail};
use minijinja::{Environment, Error, ErrorKind, context};
use serde_json::{Value, json};
use std::fmt::Write;
use std::path::Path;
use tokenizers::Tokenizer;
use warpsmith_demos::model_files::{Object, read_text};
use warpsmith_demos::tokenizer_files::{SETTINGS, TokenizerFiles, guarded};

pub const TEMPLATE: &str = "chat_template.jinja";
const NAMED_TEMPLATE: &str = "additional_chat_templates/default.jinja";
/// Jinja knows one line end. The block `generation` only marks text for training.
const REWRITES: [(&str, &str); 5] = [
    ("\r\n", "\n"),
    ("{% generation ", "{% if true "),
    ("{%- generation ", "{%- if true "),
    ("{% endgeneration ", "{% endif "),
    ("{%- endgeneration ", "{%- endif "),
];

pub struct Text {
    pub tokenizer: Tokenizer,
    settings: Value,
    template: Option<String>,
}

impl Text {
    pub fn read(folder: &Path, config: &Value) -> Result<Self> {
        let TokenizerFiles { mut tokenizer, settings, .. } =
            TokenizerFiles::read(folder, config, Object::new())?;
        // The padding and the length in `tokenizer.json` are left over from training.
        tokenizer.with_padding(None).with_truncation(None).map_err(anyhow::Error::from_boxed)?;
        let listed = match &settings["chat_template"] {
            Value::Null => None,
            Value::String(template) => Some(template.as_str()),
            named => {
                let usual = named.as_array().into_iter().flatten().find(|entry| entry["name"] == "default");
                let template = usual.and_then(|entry| entry["template"].as_str());
                Some(
                    template.with_context(|| {
                        format!("{SETTINGS}: chat_template has no template called default")
                    })?,
                )
            }
        };
        let file = read_text(folder, NAMED_TEMPLATE)?.or(read_text(folder, TEMPLATE)?);
        let template = file.as_deref().or(listed).map(|template| {
            REWRITES.iter().fold(template.to_owned(), |template, (old, new)| template.replace(old, new))
        });
        Ok(Self { template, tokenizer, settings })
    }

    /// The ids of a user's `prompt` in the chat template or, if it is `raw` or there is none, as it is.
    pub fn encode(&self, prompt: &str, system: Option<&str>, raw: bool) -> Result<Vec<u32>> {
        let (text, adds_special_tokens) = match (self.template.as_ref().filter(|_| !raw), system) {
            (Some(template), _) => {
                (self.render(template, prompt, system).context("the chat template")?, false)
            }
            (None, None) => (prompt.to_owned(), true),
            (None, Some(_)) => bail!("--system needs a chat template, and the model has none"),
        };
        Ok(guarded(|| self.tokenizer.encode(text, adds_special_tokens))?.get_ids().into())
    }

    /// By their roles, over the defaults of the tokenizer's class.
    fn special_tokens(&self) -> Object {
        let usual = match self.settings["tokenizer_class"].as_str().unwrap_or_default() {
            class if class.starts_with("Llama") => json!({"bos_token": "<s>", "eos_token": "</s>"}),
            class if class.starts_with("Gemma") => json!({"bos_token": "<bos>", "eos_token": "<eos>"}),
            _ => Value::Null,
        };
        let settings = [&usual, &self.settings].into_iter().filter_map(Value::as_object).flatten();
        let mut tokens = Object::from_iter(
            settings.map(|(key, token)| (key.clone(), token.get("content").unwrap_or(token).clone())),
        );
        tokens.retain(|key, token| key.ends_with("_token") && !token.is_null());
        tokens
    }

    fn render(&self, template: &str, prompt: &str, system: Option<&str>) -> Result<String> {
        let turns = system.map(|system| ("system", system)).into_iter().chain([("user", prompt)]);
        let messages = Vec::from_iter(turns.map(|(role, content)| json!({"role": role, "content": content})));
        // As `transformers` sets Jinja up.
        let (mut jinja, invalid) =
            (Environment::new(), |message: String| Error::new(ErrorKind::InvalidOperation, message));
        jinja.set_trim_blocks(true);
        jinja.set_lstrip_blocks(true);
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_function("raise_exception", move |message: String| Err::<String, _>(invalid(message)));
        jinja.add_function("strftime_now", move |format: String| {
            let mut now = String::new();
            write!(now, "{}", chrono::Local::now().format(&format)).map(|()| now).map_err(|_| invalid(format))
        });
        jinja.add_test("iterable", |value: minijinja::Value| !value.is_none() && value.try_iter().is_ok());
        let tokens = minijinja::Value::from_serialize(self.special_tokens());
        let variables =
            context! { messages, add_generation_prompt => true, tools => (), documents => (), ..tokens };
        Ok(jinja.render_str(template, variables)?)
    }
}

//! Between text and tokens: the tokenizer, and the chat template.

use anyhow::{Context, Result, bail};
use minijinja::{Environment, Error, ErrorKind};
use serde_json::{Value, json};
use std::fmt::Write;
use std::path::Path;
use tokenizers::Tokenizer;
use warpsmith_demos::model_files::{Object, read_text};
use warpsmith_demos::tokenizer_files::{SETTINGS, TokenizerFiles, guarded};

pub const TEMPLATE: &str = "chat_template.jinja";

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
        Ok(Self { template: read_text(folder, TEMPLATE)?.or(listed.map(String::from)), tokenizer, settings })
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

    fn render(&self, template: &str, prompt: &str, system: Option<&str>) -> Result<String> {
        let turns = system.map(|system| ("system", system)).into_iter().chain([("user", prompt)]);
        let messages = Vec::from_iter(turns.map(|(role, content)| json!({"role": role, "content": content})));
        let mut variables =
            json!({"messages": messages, "add_generation_prompt": true, "tools": null, "documents": null});
        for (key, token) in self
            .settings
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(key, token)| key.ends_with("_token") && !token.is_null())
        {
            variables[key] = token.get("content").unwrap_or(token).clone();
        }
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
        Ok(jinja.render_str(template, variables)?)
    }
}

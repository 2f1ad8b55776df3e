//! Finding a model: in a folder, in the cache that Hugging Face's tools share, or on the hub.

use crate::note;
use anyhow::{Context, Result, bail, ensure};
use hf_hub::{Cache, CacheRepo};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, io};
use ureq::Agent;
use ureq::tls::{RootCerts, TlsConfig};

const PATIENCE: Duration = Duration::from_secs(60);

/// The files of a model that a program reads.
#[derive(Clone, Copy)]
pub struct Files<'a> {
    /// At least one. The first lies directly in the model's folder.
    pub required: &'a [&'a str],
    /// Those that a model may lack.
    pub optional: &'a [&'a str],
}

/// The folder with `model`'s files. Those of a hub model are downloaded once.
pub fn folder_of(model: &str, files @ Files { required, optional }: Files) -> Result<PathBuf> {
    if Path::new(model).is_dir() {
        return Ok(model.into());
    }
    ensure!(is_hub_name(model), "`{model}` is neither a folder nor the name of a model on the hub");
    let cache = cache()?.model(model.into());
    let has = |files: &[&str]| files.iter().all(|file| cache.get(file).is_some());
    let cached: Option<PathBuf> =
        cache.get(required[0]).filter(|_| has(required)).and_then(|file| Some(file.parent()?.into()));
    let is_offline = variable("HF_HUB_OFFLINE").is_some_and(|value| is_true(&value));
    let unknown = |folder: &Path| optional.iter().find(|file| !is_known(folder, file));
    match cached {
        Some(folder) if unknown(&folder).is_none() => Ok(folder),
        Some(folder) if is_offline => {
            let file = unknown(&folder).expect("the arm above takes the rest");
            note(format!(
                "warning: using the cached `{model}` as it is, though the hub may have a {file} for it"
            ));
            Ok(folder)
        }
        Some(folder) => Ok(download(model, files, &cache).unwrap_or_else(|error| {
            note(format!("warning: using the cached `{model}` as it is: {error:#}"));
            folder
        })),
        None if is_offline => bail!("`{model}` is not a folder, nor in the cache, and HF_HUB_OFFLINE is set"),
        None => download(model, files, &cache)
            .with_context(|| format!("`{model}` is not a folder, and cannot be fetched")),
    }
}

/// Completes the cache's snapshot of the model's newest commit.
fn download(model: &str, Files { required, optional }: Files, cache: &CacheRepo) -> Result<PathBuf> {
    let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
    let url = |revision: &str, file: &str| {
        format!("{}/{model}/resolve/{revision}/{file}", endpoint.trim_end_matches('/'))
    };
    let agent = agent();

    let head = match agent.head(url("main", required[0])).call() {
        Err(ureq::Error::StatusCode(401 | 403 | 404)) => bail!("{endpoint} has no public model of that name"),
        head => head.with_context(|| endpoint.clone())?,
    };
    let commit = head.headers().get("x-repo-commit").and_then(|commit| commit.to_str().ok());
    // It becomes part of a path.
    let commit =
        commit.filter(|commit| !commit.is_empty() && commit.bytes().all(|byte| byte.is_ascii_hexdigit()));
    let commit = commit.with_context(|| format!("{endpoint} did not name a commit"))?;

    let folder = cache.pointer_path(commit);
    let wanted = optional.iter().filter(|file| !is_known(&folder, file));
    for &file in wanted.chain(required.iter().filter(|file| !folder.join(file).exists())) {
        match agent.get(url(commit, file)).call() {
            Err(ureq::Error::StatusCode(404)) if optional.contains(&file) => {
                save(io::empty(), &absence_mark(&folder, file))?;
            }
            response => {
                let body = response.with_context(|| file.to_owned())?.into_body();
                note(format!("Downloading {model}/{file}"));
                save(body.into_reader(), &folder.join(file)).with_context(|| file.to_owned())?;
            }
        }
    }
    cache.create_ref(commit)?;
    Ok(folder)
}

/// Whether the snapshot has the file, or the hub has said that the model lacks it.
fn is_known(snapshot: &Path, file: &str) -> bool {
    snapshot.join(file).exists() || absence_mark(snapshot, file).exists()
}

/// Where Hugging Face's Python tools also record that a commit has no such file.
fn absence_mark(snapshot: &Path, file: &str) -> PathBuf {
    let (model, commit) = (snapshot.ancestors().nth(2).unwrap_or(snapshot), snapshot.file_name());
    model.join(".no_exist").join(commit.unwrap_or_default()).join(file)
}

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, which public files do not need")]
fn agent() -> Agent {
    // This fails only if a provider is installed already.
    _ = rustls::crypto::ring::default_provider().install_default();
    let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build();
    let config = Agent::config_builder().tls_config(tls).timeout_connect(Some(PATIENCE));
    config.timeout_per_read(Some(5 * PATIENCE)).build().into()
}

/// Through a temporary file, so that a broken download is not mistaken for the whole.
fn save(mut body: impl io::Read, path: &Path) -> Result<()> {
    let folder = path.parent().context("the cache has no folder")?;
    fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    let mut partial = tempfile::Builder::new().make_in(folder, |path| fs::File::create_new(path))?;
    io::copy(&mut body, &mut partial)?;
    partial.persist(path)?;
    Ok(())
}

fn cache() -> Result<Cache> {
    let folder = |name| variable(name).map(PathBuf::from);
    let caches = folder("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    let home = folder("HF_HOME").or(caches.map(|caches| caches.join("huggingface")));
    let path = folder("HF_HUB_CACHE").or(home.map(|home| home.join("hub")));
    Ok(Cache::new(path.context("there is no home folder for the cache: set HF_HOME")?))
}

/// `name` or `owner/name`.
fn is_hub_name(model: &str) -> bool {
    let is_word = |word: &str| {
        word.starts_with(|first: char| first.is_ascii_alphanumeric())
            && word.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    model.splitn(2, '/').all(is_word)
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_true(value: &str) -> bool {
    ["1", "on", "true", "yes"].iter().any(|word| value.eq_ignore_ascii_case(word))
}

//! Downloads, from a stand-in for the hub on the loopback interface.

use super::model::{Model, gelu};
use super::{assert_close, vectors};
use crate::support::{exits_with, fails_saying, program};
use serde_json::json;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::{fs, thread};
use tempfile::{TempDir, tempdir};

const NAME: &str = "tiny/bert";

#[derive(Clone, Copy)]
enum Service {
    Whole,
    BreaksOffTheWeights,
    Down,
}

struct Hub {
    endpoint: String,
    home: TempDir,
    service: Arc<Mutex<Service>>,
}

impl Hub {
    fn serving(model: &Model) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let hub = Self { endpoint, home: tempdir().unwrap(), service: Arc::new(Mutex::new(Service::Whole)) };
        let (folder, service) = (model.folder().to_owned(), hub.service.clone());
        thread::spawn(move || {
            listener
                .incoming()
                .for_each(|client| answer(&client.unwrap(), &folder, *service.lock().unwrap()));
        });
        hub
    }

    /// Embeds "hen", with an environment that names no other server, proxy or cache.
    fn embed(&self, name: &str, service: Service) -> Command {
        *self.service.lock().unwrap() = service;
        let mut embed = program("embed");
        embed.env_clear().envs(std::env::vars_os().filter(|(name, _)| name == "LD_LIBRARY_PATH"));
        embed.env("HF_ENDPOINT", &self.endpoint).env("HF_HOME", self.home.path());
        embed.args(["--device", "cpu", "--model", name, "hen"]);
        embed
    }
}

fn answer(mut client: &TcpStream, folder: &Path, service: Service) {
    let lines = BufReader::new(client).lines().map(Result::unwrap);
    let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let path = request[0].split(' ').nth(1).unwrap();
    let file = ["main", "c0ffee"]
        .iter()
        .find_map(|revision| path.strip_prefix(&format!("/{NAME}/resolve/{revision}/")));
    let (status, body) = match (service, file.and_then(|file| fs::read(folder.join(file)).ok())) {
        (Service::Down, _) => (503, Vec::new()),
        (_, None) => (404, Vec::new()),
        (_, Some(body)) => (200, body),
    };
    let sent = match service {
        _ if request[0].starts_with("HEAD") => 0,
        Service::BreaksOffTheWeights if file == Some("model.safetensors") => body.len() / 2,
        _ => body.len(),
    };
    let headers = format!("X-Repo-Commit: c0ffee\r\nContent-Length: {}\r\nConnection: close", body.len());
    client
        .write_all(&[format!("HTTP/1.1 {status} -\r\n{headers}\r\n\r\n").as_bytes(), &body[..sent]].concat())
        .unwrap();
}

#[test]
fn a_download_that_broke_off_is_repeated_and_then_works_offline() {
    let model = Model::new();
    let (hub, expected) = (Hub::serving(&model), [model.embed("hen", gelu)]);
    let broken = exits_with(1, &mut hub.embed(NAME, Service::BreaksOffTheWeights));
    assert!(broken.stderr.contains("cannot be fetched: model.safetensors"), "{}", broken.stderr);
    fails_saying("HF_HUB_OFFLINE", hub.embed(NAME, Service::Whole).env("HF_HUB_OFFLINE", "1"));

    assert_close(&vectors(&mut hub.embed(NAME, Service::Whole)), &expected, 2e-6);
    assert!(hub.home.path().join("hub/models--tiny--bert/snapshots/c0ffee/model.safetensors").exists());
    assert_close(&vectors(&mut hub.embed(NAME, Service::Down)), &expected, 2e-6);
    assert_eq!(exits_with(0, hub.embed(NAME, Service::Down).env("HF_HUB_OFFLINE", "1")).stderr, "");
}

#[test]
fn the_files_that_modules_name_are_fetched_and_absent_ones_are_not_asked_for_again() {
    let model = Model::new();
    let module = |class, path| json!({"type": format!("sentence_transformers.models.{class}"), "path": path});
    model.write("modules.json", &json!([module("Transformer", ""), module("Pooling", "pool")]));
    model.write("pool/config.json", &json!({"pooling_mode": "mean"}));
    model.write(
        "config_sentence_transformers.json",
        &json!({"prompts": {"p": "A "}, "default_prompt_name": "p"}),
    );
    model.write("tokenizer_config.json", &json!({"do_lower_case": true}));
    let hub = Hub::serving(&model);
    assert_close(&vectors(&mut hub.embed(NAME, Service::Whole)), &[model.mean("a hen", 0, gelu)], 1e-5);
    assert_eq!(exits_with(0, &mut hub.embed(NAME, Service::Down)).stderr, "");
}

#[test]
fn the_cache_is_under_xdg_cache_home() {
    let model = Model::new();
    let (hub, home) = (Hub::serving(&model), tempdir().unwrap());
    let mut embed = hub.embed(NAME, Service::Whole);
    exits_with(
        0,
        embed.env_remove("HF_HOME").env("HOME", home.path()).env("XDG_CACHE_HOME", hub.home.path()),
    );
    assert!(hub.home.path().join("huggingface/hub/models--tiny--bert/refs/main").exists());
}

#[test]
fn unknown_models_are_refused() {
    let hub = Hub::serving(&Model::new());
    fails_saying("no public model of that name", &mut hub.embed("tiny/other", Service::Whole));
    fails_saying("503", &mut hub.embed(NAME, Service::Down));
    for name in ["", "./missing", "/missing", "a/b/c", "a b"] {
        fails_saying("neither a folder nor", &mut hub.embed(name, Service::Whole));
    }
}

//! A child process that answers requests. One that dies or hangs is replaced at the next request.

use crate::options::Options;
use crate::protocol::{Reply, Request};
use anyhow::{Context, Result, anyhow, bail};
use serde::de::DeserializeOwned;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;
use std::{env, thread};

/// For compiling ahead. With empty caches, FlashInfer and DeepGEMM alone can take over four minutes.
const COMPILERS_WAIT: Duration = Duration::from_secs(1200);
/// For the CPU executor.
const LONG_WAIT: Duration = Duration::from_secs(240);
/// No case keeps a GPU busy for more than a second or two.
const SHORT_WAIT: Duration = Duration::from_secs(15);
/// The peer may also have to start again, and to compile one problem.
const PEER_WAIT: Duration = Duration::from_secs(90);

pub struct Worker {
    command: Command,
    patience: Duration,
    process: Option<Process>,
    /// How many processes it has lost.
    pub losses: usize,
}

struct Process {
    child: Child,
    requests: ChildStdin,
    replies: Receiver<String>,
}

impl Worker {
    pub fn ours(options: &Options) -> Result<Self> {
        let mut command = Command::new(env::current_exe()?);
        command.args(["--serve", "--device", &options.device()]);
        Ok(Self::new(command, if options.gpu.is_some() { SHORT_WAIT } else { LONG_WAIT }))
    }

    pub fn peer(options: &Options) -> Result<Self> {
        let mut command = Command::new(&options.python);
        command.arg("-B").arg(peer_script()?).arg(options.device());
        Ok(Self::new(command, if options.gpu.is_some() { PEER_WAIT } else { LONG_WAIT }))
    }

    fn new(mut command: Command, patience: Duration) -> Self {
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        Self { command, patience, process: None, losses: 0 }
    }

    pub fn without_driver_cache(mut self) -> Self {
        self.command.env("CUDA_CACHE_DISABLE", "1");
        self
    }

    /// The next request starts a new process.
    pub fn stop(&mut self) {
        self.process = None;
    }

    pub fn is_running(&self) -> bool {
        self.process.is_some()
    }

    pub fn ask<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T> {
        let mut process = match self.process.take() {
            Some(process) => process,
            None => Process::start(&mut self.command)?,
        };
        let patience = if matches!(request, Request::Warm { .. }) { COMPILERS_WAIT } else { self.patience };
        let outcome = match process
            .exchange(request, patience)
            .unwrap_or_else(|error| Reply::Lost(error.to_string()))
        {
            Reply::Done(answer) => Ok(answer),
            Reply::Failed(message) => Err(anyhow!(message)),
            Reply::Lost(message) => {
                self.losses += 1;
                bail!(message)
            }
        };
        self.process = Some(process);
        outcome
    }
}

impl Process {
    fn start(command: &mut Command) -> Result<Self> {
        let mut child =
            command.spawn().with_context(|| format!("cannot run {}", command.get_program().display()))?;
        let (requests, output) =
            child.stdin.take().zip(child.stdout.take()).context("the worker has no pipes")?;
        let (sender, replies) = mpsc::channel();
        thread::spawn(move || {
            BufReader::new(output).lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        Ok(Self { child, requests, replies })
    }

    fn exchange<T: DeserializeOwned>(&mut self, request: &Request, patience: Duration) -> Result<Reply<T>> {
        // If the worker is gone, its last words or its exit status say more than a broken pipe does.
        _ = writeln!(self.requests, "{}", serde_json::to_string(request)?);
        match self.replies.recv_timeout(patience) {
            Ok(line) => serde_json::from_str(&line).with_context(|| format!("the worker said `{line}`")),
            Err(RecvTimeoutError::Timeout) => bail!("no answer in {} s", patience.as_secs()),
            Err(RecvTimeoutError::Disconnected) => bail!("the worker ended with {}", self.child.wait()?),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// In a bundle, or else in the source tree.
fn peer_script() -> Result<PathBuf> {
    let bundled = env::current_exe()?.with_file_name("../bench/peer.py");
    // Under cargo, the tree is where it is now: it may have been copied or moved since the build.
    let source = env::var_os("CARGO_MANIFEST_DIR").unwrap_or(env!("CARGO_MANIFEST_DIR").into());
    let places =
        [bundled, Path::new(&source).join("peer.py"), Path::new(env!("CARGO_MANIFEST_DIR")).join("peer.py")];
    places
        .iter()
        .find(|place| place.exists())
        .cloned()
        .with_context(|| format!("peer.py is not at {places:?}"))
}

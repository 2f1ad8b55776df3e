//! A process's place among the ranks, and where they meet.

use std::env;
use std::str::FromStr;
use std::time::Duration;
use warpsmith::{Error, Result};

const OP: &str = "World";
const USUAL_TIMEOUT: Duration = Duration::from_secs(60);
/// Far more than there are GPUs in a cluster, and few enough for rank 0 to list.
const MOST_RANKS: usize = 1 << 16;

/// Which rank this is, of how many, and where rank 0 listens for the others.
#[derive(Clone, Debug)]
#[must_use]
pub struct World {
    rank: usize,
    size: usize,
    local_rank: usize,
    pub(crate) host: String,
    pub(crate) port: u16,
    pub(crate) timeout: Duration,
}

impl World {
    /// One `rank` of `size`, on a machine of its own. `host` is the name or the address of rank 0's.
    pub fn new(rank: usize, size: usize, host: &str, port: u16) -> Result<Self> {
        Self::checked(["rank", "size", "port"], rank, size, host, port)
    }

    /// From `RANK`, `WORLD_SIZE`, `LOCAL_RANK`, `MASTER_ADDR` and `MASTER_PORT`. With no `WORLD_SIZE` and no `RANK` but 0, it
    /// is the only rank. `LOCAL_RANK` is 0 unless it is set.
    ///
    /// `torchrun` keeps `MASTER_PORT` for itself, so under it the ranks meet at the next port.
    pub fn from_env() -> Result<Self> {
        let (rank, local_rank) = (variable("RANK")?, variable("LOCAL_RANK")?.unwrap_or(0));
        let size = if rank.is_some_and(|rank| rank > 0) {
            required("WORLD_SIZE")?
        } else {
            variable("WORLD_SIZE")?.unwrap_or(1)
        };
        let (rank, host, port) = match size {
            ..=1 => (rank.unwrap_or(0), String::new(), 0),
            _ => (required("RANK")?, required("MASTER_ADDR")?, required::<u16>("MASTER_PORT")?),
        };
        let is_taken = env::var_os("TORCHELASTIC_USE_AGENT_STORE").is_some_and(|value| value == "True");
        let world = Self::checked(
            ["RANK", "WORLD_SIZE", "MASTER_PORT"],
            rank,
            size,
            &host,
            port.wrapping_add(is_taken.into()),
        )?;
        Ok(Self { local_rank, ..world })
    }

    /// How long a rank may take to come, or stay silent, before the others give up. It is 60 s unless this sets it, and at
    /// least 1 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: timeout.max(Duration::from_secs(1)), ..self }
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many ranks there are.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Its number on its own machine, which is the ordinal of its GPU.
    pub fn local_rank(&self) -> usize {
        self.local_rank
    }

    /// `names` are what errors call the rank, the size and the port.
    fn checked(names: [&'static str; 3], rank: usize, size: usize, host: &str, port: u16) -> Result<Self> {
        if !(1..=MOST_RANKS).contains(&size) {
            return Err(Error::invalid(OP, names[1], format!("1 to {MOST_RANKS}"), size));
        }
        if rank >= size {
            return Err(Error::invalid(
                OP,
                names[0],
                format!("a number below the {} of {size}", names[1]),
                rank,
            ));
        }
        if port == 0 && size > 1 {
            return Err(Error::invalid(OP, names[2], "a port that the other ranks can name", 0));
        }
        Ok(Self {
            rank,
            size,
            local_rank: 0,
            host: host.trim_matches(['[', ']']).into(),
            port,
            timeout: USUAL_TIMEOUT,
        })
    }
}

fn variable<T: FromStr>(name: &'static str) -> Result<Option<T>> {
    let Some(text) = env::var_os(name).filter(|text| !text.is_empty()) else { return Ok(None) };
    let refusal = || Error::invalid(OP, name, "a whole number in range", format!("{text:?}"));
    text.to_string_lossy().parse().map(Some).map_err(|_| refusal())
}

fn required<T: FromStr>(name: &'static str) -> Result<T> {
    variable(name)?
        .ok_or_else(|| Error::invalid(OP, name, "the variable to be set, as there are several ranks", "none"))
}

//! What a run found, as it is kept in JSON.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::SystemTime;

use aws_lc_rs::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use crate::catalog::{Figures, Load};
use crate::contender::Contender;
use crate::meter;
use crate::rig::Rig;
use lab::{Run, Version, tool};

#[derive(Serialize, Deserialize)]
pub struct Results {
    pub date: String,
    pub hardware: String,
    pub versions: Vec<String>,
    pub loads: BTreeMap<String, Measured>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Measured {
    /// The binary's version and digest. It is kept for each load, since one can be run again.
    pub sourcepin: String,
    pub rounds: usize,
    pub failures: Vec<String>,
    pub rows: BTreeMap<String, Cells>,
}

pub type Cells = BTreeMap<Contender, Cell>;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Cell {
    pub median: f64,
    pub quartiles: [f64; 2],
    pub samples: Vec<f64>,
}

impl Results {
    pub fn new(rig: &Rig) -> Self {
        let processor = meter::field("/proc/cpuinfo", "model name");
        let flags = meter::field("/proc/cpuinfo", "flags").unwrap_or_default();
        let kernel = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
        Self {
            date: format!("{:.10}", humantime::format_rfc3339(SystemTime::now()).to_string()),
            hardware: format!(
                "{} {}cores of {}, {:.0} GiB, Linux {}",
                rig.cores.count,
                if flags.contains("hypervisor") { "virtual " } else { "" },
                processor.as_deref().unwrap_or(std::env::consts::ARCH),
                meter::kib("/proc/meminfo", "MemTotal").unwrap() / 1024.0 / 1024.0,
                kernel.trim().split('-').next().unwrap(),
            ),
            versions: vec![
                version("haproxy", tool("haproxy"), "-v"),
                version("haproxy", tool("haproxy-3.0"), "-v"),
                version("nginx", tool("nginx"), "-v"),
                version("etcd", Version::V3_5.etcd(), "--version"),
            ],
            loads: BTreeMap::new(),
        }
    }

    pub fn read(path: &Path) -> Self {
        let json = fs::read(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
        serde_json::from_slice(&json).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
    }

    pub fn row(&self, id: &str) -> Option<&Cells> {
        self.loads.values().find_map(|measured| measured.rows.get(id))
    }

    pub fn failures(&self) -> impl Iterator<Item = &String> {
        self.loads.values().flat_map(|measured| &measured.failures)
    }
}

impl Measured {
    pub fn new(rig: &Rig) -> Self {
        Self {
            sourcepin: rig.build.clone(),
            rounds: 0,
            failures: Vec::new(),
            rows: BTreeMap::new(),
        }
    }

    pub fn add(&mut self, load: &Load, contender: Contender, figures: Figures) {
        let thousandths = |value: f64| (value * 1000.0).round() / 1000.0;
        for (row, figure) in load.rows.iter().zip(figures) {
            let Some(figure) = figure else { continue };
            let cell = self.rows.entry(row.id.into()).or_default().entry(contender).or_default();
            cell.samples.push(thousandths(figure));
            let [low, median, high] =
                meter::quantiles(&cell.samples, [0.25, 0.5, 0.75]).map(thousandths);
            (cell.median, cell.quartiles) = (median, [low, high]);
        }
    }
}

/// Names a sourcepin binary by its version and the start of its SHA-256.
pub fn build(sourcepin: &Path) -> String {
    let sum = digest(&SHA256, &fs::read(sourcepin).unwrap());
    let sum = u32::from_be_bytes(*sum.as_ref().first_chunk().unwrap());
    format!("{} ({sum:08x})", version("sourcepin", sourcepin.into(), "--version"))
}

fn version(name: &str, program: PathBuf, flag: &str) -> String {
    let finished = Command::new(program).arg(flag).finish();
    let text = finished.stdout + &finished.stderr;
    let mut numbers = text.split(|c: char| !c.is_ascii_digit() && c != '.');
    format!("{name} {}", numbers.find(|number| number.contains('.')).unwrap_or("unknown"))
}

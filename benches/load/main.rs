//! The benchmark under load. docs/benchmarks.md has its method.
//!
//! `make bench` runs it in full. `cargo test` runs its short form, which asserts no timing.

mod catalog;
mod contender;
mod grpc;
mod loads;
mod meter;
mod relay;
mod report;
mod results;
mod rig;
mod rounds;

use std::path::{Path, PathBuf};
use std::{env, fs, process};

use clap::Parser;
use clap::builder::PossibleValuesParser;

use catalog::{LOADS, Load};
use contender::Contender;
use results::Results;
use rig::{Rig, Sizes};
use rounds::Plan;

const SHORT_FORM: &str = "every_load_gives_its_figures";

#[derive(Parser)]
enum Command {
    /// Measures, and writes JSON, tables and a chart.
    Run(Run),
    /// Rewrites docs/benchmarks.* from a run's JSON.
    Publish { results: Option<PathBuf> },
}

#[derive(clap::Args)]
struct Run {
    /// Default: all.
    #[arg(value_parser = PossibleValuesParser::new(LOADS.iter().map(|load| load.name)))]
    loads: Vec<String>,
    /// The binary to measure.
    #[arg(long)]
    sourcepin: PathBuf,
    /// Only these contenders.
    #[arg(long, value_delimiter = ',')]
    only: Vec<Contender>,
    /// Default: as many as fit in each load's allowance.
    #[arg(long)]
    rounds: Option<usize>,
    /// How long each measurement lasts, as in `10s` to profile one.
    #[arg(long, value_parser = humantime::parse_duration)]
    window: Option<std::time::Duration>,
    /// Replace these loads in the last full run's results, instead of writing chosen.json.
    #[arg(long, requires = "loads", conflicts_with = "only")]
    amend: bool,
}

fn main() {
    let arguments: Vec<String> = env::args().skip(1).collect();
    if !matches!(arguments.first().map(String::as_str), Some("run" | "publish" | "--help")) {
        return as_a_test(&arguments);
    }
    match Command::parse() {
        Command::Run(options) => lab::main(|lab| run(lab, &options)),
        Command::Publish { results } => {
            let path = results.unwrap_or_else(|| in_repository("target/bench/results.json"));
            report::publish(&Results::read(&path), &in_repository("docs/benchmarks.md"));
        }
    }
}

fn run(lab: &lab::Lab, options: &Run) {
    let whole = options.loads.is_empty() && options.only.is_empty();
    let name = if whole || options.amend { "results.json" } else { "chosen.json" };
    let out = in_repository("target/bench").join(name);
    let sourcepin = fs::canonicalize(&options.sourcepin)
        .unwrap_or_else(|error| panic!("{}: {error}", options.sourcepin.display()));
    let sizes = Sizes { window: options.window.unwrap_or(Sizes::FULL.window), ..Sizes::FULL };
    let rig = Rig::new(lab, sourcepin, sizes);
    let mut results = if options.amend { Results::read(&out) } else { Results::new(&rig) };

    let chosen = |load: &&Load| {
        options.loads.is_empty() || options.loads.iter().any(|name| name == load.name)
    };
    for load in LOADS.iter().filter(chosen) {
        let mut contenders = load.contenders.to_vec();
        contenders.retain(|contender| options.only.is_empty() || options.only.contains(contender));
        rounds::run(&rig, load, &Plan { contenders, rounds: options.rounds }, &mut results, &out);
    }
    println!("{}\nWritten to {}, with .md and .svg.", report::tables(&results), out.display());
    if results.failures().next().is_some() {
        process::exit(1);
    }
}

/// Follows the arguments that `cargo test` hands to every test binary.
fn as_a_test(arguments: &[String]) {
    let has = |flag: &str| arguments.iter().any(|argument| argument == flag);
    let filter = arguments.first().filter(|first| !first.starts_with('-'));
    if has("--ignored") || filter.is_some_and(|filter| !SHORT_FORM.contains(filter.as_str())) {
        return;
    }
    if has("--list") {
        return println!("{SHORT_FORM}: test");
    }
    lab::main(short_form);
}

fn short_form(lab: &lab::Lab) {
    let rig = Rig::new(lab, lab::binary().into(), Sizes::SHORT);
    let mut results = Results::new(&rig);
    let out = lab.path("results.json");
    for load in LOADS {
        let contenders = load.short_form.unwrap_or(load.contenders).to_vec();
        rounds::run(&rig, load, &Plan { contenders, rounds: Some(1) }, &mut results, &out);
    }
    assert_eq!(results.failures().collect::<Vec<_>>(), Vec::<&String>::new());

    let published = fs::read_to_string(in_repository("docs/benchmarks.md")).unwrap();
    let tables = report::tables(&Results::read(&in_repository("docs/benchmarks.json")));
    assert!(published.contains(&tables), "the page differs from its samples: make bench-publish");

    let page = lab.write("page.md", published);
    report::publish(&Results::read(&out), &page);
    let text = fs::read_to_string(&page).unwrap();
    for row in LOADS.iter().flat_map(|load| load.rows) {
        assert!(text.contains(&format!("| {} |", row.label())), "no row for {}", row.id);
    }
    assert!(fs::read_to_string(page.with_extension("svg")).unwrap().contains("nginx"));
    println!("test {SHORT_FORM} ... ok");
}

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

//! Tables and a chart, from results.

mod chart;
mod interval;
mod targets;

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use crate::catalog::{LOADS, Row, Table};
use crate::results::{Cell, Cells, Results};

/// The docs page's generated part lies between these lines.
const BEGIN: &str = "<!-- `make bench-publish` writes from here -->\n";
const END: &str = "<!-- to here -->\n";

/// Writes the JSON, with the tables and the chart beside it.
pub fn save(results: &Results, json: &Path) {
    write_beside(results, json, &tables(results));
}

/// Rewrites the page's generated part, with the JSON and the chart beside it.
pub fn publish(results: &Results, page: &Path) {
    let text = fs::read_to_string(page).unwrap();
    let (before, rest) = text.split_once(BEGIN).expect("the page has its first marker");
    let (_, after) = rest.split_once(END).expect("the page has its second marker");
    let chart = "![The main rows of the tables below, as bars](benchmarks.svg)";
    let tables = tables(results);
    write_beside(results, page, &format!("{before}{BEGIN}\n{chart}\n\n{tables}\n{END}{after}"));
}

fn write_beside(results: &Results, path: &Path, markdown: &str) {
    let json = serde_json::to_string(results).unwrap() + "\n";
    for (extension, text) in [("json", &*json), ("md", markdown), ("svg", &chart::draw(results))] {
        // By rename, so that an interrupted run keeps what it had.
        let draft = lab::write(path.with_extension("draft"), text);
        fs::rename(draft, path.with_extension(extension)).unwrap();
    }
}

pub fn tables(results: &Results) -> String {
    let mut text = format!("{}.\n{}", setting(results).join(". "), targets::table(results));
    for (table, heading) in [
        (Table::Relay, "The relay"),
        (Table::Connections, "From 500 to 5,000 connections"),
        (Table::Etcd, "Real etcd"),
        (Table::Alone, "At rest, and `explain`"),
    ] {
        text += &section(results, table, heading);
    }
    let failures: String = results.failures().map(|failure| format!("    {failure}\n")).collect();
    if !failures.is_empty() {
        text += &format!("\n## Samples that failed\n\n{failures}");
    }
    text
}

/// The hardware, and the versions.
fn setting(results: &Results) -> [String; 2] {
    let builds: BTreeSet<_> = results.loads.values().map(|load| &load.sourcepin).collect();
    let versions: Vec<_> = builds.into_iter().chain(&results.versions).cloned().collect();
    [
        format!("Measured on {}, on {}", results.date, results.hardware),
        format!("Versions: {}", versions.join(", ")),
    ]
}

fn section(results: &Results, table: Table, heading: &str) -> String {
    let rows: Vec<_> = measured_rows(results, |one| one == table).collect();
    let columns: BTreeSet<_> = rows.iter().flat_map(|(_, cells)| cells.keys()).collect();
    let mut head = vec![""];
    head.extend(columns.iter().map(|contender| contender.label()));
    head.push("Rounds");
    let line = |(row, cells): &(&Row, &Cells)| {
        let mut line = vec![row.label()];
        line.extend(columns.iter().map(|one| cells.get(one).map(with_spread).unwrap_or_default()));
        line.extend(cells.values().map(|cell| cell.samples.len()).min().map(|n| n.to_string()));
        line
    };
    markdown(heading, &head, rows.iter().map(line).collect())
}

fn measured_rows(
    results: &Results,
    wanted: impl Fn(Table) -> bool,
) -> impl Iterator<Item = (&'static Row, &Cells)> {
    let rows = LOADS.iter().filter(move |load| wanted(load.table)).flat_map(|load| load.rows);
    rows.filter_map(|row| Some((row, results.row(row.id)?)))
}

fn markdown(heading: &str, head: &[&str], lines: Vec<Vec<String>>) -> String {
    if lines.is_empty() {
        return String::new();
    }
    let lines: String = lines.iter().map(|line| format!("| {} |\n", line.join(" | "))).collect();
    format!("\n## {heading}\n\n| {} |\n|{}\n{lines}", head.join(" | "), "---|".repeat(head.len()))
}

fn with_spread(cell: &Cell) -> String {
    let [low, high] = cell.quartiles;
    if cell.samples.len() < 2 || cell.median == 0.0 {
        return number(cell.median);
    }
    format!("{} ±{:.0}%", number(cell.median), 50.0 * (high - low) / cell.median.abs())
}

fn number(value: f64) -> String {
    match value.abs() {
        100.0.. => format!("{value:.0}"),
        10.0.. => format!("{value:.1}"),
        _ => format!("{value:.2}"),
    }
}

//! The demo's layout, for 80 columns.

use std::env;
use std::io::{IsTerminal, stdout};

/// The values are SGR codes.
#[derive(Clone, Copy)]
pub enum Style {
    Bold = 1,
    Dim = 2,
    Bad = 31,
    Good = 32,
    Warning = 33,
    Accent = 36,
}

pub fn paint(style: Style, text: &str) -> String {
    if stdout().is_terminal() && env::var_os("NO_COLOR").is_none() {
        format!("\x1b[{}m{text}\x1b[0m", style as u8)
    } else {
        text.to_owned()
    }
}

pub fn heading(number: &str, title: &str) {
    println!(
        "\n{}\n{}  {}",
        paint(Style::Dim, &"─".repeat(79)),
        paint(Style::Accent, number),
        paint(Style::Bold, title)
    );
}

pub fn fact(label: &str, value: &str) {
    println!("   {label:21}{value}");
}

pub fn command(line: &str) {
    println!("   {}", paint(Style::Dim, &format!("$ {line}")));
}

/// Prints the lines that follow `title` in a command's output, up to the next blank one.
pub fn section(output: &str, title: &str) {
    let lines = output.lines().skip_while(|line| *line != title).skip(1);
    for line in lines.take_while(|line| !line.is_empty()) {
        let options = textwrap::Options::new(79).initial_indent("   ").subsequent_indent("     ");
        println!("{}", textwrap::fill(line.trim(), options));
    }
}

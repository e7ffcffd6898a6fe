//! Enough of the shell's language to find the arguments that a start-up script gives a program.
//! Nothing is run: what only running could tell is marked as unknown.

use std::iter::Peekable;
use std::str::Chars;

use super::{UNKNOWN, Variables};

/// What the references in one text may add to it, so that doubling one cannot exhaust memory.
pub(super) const MAX_EXPANDED: usize = 1 << 20;

/// Programs that run the rest of their command line.
const WRAPPERS: [&str; 11] = [
    "exec",
    "env",
    "nice",
    "ionice",
    "chrt",
    "taskset",
    "nohup",
    "sudo",
    "tini",
    "dumb-init",
    "go-runner",
];

/// The script of `sh -c SCRIPT`.
pub(super) fn script_of(words: &[String]) -> Option<&str> {
    let (shell, rest) = words.split_first()?;
    let is_c =
        |word: &String| word.starts_with('-') && !word.starts_with("--") && word.contains('c');
    let script = rest.iter().skip_while(|word| !is_c(word)).nth(1)?;
    ["sh", "bash", "ash", "dash"].contains(&file_name(shell)).then_some(script)
}

/// The arguments of the script's last call of `program`. Assignments go to `variables`.
pub(super) fn run(script: &str, program: &str, variables: &mut Variables) -> Option<Vec<String>> {
    let mut lexer = Lexer::new(script);
    let (mut depth, mut found) = (0_usize, None);
    let mut guarded = false;
    while let Some((words, guards_next)) = lexer.command(variables) {
        let mut words = &words[..];
        while let [keyword, rest @ ..] = words {
            match &**keyword {
                "if" | "case" | "while" | "until" | "for" | "{" => depth += 1,
                "fi" | "esac" | "done" | "}" => depth = depth.saturating_sub(1),
                "then" | "else" | "elif" | "do" | "export" | "readonly" => {}
                _ => break,
            }
            words = rest;
        }
        while let Some((name, value)) = words.first().and_then(|word| assignment(word)) {
            // Whether a branch is taken cannot be known.
            let certain = depth == 0 && !guarded;
            let value = if certain { value.to_owned() } else { format!("{UNKNOWN}{name}") };
            variables.insert(name.to_owned(), value);
            words = &words[1..];
        }
        if let [first, names @ ..] = words
            && first == "unset"
        {
            names.iter().for_each(|name| drop(variables.insert(name.clone(), String::new())));
        }
        found = arguments_of(words, program, variables).or(found);
        guarded = guards_next;
    }
    found
}

/// The arguments of `program`, if the command runs it, directly or through wrappers.
pub(crate) fn arguments_of(
    words: &[String],
    program: &str,
    variables: &mut Variables,
) -> Option<Vec<String>> {
    let at = words.iter().position(|word| is_program(word, program))?;
    if at > 0 && !WRAPPERS.contains(&file_name(&words[0])) {
        return None;
    }
    let arguments = direct_arguments(&words[at..], program)?;
    let assignments = words[..at].iter().filter_map(|word| assignment(word));
    variables.extend(assignments.map(|(name, value)| (name.to_owned(), value.to_owned())));
    Some(arguments.to_vec())
}

/// The arguments of `program`, if it is the command's first word.
pub(crate) fn direct_arguments<'a>(words: &'a [String], program: &str) -> Option<&'a [String]> {
    let (first, arguments) = words.split_first()?;
    let is_no_server =
        arguments.first().is_some_and(|it| ["grpc-proxy", "gateway", "--version"].contains(&&**it));
    (is_program(first, program) && !is_no_server).then_some(arguments)
}

/// A version may follow the name, as in `etcd-v3.5`.
fn is_program(word: &str, program: &str) -> bool {
    let version = file_name(word).strip_prefix(program);
    version.is_some_and(|rest| rest.chars().all(|c| c.is_ascii_digit() || "-.v".contains(c)))
}

/// The words of the first command in `text`.
pub(crate) fn words(text: &str, variables: &Variables) -> Vec<String> {
    Lexer::new(text).command(variables).map(|(words, _)| words).unwrap_or_default()
}

/// `NAME=value`.
pub(crate) fn assignment(word: &str) -> Option<(&str, &str)> {
    word.split_once('=').filter(|(name, _)| !name.is_empty() && name.chars().all(is_name))
}

fn is_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

pub(super) struct Lexer<'a> {
    chars: Peekable<Chars<'a>>,
    budget: usize,
    /// The word that ends a here-document, which starts on the next line.
    here_end: Option<String>,
}

impl<'a> Lexer<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        Self { chars: text.chars().peekable(), budget: MAX_EXPANDED, here_end: None }
    }

    /// The next command's words, and whether `&&` or `||` follows it.
    pub(super) fn command(&mut self, variables: &Variables) -> Option<(Vec<String>, bool)> {
        self.chars.peek()?;
        let mut words = Vec::new();
        while let Some(&c) = self.chars.peek() {
            match c {
                ' ' | '\t' => drop(self.chars.next()),
                '#' => drop(self.take_while(|c| c != '\n')),
                '<' | '>' => self.redirection(&mut words, variables),
                '\n' | ';' | '&' | '|' | '(' | ')' => {
                    self.chars.next();
                    if c == '\n' {
                        self.skip_here_document();
                    }
                    return Some((words, "&|".contains(c) && self.chars.next_if_eq(&c).is_some()));
                }
                _ => self.word(&mut words, variables),
            }
        }
        Some((words, false))
    }

    /// Adds one written word, which an unquoted reference can make several, or none.
    fn word(&mut self, words: &mut Vec<String>, variables: &Variables) {
        let mut word = String::new();
        let mut quoted = false;
        while let Some(c) = self.chars.next_if(|c| !" \t\n;&|()<>".contains(*c)) {
            quoted |= c == '\'' || c == '"';
            match c {
                '\\' => word.extend(self.chars.next().filter(|c| *c != '\n')),
                '\'' => word += &self.until('\''),
                '"' => word += &self.double_quoted(variables),
                '$' | '`' => {
                    let value = self.reference(c, variables);
                    if !value.contains(char::is_whitespace) || assignment(&word).is_some() {
                        word += &value;
                        continue;
                    }
                    for (index, field) in value.split(char::is_whitespace).enumerate() {
                        if index > 0 && !word.is_empty() {
                            words.push(std::mem::take(&mut word));
                        }
                        word += field;
                    }
                }
                c => word.push(c),
            }
        }
        if quoted || !word.is_empty() {
            words.push(word);
        }
    }

    fn double_quoted(&mut self, variables: &Variables) -> String {
        let mut text = String::new();
        while let Some(c) = self.chars.next().filter(|c| *c != '"') {
            match c {
                '\\' => match self.chars.next_if(|c| "$`\"\\\n".contains(*c)) {
                    Some('\n') => {}
                    escaped => text.push(escaped.unwrap_or('\\')),
                },
                '$' | '`' => text += &self.reference(c, variables),
                c => text.push(c),
            }
        }
        text
    }

    /// What follows a `$` or a backquote.
    fn reference(&mut self, opener: char, variables: &Variables) -> String {
        let inner = if opener == '`' {
            format!("({})", self.until('`'))
        } else if self.chars.next_if_eq(&'(').is_some() {
            format!("({})", self.nested('(', ')'))
        } else if self.chars.next_if_eq(&'{').is_some() {
            self.nested('{', '}')
        } else {
            match self.chars.next_if(|c| "@*?!$#".contains(*c)) {
                Some(special) => special.to_string(),
                None => self.take_while(is_name),
            }
        };
        if inner.is_empty() {
            return "$".to_owned();
        }
        let (name, operator) = inner.split_at(inner.find(|c| !is_name(c)).unwrap_or(inner.len()));
        let default = operator.strip_prefix(":-").or(operator.strip_prefix(":="));
        let value = match (variables.get(name).map(String::as_str), default) {
            (None | Some(""), Some(default)) if !default.contains(['$', '`', '"', '\'']) => {
                Some(default)
            }
            (Some(""), Some(_)) => None,
            (value, Some(_)) => value,
            (value, None) => value.filter(|_| operator.is_empty() || operator.starts_with(":?")),
        };
        match value.filter(|value| value.len() <= self.budget) {
            Some(value) => {
                self.budget -= value.len();
                value.to_owned()
            }
            None => format!("{UNKNOWN}{}", inner.replace(|c| !is_name(c) && c != '@', "")),
        }
    }

    fn redirection(&mut self, words: &mut Vec<String>, variables: &Variables) {
        words.pop_if(|descriptor| descriptor == "1" || descriptor == "2");
        let operator = self.take_while(|c| "<>&- ".contains(c));
        let mut target = Vec::new();
        self.word(&mut target, variables);
        if operator.starts_with("<<") && !operator.starts_with("<<<") {
            self.here_end = target.pop();
        }
    }

    fn skip_here_document(&mut self) {
        if let Some(end) = self.here_end.take() {
            while self.chars.peek().is_some() && self.until('\n').trim() != end {}
        }
    }

    fn nested(&mut self, open: char, close: char) -> String {
        let mut depth = 1;
        let inner = self.take_while(|c| {
            depth += i32::from(c == open) - i32::from(c == close);
            depth > 0
        });
        self.chars.next();
        inner
    }

    fn until(&mut self, end: char) -> String {
        self.chars.by_ref().take_while(|c| *c != end).collect()
    }

    fn take_while(&mut self, mut wanted: impl FnMut(char) -> bool) -> String {
        std::iter::from_fn(|| self.chars.next_if(|c| wanted(*c))).collect()
    }
}

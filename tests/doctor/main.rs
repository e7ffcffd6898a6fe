//! `doctor` and `explain`, from outside.

mod advice;
mod cured;
mod healthy;
mod kinds;
mod node;
mod pasted;
mod peers;
mod support;
mod text;

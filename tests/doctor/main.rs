//! `doctor` and `explain`, from outside.

mod advice;
mod cured;
mod cured_certificates;
mod cured_source;
mod follow;
mod healthy;
mod kinds;
mod node;
mod pasted;
mod peers;
mod support;
mod text;
